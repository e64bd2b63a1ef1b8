"""The one type that every adapter format is read into and written from."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from torch_lm_utils.display import Summarized, Summary, format_bytes, listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_config import BaseConfig
from torch_lm_utils.lora.names import Layers, bare, select
from torch_lm_utils.lora.update import Update
from torch_lm_utils.storage.patterns import Patterns
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.storage.transfer import flat_bytes

MAX_RANK = 4096

_PARTS = {
    "magnitude": "DoRA",
    "b_bias": "LoRA bias",
    "weight": "replaced weight",
    "base_weight": "own base weight",
    "bias": "replaced bias",
    "token_rows": "token rows",
}


@dataclass(frozen=True, eq=False, repr=False)
class Adapter(Summarized, Mapping[str, Update]):
    """An immutable mapping from module paths to their `Update`. Get one from `load_adapter`."""

    _updates: Mapping[str, Update]
    format: str = "peft"
    """The layout that it was read from."""
    filtered_out: tuple[str, ...] = ()
    """The module paths that filters have removed."""
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)
    """The tokenizer that was saved with it, by file name. Empty if there was none."""

    # Mapping compares by content, which would make an adapter useless as a cache key.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, path: str) -> Update:
        return self._updates[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._updates)

    def __len__(self) -> int:
        return len(self._updates)

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of all that the adapter does to a model's weights, the same in any process."""
        digest = hashlib.sha256()
        for path, update in sorted(self.items()):
            digest.update(repr((path, update.scale, update.embedding, update.token_ids)).encode())
            for name, tensor in update.tensors().items():
                digest.update(repr((name, tensor.dtype, list(tensor.shape))).encode())
                digest.update(flat_bytes(tensor).numpy().data)
        return digest.hexdigest()

    def filter(
        self, include: Patterns = None, exclude: Patterns = None, *, layers: Layers = None
    ) -> "Adapter":
        """The modules that match `include`, not `exclude`, and lie in `layers`. No data is copied."""
        kept = {path: self[path] for path in select(self, include, exclude, layers)}
        removed = tuple(path for path in self if path not in kept)
        return replace(self, _updates=kept, filtered_out=self.filtered_out + removed)

    def scaled(self, strength: float) -> "Adapter":
        """The adapter with every scale multiplied by `strength`. DoRA's magnitudes stay, as in PEFT."""
        if not math.isfinite(strength):
            raise ValueError(f"strength must be a finite number, not {strength}.")
        refuse_parts(self, "be scaled", "weight", "bias", "token_rows")
        updates = {path: replace(u, scale=u.scale * float(strength)) for path, u in self.items()}
        return replace(self, _updates=updates)

    def __add__(self, other: "Adapter") -> "Adapter":
        """The adapter that adds both updates. Where both have a module, its rank is the sum of theirs."""
        if not isinstance(other, Adapter):
            return NotImplemented
        for term in (self, other):
            refuse_parts(term, "be added to another", "magnitude", "weight", "bias", "token_rows")
        updates = dict(self)
        own_paths = {bare(path): path for path in self}
        for path, update in other.items():
            path = path if path in self else own_paths.get(bare(path), path)
            updates[path] = _sum(path, updates[path], update) if path in updates else update
        return Adapter(
            updates,
            format=" + ".join(dict.fromkeys(f"{self.format} + {other.format}".split(" + "))),
            filtered_out=tuple(dict.fromkeys(self.filtered_out + other.filtered_out)),
            tokenizer_files=self.tokenizer_files or other.tokenizer_files,
        )

    def save(self, path: StrPath, format: str = "peft", config: object = None) -> None:
        """Write a `"peft"` folder, or a `"gguf"` or `"litert"` file, for the base model with `config`."""
        from torch_lm_utils.lora.formats import WRITERS  # They import this module.

        if format not in WRITERS:
            raise ValueError(f"format must be one of {', '.join(WRITERS)}, not {format!r}.")
        WRITERS[format](self, path, BaseConfig(config))

    def _summary(self) -> Summary:
        low_rank = {path: update for path, update in self.items() if update.b is not None}
        zero = [path for path, update in self.items() if update.b is not None and not update.b.any()]
        tensors = [tensor for update in self.values() for tensor in update.tensors().values()]
        facts = {
            "format": self.format,
            "modules": f"{len(self):,} ({listing(dict.fromkeys(p.split('.')[-1] for p in self), limit=10)})",
            "ranks": listing([str(rank) for rank in sorted({u.rank for u in low_rank.values()})]),
            "scales": listing(dict.fromkeys(map(_scale, low_rank.values()))),
            "size": format_bytes(sum(tensor.nbytes for tensor in tensors)),
            "tokenizer": listing(self.tokenizer_files),
            "filtered out": self.filtered_out
            and f"{len(self.filtered_out):,} ({listing(self.filtered_out)})",
            "warning": zero and f"B is all zero (untrained?) in {len(zero):,} modules: {listing(zero)}",
        }
        rows = [_row(path, update, path in zero) for path, update in self.items()]
        columns = ("module", "in", "out", "rank", "scale", "notes")
        return Summary("Adapter", {name: fact for name, fact in facts.items() if fact}, columns, rows)


def refuse_parts(adapter: Adapter, purpose: str, *parts: str) -> None:
    """Raise "The adapter cannot `purpose`" if any module has one of these `Update` fields."""
    for part in parts:
        if paths := [path for path, update in adapter.items() if getattr(update, part) is not None]:
            raise AdapterError(
                f"The adapter cannot {purpose}, because it has {_PARTS[part]} in {listing(paths)}. "
                "Leave those modules out with filter(exclude=...), or merge it into the model."
            )


def _scale(update: Update) -> str:
    return "unknown" if math.isnan(update.scale) else f"{update.scale:.4g}"


def _row(path: str, update: Update, zero: bool) -> tuple[object, ...]:
    notes = ["all-zero B"] * zero + [_PARTS[part] for part in update.tensors() if part in _PARTS]
    if update.a is None or update.b is None:
        return path, "", "", "", "", ", ".join(notes)
    return path, update.a.shape[1], update.b.shape[0], update.rank, _scale(update), ", ".join(notes)


def _sum(path: str, first: Update, second: Update) -> Update:
    bases = [update.base_weight for update in (first, second) if update.base_weight is not None]
    if len(bases) == 2 and not torch.equal(*bases):
        raise AdapterError(f"The adapters cannot be added: they were trained on different weights of {path}.")
    base_weight = bases[0] if bases else None
    if first.a is None or first.b is None:
        return replace(second, base_weight=base_weight)
    if second.a is None or second.b is None:
        return replace(first, base_weight=base_weight)
    shapes = [[b.shape[0], a.shape[1]] for a, b in ((first.a, first.b), (second.a, second.b))]
    if shapes[0] != shapes[1] or first.embedding != second.embedding:
        raise AdapterError(
            f"The adapters cannot be added: {path} is {shapes[0]} in one and {shapes[1]} in the other, "
            "so they are for different base models."
        )
    if first.rank + second.rank > MAX_RANK:
        raise AdapterError(f"The sum's rank in {path} would be past the limit of {MAX_RANK:,}.")
    biases: list[Tensor] = [u.scale * u.b_bias for u in (first, second) if u.b_bias is not None]
    return Update(
        a=torch.cat([first.a, second.a]),
        b=torch.cat([first.scale * first.b, second.scale * second.b], dim=1),
        embedding=first.embedding,
        b_bias=torch.stack(biases).sum(0) if biases else None,
        base_weight=base_weight,
    )
