"""The models that a server offers, and the queue in front of their one batch."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from torch_lm_utils.arguments import count_of
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.generation import Generation
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.prompt_cache import PromptCache
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.server.choices import Choice
from torch_lm_utils.server.errors import ApiError
from torch_lm_utils.server.orders import Order


class Service:
    """Runs generations for one event loop."""

    def __init__(
        self,
        model: Model,
        adapters: Mapping[str, Adapter | None],
        *,
        slots: int = 8,
        queue: int = 128,
        cache_mb: int = 1024,
        draft: Model | Literal["lookup", False] = "lookup",
        **session_options: Any,
    ) -> None:
        """Fails at once on what would fail every request, such as an adapter that does not fit.

        Args:
            adapters: By the name that clients ask for, with None for the model itself.
            slots: How many generations run at once.
            queue: How many more may wait.
            cache_mb: The memory for the states of earlier prompts.
            draft: The `draft` option of every generation.
            session_options: For `Model.session`.
        """
        self._slots = asyncio.Semaphore(count_of("slots", slots, 1))
        self._places = self._free_places = slots + count_of("queue", queue)
        self._batch, self._cache = model.batch(), PromptCache(count_of("cache_mb", cache_mb) * 2**20)
        self._running: set[Generation] = set()
        self._is_closed = False
        # One thread keeps requests in order, and each thread holds memory after tokenising a long text.
        self._preparer = ThreadPoolExecutor(1, "torch_lm_utils server")
        self._defaults: dict[str, Any] = {"draft": draft, "max_new_tokens": model.config.max_length}
        self.sessions: dict[str, Callable[[], Session]] = {
            name: partial(model.session, adapter=adapter, **session_options)
            for name, adapter in adapters.items()
        }
        for new_session in self.sessions.values():
            new_session().generate("a", **self._defaults)

    def check_name(self, name: str) -> None:
        if name not in self.sessions:
            message = f"There is no model {name!r:.100}. This server has {', '.join(self.sessions)}."
            raise ApiError(404, message, param="model", code="model_not_found")

    @contextmanager
    def admitted(self, count: int) -> Iterator[None]:
        """Holds places for a request's `count` generations, or refuses it."""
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

    async def prepare(self, order: Order) -> list[Choice]:
        """Templates, tokenises and compiles schemas, away from the event loop."""
        work = self._preparer.submit(order.choices, self.sessions[order.model], self._defaults)
        return await asyncio.wrap_future(work)

    async def run(self, generation: Generation, on_piece: Callable[[], None] | None) -> None:
        """Wait for a slot, and run an unread `generation` to its end. Cancelling this frees the slot."""
        own, loop, seen = generation._own, asyncio.get_running_loop(), 0
        assert own.prompt
        _, prompt = own.prompt

        def has_halted() -> bool:
            """Called on the batch's thread after each round, so that it never waits for the event loop."""
            nonlocal seen
            if own.has_halted():
                return True
            if on_piece and seen < len(own.pieces):
                seen = len(own.pieces)
                loop.call_soon_threadsafe(on_piece)
            return False

        async with self._slots:
            if self._is_closed:
                generation.cancel()
            elif own.prompt_scores is None:
                self._cache.lend(own, prompt)
            self._running.add(self._batch.add(generation))
            try:
                await generation._until(has_halted)
            finally:
                await generation._until(own.has_halted)  # If it was cancelled, a step may be under way.
                self._running.remove(generation)
                if own.reason:
                    self._cache.keep(own, prompt)
        generation._raise_error()

    def close(self) -> None:
        """Cancel all generations, those still to come included."""
        self._is_closed = True
        for generation in self._running:
            generation.cancel()
