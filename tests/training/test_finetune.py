"""The loop of `model.finetune`, and the folder that it writes."""

import shutil
import signal
from copy import deepcopy
from pathlib import Path

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import factors, peft_adapter
from support.examples import chat, chatml_pairs, reference_loss
from support.tokenizers import CHATML
from torch_lm_utils.training.reporting import Printer, Step

EXAMPLES = [chat(f"Say {n}", "ab" * (n % 4) + "!") for n in range(10)]
STATE = "training_state.safetensors"
FIXTURE = Path(__file__).parents[1] / "fixtures" / "training_v1"


def quiet(step):
    pass


def stop_at(number):
    def on_step(step):
        if step.number == number:
            raise KeyboardInterrupt

    return on_step


def pairs(folder, examples):
    return chatml_pairs(transformers.AutoTokenizer.from_pretrained(folder), examples)


def test_it_takes_the_steps_that_peft_takes(chatml, tmp_path):
    """The batch is long enough for several passes, whose numbers of targets differ."""
    model, reference, folder = chatml
    examples, steps = [chat("x" * (200 - 20 * n), "ab" * n) for n in range(8)], []
    expected = peft_adapter(reference, tmp_path / "start")
    adapter = tlu.load_adapter(tmp_path / "start")
    options = {"epochs": 4, "learning_rate": 0.01, "held_out": EXAMPLES, "out": tmp_path / "out"}
    assert model.finetune(examples, adapter=adapter, on_step=steps.append, **options) is adapter

    parameters = [parameter for parameter in expected.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0)
    for step, rate in zip(steps[1:], (0.01, 0.0075, 0.005, 0.0025), strict=True):
        optimizer.zero_grad()
        loss = reference_loss(expected, pairs(folder, examples))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        held_out = reference_loss(expected, pairs(folder, EXAMPLES))
        assert (step.loss, step.held_out_loss) == pytest.approx((loss.item(), held_out.item()), abs=2e-3)
    saved = peft.PeftModel.from_pretrained(deepcopy(reference), tmp_path / "out")
    for path, (_, b, _) in factors(saved).items():
        assert torch.equal(b, adapter[path].b) and adapter[path].b.grad is None
    assert not (tmp_path / "out" / STATE).exists()


def test_the_defaults_train_print_and_repeat(chatml, capsys):
    model = chatml[0]
    with torch.inference_mode():
        adapter = model.finetune(EXAMPLES)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:8] for line in lines] == [f"step {number}/6" for number in (0, 2, 4, 6)]
    assert all("held-out loss" in line for line in lines)
    assert model.loss(EXAMPLES, adapter=adapter) < model.loss(EXAMPLES) - 0.3
    again, other = (model.finetune(EXAMPLES, seed=seed) for seed in (0, 1))
    assert adapter.fingerprint == again.fingerprint != other.fingerprint


@pytest.mark.parametrize(("start", "last_loss", "warns"), [(0, 3.5, True), (0, 2.5, False), (1, 3.5, False)])
def test_a_run_that_does_harm_says_so_if_it_knows_its_first_loss(capsys, start, last_loss, warns):
    printer = Printer()
    for step in (Step(start, 3, 0, None, 3.0), Step(2, 3, 9, 1.0, 4.0), Step(3, 3, 9, 1.0, last_loss)):
        printer(step)
    assert capsys.readouterr().out.count("The held-out loss has risen from 3.0000") == warns


def test_each_example_is_seen_once_in_an_epoch_and_no_step_is_short(chatml):
    steps, examples = [], [{"text": "0" * 2**n} for n in range(7)]
    chatml[0].finetune(examples, epochs=1, batch_size=3, held_out=0, on_step=steps.append)
    assert sum(step.tokens for step in steps) == 127 + 2 * 7
    assert [
        (step.tokens - 2 * size).bit_count() for step, size in zip(steps[1:], (2, 2, 3), strict=True)
    ] == [2, 2, 3]


