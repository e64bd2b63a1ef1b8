import json
import math
import pickle
import random
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, random_ids
from support.tiny import EAGER, FAMILIES, HYBRID_FAMILIES, WRAPPERS, reference_logits, save_tiny, tiny_model
from torch_lm_utils.models.blocks import Experts
from torch_lm_utils.models.readers.config_file import parse_config

DECODERS = [family for family in FAMILIES if family not in WRAPPERS]
SHARED_NAMES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "tie_word_embeddings",
]
MIXED = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
FOREIGN = {
    "attention_bias": True,
    "mlp_bias": True,
    "partial_rotary_factor": 0.5,
    "query_pre_attn_scalar": 7,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "no_rope_layer_interval": 2,
    "rope_local_base_freq": 55.0,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "max_window_layers": 1,
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}


def load_config(fields, folder):
    (folder / "config.json").write_text(json.dumps(fields))
    return AutoConfig.from_pretrained(folder)


def empty_model(fields, folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(load_config(fields, folder), **EAGER)


def assert_describes_hybrid(config, model):
    """Their configs have other names for most things, so this goes by the modules alone."""
    assert (config.vocab_size, config.hidden_size) == model.model.embed_tokens.weight.shape
    norm = model.get_submodule(config.final_norm)
    assert config.rms_norm_eps == (norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)
    for name in ("max_position_embeddings", "tie_word_embeddings"):
        assert getattr(config, name) == getattr(model.config, name)
    rotary = type(model.model.rotary_emb)(model.config)
    for index, (ours, theirs) in enumerate(zip(config.layers, model.model.layers, strict=True)):
        shapes = {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
        for block in (branch.block for branch in ours.walk()):
            linears = {
                f"{name}.weight": shape for name, shape in block.projections(config.hidden_size).items()
            }
            for name, shape in (linears | block.parameters(config.hidden_size)).items():
                assert name.startswith("experts.") or shapes.pop(block.prefix + name) == shape
            if isinstance(block, Experts):
                assert shapes[f"{block.prefix}experts.down_proj"] == (
                    block.count,
                    config.hidden_size,
                    block.width,
                )
        assert not [name for name, shape in shapes.items() if len(shape) == 2]
        if attention := getattr(theirs, "self_attn", None):
            block, kind = ours.mixer.block, model.config.layer_types[index]
            assert (block.scale, block.window) == (
                attention.scaling,
                getattr(attention, "sliding_window", None),
            )
            expected = getattr(rotary, f"{kind}_inv_freq" if hasattr(rotary, "layer_types") else "inv_freq")
            assert torch.equal(tlu.RotaryTable.from_config(config, layer=index).frequencies, expected)


def assert_describes(config, model):
    """Reads what the modules of a transformers model were really built with."""
    if config.model_type in HYBRID_FAMILIES:
        return assert_describes_hybrid(config, model)
    assert [getattr(config, name) for name in SHARED_NAMES] == [
        getattr(model.config, name) for name in SHARED_NAMES
    ]
    multiplier = getattr(model.model, "embedding_multiplier", 1)
    assert config.embedding_scale == getattr(model.model.embed_tokens, "scalar_embed_scale", multiplier)
    gemma = config.model_type.startswith("gemma")
    assert config.logit_softcap == (model.config.final_logit_softcapping if gemma else None)
    assert config.norm_offset == 1 - type(model.model.norm)(1).weight.item()
    rotary = type(model.model.rotary_emb)(model.config)
    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        ours = config.attention_layers[index]
        assert (config.head_dim, ours.scale) == (attention.head_dim, attention.scaling)
        capped = config.model_type == "gemma2"  # Gemma 3 stores the cap and never applies it.
        assert ours.softcap == (model.config.attn_logit_softcapping if capped else None)
        assert config.biased == {name[:-5] for name, _ in layer.named_parameters() if name.endswith(".bias")}
        assert bool(ours.qk_norm) == hasattr(attention, "q_norm")
        assert {
            name
            for side in config.layers[index].branches
            for name in (side.norm_before, side.norm_after)
            if name
        } == {name for name, _ in layer.named_children() if name.endswith("norm")}
        block = config.layers[index].feed_forward.block
        assert block.activation == ("gelu_tanh" if gemma else "silu")
        if experts := getattr(layer.get_submodule(block.name), "experts", None):
            router = layer.get_submodule(f"{block.name}.{block.router}")
            assert (block.count, config.hidden_size, block.width) == experts.down_proj.shape
            assert (block.chosen, block.renormalize) == (
                router.top_k,
                getattr(router, "norm_topk_prob", True),
            )
        else:
            assert block.width == layer.mlp.down_proj.in_features
        shared_window = (
            None
            if config.model_type in ("llama", "granite", "granitemoe")
            else getattr(model.config, "sliding_window", None)
        )
        assert config.windows[index] == getattr(attention, "sliding_window", shared_window)
        assert bool(config.ropes[index]) == getattr(attention, "use_rope", True)
        if config.ropes[index]:
            prefix = f"{model.config.layer_types[index]}_" if hasattr(rotary, "layer_types") else ""
            table = tlu.RotaryTable.from_config(config, layer=index)
            assert torch.equal(table.frequencies, getattr(rotary, f"{prefix}inv_freq"))
            assert table.amplitude == getattr(rotary, f"{prefix}attention_scaling")


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("fields", [{}, {"num_hidden_layers": 4, **FOREIGN}], ids=["absent", "foreign"])
def test_a_family_has_its_own_defaults_and_ignores_the_fields_of_others(family, fields, tmp_path):
    fields = {"model_type": family, **fields}
    if family == "ministral":  # transformers' model fails on its config's own default.
        fields["head_dim"] = 128
    if family == "lfm2_moe":  # It has no default.
        fields["layer_types"] = ["conv", "full_attention"] * (fields.get("num_hidden_layers", 32) // 2)
    if family == "ministral3":  # Its rope is scaled, which transformers cannot combine with this.
        fields.pop("partial_rotary_factor", None)
    assert_describes(parse_config(fields), empty_model(fields, tmp_path))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"num_key_value_heads": None, "head_dim": None, "rope_scaling": None}),
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_theta": 60.0}}),
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_theta": 60.0}, "rope_scaling": YARN}),
        ("llama", {"rope_parameters": {**YARN, "rope_theta": 60.0}, "rope_scaling": {}}),
        ("llama", {"rope_scaling": {**YARN, "type": "linear"}}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": MIXED, "head_dim": 64}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 3, "layer_types": MIXED}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0, "sliding_window": None}),
        ("qwen3", {"num_attention_heads": 16, "num_key_value_heads": None}),
        ("qwen3_moe", {"num_local_experts": 12, "decoder_sparse_step": 2, "norm_topk_prob": True}),
        ("qwen3_moe", {"num_experts": 0}),
        ("olmo3", {"rope_theta": 70.0, "rope_scaling": YARN, "layer_types": MIXED}),
        ("gemma2", {"layer_types": MIXED, "hidden_act": "gelu", "attn_logit_softcapping": None}),
        ("gemma3_text", {"layer_types": MIXED, "sliding_window_pattern": 2}),
        ("phi3", {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.25}}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 6}),
    ],
)
def test_fields_take_precedence_as_in_transformers(family, fields, tmp_path):
    fields = {"model_type": family, "num_hidden_layers": 4, **fields}
    assert_describes(parse_config(fields), empty_model(fields, tmp_path))


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    """A tiny model, and its `config.json` in the new and the old spelling."""
    model = tiny_model(request.param)
    folders = [save_tiny(model, tmp_path_factory.mktemp(name), spelling=name) for name in ("new", "old")]
    return model, *(json.loads((folder / "config.json").read_text()) for folder in folders)


