"""One small export for each runtime, used as a model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.exports import RUNTIMES, assert_follows, run_manuals_runner
from support.gguf_files import gguf_model, write_gguf
from support.hub import serving_hub
from support.parity import assert_close, contents, edit_json, random_ids, reference_greedy
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_cli import main

on_both = pytest.mark.parametrize("runtime", RUNTIMES)


@pytest.fixture
def copied(exported, tmp_path):
    return shutil.copytree(exported("onnx"), tmp_path / "export")


@on_both
def test_one_export_equals_transformers_and_peft_with_any_adapter(original, exported, runtime):
    model = tlu.load_model(exported(runtime))
    assert model.backend == runtime
    assert_follows(model, original.tunes)


@on_both
def test_a_session_swaps_scores_forks_saves_and_chats(original, exported, runtime, tmp_path):
    model, ids, (adapter, oracle) = tlu.load_model(exported(runtime)), random_ids(20), original.tunes[1]
    session = model.session()
    session.feed(ids[:10])
    session.set_adapter(adapter)
    expected = reference_logits(oracle, ids).log_softmax(1)[range(9, 19), ids[10:]]
    assert_close(session.fork().score(ids[10:]), expected)
    session.save(tmp_path / "session")
    assert_close(model.restore(tmp_path / "session", adapter=adapter).score(ids[10:]), expected)

    options = {"max_new_tokens": 6, "temperature": 0}
    assert model.generate(ids, **options).token_ids == reference_greedy(original.oracle, ids, 6)
    assert model.chat("Hi", **options).text == tlu.load_model(original.folder).chat("Hi", **options).text


@on_both
def test_a_hook_steers_the_end_of_a_chunk(original, exported, runtime):
    session, ids = tlu.load_model(exported(runtime)).session(), random_ids(11)
    session.hook(0, lambda hidden, positions: hidden + 0.5)
    with original.oracle.model.layers[0].register_forward_hook(lambda module, given, hidden: hidden + 0.5):
        expected = reference_logits(original.oracle, ids)
    assert_close(torch.stack([session.feed(ids[:10]), session.feed(ids[10:])]), expected[-2:])


@on_both
def test_the_manuals_runner_needs_only_the_folder(original, exported, runtime):
    ids = random_ids(11)
    assert run_manuals_runner(exported(runtime), ids, 8) == reference_greedy(original.oracle, ids, 8)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_folder_of_version_1_runs(runtime):
    folder = Path(__file__).parents[1] / "fixtures" / "export_v1"
    expected = json.loads((folder / "expected.json").read_text())
    logits = tlu.load_model(folder / runtime).session().feed(expected["ids"])
    assert_close(logits, torch.tensor(expected["logits"]))


def test_a_tied_model_needs_no_data_file_in_executorch(exported):
    """Android's `Module.load` takes none."""
    programs = json.loads((exported("executorch") / "export.json").read_text())["programs"]
    assert {program["data"] for program in programs} == {None}
    assert not list(exported("executorch").glob("*.ptd"))


def test_check_names_the_first_chunk_that_differs(original, exported, tmp_path, capsys):
    folder = str(exported("onnx"))
    assert main(["check", folder, "--adapter", str(original.adapter)]) == 0
    assert capsys.readouterr().out.startswith("Agrees with the original")
    changed = tiny_model(vocab_size=280, num_hidden_layers=2, tie_word_embeddings=True)
    changed.model.layers[1].mlp.down_proj.weight.data *= 1.5
    assert main(["check", folder, "--original", str(save_tiny(changed, tmp_path))]) == 1
    assert "chunk_1, layers 1-1 (by " in capsys.readouterr().out


@pytest.mark.parametrize("runtime", ["onnx", "executorch"])
def test_an_export_holds_no_local_path(original, exported, runtime):
    places = [bytes(Path(path).parent) for path in (original.folder.parent, tlu.__file__, torch.__file__)]
    assert not [name for name, data in contents(exported(runtime)).items() if any(map(data.count, places))]


def test_on_another_machine_check_asks_for_the_original(exported, tmp_path, monkeypatch, capsys):
    folder = exported("onnx")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert main(["check", str(folder)]) == 2 and "--original" in capsys.readouterr().err


