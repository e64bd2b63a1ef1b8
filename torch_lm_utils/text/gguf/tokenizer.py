"""A tokenizer.json from the `tokenizer.ggml.*` keys of a GGUF file."""

from collections import Counter
from typing import Any

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.text.gguf.keys import Keys
from torch_lm_utils.text.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from torch_lm_utils.text.gguf.tokens import NORMAL, USER_DEFINED, Tokens

_SPACE, _WHITE_SPACE = "▁", "▁\n\t"
# A token of n characters can have n merges of n characters. Gemma's vocabulary needs a tenth of this.
_MAX_MERGE_CHARACTERS = 2**27
_UNSUPPORTED_STEPS = (
    *("normalizer.lowercase", "normalizer.strip_accents"),
    *("precompiled_charsmap", "remove_extra_whitespaces"),
)
# SentencePiece and Gemma 4 do not split words, so their merges run over a whole text.
_WHOLE_TEXT = PreTokenizer((), add_bos=True)
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "split": False}


class GgufTokenizer:
    """The constructor is quick, and refuses what cannot be reproduced. `bpe` does the slow work."""

    def __init__(self, keys: Keys, model_type: str) -> None:
        self._keys, self._model = keys, keys.get("model", str)
        if self._model == "llama" and keys.values.get("pre") == "gemma4":
            self._model = "gemma4"  # Ollama calls it `llama`, though its scores are only the tokens' ids.
        self._pre = _pre_tokenizer(keys, self._model, model_type)
        if step := next(filter(keys.values.get, _UNSUPPORTED_STEPS), None):
            raise keys.unsupported(f"sets tokenizer.ggml.{step}, which is not supported")
        self.tokens = Tokens(keys, has_default_ids=self._model == "llama")
        self._strips = model_type == "phi3" and self._model == "llama"
        self._nfc = keys.get("normalizer.nfc", bool, model_type.startswith(self._pre.nfc_in))
        self._leading_space = _leading_space(keys, self._model, model_type)
        # Early Gemma 4 files wrongly say that there is no BOS.
        self._before = self._put_around("bos", self._pre.add_bos, always=self._model == "gemma4")
        self._after = self._put_around("eos", False)

    def fields(self) -> dict[str, Any]:
        """What tokenizer.json holds beside its model."""
        steps = self._byte_level_steps() if self._pre.patterns else self._sentencepiece_steps()
        steps["post_processor"] = self._post_processor()
        return {"version": "1.0", "added_tokens": self._added_tokens(), **steps}

    def _put_around(self, name: str, default: bool, *, always: bool = False) -> list[int]:
        """`[id]` of the BOS or the EOS if it is added to every text, or else `[]`."""
        key, token_id = f"add_{name}_token", self.tokens.named.get(name)
        wanted = self._keys.get(key, bool, default and token_id is not None)
        if wanted and token_id is None:
            raise self._keys.fault(key, f"is true, but there is no {name}_token_id")
        return [token_id] if token_id is not None and (wanted or always) else []

    def _added_tokens(self) -> list[dict[str, Any]]:
        texts, fixed = self.tokens.texts, {"single_word": False, "lstrip": False, "normalized": False}
        return [
            {
                "content": texts[i],
                "special": kind != USER_DEFINED,
                "rstrip": self._strips and texts[i] not in _PHI3_KEEPS_SPACE_AFTER,
                **fixed,
            }
            for i, kind in sorted(self.tokens.whole.items())
        ]

    def _byte_level_steps(self) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if self._nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
            "decoder": _BYTE_LEVEL,
        }

    def _sentencepiece_steps(self) -> dict[str, Any]:
        normalizers: list[dict[str, Any]] = [{"type": "NFC"}] if self._nfc else []
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        pre_tokenizer, scheme = None, self._leading_space
        if scheme == "prepend":
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
        elif scheme != "never":
            pre_tokenizer = {**_METASPACE, "prepend_scheme": scheme}
        if scheme != "never":
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replace(" ", _SPACE)]},
            "pre_tokenizer": pre_tokenizer,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _post_processor(self) -> dict[str, Any]:
        texts = {i: self.tokens.texts[i] for i in self._before + self._after}
        before = [{"SpecialToken": {"id": texts[i], "type_id": 0}} for i in self._before]
        after = [{"SpecialToken": {"id": texts[i], "type_id": 0}} for i in self._after]
        a, b = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
        tokens = {text: {"id": text, "ids": [i], "tokens": [text]} for i, text in texts.items()}
        return {"type": "TemplateProcessing", "single": a, "pair": a + b, "special_tokens": tokens}

    def bpe(self) -> dict[str, Any]:
        """The arguments of `tokenizers.models.BPE`."""
        texts = self.tokens.texts
        vocabulary = dict(zip(texts, range(len(texts)), strict=True))
        if len(vocabulary) < len(texts):
            raise self._keys.fault("tokens", f"has {Counter(texts).most_common(1)[0][0]!r:.60} twice")
        merges = self._merges_from_scores() if self._model == "llama" else self._stored_merges()
        model: dict[str, Any] = {"ignore_merges": self._pre.ignore_merges}
        if not self._pre.patterns:
            unknown = self.tokens.named.get("unknown")
            model |= {"byte_fallback": True, "fuse_unk": True}
            model |= {} if unknown is None else {"unk_token": texts[unknown]}
        return {**model, "vocab": vocabulary, "merges": merges}

    def _stored_merges(self) -> list[tuple[str, ...]]:
        merges = self._keys.array("merges", str)
        # The library reports a merge that gives no token, unless it is longer than them all: then it panics.
        if _most_bytes(merges) > _most_bytes(self.tokens.texts) + len(" "):
            raise self._keys.fault("merges", "has a merge that is longer than any token")
        return [tuple(merge.split(" ")) for merge in merges]

    def _merges_from_scores(self) -> list[tuple[str, ...]]:
        """SentencePiece joins any two tokens that spell a third, and first those with the best score."""
        keys, texts, types = self._keys, self.tokens.texts, self.tokens.types
        scores = keys.array("scores", float, len(types))
        ids = [i for i, text in enumerate(texts) if types[i] == NORMAL and " " not in text]
        if sum(len(text) ** 2 for text in texts) > _MAX_MERGE_CHARACTERS:
            raise keys.fault("tokens", "has too many long tokens")
        # A file converted without its tokenizer.model has one score for all. SentencePiece numbers its tokens
        # in the order of their scores, and the sorts below keep that order.
        if "merges" in keys.values and len(set(map(scores.__getitem__, ids))) == 1:
            return self._stored_merges()
        # Runs of white space share a score, and then the leftmost grows first. Ranks can do the same by
        # putting longer runs first.
        ids.sort(key=lambda i: 0 if texts[i].strip(_WHITE_SPACE) else 1 / len(texts[i]))
        ids.sort(key=scores.__getitem__, reverse=True)
        known = set(texts)
        return [
            (left, right)
            for text in map(texts.__getitem__, ids)
            for cut in range(len(text) - 1, 0, -1)
            if (right := text[cut:]) in known and (left := text[:cut]) in known
        ]


