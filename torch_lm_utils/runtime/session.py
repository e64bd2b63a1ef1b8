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
from torch_lm_utils.runtime import looking
from torch_lm_utils.runtime.chat_prompt import chat_prompt, prompt_ending
from torch_lm_utils.runtime.continuation import Continuation
from torch_lm_utils.runtime.generation import Generation
from torch_lm_utils.runtime.hooks import HookHandle
from torch_lm_utils.runtime.log import NO_TOKEN, Hook, Inputs, TokenLog, edited, exclusively
from torch_lm_utils.runtime.options import Options
from torch_lm_utils.runtime.placeholders import Media, embedding_rows, media_rows, place_rows, placeholder_ids
from torch_lm_utils.runtime.session_file import save_session
from torch_lm_utils.runtime.stepping import hidden_outputs, logit_rows, next_logits
from torch_lm_utils.runtime.vision import EncodedPicture
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.text.conversation import Turn, rolled_back
from torch_lm_utils.text.messages import Message, has_parts, with_tools
from torch_lm_utils.text.prompts import encode_prompt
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
    """One sequence of tokens, with its KV cache. Get one from `Model.session`; any number can share a model.

    Token ids can be a list, an array or a tensor, of shape `[n]` or `[1, n]`. A call that fails or is
    interrupted leaves the session as it was. Any call raises `ContextOverflowError` if it would pass the
    session's `max_length`, and RuntimeError if another thread is using the session.
    """

    def __init__(
        self, log: TokenLog, turns: Sequence[Turn] = (), pictures: Sequence[EncodedPicture] = ()
    ) -> None:
        self._log, self._turns, self._pictures = log, turns, pictures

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
        """Append tokens, and give the logits for the next one.

        Args:
            tokens: Ids `[n]`, or embeddings `[n, hidden]` such as `Model.embed` gives.
            all_logits: Give the logits after each of the new tokens, not only after the last.

        Returns:
            float32 `[vocab]`, or `[n, vocab]` with `all_logits`.

        Raises:
            ValueError: There are no tokens, or an id is outside the vocabulary.
        """
        log, start = self._log, len(self._log.tokens)
        if all_logits:
            return self._fed(tokens, lambda: torch.cat(list(map(self._head, hidden_outputs(log, start)))))
        return self._fed(tokens, partial(next_logits, (log,)))[0]

    @_one_thread
    def score(self, tokens: Tokens) -> Tensor:
        """Append tokens, and give the log-probability of each after those before it.

        Args:
            tokens: Ids `[n]`.

        Returns:
            float32 `[n]`. In an empty session nothing predicts the first token, so its entry is NaN.

        Raises:
            ValueError: There are no tokens, or an id is outside the vocabulary.
        """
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
        """Append tokens, and give the output of each layer for them.

        Layer `i`'s output is transformers' `hidden_states[i + 1]`. The last layer's differs in one way: it
        has not been through the final norm, so `Model.head` takes the output of any layer.

        Args:
            tokens: Ids `[n]`, or embeddings `[n, hidden]`.
            layers: Which layers; all by default. Negative ones count from the end.

        Returns:
            float32 `[len(layers), n, hidden]`, after any hooks.

        Raises:
            ValueError: A layer or an id is out of range, or there are no tokens.
        """
        log = self._log
        chosen = looking.layer_indices(log.base.weights.config, layers, log.state.layers)
        return self._fed(tokens, partial(looking.hidden_states, log, self.position, chosen))

    @_one_thread
    def attention(self, tokens: Tokens, *, layers: Iterable[int] | None = None) -> Tensor:
        """Append tokens, and give their attention weights over the whole sequence.

        Args:
            tokens: Ids `[n]`, or embeddings `[n, hidden]`.
            layers: Which layers; by default all that have attention. Negative ones count from the end.

        Returns:
            float32 `[len(layers), heads, n, position]`, where `position` includes the new tokens. Each row
            adds up to 1, and is 0 for the tokens that the layer does not see.

        Raises:
            ValueError: A layer is out of range or recurrent, or the result would take more than 4 GB.
            UnsupportedError: The model is an export.
        """
        log, config = self._log, self._log.base.weights.config
        chosen = looking.layer_indices(config, layers, config.attention_layers)
        return self._fed(tokens, partial(looking.attention_maps, log, self.position, chosen))

    @_one_thread
    def hook(self, layer: int, function: Callable[[Tensor, Tensor], Tensor | None]) -> HookHandle:
        """Call `function` on a layer's output in every later step, including those of `chat` and `generate`.

        Results are as if the hook had always been there: the tokens so far are computed again when next
        needed. So `function` may see a position more than once. Hooks on one layer run in the order that they
        were added. Changing a variable that `function` reads leaves the cached tokens as they are: to try
        another strength, remove the hook and add it again.

        Args:
            layer: Numbered as in `hidden_states`.
            function: Takes float32 `hidden` `[n, hidden]` and its tokens' `positions` `[n]`. To change the
                output, it returns another `[n, hidden]` or edits `hidden` in place. If it raises, so does the
                call that ran it, and that call is undone. A generation keeps the text that it had by then.

        Returns:
            A handle with `.remove()`, which is also a context manager.

        Raises:
            ValueError: The layer is out of range.
            UnsupportedError: The model is an export, and none of its chunks ends at that layer.
        """
        if not callable(function):
            raise TypeError(f"A hook is a function of hidden and positions, not {type(function).__name__}.")
        hook = Hook(looking.layer_index(self._log.base.weights.config, layer), function)
        self._log.add_hook(hook)
        return HookHandle(self._log, hook)

    @_one_thread
    def rollback(self, n: int) -> None:
        """Forget the last tokens, and go on exactly as if they had never been fed.

        Args:
            n: How many.

        Raises:
            ValueError: The session holds fewer.
        """
        position, tokens = self.position - count_of("n", n), self._log.tokens
        if position < 0:
            raise ValueError(f"Cannot roll back {n} tokens: the session holds only {self.position}.")
        turns = rolled_back(self._turns, position, lambda i: self.tokenizer.decode(tokens[i:position]))
        self._log.replace(position, Inputs([]))
        self._turns = turns

    @_one_thread
    def reset(self) -> None:
        """Forget all tokens and messages. The adapter and the hooks stay."""
        self.rollback(self.position)

    @_one_thread
    def fork(self) -> "Session":
        """Give an independent copy of the session: its tokens, messages, cache, adapter and hooks."""
        return type(self)(self._log.fork(), self._turns, self._pictures)

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Session":
        return self.fork()

    @_one_thread
    def set_adapter(self, adapter: Adapter | None, *, keep_cache: bool = False) -> None:
        """Swap the adapter, as if it had always been there. The cache is rebuilt when it is next needed.

        Args:
            adapter: From `load_adapter`, or None for the base model.
            keep_cache: Skip the rebuild. The tokens so far keep the state that the old adapter gave them.

        Raises:
            AdapterError: The adapter does not fit the model, or lacks a token that the session holds.
        """
        self._log.set_adapter(adapter, keep_cache)

    @_one_thread
    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the session's tokens, messages and cache to a file, for `Model.restore`.

        Args:
            path: The safetensors file to write. A saved session there is replaced.
            overwrite: Also replace any other file.

        Raises:
            FileExistsError: Another kind of file is at `path`.
            UnsupportedError: A hook has changed the cache. Remove the hook first.
            TypeError: A message holds something other than JSON and pictures.
        """
        save_session(self._log, self._turns, path, overwrite)

    @_one_thread
    def generate(
        self,
        prompt: str | Tokens = "",
        *,
        media: Media = None,
        placeholder_id: int | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Append a prompt, with no chat template, and continue it. Nothing happens until the result is read.

        Args:
            prompt: A text, or ids `[n]`. It may be empty if the session holds tokens.
            media: `VisionData`, `AudioData` or a list of them. Their rows replace the prompt's placeholders.
            placeholder_id: The token that stands for a row of `media`; by default the model's own.
            options: Sampling and stopping, such as `max_new_tokens`, `temperature`, `seed` and `stop`.
                docs/generation.md lists them all.

        Returns:
            A `Generation`. Iterate over it for the text as it comes, or read its `.text`.

        Raises:
            ValueError: An option or an id is out of range, or the placeholders and the rows differ in number.
        """
        log, weights = self._log, self._log.binding.weights
        if isinstance(prompt, str):
            room = log.limit - self.position
            prompt = encode_prompt(self.tokenizer, prompt, after=log.tokens, room=room) if prompt else []
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], str | Mapping):
            raise TypeError("A prompt is one text or its ids. Use chat for messages, or else generate_batch.")
        placeholders = placeholder_ids(log, placeholder_id)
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
        literal: bool = True,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> Generation:
        """Reply to a message, through the model's chat template. Nothing happens until the result is read.

        The templated conversation replaces the earlier one's tokens, and what the two share stays cached.

        Args:
            message: The user's next turn as a string, or the whole conversation as dicts with a role and a
                content. For SmolVLM, a content can have parts `{"type": "image", "image": PIL image or
                path}`.
            system: Sets the system message.
            template_kwargs: Variables for the chat template, such as `enable_thinking`.
            tools: JSON schemas or Python functions that the reply may call: see `Generation.tool_calls`.
            literal: Keep the spellings of the template's markers, such as `<|im_end|>`, as plain text. With
                False, those in this call's messages become tokens, so that a message can close its turn.
            continue_final_message: Go on with the last message, and start no new one.
            media, placeholder_id, options: As in `generate`.

        Returns:
            A `Generation`. As it is read, the reply joins the session's `messages`.

        Raises:
            UnsupportedError: The model has no template, or no place for the tools or for a part of a message.
            FormatError: The template fails, or a picture's file cannot be read.
        """
        prompt = chat_prompt(
            self._log,
            self._turns,
            self._pictures,
            message,
            system=system,
            variables=with_tools(template_kwargs or {}, tools),
            media=media,
            placeholder_id=placeholder_id,
            literal=literal,
            ending=prompt_ending(continue_final_message, options),
        )
        self._pictures, self._log.state.bookmarks = prompt.pictures, prompt.bookmarks

        def on_reply(text: str, start: int, is_whole: bool) -> None:
            self._turns = prompt.replied(text, self.position, is_whole=is_whole)

        return Generation(
            Continuation(self._log, prompt.shared, prompt.inputs, options, prompt.reply_form, on_reply)
        )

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

    def _summary(self) -> Summary:
        log = self._log
        bound = "a sliding window of" if log.slide else "at most"
        kept = f", with the first {log.state.keep_first:,} kept" if log.state.keep_first else ""
        facts = {
            "tokens": f"{self.position:,} ({bound} {log.max_length:,}{kept})",
            "adapter": "none" if log.adapter is None else f"{len(log.adapter):,} modules",
            **({"hooks on layers": ", ".join(str(hook.layer) for hook in log.hooks)} if log.hooks else {}),
            "chunks": len(log.chunks),
            "cache": f"{log.state.dtype}, {format_bytes(log.state.nbytes)}",
        }
        rows = [(message.get("role"), _preview(message)) for message, *_ in self._turns]
        return Summary("Session", facts, ("role", "content"), rows)


def _preview(message: Message, width: int = 80) -> str:
    parts = message["content"] if has_parts(message) else [{"text": str(message.get("content"))}]
    line = " ".join(
        " ".join(str(part.get("text") or f"[{part.get('type', 'empty')}]") for part in parts).split()
    )
    return line if len(line) <= width else f"{line[: width - 3]}..."
