"""One adapter in each foreign layout, and the files that we write."""

import random
import re
import sys
import warnings

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from ai_edge_litert import schema_py_generated as tflite
from safetensors.torch import save_file

import torch_lm_utils as tlu
from support import adapters
from support.adapters import ATTENTION, peft_adapter
from support.gguf_files import GGUF_FAMILIES, gguf_fields, gguf_model, gguf_tensors, write_gguf
from support.mlx_folders import mlx_model, write_mlx_adapter
from support.stored import files_limited_to
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils.lora.litert_names import input_name, parse_input_name
from torch_lm_utils.lora.loading import describe_adapter
from torch_lm_utils.storage.sources.source import Source


@pytest.fixture(scope="module")
def attention(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    return folder, peft_adapter(llama, folder, target_modules=ATTENTION)


@pytest.mark.parametrize("dora", [False, True])
def test_mlx(dora, llama, tmp_path, assert_acts_like):
    adapted = peft_adapter(llama, tmp_path, use_dora=dora)
    folder = adapters.save_mlx(adapted, tmp_path / "mlx")
    assert_acts_like(tlu.load_adapter(folder), llama, adapted)
    (folder / "adapter_config.json").unlink()
    with pytest.raises(tlu.AdapterError, match="lora_scaling="):
        tlu.load_adapter(folder)
    assert_acts_like(tlu.load_adapter(folder, lora_scaling=1.5), llama, adapted)


def test_mlx_with_a_scale_of_zero(llama, trained, tmp_path, assert_acts_like):
    folder = adapters.save_mlx(trained[1], tmp_path / "mlx")
    (folder / "adapter_config.json").write_text('{"lora_parameters": {"scale": 0.0}}')
    with pytest.raises(tlu.AdapterError, match=r"would do nothing.*lora_scaling="):
        tlu.load_adapter(folder)
    assert_acts_like(tlu.load_adapter(folder, lora_scaling=1.5), llama, trained[1])


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "lfm2_moe", "qwen3_5_moe", "gemma4_text"])
def test_mlx_s_default_adapter_on_a_mixture_of_experts(family, tmp_path, assert_acts_like):
    model, ids = mlx_model(family), list(range(0, 131, 7))
    expected = write_mlx_adapter(model, tmp_path / "mlx")
    adapter = tlu.load_adapter(tmp_path / "mlx")
    assert_acts_like(adapter, model, expected, atol=1e-3)
    base = tlu.load_model(save_tiny(model, tmp_path / "base"))
    logits = base.session(adapter=adapter, cache_dtype=torch.float32).feed(ids, all_logits=True)
    torch.testing.assert_close(logits, reference_logits(expected, ids), atol=1e-3, rtol=0)
    adapter.save(tmp_path / "peft", config=tmp_path / "base")
    in_peft = peft.PeftModel.from_pretrained(model, tmp_path / "peft")
    torch.testing.assert_close(reference_logits(in_peft, ids), logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(8, 4), (0, 2, 4), (1025, 1, 1)])
def test_mlx_s_experts_have_to_be_stacked(shape):
    state = {"model.layers.0.mlp.switch_mlp.up_proj.lora_a": torch.ones(shape)}
    with pytest.raises(tlu.AdapterError, match=r"cannot be applied:\s+.*up_proj\.lora_a"):
        tlu.load_adapter(state, lora_scaling=1)


@pytest.mark.parametrize("tied", [False, True])
def test_mlx_on_an_embedding_reaches_a_tied_head(tied, tmp_path, assert_acts_like):
    model = tiny_model(tie_word_embeddings=tied)
    adapted = peft_adapter(model, tmp_path, target_modules=["embed_tokens"], ensure_weight_tying=tied)
    layer = adapted.get_input_embeddings()
    a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    state = {"model.embed_tokens.lora_a": a.T, "model.embed_tokens.lora_b": b.T}
    assert_acts_like(tlu.load_adapter(state, lora_scaling=1.5, config=model.config), model, adapted)
    with pytest.raises(tlu.AdapterError, match="config="):
        tlu.load_adapter(state, lora_scaling=1.5)


