"""What the layers make of some tokens: their outputs, and their attention weights."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.decoder.attention import attention_weights
from torch_lm_utils.decoder.backends.base import Segment
from torch_lm_utils.decoder.backends.eager import StateHistory, modules_of
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.folder_backend import FolderBackend
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.weights import layer_prefix
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.runtime.log import TokenLog
from torch_lm_utils.runtime.stepping import layer_outputs

# Attention weights grow with the square of the length, so a long text would exhaust the memory.
_MAX_ATTENTION_BYTES = 4 * 10**9


def layer_index(config: DecoderConfig, layer: int) -> int:
    """A caller's layer, which counts from the end if it is negative."""
    count = config.num_hidden_layers
    return count_of("a layer", layer, -count, count - 1) % count


def layer_indices(config: DecoderConfig, layers: Iterable[int] | None, default: Iterable[int]) -> list[int]:
    """A caller's `layers=`."""
    if layers is not None and not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list or a range of layers, such as [{layers!r}].")
    return [layer_index(config, layer) for layer in (default if layers is None else layers)]


def hidden_states(log: TokenLog, start: int, layers: Sequence[int]) -> Tensor:
    """The outputs of `layers` for the tokens from `start`: `[len(layers), n, hidden]`."""
    found = _zeros(log, len(layers), len(log.tokens) - start, log.base.weights.config.hidden_size)
    for positions, outputs in layer_outputs(log, start, layers):
        for own, layer in zip(found, layers, strict=True):
            own[positions.start - start : positions.stop - start] = outputs[layer]
    return found


def attention_maps(log: TokenLog, start: int, layers: Sequence[int]) -> Tensor:
    """The attention weights of `layers` for the tokens from `start`: `[len(layers), heads, n, position]`.

    The kernels never hold a whole row of weights. So after each step they are computed again in torch, from
    the layer's input and the cached keys.
    """
    found = _zeros(log, *_attention_shape(log, start, layers))
    for positions, outputs in layer_outputs(log, start, [layer - 1 for layer in layers]):
        for own, layer in zip(found, layers, strict=True):
            rows = own[:, positions.start - start : positions.stop - start]
            _write_weights(log, layer, positions, outputs[layer - 1], rows)
    return found


def _attention_shape(log: TokenLog, start: int, layers: Sequence[int]) -> torch.Size:
    config = log.base.weights.config
    if isinstance(log.base.backend, FolderBackend):
        raise UnsupportedError(
            "An export's attention weights stay inside its programs. Use the original model."
        )
    if recurrent := [layer for layer in layers if layer not in config.attention_layers]:
        raise ValueError(
            f"Layer {recurrent[0]} is recurrent, and has no attention weights. "
            f"The attention layers are {list(config.attention_layers)}."
        )
    heads = max((config.attention_layers[layer].heads for layer in layers), default=0)
    shape = torch.Size([len(layers), heads, len(log.tokens) - start, len(log.tokens)])
    if (size := 4 * shape.numel()) > _MAX_ATTENTION_BYTES:
        raise ValueError(
            f"Attention weights of {list(shape)} would take {format_bytes(size)}, and the limit is "
            f"{format_bytes(_MAX_ATTENTION_BYTES)}. Choose fewer layers=, or feed the earlier tokens first."
        )
    return shape


@no_autocast()
def _write_weights(log: TokenLog, layer: int, positions: range, inputs: Tensor, out: Tensor) -> None:
    """Fill `out` `[heads, n, position]` for the tokens that the state has just taken."""
    config, state = log.base.weights.config, copy.copy(log.state)
    state.rewind(positions.start)
    segment = Segment(log.binding.weights, state, len(positions))
    places = torch.arange(positions.start, positions.stop, device=out.device)
    history = StateHistory(segment, places, log.base.backend.rotary_tables)

    block, modules = config.attention_layers[layer], modules_of([segment]).under(layer_prefix(layer))
    x = modules.norm(config.layers[layer].mixer.norm_before, inputs)
    weights = attention_weights(block, modules.under(block.prefix), layer, history, x)
    window = history.key_positions(block.cache_owner(layer))
    recent, kept = weights.tensor_split([len(window)], dim=2)
    out[: block.heads, :, window.start : window.stop] = recent
    out[: block.heads, :, : kept.shape[2]] += kept


def _zeros(log: TokenLog, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=log.base.weights.device)
