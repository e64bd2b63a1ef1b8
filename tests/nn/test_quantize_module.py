"""`quantize_module`, against the same module with the dequantised weights as ordinary floats."""

from copy import deepcopy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import torch_lm_utils as tlu
from support.modules import assert_near, float_twin, formats, gpt2, logits, mlp
from support.tiny import tiny_model


@pytest.mark.parametrize(
    ("quantize", "error"), [("int8", 0.01), ("int6", 0.04), ("int5", 0.07), ("int4", 0.15)]
)
def test_a_module_keeps_its_classes_and_nearly_its_results(quantize, error):
    original, x = mlp(), torch.randn(2, 3, 50)
    module = deepcopy(original)
    assert tlu.quantize_module(module, quantize) is module
    assert formats(module) == {"0.weight": quantize, "2.weight": quantize}
    assert type(module[0]) is nn.Linear and isinstance(module[0].weight, nn.Parameter)
    assert_near(module[0].weight, original[0].weight, error)
    for rows in (x, x[0], x[0, 0], x.transpose(0, 1)):
        assert_near(module(rows), float_twin(module)(rows))
    assert module(x[:0]).shape == (0, 3, 21)


def test_gpt2_stays_tied_and_its_head_keeps_8_bits():
    model = tlu.quantize_module(gpt2(), "int4")
    stored = formats(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert stored.pop("transformer.wte.weight") == "int8" and list(stored.values()) == ["int4"] * 8
    assert_near(logits(model), logits(float_twin(model)))
    with pytest.raises(IndexError):  # The padding has this row.
        model(torch.tensor([[131]]))


def test_inputs_get_the_gradients_of_the_dequantised_weights():
    model = tlu.quantize_module(gpt2(), "int4")
    rows, gradients = torch.randn(1, 9, 54, requires_grad=True), []
    for module in (model, float_twin(model)):
        loss = module(inputs_embeds=rows, labels=torch.arange(9)[None]).loss
        gradients += torch.autograd.grad(loss, rows)
    assert torch.cosine_similarity(*(gradient.flatten() for gradient in gradients), dim=0) > 0.999


def test_a_long_16_bit_batch():
    module, x = tlu.quantize_module(mlp().bfloat16(), "int8"), torch.randn(3, 200, 50).bfloat16()
    assert_near(module(x), float_twin(module)(x))


def test_a_head_is_exact_for_an_input_with_outliers():
    head, x = tlu.quantize_module(nn.Linear(32, 30_000), "int8"), torch.randn(2, 32)
    x[:, 5] = 200
    assert_near(head(x), float_twin(head)(x), 1e-4)


def test_usual_layers_never_dequantise(monkeypatch):
    model = tlu.quantize_module(gpt2(), "int8")
    attention = tlu.quantize_module(nn.MultiheadAttention(32, 4), "int8")
    monkeypatch.setattr("torch_lm_utils.quant.stack.Stack.values", None)
    queries, keys = torch.randn(2, 3, 32, requires_grad=True)
    attention(queries, keys, keys)[0].sum().backward()
    logits(model).sum().backward()
    with torch.inference_mode():
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torchs_own_transformer_and_attention(mode):
    torch.manual_seed(0)
    transformer = nn.Transformer(40, 4, 1, 1, 72, dropout=0, batch_first=True).eval()
    attention = nn.MultiheadAttention(40, 4, kdim=24, vdim=24)
    source, target, keys = torch.randn(2, 5, 40), torch.randn(2, 3, 40), torch.randn(2, 3, 24)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with mode():
        both = tlu.quantize_module(nn.ModuleList([transformer, attention]), "int8")
    twin = float_twin(both)
    assert len(formats(both)) == 14
    with mode():
        assert_near(transformer(source, target, **masks), twin[0](source, target, **masks))
        assert_near(attention(target, keys, keys)[0], twin[1](target, keys, keys)[0])


@torch.no_grad()
def test_a_padded_batch_in_an_encoder_whose_first_layer_stays_float():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(40, 4, 72, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 40), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x[1:, :3])
    tlu.quantize_module(encoder, "int8", exclude=r"layers\.0")
    assert_near(encoder(x, src_key_padding_mask=padding)[1:, :3], expected)


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "batched_mm"])
def test_experts_are_quantised_and_routers_are_not(kernel):
    model = tlu.quantize_module(tiny_model("qwen3_moe", num_hidden_layers=1), "int8")
    twin = float_twin(model)
    model.set_experts_implementation(kernel)
    names = {name.removeprefix("model.layers.0.mlp.") for name in formats(model) if ".mlp." in name}
    assert names == {"experts.gate_up_proj", "experts.down_proj"}
    x = torch.randn(1, 6, 54, requires_grad=True)
    outputs = [module.model.layers[0].mlp(x) for module in (model, twin)]
    assert_near(*outputs)
    assert_near(*(torch.autograd.grad(output.square().sum(), x)[0] for output in outputs), 0.05)


