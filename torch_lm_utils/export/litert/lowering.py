"""From core ATen operators to LiteRT's: a table with a small function for each.

A function takes `out`, a node with the result's shape and dtype, and then the ATen operator's arguments.
Whatever depends only on constants is computed here, and needs no entry.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.fx.node import map_arg

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.litert.nodes import Node, Operand, QuantizedMatrix, Shape
from torch_lm_utils.export.packing import XnnpackPacked

if TYPE_CHECKING:
    from torch.export import ExportedProgram

aten = torch.ops.aten
Value: TypeAlias = Node | Tensor
_SWAP = [0, 2, 1]
_MAX_VALUES = 2**31 - 1


@torch.library.custom_op("torch_lm_export::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Stands for LiteRT's product with a `QuantizedMatrix` in a traced graph, and is never run."""
    raise NotImplementedError


quantized_linear.register_fake(lambda x, codes, scales, bits: x.new_empty(len(x), len(codes)))


class LiteRtPacked(XnnpackPacked):
    def _product(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return quantized_linear(x, codes, scales, self.bits)  # type: ignore[no-any-return]


def lower(program: "ExportedProgram", inputs: Sequence[Node]) -> list[Node]:
    """The nodes of the program's outputs, given those of its inputs."""
    decompositions = torch.export.default_decompositions()
    for kept in _LOWERINGS.keys() & decompositions.keys():
        del decompositions[kept]
    program = program.run_decompositions(decompositions)
    signature, stored = program.graph_signature, program.state_dict | program.constants
    values: dict[Any, Any] = dict(zip(signature.user_inputs, inputs, strict=True))
    values |= {spec.arg.name: stored[spec.target] for spec in signature.input_specs if spec.target}
    for call in program.graph.nodes:
        if call.op == "call_function":
            values[call.name] = _lowered(call, values)
    return [values[name] for name in signature.user_outputs]


def transposed(x: Node) -> Any:
    """`x`, which is `[n, rows, columns]` or `[1, n, rows, columns]`, with its last two axes swapped."""
    *batch, rows, columns = x.shape
    swapped = _permute(Node((batch[-1], columns, rows), x.dtype), _reshaped(x, x.shape[-3:]), _SWAP)
    return _reshaped(swapped, (*batch, columns, rows))


def _lowered(call: torch.fx.Node, values: Mapping[str, Any]) -> Any:
    arguments, options = map_arg((call.args, call.kwargs), lambda source: values[source.name])
    target: Any = call.target
    if target is aten._assert_tensor_metadata.default:
        return None
    if target is getitem or all(isinstance(values[source.name], Tensor) for source in call.all_input_nodes):
        return target(*arguments, **options)
    if target not in _LOWERINGS:
        raise UnsupportedError(f"This model needs {target}, which cannot be written for LiteRT.")
    return _LOWERINGS[target](_like(call), *arguments, **options)


def _like(call: torch.fx.Node) -> Any:
    """A node with the shape and dtype of the call's result, or a list of them for several results."""
    result = call.meta["val"]
    if isinstance(result, Tensor):
        return Node(tuple(result.shape), result.dtype)
    return [Node(tuple(part.shape), part.dtype) for part in result]


def _emit(operator: str, out: Node, *inputs: Operand | None, **options: object) -> Node:
    return Node(out.shape, out.dtype, operator, inputs, options)


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _reshaped(x: Value, shape: Shape) -> Any:
    """A reshape is a copy in LiteRT, so several in a row become one or none."""
    if isinstance(x, Tensor):
        return x.reshape(shape)
    source: Any = x.inputs[0] if x.operator == "RESHAPE" else x
    return source if source.shape == shape else Node(shape, x.dtype, "RESHAPE", (source, _integers(shape)))


def _before_transpose(x: Value) -> Any:
    """If `x` is a node with the last two of its three axes swapped, that node."""
    if not isinstance(x, Node) or x.operator != "TRANSPOSE":
        return None
    source, axes = cast(tuple[Node, Tensor], x.inputs)
    return source if axes.tolist() == _SWAP else None


def _cast(x: Value | float, dtype: torch.dtype) -> Value:
    if not isinstance(x, Node):
        return torch.as_tensor(x, dtype=dtype)
    return x if x.dtype == dtype else Node(x.shape, dtype, "CAST", (x,))


# Shapes


def _view(out: Node, x: Node, *_: object, **__: object) -> Any:
    return _reshaped(x, out.shape)


def _expand(out: Node, x: Node, _: Shape) -> Any:
    x = _reshaped(x, (1,) * (len(out.shape) - len(x.shape)) + x.shape)
    return x if x.shape == out.shape else _emit("BROADCAST_TO", out, x, _integers(out.shape))


def _permute(out: Node, x: Node, axes: Sequence[int]) -> Any:
    axes = [axis % len(axes) for axis in axes]
    if axes == _SWAP and (source := _before_transpose(x)):
        return source
    long_axes = [axis for axis in axes if x.shape[axis] > 1]
    return _view(out, x) if long_axes == sorted(long_axes) else _emit("TRANSPOSE", out, x, _integers(axes))


def _slice(out: Node, x: Node, axis: int = 0, start: int | None = None, _: int | None = None) -> Node:
    if out.shape == x.shape:
        return x
    starts = [0] * len(x.shape)
    starts[axis] = slice(start, None).indices(x.shape[axis])[0]
    return _emit("SLICE", out, x, _integers(starts), _integers(out.shape))


def _select(out: Node, x: Node, axis: int, index: int) -> Any:
    shape = list(x.shape)
    shape[axis] = 1
    return _view(out, _slice(Node(tuple(shape), x.dtype), x, axis, index))


def _split(outs: Sequence[Node], x: Node, sizes: Sequence[int], axis: int = 0) -> list[Node]:
    return [_slice(out, x, axis, sum(sizes[:index])) for index, out in enumerate(outs)]


def _concatenate(out: Node, parts: Sequence[Value], axis: int = 0) -> Value:
    return parts[0] if len(parts) == 1 else _emit("CONCATENATION", out, *parts, axis=axis % len(out.shape))


def _pad(out: Node, x: Node, widths: Sequence[int], _: float = 0) -> Node:
    pairs = _integers([*widths, *[0] * (2 * len(x.shape) - len(widths))]).view(-1, 2)
    return _emit("PAD", out, x, pairs.flip(0))


def _gather(out: Node, x: Value, axis: int, indices: Value) -> Value:
    """Rows. A table with more values than LiteRT can count, such as Gemma 4's second, is cut by columns."""
    if isinstance(x, Tensor) and x.numel() > _MAX_VALUES:
        parts = x.split(_MAX_VALUES // len(x), dim=1)
        rows = [_gather(Node((out.shape[0], part.shape[1]), x.dtype), part, 0, indices) for part in parts]
        return _concatenate(out, rows, 1)
    return _emit("GATHER", out, x, indices, axis=axis)


def _update_cache(out: Node, cache: Node, axis: int, positions: Node, entries: Node) -> Any:
    """`positions` are consecutive. With the input's own four axes, LiteRT updates the cache in place."""
    if stored := _before_transpose(cache):
        return transposed(_update_cache(stored, stored, _SWAP[axis], positions, transposed(entries)))
    first = _slice(Node((1,), positions.dtype), positions)
    starts = _emit("MUL", Node((4,), positions.dtype), first, _integers([i == 1 + axis for i in range(4)]))
    cache, entries = (_reshaped(x, (1, *x.shape)) for x in (cache, entries))
    return _view(out, _emit("DYNAMIC_UPDATE_SLICE", cache, cache, entries, starts))


# Arithmetic


def _elementwise(operator: str, out: Node, *inputs: Value | float) -> Node:
    return _emit(operator, out, *(_cast(x, out.dtype) for x in inputs))


def _multiply(out: Node, x: Value, y: Value | float) -> Value:
    is_one = isinstance(y, int | float) and y == 1
    return _cast(x, out.dtype) if is_one else _elementwise("MUL", out, x, y)


def _divide(out: Node, x: Value, y: Value | float, rounding_mode: str | None = None) -> Node:
    return _elementwise({None: "DIV", "floor": "FLOOR_DIV"}[rounding_mode], out, x, y)


def _power(out: Node, x: Node, exponent: float) -> Node:
    return _emit("SQUARE", out, x) if exponent == 2 else _elementwise("POW", out, x, exponent)


def _log1p(out: Node, x: Node) -> Node:
    return _emit("LOG", out, _elementwise("ADD", out, x, 1))


def _gelu(out: Node, x: Node, approximate: str = "none") -> Node:
    return _emit("GELU", out, x, approximate=approximate == "tanh")


def _compare(operator: str, out: Node, x: Value, y: Value | float) -> Node:
    return _emit(operator, out, x, _cast(y, x.dtype))


def _where(out: Node, condition: Value, x: Value, y: Value) -> Node:
    return _emit("SELECT_V2", out, condition, _cast(x, out.dtype), _cast(y, out.dtype))


def _reduce(operator: str, out: Node, x: Node, axes: Sequence[int], keep: bool = False) -> Node:
    return _emit(operator, out, x, _integers([axis % len(x.shape) for axis in axes]), keepDims=keep)


def _softmax(out: Node, x: Node, *_: object) -> Node:
    """Over the last axis."""
    return _emit("SOFTMAX", out, x, beta=1.0)


def _cumulative_sum(out: Node, x: Node, axis: int) -> Node:
    return _emit("CUMSUM", out, x, torch.tensor(axis), exclusive=False)


# Products


def _linear(out: Node, x: Node, weight: Tensor | QuantizedMatrix) -> Node:
    return _emit("FULLY_CONNECTED", out, x, weight, None, keepNumDims=True)


def _quantized_linear(out: Node, x: Node, codes: Tensor, scales: Tensor, bits: int) -> Node:
    return _linear(out, x, QuantizedMatrix(codes, scales, bits))


def _batched_product(out: Node, x: Value, y: Value) -> Any:
    """On four axes, so that a cache is read where it lies. A transpose of `y` becomes an option."""
    source = _before_transpose(y)
    operands = (_reshaped(part, (1, *part.shape)) for part in (x, source or y))
    product = _emit("BATCH_MATMUL", Node((1, *out.shape), out.dtype), *operands, adjY=source is not None)
    return _view(out, product)


_LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _view,
    aten.clone.default: _view,
    aten.squeeze.dims: _view,
    aten.unsqueeze.default: _view,
    aten.view.default: _view,
    aten._to_copy.default: lambda out, x, **_: _cast(x, out.dtype),
    aten.expand.default: _expand,
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split_with_sizes.default: _split,
    aten.cat.default: _concatenate,
    aten.constant_pad_nd.default: _pad,
    aten.index_select.default: _gather,
    aten.index_copy.default: _update_cache,
    aten.add.Scalar: partial(_elementwise, "ADD"),
    aten.add.Tensor: partial(_elementwise, "ADD"),
    aten.sub.Tensor: partial(_elementwise, "SUB"),
    aten.mul.Tensor: _multiply,
    aten.div.Tensor: _divide,
    aten.div.Tensor_mode: _divide,
    aten.pow.Tensor_Scalar: _power,
    aten.neg.default: partial(_elementwise, "NEG"),
    aten.rsqrt.default: partial(_elementwise, "RSQRT"),
    aten.exp.default: partial(_elementwise, "EXP"),
    aten.log1p.default: _log1p,
    aten.cos.default: partial(_elementwise, "COS"),
    aten.sin.default: partial(_elementwise, "SIN"),
    aten.tanh.default: partial(_elementwise, "TANH"),
    aten.sigmoid.default: partial(_elementwise, "LOGISTIC"),
    aten.gelu.default: _gelu,
    aten.eq.Tensor: partial(_compare, "EQUAL"),
    aten.le.Tensor: partial(_compare, "LESS_EQUAL"),
    aten.gt.Scalar: partial(_compare, "GREATER"),
    aten.gt.Tensor: partial(_compare, "GREATER"),
    aten.bitwise_and.Tensor: partial(_elementwise, "LOGICAL_AND"),
    aten.where.self: _where,
    aten.mean.dim: partial(_reduce, "MEAN"),
    aten.sum.dim_IntList: partial(_reduce, "SUM"),
    aten.amax.default: partial(_reduce, "REDUCE_MAX"),
    aten._softmax.default: _softmax,
    aten.cumsum.default: _cumulative_sum,
    aten.linear.default: _linear,
    torch.ops.torch_lm_export.quantized_linear.default: _quantized_linear,
    aten.bmm.default: _batched_product,
}
