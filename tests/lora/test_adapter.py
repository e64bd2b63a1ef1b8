"""Filters, composition and reports."""

import json
import pickle
import re
import weakref
from copy import deepcopy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import factors, peft_adapter
from support.tiny import tiny_model


@pytest.fixture
def adapter(trained):
    return tlu.load_adapter(trained[0])


def test_it_maps_module_paths_to_peft_s_factors(adapter, trained):
    assert adapter.keys() == factors(trained[1]).keys()
    for path, (a, b, scale) in factors(trained[1]).items():
        assert torch.equal(adapter[path].a, a) and torch.equal(adapter[path].b, b)
        assert adapter[path].scale == scale


def test_it_is_an_immutable_key(adapter, trained):
    assert weakref.WeakKeyDictionary({adapter: 1}).get(tlu.load_adapter(trained[0])) is None
    with pytest.raises(TypeError):
        adapter["lm_head"] = None
    with pytest.raises(AttributeError):
        next(iter(adapter.values())).scale = 2


def test_the_fingerprint_follows_the_content(adapter, trained, llama, tmp_path):
    peft_adapter(llama, tmp_path, seed=1)
    same = [tlu.load_adapter(trained[0]), pickle.loads(pickle.dumps(adapter)), adapter.scaled(1)]
    others = [adapter.scaled(2), adapter.filter("mlp"), tlu.load_adapter(tmp_path)]
    assert {each.fingerprint for each in same} == {adapter.fingerprint}
    assert len({each.fingerprint for each in [adapter, *others]}) == 4


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({"include": "self_attn"}, "self_attn"),
        ({"include": [re.compile("Q_PROJ", re.IGNORECASE), r"v_proj$"]}, "[qv]_proj"),
        ({"include": "mlp", "exclude": "down"}, "gate|up_proj"),
        ({"layers": range(1, 9), "exclude": "mlp"}, r"[12]\.self_attn"),
        ({"layers": 0}, r"\.0\."),
    ],
)
def test_filters(filters, kept, adapter, llama, trained, assert_acts_like):
    expected = deepcopy(trained[1])
    for path, (_, b, _) in factors(expected).items():
        b *= bool(re.search(kept, path))
    filtered = adapter.filter(**filters)
    assert_acts_like(filtered, llama, expected)
    assert_acts_like(tlu.load_adapter(trained[0], **filters), llama, expected)
    assert all(filtered[path].a is adapter[path].a for path in filtered)
    assert sorted([*filtered, *filtered.filtered_out]) == sorted(adapter)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"include": "q_(proj"}, "at position 2"),
        ({"include": ["q_proj", "wq"]}, r"'wq' matches none .*layers\.0\.mlp\.down_proj"),
        ({"exclude": "lora_A"}, "'lora_A' matches none"),
        ({"include": "q_proj", "exclude": "attn"}, "leave nothing"),
        ({"layers": [7]}, "leave nothing"),
    ],
)
def test_a_filter_that_does_nothing_is_an_error(filters, message, adapter):
    with pytest.raises(tlu.AdapterError, match=message):
        adapter.filter(**filters)


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True}, {"lora_bias": True}, {"target_modules": ["embed_tokens"]}]
)
def test_scaled(settings, llama, tmp_path, assert_acts_like):
    adapted = peft_adapter(llama, tmp_path, **settings)
    for layer in adapted.modules():
        if hasattr(layer, "lora_A"):
            layer.scaling["default"] *= -0.5
    assert_acts_like(tlu.load_adapter(tmp_path).scaled(-0.5), llama, adapted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["q_proj", "embed_tokens"]}, {"target_modules": ["q_proj"], "lora_bias": True}],
)
def test_a_sum_across_ranks_and_targets(settings, llama, tmp_path, assert_acts_like):
    both = peft_adapter(llama, tmp_path / "a", target_modules=["q_proj", "up_proj"])
    peft_adapter(llama, tmp_path / "b", seed=1, r=7, **settings)
    both.load_adapter(tmp_path / "b", "b")
    both.base_model.set_adapter(["default", "b"])
    total = tlu.load_adapter(tmp_path / "a") + tlu.load_adapter(tmp_path / "b")
    assert_acts_like(total, llama, both)
    total.save(tmp_path / "sum")
    assert_acts_like(tlu.load_adapter(tmp_path / "sum"), llama, both)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a - b,
        lambda a, b: 0.5 * a,
        lambda a, b: a * 2 - np.float32(0.25) * b,
        lambda a, b: -a + torch.tensor(1.5) * b,
        lambda a, b: sum([a, b, a]),
    ],
)
def test_arithmetic_is_that_of_the_changes_to_the_weights(formula, llama, tmp_path, assert_acts_like):
    first = peft_adapter(llama, tmp_path / "a", target_modules=["q_proj", "up_proj"])
    second = peft_adapter(llama, tmp_path / "b", seed=1, r=7, target_modules=["q_proj", "o_proj"])
    merged = [each.merge_and_unload().state_dict() for each in (first, second)]
    expected = deepcopy(llama)
    for name, weight in expected.state_dict().items():
        weight += formula(*(each[name] - weight for each in merged))
    result = formula(tlu.load_adapter(tmp_path / "a"), tlu.load_adapter(tmp_path / "b"))
    assert_acts_like(result, llama, expected)
    result.save(tmp_path / "result")
    assert_acts_like(result, llama, peft.PeftModel.from_pretrained(deepcopy(llama), tmp_path / "result"))


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "replaced weight"),
        ({"trainable_token_indices": [1]}, "token rows"),
    ],
)
def test_arithmetic_refuses_what_is_no_change_to_a_weight(settings, part, adapter, llama, tmp_path):
    peft_adapter(llama, tmp_path, **settings)
    other = tlu.load_adapter(tmp_path)
    for formula in (lambda: adapter - other, lambda: other - adapter):
        with pytest.raises(tlu.AdapterError, match=f"subtraction, because it has {part}"):
            formula()
    for formula in (lambda: 0.5 * other, lambda: -other):
        with pytest.raises(tlu.AdapterError, match=f"multiplied by a number, because it has {part}"):
            formula()


