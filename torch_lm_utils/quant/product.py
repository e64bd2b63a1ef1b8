"""The product of an input with any of our matrices, as a torch op with a gradient for the input.

The gradient is the same op with the matrix transposed, so the backward pass keeps no float copy of a weight.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native as compiled
from torch_lm_utils.ops.library import define_with_backward, is_unobserved, needs_derivative
from torch_lm_utils.ops.matvec import MAX_TOKENS, matvec, matvec_applies
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.layout import BLOCK_ROWS, GROUP_COLUMNS, Layout
from torch_lm_utils.quant.matrix import Matrix
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.rotation import rotate_back, rotate_input

# Weights upcast at once. On the CPU they should stay in cache; on a GPU, only the head exceeds the limit.
_CPU_BLOCK = 2**20
_GPU_BLOCK = 2**26
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDENED_TOKENS = 256
_HANDLES: WeakKeyDictionary[Quantized, Any] = WeakKeyDictionary()


def multiply(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None = None,
    *,
    native: bool = True,
    transposed: bool = False,
    terms: int = 1,
) -> Tensor:
    """`x @ matrix.T + bias`, from `[..., columns]` to `[..., rows]`, in the dtype of `x` or of autocast.

    `transposed` gives `x @ matrix` instead.

    The native kernels round the input of a quantised matrix to int8. With 2 `terms`, they also multiply what
    that loses. With `native` false, and wherever they cannot run, torch multiplies in floats.
    """
    if native and not transposed and isinstance(matrix, Quantized) and _can_skip_dispatch(x, matrix, bias):
        if matrix not in _HANDLES:
            _HANDLES[matrix] = _Operand.of(matrix).handle()
        return _natively(x, _HANDLES[matrix], matrix.shape[0], False, bias, terms)
    if bias is not None:
        return multiply(x, matrix, native=native, transposed=transposed, terms=terms).add_(bias)
    assert isinstance(matrix, Tensor | Quantized)
    if not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    is_trained = isinstance(matrix, Tensor) and needs_derivative(matrix)
    if is_trained or not (native or needs_derivative(x)):  # So an exported graph has only torch's own ops.
        return _in_torch(x, matrix, transposed=transposed)
    primal, tangent = unpack_dual(x)
    if tangent is not None:
        product = partial(multiply, matrix=matrix, native=native, transposed=transposed, terms=terms)
        dual: Tensor = make_dual(product(primal), product(tangent))
        return dual
    return _MULTIPLY(x, *_Operand.of(matrix), terms, transposed, native)


def _can_skip_dispatch(x: Tensor, matrix: Quantized, bias: Tensor | None) -> bool:
    """Whether the op would only call the kernels. Getting there takes longer than a small layer's product."""
    if torch.compiler.is_compiling() or not compiled.module or not is_unobserved(x, bias):
        return False
    rows, columns = matrix.shape
    if bias is not None and not (bias.shape == (rows,) and bias.is_cpu):
        return False
    fits = x.ndim > 0 and x.shape[-1] == columns and x.numel() > 0
    return fits and x.dtype in _NATIVE_DTYPES and x.is_cpu and matrix.codes.is_cpu


def _natively(
    x: Tensor, handle: Any, width: int, transposed: bool, bias: Tensor | None, terms: int
) -> Tensor:
    """The kernels' product, `[..., width]`."""
    out = x.new_empty((*x.shape[:-1], width))
    inputs, outputs = x.contiguous().view(-1, x.shape[-1]), out.view(-1, width)

    def run(inputs: Tensor, outputs: Tensor) -> None:
        offsets = None if bias is None else _capsule(bias.float())
        capsules = _capsule(inputs), to_dlpack(outputs)
        compiled.kernels().multiply(compiled.threads(), handle, *capsules, transposed, offsets, terms)

    if x.dtype == torch.float32:
        run(inputs, outputs)
        return out
    # The kernels take float32. Whole copies of a long batch would miss the cache, and fault in new pages.
    for first in range(0, len(inputs), _WIDENED_TOKENS):
        block = outputs[first : first + _WIDENED_TOKENS]
        floats = torch.empty_like(block, dtype=torch.float32)
        run(inputs[first : first + _WIDENED_TOKENS].float(), floats)
        block.copy_(floats)
    return out


def _capsule(tensor: Tensor) -> Any:
    """For the kernels to read. transformers maps a checkpoint's tensors even where they are misaligned."""
    tensor = tensor.contiguous()
    return to_dlpack(tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor)


class _Operand(NamedTuple):
    """A matrix as the op's arguments. `weight` is a float matrix, or the codes of a quantised one."""

    weight: Tensor
    scales: Tensor | None
    multipliers: Tensor | None
    input_scales: Tensor | None
    layout: list[int]
    rows: int
    columns: int

    @staticmethod
    def of(matrix: Tensor | Quantized) -> "_Operand":
        if isinstance(matrix, Tensor):
            return _Operand(matrix, None, None, None, [], *matrix.shape)
        factors = matrix.scales, matrix.multipliers, matrix.input_scales
        return _Operand(matrix.codes, *factors, matrix.layout.numbers, *matrix.shape)

    def matrix(self) -> Tensor | Quantized:
        if self.scales is None:
            return self.weight
        layout = Layout.from_numbers(self.layout, self.scales.dtype, self.multipliers is not None)
        shape = (self.rows, self.columns)
        return Quantized(layout, shape, self.weight, self.scales, self.multipliers, self.input_scales)

    def handle(self) -> Any:
        """The native module's. It is made in each call, for which DLPack capsules are the quickest way."""
        weight, scales, multipliers, input_scales = (
            None if tensor is None else _capsule(tensor) for tensor in self[:4]
        )
        if scales is None:
            return compiled.module.float_matrix(weight)
        sizes = self.layout, self.rows, self.columns
        return compiled.module.quantized_matrix(weight, scales, multipliers, *sizes, input_scales)


