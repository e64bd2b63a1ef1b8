"""A chat template reduced to the texts that it writes between messages, for a device's runner.

LiteRT-LM knows only a part of Jinja, and feeds the model what each turn appends to the rendered chat. Many
templates need more, or rewrite earlier turns. The plain one does neither.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from string import Template

from torch_lm_utils.errors import Error

_PROBE = "probe5d2a"
_AFTER_REPLY = "assistant then user"
_CHATS = (["user", "user"], ["user", "assistant", "user"], ["system", "user"], ["user"])
_THINKING = {"unset": {}, "true": {"enable_thinking": True}, "false": {"enable_thinking": False}}
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*(['"])([^'"]*%Y[^'"]*)\1""")
_SOURCE = Template("""\
{%- set by_thinking = $by_thinking -%}
{%- set between = by_thinking[enable_thinking | default("unset") | string | lower] -%}
{%- if tools -%}
  {{- raise_exception("This chat template takes no tools.") -}}
{%- endif -%}
{%- set last = namespace(role="start") -%}
{%- for message in messages -%}
  {%- set roles = last.role ~ " then " ~ message.role -%}
  {%- if roles not in between -%}
    {{- raise_exception("The model has no chat template for " ~ roles ~ ".") -}}
  {%- endif -%}
  {%- set content = message.content -%}
  {%- set text = content if content is string else content | map(attribute="text") | join -%}
  {{- between[roles]$dates -}}
  {{- text | trim if message.role in $trimmed else text -}}
  {%- set last.role = message.role -%}
{%- endfor -%}
{%- if last.role == "assistant" -%}
  {{- $stop -}}
{%- elif last.role == "user" and add_generation_prompt -%}
  {{- between["user then reply"] -}}
{%- endif -%}""")


def plain_template(
    render: Callable[..., str], source: str, start: str, stops: Sequence[str], seam: str
) -> str:
    """A template that renders as `render`, which is `Tokenizer.render_chat`, does with the template `source`.

    The runner itself feeds `start` before a chat, and one of the `stops` after a reply. It encodes what
    follows them as a new text, before which the template writes `seam`.
    """
    unset = _texts_between(render)
    stop = next((stop for stop in stops if unset.get(_AFTER_REPLY, "").startswith(stop)), "")
    by_thinking = {}
    for name, variables in _THINKING.items():
        between = _texts_between(partial(render, **variables)) or dict(unset)
        for roles, text in between.items():
            if start and roles.startswith("start"):
                between[roles] = seam + text.removeprefix(start)
            elif roles == _AFTER_REPLY:
                between[roles] = stop + seam + text.removeprefix(stop)
        by_thinking[name] = between
    dates = [
        f" | replace({json.dumps(datetime.now().strftime(pattern))}, strftime_now({json.dumps(pattern)}))"
        for _, pattern in _DATE_FORMAT.findall(source)
    ]
    return _SOURCE.substitute(
        by_thinking=json.dumps(by_thinking, indent=1),
        dates="".join(dates),
        trimmed=json.dumps(_trimmed_roles(render)),
        stop=json.dumps(stop),
    )


def _texts_between(render: Callable[..., str]) -> dict[str, str]:
    """By the roles on each side, such as "user then assistant". It lacks those that the template refuses."""
    between: dict[str, str] = {}
    for roles in _CHATS:
        with suppress(Error):
            texts = render([{"role": role, "content": _PROBE} for role in roles]).split(_PROBE)
            sides = zip(["start", *roles], [*roles, "reply"], strict=True)
            if len(texts) == len(roles) + 1:
                between |= dict(zip(map(" then ".join, sides), texts, strict=True))
    return between


def _trimmed_roles(render: Callable[..., str]) -> list[str]:
    """Those whose messages lose the white space around them."""
    padded = {role: f"\t{role}{_PROBE}\t" for role in ("system", "user", "assistant")}
    with suppress(Error):
        text = render([{"role": role, "content": padded[role]} for role in (*padded, "user")])
        return [role for role in padded if f"{role}{_PROBE}\t" not in text]
    return []