def test_both_spellings_give_one_config(saved, tmp_path):
    _, new, old = saved
    assert "rope_parameters" in new.get("text_config", new)
    assert "rope_parameters" not in old.get("text_config", old) or old["model_type"].startswith(
        ("gemma4", "lfm3")
    )
    config = parse_config(old)
    assert config == parse_config(new) == pickle.loads(pickle.dumps(config))
    assert config.layers == parse_config(config.fields).layers
    if config.model_type != "qwen3_vl_text":  # Its fields are those of the qwen3 that does the same.
        assert config == parse_config(config.fields)
    assert_describes(config, empty_model(config.fields, tmp_path))


def test_fields_describe_a_text_model_with_the_same_logits(saved, tmp_path):
    model, new, _ = saved
    text = AutoModelForCausalLM.from_config(
        load_config(parse_config(new).fields, tmp_path),
        **EAGER,
    )
    text.model.load_state_dict(model.get_decoder().state_dict())
    if not text.config.tie_word_embeddings:
        text.lm_head.load_state_dict(model.lm_head.state_dict())
    assert text.config.architectures == [type(text).__name__]
    ids = list(range(3, 40))
    torch.testing.assert_close(reference_logits(text.eval(), ids), reference_logits(model, ids))


@pytest.mark.parametrize("family", WRAPPERS)
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [{}, {"tie_word_embeddings": False}, {"tie_word_embeddings": True}])
def test_a_wrapper_owns_the_head_and_the_special_tokens(family, inner, outer, tmp_path):
    text = {"num_hidden_layers": 2, "tie_word_embeddings": inner}
    fields = {"model_type": family, "eos_token_id": [1, 106], "text_config": text, **outer}
    config, expected = parse_config(fields), load_config(fields, tmp_path)
    assert config.model_type == expected.text_config.model_type
    assert config.rms_norm_eps == getattr(
        expected.text_config, "norm_eps" if "lfm" in family else "rms_norm_eps"
    )
    assert config.tie_word_embeddings == expected.tie_word_embeddings
    assert config.placeholder_id == expected.image_token_id
    assert config.fields["eos_token_id"] == [1, 106]


