"""LoRA on the experts and routers of qwen3_moe and granitemoe, against PEFT."""

import json
import re
import warnings
from copy import deepcopy
from functools import cache
from types import SimpleNamespace
from unittest.mock import ANY

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, older_expert_adapter, peft_adapter
from support.tiny import reference_logits, save_tiny
from torch_lm_utils.lora.matching import Target, match

IDS = list(range(0, 50, 3))
FAMILIES = ["qwen3_moe", "granitemoe"]
EVERYTHING = {"target_modules": ["q_proj"], "target_parameters": EXPERTS_AND_ROUTERS}
PATTERNS = {
    "rank_pattern": {r"0\..*down_proj": 2, r"(gate|router)\.weight": 3},
    "alpha_pattern": {"gate_up_proj": 11, r"2\.\w+\.(gate|router)\.weight": 1},
    "use_rslora": True,
}
SETTINGS = {
    "everything": EVERYTHING,
    "patterns": EVERYTHING | PATTERNS,
    "gate and up": {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]},
    "down": {"target_modules": [], "target_parameters": ["experts.down_proj"]},
    "routers": {"target_modules": [], "target_parameters": ["gate.weight", "router.weight"]},
}
CASES = [(family, name) for family in FAMILIES for name in (*SETTINGS, "older")]
CASES += [("qwen3_moe", "all-linear"), ("granitemoe", "older names")]


@cache
def mixture(family):
    """Granite's `gate_up_proj` is square, as in the real 1B model. Qwen's middle layer is dense."""
    sizes = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 12, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    qwen = {"num_experts": 5, "moe_intermediate_size": 14, "mlp_only_layers": [1]}
    sizes |= qwen if family == "qwen3_moe" else {"num_local_experts": 5}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def train(family, name, folder, seed=0):
    if name.startswith("older"):
        version = "0.17.1" if name == "older" else "0.20.0"
        return older_expert_adapter(mixture(family), folder, seed=seed, peft_version=version)
    return peft_adapter(mixture(family), folder, seed=seed, **deepcopy(SETTINGS.get(name, {})))


def merged(oracle):
    return deepcopy(oracle).merge_and_unload() if isinstance(oracle, peft.PeftModel) else oracle


def assert_same_logits(model, expected, atol=1e-4):
    torch.testing.assert_close(
        reference_logits(model, IDS), reference_logits(expected, IDS), atol=atol, rtol=0
    )


def loaded_by_peft(family, folder):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return peft.PeftModel.from_pretrained(deepcopy(mixture(family)), folder)


def separate_matrices(model):
    """The matrices as our decoder has them: each expert's projections apart."""
    matrices = {}
    for name, weight in model.state_dict().items():
        block, _, leaf = name.rpartition(".")
        if weight.ndim == 2:
            matrices[block] = weight
        elif weight.ndim == 3:
            leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for expert, matrix in enumerate(weight):
                matrices |= zip(
                    [f"{block}.{expert}.{each}" for each in leaves], matrix.chunk(len(leaves)), strict=True
                )
    return matrices


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def case(request, tmp_path_factory):
    family, name = request.param
    folder = tmp_path_factory.mktemp("experts")
    oracle = train(family, name, folder)
    assert (reference_logits(oracle, IDS) - reference_logits(mixture(family), IDS)).abs().max() > 0.05
    with warnings.catch_warnings(action="error"):
        return SimpleNamespace(
            family=family, model=mixture(family), oracle=oracle, adapter=tlu.load_adapter(folder)
        )


def test_attach_and_merge(case):
    model = deepcopy(case.model)
    parameters = dict(model.named_parameters())
    with tlu.attach(model, case.adapter):
        assert_same_logits(model, case.oracle)
    assert all(own is parameters[name] for name, own in model.named_parameters())
    assert_same_logits(model, case.model, atol=0)
    assert_same_logits(tlu.merge(model, case.adapter), case.oracle)


