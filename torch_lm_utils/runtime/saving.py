"""From a `Model` to a folder."""

import json

from torch_lm_utils.display import listing
from torch_lm_utils.models.checkpoint import write_weights
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.storage.atomic import atomic_folder
from torch_lm_utils.storage.manifest import USUAL_NAME
from torch_lm_utils.storage.source import Source, StrPath, local_path
from torch_lm_utils.storage.tokenizer_files import tokenizer_file_names, write_files
from torch_lm_utils.text.assets import TextAssets

# What a loader would take for a part of the new checkpoint, or for a rival to it.
_CHECKPOINT_FILES = ("adapter_config.json", "model.safetensors.index.json", USUAL_NAME)


def save_model(weights: Weights, assets: TextAssets, folder: StrPath) -> None:
    """Files of the same names are replaced, even if they are mapped. No other file is deleted."""
    path = local_path(folder)
    present = tokenizer_file_names(Source(path)) if path.is_dir() else []
    present += [name for name in _CHECKPOINT_FILES if (path / name).exists()]
    if foreign := [name for name in present if name not in assets.files]:
        raise FileExistsError(
            f"{path} holds {listing(foreign)}, which this model would not replace, so two checkpoints would "
            "be mixed. Save to another folder, or delete the old checkpoint first."
        )
    with atomic_folder(path) as staging:
        (staging / "config.json").write_text(json.dumps(dict(weights.config.fields), indent=2))
        write_files({name: file.content for name, file in assets.files.items()}, staging)
        write_weights(weights, staging / "model.safetensors")