@pytest.mark.parametrize(
    "formula",
    [
        lambda a: 0.5 * a,
        lambda a: -a,
        lambda a: a.scaled(1),
        lambda a: sum([a]),
        lambda a: a.filter("mlp") + a.filter("q_proj"),
        lambda a: a - a.filter("mlp"),
        lambda a: a.to("cpu"),
    ],
)
def test_arithmetic_gives_new_tensors(formula, adapter):
    adapter["model.layers.0.self_attn.q_proj"].b.requires_grad_()
    fingerprint = adapter.fingerprint
    for update in formula(adapter).values():
        for tensor in update.tensors().values():
            assert not tensor.requires_grad
            tensor.zero_()
    assert adapter.fingerprint == fingerprint


def with_files(adapter, files):
    contents = {name: text if isinstance(text, str) else json.dumps(text) for name, text in files.items()}
    return replace(adapter, tokenizer_files={name: text.encode() for name, text in contents.items()})


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ({"chat_template.jinja": "A"}, {"chat_template.jinja": "B"}, "the chat template"),
        (
            {"chat_template.jinja": "A"},
            {"tokenizer_config.json": {"chat_template": "B"}},
            "the chat template",
        ),
        ({"added_tokens.json": {"<a>": 7}}, {"added_tokens.json": {"<b>": 7}}, "added_tokens.json"),
        (
            {"tokenizer.json": {"added_tokens": [1]}},
            {"tokenizer.json": {"added_tokens": []}},
            "added_tokens of",
        ),
        ({"tokenizer.model": "A"}, {"tokenizer.model": "B"}, "tokenizer.model"),
    ],
)
def test_a_sum_refuses_tokenizers_that_disagree(first, second, conflict, adapter):
    first, second = with_files(adapter, first), with_files(adapter, second)
    for formula in (lambda: first + second, lambda: second - first):
        with pytest.raises(tlu.AdapterError, match=f"tokenizers differ in {conflict}"):
            formula()
    assert (replace(first, tokenizer_files={}) + second).tokenizer_files == second.tokenizer_files


def test_a_sum_keeps_all_that_agreeing_tokenizers_say(adapter):
    first = with_files(adapter, {"tokenizer_config.json": {"eos_token": "E", "padding_side": "left"}})
    config = {"bos_token": "B", "padding_side": "right"}
    second = with_files(adapter, {"tokenizer_config.json": config, "chat_template.jinja": "T"})
    for total in (first + second, second + first):
        assert total.tokenizer_files["chat_template.jinja"] == b"T"
        fields = json.loads(total.tokenizer_files["tokenizer_config.json"])
        assert (fields["bos_token"], fields["eos_token"]) == ("B", "E")


def test_arithmetic_refuses_other_operands(adapter):
    for number in (float("nan"), float("inf")):
        with pytest.raises(ValueError, match="finite"):
            number * adapter
    for other in ("2", None, 1j, adapter):
        with pytest.raises(TypeError, match="Adapter"):
            adapter * other
    for formula in (lambda: adapter - 1, lambda: 1 + adapter, lambda: 0 - adapter):
        with pytest.raises(TypeError, match="unsupported operand"):
            formula()


def test_a_sum_sees_through_prefixes(adapter, llama, trained, assert_acts_like):
    state = {
        f"{path[6:]}.lora_{side}.weight": getattr(u, side.lower())
        for path, u in adapter.items()
        for side in "AB"
    }
    assert_acts_like(adapter.scaled(1 / 3) + tlu.load_adapter(state, lora_scaling=1), llama, trained[1])


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["lm_head"]}, {"bias": "all"}, {"trainable_token_indices": [1]}]
)
def test_replacements_neither_scale_nor_add(settings, adapter, llama, tmp_path):
    peft_adapter(llama, tmp_path, **settings)
    with pytest.raises(tlu.AdapterError, match="cannot be scaled"):
        tlu.load_adapter(tmp_path).scaled(0.5)
    with pytest.raises(tlu.AdapterError, match="cannot be added"):
        adapter + tlu.load_adapter(tmp_path)


def test_other_sums_without_meaning(adapter, llama, tmp_path):
    peft_adapter(llama, tmp_path / "dora", use_dora=True)
    peft_adapter(tiny_model(hidden_size=60), tmp_path / "wider")
    with pytest.raises(tlu.AdapterError, match="DoRA"):
        tlu.load_adapter(tmp_path / "dora") + adapter
    with pytest.raises(tlu.AdapterError, match="different base models"):
        tlu.load_adapter(tmp_path / "wider") + adapter
    with pytest.raises(ValueError, match="finite"):
        adapter.scaled(float("nan"))


def test_the_report(adapter, llama, tmp_path):
    report = repr(adapter.filter(exclude="down_proj"))
    for line in (
        r"format: +peft",
        r"modules: +18",
        r"ranks: +4",
        r"scales: +1.5",
        r"filtered out: +3 .*down_proj",
    ):
        assert re.search(line, report)
    assert "zero" not in report
    peft_adapter(llama, tmp_path, strength=0)
    assert "B is all zero (untrained?) in 21 modules" in repr(tlu.load_adapter(tmp_path))


def test_names_stay_text_in_a_notebook():
    state = {f"<script>.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    html = tlu.load_adapter(state, lora_scaling=1)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html
