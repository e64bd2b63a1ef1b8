"""Pictures of a mask, a cache and an adapter. They need the `plot` extra.

Each function draws into `ax`, or else into a new figure that pyplot does not know of. A notebook shows such a
figure once, as a cell's value, and it is freed like any other object.
"""

import math
import re
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora import Adapter
from torch_lm_utils.lora.module_paths import bare, layer_of
from torch_lm_utils.lora.update import Update
from torch_lm_utils.runtime.chunk import DecoderChunk
from torch_lm_utils.runtime.log import exclusively
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.runtime.stepping import settle

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["adapter", "cache", "mask"]

_EMPTY, _FILLED = "#eeeeee", "#31688e"
_MAX_GRID_LINES = 64
_MAX_LAYER_LABELS = 16


def mask(mask: Tensor, *, ax: "Axes | None" = None) -> "Figure":
    """Which keys each query sees, in a `MaskBuilder` mask of any dtype, with or without leading 1s."""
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
    """The length of each cached key, by layer. A chunk's cache fills from the right, as in its mask.

    In a session, what lies before a sliding layer's window is grey.
    """
    if isinstance(holder, DecoderChunk):
        state = holder._state
    elif isinstance(holder, Session):
        exclusively([holder._log], partial(settle, holder._log))
        state = holder._log.state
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
    """The Frobenius norm of `scale * b @ a`, by module and layer. A module with no such update is grey.

    A layer's experts are taken together.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must come from load_adapter, but is {type(adapter).__name__}.")
    strengths: dict[tuple[str, int], float] = {}
    for path, update in adapter.items():
        strengths[_place(path)] = math.hypot(strengths.get(_place(path), 0), _strength(update))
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


def _strength(update: Update) -> float:
    if update.a is None or update.b is None:
        return torch.nan
    # The squared norm is trace(BᵀB AAᵀ), which needs only rank-sized matrices.
    squared = ((update.b.mT @ update.b) * (update.a @ update.a.mT)).sum()
    return abs(update.scale) * float(squared.clamp_min(0).sqrt())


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
    figure.savefig(buffer := BytesIO(), format="png")
    return buffer.getvalue()
