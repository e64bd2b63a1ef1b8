"""`cancel` and `async for`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import torch_lm_utils as tlu
from support.parity import random_ids, scripted
from support.steps import step_sizes

IDS = random_ids(12)
LONG = {"max_new_tokens": 200, "ignore_eos": True}


@pytest.fixture
def model(folder):
    return tlu.load_model(folder, backend="native")


class Gate:
    """A processor that says "aaa...", and stops inside the step of token `index` until it is opened."""

    def __init__(self, model, index):
        self.reached, self.opened = threading.Event(), threading.Event()
        self._say, self._left = scripted([model.tokenizer.token_id("a")] * 200), index

    def __call__(self, ids, logits):
        if not self._left:
            self.reached.set()
            assert self.opened.wait(60)
        self._left -= 1
        return self._say(ids, logits)


async def collected(generation):
    return [piece async for piece in generation]


def test_cancel_from_another_thread_ends_it_after_the_step_and_the_chat_goes_on(model):
    session, gate = model.session(), Gate(model, 3)
    generation = session.chat("hi", logits_processor=gate, max_new_tokens=99)
    with ThreadPoolExecutor(1) as pool:
        text = pool.submit(str, generation)
        assert gate.reached.wait(60)
        generation.cancel()
        gate.opened.set()
    assert (text.result(), generation.stop_reason) == ("aaaa", "cancelled")
    assert session.messages[-1]["content"] == "".join(generation) == "aaaa"
    assert session.chat("ho", max_new_tokens=0).stats.prompt_tokens < 30


def test_cancel_before_the_start_or_after_the_end_changes_nothing(model):
    session = model.session()
    unread, finished = session.generate(IDS), model.generate(IDS, max_new_tokens=2, ignore_eos=True)
    assert finished.stop_reason == "length"
    unread.cancel()
    finished.cancel()
    assert (list(unread), unread.stop_reason, session.position) == ([], "cancelled", 0)
    assert finished.stop_reason == "length"


def test_async_for_gives_the_same_pieces_lazily_and_raises_the_same_errors(model):
    async def main():
        options = {"temperature": 1.0, "seed": 1, "max_new_tokens": 20}
        assert await collected(model.generate(IDS, **options)) == list(model.generate(IDS, **options))
        session = model.session()
        generation = session.generate(IDS, logits_processor=Gate(model, -1), max_new_tokens=9)
        async for _ in generation:
            break
        await asyncio.sleep(0.02)
        assert session.position == len(IDS) + 1 and generation.text == "a" * 9
        with pytest.raises(ZeroDivisionError):
            await collected(model.generate(IDS, logits_processor=lambda *_: 1 / 0))

    asyncio.run(main())


def test_the_loop_runs_during_a_step_and_cancelling_the_task_cancels_it(model):
    async def main():
        session, gate = model.session(), Gate(model, 2)
        generation = session.generate(IDS, logits_processor=gate, **LONG)
        task = asyncio.create_task(collected(generation))
        while not gate.reached.is_set():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        threading.Timer(0.02, gate.opened.set).start()
        assert session.fork().position == len(IDS) + 3  # It waits for the step, and does not raise.
        assert (generation.stop_reason, generation.text) == ("cancelled", "aaa")

    asyncio.run(main())


def test_a_timeout_in_the_body_of_the_loop_cancels_it_too(model):
    async def main():
        generation = model.generate(IDS, logits_processor=Gate(model, -1), **LONG)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit:
                async for _ in generation:
                    limit.reschedule(0)
                    await asyncio.sleep(60)
        assert (generation.stop_reason, generation.text) == ("cancelled", "a")

    asyncio.run(main())


def test_tasks_share_a_batch(model, tunes):
    def start(i):
        options = {"temperature": 1.0, "seed": i, "max_new_tokens": 40, "ignore_eos": True}
        return model.generate(IDS, adapter=tunes[i % 4][0], **options)

    async def main():
        batch = model.batch()
        return await asyncio.gather(*[collected(batch.add(start(i))) for i in range(8)])

    with step_sizes() as sizes:
        found = asyncio.run(main())
    assert found == [list(start(i)) for i in range(8)] and sizes == [len(IDS) * 8] + [8] * 39


def test_a_condition_that_raises_fails_only_its_own_wait(model):
    batch = model.batch()
    first, second = (batch.add(model.generate(IDS, **LONG)) for _ in range(2))

    async def main():
        failing = second.wait(until=lambda: second.stats.new_tokens and 1 / 0)
        return await asyncio.gather(first.wait(), failing, return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [type(None), ZeroDivisionError]
    assert first.token_ids == second.token_ids == model.generate(IDS, **LONG).token_ids
