"""Rotary position embeddings: the cosines and sines by which queries and keys are rotated."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, real_rows
from torch_lm_utils.errors import ContextOverflowError, UnsupportedError
from torch_lm_utils.models.blocks import QueryGrowth, Rope
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_HEAD_DIM, MAX_LENGTH, Fields
from torch_lm_utils.models.config.rope_scaling import frequencies, kind_field, read_rope, static_length
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.read_only import ReadOnly

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int16)
_INT16_ONE = 32767


def query_scale(growth: QueryGrowth, positions: Tensor) -> Tensor:
    """What the queries at `positions` `[n]` are multiplied by: float32 `[n, 1]`."""
    return 1 + growth.beta * (positions[:, None] // growth.period).float().log1p()


class RotaryTable(ReadOnly):
    """The rotary rows of positions 0 to `max_length - 1`, computed when they are asked for.

    `dim` is the number of channels that rotate: less than a head's size for partial rotary. `scaling`
    is a config's `rope_scaling` or `rope_parameters`; a `rope_theta` in it overrides `base`. With
    longrope or dynamic scaling, `max_length` is cut to the trained length. int16 rows are in units
    of 1 / 32767.
    """

    dim: int
    max_length: int
    dtype: torch.dtype
    frequencies: Tensor
    """Radians per position for each pair of channels: float32 `[dim / 2]`."""
    amplitude: float
    """Multiplies every cosine and sine. Only yarn and longrope move it from 1."""

    def __init__(
        self,
        dim: int,
        max_length: int,
        *,
        base: float = 10000.0,
        scaling: Mapping[str, Any] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        dim, max_length = count_of("dim", dim, 2), count_of("max_length", max_length, 1)
        if dim % 2 or dim > MAX_HEAD_DIM:
            raise ValueError(f"dim must be even and at most {MAX_HEAD_DIM:,}, not {dim}.")
        if max_length > MAX_LENGTH:
            raise ValueError(f"max_length must be at most {MAX_LENGTH:,}, not {max_length:,}.")
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
        if not base > 1:
            raise ValueError(f"base must be greater than 1, not {base}.")
        settings = Fields({"scaling": scaling}, "RotaryTable").section("scaling")
        if settings.has("factor") and not settings.has(kind_field(settings)):
            raise ValueError("scaling has a factor but no rope_type. Add one, such as 'linear' or 'yarn'.")
        self._rope = read_rope(settings.over({"rope_theta": float(base)}), dim, max_length)
        max_length = min(max_length, static_length(self._rope) or max_length)
        vars(self).update(dim=dim, max_length=max_length, dtype=dtype, frequencies=frequencies(self._rope))
        vars(self).update(amplitude=(self._rope.scaling or {}).get("attention_factor", 1.0))
        if dtype == torch.int16 and self.amplitude > 1:
            raise UnsupportedError(
                f"This scaling multiplies the rows by an attention_factor of {self.amplitude:.4g}, "
                "but an int16 table only holds values up to 1. Use a float dtype."
            )
        self._on_device = {self.frequencies.device: self.frequencies}

    @classmethod
    def from_config(
        cls,
        config: DecoderConfig | Mapping[str, Any],
        *,
        layer: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """The table of `model.config`, or of a `config.json`'s fields. Gemma 3 has two: give `layer`."""
        if isinstance(config, Mapping):
            config = parse_config(config)
        elif not isinstance(config, DecoderConfig):
            raise TypeError(
                f"config must be a Model's config or a mapping, not {type(config).__name__}. "
                "For a transformers config, pass config.to_dict()."
            )
        if layer is not None and count_of("layer", layer) >= config.num_hidden_layers:
            raise ValueError(
                f"layer must be under the model's {config.num_hidden_layers} layers, not {layer}."
            )
        ropes = set(filter(None, config.ropes if layer is None else [config.ropes[layer]]))
        if len(ropes) > 1:
            raise ValueError(f"This {config.model_type} model has {len(ropes)} rotary tables. Pass layer=.")
        if not ropes:
            raise ValueError(f"{'This model' if layer is None else f'Layer {layer}'} has no rotary table.")
        rope = ropes.pop()
        return cls(rope.dim, config.max_length, base=rope.base, scaling=rope.scaling, dtype=dtype)

    def rows(self, positions: Tensor) -> Tensor:
        """Cosines then sines for `positions` `[n]`: float32 `[2, n, dim]`, on their device.

        The positions are not checked against `max_length`, as that would wait for the device.
        """
        if positions.device not in self._on_device:
            self._on_device[positions.device] = self.frequencies.to(positions.device)
        angles = positions.float()[:, None] * self._on_device[positions.device]
        halves = torch.stack((angles.cos(), angles.sin())) * self.amplitude
        return torch.cat((halves, halves), dim=-1)

    def lookup(self, position: int, count: int, *, left_pad: int = 0, right_pad: int = 0) -> Tensor:
        """Cosines then sines, `[2, count, dim]`. The first real row is `position`; padded rows are zero."""
        position, count = count_of("position", position), count_of("count", count)
        real = real_rows(count, left_pad, right_pad)
        end = position + len(real)
        if end > self.max_length:
            raise ContextOverflowError(f"The rows asked for need {end:,} positions, but {self._limit()}")
        rows = self.rows(torch.arange(position, end))
        if self.dtype == torch.int16:
            # torch.round takes halves to the even side. float64 makes the product exact.
            rows = (rows.double().abs() * _INT16_ONE + 0.5).floor().copysign(rows)
        return torch.nn.functional.pad(rows.to(self.dtype), (0, 0, real.start, count - real.stop))

    def _limit(self) -> str:
        if self._rope.scaling and static_length(self._rope) == self.max_length:
            return (
                f"{self._rope.scaling['rope_type']} rope is supported only up to its trained length of "
                f"{self.max_length:,}. Past that, every row changes with the length of the sequence, "
                "so no table can serve it."
            )
        return f"the table's max_length is {self.max_length:,}."

    def __repr__(self) -> str:
        scaling = f", scaling={self._rope.scaling['rope_type']}" if self._rope.scaling else ""
        return (
            f"RotaryTable({self.dim}, {self.max_length}, base={self._rope.base}{scaling}, dtype={self.dtype})"
        )


def rotary_tables(config: DecoderConfig) -> dict[Rope, RotaryTable]:
    """A table for each different rope among a model's layers."""
    ropes = {rope for rope in config.ropes if rope}
    return {
        rope: RotaryTable(rope.dim, config.max_length, base=rope.base, scaling=rope.scaling) for rope in ropes
    }
