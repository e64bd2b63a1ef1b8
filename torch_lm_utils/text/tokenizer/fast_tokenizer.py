"""Building the `tokenizers` library's tokenizer from a folder's files, as transformers does."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch_lm_utils.display import listing
from torch_lm_utils.errors import FormatError
from torch_lm_utils.garbage import collector_paused
from torch_lm_utils.storage.formats.text_file import TextFile

# For these model types transformers does not go by the `tokenizer_class` in tokenizer_config.json.
_CLASS_IS_IGNORED = (
    *("granite", "granitemoe", "ministral", "ministral3", "mistral", "mistral3"),
    *("olmo3", "phi3", "qwen2", "smollm3", "smolvlm"),
)
# For these it takes Qwen3_5Tokenizer, whatever the file says. It does not for "qwen3_5_text".
_CLASS_IS_QWEN3_5 = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
# What Qwen's classes take for the letters of a word.
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}
_OPTION_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class DescribedTokenizer(TextFile):
    """A tokenizer.json that is only written out for saving, as building a tokenizer from JSON is slow.

    `fields` are its small parts. `bpe` gives the arguments of its model, and is let go after the first use.
    """

    def __init__(self, fields: Mapping[str, Any], bpe: Callable[[], Mapping[str, Any]], origin: str) -> None:
        self._fields, self.origin = fields, origin
        self._model: Any = bpe

    @cached_property
    def content(self) -> bytes:  # type: ignore[override]
        return str(self.backend().to_str()).encode()

    @collector_paused()
    def backend(self) -> Any:
        """A new tokenizer. All that this makes share one BPE model."""
        from tokenizers import AddedToken, Tokenizer, models

        if callable(model := self._model):
            arguments = model()
            try:
                self._model = models.BPE(**arguments)
            except BaseException as error:
                raise library_fault(self, error) from None
        empty = {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
        backend = Tokenizer.from_str(json.dumps({**self._fields, **empty}))
        backend.model = self._model
        backend.add_tokens([AddedToken(**token) for token in self._fields["added_tokens"]])
        return backend


def read_config(files: Mapping[str, TextFile]) -> dict[str, Any]:
    """The content of tokenizer_config.json, completed from special_tokens_map.json."""
    config = files["tokenizer_config.json"].json() if "tokenizer_config.json" in files else {}
    # Only older folders, which lack this field, depend on the separate map.
    if "added_tokens_decoder" not in config and "special_tokens_map.json" in files:
        config |= files["special_tokens_map.json"].json()
    return config


def token_text(value: Any) -> Any:
    """A config's value with each token as its text. Older files describe a token in a dict."""
    if isinstance(value, list):
        return list(map(token_text, value))
    return value.get("content", value) if isinstance(value, dict) else value


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and the like, by those names."""
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    texts = {name: token_text(token) for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def read_backend(file: TextFile) -> Any:
    """The tokenizer in a tokenizer.json, without the truncation, padding and dropout left from training."""
    import tokenizers

    if isinstance(file, DescribedTokenizer):
        return file.backend()
    text = file.text()
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:
        fault = library_fault(file, error)
        file.json()  # Names the cause, if the file is not even JSON.
        raise fault from None
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def library_fault(file: TextFile, error: BaseException) -> FormatError:
    """A `FormatError` for an exception or a Rust panic from `tokenizers`. An interrupt is raised again."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error
    return FormatError(f"{file.origin} is not a usable tokenizer ({error}); download or save it again")


def tokenizer_class(config: Mapping[str, Any], model_type: str) -> str:
    """The name of the class that transformers takes for this tokenizer_config.json and type of model."""
    if model_type in _CLASS_IS_IGNORED:
        return "PreTrainedTokenizerFast"
    if model_type in _CLASS_IS_QWEN3_5:
        return "Qwen3_5Tokenizer"
    return str(config.get("tokenizer_class"))


def follow_tokenizer_class(backend: Any, config: Mapping[str, Any], model_type: str) -> None:
    """Replace the steps of tokenizer.json that transformers takes from the tokenizer's class.

    Its other classes for the supported families build the same steps as their files hold.
    """
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    name = tokenizer_class(config, model_type).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif letters := _QWEN_LETTERS.get(name):
        pieces = Regex(
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
            rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pieces, "isolated"), to_bytes])
    elif name == "LlamaTokenizer" and "ByteLevel" not in repr(backend.decoder):
        scheme, strip = "always" if config.get("legacy") else "first", [decoders.Strip(content=" ", left=1)]
        if prefix_space is False:
            scheme, strip = "never", []
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )


def add_tokens(backend: Any, files: Mapping[str, TextFile]) -> None:
    """Register the added and special tokens that the other `files` have and tokenizer.json lacks."""
    from tokenizers import AddedToken

    config, present = read_config(files), backend.get_added_tokens_decoder()
    is_older = "added_tokens_decoder" not in config and "added_tokens.json" in files
    older = files["added_tokens.json"].json() if is_older else {}
    origin = " or ".join(files[name].origin for name in _OPTION_FILES if name in files)
    try:
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        special = [*named_tokens(config).values(), *(token_text(extra) if isinstance(extra, list) else [])]
        described = config.get("added_tokens_decoder") or {}
        listed = {int(i): AddedToken(**fields) for i, fields in described.items()}
        listed |= {i: AddedToken(t, special=t in special) for t, i in older.items() if i not in present}
        changed = [token for i, token in sorted(listed.items()) if repr(present.get(i)) != repr(token)]
        backend.add_tokens(changed)
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([text for text in special if text not in added])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{origin}: the added tokens are malformed ({error!r})") from error
    stated = older | {token.content: i for i, token in listed.items()}
    if moved := [repr(text) for text, i in stated.items() if backend.token_to_id(text) != i]:
        raise FormatError(
            f"{origin}: the ids given to {listing(moved)} do not fit tokenizer.json, so the model would get "
            "other tokens than it was trained on. Save the tokenizer again with its own tokenizer.json, or "
            "correct those entries."
        )
