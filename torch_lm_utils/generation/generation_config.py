"""A model's `generation_config.json`. Each of its settings is applied, or refused by name."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch_lm_utils.arguments import count_of, token_ids
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.sampling.processors import Processor, ban_repeated_ngrams, ban_until, bias_sequences
from torch_lm_utils.storage.formats.text_file import TextFile

# The settings that are not implemented, each with the value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
}
_SEARCHES: dict[str, object] = {"num_beams": 1, "penalty_alpha": 0, "dola_layers": None}
# The last two are llama.cpp's, and come from a GGUF file.
_SAMPLERS: dict[str, object] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_SAMPLERS |= {"mirostat": 0, "xtc_probability": 0}


class GenerationConfig:
    """Each value is checked when it is read, so a bad one blocks no call that overrides it."""

    def __init__(self, file: TextFile) -> None:
        self._origin = file.origin
        self._values = {name: value for name, value in file.json().items() if value is not None}

    def get(self, name: str, check: Callable[[str, Any], Any], default: Any) -> Any:
        try:
            return check(name, self._values[name]) if name in self._values else default
        except (TypeError, ValueError) as error:
            cause = str(error) if name in str(error) else f"{name}: {error}"
            raise FormatError(
                f"{self._origin}: {cause.rstrip('.')}. Correct the file, or override it with an option."
            ) from None

    def samples(self) -> bool:
        value = self._values.get("do_sample", False)
        if not isinstance(value, bool):
            raise FormatError(
                f"{self._origin}: do_sample must be true or false, got {value!r}. Or pass temperature=."
            )
        return value

    def refuse_unsupported(self, *, samples: bool, searches: bool) -> None:
        """`searches` is false if the caller has asked for plain greedy decoding or sampling."""
        for applies, settings, advice in [
            (True, _UNSUPPORTED, "Remove it from the file."),
            (searches, _SEARCHES, "Pass temperature=0 for greedy decoding, or a higher one to sample."),
            (samples, _SAMPLERS, "Pass temperature=0, or remove it from the file."),
        ]:
            names = [name for name, off in settings.items() if self._values.get(name, off) != off]
            if applies and names:
                raise UnsupportedError(f"{self._origin} sets {names[0]}, which is not supported. {advice}")

    def max_new_tokens(self, prompt_length: int) -> int:
        """0 if the file sets no limit, or only a `max_length` that the prompt has passed."""
        limit: int = self.get("max_new_tokens", count_of, 0)
        return limit or max(self.get("max_length", count_of, 0) - prompt_length, 0)

    def penalty_window(self, max_length: int) -> int:
        """How many of the last tokens the repetition penalty covers."""
        count: int = self.get("penalty_last_n", partial(count_of, minimum=-1), -1)
        return max_length if count < 0 else count

    def processors(self, prompt_length: int, vocab_size: int, eos: Collection[int]) -> list[Processor]:
        """The file's rules on which tokens may come next. A minimum length rules out the `eos` tokens."""

        def ids(_: str, value: Any) -> list[int]:
            return token_ids(value, vocab_size)

        def bad_words(name: str, value: Any) -> list[tuple[list[int], float]]:
            sequences = [ids(name, word) for word in value if word]
            return [(word, -math.inf) for word in sequences if len(word) > 1 or word[0] not in eos]

        def biases(name: str, value: Any) -> list[tuple[list[int], float]]:
            return [(ids(name, sequence), float(bias)) for sequence, bias in value if sequence]

        shortest = prompt_length + self.get("min_new_tokens", count_of, 0)
        bans = [
            (math.inf, self.get("suppress_tokens", ids, [])),
            (prompt_length + 1, self.get("begin_suppress_tokens", ids, [])),
            (max(shortest, self.get("min_length", count_of, 0)), [i for i in eos if 0 <= i < vocab_size]),
        ]
        processors: list[Processor] = [
            partial(ban_until, length, tokens) for length, tokens in bans if tokens and length > prompt_length
        ]
        if sequences := self.get("sequence_bias", biases, []) + self.get("bad_words_ids", bad_words, []):
            processors.append(partial(bias_sequences, sequences))
        if size := self.get("no_repeat_ngram_size", count_of, 0):
            processors.append(partial(ban_repeated_ngrams, size))
        return processors
