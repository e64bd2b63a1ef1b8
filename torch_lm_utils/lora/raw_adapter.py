"""What a format's reader finds in a file, and the checks that every format's tensors then pass."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import AdapterError, FormatError
from torch_lm_utils.lora.fusion import is_stacked
from torch_lm_utils.lora.update import MAX_RANK, Update

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REPLACEMENTS = ("weight", "base_weight")


@dataclass
class RawAdapter:
    """An adapter before filtering: its tensors are unchecked, and may be views of a file."""

    format: str
    origin: str
    scale: Callable[[str, int], float] | None = None
    """Gives a module's scale from its path and rank. It is None if the file has no scale."""
    scale_is_default: bool = False
    """The scale is not the file's own, so `lora_scaling=` may take its place."""
    reordered: Callable[[str, Update], Update] = lambda path, update: update
    """Puts a module's factors in transformers' order of rows and columns."""
    modules: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By module path, and then by `Update`'s field names."""
    embeddings: set[str] = field(default_factory=set)
    token_ids: dict[str, tuple[int, ...]] = field(default_factory=dict)
    strays: dict[str, str] = field(default_factory=dict)
    """The names of tensors that cannot be applied, and why not."""
    warnings: list[str] = field(default_factory=list)
    """What the adapter will cost in memory."""
    peft_fields: Mapping[str, Any] = field(default_factory=dict)
    """What the file says about its base model and task, as fields of PEFT's config."""
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)

    def put(self, path: str, part: str, tensor: Tensor) -> None:
        first = self.modules.setdefault(path, {}).setdefault(part, tensor)
        if first is not tensor and not (first.dtype == tensor.dtype and torch.equal(first, tensor)):
            raise AdapterError(f"{self.origin} has two different tensors for {part!r} of {path}.")

    def stray(self, name: str, reason: str | None = None) -> None:
        self.strays[name] = reason or f"not a tensor of a {self.format} adapter"

    @torch.inference_mode(False)  # Inference tensors have no version counter to show edits.
    def update(self, path: str, *, reorder: bool = True) -> Update:
        """One module, checked and copied. Its scale is NaN if the file has none."""
        where, parts = f"{self.origin}: {path}", self.modules[path]
        rank = _checked_rank(parts, where, stacked=is_stacked(path))
        tensors: dict[str, Any] = {part: _copied(tensor, part, where) for part, tensor in parts.items()}
        update = Update(embedding=path in self.embeddings, token_ids=self.token_ids.get(path, ()), **tensors)
        if not rank:
            return update
        update = replace(update, scale=self.scale(path, rank) if self.scale else math.nan)
        return self.reordered(path, update) if reorder else update


def _checked_rank(parts: Mapping[str, Tensor], where: str, *, stacked: bool) -> int:
    a, b = parts.get("a"), parts.get("b")
    if a is None or b is None:
        if halves := [part for part in ("a", "b", "b_bias", "magnitude") if part in parts]:
            raise AdapterError(f"{where} has {halves[0]!r} but not both A and B, so the file is incomplete.")
        return 0
    if stacked and a.ndim == b.ndim == 3 and len(a) == len(b) > 0 and len(parts) == 2:
        a, b = a[0], b[0]
    if a.ndim != 2 or b.ndim != 2 or a.shape[0] != b.shape[1] or not a.numel() or not b.numel():
        raise AdapterError(
            f"{where} has A {list(a.shape)} and B {list(b.shape)}; expected [rank, in] and [out, rank]."
        )
    if a.shape[0] > MAX_RANK:
        raise FormatError(f"{where} has rank {a.shape[0]:,}, and the limit is {MAX_RANK:,}.")
    for part in ("b_bias", "magnitude"):
        if part in parts and parts[part].shape != b.shape[:1]:
            raise AdapterError(f"{where} has {part} {list(parts[part].shape)}; expected [{b.shape[0]}].")
    if "b_bias" in parts and "magnitude" in parts:
        raise AdapterError(f"{where} has both DoRA and a LoRA bias, which PEFT gives no meaning.")
    return a.shape[0]


def _copied(tensor: Tensor, part: str, where: str) -> Tensor:
    """A copy that no later write to the file, or step of training, can change."""
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        raise AdapterError(
            f"{where} has {part!r} as {tensor.dtype} {list(tensor.shape)} on {tensor.device}; "
            "expected the dense values of a float32, bfloat16 or float16 tensor."
        )
    dtype = tensor.dtype if part in _REPLACEMENTS and tensor.element_size() == 2 else torch.float32
    copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    # A sum is the quickest way to find NaN and infinity; it can also overflow, hence the second look.
    if not math.isfinite(copy.sum()) and not copy.isfinite().all():
        raise AdapterError(f"{where} has NaN or infinity in {part!r}. Did training diverge?")
    return copy
