"""How each byte-level BPE tokenizer cuts a text into words, by its name in `tokenizer.ggml.pre`.

A GGUF file has only that name. The patterns are those of the original tokenizers.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts up the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is one token, even if no merges lead to it."""
    nfc_in: tuple[str, ...] = ()
    """Prefixes of the model types whose text is normalised to NFC, if the file does not say."""
    add_bos: bool = False
    """Whether a text starts with the BOS token, if the file does not say."""


_ANY_MODEL = ("",)
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, in which a word is a run of letters."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    """GPT-4o's pattern, in which a capital after a small letter starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "gpt-2 phi-2 granite-docling mellum trillion": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), nfc_in=_ANY_MODEL),
    "smollm refact starcoder minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 midm-2.0": PreTokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), nfc_in=_ANY_MODEL),
    "megrez kormo": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc_in=("qwen3_5",)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer((_cased_words(_THOUSANDS),), ignore_merges=True, add_bos=True),
    "gpt-4o": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}
