"""Log-probabilities of whole sequences, differentiable in an adapter: the torch decoder, with no cache."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.binding import bind
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.errors import ContextOverflowError, UnsupportedError
from torch_lm_utils.export.folder_backend import FolderBackend
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.weights import HEAD, PER_LAYER_PROJECTION, Weights
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.training.recomputing import run_layers

# The logits that exist at once, in as many rows as that makes. Fewer rows would not pay for reading the head.
_LOGITS, _FEWEST_ROWS = 6 * 2**20, 32


class Scored(NamedTuple):
    """A sequence, and the positions of the tokens to score. Those rise, and are at least 1."""

    ids: Sequence[int]
    targets: Sequence[int]


@no_autocast()
def score(engine: Engine, adapter: Adapter | None, sequences: Sequence[Scored]) -> Tensor:
    """The log-probabilities of all the targets, one sequence after another. They share one pass."""
    if isinstance(engine.backend, FolderBackend):
        raise UnsupportedError(
            "An export's weights are inside its programs. Score or train the original model."
        )
    engine.weights.check_files()
    adapter = engine.adapter if adapter is None else adapter
    weights = engine.weights if adapter is None else bind(engine.weights, adapter, differentiable=True)
    for ids, _ in sequences:
        token_ids(ids, weights.vocab_size)
        if len(ids) > weights.config.max_length:
            raise ContextOverflowError(
                f"There are {len(ids):,} tokens to score, but the model takes {weights.config.max_length:,}."
            )
    sequences = [sequence for sequence in sequences if sequence.targets]
    if not sequences:
        return torch.empty(0, dtype=torch.float32, device=weights.device)

    inputs = [ids[: targets[-1]] for ids, targets in sequences]
    modules = Modules([weights] * len(inputs), list(map(len, inputs)), native=engine.backend.name == "native")
    hidden = _run_decoder(
        engine, modules, torch.tensor([token for ids in inputs for token in ids], device="cpu")
    )
    starts = zip(sequences, accumulate(modules.counts, initial=0), strict=False)
    rows = [start + target - 1 for (_, targets), start in starts for target in targets]
    labels = torch.tensor(
        [ids[target] for ids, targets in sequences for target in targets], device=hidden.device
    )
    count = math.ceil(len(rows) / max(_LOGITS // weights.vocab_size, _FEWEST_ROWS))
    parts = zip(hidden[rows].tensor_split(count), labels[:, None].tensor_split(count), strict=True)
    scores = torch.cat([_score_rows(modules, *part) for part in parts])
    engine.weights.check_files()
    return scores


def _run_decoder(engine: Engine, modules: Modules, ids: Tensor) -> Tensor:
    """The last layer's output for `ids`, which are on the CPU."""
    device = engine.weights.device
    hidden = forward.embed(modules, ids.to(device))
    per_layer = None
    if modules.config.per_layer_inputs:
        embeddings = forward.per_layer_embeddings(modules, ids).to(device)
        per_layer = forward.per_layer_inputs(
            modules, modules.linear(PER_LAYER_PROJECTION, hidden), embeddings
        )
    return run_layers(modules, engine.backend.rotary_tables, hidden, per_layer)


def _score_rows(modules: Modules, hidden: Tensor, labels: Tensor) -> Tensor:
    """The log-probability that each row of `hidden` gives its label in `[rows, 1]`. No logits are kept."""
    head = partial(forward.head, Modules(modules.weights[:1], [len(hidden)], native=modules.native))

    def log_probabilities(rows: Tensor) -> Tensor:
        return head(rows).log_softmax(1).gather(1, labels)[:, 0]

    if torch.is_grad_enabled() and _trains_head(modules.weights[0]):
        scores: Tensor = checkpoint(log_probabilities, hidden, use_reentrant=False, preserve_rng_state=False)
        return scores
    if not hidden.requires_grad:
        return log_probabilities(hidden)
    # Each score depends on its own row alone, so its slope can be found now, whatever the loss will be.
    rows = hidden.detach().requires_grad_()
    logits = head(rows)
    all_scores = logits.detach().log_softmax(1)
    scores = all_scores.gather(1, labels)[:, 0]
    errors = all_scores.exp_().scatter_(1, labels, scores.expm1()[:, None])
    (descent,) = torch.autograd.grad(logits, rows, errors)
    return scores - ((hidden - hidden.detach()) * descent).sum(1)


def _trains_head(weights: Weights) -> bool:
    head, gain = weights.linears[HEAD], weights.parameters[f"{weights.config.final_norm}.weight"]
    parts = [gain, *vars(head).values(), *(head.token_rows or ())]
    return any(isinstance(part, Tensor) and part.requires_grad for part in parts)
