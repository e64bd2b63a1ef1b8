"""The tokens of a GGUF file: their texts, which of them match whole, and which end a text."""

import re

from torch_lm_utils.text.gguf_keys import Keys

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
        by_key = [ids[name] for name in _END_NAMES if name in ids] + keys.token_ids("eos_token_ids", count)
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
