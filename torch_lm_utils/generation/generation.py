"""What users hold: the properties of a generation, and reading it with asyncio. reader.py runs it."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch_lm_utils.generation.output import StopReason
from torch_lm_utils.generation.reader import Reader
from torch_lm_utils.generation.request import Request
from torch_lm_utils.generation.rounds.queue import Condition
from torch_lm_utils.generation.scheduler import Scheduler
from torch_lm_utils.generation.stats import Stats
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.sampling.logprobs import TokenLogprob
from torch_lm_utils.text.replies.parsing import Reply


class Generation(Reader, ReadOnly):
    """The result of `generate` or `chat`: text that is computed as you read it.

    If you go on with its session before reading any of it, it first runs to its end. There are two ways to
    read it:

    - `for` or `async for` gives pieces of text as they come. They are whole characters, and join to `text`.
      `async for` computes on another thread, and cancelling its task cancels the generation.
    - `str()`, showing it in a notebook, or any property but `stats` and `request` runs it to its end.

    After a `break` or Ctrl-C, the session holds the prompt and the text so far, and you can read on later.
    If the first step fails, the session is as it was.

    Raises:
        RuntimeError: On reading, if another call has changed the session, or another thread is using it.
        UnsupportedError: On reading text, if the model has no tokenizer. `token_ids` needs none.
    """

    @property
    def request(self) -> Request:
        """Its progress so far, for a server: looking at this computes nothing."""
        return self._request

    @property
    def stats(self) -> Stats:
        """Token counts and speed so far, such as `stats.tokens_per_second`."""
        return self._request.stats

    @property
    def text(self) -> str:
        """All the new text, including any reasoning and tool calls, up to any stop string."""
        self._require_tokenizer()
        return self._run().text

    @property
    def token_ids(self) -> list[int]:
        """The ids of the new tokens, without the end-of-text token or a stop string."""
        return self._run().token_ids.copy()

    @property
    def stop_reason(self) -> StopReason:
        """Why the generation ended.

        It is `"eos"` for an end-of-text token, `"stop"` for a stop string, `"length"` for `max_new_tokens`,
        `"context"` if the session is full, or `"cancelled"`.
        """
        reason = self._run().stop_reason
        assert reason
        return reason

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        """An entry for each of `token_ids`, or None without the option `logprobs`.

        An entry has `.token_id`, `.logprob`, and as `.top` the likeliest `(token_id, logprob)` pairs, best
        first. They are the model's own, before any logits processor, penalty or temperature.
        """
        count, entries = len(self.token_ids), self._request.logprobs
        return None if entries is None else entries[:count]

    @property
    def content(self) -> str:
        """A chat reply's `text` without its reasoning and tool calls. From `generate`, all of `text`."""
        return self._reply().content

    @property
    def reasoning(self) -> str | None:
        """What a chat reply thought before it answered, without markers such as `<think>`, or None."""
        return self._reply().reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The calls that a chat reply makes to its `tools`. Nothing is run for you.

        Each is `{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`. If any call
        does not parse or names an unknown tool, the list is empty, and the calls stay in `content` as text.
        """
        return copy.deepcopy(self._reply().tool_calls)

    def cancel(self) -> None:
        """End the generation after the current step. Any thread may call this.

        The text so far is kept, and `stop_reason` becomes `"cancelled"` unless it had already ended.
        """
        self._request.cancel()

    def __iter__(self) -> Iterator[str]:
        self._require_tokenizer()
        return self

    async def wait(self, until: Condition | None = None) -> None:
        """Run it on another thread, to its end. Cancelling this cancels the generation.

        Args:
            until: To stop sooner. That thread calls it between steps, so it must be quick.
        """
        request, until, self._is_unread = self._request, until or (lambda: False), False

        def is_over() -> bool:
            return request.has_halted() or self._scheduler is not scheduler or until()

        while not (request.has_halted() or until()):
            scheduler = self._scheduler  # `Batch.add` may replace it meanwhile.
            try:
                await asyncio.wrap_future(scheduler.waiters.add(is_over, scheduler.run_until))
            except asyncio.CancelledError:
                self.cancel()
                scheduler = self._scheduler  # One more round, so that the cancellation takes effect.
                scheduler.waiters.add(request.has_halted, scheduler.run_until)
                raise
        if not until():
            request.raise_error()

    def __aiter__(self) -> AsyncIterator[str]:
        self._require_tokenizer()
        return _AsyncPieces(self)

    async def __anext__(self) -> str:
        await self.wait(self._has_new_piece)
        piece = next(self, None)
        if piece is None:
            raise StopAsyncIteration
        return piece

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        output = self._request.output
        return f"<Generation of {len(output.token_ids)} tokens, {output.stop_reason or 'unfinished'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text if self._request.assets.has_tokenizer else str(self.token_ids))

    def _require_tokenizer(self) -> None:
        _ = self._request.assets.tokenizer

    def _reply(self) -> Reply:
        text, form = self.text, self._request.reply_form
        return form.split(text, is_cut=self._request.output.is_cut) if form else Reply(text, None, [])

    def _join(self, scheduler: Scheduler) -> None:
        """Move to a batch's scheduler."""
        if scheduler is self._scheduler or self._request.output.stop_reason:
            return
        if self._scheduler.queue.is_shared:
            raise ValueError("This generation is in another batch.")
        with self._request.sequence.lock.held(wait=False), self._scheduler.queue.lock.held():
            self._scheduler = scheduler
            scheduler.queue.add(self._request)

    def _finish_if_unread(self) -> None:
        """For its session, which is about to go on. A cancelled one only has to stop."""
        request = self._request
        is_due = request.is_cancelled or (self._is_unread and request.is_up_to_date())
        if is_due and not self._scheduler.queue.is_calling():
            self._run()

    def _paused(self) -> AbstractContextManager[None]:
        """For its session: no round runs in this block."""
        return self._scheduler.queue.lock.held()


class _AsyncPieces(AsyncIterator[str]):
    """The iterator of one `async for`. It ends with the loop, and so sees a cancellation in its body."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._task: asyncio.Task[Any] | None = None

    async def __anext__(self) -> str:
        self._task = asyncio.current_task()
        return await anext(self._generation)

    def __del__(self) -> None:
        if self._task and self._task.cancelling():
            self._generation.cancel()
