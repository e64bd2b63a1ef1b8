"""The folders that mlx-lm writes: their quantised matrices, and how they differ from transformers' own."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_EXPERTS, Fields
from torch_lm_utils.quant.encodings import MLX_MXFP4, mlx_encoding
from torch_lm_utils.quant.layout import SCALE_DTYPES
from torch_lm_utils.quant.matrix import Matrix, format_name
from torch_lm_utils.quant.repacking import Encoded
from torch_lm_utils.storage import TensorMap

QUANTIZATION_FIELDS = ("quantization", "quantization_config")
"""mlx-lm reads the first, and writes both. Other quantisers have only the second."""

_SIZES: dict[str, dict[str, tuple[int, ...]]] = {
    "affine": {"bits": (4, 2, 3, 5, 6, 8), "group_size": (64, 32, 128)},
    "mxfp4": {"bits": (4,), "group_size": (32,)},
}
"""For each mode, the supported values, of which the first is mlx's default."""
_PARTS = ("weight", "scales", "biases")
_TOWER = re.compile(r"(model\.)?(vision_tower|vision_model|visual|audio_tower)\.")
_STACKED = re.compile(r"(switch_mlp|experts\.switch_glu)(?=\.\w+_proj\b)")
_CONVOLUTIONS = (".conv.weight", ".conv1d.weight")
_QWEN3_5_NORMS = ("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight")
_LFM_MLP = re.compile(r"(?<=feed_forward\.)(gate|up|down)_proj")
_LFM_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


def mlx_quantization(config: Fields) -> Fields | None:
    """The section of a config.json in which mlx-lm says how it quantised, if there is one.

    It has settings for all modules, and under a module's path either other settings, or true or false.
    """
    section = config.section("quantization" if config.has("quantization") else "quantization_config")
    shared = {name for name, value in section.values.items() if not isinstance(value, Mapping | bool)}
    if not {"bits"} <= shared <= {"mode", "bits", "group_size"}:
        return None
    for path in ("", *section.values):  # So that the weights are not downloaded in vain.
        _settings(section, path)
    return section


def is_mlx(fields: Fields, tensors: TensorMap) -> bool:
    """Whether mlx wrote these tensors, in floats or quantised. `fields` are those of their config.json."""
    return tensors.metadata.get("format") == "mlx" or mlx_quantization(fields) is not None


def mlx_tensors(config: DecoderConfig, fields: Fields, tensors: TensorMap, origin: str) -> dict[str, Matrix]:
    """The decoder's tensors as transformers names and arranges them, for `read_weights`."""
    if fields.has("model_file"):
        raise fields.unsupported("model_file", "It names code for another architecture, which is never run.")
    if fields.flag("rope_traditional"):
        raise fields.unsupported("rope_traditional", "Convert the model from its Hugging Face checkpoint.")
    names = [name for name in tensors if not _TOWER.match(name)]
    section = mlx_quantization(fields)
    paths = [name.removesuffix(".scales") for name in names if name.endswith(".scales")]
    encoded = {f"{path}.weight": _encoded(tensors, path, section, origin) for path in paths if section}
    parts = {name.removesuffix("weight") + part for name in encoded for part in _PARTS}
    floats = _restored(config, {name: tensors[name] for name in names if name not in parts})

    matrices: dict[str, Matrix] = {}
    for name, stored in (floats | encoded).items():
        if is_stacked(name):
            matrices |= _experts(name, stored, tensors.spec(name).shape, origin)
        else:
            matrices[transformers_name(name)] = stored
    return matrices


def is_stacked(name: str) -> bool:
    """Whether mlx's module or tensor `name` holds a projection of all of a layer's experts."""
    return _STACKED.search(name) is not None


def expert_name(name: str, expert: int) -> str:
    """transformers' name for one expert's part of a stacked module or tensor."""
    return _STACKED.sub(f"experts.{expert}", name)


def transformers_name(name: str) -> str:
    """transformers' name for a module or tensor that is not stacked."""
    return _LFM_MLP.sub(lambda match: _LFM_NAMES[match[1]], name)


def _restored(config: DecoderConfig, floats: dict[str, Tensor]) -> dict[str, Tensor]:
    """mlx stores a convolution as `[channels, taps, 1]`. Undo that, and the 1 added to Qwen3.5's norms."""
    kernels = [name for name in floats if name.endswith(_CONVOLUTIONS) and floats[name].shape[2:] == (1,)]
    restored = {name: floats[name].flatten(1)[:, None] for name in kernels}
    if kernels and config.model_type.startswith("qwen3_5"):
        restored |= {name: floats[name].float() - 1 for name in floats if name.endswith(_QWEN3_5_NORMS)}
    return floats | restored


def _experts(name: str, stack: Tensor | Encoded, shape: tuple[int, ...], origin: str) -> dict[str, Matrix]:
    """Each expert's matrix, from the tensor of `shape` that holds them all."""
    if len(shape) != 3 or shape[0] > MAX_EXPERTS:
        raise FormatError(f"{origin}: {name} is {list(shape)}, and not a matrix for each expert.")
    count, height, _ = shape
    rows = stack if isinstance(stack, Encoded) else stack.flatten(0, 1)
    return {expert_name(name, i): rows[i * height : (i + 1) * height] for i in range(count)}


def _settings(section: Fields, path: str) -> tuple[str, int, int]:
    """A module's mode, bits and group size. What its settings leave out is mlx's default, not the model's."""
    given = section.section(path) if isinstance(section.values.get(path), Mapping) else section
    mode = given.choice("mode", _SIZES) if given.has("mode") else "affine"
    given = given.updated({name: values[0] for name, values in _SIZES[mode].items() if not given.has(name)})
    for name, supported in _SIZES[mode].items():
        if given.integer(name) not in supported:
            raise given.unsupported(name, f"The supported values are {sorted(supported)}.")
    return mode, given.integer("bits"), given.integer("group_size")


def _encoded(tensors: TensorMap, path: str, section: Fields, origin: str) -> Encoded:
    """A module's tensors as one matrix, in which stacked experts lie one below the other."""
    mode, bits, group = _settings(section, path)
    parts, dtypes = (_PARTS, list(SCALE_DTYPES)) if mode == "affine" else (_PARTS[:2], ["uint8"])
    for part in parts:
        if f"{path}.{part}" not in tensors:
            raise FormatError(f"{origin} has {path}.scales, but no {path}.{part}.")
    codes, factors = tensors.spec(f"{path}.weight"), [tensors[f"{path}.{part}"] for part in parts[1:]]
    scales, biases = factors[0], factors[-1]
    is_matrix = format_name(scales) in dtypes and scales.ndim > 1 and scales.numel()
    if not is_matrix or (biases.dtype, biases.shape) != (scales.dtype, scales.shape):
        raise FormatError(
            f"{origin}: {path}.scales and any .biases must be matrices of one shape in {' or '.join(dtypes)}."
        )
    shape = (*scales.shape[:-1], scales.shape[-1] * group * bits // 32)
    if (codes.dtype, codes.shape) != (torch.uint32, shape):
        raise FormatError(
            f"{origin}: config.json disagrees with the weights: for {bits} bits in groups of {group}, "
            f"{path}.weight should be {torch.uint32} {list(shape)}, not {codes.dtype} {list(codes.shape)}."
        )
    return Encoded(
        mlx_encoding(bits, group, format_name(scales)) if mode == "affine" else MLX_MXFP4,
        tensors._bytes(f"{path}.weight").view(-1, 4 * shape[-1]),
        suffixes=tuple(factor.flatten(0, -2) for factor in factors),
    )
