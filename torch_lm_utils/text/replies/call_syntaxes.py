"""The ways in which models spell a function's name and arguments.

Each reader takes the text between a format's markers, and the tools' parameters by name. It gives one or more
calls, or raises ValueError.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Parameters: TypeAlias = Mapping[str, Any]
"""Each tool's JSON schema of its arguments, by the tool's name."""

_JSON_WORDS = {"true": True, "false": False, "null": None}
_GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_json(text: str, tools: Parameters) -> list[Call]:
    """`{"name": "f", "arguments": {"x": 1}}`, or a list of those. Llama says "parameters"."""
    parsed, calls = json.loads(text, strict=False), []
    for item in parsed if isinstance(parsed, list) else [parsed]:
        if not isinstance(item, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError(text)
        arguments: Any = item.get("arguments", item.get("parameters"))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        calls.append(Call(item.get("name", ""), arguments))
    return calls


def write_json(calls: Sequence[Call]) -> str:
    return json.dumps([call._asdict() for call in calls], ensure_ascii=False)


def read_mistral(text: str, tools: Parameters) -> list[Call]:
    """`f[ARGS]{"x": 1}`, with or without a `[CALL_ID]` after the name."""
    head, _, arguments = text.partition("[ARGS]")
    return [Call(head.partition("[CALL_ID]")[0].strip(), json.loads(arguments, strict=False))]


def read_gemma(text: str, tools: Parameters) -> list[Call]:
    """`call:f{x:1,y:<|"|>text<|"|>}`."""
    name, brace, rest = text.removeprefix("call:").partition("{")
    parts = (brace + rest).split(_GEMMA_QUOTE)
    parts[::2] = [re.sub(r"(?<=[{,])\s*([^{}\[\],:\s]+)\s*:", r'"\1":', part) for part in parts[::2]]
    parts[::2] = [re.sub(r"(?<=[:\[,])None\b", "null", part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [Call(name, json.loads("".join(parts)))]


def read_xml(text: str, tools: Parameters) -> list[Call]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the schema says whether that 1 is text."""
    if not (function := re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)):
        raise ValueError(text)
    parts = re.split(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], flags=re.DOTALL)
    if "".join(parts[::3]).strip():
        raise ValueError(text)
    schemas = _field(tools.get(function[1]), "properties")
    pairs = zip(parts[1::3], parts[2::3], strict=True)
    return [Call(function[1], {name: _typed(value, _field(schemas, name)) for name, value in pairs})]


def read_python(text: str, tools: Parameters) -> list[Call]:
    """`[f(x=1), g()]`, or one call on each line. The text is parsed, and never run."""
    try:
        nodes = [line.value if isinstance(line, ast.Expr) else line for line in ast.parse(text).body]
    except (SyntaxError, MemoryError) as error:  # The second is for nesting that is too deep.
        raise ValueError(text) from error
    calls = []
    for node in nodes[0].elts if len(nodes) == 1 and isinstance(nodes[0], ast.List) else nodes:
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError(text)
        arguments = {str(k.arg): ast.literal_eval(_JsonWords().visit(k.value)) for k in node.keywords}
        calls.append(Call(ast.unparse(node.func), arguments))
    return calls


def write_python(call: Call) -> str:
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items()]
    return f"{call.name}({', '.join(pairs)})"


def _typed(text: str, schema: Any) -> Any:
    """The value that `text` stands for, or `text` itself if the schema wants a string or it is no value."""
    any_of = _field(schema, "anyOf")
    options = [schema, *any_of] if isinstance(any_of, list) else [schema]
    kinds = str([_field(option, "type") for option in options])
    if "string" in kinds:
        return None if "null" in kinds and text in ("null", "None") else text
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return {"True": True, "False": False, "None": None}.get(text.strip(), text)


def _field(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, Mapping) else None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, name: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[name.id]) if name.id in _JSON_WORDS else name
