"""Changes to an update's stored form that several formats need."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import mode

from torch import Tensor

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.readers.gguf.conversions import rotary_order

HEAD_COUNTS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
"""The projections that rope turns, and the config's field for their heads."""


def rotary_rows(path: str, update: Update, heads: int) -> Tensor:
    """Where transformers' rows of a q or k projection are, when each rotary pair is side by side."""
    rows = update.shape[0]
    if rows % (2 * heads):
        raise AdapterError(
            f"{path} has {rows} rows, which are not {heads} heads. Is config= its base model's?"
        )
    return rotary_order(rows, rows // heads)


def with_rows(update: Update, order: Tensor) -> Update:
    return update.mapped(lambda part, tensor: tensor if part == "a" else tensor[order])


def with_one_alpha(updates: Mapping[str, Update]) -> tuple[float, dict[str, Update]]:
    """The most usual alpha other than 0, and `updates` with B taking up whatever else their scales need.

    llama.cpp has one alpha for a whole adapter, and its converter ignores PEFT's `alpha_pattern`.
    """
    alphas = [update.scale * update.rank for update in updates.values()]
    alpha = mode([alpha for alpha in alphas if alpha] or [1.0])
    return alpha, {path: _with_alpha(update, alpha) for path, update in updates.items()}


def _with_alpha(update: Update, alpha: float) -> Update:
    if not update.rank:
        return update
    factor = update.scale * update.rank / alpha
    update = update.mapped(lambda part, tensor: factor * tensor if part in ("b", "b_bias") else tensor)
    return replace(update, scale=alpha / update.rank)
