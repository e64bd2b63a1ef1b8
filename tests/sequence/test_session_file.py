import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors import safe_open

import torch_lm_utils as tlu
from support.gguf_files import gguf_model, with_weights_of
from support.parity import (
    EXACT,
    assert_close,
    dequantized,
    edit_json,
    edit_safetensors,
    mutated,
    random_ids,
    windowed_logits,
)
from support.steps import step_sizes
from support.tiny import reference_logits

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(model, tmp_path):
    session = model.session(chunks=2, max_length=100, **EXACT)
    str(session.chat("é <b>", system="Be brief.", max_new_tokens=5))
    session.feed(model.embed([7, 8]))
    session.save(tmp_path / "a session")
    return session, tmp_path / "a session"


def test_restored_session_goes_on_with_either_backend(saved, folder, llama):
    session, path = saved
    expected = reference_logits(llama, [*session.tokens[:-2], 7, 8, 9])[-1]
    for backend in ("native", "torch"):
        restored = tlu.load_model(folder, backend=backend).restore(path)
        assert (restored.tokens, restored.messages) == (session.tokens, session.messages)
        assert_close(restored.feed([9]), expected)
        with pytest.raises(tlu.ContextOverflowError, match="max_length of 100"):
            restored.feed([9] * 100)


def test_restore_uses_the_saved_cache(model, saved):
    session, path = saved
    with safe_open(path, "pt") as file:
        emptied = torch.zeros_like(file.get_tensor("layers.2.cache"))
    edit_safetensors(path, {"layers.2.cache": emptied})
    assert (model.restore(path).feed([9]) - session.feed([9])).abs().max() > 0.05


def test_empty_session_and_saving_over_the_file_it_came_from(model, llama, tmp_path):
    ids, path = random_ids(20), tmp_path / "session"
    model.session(**EXACT).save(path)
    for part in (ids[:10], ids[10:]):
        session = model.restore(path)
        logits = session.feed(part)
        session.save(path)
    assert_close(logits, reference_logits(llama, ids)[-1])


def test_another_model_is_refused(saved, own_folder, tmp_path):
    _, path = saved
    assert tlu.load_model(own_folder).restore(path).position == saved[0].position
    edited = shutil.copytree(own_folder, tmp_path / "edited")
    edit_safetensors(edited / "model.safetensors", {"model.layers.1.mlp.up_proj.bias": torch.ones(86)})
    others = [tlu.load_model(own_folder, quantize="int8"), tlu.load_model(edited)]
    edit_json(own_folder / "config.json", rms_norm_eps=0.5)
    for other in [*others, tlu.load_model(own_folder)]:
        with pytest.raises(tlu.FormatError, match="saved with another model"):
            other.restore(path)


def test_another_adapter_is_refused(model, tunes, saved):
    (session, path), (adapter, _) = saved, tunes[1]
    with pytest.raises(tlu.AdapterError, match="saved with no adapter"):
        model.restore(path, adapter=adapter)
    session.set_adapter(adapter)
    session.save(path)
    for other, message in [(None, "an"), (tunes[2][0], "another"), (adapter.scaled(2), "another")]:
        with pytest.raises(tlu.AdapterError, match=f"saved with {message} adapter"):
            model.restore(path, adapter=other)