@pytest.mark.parametrize(("family", "dora"), [("llama", False), ("llama", True), ("qwen2", False)])
def test_torchtune(family, dora, tmp_path, assert_acts_like):
    model = tiny_model(family, tie_word_embeddings=False)
    adapted = peft_adapter(model, tmp_path, use_dora=dora, target_modules=r".*(_proj|lm_head)")
    (tmp_path / "adapter_config.json").unlink()
    file = adapters.save_torchtune(adapted, tmp_path / "adapter_model.pt")
    assert_acts_like(tlu.load_adapter(file, lora_scaling=1.5, config=model.config), model, adapted)
    with pytest.raises(tlu.AdapterError, match="lora_scaling="):
        tlu.load_adapter(file, config=model.config)
    with pytest.raises(tlu.AdapterError, match="config="):
        tlu.load_adapter(file, lora_scaling=1.5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("original", ["adapter_model.pt", "adapter_10.pt"])
@pytest.mark.parametrize(("family", "dora"), [("llama", True), ("qwen2", False), ("qwen3", True)])
def test_torchtune_s_own_file_is_read_and_not_its_copy(family, dora, original, tmp_path, assert_acts_like):
    model = tiny_model(family, num_hidden_layers=2)
    adapted = peft_adapter(model, tmp_path, use_dora=dora)
    folder = adapters.save_torchtune_folder(adapted, tmp_path / "epoch_0", original=original)
    (folder / "adapter_9.pt").write_bytes(b"an earlier epoch")
    assert_acts_like(tlu.load_adapter(folder, config=model.config), model, adapted)
    model.config.save_pretrained(folder)
    for name in ("", "adapter_model.safetensors", original):
        assert_acts_like(tlu.load_adapter(folder / name), model, adapted)
    assert_acts_like(tlu.load_adapter(folder / original, lora_scaling=3).scaled(0.5), model, adapted)


def test_torchtune_s_copy_is_no_last_resort(llama, trained, tmp_path, assert_acts_like):
    folder = adapters.save_torchtune_folder(trained[1], tmp_path / "epoch_0")
    with pytest.raises(tlu.AdapterError, match="config="):
        tlu.load_adapter(folder)
    with pytest.raises(tlu.UnsupportedError, match="order of q and k rows"):
        tlu.load_adapter(folder, config=llama.config.to_dict() | {"model_type": "olmo3"})
    assert len(tlu.load_adapter(folder, exclude="[qk]_proj")) == 15


@pytest.mark.parametrize(("family", "dora"), [("llama", False), ("llama", True), ("qwen2", False)])
def test_torchtune_s_copy_alone_is_read_only_where_it_is_right(family, dora, tmp_path, assert_acts_like):
    model = tiny_model(family, num_hidden_layers=1)
    adapted = peft_adapter(model, tmp_path, use_dora=dora)
    folder = adapters.save_torchtune_folder(adapted, tmp_path / "epoch_0")
    model.config.save_pretrained(folder)
    (folder / "adapter_model.pt").unlink()
    if family == "llama" and not dora:
        assert_acts_like(tlu.load_adapter(folder), model, adapted)
    else:
        with pytest.raises(tlu.AdapterError, match="use_dora" if dora else "q_proj: torchtune's PEFT copy"):
            tlu.load_adapter(folder)


def test_a_later_save_wins_over_torchtune_s_file(llama, trained, tmp_path, assert_acts_like):
    folder = adapters.save_torchtune_folder(peft_adapter(llama, tmp_path, seed=1), tmp_path / "epoch_0")
    tlu.load_adapter(trained[0]).save(folder, overwrite=True)
    assert_acts_like(tlu.load_adapter(folder, config=llama.config), llama, trained[1])


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3"])
@pytest.mark.parametrize("alpha", [None, 0])
def test_gguf(family, alpha, tmp_path, assert_acts_like):
    model = tiny_model(family)
    adapted = peft_adapter(model, tmp_path)
    file = adapters.save_gguf(adapted, tmp_path / "no-suffix", alpha=alpha)
    assert_acts_like(
        tlu.load_adapter(file, config=model.config if family == "llama" else None), model, adapted
    )


def test_gguf_without_an_alpha_takes_a_scale(llama, trained, tmp_path, assert_acts_like):
    file = adapters.save_gguf(trained[1], tmp_path / "a.gguf", alpha=0)
    assert_acts_like(
        tlu.load_adapter(file, config=llama.config, lora_scaling=4).scaled(0.25), llama, trained[1]
    )


def test_gguf_in_float16(llama, trained, tmp_path, assert_acts_like):
    adapters.save_gguf(trained[1], tmp_path / "a.gguf", dtype=np.float16)
    assert_acts_like(tlu.load_adapter(tmp_path, config=llama.config), llama, trained[1], atol=2e-2)


def test_gguf_asks_for_head_counts_only_when_it_needs_them(trained, tmp_path):
    file = adapters.save_gguf(trained[1], tmp_path / "a.gguf")
    with pytest.raises(tlu.AdapterError, match="config="):
        tlu.load_adapter(file)
    with pytest.raises(tlu.AdapterError, match="not 7 heads"):
        tlu.load_adapter(file, config={"num_attention_heads": 7})
    assert len(tlu.load_adapter(file, include="mlp")) == 9
    assert describe_adapter(Source(file)).facts["scales"] == "1.5"


def test_every_kind_of_config(llama, trained, tmp_path, assert_acts_like):
    file, folder = adapters.save_gguf(trained[1], tmp_path / "a.gguf"), save_tiny(llama, tmp_path / "model")
    fields = llama.config.to_dict()
    for config in (
        fields,
        {"text_config": fields},
        str(folder),
        folder / "config.json",
        tlu.load_model(folder).config,
    ):
        assert_acts_like(tlu.load_adapter(file, config=config), llama, trained[1])


def test_a_config_that_cannot_be_read_is_an_error_even_where_it_is_not_needed(trained, tmp_path):
    adapter = tlu.load_adapter(trained[0])
    for config, error in (
        (tmp_path / "missing", FileNotFoundError),
        (trained[0], FileNotFoundError),
        (trained[0] / "adapter_config.json", tlu.AdapterError),
        ({}, tlu.AdapterError),
        (3, TypeError),
    ):
        with pytest.raises(error, match=r"missing|config="):
            tlu.load_adapter(trained[0], config=config)
        with pytest.raises(error, match=r"missing|config="):
            adapter.save(tmp_path / "copy", config=config)
    assert not (tmp_path / "copy").exists()


def test_a_sparse_config_takes_its_family_s_defaults(tmp_path):
    """As Gemma 3's does. That the model is quantised means nothing to an adapter."""
    text = {"model_type": "gemma3_text", "hidden_size": 16, "num_hidden_layers": 1}
    fields = {"model_type": "gemma3", "text_config": text, "quantization_config": {"quant_method": "awq"}}
    full = transformers.Gemma3Config(text_config=dict(text)).text_config
    queries, keys = (heads * full.head_dim for heads in (full.num_attention_heads, full.num_key_value_heads))
    state = {"query_w_prime_left_0": torch.ones(2, 16), "query_w_prime_right_0": torch.ones(2, queries)}
    tlu.load_adapter(state).save(tmp_path / "a.tflite", "litert", fields)
    assert tlu.load_adapter(tmp_path / "a.tflite")["model.layers.0.self_attn.k_proj"].shape == (keys, 16)
    tlu.load_adapter(state).save(tmp_path / "a.gguf", "gguf", fields)
    header = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert header["gemma3.attention.head_count_kv"].contents() == full.num_key_value_heads


def test_the_config_of_a_family_that_cannot_be_run(llama, trained, tmp_path, assert_acts_like):
    fields = llama.config.to_dict() | {"model_type": "gemma"}
    tlu.load_adapter(trained[0]).save(tmp_path / "a.gguf", "gguf", fields)
    assert_acts_like(tlu.load_adapter(tmp_path / "a.gguf"), llama, trained[1])


@pytest.mark.parametrize("family", ["torch", "mediapipe", "dotted", "converter"])
def test_litert_in_every_container(family, llama, attention, tmp_path, assert_acts_like):
    tensors = adapters.litert_tensors(attention[1], family)
    save_file(tensors, tmp_path / "a.safetensors")
    for source in (
        tensors,
        tmp_path / "a.safetensors",
        adapters.save_tflite(tensors, tmp_path / "inline.bin"),
        adapters.save_tflite(tensors, tmp_path / "unmarked.tflite", identifier=None),
        adapters.save_tflite(tensors, tmp_path / "offsets.tflite", inline=False),
    ):
        assert_acts_like(tlu.load_adapter(source), llama, attention[1])
    halves = {name: tensor.half() for name, tensor in tensors.items()}
    file = adapters.save_tflite(halves, tmp_path / "half.tflite", inline=False)
    assert_acts_like(tlu.load_adapter(file), llama, attention[1], atol=2e-2)


def test_base_models_are_told_from_adapters(attention, tmp_path):
    tensors = adapters.litert_tensors(attention[1], "mediapipe")
    file = adapters.save_tflite(tensors, tmp_path / "base.tflite", signature=True)
    with pytest.raises(tlu.AdapterError, match="base model with no adapter weights"):
        tlu.load_adapter(file)
    assert describe_adapter(Source(file)).facts["decode"] == "24 LoRA inputs of rank 4, in 3 layers"
    with pytest.raises(tlu.AdapterError, match="is a model, not an adapter"):
        tlu.load_adapter(adapters.save_gguf(attention[1], tmp_path / "base.gguf", kind="model"))


@pytest.mark.parametrize(
    ("name", "accepted"),
    [
        ("query_w_prime_left_0", True),
        ("post_w_prime_right_034", True),
        ("lora_atten_o_b_prime_weight_12", True),
        ("query_w_prime_left_", False),
        ("query_w_prime_left_0\n", False),
        ("query_w_prime_left_\N{ARABIC-INDIC DIGIT ONE}", False),
        ("Query_w_prime_left_0", False),
        ("decode_query_w_prime_left_0", False),
        ("lora_atten_x_a_prime_weight_0", False),
        ("transformer.layer_0.attn.q.w_prime_left", False),
        ("", False),
    ],
)
def test_input_name_rule(name, accepted):
    assert tlu.is_lora_input_name(name) is accepted


def test_input_names_both_ways():
    assert input_name(3, "o_proj", "a") == "lora_atten_o_a_prime_weight_3"
    assert parse_input_name("post_w_prime_right_3") == ("model.layers.3.self_attn.o_proj", "a")


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "granite", "ministral", "ministral3", "olmo3"])
def test_written_gguf_is_the_converter_s(family, tmp_path):
    sizes = {
        "vocab_size": 20,
        "hidden_size": 18,
        "intermediate_size": 10,
        "num_hidden_layers": 2,
        "head_dim": 4,
    }
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    theirs = gguf.GGUFReader(adapters.save_gguf(peft_adapter(model, tmp_path), tmp_path / "theirs.gguf"))
    tlu.load_adapter(tmp_path).save(tmp_path / "ours.gguf", "gguf", model.config)
    ours = gguf.GGUFReader(tmp_path / "ours.gguf")
    assert {t.name: t.data.tolist() for t in ours.tensors} == {
        t.name: t.data.tolist() for t in theirs.tensors
    }
    for name in theirs.fields.keys() - {"GGUF.kv_count"}:
        assert ours.fields[name].contents() == theirs.fields[name].contents()


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_written_gguf_turns_the_base_model_s_file_into_the_tuned_one_s(family, tmp_path):
    model, no_place = gguf_model(family), r"visual|per_layer_model"
    linears = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [path for path in linears if ".layers." in path and not re.search(no_place, path)]
    parameters = adapters.EXPERTS_AND_ROUTERS if "moe" in family else None
    tuned = peft_adapter(
        model, tmp_path, target_modules=targets, target_parameters=parameters
    ).merge_and_unload()
    adapter = tlu.load_adapter(tmp_path)
    older_file = write_gguf(model, tmp_path / "base.gguf") if family == "qwen3_5_text" else None
    adapter.save(tmp_path / "a.gguf", "gguf", older_file or model.config)

    file, tensors = gguf.GGUFReader(tmp_path / "a.gguf"), gguf_tensors(model)
    assert file.fields["general.architecture"].contents() == gguf_fields(model)["general.architecture"]
    factors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
    for name in {name.rpartition(".")[0] for name in factors}:
        a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
        tensors[name] = tensors[name] + file.fields["adapter.lora.alpha"].contents() / a.shape[-2] * b @ a
    torch.testing.assert_close(tensors, gguf_tensors(tuned))

    again = tlu.load_adapter(tmp_path / "a.gguf", config=model.config)
    torch.testing.assert_close(tlu.merge(model, again).state_dict(), tuned.state_dict())


