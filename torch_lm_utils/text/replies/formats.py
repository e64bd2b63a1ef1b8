"""How each family marks its reasoning and its tool calls. A reply is read by the markers that it has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch_lm_utils.text.replies.call_syntaxes import (
    Call,
    Parameters,
    read_gemma,
    read_json,
    read_mistral,
    read_python,
    read_xml,
    write_json,
    write_python,
)

REASONING_MARKERS = {
    "<think>": "</think>",  # Qwen, SmolLM3, Olmo, LFM and Granite
    "[THINK]": "[/THINK]",  # Ministral
    "<|channel>thought": "<channel|>",  # Gemma 4
}


class CallFormat(NamedTuple):
    """Calls stand between `opener` and `closer` or, with no closer, run to the next opener."""

    opener: str
    closer: str
    readers: Sequence[Callable[[str, Parameters], list[Call]]]
    write: Callable[[Sequence[Call]], str] | None = None
    """Writes calls with their markers, for models whose chat templates cannot show earlier calls."""


TAGGED = CallFormat(
    "<tool_call>",
    "</tool_call>",
    [read_json, read_xml],
    lambda calls: "\n".join(f"<tool_call>\n{write_json([call])[1:-1]}\n</tool_call>" for call in calls),
)
"""The commonest format, and so the one asked of a model whose template has no place for tools."""

CALL_FORMATS = [
    # Granite 3 and Phi-4-mini
    CallFormat(
        "<|tool_call|>", "<|/tool_call|>", [read_json], lambda calls: f"<|tool_call|>{write_json(calls)}"
    ),
    # LFM2
    CallFormat(
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        [read_python, read_json],
        lambda calls: f"<|tool_call_start|>[{', '.join(map(write_python, calls))}]<|tool_call_end|>",
    ),
    # Olmo 3
    CallFormat(
        "<function_calls>",
        "</function_calls>",
        [read_python],
        lambda calls: "<function_calls>" + "\n".join(map(write_python, calls)) + "</function_calls>",
    ),
    # JSON: Qwen2.5, Qwen3, SmolLM3 and Granite 4. XML: Qwen3.5 and LFM3.
    TAGGED,
    # Mistral
    CallFormat("[TOOL_CALLS]", "", [read_json, read_mistral]),
    # Gemma 4
    CallFormat("<|tool_call>", "<tool_call|>", [read_gemma]),
    # Llama 3, which mostly leaves the marker out
    CallFormat("<|python_tag|>", "", [read_json]),
]

UNMARKED = CallFormat("", "", [partial(read_json, needs_arguments=True), read_python])
"""For a reply that is nothing but calls, and so starts with one of `UNMARKED_STARTS`."""
UNMARKED_STARTS = ("{", "[")

REPLY_MARKERS = (
    *REASONING_MARKERS,
    *REASONING_MARKERS.values(),
    *(marker for calls in CALL_FORMATS for marker in (calls.opener, calls.closer) if marker),
)
"""The markers that stand inside a reply. None of them opens or closes a turn."""
