"""The loop: each round prefills some of the prompts, and then gives all other requests a token."""

from collections.abc import Sequence
from contextlib import closing
from time import perf_counter

from torch_lm_utils.generation.drafts.speculation import speculate
from torch_lm_utils.generation.request import Request
from torch_lm_utils.generation.rounds.planning import may_join, shared_steps, split_round
from torch_lm_utils.generation.rounds.queue import Condition, RequestQueue
from torch_lm_utils.generation.rounds.waiters import Waiters
from torch_lm_utils.sequence.settings import TOKEN_BATCH
from torch_lm_utils.sequence.stepping import for_sampling, run_model


class Scheduler:
    """A lone generation has its own, and a `Batch` shares one. It runs only while someone waits for text."""

    def __init__(self, *, is_shared: bool = False) -> None:
        self.queue = RequestQueue(is_shared)
        self.waiters = Waiters()  # Only for asyncio.

    def run_until(self, is_met: Condition) -> None:
        """Each round begins with the requests that the queue has admitted, and that have not ended."""
        with closing(self.queue.rounds(is_met)) as rounds:
            for admitted in rounds:
                requests = speculate(admitted)  # Leaves out any that got this round's token from a guess.
                batch, prefills = split_round(requests)  # The shortest prompt comes last.
                budget = TOKEN_BATCH
                while prefills and budget > 0:
                    budget -= prefill(prefills.pop(), batch)
                for step in shared_steps(batch):
                    decode(step)


def prefill(request: Request, batch: list[Request]) -> int:
    """Run the next slice of its prompt, and give that slice's size. The last usually joins `batch`."""
    size = 0
    with request.attempt(perf_counter()):
        part = request.prompt_slice()
        size = part.segment.tokens
        if part.is_last and may_join(request, batch):
            batch.append(request)
            return size
        if request.prompt_logprobs is None or request.is_decoding:
            logits = for_sampling(run_model([part], "logits" if part.is_last else "nothing"))
        else:  # A server wants the prompt scored.
            logits = request.prompt_logprobs.score_slice(part)
        if part.is_last:
            request.advance(logits[-1])
    return size


def decode(batch: Sequence[Request]) -> None:
    """Run each request's last tokens, all in one forward pass, and choose the next."""
    started = perf_counter()
    try:
        logits = for_sampling(run_model([request.decode_slice() for request in batch], "logits"))
    except Exception as error:
        _fail_or_retry_alone(batch, error)
        return
    for request, row in zip(batch, logits, strict=True):
        with request.attempt(started):
            request.advance(row)


def _fail_or_retry_alone(batch: Sequence[Request], error: Exception) -> None:
    """A shared pass does not say whose fault an error was."""
    if len(batch) == 1:
        batch[0].fail(error)
    else:
        for request in batch:
            decode([request])
