"""Which requests share a step. Each request gets the bits that it would get alone."""

from collections import defaultdict
from collections.abc import Sequence

from torch_lm_utils.generation.request import Request
from torch_lm_utils.models.weights import Weights

# This bounds the memory of a step's logits. On the CPU, a larger step would be no faster.
_MOST_SEQUENCES = 256


def batches(decoding: Sequence[Request], prefilled: Sequence[Request]) -> list[list[Request]]:
    """Usually one. The ends of the `prefilled` prompts join the `decoding` requests where they may."""
    together, alone = list(decoding), []
    for request in prefilled:
        if _may_join(request, together):
            together.append(request)
        else:
            alone.append([request])
    return alone + _by_vocabulary(together)


def _may_join(request: Request, batch: Sequence[Request]) -> bool:
    """Chunks and hooks decide from which layer a prompt's last token goes on alone, and so how it rounds."""
    chunks = request.sequence.settings.chunks
    sequences = (member.sequence for member in (request, *batch))
    return all(sequence.settings.chunks == chunks and not sequence.log.hooks for sequence in sequences)


def _by_vocabulary(requests: Sequence[Request]) -> list[list[Request]]:
    """A step's logits have one width. Requests with the same adapter are neighbours, and read it together."""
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