def test_matching_to_separate_experts(case):
    matrices = separate_matrices(case.model)
    updates = match(case.adapter, {path: Target("linear", matrix.shape) for path, matrix in matrices.items()})
    for path, update in updates.items():
        assert update.a.is_contiguous() and update.b.is_contiguous()
        matrices[path] = matrices[path] + update.scale * update.b @ update.a
    torch.testing.assert_close(matrices, separate_matrices(merged(case.oracle)))


def test_peft_loads_what_we_save(case, tmp_path):
    (case.adapter.scaled(0.25) + case.adapter.scaled(0.75)).save(tmp_path)
    assert_same_logits(loaded_by_peft(case.family, tmp_path), case.oracle)
    assert_same_logits(tlu.merge(deepcopy(case.model), tlu.load_adapter(tmp_path)), case.oracle)


def test_peft_agrees_on_what_the_older_names_mean(tmp_path):
    oracle = train("qwen3_moe", "older", tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(deepcopy(mixture("qwen3_moe")), tmp_path), oracle)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sum_of_older_and_newer_names(family, tmp_path):
    names = ("patterns", "older")
    first, second = (merged(train(family, name, tmp_path / name)).state_dict() for name in names)
    expected = deepcopy(mixture(family))
    expected.load_state_dict(
        {name: first[name] + second[name] - w for name, w in expected.state_dict().items()}
    )
    total = tlu.load_adapter(tmp_path / names[0]) + tlu.load_adapter(tmp_path / names[1])
    assert_same_logits(tlu.merge(deepcopy(mixture(family)), total), expected)
    total.save(tmp_path / "sum")
    assert_same_logits(loaded_by_peft(family, tmp_path / "sum"), expected)


@pytest.mark.parametrize(
    ("name", "include", "kept"),
    [
        ("everything", r"0\.mlp\.experts\.gate_up|2\.mlp\.experts\.down", r"0\.mlp.*(gate|up)_|2\.mlp.*down"),
        ("older", r"experts\.[01]\.up_proj", r"experts\.[01]\.up_proj"),
    ],
)
def test_filters(name, include, kept, tmp_path):
    model, trained = mixture("qwen3_moe"), separate_matrices(merged(train("qwen3_moe", name, tmp_path)))
    expected = deepcopy(model)
    for path, matrix in separate_matrices(expected).items():
        if re.search(kept, path):
            matrix.copy_(trained[path])
    adapter = tlu.load_adapter(tmp_path).filter(include)
    assert_same_logits(tlu.merge(deepcopy(model), adapter), expected)
    adapter.save(tmp_path / "filtered")
    assert_same_logits(loaded_by_peft("qwen3_moe", tmp_path / "filtered"), expected)


@pytest.mark.parametrize("version", ["0.17.1", "0.19.0", "0.19.1"])
def test_peft_s_version_tells_the_layout_of_a_lone_square_weight(version, tmp_path):
    model = mixture("granitemoe")
    oracle = older_expert_adapter(model, tmp_path, peft_version=version)
    file = tmp_path / "adapter_model.safetensors"
    save_file(
        {name: tensor.clone() for name, tensor in load_file(file).items() if "input_linear" in name}, file
    )
    name = "model.layers.1.block_sparse_moe.experts.gate_up_proj"
    ours = tlu.merge(deepcopy(model), tlu.load_adapter(tmp_path))
    torch.testing.assert_close(ours.get_parameter(name), oracle.get_parameter(name))


@pytest.mark.filterwarnings("ignore:The state dict is a whole model")
@pytest.mark.parametrize("name", ["everything", "all-linear"])
def test_a_whole_state_dict_s_experts_are_left_out_only_on_request(name, tmp_path):
    oracle = train("qwen3_moe", name, tmp_path)
    with pytest.raises(tlu.AdapterError, match=r"base_layer\.down_proj: .*get_peft_model_state_dict"):
        tlu.load_adapter(oracle.state_dict(), lora_scaling=1.5)
    adapter = tlu.load_adapter(oracle.state_dict(), lora_scaling=1.5, exclude=r"experts\.base_layer")
    assert_same_logits(tlu.merge(deepcopy(mixture("qwen3_moe")), adapter), oracle)
    model = tlu.load_model(save_tiny(mixture("qwen3_moe"), tmp_path / "base"))
    logits = model.session(adapter=adapter, cache_dtype=torch.float32).feed(IDS)
    torch.testing.assert_close(logits.flatten(), reference_logits(oracle, IDS)[-1], atol=1e-3, rtol=0)


