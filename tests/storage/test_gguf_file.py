"""The GGUF container, against the gguf package's own reader and writer."""

import random
import struct

import gguf
import numpy as np
import pytest
import torch

import torch_lm_utils as tlu
from support.gguf_containers import write_container
from support.stored import LFS_POINTER, linux_only, mapped_file
from torch_lm_utils.storage.formats.gguf_file import _COMMON_TYPES, open_gguf

Type = gguf.GGMLQuantizationType


def text(value):
    return struct.pack("<Q", len(value)) + value


def field(key, kind, value):
    return text(key) + struct.pack("<I", kind) + value


def array(key, kind, count, values=b""):
    return field(key, 9, struct.pack("<IQ", kind, count) + values)


def entry(name, shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw(*fields, tensors=(), data=bytes(128), version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(fields)) + b"".join([*fields, *tensors])
    return header + bytes(-len(header) % 32) + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def test_fields_of_every_type_are_what_the_library_reads(path):
    writer = gguf.GGUFWriter(path, "llama")
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"S": "é", "B": True, "F": 0.1, "I": -7, "U": 200}[kind.name[0]]
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = {key: own.contents() for key, own in gguf.GGUFReader(path).fields.items() if "GGUF" not in key}
    assert repr(open_gguf(path).fields) == repr(expected)


@pytest.mark.parametrize("odd_share", [0, 0.001, 0.5])
def test_a_long_array_of_strings_may_have_any_among_them(path, odd_share):
    rng = random.Random(0)
    odd = [
        "",
        "\0",
        "a\0",
        "\0" * 7,
        "\1" + "\0" * 7 + "b",
        *("x" * size for size in (255, 256, 257, 65_537)),
    ]
    strings = [
        rng.choices(odd, [100] * 8 + [1])[0]
        if rng.random() < odd_share
        else "".join(rng.choices("a \1é▁😀", k=rng.randint(1, 40)))
        for _ in range(20_000)
    ]
    values = b"".join(text(string.encode()) for string in strings)
    path.write_bytes(raw(array(b"tokens", 8, len(strings), values), array(b"next", 8, 1, text(b"last"))))
    assert open_gguf(path).fields == {"tokens": strings, "next": ["last"]}


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1, Type.TQ2_0])
def test_tensors_are_what_the_library_decodes(path, kind):
    stored = gguf.quantize(np.random.default_rng(0).standard_normal((2, 3, 512), np.float32), kind)
    found = open_gguf(write_container(path, tensors={"first": np.ones(3, "f"), "w": (stored, kind)}))
    tensor = found.tensors["w"]
    assert (tensor.type, tensor.shape, tensor.data.shape[:2]) == (kind.name, (2, 3, 512), (2, 3))
    assert tensor.data.numpy().tobytes() == stored.tobytes()
    assert np.array_equal(tensor.floats().float().numpy(), gguf.dequantize(stored, kind))


@linux_only
def test_floats_are_views_of_the_file(path):
    write_container(path, tensors={"w": np.ones((4, 8), np.float16)})
    assert mapped_file(open_gguf(path).tensors["w"].floats()) == path


def test_version_2_and_an_alignment_of_one_byte(path):
    header = raw(field(b"general.alignment", 4, b"\1\0\0\0"), tensors=[entry(b"w", (1,))], version=2)
    path.write_bytes(header[:90] + struct.pack("<f", 1.5))
    assert torch.equal(open_gguf(path).tensors["w"].floats(), torch.tensor([1.5]))


def test_a_type_with_no_decoder_is_named_when_its_values_are_needed(path):
    path.write_bytes(raw(tensors=[entry(b"w", kind=Type.I32)]))
    with pytest.raises(tlu.UnsupportedError, match="I32"):
        open_gguf(path).tensors["w"].floats()


