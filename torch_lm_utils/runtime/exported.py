"""An exported folder as a `Model`, which runs on the folder's runtime and needs no checkpoint."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_lm_utils.decoder.state import State
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.export.description import DESCRIPTION, read_locations, read_plan
from torch_lm_utils.export.folder_backend import FolderBackend
from torch_lm_utils.export.runtimes import PROGRAM_SUFFIXES
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.readers.checkpoint import parameter_shapes
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.weights import EMBEDDING, HEAD, Linear, Weights, blocks_of, outer_shapes
from torch_lm_utils.runtime.exporting import matrix_digest
from torch_lm_utils.runtime.litert_lm_file import LITERT_LM, MODEL_FILE
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.origin import ORIGIN
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.settings import Settings
from torch_lm_utils.storage.formats.json_file import check_not_lfs_pointer, read_json
from torch_lm_utils.storage.hashing import tensor_digest
from torch_lm_utils.storage.sources.checkpoint import is_weights_name
from torch_lm_utils.storage.sources.hub import blob_folders
from torch_lm_utils.storage.sources.model_source import ModelSource
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import TOKENIZER_FILES, read_tokenizer_files
from torch_lm_utils.storage.system.region import MappedFile, map_region
from torch_lm_utils.text.tokenizer.assets import TextAssets

_SIDE_FILES = (DESCRIPTION, ORIGIN, "config.json", *TOKENIZER_FILES)


def is_export(files: ModelSource) -> bool:
    """Whether the source is a folder from `Model.export`, or one of that export's own files."""
    given = files.file.name if files.file else DESCRIPTION
    if files.choice or not (given in _SIDE_FILES or given.endswith(PROGRAM_SUFFIXES)):
        return False
    names = files.names()
    has_programs = any(name.endswith(PROGRAM_SUFFIXES) for name in names)
    has_weights = any(is_weights_name(name) or name.endswith(".gguf") for name in names)
    return DESCRIPTION in names and (has_programs or not has_weights)  # Another tool may use that name.


def is_for_litert_lm(files: ModelSource) -> bool:
    return is_export(files) and read_json(find_file(files, DESCRIPTION)).get("runtime") == LITERT_LM


def load_export(name: str, files: ModelSource, backend: str, **unused: object) -> "ExportedModel":
    """Load an exported folder. `unused` holds arguments of `load_model` that are refused if they are set."""
    if is_for_litert_lm(files):
        raise UnsupportedError(
            f"{files} is an export for LiteRT-LM. Open its {MODEL_FILE} with litert_lm.Engine, or compare it "
            "with its original by torch-lm check."
        )
    if argument := next(filter(unused.get, unused), None):
        raise UnsupportedError(f"{files} is an export, and runs as it was written. Leave {argument} out.")
    with files.reading():
        path, config_path = find_file(files, DESCRIPTION), find_file(files, "config.json")
        description = Fields(read_json(path), str(path))
        fields = read_json(config_path)
        # The fingerprint hashes the fields as they are stored.
        config = replace(parse_config(fields, str(config_path)), fields=fields)
        plan = read_plan(description, config)
        if backend not in ("auto", plan.runtime.name):
            raise UnsupportedError(f"{files} is an export for {plan.runtime.name}. Leave backend out.")
        reason = "the cache_length that it was exported with"
        weights = _outline(replace(config, max_length=plan.cache_length, why_no_longer=reason))
        locations = read_locations(description, plan.stages(weights))
        names = sorted({name for file, data, _ in locations.values() for name in (file, data) if name})
        paths = {name: checked_file(find_file(files, name), description.section("sizes")) for name in names}
        weights = replace(weights, files=tuple(map(MappedFile, paths.values())))
        runner = FolderBackend(plan, weights, locations, paths)
        assets = TextAssets(config.fields, read_tokenizer_files(files))
        return ExportedModel(name, _ExportedEngine(weights, assets, runner, description, paths.values()))


