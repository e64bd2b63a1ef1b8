"""A model's chat templates: where they are stored, and how a conversation becomes text through one."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from torch_lm_utils.display import listing
from torch_lm_utils.errors import Error, FormatError, UnsupportedError
from torch_lm_utils.storage.text_file import TextFile
from torch_lm_utils.storage.tokenizer_files import TEMPLATE_FOLDER
from torch_lm_utils.text.messages import Message, checked_messages, tool_schemas, with_parts, with_string
from torch_lm_utils.text.omissions import report_omissions

_MAX_CHARACTERS = 2**20
_PROBE = "probe7c1e"
_STANDARD_VARIABLES = {"add_generation_prompt", "tools", "documents"}


class ChatTemplates:
    """A tokenizer's templates by name, each compiled when first used.

    `config` is the content of tokenizer_config.json.
    """

    def __init__(
        self, files: Mapping[str, TextFile], config: Mapping[str, Any], special_tokens: Mapping[str, str]
    ) -> None:
        self._stored = _find_templates(files, config)
        self._special_tokens = special_tokens
        self._compiled: dict[str, _Template] = {}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as text. `variables` are given to the template beside the special tokens."""
        messages = checked_messages(messages)
        variables = {**variables, "tools": tool_schemas(variables.get("tools"))}
        has_own = variables["tools"] is not None and "tool_use" in self._stored
        template = self._named("tool_use" if has_own else "default")
        text = template.render(messages, variables)
        report_omissions(
            messages, variables, lambda *trial: template.attempt(*trial) == text, template.origin
        )
        if unused := sorted(variables.keys() - template.names - _STANDARD_VARIABLES):
            warnings.warn(
                f"The chat template in {template.origin} has no use for {listing(unused)}. "
                "Check the spelling, or leave that out.",
                stacklevel=3,
            )
        return text

    def mention(self, text: str) -> bool:
        """Whether the source of any of them has `text`."""
        return any(text in str(source) for source, _ in self._stored.values())

    def __getstate__(self) -> dict[str, Any]:
        """A compiled template cannot be pickled, as a tokenizer is for a data loader's workers."""
        return vars(self) | {"_compiled": {}}

    def _named(self, name: str) -> "_Template":
        if name not in self._stored:
            raise UnsupportedError(
                f"no chat template is named {name!r}, only {sorted(self._stored)}; "
                "save the one to use as chat_template.jinja"
            )
        if name not in self._compiled:
            self._compiled[name] = _Template(*self._stored[name], self._special_tokens)
        return self._compiled[name]


class _Template:
    """One compiled template. `origin` names its file, and `names` are the variables that it mentions."""

    def __init__(self, source: object, origin: str, special_tokens: Mapping[str, str]) -> None:
        from torch_lm_utils.text.template_sandbox import compile_template

        if not isinstance(source, str) or not source.strip() or len(source) > _MAX_CHARACTERS:
            raise FormatError(
                f"{origin}: a chat template must be a text of 1 to {_MAX_CHARACTERS:,} characters, "
                f"got {source!r:.60}"
            )
        try:
            self._jinja, self.names = compile_template(source)
        except Exception as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise FormatError(f"{origin}: the chat template is not valid Jinja{line}: {error}") from error
        self.origin, self._defaults = origin, {"tools": None, "documents": None, **special_tokens}

        # A message's content is a string or a list of parts, and most templates understand only one.
        self._adapt: Callable[[Message], Message] = dict
        probe = {"role": "user", "content": _PROBE}
        takes_string, takes_parts = self._shows(probe), self._shows(with_parts(probe))
        if takes_string != takes_parts:
            self._adapt = with_string if takes_string else with_parts

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        from torch_lm_utils.text.template_sandbox import Refusal, render_template

        known = {**self._defaults, **variables, "messages": list(map(self._adapt, messages))}
        try:
            return render_template(self._jinja, known)
        except Refusal as refusal:
            raise Error(f"the model's chat template refuses this conversation: {refusal}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise FormatError(
                f"{self.origin}: the chat template failed on this conversation: {error}"
            ) from error

    def attempt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str | None:
        """`render`, or None if that fails."""
        try:
            return self.render(messages, variables)
        except Error:
            return None

    def _shows(self, probe: Message) -> bool:
        """Whether the probe's text comes through, and not merely in the repr of a list of parts."""
        text = self.attempt([probe], {"tools": []}) or ""
        return _PROBE in text and repr(_PROBE) not in text


def _find_templates(files: Mapping[str, TextFile], config: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Each template's source and the file that holds it, by the template's name.

    They are in chat_template.jinja, or else tokenizer_config.json, or else chat_template.json. Each file in
    `TEMPLATE_FOLDER` adds one more.
    """
    stored: Any
    if file := files.get("chat_template.jinja"):
        stored = file.text()
    elif stored := config.get("chat_template"):
        file = files.get("tokenizer_config.json") or files["special_tokens_map.json"]
    elif file := files.get("chat_template.json"):
        stored = file.json().get("chat_template")
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    sources = stored if isinstance(stored, dict) else {"default": stored}
    found = {name: (source, file.origin) for name, source in sources.items()} if file else {}
    for name, file in files.items():
        if name.startswith(TEMPLATE_FOLDER):
            found[PurePosixPath(name).stem] = file.text(), file.origin
    if not found:
        raise UnsupportedError(
            f"{files['tokenizer.json'].origin} comes with no chat template, as is usual for a base model: "
            "use generate() in place of chat(), or add a chat_template.jinja to its folder "
            "(for a GGUF file, to one that Model.save writes)"
        )
    return found
