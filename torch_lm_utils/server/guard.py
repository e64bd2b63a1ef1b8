"""Who may use the server."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from torch_lm_utils.server.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class Guard:
    """Checks each request's key, if the server has one.

    A web page can make a browser send requests to loopback, by its address or under the page's own name. So a
    server there also wants Host and Origin to be loopback's.
    """

    def __init__(self, app: ASGIApp, *, is_local: bool, api_key: str | None) -> None:
        self._app, self._is_local, self._api_key = app, is_local, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._is_local and not _names_loopback(headers.get("host", "")):
            return ApiError(403, "The Host header must be localhost or a loopback address.")
        if (
            self._is_local
            and "origin" in headers
            and not _names_loopback(headers["origin"].partition("://")[2])
        ):
            return ApiError(403, "This server takes no requests from other sites' pages.")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._api_key.encode())
        ):
            message = 'The API key is wrong or missing. Send it as "Authorization: Bearer KEY".'
            return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return None


def is_loopback(host: str) -> bool:
    """Whether `host` can only mean this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _names_loopback(authority: str) -> bool:
    found = _AUTHORITY.fullmatch(authority)
    return found is not None and is_loopback(found["ipv6"] or found["name"])
