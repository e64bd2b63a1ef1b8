"""Module paths: comparing them across wrappers, and choosing among them."""

import operator
import re
from collections.abc import Collection, Iterable

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.models.names import strip_wrappers
from torch_lm_utils.storage.patterns import Patterns, compile_patterns

Layers = int | Iterable[int] | None

_PARENTS = re.compile(r"(?:(?:base_model|language_model|model|module|text_model|transformer)\.)*")
_LFM_EXPERT = re.compile(r"(.*\.feed_forward\.experts\.[0-9]+\.)w([123])")
_LAYER = re.compile(r"(?:^|\.)([0-9]{1,9})(?:\.|$)")


def bare(path: str) -> str:
    """`path` without the wrappers and parents on which producers disagree: `layers.3.self_attn.q_proj`."""
    path = current_name(path).replace(".self_attn.gate_proj", ".self_attn.g_proj")  # LFM3 has both spellings.
    return _PARENTS.sub("", strip_wrappers(path), count=1)


def parents(path: str) -> str:
    """What `bare` takes off the start of `path`, such as `model.language_model.`."""
    path = strip_wrappers(path)
    return path.removesuffix(_PARENTS.sub("", path, count=1))


def current_name(path: str) -> str:
    """`path` without the `layer` that Granite's router once had, or the `w1` of LFM2's experts."""
    if found := _LFM_EXPERT.fullmatch(path):
        return found[1] + {"1": "gate_proj", "3": "up_proj", "2": "down_proj"}[found[2]]
    return path.removesuffix(".layer") if path.endswith(".block_sparse_moe.router.layer") else path


def is_router(path: str) -> bool:
    """Whether `path` is the module that chooses a layer's experts."""
    return current_name(path).endswith((".mlp.gate", ".feed_forward.gate", ".block_sparse_moe.router"))


def layer_of(path: str) -> int | None:
    """The first number in `path`, or None for a module outside the layers."""
    found = _LAYER.search(path)
    return int(found[1]) if found else None


def select(paths: Collection[str], include: Patterns, exclude: Patterns, layers: Layers) -> list[str]:
    """The `paths` that the filters keep. A filter that does nothing is taken for a mistake."""
    kept = list(paths)
    if include is not None:
        included = _matching(paths, include, "include")
        kept = [path for path in kept if path in included]
    if exclude is not None:
        excluded = _matching(paths, exclude, "exclude")
        kept = [path for path in kept if path not in excluded]
    if layers is not None:
        wanted = _layer_numbers(layers)
        kept = [path for path in kept if layer_of(path) in wanted]
    if not kept:
        raise AdapterError(f"The filters leave nothing of the adapter, whose modules are {listing(paths)}.")
    return kept


def _layer_numbers(layers: int | Iterable[int]) -> set[int]:
    try:
        numbers = {layers} if isinstance(layers, int) else set(map(operator.index, layers))
    except TypeError:
        raise TypeError(f"layers must be a number or numbers, such as range(4), not {layers!r}.") from None
    if min(numbers, default=0) < 0:
        raise AdapterError(f"layers has {min(numbers)}, but counts from 0: the model's depth is unknown.")
    return numbers


def _matching(paths: Collection[str], patterns: Patterns, argument: str) -> set[str]:
    try:
        regexes = compile_patterns(patterns)
    except ValueError as error:
        raise AdapterError(f"In {argument}=, {error}.") from None
    matched: set[str] = set()
    for regex in regexes:
        found = set(filter(regex.search, paths))
        if not found:
            raise AdapterError(f"{argument}={regex.pattern!r} matches none of the modules {listing(paths)}.")
        matched |= found
    return matched
