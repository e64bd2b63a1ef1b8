"""Ctrl-C, threads and forked processes."""

import itertools
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import torch_lm_utils as tlu
from support.interrupts import interrupted
from support.parity import EXACT, assert_close, random_ids, reference_greedy, scripted
from support.tiny import reference_logits

IDS = random_ids(30)


def points(model):
    """The state is the same code's on every backend, so the slower ones try fewer places."""
    return itertools.count(0, 1 if model.backend == "native" else 11)


CALLS = {
    "feed": lambda model, session, other: session.feed(IDS[:7]),
    "rows": lambda model, session, other: session.feed(torch.ones(7, 54), all_logits=True),
    "score": lambda model, session, other: session.score(IDS[:7]),
    "batch": lambda model, session, other: model.feed_batch([other, session], [[5], IDS[:7]]),
    "rollback": lambda model, session, other: session.rollback(9),
}


@pytest.mark.parametrize("call", CALLS)
def test_call_interrupted_anywhere_is_undone(model, call):
    start = model.session(token_batch=4, chunks=2, max_length=6, slide=True, **EXACT)
    start.feed(random_ids(378))  # The next tokens make the cache drop entries.
    start.feed(model.embed([5, 6]))
    done = start.fork(), start.fork()
    CALLS[call](model, *done)
    expected, too_late = {len(each.tokens): each.fork().feed([9]) for each in (start, *done)}, 0
    for point in points(model):
        sessions = start.fork(), start.fork()
        if not interrupted(partial(CALLS[call], model, *sessions), point):
            break
        # Once its work is done, a call only releases its locks. Ctrl-C there is Ctrl-C after the call.
        is_done = [each.tokens for each in sessions] == [each.tokens for each in done]
        assert is_done or (sessions[0].tokens == sessions[1].tokens == start.tokens and not too_late)
        too_late += is_done
        with ThreadPoolExecutor(1) as pool:  # No lock may be left held.
            logits = pool.submit(sessions[0].feed, [9]).result()
        assert_close(logits, expected[sessions[0].position - 1])
    assert point > 10 and too_late <= 16


def test_chat_interrupted_anywhere_keeps_its_pieces_and_can_go_on(model, llama):
    start = model.session(chunks=2, **EXACT)
    str(start.chat("hi", max_new_tokens=2))
    script = model.tokenizer.encode("é日 the sea", add_special_tokens=False)

    def reply(session):
        return session.chat(
            [{"role": "user", "content": "ho"}], stop="he s", logits_processor=scripted(script)
        )

    whole = start.fork()
    all_pieces = list(reply(whole))
    assert all_pieces == ["é", "日", " t"]
    expected = reference_logits(llama, [*whole.tokens, 9])[-1]
    for point in points(model):
        session, pieces = start.fork(), []
        generation = reply(session)
        if not interrupted(partial(pieces.extend, generation), point):
            break
        if session.tokens == start.tokens:  # If it is still unread, `messages` runs it.
            assert session.messages in (start.messages, whole.messages)
        else:
            # A piece may be complete, and not yet handed over.
            text = session.messages[-1]["content"]
            assert text in ("".join(pieces), "".join(all_pieces[: len(pieces) + 1]))
            assert model.tokenizer.decode(session.tokens).endswith(
                f"ho<|im_end|>\n<|im_start|>assistant\n{text}"
            )
        assert [*pieces, *generation] == all_pieces
        assert (session.tokens, session.messages) == (whole.tokens, whole.messages)
        assert_close(session.feed([9]), expected)
    assert point > 100


@pytest.mark.parametrize("options", [{"top_k": 0, "repetition_penalty": 1.3}, {"top_p": 0.9}], ids=str)
def test_a_seeded_generation_that_is_interrupted_anywhere_goes_on_with_the_same_text(folder, options):
    model = tlu.load_model(folder, backend="native")
    start = partial(
        model.generate, IDS[:3], temperature=1.5, seed=7, max_new_tokens=5, stop="\x00q", **options
    )
    expected = start().token_ids
    for point in itertools.count():
        generation = start()
        if not interrupted(partial(str, generation), point):
            break
        assert generation.token_ids == expected
    assert point > 100


@pytest.mark.posix
def test_real_signal_stops_a_long_feed(model, llama):
    session = model.session(token_batch=1, slide=True, **EXACT)
    session.feed(IDS[:20])
    ids, previous = [5] * 200_000, signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            session.feed(ids)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_close(session.feed(IDS[20:]), reference_logits(llama, IDS)[-1])


def test_threads_share_a_model(model, tunes):
    def decode(index):
        session = model.session(adapter=tunes[index % 4][0], chunks=1 + index % 3, **EXACT)
        return torch.stack([session.feed([token]) for token in IDS])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(decode, range(8)))
    for index, logits in enumerate(results):
        assert_close(logits, reference_logits(tunes[index % 4][1], IDS))


def test_a_busy_session_refuses_other_threads_and_finishes_its_reply(model, llama, tmp_path):
    session, idle = model.session(**EXACT), model.session()
    inside, go_on = threading.Event(), threading.Event()

    def wait(_, logits):
        inside.set()
        assert go_on.wait(60)
        return logits

    generation = session.generate(IDS, max_new_tokens=4, logits_processor=wait)
    calls = [
        *(
            partial(method, [9])
            for method in (session.feed, session.score, session.hidden_states, session.generate)
        ),
        *(session.fork, session.reset, generation.__next__),
        partial(session.rollback, 1),
        partial(session.chat, "hi"),
        partial(session.set_adapter, None),
        partial(session.save, tmp_path / "session"),
        partial(model.feed_batch, [idle, session], [[9], [9]]),
    ]
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(lambda: generation.token_ids)
        try:
            assert inside.wait(60)
            for call in calls:
                with pytest.raises(RuntimeError, match="Another thread is using this session"):
                    call()
        finally:
            go_on.set()
        assert reply.result() == reference_greedy(llama, IDS, 4)
        assert pool.submit(idle.feed, [9]).result().shape == session.feed([9]).shape


def test_a_processor_may_look_ahead_in_its_session_but_not_change_it(model, llama):
    session = model.session(**EXACT)

    def look_ahead(_, logits):
        session.fork().feed([9])
        session.score([9])
        session.rollback(1)
        return logits

    assert session.generate(IDS, max_new_tokens=4, logits_processor=look_ahead).token_ids == reference_greedy(
        llama, IDS, 4
    )
    before = session.tokens
    with pytest.raises(RuntimeError, match="logits_processor changed the session"):
        str(session.generate([5], logits_processor=lambda _, logits: session.feed([9])))
    assert session.tokens == before


@pytest.mark.posix
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_session_goes_on_in_a_forked_process(folder, llama, backend, tmp_path):
    session = tlu.load_model(folder, backend=backend).session(**EXACT)
    session.feed(IDS[:20])
    torch.ones(2**22).exp()  # Starts torch's pool of threads.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def child():
        twin = session.fork()
        twin.score(random_ids(230))  # Large enough for torch to use its threads.
        twin.fork().save(tmp_path / "session")
        assert torch.ones(2**22).sum() == 2**22
        sender.send(session.feed(IDS[20:]).tolist())

    process = context.Process(target=child)
    process.start()
    try:
        assert receiver.poll(60)
        logits = torch.tensor(receiver.recv())
    finally:
        process.kill()
        process.join()
    assert_close(logits, reference_logits(llama, IDS)[-1])
    assert_close(session.feed(IDS[20:]), logits)
