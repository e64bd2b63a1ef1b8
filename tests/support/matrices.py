"""Quantised matrices full of noise, which use every code and scales of both signs."""

import math

import torch

from torch_lm_utils import native
from torch_lm_utils.quant.encodings import ENCODINGS
from torch_lm_utils.quant.matrix import native_matrix
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.repacking import Encoded

# Where a GGUF block's float16s are, if not from its first byte.
_HALVES = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}


def random_encoded(name, rows, columns, seed=0, size=1.0):
    """A matrix of a GGUF type, with scales of about `size`."""
    encoding, generator = ENCODINGS[name], torch.Generator().manual_seed(seed)
    shape = (rows, columns // encoding.layout.scale_columns)
    data = torch.randint(256, (*shape, encoding.size), generator=generator, dtype=torch.uint8)
    if name == "MXFP4":
        data[..., 0] = torch.randint(-3, 1, shape, generator=generator) + 128 + round(math.log2(size))
        return Encoded(encoding, data.flatten(1))
    halves = (torch.randn(*shape, 1 + encoding.layout.offsets, generator=generator) * size).half()
    data.narrow(2, _HALVES.get(name, 0), 2 * halves.shape[2]).copy_(halves.view(torch.uint8))
    return Encoded(encoding, data.flatten(1))


def random_quantized(layout, rows, columns, generator=None):
    """It has noise even in its padding."""
    tensors = {
        name: torch.randn(shape, generator=generator).to(dtype)
        if dtype.is_floating_point
        else torch.randint(256, shape, generator=generator).to(dtype)
        for name, (dtype, shape) in layout.specs(rows, columns).items()
    }
    return Quantized(layout, (rows, columns), **tensors)


def native_rows(matrix, order):
    """Some rows, as the native kernels look them up."""
    module, handle, columns = native.module, native_matrix(matrix), matrix.shape[1]
    head = module.linear(handle, None, None, 1.0, None, None)
    decoder = module.decoder(handle, 1.0, [], 1.0, torch.ones(columns), head, 1.0, 0.0)
    native.kernels().embed(decoder, order, rows := torch.zeros(len(order), columns))
    return rows
