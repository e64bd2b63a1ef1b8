"""Tiny models that mlx-lm has converted, against transformers and against mlx itself."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import torch_lm_utils as tlu
from support.mlx_folders import mlx_model
from support.parity import EXACT, assert_close, mean_kl, random_ids
from support.tiny import reference_logits, save_tiny
from support.tokenizers import add_tokenizer
from torch_lm_utils.models.readers.checkpoint import named_weights
from torch_lm_utils.quant.matrix import to_float32

pytestmark = pytest.mark.release

IDS = random_ids(24)
_NO_WINDOW = {"use_sliding_window": False}
# mlx-lm rounds the root of this hidden size to bfloat16.
_GEMMA3 = {"hidden_size": 256, "final_logit_softcapping": None, "sliding_window_pattern": 3}
_GEMMA4 = {"global_head_dim": 64}
_QWEN3_5 = {"full_attention_interval": 3, "attention_bias": False}
# Those that mlx-lm takes, without what it leaves out of them, and with the fields that it asks for.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "ministral3": {},
    "mistral3": {"tie_word_embeddings": False},
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW,
    "qwen3_moe": _NO_WINDOW | {"num_experts": 7},
    "qwen3_vl": {"rope_theta": 700.0, "tie_word_embeddings": False},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "gemma2": {"sliding_window": 64},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4 | {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "granite": {},
    "granitemoe": {},
    "lfm2": {"block_dim": 128, "block_multiple_of": 64},
    "lfm2_moe": {},
    "olmo3": {"rope_theta": 5e5},
    "phi3": {"sliding_window": None},
    "smollm3": _NO_WINDOW,
}


@pytest.fixture(scope="module")
def mx():
    pytest.importorskip("mlx_lm")
    import mlx.core

    mlx.core.disable_compile()
    return mlx.core


def published(model, folder, fields, dtype=torch.float32):
    """mlx-lm knows configs and tensors as their makers publish them, and not as transformers saves them."""
    add_tokenizer(save_tiny(model, folder, spelling="old", dtype=dtype))
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(fields)
    if model.config.model_type.startswith(("qwen3_5", "ministral3", "mistral3")):
        config.get("text_config", config)["rope_parameters"] = model.config.get_text_config().rope_parameters
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 280}))
    if model.config.model_type == "qwen3_5_moe":
        save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def converted(original, name, **options):
    import mlx_lm

    mlx_lm.convert(str(original), original.parent / name, **options)
    return original.parent / name


def logits(folder, backend="torch"):
    return tlu.load_model(folder, backend=backend).session(**EXACT).feed(IDS, all_logits=True)


def mlx_logits(mx, folder):
    import mlx_lm

    model = mlx_lm.load(str(folder))[0]
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array([IDS]))[0]))


@pytest.mark.parametrize("family", FAMILIES)
def test_families(mx, tmp_path, family):
    reference = mlx_model(family, **FAMILIES[family])
    original = published(reference, tmp_path / "original", FAMILIES[family])
    assert_close(logits(converted(original, "float")), reference_logits(reference, IDS))
    folder = converted(original, "4bit", quantize=True)
    assert_close(logits(folder), mlx_logits(mx, folder))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_adapter(mx, tmp_path, family):
    import mlx_lm
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    folder = published(mlx_model(family, **FAMILIES[family]), tmp_path / "base", FAMILIES[family])
    model, settings = mlx_lm.load(str(folder))[0], {"rank": 8, "dropout": 0.0, "scale": 20.0}
    model.freeze()
    linear_to_lora_layers(model, 16, settings)
    mx.random.seed(0)
    untrained = tree_flatten(model.trainable_parameters())
    factors = {name: factor + 0.005 * mx.random.normal(factor.shape) for name, factor in untrained}
    model.load_weights(list(factors.items()), strict=False)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), factors)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": settings}))
    session = tlu.load_model(folder).session(adapter=tlu.load_adapter(tmp_path), **EXACT)
    expected = torch.from_numpy(np.array(model.eval()(mx.array([IDS]))[0]))
    assert_close(session.feed(IDS, all_logits=True), expected)
    assert (expected - logits(folder)).abs().max() > 0.05


@pytest.mark.parametrize(
    "options",
    [
        {"q_bits": 4, "dtype": "bfloat16"},
        {"q_bits": 8, "dtype": "float16"},
        {"q_bits": 2, "q_group_size": 32, "dtype": "float16"},
        {"q_bits": 3, "q_group_size": 128, "dtype": "bfloat16"},
        {"q_bits": 5, "q_group_size": 32},
        {"q_bits": 6, "q_group_size": 128},
        {"quant_predicate": "mixed_3_6", "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_weights_keep_their_values(mx, tmp_path, options):
    import mlx_lm

    folder = converted(published(mlx_model(), tmp_path / "original", {}), "mlx", quantize=True, **options)
    ours = named_weights(tlu.load_model(folder)._engine.weights)
    modules = {path: own for path, own in mlx_lm.load(str(folder))[0].named_modules() if "scales" in own}
    assert len(modules) == 30
    for path, own in modules.items():
        factors = (own.scales.astype(mx.float32), own.biases.astype(mx.float32))
        expected = np.array(mx.dequantize(own.weight, *factors, own.group_size, own.bits))
        assert_close(to_float32(ours[f"{path}.weight"]), torch.from_numpy(expected), atol=1e-7)
    expected = mlx_logits(mx, folder)
    assert_close(logits(folder), expected)
    assert mean_kl(logits(folder, "native"), expected) < 2e-3


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_mxfp4(mx, tmp_path, family):
    original = published(mlx_model(family), tmp_path / "original", {})
    folder = converted(original, "mlx", quantize=True, q_mode="mxfp4")
    assert_close(logits(folder), mlx_logits(mx, folder))


@pytest.mark.usefixtures("mx")
@pytest.mark.parametrize("mode", ["nvfp4", "mxfp8"])
def test_other_modes_are_refused(tmp_path, mode):
    folder = converted(published(mlx_model(), tmp_path / "original", {}), "mlx", quantize=True, q_mode=mode)
    with pytest.raises(tlu.UnsupportedError, match=mode):
        tlu.load_model(folder)
