"""Folders of every kind under kills, failures and rival writers: each holds one whole save."""

import itertools
import os
import random
import shutil
import signal
import time
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_lm_utils as tlu
from support import saving_process
from support.adapters import peft_adapter
from support.saving_process import FAILED, SURVIVED, context, run, save_in_turn, start, stumble, without_links
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer

IDS = list(range(5, 15))
SAVES = {
    "model": saving_process.save_model,
    "adapter": saving_process.save_adapter,
    "external": partial(saving_process.save_external, mode="separate"),
    "embedded": partial(saving_process.save_external, mode="embedded"),
}


class Variants:
    """Two saves of one kind, which differ in their weights, their config and their tokenizer."""

    def __init__(self, kind, folder):
        self.kind, self.save, self.sources = kind, SAVES[kind], [folder / "0", folder / "1"]
        self._base = save_tiny(tiny_model(num_hidden_layers=1), folder / "base")
        self._logits = []
        for variant, source in enumerate(self.sources):
            if kind == "adapter":
                oracle = peft_adapter(
                    tiny_model(num_hidden_layers=1), source, seed=variant, lora_alpha=4 + 8 * variant
                )
            else:
                oracle = tiny_model(seed=variant, num_hidden_layers=1, rms_norm_eps=0.001 + variant)
                save_tiny(oracle, source)
            add_tokenizer(source, chat_template=f"{variant} {{{{ messages[0].content }}}}")
            self._logits.append(reference_logits(oracle, IDS))

    def ours(self, folder):
        """The variant that the folder loads as. Anything else fails."""
        if self.kind in ("external", "embedded"):
            head = tlu.open_tensors(folder)
            sources = map(tlu.open_tensors, self.sources)
            return [all(map(torch.equal, head.values(), each.values())) for each in sources].index(True)
        if self.kind == "model":
            model = tlu.load_model(folder)
        else:
            model = tlu.load_model(self._base).merged(tlu.load_adapter(folder))
        logits = model.session(cache_dtype=torch.float32).feed(IDS)
        return self._variant(logits, model.tokenizer.render_chat([{"role": "user", "content": "hi"}]))

    def theirs(self, folder):
        model = AutoModelForCausalLM.from_pretrained(folder if self.kind == "model" else self._base)
        if self.kind == "adapter":
            model = peft.PeftModel.from_pretrained(model, folder)
        return self._variant(
            reference_logits(model, IDS), AutoTokenizer.from_pretrained(folder).chat_template
        )

    def _variant(self, logits, template):
        assert logits.reshape(-1, logits.shape[-1])[-1].allclose(
            self._logits[int(template[0])][-1], atol=1e-3
        )
        return int(template[0])


@pytest.fixture
def variants(request, tmp_path):
    return Variants(request.param, tmp_path / "sources")


def of(*kinds):
    return pytest.mark.parametrize("variants", kinds, indirect=True)


def assert_tidy(folder):
    assert not [path for path in folder.parent.rglob("*") if path.is_symlink() or ".staging" in path.name]


