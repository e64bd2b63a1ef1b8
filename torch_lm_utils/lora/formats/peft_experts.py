"""PEFT's `target_parameters` on stacked experts: two flat matrices for all experts, named by their module.

A is `[experts * rank, in]`, grouped by expert. B is `[out, rank * experts]`, with the expert varying fastest.
A module's wrappers nest, so with both weights targeted `experts.base_layer` is `gate_up_proj`'s and `experts`
is `down_proj`'s.
"""

import re
from collections import defaultdict
from collections.abc import Container, Mapping

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE, PeftConfig
from torch_lm_utils.lora.fusion import EXPERT_WEIGHTS
from torch_lm_utils.lora.module_paths import is_router
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.lora.update import Update

LAYOUT_VERSION = (0, 19, 1)
"""Before this version, PEFT took a stacked weight for `[experts, in, out]`, and so learned its transpose."""

_GATE_UP, _DOWN = EXPERT_WEIGHTS
# Granite's modules in transformers 4, each with one stacked weight.
_OLD_MODULES = {"input_linear": _GATE_UP, "output_linear": _DOWN}
_WRAPPER = re.compile(r"(.+)\.(experts|experts\.base_layer)|(.+\.block_sparse_moe)\.((?:in|out)put_linear)")


def unflatten(raw: RawAdapter, config: PeftConfig, base: BaseFacts) -> dict[str, str]:
    """Replace the experts' wrappers in `raw` by an entry for each weight, with factors stacked by expert.

    Returns each new entry's name when it was trained, which the config's patterns are matched against.
    """
    if config.has_scale and not config.parameters:
        return {}
    blocks: dict[str, dict[str, Update]] = defaultdict(dict)
    for path, parts in list(raw.modules.items()):
        match = _WRAPPER.fullmatch(path)
        if match and {part: tensor.ndim for part, tensor in parts.items()} == {"a": 2, "b": 2}:
            block, wrapper = filter(None, match.groups())
            blocks[block][wrapper] = Update(parts["a"], parts["b"])
            del raw.modules[path]

    parameters = {}
    for block, wrappers in blocks.items():
        where = f"{raw.origin}: {block}"
        weights = {wrapper: _weight_of(wrapper, wrappers, block, config, where) for wrapper in wrappers}
        flats = {weights[wrapper]: flat for wrapper, flat in wrappers.items()}
        for wrapper, flat in wrappers.items():
            path = f"{block}.experts.{weights[wrapper]}"
            parameters[path] = f"{block}.{wrapper}.weight" if wrapper in _OLD_MODULES else path
            count = _expert_count(raw, block, parameters[path], flat, config, base)
            a, b = flat.factors
            a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
            if _is_transposed(flats, config, where):
                a, b = b.mT, a.mT
            raw.put(path, "a", a)
            raw.put(path, "b", b)
    return parameters


def flatten(path: str, update: Update, paths: Container[str]) -> tuple[str, Update]:
    """PEFT's wrapper and flat factors for the stacked weight `path`, in an adapter that has `paths`."""
    a, b = update.factors
    return wrapper_of(path, paths), Update(a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))


def wrapper_of(path: str, paths: Container[str]) -> str:
    module, _, name = path.rpartition(".")
    return f"{module}.base_layer" if name == _GATE_UP and f"{module}.{_DOWN}" in paths else module


def _weight_of(wrapper: str, wrappers: Container[str], block: str, config: PeftConfig, where: str) -> str:
    """Which weight a wrapper's factors belong to. A lone `experts` could be either's."""
    if wrapper in _OLD_MODULES:
        return _OLD_MODULES[wrapper]
    if "experts.base_layer" in wrappers:
        return _DOWN if wrapper == "experts" else _GATE_UP
    names = [name for name in EXPERT_WEIGHTS if config.targets(f"{block}.experts.{name}")]
    if len(names) != 1:
        raise AdapterError(
            f"{where}.experts has LoRA on one weight, and target_parameters in {CONFIG_FILE} has to say "
            f"whether on {_GATE_UP} or {_DOWN}. Load the folder that save_pretrained wrote."
        )
    return names[0]


def _expert_count(
    raw: RawAdapter, block: str, parameter: str, flat: Update, config: PeftConfig, base: BaseFacts
) -> int:
    (a, b), rows, where = flat.factors, flat.rank, f"{raw.origin}: {parameter}"
    routers = (
        parts for path, parts in raw.modules.items() if path.startswith(f"{block}.") and is_router(path)
    )
    count: float
    if rank := config.rank(parameter):
        count = rows / rank
    elif router := next((parts for parts in routers if "b" in parts and parts["b"].ndim == 2), None):
        count = len(router["b"])
    else:
        count = base.size("num_experts", f"{where} has no {CONFIG_FILE}, so telling its experts apart")
    if not 1 <= count <= rows or count % 1 or rows % count or rows != b.shape[1]:
        raise AdapterError(
            f"{where} has A {list(a.shape)} and B {list(b.shape)}, which are not {count:g} "
            "experts' factors. Is the config from another adapter or model?"
        )
    return int(count)


def _is_transposed(flats: Mapping[str, Update], config: PeftConfig, where: str) -> bool:
    """Whether an older PEFT wrote the factors. The shapes decide if they can, else `peft_version`."""
    if len(flats) == 2:
        # As stored by an older PEFT, gate_up_proj's output and down_proj's input are both the hidden size.
        return flats[_GATE_UP].shape[0] == flats[_DOWN].shape[1]
    if not config.parameters:
        raise AdapterError(
            f"{where} has LoRA on one weight, whose layout depends on the peft_version in {CONFIG_FILE}. "
            "Load the folder that save_pretrained wrote."
        )
    return config.version < LAYOUT_VERSION
