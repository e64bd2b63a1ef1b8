"""Going back in a session whose layers are recurrent, or borrow a cache."""

import random
import shutil
from functools import cache
from unittest import mock

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import EXACT, assert_close, edit_safetensors, random_ids, scripted
from support.steps import step_sizes
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer

# As Qwen3.5's: the prompt ends by opening the thinking, and the history leaves all of that out.
THINKING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
THINKING_SINCE_THE_QUESTION = THINKING.replace(
    "message.content.split('</think>')[-1]",
    "message.content.split('</think>')[-1] if 'user' in messages[loop.index:] | map(attribute='role') "
    "else message.content",
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        oracle, folder = (
            tiny_model(family, vocab_size=280, max_position_embeddings=4096),
            tmp_path_factory.mktemp(family),
        )
        adapted = peft_adapter(oracle, folder / "adapter")
        add_tokenizer(save_tiny(oracle, folder / "model"), chat_template=THINKING)
        return folder / "model", [(None, oracle), (tlu.load_adapter(folder / "adapter"), adapted)]

    return save


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "lfm3"])
def test_random_histories_match_one_pass(saved, family, target, seed, tmp_path):
    (folder, tunes), rng = saved(family), random.Random(seed)
    model = tlu.load_model(folder, **target)
    branches = [(model.session(token_batch=[9, 70, 512][seed], chunks=seed + 1, **EXACT), 0)]
    for _ in range(40):
        session, tune = branches.pop(rng.randrange(len(branches)))
        action = rng.choice(["feed", "feed", "feed", "score", "swap", "rollback", "rollback", "fork", "save"])
        ids, held = (
            random_ids(min(rng.choice([1, 1, 3, 70, 200]), 700 - session.position), rng.random()),
            session.tokens,
        )
        if action == "swap":
            session.set_adapter(tunes[tune := 1 - tune][0])
        elif action == "fork":
            branches = [*branches[-1:], (session.fork(), tune)]
        elif action == "save":
            session.save(tmp_path / "session")
            session = model.restore(tmp_path / "session", adapter=tunes[tune][0])
        elif action == "rollback" or not ids:
            session.rollback(rng.randint(0, min(len(held), rng.choice([3, 80, 700]))))
        elif action == "score" and held:
            expected = reference_logits(tunes[tune][1], held + ids)[len(held) - 1 : -1].log_softmax(-1)
            assert_close(session.score(ids), expected[range(len(ids)), ids])
        else:
            assert_close(session.feed(ids), reference_logits(tunes[tune][1], held + ids)[-1])
        branches.append((session, tune))


@pytest.mark.parametrize("token_batch", [None, 3])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3"])
def test_a_turn_computes_only_the_last_reply_its_own_tokens_and_a_few_more(saved, family, token_batch):
    folder, [(_, oracle), _] = saved(family)
    session, rng = tlu.load_model(folder).session(token_batch=token_batch, **EXACT), random.Random(0)
    for turn in range(10):
        message, thinking = "u" * rng.choice([1, 40, 300]), "t" * (rng.choice([2, 100]) if turn % 4 else 700)
        reply = session.tokenizer.encode(f"{thinking}</think>yes", add_special_tokens=False)
        with step_sizes() as sizes:
            str(
                session.chat(
                    message, max_new_tokens=len(reply), logits_processor=scripted(reply), draft=False
                )
            )
        assert session.tokenizer.decode(session.tokens).count("</think>") == 1
        assert sum(sizes) <= len("yes") + len(message) + len(reply) + 256
    assert_close(session.feed([9]), reference_logits(oracle, session.tokens)[-1])


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_question_after_tool_calls_does_not_replay_the_conversation_before_them(saved, family, tmp_path):
    folder, [(_, oracle), _] = saved(family)
    add_tokenizer(shutil.copytree(folder, tmp_path / "model"), chat_template=THINKING_SINCE_THE_QUESTION)
    session = tlu.load_model(tmp_path / "model").session(**EXACT)
    reply = session.tokenizer.encode("t" * 500 + "</think>call", add_special_tokens=False)
    for message in [{"role": "user", "content": "u" * 900}, *[{"role": "tool", "content": "42"}] * 3]:
        options = {"max_new_tokens": len(reply), "logits_processor": scripted(reply)}
        str(session.chat([*session.messages, message], **options))
    assert session.tokenizer.decode(session.tokens).count("</think>") == 4
    with step_sizes() as sizes:
        str(session.chat("And now?", max_new_tokens=0))
    assert sum(sizes) <= session.position - 900 + 64 < 300
    assert_close(session.feed([9]), reference_logits(oracle, session.tokens)[-1])


