"""The inputs and outputs of a fixed-shape program for a range of layers, and their values in each run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.mask import MaskBuilder, visible
from torch_lm_utils.decoder.rotary import RotaryTable, query_scale, rotary_tables
from torch_lm_utils.decoder.state import State
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.blocks import Attention, Experts, QueryGrowth, Rope
from torch_lm_utils.models.config.decoder import DecoderConfig

_MASKED = torch.finfo(torch.float32).min


class Spec(NamedTuple):
    """The name, shape and dtype of one input or output."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


class Run(NamedTuple):
    """The real `rows` of one run of a program, after `left` padded ones. The first is at `position`."""

    state: State
    position: int
    """The state's position, or a later one if a step takes several runs."""
    rows: Tensor
    per_layer: Tensor | None
    left: int


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of a program from `DecoderChunk.export`. docs/programs.md lists them.

    Its caches roll, with the newest entry last, and are returned whole. It takes a mask for every window size
    and rotary rows for every table in the whole model, with full attention's first. So all chunks of a model
    take the same masks and rotary rows.
    """

    config: DecoderConfig
    layers: range
    token_batch: int
    cache_length: int
    cache_dtype: torch.dtype = torch.float32
    mask_dtype: torch.dtype = torch.float32
    split_rotary: bool = False
    capacity: int | None = None
    """The size of caches that do not roll, as in a `FolderSignature`."""
    trims_caches: bool = False
    """Whether attention reads only the filled part of such a cache, which needs shapes that vary."""

    @cached_property
    def masks(self) -> dict[int | None, str]:
        """The input's name for each window."""
        windows = dict.fromkeys(block.window for block in self._by_window)
        return {window: "sliding_" * i + "mask" for i, window in enumerate(windows)}

    @cached_property
    def rotaries(self) -> dict[Rope, list[str]]:
        """The names of the inputs for each table."""
        ropes = dict.fromkeys(block.rope for block in self._by_window if block.rope)
        names = ("cos", "sin") if self.split_rotary else ("rotary",)
        return {rope: ["sliding_" * i + name for name in names] for i, rope in enumerate(ropes)}

    @cached_property
    def query_growth(self) -> QueryGrowth | None:
        return next((block.query_growth for block in self._by_window), None)

    @cached_property
    def tables(self) -> dict[Rope, RotaryTable]:
        return rotary_tables(self.config)

    def check(self) -> None:
        refuse_experts(self.config, self.layers)
        MaskBuilder(self.cache_length, dtype=self.mask_dtype)  # Refuses a dtype that masks cannot have.
        if self.token_batch > self.cache_length:
            raise UnsupportedError(
                f"A program needs token_batch <= cache_length, but they are {self.token_batch} and "
                f"{self.cache_length}: it returns its new keys and values inside the cache."
            )

    def inputs(self) -> list[Spec]:
        config, tokens, rows = self.config, self.token_batch, 1 if self.split_rotary else 2
        specs = [Spec("hidden", (1, tokens, config.hidden_size))]
        mask = (1, 1, tokens, self.cache_length + tokens if self.capacity is None else self.capacity)
        specs += [Spec(name, mask, self.mask_dtype) for name in self.masks.values()]
        for rope, names in self.rotaries.items():
            specs += [Spec(name, (1, rows, tokens, rope.dim)) for name in names]
        if self.query_growth:
            specs.append(Spec("query_scale", (1, tokens, 1)))
        if per_layer := config.per_layer_inputs:
            specs.append(Spec("per_layer_inputs", (1, tokens, config.num_hidden_layers, per_layer.size)))
        if self._states:
            specs.append(Spec("token_mask", (1, tokens, 1)))
        return [*specs, *self._cache_inputs(), *self._states.values()]

    def outputs(self) -> list[Spec]:
        hidden = Spec("next_hidden", (1, self.token_batch, self.config.hidden_size))
        states = [spec._replace(name=f"next_{spec.name}") for spec in self._states.values()]
        return [hidden, *self._cache_outputs(), *states]

    def values(self, run: Run) -> list[Tensor]:
        """The `inputs` for a run."""
        left, right = run.left, self.token_batch - run.left - len(run.rows)
        padded = partial(pad_rows, left=left, size=self.token_batch)
        values = [padded(run.rows), *(self._mask(run, window)[None] for window in self.masks)]
        for rope in self.rotaries:
            both = self.tables[rope].lookup(run.position, self.token_batch, left_pad=left, right_pad=right)
            values += both.split(1) if self.split_rotary else [both]
        if self.query_growth:
            values.append(padded(query_scale(self.query_growth, torch.arange(len(run.rows)) + run.position)))
        if run.per_layer is not None:
            values.append(padded(run.per_layer))
        if self._states:
            values.append(padded(run.rows.new_ones(len(run.rows), 1)))
        snapshots = run.state.snapshots
        latest = snapshots.source if run.position == run.state.position else snapshots.target
        states = [snapshots.buffers[layer][latest][None].clone() for layer in self._states]
        return [*(value[None].to(run.rows.device) for value in values), *self._cache_values(run), *states]

    def store(self, run: Run, outputs: Sequence[Tensor]) -> Tensor:
        """Store a run's new cache entries and states, and return its hidden rows, all without the padding."""
        hidden, *rest = outputs
        caches, snapshots = rest[: len(rest) - len(self._states)], run.state.snapshots
        for layer, state in zip(self._states, rest[len(caches) :], strict=True):
            snapshots.buffers[layer][snapshots.target] = state[0]
        if caches:
            # A rolling cache loses an old entry for each padded row, so only the new entries are taken.
            first, count = run.left - self.token_batch + caches[0].shape[2], len(run.rows)
            positions = torch.arange(run.position, run.position + count, device=hidden.device)
            new = [output[0, :, first : first + count] for output in caches]
            for layer, keys, values in zip(self.owners, new, new[len(self.owners) :], strict=False):
                run.state.caches[layer].write(positions, keys, values)
        return hidden[0, run.left : run.left + len(run.rows)]

    @cached_property
    def owners(self) -> dict[int, Attention]:
        """The layers that have a KV cache of their own."""
        blocks = self.config.attention_layers.items()
        return {index: block for index, block in blocks if index in self.layers and block.kv_source is None}

    @property
    def _by_window(self) -> list[Attention]:
        return sorted(self.config.attention_layers.values(), key=lambda block: block.window or 0)

    @cached_property
    def _states(self) -> dict[int, Spec]:
        return {
            index: Spec(f"state_{index}", (1, block.state_size(self.config.hidden_size)))
            for index, block in self.config.recurrent_layers.items()
            if index in self.layers
        }

    def _caches(self, prefix: str, length: int) -> list[Spec]:
        shapes = {index: (1, block.kv_heads, length, block.head_dim) for index, block in self.owners.items()}
        return [
            Spec(f"{prefix}{kind}_cache_{index}", shape, self.cache_dtype)
            for kind in "kv"
            for index, shape in shapes.items()
        ]

    def _cache_inputs(self) -> list[Spec]:
        return self._caches("", self.cache_length)

    def _cache_outputs(self) -> list[Spec]:
        return self._caches("next_", self.cache_length)

    def _cache_values(self, run: Run) -> list[Tensor]:
        length = self.cache_length
        held = _keys_then_values(run, self.owners, run.position - length, run.position)
        return [F.pad(entries, (0, 0, length - entries.shape[1], 0))[None] for entries in held]

    def _mask(self, run: Run, window: int | None) -> Tensor:
        tokens, reach = self.token_batch, self.cache_length + 1
        builder = MaskBuilder(self.cache_length, dtype=self.mask_dtype, window=min(window or reach, reach))
        right = tokens - run.left - len(run.rows)
        return builder.build(tokens, run.position, left_pad=run.left, right_pad=right)


