"""Module paths: comparing them across wrappers, and choosing among them."""

import operator
import re
from collections.abc import Collection, Iterable

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.models.families import FAMILIES, WRAPPERS
from torch_lm_utils.models.readers.names import strip_wrappers
from torch_lm_utils.storage.patterns import Patterns, compile_patterns
from torch_lm_utils.storage.patterns import select as select_names

Layers = int | Iterable[int] | None

_PARENT_NAMES = {"base_model", "model", "module", "transformer", *(w.decoder_name for w in WRAPPERS.values())}
_PARENTS = re.compile(rf"(?:(?:{'|'.join(_PARENT_NAMES)})\.)*")
_STORED_NAMES = {
    re.compile(rf"\b{re.escape(stored)}$".replace(r"\*", "([0-9]+)")): name.replace("*", r"\1")
    for family in FAMILIES.values()
    for name, stored in family.stored_names.items()
}
_LAYER = re.compile(r"(?:^|\.)([0-9]{1,9})(?:\.|$)")


def bare(path: str) -> str:
    """`path` without the wrappers and parents on which producers disagree: `layers.3.self_attn.q_proj`."""
    return _PARENTS.sub("", strip_wrappers(current_name(path)), count=1)


def parents(path: str) -> str:
    """What `bare` takes off the start of `path`, such as `model.language_model.`."""
    path = strip_wrappers(path)
    return path.removesuffix(_PARENTS.sub("", path, count=1))


def current_name(path: str) -> str:
    """transformers' name for a module that checkpoints name otherwise, such as Granite's `router.layer`."""
    weight = f"{path}.weight"
    for stored, name in _STORED_NAMES.items():
        weight = stored.sub(name, weight)
    return weight.removesuffix(".weight")


def is_router(path: str) -> bool:
    """Whether `path` is the module that chooses a layer's experts."""
    return current_name(path).endswith((".mlp.gate", ".feed_forward.gate", ".block_sparse_moe.router"))


def layer_of(path: str) -> int | None:
    """The first number in `path`, or None for a module outside the layers."""
    match = _LAYER.search(path)
    return int(match[1]) if match else None


def select(paths: Collection[str], include: Patterns, exclude: Patterns, layers: Layers) -> list[str]:
    """The `paths` that the filters keep. A filter that does nothing is taken for a mistake."""
    included = None if include is None else _compiled(include, paths, "include")
    kept = select_names(paths, included, _compiled(exclude, paths, "exclude"))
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


def _compiled(patterns: Patterns, paths: Collection[str], argument: str) -> list[re.Pattern[str]]:
    try:
        regexes = compile_patterns(patterns)
    except ValueError as error:
        raise AdapterError(f"In {argument}=, {error}.") from None
    for regex in regexes:
        if not any(map(regex.search, paths)):
            raise AdapterError(f"{argument}={regex.pattern!r} matches none of the modules {listing(paths)}.")
    return regexes
