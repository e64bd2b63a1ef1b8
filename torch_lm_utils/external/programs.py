"""Saving a `torch.export` program with its constants as external weights, and loading it again.

The program's archive holds its manifest, so the two are replaced together. In the archive, an empty tensor
stands in for each external constant.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from io import BytesIO
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch.export import ExportedProgram

from torch_lm_utils.errors import FormatError
from torch_lm_utils.external.mutation import written_constants
from torch_lm_utils.external.saving import Destination, Mode, SaveReport, save_to
from torch_lm_utils.storage.formats.manifest import Reference, is_program, read_manifest
from torch_lm_utils.storage.formats.program_file import load_program
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.sources.locator import Locator, map_references
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.storage.system.region import Region
from torch_lm_utils.storage.tensor_map import StoredTensor
from torch_lm_utils.storage.transfer import copy_blocks, to_device

# Weights that some live program has mapped. This keeps none of them alive.
_mapped: WeakValueDictionary[object, Region] = WeakValueDictionary()


def externalize(
    program: ExportedProgram,
    path: StrPath,
    *,
    names: Iterable[str] | None = None,
    mode: Mode = "separate",
    weight_dir: StrPath | None = None,
    overwrite: bool = False,
) -> SaveReport:
    """Save a `torch.export` program, with its weights in a shared weight folder instead of in its archive.

    The archive is built in memory, with any constants that stay in it. A buffer that the graph writes to
    always stays if it shares memory with another constant, and so does that constant. Stack traces, which
    hold local paths, are left out. `mode`, `weight_dir` and the result are as in `save`.

    Args:
        program: The result of `torch.export.export`. It is not changed.
        path: The archive to write, such as `model.pt2`.
        names: Which parameters, buffers and tensor constants to store outside. The default is all of them.
        overwrite: Also replace a file that `externalize` did not write.

    Raises:
        TypeError: `program` is not an `ExportedProgram`.
        ValueError: The program has no constant of one of the `names`. The errors of `save` apply too.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, got a {type(program).__name__}")
    values = {**program.state_dict, **program.constants}
    constants = {name: values[name] for name in _traced_values(program) if name in values}
    chosen = _choose(names, constants, "the program") - _aliased_state(program, constants)
    hollow = copy.copy(program)
    hollow._state_dict, hollow._constants = dict(program.state_dict), dict(program.constants)
    for name in chosen:
        _set_constant(hollow, name, torch.empty(0, dtype=constants[name].dtype, device="cpu"))
    archive = BytesIO()  # torch's own writer reports a full disk as a RuntimeError that does not name it.
    torch.export.save(hollow, archive)
    tensors = {name: constants[name] for name in chosen}
    return save_to(Destination(Target(path, overwrite), archive), tensors, mode, weight_dir)


def internalize(
    path: StrPath,
    *,
    names: Iterable[str] | None = None,
    into: ExportedProgram | None = None,
    weight_dir: StrPath | None = None,
    allow_outside: bool = False,
) -> ExportedProgram:
    """Load a program that `externalize` saved, with its weights memory-mapped.

    Loaded programs share the memory of their common weights, so clone one before you change it. A buffer that
    the graph writes to is private to each program. A constant that was traced with transposed strides, or on
    another device, is copied. `weight_dir` and `allow_outside` are as in `load`.

    Args:
        path: The archive.
        names: Which external constants to load. The default is all. The others are left as empty tensors.
        into: A program from an earlier call with `names`, to load more constants into. It is returned.

    Raises:
        FormatError: The archive is damaged, was not written by `externalize`, or holds something that could
            run code, such as a pickled constant. Or a weight is missing, too short or not allowed.
        ValueError: The archive has no external constant of one of the `names`.
    """
    path = local_path(path)
    with host.folder_lock(path.parent, shared=True):  # The graph and its weights must come from one save.
        references = read_manifest(path).references
        if not is_program(path):
            raise FormatError(f"{path} is a manifest of weights with no program; read it with external.load")
        chosen = _choose(names, references, str(path))
        references = {name: reference for name, reference in references.items() if name in chosen}
        files = Locator(path.parent, weight_dir, allow_outside=allow_outside).locate_all(references, path)
        stored = map_references(references, files)
        program = load_program(path) if into is None else into
        written = written_constants(program)
        stored |= _share({name: references[name] for name in stored if name not in written}, stored, files)

    traced = _traced_values(program)
    for name, (spec, _, _) in stored.items():
        if name not in traced or (traced[name].dtype, traced[name].shape) != spec:
            raise FormatError(
                f"{path}: the graph has no {spec.dtype} constant {name!r} of {list(spec.shape)}"
            )
    tensors = {name: _as_traced(stored[name].tensor(), traced[name]) for name in stored}
    for name, tensor in tensors.items():
        _set_constant(program, name, tensor)
    return program


def _share(
    references: Mapping[str, Reference], stored: Mapping[str, StoredTensor], files: Mapping[str, Path]
) -> dict[str, StoredTensor]:
    """Reuse another loaded program's mapping of the same bytes, wherever there is one."""
    owners: defaultdict[object, dict[str, int]] = defaultdict(dict)
    shared = {}
    for name, reference in references.items():
        file = files[name].stat()
        place = (file.st_dev, file.st_ino, reference.offset, reference.spec.nbytes)
        # Within a program, constants that are equal but not tied stay apart.
        rank = owners[place].setdefault(reference.tied_to or name, len(owners[place]))
        shared[name] = StoredTensor(reference.spec, _mapped.setdefault((place, rank), stored[name].data))
    return shared


def _as_traced(tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
    """The tensor on the device, and in the order of dimensions, that the graph was traced with."""
    layout = torch.empty_strided(traced.shape, traced.stride(), device="meta")
    if torch.empty_like(layout).is_contiguous():
        return to_device(tensor, traced.device)
    out = torch.empty_like(layout, dtype=tensor.dtype, device=traced.device)
    copy_blocks(tensor, out)
    return out


def _aliased_state(program: ExportedProgram, constants: Mapping[str, torch.Tensor]) -> set[str]:
    """Constants that share memory that the graph writes to. Stored apart, one would miss the writes."""
    storages = {name: tensor.untyped_storage().data_ptr() for name, tensor in constants.items()}
    users = Counter(storages.values())
    written = {storages.get(name) for name in written_constants(program)}
    return {name for name, storage in storages.items() if storage in written and users[storage] > 1}


def _traced_values(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The fake tensor that stands for each constant in the graph."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    by_name = {
        spec.target: values[spec.arg.name] for spec in program.graph_signature.input_specs if spec.target
    }
    return {name: value for name, value in by_name.items() if isinstance(value, torch.Tensor)}


def _set_constant(program: ExportedProgram, name: str, tensor: torch.Tensor) -> None:
    holder = program.state_dict if name in program.state_dict else program.constants
    if isinstance(holder[name], torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, holder[name].requires_grad)
    holder[name] = tensor


def _choose(names: Iterable[str] | None, known: Collection[str], where: str) -> set[str]:
    if names is None:
        return set(known)
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen.difference(known):
        raise ValueError(f"{where} has no constant {sorted(unknown)}; its names include {sorted(known)[:20]}")
    return chosen
