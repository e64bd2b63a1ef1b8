"""The models that a server offers, and the queue in front of their one batch."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

from torch_lm_utils.arguments import count_of
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import ContextOverflowError, Error
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.generation.prompt_cache import PromptCache
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.server.bodies import Body, ChatBody
from torch_lm_utils.server.choices import Choice
from torch_lm_utils.server.errors import ApiError, refusal
from torch_lm_utils.server.memory import MemoryBudget, available_bytes

GROWTH_TOKENS = 512
"""A reply of unknown length reserves memory for this many tokens at a time."""
# A slow schema holds up only its own thread. They are few, as each keeps memory after a long text.
_PREPARING_THREADS = 4
_Result = TypeVar("_Result")


class Service:
    """Runs generations for one event loop."""

    def __init__(
        self,
        model: Model,
        adapters: Mapping[str, Adapter | None],
        *,
        slots: int = 8,
        queue: int = 128,
        memory_mb: int | None = None,
        cache_mb: int = 1024,
        draft: Model | Literal["lookup", False] = "lookup",
        **session_options: Any,
    ) -> None:
        """Fails at once on what would fail every request, such as an adapter that does not fit.

        Args:
            adapters: By the name that clients ask for, with None for the model itself.
            slots: How many generations run at once.
            queue: How many more may wait.
            memory_mb: The memory for the running generations' states. By default, half of what is available.
            cache_mb: The memory for the states of earlier prompts, up to a quarter of what is available.
            draft: The `draft` option of every generation.
            session_options: For `Model.session`.
        """
        self._slots = asyncio.Semaphore(count_of("slots", slots, 1))
        self._places = self._free_places = slots + count_of("queue", queue)
        available = available_bytes(model.device)
        memory = available // 2 if memory_mb is None else count_of("memory_mb", memory_mb, 1) * 2**20
        self._memory = MemoryBudget(memory)
        self._cache = PromptCache(min(count_of("cache_mb", cache_mb) * 2**20, available // 4))
        self._batch = model.batch()
        self._running: set[Generation] = set()
        self._is_closed = False
        self._preparer = ThreadPoolExecutor(_PREPARING_THREADS, "torch_lm_utils server")
        self._defaults: dict[str, Any] = {"draft": draft, "max_new_tokens": model.config.max_length}
        self.sessions: dict[str, Callable[[], Session]] = {
            name: partial(model.session, adapter=adapter, **session_options)
            for name, adapter in adapters.items()
        }
        self._paths: set[str] = set()
        for new_session in self.sessions.values():
            request = new_session().generate("a", **self._defaults).request
            self._paths.update(file.origin for file in request.assets.files.values())
        self._max_length = request.sequence.settings.limit
        self._nbytes = request.nbytes_at
        """The most memory that a generation takes with so many tokens."""

    def check_name(self, name: str) -> None:
        if name not in self.sessions:
            message = f"There is no model {name!r:.100}. This server has {', '.join(self.sessions)}."
            raise ApiError(404, message, param="model", code="model_not_found")

    @contextmanager
    def admitted(self, body: Body) -> Iterator[None]:
        """Holds places for a request's generations, or refuses it."""
        self.check_name(body.model)
        count = body.size
        if count > self._places:
            raise ApiError(400, f"A request may ask for at most {self._places} choices in all.", param="n")
        if count > self._free_places:
            message = f"The queue is full: at most {self._places} choices can be under way. Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._free_places -= count
        try:
            yield
        finally:
            self._free_places += count

    async def check(self, body: Body) -> None:
        """Refuse a bad request before its answer begins. Nothing is kept, so waiting takes no memory."""
        for index in range(0, body.size, body.n):
            await self._prepare(body, index)

    async def run(self, body: Body, index: int, on_text: Callable[[Choice], None] | None) -> Choice:
        """Wait for a slot and for memory, and run one choice to its end. Cancelling this frees both."""
        async with self._slots:
            choice = await self._run(body, index, on_text)
            if isinstance(body, ChatBody) and choice.calls():
                stricter = await self._off_loop(body.stricter, choice.calls())
                choice.rewrite = await self._run(stricter, index, None) if stricter else None
        return choice

    def close(self) -> None:
        """Cancel all generations, those still to come included."""
        self._is_closed = True
        for generation in self._running:
            generation.cancel()

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ApiError(503, "The server is shutting down.")

    async def _run(self, body: Body, index: int, on_text: Callable[[Choice], None] | None) -> Choice:
        self._refuse_if_closed()
        choice = await self._prepare(body, index)
        length = self._length_to_reserve(choice.prompt_length, body.max_tokens)
        await self._memory.reserve(choice, self._nbytes(length))
        try:
            self._refuse_if_closed()
            await self._generate(choice, length, body.cache_scope, on_text)
        except Error as error:  # Such as a regex that proves too large part-way.
            raise refusal(error, self._paths) from None
        finally:
            self._memory.release(choice)
        if choice.generation.stop_reason == "cancelled":
            self._refuse_if_closed()
        return choice

    def _off_loop(self, work: Callable[..., _Result], *arguments: Any) -> Awaitable[_Result]:
        """For templating, tokenising and compiling schemas, which would hold up the event loop."""
        return asyncio.get_running_loop().run_in_executor(self._preparer, work, *arguments)

    async def _prepare(self, body: Body, index: int) -> Choice:
        try:
            choice = await self._off_loop(body.choice, index, self.sessions[body.model], self._defaults)
        except ContextOverflowError:  # Some clients know this error by OpenAI's words.
            cause = f"This model's maximum context length is {self._max_length} tokens"
        except (TypeError, ValueError, RecursionError) as error:
            raise refusal(error, self._paths) from None
        else:
            needed, total = self._nbytes(choice.prompt_length), self._memory.total
            if needed <= total:
                return choice
            cause = f"The prompt's cache needs {format_bytes(needed)} of the server's {format_bytes(total)}"
        message = f"{cause}. Please reduce the length of the {body.PROMPT}."
        raise ApiError(400, message, param=body.PROMPT, code="context_length_exceeded")

    def _length_to_reserve(self, prompt_length: int, max_new_tokens: int | None) -> int:
        """That of the whole reply, if it is known and can ever fit. Otherwise the reply grows as it goes."""
        if max_new_tokens is not None and self._nbytes(prompt_length + max_new_tokens) <= self._memory.total:
            return prompt_length + max_new_tokens
        return prompt_length + GROWTH_TOKENS

    async def _generate(
        self, choice: Choice, length: int, scope: bytes, on_text: Callable[[Choice], None] | None
    ) -> None:
        """Run a choice that has memory for `length` tokens, until it halts or can get no more."""
        generation, loop, pieces_seen = choice.generation, asyncio.get_running_loop(), 0
        request = generation.request

        def needs_memory() -> bool:
            """Called on the batch's thread after each round, so that it never waits for the event loop."""
            nonlocal pieces_seen
            if on_text and pieces_seen < len(request.output.pieces):
                pieces_seen = len(request.output.pieces)
                loop.call_soon_threadsafe(on_text, choice)
            return request.sequence.length > length and not request.is_cancelled

        if request.prompt_logprobs is None:
            self._cache.reuse(request, scope, choice.system_length)
        self._running.add(self._batch.add(generation))
        try:
            while not request.output.stop_reason:
                await generation.wait(until=needs_memory)
                length += GROWTH_TOKENS
                if not request.output.stop_reason and not self._memory.grow(choice, self._nbytes(length)):
                    generation.cancel()
        except asyncio.CancelledError:
            await generation.wait()  # A step may be under way.
            raise
        finally:
            self._running.remove(generation)
            if request.output.stop_reason:
                self._cache.keep(request, scope)
