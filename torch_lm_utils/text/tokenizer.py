"""Text to token ids and back, from a Hugging Face folder's tokenizer files."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.storage.text_file import TextFile
from torch_lm_utils.text.chat_template import ChatTemplate, Message
from torch_lm_utils.text.stream import TextStream, TokenBytes

# For these families transformers does not go by the `tokenizer_class` in tokenizer_config.json.
_CLASS_IS_IGNORED = ("mistral", "phi3", "qwen2", "smollm3", "smolvlm")

# Options of transformers' `apply_chat_template`, which a template would take for variables and ignore.
_FOREIGN_OPTIONS = ("tokenize", "return_tensors", "return_dict", "continue_final_message", "chat_template")


class Tokenizer:
    """A model's tokenizer and chat template, giving the same ids as transformers' `AutoTokenizer`.

    `files` has those of `TOKENIZER_FILES` that exist. `eos_token_ids` and `model_type` come from
    the model's configuration.
    """

    def __init__(
        self, files: Mapping[str, TextFile], *, eos_token_ids: Iterable[int] = (), model_type: str = "llama"
    ) -> None:
        if "tokenizer.json" not in files:
            raise UnsupportedError(
                "this model has no tokenizer.json, so it takes token ids and not text; "
                "transformers' AutoTokenizer.save_pretrained writes one from other tokenizer files"
            )
        self._files = dict(files)
        self._config = _read_config(files)
        self._special_tokens = _named_tokens(self._config)
        self._backend = _read_backend(files["tokenizer.json"])
        try:
            if model_type not in _CLASS_IS_IGNORED:
                _follow_tokenizer_class(self._backend, self._config)
            _add_tokens(self._backend, self._config, self._special_tokens.values())
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            origin = (files.get("tokenizer_config.json") or files["special_tokens_map.json"]).origin
            raise FormatError(f"{origin}: its options or added tokens are malformed ({error!r})") from error
        self._bytes = TokenBytes(self._backend)
        own_eos = self.token_id(self._special_tokens.get("eos_token", ""))
        self.eos_token_ids = tuple(i for i in dict.fromkeys([*eos_token_ids, own_eos]) if i is not None)
        """Every id that ends a text."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. One that already starts with the beginning-of-text token gets no second."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}")
        text.encode()  # Names a lone surrogate, which the library reports as a wrong type.
        try:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        except BaseException as error:
            raise _library_fault(self._files["tokenizer.json"], error) from None
        ids: list[int] = encoding.ids
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of `ids`. An id outside the vocabulary, such as a padded embedding row's, has none."""
        try:
            known = [i for i in map(operator.index, ids) if 0 <= i < 2**32]
        except TypeError as error:
            raise TypeError(f"ids must be a list or a 1-D tensor, even for one token ({error})") from None
        if skip_special_tokens:
            added = self._backend.get_added_tokens_decoder()
            known = [i for i in known if i not in added or not added[i].special]
        text: str = self._backend.decode(known, skip_special_tokens=False)
        if "\ufffd" not in text:
            return text
        # For one bad fallback byte the library also drops the good characters before it, which a stream
        # has shown by then. Keeping them makes the two agree.
        stream = self.stream()
        return "".join(map(stream.step, known)) + stream.flush()

    def stream(self, context_ids: Sequence[int] = ()) -> TextStream:
        """A streaming decoder for the ids that follow `context_ids`, which keeps their leading space."""
        return TextStream(self._bytes, context_ids)

    def token_id(self, text: str) -> int | None:
        """The id of a vocabulary entry such as "<image>", or None if there is no such entry."""
        found: int | None = self._backend.token_to_id(text)
        return found

    def render_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> str:
        """A list of role/content dicts as text, through the model's chat template."""
        if foreign := [name for name in _FOREIGN_OPTIONS if name in template_kwargs]:
            raise TypeError(
                f"{foreign[0]}= is an option of transformers, not of this tokenizer: "
                "apply_chat_template gives a list of ids, and render_chat their text"
            )
        return self._template.render(
            messages, {"add_generation_prompt": add_generation_prompt, **template_kwargs}
        )

    def apply_chat_template(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> list[int]:
        """The ids of `render_chat`'s text. The template alone decides on special tokens."""
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt, **template_kwargs)
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._files, self._config, self._special_tokens)


def _read_config(files: Mapping[str, TextFile]) -> dict[str, Any]:
    config = files["tokenizer_config.json"].json() if "tokenizer_config.json" in files else {}
    # Only older folders, which lack this field, depend on the separate map.
    if "added_tokens_decoder" not in config and "special_tokens_map.json" in files:
        config |= files["special_tokens_map.json"].json()
    return config


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and the like, by those names."""
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _read_backend(file: TextFile) -> Any:
    import tokenizers

    text = file.text()
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:
        fault = _library_fault(file, error)
        file.json()  # Names the cause, if the file is not even JSON.
        raise fault from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _library_fault(file: TextFile, error: BaseException) -> FormatError:
    """The tokenizers library raises plain `Exception`s, and panics, which are not even those."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error
    return FormatError(f"{file.origin} is not a usable tokenizer ({error}); download or save it again")


def _follow_tokenizer_class(backend: Any, config: Mapping[str, Any]) -> None:
    """Replace the steps of tokenizer.json that transformers takes from the tokenizer's class.

    Its other classes for the supported families build the same steps as their files hold.
    """
    from tokenizers import decoders, pre_tokenizers

    name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif name == "LlamaTokenizer" and "ByteLevel" not in repr(backend.decoder):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        strip = [] if prefix_space is False else [decoders.Strip(content=" ", left=1)]
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )


def _add_tokens(backend: Any, config: Mapping[str, Any], named: Iterable[str]) -> None:
    """Register the added and special tokens that the configuration has and tokenizer.json lacks."""
    from tokenizers import AddedToken

    listed = {
        int(i): AddedToken(**fields) for i, fields in (config.get("added_tokens_decoder") or {}).items()
    }
    present = backend.get_added_tokens_decoder()
    backend.add_tokens([token for i, token in sorted(listed.items()) if repr(present.get(i)) != repr(token)])
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = [*named, *(extra if isinstance(extra, list) else [])]
    texts = [token["content"] if isinstance(token, dict) else token for token in special]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in texts if text not in added])
