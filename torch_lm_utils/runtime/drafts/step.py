"""A decoding step that also checks as many guesses as are likely to pay."""

from collections.abc import Sequence
from time import perf_counter

from torch_lm_utils.decoder.kv_cache import CacheOverflowError
from torch_lm_utils.runtime.drafts.draft import Draft
from torch_lm_utils.runtime.drafts.estimates import Step, StepCosts
from torch_lm_utils.runtime.sampling import Floats
from torch_lm_utils.runtime.stepping import as_array, look_ahead, next_logits

# Guessing stops once the chance that all guesses so far are right falls under this.
_HOPELESS = 0.1


def drafted_logits(drafts: Sequence[Draft]) -> Sequence[Floats] | Floats:
    """The logits after each draft's log. Those of the guesses that the step checked wait in its `ahead`."""
    logs, tokens = [], 0  # `tokens` is the most that a log needs computed, which is usually 1.
    for draft in drafts:
        draft.restart()
        logs.append(draft.log)
        tokens = max(tokens, draft.log.missing())
    costs = logs[0].base.step_costs[len(logs)]
    if tokens > costs.most_tokens:  # A long replay has no room for guesses, and is not timed.
        return as_array(next_logits(logs))

    count, started = _guess(drafts, tokens, costs), perf_counter()
    try:
        rows = look_ahead(logs, [draft.guesses[:count] for draft in drafts]) if count else None
    except CacheOverflowError:  # It may be a wrong guess's, which the text would never have met.
        rows, count = None, 0
    logits = rows or as_array(next_logits(logs))
    step = Step(tokens + count, perf_counter() - started, costs)
    step.compare(drafts[0].last_step)
    for draft in drafts:
        draft.last_step = step
    return logits


def _guess(drafts: Sequence[Draft], tokens: int, costs: StepCosts) -> int:
    """Make guesses in each draft, and say how many of them to add to a step of `tokens` for each.

    That is the number with the best expected gain: the time that right guesses save, less the time that the
    step grows by. The sequences of a batch keep level, so a guess saves a step only if all get that far.
    """
    room, size, saving = costs.most_tokens - tokens, len(drafts), drafts[0].saving_per_guess
    for draft in drafts:
        room = min(room, draft.room())
    # After a wrong guess, recurrent layers take the step's other tokens again, as part of the next.
    retaking = costs[tokens + 1] - 1 if room and drafts[0].log.state.is_recurrent else 0
    # `chance` is that all guesses so far are right, and `saved` the time that they are expected to save.
    best, best_gain, chance, saved = 0, 0.0, 1.0, 0.0
    for count in range(1, room + 1):
        cost = costs[tokens + count]
        for draft in drafts:
            chance *= draft.extend(chance * saving / size, (cost - costs[tokens + count - 1]) / size)
            if chance < _HOPELESS:
                return best
        saved += chance * saving
        gain = saved - (cost - costs[tokens]) - (1 - chance) * retaking
        if gain > best_gain:
            best, best_gain = count, gain
    return best
