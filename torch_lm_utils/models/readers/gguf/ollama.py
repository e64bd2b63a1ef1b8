"""The files of Ollama's own converter, in which vision and audio towers lie beside the decoder.

They also name some keys and tensors otherwise than llama.cpp does, and leave out what Ollama has built in.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_lm_utils.storage.formats.gguf_file import GgufFile

# Prefixes of the tensors and keys that text does not need. Those of keys follow the architecture's name.
_TOWER_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_TOWER_KEYS = (
    *("vision.", "audio.", "mm.", "spatial_merge_size", "mrope_sections", "rope.mrope_"),
    *("image_token_", "vision_start_token_id", "vision_end_token_id"),
)
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS_IN_BLOCK = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)


def in_llama_cpp_layout(file: GgufFile, architecture: str) -> GgufFile:
    """The decoder of `file`, as llama.cpp's converter would write it. Such a file is unchanged."""
    prefix = f"{architecture}."
    towers = tuple(prefix + start for start in _TOWER_KEYS)
    new_keys = {prefix + old: prefix + new for old, new in _KEYS.items()}
    blank_if_unset = {*new_keys, f"{prefix}rope.scaling.type"}
    fields = {
        _renamed(key, new_keys.get(key), file.fields): value
        for key, value in file.fields.items()
        if not key.startswith(towers) and (value or key not in blank_if_unset)
    }
    tensors = {
        _renamed(name, _new_tensor_name(name), file.tensors): tensor
        for name, tensor in file.tensors.items()
        if not name.startswith(_TOWER_TENSORS)
    }
    if architecture == "gemma3" and fields.keys() != file.fields.keys():
        fields = _with_gemma3_settings(fields)
    return replace(file, fields=fields, tensors=tensors)


def _renamed(old: str, new: str | None, taken: Mapping[str, Any]) -> str:
    """In a file that has both names the old one stays, and is refused as unknown."""
    return old if new is None or new in taken else new


def _new_tensor_name(name: str) -> str | None:
    *block, inner = name.split(".", 2)
    return ".".join([*block, _TENSORS_IN_BLOCK[inner]]) if inner in _TENSORS_IN_BLOCK else None


def _with_gemma3_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Like Ollama, this knows Google's models by their depth. Its 1B file claims a soft cap in error."""
    completed = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.freq_base": 1e6, **fields}
    layers = fields.get("gemma3.block_count")
    if layers in _LARGER_GEMMA3_LAYERS:
        completed.setdefault("gemma3.rope.scaling.factor", 8.0)
    if layers in (_GEMMA3_1B_LAYERS, *_LARGER_GEMMA3_LAYERS):
        completed.pop("gemma3.final_logit_softcapping", None)
    return completed
