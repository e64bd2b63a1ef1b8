"""What each writer may replace unasked, and what `overwrite=True` leaves."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import assert_close, logits_of
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils import external
from torch_lm_utils.storage.overwriting import FolderKind, Target
from torch_lm_utils.storage.sources.source import Source

IDS = list(range(5, 15))
FIXTURES = Path(__file__).parents[1] / "fixtures"
FILE_KINDS = ["tensors", "session", "manifest", "program", "gguf"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A model that transformers saved, and an adapter that PEFT did."""
    folder, reference = tmp_path_factory.mktemp("sources"), tiny_model(num_hidden_layers=1)
    save_tiny(reference, folder / "model")
    peft_adapter(reference, folder / "adapter", target_modules=["q_proj", "v_proj"])
    return folder


@pytest.fixture(scope="module")
def writers(sources):
    """By kind, a function of a path, a number that changes the contents, and `overwrite`."""
    model, adapter = tlu.load_model(sources / "model"), tlu.load_adapter(sources / "adapter")
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))

    def session(path, number, **options):
        fed = model.session()
        fed.feed([number])
        fed.save(path, **options)

    return {
        "tensors": lambda path, n, **options: tlu.save_tensors({str(n): torch.ones(2)}, path, **options),
        "session": session,
        "manifest": lambda path, n, **options: external.save({str(n): torch.ones(2)}, path, **options),
        "program": lambda path, n, **options: external.externalize(
            program, path, names=["weight", "bias"][:n], **options
        ),
        "gguf": lambda path, n, **options: (n * adapter).save(path, "gguf", model.config, **options),
        "litert": lambda path, n, **options: (n * adapter).save(path, "litert", model.config, **options),
        "peft": lambda path, n, **options: (n * adapter).save(path, **options),
        "model": lambda path, n, **options: model.merged(n * adapter).save(path, **options),
    }


@pytest.mark.parametrize("kind", [*FILE_KINDS, "litert", "peft", "model"])
def test_a_save_replaces_its_own_kind(writers, kind, tmp_path):
    writers[kind](tmp_path / "out", 1)
    before = contents(tmp_path)
    writers[kind](tmp_path / "out", 2)
    assert not before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("kind", [*FILE_KINDS, "litert"])
def test_a_file_of_another_kind_or_maker_needs_overwrite(writers, sources, kind, tmp_path):
    for other in set(FILE_KINDS) - {"gguf" if kind == "litert" else kind}:
        writers[other](tmp_path / other, 1)
    for other in ("model", "peft"):
        writers[other](tmp_path / other, 1)
        next((tmp_path / other).glob("*.safetensors")).rename(tmp_path / f"our {other}")
    shutil.copy(sources / "model/model.safetensors", tmp_path / "their model")
    shutil.copy(sources / "model/config.json", tmp_path)
    torch.save({"w": torch.ones(2)}, tmp_path / "pickle")
    before = contents(tmp_path)
    paths = [path for path in tmp_path.iterdir() if path.is_file()]
    for path in paths:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            writers[kind](path, 2)
    assert contents(tmp_path) == before
    for path in paths:
        writers[kind](path, 2, overwrite=True)
        assert path.read_bytes() != before[path]


