"""A weight that acts as a float tensor, and is stored as our matrices.

A product with it runs on the kernels, and a look-up reads only its rows. A view of it is another
`PackedTensor` on the same storage, so `weight.T` and an expert's `weight[3]` stay packed. A write unpacks the
storage for good, and any other operation gets a temporary float copy.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.nn.packed_storage import PackedStorage
from torch_lm_utils.quant.product import multiply
from torch_lm_utils.quant.stack import Part, Stack

_HEAD_ROWS = 30_000
"""Only a vocabulary has so many. A head's input has outliers, so it gets two terms, as in our decoder."""


class PackedTensor(Tensor):
    """A view of `packed_storage`."""

    packed_storage: PackedStorage

    @staticmethod
    def __new__(
        cls, storage: PackedStorage, shape: Any, strides: Any = None, offset: int | None = None
    ) -> "PackedTensor":
        device = next(iter(storage.tensors.values())).device
        self = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=storage.dtype, device=device)
        self.packed_storage = storage
        return self

    def dequantize(self) -> Tensor:
        """A copy of its values, as an ordinary tensor."""
        return torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(self)

    def _read(self) -> Tensor:
        return self.packed_storage.read(self.shape, self.stride(), int(self.storage_offset()))

    def matrices(self, *, transposed: bool = False) -> list[Part]:
        """The stored matrices that make up this one, or its transpose. Other views have none."""
        step = -1 if transposed else 1
        return self.packed_storage.matrices(
            self.shape[::step], self.stride()[::step], int(self.storage_offset())
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Catches a product before torch splits it up, so that its gradient runs on the kernels too."""
        with DisableTorchFunctionSubclass():
            product = _PRODUCTS.get(func.__name__)
            # torch.export has to see the weight itself, since that is the program's parameter.
            result = product(*args) if product and not (kwargs or torch.compiler.is_exporting()) else None
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        with DisableTorchFunctionSubclass(), torch.no_grad():
            shortcut = _OPERATIONS.get(name)
            result = shortcut(*args, **kwargs) if shortcut else None
            if result is not None:
                return result
            result = func.decompose(*args, **kwargs)  # inference_mode hands over composite operations whole.
            if result is not NotImplemented:
                return result
            if torch.Tag.inplace_view in func.tags:
                raise UnsupportedError(f"{name} cannot reshape a packed weight. Assign a new parameter.")
            if func.is_view and func is not torch.ops.aten.view.dtype:
                return _view(func, *args, **kwargs)
            for tensor in _written(func, args, kwargs):
                tensor.packed_storage.unpack()
            needs_values = not name.startswith("new_") and not name.endswith("_like")
            args, kwargs = tree_map_only(cls, cls._read if needs_values else _blank, (args, kwargs))
            return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.detach()
        if not isinstance(value, PackedTensor):
            old = self.packed_storage
            old.warn_of_unpacking()
            stack = old.stack if value.shape == self.shape and _is_whole(self) else None
            storage = PackedStorage(stack, value.dtype, old.transposed, value.contiguous().view(-1))
            value = PackedTensor(storage, value.shape)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.packed_storage = value.packed_storage

    # For code that reads memory itself. safetensors finds ties by `storage` and writes from `data_ptr`.

    def data_ptr(self) -> int:
        return self._lent().data_ptr() + int(self.storage_offset()) * self.element_size()

    def storage(self) -> Any:
        return self._lent().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = self.packed_storage.floats is not None
        return array

    def tolist(self) -> Any:
        return self._read().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._read().__dlpack__(**options)

    def share_memory_(self) -> Self:
        if self.packed_storage.floats is not None:
            self.packed_storage.floats.share_memory_()
        return self

    def _lent(self) -> Tensor:
        self._borrowed = self.packed_storage.lend()
        return self._borrowed

    def __repr__(self) -> str:  # type: ignore[override]
        stack = self.packed_storage.packed
        return f"{self._read()!r}, stored as {stack.formats}" if stack else repr(self._read())

    def __format__(self, specification: str) -> str:
        return format(self._read(), specification) if specification else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        storage = self.packed_storage
        if id(storage) not in memo:
            memo[id(storage)] = storage.copy(self.dtype, self.device)
        copy = PackedTensor(memo[id(storage)], self.shape, self.stride(), int(self.storage_offset()))
        return _as_before(copy, self.requires_grad, isinstance(self, nn.Parameter))

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.requires_grad, isinstance(self, nn.Parameter)
        if self.packed_storage.packed and _is_whole(self):
            return load_tensor, (self.packed_storage, tuple(self.shape), *state)
        return _as_before(self._read(), *state).__reduce_ex__(protocol)

    # For torch.compile, which reads the inner tensors as attributes.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        storage = self.packed_storage
        description = storage.packed and storage.packed.description
        return list(storage.tensors), (description, storage.dtype, storage.transposed, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(tensors: Any, facts: Any, shape: Any, strides: Any) -> "PackedTensor":
        description, dtype, transposed, offset = facts
        stack = description and Stack.assembled(description, tensors)
        return PackedTensor(
            PackedStorage(stack, dtype, transposed, tensors.get("floats")), shape, strides, offset
        )

    def _stable_hash_for_caching(self) -> str:
        """Its part of the key of a compiled graph on disk. torch's default warns, and omits strides."""
        tensors = self, *self.packed_storage.tensors.values()
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
        return repr((self.__tensor_flatten__(), layouts, self.requires_grad))

    def __getattr__(self, name: str) -> Tensor:
        if name == "packed_storage" or name not in self.packed_storage.tensors:
            raise AttributeError(f"'PackedTensor' object has no attribute {name!r}")
        return self.packed_storage.tensors[name]


def packed_parameter(storage: PackedStorage, shape: tuple[int, ...]) -> nn.Parameter:
    """Frozen if it is quantised."""
    assert storage.stack is not None
    return nn.Parameter(PackedTensor(storage, shape), requires_grad=not storage.stack.is_quantized)


def load_tensor(
    storage: PackedStorage, shape: tuple[int, ...], requires_grad: bool, is_parameter: bool
) -> Tensor:
    """What a pickle calls, so it has to keep its name and place."""
    if torch.Size(shape).numel() != storage.size:
        raise FormatError(f"A pickled packed weight is damaged: its {storage.size:,} values are not {shape}.")
    return _as_before(PackedTensor(storage, shape), requires_grad, is_parameter)


torch.serialization.add_safe_globals([load_tensor])


def _as_before(tensor: Tensor, requires_grad: bool, is_parameter: bool) -> Tensor:
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _is_whole(tensor: Tensor) -> bool:
    """Whether it is packed, and is all of its storage in order."""
    return (
        isinstance(tensor, PackedTensor)
        and tensor.is_contiguous()
        and tensor.numel() == tensor.packed_storage.size
    )


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _view(func: Any, tensor: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    """A meta tensor works out the view's sizes and strides."""
    storage = tensor.packed_storage
    whole = torch.empty(storage.size, dtype=tensor.dtype, device="meta")
    views = func(whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)

    def packed(view: Tensor) -> Tensor:
        return PackedTensor(storage, view.shape, view.stride(), int(view.storage_offset()))

    with torch.inference_mode(tensor.is_inference()):  # A view must be of its base's kind.
        return tree_map_only(Tensor, packed, views)


def _written(func: Any, args: Any, kwargs: Any) -> list[PackedTensor]:
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    targets = [given.get(argument.name) for argument in arguments if argument.is_write]
    return [tensor for tensor in tree_leaves(targets) if isinstance(tensor, PackedTensor)]


# Operations that keep a weight packed. Each gives None to fall back on torch's own, with a float copy.


def _matrices(weight: Any, *, transposed: bool) -> list[Part]:
    """A weight that is being trained has none, as its product has to pass through autograd first."""
    if type(weight) is not PackedTensor or (weight.requires_grad and torch.is_grad_enabled()):
        return []
    return weight.matrices(transposed=transposed)


def _product(x: Tensor, matrices: list[Part], bias: Tensor | None) -> Tensor | None:
    if not matrices:
        return None
    if len(matrices) > 1:
        y = torch.cat([multiply(x, matrix) for matrix in matrices], dim=-1)
        return y if bias is None else y.add_(bias)
    [matrix] = matrices
    is_head = matrix.shape[0] >= _HEAD_ROWS and getattr(matrix, "input_scales", None) is None
    return multiply(x, matrix, bias, terms=2 if is_head else 1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(x, _matrices(weight, transposed=False), bias)


def _matmul(x: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    if options:
        return None
    stored = _matrices(weight, transposed=False)
    if len(stored) == 1:  # As in the backward pass of a product that torch has split up.
        return multiply(x, stored[0], transposed=True)
    return _product(x, _matrices(weight, transposed=True), None)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(x, _matrices(weight, transposed=True), bias)


def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor | None = None, *options: Any) -> Tensor | None:
    """Expert `e` takes the rows of `x` up to `ends[e]`. Those past the last belong to none."""
    if ends is None or any(option is not None for option in options) or (x.ndim, weights.ndim) != (2, 3):
        return None
    y = x.new_zeros(len(x), weights.shape[2])
    for expert, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if stop > start:
            y[start:stop] = x[start:stop] @ weights[expert]
    return y


def _embedding(weight: Tensor, ids: Tensor, *options: Any) -> Tensor | None:
    matrices = _matrices(weight, transposed=False)
    if len(matrices) != 1:
        return None
    # The padding has rows too, so this checks the ids.
    flat = torch.arange(len(weight), device=weight.device).index_select(0, ids.flatten())
    [table] = matrices
    rows = table[flat] if isinstance(table, Tensor) else table.take(flat)
    return rows.to(weight.dtype).contiguous().view(*ids.shape, weight.shape[1])


def _to_copy(tensor: PackedTensor, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    dtype = dtype or tensor.dtype
    if not _is_whole(tensor) or not dtype.is_floating_point or dtype.itemsize == 1:
        return None
    return PackedTensor(tensor.packed_storage.copy(dtype, device or tensor.device), tensor.shape)


def _clone(tensor: PackedTensor, **options: Any) -> Tensor | None:
    return _to_copy(tensor)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Tensor | None:
    is_alike = _is_whole(target) and _is_whole(source) and target.shape == source.shape
    if not is_alike or not source.packed_storage.packed:
        return None
    target.packed_storage.share(source.packed_storage.copy(target.dtype, target.device))
    result: Tensor = target
    return result


_PRODUCTS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    **dict.fromkeys(("mm", "matmul", "__matmul__"), _matmul),
}
_OPERATIONS: dict[str, Callable[..., Tensor | None]] = _PRODUCTS | {
    "_grouped_mm": _grouped_mm,
    "embedding": _embedding,
    "_to_copy": _to_copy,
    "clone": _clone,
    "copy_": _copy,
}
