"""`Model.batch`. The oracle is the same generation alone, to the bit on the native backend."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.interrupts import interrupted
from support.parity import EXACT, random_ids, reference_greedy, scripted
from support.steps import step_sizes
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils.decoder.kv_cache import CacheOverflowError
from torch_lm_utils.generation.request import Request

IDS = random_ids(12)
LONG = {"max_new_tokens": 30, "ignore_eos": True}


@pytest.fixture
def native(folder):
    return tlu.load_model(folder, backend="native")


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoe", "qwen3_5_text", "gemma4_text"])
def test_each_gets_the_bits_that_it_would_alone_whenever_it_joins(family, quantize, tmp_path):
    reference = tiny_model(family, vocab_size=280, max_position_embeddings=1024)
    model = tlu.load_model(add_tokenizer(save_tiny(reference, tmp_path / "model")), quantize=quantize)
    peft_adapter(reference, tmp_path / "adapter")
    adapters = [None, tlu.load_adapter(tmp_path / "adapter")]

    def start(i):
        seen, settings = [], {"token_batch": [None, 40, 7][i % 3], "chunks": 1 + i % 2}
        session = model.session(adapter=adapters[i % 2], **settings)
        prompt = (random_ids(5, i) * 200)[: [3, 700, 9, 20, 150, 1, 64][i % 7]]
        generation = session.generate(
            prompt,
            max_new_tokens=10 + 3 * i,
            temperature=i % 3 * 0.6,
            seed=i,
            ignore_eos=True,
            logits_processor=lambda _, logits: seen.append(logits.numpy().tobytes()) or logits,
        )
        return generation, seen, session

    batch, started = model.batch(), []
    for i in range(21):
        started.append(start(i))
        batch.add(started[-1][0])
        if i % 6 == 0:
            next(started[-1][0], None)
    for i, (generation, seen, session) in enumerate(started):
        alone, seen_alone, session_alone = start(i)
        assert (generation.text, generation.token_ids) == (alone.text, alone.token_ids)
        assert seen == seen_alone and torch.equal(session.feed(IDS), session_alone.feed(IDS))


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_text", "gemma4_text"])
def test_prompts_of_any_lengths_share_one_step_and_keep_their_bits(family, tmp_path):
    model = tlu.load_model(add_tokenizer(save_tiny(tiny_model(family, vocab_size=280), tmp_path)))
    lengths = [1, 5, 16, 17, 40, 3, 60, 9]

    def start(length):
        return model.generate(
            random_ids(length, length), max_new_tokens=3, logprobs=0, ignore_eos=True, draft=False
        )

    batch = model.batch()
    generations = [batch.add(start(length)) for length in lengths]
    with step_sizes() as sizes:
        together = [generation.logprobs for generation in generations]
    assert sizes == [sum(lengths), 8, 8]
    assert together == [start(length).logprobs for length in lengths]


def test_chats_and_texts_with_their_own_adapters_and_options_match_peft(model, tunes):
    batch, turn = model.batch(), [{"role": "user", "content": "hi"}]
    sessions = [model.session(adapter=adapter, **EXACT) for adapter, _ in tunes]
    generations = [
        batch.add(each.chat(turn, max_new_tokens=4 + i) if i % 2 else each.generate(IDS, max_new_tokens=9))
        for i, each in enumerate(sessions)
    ]
    for i, (_, oracle) in enumerate(tunes):
        prompt, count = (model.tokenizer.apply_chat_template(turn), 4 + i) if i % 2 else (IDS, 9)
        assert generations[i].token_ids == reference_greedy(oracle, prompt, count)
    assert sessions[1].messages[-1] == {"role": "assistant", "content": generations[1].text}


def test_adapters_with_vocabularies_of_different_sizes_share_a_batch(model, llama, tmp_path):
    oracle, batch = peft_adapter(llama, tmp_path, vocab_size=290), model.batch()
    adapters = [None, tlu.load_adapter(tmp_path), None]
    found = [batch.add(model.session(adapter=a, **EXACT).generate(IDS, max_new_tokens=6)) for a in adapters]
    assert [each.token_ids for each in found] == [reference_greedy(o, IDS, 6) for o in (llama, oracle, llama)]


def test_tokens_share_steps_and_a_long_prompt_goes_in_slices_between_them(native):
    batch = native.batch()
    running = [batch.add(native.generate([5 + i], draft=False, **LONG)) for i in range(11)]
    late = native.session(token_batch=50)
    with step_sizes() as sizes:
        assert batch.add(native.generate([5], max_new_tokens=1)).stop_reason == "length"
        sizes.clear()
        assert batch.add(late.generate(random_ids(120), max_new_tokens=1)).stop_reason == "length"
    assert sizes == [50, 11, 50, 11, 11 + 20]
    assert {each.stats.decode_steps for each in running} == {3}


def test_a_short_prompt_does_not_wait_for_a_long_one_which_leaves_no_trace_if_it_is_cancelled(native):
    batch, session = native.batch(), native.session(token_batch=16)
    str(session.chat("hi", max_new_tokens=2))
    before = session.tokens, session.messages, session.fork().feed([9])
    long = batch.add(session.chat([{"role": "user", "content": "x" * 150}]))
    assert len(batch.add(native.generate([5], max_new_tokens=3, ignore_eos=True)).token_ids) == 3
    assert long.stats.prompt_seconds > 0 and not long.stats.new_tokens
    long.cancel()
    assert (long.stop_reason, long.text, session.tokens, session.messages) == ("cancelled", "", *before[:2])
    torch.testing.assert_close(session.feed([9]), before[2], atol=1e-2, rtol=0)


def test_a_generation_goes_on_for_as_long_as_its_session_is_kept(model, llama):
    sessions = [model.session(**EXACT) for _ in range(2)]
    first = model.generate_batch(sessions, [IDS, IDS[:5]], max_new_tokens=4)[0]
    assert first.token_ids and sessions[1].tokens == IDS[:5] + reference_greedy(llama, IDS[:5], 4)


def test_the_work_of_scheduling_grows_with_the_number_of_generations(native, monkeypatch):
    calls, check = [], Request.begin_round
    monkeypatch.setattr(Request, "begin_round", lambda request: calls.append(1) or check(request))

    def checks(count):
        calls.clear()
        batch = native.batch()
        generations = [batch.add(native.generate(IDS * 8, max_new_tokens=1)) for _ in range(count)]
        assert all(generation.stop_reason for generation in generations)
        return len(calls)

    assert checks(600) < 2.3 * checks(300)


def test_saving_a_session_between_the_slices_of_its_prompt_changes_nothing(native, tmp_path):
    batch, session, prompt = native.batch(), native.session(token_batch=16), random_ids(100)
    generation = batch.add(session.generate(prompt, **LONG))
    str(batch.add(native.generate([5], max_new_tokens=3, ignore_eos=True)))
    session.save(tmp_path / "session")
    assert generation.token_ids == native.session(token_batch=16).generate(prompt, **LONG).token_ids


@pytest.mark.parametrize("after", [0, 4])
def test_one_that_fails_raises_only_for_its_own_reader_and_can_be_tried_again(model, after):
    batch, session, is_broken = model.batch(), model.session(), True
    say = scripted(model.tokenizer.encode("abcdefgh", add_special_tokens=False))

    def process(ids, logits):
        if is_broken and len(ids) == len(IDS) + after:
            raise KeyError("mine")
        return say(ids, logits)

    failing = batch.add(session.generate(IDS, logits_processor=process, max_new_tokens=8))
    other = batch.add(model.session(**EXACT).generate(IDS, **LONG))
    assert other.token_ids == model.session(**EXACT).generate(IDS, **LONG).token_ids
    pieces = []
    with pytest.raises(KeyError, match="mine"):
        pieces.extend(failing)
    assert pieces == list("abcd"[:after]) and session.position == (len(IDS) + after if after else 0)
    is_broken = False
    assert failing.text == "abcdefgh"


def test_a_shared_step_that_fails_is_put_down_to_the_one_at_fault(native, monkeypatch):
    batch, session, run = native.batch(), native.session(), type(native._engine.backend)._run

    def overflowing(self, segments, *arguments):
        if any(
            each.state is session._sequence.cursor.state and each.state.position > 15 for each in segments
        ):
            raise CacheOverflowError
        return run(self, segments, *arguments)

    monkeypatch.setattr(type(native._engine.backend), "_run", overflowing)
    failing, other = batch.add(session.generate(IDS, **LONG)), batch.add(native.generate([5], **LONG))
    assert other.token_ids == native.generate([5], **LONG).token_ids
    with pytest.raises(tlu.UnsupportedError, match="float16 cache"):
        str(failing)


def test_resetting_one_session_troubles_no_other_and_it_can_start_again(native):
    sessions, batch = [native.session(), native.session()], native.batch()
    first, second = (batch.add(each.generate(IDS, **LONG)) for each in sessions)
    next(second)
    sessions[0].reset()
    again = batch.add(sessions[0].generate([5], **LONG))
    assert second.token_ids == native.generate(IDS, **LONG).token_ids
    assert again.token_ids == native.generate([5], **LONG).token_ids
    with pytest.raises(RuntimeError, match="session has changed"):
        str(first)


def test_one_that_is_abandoned_or_cancelled_takes_no_more_steps_and_is_freed(native):
    batch, sessions = native.batch(), [native.session() for _ in range(3)]
    kept, dropped, cancelled = (batch.add(each.generate(IDS, draft=False, **LONG)) for each in sessions)
    next(kept)
    state, position = weakref.ref(sessions[1]._sequence.cursor.state), sessions[2].position
    try:
        gc.disable()
        del dropped, sessions[1]
        cancelled.cancel()
        with step_sizes() as sizes:
            assert len(kept.token_ids) == 30
        assert set(sizes) == {1} and state() is None
    finally:
        gc.enable()
    assert (cancelled.stop_reason, sessions[1].position) == ("cancelled", position)
    assert cancelled.token_ids == kept.token_ids[: position - len(IDS)] and "Batch of 0" in repr(batch)


def test_threads_add_read_cancel_and_reset_at_any_time(native, tunes):
    batch = native.batch()

    def user(index):
        session, found = native.session(adapter=tunes[index % 4][0], token_batch=16), []
        for turn in range(6):
            options = {"temperature": 1.0, "seed": 9 * index + turn, **LONG}
            generation = batch.add(session.generate(random_ids(5 + 11 * turn, index), **options))
            if (index + turn) % 3:
                found.append((generation.text if turn % 2 else "".join(generation), turn, options))
            elif next(generation) and turn % 2:
                generation.cancel()
            session.reset()
        return found

    with ThreadPoolExecutor(6) as pool:
        for index, found in enumerate(list(pool.map(user, range(6)))):
            for text, turn, options in found:
                alone = native.session(adapter=tunes[index % 4][0], token_batch=16)
                assert text == alone.generate(random_ids(5 + 11 * turn, index), **options).text


def test_a_session_call_waits_for_the_round_that_another_thread_is_running(native):
    batch, session, inside, go_on = native.batch(), native.session(), threading.Event(), threading.Event()
    mine = batch.add(session.generate(IDS, **LONG))
    theirs = batch.add(
        native.generate(IDS, logits_processor=lambda _, x: (inside.set(), go_on.wait(60), x)[2], **LONG)
    )
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(str, theirs)
        assert inside.wait(60)
        resetting = pool.submit(session.reset)
        with pytest.raises(TimeoutError):
            resetting.result(0.05)
        go_on.set()
        assert resetting.result() is None and reading.result() == native.generate(IDS, **LONG).text
    assert session.position == 0 and mine.stats.new_tokens < 30


def test_an_interrupt_anywhere_changes_no_text(native):
    def start():
        batch, options = native.batch(), {"temperature": 1.5, "max_new_tokens": 3, "stop": "\x00q"}
        return [
            batch.add(native.session(token_batch=5).generate(IDS[:count], seed=count, logprobs=1, **options))
            for count in (2, 12, 3)
        ]

    expected = [(each.token_ids, each.logprobs) for each in start()]
    for point in itertools.count(0, 3):
        generations = start()
        if not interrupted(partial(str, generations[1]), point):
            break
        with ThreadPoolExecutor(1) as pool:  # No lock may be left held.
            assert pool.submit(str, generations[0]).result(60) == generations[0].text
        assert [each.token_ids for each in generations] == [ids for ids, _ in expected]
        found = [entry.logprob for each in generations for entry in each.logprobs]
        assert found == pytest.approx([entry.logprob for _, own in expected for entry in own], abs=1e-2)
    assert point > 300


def test_what_cannot_join_is_refused_by_name(native, folder):
    batch, session = native.batch(), native.session()
    generation = batch.add(session.generate(IDS, **LONG))
    assert batch.add(generation) is generation
    for wrong, error, message in [
        (session, TypeError, "not Session"),
        (tlu.load_model(folder).generate(IDS), ValueError, "from this model"),
        (native.batch().add(native.generate(IDS)), ValueError, "another batch"),
    ]:
        with pytest.raises(error, match=message):
            batch.add(wrong)
    nosy = batch.add(native.generate(IDS, logits_processor=lambda *_: str(generation)))
    with pytest.raises(RuntimeError, match="cannot read a generation of the batch"):
        str(nosy)
    assert generation.token_ids == native.generate(IDS, **LONG).token_ids
