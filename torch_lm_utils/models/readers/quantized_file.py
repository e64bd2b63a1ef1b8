"""The quantised checkpoint: reading and writing it, and its format.

It is an ordinary safetensors file. Tensors have the names of transformers' modules, with no multimodal prefix
and nothing fused: each expert has its own `experts.<i>.gate_proj`, `up_proj` and `down_proj`. A tied head is
not stored. A quantised `<module>.weight` is replaced by `<module>.codes`, `<module>.scales` and, if its
layout has them, `<module>.multipliers`. `quant/layout.py` gives their shapes and what their bits mean.

The file's metadata has these keys:

- `format` is "torch_lm_utils", for which older versions of transformers refuse the file.
- `torch_lm_utils.quantized` is the version, "2", and a later one is refused. Version 1 has only plain int8
  and int4: 8 or 4 bits, as the third axis of `codes` says, with a float16 scale for each 32 columns.
- `torch_lm_utils.sizes` has the config's sizes that padding would hide, so that an edited config is caught.
- `torch_lm_utils.layouts`, in version 2, is a JSON list of `{"layout": ..., "modules": [...]}`. A layout has
  the fields of `Layout`. Codes of 3, 5 and 6 bits lie in planes of 2 + 1, 4 + 1 and 4 + 2 bits. A multiplier
  covers 32 columns, or 16 with codes of 2, 3 or 6 bits. Scales may be negative.
- `torch_lm_utils.turned`, in version 2, is a JSON list of lists of modules. These are the ones that
  calibration has rotated, in groups that share an input. The head and the embedding are never among them.

Each such group has one more tensor, `<its first module>.input_scales`, float32 `[columns]`. To get the
weights of one of its modules, multiply each 32 decoded columns by the Hadamard matrix
`H[i, j] = (-1) ** popcount(i & j) / sqrt(32)`, cut off the padding, and multiply each column by its input
scale.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import Weights, shared_inputs
from torch_lm_utils.quant.layout import BLOCK_ROWS, GROUP_COLUMNS, INT4, INT8, Layout
from torch_lm_utils.quant.matrix import Matrix
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.repacking import Encoded, repack
from torch_lm_utils.storage import TensorMap
from torch_lm_utils.storage.formats.json_file import check_stored_version

_FORMAT, _VERSION = "torch_lm_utils.quantized", 2
_SIZES, _LAYOUTS, _ROTATED = "torch_lm_utils.sizes", "torch_lm_utils.layouts", "torch_lm_utils.turned"

CONFIG_FIELDS = {
    "transformers_weights": "quantised by torch_lm_utils, so open this folder with torch_lm_utils.load_model"
}
"""For config.json. transformers refuses this file name and shows it, where it would make a random model."""


def join_matrices(config: DecoderConfig, tensors: TensorMap, origin: str) -> Mapping[str, Matrix]:
    """A file's tensors, with each quantised matrix's parts as one `<module>.weight`, padding included."""
    version = tensors.metadata.get(_FORMAT, "1")
    check_stored_version(version, _VERSION, f"The quantised checkpoint {origin}")
    stored_sizes = tensors.metadata.get(_SIZES, _sizes(config))
    if stored_sizes != _sizes(config):
        raise FormatError(
            f"{origin}: config.json disagrees with the weights, which are for {stored_sizes[:200]!r}, "
            f"not {_sizes(config)!r}."
        )
    layouts, rotated = (
        (_layouts_of_version_1(tensors), []) if int(version) == 1 else _read_lists(tensors, origin)
    )
    if not layouts:
        return tensors
    if _FORMAT not in tensors.metadata and CONFIG_FIELDS.items() <= config.fields.items():
        raise FormatError(
            f"{origin} has lost the metadata that says how it is quantised. Copy it again, and give the "
            "result of open_tensors itself to external.save or save_tensors."
        )
    joined: dict[str, Any] = dict(tensors)
    for path, layout in layouts.items():
        codes = joined.get(f"{path}.codes")
        blocks, groups = codes.shape[:2] if codes is not None and codes.ndim > 1 else (0, 0)
        shape, parts = (blocks * BLOCK_ROWS, groups * GROUP_COLUMNS), {}
        for name, (dtype, sizes) in layout.specs(*shape).items():
            part = parts[name] = joined.pop(f"{path}.{name}", None)
            if part is None or (part.dtype, part.shape) != (dtype, sizes) or shape[1] % layout.scale_columns:
                raise FormatError(
                    f"{origin}: {path}.{name} is missing, or is not the {dtype} {list(sizes)} that "
                    f"{layout.name} needs."
                )
        joined[f"{path}.weight"] = Quantized(layout, shape, **parts)
    for paths in rotated:
        scales = joined.pop(f"{paths[0]}.input_scales", None)
        if scales is None or scales.dtype != torch.float32 or scales.ndim != 1:
            raise FormatError(f"{origin}: {paths[0]}.input_scales is missing, or is no float32 vector.")
        joined |= {f"{path}.weight": replace(joined[f"{path}.weight"], input_scales=scales) for path in paths}
    return joined


def check_rotations(weights: Weights, origin: str) -> None:
    """Refuse input scales that the kernels cannot apply: they rotate each input of a layer in one way."""
    firsts = {path: group[0] for group in shared_inputs(weights.config) for path in group}
    by_input: dict[str | None, Tensor | None] = {None: None}
    for path, linear in weights.linears.items():
        if isinstance(matrix := linear.weight, Quantized):
            scales = by_input.setdefault(firsts.get(path), matrix.input_scales)
            if scales is not matrix.input_scales or (scales is not None and len(scales) != matrix.shape[1]):
                raise FormatError(f"{origin}: {path} has the wrong input_scales.")


def split_matrices(named: Mapping[str, Matrix]) -> dict[str, Tensor]:
    """The reverse of `join_matrices`."""
    tensors: dict[str, Tensor] = {}
    for name, matrix in named.items():
        [stored] = repack([matrix]) if isinstance(matrix, Encoded) else [matrix]
        if isinstance(stored, Quantized):
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in stored.tensors.items()}
        else:
            tensors[name] = stored
    return tensors | {f"{paths[0]}.input_scales": scales for scales, paths in _rotated(named).items()}


def describe_matrices(config: DecoderConfig, named: Mapping[str, Matrix]) -> dict[str, str]:
    """The metadata that `join_matrices` needs. It is empty for floats."""
    modules = defaultdict(list)
    for name, matrix in named.items():
        if not isinstance(matrix, Tensor):
            modules[matrix.layout].append(name.removesuffix(".weight"))
    if not modules:
        return {}
    layouts = [{"layout": asdict(layout), "modules": paths} for layout, paths in modules.items()]
    lists = {_LAYOUTS: json.dumps(layouts), _ROTATED: json.dumps(list(_rotated(named).values()))}
    return {"format": "torch_lm_utils", _FORMAT: str(_VERSION), _SIZES: _sizes(config)} | lists


def _rotated(named: Mapping[str, Matrix]) -> dict[Tensor, list[str]]:
    """The modules that share each tensor of input scales."""
    sharers = defaultdict(list)
    for name, matrix in named.items():
        if isinstance(matrix, Quantized) and matrix.input_scales is not None:
            sharers[matrix.input_scales].append(name.removesuffix(".weight"))
    return sharers


def _layouts_of_version_1(tensors: TensorMap) -> dict[str, Layout]:
    shapes = {name: tensors.spec(name).shape for name in tensors if name.endswith(".codes")}
    return {
        name.removesuffix(".codes"): INT4 if shape[2:3] == (4,) else INT8 for name, shape in shapes.items()
    }


def _read_lists(tensors: TensorMap, origin: str) -> tuple[dict[str, Layout], list[list[str]]]:
    """Each quantised module's layout, and the groups of them that are rotated together."""
    try:
        layouts: dict[str, Layout] = {}
        for entry in json.loads(tensors.metadata[_LAYOUTS]):
            layout = Layout(**entry["layout"] | {"table": tuple(entry["layout"]["table"])})
            layouts |= dict.fromkeys(map(str, entry["modules"]), layout)
        rotated = list(map(list, json.loads(tensors.metadata[_ROTATED])))
        if not all(paths and layouts.keys() >= set(paths) for paths in rotated):
            raise ValueError("a rotated module is not quantised")
        return layouts, rotated
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(
            f"{origin} has damaged {_LAYOUTS} or {_ROTATED} in its metadata: {error!r:.200}"
        ) from None


def _sizes(config: DecoderConfig) -> str:
    """The sizes that padding to whole blocks and groups would hide."""
    names = ("vocab_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {name: getattr(config, name) for name in names}
    if config.experts:
        sizes["expert_size"] = config.experts.width
    return " ".join(f"{name}={size}" for name, size in sizes.items())
