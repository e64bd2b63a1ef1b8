"""What exporting needs to know of a device's runtime."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch_lm_utils.export.input_history import FusedAttention
from torch_lm_utils.export.packing import Packed
from torch_lm_utils.export.program import Function
from torch_lm_utils.export.signature import Spec
from torch_lm_utils.models.config.decoder import DecoderConfig

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters' warnings about their own internals, and about packages that we do not need."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


class Traced(NamedTuple):
    program: "ExportedProgram"
    outputs: list[Spec]


class Location(NamedTuple):
    """Where a program is in its folder."""

    file: str
    data: str | None = None
    """The file with its weights, if they are apart."""
    method: str | None = None
    """Its name in a file that has several."""


class Runtime(ABC):
    """A device runtime. Its constructor raises `MissingExtraError` if its packages are not installed."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """The suffixes of the files that it writes."""
    packed: ClassVar[type[Packed]]
    has_dynamic_shapes: ClassVar[bool] = False
    """Whether a tensor's shape may depend on the value of an input."""
    threads: int
    """How many threads its programs run on."""

    @abstractmethod
    def check_exporter(self) -> None:
        """Raise `MissingExtraError` if writing needs a package that running does not."""

    def fused_attention(self, config: DecoderConfig) -> FusedAttention | None:
        """The runtime's attention operator that also updates the KV cache, if it has one for this model."""
        return None

    @abstractmethod
    def write(self, folder: Path, stem: str, programs: Mapping[str, Traced]) -> dict[str, Location]:
        """Lower named programs that share their weights, and store those once."""

    @abstractmethod
    def load(
        self, file: Path, data: Path | None, method: str | None
    ) -> tuple[Function, list[Spec], list[Spec]]:
        """A program that threads can share, and the shapes and dtypes of its inputs and outputs."""
