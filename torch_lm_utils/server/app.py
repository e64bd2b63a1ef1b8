"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from torch_lm_utils.server.answers import Answer, error_response, json_response
from torch_lm_utils.server.body import Body
from torch_lm_utils.server.errors import ApiError, ServerError, blaming_the_request
from torch_lm_utils.server.orders import Order, read_chat, read_completion
from torch_lm_utils.server.service import Service

MAX_BODY_BYTES = 8 * 2**20


def make_app(service: Service) -> Starlette:
    created = int(time.time())

    def card(name: str) -> dict[str, Any]:
        service.check_name(name)
        return {"id": name, "object": "model", "created": created, "owned_by": "torch_lm_utils"}

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, service.sessions))})

    async def model(request: Request) -> Response:
        return json_response(card(request.path_params["name"]))

    async def complete(read: Callable[[Body], Order], request: Request) -> Answer:
        data = await _read_body(request)
        with blaming_the_request():
            order = await asyncio.to_thread(lambda: read(Body(_parsed(data))))  # A large body takes seconds.
        return Answer(service, order)

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", partial(complete, read_chat), methods=["POST"]),
        Route("/v1/completions", partial(complete, read_completion), methods=["POST"]),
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


def _parsed(data: bytearray) -> Any:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is no number")

    try:
        return json.loads(data, parse_constant=refuse)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
        error = ApiError(error.status_code, message, headers=error.headers)
    elif not isinstance(error, ApiError):
        error = ServerError()
    return error_response(error)