class _ExportedEngine(Engine):
    """Its `weights` are placeholders with the right shapes, which is enough to bind an adapter."""

    backend: FolderBackend

    def __init__(
        self,
        weights: Weights,
        assets: TextAssets,
        backend: FolderBackend,
        description: Fields,
        paths: Iterable[Path],
    ) -> None:
        super().__init__(weights, assets, backend)
        self.description = description
        self._files = list(map(map_region, paths))  # Mapped now, as a later export may replace them.
        self.nbytes = sum(file.nbytes for file in self._files)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the programs and the config. Rotary and mask settings are only in the config."""
        parts = [self.weights.config.fields, *map(tensor_digest, self._files)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def new_state(self, settings: Settings) -> State:
        if settings.slide or settings.cache_dtype not in (None, torch.float32):
            raise UnsupportedError(
                "An export has a float32 cache that does not slide. Leave slide and cache_dtype out."
            )
        config, capacity = self.weights.config, self.backend.plan.capacity
        shape = (range(config.num_hidden_layers), settings.max_length - 1, torch.float32, self.weights.device)
        return State(config, *shape, fixed_shape=True, capacity=capacity)

    def _adapted(self, adapter: Adapter) -> Weights:
        """Bind an adapter, or raise `AdapterError` if the LoRA inputs cannot hold it.

        PEFT may save unchanged copies of the embedding and the head with an adapter. Those are ignored.
        """
        weights = super()._adapted(adapter)
        linears, digests = dict(weights.linears), self.description.section("digests").values
        for path in (EMBEDDING, HEAD):
            matrix, base = linears[path].weight, self.weights.linears[path].weight
            if matrix is not base and matrix_digest(matrix) == digests.get(path):
                linears[path] = replace(linears[path], weight=base)
        weights = replace(weights, linears=linears)
        self.backend.lora_of(weights)
        return weights


class ExportedModel(Model):
    """A `Model` that runs an exported folder on ExecuTorch or ONNX Runtime. Get one from `load_model`.

    It chats, generates and scores like any other. Its weights are inside the programs, so `chunk`, `export`,
    `export_head`, `merged`, `save` and `to_transformers` raise `UnsupportedError`.
    """

    _engine: _ExportedEngine

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raises `UnsupportedError`: this needs the original model, not its export."""
        raise UnsupportedError(
            f"{self._name} is an export, whose weights are inside its programs. Load the original model to "
            "read, save, merge, export or cut them."
        )

    chunk = export = export_head = merged = save = to_transformers = _refuse

    @property
    def weights(self) -> NoReturn:
        self._refuse()

    def _weight_facts(self) -> dict[str, object]:
        plan, fields = self._engine.backend.plan, self._engine.description.values
        formats = f"{fields.get('weights')}{', calibrated' if fields.get('calibrated') else ''}"
        return {
            "weights": f"{formats}, {format_bytes(self._engine.nbytes)}",
            "chunks": len(plan.chunks),
            "token batches": ", ".join(map(str, plan.token_batches)),
            "LoRA inputs": f"up to rank {plan.lora_rank}" if plan.lora_rank else "none",
        }


def find_file(files: Source, name: str) -> Path:
    if path := files.find(name):
        return path
    raise FileNotFoundError(f"{files} is an export that lacks {name}.")


def checked_file(path: Path, sizes: Fields) -> Path:
    """Check a file before a runtime opens it. Runtimes follow any link, and may crash on a truncated file."""
    folder, real = path.parent.resolve(), path.resolve()
    if not any(map(real.is_relative_to, [folder, *blob_folders(folder)])):
        raise FormatError(f"{path} is a link to {real}, outside the export. Put the file itself there.")
    check_not_lfs_pointer(path)
    size, expected = path.stat().st_size, sizes.integer(path.name, low=0, high=2**63)
    if size != expected:
        raise FormatError(
            f"{path} has {size:,} bytes, but {DESCRIPTION} says {expected:,}. Copy or export it again."
        )
    return path


def _outline(config: DecoderConfig) -> Weights:
    """Placeholder weights that take no memory. They are NaN, so that using one by mistake shows."""

    def blank(*shape: int) -> Tensor:
        return torch.full((), math.nan, dtype=torch.float32, device="cpu").expand(shape)

    hidden = config.hidden_size
    linears = {path: Linear(blank(*shape)) for path, shape in outer_shapes(config).items()}
    if config.tie_word_embeddings:
        linears[HEAD] = linears[EMBEDDING]
    for prefix, block in blocks_of(config):
        for name, shape in block.projections(hidden).items():
            bias = blank(shape[0]) if block.prefix + name in config.biased else None
            linears[prefix + name] = Linear(blank(*shape), bias)
    return Weights(config, linears, {name: blank(*shape) for name, shape in parameter_shapes(config).items()})
