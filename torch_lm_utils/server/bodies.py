"""What each route's body may hold, and the generations that it asks for."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.generation.options import Options
from torch_lm_utils.generation.prompt_cache import forgets
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.sampling.grammar import SchemaCheck
from torch_lm_utils.server.chat_fields import Message, ResponseFormat, Tool, ToolChoice, any_of, one_of_each
from torch_lm_utils.server.choices import ChatChoice, Choice, TextChoice
from torch_lm_utils.server.errors import ApiError
from torch_lm_utils.server.fields import Array, Fields, Json, or_string

_CACHE_HINTS = ("prompt_cache_options", "prompt_cache_retention")
_PENALTY_NAMES = AliasChoices("repetition_penalty", "repeat_penalty")
# llama.cpp's clients send -1 for no limit, and for no seed.
_OFF = BeforeValidator(lambda value: None if value == -1 else value)
Limit = Annotated[NonNegativeInt | None, _OFF]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TokenId = Annotated[int, Field(strict=False, ge=0, lt=2**31)]  # As a key, it comes as a string.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Fields):
    IGNORED = ("include_obfuscation",)
    include_usage: bool = False


class Body(Fields):
    """Asks for `n` choices for each prompt. A field with a library option's name is checked there."""

    IGNORED = ("metadata", "prediction", "service_tier", "store", "verbosity", *_CACHE_HINTS)
    KIND: ClassVar[type[Choice]]
    PROMPT: ClassVar[str]
    """The name of the field that holds the prompt."""

    model: str
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Limit = None
    seed: Annotated[int | None, _OFF] = None
    stop: Annotated[Array[str], or_string(str), Field(max_length=64)] | None = None
    logit_bias: dict[TokenId, Bias] = Field({}, fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, BeforeValidator(lambda k: 0 if k == -1 else k)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(None, validation_alias=_PENALTY_NAMES)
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
        owner = ascii((self.user, self.safety_identifier, self.prompt_cache_key))
        return hashlib.sha256(owner.encode()).digest()

    def choice(self, index: int, new_session: Callable[[], Session], defaults: Mapping[str, Any]) -> Choice:
        """Make one choice. This checks its prompt, but generates nothing yet."""
        options = {**defaults, **self.model_dump(include=set(Options.__annotations__))}
        if self.max_tokens is not None:
            options["max_new_tokens"] = self.max_tokens
        if self.seed is not None:
            options["seed"] += index % self.n
        if biases := self.logit_bias:
            ids, values = torch.tensor([*biases]), torch.tensor([*biases.values()], dtype=torch.float32)
            options["logits_processor"] = lambda _, logits: logits.index_add_(0, ids, values)
        choice = self._start(index, new_session, options)
        token_ids(biases, choice.generation.request.sequence.weights.vocab_size)
        return choice

    @abstractmethod
    def _start(self, index: int, new_session: Callable[[], Session], options: Json) -> Choice: ...


class ChatBody(Body):
    KIND, PROMPT = ChatChoice, "messages"

    messages: Array[Message]
    max_completion_tokens: Limit = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Array[Tool] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    modalities: Array[Literal["text"]] = Field([])
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})
    reasoning_effort: Effort | None = None
    _rewritten: Sequence[Tool] = ()
    """If the reply must be just one call to each of these."""

    def model_post_init(self, context: Any) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def conversation(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    def stricter(self, calls: Sequence[Json]) -> Self | None:
        """If any of a choice's `calls` breaks a strict schema, a body that has them written again."""
        tools = {tool.name: tool for tool in self.tools}
        functions, check = [call["function"] for call in calls], self._check_of_free_calls()
        if not check or all(check.fits(call) for call in functions if tools[call["name"]].strict):
            return None
        body = self.model_copy()
        body._rewritten = [tools[call["name"]] for call in functions]
        return body

    def _check_of_free_calls(self) -> SchemaCheck | None:
        """A model that may call or not is left to write in its own format, and is checked afterwards."""
        strict = [tool.call_schema() for tool in self.tools if tool.strict]
        is_free = self.tool_choice == "auto" and self._reply_schema() is None
        return SchemaCheck(any_of(strict)) if strict and is_free else None

    def _start(self, index: int, new_session: Callable[[], Session], options: Json) -> Choice:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._check_of_free_calls()  # This refuses a strict schema that cannot be enforced.
        tools = [tool.model_dump(include={"type", "function"}) for tool in self.tools]
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        options["json_schema"] = self._reply_schema()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["continue_final_message"] = self.continue_final_message
        chat = partial(
            Session.chat,
            template_kwargs=effort | self.chat_template_kwargs,
            tools=tools if tools and self.tool_choice != "none" else None,
        )
        messages = self.conversation()
        generation = chat(new_session(), messages, **options)
        request = generation.request
        request.sequence.check_room(request.prompt_end, 1)
        choice = ChatChoice(index, generation, one_call=not self.parallel_tool_calls)
        if forgets(request.sequence.config):
            system = takewhile(lambda message: message["role"] == "system", messages)
            other = chat(new_session(), [*system, {"role": "user", "content": "0"}]).request
            choice.system_length = common_prefix_length(request.prompt.ids, other.prompt.ids)
        return choice

    def _reply_schema(self) -> Json | None:
        """To force a call, the reply is held to that call's schema."""
        choice, answer = self.tool_choice, self.response_format.answer_schema()
        if self._rewritten:
            return one_of_each([tool.call_schema() for tool in self._rewritten])
        allowed = [tool for tool in self.tools if isinstance(choice, str) or tool.name == choice.name]
        calls = [tool.call_schema() for tool in allowed]
        if choice == "auto" and calls and answer is not None:
            return any_of([*calls, answer])
        if choice in ("auto", "none"):
            return answer
        if not calls:
            raise ApiError(400, "tool_choice asks for a function that is not in tools.", param="tool_choice")
        return any_of(calls)


def _prompts(prompt: Any) -> Any:
    prompts = [prompt] if _is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
        raise ValueError("must be a string or an array of token ids, or an array of those")
    return prompts


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))


class CompletionBody(Body):
    KIND, PROMPT = TextChoice, "prompt"

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: Limit = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def size(self) -> int:
        return len(self.prompt) * self.n

    def _start(self, index: int, new_session: Callable[[], Session], options: Json) -> Choice:
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of is not supported.", param="best_of", code="unsupported_parameter")
        prompt = self.prompt[index // self.n]
        return TextChoice(index, new_session().generate(prompt, **options), prompt, echo=self.echo)
