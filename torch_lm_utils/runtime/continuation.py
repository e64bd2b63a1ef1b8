"""One sequence being continued: which tokens it takes, which text it shows, and when it ends."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, Literal, TypeAlias, cast

from torch_lm_utils.runtime.drafts.draft import Draft
from torch_lm_utils.runtime.grammar import Grammar
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.logprobs import TokenLogprob, log_softmax, score
from torch_lm_utils.runtime.options import resolve_options
from torch_lm_utils.runtime.sampling import Floats, Sampler
from torch_lm_utils.runtime.stats import Stats
from torch_lm_utils.runtime.stepping import as_array, hidden_outputs, logit_rows, next_slice
from torch_lm_utils.text.prompts import spell
from torch_lm_utils.text.replies import ReplyForm
from torch_lm_utils.text.stop_strings import StopStrings
from torch_lm_utils.text.stream import TextStream

StopReason: TypeAlias = Literal["eos", "stop", "length", "context", "cancelled"]


class Continuation:
    """The progress of a `Generation`. It knows nothing of its batch, so a batch is no reference cycle."""

    def __init__(
        self,
        log: TokenLog,
        start: int,
        prompt: Inputs,
        options: Mapping[str, Any],
        reply_form: ReplyForm | None = None,
        on_reply: Callable[[str, int, bool], None] | None = None,
    ) -> None:
        """`prompt` will replace the log from `start`.

        In a chat, `on_reply` gets all the text, its first position and whether it is whole, as it grows.
        """
        self.assets = assets = log.binding.assets
        resolved = resolve_options(options, assets.generation_config)
        self._max_new_tokens = resolved.pop("max_new_tokens")
        self._stop = StopStrings(resolved.pop("stop", None))
        draft = resolved.pop("draft", "lookup")
        self._eos = frozenset() if resolved.pop("ignore_eos", False) else assets.eos_token_ids
        self._alternatives = resolved.pop("logprobs", None)
        form = resolved.pop("json_schema", resolved.pop("regex", None))
        self.tokenizer = assets.tokenizer if assets.has_tokenizer or self._stop else None
        log.check_room(start, len(prompt.ids))
        self._first = start + len(prompt.ids)
        """The position of the first new token."""
        mask = (
            None if form is None else Grammar(form, assets.tokenizer, log.binding.weights.vocab_size).masked
        )
        self._sample = Sampler(**resolved, mask=mask, first=self._first)

        self.log, self.version = log, log.version
        self.prompt: tuple[int, Inputs] | None = (start, prompt)
        """None once it is in the log."""
        self.stats = Stats(prompt_tokens=len(prompt.ids))
        self.reason: StopReason | None = None
        self.error: Exception | None = None
        """Why it has halted, until its reader has been told."""
        self.is_cancelled = False
        self.ids: list[int] = []
        self.text = ""
        self.pieces: list[str] = []
        self.scores: list[TokenLogprob] | None = None if self._alternatives is None else []
        """Those of `ids`, and then of tokens that are not shown."""
        self.prompt_scores: list[TokenLogprob] | None = None
        """Make this a list, in an empty session, to get those of the prompt from its second token on."""
        self.reply_form, self._on_reply = reply_form, on_reply
        # A reply is a text of its own, with no leading space, unless a form or its message says otherwise.
        self._starts_text = bool(reply_form and not reply_form.continues) and form is None
        end = min(self._first + self._max_new_tokens, log.limit)
        self.draft = Draft(log, end, None if draft == "lookup" else draft, self._sample) if draft else None
        self._stream: TextStream | None = None
        self._held: list[str] = []
        """The text of each token that is in the log but not yet shown."""

    def has_halted(self) -> bool:
        return self.reason is not None or self.error is not None

    def can_go_on(self, *, follow_adapter: bool = False) -> bool:
        """Whether it can take a step. If it is cancelled or its session has changed, it halts here."""
        if self.reason or (self.error and not self.is_cancelled):
            return False
        if follow_adapter:
            try:
                self.log.follow_adapter()
            except Exception as error:
                self.error = error
        is_stale = self.version != self.log.version
        if self.is_cancelled and (self.prompt or is_stale):
            self.reason = "cancelled"
        elif self.is_cancelled:
            self._finish("cancelled")
        elif is_stale:
            self.error = RuntimeError(
                "The session has changed since this generation began, so it cannot go on."
            )
        return self.reason is None and self.error is None

    def primed(self) -> int | None:
        """How far the state will be right with the prompt in the log, if slices of it have been fed."""
        return self.log.primed.get(self.prompt[1]) if self.prompt else None

    def unfed(self) -> int:
        """How many tokens the state lacks before the first new one."""
        return self._first - min(self.primed() or self.log.computed, self._first - 1)

    def next_slice(self) -> Floats | None:
        """With the prompt in the log: take one step of it. The last gives the logits after it."""
        log = self.log
        if self.prompt_scores is None:
            logits = next_slice(log)
            return None if logits is None else as_array(logits)[0]
        position = log.computed
        del self.prompt_scores[position:]
        for rows in logit_rows(log, next(hidden_outputs(log, position))):
            for row in as_array(rows):
                if (position := position + 1) == len(log.tokens):
                    return cast(Floats, row)
                self.prompt_scores.append(score(log_softmax(row), log.tokens[position], self._alternatives))
        return None

    def choose(self, logits: Floats) -> int:
        """The token to follow the log's last, whose logits are `[vocab]`."""
        tokens, length, binding = self.log.tokens, len(self.log.tokens), self.log.binding
        logprobs = None if self.scores is None else log_softmax(logits)  # A processor may write to them.
        token = self._sample(logits, tokens)
        if len(tokens) != length or self.log.binding.weights is not binding.weights:
            raise RuntimeError("The logits_processor changed the session that it chooses for. Use a fork().")
        if logprobs is not None:
            self._score(length, logprobs, token)
        return token

    def resume(self) -> None:
        """With the prompt in the log: drop what has not been shown, and go on from what has."""
        self.prompt = None
        self.log.replace(self._first + len(self.ids), Inputs([]))
        self.version = self.log.version
        if self.tokenizer:
            self._stream = self.tokenizer.stream(self.ids if self._starts_text else self.log.tokens)
        self._show([], "", self.reason)
        if self.reason is None:
            self._check_limits()

    def recover(self) -> None:
        """After an exception inside a step: go back to what has been shown."""
        # A slice of a prompt that failed has been undone, version and all.
        if not self.error and (self.prompt is None or self.version != self.log.version):
            self.resume()

    def fail(self, error: Exception) -> None:
        self.recover()
        self.error = error

    def accept(self, token: int) -> None:
        """Take the next token: end here, or add it and show the text that is now certain."""
        if token in self._eos:
            return self._finish("eos")
        log, stop = self.log, self._stop
        log.append(token)
        self.version = log.version
        self._held.append(self._stream.step(token) if self._stream else "")
        text = "".join(self._held)
        if stop and (cut := stop.find(text)) is not None:
            return self._stop_at(text[:cut])
        if not self._stream or (text and not stop.could_start(text)):
            self._show(log.tokens[-len(self._held) :], text)
        return self._check_limits()

    def _score(self, position: int, logprobs: Floats, token: int) -> None:
        if self.scores is not None:
            self.scores[position - self._first :] = [score(logprobs, token, self._alternatives)]

    def _check_limits(self) -> None:
        length = len(self.log.tokens)
        if length - self._first >= self._max_new_tokens:
            self._finish("length")
        elif length >= self.log.limit:
            self._finish("context")

    def _finish(self, reason: StopReason) -> None:
        text = "".join(self._held) + (self._stream.flush() if self._stream else "")
        self._show(self.log.tokens[self._first + len(self.ids) :], text, reason)

    def _stop_at(self, text: str) -> None:
        """Finish with `text`, the part of the held text that is before a stop string."""
        log, tokenizer = self.log, self.assets.tokenizer
        whole = sum(length <= len(text) for length in accumulate(map(len, self._held)))
        while whole and not self._held[whole - 1]:  # The first bytes of a character that is cut off.
            whole -= 1
        shown = self._first + len(self.ids)
        end, rest = shown + whole, text[sum(map(len, self._held[:whole])) :]
        # The stop string may begin inside a token. Other tokens then spell that token's first part.
        spelling = spell(tokenizer, rest, after=log.tokens[:end], room=log.limit - end)
        log.replace(end, Inputs(spelling))
        if spelling and self.scores is not None:
            steps = (rows for hidden in hidden_outputs(log, end - 1) for rows in logit_rows(log, hidden))
            logits = [row for rows in steps for row in as_array(rows)]
            for index, token in enumerate(spelling):
                self._score(end + index, log_softmax(logits[index]), token)
        self._show(log.tokens[shown:], text, "stop")

    def _show(self, ids: list[int], text: str, reason: StopReason | None = None) -> None:
        # No call comes between these, so an interrupt finds all of them done or none.
        self._held = []
        self.ids += ids
        self.text += text
        if text:
            self.pieces += [text]
        try:
            self.stats.new_tokens = len(self.ids)
            if reason:
                self.log.ahead = {}
            if self._on_reply:
                self._on_reply(self.text, self._first, reason is not None)
        finally:
            self.reason = reason  # Last, because a reader on another thread may act on it at once.
