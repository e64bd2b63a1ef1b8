"""The text of a generation, as far as it is certain."""

from typing import Literal, NamedTuple, TypeAlias

from torch_lm_utils.generation.stats import Stats
from torch_lm_utils.text.replies.stop_strings import StopStrings
from torch_lm_utils.text.tokenizer.assets import TextAssets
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

    def __init__(self, assets: TextAssets, stop: StopStrings, stats: Stats, is_new_text: bool) -> None:
        self.pieces: list[Piece] = []
        self.text = ""
        self.token_ids: list[int] = []
        self.stop_reason: StopReason | None = None
        self.stop, self._assets, self._stats, self._is_new_text = stop, assets, stats, is_new_text
        self._stream: TextStream | None = None
        self.held_ids: list[int] = []
        self.held_texts: list[str] = []

    @property
    def is_cut(self) -> bool:
        """Whether it has come to neither an end-of-text token nor a stop string."""
        return self.stop_reason not in ("eos", "stop")

    def drop_held(self) -> None:
        """Go back to the last piece."""
        self.held_ids, self.held_texts = [], []
        self.text = "".join(piece.text for piece in self.pieces)
        self.token_ids = [token for piece in self.pieces for token in piece.token_ids]
        self._stats.new_tokens = len(self.token_ids)
        self.stop_reason = self.pieces[-1].stop_reason if self.pieces else None

    def start_stream(self, tokens: list[int]) -> None:
        """Decode what follows the sequence's `tokens`. Without a tokenizer, pieces have no text."""
        if self._assets.has_tokenizer:
            self._stream = self._assets.tokenizer.stream(self.token_ids if self._is_new_text else tokens)

    def hold(self, token: int) -> bool:
        """Take a token. Gives whether the held text now has a stop string."""
        self.held_ids.append(token)
        self.held_texts.append(self._stream.step(token) if self._stream else "")
        return bool(self.stop) and self.stop.find("".join(self.held_texts)) is not None

    def release(self) -> None:
        """Make a piece of the held tokens, if their text is certain."""
        text = "".join(self.held_texts)
        if not self._stream or (text and not self.stop.could_start(text)):
            self.add(Piece(text, self.held_ids, None))

    def finish(self, reason: StopReason) -> None:
        text = "".join(self.held_texts) + (self._stream.flush() if self._stream else "")
        self.add(Piece(text, self.held_ids, reason))

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.held_ids, self.held_texts = [], []
        self.text += piece.text
        self.token_ids += piece.token_ids
        self._stats.new_tokens = len(self.token_ids)
        self.stop_reason = piece.stop_reason  # Last, because a reader on another thread acts on it at once.