@pytest.mark.parametrize("family", ["lfm2_moe", "gemma4_text"])
def test_a_router_that_is_a_linear_layer_stays_too(family):
    sparse = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    model = tlu.quantize_module(tiny_model(family, **sparse if family == "gemma4_text" else {}), "int8")
    assert any("experts" in name for name in formats(model))
    assert not [name for name in formats(model) if ".router." in name or ".gate." in name]


def test_whisper_whose_parent_reads_weights():
    sizes = {"d_model": 24, "encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "max_source_positions": 10}
    config = transformers.WhisperConfig(**sizes, encoder_layers=1, decoder_layers=1, num_mel_bins=8)
    model = tlu.quantize_module(transformers.WhisperForConditionalGeneration(config).eval(), "int8")
    inputs = {"input_features": torch.randn(1, 8, 20), "decoder_input_ids": torch.tensor([[1, 2, 3]])}
    assert_near(model(**inputs).logits, float_twin(model)(**inputs).logits)


def test_include_and_exclude_choose_by_path():
    assert set(formats(tlu.quantize_module(gpt2(), "int8", include="mlp", exclude=[r"\.1\.", "proj"]))) == {
        "transformer.h.0.mlp.c_fc.weight"
    }
    assert "transformer.wte.weight" not in formats(tlu.quantize_module(gpt2(), "int8", exclude="wte"))
    with pytest.raises(ValueError, match="no linear layer that include and exclude choose"):
        tlu.quantize_module(gpt2(), "int8", include="q_proj")


def test_quantising_twice_changes_nothing_or_is_refused():
    module = tlu.quantize_module(mlp(), "int8", include="2")
    weight = module[2].weight
    with pytest.raises(tlu.UnsupportedError, match=r"2\.weight is already int8"):
        tlu.quantize_module(module, "int4")
    assert formats(module) == {"2.weight": "int8"}
    assert tlu.quantize_module(module, "int8")[2].weight is weight and len(formats(module)) == 2


def test_weights_on_one_memory_become_one_parameter():
    model = gpt2()
    model.load_state_dict(model.state_dict(), assign=True)
    tlu.quantize_module(model, "int8")
    assert model.lm_head.weight is model.transformer.wte.weight


def test_edits_to_mapped_weights_are_kept(tmp_path):
    module = mlp()
    tlu.save_tensors(module.state_dict(), tmp_path / "weights.safetensors")
    module.load_state_dict(dict(tlu.open_tensors(tmp_path / "weights.safetensors")), assign=True)
    module[2].bias.data += 1
    expected = module[2].bias.detach().clone()
    assert torch.equal(tlu.quantize_module(module, "int8")[2].bias, expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.weight.data.fill_(torch.nan), "cannot be quantised"),
        (lambda layer: layer.to("meta"), "meta device"),
        (lambda layer: prune.random_unstructured(layer, "weight", 0.5), "no parameter"),
        (parametrizations.weight_norm, "no parameter"),
        (lambda layer: layer.to(torch.float8_e4m3fn), "not plain floats"),
    ],
)
def test_a_refusal_names_the_layer_and_changes_nothing(spoil, message):
    module = mlp()
    spoil(module[2])
    with pytest.raises(tlu.UnsupportedError, match=f"^2.* {message}"):
        tlu.quantize_module(module, "int8")
    assert not formats(module)
    assert formats(tlu.quantize_module(module, "int8", exclude="2")) == {"0.weight": "int8"}


def test_wrong_arguments():
    for quantize in ("int3", "fp8", None):
        with pytest.raises(ValueError, match="quantize must be"):
            tlu.quantize_module(mlp(), quantize)
    with pytest.raises(TypeError, match="load_model"):
        tlu.quantize_module("gpt2", "int8")
    with pytest.raises(TypeError, match="regular expressions"):
        tlu.quantize_module(mlp(), "int8", exclude=nn.Linear)
    with pytest.raises(tlu.UnsupportedError, match="LazyLinear is lazy"):
        tlu.quantize_module(nn.LazyLinear(3), "int8")
