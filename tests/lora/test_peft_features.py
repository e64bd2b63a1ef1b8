"""Each PEFT feature, saved by PEFT, gives PEFT's logits on every path."""

import warnings
from copy import deepcopy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import EAGER, FAMILIES, WRAPPERS, reference_logits, save_tiny, tiny_model

VOCABULARY = ["embed_tokens", "lm_head"]
TEXT_ONLY = r".*(?:language|text)_model.*_proj"
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}

# By name: the family, its config, and the LoRA settings.
CASES = {
    "rslora": ("llama", {}, {"use_rslora": True}),
    "patterns": (
        "llama",
        {},
        {
            "rank_pattern": {r"layers\.1\..*_proj": 7, "q_proj": 2, "proj": 3},
            "alpha_pattern": {"v_proj": 11, "^model.layers.0.mlp.up_proj": 1},
            "use_rslora": True,
        },
    ),
    "some layers": ("llama", {}, {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    "dora": ("llama", {}, {"use_dora": True}),
    "lora bias": ("llama", {}, {"lora_bias": True}),
    "all biases": ("llama", {}, {"target_modules": ["q_proj"], "bias": "all"}),
    "own biases, dora": ("qwen2", {}, {"bias": "lora_only", "use_dora": True}),
    "saved norms": ("gemma3_text", {}, {"modules_to_save": ["norm", "input_layernorm", "k_norm"]}),
    "saved mlp": ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"], "bias": "all"}),
    "fused dora": ("phi3", {}, {"use_dora": True}),
    "fused saved": ("phi3", {}, {"target_modules": ["o_proj"], "modules_to_save": ["qkv_proj"]}),
    "scaled embedding": ("gemma2", {}, {"target_modules": ["embed_tokens", "q_proj"]}),
    "scaled embedding, dora": ("gemma2", {}, {"target_modules": VOCABULARY, "use_dora": True}),
    "scaled embedding, tokens": ("gemma3_text", {}, {"trainable_token_indices": [14, 0, 130]}),
    "tying lora": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tying saved": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, resized, embedding": ("llama", TIED, {"vocab_size": 140, "target_modules": ["embed_tokens"]}),
    "tied, resized, head": ("llama", TIED, {"vocab_size": 140, "target_modules": ["lm_head"]}),
    "shrunk": ("llama", TIED, {"vocab_size": 120}),
}
for label, tie in (("tied", TIED), ("untied", UNTIED)):
    CASES |= {
        f"{label}, {name}": ("llama", tie, settings)
        for name, settings in {
            "embedding": {"target_modules": ["embed_tokens"]},
            "head": {"target_modules": ["lm_head"]},
            "both, dora": {"target_modules": VOCABULARY, "use_dora": True},
            "saved embedding": {"modules_to_save": ["embed_tokens"]},
            "saved head": {"modules_to_save": ["lm_head"]},
            "tokens": {"trainable_token_indices": [14, 0, 130]},
            "head's tokens": {"trainable_token_indices": {"lm_head": [7, 3]}},
            "other tokens in each": {"trainable_token_indices": {"embed_tokens": [14], "lm_head": [7, 3]}},
            "resized": {"vocab_size": 140},
            "resized, both": {"vocab_size": 140, "target_modules": VOCABULARY},
            "resized, saved head": {"vocab_size": 140, "modules_to_save": ["lm_head"]},
            "resized, tokens": {"vocab_size": 140, "trainable_token_indices": {"embed_tokens": [133, 139]}},
        }.items()
    }
CASES |= {f: (f, {}, {"target_modules": TEXT_ONLY} if f in WRAPPERS else {}) for f in FAMILIES}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    family, config, settings = CASES[request.param]
    root, model = tmp_path_factory.mktemp("case"), tiny_model(family, num_hidden_layers=3, **config)
    oracle = peft_adapter(model, root / "adapter", **settings)
    ids = list(range(0, settings.get("vocab_size", 131), 7))
    with warnings.catch_warnings(action="error"):
        adapter = tlu.load_adapter(root / "adapter")
    return SimpleNamespace(
        model=model,
        checkpoint=save_tiny(model, root / "model"),
        adapter=adapter,
        vocab_size=settings.get("vocab_size"),
        ids=ids,
        logits=reference_logits(oracle, ids),
    )


def assert_equal(logits, case):
    torch.testing.assert_close(logits, case.logits, atol=1e-3, rtol=0)


def fed(model, case, adapter=None):
    """A prompt and then single tokens, since the two take different kernels."""
    session = model.session(adapter=adapter, cache_dtype=torch.float32)
    pieces = [case.ids[:-2], case.ids[-2:-1], case.ids[-1:]]
    return torch.cat([session.feed(piece, all_logits=True) for piece in pieces])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_session(case, backend):
    assert_equal(fed(tlu.load_model(case.checkpoint, backend=backend), case, case.adapter), case)


def test_merged_model_and_its_checkpoint(case, tmp_path):
    merged = tlu.load_model(case.checkpoint).merged(case.adapter)
    assert_equal(fed(merged, case), case)
    merged.save(tmp_path)
    assert_equal(
        reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **EAGER), case.ids), case
    )


def test_attach_and_remove(case):
    model = deepcopy(case.model)
    parameters, config = dict(model.named_parameters(remove_duplicate=False)), model.config.to_dict()
    before = reference_logits(model, case.ids[:9])
    with tlu.attach(model, case.adapter):
        assert_equal(reference_logits(model, case.ids), case)
    assert all(own is parameters[name] for name, own in model.named_parameters(remove_duplicate=False))
    assert model.config.to_dict() == config
    assert torch.equal(reference_logits(model, case.ids[:9]), before)


def test_merge_and_its_checkpoint(case, tmp_path):
    model = deepcopy(case.model)
    old = [(parameter, parameter.clone()) for parameter in model.parameters()]
    tlu.merge(model, case.adapter).save_pretrained(tmp_path)
    assert all(torch.equal(*pair) for pair in old)
    assert_equal(reference_logits(model, case.ids), case)
    reloaded = type(model).from_pretrained(tmp_path, **EAGER)
    assert_equal(reference_logits(reloaded, case.ids), case)


@pytest.mark.filterwarnings("ignore")
def test_peft_loads_what_we_save(case, tmp_path):
    case.adapter.save(tmp_path)
    model = deepcopy(case.model)
    if case.vocab_size:
        model.resize_token_embeddings(case.vocab_size, mean_resizing=False)
    assert_equal(reference_logits(peft.PeftModel.from_pretrained(model, tmp_path), case.ids), case)
    assert tlu.load_adapter(tmp_path).keys() == case.adapter.keys()
