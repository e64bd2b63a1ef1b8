"""Ending a request just before a stop string, which may begin inside a token."""

from itertools import accumulate

from torch_lm_utils.generation.logprobs import Logprobs
from torch_lm_utils.generation.output import Piece
from torch_lm_utils.generation.rounds.resumable import Resumable
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.text.chat.prompts import spell


def end_before_stop(request: Resumable, logprobs: Logprobs | None) -> None:
    """Keep the held tokens that come wholly before it. Other tokens spell the first part of the next one."""
    sequence, output, texts = request.sequence, request.output, request.output.held_texts
    text = "".join(texts)
    text = text[: output.stop.find(text)]
    count = sum(end <= len(text) for end in accumulate(map(len, texts)))
    while count and not texts[count - 1]:  # The first bytes of a character that is cut off.
        count -= 1
    end = request.prompt_end + len(output.token_ids) + count
    sequence.truncate(end)
    rest, room = text[sum(map(len, texts[:count])) :], sequence.settings.limit - end
    spelling = spell(request.assets.tokenizer, rest, after=sequence.log.tokens, room=room)
    sequence.replace(end, Inputs(spelling))
    if spelling and logprobs is not None:
        logprobs.score_from(sequence, end)
    output.add(Piece(text, output.held_ids[:count] + spelling, "stop"))