DAMAGED = {
    "Git LFS pointer": LFS_POINTER.encode(),
    "a web page": b"<!DOCTYPE html>",
    "not a GGUF file": b"PK\3\4",
    "the header runs past its 0 bytes": b"",
    "'w' runs past .* cut short": raw(tensors=[entry(b"w")], data=bytes(31)),
    "'huge' runs past": raw(tensors=[entry(b"huge", (2**63, 2**63))]),
    "'name' runs past": raw(field(b"name", 8, struct.pack("<Q", 2**62))),
    "'scores' runs past": raw(array(b"scores", 6, 2**40)),
    "'tokens' runs past": raw(array(b"tokens", 8, 2**40)),
    "'merges' runs past": raw(array(b"merges", 8, 2, text(b"a") + struct.pack("<Q", 999))),
    "may have 50,000 tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "may have 50,000 fields": b"GGUF" + struct.pack("<IQQ", 3, 0, 50_001),
    "may have 4,000,000 values": raw(array(b"a", 0, 4_000_001, bytes(4_000_001))),
    "'tokens' has text that is not UTF-8": raw(array(b"tokens", 8, 3, text(b"a") + text(b"\xff") * 2)),
    "unknown type 13": raw(field(b"a", 13, b"")),
    "field 'a' twice": raw(field(b"a", 0, b"1"), field(b"a", 0, b"2")),
    "tensor 'w' twice": raw(tensors=[entry(b"w"), entry(b"w", offset=32)]),
    "'a' and 'b' overlap": raw(tensors=[entry(b"a", (9,)), entry(b"b", offset=32)]),
    "5 dimensions": raw(tensors=[entry(b"w", (1,) * 5)]),
    r"cannot be Q8_0 with the shape \[2, 16\]": raw(tensors=[entry(b"w", (16, 2), Type.Q8_0)]),
    "cannot be F32": raw(tensors=[entry(b"w", (0, 2**63))]),
    "multiple of 32": raw(tensors=[entry(b"w", offset=4)]),
    "alignment is not a power of two": raw(field(b"general.alignment", 4, bytes(4))),
}
UNSUPPORTED = {
    "version 1 of GGUF": raw(version=1),
    "version 4 of GGUF": raw(version=4),
    "big-endian": raw(version=3 << 24),
    "GGML, the format before": b"tjgg" + bytes(40),
    "Q4_0_4_4, which llama.cpp has withdrawn": raw(tensors=[entry(b"w", kind=31)]),
    "number 999": raw(tensors=[entry(b"w", kind=999)]),
}


@pytest.mark.parametrize("cause", [*DAMAGED, *UNSUPPORTED])
def test_a_bad_file_is_refused_with_its_cause(path, cause):
    path.write_bytes((DAMAGED | UNSUPPORTED)[cause])
    with pytest.raises(tlu.FormatError if cause in DAMAGED else tlu.UnsupportedError, match=f"file.*{cause}"):
        open_gguf(path)


def test_a_header_is_limited_in_size(path):
    with path.open("wb") as file:
        file.write(raw(field(b"name", 8, struct.pack("<Q", 10**8))))
        file.truncate(2 * 10**8)
    with pytest.raises(tlu.FormatError, match="may have 100,000,000 bytes"):
        open_gguf(path)


def test_a_path_that_the_quantiser_cut_inside_a_character_does_no_harm(tmp_path):
    (tmp_path / "x").write_bytes(raw(field(b"quantize.imatrix.file", 8, text("/模型".encode()[:-1]))))
    assert open_gguf(tmp_path / "x").fields["quantize.imatrix.file"] == "/模\ufffd"
    (tmp_path / "y").write_bytes(raw(field(b"tokenizer.chat_template", 8, text(b"\xff"))))
    with pytest.raises(tlu.FormatError, match="not UTF-8"):
        open_gguf(tmp_path / "y")


def test_the_table_of_common_types_is_the_gguf_packages():
    for number, description in _COMMON_TYPES.items():
        assert description == (Type(number).name, *gguf.GGML_QUANT_SIZES[number])
