"""Which requests run, and when. A lone generation has a scheduler of its own."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import filterfalse
from typing import TypeAlias

from torch_lm_utils.generation.request import Request
from torch_lm_utils.generation.steps import accept_guess, decode, prefill
from torch_lm_utils.sequence.lock import FairLock
from torch_lm_utils.sequence.settings import TOKEN_BATCH

Condition: TypeAlias = Callable[[], bool]

# Prompts wait in line until they are among this many. Of those, the shortest goes first.
_MOST_PREFILLS = 64


class Scheduler:
    """Runs rounds while someone waits for a result, and at no other time.

    A round decodes a token for every request that is past its prompt, and then prefills about `TOKEN_BATCH`
    tokens. A request stays until it ends, or until nothing refers to its generation or its session.
    """

    def __init__(self) -> None:
        self.lock = FairLock()
        """Held during a round. Whoever else holds it may use the requests' sequences."""
        self._waiting: deque[weakref.ref[Request]] = deque()
        self._running: weakref.WeakKeyDictionary[Request, None] = weakref.WeakKeyDictionary()
        self._is_in_round = False
        self._waiters: dict[Future[None], Condition] = {}
        self._waiters_lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "torch_lm_utils batch")  # It starts at the first `when`.

    def __len__(self) -> int:
        requests = (reference() for reference in (*self._running.keyrefs(), *self._waiting.copy()))
        return sum(request is not None and not request.output.stop_reason for request in requests)

    def add(self, request: Request) -> None:
        """Take a request in from the next round. This never waits."""
        self._waiting.append(weakref.ref(request))

    def is_calling(self) -> bool:
        """Whether this thread is inside a round, and so in a user's hook or logits processor."""
        return self._is_in_round and self.lock.is_mine()

    def run_until(self, is_met: Condition) -> None:
        """Run rounds on this thread. A request that fails gets an `error`, and the others go on."""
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
                    needing_step = list(filterfalse(accept_guess, requests))
                    groups, prefills = _next_steps(needing_step)
                    decoding = len(requests) - len(prefills)
                    for group in groups:  # Guesses save a step only if all that decode share it.
                        decode(group, may_guess=len(group) == decoding)
                    room = TOKEN_BATCH
                    while prefills and room > 0:
                        room -= prefill(prefills.pop())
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

    def when(self, is_met: Condition) -> Future[None]:
        """`run_until` on the scheduler's own thread, for event loops. Cancel the future to stop waiting."""
        future: Future[None] = Future()
        with self._waiters_lock:
            if not self._waiters:
                self._thread.submit(self._run_for_waiters)
            self._waiters[future] = is_met
        return future

    def _run_for_waiters(self) -> None:
        try:
            self.run_until(self._wake_waiters)
        except BaseException as error:
            self._wake_waiters(error)

    def _wake_waiters(self, error: BaseException | None = None) -> bool:
        """End the waits that are over, or all of them with an `error`. Gives whether none is left."""
        with self._waiters_lock:
            for future, is_met in self._waiters.copy().items():
                failure = error
                try:
                    if not (error or future.cancelled() or is_met()):
                        continue
                except Exception as raised:  # A user's condition fails only its own wait.
                    failure = raised
                del self._waiters[future]
                if not future.set_running_or_notify_cancel():
                    continue
                if failure:
                    future.set_exception(failure)
                else:
                    future.set_result(None)
            return not self._waiters


def _next_steps(requests: Sequence[Request]) -> tuple[list[list[Request]], list[Request]]:
    """Groups that each share a decode step, and the requests that need a prefill, the shortest last."""
    prefills, groups = [], []
    last_group: dict[int, tuple[list[Request], int]] = {}  # With its tokens, by the size of its vocabulary.
    for request in requests:
        sequence = request.sequence
        uncached, exact_tokens = request.uncached(), sequence.backend.exact_tokens
        # One that decodes needs a prefill again if it has lost much of its cache, or any of an old adapter's.
        is_behind = uncached > exact_tokens or sequence.length - uncached < sequence.log.spans_end
        if not request.is_decoding or is_behind:
            prefills.append(request)
            continue
        group, tokens = last_group.get(sequence.weights.vocab_size, (None, 0))
        # A backend whose rounding always depends on the step has nothing to gain from short ones.
        if group is None or 1 < exact_tokens < tokens + uncached:
            group, tokens = [], 0
            groups.append(group)
        group.append(request)
        last_group[sequence.weights.vocab_size] = group, tokens + uncached
    return groups, sorted(prefills, key=Request.uncached)[::-1]