@pytest.mark.parametrize("targets", [["in_proj_z", "in_proj_b"], "all-linear"])
def test_gguf_fuses_a_delta_rule_s_projections_as_the_converter_does(targets, tmp_path, assert_acts_like):
    model = gguf_model("qwen3_5_text")
    adapted, file = peft_adapter(model, tmp_path, target_modules=targets), tmp_path / "a.gguf"
    tlu.load_adapter(tmp_path).save(file, "gguf", model.config)
    written, stored = gguf.GGUFReader(file), gguf_tensors(model)
    factors = {tensor.name: torch.tensor(tensor.data) for tensor in written.tensors}
    assert_acts_like(tlu.load_adapter(file, config=model.config), model, adapted, atol=1e-3)
    with pytest.raises(tlu.AdapterError, match=r"attn_qkv_gate.*config="):
        tlu.load_adapter(file)

    tuned = gguf_tensors(adapted.merge_and_unload())
    for whole, parts in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    ):
        a, b = (factors[f"blk.0.{whole}.weight.lora_{side}"] for side in "ab")
        changes = [tuned[f"blk.0.{part}.weight"] - stored[f"blk.0.{part}.weight"] for part in parts]
        torch.testing.assert_close(
            written.fields["adapter.lora.alpha"].contents() / len(a) * b @ a, torch.cat(changes)
        )


