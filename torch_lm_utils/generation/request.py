"""One prompt and its continuation: which tokens it takes, and when it ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_lm_utils.generation.drafts.draft import Draft
from torch_lm_utils.generation.logprobs import Logprobs
from torch_lm_utils.generation.options import resolve_options
from torch_lm_utils.generation.output import Output
from torch_lm_utils.generation.rounds.resumable import Resumable
from torch_lm_utils.generation.stopping import end_before_stop
from torch_lm_utils.sampling.processors import Floats
from torch_lm_utils.sampling.sampler import on_host
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.sequence.sequence import Slice, TokenSequence
from torch_lm_utils.sequence.stepping import seek
from torch_lm_utils.text.replies.parsing import ReplyForm


class Request(Resumable):
    """What the scheduler runs: it prefills, and then decodes until its `output` has a stop reason.

    Its base has the `sequence`, the `prompt`, the flag `is_decoding`, and all that recovers from an error.
    """

    def __init__(
        self,
        sequence: TokenSequence,
        start: int,
        prompt: Inputs,
        options: Mapping[str, Any],
        reply_form: ReplyForm | None = None,
    ) -> None:
        """The sequence keeps its first `start` tokens and their cache, and `prompt` will follow them."""
        super().__init__(sequence, start, prompt)
        self.options = resolve_options(options, sequence, self.prompt_end, reply_form)
        self.output = Output(self.assets, self.options.stop, self.stats, self.options.is_new_text)
        self.reply_form = reply_form
        self.draft = Draft(sequence, self.options) if self.options.draft else None
        alternatives = self.options.logprobs
        self.logprobs = None if alternatives is None else Logprobs(self.prompt_end, alternatives)
        self.prompt_logprobs: Logprobs | None = None

    def needs_prefill(self) -> bool:
        return not self.is_decoding or self.has_lost_cache()  # As after a new adapter or hook.

    def prompt_slice(self) -> Slice:
        """Append the prompt to the sequence, and give the next of its tokens that the cache lacks."""
        self.insert_prompt()
        seek(self.sequence, self.sequence.length - 1)  # Only moves back if the whole prompt was cached.
        return self.sequence.next_slice(self.slice_limit())  # Usually 512.

    def uncached_slice(self, guesses: Sequence[int] = ()) -> Slice:
        """All that the cache lacks: the end of the prompt, or else the token that was sampled last."""
        self.sequence.rewind(self.sequence.length - 1)  # Only drops what a draft guessed wrongly.
        return self.sequence.next_slice(self.sequence.length, guesses)

    def advance(self, logits: Floats | Tensor) -> None:
        """Sample a token from the `logits` `[vocab]` after the last one, and add it or end."""
        log, output, options = self.sequence.log, self.output, self.options
        if self.logprobs is None:
            token = options.sampler(logits, log.tokens)
        else:
            token = self.logprobs.sample(options.sampler, on_host(logits), log.tokens)
        if self.is_decoding:
            self.stats.decode_steps += 1
        else:  # The first token ends the prefill.
            output.start_stream(log.tokens)
            self.is_decoding = True
        if len(log.tokens) >= options.end:  # max_new_tokens=0, or the session is full.
            output.finish(options.reason_at_end)
        elif token in options.eos_token_ids:
            output.finish("eos")
        else:
            log.append(token)  # The next step runs it.
            completes_stop_string = output.hold(token)
            if completes_stop_string:
                end_before_stop(self, self.logprobs)
            elif len(log.tokens) >= options.end:
                output.finish(options.reason_at_end)
            else:
                output.release()  # Its text becomes a piece, which is what the reader waits for.

    def __repr__(self) -> str:
        return f"Request({self.output.stop_reason or 'unfinished'}: {self.stats})"

    # For the server

    def score_prompt(self) -> None:
        """Fill `prompt_logprobs`, from the prompt's second token on. The sequence must be empty."""
        self.prompt_logprobs = Logprobs(1, self.options.logprobs or 0)

    def run_scored_slice(self, part: Slice) -> None:
        assert self.prompt_logprobs is not None
        logits = self.prompt_logprobs.score_slice(part)
        if part.is_last:
            self.advance(logits[-1])

    def nbytes_at(self, length: int) -> int:
        """About the most memory that its caches take on the way to `length` tokens."""
        sequences = [self.sequence]
        if self.draft and self.draft.model:
            sequences.append(self.draft.model.sequence)
        length = min(length, self.sequence.settings.limit)
        return sum(sequence.cursor.state.nbytes_at(length) for sequence in sequences)
