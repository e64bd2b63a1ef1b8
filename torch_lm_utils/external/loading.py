"""Reading a whole manifest, or one reference."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_lm_utils.progress import progress
from torch_lm_utils.storage.formats.manifest import Reference, find_manifest, read_manifest
from torch_lm_utils.storage.sources.locator import FileIds, Locator, map_references
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.storage.tensor_map import TensorMap
from torch_lm_utils.storage.transfer import copy_blocks, flat_bytes, to_device


def load(
    path: StrPath,
    *,
    weight_dir: StrPath | None = None,
    file_ids: FileIds = None,
    device: torch.device | str = "cpu",
    allow_outside: bool = False,
) -> Mapping[str, torch.Tensor]:
    """Load the tensors of a manifest.

    Every weight file must be present and long enough. Hashes are not checked: use `verify` for that.

    Args:
        path: A manifest from `save`, a folder with `model.weights.json`, or a program from `externalize`.
        weight_dir: A folder to look for the weights in first, by file name. It is needed if they are outside
            the manifest's folder.
        file_ids: The files of entries that have a `file_id` in place of a location. Either a mapping from ids
            to paths, which may lead anywhere, or a JSON file of the form
            `{"value_bins": [{"value_bin_id": "x", "value_bin_file": "x.bin"}]}`, whose paths are relative to
            it and may lead into its folder.
        device: Where to put the tensors.
        allow_outside: Lets the manifest read any file. By default it may read only inside its own folder and
            `weight_dir`, after symbolic links are followed. The links of the hub's cache are allowed.

    Returns:
        On the CPU, a `TensorMap` of memory-mapped tensors, and on another device a dict of copies. Tensors
        that were tied share memory again. Those that were merely equal do not see each other's writes.

    Raises:
        FileNotFoundError: There is no such manifest.
        FormatError: The manifest is invalid or of a newer version, or a weight file is missing, too short or
            outside the allowed folders.
    """
    manifest = find_manifest(path)
    with host.folder_lock(manifest.parent, shared=True):
        references, metadata = read_manifest(manifest)
        files = Locator(manifest.parent, weight_dir, file_ids, allow_outside).locate_all(references, manifest)
        stored = map_references(references, files)
    tensors = TensorMap(str(manifest), [manifest.absolute(), *files.values()], stored, metadata)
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
    """Load one tensor, given its manifest entry.

    `weight_dir`, `file_ids` and `allow_outside` are as in `load`, with `base` for the manifest's folder.

    Args:
        reference: The entry: `dtype` (such as `"F32"`), `shape`, `location` or `file_id`, and optionally
            `offset` and `length` in bytes.
        base: The folder that `location` is relative to.
        out: A tensor on any device to copy the values into. It may have the entry's dtype and shape. Or it
            may be a buffer: contiguous, large enough, and of that dtype or uint8.

    Returns:
        A tensor of the entry's dtype and shape. It is memory-mapped, or `out`, or a view of a buffer's start.

    Raises:
        FormatError: The entry is invalid, or its file is missing, too short or outside the allowed folders.
        ValueError: `out` does not fit.
    """
    name = "the reference"
    parsed = Reference.parse(reference, name)
    path = Locator(base, weight_dir, file_ids, allow_outside).locate(parsed, name)
    spec, stored = parsed.spec, map_references({name: parsed}, {name: path})[name]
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