@pytest.mark.parametrize("name", ["silu", "swish", "gelu_pytorch_tanh", "gelu_new"])
def test_an_activation_is_known_by_any_of_its_names(name):
    x = torch.linspace(-4, 4, 50)
    ours = {"silu": torch.nn.SiLU(), "gelu_tanh": torch.nn.GELU("tanh")}
    activation = (
        parse_config({"model_type": "llama", "hidden_act": name}).layers[0].feed_forward.block.activation
    )
    torch.testing.assert_close(ours[activation](x), ACT2FN[name](x))


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3"])
def test_flat_rope_parameters_reach_the_full_layers_here_and_in_a_saved_config(family, tmp_path):
    fields = {"model_type": family, "num_hidden_layers": 4, "layer_types": MIXED}
    config = parse_config(fields | {"rope_parameters": YARN | {"rope_theta": 70.0}})
    assert_describes(config, empty_model(fields | {"rope_scaling": YARN, "rope_theta": 70.0}, tmp_path))
    assert_describes(config, empty_model(config.fields, tmp_path))


def test_lfm3s_partial_rope_is_saved_so_that_transformers_applies_it(tmp_path):
    full = {"rope_type": "default", "rope_theta": 70.0, "partial_rotary_factor": 0.5}
    ropes = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    config = parse_config({"model_type": "lfm3", "num_hidden_layers": 4, "rope_parameters": ropes})
    assert tlu.RotaryTable.from_config(config, layer=2).frequencies.count_nonzero() == 32
    assert_describes(config, empty_model(config.fields, tmp_path))


@pytest.mark.parametrize(("declared", "factor", "length"), [(64, 2, 128), (200, 2, 200), (64, 1e9, 2**24)])
def test_yarn_extends_the_length(declared, factor, length):
    scaling = YARN | {"factor": factor}
    config = parse_config(
        {"model_type": "qwen2", "max_position_embeddings": declared, "rope_scaling": scaling}
    )
    assert (config.max_position_embeddings, config.max_length) == (declared, length)


def test_a_model_with_yarn_added_runs_past_its_declared_length(tmp_path):
    reference = tiny_model("qwen2", max_position_embeddings=64, rope_parameters=YARN | {"rope_theta": 500.0})
    session, ids = tlu.load_model(save_tiny(reference, tmp_path)).session(**EXACT), random_ids(128)
    assert_close(session.feed(ids, all_logits=True), reference_logits(reference, ids))
    with pytest.raises(tlu.ContextOverflowError):
        session.feed([5])


