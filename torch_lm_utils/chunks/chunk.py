"""A range of layers with its state, behind the fixed-shape interface of an on-device runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.arguments import count_of, hidden_rows
from torch_lm_utils.chunks.programs import (
    LoadedProgram,
    LoraTargets,
    ProgramSource,
    chunk_lora_inputs,
    chunk_lora_values,
    export_layers,
    load_programs,
)
from torch_lm_utils.decoder.backends.base import Segment
from torch_lm_utils.decoder.state import State
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import AdapterError, ContextOverflowError, UnsupportedError
from torch_lm_utils.export.lora_inputs import LoraInput
from torch_lm_utils.export.program import Program, run_programs
from torch_lm_utils.export.signature import Run, Signature, refuse_experts
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_LENGTH
from torch_lm_utils.models.config.rope_scaling import describe_max_length
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.sequence.engine import Binding, Engine
from torch_lm_utils.sequence.settings import TOKEN_BATCH

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@dataclass(frozen=True, eq=False)
class _Adapted:
    """An adapter, and the weights and programs that run the chunk's layers with it."""

    adapter: Adapter | None
    binding: Binding
    programs: Mapping[int, Program]


class DecoderChunk(Summarized, ReadOnly):
    """Consecutive layers of a model and their KV cache, run with fixed shapes as on a phone or an NPU.

    Get one from `Model.chunk`. Each run takes exactly `token_batch` rows, some of which may be padding. In an
    attention layer, a token sees at most the `cache_length` tokens before it; a recurrent layer summarises
    all of them. Results do not depend on the token batch, the padding or where the model is cut.

    `copy.copy(chunk)` gives an independent chunk in the same state. Use each from one thread at a time.
    """

    def __init__(
        self,
        engine: Engine,
        adapter: Adapter | None,
        layers: range,
        token_batch: int,
        cache_length: int,
        cache_dtype: torch.dtype | None,
        programs: Mapping[int, ProgramSource] | None,
    ) -> None:
        self._engine = engine
        weights, count = engine.weights, engine.weights.config.num_hidden_layers
        if not isinstance(layers, range):
            raise TypeError(f"layers must be a range, not {type(layers).__name__}.")
        if layers.step != 1 or not 0 <= layers.start < layers.stop <= count:
            raise ValueError(f"layers must be consecutive and within range({count}), not {layers}.")
        _check_kv_sources(weights.config, layers)
        length = count_of("cache_length", cache_length, 1, MAX_LENGTH)
        dtype = engine.checked_cache_dtype(cache_dtype)
        self._exported = Signature(weights.config, layers, token_batch, length, dtype)
        """With `_lora`, the options of the most recent `export`."""
        self._lora: list[LoraInput] = []
        self._programs: dict[int, LoadedProgram] = {}
        if programs is not None:
            _check_program_cache(dtype)
            self._programs = load_programs(programs, weights, self._exported, cache_dtype)
            dtype = next(iter(self._programs.values())).signature.cache_dtype
        self._state = State(weights.config, layers, length, dtype, weights.device, fixed_shape=True)
        self._left = self._right = 0
        self._recent: list[tuple[Tensor, _Adapted]] = []
        """With recurrent layers, the input rows from position `_recent_start` on, to replay in a rollback."""
        self._recent_start = 0
        self.set_adapter(adapter)
        self.set_token_batch(token_batch)

    @property
    def layers(self) -> range:
        """The indices of the model's layers that this chunk runs."""
        return self._state.layers

    @property
    def token_batch(self) -> int:
        """The number of rows that each run takes, including padding."""
        return self._token_batch

    @property
    def cache_length(self) -> int:
        """How many earlier tokens each token can see in an attention layer."""
        return self._state.length

    @property
    def token_index(self) -> int:
        """The number of tokens run so far, without padding. It is the next token's position."""
        return self._state.position

    def set_token_batch(self, n: int) -> None:
        """Change how many rows a run takes. The cache is kept.

        Args:
            n: The new token batch.

        Raises:
            ValueError: `n` is under 1 or under the padding that is set, or `programs` has none for it.
        """
        n = count_of("token_batch", n, 1, MAX_LENGTH)
        if self._programs and n not in self._programs:
            raise ValueError(
                f"There is no program for a token batch of {n}, only for {sorted(self._programs)}."
            )
        _check_padding(self._left, self._right, n)
        self._token_batch = n

    def set_adapter(self, adapter: Adapter | None) -> None:
        """Swap the adapter for later runs. The tokens so far keep the state that the old one gave them.

        Args:
            adapter: From `load_adapter`, or None for the base model.

        Raises:
            AdapterError: The adapter does not fit the model, or the LoRA inputs of the chunk's `programs`.
        """
        binding = self._engine.bind(adapter)
        programs = {
            batch: program.adapted(binding.weights, has_adapter=adapter is not None)
            for batch, program in self._programs.items()
        }
        self._adapted = _Adapted(adapter, binding, programs)

    def set_left_padding(self, n: int) -> None:
        """Mark the first rows of the next run as padding. Only a run at token index 0 can have this.

        Args:
            n: The number of rows, from 0 to `token_batch`. It applies to one run.

        Raises:
            ValueError: `n` is out of range, the chunk already holds tokens, or right padding is set.
        """
        n = count_of("left padding", n)
        if n and self.token_index:
            raise ValueError(
                f"Left padding is allowed only at token index 0, not {self.token_index}. Pad on the right."
            )
        _check_padding(n, self._right, self._token_batch)
        self._left = n

    def set_right_padding(self, n: int) -> None:
        """Mark the last rows of the next run as padding.

        Args:
            n: The number of rows, from 0 to `token_batch`. It applies to one run.

        Raises:
            ValueError: `n` is out of range, or left padding is set.
        """
        n = count_of("right padding", n)
        _check_padding(self._left, n, self._token_batch)
        self._right = n

    def run(self, hidden: Tensor, per_layer_inputs: Tensor | None = None) -> Tensor:
        """Run the layers on one token batch, and add its tokens to the cache.

        Padding takes no position, and changes neither the cache nor a recurrent state.

        Args:
            hidden: `[token_batch, hidden]` or `[1, token_batch, hidden]`, from `Model.embed` or the chunk
                before. Padded rows may hold anything, even NaN.
            per_layer_inputs: Only for Gemma 4 E2B and E4B: `[token_batch, layers, size]` from
                `Model.per_layer_inputs`, with all of the model's layers, and padded like `hidden`.

        Returns:
            The last layer's output: float32 in the shape of `hidden`, with zeros in the padded rows.

        Raises:
            ValueError: An argument has the wrong shape, or `per_layer_inputs` is missing or not wanted.
            ContextOverflowError: The tokens would exceed the model's maximum length.
            AdapterError: The adapter was edited in place after it was set.
            UnsupportedError: A key or value overflows a float16 cache. Choose another `cache_dtype`.
        """
        rows, per_layer = self._real_rows(hidden), self._real_per_layer_inputs(per_layer_inputs)
        if len(rows):
            if self._state.is_recurrent:
                self._remember(rows)
            rows = self._step(self._adapted, self._state, rows, per_layer)
        padding = (0, 0, self._left, self._right)
        self._left = self._right = 0
        return F.pad(rows, padding).view(hidden.shape)

    def rollback(self, n: int) -> None:
        """Forget the last tokens, as if they had never been run.

        Any distance works until `token_index` passes `cache_length`. After that, only the last run's tokens
        or all tokens are sure to work. Recurrent layers go back to a snapshot and run some rows again. For
        that, such a chunk keeps eight states, and the inputs of its last run and `cache_length` tokens more.

        Args:
            n: The number of tokens, not counting padding.

        Raises:
            ValueError: `n` is negative or over `token_index`, or the cache has dropped entries that it needs.
                The message says how far the chunk can go back.
        """
        end = self.token_index - count_of("n", n)
        if end < 0:
            raise ValueError(f"Cannot roll back {n} tokens: the chunk has run only {self.token_index}.")
        start = self._state.nearest(end)
        if start == end:
            self._state.rewind(end)
        elif self._state.is_recurrent and start >= self._recent_start:
            self._replay(start, end)
        else:
            most = self.token_index - self._state.first_from(self._recent_start)
            raise ValueError(
                f"Cannot roll back {n} tokens: the cache has dropped entries, and can go back at most "
                f"{most}. Reset the chunk and run the tokens again."
            )

    def reset(self) -> None:
        """Forget all tokens, and any padding that is set."""
        self._state.rewind(0)
        self._left = self._right = 0

    def cache(self, layer: int | None = None) -> tuple[Tensor, Tensor]:
        """Copy out the KV cache, oldest token first. The keys already have their rotary embedding.

        Args:
            layer: One layer's index in the model. It is required if the chunk has layers that are recurrent,
                reuse another layer's cache, or differ in shape.

        Returns:
            Keys and values, each `[layers, kv_heads, min(token_index, cache_length), head_dim]`. With
            `layer`, there is no first axis. An int8 cache gives float32.

        Raises:
            ValueError: `layer` is required, or has no KV cache of its own in this chunk.
        """
        held = dict(zip(self._state.caches, self._state.visible(), strict=True))
        if layer in held:
            return held[layer].keys.clone(), held[layer].values.clone()
        shapes = {entries.keys.shape for entries in held.values()}
        if layer is not None or len(held) < len(self.layers) or len(shapes) > 1:
            raise ValueError(
                f"layer must be one that has a KV cache of its own, among {list(held)}, not {layer}."
            )
        keys, values = zip(*held.values(), strict=True)
        return torch.stack(keys), torch.stack(values)

    def export(
        self,
        *,
        lora_rank: int | None = None,
        lora_targets: LoraTargets = "attention",
        mask_dtype: torch.dtype = torch.float32,
        split_rotary: bool = False,
    ) -> "ExportedProgram":
        """Export these layers as a `torch.export` program of ATen operators, for the current token batch.

        The program computes in float32, and holds a float32 copy of 16-bit weights.

        Args:
            lora_rank: Adds inputs for a LoRA of up to this rank. Without it, the chunk's adapter is built in.
            lora_targets: Which projections get those inputs: `"attention"` for q, k, v and o, or `"all"`.
            mask_dtype: The dtype of the mask inputs: float32, float16, bfloat16, int16 or bool. A negative
                number or False hides a key.
            split_rotary: Takes the rotary cosines and sines as two inputs instead of one.

        Returns:
            A program that takes what `export_inputs` gives. It returns the hidden states
            `[1, token_batch, hidden]`, the key caches, the value caches and the recurrent states.
            docs/programs.md has every shape.

        Raises:
            UnsupportedError: The layers are quantised or have experts, the cache is int8, or
                `token_batch > cache_length`.
            AdapterError: The chunk's adapter does not fit the LoRA inputs.
            ValueError: An option has a wrong value, or no layer has the projections in `lora_targets`.
        """
        signature = replace(self._signature(), mask_dtype=mask_dtype, split_rotary=split_rotary)
        weights = self._adapted.binding.weights
        lora = chunk_lora_inputs(weights, self.layers, lora_rank, lora_targets)
        program = export_layers(weights, signature, lora)
        self._exported, self._lora = signature, lora
        return program

    def export_inputs(self, hidden: Tensor, per_layer_inputs: Tensor | None = None) -> tuple[Tensor, ...]:
        """Build the arguments with which an exported program would do the next `run`. The chunk is unchanged.

        They suit the chunk's own program if it has `programs`, and otherwise its most recent `export`.

        Args:
            hidden: `[token_batch, hidden]` or `[1, token_batch, hidden]`, as in `run`.
            per_layer_inputs: `[token_batch, layers, size]`, as in `run`.

        Returns:
            The program's inputs in order: hidden states with the padding zeroed, masks, rotary rows, caches,
            recurrent states and LoRA factors. docs/programs.md lists them all.

        Raises:
            ValueError, ContextOverflowError, AdapterError: As in `run`.
            UnsupportedError: The layers have experts, or the cache is int8.
        """
        rows, per_layer = self._real_rows(hidden), self._real_per_layer_inputs(per_layer_inputs)
        state = self._state
        if state.is_recurrent:
            state = state.copy()
            state.reserve(len(rows))  # It chooses the snapshot to read, and may drop an old one.
        run = Run(state, self.token_index, rows, per_layer, self._left)
        if self._programs:
            return tuple(value.clone() for value in self._adapted.programs[self._token_batch].inputs(run))
        refuse_experts(self._engine.weights.config, self.layers)
        factors = chunk_lora_values(self._adapted.binding.weights, self.layers, self._lora)
        return (*self._signature().values(run), *factors)

    def __copy__(self) -> Self:
        """An independent chunk in the same state. Weights and programs are shared."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _state=self._state.copy())
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _step(self, adapted: _Adapted, state: State, rows: Tensor, per_layer: Tensor | None) -> Tensor:
        segment = Segment(adapted.binding.weights, state, len(rows), per_layer)
        if not self._programs:
            return self._engine.backend.step([segment], rows, [self.layers], "hidden")
        programs = {self._token_batch: adapted.programs[self._token_batch]}
        state.reserve(len(rows))
        output = run_programs(programs, segment, rows, self._left)
        state.advance(len(rows))
        return output

    def _remember(self, rows: Tensor) -> None:
        """Keep a run's rows and the `cache_length` before them. Copies of the chunk share the old list."""
        earlier = self._recent[: max(self.token_index - self._recent_start, 0)][-self.cache_length :]
        latest = [(row, self._adapted) for row in rows.clone()]
        self._recent_start, self._recent = self.token_index - len(earlier), earlier + latest

    def _replay(self, start: int, end: int) -> None:
        """Go back to the snapshot at `start`, and run the rows up to `end` again, each with its adapter."""
        state = self._state.copy()  # So that an interrupt changes nothing.
        state.rewind(start)
        replayed = self._recent[start - self._recent_start : end - self._recent_start]
        for adapted, span in groupby(replayed, lambda recent: recent[1]):
            for rows in torch.stack([row for row, _ in span]).split(max(self._token_batch, TOKEN_BATCH)):
                self._step(adapted, state, rows, None)
        self._state = state

    def _signature(self) -> Signature:
        _check_program_cache(self._state.dtype)
        return replace(self._exported, token_batch=self._token_batch, cache_dtype=self._state.dtype)

    def _is_adapter_edited(self) -> bool:
        """As in a session, only a run of several tokens has the time to read the whole adapter."""
        adapter, binding = self._adapted.adapter, self._adapted.binding
        if adapter is None or self._token_batch == 1:
            return binding.is_stale(adapter)
        return self._engine.bind(adapter) is not binding

    def _real_rows(self, hidden: Tensor) -> Tensor:
        """A copy of the rows that are not padding, if they can be run now."""
        config = self._engine.weights.config
        if self._is_adapter_edited():
            raise AdapterError(
                "The adapter was edited in place after it was set. To go on with its new values, call "
                "set_adapter, and reset unless you want to keep the cache."
            )
        rows = hidden_rows(hidden, config.hidden_size, self._engine.weights.device)
        if len(rows) != self._token_batch:
            raise ValueError(
                f"The chunk takes exactly token_batch = {self._token_batch} rows, not {len(rows)}. "
                "Pad them, or call set_token_batch."
            )
        rows = rows[self._left : self._token_batch - self._right]
        if self.token_index + len(rows) > config.max_length:
            raise ContextOverflowError(
                f"{len(rows):,} more tokens at token index {self.token_index:,} would pass "
                f"{describe_max_length(config)}."
            )
        return rows

    def _real_per_layer_inputs(self, given: Tensor | None) -> Tensor | None:
        config = self._engine.weights.config
        if not config.per_layer_inputs:
            if given is not None:
                raise ValueError(f"This {config.model_type} model takes no per_layer_inputs.")
            return None
        shape = (self._token_batch, config.num_hidden_layers, config.per_layer_inputs.size)
        if not isinstance(given, Tensor) or given.shape not in (shape, (1, *shape)):
            got = list(given.shape) if isinstance(given, Tensor) else given
            raise ValueError(
                f"per_layer_inputs must be {list(shape)}, from Model.per_layer_inputs, not {got}."
            )
        real = given.detach().reshape(shape)[self._left : self._token_batch - self._right]
        return real.to(self._engine.weights.device, torch.float32)

    def _summary(self) -> Summary:
        state, held = self._state, min(self.token_index, self.cache_length)
        runner = f"programs for {sorted(self._programs)}" if self._programs else self._engine.backend.name
        adapter = self._engine.adapter if self._adapted.adapter is None else self._adapted.adapter
        facts = {
            "layers": f"{self.layers.start} to {self.layers.stop - 1}",
            "token batch": self._token_batch,
            "token index": f"{self.token_index:,}",
            "next padding": f"{self._left} left, {self._right} right",
            "cache": f"{held:,} of {self.cache_length:,} tokens, {state.dtype}, {format_bytes(state.nbytes)}",
            "adapter": "none" if adapter is None else f"{len(adapter):,} modules",
            "runs on": runner,
        }
        return Summary("DecoderChunk", facts)


def _check_kv_sources(config: DecoderConfig, layers: range) -> None:
    blocks = config.attention_layers.items()
    sources = {index: block.kv_source for index, block in blocks if block.kv_source is not None}
    for index, source in sources.items():
        if index in layers and source not in layers:
            raise UnsupportedError(
                f"Layer {index} borrows the cache of layer {source}, which is not in {layers}. Keep "
                f"{range(min(sources.values()), max(sources) + 1)} in one chunk, and cut anywhere before it, "
                "or use model.session(chunks=n)."
            )


def _check_program_cache(dtype: torch.dtype) -> None:
    if dtype == torch.int8:
        raise UnsupportedError(
            "An exported program has a float cache, so cache_dtype cannot be torch.int8. Make the chunk with "
            "torch.float16, torch.bfloat16 or torch.float32."
        )


def _check_padding(left: int, right: int, token_batch: int) -> None:
    if left and right:
        raise ValueError("A run cannot have both left and right padding. Set the other to 0 first.")
    if left + right > token_batch:
        raise ValueError(f"Padding of {left + right} rows is more than a token batch of {token_batch}.")
