"""One prompt and its continuation: which tokens it takes, and when it ends."""

from collections.abc import Mapping
from typing import Any

from torch_lm_utils.decoder.state import State
from torch_lm_utils.generation.drafts.draft import Draft
from torch_lm_utils.generation.options import resolve_options
from torch_lm_utils.generation.output import Output, Piece
from torch_lm_utils.generation.stats import Stats
from torch_lm_utils.sampling.logprobs import TokenLogprob, log_softmax, token_logprob
from torch_lm_utils.sampling.processors import Floats
from torch_lm_utils.sequence.log import Checkpoint, Inputs
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.stepping import as_array, logits_from
from torch_lm_utils.text.chat.prompts import spell
from torch_lm_utils.text.replies.parsing import ReplyForm


class Request:
    """What the scheduler runs. It waits, then prefills, then decodes, until its `output` has a stop reason.

    Between rounds, a request that has started has this in its sequence: the first `start` tokens, the prompt,
    the output's tokens, and those that the output holds back. `repair` makes that true again.
    """

    def __init__(
        self,
        sequence: TokenSequence,
        start: int,
        prompt: Inputs,
        options: Mapping[str, Any],
        reply_form: ReplyForm | None = None,
    ) -> None:
        """`prompt` will replace the sequence from `start`. An earlier request in it cannot go on."""
        sequence.check_room(start, len(prompt.ids))
        sequence.rebind_adapter()
        self.sequence, self.start, self.prompt, self.reply_form = sequence, start, prompt, reply_form
        self.prompt_end = start + len(prompt.ids)
        self.assets = sequence.log.binding.assets
        self.options = resolve_options(options, sequence, self.prompt_end, is_chat=reply_form is not None)
        self.draft = Draft(sequence, self.options) if self.options.draft else None
        self.stats = Stats(prompt_tokens=len(prompt.ids))
        self.output = Output(self.options.stop, self.stats)
        self.logprobs: list[TokenLogprob] | None = None if self.options.logprobs is None else []
        """Those of the output's tokens, and then of any that it has not shown."""
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self.is_decoding = False
        self.error: Exception | None = None
        """Why it has halted, until its reader has been told."""
        self.is_cancelled = False
        self._before_prompt: Checkpoint | None = None
        """While it prefills, the sequence to go back to if that fails."""
        sequence.truncate(sequence.length)  # This cuts nothing, but puts any earlier request out of date.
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

    def raise_error(self) -> None:
        """Raise the error that halted it, if there is one. The next round tries again."""
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None

    # Prefill

    def uncached(self) -> int:
        """How many tokens must be computed for its next one."""
        if self.is_in_sequence():
            return self.sequence.uncached()
        return self.prompt_end - min(self.sequence.cursor.position, self.start)

    def insert_prompt(self, cached: State | None = None) -> None:
        """Put the prompt in the sequence, unless it is there. A `cached` state holds its first tokens."""
        if not self.is_in_sequence():
            self._before_prompt = self.sequence.log.checkpoint(self.start)
            self.sequence.replace(self.start, self.prompt)
            self._version = self.sequence.log.version
        if cached:
            self.sequence.adopt(cached)
            self.stats.prompt_tokens -= cached.position

    # Decode

    def advance(self, logits: Floats) -> None:
        """Choose the next token from the `logits` `[vocab]` after the last, and add it or end."""
        log, output, options = self.sequence.log, self.output, self.options
        token = self._choose(logits)
        if self.is_decoding:
            self.stats.decode_steps += 1
        else:
            self.is_decoding = True
            self._align_with_output()
        if len(log.tokens) >= options.end:  # There was no room for even one token.
            output.finish(options.reason_at_end)
        elif token in options.eos_token_ids:
            output.finish("eos")
        else:
            log.append(token)
            if output.hold(token):  # It completes a stop string.
                self._end_before_stop()
            elif len(log.tokens) >= options.end:
                output.finish(options.reason_at_end)
            else:
                output.release()
        self._version = log.version

    def repair(self) -> None:
        """After an exception or Ctrl-C inside a round: go back to what the reader has been shown."""
        if self.is_decoding:
            self._align_with_output()
        elif self._before_prompt:
            self.sequence.restore(self._before_prompt)
            self._before_prompt, self._version = None, self.sequence.log.version

    def fail(self, error: Exception) -> None:
        self.repair()
        self.error = error

    def _align_with_output(self) -> None:
        """Make the sequence and the text stream end at the output's last piece, or else at the prompt."""
        sequence, output = self.sequence, self.output
        output.drop_held()
        sequence.truncate(self.prompt_end + len(output.token_ids))
        self._version = sequence.log.version
        if self.assets.has_tokenizer:
            # A reply is a text of its own, with no leading space, unless a grammar says otherwise.
            is_new_text = self.reply_form and not (self.reply_form.continues or self.options.is_constrained)
            context = output.token_ids if is_new_text else sequence.log.tokens
            output.set_stream(self.assets.tokenizer.stream(context))

    def _choose(self, logits: Floats) -> int:
        log = self.sequence.log
        length, adapter = len(log.tokens), log.adapter
        logprobs = None if self.logprobs is None else log_softmax(logits)  # The sampler overwrites `logits`.
        token = self.options.sampler(logits, log.tokens)
        if len(log.tokens) != length or log.adapter is not adapter:
            raise RuntimeError("The logits_processor changed the session that it chooses for. Use a fork().")
        if logprobs is not None:
            self._set_logprob(length, logprobs, token)
        return token

    def _set_logprob(self, position: int, logprobs: Floats, token: int) -> None:
        assert self.logprobs is not None
        entry = token_logprob(logprobs, token, self.options.logprobs or 0)
        self.logprobs[position - self.prompt_end :] = [entry]

    def _end_before_stop(self) -> None:
        """The stop string may begin inside a token. Other tokens then spell that token's first part."""
        sequence = self.sequence
        text, whole_ids, rest = self.output.before_stop()
        end = self.prompt_end + len(self.output.token_ids) + len(whole_ids)
        sequence.truncate(end)
        room = sequence.settings.limit - end
        spelling = spell(self.assets.tokenizer, rest, after=sequence.log.tokens, room=room)
        sequence.replace(end, Inputs(spelling))
        if spelling and self.logprobs is not None:
            rows = [row for logits in logits_from(sequence, end - 1) for row in as_array(logits)]
            for index, token in enumerate(spelling):
                self._set_logprob(end + index, log_softmax(rows[index]), token)
        self.output.add(Piece(text, whole_ids + spelling, "stop"))

    # For the server

    def nbytes_at(self, length: int) -> int:
        """About the most memory that its caches take on the way to `length` tokens."""
        sequences = [self.sequence]
        if self.draft and self.draft.model:
            sequences.append(self.draft.model.sequence)
        length = min(length, self.sequence.settings.limit)
        return sum(sequence.cursor.state.nbytes_at(length) for sequence in sequences)

    def score_prompt(self) -> None:
        """Fill `prompt_logprobs`, from the prompt's second token on. The sequence must be empty."""
        self.prompt_logprobs = []

    def add_prompt_logits(self, position: int, logits: Floats) -> None:
        """Take the logits `[n, vocab]` after each token from `position` on."""
        assert self.prompt_logprobs is not None
        following = self.prompt.ids[position + 1 : position + 1 + len(logits)]
        self.prompt_logprobs[position:] = [
            token_logprob(log_softmax(row), token, self.options.logprobs or 0)
            for row, token in zip(logits, following, strict=False)
        ]