def test_an_apps_config_is_replaced_only_on_request(original, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"database": "mine"}')
    monkeypatch.delattr(torch.onnx, "export")
    with pytest.raises(FileExistsError, match=r"config\.json.*overwrite=True"):
        tlu.load_model(original.folder).export(tmp_path, runtime="onnx")


def test_check_asks_for_an_original_that_it_cannot_find(copied, capsys):
    edit_json(copied / "origin.json", source=str(copied / "gone"))
    assert main(["check", str(copied)]) == 2
    (copied / "origin.json").unlink()
    assert main(["check", str(copied)]) == 2
    assert main(["check", str(copied), "--original", str(copied)]) == 2
    assert capsys.readouterr().err.count("--original") == 3


def test_bench_and_inspect_take_an_export(exported, capsys):
    assert main(["bench", str(exported("onnx")), "--repeats", "1"]) == 0
    assert main(["inspect", str(exported("onnx"))]) == 0
    out = capsys.readouterr().out
    assert "prefill 48" in out and "GB/s" not in out and "up to rank 4" in out


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"r": 5}, "rank 5 .* at most 4"), ({"use_dora": True}, "only plain LoRA.*adapter=")],
)
def test_an_adapter_that_the_inputs_cannot_hold_changes_nothing(
    original, exported, tmp_path, settings, message
):
    peft_adapter(original.oracle, tmp_path, **settings)
    session = tlu.load_model(exported("onnx")).session()
    with pytest.raises(tlu.AdapterError, match=message):
        session.set_adapter(tlu.load_adapter(tmp_path))
    assert_close(session.feed([5, 6]), reference_logits(original.oracle, [5, 6])[-1])


def test_what_an_export_cannot_do_is_refused(original, exported, tmp_path):
    model, native = tlu.load_model(exported("onnx")), tlu.load_model(original.folder)
    for call in (
        lambda: model.save(tmp_path),
        lambda: model.session(slide=True),
        lambda: model.session().attention([5]),
        lambda: model.weights,
        lambda: model.chunk(range(1), token_batch=1, cache_length=4),
        lambda: tlu.load_model(exported("onnx"), quantize="int8"),
        lambda: native.generate([5], draft=model).text,
    ):
        with pytest.raises(tlu.UnsupportedError, match="export"):
            call()
    with pytest.raises(tlu.ContextOverflowError, match="96"):
        model.session().feed([5] * 97)


@pytest.mark.parametrize("name", ["../chunk_0.data", "/etc/hostname", "sub/chunk_0.data", "C:x", "..", 3])
@pytest.mark.parametrize("field", ["file", "data"])
def test_the_description_names_no_file_outside(copied, field, name):
    programs = json.loads((copied / "export.json").read_text())["programs"]
    programs[1][field] = name
    edit_json(copied / "export.json", programs=programs)
    with pytest.raises(tlu.FormatError, match="inside the folder"):
        tlu.load_model(copied)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"version": 2}, "version"), ({"cache_length": 50}, "inputs"), ({"chunk_starts": [1]}, "chunk_starts")],
)
def test_a_wrong_description_is_refused(copied, fields, message):
    edit_json(copied / "export.json", **fields)
    with pytest.raises(tlu.Error, match=message):
        tlu.load_model(copied)


def test_a_short_or_missing_file_is_named(copied):
    (copied / "chunk_1.data").write_bytes(b"short")
    with pytest.raises(tlu.FormatError, match=r"chunk_1\.data has 5 bytes"):
        tlu.load_model(copied)
    (copied / "chunk_1.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"chunk_1\.data"):
        tlu.load_model(copied)


def test_a_missing_runtime_gives_the_install_command(original, exported, tmp_path, monkeypatch):
    folder = exported("onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for call in (
        lambda: tlu.load_model(folder),
        lambda: tlu.load_model(original.folder).export(tmp_path, runtime="onnx"),
    ):
        with pytest.raises(tlu.UnsupportedError, match=r'pip install "\.\[onnx\]"'):
            call()


def test_an_export_that_fails_leaves_the_old_folder(original, copied, monkeypatch):
    before = contents(copied)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.onnx, "export", interrupt)
    flags = ["--runtime", "onnx", "--chunks", "2", "--token-batches", "8,1", "--force"]
    assert main(["export", str(original.folder), str(copied), *flags]) == 130
    assert contents(copied) == before and list(copied.parent.iterdir()) == [copied]


