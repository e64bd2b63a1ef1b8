"""A tuned checkpoint and its base, side by side and module by module, whatever their names and layouts."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, Error, UnsupportedError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE
from torch_lm_utils.lora.fusion import is_stacked, member_paths
from torch_lm_utils.lora.module_paths import bare, current_name, parents
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.readers.names import strip_wrappers
from torch_lm_utils.models.weights import HEAD
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.sources.checkpoint import open_tensors
from torch_lm_utils.storage.sources.source import Source, hub_id
from torch_lm_utils.storage.sources.tokenizer_files import read_tokenizer_files
from torch_lm_utils.storage.system.memory import drop_mapped_pages
from torch_lm_utils.storage.system.paths import StrPath, local_path

CheckpointSource = StrPath | Source | Mapping[str, Tensor] | nn.Module

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_QUANTIZATION_FIELDS = ("quantization_config", "quantization", "transformers_weights")
# Older versions of transformers stored these constants.
_BUFFER = re.compile(r"\b(inv_freq|position_ids|masked_bias)$|\bh\.[0-9]+\.attn\.bias$")
_LAYER = re.compile(r"(.*?)\b([0-9]+)\b")
_SETTINGS = attrgetter("layers", "rms_norm_eps", "embedding_scale", "logit_scale", "logit_softcap")


class Module(NamedTuple):
    """A module's tensors in one checkpoint. Any other tensor counts as a module with only `other`."""

    path: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    other: Tensor | None = None

    @property
    def matrix(self) -> Tensor | None:
        return self.weight if self.weight is not None and self.weight.ndim == 2 else None


@dataclass
class Checkpoint:
    """Its `modules` are by their `bare` paths, on which two checkpoints of one model agree."""

    name: str
    modules: dict[str, Module]
    facts: BaseFacts = field(default_factory=BaseFacts)
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)
    is_mapped_here: bool = False

    @classmethod
    def read(cls, source: CheckpointSource, role: str) -> "Checkpoint":
        if isinstance(source, nn.Module):
            return cls(role, _modules(source.state_dict(), role), _facts_of(source))
        if isinstance(source, Mapping):
            return cls(role, _modules(source, role))
        if not isinstance(source, str | os.PathLike | Source):
            raise TypeError(
                f"{role} must be a path, a hub id, a state dict or an nn.Module, not {type(source).__name__}."
            )
        files = source if isinstance(source, Source) else Source(source)
        with files.reading():
            if files.file is None and files.find(CONFIG_FILE):
                raise AdapterError(
                    f"{files} holds an adapter. Merge it first, or shrink it with truncated(rank). For a "
                    "model's weights without the adapter beside them, name their file."
                )
            tensors, config = open_tensors(files), files.find("config.json")
            fields = read_json(config) if config else {}
            tokenizer_files = {name: file.content for name, file in read_tokenizer_files(files).items()}
        if any(map(fields.get, _QUANTIZATION_FIELDS)):
            raise UnsupportedError(f"{files} is quantised. An adapter is extracted from float checkpoints.")
        facts = BaseFacts.read(fields if "model_type" in fields else None)
        is_findable = hub_id(str(files)) or local_path(str(files)).is_dir()  # As PEFT looks for a base model.
        facts = replace(facts, name=str(files) if is_findable else None)
        return cls(str(files), _modules(tensors, str(files)), facts, tokenizer_files, is_mapped_here=True)

    def drop_pages(self, key: str) -> None:
        """Keep what has been read of a module from adding up in this process's memory."""
        weight = self.modules[key].weight if key in self.modules else None
        if self.is_mapped_here and weight is not None:
            drop_mapped_pages(weight.data_ptr())


