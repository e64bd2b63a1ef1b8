"""The tokens of a GGUF file: their texts, which of them match whole, and which end a text."""

import re
from collections import Counter

from torch_lm_utils.text.gguf.keys import Keys
from torch_lm_utils.text.tokenizer.stream import BYTE_OF, byte_level_bytes

UNDEFINED, NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(7)
"""The values of `tokenizer.ggml.token_type`."""

_MAX_CHARACTERS = 4096
_MARKER = re.compile(r"_?[<\[].+[>\]]")
_STAND_IN = re.compile(r"\[PAD[0-9]+\]")
_NAMES = ("bos", "eos", "unknown", "padding", "mask")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_NAMES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TURN_START = "<start_of_turn>"
# A file names only one or two of a model's end tokens, so llama.cpp also knows them by their texts.
_END_TEXTS = frozenset(
    """
    </s> <eos> <EOT> _<EOT> [EOT] [EOS] <|endoftext|> <|end_of_text|> <\uff5cend▁of▁sentence\uff5c>
    <|end|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo>
    <REPO> <reponame> <|file_sep|>
    """.split()  # noqa: SIM905
)


class Tokens:
    """`has_default_ids` says that the unknown token, BOS and EOS are the first three, unless keys differ."""

    def __init__(self, keys: Keys, *, has_default_ids: bool) -> None:
        texts = keys.array("tokens", str)
        count = len(texts)
        if not count or max(map(len, texts)) > _MAX_CHARACTERS:
            raise keys.fault("tokens", f"must have some tokens, of at most {_MAX_CHARACTERS:,} characters")
        if "" in texts:
            texts = [text or f"[EMPTY_{i}]" for i, text in enumerate(texts)]
        self.types = keys.array("token_type", int, count) if "token_type" in keys.values else [NORMAL] * count
        if not set(self.types) <= set(range(BYTE + 1)):
            raise keys.fault("token_type", f"must have values from 0 to {BYTE}")

        ids = {name: i for name, i in _SENTENCEPIECE_IDS.items() if has_default_ids and i < count}
        for name in (*_NAMES, *_END_NAMES):
            if (token_id := keys.token_id(f"{name}_token_id", count)) is not None:
                ids[name] = token_id
        self.named = {name: ids[name] for name in _NAMES if name in ids}
        """The ids of "bos", "eos" and so on."""

        by_text = [i for i, text in enumerate(texts) if text in _END_TEXTS]
        # In Gemma's and Qwen's vocabularies, "</s>" is an HTML tag.
        by_text = [i for i in by_text if texts[i] != "</s>" or self.types[i] == CONTROL]
        listed = keys.array("eos_token_ids", int) if "eos_token_ids" in keys.values else []
        if not all(0 <= i < count for i in listed):
            raise keys.fault("eos_token_ids", f"has an id outside the vocabulary of {count:,} tokens")
        by_key = [ids[name] for name in _END_NAMES if name in ids] + listed
        self.ends = list(dict.fromkeys(by_key + by_text))
        """The ids that end a text."""

        # Rows of the embedding beyond the vocabulary get stand-ins. An adapter's new tokens take their ids.
        last_named = max([0, *ids.values(), *self.ends])
        while count - 1 > last_named and _STAND_IN.fullmatch(texts[count - 1]):
            count -= 1
        self.texts = texts[:count]
        """By id. `types` may go on for longer."""

        self.whole = {i: kind for i, kind in enumerate(self.types[:count]) if UNKNOWN <= kind <= USER_DEFINED}
        """The type of each token that is found in a text before the rest is split, by id."""
        # Some files type a turn's markers as normal. Others name a normal token, such as "!", for padding.
        turn_start = [texts.index(_TURN_START)] if _TURN_START in texts else []
        for i in (*turn_start, *self.ends, *self.named.values()):
            if i in self.whole or _MARKER.fullmatch(texts[i]):
                self.whole[i] = CONTROL
        if not all(texts[i].isascii() and texts[i].isprintable() for i in self.whole):
            self._undo_garbling(keys)

    def _undo_garbling(self, keys: Keys) -> None:
        """llama.cpp's converter decodes an added token as if its accented letters were byte-level bytes.

        Where that token was also a byte's or a merge's, the vocabulary is left without that. It gets its text
        back, as a normal token. Others may have become the same as another token, and get a stand-in.
        """
        texts, counts = self.texts, Counter(self.texts)
        if keys.values.get("model") == "gpt2":
            needed = [*sorted(BYTE_OF), *(merge.replace(" ", "") for merge in keys.array("merges", str))]
            garbled: dict[str, list[int]] = {}
            for i in sorted(self.whole, reverse=True):
                garbled.setdefault(texts[i], []).append(i)
            for text in needed:
                if not counts[text] and (ids := garbled.get(byte_level_bytes(text).decode(errors="replace"))):
                    self._rename(ids.pop(), text, counts)
        for i in sorted(self.whole, reverse=True):
            if counts[texts[i]] > 1:
                self._rename(i, f"[DUPLICATE_{i}]", counts)

    def _rename(self, token_id: int, text: str, counts: Counter[str]) -> None:
        counts[self.texts[token_id]] -= 1
        counts[text] += 1
        self.texts[token_id] = text
        del self.whole[token_id]
