"""What the layers make of some tokens: their outputs, and their attention weights."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.decoder.attention import attention_weights
from torch_lm_utils.decoder.backends.base import Segment
from torch_lm_utils.decoder.backends.eager import StateHistory, modules_of
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.folder_backend import FolderBackend
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import layer_prefix
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.stepping import embeddings_of, run_model, slices_from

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


def hidden_states(sequence: TokenSequence, start: int, layers: Sequence[int]) -> Tensor:
    """The outputs of `layers` for the tokens from `start`: `[len(layers), n, hidden]`."""
    states = _zeros(sequence, len(layers), sequence.length - start, sequence.config.hidden_size)
    for positions, outputs in _layer_outputs(sequence, start, layers):
        for rows, layer in zip(states, layers, strict=True):
            rows[positions.start - start : positions.stop - start] = outputs[layer]
    return states


def attention_maps(sequence: TokenSequence, start: int, layers: Sequence[int]) -> Tensor:
    """The attention weights of `layers` for the tokens from `start`: `[len(layers), heads, n, position]`.

    The kernels never hold a whole row of weights. So after each step they are computed again in torch, from
    the layer's input and the cached keys.
    """
    maps = _zeros(sequence, *_attention_shape(sequence, start, layers))
    for positions, outputs in _layer_outputs(sequence, start, [layer - 1 for layer in layers]):
        for heads, layer in zip(maps, layers, strict=True):
            rows = heads[:, positions.start - start : positions.stop - start]
            _write_weights(sequence, layer, positions, outputs[layer - 1], rows)
    return maps


def _layer_outputs(
    sequence: TokenSequence, start: int, layers: Sequence[int]
) -> Iterator[tuple[range, dict[int, Tensor]]]:
    """For each step from `start`: its tokens' positions, and the output `[n, hidden]` of each of `layers`.

    The output of layer -1 is the input of layer 0.
    """
    outputs: dict[int, Tensor] = {}

    def keep(layer: int, rows: Tensor) -> None:
        outputs[layer] = rows.clone()

    for part, skipped in slices_from(sequence, start):
        first = sequence.cursor.position + skipped
        if -1 in layers:
            keep(-1, embeddings_of(part))
        run_model([part], "nothing", {layer: partial(keep, layer) for layer in layers if layer >= 0})
        positions = range(first, sequence.cursor.position)
        yield positions, {layer: rows[skipped:] for layer, rows in outputs.items()}


def _attention_shape(sequence: TokenSequence, start: int, layers: Sequence[int]) -> torch.Size:
    config = sequence.config
    if isinstance(sequence.backend, FolderBackend):
        raise UnsupportedError(
            "An export's attention weights stay inside its programs. Use the original model."
        )
    if recurrent := [layer for layer in layers if layer not in config.attention_layers]:
        raise ValueError(
            f"Layer {recurrent[0]} is recurrent, and has no attention weights. "
            f"The attention layers are {list(config.attention_layers)}."
        )
    heads = max((config.attention_layers[layer].heads for layer in layers), default=0)
    shape = torch.Size([len(layers), heads, sequence.length - start, sequence.length])
    if (size := 4 * shape.numel()) > _MAX_ATTENTION_BYTES:
        raise ValueError(
            f"Attention weights of {list(shape)} would take {format_bytes(size)}, and the limit is "
            f"{format_bytes(_MAX_ATTENTION_BYTES)}. Choose fewer layers=, or feed the earlier tokens first."
        )
    return shape


@no_autocast()
def _write_weights(
    sequence: TokenSequence, layer: int, positions: range, inputs: Tensor, out: Tensor
) -> None:
    """Fill `out` `[heads, n, position]` for the tokens that the state has just taken."""
    config, state = sequence.config, copy.copy(sequence.cursor.state)
    state.rewind(positions.start)
    segment = Segment(sequence.weights, state, len(positions))
    places = torch.arange(positions.start, positions.stop, device=out.device)
    history = StateHistory(segment, places, sequence.backend.rotary_tables)

    block, modules = config.attention_layers[layer], modules_of([segment]).under(layer_prefix(layer))
    x = modules.norm(config.layers[layer].mixer.norm_before, inputs)
    weights = attention_weights(block, modules.under(block.prefix), layer, history, x)
    window = history.key_positions(block.cache_owner(layer))
    recent, kept = weights.tensor_split([len(window)], dim=2)
    out[: block.heads, :, window.start : window.stop] = recent
    out[: block.heads, :, : kept.shape[2]] += kept


def _zeros(sequence: TokenSequence, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=sequence.weights.device)
