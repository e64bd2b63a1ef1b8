"""The manifest of external weights: for each tensor, which bytes of which file hold it.

A manifest is a JSON file, or the member `extra/external_weights.json` of an exported program's archive. It is
`{"version": 2, "metadata": {key: text}, "tensors": {name: entry}}`, sorted by name. The metadata is that of a
safetensors file, and version 1 has none. A newer version is refused. An entry has:

    dtype, shape   as in safetensors
    location       the file's path, relative to the manifest; `file_path` is read as the same
    file_id        in place of a location, a key of the `file_ids` argument of `external.load`
    offset         in bytes; 0 if absent
    length         in bytes; it must agree with the dtype and shape, unless it is 0 or absent
    sha256         of those bytes; optional
    tied_to        the tensor that this one shared its memory with when it was saved; optional
"""

import json
import re
import reprlib
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.json_file import MAX_JSON_BYTES, check_version, parse_json, read_json
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.system.paths import StrPath, leading_bytes, local_path

VERSION = 2
USUAL_NAME = "model.weights.json"

_MEMBER = "extra/external_weights.json"
_GRAPH = re.compile(r"[^/]*/models/[^/]*\.json")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_DIGITS = re.compile(r"[0-9]{1,19}")


class Reference(NamedTuple):
    """One entry of a manifest. It has a `location` or a `file_id`."""

    spec: TensorSpec
    location: str | None
    offset: int = 0
    sha256: str | None = None
    tied_to: str | None = None
    file_id: str | None = None

    @classmethod
    def parse(cls, entry: object, where: str) -> Self:
        if not isinstance(entry, Mapping):
            raise FormatError(f"{where} is {reprlib.repr(entry)}; expected an object with dtype and shape")
        spec = TensorSpec.parse(entry, where)
        location = _text(entry, "location", where) or _text(entry, "file_path", where)
        file_id = None if location else _text(entry, "file_id", where)
        if not location and not file_id:
            raise FormatError(f"{where} has no location, file_path or file_id")
        length, sha256 = _count(entry, "length", where), _text(entry, "sha256", where)
        if length and length != spec.nbytes:
            raise FormatError(
                f"{where} has length {length:,}, but {entry['dtype']} of shape {entry['shape']} "
                f"takes {spec.nbytes:,} bytes"
            )
        if sha256 and not _SHA256.fullmatch(sha256):
            raise FormatError(f"{where} has sha256 {reprlib.repr(sha256)}; expected 64 hexadecimal digits")
        offset, tied_to = _count(entry, "offset", where), _text(entry, "tied_to", where)
        return cls(spec, location, offset, sha256 and sha256.lower(), tied_to, file_id)

    def fields(self) -> dict[str, Any]:
        place = {"location": self.location, "offset": self.offset, "length": self.spec.nbytes}
        tie = {"tied_to": self.tied_to} if self.tied_to else {}
        return {**self.spec.fields(), **place, "sha256": self.sha256, **tie}


class Manifest(NamedTuple):
    references: dict[str, Reference]
    metadata: dict[str, str]

    def encoded(self) -> bytes:
        """The JSON, sorted by name and with one tensor a line, so that two manifests diff well."""
        entries = sorted(self.references.items())
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry.fields())}" for name, entry in entries)
        metadata = json.dumps(self.metadata, sort_keys=True)
        text = f'{{"version": {VERSION}, "metadata": {metadata}, "tensors": {{\n{lines}\n}}}}\n'
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(f"the manifest would take {len(text):,} bytes; the limit is {MAX_JSON_BYTES:,}")
        return text.encode()


def _text(entry: Mapping[str, object], field: str, where: str) -> str | None:
    value = entry.get(field)
    if value is not None and not isinstance(value, str):
        raise FormatError(f"{where} has {field} {reprlib.repr(value)}; expected a string")
    return value or None


