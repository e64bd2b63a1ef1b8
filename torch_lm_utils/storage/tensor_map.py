"""A lazy mapping from names to tensors that are views of mapped files."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from torch_lm_utils.display import CompletesKeys, Summarized, Summary, format_bytes
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.storage.patterns import Patterns, select
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.region import MappedFile, Region


class StoredTensor(NamedTuple):
    """A spec, and the `spec.nbytes` mapped bytes that hold its values."""

    spec: TensorSpec
    data: Region
    file: MappedFile | None = None

    def tensor(self) -> torch.Tensor:
        """A view of the bytes, or a copy if they are misaligned for the dtype."""
        if self.file:
            self.file.check()
        dtype, shape = self.spec
        if not self.data.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        # Each tensor gets a storage of its own size, so saving or cloning one does not take the whole file.
        flat = torch.frombuffer(self.data, dtype=dtype)
        if flat.data_ptr() % dtype.itemsize:
            flat = torch.from_numpy(self.data).clone().view(dtype)
        return flat.view(shape)


class TensorMap(Summarized, CompletesKeys, ReadOnly, Mapping[str, torch.Tensor]):
    """A read-only mapping from names to memory-mapped tensors. Get one from `open_tensors`.

    `tensors[name]` is a view of the file, and is read from disk when it is used. It is a copy only if the
    file misaligns it for its dtype. Writing to a view changes what this map gives, but never the file.
    Tensors stay valid after the map is gone. The file is unmapped with the last of them, and no file
    descriptor is held meanwhile. Once the file has been overwritten in place, `tensors[name]` raises
    `FormatError`.

    Attributes:
        metadata: The file's metadata, a dict of strings.
    """

    metadata: dict[str, str]

    def __init__(
        self,
        origin: str,
        paths: Collection[Path],
        stored: Mapping[str, StoredTensor],
        metadata: Mapping[str, str],
    ) -> None:
        self._origin, self._paths, self._stored = origin, paths, stored
        vars(self).update(metadata=dict(metadata))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._stored[name].tensor()

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def spec(self, name: str) -> TensorSpec:
        """A tensor's `.dtype`, `.shape` and `.nbytes`, without reading it, or else `KeyError`."""
        return self._stored[name].spec

    def filter(self, include: Patterns = None, exclude: Patterns = None) -> "TensorMap":
        """Select tensors by name.

        Args:
            include: A regular expression or a list of them, applied with `re.search`. A name must match one.
                None keeps all names.
            exclude: The same, for names to leave out. It wins over `include`.

        Returns:
            A new map over the same memory. It may be empty.

        Raises:
            ValueError: A pattern is not a valid regular expression.
        """
        stored = {name: self._stored[name] for name in select(self, include, exclude)}
        return TensorMap(self._origin, self._paths, stored, self.metadata)

    def prefetch(self) -> None:
        """Start reading these tensors from disk in the background, so that their first use is faster."""
        for address, size in self._spans():
            host.prefetch_pages(address, size)

    def release(self) -> None:
        """Ask the system to take back these tensors' RAM. They keep their values, and are read again if used.

        This is only a hint. It needs Linux 5.4 or newer, which still keeps pages that are also mapped
        elsewhere, and those of files that the user neither owns nor can write. Dropping the map and all its
        tensors always unmaps the file.
        """
        for address, size in self._spans():
            host.release_pages(address, size)

    def _bytes(self, name: str) -> torch.Tensor:
        """A tensor's bytes, which are a view even if they are misaligned for its dtype."""
        return torch.from_numpy(self._stored[name].data)

    def _files(self) -> set[MappedFile]:
        return {stored.file for stored in self._stored.values() if stored.file}

    def _spans(self) -> list[tuple[int, int]]:
        return sorted((data.ctypes.data, data.size) for _, data, _ in self._stored.values() if data.size)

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
