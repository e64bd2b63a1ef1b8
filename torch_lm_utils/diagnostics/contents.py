"""What a source holds, without being told whether it is a checkpoint or an adapter."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch_lm_utils.display import Summary, format_bytes, listing
from torch_lm_utils.errors import Error
from torch_lm_utils.lora import load_adapter
from torch_lm_utils.lora.formats import litert
from torch_lm_utils.lora.loading import describe_adapter
from torch_lm_utils.models.readers.gguf import read_gguf_config
from torch_lm_utils.runtime.exported import is_export
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import config_facts
from torch_lm_utils.storage import TensorMap, open_tensors
from torch_lm_utils.storage.formats.gguf_file import GgufFile
from torch_lm_utils.storage.patterns import Patterns, select
from torch_lm_utils.storage.sources.model_source import ModelSource
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.text.gguf.vocabulary import gguf_text_assets

# Such a file is taken for an adapter, unless it has the name or the neighbours of a checkpoint.
_ADAPTER_SUFFIXES = (".gguf", ".tflite", ".bin", ".pt", ".pth")
_METADATA_WIDTH = 80


def describe(
    source: StrPath,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    weight_dir: StrPath | None = None,
    **options: Any,
) -> list[Summary]:
    """An adapter's summary, or a checkpoint's tensors after its model if it has a config.

    `options` go to `load_adapter`, or to `TensorMap.filter`.
    """
    where: dict[str, Any] = {"revision": revision, "subfolder": subfolder}
    given = ModelSource(source, **where)
    if is_export(given):
        return [_model(lambda: load_model(source, **where)._summary())]
    files = Source(given.file.parent) if given.file and given.file.name == "config.json" else given
    contents = _checkpoint(given, files, weight_dir)
    if contents is None:
        return [load_adapter(source, **where, **options)._summary() if options else describe_adapter(files)]
    if unused := sorted(options.keys() - {"include", "exclude"}):
        raise ValueError(f"{files} is a checkpoint, and {unused[0]}= is only for an adapter.")
    if isinstance(contents, GgufFile):
        return [_model(lambda: _gguf_model(contents)), _gguf_contents(contents, **options)]

    listed = contents.filter(**options)._summary()
    metadata = {f"metadata {key}": value[:_METADATA_WIDTH] for key, value in contents.metadata.items()}
    listed = replace(listed, facts={**listed.facts, **metadata})
    if not files.find("config.json"):
        return [listed]
    return [_model(lambda: load_model(source, weight_dir=weight_dir, **where)._summary()), listed]


def _checkpoint(given: ModelSource, files: Source, weight_dir: StrPath | None) -> GgufFile | TensorMap | None:
    """None for an adapter."""
    is_peft_folder = given.file is None and given.choice is None and "adapter_config.json" in given.names()
    if not is_peft_folder and (file := given.gguf()):
        return None if file.fields.get("general.type") == "adapter" else file
    if _is_named_as_adapter(files):
        return None
    tensors = open_tensors(files, weight_dir=weight_dir)
    return None if any("lora_" in name or litert.is_name(name) for name in tensors) else tensors


def _is_named_as_adapter(files: Source) -> bool:
    names = [files.file.name] if files.file else files.names()
    if any(name.startswith("model.") and not name.endswith(_ADAPTER_SUFFIXES) for name in names):
        return False
    if "adapter_config.json" in names:
        return True
    is_checkpoint = any(
        name == "config.json" or name.endswith(".safetensors") or name.startswith("pytorch_model")
        for name in names
    )
    return not is_checkpoint and any(name.lower().endswith(_ADAPTER_SUFFIXES) for name in names)


def _model(summarize: Callable[[], Summary]) -> Summary:
    try:
        return summarize()
    except Error as error:
        return Summary("Model", {"cannot be loaded": error})


def _gguf_model(file: GgufFile) -> Summary:
    """From the header alone, as loading would repack every weight."""
    config = read_gguf_config(file)
    gguf_text_assets(file, config.fields)
    return Summary("Model", {"source": file.origin, **config_facts(config)})


def _gguf_contents(file: GgufFile, include: Patterns = None, exclude: Patterns = None) -> Summary:
    sizes: Counter[str] = Counter()
    rows = []
    for name in select(file.tensors, include, exclude):
        tensor = file.tensors[name]
        sizes[tensor.type] += tensor.data.nbytes
        rows.append((name, tensor.type, list(tensor.shape), format_bytes(tensor.data.nbytes)))
    facts = {
        "tensors": f"{len(rows):,}",
        "size": format_bytes(sizes.total()),
        "types": ", ".join(f"{kind} ({format_bytes(size)})" for kind, size in sizes.most_common()),
        **{f"metadata {key}": _shortened(value) for key, value in file.fields.items()},
    }
    return Summary("GGUF", facts, ("name", "type", "shape", "size"), rows)


def _shortened(value: object) -> str:
    if isinstance(value, list):
        return f"[{listing([_shortened(repr(item)) for item in value[:4]] + value[4:])}]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)[:_METADATA_WIDTH]
