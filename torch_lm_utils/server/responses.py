"""/v1/responses, with no stored state, as a translation to and from a chat completion."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from torch_lm_utils.server.bodies import ChatBody, Effort, Limit, StreamOptions
from torch_lm_utils.server.chat_fields import Message, Part, ResponseFormat, Tool, ToolChoice
from torch_lm_utils.server.errors import ApiError
from torch_lm_utils.server.fields import Array, Fields, Json, nested, or_string

# For each kind of text in a chat's delta: the item that holds it, and the empty part of that.
_TEXTS: dict[str, tuple[Json, Json]] = {
    "reasoning_content": ({"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""}),
    "content": (
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "text": "", "annotations": []},
    ),
}


def _as_message(item: Any) -> Json:
    match item:
        case {"type": "function_call", "call_id": call_id}:
            return {"role": "assistant", "tool_calls": [{"id": call_id, "function": item}]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": output}
        case {"type": "reasoning", "content": [_, *_] as parts} | {"type": "reasoning", "summary": [*parts]}:
            texts = [Part.model_validate(part).text for part in parts]
            return {"role": "assistant", "reasoning_content": "\n".join(texts) or None}
        case {"role": _}:  # It may be in the form of a chat completion's.
            return {name: item.get(name) for name in Message.model_fields if name != "type"}
    raise ValueError("must be a whole message, function_call, function_call_output or reasoning item")


def _as_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    return {"type": tool.get("type"), "function": {key: tool[key] for key in tool if key != "type"}}


def _as_format(given: Any) -> Any:
    is_schema = isinstance(given, dict) and "schema" in given
    return {"type": given.get("type"), "json_schema": given} if is_schema else given or {}


class _Text(Fields):
    IGNORED = ("verbosity", "format")  # The body reads the format, and below the effort.


class _Reasoning(Fields):
    IGNORED = ("summary", "generate_summary", "context", "effort")


Item = Annotated[Message, BeforeValidator(_as_message)]
Input = Annotated[Array[Item], or_string(lambda text: {"role": "user", "content": text})]
Format = Annotated[ResponseFormat, BeforeValidator(_as_format)]


class ResponsesBody(ChatBody):
    PROMPT = "input"

    messages: Input = nested("input")
    instructions: str | None = None
    max_tokens: Limit = nested("max_output_tokens", default=None)
    tools: Array[Annotated[Tool, BeforeValidator(_as_tool)]] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool)] = "auto"
    text: _Text | None = None
    response_format: Format = nested("text", "format", default=ResponseFormat())
    reasoning: _Reasoning | None = None
    reasoning_effort: Effort | None = nested("reasoning", "effort", default=None)
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    include: Array[Literal["reasoning.encrypted_content"]] = Field([])
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.stream_options = StreamOptions(include_usage=True)

    def conversation(self) -> list[Json]:
        """A reply's reasoning, text and calls are items of their own here, and one message for a template."""
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for is_reply, group in itertools.groupby(super().conversation(), lambda m: m["role"] == "assistant"):
            items = list(group)
            messages += [_merged(items)] if is_reply else items
        return messages


def _merged(items: list[Json]) -> Json:
    texts = {field: "\n".join(item[field] for item in items if item.get(field)) for field in _TEXTS}
    calls = [call for item in items for call in item.get("tool_calls", ())]
    fields = {name: value for name, value in {**texts, "tool_calls": calls}.items() if value}
    return {"role": "assistant", "content": ""} | fields


class ResponseEvents:
    """Builds a response out of a chat's chunks, or of its whole completion, and gives each step's event."""

    def __init__(self, body: ResponsesBody) -> None:
        choice = body.tool_choice
        self._output: list[Json] = []
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._output,
            "tools": [{"type": tool.type, **tool.function} for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": choice.type, **choice.function},
            **body.model_dump(include={"model", "instructions", "parallel_tool_calls"}),
        }
        self._numbers = itertools.count()
        self._writing: str | None = None
        """Which of `_TEXTS` the last item is, while it can grow."""
        self._status = "completed"

    def whole(self, completion: Json) -> Json:
        *_, last = self._translate(completion)
        return dict(last["response"])

    async def stream(self, chunks: AsyncIterator[Json]) -> AsyncIterator[Json]:
        """Each event must be sent before the next is asked for, which changes it."""
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        try:
            async for chunk in chunks:
                for event in self._translate(chunk):
                    yield event
        except ApiError as error:  # OpenAI documents the fields at the top, and its client reads them nested.
            yield self._event("error", **error.body()) | error.body()["error"] | {"type": "error"}

    def _translate(self, chunk: Json) -> Iterator[Json]:
        for choice in chunk["choices"]:
            delta = choice.get("message") or choice["delta"]
            for field in filter(delta.get, _TEXTS):
                yield from self._write(field, delta[field])
            for call in delta.get("tool_calls", ()):
                yield from self._call(call)
            if choice["finish_reason"] == "length":
                self._status = "incomplete"
                self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if usage := chunk.get("usage"):
            if not self._output:
                yield from self._write("content", "")
            yield from self._end_text(self._status)
            self._response |= {"status": self._status, "usage": _usage(usage)}
            yield self._event(self._status, response=self._response)

    def _write(self, field: str, text: str) -> Iterator[Json]:
        item, part = _TEXTS[field]
        if field != self._writing:
            yield from self._begin(**item, content=[])
            self._writing, self._output[-1]["content"] = field, [part.copy()]
            yield self._item_event("content_part.added", content_index=0, part=part)
        self._output[-1]["content"][0]["text"] += text
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, logprobs=[])

    def _end_text(self, status: str) -> Iterator[Json]:
        if self._writing:
            self._writing, part = None, self._output[-1]["content"][0]
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._end(status)

    def _call(self, call: Json) -> Iterator[Json]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield from self._begin(type="function_call", call_id=call["id"], name=name, arguments="")
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._end("completed")

    def _begin(self, **item: Any) -> Iterator[Json]:
        yield from self._end_text("completed")
        self._output.append({"id": f"item_{secrets.token_hex(12)}", "status": "in_progress", **item})
        yield self._item_event("output_item.added", item=self._output[-1])

    def _end(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._item_event("output_item.done", item=self._output[-1])

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }
