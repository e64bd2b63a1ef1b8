"""The two kinds of step. Each request gets the bits that it would get alone.

Decoded tokens share steps of up to `Backend.exact_tokens`, and a slice of a prompt is a step of its own.
"""

from collections.abc import Sequence
from time import perf_counter

from torch_lm_utils.generation.drafts.draft import make_guesses
from torch_lm_utils.generation.request import Request
from torch_lm_utils.sampling.processors import Floats
from torch_lm_utils.sequence.stepping import as_array, head_in_parts, run_step, seek


def prefill(request: Request) -> int:
    """Compute the next slice of its prompt, and after the last choose a token. Gives the slice's size."""
    sequence, started = request.sequence, perf_counter()
    try:
        request.insert_prompt()
        seek(sequence, sequence.length - 1)
        position, part = sequence.cursor.position, sequence.next_slice()
        if request.prompt_logprobs is None or request.is_decoding:
            logits = as_array(run_step([part], "logits" if part.is_last else "nothing"))
        else:  # A server wants the prompt scored.
            for logits in map(as_array, head_in_parts(sequence, run_step([part], "hidden"))):
                request.add_prompt_logits(position, logits)
                position += len(logits)
    except Exception as error:
        request.fail(error)
        return 0
    if part.is_last:
        _advance(request, logits[-1], started)
    else:
        request.stats.add_time(perf_counter() - started, is_decoding=request.is_decoding)
    return part.segment.tokens


def decode(requests: Sequence[Request], *, may_guess: bool) -> None:
    """Choose a token for each, from one step. With `may_guess`, that also checks their drafts' guesses."""
    started, guesses = perf_counter(), []
    try:
        if may_guess:
            guesses = make_guesses([request.draft for request in requests])
        slices = []
        for index, request in enumerate(requests):
            sequence = request.sequence
            sequence.rewind(sequence.length - 1)  # Drops wrong guesses from the cache.
            slices.append(sequence.next_slice(sequence.length, guesses[index] if guesses else ()))
        output = run_step(slices, "hidden" if guesses else "logits")
    except Exception as error:
        if len(requests) == 1 and not guesses:
            requests[0].fail(error)
            return
        for request in requests:  # A step does not say whose fault it was. It may be a wrong guess's.
            decode([request], may_guess=False)
        return

    if not guesses:
        for request, logits in zip(requests, as_array(output), strict=True):
            _advance(request, logits, started)
        return
    end = 0  # The logits after each guess wait in the cursor, for `accept_guess`.
    for request, part in zip(requests, slices, strict=True):
        end += part.segment.tokens
        hidden = output[end - len(part.guesses) - 1 : end]
        logits = as_array(request.sequence.backend.head(part.segment.weights, hidden))
        request.sequence.cursor.keep_guesses(part.guesses, logits[1:])
        request.stats.guesses += len(part.guesses)
        _advance(request, logits[0], started)


def accept_guess(request: Request) -> bool:
    """If an earlier step guessed its last token, choose the next with no step. Gives whether one did."""
    tokens, cursor, started = request.sequence.log.tokens, request.sequence.cursor, perf_counter()
    logits = cursor.accept_guess(len(tokens) - 1, tokens[-1]) if request.is_decoding else None
    if logits is not None:
        request.stats.kept_guesses += 1
        _advance(request, logits, started)
    return logits is not None


def _advance(request: Request, logits: Floats, started: float) -> None:
    is_decoding = request.is_decoding
    try:
        request.advance(logits)
    except Exception as error:
        request.fail(error)
    request.stats.add_time(perf_counter() - started, is_decoding=is_decoding)
