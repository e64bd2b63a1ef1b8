"""Our files for LiteRT-LM beside that of Google's converter, litert-torch, which `make bench` installs."""

import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torch_lm_utils as tlu
from benchmarks.accuracy import mean_kl
from benchmarks.checkpoints import CACHE, SMALL, cache_key, checkpoint, prose_ids
from benchmarks.engines import Transformers, interleaved_medians
from benchmarks.executorch_peer import CACHE_LENGTH, TOKEN_BATCH
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings

_CONVERTER = Path(__file__).parents[1] / "build/litert-torch/bin/python"
_REQUIREMENTS = Path(__file__).with_name("litert_torch.txt")
# Its int4 with a scale for every 32 weights, as ours has. It takes in the embedding and the head too.
_RECIPE = (
    "--quantization_recipe dynamic_wi4b32_afp32 "
    f"--prefill_lengths [{TOKEN_BATCH}] --cache_length {CACHE_LENGTH}"
)
_PEER, _CALIBRATED = "litert-torch's", "ours, calibrated"
_CALIBRATIONS = {"ours": None, _CALIBRATED: "auto"}
_FILE = "model.litertlm"


def litert_lm_files(settings: Settings) -> Iterator[Table]:
    """Speed, KL and size in int4."""
    folder = checkpoint(SMALL)
    files = {_PEER: converted(folder)}
    shape = {"token_batches": (TOKEN_BATCH, 1), "cache_length": CACHE_LENGTH}
    with tempfile.TemporaryDirectory() as scratch:
        for name, calibration in _CALIBRATIONS.items():
            out = Path(scratch, name)
            tlu.load_model(folder).export(
                out, runtime="litert-lm", quantize="int4", calibration=calibration, **shape
            )
            files[name] = out / _FILE
        yield comparison(files, speeds(files, settings), divergences(files, settings), settings)


def converted(folder: Path) -> Path:
    """Google's file for the checkpoint, which is made once."""
    path = CACHE / f"{cache_key(folder, _REQUIREMENTS.read_text() + _RECIPE)}.litertlm"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            command = [_CONVERTER, "-m", "litert_torch.generative.export_hf", *_RECIPE.split()]
            subprocess.run([*command, "--model", folder, "--output_dir", scratch], check=True)
            Path(scratch, _FILE).rename(path)
    return path


def speeds(files: Mapping[str, Path], settings: Settings) -> dict[str, dict[str, float]]:
    """Tokens/s, as LiteRT-LM's own benchmark gives them."""
    import litert_lm

    def trial(benchmark: Any) -> dict[str, float]:
        result = benchmark.run()
        return {
            "prefill": result.last_prefill_tokens_per_second,
            "decode": result.last_decode_tokens_per_second,
        }

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    backend = litert_lm.Backend.CPU(thread_count=torch.get_num_threads())
    with ExitStack() as stack:
        trials = {}
        for name, path in files.items():
            benchmark = litert_lm.Benchmark(
                str(path), backend, settings.prefill, settings.decode, cache_dir=":nocache"
            )
            stack.enter_context(benchmark).run()  # Loads the weights.
            trials[name] = partial(trial, benchmark)
        return interleaved_medians(trials, settings.repeats)


def divergences(files: Mapping[str, Path], settings: Settings) -> dict[str, float]:
    ids = prose_ids(settings.prefill + settings.decode, SMALL)
    reference = Transformers(checkpoint(SMALL), torch.float32).feed(ids, all_logits=True)
    return {name: mean_kl(reference, _logits(path, ids)) for name, path in files.items()}


def comparison(
    files: Mapping[str, Path],
    rates: Mapping[str, Mapping[str, float]],
    kl: Mapping[str, float],
    settings: Settings,
) -> Table:
    table = Table(
        "LiteRT-LM",
        f"{SMALL} in int4, with a cache of {CACHE_LENGTH:,}. Tokens/s for a prompt of {settings.prefill} and "
        f"{settings.decode} tokens after it. Mean KL against float32 over as many tokens.",
    )
    for name, path in files.items():
        ratios = {phase: rate / rates[_PEER][phase] for phase, rate in rates[name].items()}
        row = {"file": name} | {
            phase: f"{rates[name][phase]:,.0f} ({ratios[phase]:.2f}x)" for phase in ratios
        }
        row |= {"KL": f"{kl[name]:.3f}", "MB": f"{path.stat().st_size / 1e6:.0f}"}
        is_as_fast = min(ratios.values()) >= 1
        if name == _CALIBRATED:
            row |= verdict("as fast, with half its KL", is_as_fast and kl[name] <= kl[_PEER] / 2)
        elif name != _PEER:
            row |= verdict("as fast", is_as_fast)
        table.rows.append(row)
    return table


def _logits(path: Path, ids: list[int]) -> torch.Tensor:
    """The engine shows no logits, so LiteRT's interpreter runs the file's `decode` signature."""
    from ai_edge_litert.interpreter import Interpreter

    content = path.read_bytes()
    model = content[content.index(b"TFL3") - 4 :]  # A flatbuffer has its identifier at byte 4.
    decode = Interpreter(model_content=model, num_threads=torch.get_num_threads()).get_signature_runner(
        "decode"
    )
    inputs = {
        name: np.zeros(spec["shape"], spec["dtype"]) for name, spec in decode.get_input_details().items()
    }
    logits = []
    for position, token in enumerate(ids):
        inputs["tokens"][:], inputs["input_pos"][:] = token, position
        if "mask" in inputs:
            inputs["mask"][:] = np.where(np.arange(CACHE_LENGTH) <= position, 0, -np.inf)
        inputs |= decode(**inputs)
        logits.append(torch.from_numpy(inputs.pop("logits")).flatten())
    return torch.stack(logits)
