"""A model's chat templates: where they are stored, and how a conversation becomes text through one."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from torch_lm_utils.display import listing
from torch_lm_utils.errors import Error, FormatError, UnsupportedError
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.storage.sources.tokenizer_files import TEMPLATE_FOLDER
from torch_lm_utils.text.replies.formats import CALL_FORMATS, REASONING_MARKERS
from torch_lm_utils.text.replies.parsing import skip_reasoning
from torch_lm_utils.text.templates.messages import (
    Message,
    checked_messages,
    tool_schemas,
    with_parts,
    with_string,
)
from torch_lm_utils.text.templates.omissions import omissions
from torch_lm_utils.text.templates.placing import system_placings, with_tools_as_text, with_written_calls

_MAX_CHARACTERS = 2**20
_PROBE = "probe7c1e"
_SAMPLES = (["user"], ["system", "user"], ["user", "assistant", "tool"])
_STANDARD_VARIABLES = {"add_generation_prompt", "tools", "documents", "reasoning_effort"}
# Gemma 4's template ends the model's turn after calls that came with text, and opens none for what follows.
_UNOPENED_TURN = re.compile(r"(?<=<turn\|>\n)(?!<\|turn>)")


class ChatTemplates:
    """A tokenizer's templates by name, each compiled when first used.

    `config` is the content of tokenizer_config.json, and `added_tokens` are the texts of the tokenizer's.
    """

    def __init__(
        self,
        files: Mapping[str, TextFile],
        config: Mapping[str, Any],
        special_tokens: Mapping[str, str],
        added_tokens: Collection[str],
    ) -> None:
        self._stored = _find_templates(files, config)
        self._sources = "\n".join(str(source) for source, _ in self._stored.values())
        openers = [pair[0] for pair in REASONING_MARKERS.items() if any(m in self._sources for m in pair)]
        self._reasoning_opener = openers[0] if openers else ""
        self._special_tokens, self._added_tokens = special_tokens, added_tokens
        self._compiled: dict[str, _Template] = {}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as text. `variables` are given to the template beside the special tokens."""
        messages = checked_messages(messages)
        variables = {**variables, "tools": tool_schemas(variables.get("tools"))}
        has_tool_template = variables["tools"] is not None and "tool_use" in self._stored
        template = self._named("tool_use" if has_tool_template else "default")
        effort = variables.get("reasoning_effort")
        if effort and "enable_thinking" in template.names:
            variables = {"enable_thinking": effort != "none", **variables}
        self._refuse_unused(template, variables)

        has_calls = any(message.get("tool_calls") for message in messages)
        if variables["tools"] and template.drops_tools(messages, variables):
            messages = with_tools_as_text(messages, variables["tools"])
            variables = {**variables, "tools": None}
        elif has_calls and "tool_calls" not in self._sources:
            messages = self._with_written_calls(messages)
        text = template.render_placed(messages, variables)

        is_prompt = variables.get("add_generation_prompt")
        if has_calls:
            text = _with_model_turns(text, is_prompt=bool(is_prompt))
        has_switch = template.names & {"enable_thinking", "reasoning_effort"}
        if effort == "none" and is_prompt and self._reasoning_opener and not has_switch:
            text = skip_reasoning(text, self._reasoning_opener)
        return text

    def written_text(self) -> str:
        """A text with all that they may write: their sources, the named tokens and a sample's output.

        The sample shows the markers that are put together, as in `'<|' + role + '|>'`.
        """
        texts = [self._sources, *self._special_tokens.values()]
        for roles in _SAMPLES:
            sample = [{"role": role, "content": _PROBE} for role in roles]
            with suppress(Error):
                texts.append(self._named("default").render(sample, {"add_generation_prompt": True}))
        return "\n".join(texts)

    def __getstate__(self) -> dict[str, Any]:
        """A compiled template cannot be pickled, as a tokenizer is for a data loader's workers."""
        return vars(self) | {"_compiled": {}}

    def _with_written_calls(self, messages: list[Message]) -> list[Message]:
        """The messages with their tool calls in their text, in the model's own format if that is known."""
        formats = [calls for calls in CALL_FORMATS if calls.opener in self._sources]
        formats += [calls for calls in CALL_FORMATS if calls.opener in self._added_tokens]
        write = formats[0].write if formats else None
        if write is None:
            return with_tools_as_text(messages, None)
        return [with_written_calls(message, write) for message in messages]

    def _refuse_unused(self, template: "_Template", variables: Mapping[str, Any]) -> None:
        unused = {name for name, value in variables.items() if value is not None}
        unused -= template.names | _STANDARD_VARIABLES
        if not self._reasoning_opener and not variables.get("enable_thinking"):  # That is so already.
            unused.discard("enable_thinking")
        if unused:
            raise UnsupportedError(
                f"The chat template in {template.origin} has no use for {listing(sorted(unused))}. "
                "Check the spelling, or leave that out."
            )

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
        from torch_lm_utils.text.templates.sandbox import compile_template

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
        from torch_lm_utils.text.templates.sandbox import Refusal, render_template

        known = {**self._defaults, **variables, "messages": list(map(self._adapt, messages))}
        try:
            return render_template(self._jinja, known)
        except Refusal as refusal:
            raise Error(f"the model's chat template refuses this conversation: {refusal}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise FormatError(
                f"{self.origin}: the chat template failed on this conversation: {error}"
            ) from error

    def render_placed(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """`render_all`, with the system messages where the template has a place for them."""
        *placings, last = system_placings(messages)
        for placed in placings:
            with suppress(Error):
                return self.render_all(placed, variables)
        return self.render_all(last, variables)

    def render_all(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """`render`, but raises `UnsupportedError` if the template leaves anything out."""
        text = self.render(messages, variables)
        if omitted := next(omissions(messages, variables, text, self.attempt), None):
            raise UnsupportedError(
                f"The chat template in {self.origin} leaves out {omitted}. Put what the model should see in "
                "the text of a user message, or use a model whose template has a place for it."
            )
        return text

    def attempt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str | None:
        """`render`, or None if that fails."""
        try:
            return self.render(messages, variables)
        except Error:
            return None

    def drops_tools(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
        """Whether the tools make no difference to a conversation that starts as this one does."""
        if "tools" not in self.names:
            return True
        roles = ["system", "user"] if messages[0]["role"] == "system" else ["user"]
        probe = [{"role": role, "content": _PROBE} for role in roles]
        without = self.attempt(probe, {**variables, "tools": None})
        return without is not None and without == self.attempt(probe, variables)

    def _shows(self, probe: Message) -> bool:
        """Whether the probe's text comes through, and not merely in the repr of a list of parts."""
        text = self.attempt([probe], {"tools": []}) or ""
        return _PROBE in text and repr(_PROBE) not in text


def _with_model_turns(text: str, *, is_prompt: bool) -> str:
    opening = "<|turn>model\n"
    text = _UNOPENED_TURN.sub(opening, text)
    return text if is_prompt else text.removesuffix(opening)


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
    templates = {name: (source, file.origin) for name, source in sources.items()} if file else {}
    for name, file in files.items():
        if name.startswith(TEMPLATE_FOLDER):
            templates[PurePosixPath(name).stem] = file.text(), file.origin
    if not templates:
        raise UnsupportedError(
            f"{files['tokenizer.json'].origin} comes with no chat template, as is usual for a base model: "
            "use generate() in place of chat(), or add a chat_template.jinja to its folder "
            "(for a GGUF file, to one that Model.save writes)"
        )
    return templates
