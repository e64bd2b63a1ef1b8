"""Keeping the spellings of markers inside messages as plain text.

A marker is a special token, or an added token that the chat template writes, such as `<tool_response>`. A
template joins its own markers and the messages into one string. So before it runs, whatever in the messages
may begin a marker is broken by a mark. Afterwards, the spellings that are still whole are the template's.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from torch_lm_utils.text.replies.formats import REPLY_MARKERS

_WORDS = re.compile(r"[\w\s▁]+")
_TAG = re.compile(r"</?[\w:]+>")
# The tokens that go round a picture or a sound, such as `<|vision_start|>` and `<row_1_col_2>`.
_MEDIA = re.compile("image|img|vision|audio|video|row_", re.IGNORECASE)


class LiteralEncoder:
    """A copy of the tokenizer `backend` in which markers have random names that no text contains.

    `template_text` holds all that the chat template may write.
    """

    def __init__(self, backend: Any, template_text: str) -> None:
        from tokenizers import AddedToken, Tokenizer

        added = backend.get_added_tokens_decoder()
        self.markers: dict[int, str] = {
            i: token.content for i, token in added.items() if _is_marker(token, template_text)
        }
        self.media_markers = [i for i, text in self.markers.items() if _MEDIA.search(text)]
        # These are digits, which no filter of a template escapes or changes.
        self._mark, secret = (str(10**16 + secrets.randbelow(10**16)) for _ in range(2))
        self._aliases = {text: f"<{secret}:{i}>" for i, text in self.markers.items()}
        spellings = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True)))
        self._whole = re.compile(f"(?:{spellings or '(?!)'})(?!{self._mark})")
        self._opening = re.compile("|".join(set(map(_opening, self._aliases))) or "(?!)")
        # A template may look for these in a message, and so must find them unbroken.
        tags = set(_TAG.findall(template_text))
        self._tags = [tag for tag in tags if not any(text.startswith(tag) for text in self._aliases)]

        self._twin = Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step):
                setattr(self._twin, step, getattr(backend, step))
        names = {i: self._aliases.get(token.content, token.content) for i, token in added.items()}
        self._twin.add_tokens(
            [AddedToken(**token.__getstate__() | {"content": names[i]}) for i, token in added.items()]
        )
        self._ids = {self._twin.token_to_id(name): i for i, name in names.items()}

    def marked_message(self, message: Mapping[str, Any], markers: Collection[int]) -> dict[str, Any]:
        """A copy whose content spells only these `markers` and, in a reply, those of reasoning and calls."""
        spared = [self.markers[i] for i in markers if i in self.markers]
        if message.get("role") == "assistant":
            spared += REPLY_MARKERS
        return {key: self.marked(value, spared if key == "content" else ()) for key, value in message.items()}

    def marked(self, value: Any, spared: Collection[str] = ()) -> Any:
        """A copy of a string, or of lists and dicts, with each spelling broken but the `spared`."""
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(item, spared) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(item, spared) for item in value]
        if not isinstance(value, str):
            return value
        whole = (*spared, *self._tags)
        return self._opening.sub(
            lambda match: match[0] if value.startswith(whole, match.start()) else match[0] + self._mark, value
        )

    def unmarked(self, text: str) -> str:
        return text.replace(self._mark, "")

    def hides_marker(self, text: str) -> bool:
        """Whether a template's output for `marked` messages has a marker's spelling that is no marker."""
        return self._whole.findall(text) != self._whole.findall(self.unmarked(text))

    def encode(self, text: str) -> list[int]:
        """The ids of a template's output for `marked` messages."""
        text = self.unmarked(self._whole.sub(lambda match: self._aliases[match[0]], text))
        text.encode()  # Names a lone surrogate, as `Tokenizer.encode` does.
        return [self._ids.get(i, i) for i in self._twin.encode(text, add_special_tokens=False).ids]


def _is_marker(token: Any, template_text: str) -> bool:
    if token.special or token.content in REPLY_MARKERS:
        return True
    return token.content in template_text and not _WORDS.fullmatch(token.content)


def _opening(marker: str) -> str:
    """A pattern for a marker's first character, where the rest may follow.

    A template may join two strings, or cut a word out of one, so the rest need not be there yet.
    """
    first = re.escape(marker[0])
    if _WORDS.match(marker):
        return f"{first}(?={re.escape(marker[1:])})"
    return rf"{first}(?={re.escape(marker[1:2])}|\s*\Z)"
