"""The log-probabilities of many answers, with the prefixes that they share computed once.

Sorted by their ids, the sequences are a walk through their prefix tree: roll back to where the next one
differs, and feed the rest. Answers are short, so the walk is cut into lanes, each with a cache of its own,
and a step takes tokens from every lane.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from torch import Tensor

from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.settings import TOKEN_BATCH
from torch_lm_utils.sequence.stepping import head_in_parts, run_model

_MAX_SESSIONS = 16
_CACHED_TOKENS = 8192
# A new lane may compute this many tokens that another has too.
_REPEATED_TOKENS = 8
# However many lanes there are, each can put this many tokens in a step.
_LANE_BATCH = 128


class _Target(NamedTuple):
    """A `token` of the answer of the pair with this index."""

    pair: int
    token: int


@dataclass
class _Branch:
    """A sequence, whose `ids` before `start` are those of the branch before it."""

    ids: list[int]
    start: int
    targets: defaultdict[int, list[_Target]] = field(default_factory=lambda: defaultdict(list))
    """By position from `start` on: the tokens that the logits there must score."""


def score_answers(
    sequence: TokenSequence, pairs: Sequence[tuple[list[int], list[int]]]
) -> Iterator[tuple[int, tuple[float, bool]]]:
    """Score pairs of a context and an answer, neither of them empty, starting from an empty `sequence`.

    Yields, in any order, a pair's index with its answer's log-probability and whether that is the greedy one.
    """
    if not pairs:
        return
    totals, is_greedy = [0.0] * len(pairs), [True] * len(pairs)
    missing = [len(answer) for _, answer in pairs]
    for (index, token), logprob, best in _scores(sequence, _branches(pairs)):
        totals[index] += logprob
        is_greedy[index] &= token == best
        missing[index] -= 1
        if not missing[index]:
            yield index, (totals[index], is_greedy[index])


def sessions_for(longest: int) -> int:
    """How many sequences of up to `longest` tokens to run together, with bounded memory for caches."""
    return min(max(_CACHED_TOKENS // longest, 1), _MAX_SESSIONS)


def _branches(pairs: Sequence[tuple[list[int], list[int]]]) -> list[_Branch]:
    """The walk. Its first branch is what all contexts start with, and may be empty.

    A context is a branch of its own, so that recurrent layers have a snapshot where its answers start.
    """
    contexts = [context for context, _ in pairs]
    branches = [_Branch(contexts[0][: common_prefix_length(min(contexts), max(contexts))], 0)]
    owners = branches * len(branches[0].ids)  # The branch that computes each position of the last one.
    sequences = [(context + answer[:-1], index) for index, (context, answer) in enumerate(pairs)]
    for ids, index in sorted([*sequences, *((context, -1) for context in contexts)]):
        start = common_prefix_length(ids, branches[-1].ids)
        if start < len(ids):
            branches.append(_Branch(ids, start))
            owners[start:] = branches[-1:] * (len(ids) - start)
        if index >= 0:
            context, answer = pairs[index]
            for position, token in enumerate(answer, len(context) - 1):
                owners[position].targets[position].append(_Target(index, token))
    return branches


def _scores(sequence: TokenSequence, branches: list[_Branch]) -> Iterator[tuple[_Target, float, int]]:
    """Each target, with its log-probability and the likeliest token in its place."""
    trunk, *rest = branches
    sequence.bookmark(len(trunk.ids))
    yield from _run({sequence: [trunk]})
    yield from _run({sequence.fork(): lane for lane in _lanes(rest, len(trunk.ids))})


def _lanes(branches: list[_Branch], trunk: int) -> list[list[_Branch]]:
    """Cut the walk into about equal parts, but only where little more than the `trunk` is shared."""
    if not branches:
        return []
    size = -(-len(branches) // sessions_for(max(len(branch.ids) for branch in branches)))
    windows = [range(len(branches))[first : first + size] for first in range(size, len(branches), size)]
    cuts = [min(window, key=lambda i: branches[i].start) for window in windows]
    cuts = [i for i in cuts if branches[i].start <= trunk + _REPEATED_TOKENS]
    return [branches[first:end] for first, end in pairwise([0, *cuts, len(branches)])]


def _run(lanes: dict[TokenSequence, list[_Branch]]) -> Iterator[tuple[_Target, float, int]]:
    """Take the lanes through their branches in shared steps. The head sees only the rows with targets."""
    walks = {sequence: _walk(sequence, branches) for sequence, branches in lanes.items()}
    while current := {sequence: branch for sequence, walk in walks.items() for branch in islice(walk, 1)}:
        slices = [sequence.next_slice(max(TOKEN_BATCH // len(current), _LANE_BATCH)) for sequence in current]
        targets = [
            current[part.sequence].targets.get(part.sequence.cursor.position + i, [])
            for part in slices
            for i in range(part.segment.tokens)
        ]
        if rows := [row for row, row_targets in enumerate(targets) if row_targets]:
            wanted = filter(None, targets)
            for logits in head_in_parts(slices[0].sequence, run_model(slices, "hidden")[rows]):
                yield from _read(logits, list(islice(wanted, len(logits))))
        else:
            run_model(slices, "nothing")


def _walk(sequence: TokenSequence, branches: list[_Branch]) -> Iterator[_Branch]:
    """Put each branch in the sequence, and yield it until the caller's steps have computed it."""
    for branch in branches:
        shared = min(branch.start, sequence.length)
        sequence.replace(shared, Inputs(branch.ids[shared:]))
        sequence.rewind(shared)
        while sequence.cursor.position < sequence.length:
            yield branch


def _read(logits: Tensor, targets: list[list[_Target]]) -> Iterator[tuple[_Target, float, int]]:
    """Score the targets of each row of `logits` `[n, vocab]`."""
    rows = [row for row, row_targets in enumerate(targets) for _ in row_targets]
    flat = [target for row_targets in targets for target in row_targets]
    logprobs = logits.log_softmax(-1)[rows, [target.token for target in flat]]
    return zip(flat, logprobs.tolist(), logits.argmax(-1)[rows].tolist(), strict=True)
