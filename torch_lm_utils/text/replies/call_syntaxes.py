"""The ways in which models spell a function's name and arguments.

Each reader takes the text between a format's markers, and the tools' parameters by name. It gives one or more
calls, or raises ValueError.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch_lm_utils.text.replies.literals import Scanner, read_value
from torch_lm_utils.text.replies.schemas import argument_names, typed_argument

Parameters: TypeAlias = Mapping[str, Any]
"""Each tool's JSON schema of its arguments, by the tool's name."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_json(text: str, tools: Parameters) -> list[Call]:
    """`{"name": "f", "arguments": {"x": 1}}`, or a list of those. Llama says "parameters"."""
    parsed, calls = read_value(text), []
    for item in parsed if isinstance(parsed, list) else [parsed]:
        if not isinstance(item, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError(text)
        arguments: Any = item.get("arguments", item.get("parameters"))
        if isinstance(arguments, str):
            arguments = read_value(arguments)
        calls.append(Call(item.get("name", ""), arguments))
    return calls


def write_json(calls: Sequence[Call]) -> str:
    return json.dumps([call._asdict() for call in calls], ensure_ascii=False)


def read_mistral(text: str, tools: Parameters) -> list[Call]:
    """`f[ARGS]{"x": 1}`, with or without a `[CALL_ID]` after the name."""
    head, _, arguments = text.partition("[ARGS]")
    return [Call(head.partition("[CALL_ID]")[0].strip(), read_value(arguments))]


def read_gemma(text: str, tools: Parameters) -> list[Call]:
    """`call:f{x:1,y:<|"|>text<|"|>}`."""
    name, brace, rest = text.removeprefix("call:").partition("{")
    return [Call(name.strip(), read_value(brace + rest))]


def read_xml(text: str, tools: Parameters) -> list[Call]:
    """`<function=f><parameter=x>1</parameter></function>`."""
    if not (function := re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)):
        raise ValueError(text)
    parts = re.split(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], flags=re.DOTALL)
    if "".join(parts[::3]).strip():
        raise ValueError(text)
    name, pairs = function[1], zip(parts[1::3], parts[2::3], strict=True)
    return [Call(name, {key: typed_argument(value, key, tools.get(name)) for key, value in pairs})]


def read_python(text: str, tools: Parameters) -> list[Call]:
    """`[f(x=1), g()]`, or one call on each line. Names need not be Python's, as in `find-port(from='A')`."""
    try:
        return _python_calls(text, tools, is_escaped=True)
    except ValueError:  # LFM's template escapes nothing, and so the model writes 'it's'.
        return _python_calls(text, tools, is_escaped=False)


def _python_calls(text: str, tools: Parameters, *, is_escaped: bool) -> list[Call]:
    scanner, calls = Scanner(text), []
    end = r"\]\s*\Z" if scanner.take(r"\[") else r"\Z"
    while scanner.take(end) is None:
        name = scanner.need(rf"{_any_of(tools)}(?=\s*\()")
        declared = _any_of(argument_names(tools.get(name)))
        after_call = rf"[\s,;]*(?:{end}|{_any_of(tools)}\()"
        following = "" if is_escaped else rf"\s*(?:,\s*{declared}\s*=|,?\s*\){after_call})"
        scanner.need(r"\(")
        arguments = {}
        for _ in scanner.items(r"\)"):
            key = scanner.need(rf"(?:{declared}|[\w.-]+)(?=\s*=)")
            scanner.need("=")
            arguments[key] = scanner.value(following)
        calls.append(Call(name, arguments))
        scanner.take("[,;]")
    return calls


def _any_of(names: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"


def write_python(call: Call) -> str:
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items()]
    return f"{call.name}({', '.join(pairs)})"
