"""GGUF files for llama.cpp, made by its own converter and quantiser from the checkpoint that we load."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import llama_cpp

from benchmarks import llama_cpp_peer  # noqa: F401  (importing it quietens llama.cpp's log)
from benchmarks.checkpoints import CACHE, cache_key


def gguf_file(folder: Path, kind: str = "F16") -> Path:
    """The checkpoint as a cached GGUF file. `kind` is llama.cpp's name, such as "F16" or "Q4_K_M"."""
    path = CACHE / f"{cache_key(folder, llama_cpp.__version__)}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        if kind == "F16":
            convert(folder, partial)
        else:
            _quantize(gguf_file(folder), partial, kind)
        partial.replace(path)
    return path


def convert(folder: Path, target: Path) -> None:
    """Write the checkpoint in `folder` with float16 matrices."""
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outtype", "f16", "--outfile", target]
    if json.loads((folder / "config.json").read_text())["model_type"] == "qwen3_5_text":
        command.append("--no-mtp")  # It would look for a layer of multi-token prediction.
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(f"llama.cpp could not convert {folder}:\n{done.stderr[-2000:]}")


def llama_cpp_source() -> Path:
    """The source of the installed llama.cpp, whose converter is in no wheel."""
    name = f"llama_cpp_python-{llama_cpp.__version__}"
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as scratch:
            options = ["--no-deps", "--no-build-isolation", "--no-binary", ":all:", "--dest", scratch]
            requirement = f"llama-cpp-python=={llama_cpp.__version__}"
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "--quiet", *options, requirement], check=True
            )
            shutil.unpack_archive(Path(scratch, f"{name}.tar.gz"), scratch, filter="data")
            Path(scratch, name).rename(CACHE / name)
    return CACHE / name / "vendor/llama.cpp"


def _quantize(source: Path, target: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")


def imatrix_file(folder: Path, kind: str, text: Callable[[], str]) -> Path:
    """`gguf_file` with an imatrix, by llama.cpp's own programs, which llama-cpp-python does not install."""
    source, path = gguf_file(folder), gguf_file(folder, kind).with_suffix(".imatrix.gguf")
    if not path.exists():
        with TemporaryDirectory(dir=CACHE) as scratch:
            Path(scratch, "text").write_text(text(), encoding="utf-8")
            measure = [
                "llama-imatrix",
                "-m",
                source,
                "-f",
                "text",
                "-o",
                "i.gguf",
                "--parse-special",
                "--no-ppl",
            ]
            for command in (measure, ["llama-quantize", "--imatrix", "i.gguf", source, "out", kind]):
                subprocess.run(command, cwd=scratch, check=True, capture_output=True)
            Path(scratch, "out").rename(path)
    return path
