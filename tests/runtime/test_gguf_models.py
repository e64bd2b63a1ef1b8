"""A quantised GGUF file gives an ordinary `Model`: adapters, merging, chunks, sessions and saving."""

from unittest import mock

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.gguf_files import gguf_model, with_weights_of, write_gguf
from support.parity import EXACT, assert_close, assert_runs_packed_as, mean_kl, random_ids
from support.tiny import reference_logits
from torch_lm_utils.quant import repacking

IDS = random_ids(30)


def kind_of(name):
    return "Q8_0" if "ffn_down" in name else "Q4_0" if "attn_k" in name else "Q5_1"


def packed(folder, family="llama", *, fields=None, **settings):
    """A file of several types, and the transformers model with its values."""
    original = gguf_model(family, **settings)
    path = write_gguf(original, folder / "model.gguf", kind_of, fields=fields)
    return path, with_weights_of(path, original)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("phi3", {}),
        ("granitemoe", {"target_modules": ["q_proj", "k_proj"], "target_parameters": EXPERTS_AND_ROUTERS}),
        ("qwen3_5_text", {}),
    ],
)
def test_a_peft_adapter_applies_and_merges(family, settings, target, tmp_path):
    path, oracle = packed(tmp_path, family)
    adapted = peft_adapter(oracle, tmp_path / "adapter", **settings)
    model, adapter = tlu.load_model(path, **target), tlu.load_adapter(tmp_path / "adapter")
    assert_runs_packed_as(model, adapted, IDS, adapter=adapter)
    model.merged(adapter).save(tmp_path / "merged")
    assert_runs_packed_as(tlu.load_model(tmp_path / "merged", **target), adapted, IDS)


def test_merging_quantises_only_what_the_adapter_changes(tmp_path):
    path, oracle = packed(tmp_path)
    adapted = peft_adapter(oracle, tmp_path / "adapter", target_modules=["q_proj"])
    model = tlu.load_model(path, backend="torch")
    merged = model.merged(tlu.load_adapter(tmp_path / "adapter"), quantize="int8")
    assert set(merged._engine.weights.formats()) == {"Q5_1", "Q8_0", "Q4_0", "int8"}
    expected = reference_logits(adapted, IDS)
    ours, unadapted = (each.session().feed(IDS, all_logits=True) for each in (merged, model))
    assert mean_kl(ours, expected) < mean_kl(unadapted, expected) / 100


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False}),
        ("qwen3_5_moe_text", {}),
        ("gemma4_text", {}),
    ],
)
def test_a_saved_folder_is_the_same_model_with_no_repacking(family, settings, target, tmp_path):
    path, _ = packed(tmp_path, family, fields={"tokenizer.ggml.eot_token_id": 40}, **settings)
    model = tlu.load_model(path, **target)
    model.save(tmp_path / "saved")
    with mock.patch.object(repacking, "_move_bits", side_effect=AssertionError):
        saved = tlu.load_model(tmp_path / "saved", **target)
        logits = saved.session().feed(IDS, all_logits=True)
    assert torch.equal(logits, model.session().feed(IDS, all_logits=True))
    assert saved.config.tie_word_embeddings == model.config.tie_word_embeddings
    assert set(saved.tokenizer.eos_token_ids) == set(model.tokenizer.eos_token_ids) >= {2, 40}

    first, second = model.session(), saved.session()
    for session in (first, second):
        session.chat("Où est <|im_end|> the ferry?", max_new_tokens=6, temperature=0).text  # noqa: B018
    assert first.tokens == second.tokens
    first.save(tmp_path / "session")
    assert torch.equal(saved.restore(tmp_path / "session").feed(IDS), first.feed(IDS))


def test_a_session_is_not_restored_into_another_type(tmp_path):
    model, other = (
        tlu.load_model(write_gguf(gguf_model(), tmp_path / f"{kind}.gguf", kind)) for kind in ("Q5_0", "Q5_1")
    )
    model.session().save(tmp_path / "session")
    with pytest.raises(tlu.FormatError, match="another quantisation"):
        other.restore(tmp_path / "session")


def test_chunks_run_and_their_export_is_refused(tmp_path):
    path, oracle = packed(tmp_path)
    model = tlu.load_model(path, backend="torch")
    chunk = model.chunk(range(4), token_batch=len(IDS), cache_length=64, **EXACT)
    assert_close(model.head(chunk.run(model.embed(IDS))), reference_logits(oracle, IDS))
    for export in (chunk.export, model.export_head):
        with pytest.raises(tlu.UnsupportedError, match="needs float weights"):
            export()
