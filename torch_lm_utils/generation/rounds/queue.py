"""Which requests take part in each round."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

from torch_lm_utils.generation.request import Request
from torch_lm_utils.sequence.lock import FairLock

Condition: TypeAlias = Callable[[], bool]

# Prompts wait in line until they are among this many. Of those, the shortest goes first.
_MOST_PREFILLS = 64


class RequestQueue:
    """A request stays until it ends, or until nothing refers to its generation or its session."""

    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared
        """Whether it is a batch's."""
        self.lock = FairLock()
        """Held during a round. Whoever else holds it may use the requests' sequences."""
        self._waiting: deque[weakref.ref[Request]] = deque()
        self._running: weakref.WeakKeyDictionary[Request, None] = weakref.WeakKeyDictionary()
        self._is_in_round = False

    def __len__(self) -> int:
        requests = (reference() for reference in (*self._running.keyrefs(), *self._waiting.copy()))
        return sum(request is not None and not request.output.stop_reason for request in requests)

    def add(self, request: Request) -> None:
        """Take a request in from the next round. This never waits."""
        self._waiting.append(weakref.ref(request))

    def is_calling(self) -> bool:
        """Whether this thread is inside a round, and so in a user's hook or logits processor."""
        return self._is_in_round and self.lock.is_mine()

    @contextmanager
    def reading(self, request: Request) -> Iterator[None]:
        """Alone, a request keeps its session to this thread. In a batch, calls on that wait for a round."""
        with nullcontext() if self.is_shared else request.sequence.lock.held(wait=False):
            try:
                yield
            except KeyboardInterrupt:  # Between two rounds, the session can be ahead of the text.
                with self.lock.held():
                    if request.is_up_to_date():
                        request.repair()
                raise

    def rounds(self, is_met: Condition) -> Generator[list[Request], None, None]:
        """The requests of each round, until the condition is true. Closing it in mid-round repairs them."""
        if self.is_calling():
            raise RuntimeError("A logits_processor cannot read a generation of the batch that called it.")
        while not is_met():
            with self.lock.held():
                requests = self._admit()
                # A request that is out of date by now must not be repaired: its sequence is another's.
                up_to_date = [request for request in requests if request.is_up_to_date()]
                try:
                    self._is_in_round = True
                    requests = [request for request in requests if request.begin_round()]
                    if is_met():  # The request that was waited for may just have halted.
                        return
                    yield requests
                except BaseException:  # Ctrl-C can come between any two lines.
                    for request in up_to_date:
                        request.repair()
                    raise
                finally:
                    self._is_in_round = False

    def _admit(self) -> list[Request]:
        """Forget the requests that have ended, let in those that there is room for, and give all."""
        prefills = 0
        for request in list(self._running):
            if request.output.stop_reason:
                del self._running[request]
            elif not (request.is_decoding or request.error):
                prefills += 1
        while self._waiting and prefills < _MOST_PREFILLS:
            if newcomer := self._waiting[0]():
                self._running[newcomer] = None
                prefills += 1
            self._waiting.popleft()
        return list(self._running)