def test_an_export_replaces_an_older_one_and_keeps_other_files(original, exported, copied, tmp_path):
    old = tlu.load_model(copied)
    (copied / "vision.onnx").write_bytes(b"the user's own")
    tlu.load_model(original.folder).export(copied, runtime="onnx", token_batches=[2], cache_length=8)
    programs = {path.stem for path in copied.glob("*.onnx")}
    assert programs == {"embedding_batch_2", "chunk_0_batch_2", "head_batch_2", "vision"}
    assert not (copied / "chunk_1.data").exists()

    session, expected = old.session(), reference_logits(original.oracle, [5, 6])[-1]
    assert_close(tlu.load_model(copied).session().feed([5, 6]), expected)
    session.feed([5])
    session.save(tmp_path / "session")
    assert_close(tlu.load_model(exported("onnx")).restore(tmp_path / "session").feed([6]), expected)


def test_a_checkpoints_folder_is_refused_before_any_program_is_made(original, tmp_path, monkeypatch):
    folder = shutil.copytree(original.folder, tmp_path / "model")
    monkeypatch.delattr(torch.onnx, "export")
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        tlu.load_model(folder).export(folder, runtime="onnx")
    assert contents(folder) == contents(original.folder)


def test_a_model_beside_a_description_is_not_taken_for_an_export(original, copied, tmp_path):
    file = write_gguf(gguf_model(num_hidden_layers=1), copied / "model-F32.gguf")
    folder = shutil.copytree(original.folder, tmp_path / "model")
    (folder / "export.json").write_text("{}")
    for source in (file, f"{copied}:F32", folder):
        assert tlu.load_model(source, backend="torch").backend == "torch"
    assert tlu.load_model(copied / "export.json").backend == "onnx"


def test_a_session_is_refused_by_the_same_programs_with_another_rope(copied, tmp_path):
    session = tlu.load_model(copied).session()
    session.feed([5])
    session.save(tmp_path / "session")
    edit_json(copied / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 9.0})
    with pytest.raises(tlu.FormatError, match="another model"):
        tlu.load_model(copied).restore(tmp_path / "session")


def test_a_link_out_of_the_folder_is_refused(copied, tmp_path):
    (copied / "head_batch_1.onnx").symlink_to((copied / "head_batch_1.onnx").rename(tmp_path / "outside"))
    with pytest.raises(tlu.FormatError, match="outside the export"):
        tlu.load_model(copied)


def test_an_export_loads_through_the_links_of_the_hubs_cache(original, exported, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        shutil.copytree(exported("onnx"), hub.folder / "phone")
        tlu.load_model("owner/model", subfolder="phone")
        for blob in list((tmp_path / "cache").glob("models--*/blobs/*")):  # As the client stores large files.
            (shared := tmp_path / "cache/blobs" / blob.name[:2]).mkdir(parents=True, exist_ok=True)
            blob.symlink_to(blob.rename(shared / blob.name))
        model = tlu.load_model("owner/model", subfolder="phone")
    assert_close(model.session().feed([5, 6]), reference_logits(original.oracle, [5, 6])[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "tflite"}, "runtime must be"),
        ({"token_batches": ()}, "token batches"),
        ({"token_batches": (0,)}, "token batch"),
        ({"chunks": 3}, "chunks"),
        ({"lora_rank": 0}, "lora_rank"),
        ({"calibration": "auto"}, "needs quantize"),
    ],
)
def test_wrong_arguments_write_nothing(original, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tlu.load_model(original.folder).export(tmp_path / "out", **{"runtime": "onnx"} | options)
    assert not list(tmp_path.iterdir())


def test_experts_are_refused_by_name(tmp_path):
    with pytest.raises(tlu.UnsupportedError, match=r"mixture of experts.*granitemoe"):
        tlu.load_model(save_tiny(tiny_model("granitemoe"), tmp_path)).export(tmp_path / "out", runtime="onnx")
