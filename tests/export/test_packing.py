"""Quantised matrices in a runtime's own operators."""

import torch_lm_utils as tlu
from support.parity import dequantized, logits_of, mean_kl, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model


def test_executorch_keeps_the_values_of_an_int4_model(tmp_path):
    """About half of its scales are negative, which XNNPACK does not take."""
    oracle, ids = tiny_model(num_hidden_layers=1, tie_word_embeddings=True), random_ids(32)
    model = tlu.load_model(save_tiny(oracle, tmp_path / "float"), quantize="int4")
    model.save(tmp_path / "int4")
    model.export(tmp_path / "out", runtime="executorch", token_batches=[8], cache_length=32)
    expected = reference_logits(dequantized(oracle, tmp_path / "int4"), ids)
    int4_loss = mean_kl(expected, reference_logits(oracle, ids))
    assert mean_kl(logits_of(tlu.load_model(tmp_path / "out"), ids), expected) < int4_loss / 20
