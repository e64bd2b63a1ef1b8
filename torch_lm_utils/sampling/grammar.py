"""Holding a text to a JSON schema or a regular expression, with llguidance."""

import json
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from torch_lm_utils.errors import Error, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.sampling.processors import Floats, Ids
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

# json.dumps's layout. Given a free hand with white space, small models write it until they run out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With these on, llguidance accepts schemas that it does not enforce.
_STRICT = {"lenient": False, "coerce_one_of": False}
# For each byte of a bit mask, what to add to the logits of its eight tokens.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)

_TRIAL_SECONDS = 5
"""Of processor time, which does not pass while the machine is busy with other work or is suspended."""
# Its stack is smaller than the 2 to 8 MiB of an ordinary thread, so a grammar that passes is safe on those.
# Windows makes no smaller stack than that, but can set a part of one aside.
_TRIAL = """
import ctypes, os, sys, threading, time
sys.path.append(sys.argv[1])
from llguidance import LLMatcher, LLTokenizer
source = sys.stdin.buffer.read().decode()
def work():
    if os.name == "nt":
        ctypes.windll.kernel32.SetThreadStackGuarantee(ctypes.byref(ctypes.c_ulong(1 << 19)))
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()
threading.stack_size(3 << 19)
trial = threading.Thread(target=work)
trial.start()
while trial.is_alive():
    if time.process_time() > float(sys.argv[2]):
        os._exit(1)
    trial.join(0.05)
"""

_vocabularies: WeakKeyDictionary[Tokenizer, dict[int, Any]] = WeakKeyDictionary()


class Grammar:
    """Rules out the tokens that would take one text out of its form."""

    def __init__(
        self, form: Mapping[str, Any] | str, tokenizer: Tokenizer, vocab_size: int, start: int
    ) -> None:
        """`form` is a schema or a regex, for the tokens from `start`. It may raise `UnsupportedError`."""
        self._name = "regex" if isinstance(form, str) else "json_schema"
        self._vocabulary = _vocabulary(tokenizer, vocab_size)
        self._matcher = _matcher(form, self._name, self._vocabulary)
        self._start = start
        self._taken: int | None = 0
        """How many tokens the matcher has consumed, or None if an interrupt left that unknown."""

    def __call__(self, ids: Ids, logits: Floats) -> Floats:
        """A copy of `logits`, with -inf for each token that cannot follow `ids`."""
        new_ids = ids[self._start :]
        matcher, taken, self._taken = self._matcher, self._taken, None
        if taken is None or taken > len(new_ids):
            matcher.reset()
            taken = 0
        if taken < len(new_ids):
            matcher.consume_tokens(new_ids[taken:].tolist())
        self._taken = len(new_ids)
        forced = matcher.compute_ff_tokens()[:1]
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise Error(f"The text cannot be held to its {self._name}: {matcher.get_error().strip()}")
        masked: Floats = _BIASES.take(bits, axis=0).reshape(-1)[: len(logits)]
        # llguidance tokenises a form's fixed text as a prompt, so `</s>` in it would become the text's end.
        if forced and not matcher.validate_tokens(forced):
            text = matcher.compute_ff_bytes().decode(errors="replace")
            masked.fill(-np.inf)
            masked[self._vocabulary.greedy_tokenize(text)[0]] = 0
        masked += logits
        return masked


class SchemaCheck:
    """Says whether a value fits a JSON schema, by the rules that a `Grammar` holds a text to."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        """It may raise `UnsupportedError`."""
        # llguidance wants an object's keys in the schema's order, so both are sorted.
        ordered = json.loads(json.dumps(schema, sort_keys=True))
        self._matcher = _matcher(ordered, "schema", import_extra("llguidance").LLTokenizer("byte"))

    def fits(self, value: Any) -> bool:
        text = json.dumps(value, ensure_ascii=False, sort_keys=True).encode(errors="surrogatepass")
        matcher = self._matcher.deep_copy()
        return bool(matcher.consume_tokens(list(text)) and matcher.is_accepting())


def _matcher(form: Mapping[str, Any] | str, name: str, vocabulary: Any) -> Any:
    llguidance = import_extra("llguidance")
    if isinstance(form, str):
        source = llguidance.LLMatcher.grammar_from_regex(form)
    else:
        source = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(form), _LAYOUT, _STRICT)
    _compile_in_subprocess(source, name)
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some forms that nothing matches fail only here.
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise UnsupportedError(f"This {name} cannot be enforced: {problem.strip()}")
    return matcher


@lru_cache(maxsize=16)
def _compile_in_subprocess(source: str, name: str) -> None:
    """Refuse a grammar that crashes llguidance or keeps it busy. In this process, neither can be stopped."""
    packages = Path(import_extra("llguidance").__file__).parents[1]
    command = [sys.executable, "-P", "-S", "-c", _TRIAL, str(packages), str(_TRIAL_SECONDS)]
    try:
        subprocess.run(command, input=source.encode(), capture_output=True, check=True)
    except subprocess.CalledProcessError as error:
        raise UnsupportedError(
            f"This {name} cannot be enforced: it is nested too deeply, or takes over {_TRIAL_SECONDS} "
            "seconds to compile. Simplify it."
        ) from error


def _vocabulary(tokenizer: Tokenizer, size: int) -> Any:
    """llguidance's index of the tokens, which is slow to make and so is kept."""
    made = _vocabularies.setdefault(tokenizer, {})
    if size not in made:
        backend, ends = tokenizer._backend, [token for token in tokenizer.eos_token_ids if 0 <= token < size]
        if not ends:
            raise UnsupportedError(
                "json_schema and regex need an end-of-text token, and this model has none."
            )
        try:
            made[size] = import_extra("llguidance").LLTokenizer(
                backend.to_str(), n_vocab=max(size, backend.get_vocab_size()), eos_token=ends
            )
        except ValueError as error:
            raise UnsupportedError(f"json_schema and regex cannot use this tokenizer: {error}") from None
    return made[size]
