"""Reading a generation is what runs it."""

from torch_lm_utils.generation.output import Output
from torch_lm_utils.generation.request import Request
from torch_lm_utils.generation.rounds.queue import Condition
from torch_lm_utils.generation.scheduler import Scheduler


class Reader:
    """The base of `Generation`: an iterator over the pieces of a request's text."""

    def __init__(self, request: Request) -> None:
        self._request, self._scheduler = request, Scheduler()
        self._scheduler.queue.add(request)
        self._is_unread, self._pieces_read = True, 0

    def __next__(self) -> str:
        try:
            pieces = self._run(until=self._has_new_piece).pieces
        except StopIteration as error:  # A loop would take it for the end of the text.
            raise RuntimeError("A hook or a logits_processor raised StopIteration.") from error
        text = pieces[self._pieces_read].text if self._has_new_piece() else ""
        if not text:  # Only the last piece can be empty.
            raise StopIteration
        self._pieces_read += 1
        return text

    def _has_new_piece(self) -> bool:
        return self._pieces_read < len(self._request.output.pieces)

    def _run(self, until: Condition = lambda: False) -> Output:
        """Run the scheduler on this thread, to the request's end or until the condition is true."""
        request, self._is_unread = self._request, False
        while not (request.output.stop_reason or until()):
            request.raise_error()
            with self._scheduler.queue.reading(request):  # Only a lock, and repair after Ctrl-C.
                self._scheduler.run_until(lambda: request.has_halted() or until())
        return request.output
