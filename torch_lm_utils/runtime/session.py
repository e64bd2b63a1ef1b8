"""One sequence being decoded: its tokens, its cache, its adapter and its conversation."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import torch
from torch import Tensor

from torch_lm_utils.decoder.arguments import count_of, hidden_rows, token_ids
from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.fields import MAX_LENGTH
from torch_lm_utils.decoder.rope import describe_max_length, length_limit
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.chat_template import Message
from torch_lm_utils.runtime.context import NO_TOKEN, Context, Inputs, next_logits
from torch_lm_utils.runtime.conversation import Turn, next_messages, prompted, reply
from torch_lm_utils.runtime.generation import Generation, Options
from torch_lm_utils.runtime.prompt import Media, media_rows, place_rows
from torch_lm_utils.runtime.session_file import save_session
from torch_lm_utils.runtime.tokenizer import Tokenizer
from torch_lm_utils.storage.source import StrPath

if TYPE_CHECKING:
    from torch_lm_utils.runtime.model import Model

Tokens: TypeAlias = Sequence[int] | Tensor

_TOKEN_BATCH = 512
# `score` holds the logits of this many tokens at once.
_SCORED_ROWS = 128


class Session(Summarized):
    """Get one from `Model.session`. Use each from one thread at a time; any number can share a model.

    A call that fails or is interrupted leaves the session as it was.
    """

    def __init__(
        self,
        model: "Model",
        adapter: Adapter | None,
        token_batch: int | None,
        chunks: int,
        max_length: int | None,
        cache_dtype: torch.dtype | None,
        slide: bool,
    ) -> None:
        config, layers = model.config, model.config.num_hidden_layers
        chunks = count_of("chunks", chunks, 1, layers)
        token_batch = count_of("token_batch", _TOKEN_BATCH if token_batch is None else token_batch, 1)
        length = count_of("max_length", config.max_length if max_length is None else max_length, 1)
        if length > config.max_length:
            raise ValueError(f"max_length is {length:,}, which is past {describe_max_length(config)}.")
        if slide and not length_limit(config):
            limit, why = MAX_LENGTH, f"{MAX_LENGTH:,}, the last position that float32 holds exactly"
        elif slide or length == config.max_length:
            limit, why = config.max_length, describe_max_length(config)
        else:
            limit, why = length, f"the session's max_length of {length:,}"

        self._model, self._adapter, self._slide = model, adapter, bool(slide)
        engine, self._assets = model._bound(adapter)
        bounds = pairwise(layers * index // chunks for index in range(chunks + 1))
        caches = [KVCache(config, range(*pair), length - 1, cache_dtype, model.device) for pair in bounds]
        self._context = Context(engine, caches, token_batch, limit, why)
        self._turns: list[Turn] = []

    @property
    def position(self) -> int:
        """How many tokens the session holds."""
        return len(self._context.tokens)

    @property
    def tokens(self) -> list[int]:
        """Their ids, with -1 for an embedding that was fed directly."""
        return self._context.tokens.copy()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation that `chat` will continue."""
        return copy.deepcopy([turn.message for turn in self._turns])

    @property
    def adapter(self) -> Adapter | None:
        return self._adapter

    @property
    def tokenizer(self) -> Tokenizer:
        """The adapter's, if it brings one, and otherwise the model's."""
        return self._assets.tokenizer

    def feed(self, tokens: Tokens, *, all_logits: bool = False) -> Tensor:
        """Append ids, or embeddings `[n, hidden]`. Gives the next token's logits `[vocab]`, or `[n, vocab]`."""
        context, start = self._context, self.position
        with context.replacing(start, self._inputs(tokens)):
            if all_logits:
                return torch.cat([context.head(hidden) for hidden in context.outputs(start)])
            return next_logits([context])[0]

    def score(self, tokens: Tokens) -> Tensor:
        """Append ids, and give each one's log-probability `[n]`. The first in an empty session gets NaN."""
        context, start = self._context, self.position
        ids = token_ids(tokens, context.engine.weights.vocab_size)
        with context.replacing(start, self._inputs(ids)):
            scores = torch.full((len(ids) + 1,), torch.nan, dtype=torch.float32, device=self._model.device)
            targets, done = torch.tensor([*ids, 0], device=scores.device), 0 if start else 1
            for output in context.outputs(max(start - 1, 0)):
                for hidden in output.split(_SCORED_ROWS):
                    rows = slice(done, done := done + len(hidden))
                    scores[rows] = context.head(hidden).log_softmax(-1).gather(1, targets[rows, None])[:, 0]
            return scores[:-1]

    def hidden_states(self, tokens: Tokens, *, layers: Iterable[int] | None = None) -> Tensor:
        """Append tokens, and give these layers' outputs (all by default): `[len(layers), n, hidden]`."""
        count = self._model.config.num_hidden_layers
        chosen = [
            count_of("a layer", i, -count, count - 1) for i in (range(count) if layers is None else layers)
        ]
        context, start = self._context, self.position
        with context.replacing(start, self._inputs(tokens)):
            return torch.cat([trace[chosen] for trace in context.outputs(start, trace=True)], dim=1)

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens, exactly. What a sliding cache has dropped is computed again."""
        position = self.position - count_of("count", count)
        if position < 0:
            raise ValueError(f"Cannot roll back {count} tokens: the session holds only {self.position}.")
        turns = [turn for turn in self._turns if turn.end <= position]
        for _, _, start in self._turns[len(turns) : len(turns) + 1]:
            if start is not None and start < position:
                turns.append(
                    reply(self.tokenizer.decode(self._context.tokens[start:position]), start, position)
                )
        self._context.replace(position, Inputs([]))
        self._turns = turns

    def reset(self) -> None:
        """Forget all tokens and messages. The adapter stays."""
        self.rollback(self.position)

    def fork(self) -> Self:
        """An independent session in the same state, with a copy of the cache."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _context=self._context.fork())
        return twin

    __copy__ = fork

    def set_adapter(self, adapter: Adapter | None, *, keep_cache: bool = False) -> None:
        """Go on as a session that always had `adapter`: the cache is rebuilt when next needed.

        With `keep_cache`, the tokens so far keep the keys and values that the old adapter gave them.
        """
        context, (engine, assets) = self._context, self._model._bound(adapter)
        size = engine.weights.vocab_size
        if size < context.engine.weights.vocab_size and max(context.tokens, default=0) >= size:
            raise AdapterError("The session holds tokens that only its present adapter has. Reset it first.")
        context.set_engine(engine, keep_cache)
        self._adapter, self._assets = adapter, assets

    def save(self, path: StrPath) -> None:
        """Write the session, cache included, as a safetensors file for `Model.restore`."""
        save_session(self, path)

    def generate(
        self,
        prompt: str | Tokens = "",
        *,
        media: Media = None,
        placeholder_id: int | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Append `prompt`, with no template, and continue it. `media` fills its placeholder tokens."""
        given = prompt
        if isinstance(prompt, str):
            given = self.tokenizer.encode(prompt, add_special_tokens=not self.position) if prompt else []
        placeholder = self._placeholder(placeholder_id)
        ids = token_ids(given, self._context.engine.weights.vocab_size, placeholder)
        if not ids and not self.position:
            raise ValueError("The prompt is empty, and the session holds nothing to continue.")
        inputs = place_rows(ids, placeholder, media_rows(media, self._context.engine.weights))
        return Generation(self._context, self._assets, self.position, inputs, options)

    def chat(
        self,
        message: str | Sequence[Message],
        *,
        system: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        media: Media = None,
        placeholder_id: int | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Reply to the next user turn (a string) or to a whole conversation (a list of messages).

        The templated conversation replaces the session's tokens, and what it shares with them stays cached.
        """
        context, placeholder = self._context, self._placeholder(placeholder_id)
        messages = next_messages(self._turns, message, system)
        ids = self.tokenizer.apply_chat_template(messages, **(template_kwargs or {}))
        ids = token_ids(ids, context.engine.weights.vocab_size, placeholder)
        if not ids:
            raise ValueError("The chat template made an empty prompt of these messages.")
        # Earlier turns keep their media: all of them if the conversation goes on, else the unchanged ones.
        if isinstance(message, str):
            known = self._turns[-1].end if self._turns else 0
        else:
            known = context.shared_prefix(Inputs(ids, context.rows))
        earlier = [row for i, row in context.rows.items() if i < known and context.tokens[i] == placeholder]
        inputs = place_rows(ids, placeholder, media_rows(media, context.engine.weights), earlier)
        kept = context.shared_prefix(inputs)
        turns = prompted(self._turns, messages, kept, len(ids))

        def on_reply(text: str, start: int) -> None:
            self._turns = [*turns, reply(text, start, self.position)]

        return Generation(context, self._assets, kept, inputs.after(kept), options, on_reply)

    def _inputs(self, tokens: Tokens) -> Inputs:
        weights = self._context.engine.weights
        if isinstance(tokens, Tensor) and tokens.is_floating_point() and tokens.numel():
            rows = hidden_rows(tokens, weights.config.hidden_size, weights.device)
            return Inputs([NO_TOKEN] * len(rows), dict(enumerate(rows)))
        if ids := token_ids(tokens, weights.vocab_size):
            return Inputs(ids)
        raise ValueError("There are no tokens to feed: the input is empty.")

    def _placeholder(self, given: int | None) -> int | None:
        """The caller's placeholder id, else the one last used, else the config's."""
        if given is not None:
            return count_of("placeholder_id", given)
        used = (self._context.tokens[i] for i in reversed(self._context.rows))
        return next((token for token in used if token != NO_TOKEN), self._model.config.placeholder_id)

    def _summary(self) -> Summary:
        caches = self._context.caches
        facts = {
            "tokens": f"{self.position:,} ({'a sliding window of' if self._slide else 'at most'} {caches[0].length + 1:,})",
            "adapter": "none" if self._adapter is None else f"{len(self._adapter):,} modules",
            "chunks": len(caches),
            "cache": f"{caches[0].data.dtype}, {format_bytes(sum(cache.data.nbytes for cache in caches))}",
        }
        rows = [(message.get("role"), _clipped(str(message.get("content")))) for message, *_ in self._turns]
        return Summary("Session", facts, ("role", "content"), rows)


def _clipped(text: str, width: int = 80) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."
