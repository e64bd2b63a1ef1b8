"""One sequence being decoded: its tokens, its cache, its adapter and its conversation."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, hidden_rows, token_ids
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.context import NO_TOKEN, Inputs, edited, next_logits
from torch_lm_utils.runtime.generation import Generation, Options
from torch_lm_utils.runtime.prompt import Media, media_rows, place_rows
from torch_lm_utils.runtime.session_file import save_session
from torch_lm_utils.runtime.settings import Settings
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.text.chat_template import Message
from torch_lm_utils.text.conversation import Turn, next_messages, prompted, reply, rolled_back
from torch_lm_utils.text.prompts import encode_chat, encode_prompt
from torch_lm_utils.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch_lm_utils.runtime.model import Model

Tokens: TypeAlias = Sequence[int] | Tensor

# `score` holds the logits of this many tokens at once.
_SCORED_ROWS = 128


class Session(Summarized):
    """Get one from `Model.session`. Use each from one thread at a time; any number can share a model.

    A call that fails or is interrupted leaves the session as it was.
    """

    def __init__(self, model: "Model", adapter: Adapter | None, settings: Settings) -> None:
        self._model, self._adapter, self._settings = model, adapter, settings
        engine, self._assets = model._bound(adapter)
        self._context = settings.new_context(engine)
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
        """Append ids or embeddings `[n, hidden]`. Gives the next logits `[vocab]`, or all `[n, vocab]`."""
        context, start = self._context, self.position
        if all_logits:
            return self._fed(tokens, lambda: torch.cat(list(map(context.head, context.outputs(start)))))
        return self._fed(tokens, lambda: next_logits([context])[0])

    def score(self, tokens: Tokens) -> Tensor:
        """Append ids, and give each one's log-probability `[n]`. The first in an empty session gets NaN."""
        context, start = self._context, self.position
        ids = token_ids(tokens, context.engine.weights.vocab_size)

        def scores() -> Tensor:
            # The last token's output has nothing to predict, and fills a place that is then cut off.
            targets = torch.tensor([*ids, 0], device=self._model.device)
            found, done = torch.full_like(targets, torch.nan, dtype=torch.float32), 0 if start else 1
            for output in context.outputs(max(start - 1, 0)):
                for hidden in output.split(_SCORED_ROWS):
                    rows = slice(done, done := done + len(hidden))
                    found[rows] = context.head(hidden).log_softmax(-1).gather(1, targets[rows, None])[:, 0]
            return found[:-1]

        return self._fed(ids, scores)

    def hidden_states(self, tokens: Tokens, *, layers: Iterable[int] | None = None) -> Tensor:
        """Append tokens, and give these layers' outputs (all by default): `[len(layers), n, hidden]`."""
        count = self._model.config.num_hidden_layers
        layers = range(count) if layers is None else layers
        chosen = [count_of("a layer", layer, -count, count - 1) for layer in layers]
        steps = self._context.outputs(self.position, trace=True)
        return self._fed(tokens, lambda: torch.cat([trace[chosen] for trace in steps], dim=1))

    def rollback(self, n: int) -> None:
        """Forget the last `n` tokens, exactly. What a sliding cache has dropped is computed again."""
        position, tokens = self.position - count_of("n", n), self._context.tokens
        if position < 0:
            raise ValueError(f"Cannot roll back {n} tokens: the session holds only {self.position}.")
        turns = rolled_back(self._turns, position, lambda i: self.tokenizer.decode(tokens[i:position]))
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

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def set_adapter(self, adapter: Adapter | None, *, keep_cache: bool = False) -> None:
        """Go on as a session that always had `adapter`: the cache is rebuilt when next needed.

        With `keep_cache`, the tokens so far keep the keys and values that the old adapter gave them.
        """
        context, (engine, assets) = self._context, self._model._bound(adapter)
        size = engine.weights.vocab_size
        if any(token >= size and i not in context.rows for i, token in enumerate(context.tokens)):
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
        if isinstance(prompt, str):
            tokens, room = self._context.tokens, self._context.limit - self.position
            prompt = encode_prompt(self.tokenizer, prompt, after=tokens, room=room) if prompt else []
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], str | Mapping):
            raise TypeError("A prompt is one text or its ids. Use chat for messages, or else generate_batch.")
        placeholder = self._placeholder(placeholder_id)
        ids = token_ids(prompt, self._context.engine.weights.vocab_size, placeholder)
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
        ids = encode_chat(self.tokenizer, messages, template_kwargs or {}, room=context.limit)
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

    def _fed(self, tokens: Tokens, result: Callable[[], Tensor]) -> Tensor:
        return edited([(self._context, self.position, self._inputs(tokens))], result)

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
        bound = "a sliding window of" if self._settings.slide else "at most"
        facts = {
            "tokens": f"{self.position:,} ({bound} {caches[0].length + 1:,})",
            "adapter": "none" if self._adapter is None else f"{len(self._adapter):,} modules",
            "chunks": len(caches),
            "cache": f"{caches[0].data.dtype}, {format_bytes(sum(cache.data.nbytes for cache in caches))}",
        }
        rows = [(message.get("role"), _clipped(str(message.get("content")))) for message, *_ in self._turns]
        return Summary("Session", facts, ("role", "content"), rows)


def _clipped(text: str, width: int = 80) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."
