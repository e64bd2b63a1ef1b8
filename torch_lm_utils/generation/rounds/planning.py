"""How a round is cut into steps. Each request gets the bits that it would get alone."""

from collections import defaultdict
from collections.abc import Sequence

from torch_lm_utils.generation.request import Request
from torch_lm_utils.models.weights import Weights

# This bounds the memory of a step's logits. On the CPU, a larger step would be no faster.
_MOST_SEQUENCES = 256


def split_round(requests: Sequence[Request]) -> tuple[list[Request], list[Request]]:
    """The requests that decode, and those that need a prefill, the shortest last."""
    decoding: list[Request] = []
    prefills: list[Request] = []
    for request in requests:
        (prefills if request.needs_prefill() else decoding).append(request)
    return decoding, sorted(prefills, key=Request.uncached)[::-1]


def may_join(request: Request, batch: Sequence[Request]) -> bool:
    """Whether the end of its prompt can run in the step of `batch`.

    Where a step is cut into chunks, also by hooks, decides from which layer a prompt's last token goes on
    alone, and so how it rounds.
    """
    if request.prompt_logprobs is not None and not request.is_decoding:
        return False
    chunks = request.sequence.settings.chunks
    sequences = (member.sequence for member in (request, *batch))
    return all(sequence.settings.chunks == chunks and not sequence.log.hooks for sequence in sequences)


def shared_steps(requests: Sequence[Request]) -> list[list[Request]]:
    """Usually one step, where requests with the same adapter are neighbours and read it together.

    An adapter that has resized the vocabulary needs another, since its logits have another width.
    """
    by_adapter: dict[Weights, list[Request]] = defaultdict(list)
    for request in requests:
        by_adapter[request.sequence.weights].append(request)
    by_vocabulary: dict[int, list[Request]] = defaultdict(list)
    for weights, neighbours in by_adapter.items():
        by_vocabulary[weights.vocab_size] += neighbours
    return [
        batch[first : first + _MOST_SEQUENCES]
        for batch in by_vocabulary.values()
        for first in range(0, len(batch), _MOST_SEQUENCES)
    ]