@pytest.mark.parametrize("pieces", [[1500], [1000, *[1] * 500]], ids=len)
@pytest.mark.parametrize("stored", [False, True])
def test_a_short_rollback_replays_little_and_memory_stays_in_its_budget(saved, pieces, stored, tmp_path):
    folder, [(_, oracle), _] = saved("qwen3_5_text")
    model, ids = tlu.load_model(folder), random_ids(1500)
    session, expected = model.session(**EXACT), reference_logits(oracle, ids)
    for count in pieces:
        session.feed(ids[session.position : session.position + count])
    session.save(tmp_path / "session")
    for depth in (1, 5, 64, 256, 1400):
        twin = model.restore(tmp_path / "session") if stored else session.fork()
        twin.rollback(depth)
        with step_sizes() as sizes:
            assert_close(twin.feed([ids[-depth]]), expected[-depth])
        assert sum(sizes) <= (65 if depth <= 64 or (len(pieces) > 1 and depth == 256) else 513)
    state = 3 * (2 * 22 + 42) + 6 * 7 * 11
    assert session._sequence.cursor.state.snapshots.nbytes == 8 * 3 * state * 4


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_scoring_long_candidates_in_turn_does_not_replay_their_prompt(saved, family):
    session = tlu.load_model(saved(family)[0]).session(token_batch=64)
    session.feed(random_ids(1000))
    for seed in range(3):
        with step_sizes() as sizes:
            session.score(random_ids(900, seed))
        session.rollback(900)
        assert sum(sizes) < 900 + 128


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_an_interrupt_between_two_chunks_spoils_no_state(saved, family, target):
    folder, [(_, oracle), _] = saved(family)
    model, ids = tlu.load_model(folder, **target), random_ids(30)
    session, backend = model.session(chunks=2, **EXACT), type(model._engine.backend)
    session.feed(ids[:20])
    run = backend._run

    def interrupted(self, segments, inputs, layers, wanted):
        if layers.start:
            raise KeyboardInterrupt
        return run(self, segments, inputs, layers, wanted)

    with mock.patch.object(backend, "_run", interrupted), pytest.raises(KeyboardInterrupt):
        session.feed([7, 8, 9])
    with step_sizes() as sizes:
        assert_close(session.feed(ids[20:]), reference_logits(oracle, ids)[-1])
    assert sizes == [10]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_restored_session_with_a_kept_cache_rolls_back_past_what_its_layers_hold(saved, family, tmp_path):
    folder, [_, (adapter, _)] = saved(family)
    model, ids = tlu.load_model(folder), random_ids(2000)
    session = model.session(token_batch=100, **EXACT)
    session.feed(ids[:100])
    session.set_adapter(adapter, keep_cache=True)
    session.feed(ids[100:150])
    session.save(tmp_path / "session")
    restored = model.restore(tmp_path / "session", adapter=adapter)
    restored.feed(ids[150:])
    restored.rollback(1500)
    assert_close(restored.feed(ids[500:501]), session.feed(ids[150:501]))


@pytest.mark.parametrize(
    "damage",
    [
        {"snapshot_positions": torch.tensor([0, 8])},
        {"snapshot_positions": torch.tensor([9, 9])},
        {"snapshot_positions": torch.tensor([-1, 9])},
        {"snapshot_positions": None},
        {"layers.0.snapshots": torch.zeros(2, 5)},
    ],
)
def test_damaged_snapshots_are_refused(saved, damage, tmp_path):
    model = tlu.load_model(saved("qwen3_5_text")[0])
    session = model.session()
    session.feed(random_ids(9))
    session.save(tmp_path / "session")
    edit_safetensors(tmp_path / "session", damage)
    with pytest.raises(tlu.FormatError, match="damaged"):
        model.restore(tmp_path / "session")
