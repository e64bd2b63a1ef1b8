"""Errors in OpenAI's shape."""

import json
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """What a client is told in place of a reply. `param` is the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")


class ServerError(ApiError):
    """Stands for an unexpected error, whose own message could show anything."""

    def __init__(self) -> None:
        super().__init__(500, "The server failed. Its log has the cause.")


def refusal(error: Exception, paths: Iterable[str]) -> ApiError:
    """An error of the library's as a 400. Of the server's `paths`, it shows only the last part."""
    message = "The request is nested too deeply." if isinstance(error, RecursionError) else str(error)
    for path in paths:
        message = message.replace(path, PurePath(path).name)
    return ApiError(400, message[:2000])
