"""Reading a whole manifest, or one reference."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_lm_utils.progress import progress
from torch_lm_utils.storage.locator import FileIds, Locator
from torch_lm_utils.storage.locks import folder_lock
from torch_lm_utils.storage.manifest import Reference, find_manifest, read_manifest
from torch_lm_utils.storage.region import map_bytes
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.storage.tensor_map import StoredTensor, TensorMap
from torch_lm_utils.storage.transfer import copy_blocks, flat_bytes, to_device


def load(
    path: StrPath,
    *,
    weight_dir: StrPath | None = None,
    file_ids: FileIds = None,
    device: torch.device | str = "cpu",
    allow_outside: bool = False,
) -> Mapping[str, torch.Tensor]:
    """The tensors of a manifest: a `TensorMap` on the CPU, or a dict of copies on another device.

    Weights are looked for in `weight_dir` first. Unless `allow_outside`, a manifest reads nothing
    outside that folder and its own. `file_ids` resolves references that have only a `file_id`.
    """
    manifest = find_manifest(path)
    with folder_lock(manifest.parent, shared=True):
        references = read_manifest(manifest)
        locator = Locator(manifest.parent, weight_dir, file_ids, allow_outside)
        tensors = TensorMap(str(manifest), locator.map(references, manifest), {})
    if torch.device(device).type == "cpu":
        return tensors
    copies: dict[tuple[str, Reference], torch.Tensor] = {}
    loaded = {}
    for name, reference in progress(references.items(), "Copying"):
        tie = (reference.tied_to or name, reference._replace(tied_to=None))
        if tie not in copies:
            copies[tie] = to_device(tensors[name], device)
        loaded[name] = copies[tie]
    return loaded


def read(
    reference: Mapping[str, Any],
    *,
    base: StrPath,
    out: torch.Tensor | None = None,
    weight_dir: StrPath | None = None,
    file_ids: FileIds = None,
    allow_outside: bool = False,
) -> torch.Tensor:
    """One manifest entry, whose location is relative to the folder `base`: mapped, or copied into `out`.

    `out` may be on any device. One of the entry's dtype and shape is filled and returned. Any other
    must be contiguous, of that dtype or uint8, and large enough; the result is a view of its start.
    """
    where = "the reference"
    parsed = Reference.parse(reference, where)
    path = Locator(base, weight_dir, file_ids, allow_outside).locate(parsed, where)
    spec = parsed.spec
    stored = StoredTensor(spec, map_bytes(path, parsed.offset, spec.nbytes)[: spec.nbytes])
    if out is None:
        return stored.tensor()
    fits_exactly = (out.dtype, out.shape) == spec
    if fits_exactly and not out.is_contiguous():
        copy_blocks(stored.tensor(), out)
        return out
    if out.nbytes < spec.nbytes:
        raise ValueError(f"out is too small: it has {out.nbytes:,} bytes, and the reference {spec.nbytes:,}")
    if out.dtype not in (spec.dtype, torch.uint8):
        raise ValueError(f"out is {out.dtype}; expected {spec.dtype}, or torch.uint8 for a raw buffer")
    if not out.is_contiguous() or out.data_ptr() % spec.dtype.itemsize:
        raise ValueError(
            f"out must have shape {list(spec.shape)}, or be contiguous and aligned for {spec.dtype}"
        )
    start = flat_bytes(out)[: spec.nbytes]
    copy_blocks(torch.from_numpy(stored.data), start)
    return out if fits_exactly else start.view(spec.dtype).view(spec.shape)
