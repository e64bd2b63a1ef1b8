"""Gemma 4's second embedding, for rows that do not come as ids."""

import pytest
import torch

import torch_lm_utils as tlu
from support.parity import assert_close
from support.tiny import save_tiny, tiny_model

PADDING, IMAGE = 3, 131


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    oracle = tiny_model("gemma4")
    table = oracle.model.language_model.embed_tokens.weight.data
    table[51] = table[50]
    return oracle, tlu.load_model(save_tiny(oracle, tmp_path_factory.mktemp("gemma4")))


@pytest.mark.parametrize(
    ("kind", "combine"), [(tlu.VisionData, tlu.combine_vision), (tlu.AudioData, tlu.combine_audio)]
)
def test_combined_items_keep_their_own_or_the_padding_tokens(gemma, kind, combine):
    (oracle, model), generator = gemma, torch.Generator().manual_seed(0)
    rows, given = torch.randn(1, 3, 54, generator=generator), torch.randn(1, 2, 40, generator=generator)
    media = combine([kind(rows[:, :1]), kind(rows[:, 1:], given)])
    session = model.session(cache_dtype=torch.float32)
    assert not session.generate([9, IMAGE, IMAGE, IMAGE], media=media, max_new_tokens=0).token_ids

    decoder, tokens = oracle.model.language_model, torch.tensor([[9, PADDING, PADDING, PADDING, 7]])
    with torch.no_grad():
        embeddings, per_layer = decoder.embed_tokens(tokens), decoder.embed_tokens_per_layer(tokens)
        embeddings[:, 1:4], per_layer[:, 2:4] = rows, given
        hidden = decoder(inputs_embeds=embeddings, per_layer_inputs=per_layer.view(1, 5, 4, 10))[0]
        expected = (oracle.lm_head(hidden[0, -1]) / 4).tanh() * 4
    assert_close(session.feed([7]), expected)


def test_a_chunks_per_layer_inputs_take_a_placeholder_for_padding(gemma):
    (oracle, model), tokens = gemma, torch.tensor([[9, PADDING, 7]])
    decoder, hidden = oracle.model.language_model, torch.randn(1, 3, 54)
    with torch.no_grad():
        expected = decoder.project_per_layer_inputs(hidden, decoder.get_per_layer_inputs(tokens, None))
    assert_close(model.per_layer_inputs([9, IMAGE, 7], embeddings=hidden), expected[0])


def test_a_fed_row_that_names_no_single_token_is_refused(gemma):
    model = gemma[1]
    rounded, ambiguous, session = model.embed([5, 6]), model.embed([5, 50]), model.session()
    rounded[1] = rounded[1].bfloat16()
    for rows in (rounded, ambiguous):
        with pytest.raises(tlu.UnsupportedError, match=r"row 1 is not exactly one token's.*media="):
            session.feed(rows)
    assert session.position == 0
