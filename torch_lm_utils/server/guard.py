"""Who may use the server."""

import ipaddress
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from torch_lm_utils.server.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class Guard(CORSMiddleware):
    """Checks each request's key, if the server has one, and lets in the pages of loopback and of `origins`.

    Any web page can make a browser send requests to loopback, by its address or under the page's own name. So
    a server there refuses any other Host or Origin. Only a browser's preflight, which cannot have one, needs
    no key.
    """

    def __init__(
        self, app: ASGIApp, *, is_local: bool, api_key: str | None, origins: Collection[str]
    ) -> None:
        super().__init__(self._with_key, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
        self._routes, self._is_local, self._api_key = app, is_local, api_key or ""

    def is_allowed_origin(self, origin: str) -> bool:
        return _names_loopback(origin.partition("://")[2]) or super().is_allowed_origin(origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        app: ASGIApp = super().__call__
        if self._is_local and not _names_loopback(headers.get("host", "")):
            app = ApiError(403, "The Host header must be localhost or a loopback address.").response()
        elif self._is_local and "origin" in headers and not self.is_allowed_origin(headers["origin"]):
            app = ApiError(403, "Another site's pages need to be named with --allow-origin.").response()
        await app(scope, receive, send)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._routes
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode(), self._api_key.encode()) and scheme.lower() == "bearer"
        if self._api_key and not is_right:
            message = 'The API key is wrong or missing. Send it as "Authorization: Bearer KEY".'
            challenge = {"WWW-Authenticate": "Bearer"}
            app = ApiError(401, message, code="invalid_api_key", headers=challenge).response()
        await app(scope, receive, send)


def is_loopback(host: str) -> bool:
    """Whether `host` can only mean this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _names_loopback(authority: str) -> bool:
    match = _AUTHORITY.fullmatch(authority)
    return match is not None and is_loopback(match["ipv6"] or match["name"])
