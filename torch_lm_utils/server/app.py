"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from torch_lm_utils.server.answers import Answer
from torch_lm_utils.server.bodies import Body, ChatBody, CompletionBody
from torch_lm_utils.server.errors import ApiError, ServerError
from torch_lm_utils.server.fields import Json
from torch_lm_utils.server.responses import ResponseEvents, ResponsesBody
from torch_lm_utils.server.service import Service

MAX_BODY_BYTES = 8 * 2**20


def make_app(service: Service) -> Starlette:
    created = int(time.time())

    def card(name: str) -> Json:
        service.check_name(name)
        return {"id": name, "object": "model", "created": created, "owned_by": "torch_lm_utils"}

    async def models(request: Request) -> Response:
        return _json({"object": "list", "data": list(map(card, service.sessions))})

    async def model(request: Request) -> Response:
        return _json(card(request.path_params["name"]))

    async def health(request: Request) -> Response:
        return _json({"status": "ok"})

    async def complete(kind: type[Body], request: Request) -> Response:
        body = await asyncio.to_thread(kind.parse, await _read_body(request))  # A large one takes seconds.
        answer = Answer(service, body, request.receive())  # All that can still come is the disconnect.
        await answer.accepted()
        if isinstance(body, ResponsesBody):
            events = ResponseEvents(body)
            if body.stream:
                return _stream(_event(event) async for event in events.stream(answer.chunks()))
            return _json(events.whole(await answer.whole()))
        return _stream(_chunk_events(answer)) if body.stream else _json(await answer.whole())

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", partial(complete, ChatBody), methods=["POST"]),
        Route("/v1/completions", partial(complete, CompletionBody), methods=["POST"]),
        Route("/v1/responses", partial(complete, ResponsesBody), methods=["POST"]),
    ]
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _on_error))


async def _read_body(request: Request) -> bytearray:
    data, announced = bytearray(), int(request.headers.get("content-length", 0))
    if announced <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                break
    if max(announced, len(data)) > MAX_BODY_BYTES:
        raise ApiError(413, f"A request's body may have at most {MAX_BODY_BYTES >> 20} MiB.")
    return data


def _json(content: Json) -> Response:
    """Encodes as ASCII, because text from a request may hold lone surrogates, which UTF-8 cannot."""
    return Response(json.dumps(content), media_type="application/json")


def _stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def _event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


async def _chunk_events(answer: Answer) -> AsyncIterator[str]:
    try:
        async for chunk in answer.chunks():
            yield _event(chunk)
        yield "data: [DONE]\n\n"
    except ApiError as error:  # The status has already been sent.
        yield _event(error.body())


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
        error = ApiError(error.status_code, message, headers=error.headers)
    elif not isinstance(error, ApiError):
        error = ServerError()
    return error.response()
