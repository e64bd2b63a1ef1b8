"""SmolLM2 under PEFT, here and in llama.cpp."""

import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import reference_logits, save_tiny, tiny_model

pytestmark = pytest.mark.release


@pytest.mark.hub
@pytest.mark.parametrize("targets", ["all-linear", r".*(embed_tokens|lm_head|k_proj)"])
def test_llama_cpp_applies_our_gguf_as_peft_does(targets, tmp_path):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import convert
    from benchmarks.llama_cpp_peer import LlamaCpp

    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 32, "tie_word_embeddings": False}
    model, ids = (
        tiny_model(attention_bias=False, mlp_bias=False, vocab_size=49152, **sizes),
        list(range(0, 131, 5)),
    )
    folder = save_tiny(model, tmp_path / "model", dtype=torch.float16)
    # llama.cpp's converter takes only tokenizers that it knows.
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    convert(folder, tmp_path / "model.gguf")
    patterns = {"rank_pattern": {"k_proj": 6}, "alpha_pattern": {"up_proj": 2}}
    oracle = peft_adapter(model, tmp_path / "peft", target_modules=targets, **patterns)
    oracle.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    tlu.load_adapter(tmp_path / "peft").save(tmp_path / "adapter.gguf", "gguf", tmp_path / "model")

    expected = reference_logits(oracle, ids)
    logits = LlamaCpp(tmp_path / "model.gguf", lora=tmp_path / "adapter.gguf").feed(ids, all_logits=True)
    # llama.cpp rounds activations and its cache to float16.
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)
    assert (reference_logits(model, ids) - expected).abs().max() > 1


@pytest.mark.hub
@pytest.mark.parametrize(
    "settings", [{"use_rslora": True}, {"use_dora": True, "trainable_token_indices": [3, 28]}]
)
def test_smollm2(settings, tmp_path):
    name, ids = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(3, 3000, 25))
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = reference_logits(peft_adapter(base, tmp_path, strength=0.01, **settings), ids)
    adapter = tlu.load_adapter(tmp_path)
    for backend in ("native", "torch"):
        session = tlu.load_model(name, backend=backend).session(adapter=adapter, cache_dtype=torch.float32)
        torch.testing.assert_close(session.feed(ids, all_logits=True), expected, atol=2e-3, rtol=0)
