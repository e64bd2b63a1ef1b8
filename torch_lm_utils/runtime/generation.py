"""Text as it is generated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lm_utils.decoder.arguments import count_of
from torch_lm_utils.runtime.context import Context, Inputs, next_logits
from torch_lm_utils.runtime.sampling import Sampler
from torch_lm_utils.runtime.stop_strings import StopStrings
from torch_lm_utils.runtime.text_assets import TextAssets
from torch_lm_utils.runtime.text_stream import TextStream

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


@dataclass
class Stats:
    """Counts and times so far. The first new token comes with the prompt, and `decode_steps` are the rest."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    new_tokens: int = 0
    decode_steps: int = 0
    decode_seconds: float = 0.0

    def count_step(self, seconds: float, *, first: bool) -> None:
        if first:
            self.prompt_seconds += seconds
        else:
            self.decode_steps += 1
            self.decode_seconds += seconds

    @property
    def tokens_per_second(self) -> float:
        return self.decode_steps / self.decode_seconds if self.decode_steps else 0.0

    def __str__(self) -> str:
        return (
            f"{self.prompt_tokens:,} prompt tokens in {self.prompt_seconds:.2f} s, "
            f"{self.new_tokens:,} new at {self.tokens_per_second:.1f} tokens/s"
        )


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
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(
                f"Unknown option {unknown.pop()!r}. The options are {', '.join(Options.__annotations__)}."
            )
        settings = assets.defaults | {name: value for name, value in options.items() if value is not None}
        self._max_new_tokens = count_of("max_new_tokens", settings.pop("max_new_tokens"))
        self._stop = StopStrings(settings.pop("stop", None))
        self._process = settings.pop("logits_processor", None)
        if self._process is not None and not callable(self._process):
            raise TypeError("logits_processor must be a function of (ids, logits).")
        self._sample = Sampler(**settings)
        self._tokenizer = assets.tokenizer if assets.has_tokenizer or self._stop else None
        context.check_room(start, len(prompt.ids))

        self.stats = Stats(prompt_tokens=len(prompt.ids))
        self._context, self._assets, self._version, self._on_reply = (
            context,
            assets,
            context.version,
            on_reply,
        )
        self._eos = assets.eos_token_ids
        self._prompt: tuple[int, Inputs] | None = (start, prompt)
        self._first = start + len(prompt.ids)
        """The position of the first new token."""
        self._stream: TextStream | None = None
        self._batch: list[Generation] | None = None
        self._reason: StopReason | None = None
        self._ids: list[int] = []
        self._pieces: list[str] = []
        self._read = 0
        self._held: list[str] = []
        """The text of each token that is in the context but not yet shown."""

    @property
    def text(self) -> str:
        """All the new text. This runs the generation to its end, as do `token_ids` and `stop_reason`."""
        _ = self._assets.tokenizer, self.stop_reason
        return "".join(self._pieces)

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, without the end-of-text token or a stop string."""
        _ = self.stop_reason
        return self._ids.copy()

    @property
    def stop_reason(self) -> StopReason:
        while self._reason is None:
            _advance(self._batch or [self])
        return self._reason

    def __iter__(self) -> Iterator[str]:
        _ = self._assets.tokenizer
        return self

    def __next__(self) -> str:
        while self._read == len(self._pieces):
            if self._reason:
                raise StopIteration
            _advance(self._batch or [self])
        self._read += 1
        return self._pieces[self._read - 1]

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Generation of {len(self._ids)} tokens, {self._reason or 'unfinished'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text if self._tokenizer else str(self.token_ids))

    def _begin(self) -> None:
        self._prompt = None
        self._resume()
        self._show([], "")
        self._check_limits()

    def _accept(self, logits: NDArray[np.float32]) -> None:
        context = self._context
        if self._process:
            logits = self._processed(logits)
        token = self._sample(logits, context.tokens)
        if token in self._eos:
            return self._finish("eos")
        context.append(token)
        self._held.append(self._stream.step(token) if self._stream else "")
        text = "".join(self._held)
        if self._stop and (cut := self._stop.find(text)) is not None:
            return self._stop_at(text[:cut])
        if not self._stream or (text and not self._stop.could_start(text)):
            self._show(context.tokens[-len(self._held) :], text)
        return self._check_limits()

    def _processed(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        result = self._process(torch.tensor(self._context.tokens), torch.from_numpy(logits))
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            raise TypeError(f"logits_processor must return a tensor of shape {list(logits.shape)}.")
        return result.detach().float().cpu().numpy()

    def _check_limits(self) -> None:
        length = len(self._context.tokens)
        if length - self._first >= self._max_new_tokens:
            self._finish("length")
        elif length >= self._context.limit:
            self._finish("context")

    def _finish(self, reason: StopReason) -> None:
        text = "".join(self._held) + (self._stream.flush() if self._stream else "")
        self._show(self._context.tokens[self._first + len(self._ids) :], text)
        self._reason = reason

    def _stop_at(self, text: str) -> None:
        """Finish with `text`, the part of the held text that is before a stop string."""
        whole = sum(length <= len(text) for length in accumulate(map(len, self._held)))
        while whole and not self._held[whole - 1]:  # The first bytes of a character that is cut off.
            whole -= 1
        shown = self._first + len(self._ids)
        ids, rest = self._context.tokens[shown : shown + whole], text[sum(map(len, self._held[:whole])) :]
        # The stop string may begin inside a token. Other tokens then spell that token's first part.
        spelling = self._assets.tokenizer.encode(rest, add_special_tokens=False)
        stream = self._assets.tokenizer.stream(self._context.tokens[: shown + whole])
        if (
            "".join(map(stream.step, spelling)) == rest
            and shown + whole + len(spelling) <= self._context.limit
        ):
            ids += spelling
        self._context.replace(shown + whole, Inputs(ids[whole:]))
        self._show(ids, text)
        self._reason = "stop"

    def _show(self, ids: list[int], text: str) -> None:
        self._held = []
        self._ids += ids
        self.stats.new_tokens = len(self._ids)
        if text:
            self._pieces.append(text)
        if self._on_reply:
            self._on_reply("".join(self._pieces), self._first)

    def _resume(self) -> None:
        """Drop what has not been shown, and go on from what has."""
        self._held = []
        self._context.replace(self._first + len(self._ids), Inputs([]))
        if self._tokenizer:
            # A continuation keeps the space after its prompt, but a reply is a text of its own.
            self._stream = self._tokenizer.stream(self._ids if self._on_reply else self._context.tokens)


def join_batch(generations: list[Generation]) -> None:
    """From now on, a step of any of these is a step of all."""
    for generation in generations:
        generation._batch = generations


def _advance(batch: Sequence[Generation]) -> None:
    """One pass over the weights, and one new token for each unfinished generation."""
    started = perf_counter()
    running = [generation for generation in batch if generation._reason is None]
    contexts = [generation._context for generation in running]
    for generation in running:
        if generation._version != generation._context.version:
            raise RuntimeError("The session has changed since this generation began, so it cannot go on.")
    prompts = [(generation, generation._prompt) for generation in running if generation._prompt]
    try:
        if prompts:
            with ExitStack() as undo:
                for generation, prompt in prompts:
                    undo.enter_context(generation._context.replacing(*prompt))
                logits = next_logits(contexts)
            for generation in running:
                generation._begin()
        else:
            logits = next_logits(contexts)
        for generation, row in zip(running, logits.numpy(force=True), strict=True):
            if generation._reason is None:
                generation._accept(row)
    except BaseException:
        for generation in running:
            if generation._prompt is None:
                generation._resume()
        raise
    finally:
        seconds = perf_counter() - started
        for generation in running:
            generation._version = generation._context.version
            generation.stats.count_step(seconds, first=bool(prompts))