def _count(entry: Mapping[str, object], field: str, where: str) -> int:
    value = entry.get(field, 0)
    if isinstance(value, str) and _DIGITS.fullmatch(value):  # ONNX keeps these numbers as text.
        return int(value)
    if type(value) is not int or value < 0:
        raise FormatError(f"{where} has {field} {reprlib.repr(value)}; expected a whole number of bytes")
    return value


def find_manifest(path: StrPath) -> Path:
    """`path` itself, or its `model.weights.json` if it is a folder."""
    path = local_path(path)
    if path.is_dir() and not (path / USUAL_NAME).exists():
        raise FileNotFoundError(f"{path} has no {USUAL_NAME}; give the path of a manifest")
    return path / USUAL_NAME if path.is_dir() else path


def is_program(path: Path) -> bool:
    """Whether the file is a zip archive, as an exported program is, and not JSON."""
    return path.is_file() and leading_bytes(path, 4) == b"PK\x03\x04"


def read_manifest(path: Path) -> Manifest:
    document = _read_member(path) if is_program(path) else read_json(path)
    if "version" in document or "tensors" in document:
        check_version(document.get("version"), VERSION, str(path))
    entries = document.get("tensors")
    if not isinstance(entries, dict):
        raise FormatError(f'{path} is not a manifest of weights: expected an object under "tensors"')
    metadata = document.get("metadata", {})
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError(f"{path} has metadata {reprlib.repr(metadata)}; expected an object of strings")
    references = {name: Reference.parse(entry, f"{path}: tensor {name!r}") for name, entry in entries.items()}
    return Manifest(references, metadata)


def manifest_text(path: Path) -> bytes:
    """The unparsed JSON of a file that may be a manifest, even a damaged or newer one. Otherwise nothing."""
    if is_program(path):
        with suppress(LookupError, zipfile.BadZipFile):
            return _member_bytes(path)
    return leading_bytes(path, MAX_JSON_BYTES) if _JSON_START.match(leading_bytes(path, 256)) else b""


def graph_checksums(path: Path) -> dict[str, int] | None:
    """For the members of a program's archive other than its manifest, or None for a manifest alone."""
    if not is_program(path):
        return None
    with zipfile.ZipFile(path) as archive:
        return {info.filename: info.CRC for info in archive.infolist() if not info.filename.endswith(_MEMBER)}


def _read_member(path: Path) -> dict[str, Any]:
    try:
        content = _member_bytes(path)
    except LookupError:
        raise FormatError(f"{path} holds no manifest: external.externalize did not write it") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise FormatError(f"{path} is an incomplete or damaged archive: {error}") from None
    return parse_json(content, f"the manifest in {path}")


def _member_bytes(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive, archive.open(_member_name(archive)) as member:
        return member.read(MAX_JSON_BYTES + 1)


def write_manifest(path: Path, encoded: bytes, program: Path | IO[bytes] | None) -> None:
    """Write the manifest alone, or a copy of the archive `program` that holds it."""
    if program is None:
        path.write_bytes(encoded)
        return
    with zipfile.ZipFile(program) as old, zipfile.ZipFile(path, "w") as new:
        manifest = _member_name(old)
        for member in old.infolist():
            if _GRAPH.fullmatch(member.filename):
                graph = json.loads(old.read(member), object_hook=_without_stack_trace)
                new.writestr(zipfile.ZipInfo(member.filename), json.dumps(graph))
            elif member.filename != manifest:
                large = member.file_size > zipfile.ZIP64_LIMIT // 2
                with old.open(member) as source, new.open(member.filename, "w", force_zip64=large) as out:
                    shutil.copyfileobj(source, out)
        new.writestr(zipfile.ZipInfo(manifest), encoded)


def _without_stack_trace(fields: dict[str, Any]) -> dict[str, Any]:
    """A node's trace holds the paths of source files on the machine that exported it."""
    return {name: value for name, value in fields.items() if name != "stack_trace"}


def _member_name(archive: zipfile.ZipFile) -> str:
    """torch keeps every member under one top folder, whose name varies."""
    return f"{archive.namelist()[0].partition('/')[0]}/{_MEMBER}"
