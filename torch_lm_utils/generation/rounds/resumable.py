"""Keeping a request and its sequence in step through errors, Ctrl-C, cancelling and edits of the session."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from torch_lm_utils.decoder.state import State
from torch_lm_utils.generation.output import Output
from torch_lm_utils.generation.stats import Stats
from torch_lm_utils.sequence.log import Checkpoint, Inputs
from torch_lm_utils.sequence.sequence import TokenSequence


class Resumable:
    """The base of `Request`.

    Between rounds, a request that has started has this in its sequence: the first `start` tokens, the prompt,
    the output's tokens, and those that the output holds back. `repair` makes that true again.
    """

    output: Output

    def __init__(self, sequence: TokenSequence, start: int, prompt: Inputs) -> None:
        sequence.check_room(start, len(prompt.ids))
        sequence.rebind_adapter()
        sequence.truncate(sequence.length)  # This cuts nothing, but puts any earlier request out of date.
        self.sequence, self.start, self.prompt = sequence, start, prompt
        self.prompt_end = start + len(prompt.ids)
        self.assets = sequence.log.binding.assets
        self.stats = Stats(prompt_tokens=len(prompt.ids))
        self.is_decoding = self.is_cancelled = False
        self.error: Exception | None = None
        """Why it has halted, until its reader has been told."""
        self.prefill_stop: tuple[int, Callable[[State], None]] | None = None
        """For the prompt cache: a position at which a slice must end, and who is shown the state there."""
        self._before_prompt: Checkpoint | None = None
        """While it prefills, the sequence to go back to if that fails."""
        self._version = sequence.log.version
        """The log's version after this request's last edit."""

    def is_up_to_date(self) -> bool:
        """Whether nothing else has changed its sequence."""
        return self._version == self.sequence.log.version

    def is_in_sequence(self) -> bool:
        """Whether the sequence ends with its prompt and output."""
        return (self.is_decoding or self._before_prompt is not None) and self.is_up_to_date()

    def has_halted(self) -> bool:
        return self.output.stop_reason is not None or self.error is not None

    def cancel(self) -> None:
        """Any thread may call this. It takes effect in the next round."""
        self.is_cancelled = True

    def begin_round(self) -> bool:
        """Halt it if it is cancelled or out of date. Gives whether it takes part in the round."""
        if self.is_cancelled:
            if self.is_up_to_date() and not self.is_decoding:
                self.repair()
            self.output.finish("cancelled")
        elif not self.is_up_to_date():
            self.error = RuntimeError(
                "The session has changed since this generation began, so it cannot go on."
            )
        elif not self.error:
            try:
                self.sequence.follow_adapter()
            except Exception as error:
                self.error = error
        return not self.has_halted()

    def uncached(self) -> int:
        """How many tokens must be computed for its next one."""
        if self.is_in_sequence():
            return self.sequence.uncached()
        return self.prompt_end - min(self.sequence.cursor.position, self.start)

    def has_lost_cache(self) -> bool:
        """Whether it lacks more than a short step can run, or any of an old adapter's tokens."""
        sequence, uncached = self.sequence, self.sequence.uncached()
        return uncached > sequence.backend.exact_tokens or sequence.length - uncached < sequence.log.spans_end

    def insert_prompt(self, cached: State | None = None) -> None:
        """Put the prompt in the sequence, unless it is there. A `cached` state holds its first tokens."""
        if not self.is_in_sequence():
            self._before_prompt = self.sequence.log.checkpoint(self.start)
            self.sequence.replace(self.start, self.prompt)
            self._version = self.sequence.log.version
        if cached:
            self.sequence.adopt(cached)
            self.stats.prompt_tokens -= cached.position

    def slice_limit(self) -> int:
        """The most tokens in its next slice, which ends at any `prefill_stop`."""
        cursor, limit = self.sequence.cursor, self.sequence.settings.token_batch
        if self.prefill_stop:
            position, show = self.prefill_stop
            if cursor.position < position:
                return min(position - cursor.position, limit)
            self.prefill_stop = None
            show(cursor.state)
        return limit

    @contextmanager
    def attempt(self, started: float) -> Iterator[None]:
        """Its part of a step that began at the time `started`. An exception fails only this request."""
        is_decoding = self.is_decoding
        try:
            yield
            self._version = self.sequence.log.version
        except Exception as error:
            self.fail(error)
        self.stats.add_time(perf_counter() - started, is_decoding=is_decoding)

    def repair(self) -> None:
        """Go back to what the reader has been shown: the output's last piece, or else as before the call."""
        sequence = self.sequence
        if self.is_decoding:
            self.output.drop_held()
            sequence.truncate(self.prompt_end + len(self.output.token_ids))
            self._version = sequence.log.version
            self.output.start_stream(sequence.log.tokens)
        elif self._before_prompt:
            sequence.restore(self._before_prompt)
            self._before_prompt, self._version = None, sequence.log.version

    def fail(self, error: Exception) -> None:
        self.repair()
        self.error = error

    def raise_error(self) -> None:
        """Raise the error that halted it, if there is one. The next round tries again."""
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None
