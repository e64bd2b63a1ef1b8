"""The one type that every adapter format is read into and written from."""

import ctypes
import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, SupportsFloat

import torch
import xxhash
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.display import CompletesKeys, Summarized, Summary
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import gguf, litert, peft_writer
from torch_lm_utils.lora.fusion import fused_for
from torch_lm_utils.lora.low_rank import truncated
from torch_lm_utils.lora.module_paths import Layers, bare, select
from torch_lm_utils.lora.summary import summarize
from torch_lm_utils.lora.tokenizer_sum import joined_tokenizer
from torch_lm_utils.lora.update import UNADDABLE, Update, add_update, refuse_parts
from torch_lm_utils.storage.overwriting import FileStamp, Target
from torch_lm_utils.storage.patterns import Patterns
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.storage.transfer import flat_bytes

_WRITTEN_FORMATS = ("peft", "gguf", "litert", "tflite")


class PrivateUpdates(dict[str, Update]):
    """Updates whose tensors nothing else holds. They cannot be edited until `adapter[path]` lends them."""

    are_lent = False


@dataclass(frozen=True, eq=False, repr=False)
class Adapter(Summarized, CompletesKeys, Mapping[str, Update]):
    """A LoRA adapter: a read-only mapping from module paths to updates. See `load_adapter` and `new_adapter`.

    `adapter[path]` is an `Update`, with the float32 factors `.a` `[rank, in]` and `.b` `[out, rank]`, and
    `.scale`. The module's weight `W` then acts as `W + scale * b @ a`, which is `W + adapter[path].delta()`.
    Print an adapter to list its modules.

    `a + b`, `a - b`, `0.5 * a`, `a / 2`, `-a` and `sum(adapters)` give new adapters, whose change to each
    weight is exactly that sum, difference or multiple. The terms may have different ranks and modules. The
    operators raise `AdapterError` for DoRA, and for replaced weights, biases or token rows, which are not
    such changes, and for terms whose tokenizers or chat templates disagree.

    The tensors can be edited in place, as in `adapter[path].b.zero_()` or by an optimiser. An edit applies
    the next time that the adapter is used. Only `filter` gives an adapter that shares them.

    Attributes:
        format: The format that it was read from, such as `"peft"` or `"gguf"`.
        filtered_out: The module paths that filters have removed.
        tokenizer_files: The contents of the tokenizer files that were saved with it, by file name.
    """

    _updates: Mapping[str, Update]
    format: str = "peft"
    filtered_out: tuple[str, ...] = ()
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)
    _base: BaseFacts = field(default_factory=BaseFacts)
    """What is known of the base model from the `config=` of `load_adapter`."""
    _peft_fields: Mapping[str, Any] = field(default_factory=dict)
    """What its own config said about its base model and task."""
    _sources: frozenset[FileStamp] = frozenset()
    """The files that it was read from, which `save` does not replace."""

    # Mapping compares by content, which would make an adapter useless as a cache key.
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    # Without this, `numpy_number * adapter` would take the adapter for an array of its keys.
    __array_ufunc__ = None

    def __getitem__(self, path: str) -> Update:
        if isinstance(self._updates, PrivateUpdates):
            self._updates.are_lent = True
        return self._updates[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._updates)

    def __len__(self) -> int:
        return len(self._updates)

    @property
    def _revision(self) -> object:
        """Cheap enough to ask for at each token. It changes when torch counts an edit, or all factors change.

        torch does not count a fused optimiser's step or a write through `.data`, which the samples show.
        """
        return self._first_revision if self._is_untouched else self._present_revision()

    def _present_revision(self) -> object:
        try:
            versions = tuple([tensor._version for tensor in self._tensors])
        except RuntimeError:  # A copy that was made under inference_mode has no version counters.
            return self._checksum
        return versions, [bytes(_bytes_of(factor)[:32]) for factor in self._samples if factor.is_cpu]

    @property
    def _checksum(self) -> int:
        """Changes with any edit, however it was made. Once one is possible, it reads every value."""
        return self._first_checksum if self._is_untouched else self._present_checksum()

    def _present_checksum(self) -> int:
        checksum = xxhash.xxh3_64()
        for tensor in self._tensors:
            checksum.update(_bytes_of(tensor))
        return checksum.intdigest()

    _first_revision, _first_checksum = cached_property(_present_revision), cached_property(_present_checksum)

    @property
    def _is_untouched(self) -> bool:
        """Whether nobody has been given a tensor that they could edit."""
        return isinstance(self._updates, PrivateUpdates) and not self._updates.are_lent

    def _for_reading(self) -> "Adapter":
        """This adapter, for code that neither edits its tensors nor hands them out."""
        return replace(self, _updates=dict(self._updates))

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [tensor for update in self._updates.values() for tensor in update.tensors().values()]

    @cached_property
    def _samples(self) -> list[Tensor]:
        """The first and the last `b`, which is the factor that training always moves."""
        factors = [update.b for update in self._updates.values() if update.b is not None]
        return factors[:1] + factors[-1:]

    @property
    def fingerprint(self) -> str:
        """The hex SHA-256 of the adapter's paths, scales and current tensor values."""
        digest = hashlib.sha256()
        for path, update in sorted(self._updates.items()):
            digest.update(repr((path, update.scale, update.embedding, update.token_ids)).encode())
            for name, tensor in update.tensors().items():
                digest.update(repr((name, tensor.dtype, list(tensor.shape))).encode())
                digest.update(_bytes_of(tensor))
        return digest.hexdigest()

    def parameters(self) -> Iterator[Tensor]:
        """Each update's `a` and `b`, for an optimiser."""
        return (factor for update in self.values() if update.rank for factor in update.factors)

    def requires_grad_(self, requires_grad: bool = True) -> "Adapter":
        """Make `parameters()` require gradients, or stop. It returns this adapter."""
        for factor in self.parameters():
            factor.requires_grad_(requires_grad)
        return self

    def filter(
        self, include: Patterns = None, exclude: Patterns = None, *, layers: Layers = None
    ) -> "Adapter":
        """Keep only some of the adapter's modules.

        Args:
            include: A regular expression, or several, to search for in module paths. None keeps all.
            exclude: The same, for the modules to leave out. It wins over `include`.
            layers: The number of the layer to keep, or several, counted from 0. The embedding and the head
                are in no layer, so this drops them.

        Returns:
            A new adapter that shares its tensors with this one.

        Raises:
            AdapterError: A pattern is invalid or matches no module, a layer is negative, or nothing is left.
        """
        selected = {path: self[path] for path in select(self, include, exclude, layers)}
        removed = tuple(path for path in self if path not in selected)
        return replace(self, _updates=selected, filtered_out=self.filtered_out + removed)

    def scaled(self, strength: float) -> "Adapter":
        """Make the adapter stronger or weaker, by multiplying every module's scale.

        This is `strength * adapter`, except that it also takes DoRA. DoRA's magnitudes stay as they are, as
        in PEFT, so DoRA at strength 0 is not the base model.

        Args:
            strength: A finite number. It may be 0 or negative.

        Returns:
            A new adapter, with tensors of its own.

        Raises:
            AdapterError: The adapter replaces a weight, a bias or token rows.
            ValueError: `strength` is NaN or infinite.
        """
        if not math.isfinite(strength):
            raise ValueError(f"strength must be a finite number, not {strength}.")
        refuse_parts(self, "be scaled", "weight", "bias", "token_rows")
        updates = {path: replace(u, scale=u.scale * float(strength)) for path, u in self.items()}
        return replace(self, _updates=_copied(updates))

    def truncated(self, rank: int) -> "Adapter":
        """The nearest adapter of at most this rank: each update keeps its largest singular values.

        Each expert is truncated by itself. Replaced weights, biases and DoRA's magnitudes stay as they are.

        Args:
            rank: At least 1. An update that has no more stays as it is.

        Returns:
            A new adapter, with tensors of its own. `adapter[path].kept` is the share that an update kept.
        """
        rank = count_of("rank", rank, 1)
        updates = {path: truncated(update, rank) for path, update in self.items()}
        return replace(self, _updates=_copied(updates))

    def to(self, device: torch.device | str) -> "Adapter":
        """A copy of the adapter on `device`, to attach to a module that is there."""
        return replace(self, _updates=_copied(self, device))

    def __add__(self, other: "Adapter") -> "Adapter":
        """`a + b` applies both. In a module that both have, its rank is the sum of theirs."""
        if not isinstance(other, Adapter):
            return NotImplemented
        for term in (self, other):
            refuse_parts(term, "be added to another", *UNADDABLE)
        updates = dict(self)
        paths = {bare(path): path for path in self}
        for path, update in other.items():
            add_update(updates, path if path in self else paths.get(bare(path), path), update)
        return Adapter(
            _copied(updates),
            format=" + ".join(dict.fromkeys(f"{self.format} + {other.format}".split(" + "))),
            filtered_out=tuple(dict.fromkeys(self.filtered_out + other.filtered_out)),
            tokenizer_files=joined_tokenizer(self.tokenizer_files, other.tokenizer_files),
            _base=self._base if self._base.given else other._base,
            _peft_fields=self._peft_fields or other._peft_fields,
            _sources=self._sources | other._sources,
        )

    def __radd__(self, other: Literal[0]) -> "Adapter":
        """`sum` starts from 0."""
        if not isinstance(other, int) or other != 0:
            return NotImplemented
        return replace(self, _updates=_copied(self))

    def __sub__(self, other: "Adapter") -> "Adapter":
        """`a - b` is `a + -1 * b`."""
        if not isinstance(other, Adapter):
            return NotImplemented
        for term in (self, other):
            refuse_parts(term, "be part of a subtraction", *UNADDABLE)
        return self + -other

    def __mul__(self, strength: SupportsFloat) -> "Adapter":
        """`0.5 * a` is `a.scaled(0.5)`, except that DoRA is refused: scaling gives no multiple of it."""
        if not isinstance(strength, SupportsFloat):
            return NotImplemented
        refuse_parts(self, "be multiplied by a number", *UNADDABLE)
        return self.scaled(float(strength))

    __rmul__ = __mul__

    def __truediv__(self, divisor: SupportsFloat) -> "Adapter":
        """`a / 2` is `0.5 * a`."""
        if not isinstance(divisor, SupportsFloat):
            return NotImplemented
        return self * (1 / float(divisor))

    def __neg__(self) -> "Adapter":
        return -1 * self

    def save(
        self, path: StrPath, format: str = "peft", config: object = None, *, overwrite: bool = False
    ) -> None:
        """Write the adapter to disk. A save that fails leaves `path` as it was.

        A PEFT folder also gets the adapter's tokenizer, and the fields that let `AutoPeftModel` find its base
        model: `base_model_name_or_path`, `revision`, `task_type`, `auto_mapping` and `fan_in_fan_out`. They
        come from the original's config (for a sum, from the first term that has any), or else from `config`.
        Separate experts are stacked as in transformers 5. If `config` is a Phi's, separate projections are
        fused, for PEFT and GGUF.

        Args:
            path: The folder or file to write. An earlier `Adapter.save` there is replaced.
            format: `"peft"` for a folder, or `"gguf"` or `"litert"` (also `"tflite"`) for a file.
            config: The base model's config, as in `load_adapter`. By default, the one that was given there.
            overwrite: Also replace any other adapter or file, even the one that this was read from.

        Raises:
            AdapterError: The format cannot express the adapter, or needs `config`.
            FileExistsError: `path` holds a model, this adapter's source, or something that we did not save.
            UnsupportedError: The format's extra is not installed, or GGUF is not known for this family.
            ValueError: `format` is none of these.
        """
        if format not in _WRITTEN_FORMATS:
            raise ValueError(f"format must be one of {', '.join(_WRITTEN_FORMATS)}, not {format!r}.")
        base = self._base if config is None else BaseFacts.read(config)
        updates = _copied(self, "cpu")
        target = Target(path, overwrite, self._sources)
        if format == "peft":
            fused = fused_for(base, updates, self.filtered_out)
            peft_writer.write(fused, target, base, self._peft_fields, self.tokenizer_files)
        elif format == "gguf":
            gguf.write(fused_for(base, updates, self.filtered_out), target, base)
        else:
            litert.write(updates, target, base)

    def _summary(self) -> Summary:
        return summarize(self._updates, self.format, self.filtered_out, self.tokenizer_files)


def _bytes_of(tensor: Tensor) -> memoryview:
    """Its memory. Where it can, this calls no torch operator, which is slow between two steps."""
    if tensor.is_cpu and tensor.is_contiguous():
        return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))
    return flat_bytes(tensor.detach().cpu().contiguous()).numpy().data


@torch.inference_mode(False)  # Inference tensors have no version counter to show edits.
def _copied(updates: Mapping[str, Update], device: torch.device | str | None = None) -> PrivateUpdates:
    """Updates with tensors of their own, which require no gradient."""
    return PrivateUpdates(
        (path, update.mapped(lambda _, tensor: tensor.detach().to(device, copy=True)))
        for path, update in updates.items()
    )
