"""One sequence being decoded: its tokens, its state, its adapter and its conversation."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, Unpack

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, token_ids
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.continuation import Continuation
from torch_lm_utils.runtime.generation import Generation
from torch_lm_utils.runtime.log import NO_TOKEN, Inputs, TokenLog, edited, exclusively
from torch_lm_utils.runtime.options import Options
from torch_lm_utils.runtime.placeholders import Media, embedding_rows, media_rows, place_rows
from torch_lm_utils.runtime.session_file import save_session
from torch_lm_utils.runtime.stepping import hidden_outputs, logit_rows, next_logits
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.text.conversation import Turn, next_messages, prompted, replied, rolled_back
from torch_lm_utils.text.messages import Message, with_tools
from torch_lm_utils.text.prompts import Ending, encode_chat, encode_prompt, reply_form
from torch_lm_utils.text.tokenizer import Tokenizer

Tokens: TypeAlias = Sequence[int] | Tensor
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _one_thread(
    method: Callable[Concatenate["Session", Arguments], Result],
) -> Callable[Concatenate["Session", Arguments], Result]:
    @wraps(method)
    def guarded(self: "Session", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return exclusively((self._log,), partial(method, self, *args, **kwargs))

    return guarded


class Session(Summarized):
    """One sequence of tokens. Get one from `Model.session`; any number can share a model.

    A call that fails or is interrupted leaves the session as it was. One that would pass its length raises
    `ContextOverflowError`, and one made while another thread is using it raises RuntimeError.
    """

    def __init__(self, log: TokenLog, turns: Sequence[Turn] = ()) -> None:
        self._log, self._turns = log, turns

    @property
    def position(self) -> int:
        """How many tokens the session holds."""
        return len(self._log.tokens)

    @property
    def tokens(self) -> list[int]:
        """Their ids, with -1 for an embedding that was fed directly."""
        return self._log.tokens.copy()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation that `chat` will continue."""
        return copy.deepcopy([turn.message for turn in self._turns])

    @property
    def adapter(self) -> Adapter | None:
        """The adapter in use, or None."""
        return self._log.adapter

    @property
    def tokenizer(self) -> Tokenizer:
        """The adapter's, if it brings one, and otherwise the model's."""
        return self._log.binding.assets.tokenizer

    @_one_thread
    def feed(self, tokens: Tokens, *, all_logits: bool = False) -> Tensor:
        """Append `tokens`: ids `[n]`, or embeddings `[n, hidden]` such as `Model.embed` gives.

        Gives the float32 logits of the next token, `[vocab]`, or with `all_logits` those after each of the
        new ones, `[n, vocab]`. Raises ValueError for an id outside the vocabulary, or no tokens.
        """
        log, start = self._log, len(self._log.tokens)
        if all_logits:
            return self._fed(tokens, lambda: torch.cat(list(map(self._head, hidden_outputs(log, start)))))
        return self._fed(tokens, partial(next_logits, (log,)))[0]

    @_one_thread
    def score(self, tokens: Tokens) -> Tensor:
        """Append ids `[n]`, and give their log-probabilities `[n]`. The first of an empty session is NaN."""
        weights, start = self._log.binding.weights, self.position
        ids = token_ids(tokens, weights.vocab_size)
        before = max(start - 1, 0)

        def scores() -> Tensor:
            self._log.state.bookmarks = (before,)  # Candidates are often scored in turn, with rollbacks.
            # The last token's output has nothing to predict, and fills a place that is then cut off.
            targets = torch.tensor([*ids, 0], device=weights.device)
            found, done = torch.full_like(targets, torch.nan, dtype=torch.float32), 0 if start else 1
            for output in hidden_outputs(self._log, before):
                for logits in logit_rows(self._log, output):
                    rows = slice(done, done := done + len(logits))
                    found[rows] = logits.log_softmax(-1).gather(1, targets[rows, None])[:, 0]
            return found[:-1]

        return self._fed(ids, scores)

    @_one_thread
    def hidden_states(self, tokens: Tokens, *, layers: Iterable[int] | None = None) -> Tensor:
        """Append `tokens` as `feed` does, and give the outputs of `layers`: `[len(layers), n, hidden]`.

        The default is all layers. Index `i` is transformers' `hidden_states[i + 1]`, except that the last
        has not been through the final norm.
        """
        count = len(self._log.state.layers)
        layers = range(count) if layers is None else layers
        chosen = [count_of("a layer", layer, -count, count - 1) for layer in layers]
        steps = hidden_outputs(self._log, self.position, every_layer=True)
        return self._fed(tokens, lambda: torch.cat([trace[chosen] for trace in steps], dim=1))

    @_one_thread
    def rollback(self, n: int) -> None:
        """Forget the last `n` tokens, exactly. What the layers no longer hold is computed again.

        Raises ValueError if the session holds fewer.
        """
        position, tokens = self.position - count_of("n", n), self._log.tokens
        if position < 0:
            raise ValueError(f"Cannot roll back {n} tokens: the session holds only {self.position}.")
        turns = rolled_back(self._turns, position, lambda i: self.tokenizer.decode(tokens[i:position]))
        self._log.replace(position, Inputs([]))
        self._turns = turns

    @_one_thread
    def reset(self) -> None:
        """Forget all tokens and messages. The adapter stays."""
        self.rollback(self.position)

    @_one_thread
    def fork(self) -> "Session":
        """An independent session in the same state, with a copy of the cache."""
        return type(self)(self._log.fork(), self._turns)

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Session":
        return self.fork()

    @_one_thread
    def set_adapter(self, adapter: Adapter | None, *, keep_cache: bool = False) -> None:
        """Go on as a session that always had `adapter`, or none: the cache is rebuilt when next needed.

        With `keep_cache`, the tokens so far keep the keys and values that the old adapter gave them. Raises
        `AdapterError` if the adapter does not fit the model, or lacks a token that the session holds.
        """
        self._log.set_adapter(adapter, keep_cache)

    @_one_thread
    def save(self, path: StrPath) -> None:
        """Write the session, cache included, to the safetensors file `path`, for `Model.restore`."""
        save_session(self._log, self._turns, path)

    @_one_thread
    def generate(
        self,
        prompt: str | Tokens = "",
        *,
        media: Media = None,
        placeholder_id: int | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Append `prompt`, a text or ids `[n]`, with no template, and continue it as the result is read.

        The rows of `media` take the places of the tokens `placeholder_id`, by default the model's own.
        `options` are those of sampling and stopping: see docs/generation.md.
        """
        log, weights = self._log, self._log.binding.weights
        if isinstance(prompt, str):
            room = log.limit - self.position
            prompt = encode_prompt(self.tokenizer, prompt, after=log.tokens, room=room) if prompt else []
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], str | Mapping):
            raise TypeError("A prompt is one text or its ids. Use chat for messages, or else generate_batch.")
        placeholders = self._placeholders(placeholder_id)
        ids = token_ids(prompt, weights.vocab_size, placeholders)
        if not ids and not self.position:
            raise ValueError("The prompt is empty, and the session holds nothing to continue.")
        inputs = place_rows(ids, placeholders, media_rows(media, log.base.backend, weights))
        return Generation(Continuation(log, self.position, inputs, options))

    @_one_thread
    def chat(
        self,
        message: str | Sequence[Message],
        *,
        system: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        media: Media = None,
        placeholder_id: int | None = None,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        literal: bool = False,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> Generation:
        """Reply, as the result is read, to the next user turn (a string) or a whole conversation (messages).

        The templated conversation replaces the session's tokens, and what it shares with them stays cached.

        Args:
            system: Sets the system message.
            template_kwargs: Variables for the chat template, such as `enable_thinking`.
            tools: JSON schemas or Python functions that the reply may call: see `Generation.tool_calls`.
            literal: Keep the spellings of special tokens inside the messages as plain text.
            continue_final_message: Go on with the last message, and start no new one.
            media, placeholder_id, options: As in `generate`.

        Raises:
            ContextOverflowError: The conversation does not fit.
            UnsupportedError: The template has no place for the tools or for a part of a message.
        """
        log, weights, placeholders = self._log, self._log.binding.weights, self._placeholders(placeholder_id)
        messages = next_messages(self._turns, message, system)
        variables = with_tools(template_kwargs or {}, tools)
        has_form = options.get("json_schema") is not None or options.get("regex") is not None
        ending: Ending = "last message" if continue_final_message else "answer" if has_form else "reply"
        ids = encode_chat(self.tokenizer, messages, variables, room=log.limit, literal=literal, ending=ending)
        ids = token_ids(ids, weights.vocab_size, placeholders)
        if not ids:
            raise ValueError("The chat template made an empty prompt of these messages.")
        # Earlier turns keep their media: all of them if the conversation goes on, else the unchanged ones.
        if isinstance(message, str):
            known = self._turns[-1].end if self._turns else 0
        else:
            known = log.shared_prefix(Inputs(ids, log.rows))
        earlier = [row for i, row in log.rows.items() if i < known and log.tokens[i] in placeholders]
        inputs = place_rows(ids, placeholders, media_rows(media, log.base.backend, weights), earlier)
        kept = log.shared_prefix(inputs)
        turns = prompted(self._turns, messages, kept, len(ids))
        # The next turn's template may rewrite this reply or, after tool calls, all since the user last spoke.
        asked = [turn.end for turn in turns if turn.message.get("role") == "user"]
        log.state.bookmarks = (*asked[-1:], len(ids))

        form = reply_form(self.tokenizer, ids, messages, variables, ending)

        def on_reply(text: str, start: int, is_whole: bool) -> None:
            parts = form.split(text) if is_whole and (tools or literal) else None
            if parts and not (literal or parts.tool_calls):  # Templates find the reasoning in a plain reply.
                parts = None
            self._turns = replied(turns, text, parts, start, self.position, continues=form.continues)

        return Generation(Continuation(log, kept, inputs.after(kept), options, form, on_reply))

    def _fed(self, tokens: Tokens, result: Callable[[], Tensor]) -> Tensor:
        return edited([self._appending(tokens)], result)

    def _appending(self, tokens: Tokens) -> tuple[TokenLog, int, Inputs]:
        """The edit of the log that appends these ids or embeddings."""
        log, weights = self._log, self._log.binding.weights
        if isinstance(tokens, Tensor) and tokens.is_floating_point() and tokens.numel():
            rows = embedding_rows(tokens, log.base.backend, weights)
            return log, len(log.tokens), Inputs([NO_TOKEN] * len(rows), dict(enumerate(rows)))
        if ids := token_ids(tokens, weights.vocab_size):
            return log, len(log.tokens), Inputs(ids)
        raise ValueError("There are no tokens to feed: the input is empty.")

    def _head(self, hidden: Tensor) -> Tensor:
        return self._log.base.backend.head(self._log.binding.weights, hidden)

    def _placeholders(self, given: int | None) -> list[int]:
        """The caller's placeholder id, else the one last used, else the config's for images and audio."""
        if given is not None:
            return [count_of("placeholder_id", given)]
        config, tokens = self._log.base.weights.config, self._log.tokens
        usual = [token for token in (config.placeholder_id, config.audio_placeholder_id) if token is not None]
        last = next((tokens[i] for i in reversed(self._log.rows) if tokens[i] != NO_TOKEN), None)
        return usual if last is None or last in usual else [last]

    def _summary(self) -> Summary:
        log = self._log
        bound = "a sliding window of" if log.slide else "at most"
        facts = {
            "tokens": f"{self.position:,} ({bound} {log.max_length:,})",
            "adapter": "none" if log.adapter is None else f"{len(log.adapter):,} modules",
            "chunks": len(log.chunks),
            "cache": f"{log.state.dtype}, {format_bytes(log.state.nbytes)}",
        }
        rows = [(message.get("role"), _clipped(str(message.get("content")))) for message, *_ in self._turns]
        return Summary("Session", facts, ("role", "content"), rows)


def _clipped(text: str, width: int = 80) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."