def _pre_tokenizer(keys: Keys, model: str, model_type: str) -> PreTokenizer:
    if model in ("llama", "gemma4"):
        return _WHOLE_TEXT
    if model != "gpt2":
        raise keys.unsupported(
            f"has a tokenizer of the kind {model!r:.60} (tokenizer.ggml.model), and only gpt2, llama and "
            "gemma4 are supported"
        )
    name = keys.get("pre", str, "default")
    if name == "default" and model_type == "ministral3":  # Ollama has no name for Mistral's.
        name = "tekken"
    if name == "default":
        raise UnsupportedError(
            f"{keys.origin} does not say how its tokenizer splits words (tokenizer.ggml.pre is missing or "
            "'default'), as in files from before May 2024. Get a newer file, or convert the model again."
        )
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise keys.unsupported(
            f"needs the pre-tokenizer {name!r:.60} (tokenizer.ggml.pre), which is not among {known}"
        )
    # The converter takes Granite 3's tokenizer for Refact's, but it does not split digits off first.
    return PRE_TOKENIZERS["gpt-2" if name == "refact" and model_type.startswith("granite") else name]


def _leading_space(keys: Keys, model: str, model_type: str) -> str:
    """Where a space goes before a text: one of Metaspace's schemes, or "prepend" as SentencePiece does.

    That is at the start and after each added token, and also where there is a space already.
    """
    is_usual = model == "llama" and not model_type.startswith("gemma")  # Ollama's files do not say.
    key, adds = "metaspace.prepend_scheme", keys.get("add_space_prefix", bool, is_usual)
    if key not in keys.values:
        return "prepend" if adds else "never"
    if (scheme := keys.get(key, str)) not in ("first", "always", "never"):
        raise keys.fault(key, f"must be first, always or never, not {scheme!r:.60}")
    if model == "gpt2" and scheme != "never":
        raise keys.unsupported(
            f"sets tokenizer.ggml.{key} for a byte-level tokenizer, which is not supported"
        )
    return scheme if adds or model != "llama" else "never"


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)
