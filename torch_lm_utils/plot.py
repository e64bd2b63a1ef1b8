"""Plots of attention weights, a mask, a cache and an adapter. They need the `plot` extra.

Each function draws into the axes `ax`, or else into a new figure that pyplot does not know of, and returns
the figure. A notebook shows a new one once, as a cell's value, and it is freed like any other object.
"""

import math
import re
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.chunks.chunk import DecoderChunk
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora import Adapter
from torch_lm_utils.lora.module_paths import bare, layer_of
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.sequence.stepping import catch_up

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["adapter", "attention", "cache", "mask"]

_EMPTY, _FILLED = "#eeeeee", "#31688e"
_MAX_GRID_LINES = 64
_MAX_LAYER_LABELS = 16
_MAX_TOKEN_LABELS = 64


def attention(weights: Tensor, *, tokens: Sequence[str] | None = None, ax: "Axes | None" = None) -> "Figure":
    """Draw how much each token attends to those before it.

    Args:
        weights: `[..., n, position]` from `Session.attention`. The mean is taken over any layers and heads in
            front, so index it to see one.
        tokens: The text of each of the `position` tokens, to label the axes. Past 64, only some are shown.

    Raises:
        ValueError: The weights have another shape, or there is not one text for each token.
    """
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights must be a tensor from Session.attention, not {type(weights).__name__}.")
    if weights.ndim < 2 or not weights.numel() or weights.shape[-2] > weights.shape[-1]:
        raise ValueError(f"weights must be [..., n, position], but have shape {list(weights.shape)}.")
    queries, keys = weights.shape[-2:]
    if tokens is not None and (len(tokens) != keys or not all(isinstance(text, str) for text in tokens)):
        raise ValueError(
            f"tokens must be {keys} texts, such as [tokenizer.decode([i]) for i in session.tokens]."
        )
    figure, ax = _canvas(ax, height=min(2.5 + 0.15 * queries, 8))
    from matplotlib.colors import PowerNorm

    mean, first = weights.float().reshape(-1, queries, keys).mean(0), keys - queries
    # The first token often takes most of the weight, and on a linear scale it would hide the rest.
    style: dict[str, Any] = {"norm": PowerNorm(0.5, vmin=0), "aspect": "auto", "cmap": "viridis"}
    image = ax.imshow(mean.numpy(force=True), extent=(-0.5, keys - 0.5, keys - 0.5, first - 0.5), **style)
    figure.colorbar(image, ax=ax, label="weight")
    if tokens is not None:
        for axis, start, rotation in ((ax.xaxis, 0, 90), (ax.yaxis, first, 0)):
            ticks = range(start, keys, -(-(keys - start) // _MAX_TOKEN_LABELS))
            labels = [repr(tokens[tick])[1:-1] for tick in ticks]
            axis.set_ticks(ticks, labels, parse_math=False, rotation=rotation, fontsize="small")
    ax.set(title="Attention", xlabel="key", ylabel="query")
    return figure


def mask(mask: Tensor, *, ax: "Axes | None" = None) -> "Figure":
    """Draw which keys each query sees.

    Args:
        mask: `[queries, keys]` in any dtype, from `MaskBuilder.build` or `export_inputs`. Leading 1s are
            fine.

    Raises:
        ValueError: The mask has another shape.
    """
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, such as MaskBuilder.build gives, not {type(mask).__name__}.")
    if mask.ndim < 2 or not mask.numel() or mask.shape[:-2].numel() != 1:
        raise ValueError(f"mask must be [queries, keys], but has shape {list(mask.shape)}.")
    queries, keys = mask.shape[-2:]
    visible = (mask if mask.dtype == torch.bool else mask == 0).reshape(queries, keys)
    figure, ax = _canvas(ax, height=2.8)
    from matplotlib.colors import ListedColormap

    ax.imshow(
        visible.numpy(force=True), cmap=ListedColormap([_EMPTY, _FILLED]), vmin=0, vmax=1, aspect="auto"
    )
    if max(queries, keys) <= _MAX_GRID_LINES:
        ax.set_aspect("equal")
        ax.hlines([row - 0.5 for row in range(1, queries)], -0.5, keys - 0.5, color="white", linewidth=0.6)
        ax.vlines([key - 0.5 for key in range(1, keys)], -0.5, queries - 0.5, color="white", linewidth=0.6)
    if keys > queries:
        ax.axvline(keys - queries - 0.5, color="black", linewidth=1)
    label = f"key: {keys - queries:,} cached | {queries:,} new" if keys > queries else "key"
    ax.set(title="Mask (dark is visible)", xlabel=label, ylabel="query")
    return figure


def cache(holder: DecoderChunk | Session, *, ax: "Axes | None" = None) -> "Figure":
    """Draw the norm of each cached key, by layer. What a layer does not hold or see is grey.

    With `keep_first`, only the recent part of the window is drawn.

    Args:
        holder: A chunk, whose cache fills from the right as in its mask. Or a session, which first computes
            any tokens that it has not cached yet.
    """
    if isinstance(holder, DecoderChunk):
        state = holder._state
    elif isinstance(holder, Session):
        with holder._transaction() as sequence:
            catch_up(sequence)
        state = sequence.cursor.state
    else:
        raise TypeError(f"plot.cache takes a DecoderChunk or a Session, not {type(holder).__name__}.")
    rows = [keys.float().norm(dim=(0, 2)) for keys, _ in state.visible()]
    held, first = max(map(len, rows)), state.layers.start
    lengths = torch.stack([F.pad(row, (held - len(row), 0), value=torch.nan) for row in rows])
    if isinstance(holder, DecoderChunk):
        start, end, label = 0, holder.cache_length, "slot"
        title = f"Cache: {held:,} of {holder.cache_length:,} slots"
    else:
        start, end, label = holder.position - held, max(1, holder.position), "position"
        title = f"Cache: {held:,} tokens"

    figure, ax = _canvas(ax, height=3.2)
    bottom, top = first + len(lengths) - 0.5, first - 0.5
    if held:
        extent = (end - held - 0.5, end - 0.5, bottom, top)
        image = ax.imshow(lengths.numpy(force=True), extent=extent, aspect="auto", vmin=0, cmap="viridis")
        figure.colorbar(image, ax=ax, label="length of the key")
    ax.set(title=title, xlabel=label, ylabel="layer", xlim=(start - 0.5, end - 0.5), ylim=(bottom, top))
    return figure


def adapter(adapter: Adapter, *, ax: "Axes | None" = None) -> "Figure":
    """Draw how much an adapter changes each module of each layer: the Frobenius norm of `scale * b @ a`.

    A layer's experts are taken together. DoRA's magnitudes and replaced weights are not counted, and a module
    with no low-rank update is grey.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must come from load_adapter, but is {type(adapter).__name__}.")
    strengths: dict[tuple[str, int], float] = {}
    for path, update in adapter.items():
        place = _place(path)
        strengths[place] = math.hypot(strengths.get(place, 0), update.norm)
    modules = list(dict.fromkeys(module for module, _ in strengths))
    layers = sorted({layer for _, layer in strengths})
    grid = [[strengths.get((module, layer), torch.nan) for layer in layers] for module in modules]

    figure, ax = _canvas(ax, height=min(1.4 + 0.25 * len(modules), 12))
    image = ax.imshow(grid, aspect="auto", vmin=0, cmap="viridis")
    figure.colorbar(image, ax=ax, label="norm of the update")
    ticks = range(0, len(layers), -(-len(layers) // _MAX_LAYER_LABELS))
    ax.set_xticks(ticks, [str(layers[tick]) if layers[tick] >= 0 else "none" for tick in ticks])
    ax.set_yticks(range(len(modules)), modules, parse_math=False)
    ax.set(title="Adapter strength", xlabel="layer")
    return figure


def _place(path: str) -> tuple[str, int]:
    """A module's name without its layer and expert, and that layer, or -1 outside the layers."""
    layer = layer_of(path)
    name = bare(path).replace(f".{layer}.", ".*.", 1).removeprefix("layers.*.")
    return re.sub(r"\.experts\.[0-9]+\.", ".experts.*.", name), -1 if layer is None else layer


def _canvas(ax: "Axes | None", height: float) -> "tuple[Figure, Axes]":
    import_extra("matplotlib")
    from matplotlib.figure import Figure

    if ax is None:
        new = Figure(figsize=(8, height), layout="constrained")
        # IPython learns how to show a figure only when pyplot is first used.
        vars(new)["_repr_png_"] = partial(_png, new)
        ax = new.add_subplot()
    ax.set_facecolor(_EMPTY)
    ax.locator_params(integer=True, min_n_ticks=1)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def _png(figure: "Figure") -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
