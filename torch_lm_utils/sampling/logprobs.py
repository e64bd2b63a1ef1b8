"""How likely the model found a token, before any processor, penalty or temperature."""

from typing import NamedTuple

import numpy as np

from torch_lm_utils.sampling.processors import Floats


class TokenLogprob(NamedTuple):
    """A generated token, and how likely the model found it.

    Attributes:
        token_id: The token.
        logprob: The natural logarithm of its probability.
        top: The likeliest tokens at its position, as `(token_id, logprob)`, best first.
    """

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


def log_softmax(logits: Floats) -> Floats:
    """Returns a new array. It avoids torch, whose threads would spin and take cores from the decoder."""
    with np.errstate(under="ignore", invalid="ignore"):
        shifted: Floats = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted


def token_logprob(logprobs: Floats, token: int, alternatives: int) -> TokenLogprob:
    """The entry for `token`, from all tokens' `logprobs` `[vocab]`."""
    top: list[tuple[int, float]] = []
    if alternatives:
        floor = np.partition(logprobs, -min(alternatives, len(logprobs)))[-alternatives:][0]
        ids = np.flatnonzero(logprobs >= floor)
        ids = ids[np.argsort(-logprobs[ids], kind="stable")[:alternatives]]
        top = list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    return TokenLogprob(token, logprobs.item(token), top)
