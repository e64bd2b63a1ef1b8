"""Generations that advance together, for readers on any thread or event loop."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeAlias

from torch_lm_utils.runtime.continuation import Continuation
from torch_lm_utils.runtime.fair_lock import FairLock
from torch_lm_utils.runtime.log import TokenLog
from torch_lm_utils.runtime.rounds import run_round

Condition: TypeAlias = Callable[[], bool]

# How long to wait when every member's session is in another thread's hands.
_PAUSE_SECONDS = 0.001


class Scheduler:
    """Runs rounds of its members while someone waits for one of them, and at no other time.

    A thread that waits runs the rounds itself. For event loops, the scheduler has a thread of its own.
    """

    def __init__(self) -> None:
        self.members: dict[Continuation, weakref.ref[object]] = {}
        """Each with its `Generation`, which is abandoned once nothing else refers to it."""
        self._lock = FairLock()
        self._is_in_round = False
        self._waiters: dict[Future[None], Condition] = {}
        self._waiters_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "torch_lm_utils batch")

    def join(self, own: Continuation, generation: object) -> None:
        """Take `own` in from the next round until it halts. This never waits."""
        self.members[own] = weakref.ref(generation)

    def run_until(self, is_met: Condition) -> None:
        while not is_met():
            self._lock.holding(partial(self._round, is_met))

    def when(self, is_met: Condition) -> Future[None]:
        """`run_until` on the scheduler's thread. Cancel the future to stop waiting."""
        future: Future[None] = Future()
        with self._waiters_lock:
            if not self._waiters:
                self._executor.submit(self._serve_waiters)
            self._waiters[future] = is_met
        return future

    def _serve_waiters(self) -> None:
        try:
            while self._wake(None):
                self._lock.holding(partial(self._round, self._has_news))
            if any(own.is_cancelled for own in self.members.copy()):  # Lets go of their caches.
                self._lock.holding(partial(self._round, lambda: True))
        except BaseException as error:
            self._wake(error)

    def _has_news(self) -> bool:
        return any(future.cancelled() or is_met() for future, is_met in self._waiters.copy().items())

    def _wake(self, error: BaseException | None) -> bool:
        """End the waits that are over, or all of them with an `error`. Gives whether any are left."""
        with self._waiters_lock:
            for future, is_met in self._waiters.copy().items():
                if error or future.cancelled() or is_met():
                    del self._waiters[future]
                    if future.set_running_or_notify_cancel():
                        future.set_exception(error) if error else future.set_result(None)
            return bool(self._waiters)

    def _round(self, is_met: Condition) -> None:
        """See off the members that are leaving, and then run a round if that is still needed."""
        if self._is_in_round:
            raise RuntimeError("A logits_processor cannot read a generation of the batch that called it.")
        thread, claimed = threading.get_ident(), []
        running: dict[TokenLog, Continuation] = {}
        try:
            self._is_in_round = True
            for own, generation in self.members.copy().items():
                log = own.log
                if generation() is None:
                    own.is_cancelled = True
                # Python switches threads only at calls and loops, so no other can claim it in between.
                if log.owner is None:
                    log.owner, log.round_lock = thread, self._lock
                    claimed += [log]
                if log.owner == thread and own.can_go_on(follow_adapter=True):
                    running.setdefault(log, own)
            if not is_met():
                run_round([*running.values()]) if running else time.sleep(_PAUSE_SECONDS)
        finally:
            self._is_in_round = False
            for log in claimed:
                log.owner = log.round_lock = None
            for own in self.members.copy():
                if own.reason or own.error:
                    del self.members[own]
