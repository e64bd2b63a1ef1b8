"""The Jinja environment that chat templates are written for, with limits on time and size.

This module imports jinja2, so import it only when a template is needed.
"""

import json
import time
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5.0
"""Of the thread's processor time, so that a busy or suspended machine refuses no conversation."""
MAX_LENGTH = 2**24
"""The limit in characters or items on the output, and on each value that a template assigns."""

_deadline: ContextVar[float] = ContextVar("deadline")


class Refusal(Exception):
    """The template called `raise_exception`, as it does for a conversation that it cannot express."""


def compile_template(source: str) -> tuple[Template, set[str]]:
    """Compile `source` with the tags, filters and functions that transformers gives a template.

    Also gives the names of the variables that it mentions.
    """
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    del sandbox.globals["lipsum"]  # Random filler, of any length.
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = sandbox.parse(source)
    # A template can run away only by repeating something, so the limits are checked wherever it can.
    blocks: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]
    for block in blocks:
        block.body.insert(0, nodes.ExprStmt(_within_limits(nodes.Const(None))))
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _within_limits(assignment.node)
    tree.set_environment(sandbox)
    return sandbox.from_string(tree), {name.name for name in tree.find_all(nodes.Name)}


def render_template(template: Template, variables: dict[str, Any]) -> str:
    """Render within `MAX_SECONDS` and `MAX_LENGTH`, or raise."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    return template.render(variables)


class _Sandbox(ImmutableSandboxedEnvironment):
    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        output, length = [], 0
        for piece in pieces:
            output.append(piece)
            length += len(piece)
            _check_length(length)
        return "".join(output)

    @staticmethod
    def within_limits(value: Any) -> Any:
        if time.thread_time() > _deadline.get():
            raise SecurityError(f"it ran for more than {MAX_SECONDS:g} seconds")
        if isinstance(value, str | list):
            _check_length(len(value))
        return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _within_limits(value: nodes.Node) -> nodes.Call:
    return nodes.Call(nodes.EnvironmentAttribute("within_limits"), [value], [], None, None)


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"it made a text or list longer than the limit of {MAX_LENGTH:,}")


def _refuse(message: object) -> NoReturn:
    raise Refusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither sorts keys nor escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
