"""The text of a generation, as far as it is certain."""

from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

from torch_lm_utils.generation.stats import Stats
from torch_lm_utils.text.replies.stop_strings import StopStrings
from torch_lm_utils.text.tokenizer.stream import TextStream

StopReason: TypeAlias = Literal["eos", "stop", "length", "context", "cancelled"]


class Piece(NamedTuple):
    """Some new text and its tokens. The last piece of a generation says why it ended."""

    text: str
    token_ids: list[int]
    stop_reason: StopReason | None


class Output:
    """Turns tokens into `pieces`, and holds back any that are half a character or may begin a stop string.

    The pieces are the truth. `drop_held` derives all else from them.
    """

    def __init__(self, stop: StopStrings, stats: Stats) -> None:
        self.pieces: list[Piece] = []
        self.text = ""
        self.token_ids: list[int] = []
        self.stop_reason: StopReason | None = None
        self._stop, self._stats = stop, stats
        self._stream: TextStream | None = None
        self._held_ids: list[int] = []
        self._held_texts: list[str] = []

    def drop_held(self) -> None:
        """Go back to the last piece."""
        self._held_ids, self._held_texts = [], []
        self.text = "".join(piece.text for piece in self.pieces)
        self.token_ids = [token for piece in self.pieces for token in piece.token_ids]
        self._stats.new_tokens = len(self.token_ids)
        self.stop_reason = self.pieces[-1].stop_reason if self.pieces else None

    def set_stream(self, stream: TextStream) -> None:
        """Without a stream, pieces have no text."""
        self._stream = stream

    def hold(self, token: int) -> bool:
        """Take a token. Gives whether the held text now has a stop string."""
        self._held_ids.append(token)
        self._held_texts.append(self._stream.step(token) if self._stream else "")
        return bool(self._stop) and self._stop.find("".join(self._held_texts)) is not None

    def release(self) -> None:
        """Make a piece of the held tokens, if their text is certain."""
        text = "".join(self._held_texts)
        if not self._stream or (text and not self._stop.could_start(text)):
            self.add(Piece(text, self._held_ids, None))

    def finish(self, reason: StopReason) -> None:
        text = "".join(self._held_texts) + (self._stream.flush() if self._stream else "")
        self.add(Piece(text, self._held_ids, reason))

    def before_stop(self) -> tuple[str, list[int], str]:
        """The held text before its stop string, the whole tokens in that, and the text that they leave."""
        text = "".join(self._held_texts)
        text = text[: self._stop.find(text)]
        count = sum(end <= len(text) for end in accumulate(map(len, self._held_texts)))
        while count and not self._held_texts[count - 1]:  # The first bytes of a character that is cut off.
            count -= 1
        return text, self._held_ids[:count], text[sum(map(len, self._held_texts[:count])) :]

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self._held_ids, self._held_texts = [], []
        self.text += piece.text
        self.token_ids += piece.token_ids
        self._stats.new_tokens = len(self.token_ids)
        self.stop_reason = piece.stop_reason  # Last, because a reader on another thread acts on it at once.
