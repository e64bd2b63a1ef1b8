"""`Model.to_transformers`, and `load_model` of a transformers model."""

from copy import deepcopy
from statistics import median

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.gguf_files import GGUF_FAMILIES, gguf_model, with_weights_of, write_gguf
from support.modules import assert_near, float_twin, formats, gpt2
from support.parity import (
    assert_close,
    assert_runs_packed_as,
    logits_of,
    mean_kl,
    random_ids,
    rounding_activations,
)
from support.tiny import FAMILIES, reference_logits, save_tiny, tiny_model

IDS = random_ids(20)
pytestmark = pytest.mark.filterwarnings("ignore:A quantised weight was written to")


def with_the_rest_for_release(everything, *usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.release) for name in everything]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_goes_there_and_back(family):
    original = tiny_model(family)
    expected = reference_logits(original, IDS)
    model = tlu.load_model(original)
    assert_close(logits_of(model, IDS), expected)
    converted = model.to_transformers()
    assert isinstance(converted, transformers.PreTrainedModel) and not converted.training
    assert not any(tensor.is_meta for tensor in (*converted.parameters(), *converted.buffers()))
    assert_close(reference_logits(converted, IDS), expected)


def test_a_checkpoint_generates_in_a_pipeline(folder):
    model = tlu.load_model(folder)
    pipeline = transformers.pipeline("text-generation", model.to_transformers(), tokenizer=str(folder))
    [result] = pipeline("Hello", max_new_tokens=6, do_sample=False, return_tensors=True)
    prompt = model.tokenizer.encode("Hello")
    assert result["generated_token_ids"] == [
        *prompt,
        *model.generate(prompt, max_new_tokens=6, temperature=0).token_ids,
    ]


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_write_on_one_side_never_changes_the_other(llama, quantize):
    source = deepcopy(llama)
    model = tlu.load_model(source, quantize=quantize)
    expected, first, second = logits_of(model, IDS), model.to_transformers(), model.to_transformers()
    before, returned = reference_logits(second, IDS), tlu.load_model(first)
    for parameter in (*source.parameters(), *first.parameters()):
        parameter.data += 0.1
    assert torch.equal(logits_of(model, IDS), expected) and torch.equal(logits_of(returned, IDS), expected)
    assert torch.equal(reference_logits(second, IDS), before)
    assert_close(logits_of(tlu.load_model(first), IDS), reference_logits(first, IDS), atol=0.02)


@pytest.mark.parametrize("family", with_the_rest_for_release(GGUF_FAMILIES, "llama", "phi3", "granitemoe"))
def test_a_gguf_file_stays_packed(family, tmp_path):
    original = gguf_model(family)
    model = tlu.load_model(write_gguf(original, tmp_path / "model.gguf", "Q8_0"))
    oracle, converted = with_weights_of(tmp_path / "model.gguf", original), model.to_transformers()
    assert "Q8_0" in formats(converted).values()
    expected = reference_logits(oracle, IDS)
    assert_close(reference_logits(float_twin(converted), IDS), expected)
    with rounding_activations():
        rounded = reference_logits(oracle, IDS)
    # The median, as rounding may send a token to another expert.
    ours, theirs = (
        median(map(mean_kl, each, expected)) for each in (reference_logits(converted, IDS), rounded)
    )
    assert ours < 2 * theirs
    returned = tlu.load_model(converted)
    assert torch.equal(logits_of(returned, IDS), logits_of(model, IDS))
    assert returned.tokenizer.decode(IDS) == model.tokenizer.decode(IDS)


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_fused_weights_from_quantize_module_are_split_unchanged(family):
    module = tlu.quantize_module(tiny_model(family, num_hidden_layers=1, tie_word_embeddings=True), "int4")
    model = tlu.load_model(module)
    assert "int4 + int8" in str(model)
    for name, tensor in module.state_dict().items():
        assert torch.equal(model.weights[name], tensor)
    assert_runs_packed_as(model, float_twin(module), IDS)


def test_calibrated_weights_have_gradients_and_come_back(folder):
    model = tlu.load_model(folder, quantize="int4", calibration=["The quick brown fox jumps over it. " * 4])
    converted, rows = model.to_transformers(), model.embed(IDS)[None].requires_grad_()
    outputs = [module(inputs_embeds=rows).logits for module in (converted, float_twin(converted))]
    assert_near(*outputs, 0.04)
    gradients = [torch.autograd.grad(output[0, -1, 7], rows)[0].flatten() for output in outputs]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
    assert torch.equal(logits_of(tlu.load_model(deepcopy(converted)), IDS), logits_of(model, IDS))


