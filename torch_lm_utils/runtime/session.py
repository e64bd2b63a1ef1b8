"""One sequence being decoded: its tokens, its state, its adapter and its conversation."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias, Unpack

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, token_ids
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.generation import entry
from torch_lm_utils.generation.chat.template import ChatArguments
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.generation.options import Options
from torch_lm_utils.generation.session_core import SessionCore
from torch_lm_utils.lora import Adapter
from torch_lm_utils.media.vision import EncodedPicture
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.sequence import inspection
from torch_lm_utils.sequence.hooks import HookHandle
from torch_lm_utils.sequence.log import NO_TOKEN, Hook, Inputs
from torch_lm_utils.sequence.placeholders import (
    Media,
    embedding_rows,
)
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.session_file import save_session
from torch_lm_utils.sequence.stepping import logits_from, next_logits
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.text.chat.conversation import Conversation
from torch_lm_utils.text.templates.messages import Message, has_parts
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

Tokens: TypeAlias = Sequence[int] | Tensor


class Session(Summarized, ReadOnly):
    """One sequence of tokens, with its KV cache. Get one from `Model.session`; any number can share a model.

    Token ids can be a list, an array or a tensor, of shape `[n]` or `[1, n]`. A call that fails or is
    interrupted leaves the session as it was. A call that needs tokens raises ValueError if there are none or
    an id is outside the vocabulary. Any call raises `ContextOverflowError` if it would pass the session's
    `max_length`, and RuntimeError if another thread is using the session.
    """

    def __init__(
        self, sequence: TokenSequence, conversation: Conversation, pictures: Sequence[EncodedPicture] = ()
    ) -> None:
        self._core = SessionCore(sequence, conversation, pictures)
        self._sequence, self._transaction = sequence, self._core.transaction

    @property
    def position(self) -> int:
        """How many tokens the session holds."""
        return self._sequence.length

    @property
    def tokens(self) -> list[int]:
        """Their ids, with -1 for an embedding that was fed directly."""
        return self._sequence.log.tokens.copy()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation that `chat` will continue."""
        self._core.finish_unread()
        return copy.deepcopy([turn.message for turn in self._core.latest_conversation()])

    @property
    def adapter(self) -> Adapter | None:
        """The adapter in use, or None."""
        return self._sequence.log.adapter

    @property
    def tokenizer(self) -> Tokenizer:
        """The adapter's, if it brings one, and otherwise the model's."""
        return self._sequence.log.binding.assets.tokenizer

    def feed(self, tokens: Tokens, *, all_logits: bool = False) -> Tensor:
        """Append tokens, and give the logits for the next one.

        Args:
            tokens: Ids `[n]`, or embeddings `[n, hidden]` such as `Model.embed` gives.
            all_logits: Give the logits after each of the new tokens, not only after the last.

        Returns:
            float32 `[vocab]`, or `[n, vocab]` with `all_logits`.
        """
        with self._transaction() as sequence:
            start = self._append(tokens)
            return torch.cat([*logits_from(sequence, start)]) if all_logits else next_logits([sequence])[0]

    def score(self, tokens: Tokens) -> Tensor:
        """Append tokens, and give the log-probability of each after those before it.

        Args:
            tokens: Ids `[n]`.

        Returns:
            float32 `[n]`. In an empty session nothing predicts the first token, so its entry is NaN.
        """
        with self._transaction() as sequence:
            ids = token_ids(tokens, sequence.weights.vocab_size)
            start = self._append(ids)
            before = max(start - 1, 0)
            sequence.bookmark(before)  # Candidates are often scored in turn, with rollbacks.
            # The last token's logits have nothing to predict, and fill a place that is then cut off.
            targets = torch.tensor([*ids, 0], device=sequence.weights.device)
            scores, done = torch.full_like(targets, torch.nan, dtype=torch.float32), 0 if start else 1
            for logits in logits_from(sequence, before):
                rows = slice(done, done + len(logits))
                scores[rows] = logits.log_softmax(-1).gather(1, targets[rows, None])[:, 0]
                done = rows.stop
            return scores[:-1]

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
            ValueError: A layer is out of range.
        """
        with self._transaction() as sequence:
            every_layer = range(sequence.config.num_hidden_layers)
            chosen = inspection.layer_indices(sequence.config, layers, every_layer)
            start = self._append(tokens)
            return inspection.hidden_states(sequence, start, chosen)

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
        with self._transaction() as sequence:
            chosen = inspection.layer_indices(sequence.config, layers, sequence.config.attention_layers)
            start = self._append(tokens)
            return inspection.attention_maps(sequence, start, chosen)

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
        with self._transaction() as sequence:
            hook = Hook(inspection.layer_index(sequence.config, layer), function)
            sequence.add_hook(hook)
            return HookHandle(sequence.log, hook, self._remove_hook)

    def rollback(self, n: int) -> None:
        """Forget the last tokens, and go on exactly as if they had never been fed.

        A generation that has not ended cannot go on afterwards, even if it is unread.

        Args:
            n: How many.

        Raises:
            ValueError: The session holds fewer.
        """
        count = count_of("n", n)
        with self._transaction(forgetting=count):
            if count > self.position:
                raise ValueError(f"Cannot roll back {count} tokens: the session holds only {self.position}.")
            self._core.truncate(self.position - count)

    def reset(self) -> None:
        """Forget all tokens and messages. The adapter and the hooks stay."""
        with self._transaction(forgetting=self._sequence.settings.limit):
            self._core.truncate(0)

    def fork(self) -> "Session":
        """Give an independent copy of the session: its tokens, messages, cache, adapter and hooks."""
        with self._transaction() as sequence:
            return type(self)(sequence.fork(), self._core.conversation, self._core.pictures)

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Session":
        return self.fork()

    def set_adapter(self, adapter: Adapter | None, *, keep_cache: bool = False) -> None:
        """Swap the adapter, as if it had always been there. The cache is rebuilt when it is next needed.

        Args:
            adapter: From `load_adapter`, or None for the base model.
            keep_cache: Skip the rebuild. The tokens so far keep the state that the old adapter gave them.

        Raises:
            AdapterError: The adapter does not fit the model, or lacks a token that the session holds.
        """
        with self._transaction() as sequence:
            sequence.set_adapter(adapter, keep_cache=keep_cache)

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
        with self._transaction() as sequence:
            save_session(sequence, self._core.conversation, path, overwrite)

    def generate(
        self,
        prompt: str | Tokens = "",
        *,
        media: Media = None,
        placeholder_id: int | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Append a prompt, with no chat template, and continue it.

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
        return entry.generate(self._core, prompt, media, placeholder_id, options)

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
        """Reply to a message, through the model's chat template.

        The templated conversation replaces the earlier one's tokens, and what the two share stays cached.
        Text from `feed` or `generate` joins the reply that it follows, or else this message.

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
            UnsupportedError: The model has no template, or no place for a part of a message.
            FormatError: The template fails, or a picture's file cannot be read.
        """
        arguments = (message, system, template_kwargs, media, placeholder_id, tools, literal)
        return entry.chat(self._core, ChatArguments(*arguments, continue_final_message), options)

    def _append(self, tokens: Tokens) -> int:
        """Append ids or embeddings, and give the position of the first."""
        sequence, start = self._sequence, self._sequence.length
        if isinstance(tokens, Tensor) and tokens.is_floating_point() and tokens.numel():
            rows = embedding_rows(tokens, sequence.backend, sequence.weights)
            inputs = Inputs([NO_TOKEN] * len(rows), dict(enumerate(rows)))
        else:
            inputs = Inputs(token_ids(tokens, sequence.weights.vocab_size))
        if not inputs.ids:
            raise ValueError("There are no tokens to feed: the input is empty.")
        if len(inputs.ids) > 1:
            sequence.rebind_adapter()
        sequence.replace(start, inputs)
        return start

    def _remove_hook(self, hook: Hook) -> None:
        with self._transaction() as sequence:
            sequence.remove_hook(hook)

    def _summary(self) -> Summary:
        log, settings, state = self._sequence.log, self._sequence.settings, self._sequence.cursor.state
        bound = "a sliding window of" if settings.slide else "at most"
        first = f", with the first {settings.keep_first:,} kept" if settings.keep_first else ""
        facts = {
            "tokens": f"{self.position:,} ({bound} {settings.max_length:,}{first})",
            "adapter": "none" if log.adapter is None else f"{len(log.adapter):,} modules",
            **({"hooks on layers": ", ".join(str(hook.layer) for hook in log.hooks)} if log.hooks else {}),
            "chunks": len(settings.chunks),
            "cache": f"{state.dtype}, {format_bytes(state.nbytes)}",
        }
        rows = [(message.get("role"), _preview(message)) for message, *_ in self._core.latest_conversation()]
        return Summary("Session", facts, ("role", "content"), rows)


def feed_together(sessions: Sequence[Session], tokens: Sequence[Tokens]) -> Tensor:
    """As `Model.feed_batch`."""
    for session in sessions:
        session._core.finish_unread()
    with ExitStack() as stack:
        sequences = [stack.enter_context(session._core.locked()) for session in sessions]
        if len({sequence.weights.vocab_size for sequence in sequences}) > 1:
            raise ValueError(
                "The sessions' adapters have vocabularies of different sizes, so cannot be fed together."
            )
        checkpoints = [sequence.log.checkpoint(sequence.length) for sequence in sequences]
        try:
            for session, inputs in zip(sessions, tokens, strict=True):
                session._append(inputs)
            return next_logits(sequences)
        except BaseException:
            for sequence, checkpoint in zip(sequences, checkpoints, strict=True):
                sequence.restore(checkpoint)
            raise


def _preview(message: Message, width: int = 80) -> str:
    parts = message["content"] if has_parts(message) else [{"text": str(message.get("content"))}]
    line = " ".join(
        " ".join(str(part.get("text") or f"[{part.get('type', 'empty')}]") for part in parts).split()
    )
    return line if len(line) <= width else f"{line[: width - 3]}..."
