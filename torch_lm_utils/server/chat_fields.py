"""OpenAI's messages, tools and response formats, as the arguments of `Session.chat`."""

import json
from typing import Any

from torch_lm_utils.server.body import Body, Json
from torch_lm_utils.text.templates.messages import REASONING_FIELDS

_NO_ARGUMENTS = {"additionalProperties": False}


def read_messages(body: Body) -> list[Json]:
    return [_message(item, f"messages[{i}]") for i, item in enumerate(body.need("messages", list))]


def read_structure(body: Body) -> Json:
    """The arguments `tools` and `json_schema`.

    To force a tool call, the reply is constrained to a bare JSON call, which is parsed for every family.
    """
    tools, answer = body.take("tools", list, default=[]), _response_schema(body)
    functions = [_function(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
    choice = body.take("tool_choice", str, dict, default="auto")
    if isinstance(choice, dict):
        named = Body(choice, "tool_choice")
        named.one_of("type", "function")
        name = named.inner("function").need("name", str)
        functions = [function for function in functions if function["name"] == name]
    elif choice not in ("auto", "none", "required"):
        raise body.error(
            "tool_choice", "must be 'auto', 'none', 'required' or an object that names a function"
        )

    if choice == "none" or (choice == "auto" and not functions):
        return {"json_schema": answer}
    if not functions:
        raise body.error("tool_choice", "asks for a function that is not in tools")
    if choice == "auto" and answer is None:
        if any(function["strict"] for function in functions):
            advice = "a tool_choice of 'required' or of one function, or else a response_format"
            raise body.error("tools", f"can be strict only with {advice}", code="unsupported_parameter")
        return {"tools": tools}
    forms = [*map(_call_schema, functions), *([answer] if choice == "auto" and answer is not None else [])]
    return {"tools": tools, "json_schema": {"anyOf": [_rooted(form, i) for i, form in enumerate(forms)]}}


def _message(given: Any, path: str) -> Json:
    body = Body(given, path)
    role = body.one_of("role", "system", "developer", "user", "assistant", "tool")
    calls = body.take("tool_calls", list, default=[])
    if role == "assistant":
        content = body.take("content", str, list) or body.take("refusal", str, default="")
    else:
        content = body.need("content", str, list)
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{path}.content[{i}]") for i, part in enumerate(content))
    message = {"role": "system" if role == "developer" else role, "content": content}
    message |= {
        name: body.take(name, str) for name in ("name", "tool_call_id", *REASONING_FIELDS) if name in body
    }
    if calls:
        message["tool_calls"] = [_call(call, f"{path}.tool_calls[{i}]") for i, call in enumerate(calls)]
    # Clients send a reply back as they hold it, and lm-eval gives each message a type.
    body.finish("annotations", "parsed", "refusal", type="text")
    return message


def _text(part: Any, path: str) -> str:
    body = Body(part, path)
    body.one_of("type", "text")
    return str(body.need("text", str))


def _call(given: Any, path: str) -> Json:
    """OpenAI has the arguments as a string, and templates want a dict."""
    body = Body(given, path)
    function = body.inner("function")
    name, arguments = function.need("name", str), function.take("arguments", str, dict) or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise function.error("arguments", "must hold a JSON object")
    known = {"id": body.take("id", str)} if "id" in body else {}
    return known | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _function(tool: Any, path: str) -> Json:
    body = Body(tool, path)
    body.one_of("type", "function")
    function = body.inner("function")
    return {
        "name": function.need("name", str),
        "parameters": function.take("parameters", dict) or _NO_ARGUMENTS,
        "strict": function.take("strict", bool),
    }


def _response_schema(body: Body) -> Json | None:
    if "response_format" not in body:
        return None
    form = body.inner("response_format")
    kind = form.one_of("type", "text", "json_object", "json_schema")
    schema: Json = (
        form.inner("json_schema").need("schema", dict) if kind == "json_schema" else {"type": "object"}
    )
    form.finish()
    return None if kind == "text" else schema


def _call_schema(function: Json) -> Json:
    arguments = _rooted({**function["parameters"], "type": "object"}, "arguments")
    properties = {"name": {"const": function["name"]}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": [*properties], **_NO_ARGUMENTS}


def _rooted(schema: Json, name: object) -> Json:
    """A schema whose references, such as "#/$defs/x", keep their meaning inside another."""
    return {**schema, "$id": f"{name}/"}