def test_a_stopped_run_goes_on_to_the_same_adapter(chatml, tmp_path):
    model = chatml[0]
    with pytest.raises(KeyboardInterrupt):
        model.finetune(EXAMPLES, out=tmp_path, on_step=stop_at(3))
    assert model.loss(EXAMPLES, adapter=tlu.load_adapter(tmp_path)) < model.loss(EXAMPLES)
    with pytest.raises(FileExistsError, match=r"unfinished run.*resume="):
        model.finetune(EXAMPLES, out=tmp_path)
    with pytest.raises(tlu.Error, match="other examples"):
        model.finetune(EXAMPLES[1:], out=tmp_path, resume=True)
    with pytest.raises(tlu.Error, match="another model"):
        tlu.load_model(chatml[2], quantize="int4").finetune(EXAMPLES, out=tmp_path, resume=True)
    with pytest.raises(tlu.Error, match="at least 2 epochs"):
        model.finetune(EXAMPLES, epochs=1, out=tmp_path, resume=True)
    steps = []
    model.finetune(EXAMPLES, out=tmp_path, resume=True, on_step=steps.append)
    assert [step.number for step in steps] == [3, 4, 5, 6]
    assert tlu.load_adapter(tmp_path).fingerprint == model.finetune(EXAMPLES, on_step=quiet).fingerprint
    with pytest.raises(tlu.Error, match="no unfinished run"):
        model.finetune(EXAMPLES, out=tmp_path, resume=True)


def test_a_run_that_is_resumed_with_the_epochs_it_has_had_ends_there(chatml, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        chatml[0].finetune(EXAMPLES, out=tmp_path, on_step=stop_at(2))
    stopped = tlu.load_adapter(tmp_path)
    assert (
        chatml[0].finetune(EXAMPLES, epochs=1, out=tmp_path, resume=True).fingerprint == stopped.fingerprint
    )
    assert not (tmp_path / STATE).exists()


def test_ctrl_c_inside_the_optimiser_repeats_no_step(chatml, tmp_path, monkeypatch):
    model, step = chatml[0], torch.optim.AdamW.step
    whole = model.finetune(EXAMPLES, epochs=1, on_step=quiet)

    def interrupted_step(optimizer):
        step(optimizer)
        signal.raise_signal(signal.SIGTERM)

    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A background job ignores SIGINT.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.optim.AdamW, "step", interrupted_step)
        model.finetune(EXAMPLES, epochs=1, out=tmp_path, on_step=quiet)
    signal.signal(signal.SIGTERM, handler)
    assert tlu.open_tensors(tmp_path / STATE).metadata["step"] == "1"
    assert model.finetune(EXAMPLES, epochs=1, out=tmp_path, resume=True).fingerprint == whole.fingerprint


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"backend": "torch"}])
def test_a_model_that_was_loaded_under_inference_mode_trains(options, chatml):
    with torch.inference_mode():
        model = tlu.load_model(chatml[2], **options)
        before = model.loss(EXAMPLES)
    assert model.loss(EXAMPLES, adapter=model.finetune(EXAMPLES, epochs=1)) < before


def test_a_kill_leaves_the_last_epoch(chatml, tmp_path):
    """The folder is copied as a kill would leave it."""
    model, out, killed = chatml[0], tmp_path / "out", tmp_path / "killed"
    whole = model.finetune(
        EXAMPLES, out=out, on_step=lambda s: s.number == 5 and shutil.copytree(out, killed)
    )
    assert tlu.open_tensors(killed / STATE).metadata["step"] == "4"
    assert model.finetune(EXAMPLES, out=killed, resume=True, on_step=quiet).fingerprint == whole.fingerprint


