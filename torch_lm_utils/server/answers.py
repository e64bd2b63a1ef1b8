"""Running a request's choices, and giving them as one response or as chunks."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from operator import itemgetter

from torch_lm_utils.server.bodies import Body
from torch_lm_utils.server.choices import Choice
from torch_lm_utils.server.errors import ApiError, ServerError
from torch_lm_utils.server.fields import Json
from torch_lm_utils.server.service import Service


class Answer:
    """Its work starts at once, never waits for the client to read, and stops as soon as the client `left`."""

    def __init__(self, service: Service, body: Body, left: Awaitable[object]) -> None:
        self._service, self._body = service, body
        self._heading = {
            "id": f"{body.KIND.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": body.KIND.CHUNK_OBJECT if body.stream else body.KIND.OBJECT,
            "created": int(time.time()),
            "model": body.model,
        }
        self._tokens: Counter[str] = Counter()
        self._results: asyncio.Queue[list[Json] | Exception | None] = asyncio.Queue()
        """An empty list once the request is accepted, then choices or their deltas, and then None."""
        work = asyncio.create_task(self._run_all())
        asyncio.ensure_future(left).add_done_callback(lambda _: work.cancel())

    async def accepted(self) -> None:
        """Raises the `ApiError` that the request is refused with, if any, while a status can still say so."""
        await self._next()

    async def whole(self) -> Json:
        choices = sorted([choice async for choice in self._choices()], key=itemgetter("index"))
        return self._heading | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        for index in range(self._body.size):  # OpenAI's client needs the choices to first appear in order.
            for choice in self._body.KIND.opening(index):
                yield self._heading | {"choices": [choice]}
        async for choice in self._choices():
            yield self._heading | {"choices": [choice]}
        if self._body.stream_options.include_usage:
            yield self._heading | {"choices": [], "usage": self._usage()}

    async def _choices(self) -> AsyncIterator[Json]:
        while (choices := await self._next()) is not None:
            for choice in choices:
                yield choice

    async def _next(self) -> list[Json] | None:
        result = await self._results.get()
        if isinstance(result, Exception):
            raise result
        return result

    async def _run_all(self) -> None:
        """A choice that fails ends the others, and the reader gets its error."""
        try:
            with self._service.admitted(self._body):
                await self._service.check(self._body)
                self._results.put_nowait([])
                async with asyncio.TaskGroup() as choices:
                    for index in range(self._body.size):
                        choices.create_task(self._run(index))
            self._results.put_nowait(None)
        except* ApiError as errors:
            self._results.put_nowait(errors.exceptions[0])
        except* asyncio.CancelledError:
            self._results.put_nowait(ApiError(499, "The client has left."))
        except* Exception as errors:
            logging.getLogger(__name__).error("A generation failed.", exc_info=errors.exceptions[0])
            self._results.put_nowait(ServerError())

    async def _run(self, index: int) -> None:
        def report(choice: Choice) -> None:
            self._results.put_nowait(choice.progress())

        choice = await self._service.run(self._body, index, report if self._body.stream else None)
        self._results.put_nowait(choice.ending() if self._body.stream else [choice.whole()])
        self._tokens.update(choice.reply_tokens())
        if index % self._body.n == 0:  # A prompt counts once, however many choices it has.
            self._tokens.update(choice.prompt_tokens())

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._tokens["prompt"],
            "completion_tokens": self._tokens["completion"],
            "total_tokens": self._tokens["prompt"] + self._tokens["completion"],
            "prompt_tokens_details": {"cached_tokens": self._tokens["cached"]},
            "completion_tokens_details": {"reasoning_tokens": self._tokens["reasoning"]},
        }
