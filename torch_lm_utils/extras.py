"""The packages that only some features need."""

from importlib import import_module
from typing import Any

from torch_lm_utils.errors import UnsupportedError

_EXTRA_OF = {
    "ai_edge_litert": "tflite",
    "flatbuffers": "tflite",
    "litert_lm": "litert",
    "litert_lm_builder": "litert",
    "llguidance": "json",
    "lm_eval": "eval",
    "matplotlib": "plot",
    "onnx_ir": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "peft": "check",
    "PIL": "vision",
    "pydantic": "serve",
    "starlette": "serve",
    "torchao": "executorch",
    "transformers": "check",
    "uvicorn": "serve",
}


class MissingExtraError(UnsupportedError, ImportError):
    """An optional package is not installed."""


def import_extra(name: str, *, extra: str | None = None) -> Any:
    """The package `name`, or an error that gives the command to install `extra`, by default its usual one."""
    try:
        return import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        extra = extra or _EXTRA_OF.get(package, package)
        command = f'pip install ".[{extra}]" in your clone, or pip install "YOUR.whl[{extra}]"'
        if extra == "executorch":
            command += " (it is built for torch 2.13, and pip replaces an older torch with a newer one)"
        raise MissingExtraError(
            f"This needs {package}, which an extra of torch_lm_utils installs. Run {command}."
        ) from error