@pytest.mark.parametrize(("number", "held_out"), [(3, 0.1), (6, 0)])
def test_a_loss_that_is_not_finite_leaves_the_last_good_adapter(number, held_out, chatml, tmp_path):
    model, fingerprints = chatml[0], {}
    adapter = tlu.new_adapter(model)

    def spoil(step):
        fingerprints[step.number] = adapter.fingerprint
        if step.number == number:
            next(adapter.parameters()).data.fill_(torch.inf)

    with pytest.raises(tlu.Error, match=f"not finite after step {number}.* after step {number - 1}"):
        model.finetune(EXAMPLES, adapter=adapter, held_out=held_out, out=tmp_path, on_step=spoil)
    assert adapter.fingerprint == tlu.load_adapter(tmp_path).fingerprint == fingerprints[number - 1]


def test_the_folder_and_the_settings_are_checked_before_the_first_step(chatml, tmp_path):
    model, reference, folder = chatml
    peft_adapter(reference, tmp_path)
    for out, error in [
        (tmp_path, FileExistsError),
        (folder, FileExistsError),
        (tmp_path / "adapter_config.json" / "a", NotADirectoryError),
        (tmp_path / "a.gguf", ValueError),
    ]:
        with pytest.raises(error):
            model.finetune(EXAMPLES, out=out, on_step=pytest.fail)
    for name, value in {
        "epochs": 0,
        "batch_size": 0,
        "learning_rate": 0,
        "held_out": 1,
        "resume": True,
    }.items():
        with pytest.raises(ValueError, match=name):
            model.finetune(EXAMPLES, on_step=pytest.fail, **{name: value})


def test_a_state_of_version_1_resumes_and_a_damaged_one_is_refused(chatml, tmp_path):
    model, steps = chatml[0], []
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    stored = tlu.open_tensors(FIXTURE / STATE)
    adapter = tlu.new_adapter(model, rank=1, include="v_proj", layers=0)
    with pytest.raises(KeyboardInterrupt):
        model.finetune(EXAMPLES, adapter=adapter, out=tmp_path, resume=True, on_step=stop_at(3))
    assert all(torch.equal(factor, stored[f"{i}.value"]) for i, factor in enumerate(adapter.parameters()))
    model.finetune(EXAMPLES, adapter=adapter, out=tmp_path, resume=True, on_step=steps.append)
    assert steps[-1].number == 6

    tlu.save_tensors({"0.value": stored["0.value"]}, tmp_path / STATE, metadata=stored.metadata)
    with pytest.raises(tlu.FormatError, match="damaged"):
        model.finetune(EXAMPLES, adapter=adapter, out=tmp_path, resume=True)


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_learns_its_untrained_chat_tokens_and_stops_at_them(tied, talker, tmp_path):
    """The token that ends a turn is not EOS, and has the row of an unused token with a lower id."""

    def forget(reference):
        reference.lm_head.weight[280:] = reference.lm_head.weight[280].clone()
        reference.model.embed_tokens.weight[3] = 0

    added = {str(280 + i): {"content": text, "special": True} for i, text in enumerate(["<|x|>", "<|stop|>"])}
    template = CHATML.replace("<|im_end|>", "<|stop|>")
    model, reference, _ = talker(edit=forget, tied=tied, chat_template=template, added_tokens_decoder=added)
    examples = [chat("Hi", "ab")]
    model.finetune(examples, epochs=15, learning_rate=0.02, out=tmp_path, on_step=quiet)
    adapter = tlu.load_adapter(tmp_path)
    assert adapter["model.embed_tokens"].token_ids == (3, 281)
    assert model.chat("Hi", adapter=adapter, max_new_tokens=6).text == "ab"
    prompt = model.tokenizer.apply_chat_template(examples[0]["messages"][:1])
    pair = prompt, model.tokenizer.encode("ab<|stop|>", add_special_tokens=False)
    expected = reference_loss(peft.PeftModel.from_pretrained(reference, tmp_path), [pair]).item()
    assert model.loss(examples, adapter=adapter) == pytest.approx(expected, abs=1e-3)