def test_other_files_and_versions_are_refused(model, folder, saved):
    _, path = saved
    with pytest.raises(tlu.FormatError, match="not a saved session"):
        model.restore(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError):
        model.restore(path.with_name("missing"))
    edit_safetensors(path, metadata={"torch_lm_utils.session": "5"})
    with pytest.raises(tlu.FormatError, match=r"version 5, .* upgrade"):
        model.restore(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(tlu.FormatError, match="incomplete"):
        model.restore(path)


def test_message_that_is_not_json_keeps_the_old_file(model, saved):
    session, path = saved
    before = path.read_bytes()
    session.rollback(2)
    str(session.chat([{"role": "user", "content": "a", "extra": {1}}], max_new_tokens=1))
    with pytest.raises(TypeError, match="saved as JSON"):
        session.save(path)
    assert path.read_bytes() == before


def test_wrong_fields_and_tensors_are_damage(model, saved):
    _, path = saved
    data = path.read_bytes()
    with safe_open(path, "pt") as file:
        state = json.loads(file.metadata()["state"])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    turns = [
        [[{}, 1000, None]],
        [["text", 1, None]],
        [[{}, 1, 2]],
        [[{}]],
        5,
        [[{}, 1, None, 7]],
        [[{}, 1, None, [[]]]],
    ]
    fields = [
        ("chunks", 4),
        ("cache_dtype", "torch.float16"),
        ("token_batch", 0),
        ("max_length", 5),
        ("max_length", 10**9),
        ("kept", 1000),
        ("chat_end", 1000),
        ("chat_end", 1),
    ]
    fields += [("turns", value) for value in turns]
    edits = [({}, {"state": json.dumps(state | {name: value})}) for name, value in fields]
    edits += [({}, {"state": text}) for text in ("", "[]", "{}", "[" * 100_000)]
    for name, tensor in tensors.items():
        edits += [({name: wrong}, {}) for wrong in (None, tensor[None], tensor[1:], tensor.to(torch.int8))]
    edits += [({name: tensors[name] + 280}, {}) for name in ("tokens", "row_positions")]
    for changed, metadata in edits:
        path.write_bytes(data)
        edit_safetensors(path, changed, metadata)
        with pytest.raises(tlu.FormatError, match="damaged session file"):
            model.restore(path)


def test_mutated_files_give_our_errors_or_a_session_that_runs(model, saved):
    _, path = saved
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        path.write_bytes(mutated(data, rng))
        try:
            session = model.restore(path)
            session.rollback(4)
            assert session.feed([9]).shape == (280,)
            assert "Session" in repr(session)
        except tlu.Error:
            refused += 1
    assert 100 < refused < 300


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_file_of_each_version_opens_whole(target, version):
    """Each holds a chat of two turns, then the embeddings of tokens 9 and 10, in a window of 8."""
    checkpoint = FIXTURES / "quantized_v1"
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    reference = dequantized(transformers.AutoModelForCausalLM.from_config(config).eval(), checkpoint)
    session = tlu.load_model(checkpoint, **target).restore(FIXTURES / f"session_v{version}.safetensors")
    assert session.tokens == [3, 5, 6, 7, 4, 8, 11, -1, -1]
    assert session.messages == [{"role": "user", "content": "a b c"}, {"role": "assistant", "content": "d g"}]
    expected = windowed_logits(reference, [*session.tokens[:-2], 9, 10, 12], 8)[-1]
    # The native kernels round activations to 8 bits.
    assert_close(session.feed([12]), expected, atol=0.1 if target.get("backend") == "native" else 1e-3)


def test_a_version_2_file_goes_on_from_each_of_its_snapshots(target):
    """It holds a delta rule and an attention layer, with snapshots after 64, 128 and all 140 tokens."""
    checkpoint, ids = FIXTURES / "recurrent_model", [5 + i * i % 11 for i in range(140)]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model = tlu.load_model(checkpoint, **target)
    for end, computed in [(140, 1), (130, 3), (64, 1)]:
        session = model.restore(FIXTURES / "session_v2_recurrent.safetensors")
        assert session.tokens == ids
        session.rollback(140 - end)
        with step_sizes() as sizes:
            assert_close(session.feed([9]), reference_logits(oracle, [*ids[:end], 9])[-1])
        assert sizes == [computed]


def assert_goes_on_as(oracle, model, name):
    """The first release saved these sessions, of 20 tokens, from models that it read otherwise."""
    session, ids = model.restore(FIXTURES / "sessions_v2" / name), [1 + i * i % 7 for i in range(20)]
    assert session.tokens == ids
    assert_close(session.feed([4]), reference_logits(oracle, [*ids, 4])[-1], atol=1e-3)


def test_a_version_2_file_fits_its_gguf_model_with_mxfp4_and_unusual_llama_3_limits():
    path = FIXTURES / "sessions_v2" / "mxfp4.gguf"
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.5}
    rope |= {"high_freq_factor": 7.0, "original_max_position_embeddings": 100}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    reference = gguf_model(rope_parameters=rope, tie_word_embeddings=True, **sizes)
    model = tlu.load_model(path, backend="torch")
    assert_goes_on_as(with_weights_of(path, reference), model, "mxfp4.session")
    with pytest.raises(tlu.FormatError, match="another model"):
        model.restore(FIXTURES / "session_v2.safetensors")


def test_a_version_2_file_goes_on_with_the_rope_that_its_release_ignored():
    folder = FIXTURES / "sessions_v2" / "flat_rope"
    fields = json.loads((folder / "config.json").read_text())
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": sliding}
    config = transformers.AutoConfig.for_model(**fields)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config)
    assert_goes_on_as(oracle, tlu.load_model(folder), "flat_rope.session")


def test_a_version_2_file_goes_on_with_the_adapter_that_its_release_ignored(tmp_path):
    base, adapter = FIXTURES / "programs_v1", FIXTURES / "programs_v1" / "adapter"
    folder = shutil.copytree(adapter, shutil.copytree(base, tmp_path / "model"), dirs_exist_ok=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    oracle = peft.PeftModel.from_pretrained(reference, adapter)
    assert_goes_on_as(oracle, tlu.load_model(folder), "own_adapter.session")


def test_a_version_2_chat_goes_on_with_its_media_and_is_literal_otherwise(model, tmp_path):
    session, path = model.session(), tmp_path / "session"
    media = tlu.VisionData(torch.randn(1, 2, 54))
    str(session.chat("<image><image><|im_start|>", media=media, placeholder_id=4, max_new_tokens=0))
    session.save(path)
    with safe_open(path, "pt") as file:
        state = json.loads(file.metadata()["state"])
    del state["chat_end"]
    state["turns"] = [turn[:3] for turn in state["turns"]]
    edit_safetensors(path, metadata={"torch_lm_utils.session": "2", "state": json.dumps(state)})
    restored = model.restore(path)
    for later in (session, restored):
        str(later.chat("and", max_new_tokens=0))
    assert restored.tokens == session.tokens and restored.tokens.count(4) == 2
    assert_close(restored.feed([9]), session.feed([9]))
