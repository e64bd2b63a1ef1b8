"""Text as it is generated."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from torch_lm_utils.runtime.continuation import Continuation, StopReason
from torch_lm_utils.runtime.log import exclusively
from torch_lm_utils.runtime.logprobs import TokenLogprob
from torch_lm_utils.runtime.rounds import run_round
from torch_lm_utils.runtime.scheduler import Condition, Scheduler
from torch_lm_utils.text.replies import Reply


class Generation:
    """The result of `generate` or `chat`: text that is computed as you read it.

    A generation that is never read does nothing, and leaves its session unchanged, unless it is in a batch of
    which another is read. There are two ways to read it:

    - `for` or `async for` gives pieces of text as they come. They are whole characters, and join to `text`.
      `async for` computes on another thread, and cancelling its task cancels the generation.
    - `str()`, showing it in a notebook, or any property except `stats` first runs it to its end.

    After a `break` or Ctrl-C, the session holds the prompt and the text so far, and you can read on later.
    If the first step fails, the session is as it was.

    Attributes:
        stats: Token counts and speed so far, such as `stats.tokens_per_second`.

    Raises:
        RuntimeError: On reading, if another call has changed the session, or another thread is using it.
        UnsupportedError: On reading text, if the model has no tokenizer. `token_ids` needs none.
    """

    def __init__(self, continuation: Continuation) -> None:
        self.stats = continuation.stats
        self._own = continuation
        self._scheduler: Scheduler | None = None
        """The scheduler of its batch. Outside a batch, it gets its own when it is first awaited."""
        self._is_batched = False
        self._read = 0

    @property
    def text(self) -> str:
        """All the new text, including any reasoning and tool calls, up to any stop string."""
        _ = self._own.assets.tokenizer, self.stop_reason
        return self._own.text

    @property
    def token_ids(self) -> list[int]:
        """The ids of the new tokens, without the end-of-text token or a stop string."""
        _ = self.stop_reason
        return self._own.ids.copy()

    @property
    def stop_reason(self) -> StopReason:
        """Why the generation ended.

        It is `"eos"` for an end-of-text token, `"stop"` for a stop string, `"length"` for `max_new_tokens`,
        `"context"` if the session is full, or `"cancelled"`.
        """
        while self._own.reason is None:
            self._advance(self._own.has_halted)
            self._raise_error()
        return self._own.reason

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        """An entry for each of `token_ids`, or None without the option `logprobs`.

        An entry has `.token_id`, `.logprob`, and as `.top` the likeliest `(token_id, logprob)` pairs, best
        first. They are the model's own, before any logits processor, penalty or temperature.
        """
        scores, count = self._own.scores, len(self.token_ids)
        return None if scores is None else scores[:count]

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
        self._own.is_cancelled = True

    def __iter__(self) -> Iterator[str]:
        _ = self._own.assets.tokenizer
        return self

    def __next__(self) -> str:
        own = self._own
        if self._read == len(own.pieces):
            if own.reason is None:
                self._advance(self._has_news)
            if self._read == len(own.pieces):
                try:
                    self._raise_error()
                except StopIteration as error:  # A loop would take it for the end of the text.
                    raise RuntimeError("A hook or a logits_processor raised StopIteration.") from error
                raise StopIteration
        self._read += 1
        return own.pieces[self._read - 1]

    def __aiter__(self) -> AsyncIterator[str]:
        _ = self._own.assets.tokenizer
        return _AsyncPieces(self)

    async def __anext__(self) -> str:
        await self._until(self._has_news)
        if (piece := next(self, None)) is None:
            raise StopAsyncIteration
        return piece

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Generation of {len(self._own.ids)} tokens, {self._own.reason or 'unfinished'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text if self._own.tokenizer else str(self.token_ids))

    def _reply(self) -> Reply:
        text, form = self.text, self._own.reply_form
        return form.split(text) if form else Reply(text, None, [])

    def _has_news(self) -> bool:
        own = self._own
        return own.reason is not None or own.error is not None or self._read < len(own.pieces)

    def _raise_error(self) -> None:
        """Raise the error that halted it, if there is one. The next read tries again."""
        if self._own.error:
            try:
                raise self._own.error
            finally:
                self._own.error = None

    def _advance(self, is_met: Condition) -> None:
        if self._scheduler:
            self._scheduler.join(self._own, self)
            self._scheduler.run_until(is_met)
        else:
            exclusively((self._own.log,), partial(self._run_alone, is_met))

    def _run_alone(self, is_met: Condition) -> None:
        own = self._own
        try:
            while not is_met():
                run_round((own,))
        except BaseException:
            if own.version == own.log.version:  # Between two rounds, the log can be ahead of the text.
                own.recover()
            raise

    async def _until(self, is_met: Condition) -> None:
        """`_advance` on another thread. Cancelling this cancels the generation."""
        if is_met():
            return
        self._scheduler = self._scheduler or Scheduler()
        self._scheduler.join(self._own, self)
        try:
            await asyncio.wrap_future(self._scheduler.when(is_met))
        except asyncio.CancelledError:
            self.cancel()
            raise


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
