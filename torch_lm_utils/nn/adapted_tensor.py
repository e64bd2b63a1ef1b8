"""What `layer.weight` gives while an adapter is attached: a tensor that is computed only if it has to be.

A product with it, or a look-up in it, takes the low-rank way. Any other operation gets the folded values. So
whatever code reads the weight is right, and the usual code is cheap. Writes go to the layer's parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from torch_lm_utils.decoder.linear import adapt, adapt_rows, folded, widened, with_update
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.weights import Linear

_SIZES = ("shape", "size", "__len__", "numel")
_OF_THE_PARAMETER = ("dim", "element_size", "is_floating_point", "is_complex", "register_hook")
"""Methods that the parameter answers. It also gives `dtype`, `data` and all other properties but views."""
_CASTS = ("to", "float", "double", "half", "bfloat16", "cpu", "cuda")
_TRANSPOSES = ("T", "mT", "H", "mH", "t", "transpose")
_VIEWS = (*_TRANSPOSES, "__getitem__", "view", "narrow", "select", "diagonal", "flatten", "reshape", "real")


@dataclass(frozen=True)
class Adapted:
    """A parameter and the update to it, which is on the same device."""

    parameter: Tensor
    update: Update
    transposed: bool = False
    """The parameter is `[in, out]`."""

    @property
    def base(self) -> Tensor:
        return self.parameter if self.update.replacement is None else self.update.replacement

    @property
    def is_changed(self) -> bool:
        return bool(self.update.rank) or self.update.token_rows is not None or self.base is not self.parameter

    def linear(self, bias: Tensor | None = None) -> Linear:
        if self.update.rank and holds_codes(self.parameter):
            raise AdapterError(
                "A quantised layer's codes are used outside a call of that layer, which would miss its "
                "adapter. Call the layer, or leave it out with filter(exclude=...)."
            )
        return replace(with_update(self.base, None, self.update, transposed=self.transposed), bias=bias)

    def values(self) -> Tensor:
        is_folded = self.update.rank or self.update.token_rows is not None
        values = folded(self.linear(), transposed=self.transposed) if is_folded else self.base
        return values.to(self.parameter.dtype)

    def transpose(self) -> "Adapted":
        """The last two dimensions swapped, for an update without token rows."""
        update = self.update
        if update.replacement is not None:
            update = replace(update, weight=update.replacement.mT, base_weight=None)
        return Adapted(self.parameter.transpose(-2, -1), update, not self.transposed)

    def tensor(self) -> Tensor:
        """`values()`, computed only when an operation needs them. A compiler drops unused ones itself."""
        return self.values() if torch.compiler.is_compiling() else AdaptedTensor(self)

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear(x, self.values(), bias)`."""
        update = self.update
        if self.transposed and update.rank:
            a, b = update.factors
            if update.magnitude is not None:
                return F.linear(x, self.values(), bias)
            return Adapted(self.parameter, replace(update, a=b.mT, b=a.mT)).times(x, bias)
        if update.replacement is not None:  # It keeps its own dtype, and a cast would copy all of it.
            wide = torch.promote_types(x.dtype, self.base.dtype)
            y = F.linear(x.to(wide), self.base.to(wide))
            return adapt(self.linear(bias), widened(x), widened(y)).to(self.parameter.dtype)
        # Where the bias can go into the product, it is rounded exactly as with no adapter.
        is_plain = update.magnitude is None and update.token_rows is None
        y = F.linear(x, self.base, bias if is_plain else None)
        return adapt(self.linear(None if is_plain else bias), widened(x), widened(y)).to(y.dtype)

    def rows(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`F.embedding(ids, self.values(), ...)` of a table."""
        rows = F.embedding(ids, self.base, *args, **kwargs)
        adapted = adapt_rows(self.linear(), ids.flatten(), widened(rows).reshape(-1, rows.shape[-1]))
        return adapted.view(rows.shape).to(self.parameter.dtype)

    def grouped_low_rank(self, x: Tensor, ends: Tensor) -> Tensor:
        """What LoRA on stacked experts adds for the rows of `x`. Those of expert `e` end at `ends[e]`."""
        a, b = self.update.factors
        experts = torch.arange(len(a), device=x.device).repeat_interleave(self.update.rank)
        owners = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
        reduced = F.linear(x.to(a.dtype), a.flatten(0, 1)).where(owners[:, None] == experts, 0)
        return F.linear(reduced * self.update.scale, b.transpose(0, 1).flatten(1))

    def backward(self, gradient: Tensor) -> None:
        with torch.enable_grad():
            torch.autograd.backward(self.values(), gradient)


class AdaptedTensor(Tensor):
    """Stands for `adapted.values()`."""

    __slots__ = ("_pointed_at", "adapted")
    adapted: Adapted
    _is_param = True  # As torch marks a tensor subclass that is a parameter. `get_parameter` asks for it.

    @_disable_dynamo  # A compiled parent that looks at codes gets here.
    def __new__(cls, adapted: Adapted) -> Self:
        parameter, shape = adapted.parameter, adapted.base.shape
        is_trained = any(part.requires_grad for part in (parameter, *adapted.update.tensors().values()))
        is_trained = is_trained and torch.is_grad_enabled() and not holds_codes(parameter)
        self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=parameter.dtype, device=parameter.device, requires_grad=is_trained
        )
        self.adapted = adapted
        if holds_codes(parameter):  # bitsandbytes keeps its scales in the weight's attributes.
            self.__dict__ = parameter.__dict__
        if is_trained:  # A custom `autograd.Function` takes this tensor itself as its input.
            with torch._C.DisableTorchFunctionSubclass():
                self.register_hook(adapted.backward)  # type: ignore[no-untyped-call]
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers in C++, which pass by `__torch_function__`."""
        return func(*_folded(args), **_folded(kwargs or {}))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in ("__set__", "grad"):  # The latter is also `torch.autograd.grad`.
            return func(*tree_map_only(cls, stored, args), **kwargs)
        if "out" in kwargs:
            kwargs = kwargs | {"out": stored(kwargs["out"])}
        if _writes(name):
            # The first argument is written to. `nn.init` passes it as `tensor=`, and optimisers as a list.
            target = args[0] if args else kwargs.pop("tensor")
            func(tree_map_only(cls, stored, target), *_folded(args[1:]), **_folded(kwargs))
            return target
        if args and isinstance(args[0], cls):
            adapted = args[0].adapted
            if name in _SIZES:
                return func(adapted.base, *args[1:], **kwargs)
            if name in _OF_THE_PARAMETER or (func.__name__ == "__get__" and name not in _VIEWS):
                return func(adapted.parameter, *args[1:], **kwargs)
            derived = _derived(adapted, name, func, _folded(args[1:]), kwargs)
            if derived is not None:
                return derived.tensor()
        product = _low_rank_product(name, func, args, kwargs)
        if product is not None:
            return product
        result = func(*_folded(args), **_folded(kwargs))
        if name in _VIEWS and result._is_view():
            return result.as_subclass(_ReadOnly)
        return result

    def data_ptr(self) -> int:
        self._pointed_at = self.adapted.values()  # A kernel that takes the address reads it later.
        return self._pointed_at.data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.adapted.values().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.adapted.values().detach().clone()


class _ReadOnly(Tensor):
    """A view of folded values, where a write would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _writes(func.__name__) and args and isinstance(args[0], cls):
            raise AdapterError(
                "This is a part of a weight with an adapter added, so a write to it would be lost. "
                "Write to the same part of weight.data, which is the layer's own."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def holds_codes(weight: Tensor) -> bool:
    """Whether its numbers mean something only with the layer's scales, as in bitsandbytes and FP8 layers."""
    return weight.dtype.itemsize == 1 or not weight.dtype.is_floating_point or hasattr(weight, "quant_state")


def stored(value: Any) -> Any:
    """The parameter behind an adapted tensor. Anything else stays as it is."""
    return value.adapted.parameter if isinstance(value, AdaptedTensor) else value


def _folded(arguments: Any) -> Any:
    return tree_map_only(AdaptedTensor, lambda tensor: tensor.adapted.values(), arguments)


def _name_of(func: Any) -> str:
    """A function's or a method's name, or that of the property which it reads."""
    name: str = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return name


def _writes(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _derived(
    adapted: Adapted, name: str, func: Callable[..., Tensor], args: Any, kwargs: Any
) -> Adapted | None:
    """A cast, a transpose or a choice of experts, still unfolded. None for any other operation."""
    parameter, update = adapted.parameter, adapted.update
    if name == "detach":
        return Adapted(parameter.detach(), update.mapped(lambda _, part: part.detach()), adapted.transposed)
    if name in _CASTS:
        cast = func(parameter, *args, **kwargs)
        is_float = cast.is_floating_point() and not holds_codes(parameter)
        return Adapted(cast, update.to(cast.device), adapted.transposed) if is_float else None
    is_transpose = name == "mT" or (name == "transpose" and args == (-2, -1))
    if update.rank and (is_transpose or (name in ("T", "t") and parameter.ndim == 2)):
        return adapted.transpose()
    if name == "__getitem__" and update.experts:
        index = args[0]
        if isinstance(index, int) or (isinstance(index, Tensor) and index.ndim <= 1):
            return Adapted(parameter[index], update.mapped(lambda _, part: part[index]), adapted.transposed)
    return None


def _low_rank_product(name: str, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """What `func` gives, if it multiplies by an adapted weight or looks up its rows. Otherwise None."""
    position = 2 if name == "addmm" else 1
    if len(args) <= position or not isinstance(args[position], AdaptedTensor):
        return None
    adapted: Adapted = args[position].adapted
    before, after = _folded((args[:position], args[position + 1 :]))
    if adapted.base.ndim == 3:
        is_plain = adapted.update.tensors().keys() == {"a", "b"}
        if name != "_grouped_mm" or not adapted.transposed or not is_plain:
            return None
        x, y = before[0], func(before[0], adapted.base, *after, **kwargs)
        return (y + adapted.grouped_low_rank(x, after[0] if after else kwargs["offs"])).to(y.dtype)
    if name == "linear":
        return adapted.times(*before, *after, **_folded(kwargs))
    if name == "embedding" and (adapted.transposed or not adapted.update.rank):
        return adapted.rows(*before, *after, **kwargs)
    if name in ("matmul", "__matmul__", "addmm") and adapted.update.rank and not kwargs:
        return adapted.transpose().times(before[-1], *before[:-1])
    return None