@pytest.mark.parametrize(("kind", "theirs"), [("model", "model"), ("model", "adapter"), ("peft", "adapter")])
def test_another_tools_folder_needs_overwrite(writers, sources, kind, theirs, tmp_path):
    writers[kind](tmp_path, 1)
    shutil.copytree(sources / theirs, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        writers[kind](tmp_path, 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["model", "peft"])
def test_a_template_that_the_user_added_to_our_folder_is_neither_lost_nor_taken_on(writers, kind, tmp_path):
    writers[kind](tmp_path, 1)
    (tmp_path / "chat_template.jinja").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds chat_template\.jinja, which"):
        writers[kind](tmp_path, 2)


@pytest.mark.posix
@pytest.mark.parametrize("spelling", ["", "config.json", "model.safetensors", "../link"])
def test_our_folder_is_not_replaced_by_a_model_that_was_read_from_it(writers, sources, spelling, tmp_path):
    writers["model"](folder := tmp_path / "saved", 1)
    (tmp_path / "link").symlink_to(folder)
    model, before = tlu.load_model(folder / spelling, quantize="int8"), contents(folder)
    for derived in (model, model.merged(tlu.load_adapter(sources / "adapter"))):
        with pytest.raises(FileExistsError, match="read from"):
            derived.save(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("format", ["peft", "gguf", "litert"])
def test_our_adapter_is_not_replaced_by_one_that_was_read_from_it(writers, sources, format, tmp_path):
    writers[format](tmp_path / "out", 1)
    adapter, other = tlu.load_adapter(tmp_path / "out"), tlu.load_adapter(sources / "adapter")
    for derived in (adapter.filter("q_proj"), 2 * adapter, other + adapter):
        with pytest.raises(FileExistsError, match="read from"):
            derived.save(tmp_path / "out", format, sources / "model")


def test_overwrite_leaves_no_part_of_the_older_model(sources, tmp_path):
    tiny_model(seed=3).save_pretrained(tmp_path, max_shard_size="20KB")
    add_tokenizer(tmp_path)
    shutil.copytree(sources / "adapter", tmp_path, dirs_exist_ok=True)
    for name in ("pytorch_model.bin", "tokenizer.model", "notes.txt", "session.safetensors"):
        (tmp_path / name).write_text("old")
    tlu.load_model(sources / "model").save(tmp_path, overwrite=True)
    unrelated = {"notes.txt", "session.safetensors", "README.md"}
    assert set(Source(tmp_path).names()) == {*Source(sources / "model").names(), *unrelated}
    expected = reference_logits(tiny_model(num_hidden_layers=1), IDS)
    assert_close(logits_of(tlu.load_model(tmp_path), IDS), expected)


def test_our_older_models_tokenizer_goes_with_it(sources, tmp_path):
    tlu.load_model(add_tokenizer(shutil.copytree(sources / "model", tmp_path / "a"))).save(tmp_path / "out")
    tlu.load_model(sources / "model").save(tmp_path / "out")
    assert Source(tmp_path / "out").names() == Source(sources / "model").names()


def test_their_tensors_are_replaced_unasked_only_if_none_is_lost(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(2)}, path := tmp_path / "theirs.safetensors")
    for tensors in ({"a": torch.ones(2)}, {"a": torch.ones(2), "b": torch.zeros(2)}):
        with pytest.raises(FileExistsError):
            tlu.save_tensors(tensors, path)
    tlu.save_tensors({**tlu.open_tensors(path), "c": torch.ones(1)}, path)
    with pytest.raises(FileExistsError):
        tlu.save_tensors(tlu.open_tensors(path).filter("a"), path)
    assert load_file(path).keys() == {"a", "b", "c"}


def test_a_released_session_or_manifest_is_ours(writers, tmp_path):
    writers["session"](shutil.copy(FIXTURES / "session_v1.safetensors", tmp_path), 1)
    writers["manifest"](shutil.copy(FIXTURES / "external_weights_v1/model.weights.json", tmp_path), 1)


def test_an_empty_file_is_no_loss(writers, tmp_path):
    (tmp_path / "temporary").touch()
    writers["session"](tmp_path / "temporary", 1)


def test_a_target_of_the_wrong_shape_is_refused(writers, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(IsADirectoryError):
        writers["tensors"](tmp_path, 1, overwrite=True)
    with pytest.raises(NotADirectoryError):
        writers["model"](tmp_path / "file", 1, overwrite=True)
    with pytest.raises(ValueError, match="named like a file"):
        writers["model"](tmp_path / "model.gguf", 1, overwrite=True)
    assert Source(tmp_path).names() == ["file"] and not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize("exists", [False, True])
def test_what_appears_during_a_save_is_checked_too(tmp_path, exists):
    folder = tmp_path if exists else tmp_path / "new"
    kind = FolderKind(Source.names, ours=lambda _: ())
    with pytest.raises(FileExistsError, match="holds b,"), Target(folder).folder(kind) as staging:
        (staging / "a").write_text("slow")
        folder.mkdir(exist_ok=True)
        (folder / "b").write_text("quick")
    with pytest.raises(FileExistsError), Target(folder / "c").file(lambda _: False) as staged:
        staged.write_text("slow")
        (folder / "c").write_text("quick")
    assert contents(folder) == {folder / "b": b"quick", folder / "c": b"quick"}


@pytest.mark.parametrize(
    ("save", "name"), [(tlu.save_tensors, "model.safetensors"), (external.save, "model.weights.json")]
)
@pytest.mark.parametrize("opened", ["folder", "file"])
def test_a_tensor_map_spares_its_source_however_it_was_opened(tmp_path, monkeypatch, save, name, opened):
    path = tmp_path / "model" / name
    save({"a": torch.ones(2), "b": torch.zeros(2)}, path)
    monkeypatch.chdir(tmp_path)
    tensors = tlu.open_tensors("model" if opened == "folder" else f"model/{name}")
    monkeypatch.chdir(path.parent)
    with pytest.raises(FileExistsError, match="were read from"):
        save(tensors.filter("a"), path)
    assert list(tlu.open_tensors(path)) == ["a", "b"]
