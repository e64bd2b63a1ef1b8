"""A model's chat template: where it is stored, and how a conversation becomes text through it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_lm_utils.errors import Error, FormatError, UnsupportedError
from torch_lm_utils.storage.text_file import TextFile

Message = Mapping[str, Any]

_MAX_CHARACTERS = 2**20
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """The template in chat_template.jinja, or else tokenizer_config.json, or else chat_template.json.

    `config` is the content of tokenizer_config.json.
    """

    def __init__(
        self, files: Mapping[str, TextFile], config: Mapping[str, Any], special_tokens: Mapping[str, str]
    ) -> None:
        self._origin, self._sources = _find_templates(files, config)
        self._special_tokens = special_tokens
        self._compiled: dict[str, tuple[Any, bool]] = {}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as text. `variables` are given to the template beside the special tokens."""
        conversation = _checked_messages(messages)
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._compiled:
            template = self._compile(name)
            self._compiled[name] = template, self._needs_parts(template)
        template, needs_parts = self._compiled[name]
        if needs_parts:
            conversation = [_with_parts(message) for message in conversation]
        return self._run(template, conversation, variables)

    def __getstate__(self) -> dict[str, Any]:
        """A compiled template cannot be pickled, as a tokenizer is for a data loader's workers."""
        return vars(self) | {"_compiled": {}}

    def _compile(self, name: str) -> Any:
        from torch_lm_utils.text.template_sandbox import compile_template

        if name not in self._sources:
            raise UnsupportedError(
                f"{self._origin}: no chat template is named {name!r}, only {sorted(self._sources)}; "
                "save the one to use as chat_template.jinja"
            )
        try:
            return compile_template(self._sources[name])
        except Exception as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise FormatError(
                f"{self._origin}: the chat template is not valid Jinja{line}: {error}"
            ) from error

    def _run(self, template: Any, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        from torch_lm_utils.text.template_sandbox import Refusal, render_template

        known = {"tools": None, "documents": None, **self._special_tokens, **variables, "messages": messages}
        try:
            return render_template(template, known)
        except Refusal as refusal:
            raise Error(f"the model's chat template refuses this conversation: {refusal}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise FormatError(
                f"{self._origin}: the chat template failed on this conversation: {error}"
            ) from error

    def _needs_parts(self, template: Any) -> bool:
        """Whether the template loses a content that is a string, as some multimodal ones do."""
        probe = {"role": "user", "content": "probe7c1e"}

        def shows(message: dict[str, Any]) -> bool:
            try:
                return probe["content"] in self._run(template, [message], {})
            except Error:
                return False

        return not shows(probe) and shows(_with_parts(probe))


def _find_templates(files: Mapping[str, TextFile], config: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The name of the file that holds the templates, and their sources by name."""
    stored: Any
    if file := files.get("chat_template.jinja"):
        stored = file.text()
    elif stored := config.get("chat_template"):
        file = files["tokenizer_config.json"]
    elif file := files.get("chat_template.json"):
        stored = file.json().get("chat_template")
    else:
        raise UnsupportedError(
            f"{files['tokenizer.json'].origin} comes with no chat template, as is usual for a base model: "
            "use generate() in place of chat(), or add a chat_template.jinja"
        )
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    sources = stored if isinstance(stored, dict) else {"default": stored}
    for source in sources.values():
        if not isinstance(source, str) or not source.strip() or len(source) > _MAX_CHARACTERS:
            raise FormatError(
                f"{file.origin}: a chat template must be a text of 1 to {_MAX_CHARACTERS:,} characters, "
                f"got {source!r:.60}"
            )
    return file.origin, sources


def _checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies of the messages, in the form in which transformers hands them to a template."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of role/content dicts, got {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty: a conversation needs at least one message")
    checked = []
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping):
            raise TypeError(f"message {index} must be a dict with a role and a content, got {given!r:.60}")
        message = {key: value for key, value in given.items() if value is not None}
        if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f"message {index} needs a role (a string) and a content, got {given!r:.60}")
        content = message.get("content", "")
        is_parts = isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content)
        if not (isinstance(content, str) or is_parts or message["role"] in ("tool", "ipython")):
            raise TypeError(
                f"the content of message {index} must be a string or a list of dicts, got {content!r:.60}"
            )
        if reasoning := [message[field] for field in _REASONING_FIELDS if field in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        checked.append(message)
    return checked


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