def test_gguf_refuses_what_llama_cpp_would_leave_out(tmp_path):
    model = gguf_model("gemma4_text")
    adapter = tlu.load_adapter(peft_adapter(model, tmp_path))
    with pytest.raises(
        tlu.AdapterError, match=r"llama\.cpp does not apply.*exclude='per_layer_model_projection'"
    ):
        adapter.save(tmp_path / "a.gguf", "gguf")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.posix
@pytest.mark.parametrize("format", ["gguf", "litert", "peft"])
def test_a_full_disk_is_an_error_and_keeps_the_old_save(format, llama, attention, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    adapter = tlu.load_adapter(attention[0])
    adapter.save(tmp_path / "saved", format, llama.config)
    old = contents()
    size = max(map(len, old.values()))
    for room in (0, 100, size // 2, size - 1000, size - 100, size - 1):
        with pytest.raises(OSError, match="too large"), files_limited_to(room):
            adapter.scaled(2).save(tmp_path / "saved", format, llama.config)
        assert contents() == old


@pytest.mark.parametrize("format", ["gguf", "litert", "peft"])
def test_factors_that_require_gradients_are_saved(format, llama, attention, tmp_path, assert_acts_like):
    adapter = tlu.load_adapter(attention[0])
    for update in adapter.values():
        update.a.requires_grad_()
        update.b.requires_grad_()
    adapter.save(tmp_path / "saved", format, llama.config)
    assert_acts_like(tlu.load_adapter(tmp_path / "saved"), llama, attention[1])


def test_written_litert_serves_both_runtimes(attention, tmp_path):
    tlu.load_adapter(attention[0]).save(tmp_path / "a.tflite", "litert")
    data, expected = (tmp_path / "a.tflite").read_bytes(), adapters.litert_tensors(attention[1], "torch")
    model = tflite.Model.GetRootAs(data)
    assert data[4:8] == b"TFL3" and len(data) >= 2**20 and len(data) % 2**16 == 0
    assert (model.Metadata(0).Name(), model.Metadata(0).Buffer()) == (b"lora_rank", 16)
    assert model.Subgraphs(0).TensorsLength() == len(expected)
    for tensor in map(model.Subgraphs(0).Tensors, range(len(expected))):
        buffer, values = model.Buffers(tensor.Buffer()), expected[tensor.Name().decode()]
        values = torch.nn.functional.pad(values, (0, 12) if b"_a_" in tensor.Name() else (0, 0, 0, 12))
        assert tuple(tensor.ShapeAsNumpy()) == values.shape
        assert buffer.DataAsNumpy().tobytes() == values.numpy().tobytes()
        assert data[buffer.Offset() :][: buffer.Size()] == values.numpy().tobytes()


@pytest.mark.parametrize(
    ("rank", "stated", "written"), [(16, None, 16), (17, None, 32), (4, 32, 32), (33, 40, 40)]
)
def test_litert_s_rank_is_one_that_the_runtime_takes(
    rank, stated, written, llama, tmp_path, assert_acts_like
):
    adapted = peft_adapter(llama, tmp_path, r=rank, target_modules=ATTENTION)
    config = llama.config.to_dict() | {"lora_rank": stated}
    tlu.load_adapter(tmp_path).save(tmp_path / "a.tflite", "litert", config)
    assert tflite.Model.GetRootAs((tmp_path / "a.tflite").read_bytes()).Metadata(0).Buffer() == written
    again = tlu.load_adapter(tmp_path / "a.tflite")
    assert {update.rank for update in again.values()} == {written}
    assert_acts_like(again, llama, adapted)


def test_a_rank_that_litert_lm_does_not_take_is_refused(llama, tmp_path):
    peft_adapter(llama, tmp_path, r=33, target_modules=ATTENTION)
    with pytest.raises(tlu.AdapterError, match=r"rank 33.*at most 32"):
        tlu.load_adapter(tmp_path).save(tmp_path / "a.tflite", "litert")


@pytest.mark.parametrize("format", ["gguf", "litert"])
def test_mixed_ranks_and_missing_modules_round_trip(format, llama, tmp_path, assert_acts_like):
    settings = {"rank_pattern": {"o_proj": 7}, "alpha_pattern": {"k_proj": 1}, "layers_to_transform": [0, 1]}
    adapted = peft_adapter(llama, tmp_path, target_modules=["k_proj", "o_proj"], **settings)
    with pytest.raises(tlu.AdapterError, match="config="):
        tlu.load_adapter(tmp_path).save(tmp_path / "file", format)
    tlu.load_adapter(tmp_path).save(tmp_path / "file", format, llama.config)
    assert_acts_like(tlu.load_adapter(tmp_path / "file"), llama, adapted)


@pytest.mark.parametrize("format", ["gguf", "litert"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "LoRA bias"),
        ({"modules_to_save": ["norm"]}, "replaced weight in model.norm"),
        ({"trainable_token_indices": [3]}, "token rows"),
        ({"target_modules": r"(lm_head|.*q_proj)"}, "lm_head"),
    ],
)
def test_what_a_format_cannot_express_is_refused(format, settings, message, tmp_path):
    model = tiny_model(tie_word_embeddings=True, num_hidden_layers=1)
    peft_adapter(model, tmp_path / "peft", **{"target_modules": ATTENTION} | settings)
    with pytest.raises(tlu.AdapterError, match=message):
        tlu.load_adapter(tmp_path / "peft").save(tmp_path / "file", format, model.config)
    assert [path.name for path in tmp_path.iterdir()] == ["peft"]


def test_litert_has_no_mlp(llama, trained, tmp_path):
    with pytest.raises(tlu.AdapterError, match=r"cannot express .*mlp\.down_proj"):
        tlu.load_adapter(trained[0]).save(tmp_path / "a.tflite", "litert", llama.config)


def test_a_missing_extra_gives_its_install_command(llama, attention, tmp_path, monkeypatch):
    adapter = tlu.load_adapter(attention[0])
    for extra, module in (("gguf", gguf), ("tflite", tflite)):
        adapter.save(tmp_path / extra, extra, llama.config)
        monkeypatch.setitem(sys.modules, module.__name__, None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tflite\]"'):
        tlu.load_adapter(tmp_path / "tflite")
    with pytest.raises(ImportError, match=r'pip install "\.\[gguf\]"'):
        adapter.save(tmp_path / "again", "gguf", llama.config)
    assert len(tlu.load_adapter(tmp_path / "gguf")) == len(adapter)  # Reading common types needs none.


WRITERS = {
    "peft": lambda adapted, root: root / "adapter_model.safetensors",
    "peft config": lambda adapted, root: root / "adapter_config.json",
    "mlx": lambda adapted, root: adapters.save_mlx(adapted, root / "mlx") / "adapters.safetensors",
    "mlx config": lambda adapted, root: adapters.save_mlx(adapted, root / "mlx") / "adapter_config.json",
    "torchtune": lambda adapted, root: adapters.save_torchtune(adapted, root / "a.pt"),
    "gguf": lambda adapted, root: adapters.save_gguf(adapted, root / "a.gguf"),
    "tflite": lambda adapted, root: adapters.save_tflite(
        adapters.litert_tensors(adapted, "dotted"), root / "a.tflite"
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_mutated_files_give_only_our_errors(kind, tmp_path):
    model = tiny_model(num_hidden_layers=1, hidden_size=6, head_dim=2)
    file = WRITERS[kind](peft_adapter(model, tmp_path, r=1, target_modules=["q_proj", "o_proj"]), tmp_path)
    original, rng, refused = file.read_bytes(), random.Random(kind), 0
    for _ in range(300):
        data, at = bytearray(original), rng.randrange(len(original))
        patch = rng.choice([rng.randbytes(1), bytes([rng.choice(b'019-."[{e')]), b"\xff" * 4, b"\0" * 4])
        data[at : rng.choice([at + len(patch)] * 6 + [at, None])] = patch
        file.write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore"):
                scaling = 1.5 if kind == "torchtune" else None
                repr(tlu.load_adapter(file, config=model.config, lora_scaling=scaling))
        except tlu.Error:
            refused += 1
    assert refused > 50
