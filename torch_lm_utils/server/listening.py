"""The socket, and uvicorn on it."""

import asyncio
import re
import socket
from collections.abc import Sequence

import uvicorn

from torch_lm_utils.arguments import count_of
from torch_lm_utils.server.app import make_app
from torch_lm_utils.server.guard import Guard, is_loopback
from torch_lm_utils.server.service import Service

GRACE_SECONDS = 3
"""How long the requests that are under way may go on once the server is told to stop."""
# After that, how long it waits for the step that is under way, and for clients to read their errors.
_LAST_SECONDS = 5
UNREAD_SECONDS = 60
"""On Linux, a client that reads nothing for this long is disconnected, which frees what waits to be sent."""


class Listener:
    """An open port. Make it first, so that a mistake shows before a model has taken minutes to load."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        origins: Sequence[str] = (),
    ) -> None:
        """Port 0 takes any that is free. Raises ValueError for a `host` beyond loopback with no `api_key`."""
        self.is_local, self.api_key = is_loopback(host), api_key
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise ValueError("An API key must be one or more ASCII letters, digits or signs, with no spaces.")
        if not self.is_local and api_key is None:
            raise ValueError(f"Other machines could reach a server on {host!r}, so it needs an --api-key.")
        self.origins = [origin.lower().removesuffix("/") for origin in origins]
        if not all(re.fullmatch(r"[\w+.-]+://[^/*\s]+", origin) for origin in self.origins):
            raise ValueError("An origin is a scheme, a host and any port, such as https://example.com:8443.")
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        self.socket = socket.create_server((host, count_of("port", port, 0, 65535)), family=family)
        # Connections inherit this. Without it, a token could wait 40 ms for the next to join it.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
        self.url = f"http://{name}:{self.socket.getsockname()[1]}/v1"


class Server(uvicorn.Server):
    """`run` serves until a signal comes, or `should_exit` is set. uvicorn then raises that signal again."""

    def __init__(self, service: Service, listener: Listener) -> None:
        app = make_app(service)
        config = uvicorn.Config(
            Guard(app, is_local=listener.is_local, api_key=listener.api_key, origins=listener.origins),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # Longer than clients keep a connection, so none closes under them.
            timeout_graceful_shutdown=GRACE_SECONDS + _LAST_SECONDS,
        )
        super().__init__(config)
        self._service, self._socket = service, listener.socket

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self._socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._service.close)
        await super().shutdown([self._socket])
