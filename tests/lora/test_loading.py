"""Finding, checking and refusing PEFT's files."""

import cProfile
import json
import re
import shutil
import warnings
from copy import deepcopy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.stored import HOME
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils.lora.loading import describe_adapter
from torch_lm_utils.storage.sources.source import Source

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "my adaptér")


def set_fields(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


def set_tensors(folder, changes):
    """None deletes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


@pytest.mark.parametrize("name", ["", WEIGHTS, CONFIG])
def test_a_file_stands_for_its_folder(name, folder, llama, trained, assert_acts_like, monkeypatch):
    monkeypatch.setenv(HOME, str(folder.parent))
    assert_acts_like(tlu.load_adapter(f"~/{folder.name}/{name}"), llama, trained[1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, folder, llama, trained, assert_acts_like):
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding, newline="\r\n")
    assert_acts_like(tlu.load_adapter(folder), llama, trained[1])


def test_a_trainer_checkpoint_with_pickled_weights(llama, trained, tmp_path, assert_acts_like):
    trained[1].save_pretrained(tmp_path / "checkpoint-500", safe_serialization=False)
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "trainer_state.json"):
        (tmp_path / "checkpoint-500" / name).write_bytes(b"not for us")
    assert_acts_like(tlu.load_adapter(tmp_path, subfolder="checkpoint-500"), llama, trained[1])
    with pytest.raises(FileNotFoundError, match="subfolder="):
        tlu.load_adapter(tmp_path)


def test_a_pickle_cannot_run_code(folder):
    class Touch:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    torch.save({"x": Touch()}, folder / "adapter_model.bin")
    with pytest.raises(tlu.FormatError, match="more than tensors"):
        tlu.load_adapter(folder / "adapter_model.bin")
    assert not (folder / "ran").exists()


@pytest.mark.filterwarnings("ignore:The state dict is a whole model")
def test_state_dicts(llama, tmp_path, assert_acts_like):
    adapted = peft_adapter(llama, tmp_path, use_dora=True, modules_to_save=["lm_head", "mlp"])
    for state in (adapted.state_dict(), peft.get_peft_model_state_dict(adapted)):
        assert_acts_like(tlu.load_adapter(state, lora_scaling=1.5), llama, adapted)
        with pytest.raises(tlu.AdapterError, match="lora_scaling="):
            tlu.load_adapter(state)


@pytest.mark.parametrize(
    "settings",
    [{"modules_to_save": ["lm_head"]}, {"vocab_size": 140}, {"init_lora_weights": "pissa"}],
    ids=["unchanged", "resized", "pissa"],
)
def test_a_whole_model_s_base_weights_come_along_with_a_warning(settings, tmp_path):
    model = tiny_model("mistral", num_hidden_layers=2)
    adapted = peft_adapter(model, tmp_path, target_modules=["q_proj"], **settings)
    with pytest.warns(UserWarning, match="base weights will replace .*: model.embed_tokens.weight") as caught:
        adapter = tlu.load_adapter(adapted.state_dict(), lora_scaling=1.5)
    assert caught[0].filename == __file__
    tlu.attach(model, adapter)
    ids = list(range(0, 131, 7))
    torch.testing.assert_close(
        reference_logits(model, ids), reference_logits(adapted, ids), atol=1e-4, rtol=0
    )


def test_a_state_dict_of_two_adapters(trained):
    both = deepcopy(trained[1])
    both.add_adapter("other", peft.LoraConfig())
    with pytest.raises(tlu.AdapterError, match="several adapters, default, other"):
        tlu.load_adapter(both.state_dict(), lora_scaling=1.5)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "model.",
        "base_model.model.",
        "module.base_model.model.model.",
        "_orig_mod.base_model.model._orig_mod.model.",
        "module.model._fsdp_wrapped_module._checkpoint_wrapped_module.",
        "_forward_module.base_model.model.model.",
        "base_model.model.language_model.model.",
        "base_model.model.model.language_model.",
        "base_model.model.model.text_model.",
    ],
)
def test_prefixes(prefix, llama, trained, assert_acts_like):
    state = load_file(trained[0] / WEIGHTS)
    state = {prefix + name.removeprefix("base_model.model.model."): tensor for name, tensor in state.items()}
    assert_acts_like(tlu.load_adapter(state, lora_scaling=1.5), llama, trained[1])


def test_an_adapter_owns_its_data(folder, llama, trained, assert_acts_like):
    state = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    adapters = tlu.load_adapter(folder), tlu.load_adapter(state, lora_scaling=1.5)
    (folder / WEIGHTS).write_bytes(b"")
    for tensor in state.values():
        tensor.zero_()
    for adapter in adapters:
        assert_acts_like(adapter, llama, trained[1])


def test_the_tokenizer_travels_with_the_adapter(folder, tmp_path):
    assert not tlu.load_adapter(folder).tokenizer_files
    (folder / "tokenizer.json").write_text("{}")
    tlu.load_adapter(folder).filter("q_proj").scaled(2).save(tmp_path / "copy")
    assert (tmp_path / "copy/tokenizer.json").read_text() == "{}"


def test_a_second_scale_is_refused(folder):
    with pytest.raises(tlu.AdapterError, match="its own scale"):
        tlu.load_adapter(folder, lora_scaling=1.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            ("init_lora_weights", kind)
            for kind in ("pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga")
        ],
        ("alora_invocation_tokens", [5, 6]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("target_parameters", ["q_proj.weight"]),
        ("target_parameters", "down_proj"),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("arrow_config", {"top_k": 3}),
        ("kasa_config", {"beta": 0.1}),
        ("use_novelty", True),
        ("novelty_config", {"size": 2}),
        ("novel_modules", ["q_proj"]),
        ("peft_type", "ADALORA"),
        ("r", 8),
        ("r", "4"),
        ("lora_alpha", None),
        ("lora_alpha", float("nan")),
        ("use_rslora", "false"),
        ("use_dora", True),
        ("lora_bias", True),
        ("rank_pattern", {"q_proj": 2}),
        ("alpha_pattern", {"q_proj(": 2}),
        ("alpha_pattern", {"(.*)*x": 2}),
        ("alpha_pattern", {"(?x:(.*) *x)": 2}),
        ("alpha_pattern", {".?" * 60 + "x": 2}),
        ("alpha_pattern", {"(.|.)" * 60 + "x": 2}),
        ("rank_pattern", {".*" * 9 + "x": 4}),
        ("rank_pattern", {".*[^|]" * 9 + "x": 4}),
        ("rank_pattern", {"(?x:" + ".*#|\n" * 9 + "x)": 4}),
        ("rank_pattern", {".{0,9}" * 20 + "x": 4}),
        ("alpha_pattern", ["q_proj"]),
    ],
)
def test_a_field_is_refused_by_name(name, value, folder):
    set_fields(folder, **{name: value})
    with pytest.raises(tlu.Error, match=rf"{CONFIG}.* {name}\b"):
        tlu.load_adapter(folder)


def test_alternatives_do_not_count_as_one_long_pattern(folder):
    set_fields(folder, alpha_pattern={"|".join(f".*layers.{i}.*[qk]_proj" for i in range(1, 9)): 2})
    adapter = tlu.load_adapter(folder)
    assert [adapter[f"model.layers.{i}.self_attn.q_proj"].scale for i in (0, 2)] == [1.5, 0.5]


def test_elaborate_patterns_are_no_error(folder):
    layers = "|".join(map(str, range(1, 40)))
    set_fields(folder, alpha_pattern={rf".*layers\.({layers})\..*\.(?:q|k|v)_proj": 2, r".*\.\d+\..*up.*": 8})
    adapter = tlu.load_adapter(folder)
    paths = ("0.self_attn.k_proj", "2.self_attn.k_proj", "2.mlp.up_proj")
    assert [adapter[f"model.layers.{path}"].scale for path in paths] == [1.5, 0.5, 2]


def test_a_newer_peft_s_fields_are_ignored_while_their_feature_is_off(folder, trained):
    switches = {"use_novelty": False, "novelty_config": None, "novel_modules": [], "novelty_pattern": {}}
    set_fields(folder, peft_version="9.0.0", novelty_group_size=16, novelty_core="a.b", **switches)
    with warnings.catch_warnings(action="error"):
        assert tlu.load_adapter(folder).fingerprint == tlu.load_adapter(trained[0]).fingerprint


@pytest.mark.parametrize("fields", [{"lora_alpha": 0}, {"alpha_pattern": {".*_proj": 0.0}}])
def test_an_alpha_of_zero_needs_a_scale(fields, folder, llama, trained, assert_acts_like):
    set_fields(folder, **fields)
    with pytest.raises(tlu.AdapterError, match=r"would do nothing.*lora_scaling="):
        tlu.load_adapter(folder)
    assert_acts_like(tlu.load_adapter(folder, lora_scaling=1.5), llama, trained[1])


def test_an_alpha_of_zero_may_turn_some_modules_off(folder, llama, assert_acts_like):
    set_fields(folder, lora_alpha=0, alpha_pattern={"up_proj": 6})
    expected = peft.PeftModel.from_pretrained(deepcopy(llama), folder)
    assert_acts_like(tlu.load_adapter(folder), llama, expected)
    with pytest.raises(tlu.AdapterError, match="would do nothing"):
        tlu.load_adapter(folder, exclude="up_proj")


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
def test_names_and_other_patterns_match_in_peft_s_order(folder, llama, assert_acts_like):
    keys = ["1.self.attn.k_proj", r"^model\.layers\.0\.mlp\.up_proj", "[12].mlp.*", "2.mlp.up_proj"]
    keys += [
        "^layers.0.mlp.down_proj",
        "mlp_gate_proj",
        "proj",
        "v_proj$",
        "self_attn.v_proj",
        "..self_attn.o.*",
    ]
    set_fields(folder, alpha_pattern={key: alpha for alpha, key in enumerate(keys, 7)})
    expected = peft.PeftModel.from_pretrained(deepcopy(llama), folder)
    assert_acts_like(tlu.load_adapter(folder), llama, expected)


@pytest.mark.parametrize("spell", [str, lambda path: f"^{re.escape(path)}"], ids=["EVA", "blend"])
def test_a_module_is_not_tried_against_the_patterns_of_all_others(spell, tmp_path):
    ranks = {f"model.layers.{index}.mlp.up_proj": 2 + index % 3 for index in range(100)}
    tensors = {f"{path}.lora_A.weight": torch.ones(rank, 4) for path, rank in ranks.items()}
    tensors |= {f"{path}.lora_B.weight": torch.ones(4, rank) for path, rank in ranks.items()}
    save_file(tensors, tmp_path / WEIGHTS)
    patterns = {spell(path): rank for path, rank in ranks.items()}
    (tmp_path / CONFIG).write_text(json.dumps({"r": 1, "lora_alpha": 12, "rank_pattern": patterns}))
    with cProfile.Profile() as profile:
        adapter = tlu.load_adapter(tmp_path)
    assert {path: 12 / update.scale for path, update in adapter.items()} == ranks
    matches = sum(entry.callcount for entry in profile.getstats() if "'match' of 're." in str(entry.code))
    assert len(ranks) <= matches < 5 * len(ranks)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, "q_proj has 'a' but not both"),
        ({f"{Q}.lora_B.weight": torch.ones(120, 5)}, r"q_proj has A \[4, 54\] and B \[120, 5\]"),
        ({f"{Q}.lora_A.weight": torch.full((4, 54), torch.nan)}, "q_proj has NaN"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 54, dtype=torch.int8)}, "q_proj has 'a' as torch.int8"),
        (
            {f"{Q}.lora_A.weight": torch.ones(4097, 1), f"{Q}.lora_B.weight": torch.ones(1, 4097)},
            "limit is 4,096",
        ),
        ({f"{Q}.lora_E": torch.ones(4, 1)}, "q_proj.lora_E"),
        ({f"{Q}.lora_A.bias": torch.ones(4)}, "q_proj.lora_A.bias"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(120)}, "use_dora=False"),
        (
            {"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(2, 54)},
            "trainable_token_indices",
        ),
    ],
)
def test_a_bad_tensor_is_named(changes, message, folder):
    set_tensors(folder, changes)
    with pytest.raises(tlu.Error, match=message):
        tlu.load_adapter(folder)


def test_a_stray_tensor_can_be_filtered_out(folder, llama, trained, assert_acts_like):
    set_tensors(folder, {"optimizer.step": torch.ones(1)})
    adapter = tlu.load_adapter(folder, exclude="optimizer")
    assert adapter.filtered_out == ("optimizer.step",)
    assert_acts_like(adapter, llama, trained[1])


def test_a_small_file_cannot_claim_a_huge_tensor(tmp_path):
    torch.save({"lm_head.lora_A.weight": torch.ones(1).expand(4, 2**40)}, tmp_path / "adapter.pt")
    with pytest.raises(tlu.FormatError, match="limit"):
        tlu.load_adapter(tmp_path / "adapter.pt", lora_scaling=1)


def test_too_many_tensors():
    with pytest.raises(tlu.FormatError, match="limit is 100,000"):
        tlu.load_adapter(dict.fromkeys(map(str, range(100_001)), torch.ones(1)))


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_model_given_as_an_adapter(name, llama, tmp_path):
    with pytest.raises(tlu.AdapterError, match="is a model, not an adapter"):
        tlu.load_adapter(save_tiny(llama, tmp_path) / name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[: len(data) // 2], "incomplete"),
        (lambda data: b"", "incomplete"),
        (lambda data: (2).to_bytes(8, "little") + b"{}", "no tensors"),
    ],
)
def test_a_damaged_file(damage, message, folder):
    (folder / WEIGHTS).write_bytes(damage((folder / WEIGHTS).read_bytes()))
    with pytest.raises(tlu.Error, match=message):
        tlu.load_adapter(folder)


def test_describing_needs_no_scale(folder):
    (folder / CONFIG).unlink()
    facts = describe_adapter(Source(folder)).facts
    assert (facts["format"], facts["ranks"]) == ("peft", "4")
    assert facts["modules"].startswith("21 ") and facts["scales"].startswith("unknown")


def test_a_number_or_an_adapter_is_not_a_source(trained):
    for source in (3, tlu.load_adapter(trained[0])):
        with pytest.raises(TypeError, match="a path, a hub id or a state dict"):
            tlu.load_adapter(source)


@pytest.mark.parametrize(
    ("layers", "error"), [([0, -1], tlu.AdapterError), ("0-3", TypeError), (slice(2), TypeError)]
)
def test_layers_that_are_not_layer_numbers_are_refused(layers, error, trained):
    with pytest.raises(error, match="layers"):
        tlu.load_adapter(trained[0], layers=layers)


@pytest.mark.parametrize("name", ["a.gguf", "a.tflite", "a.safetensors"])
def test_a_peft_folder_is_not_written_under_a_files_name(name, trained, tmp_path):
    with pytest.raises(ValueError, match="format="):
        tlu.load_adapter(trained[0]).save(tmp_path / name)
    assert not (tmp_path / name).exists()
