"""Tensors of every kind, and ways to look at files and mappings, for tests of storage."""

import gc
import json
import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

DTYPES = [
    getattr(torch, name)
    for group in (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64",
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2",
    )
    for name in group.split()
]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "ab" * 32 + "\nsize 269060552\n"
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**63,
    10**30,
    1.5,
    "",
    "..",
    "/",
    "\0",
    "\ud800",
    "x" * 300,
    [],
    [[]],
    {},
]

HOME = "USERPROFILE" if os.name == "nt" else "HOME"
"""The variable that `~` stands for."""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def random_bits(dtype, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype == torch.bool else 256
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(high, size, dtype=torch.uint8, generator=generator).view(dtype)


def awkward_tensors():
    """Every dtype, and every way in which a tensor can be less than plain."""
    tensors = {str(dtype): random_bits(dtype, 3, 5, seed=seed) for seed, dtype in enumerate(DTYPES)}
    tensors |= {f"{name}.transposed": tensor.t() for name, tensor in tensors.items()}
    grid = torch.arange(96.0).reshape(8, 12)
    return tensors | {
        "grid": grid,
        "grid.tied": grid,
        "grid.equal": grid.clone(),
        "rows": grid[2:5],
        "columns": grid[:, 1::3],
        "one strided element": grid[:1, 7],
        "expanded": torch.tensor([1.5]).expand(4, 3),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "empty too": torch.zeros(2, 0, dtype=torch.int8),
        "parameter": torch.nn.Parameter(grid + 1),
        "conjugate": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "poids é <b>": grid - 1,
    }


def bits(tensor):
    """The dtype, shape and bytes, by way of numpy."""
    plain = tensor.detach().resolve_conj().cpu()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[plain.itemsize]
    return tensor.dtype, tuple(tensor.shape), plain.view(integers).numpy().tobytes()


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert bits(actual[name]) == bits(expected[name]), name


def write_raw(path, header, data=b"", padding=0):
    """A safetensors file with exactly this header, and data `padding` bytes past an 8-byte boundary."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def mapped_file(tensor):
    """The path of the file whose mapping the tensor's memory is in, or None."""
    for line in Path("/proc/self/maps").read_text(encoding="utf-8").splitlines():
        span, *fields = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return Path(fields[4]) if len(fields) == 5 and fields[4].startswith("/") else None
    return None


def handles_under(folder):
    """How many mappings and how many descriptors this process has of files in the folder."""
    gc.collect()
    descriptors = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    mappings = Path("/proc/self/maps").read_text(encoding="utf-8").count(str(folder))
    return mappings, sum(str(folder) in path for path in descriptors)


def damaged_bytes(original, count):
    """Seeded flips, cuts and insertions."""
    for seed in range(count):
        rng, data = random.Random(seed), bytearray(original)
        at = rng.randrange(len(data))
        match seed % 4:
            case 0:
                data[at] = rng.randrange(256)
            case 1:
                data[at] = rng.choice(b'0123456789"[]{},-')
            case 2:
                del data[at : rng.choice([at + 1, len(data)])]
            case 3:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
        yield bytes(data)


def damaged_documents(document):
    """Copies of a JSON value with each part in turn left out, or replaced by each odd value."""
    yield from ODD_VALUES
    if isinstance(document, dict):
        for key, value in document.items():
            yield {other: kept for other, kept in document.items() if other != key}
            yield from ({**document, key: changed} for changed in damaged_documents(value))
    elif isinstance(document, list):
        for at, value in enumerate(document):
            yield from (
                [*document[:at], changed, *document[at + 1 :]] for changed in damaged_documents(value)
            )


def damaged_json(document):
    yield from (json.dumps(changed).encode() for changed in damaged_documents(document))
    yield from damaged_bytes(json.dumps(document).encode(), 200)


def count_refusals(path, contents, read):
    """Call `read` with each of the contents in `path`. It may succeed, or raise an error of ours."""
    from torch_lm_utils import Error

    refused = 0
    for content in contents:
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        try:
            read()
        except Error:
            refused += 1
    return refused


@contextmanager
def files_limited_to(size):
    """The system fails any write that takes a file past `size` bytes. Windows has no such limit."""
    import resource

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
