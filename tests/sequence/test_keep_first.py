"""A sliding window that keeps the sequence's first tokens."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, random_ids
from support.tiny import save_tiny, tiny_model
from support.tokenizers import BOS

IDS = random_ids(420)


def reference(oracle, ids, window, kept, **options):
    """transformers' outputs, where each token past the window sees a copy of the kept ones just before it.

    The copies follow the real tokens in the input. Each sees only itself, so its keys differ only by rope.
    """
    count, shifts = len(ids), torch.arange(1, len(ids) - window + 1)
    positions = torch.cat([torch.arange(count), (shifts[:, None] + torch.arange(kept)).flatten()])
    copy = torch.cat([torch.zeros(count, dtype=torch.long), shifts.repeat_interleave(kept)])
    distance = positions[:, None] - positions
    within = (copy[:, None] == copy) & (distance >= 0)
    is_past = (copy == 0) & (positions >= window)
    own_copy = copy == (positions - window + 1)[:, None]
    masks = {
        "full_attention": torch.where(
            is_past[:, None], within & (distance < window - kept) | own_copy, within
        ),
        "sliding_attention": within & (distance < 8),
    }
    masks = {name: torch.where(mask, 0.0, -1e9)[None, None] for name, mask in masks.items()}
    mask = masks if hasattr(oracle.config, "layer_types") else masks["full_attention"]
    tokens = torch.tensor([ids + ids[:kept] * len(shifts)])
    with torch.no_grad():
        return oracle(tokens, position_ids=positions[None], attention_mask=mask, use_cache=False, **options)


@pytest.fixture(scope="module")
def expected(llama):
    return reference(llama, IDS, 20, 3).logits[0, : len(IDS)]


@pytest.fixture
def session(model):
    return model.session(max_length=20, slide=True, keep_first=3, token_batch=33, **EXACT)


def test_it_goes_past_the_models_length_and_rolls_back_to_any_depth(session, expected):
    logits = [session.feed(part, all_logits=True) for part in (*zip(IDS[:25]), IDS[25:400], *zip(IDS[400:]))]
    assert_close(torch.cat(logits), expected)
    assert session._sequence.cursor.state.caches[0].start > 0
    for position in (419, 300, 19, 1):
        session.rollback(session.position - position)
        assert_close(session.feed([IDS[position]]), expected[position])


@pytest.mark.parametrize(
    ("family", "window", "kept"), [("llama", 12, 11), ("gemma3_text", 24, 5), ("gemma4_text", 24, 5)]
)
def test_layers_with_a_shorter_window_of_their_own_keep_nothing(family, window, kept, target, tmp_path):
    oracle, ids = tiny_model(family), IDS[:60]
    model = tlu.load_model(save_tiny(oracle, tmp_path), **target)
    session = model.session(max_length=window, slide=True, keep_first=kept, **EXACT)
    assert_close(session.feed(ids, all_logits=True), reference(oracle, ids, window, kept).logits[0, :60])


def test_a_fork_a_file_and_a_batch_go_on_alike(model, session, expected, tmp_path):
    session.feed(IDS[:410])
    session.save(tmp_path / "session")
    plain, restored = model.session(), model.restore(tmp_path / "session")
    logits = model.feed_batch([plain, session.fork(), restored], [IDS[:5], IDS[410:], IDS[410:415]])
    assert_close(logits[1:], expected[[419, 414]])


def test_a_file_without_the_kept_entries_is_damaged(model, session, tmp_path):
    session.feed(IDS)
    session.save(path := tmp_path / "session")
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        save_file(
            tensors | {"layers.1.first": tensors["layers.1.first"][:, :, :2].clone()},
            tmp_path / "bad",
            file.metadata(),
        )
    with pytest.raises(tlu.FormatError, match="cache length"):
        model.restore(tmp_path / "bad")


def test_attention_shows_the_kept_tokens_and_the_window(session, llama):
    session.feed(IDS[:45])
    weights = session.attention(IDS[45:50])[:, :, -1].cpu()
    theirs = torch.cat(reference(llama, IDS[:50], 20, 3, output_attentions=True).attentions)[:, :, 49]
    assert_close(weights[..., :3], theirs[..., -3:], atol=1e-4)
    assert_close(weights[..., 3:], theirs[..., 3:50], atol=1e-4)


def test_short_steps_give_the_same_bits(folder):
    session = tlu.load_model(folder, backend="native").session(max_length=20, slide=True, keep_first=3)
    session.feed(IDS[:14])
    twin = session.fork()
    singly = torch.cat([session.feed([token], all_logits=True) for token in IDS[14:30]])
    assert singly.equal(torch.cat([twin.feed(IDS[i : i + 8], all_logits=True) for i in (14, 22)]))


def test_a_sliding_session_keeps_four_tokens_by_default(model, llama):
    logits = model.session(max_length=20, slide=True, **EXACT).feed(IDS[:50], all_logits=True)
    assert_close(logits, reference(llama, IDS[:50], 20, 4).logits[0, :50])


@pytest.mark.parametrize("restored", [False, True])
def test_a_sliding_chat_keeps_its_system_prompt_by_default_and_follows_a_new_one(
    model, llama, restored, tmp_path
):
    session = model.session(max_length=60, slide=True, **EXACT)
    for system in ("in the west", "answer at the sea, in the rain"):
        str(session.chat("the rain " * 9, system=system, max_new_tokens=2))
        opening = f"{BOS}<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
        kept, ids = len(model.tokenizer.encode(opening, add_special_tokens=False)), [*session.tokens, 9]
        assert_close(session.fork().feed([9]), reference(llama, ids, 60, kept).logits[0, len(ids) - 1])
        if restored:
            session.save(tmp_path / "session")
            session = model.restore(tmp_path / "session")
    assert session.position > 60


@pytest.mark.parametrize("before", ["fed", "cancelled"])
def test_a_chat_keeps_its_system_prompt_whatever_came_before(model, llama, before):
    session, system = model.session(max_length=60, slide=True, **EXACT), "in the west"
    opening = f"{BOS}<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
    first = model.tokenizer.encode(opening, add_special_tokens=False)
    if before == "fed":
        session.feed(first)
    else:
        str(session.chat("a", system=system, max_new_tokens=1))
        session.chat("a", system="b").cancel()
    str(session.chat("the rain " * 12, system=system, max_new_tokens=2))
    ids = [*session.tokens, 9]
    assert_close(session.feed([9]), reference(llama, ids, 60, len(first)).logits[0, len(ids) - 1])


def test_a_reset_forgets_the_length_of_the_system_prompt(model, llama):
    session = model.session(max_length=60, slide=True, **EXACT)
    str(session.chat("a", system="in the west", max_new_tokens=1))
    session.reset()
    assert_close(session.feed(IDS[:70]), reference(llama, IDS[:70], 60, 4).logits[0, 69])


def test_a_system_prompt_that_fills_the_window_is_refused_unless_keep_first_is_given(model):
    session = model.session(max_length=16, slide=True)
    with pytest.raises(tlu.ContextOverflowError, match=r"system prompt takes .* keep_first="):
        session.chat("a", system="x" * 16)
    assert session.messages == []
    chosen = model.session(max_length=16, slide=True, keep_first=4)
    assert chosen.chat("a", system="x" * 16, max_new_tokens=1).stop_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs slide=True"), ({"slide": True, "max_length": 4}, "leaves no room in a max_length of 4")],
)
def test_it_needs_a_window_with_room(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.session(keep_first=4, **options)
