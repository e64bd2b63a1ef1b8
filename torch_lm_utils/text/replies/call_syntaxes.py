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
    found, calls = json.loads(text, strict=False), []
    for item in found if isinstance(found, list) else [found]:
        if not isinstance(item, dict) or item.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError(text)
        arguments: Any = item.get("arguments", item.get("parameters"))
        calls.append(
            Call(item.get("name", ""), json.loads(arguments) if type(arguments) is str else arguments)
        )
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
    nodes = [line.value if isinstance(line, ast.Expr) else line for line in _syntax_tree(text)]
    calls = []
    for node in nodes[0].elts if len(nodes) == 1 and isinstance(nodes[0], ast.List) else nodes:
        if not isinstance(node, ast.Call) or node.args or not all(each.arg for each in node.keywords):
            raise ValueError(text)
        calls.append(Call(ast.unparse(node.func), {str(k.arg): _literal(k.value) for k in node.keywords}))
    return calls


def write_python(call: Call) -> str:
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items()]
    return f"{call.name}({', '.join(pairs)})"


def _typed(text: str, schema: Any) -> Any:
    """The value that `text` stands for, or `text` itself if the schema wants a string or it is no value."""
    options = _field(schema, "anyOf")
    kinds = str([_field(each, "type") for each in [schema, *(options if isinstance(options, list) else [])]])
    if "string" in kinds:
        return None if "null" in kinds and text in ("null", "None") else text
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return {"True": True, "False": False, "None": None}.get(text.strip(), text)


def _field(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, Mapping) else None


def _syntax_tree(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, MemoryError) as error:  # The second is for nesting that is too deep.
        raise ValueError(text) from error


def _literal(node: ast.expr) -> Any:
    class JsonWords(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(_JSON_WORDS[name.id]) if name.id in _JSON_WORDS else name

    return ast.literal_eval(JsonWords().visit(node))
