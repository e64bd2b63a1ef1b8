"""One round of some generations: a token for each that is decoding, and a slice of each prompt that has room.

Each gets the bits that it would get alone. A slice of a prompt is a step of its own, and decoded tokens share
steps of up to `Backend.exact_tokens`. This runs for each token from cold caches, so it has loops where
comprehensions, which are calls, would do.
"""

from collections.abc import Sequence
from time import perf_counter

from torch_lm_utils.runtime.continuation import Continuation
from torch_lm_utils.runtime.drafts.step import drafted_logits
from torch_lm_utils.runtime.log import TOKEN_BATCH, Inputs, edited
from torch_lm_utils.runtime.sampling import Floats
from torch_lm_utils.runtime.stepping import as_array, next_logits


def run_round(running: Sequence[Continuation]) -> None:
    """Advance these, whose logs this thread owns. One that fails gets an `error`, and the others go on."""
    decoding: list[Continuation] = []
    prompted: list[Continuation] = []
    waiting = []
    try:
        for each in running:
            if each.can_go_on():
                (prompted if each.prompt else decoding).append(each)
        for each in decoding:
            started = perf_counter()
            if (logits := each.log.take_ahead()) is None:
                waiting.append(each)
            else:
                each.stats.kept_guesses += 1
                _take(each, logits, started)
        for group in _groups(waiting) if len(waiting) > 1 else [waiting] if waiting else ():
            _decode(group, may_guess=len(group) == len(decoding))
        if prompted:
            _feed_prompts(prompted)
    except BaseException:
        for each in (*decoding, *prompted):
            each.recover()
        raise


def _groups(waiting: Sequence[Continuation]) -> list[list[Continuation]]:
    """Those that can share a step. A backend whose rounding always depends on the step takes them all."""
    exact = waiting[0].log.base.backend.exact_tokens
    groups: list[list[Continuation]] = []
    rows, last_size = 0, None
    for each in sorted(waiting, key=lambda each: each.log.binding.weights.vocab_size):
        missing, size = each.log.missing(), each.log.binding.weights.vocab_size
        if size != last_size or rows + missing > exact > 1:
            groups.append([])
            rows, last_size = 0, size
        groups[-1].append(each)
        rows += missing
    return groups


def _decode(group: Sequence[Continuation], *, may_guess: bool) -> None:
    """A token for each, from one step. That takes guesses too, if all have a draft and there is room."""
    started, logs, drafts = perf_counter(), [], []
    for each in group:
        logs.append(each.log)
        if each.draft:
            drafts.append(each.draft)
    try:
        if may_guess and len(drafts) == len(logs) and len(logs) in logs[0].base.step_costs:
            rows = drafted_logits(drafts)
        else:
            rows = as_array(next_logits(logs))
    except Exception as error:
        if len(group) == 1:
            return group[0].fail(error)
        for each in group:  # A step does not say whose fault it was.
            _decode([each], may_guess=False)
        return None
    for row, each in enumerate(group):
        each.stats.guesses += len(each.log.ahead)
        _take(each, rows[row], started)
    return None


def _take(each: Continuation, logits: Floats, started: float) -> None:
    try:
        token = each.choose(logits)
        each.stats.count_step(perf_counter() - started, first=False)
        each.accept(token)
    except Exception as error:
        each.fail(error)


def _feed_prompts(prompted: list[Continuation]) -> None:
    """A slice of each prompt until the round has had a token batch. The shortest go first."""
    room = TOKEN_BATCH
    for each in sorted(prompted, key=Continuation.unfed):
        if room > 0 and each.prompt and each.can_go_on():
            room -= min(each.unfed(), each.log.token_batch)
            try:
                _feed_slice(each, *each.prompt)
            except Exception as error:
                each.fail(error)


def _feed_slice(each: Continuation, start: int, prompt: Inputs) -> None:
    """One step of a prompt, which stays in the log only once it has given a token."""
    log, started, primed = each.log, perf_counter(), each.primed()

    def feed() -> int | None:
        nonlocal primed
        log.computed = log.computed if primed is None else primed
        logits = each.next_slice()
        primed = log.computed
        return None if logits is None else each.choose(logits)

    token = edited([(log, start, prompt)], feed)
    each.stats.count_step(perf_counter() - started, first=True)
    if token is None:
        log.primed = {prompt: primed or 0}
        return
    each.resume()
    if each.reason is None:
        each.accept(token)