def _checked_width(x: Tensor, operand: _Operand, transposed: bool) -> int:
    """The length of the result's last axis."""
    inputs, outputs = (operand.rows, operand.columns) if transposed else (operand.columns, operand.rows)
    if not x.is_floating_point() or x.ndim == 0 or x.shape[-1] != inputs:
        raise ValueError(f"The input must be floats [..., {inputs}], not {x.dtype} {list(x.shape)}.")
    if x.device != operand.weight.device:
        raise ValueError(f"The input is on {x.device}, but the matrix is on {operand.weight.device}.")
    return outputs


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    *parts, _, transposed, _ = arguments
    return x.new_empty((*x.shape[:-1], _checked_width(x, _Operand(*parts), transposed)))


def _kernel(x: Tensor, *arguments: Any) -> Tensor:
    *parts, terms, transposed, native = arguments
    operand = _Operand(*parts)
    width = _checked_width(x, operand, transposed)
    is_supported = x.dtype in _NATIVE_DTYPES and operand.weight.dtype != torch.float64
    if not (native and compiled.module and x.is_cpu and is_supported and x.numel() and width):
        return _in_torch(x, operand.matrix(), transposed=transposed).contiguous()
    if transposed and operand.input_scales is not None:
        padded = operand._replace(input_scales=None, columns=operand.weight.shape[1] * GROUP_COLUMNS)
        rotated = _natively(x.float(), padded.handle(), padded.columns, transposed, None, terms)
        with no_autocast():
            y = rotate_back(rotated.view(-1, padded.columns), operand.input_scales)
        return y.to(x.dtype).reshape(*x.shape[:-1], width)
    return _natively(x, operand.handle(), width, transposed, None, terms)


def _transformed(x: Tensor, *arguments: Any) -> Tensor:
    *parts, _, transposed, _ = arguments
    return _in_torch(x, _Operand(*parts).matrix(), transposed=transposed)


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # `save_for_backward` would refuse a model that was loaded under inference_mode.
    ctx.arguments = inputs[1:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *parts, transposed, native = ctx.arguments
    return _MULTIPLY(gradient, *parts, not transposed, native), *(None for _ in ctx.arguments)


@no_autocast()
def _in_torch(x: Tensor, matrix: Tensor | Quantized, *, transposed: bool) -> Tensor:
    """The same product, with no float copy of more than a block of the matrix."""
    rows, columns = matrix.shape
    if x.dtype not in (torch.float32, torch.float64):
        return _in_torch(x.float(), matrix, transposed=transposed).to(x.dtype)
    step = max(1, (_CPU_BLOCK if x.is_cpu else _GPU_BLOCK) // max(columns, 1) // BLOCK_ROWS) * BLOCK_ROWS
    dtype = _product_dtype(x, matrix)

    def block(first: int) -> Tensor:
        if isinstance(matrix, Tensor):
            return matrix[first : first + step].to(dtype)
        return matrix.dequantize(first, first + step).to(dtype)

    firsts = range(0, max(rows, 1), step)
    if transposed:
        products = (_linear(x[..., first : first + step], block(first).T) for first in firsts)
        return sum(products, next(products))
    if isinstance(matrix, Quantized) and matrix.input_scales is not None and x.dtype == torch.float32:
        x = rotate_input(x, matrix.input_scales)
        matrix = replace(matrix, shape=(rows, x.shape[-1]), input_scales=None)
    if isinstance(matrix, Tensor) and matvec_applies(x, matrix):
        return matvec(x, matrix, None, rows)
    if isinstance(matrix, Quantized) and matvec_applies(x, matrix.codes):
        return matvec(x, matrix.codes, matrix.scales, rows, matrix.multipliers, matrix.layout.numbers)
    parts = [_linear(x, block(first)) for first in firsts]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def _product_dtype(x: Tensor, matrix: Tensor | Quantized) -> torch.dtype:
    """A GPU multiplies long steps in 16 bits, for its tensor cores, unless the matrix is wider than that."""
    if x.is_cpu or x.dtype == torch.float64 or x.shape[:-1].numel() <= MAX_TOKENS:
        return x.dtype
    if isinstance(matrix, Quantized):
        return torch.float16
    return matrix.dtype if matrix.dtype in _NATIVE_DTYPES else x.dtype


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in the weight's dtype. Rows are scaled for it, as some would overflow float16."""
    if weight.dtype == x.dtype:
        return F.linear(x, weight)
    peaks = x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return F.linear((x / peaks).to(weight.dtype), weight) * peaks


_MULTIPLY = define_with_backward(
    "multiply(Tensor x, Tensor weight, Tensor? scales, Tensor? multipliers, Tensor? input_scales, "
    "int[] layout, SymInt rows, SymInt columns, int terms, bool transposed, bool native) -> Tensor",
    _kernel,
    _fake,
    _transformed,
    setup_context=_keep_matrix,
    backward=_backward,
)
