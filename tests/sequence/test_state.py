"""What each layer keeps: sliding windows, rollbacks that need no replay, and the limits of float16."""

import pytest
import torch

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, random_ids, scripted
from support.steps import step_sizes
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import CHATML, add_tokenizer


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    oracle = tiny_model("gemma3_text", vocab_size=280, num_hidden_layers=3, max_position_embeddings=2048)
    trimmed = CHATML.replace("message.content", "message.content | trim")
    return oracle, add_tokenizer(save_tiny(oracle, tmp_path_factory.mktemp("gemma")), chat_template=trimmed)


@pytest.mark.parametrize("pieces", [[16000], [1000] * 16, [15900, *[1] * 100]], ids=len)
def test_sliding_layers_hold_little_more_than_their_windows(pieces, tmp_path):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2, "num_hidden_layers": 6}
    oracle = tiny_model(
        "gemma3_text", sliding_window=512, sliding_window_pattern=6, max_position_embeddings=2**15, **sizes
    )
    session = tlu.load_model(save_tiny(oracle, tmp_path)).session()
    for count in pieces:
        session.feed([5] * count)
    bytes_per_entry = 2 * 2 * 2
    assert session._sequence.cursor.state.nbytes < 1.3 * (5 * 512 + 16000) * bytes_per_entry


def test_a_rollback_of_256_tokens_is_free_and_a_deeper_one_is_exact(gemma, target):
    (oracle, folder), ids = gemma, random_ids(900)
    expected = reference_logits(oracle, ids)
    session = tlu.load_model(folder, **target).session(token_batch=100, **EXACT)
    for end in (400, 520, 641, 900):
        session.feed(ids[session.position : end])
        session.rollback(256)
        with step_sizes() as sizes:
            assert_close(session.feed([ids[end - 256]]), expected[end - 256])
        assert sizes == [1]
    session.rollback(600)
    assert_close(session.feed([ids[45]]), expected[45])


def test_the_next_turn_of_a_chat_does_not_replay_a_long_reply_s_prompt(gemma, target):
    oracle, folder = gemma
    session = tlu.load_model(folder, **target).session(**EXACT)
    reply = session.tokenizer.encode(" " + "x" * 700, add_special_tokens=False)  # The template trims it.
    str(session.chat("y" * 600, max_new_tokens=len(reply), logits_processor=scripted(reply)))
    with step_sizes() as sizes:
        str(session.chat("z", max_new_tokens=0))
    assert 700 < sum(sizes) < 750
    assert_close(session.feed([9]), reference_logits(oracle, session.tokens)[-1])


def test_forks_and_files_carry_a_window_that_has_slid(gemma, target, tmp_path):
    (oracle, folder), ids = gemma, random_ids(700)
    model = tlu.load_model(folder, **target)
    session = model.session(token_batch=64, **EXACT)
    session.feed(ids[:699])
    session.save(tmp_path / "session")
    stored = tlu.open_tensors(tmp_path / "session")
    assert stored["layers.0.cache"].shape[2] < 400 < stored["layers.2.cache"].shape[2] == 699
    for twin in (session.fork(), model.restore(tmp_path / "session")):
        with step_sizes() as sizes:
            assert_close(twin.feed(ids[699:]), reference_logits(oracle, ids)[-1])
        assert sizes == [1]
        twin.rollback(650)
        assert_close(twin.feed([9]), reference_logits(oracle, [*ids[:50], 9])[-1])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("family", "part"), [("qwen2", "{}_proj.bias"), ("qwen3", "{}_norm.weight")])
def test_the_default_cache_holds_keys_that_a_bias_or_a_gain_makes_large(family, part, backend, tmp_path):
    oracle, ids = tiny_model(family, num_hidden_layers=2, rope_theta=1e18), random_ids(40)
    for kind, size in (("q", 10), ("k", 200)):  # On a channel that hardly rotates.
        oracle.model.layers[1].self_attn.get_parameter(part.format(kind)).data[9::20] = size
    model, expected = (
        tlu.load_model(save_tiny(oracle, tmp_path), backend=backend),
        reference_logits(oracle, ids),
    )
    chunk = model.chunk(range(2), token_batch=40, cache_length=40)
    assert_close(model.session().feed(ids, all_logits=True), expected, 2e-3)
    assert_close(model.head(chunk.run(model.embed(ids))), expected, 2e-3)
    assert (model.session(cache_dtype=torch.float16).feed(ids, all_logits=True) - expected).abs().max() > 1e-2


def test_a_large_key_gain_that_the_queries_undo_keeps_float16(tmp_path):
    oracle, ids = tiny_model("qwen3", num_hidden_layers=1), random_ids(9)
    oracle.model.layers[0].self_attn.k_norm.weight.data *= 256
    oracle.model.layers[0].self_attn.q_norm.weight.data /= 256
    model = tlu.load_model(save_tiny(oracle, tmp_path))
    chunk = model.chunk(range(1), token_batch=9, cache_length=9)
    assert_close(model.head(chunk.run(model.embed(ids))), reference_logits(oracle, ids), 1e-2)
    assert chunk.cache()[0].dtype == torch.float16


@pytest.fixture(scope="module", params=["k_proj", "v_proj"])
def enormous(request, tmp_path_factory):
    """A model that computes as usual, but with keys or values far past float16's range."""
    oracle = tiny_model(num_hidden_layers=2, attention_bias=False)
    attention = oracle.model.layers[1].self_attn
    getattr(attention, request.param).weight.data *= 2**20
    (attention.q_proj if request.param == "k_proj" else attention.o_proj).weight.data /= 2**20
    return oracle, save_tiny(oracle, tmp_path_factory.mktemp("enormous"))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_what_overflows_float16_names_cache_dtype_and_changes_nothing(enormous, backend):
    (oracle, folder), ids = enormous, random_ids(9)
    model = tlu.load_model(folder, backend=backend)
    session, chunk = model.session(), model.chunk(range(2), token_batch=9, cache_length=9)
    runner = model.chunk(range(2), token_batch=9, cache_length=9, programs={9: chunk.export()})
    for call, inputs in [
        (session.feed, ids),
        (session.feed, [5]),
        (chunk.run, model.embed(ids)),
        (runner.run, model.embed(ids)),
    ]:
        with pytest.raises(tlu.UnsupportedError, match=r"65,504.*cache_dtype=torch\.float32"):
            call(inputs)
    assert session.position == chunk.token_index == runner.token_index == 0
    assert_close(model.session(**EXACT).feed(ids), reference_logits(oracle, ids)[-1])
    assert_close(model.session(cache_dtype=torch.bfloat16).feed(ids), reference_logits(oracle, ids)[-1], 0.1)
