"""Undoes what llama.cpp's converter does to a tensor's values, and to the order of its rows and columns."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError
from torch_lm_utils.models.blocks import Attention, DeltaRule
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.readers.gguf.architectures import Architecture
from torch_lm_utils.models.readers.gguf.names import split_layer
from torch_lm_utils.quant.repacking import Encoded


def undo_conversion(
    name: str, stored: Tensor | Encoded, config: DecoderConfig, architecture: Architecture, where: str
) -> Tensor | Encoded:
    """transformers' tensor `name`, from the one that is `stored`.

    Floats that change are copied, never edited: repacking drops the file's pages, and any edits with them.
    What is `Encoded` only gets an order, which repacking follows, so no second copy of it is made.
    """
    layer, inner = split_layer(name)
    mixer = None if layer is None else config.layers[layer].mixer.block
    if isinstance(mixer, DeltaRule) and inner.startswith(mixer.prefix):
        return _undo_delta_rule(inner.removeprefix(mixer.prefix), stored, mixer, where)
    is_rotated = inner.startswith(("self_attn.q_proj.", "self_attn.k_proj."))
    if isinstance(mixer, Attention) and is_rotated and architecture.interleaved:
        return _with_rows(stored, rotary_order(stored.shape[0], mixer.head_dim))
    if isinstance(stored, Tensor) and config.norm_offset and name.endswith("norm.weight"):
        return stored.float() - config.norm_offset
    return stored


def rotary_order(count: int, head_dim: int) -> Tensor:
    """Where transformers' `count` rows of q or k are, in a file that has each rotary pair side by side."""
    return torch.arange(count, device="cpu").view(-1, head_dim // 2, 2).transpose(1, 2).flatten()


def value_head_order(count: int, key_heads: int, value_heads: int, value_dim: int) -> Tensor:
    """Where transformers' `count` rows or columns of a delta rule are. The value heads' come last.

    transformers groups the value heads by key head, and a GGUF file interleaves them.
    """
    start = max(0, count - value_heads * value_dim)
    indices = torch.arange(count, device="cpu")
    dealt = indices[start:].view(value_heads // key_heads, key_heads, -1)
    return torch.cat([indices[:start], dealt.transpose(0, 1).flatten()])


def _undo_delta_rule(name: str, stored: Tensor | Encoded, rule: DeltaRule, where: str) -> Tensor | Encoded:
    heads = rule.key_heads, rule.value_heads, rule.value_dim
    if isinstance(stored, Tensor) and name == "A_log":
        if not (stored <= 0).all():
            raise FormatError(f"{where} should hold negative numbers.")
        stored = stored.double().neg().log().float()
    if name == "norm.weight" or rule.value_heads == rule.key_heads:
        return stored
    if name != "out_proj.weight":
        return _with_rows(stored, value_head_order(stored.shape[0], *heads))
    columns = value_head_order(rule.widths[2], *heads)
    return stored[:, columns] if isinstance(stored, Tensor) else replace(stored, column_order=columns)


def _with_rows(stored: Tensor | Encoded, order: Tensor) -> Tensor | Encoded:
    return stored[order] if isinstance(stored, Tensor) else replace(stored, row_order=order)
