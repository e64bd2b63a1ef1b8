"""Telling whether a saved session came from this very model."""

import hashlib
import json
from dataclasses import replace

from torch_lm_utils.models.blocks import Attention, DeltaRule, Dense, Experts, Layer, Rope
from torch_lm_utils.models.config.rope_scaling import LONG_FACTOR
from torch_lm_utils.models.families.family import FULL
from torch_lm_utils.models.readers.checkpoint import named_weights
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.readers.quantized_file import split_matrices
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.quant.matrix import format_name, to_float32
from torch_lm_utils.storage.hashing import in_threads, tensor_digest


def fingerprint(weights: Weights, expanded_format: str | None = None) -> str:
    """A SHA-256 of all that decides a model's keys and values. It must not change: session files hold it.

    Matrices of the `expanded_format` count as their float32 values.
    """
    weights.check_files()
    config, named = weights.config, named_weights(weights)
    expanded = {name: named.pop(name) for name in list(named) if format_name(named[name]) == expanded_format}
    tensors = split_matrices(named)
    ropes = [rope and _rope_settings(rope) for rope in config.ropes]
    # Every family has one scale, soft cap and activation for all its layers.
    attention = next(iter(config.attention_layers.values()), None)
    scores = (attention.scale, attention.softcap) if attention else (config.head_dim**-0.5, None)
    blocks = (branch.block for branch in config.layers[0].walk())
    activation = next(block.activation for block in blocks if isinstance(block, Dense | Experts))
    scales = (*scores, config.embedding_scale, config.norm_offset)
    settings = [config.head_dim, config.rms_norm_eps, activation, config.windows, ropes, scales]
    unusual = [found for layer in config.layers if (found := _unusual_settings(layer))]

    def digest(name: str) -> str:
        return tensor_digest(to_float32(expanded[name]) if name in expanded else tensors[name])

    digests = in_threads(digest, sorted([*tensors, *expanded]), "Hashing")
    return hashlib.sha256(json.dumps([[*settings, *unusual], digests]).encode()).hexdigest()


def older_fingerprint(weights: Weights) -> str:
    """As in session files up to version 2, whose release expanded MXFP4 and ignored a flat rope table."""
    fields = weights.config.fields
    if list(fields.get("rope_parameters") or ()) == [FULL]:
        weights = replace(weights, config=parse_config({**fields, "rope_parameters": {FULL: {}}}))
    return fingerprint(weights, expanded_format="MXFP4")


def _rope_settings(rope: Rope) -> list[object]:
    return [
        rope.dim,
        rope.base,
        sorted(item for item in (rope.scaling or {}).items() if item[0] != LONG_FACTOR),
    ]


def _unusual_settings(layer: Layer) -> dict[str, object]:
    """What few families have, and no tensor's name or size shows. It is left out where it has no effect."""
    found: dict[str, object] = {}
    if layer.mixer.scale != 1:
        found["residual scale"] = layer.mixer.scale
    for block in (branch.block for branch in layer.walk()):
        if isinstance(block, Attention) and block.query_growth:
            found["query growth"] = block.query_growth
        if isinstance(block, DeltaRule):
            found["key heads"] = block.key_heads
        if isinstance(block, Experts):
            found["routing"] = block.chosen, block.renormalize
        if isinstance(block, Experts) and block.scale != 1:
            found["routing scale"] = block.scale
    return found
