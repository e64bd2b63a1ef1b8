"""A model that llama.cpp has split into several GGUF files. The first part has its fields."""

import re

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.gguf_file import GgufFile, open_gguf
from torch_lm_utils.storage.sources.checkpoint import MissingShardError
from torch_lm_utils.storage.sources.source import Source

_PART_NUMBER = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=(\.gguf)?$)", re.IGNORECASE)
_KEYS = ("split.no", "split.count", "split.tensors.count")


def without_part_number(name: str) -> str:
    """`x.gguf` for `x-00001-of-00003.gguf`."""
    return _PART_NUMBER.sub("", name)


def join_parts(given: GgufFile, name: str, source: Source) -> GgufFile:
    """The whole model of which `given`, the file `name` in `source`, is any part. It may be the only one."""
    index, count, total = map(given.fields.get, _KEYS)
    if count in (None, 0, 1):  # Merging the parts leaves a count of 0.
        return given
    if not (type(index) is int and type(count) is int and type(total) is int and 0 <= index < count):
        raise FormatError(f"{given.origin} is a damaged GGUF file: {', '.join(_KEYS)} are no part's numbers.")
    numbers = _PART_NUMBER.search(name)
    if not numbers or numbers[0].lower() != _numbered(index, count):
        raise FormatError(
            f"{given.origin} is part {index + 1} of {count} of a split model, but has been renamed. Put all "
            f"the parts in one folder, with names such as model{_numbered(index, count)}.gguf."
        )
    parts = []
    for at in range(count):
        part_name = _PART_NUMBER.sub(_numbered(at, count), name)
        if (path := source.find(part_name)) is None:
            raise MissingShardError(
                f"{given.origin} is part of a split model, whose part {part_name!r} is missing; download it."
            )
        parts.append(given if at == index else open_gguf(path))
        if tuple(map(parts[-1].fields.get, _KEYS)) != (at, count, total):
            raise FormatError(f"{path} is not part {at + 1} of the model in {name!r}; get the parts again.")
    tensors = {key: tensor for part in parts for key, tensor in part.tensors.items()}
    if not len(tensors) == sum(len(part.tensors) for part in parts) == total:
        raise FormatError(
            f"The parts of {given.origin} do not hold its {total:,} tensors once each; get them all again."
        )
    return GgufFile(parts[0].origin, parts[0].fields, tensors, tuple(part.parts[0] for part in parts))


def _numbered(index: int, count: int) -> str:
    return f"-{index + 1:05}-of-{count:05}"
