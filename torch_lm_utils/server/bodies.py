"""What each route's body may hold, and the generations that it asks for."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.generation.options import Options
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.server.chat_fields import Message, ResponseFormat, Tool, any_of
from torch_lm_utils.server.choices import ChatChoice, Choice, TextChoice
from torch_lm_utils.server.errors import ApiError
from torch_lm_utils.server.fields import Array, Fields, Json

Alternatives = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[int, Field(strict=False, ge=0, lt=2**31)]  # As a key, it comes as a string.


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class StreamOptions(Fields):
    IGNORED = ("include_obfuscation",)
    include_usage: bool = False


class Body(Fields):
    """Asks for `n` choices for each prompt. A field with a library option's name is checked there."""

    IGNORED = ("metadata", "prediction", "prompt_cache_retention", "service_tier", "store")
    KIND: ClassVar[type[Choice]]

    model: str
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: NonNegativeInt | None = None
    seed: int | None = None
    stop: Annotated[Array[str], BeforeValidator(_listed), Field(max_length=64)] | None = None
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = (
        Field({})
    )
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def size(self) -> int:
        return self.n

    @property
    def cache_scope(self) -> bytes:
        """Requests share cached prompts only if they agree on this."""
        return hashlib.sha256(
            ascii((self.user, self.safety_identifier, self.prompt_cache_key)).encode()
        ).digest()

    def choice(self, index: int, session: Session, defaults: Mapping[str, Any]) -> Choice:
        """Make one choice, in an empty session. This checks its prompt, but generates nothing yet."""
        options = {**defaults, **self.model_dump(include=set(Options.__annotations__))}
        if self.max_tokens is not None:
            options["max_new_tokens"] = self.max_tokens
        if self.seed is not None:
            options["seed"] += index % self.n
        if biases := self.logit_bias:
            ids, values = torch.tensor([*biases]), torch.tensor([*biases.values()], dtype=torch.float32)
            options["logits_processor"] = lambda _, logits: logits.index_add_(0, ids, values)
        choice = self._start(index, session, options)
        token_ids(biases, choice.generation.request.sequence.weights.vocab_size)
        return choice

    @abstractmethod
    def _start(self, index: int, session: Session, options: Json) -> Choice: ...


class ChatBody(Body):
    KIND = ChatChoice

    messages: Array[Message]
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Array[Tool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    modalities: Array[Literal["text"]] = Field([])
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})

    def model_post_init(self, context: Any) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def _start(self, index: int, session: Session, options: Json) -> Choice:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        generation = session.chat(
            [message.for_template() for message in self.messages],
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            **options | self._structure(),
        )
        return ChatChoice(index, generation, one_call=not self.parallel_tool_calls)

    def _structure(self) -> Json:
        """The arguments `tools` and `json_schema`. To force a call, the reply is held to its schema."""
        choice, answer = self.tool_choice, self.response_format.answer_schema()
        offered = [tool.model_dump(include={"type", "function"}) for tool in self.tools]
        allowed = [tool for tool in self.tools if isinstance(choice, str) or tool.name == choice.name]
        if choice == "none" or (choice == "auto" and not allowed):
            return {"json_schema": answer}
        if not allowed:
            raise ApiError(400, "tool_choice asks for a function that is not in tools.", param="tool_choice")
        if choice == "auto" and answer is None:
            if any(tool.strict for tool in allowed):
                raise ApiError(400, "tools can be strict only with a forced call or a format.", param="tools")
            return {"tools": offered}
        answers = [answer] if choice == "auto" and answer is not None else []
        return {"tools": offered, "json_schema": any_of([*map(Tool.call_schema, allowed), *answers])}


def _prompts(prompt: Any) -> Any:
    prompts = [prompt] if _is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
        raise ValueError("must be a string or an array of token ids, or an array of those")
    return prompts


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))


class CompletionBody(Body):
    KIND = TextChoice

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: NonNegativeInt | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def size(self) -> int:
        return len(self.prompt) * self.n

    def _start(self, index: int, session: Session, options: Json) -> Choice:
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of is not supported.", param="best_of", code="unsupported_parameter")
        prompt = self.prompt[index // self.n]
        return TextChoice(index, session.generate(prompt, **options), prompt, echo=self.echo)
