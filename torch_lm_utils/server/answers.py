"""Carrying out an order, and sending the result whole or as server-sent events."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from operator import itemgetter
from typing import TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from torch_lm_utils.server.body import Json
from torch_lm_utils.server.choices import Choice, Usage
from torch_lm_utils.server.errors import ApiError, ServerError
from torch_lm_utils.server.orders import Order
from torch_lm_utils.server.service import Service

_Results: TypeAlias = asyncio.Queue[Json | ApiError | None]

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer:
    """An ASGI response that stops working as soon as its client has left."""

    def __init__(self, service: Service, order: Order) -> None:
        self._service, self._order = service, order
        self._usages: dict[int, Usage] = {}
        self._places = ExitStack()
        """Closed when the last choice ends, however much the client has yet to read."""
        self._heading = {
            "id": f"{order.kind.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": order.kind.CHUNK_OBJECT if order.stream else order.kind.OBJECT,
            "created": int(time.time()),
            "model": order.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can come.
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if not work.cancel():
                work.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, order = self._service, self._order
        service.check_name(order.model)
        with self._places:
            self._places.enter_context(service.admitted(order.size))
            await service.check(order)
            async with aclosing(self._results()) as results:
                if order.stream:
                    return await self._stream(results, send)
                found = sorted([result async for result in results], key=itemgetter("index"))
        await json_response(self._heading | {"choices": found, "usage": self._usage()})(scope, receive, send)
        return None

    async def _stream(self, results: AsyncGenerator[Json, None], send: Send) -> None:
        async def event(data: str, *, more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more}
            )

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for result in results:
                await event(json.dumps(self._heading | {"choices": [result]}))
        except ApiError as error:  # The status has already been sent.
            return await event(json.dumps(error.body()), more=False)
        if self._order.include_usage:
            await event(json.dumps(self._heading | {"choices": [], "usage": self._usage()}))
        return await event("[DONE]", more=False)

    async def _results(self) -> AsyncGenerator[Json, None]:
        """The results of all choices, as they come. Generation never waits for the client to read them."""
        results: _Results = asyncio.Queue()
        indices = range(self._order.size)
        if self._order.stream:  # OpenAI's client needs the choices to first appear in order.
            for index in indices:
                results.put_nowait(self._order.kind.opening(index))
        tasks = [asyncio.create_task(self._run(index, results)) for index in indices]
        try:
            while len(self._usages) < len(indices) or not results.empty():
                if isinstance(result := await results.get(), ApiError):
                    raise result
                if result:
                    yield result
        finally:
            while tasks:
                tasks.pop().cancel()

    async def _run(self, index: int, results: _Results) -> None:
        def report(choice: Choice) -> None:
            results.put_nowait(choice.progress())

        order, usage = self._order, Usage(0, 0, 0)
        try:
            choice = await self._service.run(order, index, report if order.stream else None)
            results.put_nowait(choice.ending() if order.stream else choice.whole())
            usage = choice.usage()
        except ApiError as error:
            results.put_nowait(error)
        except Exception:
            logging.getLogger(__name__).exception("A generation failed.")
            results.put_nowait(ServerError())
        self._usages[index] = usage
        if len(self._usages) == order.size:
            self._places.close()

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [usage for index, usage in self._usages.items() if index % self._order.n == 0]
        prompt = sum(each.prompt for each in firsts)
        completion = sum(each.completion for each in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached for each in firsts)},
        }


def json_response(content: Json) -> Response:
    """Encodes as ASCII, because text from a request may hold lone surrogates, which UTF-8 cannot."""
    return Response(json.dumps(content), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(json.dumps(error.body()), error.status, error.headers, "application/json")
