"""What a source holds, without being told whether it is a checkpoint or an adapter."""

from dataclasses import replace
from typing import Any

from torch_lm_utils.display import Summary
from torch_lm_utils.errors import Error
from torch_lm_utils.lora import load_adapter
from torch_lm_utils.lora.formats import litert
from torch_lm_utils.lora.loading import describe_adapter
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.storage import open_tensors
from torch_lm_utils.storage.source import Source, StrPath

# The formats that only adapters are read from.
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
    files = Source(source, **where)
    if files.file and files.file.name == "config.json":
        files = Source(files.file.parent)
    tensors = None if _is_named_as_adapter(files) else open_tensors(files, weight_dir=weight_dir)
    if tensors is None or any("lora_" in name or litert.is_name(name) for name in tensors):
        return [load_adapter(source, **where, **options)._summary() if options else describe_adapter(files)]

    if unused := sorted(options.keys() - {"include", "exclude"}):
        raise ValueError(f"{files} is a checkpoint, and {unused[0]}= is only for an adapter.")
    listed = tensors.filter(**options)._summary()
    metadata = {f"metadata {key}": value[:_METADATA_WIDTH] for key, value in tensors.metadata.items()}
    listed = replace(listed, facts={**listed.facts, **metadata})
    if not files.find("config.json"):
        return [listed]
    try:
        return [load_model(source, weight_dir=weight_dir, **where)._summary(), listed]
    except Error as error:
        return [Summary("Model", {"cannot be loaded": error}), listed]


def _is_named_as_adapter(files: Source) -> bool:
    names = [files.file.name] if files.file else files.names()
    if any(name.startswith("model.") and not name.endswith(_ADAPTER_SUFFIXES) for name in names):
        return False
    if "adapter_config.json" in names:
        return True
    is_checkpoint = any(name == "config.json" or name.endswith(".safetensors") for name in names)
    return not is_checkpoint and any(name.lower().endswith(_ADAPTER_SUFFIXES) for name in names)
