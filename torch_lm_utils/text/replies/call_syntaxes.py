"""The ways in which models spell a function's name and arguments.

Each reader takes the text between a format's markers, and the tools' parameters by name. It gives one or more
calls, or raises ValueError.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch_lm_utils.text.replies.literals import NO_APOSTROPHE, Scanner, read_value
from torch_lm_utils.text.replies.schemas import argument_names, typed_argument

Parameters: TypeAlias = Mapping[str, Any]
"""Each tool's JSON schema of its arguments, by the tool's name."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_json(text: str, tools: Parameters, *, needs_arguments: bool = False) -> list[Call]:
    """`{"name": "f", "arguments": {"x": 1}}`, or several of those, in a list or one after another."""
    scanner, items = Scanner(text), []
    while scanner.take(r"\Z") is None:
        value = scanner.value()
        items += value if isinstance(value, list) else [value]
        scanner.take("[,;]")
    return [_json_call(item, needs_arguments) for item in items]


def _json_call(item: Any, needs_arguments: bool) -> Call:
    """Llama says "parameters", and a model may copy the outer layer that its tools were shown in."""
    if isinstance(item, dict) and item.keys() - {"id", "type"} == {"function"}:
        item = item["function"]
    if not isinstance(item, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError(item)
    arguments: Any = item.get("arguments", item.get("parameters"))
    if arguments in (None, "") and not needs_arguments:
        arguments = {}
    return Call(item.get("name", ""), read_value(arguments) if isinstance(arguments, str) else arguments)


def write_json(calls: Sequence[Call]) -> str:
    return json.dumps([call._asdict() for call in calls], ensure_ascii=False)


def read_mistral(text: str, tools: Parameters) -> list[Call]:
    """`f[ARGS]{"x": 1}`, with or without a `[CALL_ID]` after the name."""
    head, _, arguments = text.partition("[ARGS]")
    return [Call(head.partition("[CALL_ID]")[0].strip(), read_value(arguments))]


def read_gemma(text: str, tools: Parameters) -> list[Call]:
    """`call:f{x:1,y:<|"|>text<|"|>}`."""
    name, brace, rest = text.removeprefix("call:").partition("{")
    return [Call(name.strip(), read_value(brace + rest, has_bare_strings=True))]


def read_xml(text: str, tools: Parameters) -> list[Call]:
    """`<function=f><parameter=x>1</parameter></function>`."""
    if not (function := re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)):
        raise ValueError(text)
    name, body = function.groups()
    # Models forget the closing tag, and the next argument must not become a part of the value.
    end = f"(?:</parameter>|(?=<parameter={_any_of(argument_names(tools.get(name)))}>))"
    parts = re.split(rf"<parameter=([^>]+)>\n?(.*?)\n?{end}", body, flags=re.DOTALL)
    if "".join(parts[::3]).strip():
        raise ValueError(text)
    pairs = zip(parts[1::3], parts[2::3], strict=True)
    return [Call(name, {key: typed_argument(value, key, tools.get(name)) for key, value in pairs})]


def read_python(text: str, tools: Parameters) -> list[Call]:
    """`[f(x=1), g()]`, or one call on each line. Names need not be Python's, as in `find-port(from='A')`."""
    try:
        return _python_calls(text, tools, is_escaped=True)
    except ValueError:  # LFM's template escapes nothing, and so the model writes 'print('a')'.
        return _python_calls(text, tools, is_escaped=False)


def _python_calls(text: str, tools: Parameters, *, is_escaped: bool) -> list[Call]:
    scanner, calls = Scanner(text), []
    end = r"\]\s*\Z" if scanner.take(r"\[") else r"\Z"
    while scanner.take(end) is None:
        name = scanner.need(rf"{_any_of(tools)}(?=\s*\()")
        declared = _any_of(argument_names(tools.get(name)))
        after_call = rf"[\s,;]*(?:{end}|{_any_of(tools)}\()"
        following = NO_APOSTROPHE if is_escaped else rf"[\s,]+{declared}\s*=|[\s,]*\){after_call}"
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
