"""Tensor names as trainers save them, and as the model itself has them."""

import re

# torch.compile, FSDP and activation checkpointing can wrap any module. The rest wrap only the whole model.
_ANYWHERE = re.compile(r"\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTERMOST = re.compile(r"(?:(?:module|_forward_module)\.(?!(?:weight|bias)$))*(?:base_model\.model\.)?")


def strip_wrappers(name: str) -> str:
    """A tensor's or module's `name` without what DDP, FSDP, torch.compile, Lightning and PEFT add to it.

    `module.base_model.model.model._orig_mod.norm.weight` becomes `model.norm.weight`.
    """
    return _OUTERMOST.sub("", _ANYWHERE.sub("", name), count=1)


def in_layer_order(name: str) -> list[str]:
    """A key for sorting that puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]