@dataclass(frozen=True, kw_only=True)
class FolderSignature(Signature):
    """The inputs and outputs of a program in an exported folder. Its caches have position `p` at index `p`.

    The program returns only the new entries or, if `in_place`, writes them itself. Padding is on the right.
    """

    capacity: int = field()
    in_place: bool

    def _cache_inputs(self) -> list[Spec]:
        caches = self._caches("", self.capacity)
        if self.in_place:  # The same memory, as the runtime's operator takes it.
            caches = [spec._replace(shape=(*spec.shape[1:3], 1, spec.shape[3])) for spec in caches]
        return [Spec("position", (1,), torch.int64), *caches] if caches else []

    def _cache_outputs(self) -> list[Spec]:
        return [] if self.in_place else self._caches("new_", self.token_batch)

    def _cache_values(self, run: Run) -> list[Tensor]:
        plans = run.state.plans
        if self.layers not in plans:
            buffers = _keys_then_values(run, self.owners, 0, self.capacity)
            plans[self.layers] = [buffer.unsqueeze(2 if self.in_place else 0) for buffer in buffers]
        views = cast(list[Tensor], plans[self.layers])
        return [torch.tensor([run.position], device="cpu"), *views] if views else []

    def _mask(self, run: Run, window: int | None) -> Tensor:
        keys = torch.arange(self.capacity, device="cpu")
        return additive_mask(keys[run.position : run.position + self.token_batch], keys, window)


def additive_mask(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """What to add to the scores `[queries, keys]`, given their positions."""
    return torch.where(visible(queries, keys, window), 0, _MASKED).float()


def refuse_experts(config: DecoderConfig, layers: range) -> None:
    if any(isinstance(branch.block, Experts) for index in layers for branch in config.layers[index].walk()):
        raise UnsupportedError(
            "A fixed-shape program cannot hold a mixture of experts, "
            f"which this {config.model_type} model has."
        )


def pad_rows(rows: Tensor, left: int, size: int) -> Tensor:
    """`size` rows: `left` rows of zeros, then `rows`, and then more zeros."""
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (left, size - left - len(rows)))


def _keys_then_values(run: Run, layers: Iterable[int], first: int, end: int) -> list[Tensor]:
    """Views of these layers' entries from position `first` to `end`, in the order of a program's inputs."""
    held = [run.state.caches[layer].read(first, end) for layer in layers]
    return [entries.keys for entries in held] + [entries.values for entries in held]
