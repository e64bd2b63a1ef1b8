"""Map a Hugging Face checkpoint, put any LoRA adapter on it, and decode it on native kernels."""

from importlib import import_module
from typing import Any

_HOMES = {
    "errors": "Error FormatError UnsupportedError AdapterError ContextOverflowError",
    "storage": "map_region open_tensors TensorMap save_tensors",
    "lora": "load_adapter Adapter is_lora_input_name attach merge",
    "decoder.rotary": "RotaryTable",
    "decoder.mask": "MaskBuilder",
    "decoder.chunk": "DecoderChunk",
    "runtime.media": "VisionData AudioData combine_vision combine_audio",
    "runtime.model": "Model",
    "runtime.loading": "load_model",
    "runtime.session": "Session",
    "runtime.generation": "Generation",
    "runtime.info": "info",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{home}"), name)
    if name in ("ops", "external", "plot"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(name)
