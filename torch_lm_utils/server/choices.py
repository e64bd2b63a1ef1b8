"""One generation as one of a response's `choices`, whole or a chunk at a time."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.sampling.logprobs import TokenLogprob
from torch_lm_utils.server.fields import Json

# OpenAI's stand-in for minus infinity, which JSON lacks.
_LOWEST_LOGPROB = -9999.0
_EMPTY_MESSAGE: Json = {"role": "assistant", "content": ""}


class Choice(ABC):
    """Each method gives what the generation has gained since the last call of any."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, index: int, generation: Generation) -> None:
        self.generation, self._index = generation, index
        self._request, self._output = generation.request, generation.request.output
        self._tokenizer, self._prompt_ids = self._request.assets.tokenizer, self._request.prompt.ids
        self.prompt_length, self._scored = len(self._prompt_ids), 0
        self.system_length = 0
        """How many of the prompt's tokens other conversations may start with, if the cache needs to know."""
        self.rewrite: Choice | None = None
        """A second try at its calls, which takes their place."""

    @staticmethod
    def opening(index: int) -> list[Json]:
        """The chunks' choices that come before any text."""
        return []

    def progress(self) -> list[Json]:
        """A chunk's choice while it runs, if anything more is certain."""
        fields = self._news(is_last=False)
        return [self._choice(None, fields)] if fields else []

    def ending(self) -> list[Json]:
        """The last chunks' choices, once it has ended."""
        return [self.whole()]

    def whole(self) -> Json:
        """The choice of a response that is not streamed."""
        return self._choice(self._finish_reason(), self._news(is_last=True))

    def calls(self) -> list[Json]:
        """Its tool calls, once it has ended."""
        return []

    def prompt_tokens(self) -> dict[str, int]:
        computed = self.generation.stats.prompt_tokens
        return {"prompt": self.prompt_length, "cached": self.prompt_length - computed}

    def reply_tokens(self) -> dict[str, int]:
        completion = sum(choice.generation.stats.new_tokens for choice in (self, self.rewrite) if choice)
        reasoning = len(self._tokenizer.encode(self.generation.reasoning or "", add_special_tokens=False))
        return {"completion": completion, "reasoning": min(reasoning, completion)}

    def _finish_reason(self) -> str:
        if (self.rewrite or self).generation.request.output.is_cut:
            return "length"
        return "tool_calls" if self.calls() else "stop"

    def _choice(self, finish_reason: str | None, fields: Json) -> Json:
        return {"index": self._index, "finish_reason": finish_reason, "logprobs": None, **fields}

    @abstractmethod
    def _news(self, *, is_last: bool) -> Json: ...

    def _new_scores(self, extra: int = 0) -> Sequence[TokenLogprob]:
        start, self._scored = self._scored, len(self._output.token_ids) + extra
        return (self._request.logprobs or [])[start : self._scored]

    def _spelling(self, token: int) -> str:
        """A token's text or, as OpenAI writes it, its bytes if those are a part of a character."""
        data = self._request.assets.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoice(Choice):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, generation: Generation, *, one_call: bool) -> None:
        super().__init__(index, generation)
        self._most_calls = 1 if one_call else None
        self._sent = {"reasoning_content": 0, "content": 0}

    @staticmethod
    def opening(index: int) -> list[Json]:
        return [{"index": index, "finish_reason": None, "delta": _EMPTY_MESSAGE, "logprobs": None}]

    def ending(self) -> list[Json]:
        """Clients take a chunk for either text or calls, so the calls have their own."""
        text, reason = self._news(is_last=True), self._finish_reason()
        calls = [{"index": index, **_call(call)} for index, call in enumerate(self.calls())]
        if not calls:
            return [self._choice(reason, text)]
        return [self._choice(None, text), self._choice(reason, {"delta": {"tool_calls": calls}})]

    def whole(self) -> Json:
        choice = super().whole()
        message = _EMPTY_MESSAGE | choice.pop("delta")
        if calls := self.calls():
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call, calls))}
        return choice | {"message": message}

    def calls(self) -> list[Json]:
        return (self.rewrite or self).generation.tool_calls[: self._most_calls]

    def _news(self, *, is_last: bool) -> Json:
        form = self._request.reply_form
        assert form
        reply = self.generation if is_last else form.certain(self._output.text)
        delta: Json = {}
        for name, text in (("reasoning_content", reply.reasoning or ""), ("content", reply.content)):
            if len(text) > self._sent[name]:
                delta[name], self._sent[name] = text[self._sent[name] :], len(text)
        if not delta and not is_last:
            return {}
        fields: Json = {"delta": delta}
        if self._request.logprobs is not None:
            fields["logprobs"] = {"content": list(map(self._entry, self._new_scores())), "refusal": None}
        return fields

    def _entry(self, score: TokenLogprob) -> Json:
        return self._token(*score[:2]) | {"top_logprobs": [self._token(*pair) for pair in score.top]}

    def _token(self, token: int, logprob: float) -> Json:
        data = list(self._request.assets.token_bytes(token))
        return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": data}


class TextChoice(Choice):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, generation: Generation, prompt: Any, *, echo: bool) -> None:
        super().__init__(index, generation)
        self._prompt = prompt
        self._echo = self._owes_prompt = echo
        if echo and self._request.logprobs is not None:
            self._request.score_prompt()
        self._sent = self._offset = 0
        self._stream = self._tokenizer.stream(() if echo else self._prompt_ids)

    def _news(self, *, is_last: bool) -> Json:
        text = self._output.text[self._sent :]
        if not text and not is_last:
            return {}
        self._sent += len(text)
        # lm-eval takes the last entry of an echo for the new token's, so an end-of-text token has one too.
        new = self._new_scores(extra=is_last and self._echo and self._output.stop_reason == "eos")
        rows: list[tuple[int, TokenLogprob | None]] = [(score.token_id, score) for score in new]
        if self._owes_prompt:
            spelt = self._tokenizer.decode(self._prompt_ids)
            shown = self._prompt if isinstance(self._prompt, str) else spelt
            text, self._owes_prompt = shown + text, False
            self._offset = len(shown) - len(spelt)  # Below 0 if the ids start with a BOS that is not shown.
            rows[:0] = zip(self._prompt_ids, [None, *(self._request.prompt_logprobs or ())], strict=False)
        return {"text": text, "logprobs": None if self._request.logprobs is None else self._columns(rows)}

    def _columns(self, rows: Sequence[tuple[int, TokenLogprob | None]]) -> Json:
        offsets = []
        for token, _ in rows:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._stream.step(token))
        return {
            "tokens": [self._spelling(token) for token, _ in rows],
            "token_logprobs": [score and _finite(score.logprob) for _, score in rows],
            "top_logprobs": [score and self._top(score) for _, score in rows],
            "text_offset": offsets,
        }

    def _top(self, score: TokenLogprob) -> dict[str, float]:
        """The alternatives and the token itself. Of two with one spelling, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in [*score.top, score[:2]]:
            top.setdefault(self._spelling(token), _finite(logprob))
        return top


def _call(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