@pytest.mark.posix
@of("model", "adapter")
@pytest.mark.parametrize("how", ["killed", "disk full"])
def test_a_save_can_stop_at_every_step(tmp_path, variants, how):
    (old, new), folder, seen = variants.sources, tmp_path / "out/folder", []
    variants.save(old, folder)
    (folder / "notes.txt").write_text("mine")
    for step in itertools.count():
        result = run(stumble, step, how, variants.save, new, folder)
        seen.append(variants.ours(folder))
        if any(path.is_symlink() for path in folder.iterdir()):
            assert variants.theirs(folder) == seen[-1]
        for place in (folder, folder.parent):  # Any later save there tidies up, and changes no contents.
            tlu.save_tensors({}, place / "unrelated")
        assert_tidy(folder)
        assert variants.ours(folder) == seen[-1]
        if result == 0:
            break
        assert result == (-signal.SIGKILL if how == "killed" else [FAILED, SURVIVED][seen[-1]])
        variants.save(old, folder)
    assert seen.count(0) > 10 and seen.count(1) > 3
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.posix
@of("model")
def test_files_that_a_save_adds_appear_with_the_rest(tmp_path, variants):
    (old, new), folder = variants.sources, tmp_path / "out/folder"
    (new / "additional_chat_templates").mkdir()
    (new / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (old / "generation_config.json").unlink()
    added = [folder / "generation_config.json", folder / "additional_chat_templates/tool_use.jinja"]
    for step in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        variants.save(old, folder)
        result = run(stumble, step, "killed", variants.save, new, folder)
        is_new = (folder / "config.json").read_text().count("1.001") == 1
        assert [path.exists() for path in added] == [is_new, is_new]
        if not is_new:
            assert variants.ours(folder) == 0
        if not is_new and added[1].is_symlink():
            assert variants.theirs(folder) == 0
        variants.save(new if is_new else old, folder)
        assert_tidy(folder)
        if result == 0:
            break


@pytest.mark.posix
@of("model")
def test_files_that_a_save_removes_go_with_the_rest(tmp_path, variants):
    (old, new), folder = variants.sources, tmp_path / "out/folder"
    (new / "generation_config.json").unlink()
    for step in itertools.count():
        variants.save(old, folder)
        assert_tidy(folder)
        result = run(stumble, step, "killed", variants.save, new, folder)
        assert (folder / "generation_config.json").exists() == (variants.ours(folder) == 0)
        if result == 0:
            break


@pytest.mark.posix
@of("adapter")
def test_a_new_folder_is_whole_or_absent(tmp_path, variants):
    for step in itertools.count():
        folder = tmp_path / f"out/{step}"
        result = run(stumble, step, "killed", variants.save, variants.sources[1], folder)
        assert not folder.exists() or variants.ours(folder) == 1
        variants.save(variants.sources[0], folder)
        assert_tidy(folder)
        if result == 0:
            break


@pytest.mark.posix
@of("adapter")
@pytest.mark.parametrize("how", ["killed", "disk full"])
def test_without_links_a_stop_leaves_no_mixture_and_loses_nothing(tmp_path, variants, how):
    (old, new), folder = variants.sources, tmp_path / "out/folder"
    for step in itertools.count():
        variants.save(old, folder)
        result = run(without_links, stumble, step, how, variants.save, new, folder)
        if (folder / "adapter_model.safetensors").exists():
            variants.ours(folder)
        tlu.save_tensors({}, folder / "unrelated")
        variant = variants.ours(folder)
        if result == 0:
            break
    assert variant == 1


def race(variants, folder, saves):
    """Two writers, and a reader beside them."""
    barrier = context.Barrier(3)
    writers = [
        start(save_in_turn, variants.save, [each] * saves, folder, barrier) for each in variants.sources
    ]
    barrier.wait()
    while any(writer.is_alive() for writer in writers):
        if folder.exists() and any(folder.glob("*.json")):
            variants.ours(folder)
    assert [writer.exitcode for writer in writers] == [0, 0]
    variants.ours(folder)
    assert_tidy(folder)


@of(*SAVES)
def test_writers_and_a_reader_at_once(tmp_path, variants):
    race(variants, tmp_path / "out/folder", saves=10)


@pytest.mark.release
@of(*SAVES)
def test_a_hundred_races(tmp_path, variants):
    for count in range(100):
        race(variants, tmp_path / f"out/{count // 2}", saves=3)  # Every other race is for a new folder.


@pytest.mark.posix
@pytest.mark.release
@of(*SAVES)
def test_three_hundred_kills(tmp_path, variants):
    folder, delays, seen = tmp_path / "out/folder", random.Random(0), set()
    variants.save(variants.sources[0], folder)
    for _ in range(300):  # Each writer starts from what the last one left.
        pace, sender = context.Pipe(duplex=False)
        writer = start(saving_process.save_forever, variants.save, variants.sources, folder, sender)
        sender.close()
        time.sleep(delays.uniform(0, pace.recv()))  # Anywhere in a round, however busy the machine is.
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        seen.add(variant := variants.ours(folder))
        if variants.kind in ("model", "adapter"):
            assert variants.theirs(folder) == variant
    assert seen == {0, 1}
    variants.save(variants.sources[0], folder)
    assert_tidy(folder)
