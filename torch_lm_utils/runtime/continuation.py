"""One sequence being continued: which tokens it takes, which text it shows, and when it ends."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, Literal, TypeAlias

from torch_lm_utils.runtime.drafts.draft import Draft
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.options import resolve_options
from torch_lm_utils.runtime.sampling import Floats, Sampler
from torch_lm_utils.runtime.stats import Stats
from torch_lm_utils.text.prompts import spell
from torch_lm_utils.text.stop_strings import StopStrings
from torch_lm_utils.text.stream import TextStream

StopReason: TypeAlias = Literal["eos", "stop", "length", "context"]


class Continuation:
    """The progress of a `Generation`. It knows nothing of its batch, so a batch is no reference cycle."""

    def __init__(
        self,
        log: TokenLog,
        start: int,
        prompt: Inputs,
        options: Mapping[str, Any],
        on_reply: Callable[[str, int], None] | None = None,
    ) -> None:
        """`prompt` will replace the log from `start`.

        In a chat, `on_reply` gets all the text, and the position where it starts, each time it grows.
        """
        self.assets = assets = log.binding.assets
        resolved = resolve_options(options, assets.generation_config)
        self._max_new_tokens = resolved.pop("max_new_tokens")
        self._stop = StopStrings(resolved.pop("stop", None))
        draft = resolved.pop("draft", "lookup")
        self._sample = Sampler(**resolved)
        self.tokenizer = assets.tokenizer if assets.has_tokenizer or self._stop else None
        log.check_room(start, len(prompt.ids))

        self.log, self.version = log, log.version
        self.prompt: tuple[int, Inputs] | None = (start, prompt)
        """None once it is in the log."""
        self.stats = Stats(prompt_tokens=len(prompt.ids))
        self.reason: StopReason | None = None
        self.ids: list[int] = []
        self.text = ""
        self.pieces: list[str] = []
        self._eos, self._on_reply = assets.eos_token_ids, on_reply
        self._first = start + len(prompt.ids)
        """The position of the first new token."""
        end = min(self._first + self._max_new_tokens, log.limit)
        self.draft = Draft(log, end, None if draft == "lookup" else draft, self._sample) if draft else None
        self._stream: TextStream | None = None
        self._held: list[str] = []
        """The text of each token that is in the log but not yet shown."""

    def choose(self, logits: Floats) -> int:
        """The token to follow the log's last, whose logits are `[vocab]`."""
        tokens, length, binding = self.log.tokens, len(self.log.tokens), self.log.binding
        token = self._sample(logits, tokens)
        if len(tokens) != length or self.log.binding.weights is not binding.weights:
            raise RuntimeError("The logits_processor changed the session that it chooses for. Use a fork().")
        return token

    def resume(self) -> None:
        """With the prompt in the log: drop what has not been shown, and go on from what has."""
        self.prompt = None
        self.log.replace(self._first + len(self.ids), Inputs([]))
        self.version = self.log.version
        if self.tokenizer:
            # A continuation keeps the space after its prompt, but a reply is a text of its own.
            self._stream = self.tokenizer.stream(self.ids if self._on_reply else self.log.tokens)
        self._show([], "", self.reason)
        if self.reason is None:
            self._check_limits()

    def accept(self, token: int) -> None:
        """Take the next token: end here, or add it and show the text that is now certain."""
        if token in self._eos:
            return self._finish("eos")
        log, stop = self.log, self._stop
        log.append(token)
        self.version = log.version
        self._held.append(self._stream.step(token) if self._stream else "")
        text = "".join(self._held)
        if stop and (cut := stop.find(text)) is not None:
            return self._stop_at(text[:cut])
        if not self._stream or (text and not stop.could_start(text)):
            self._show(log.tokens[-len(self._held) :], text)
        return self._check_limits()

    def _check_limits(self) -> None:
        length = len(self.log.tokens)
        if length - self._first >= self._max_new_tokens:
            self._finish("length")
        elif length >= self.log.limit:
            self._finish("context")

    def _finish(self, reason: StopReason) -> None:
        text = "".join(self._held) + (self._stream.flush() if self._stream else "")
        self._show(self.log.tokens[self._first + len(self.ids) :], text, reason)

    def _stop_at(self, text: str) -> None:
        """Finish with `text`, the part of the held text that is before a stop string."""
        log, tokenizer = self.log, self.assets.tokenizer
        whole = sum(length <= len(text) for length in accumulate(map(len, self._held)))
        while whole and not self._held[whole - 1]:  # The first bytes of a character that is cut off.
            whole -= 1
        shown = self._first + len(self.ids)
        end, rest = shown + whole, text[sum(map(len, self._held[:whole])) :]
        # The stop string may begin inside a token. Other tokens then spell that token's first part.
        spelling = spell(tokenizer, rest, after=log.tokens[:end], room=log.limit - end)
        log.replace(end, Inputs(spelling))
        self._show(log.tokens[shown:], text, "stop")

    def _show(self, ids: list[int], text: str, reason: StopReason | None = None) -> None:
        # No call comes between these, so an interrupt finds all of them done or none.
        self._held, self.reason = [], reason
        self.ids += ids
        self.text += text
        if text:
            self.pieces.append(text)
        self.stats.new_tokens = len(self.ids)
        if self._on_reply:
            self._on_reply(self.text, self._first)
