"""The tokens that two models are compared on, and how far apart their outputs are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.display import Summarized, Summary
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.model import Model

MAX_KL = {None: 1e-6, "int8": 0.02, "int6": 0.06, "int5": 0.2, "int4": 0.5, "int3": 1.0}
"""Float32 rounding alone gives under 1e-8. The quantised limits tell a broken model from a lossy one."""
LAYER_TOLERANCE = 1e-3
_MAX_TOKENS = 1024
_RANDOM_TOKENS = 128
DECODED_TOKENS = 16
_TEXT = (
    "The ferry left the harbour at 6:45, a little before sunrise, with eleven passengers and a crate of "
    "oranges on board. For the first hour the sea was calm, and most people slept. Then the wind turned to "
    "the north, and the captain, who had made the crossing more than four thousand times, slowed the engines "
    'and asked for a cup of coffee. "We will be late," she said, "but we will be dry." A boy near the window '
    "counted the waves, and wrote each hundred in a notebook. His grandfather explained that tides are "
    "caused by the pull of the moon, and that they come about fifty minutes later every day. By noon the "
    "island was in sight: a church, a lighthouse, and a row of white houses along the quay."
)


class Outputs(NamedTuple):
    hidden: Tensor
    """Each layer's output, `[layers, n, hidden]`."""
    logits: Tensor
    """`[n, vocab]`."""


@dataclass(frozen=True)
class Difference:
    """One of our runs, against the reference."""

    weights: str
    kl: float
    """The mean KL divergence of the next token's distribution, in nats."""
    max_kl: float
    top1: float
    """The share of positions that have the same likeliest token."""
    logit_error: float
    distances: Tensor
    """Of each layer's output for each token, relative to its length: `[layers, n]`."""

    @classmethod
    def of(cls, weights: str, actual: Outputs, expected: Outputs, max_kl: float) -> "Difference":
        kl = 0.0
        for logits, reference in zip(actual.logits, expected.logits, strict=True):
            # In float32, the rounding of this sum would be larger than the divergence.
            log_q, log_p = logits.double().log_softmax(0), reference.double().log_softmax(0)
            kl += float((log_p.exp() * (log_p - log_q)).sum())
        lengths = expected.hidden.norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
        return cls(
            weights,
            kl / len(actual.logits),
            max_kl,
            top1=float((actual.logits.argmax(1) == expected.logits.argmax(1)).float().mean()),
            logit_error=float((actual.logits - expected.logits).abs().max()),
            distances=(actual.hidden - expected.hidden).norm(dim=-1) / lengths,
        )

    @property
    def agrees(self) -> bool:
        return self.kl <= self.max_kl

    def cells(self, tolerance: float, errors: Tensor, names: Iterable[object]) -> list[str]:
        """A row of an `Agreement`. It ends with the first of the named errors that is too large, or NaN."""
        pairs = zip(names, errors.tolist(), strict=False)
        first = next((f"{name} (by {error:.1%})" for name, error in pairs if not error <= tolerance), "none")
        figures = f"{self.kl:.1e}", f"{self.max_kl:.1e}", f"{self.top1:.1%}", f"{self.logit_error:.1e}"
        return [self.weights, *figures, first]


@dataclass(frozen=True, repr=False)
class Agreement(Summarized):
    """Whether a model agrees with the `reference`, and a table that names the first `part` that does not."""

    agrees: bool
    reference: str
    facts: Mapping[str, object]
    differences: list[Difference]
    part: str
    rows: list[list[str]]

    def _summary(self) -> Summary:
        verdict = "Agrees with" if self.agrees else "DIFFERS from"
        columns = (
            "weights",
            "mean KL",
            "limit",
            "top-1",
            "max logit error",
            f"first {self.part} that differs",
        )
        return Summary(f"{verdict} {self.reference}", self.facts, columns, self.rows)


def ids_to_compare(model: Model, adapter: Adapter | None, text: str | None) -> list[int]:
    """Of `text` or a built-in passage, or random ones for a model with no tokenizer."""
    session = model.session(adapter=adapter)
    if text is None and not session._sequence.log.binding.assets.has_tokenizer:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (_RANDOM_TOKENS,), generator=generator).tolist()
    elif text == "":
        raise ValueError("The text to compare on is empty.")
    else:
        ids = session.tokenizer.encode(text or _TEXT)
    return ids[: min(_MAX_TOKENS, model.config.max_length)]


def outputs_of(
    model: Model,
    adapter: Adapter | None,
    ids: list[int],
    layers: Sequence[int] | None = None,
    cache_dtype: torch.dtype = torch.float32,
) -> Outputs:
    """Prefill and decode have kernels of their own, so the last tokens go one at a time."""
    session = model.session(adapter=adapter, cache_dtype=cache_dtype)
    split = max(1, len(ids) - DECODED_TOKENS)
    steps = [ids[:split], *([token] for token in ids[split:])]
    hidden = [session.hidden_states(step, layers=layers) for step in steps]
    logits = [model.head(states[-1], adapter=adapter) for states in hidden]
    return Outputs(torch.cat(hidden, dim=1).cpu(), torch.cat(logits).cpu())
