"""Between a checkpoint's named tensors and `Weights`.

A quantised checkpoint is an ordinary safetensors file with our version in its metadata. In it, a
matrix's `<module>.weight` is replaced by `<module>.codes` and `<module>.scales`, and nothing is fused.
"""

import hashlib
import json
import re
from pathlib import Path

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.weights import (
    EMBEDDING,
    FINAL_NORM,
    FUSED,
    HEAD,
    Linear,
    Matrix,
    Weights,
    norm_paths,
    projection_shapes,
)
from torch_lm_utils.quant.matrix import Quantized, layout
from torch_lm_utils.storage import TensorMap, save_tensors
from torch_lm_utils.storage.hashing import in_threads, tensor_digest
from torch_lm_utils.storage.json_file import check_version

_FORMAT, _VERSION = "torch_lm_utils.quantized", 1
_SIZES = "torch_lm_utils.sizes"

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def read_weights(config: DecoderConfig, tensors: TensorMap, origin: str) -> Weights:
    """Views of the decoder's tensors, checked against `config`. No data is read."""
    check_stored_version(tensors.metadata.get(_FORMAT, "1"), _VERSION, f"The quantised checkpoint {origin}")
    if (sizes := tensors.metadata.get(_SIZES, _sizes(config))) != _sizes(config):
        raise FormatError(
            f"{origin}: config.json disagrees with the weights, which are for {sizes[:200]!r}, "
            f"not {_sizes(config)!r}."
        )
    reader = _Reader(tensors, origin)
    vocabulary = (config.vocab_size, config.hidden_size)
    # A tied pair is stored once, under either name. Where both are there, transformers uses both.
    stored = [path for path in (EMBEDDING, HEAD) if reader.has(path) or not config.tie_word_embeddings]
    ends = {path: Linear(reader.matrix(path, *vocabulary)) for path in stored or [EMBEDDING]}
    linears = {path: ends.get(path) or next(iter(ends.values())) for path in (EMBEDDING, HEAD)}
    norms = {FINAL_NORM: reader.floats(f"{FINAL_NORM}.weight", config.hidden_size)}

    shapes = projection_shapes(config)
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}."
        matrices: dict[str, Matrix] = {}
        for fused, members in FUSED.items():
            if reader.has(prefix + fused):
                rows = [shapes[member][0] for member in members]
                whole = reader.floats(f"{prefix}{fused}.weight", sum(rows), config.hidden_size)
                matrices |= zip(members, whole.split(rows), strict=True)
        for path, shape in shapes.items():
            matrix = matrices[path] if path in matrices else reader.matrix(prefix + path, *shape)
            bias = reader.floats(f"{prefix}{path}.bias", shape[0]) if path in config.biased else None
            linears[prefix + path] = Linear(matrix, bias)
        for role, path in norm_paths(config).items():
            size = config.head_dim if role in ("query", "key") else config.hidden_size
            norms[prefix + path] = reader.floats(f"{prefix}{path}.weight", size)
    reader.refuse_leftovers()
    return Weights(config, linears, norms)


def named_tensors(weights: Weights) -> dict[str, Tensor]:
    """What `read_weights` reads, with nothing fused, for weights with no adapter bound."""
    tensors = {f"{path}.weight": weight for path, weight in weights.norms.items()}
    for path, linear in weights.linears.items():
        if linear.bias is not None:
            tensors[f"{path}.bias"] = linear.bias
        if path == HEAD and linear.weight is weights.linears[EMBEDDING].weight:
            continue
        if isinstance(linear.weight, Quantized):
            tensors |= {f"{path}.codes": linear.weight.codes, f"{path}.scales": linear.weight.scales}
        else:
            tensors[f"{path}.weight"] = linear.weight
    return tensors


def write_weights(weights: Weights, path: Path) -> None:
    """Write a quantised checkpoint, or a float one in the family's own layout."""
    tensors, metadata = named_tensors(weights), {"format": "pt"}
    if any(isinstance(linear.weight, Quantized) for linear in weights.linears.values()):
        metadata |= {_FORMAT: str(_VERSION), _SIZES: _sizes(weights.config)}
    elif weights.config.fused:
        for prefix in (f"model.layers.{index}." for index in range(weights.config.num_hidden_layers)):
            for fused, members in FUSED.items():
                parts = [tensors.pop(f"{prefix}{member}.weight") for member in members]
                tensors[f"{prefix}{fused}.weight"] = torch.cat(parts)
    save_tensors(tensors, path, metadata=metadata)


