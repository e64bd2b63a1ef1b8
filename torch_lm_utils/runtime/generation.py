"""Text as it is generated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any, Literal, TypeAlias, TypedDict

from torch import Tensor

from torch_lm_utils.runtime.context import Context, Inputs, edited, next_logits
from torch_lm_utils.runtime.rules import Rules, generation_defaults
from torch_lm_utils.runtime.stats import Stats
from torch_lm_utils.text.assets import TextAssets
from torch_lm_utils.text.prompts import spell
from torch_lm_utils.text.stream import TextStream

StopReason: TypeAlias = Literal["eos", "stop", "length", "context"]


class Options(TypedDict, total=False):
    """How to generate. What is absent or None comes from the model's `generation_config.json`."""

    max_new_tokens: int | None
    temperature: float | None
    """0 is greedy."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    logits_processor: Callable[[Tensor, Tensor], Tensor] | None
    """Maps the ids so far `[n]` and the logits `[vocab]` to the logits to sample from."""


class Generation:
    """A continuation that is computed as it is read. Iterate for pieces of text.

    Between pieces, its session holds the prompt and exactly the text so far.
    """

    def __init__(
        self,
        context: Context,
        assets: TextAssets,
        start: int,
        prompt: Inputs,
        options: Mapping[str, Any],
        on_reply: Callable[[str, int], None] | None = None,
    ) -> None:
        """`prompt` will replace the context from `start`.

        In a chat, `on_reply` gets all the text, and the position where it starts, each time it grows.
        """
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"Unknown option {unknown[0]!r}. The options are {known}.")
        self._rules = Rules(options, generation_defaults(assets.generation_config))
        self._tokenizer = assets.tokenizer if assets.has_tokenizer or self._rules.stop else None
        context.check_room(start, len(prompt.ids))

        self.stats = Stats(prompt_tokens=len(prompt.ids))
        self._context, self._version = context, context.version
        self._assets, self._eos, self._on_reply = assets, assets.eos_token_ids, on_reply
        self._prompt: tuple[int, Inputs] | None = (start, prompt)
        """None once it is in the context."""
        self._first = start + len(prompt.ids)
        """The position of the first new token."""
        self._stream: TextStream | None = None
        self._batch: list[Generation] | None = None
        self._reason: StopReason | None = None
        self._ids: list[int] = []
        self._text = ""
        self._pieces: list[str] = []
        self._read = 0
        self._held: list[str] = []
        """The text of each token that is in the context but not yet shown."""

    @property
    def text(self) -> str:
        """All the new text. This runs the generation to its end, as do `token_ids` and `stop_reason`."""
        _ = self._assets.tokenizer, self.stop_reason
        return self._text

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, without the end-of-text token or a stop string."""
        _ = self.stop_reason
        return self._ids.copy()

    @property
    def stop_reason(self) -> StopReason:
        while self._reason is None:
            self._advance(to_end=True)
        return self._reason

    def __iter__(self) -> Iterator[str]:
        _ = self._assets.tokenizer
        return self

    def __next__(self) -> str:
        if self._reason is None:
            self._advance(to_end=False)
        if self._read == len(self._pieces):
            raise StopIteration
        self._read += 1
        return self._pieces[self._read - 1]

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Generation of {len(self._ids)} tokens, {self._reason or 'unfinished'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text if self._tokenizer else str(self.token_ids))

    def _advance(self, *, to_end: bool) -> None:
        """Step the whole batch until this generation ends or, unless `to_end`, has a piece to read."""
        batch = [generation for generation in self._batch or [self] if generation._reason is None]
        for generation in batch:
            if generation._version != generation._context.version:
                raise RuntimeError("The session has changed since this generation began, so it cannot go on.")
        try:
            while self._reason is None and (to_end or self._read == len(self._pieces)):
                _step(batch)
        except BaseException:
            for generation in batch:
                # A first step that failed has been undone, version and all.
                if generation._prompt is None or generation._version != generation._context.version:
                    generation._resume()
            raise

    def _resume(self) -> None:
        """With the prompt in the context: drop what has not been shown, and go on from what has."""
        self._prompt = None
        self._context.replace(self._first + len(self._ids), Inputs([]))
        self._version = self._context.version
        if self._tokenizer:
            # A continuation keeps the space after its prompt, but a reply is a text of its own.
            self._stream = self._tokenizer.stream(self._ids if self._on_reply else self._context.tokens)
        self._show([], "", self._reason)
        if self._reason is None:
            self._check_limits()

    def _accept(self, token: int) -> None:
        if token in self._eos:
            return self._finish("eos")
        context, stop = self._context, self._rules.stop
        context.append(token)
        self._version = context.version
        self._held.append(self._stream.step(token) if self._stream else "")
        text = "".join(self._held)
        if stop and (cut := stop.find(text)) is not None:
            return self._stop_at(text[:cut])
        if not self._stream or (text and not stop.could_start(text)):
            self._show(context.tokens[-len(self._held) :], text)
        return self._check_limits()

    def _check_limits(self) -> None:
        length = len(self._context.tokens)
        if length - self._first >= self._rules.max_new_tokens:
            self._finish("length")
        elif length >= self._context.limit:
            self._finish("context")

    def _finish(self, reason: StopReason) -> None:
        text = "".join(self._held) + (self._stream.flush() if self._stream else "")
        self._show(self._context.tokens[self._first + len(self._ids) :], text, reason)

    def _stop_at(self, text: str) -> None:
        """Finish with `text`, the part of the held text that is before a stop string."""
        context, tokenizer = self._context, self._assets.tokenizer
        whole = sum(length <= len(text) for length in accumulate(map(len, self._held)))
        while whole and not self._held[whole - 1]:  # The first bytes of a character that is cut off.
            whole -= 1
        shown = self._first + len(self._ids)
        end, rest = shown + whole, text[sum(map(len, self._held[:whole])) :]
        # The stop string may begin inside a token. Other tokens then spell that token's first part.
        spelling = spell(tokenizer, rest, after=context.tokens[:end], room=context.limit - end)
        context.replace(end, Inputs(spelling))
        self._show(context.tokens[shown:], text, "stop")

    def _show(self, ids: list[int], text: str, reason: StopReason | None = None) -> None:
        # No call comes between these, so an interrupt finds all of them done or none.
        self._held, self._reason = [], reason
        self._ids += ids
        self._text += text
        if text:
            self._pieces.append(text)
        self.stats.new_tokens = len(self._ids)
        if self._on_reply:
            self._on_reply(self._text, self._first)


def join_batch(generations: list[Generation]) -> None:
    """From now on, a step of any of these is a step of all."""
    for generation in generations:
        generation._batch = generations


def _step(running: list[Generation]) -> None:
    """One pass over the weights, and one new token for each generation. Those that end leave the list.

    This has loops where comprehensions would do, because those are calls, and it runs from cold caches.
    """
    started = perf_counter()
    prompts = []
    for generation in running:
        if generation._prompt:
            prompts.append((generation._context, *generation._prompt))
    tokens = edited(prompts, partial(_choose, running)) if prompts else _choose(running)
    seconds = perf_counter() - started
    for generation in running.copy():
        generation.stats.count_step(seconds, first=bool(prompts))
        if generation._prompt:
            generation._resume()
        if generation._reason is None:
            generation._accept(tokens[generation])
        if generation._reason:
            running.remove(generation)


def _choose(running: Sequence[Generation]) -> dict[Generation, int]:
    contexts, tokens = [], {}
    for generation in running:
        contexts.append(generation._context)
    logits = next_logits(contexts)
    rows = logits.numpy() if logits.is_cpu else logits.cpu().numpy()
    for row, generation in enumerate(running):
        tokens[generation] = generation._rules.choose(rows[row], generation._context.tokens)
    return tokens