def test_a_float_model_is_not_copied_and_trains_as_transformers_own(llama, tmp_path):
    oracle = deepcopy(llama)
    converted = tlu.load_model(save_tiny(oracle, tmp_path / "model", dtype=torch.bfloat16)).to_transformers()
    assert set(formats(converted).values()) == {"bfloat16"}
    for module in (converted, oracle):
        module(input_ids=torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
        torch.optim.SGD(module.parameters(), lr=0.01).step()
    converted.save_pretrained(tmp_path / "tuned")
    assert_close(logits_of(tlu.load_model(tmp_path / "tuned"), IDS), reference_logits(oracle, IDS))


def test_peft_and_attach_work_on_packed_experts(tmp_path):
    converted = tlu.load_model(
        tiny_model("granitemoe", num_hidden_layers=1), quantize="int8"
    ).to_transformers()
    settings = {"target_modules": ["q_proj"], "target_parameters": EXPERTS_AND_ROUTERS}
    expected = reference_logits(peft_adapter(float_twin(converted), tmp_path, **settings), IDS)
    with tlu.attach(converted, tlu.load_adapter(tmp_path)):
        assert (reference_logits(converted, IDS) - expected).abs().median() < 0.05
    adapted = peft.PeftModel.from_pretrained(converted, tmp_path)
    assert (reference_logits(adapted, IDS) - expected).abs().median() < 0.05


def test_the_folders_adapter_and_generation_config_come_along(own_folder, llama):
    oracle = peft_adapter(llama, own_folder)
    (own_folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7, "eos_token_id": 9}')
    model = tlu.load_model(own_folder)
    converted = model.to_transformers()
    assert_close(reference_logits(converted, IDS), reference_logits(oracle, IDS))
    assert converted.generation_config.top_k == 7
    assert set(converted.generation_config.eos_token_id) == set(model.tokenizer.eos_token_ids) > {9}


def test_a_loaded_model_brings_its_tokenizer(folder, llama):
    model = tlu.load_model(transformers.AutoModelForCausalLM.from_pretrained(folder))
    options = {"max_new_tokens": 4, "temperature": 0}
    assert model.chat("Hi", **options).text == tlu.load_model(folder).chat("Hi", **options).text
    with pytest.raises(tlu.UnsupportedError, match="tokenizer"):
        tlu.load_model(llama).chat("Hi")


def test_name_or_path_leads_to_a_tokenizer_with_added_tokens(folder, tmp_path):
    converted, tokenizer = (
        tlu.load_model(folder).to_transformers(),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    tokenizer.add_tokens("<arr>")
    tokenizer.save_pretrained(tmp_path)
    converted.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    converted.name_or_path = str(tmp_path)
    assert tlu.load_model(converted).tokenizer.encode("a<arr>") == tokenizer.encode("a<arr>")


def test_a_peft_model_brings_its_adapter(tunes):
    for _, oracle in tunes[1:]:
        assert_close(logits_of(tlu.load_model(oracle), IDS), reference_logits(oracle, IDS))
    adapted = deepcopy(tunes[1][1])
    with adapted.disable_adapter(), pytest.raises(tlu.UnsupportedError, match="disabled"):
        tlu.load_model(adapted)
    merged = tlu.load_model(torch.compile(adapted.merge_and_unload()))
    assert_close(logits_of(merged, IDS), reference_logits(tunes[1][1], IDS))


def test_a_cast_model_is_saved_in_its_present_dtype(llama, tmp_path):
    source = save_tiny(deepcopy(llama), tmp_path / "narrow", dtype=torch.bfloat16)
    tlu.load_model(transformers.AutoModelForCausalLM.from_pretrained(source).float()).save(tmp_path / "wide")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide").dtype == torch.float32


def test_quantising_again_is_refused_where_it_would_undo_a_change(llama):
    converted = tlu.load_model(llama, quantize="int8").to_transformers()
    weight = converted.model.layers[1].mlp.up_proj.weight
    weight.data += 1e-5 * torch.randn(weight.shape)
    with pytest.raises(tlu.UnsupportedError, match=r"layers\.1\.mlp\.up_proj\.weight again"):
        tlu.load_model(converted, quantize="int8")
    weight.data += 0.1 * torch.randn(weight.shape)
    packed = tlu.load_model(converted, quantize="int8").weights["model.layers.1.mlp.up_proj.weight"]
    assert_near(packed, weight)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda mlp: setattr(mlp, "act_fn", torch.nn.ReLU()), r"1\.mlp\.act_fn is not the SiLU"),
        (lambda mlp: mlp.register_forward_hook(lambda _, x, y: 2 * y), r"1\.mlp has a hook"),
        (lambda mlp: mlp.register_forward_pre_hook(lambda _, x: 2 * x[0]), r"1\.mlp has a hook"),
        (lambda mlp: setattr(mlp, "forward", lambda x: x), "replaced forward"),
    ],
)
def test_an_edit_that_the_weights_do_not_show_is_refused(llama, edit, message):
    edited = deepcopy(llama)
    edit(edited.model.layers[1].mlp)
    with pytest.raises(tlu.UnsupportedError, match=message):
        tlu.load_model(edited)


def test_the_libraries_own_hooks_and_wrappers_are_no_edits(llama):
    used = deepcopy(llama)
    used(torch.tensor([IDS]), output_hidden_states=True)
    used.enable_input_require_grads()
    used.model.layers[0] = torch.compile(used.model.layers[0])
    assert_close(logits_of(tlu.load_model(used), IDS), reference_logits(llama, IDS))


def test_what_cannot_be_loaded_is_named(llama, tunes):
    for module, message in [
        (gpt2(), "gpt2"),
        (llama.model, "language-model head"),
        (torch.nn.Linear(2, 2), "quantize_module"),
        (deepcopy(llama).to("meta"), "offloaded"),
    ]:
        with pytest.raises(tlu.UnsupportedError, match=message):
            tlu.load_model(module)
    with tlu.attach(llama, tunes[1][0]), pytest.raises(tlu.UnsupportedError, match="adapter attached"):
        tlu.load_model(llama)
    with pytest.raises(ValueError, match="revision"):
        tlu.load_model(llama, revision="main")
