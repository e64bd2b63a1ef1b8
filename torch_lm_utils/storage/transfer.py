"""Copying a tensor in blocks of 10 MiB, so that there is never a second copy of all of it."""

from collections.abc import Iterator

import numpy as np
import torch

BLOCK_BYTES = 10 * 2**20


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """`tensor` itself if it is on `device`, and otherwise a contiguous copy there."""
    # An empty tensor turns "cuda" into the current device's index.
    if tensor.device == torch.empty(0, device=device).device:
        return tensor
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    copy_blocks(tensor, out)
    return out


def copy_blocks(source: torch.Tensor, out: torch.Tensor) -> None:
    """Copy between tensors of one shape and dtype, with any strides and on any devices."""
    for block, target in zip(_blocks(source), _blocks(out), strict=True):
        target.copy_(block)


def byte_blocks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The bytes of a tensor in row-major order. Each block is valid until the next is taken."""
    if not tensor.numel():
        return
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        for block in _blocks(tensor):
            yield flat_bytes(block).numpy().data
        return
    # One buffer, from numpy: glibc does not reuse torch's aligned blocks, and they add up to a whole copy.
    buffer = np.empty(min(tensor.nbytes, BLOCK_BYTES), np.uint8)
    for block in _blocks(tensor):
        filled = buffer[: block.nbytes].data
        torch.frombuffer(filled, dtype=block.dtype).view(block.shape).copy_(block)
        yield filled


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A uint8 view `[nbytes]` of a contiguous tensor."""
    # Not `view(-1)`, which leaves a single element whatever stride it had.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.nbytes <= BLOCK_BYTES:
        # torch cannot copy every one-byte dtype with strides.
        yield tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    else:
        rows = BLOCK_BYTES // (tensor.nbytes // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _blocks(part)
