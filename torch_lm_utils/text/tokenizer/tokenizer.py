"""Text to token ids and back, from a Hugging Face folder's tokenizer files."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from torch import Tensor

from torch_lm_utils.arguments import id_list
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.text.templates.chat_template import ChatTemplates
from torch_lm_utils.text.templates.messages import Message
from torch_lm_utils.text.tokenizer.fast_tokenizer import (
    add_tokens,
    follow_tokenizer_class,
    library_fault,
    named_tokens,
    read_backend,
    read_config,
)
from torch_lm_utils.text.tokenizer.literal import LiteralEncoder
from torch_lm_utils.text.tokenizer.stream import TextStream, TokenBytes

# Options of transformers' `apply_chat_template`, which a template would take for variables and ignore.
_FOREIGN_OPTIONS = ("tokenize", "return_tensors", "return_dict", "continue_final_message", "chat_template")


class Tokenizer(ReadOnly):
    """A model's tokenizer and chat template. Get one from `model.tokenizer` or `session.tokenizer`.

    It gives the same ids as transformers' `AutoTokenizer`, as plain lists. Truncation, padding and BPE
    dropout that are stored in `tokenizer.json` are not applied.

    Attributes:
        eos_token_ids: Every id that ends a text, from `config.json`, `generation_config.json` and the
            tokenizer's own files.
    """

    eos_token_ids: tuple[int, ...]

    def __init__(
        self, files: Mapping[str, TextFile], *, eos_token_ids: Iterable[int] = (), model_type: str = "llama"
    ) -> None:
        """`files` are the tokenizer's, by name. The other arguments come from the model's config."""
        if "tokenizer.json" not in files:
            raise UnsupportedError(
                "this model has no tokenizer.json, so it takes token ids and not text; "
                "transformers' AutoTokenizer.save_pretrained writes one from other tokenizer files"
            )
        self._files = dict(files)
        self._config = read_config(files)
        self._special_tokens = named_tokens(self._config)
        self._backend = read_backend(files["tokenizer.json"])
        follow_tokenizer_class(self._backend, self._config, model_type)
        add_tokens(self._backend, files)
        self._bytes = TokenBytes(self._backend)
        ends = dict.fromkeys([*eos_token_ids, self.token_id(self._special_tokens.get("eos_token", ""))])
        vars(self).update(eos_token_ids=tuple(i for i in ends if i is not None))

    def __repr__(self) -> str:
        ends = [self.decode([token]) for token in self.eos_token_ids]
        return f"Tokenizer({self._backend.get_vocab_size():,} tokens, texts end with {ends})"

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Turn text into token ids.

        Args:
            text: One string. Special tokens that are spelt in it, such as `<|im_end|>`, get their own ids.
            add_special_tokens: Add the tokens that the tokenizer puts around a text. That is usually a
                beginning-of-text token, which is not added if `text` starts with one. A tokenizer that was
                set up for training may also append an end-of-text token.

        Returns:
            A list of ids.

        Raises:
            TypeError: `text` is not a string.
            UnicodeEncodeError: `text` has a lone surrogate.
            FormatError: The tokenizer's file is faulty.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}")
        text.encode()  # Names a lone surrogate, which the library reports as a wrong type.
        try:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        except BaseException as error:
            raise library_fault(self._files["tokenizer.json"], error) from None
        ids: list[int] = encoding.ids
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Turn token ids into text.

        Args:
            ids: A list or a tensor, `[n]` or `[1, n]`, even for one token. An id outside the vocabulary gives
                no text.
            skip_special_tokens: Leave out tokens such as `<|im_end|>`.

        Returns:
            The text, with U+FFFD for bytes that are no whole character.

        Raises:
            TypeError: `ids` is not a sequence of integers.
            ValueError: It is a tensor with several rows.
        """
        if isinstance(ids, Tensor) and ids.shape[1:] == (1,):  # As from `argmax(-1, keepdim=True)`.
            ids = ids.flatten()
        known = [i for i in id_list(ids) if 0 <= i < 2**32]
        if skip_special_tokens:
            added = self._backend.get_added_tokens_decoder()
            known = [i for i in known if i not in added or not added[i].special]
        text: str = self._backend.decode(known, skip_special_tokens=False)
        if "\ufffd" not in text and self._bytes.verbatim.isdisjoint(known):
            return text
        # For one bad fallback byte the library also drops the good characters before it, which a stream
        # has shown by then. Keeping them makes the two agree.
        stream = self.stream()
        return "".join(map(stream.step, known)) + stream.flush()

    def stream(self, context_ids: Sequence[int] = ()) -> TextStream:
        """Make a decoder that turns ids into text one at a time, and never splits a character.

        Args:
            context_ids: The ids that come before the streamed ones. Without them, the first id is decoded as
                the start of a text, where some tokenizers drop a leading space.

        Returns:
            A `TextStream`. Its `step(token_id)` gives the text that the id completes, which may be empty,
            and its `flush()` gives what is left at the end.
        """
        return TextStream(self._bytes, id_list(context_ids))

    def token_id(self, text: str) -> int | None:
        """Look up one token.

        Args:
            text: The token as the vocabulary spells it, such as `"<image>"`.

        Returns:
            Its id, or None if the vocabulary has no such token.
        """
        return cast(int | None, self._backend.token_to_id(text))

    def render_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> str:
        """Turn a conversation into a prompt's text, with the model's chat template.

        The template is `chat_template.jinja`, or else in `tokenizer_config.json` or `chat_template.json`.
        With `tools`, one named `tool_use` is preferred. A system message that it has no place for is joined
        to the first one, or to the user's turn, and tools that it has no place for go into the system
        message. As in transformers, and unlike in `chat`, a message can spell a special token.

        Args:
            messages: Dicts with a `"role"` and a `"content"`, which is a string or a list of parts. Text is
                converted to whichever of the two forms the template understands.
            add_generation_prompt: End with the opening of the assistant's reply.
            **template_kwargs: Variables for the template, such as `enable_thinking`, `documents`, or `tools`,
                which is a list of JSON schemas or Python functions.

        Returns:
            The text, with the special tokens that the template writes.

        Raises:
            UnsupportedError: There is no template, or it would leave out a message or a part of one, a tool
                call, the documents or a variable.
            FormatError: The template is invalid, fails, or passes its limit of time or size.
            Error: The template refuses this conversation.
            TypeError: A keyword is one of transformers' own options, such as `tokenize` or `return_tensors`.
        """
        if foreign := [name for name in _FOREIGN_OPTIONS if name in template_kwargs]:
            raise TypeError(
                f"{foreign[0]}= is an option of transformers, not of this tokenizer: "
                "apply_chat_template gives a list of ids, and render_chat their text"
            )
        variables = {"add_generation_prompt": add_generation_prompt, **template_kwargs}
        return self._templates.render(messages, variables)

    def apply_chat_template(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> list[int]:
        """Turn a conversation into a prompt's token ids, with the model's chat template.

        Args:
            messages: Dicts with a `"role"` and a `"content"`, which is a string or a list of parts.
            add_generation_prompt: End with the opening of the assistant's reply.
            **template_kwargs: Variables for the template, such as `enable_thinking` or `tools`.

        Returns:
            The ids of `render_chat`'s text, as a list. No special token is added beyond the template's own.

        Raises:
            Error: As in `render_chat`, which tells its kinds.
            TypeError: A keyword is one of transformers' own options, such as `tokenize` or `return_tensors`.
        """
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt, **template_kwargs)
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _literal(self) -> LiteralEncoder:
        return LiteralEncoder(self._backend, self._templates.written_text())

    @cached_property
    def _templates(self) -> ChatTemplates:
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        return ChatTemplates(self._files, self._config, self._special_tokens, added)
