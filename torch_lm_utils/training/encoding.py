"""Examples as exactly the ids that `chat` or `generate` would give the model, and the targets among them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from torch_lm_utils.arguments import count_of, token_ids
from torch_lm_utils.errors import ContextOverflowError, Error, UnsupportedError
from torch_lm_utils.progress import progress
from torch_lm_utils.sequence.engine import Binding
from torch_lm_utils.text.chat.prompts import encode_chat, encode_prompt
from torch_lm_utils.text.templates.messages import Turn
from torch_lm_utils.training.examples import Chat, Completion, Example, naming
from torch_lm_utils.training.replies import PROBE, reply_text
from torch_lm_utils.training.scoring import Scored

Encoded: TypeAlias = list[Scored]
"""One example. A chat takes several sequences if its template rewrites earlier turns as it goes on."""

_ANY_LENGTH = 2**62


class Encoder:
    """For one model and adapter. With `max_length`, it cuts longer sequences, and else it refuses them.

    Attributes:
        end_tokens: The ids that have ended a reply or a text so far.
    """

    def __init__(self, binding: Binding, max_length: int | None) -> None:
        self._tokenizer, self._weights = binding.assets.tokenizer, binding.weights
        limit = self._weights.config.max_length
        self._cut = None if max_length is None else count_of("max_length", max_length, 2, limit)
        self.end_tokens: set[int] = set()

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        encoded = []
        for example in progress(examples, "Tokenising", unit="example"):
            with naming(example.where):
                sequences = self._chat(example) if isinstance(example, Chat) else self._completion(example)
                encoded.append(self._fitted(sequences))
        return encoded

    def _completion(self, example: Completion) -> Encoded:
        tokenizer = self._tokenizer
        prompt = encode_prompt(tokenizer, example.prompt, after=(), room=_ANY_LENGTH)
        text = encode_prompt(tokenizer, example.text, after=prompt, room=_ANY_LENGTH)
        if not example.prompt and text[: len(prompt)] == prompt:  # The text spells its own BOS.
            text = text[len(prompt) :]
        if not text or text[-1] not in tokenizer.eos_token_ids:
            text.append(self._text_end)
        ids = prompt + text
        return [Scored(ids, list(range(max(len(prompt), 1), len(ids))))]

    def _chat(self, example: Chat) -> Encoded:
        """Each reply follows its own prompt. It shares a sequence with the last if that starts the prompt."""
        tokenizer, literal = self._tokenizer, self._tokenizer._literal
        turns = [Turn(dict(message), 0) for message in example.messages]
        messages = [literal.marked_message(message, ()) for message in example.messages]
        variables = literal.marked(example.variables)
        sequences: Encoded = []
        for index in example.replies:
            prompt_ids = encode_chat(tokenizer, turns[:index], example.variables, room=_ANY_LENGTH)
            prompt = tokenizer.render_chat(messages[:index], **variables)
            reply = reply_text(tokenizer, prompt, messages[:index], messages[index], variables)
            ids = prompt_ids + self._reply_ids(prompt, reply)
            targets = list(range(max(len(prompt_ids), 1), len(ids)))
            if sequences and prompt_ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                targets = [*sequences.pop().targets, *targets]
            sequences.append(Scored(ids, targets))
            self.end_tokens.add(ids[-1])
        return sequences

    def _reply_ids(self, prompt: str, reply: str) -> list[int]:
        """Up to the token that ends the turn. It is added where the template writes none."""
        ids, ends = self._ids_after(prompt, reply), {*self._tokenizer.eos_token_ids, self._turn_end}
        for index, token in enumerate(ids):
            if token in ends:
                return ids[: index + 1]
        return [*self._ids_after(prompt, reply.rstrip()), self._turn_end]

    def _ids_after(self, prompt: str, reply: str) -> list[int]:
        """A model cannot write a token that spans the prompt's end. Then an anchor stands for the prompt."""
        encode = self._tokenizer._literal.encode
        for before in (prompt, "\n", "0", "a"):
            head, ids = encode(before), encode(before + reply)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return encode(reply)

    @cached_property
    def _text_end(self) -> int:
        tokenizer = self._tokenizer
        if not tokenizer.eos_token_ids:
            raise UnsupportedError("Training needs an end-of-text token: set eos_token_id in config.json.")
        named = tokenizer.token_id(tokenizer._special_tokens.get("eos_token", ""))
        return tokenizer.eos_token_ids[0] if named is None else named

    @cached_property
    def _turn_end(self) -> int:
        """The token that the template puts between a reply and the next question, which need not be EOS."""
        tokenizer, between = self._tokenizer, ""
        chat = [{"role": role, "content": PROBE} for role in ("user", "assistant", "user")]
        with suppress(Error):  # A template may insist on tools, or on a single turn.
            between = tokenizer.render_chat(chat).rpartition(PROBE)[0].rpartition(PROBE)[2]
        ids = tokenizer.encode(between, add_special_tokens=False)
        candidates = [token for token in ids if token in tokenizer.eos_token_ids]
        candidates += [token for token in ids[:2] if token in tokenizer._literal.markers]
        return candidates[0] if candidates else self._text_end

    def _fitted(self, sequences: Encoded) -> Encoded:
        longest, limit = max(len(ids) for ids, _ in sequences), self._weights.config.max_length
        if longest > limit and self._cut is None:
            raise ContextOverflowError(
                f"the example has {longest:,} tokens, and the model takes {limit:,}. Shorten or split it, "
                "or cut all examples with max_length=."
            )
        length, fitted = self._cut or limit, []
        for ids, targets in sequences:
            if remaining := [position for position in targets if position < length]:
                fitted.append(
                    Scored(token_ids(ids[: remaining[-1] + 1], self._weights.vocab_size), remaining)
                )
        if not fitted:
            raise ContextOverflowError(
                f"nothing of the example is left to learn in its first {length:,} tokens. Raise max_length=, "
                "or remove it."
            )
        return fitted
