"""Changes to an update's stored form that several formats need. None of them changes what it does."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import mode

from torch_lm_utils.lora.update import Update


def with_one_alpha(updates: Mapping[str, Update]) -> tuple[float, dict[str, Update]]:
    """The most usual alpha other than 0, and `updates` with B taking up whatever else their scales need.

    llama.cpp has one alpha for a whole adapter, and its converter ignores PEFT's `alpha_pattern`.
    """
    alphas = [update.scale * update.rank for update in updates.values()]
    alpha = mode([alpha for alpha in alphas if alpha] or [1.0])
    return alpha, {
        path: _with_alpha(update, alpha) if update.rank else update for path, update in updates.items()
    }


def _with_alpha(update: Update, alpha: float) -> Update:
    factor = update.scale * update.rank / alpha
    update = update.mapped(lambda part, tensor: factor * tensor if part in ("b", "b_bias") else tensor)
    return replace(update, scale=alpha / update.rank)
