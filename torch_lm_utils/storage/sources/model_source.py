"""Telling whether a source means a GGUF model, and which of its files that is."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath

from torch_lm_utils.display import listing
from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.storage.formats.gguf_file import GgufFile, is_gguf, open_gguf
from torch_lm_utils.storage.sources.checkpoint import UNFINISHED, is_weights_name
from torch_lm_utils.storage.sources.gguf_parts import join_parts, without_part_number
from torch_lm_utils.storage.sources.source import Source, hub_id
from torch_lm_utils.storage.system.paths import StrPath, local_path

_LISTED_FILES = 50
# By general.type or general.architecture: what a GGUF file is if not a model, and what to do.
_PROJECTOR = "a vision projector (mmproj), not a model. Give the language model's own GGUF file"
_NOT_MODELS = {
    "adapter": "an adapter, not a model. Load its base model, and pass adapter=load_adapter(...)",
    "mmproj": _PROJECTOR,
    "clip": _PROJECTOR,
    "imatrix": "an importance matrix for llama.cpp's quantiser, not a model",
    "controlvector": "a control vector, not a model",
}
# How such files are named. On the hub, nothing else can be known before a download.
_SIDE_FILE = re.compile(r"mmproj|(^|/)mtp-|(^|[-_./])(lora|adapter|imatrix)$")


class ModelSource(Source):
    """A source that may end in a choice among its GGUF files, as `owner/name:Q4_K_M` does."""

    def __init__(self, source: StrPath, *, revision: str | None = None, subfolder: str | None = None) -> None:
        self.choice: str | None = None
        if not os.path.lexists(local_path(source)):
            where, _, choice = os.fspath(source).rpartition(":")
            is_folder = bool(where) and os.path.isdir(local_path(where))  # noqa: PTH112 - for a long name
            if choice and (is_folder or (isinstance(source, str) and hub_id(where))):
                source, self.choice = where, choice
        self._without_choice = os.fspath(source)
        super().__init__(source, revision=revision, subfolder=subfolder)
        where = self._without_choice if self._hub else str(local_path(source).absolute())
        self.absolute = f"{where}:{self.choice}" if self.choice else where
        """What was given, in a form that means the same from any working directory."""

    def gguf(self) -> GgufFile | None:
        """The GGUF file that is meant, downloaded if need be and with its parts joined, or else None."""
        name = self._gguf_name()
        path = self.find(name) if name else None
        return join_parts(open_gguf(path), name, self) if name and path else None

    def _gguf_name(self) -> str | None:
        if self.file:
            return self.file.name if self._is_gguf(self.file.name) else None
        names = self.names()
        if not self.choice and "config.json" in names and any(map(is_weights_name, names)):
            return None
        names = self._hub.names_under(self._subfolder) if self._hub else names
        visible = [name for name in names if not PurePosixPath(name).name.startswith(".")]
        files = [name for name in visible if not name.endswith(UNFINISHED) and self._is_gguf(name)]
        # A split model is listed once, under the name of its first part.
        models = sorted({without_part_number(name): name for name in reversed(files)}.values())
        matches = _chosen(models, self.choice) if self.choice else models
        matches = _preferring(matches, self._seems_a_model)
        if self._hub and not self.choice:
            # As in llama.cpp. Only on the hub, because a folder may hold unrelated models.
            matches = _chosen(matches, "Q4_K_M") or _chosen(matches, "Q8_0") or matches
        if len(matches) > 1:
            raise FormatError(
                f"{self} has several GGUF models{f' that match {self.choice!r}' if self.choice else ''}: "
                f"{listing(matches, limit=_LISTED_FILES)}. Choose one by its type or file name after a "
                f"colon, as in {self._without_choice}:{matches[0]}"
            )
        if self.choice and not matches:
            others = f"It has {listing(models, limit=_LISTED_FILES)}." if models else "It has none at all."
            raise FileNotFoundError(f"{self} has no GGUF file that matches {self.choice!r}. {others}")
        return matches[0] if matches else None

    def _is_gguf(self, name: str) -> bool:
        with suppress(OSError):
            return name.lower().endswith(".gguf") or (not self._hub and is_gguf(self._folder / name))
        return False

    def _seems_a_model(self, name: str) -> bool:
        if not self._hub:
            with suppress(Error):
                return not _what_else(open_gguf(self._folder / name))
        return not _SIDE_FILE.search(_stem(name))


def check_is_model(file: GgufFile) -> None:
    """Refuse a GGUF file that is not a model, such as an adapter, and say what it is."""
    if kind := _what_else(file):
        raise FormatError(f"{file.origin} is {kind}.")


def _what_else(file: GgufFile) -> str | None:
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(str(file.fields.get(key))):
            return kind
    if not file.tensors and not file.fields.get("split.count"):
        return "a GGUF file with no tensors, such as a vocabulary alone, not a model"
    return None


def _chosen(names: list[str], choice: str) -> list[str]:
    """The names that match `choice`: by path, else by file name, else as a whole word. Case is ignored."""
    wanted = _stem(choice)
    # An underscore may come before a type, but not after it: Q4_K must not match Q4_K_M.
    word = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./])")
    with_word = [name for name in names if word.search(_stem(name))]
    # A projector's type is often one that the model lacks, and it should not be downloaded in its place.
    with_word = [name for name in with_word if "mmproj" in wanted or "mmproj" not in _stem(name)]
    return (
        [name for name in names if _stem(name) == wanted]
        or [name for name in names if _stem(name).endswith(f"/{wanted}")]
        or _preferring(with_word, lambda name: f"ud-{wanted}" not in _stem(name))  # unsloth's own variants
    )


def _stem(name: str) -> str:
    return without_part_number(name).lower().removesuffix(".gguf")


def _preferring(names: list[str], test: Callable[[str], bool]) -> list[str]:
    """The names that pass `test`, or all of them if none does. A single name is not tested."""
    passing = list(filter(test, names)) if len(names) > 1 else names
    return passing or names
