"""The KV cache of `cache_dtype=torch.int8`.

An entry is one head's key or value, in `head_dim + 2` bytes. It goes through the orthonormal Hadamard
transform, which spreads a large channel over all, in groups of the largest power of two that divides
`head_dim`. Then each channel is `scale * (byte - 128)`, and the last two bytes are that scale, in bfloat16.

The native kernels transform the queries too, and round those and the softmax's weights to bytes. So they
multiply the entries as they are stored.
"""

import math
from functools import cached_property, reduce

import torch
from torch import Tensor

from torch_lm_utils.decoder.kv_cache import KVCache

_SCALE_BYTES = 2
_ZERO_POINT = 128


class Int8Cache(KVCache):
    """A `KVCache` that rounds what is written, and is read as float32."""

    @staticmethod
    def entry_type(head_dim: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return head_dim + _SCALE_BYTES, torch.uint8

    def _encoded(self, entries: Tensor) -> Tensor:
        spread = entries.float() @ self._hadamard
        scales = (spread.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127).bfloat16()
        codes = (spread / scales).round() + _ZERO_POINT
        return torch.cat([codes.to(torch.uint8), scales.view(torch.uint8)], dim=-1)

    def _decoded(self, stored: Tensor) -> Tensor:
        codes, scales = stored[..., :-_SCALE_BYTES], stored[..., -_SCALE_BYTES:]
        return ((codes.float() - _ZERO_POINT) * scales.view(torch.bfloat16)) @ self._hadamard

    @cached_property
    def _hadamard(self) -> Tensor:
        """`[head_dim, head_dim]`, and its own inverse. It is made with no copy from the host."""
        size, device = self.buffer.shape[3] - _SCALE_BYTES, self.buffer.device
        span = size & -size
        bit = torch.arange(2, dtype=torch.float32, device=device)
        pairs = [1 - 2 * bit.outer(bit)] * (span.bit_length() - 1)
        groups = torch.eye(size // span, dtype=torch.float32, device=device)
        return reduce(torch.kron, pairs, groups) / math.sqrt(span)
