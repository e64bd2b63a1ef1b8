"""The Jinja environment that chat templates are written for, with limits on time and size.

This module imports jinja2, so import it only when a template is needed.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from torch_lm_utils.text.template_growth import growth

MAX_SECONDS = 5.0
MAX_LENGTH = 2**24
"""The limit in characters or items on the output, on each argument, and on all padding and repeating."""

_budget: ContextVar["_Budget"] = ContextVar("budget")


class Refusal(Exception):
    """The template called `raise_exception`, as it does for a conversation that it cannot express."""


def compile_template(source: str) -> tuple[Template, set[str]]:
    """Compile `source` with the tags, filters and functions that transformers gives a template.

    Also gives the names of the variables that it mentions.
    """
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.filters = {name: _limited(name, function) for name, function in sandbox.filters.items()}
    del sandbox.globals["lipsum"]  # Random filler, of any length.
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = sandbox.parse(source)
    # Every call passes through the limits, so put one in each loop and around each assigned value.
    for loop in list(tree.find_all(nodes.For)):
        loop.body.insert(0, nodes.ExprStmt(_through_limits(nodes.Const(None))))
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _through_limits(assignment.node)
    tree.set_environment(sandbox)
    return sandbox.from_string(tree), {name.name for name in tree.find_all(nodes.Name)}


def render_template(template: Template, variables: dict[str, Any]) -> str:
    """Render within `MAX_SECONDS` and `MAX_LENGTH`, or raise."""
    previous = _budget.set(_Budget())
    try:
        return template.render(variables)
    finally:
        _budget.reset(previous)


class _Budget:
    """The time and the growth that one rendering has used."""

    def __init__(self) -> None:
        self._deadline, self._growth = time.monotonic() + MAX_SECONDS, 0

    def charge(self, operation: str, subject: Any, *arguments: Any) -> None:
        """Call this before an operation. It raises if that would pass a limit."""
        if time.monotonic() > self._deadline:
            raise SecurityError(f"it ran for more than {MAX_SECONDS:g} seconds")
        for value in (subject, *arguments):
            if isinstance(value, str | list | tuple):
                _check_length(len(value))
        self._growth += growth(operation, subject, arguments)
        _check_length(self._growth)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`.
        subject = getattr(method, "__self__", None)
        name = method.__name__ if isinstance(subject, str | bytes | int) else ""
        args = _countable(name, args)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        _budget.get().charge(name, subject, *args, *given)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        operands = (right, left) if operator == "*" and isinstance(left, int) else (left, right)
        _budget.get().charge(operator, *operands)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 4096:
                raise SecurityError("it made a number of more than 4096 bits")
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, length = [], 0
        for piece in pieces:
            kept.append(piece)
            _check_length(length := length + len(piece))
        return "".join(kept)

    @staticmethod
    def unchanged(value: Any) -> Any:
        return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter `function`, charged to the budget."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Such a filter is given a context before its subject.

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        args = _countable(name, args)
        _budget.get().charge(name, *args[first:], *kwargs.values())
        return function(*args, **kwargs)

    return limited


def _countable(operation: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`args`, with the lazy items of a `join` as a list."""
    return tuple(list(arg) if operation == "join" and isinstance(arg, Iterator) else arg for arg in args)


def _through_limits(value: nodes.Node) -> nodes.Call:
    return nodes.Call(nodes.EnvironmentAttribute("unchanged"), [value], [], None, None)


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
