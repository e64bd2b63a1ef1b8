"""Whole GGUF models from each kind of source, files that are no model, and damaged ones."""

import random
import struct

import gguf
import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter, save_gguf
from support.gguf_containers import write_container
from support.gguf_files import gguf_model, write_gguf
from support.hub import serving_hub
from support.parity import EXACT, assert_close, random_ids
from support.tiny import reference_logits, save_tiny

IDS = random_ids(20)


@pytest.fixture(scope="module")
def reference():
    return gguf_model(num_hidden_layers=2)


def assert_is(source, reference, adapter=None):
    logits = tlu.load_model(source).session(adapter=adapter, **EXACT).feed(IDS, all_logits=True)
    assert_close(logits, reference_logits(reference, IDS))


def test_a_file_with_no_suffix_or_its_folder(reference, tmp_path):
    write_container(tmp_path / "sha256-00", architecture="clip")
    (tmp_path / "sha256-01").write_text("{{ .Prompt }}")
    for source in (write_gguf(reference, tmp_path / "sha256-02"), tmp_path):
        assert_is(source, reference)


def test_a_split_model_from_the_hub(reference, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        write_gguf(reference, hub.folder / "m-F32.gguf", split_max_tensors=8)
        write_gguf(reference, hub.folder / "m-Q8_0.gguf", "Q8_0")
        save_tiny(gguf_model(seed=1), hub.folder)
        assert_is("owner/model:f32", reference)
        assert all("m-F32-0000" in path for path in hub.requests[1:])


def test_a_checkpoint_beside_a_gguf_file(reference, tmp_path):
    other = gguf_model(seed=1)
    file = write_gguf(reference, save_tiny(other, tmp_path) / "m.gguf")
    assert_is(tmp_path, other)
    assert_is(file, reference)


def test_a_gguf_model_is_the_config_of_its_gguf_adapter(reference, tmp_path):
    adapted = peft_adapter(reference, tmp_path / "peft")
    file = write_gguf(reference, tmp_path / "m.gguf")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # Many GGUF repositories have this stub.
    for config in (file, f"{tmp_path}:m"):
        assert_is(tmp_path, adapted, tlu.load_adapter(save_gguf(adapted, tmp_path / "a.gguf"), config=config))


@pytest.mark.parametrize(
    ("contents", "kind"),
    [
        ({"architecture": "clip"}, "a vision projector"),
        ({"fields": {"general.type": "mmproj"}}, "a vision projector"),
        ({"fields": {"general.type": "adapter"}}, "an adapter.*load_adapter"),
        ({"fields": {"general.type": "imatrix"}}, "an importance matrix"),
        ({"tensors": {}}, ".* vocabulary alone"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, contents, kind):
    for source in (write_container(tmp_path / "x.gguf", **contents), tmp_path):
        with pytest.raises(tlu.FormatError, match=rf"x\.gguf is {kind}"):
            tlu.load_model(source)


def mutations(path):
    """Gives a function from a seed to the file's bytes with a few changes."""
    original, reader = path.read_bytes(), gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    # Each count, length, type and value, as `(offset, size)`. An array is no likelier a target than a number.
    spans = [
        [(part.ctypes.data - reader.data.ctypes.data, part.nbytes) for part in field.parts]
        for field in fields
    ]
    keys, table = spans[: len(reader.fields)], spans[len(reader.fields) :]

    def mutated(seed):
        rng, data = random.Random(seed), bytearray(original)
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            at, size = rng.choice(
                rng.choice(rng.choice([keys, keys, table]))[rng.choice([0, -1, 3]) :] or keys[0]
            )
            old = int.from_bytes(data[at : at + size], "little")
            match seed % 8:
                case 0:
                    data[at + rng.randrange(size or 1)] ^= 1 << rng.randrange(8)
                case 1 | 2 | 3:
                    near = [0, 1, 2, old - 1, old + 1, old * 2, old // 2, rng.randrange(42)]
                    new = rng.choice([*near, -1, 2**16, 2**31 - 1, 2**31, 2**63, 0x7FC00000, 0x7F800000])
                    data[at : at + size] = (new % 256**size).to_bytes(size, "little")
                case 4:
                    data[rng.randrange(reader.data_offset)] = rng.randrange(256)
                case 5:
                    at = rng.randrange(reader.data_offset, len(data) - 64)
                    data[at : at + 64] = rng.randbytes(64)
                case 6:
                    value = struct.pack("<e", rng.choice([torch.nan, torch.inf, -65504]))
                    at = rng.choice(reader.tensors).data_offset
                    data[at : at + 4] = value * 2
                case 7:
                    return data[:at] + rng.choice([b"", data[at + 1 :], b"\0" + data[at:]])
        return data

    return mutated


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("llama", 400),
        *(
            pytest.param(family, 2000, marks=pytest.mark.release)
            for family in ("llama", "granitemoe", "qwen3_5_moe_text", "gemma4_text", "lfm2_moe", "phi3")
        ),
    ],
)
def test_a_mutated_model_runs_or_gives_one_of_our_errors(tmp_path, family, count):
    model = gguf_model(family, **{"num_hidden_layers": 1} if family == "llama" else {})
    kinds = ["Q8_0", "Q4_0", "Q5_1", "F16"]
    mutated = mutations(write_gguf(model, tmp_path / "original", lambda name: kinds[len(name) % 4]))
    ran = 0
    for seed in range(count):
        (path := tmp_path / f"{seed}.gguf").write_bytes(mutated(seed))
        try:
            loaded = tlu.load_model(path, backend="torch" if seed % 5 == 0 else "auto")
            session = loaded.session()
            session.feed(IDS[:3])
            session.feed(IDS[:1])
            loaded.tokenizer.decode(loaded.tokenizer.encode("The ferry <|im_end|> left at 6:45, à l'aube."))
            loaded.tokenizer.render_chat([{"role": "user", "content": "Hello"}])
            ran += 1
        except tlu.Error:
            pass
        path.unlink()
    assert count / 5 < ran < count * 4 / 5