def test_the_result_shares_nothing_with_the_fields():
    fields = {"model_type": "llama", "rope_scaling": dict(YARN)}
    config = parse_config(fields)
    assert fields["rope_scaling"] == YARN
    fields["rope_scaling"]["factor"] = 9
    assert config.ropes[0].scaling["factor"] == config.fields["rope_scaling"]["factor"] == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mixtral"}, "model_type is 'mixtral'.* llama, mistral"),
        ({"model_type": "idefics3", "text_config": {"model_type": "opt", "a": 1}}, "text_config.model_type"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "hidden_activation"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_parameters.rope_type"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_scaling.type"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ({"rope_scaling": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.1}, "partial_rotary_factor.* odd"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, r"layer_types\[0\]"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.quant_method is 'gptq'"),
        ({"model_type": "gemma3", "quantization_config": {"quant_method": "awq"}}, "quantization.*'awq'"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config .*load_in_4bit.*quantize="),
        ({"quantization": {"bits": 4, "mode": "mxfp8"}}, "quantization.mode is .mxfp8"),
    ],
)
def test_an_unsupported_field_is_named(fields, message):
    with pytest.raises(tlu.UnsupportedError, match=f"^here/config.json: {message}"):
        parse_config({"model_type": "llama", **fields}, "here/config.json")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": None, "peft_type": "LORA"}, "adapter"),
        ({"model_type": "idefics3"}, "text_config is missing"),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 0}}, "text_config.hidden_size is 0"),
        ({"hidden_size": "4096"}, "hidden_size is '4096'"),
        ({"hidden_size": 96}, "hidden_size is 96.* even head size"),
        ({"num_hidden_layers": True}, "num_hidden_layers is True"),
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5.* divisor"),
        ({"head_dim": 63}, "head_dim is 63.* even"),
        ({"model_type": "qwen3", "head_dim": None}, "head_dim is missing or null"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps is nan"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"rope_theta": 1}, "rope_theta is 1.* greater than 1"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling.low_freq_factor is missing"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "gemma3_text", "sliding_window": None}, "sliding_window is missing"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 0}, "sliding_window_pattern is 0"),
        ({"model_type": "gemma2", "layer_types": MIXED}, "layer_types .* a list of 26 values"),
        ({"model_type": "qwen2", "layer_types": MIXED * 8}, "use_sliding_window is False"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers .* a list of 36 values"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "num_experts_per_tok is 9.* limit of 8"),
        ({"model_type": "granitemoe", "num_local_experts": 1025}, "num_local_experts is 1025"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "1"}, "mlp_only_layers is '1'"),
        ({"model_type": "phi3", "partial_rotary_factor": 1.5}, "partial_rotary_factor is 1.5"),
    ],
)
def test_an_impossible_field_is_named(fields, message):
    with pytest.raises(tlu.FormatError, match=f"^here/config.json.* {message}"):
        parse_config({"model_type": "llama", **fields}, "here/config.json")


def test_a_config_is_an_object():
    with pytest.raises(tlu.FormatError, match="JSON object, not list"):
        parse_config([])


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("num_hidden_layers", 1024),
        ("num_attention_heads", 1024),
        ("head_dim", 1024),
        ("hidden_size", 65536),
        ("intermediate_size", 262144),
        ("vocab_size", 4194304),
        ("max_position_embeddings", 16777216),
    ],
)
def test_limits(name, limit):
    fields = {"model_type": "smollm3", "head_dim": 64}
    assert getattr(parse_config({**fields, name: limit}), name) == limit
    for value in (limit + 1, 10**30):
        with pytest.raises(tlu.FormatError, match=f"{name} is {value}.* limit of {limit:,}"):
            parse_config({**fields, name: value})


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


def test_a_mutated_config_gives_our_error_or_a_decoder_that_can_run(saved):
    rng = random.Random(0)
    scalings = [
        YARN | {"mscale": 1, "mscale_all_dim": 2, "beta_fast": 8, "beta_slow": 2, "attention_factor": 2},
        YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4},
        YARN | {"rope_type": "longrope", "short_factor": [1.5] * 10},
        YARN | {"rope_type": "dynamic"},
    ]
    junk = [
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        3,
        0.5,
        1 + 1e-15,
        1e-20,
        1e20,
        1e308,
        10**400,
        math.nan,
        math.inf,
    ]
    junk += ["", "yarn", "gemma3", "phi3", [], [[]], [1, 0, 1, 0], MIXED, {}, {"type": []}, *scalings]
    accepted = 0
    for _ in range(400):
        fields = deepcopy(rng.choice(saved[1:]))
        if rng.random() < 0.5:
            fields.get("text_config", fields)["rope_scaling"] = deepcopy(rng.choice(scalings))
        for _ in range(rng.randint(1, 3)):
            owner = rng.choice(list(containers(fields)))
            key = rng.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
            if rng.random() < 0.2:
                del owner[key]
            else:
                owner[key] = deepcopy(rng.choice(junk))
        try:
            config = parse_config(fields)
        except (tlu.FormatError, tlu.UnsupportedError) as error:
            assert str(error).startswith("config.json: ") and len(str(error)) < 600
            continue
        accepted += 1
        assert len(config.ropes) == len(config.windows) == config.num_hidden_layers
        for rope in set(config.ropes) - {None}:
            table = tlu.RotaryTable.from_config(config, layer=config.ropes.index(rope))
            assert table.lookup(config.max_length - 1, 1).isfinite().all()
    assert 30 < accepted < 360
