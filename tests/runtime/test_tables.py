"""What a notebook shows."""

import gc
import threading
from pathlib import Path

import pytest
from IPython.lib.pretty import pretty

import torch_lm_utils as tlu
from support.parity import scripted


def test_model_table_escapes_its_name(own_folder):
    model = tlu.load_model(own_folder.rename(own_folder.with_name("<b>&")), quantize="int4")
    assert "&lt;b&gt;&amp;" in model._repr_html_() and "<b>&<" not in model._repr_html_()
    for fact in ("llama", "280", "int4 + int8", "native on cpu"):
        assert fact in repr(model) and fact in model._repr_html_()


def test_model_table_reads_no_weights(own_folder):
    model = tlu.load_model(own_folder)
    (own_folder / "model.safetensors").write_bytes(b"")  # To read a mapped weight would now be fatal.
    assert "float32" in model._repr_html_()


def test_session_table_escapes_clips_and_folds_messages(model, tunes):
    session = model.session(adapter=tunes[1][0], max_length=50, slide=True)
    messages = [{"role": "user", "content": text} for text in ("<script>\x1b", "long " * 50, *"abcdefghij")]
    str(session.chat(messages, max_new_tokens=1))
    html, text = session._repr_html_(), repr(session)
    assert "&lt;script&gt;" in html and "<script>" not in html and "<details><summary>5 more" in html
    assert "\x1b" not in text and max(map(len, text.splitlines())) < 100
    assert (
        f"{session.position} (a sliding window of 50, with the first 6 kept)" in text and "21 modules" in text
    )


def test_cell_shows_a_generations_text(model):
    script = [*model.tokenizer.encode("a <b>\nc", add_special_tokens=False), 2]
    assert pretty(model.chat("hi", logits_processor=scripted(script))) == "a <b>\nc"


def test_info_is_a_dict_and_a_table():
    info = tlu.info()
    assert info["instruction_set"] in info["supported_instruction_sets"]
    assert info["instruction_set"] in info._repr_html_()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
def test_running_a_cell_again_leaks_no_mapping_descriptor_or_thread(own_folder, tunes, tmp_path):
    def cell():
        model = tlu.load_model(own_folder)
        session = model.session(adapter=tunes[1][0])
        str(session.chat("hi", max_new_tokens=3))
        session.save(tmp_path / "session")
        model.restore(tmp_path / "session", adapter=tunes[1][0]).feed([9])

    def resources():
        gc.collect()
        mappings = Path("/proc/self/maps").read_text(encoding="utf-8").count(str(tmp_path))
        return mappings, len(list(Path("/proc/self/fd").iterdir())), threading.active_count()

    cell()
    before = resources()
    for _ in range(3):
        cell()
    assert resources() == before and before[0] == 0