class CheckpointPair:
    """Both checkpoints with the same keys for the same modules, and with a tied head in its place.

    Attributes:
        facts: Of the base, or where it has no config, of the tuned model.
        paths: transformers' path for each of the tuned model's modules, by key.
    """

    def __init__(self, tuned: CheckpointSource, base: CheckpointSource) -> None:
        self.tuned, self.base = Checkpoint.read(tuned, "tuned"), Checkpoint.read(base, "base")
        facts = self.base.facts if self.base.facts.given else self.tuned.facts
        architecture = self.tuned.facts.architecture
        if _has_head(architecture) and _has_head(facts.architecture):  # Otherwise tuning changed the task.
            architecture = facts.architecture
        self.facts = replace(facts, name=self.base.facts.name, architecture=architecture)
        _split_like(self.tuned.modules, self.base.modules)
        _split_like(self.base.modules, self.tuned.modules)
        self._check_one_model()
        self._decoder_path, self._table = self._decoder()
        if self.knows_ties:
            self._add_tied_head(self.tuned)
            self._add_tied_head(self.base)
        self.paths = {key: self._path(key) for key in self.tuned.modules}

    @property
    def knows_ties(self) -> bool:
        """Whether each module that reads an embedding's weight is among `paths`."""
        return self._table in self.tuned.modules and self._table in self.base.modules

    def _decoder(self) -> tuple[str | None, str | None]:
        """For a language model whose layout is known: the path of its decoder, and its embedding's key."""
        if not _has_head(self.facts.architecture):
            return None, None
        if self.facts.get("model_type") == "gpt2":
            return "transformer", "wte"
        return self.facts.decoder_path, "embed_tokens" if self.facts.decoder_path else None

    def _add_tied_head(self, checkpoint: Checkpoint) -> None:
        """A tied pair is stored once."""
        facts = checkpoint.facts if checkpoint.facts.given else self.facts
        if facts.get("tie_word_embeddings") is not False and self._table:
            checkpoint.modules.setdefault(HEAD, Module(HEAD, checkpoint.modules[self._table].weight))

    def _path(self, key: str) -> str:
        """PEFT skips a tensor under any other path, and checkpoints may have older ones."""
        path = self.tuned.modules[key].path
        if not (self.knows_ties and self._table) or key != bare(path):
            return max(path, self.base.modules.get(key, Module("")).path, key=lambda name: len(parents(name)))
        if key == HEAD:
            return HEAD
        is_in_decoder = parents(path) == parents(self.tuned.modules[self._table].path)
        return f"{self._decoder_path}.{key}" if is_in_decoder else f"model.{key}"

    def _check_one_model(self) -> None:
        tuned, base = self.tuned, self.base
        problem = f"{tuned.name} is not a fine-tune of {base.name}"
        if tuned.modules.keys().isdisjoint(base.modules):
            raise AdapterError(f"{problem}: they have no tensor's name in common.")
        ours, theirs = _layers(tuned), _layers(base)
        # One may lack a whole encoder.
        shared = {stack for stack, _ in ours} & {stack for stack, _ in theirs}
        if odd := sorted(stack + index for stack, index in ours ^ theirs if stack in shared):
            raise AdapterError(f"{problem}: only one of them has {listing(odd)}.")
        if _settings_differ(tuned.facts, base.facts):
            raise AdapterError(
                f"The configs of {tuned.name} and {base.name} differ in a size, rope, a window or a scale, "
                "which no adapter can change. To compare only the weights, pass open_tensors(tuned)."
            )


def _facts_of(module: nn.Module) -> BaseFacts:
    """What the config of a transformers model says, except that the class it names may be another."""
    module = getattr(module, "_orig_mod", module)
    config = getattr(module, "config", None)
    if not getattr(config, "model_type", None):
        return BaseFacts()
    return replace(BaseFacts.read(config), architecture=type(module).__name__)


def _layers(checkpoint: Checkpoint) -> set[tuple[str, str]]:
    """Each as the start of its path and its number, such as `("layers.", "3")`."""
    return {(match[1], match[2]) for match in map(_LAYER.match, checkpoint.modules) if match}


def _has_head(architecture: str | None) -> bool:
    """Whether the class predicts tokens, as one that is not named is taken to."""
    return architecture is None or architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))


def _settings_differ(tuned: BaseFacts, base: BaseFacts) -> bool:
    """Biases may differ, as merging a LoRA bias adds them."""
    with suppress(Error):  # The family is not known, or there is no config.
        return bool(_SETTINGS(parse_config(tuned.fields)) != _SETTINGS(parse_config(base.fields)))
    return False


def _modules(tensors: Mapping[str, Tensor], origin: str) -> dict[str, Module]:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for stored, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{origin} is no state dict, as its {stored!r} is a {type(tensor).__name__}.")
        name = strip_wrappers(stored)
        if ".lora_" in name:
            raise AdapterError(f"{origin} holds an adapter's tensors, such as {stored}. Merge it first.")
        if _BUFFER.search(name):
            continue
        path, _, part = name.rpartition(".")
        module_name = current_name(name.removesuffix(".weight"))
        if is_stacked(module_name):
            path, part = module_name, "weight"
        elif not path or part not in ("weight", "bias"):
            path, part = name, "other"
        if part != "other" and tensor.dtype not in _FLOATS:
            raise UnsupportedError(f"{origin}: {stored} is {tensor.dtype}. Use a checkpoint in floats.")
        parts[path][part] = tensor.detach().cpu()
    counts = Counter(map(bare, parts))
    return {bare(path) if counts[bare(path)] == 1 else path: Module(path, **parts[path]) for path in parts}


def _split_like(modules: dict[str, Module], others: Mapping[str, Module]) -> None:
    """Cut each fused weight of `modules` into views, where `others` have its projections apart."""
    for key, module in list(modules.items()):
        is_fused = is_stacked(key) or key.endswith((".qkv_proj", ".gate_up_proj"))
        if not is_fused or key in others or module.weight is None or module.bias is not None:
            continue
        experts = len(module.weight) if module.weight.ndim == 3 else None
        members = [member for group in member_paths(key, experts) for member in group]
        weights = [others[member].weight for member in members if member in others]
        rows = [len(weight) for weight in weights if weight is not None]
        whole = module.weight.flatten(0, -2)
        if len(rows) == len(members) and sum(rows) == len(whole):
            prefix = parents(modules.pop(key).path)
            for member, piece in zip(members, whole.split(rows), strict=True):
                modules[member] = Module(prefix + member, piece)
