"""A server on a free loopback port, in a thread of this process."""

import threading
from contextlib import contextmanager

import openai

from torch_lm_utils.server.listening import Listener, Server
from torch_lm_utils.server.service import Service


@contextmanager
def serving(model, adapters, *, api_key=None, is_local=True, origins=(), **settings):
    """Gives a client of it. With `is_local` false, it checks requests as it would on another address."""
    listener = Listener(port=0, api_key=api_key, origins=origins)
    listener.is_local = is_local
    server = Server(Service(model, adapters, **settings), listener)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with openai.OpenAI(
            base_url=listener.url, api_key=api_key or "-", max_retries=0, timeout=60
        ) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