def test_a_bare_state_dict_is_read_only_where_it_can_be_told(tmp_path):
    model, state = (
        mixture("granitemoe"),
        peft.get_peft_model_state_dict(train("granitemoe", "everything", tmp_path)),
    )
    expected = tlu.load_adapter(tmp_path)
    assert tlu.load_adapter(state, lora_scaling=1.5).fingerprint == expected.fingerprint
    state = {name: tensor for name, tensor in state.items() if "router" not in name}
    with pytest.raises(tlu.AdapterError, match=r"num_experts.*config="):
        tlu.load_adapter(state, lora_scaling=1.5)
    adapter = tlu.load_adapter(state, lora_scaling=1.5, config=model.config)
    assert adapter.fingerprint == expected.filter(exclude="router").fingerprint
    with pytest.raises(tlu.AdapterError, match="gate_up_proj or down_proj"):
        tlu.load_adapter({k: v for k, v in state.items() if "base_layer" not in k}, lora_scaling=1.5)


@pytest.mark.parametrize("rank", [3, 0.5, -4, 2])
def test_a_wrong_rank_is_noticed(rank, tmp_path):
    train("granitemoe", "down", tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": rank}))
    with pytest.raises(tlu.AdapterError, match="experts"):
        tlu.merge(deepcopy(mixture("granitemoe")), tlu.load_adapter(tmp_path))


def test_an_attached_adapter_follows_an_edit_to_its_experts(tmp_path):
    train("qwen3_moe", "down", tmp_path)
    model, adapter = deepcopy(mixture("qwen3_moe")), tlu.load_adapter(tmp_path)
    tlu.attach(model, adapter)
    for update in adapter.values():
        update.b.zero_()
    assert_same_logits(model, mixture("qwen3_moe"))


@pytest.mark.parametrize("name", ["everything", "older"])
def test_litert_refuses_experts_and_gguf_takes_them(name, tmp_path):
    train("qwen3_moe", name, tmp_path)
    adapter, model = tlu.load_adapter(tmp_path), mixture("qwen3_moe")
    with pytest.raises(tlu.AdapterError, match=r"cannot express .*mlp\.experts"):
        adapter.filter("experts").save(tmp_path / "litert", "litert", model.config)
    for format, part in (("litert", adapter.filter("q_proj")), ("gguf", adapter)):
        part.save(tmp_path / format, format, model.config)
        again = tlu.merge(deepcopy(model), tlu.load_adapter(tmp_path / format))
        assert_same_logits(again, tlu.merge(deepcopy(model), part))


@pytest.mark.parametrize(
    ("name", "row"), [("everything", "experts.down_proj"), ("older", "experts.*.down_proj")]
)
def test_the_plot_takes_a_layer_s_experts_together(name, row, tmp_path):
    oracle, parameter = merged(train("qwen3_moe", name, tmp_path)), "model.layers.2.mlp.experts.down_proj"
    axes = tlu.plot.adapter(tlu.load_adapter(tmp_path)).axes[0]
    rows = [label.get_text() for label in axes.get_yticklabels()]
    change = oracle.state_dict()[parameter] - mixture("qwen3_moe").state_dict()[parameter]
    assert axes.images[0].get_array()[rows.index(f"mlp.{row}"), 2] == pytest.approx(
        float(change.norm()), rel=1e-4
    )


def test_the_report(tmp_path):
    train("qwen3_moe", "gate and up", tmp_path)
    summary = tlu.load_adapter(tmp_path)._summary()
    assert summary.rows[0] == ("model.layers.0.mlp.experts.gate_up_proj", 24, 28, 4, "1.5", ANY, "5 experts")
