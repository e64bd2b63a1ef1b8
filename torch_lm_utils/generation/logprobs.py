"""The log-probabilities of a request's tokens, for the option `logprobs`."""

from torch_lm_utils.sampling.logprobs import TokenLogprob, log_softmax, token_logprob
from torch_lm_utils.sampling.processors import Floats
from torch_lm_utils.sampling.sampler import Sampler
from torch_lm_utils.sequence.sequence import Slice, TokenSequence
from torch_lm_utils.sequence.stepping import as_array, head_in_parts, logits_from, run_model


class Logprobs(list[TokenLogprob]):
    """An entry for each token from position `start` on. Scoring a position again drops those after it."""

    def __init__(self, start: int, alternatives: int) -> None:
        super().__init__()
        self._start, self._alternatives = start, alternatives

    def sample(self, sampler: Sampler, logits: Floats, tokens: list[int]) -> int:
        """Choose the token after `tokens`, and score it."""
        logprobs = log_softmax(logits)  # The sampler overwrites `logits`.
        token = sampler(logits, tokens)
        self._set(len(tokens), logprobs, token)
        return token

    def score_slice(self, part: Slice) -> Floats:
        """Run a slice of a prompt, score the token after each of its own, and give its last few logits."""
        sequence, position = part.sequence, part.sequence.cursor.position + 1
        for logits in map(as_array, head_in_parts(sequence, run_model([part], "hidden"))):
            self._score(sequence, position, logits)
            position += len(logits)
        return logits

    def score_from(self, sequence: TokenSequence, position: int) -> None:
        for logits in map(as_array, logits_from(sequence, position - 1)):
            self._score(sequence, position, logits)
            position += len(logits)

    def _score(self, sequence: TokenSequence, position: int, logits: Floats) -> None:
        for index, token in enumerate(sequence.log.tokens[position : position + len(logits)]):
            self._set(position + index, log_softmax(logits[index]), token)

    def _set(self, position: int, logprobs: Floats, token: int) -> None:
        self[position - self._start :] = [token_logprob(logprobs, token, self._alternatives)]
