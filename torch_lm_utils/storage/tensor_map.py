"""A lazy mapping from names to tensors that are views of mapped files."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.storage.patterns import Patterns, select
from torch_lm_utils.storage.region import Region
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.system import prefetch_pages, release_pages


class StoredTensor(NamedTuple):
    """A spec, and the `spec.nbytes` mapped bytes that hold its values."""

    spec: TensorSpec
    data: Region

    def tensor(self) -> torch.Tensor:
        """A view of the bytes, or a copy if they are misaligned for the dtype."""
        dtype, shape = self.spec
        if not self.data.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Each tensor gets a storage of its own size, so saving or cloning one does not take the whole file.
        flat = torch.frombuffer(self.data, dtype=dtype)
        if flat.data_ptr() % dtype.itemsize:
            flat = torch.from_numpy(self.data).clone().view(dtype)
        return flat.view(shape)


class TensorMap(Summarized, Mapping[str, torch.Tensor]):
    """The tensors of a checkpoint, from `open_tensors`. Nothing is read until a value is used.

    Tensors stay valid after the map is gone. Writing to one never changes the file.
    """

    def __init__(self, origin: str, stored: Mapping[str, StoredTensor], metadata: Mapping[str, str]) -> None:
        self._origin = origin
        self._stored = stored
        self.metadata = dict(metadata)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._stored[name].tensor()

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def spec(self, name: str) -> TensorSpec:
        """A tensor's `.dtype`, `.shape` and `.nbytes`, without touching its data."""
        return self._stored[name].spec

    def filter(self, include: Patterns = None, exclude: Patterns = None) -> "TensorMap":
        """The tensors whose names match an `include` pattern and no `exclude` pattern; maybe none."""
        stored = {name: self._stored[name] for name in select(self, include, exclude)}
        return TensorMap(self._origin, stored, self.metadata)

    def prefetch(self) -> None:
        """Start reading these tensors from disk, so that their first use does not wait."""
        for address, size in self._spans():
            prefetch_pages(address, size)

    def release(self) -> None:
        """Give these tensors' pages back to the system. No value changes: they are read again when used."""
        for address, size in self._spans():
            release_pages(address, size)

    def _bytes(self, name: str) -> torch.Tensor:
        """A tensor's bytes, which are a view even if they are misaligned for its dtype."""
        return torch.from_numpy(self._stored[name].data)

    def _spans(self) -> list[tuple[int, int]]:
        return sorted((data.ctypes.data, data.size) for _, data in self._stored.values() if data.size)

    def _summary(self) -> Summary:
        specs = {name: stored.spec for name, stored in self._stored.items()}
        facts = {
            "source": self._origin,
            "tensors": f"{len(specs):,}",
            "size": format_bytes(sum(spec.nbytes for spec in specs.values())),
        }
        rows = [
            (name, str(spec.dtype).removeprefix("torch."), list(spec.shape), format_bytes(spec.nbytes))
            for name, spec in specs.items()
        ]
        return Summary("TensorMap", facts, ("name", "dtype", "shape", "size"), rows)