def fingerprint(weights: Weights) -> str:
    """A SHA-256 of all that decides a model's keys and values. It must not change: session files hold it."""
    config, tensors = weights.config, named_tensors(weights)
    ropes = [rope and (rope.dim, rope.base, sorted((rope.scaling or {}).items())) for rope in config.ropes]
    scales = (config.attention_scale, config.attention_softcap, config.embedding_scale, config.norm_offset)
    settings = [config.head_dim, config.rms_norm_eps, config.activation, config.windows, ropes, scales]
    digests = in_threads(lambda name: tensor_digest(tensors[name]), sorted(tensors), "Hashing")
    return hashlib.sha256(json.dumps([settings, digests]).encode()).hexdigest()


def check_stored_version(text: str, newest: int, where: str) -> None:
    """`check_version` for safetensors metadata, where every value is a string."""
    check_version(int(text) if re.fullmatch("[0-9]{1,9}", text) else text, newest, where)


def _sizes(config: DecoderConfig) -> str:
    """The sizes that padding to whole blocks and groups would hide."""
    names = ("vocab_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    return " ".join(f"{name}={getattr(config, name)}" for name in names)


class _Reader:
    """Finds tensors by their names in a plain Llama checkpoint, and notes which it has given out."""

    def __init__(self, tensors: TensorMap, origin: str) -> None:
        self._tensors, self._origin = tensors, origin
        landmark = "layers.0.input_layernorm.weight"
        prefixes = [name.removesuffix(landmark) for name in tensors if name.endswith(landmark)]
        prefix = min(
            prefixes, key=lambda found: "language" not in found and "text" not in found, default="model."
        )
        self._names = {
            f"model.{name.removeprefix(prefix)}": name for name in tensors if name.startswith(prefix)
        }
        for name in tensors:
            if (start := name.find(f"{HEAD}.")) >= 0:
                self._names.pop(f"model.{name.removeprefix(prefix)}", None)
                self._names[name[start:]] = name
        self._unread = set(self._names)

    def has(self, path: str) -> bool:
        return f"{path}.weight" in self._names or f"{path}.codes" in self._names

    def matrix(self, path: str, rows: int, columns: int) -> Matrix:
        if f"{path}.codes" not in self._names:
            return self.floats(f"{path}.weight", rows, columns)
        bits = 4 if self._tensors.spec(self._names[f"{path}.codes"]).shape[2:3] == (4,) else 8
        codes_shape, scales_shape = layout(rows, columns, bits)
        codes = self._take(f"{path}.codes", codes_shape, (torch.uint8,))
        return Quantized(codes, self._take(f"{path}.scales", scales_shape, (torch.float16,)), (rows, columns))

    def floats(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape, _FLOATS)

    def refuse_leftovers(self) -> None:
        """Old checkpoints store rope's frequencies. Anything else unread would be a part left out."""
        if unread := [self._names[name] for name in sorted(self._unread) if ".rotary_emb." not in name]:
            raise FormatError(
                f"{self._origin}: config.json disagrees with the weights, as it has no place for "
                f"{listing(unread)}. Check its num_hidden_layers, model_type and bias fields."
            )

    def _take(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        disagreement = f"{self._origin}: config.json disagrees with the weights"
        if name not in self._names:
            raise FormatError(f"{disagreement}, which have no tensor {name}.")
        spec = self._tensors.spec(self._names[name])
        if spec.dtype not in dtypes:
            raise UnsupportedError(
                f"{self._origin}: {name} is {spec.dtype}, not {' or '.join(map(str, dtypes))}. "
                "Load the original float checkpoint, with quantize= if it should be small."
            )
        if tuple(spec.shape) != shape:
            raise FormatError(f"{disagreement}: {name} is {list(spec.shape)}, not {list(shape)}.")
        self._unread.discard(name)
        return self._tensors[self._names[name]]
