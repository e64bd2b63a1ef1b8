"""Saving a whole checkpoint as external weights, so that it still loads as a model."""

import warnings

from torch_lm_utils.display import listing
from torch_lm_utils.external.saving import Mode, SaveReport, save
from torch_lm_utils.external.store import locked
from torch_lm_utils.storage.atomic import atomic_folder
from torch_lm_utils.storage.checkpoint import open_tensors
from torch_lm_utils.storage.source import Source, StrPath
from torch_lm_utils.storage.tokenizer_files import tokenizer_file_names, write_files


def save_checkpoint(
    source: Source,
    path: StrPath,
    *,
    mode: Mode = "separate",
    weight_dir: StrPath | None = None,
    overwrite: bool = False,
) -> SaveReport:
    """`save` a source's tensors, and copy its config and tokenizer to a folder that has none yet.

    Those already there are kept, because the folder's other manifests load with them.
    """
    with source.reading():
        tensors, wanted = open_tensors(source), _model_files(source)
    report = save(tensors, path, mode=mode, weight_dir=weight_dir, overwrite=overwrite)
    if "config.json" not in wanted:
        return report
    folder = report.manifest.parent
    with locked(folder):  # Of two saves at once, only one may find the folder without a config.
        if not (found := _model_files(Source(folder))):
            with atomic_folder(folder) as staging:
                write_files(wanted, staging)
            return report
    if differing := [name for name in wanted | found if found.get(name) != wanted.get(name)]:
        warnings.warn(
            f"{folder} keeps its own config and tokenizer, which differ from those of {source} in "
            f"{listing(differing)}. To load this model with its own, give it another folder.",
            stacklevel=2,
        )
    return report


def _model_files(source: Source) -> dict[str, bytes]:
    names = ["config.json", *tokenizer_file_names(source)]
    return {name: path.read_bytes() for name in names if (path := source.find(name))}
