"""Compare speed, accuracy, size and memory with llama.cpp and transformers, and judge each target.

Writes results.md and speed.png, and exits with status 1 if a target is missed. llama_cpp_peer.py says
how to install llama.cpp. Models are kept under ~/.cache, about 22 GB for all cells.
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import transformers

import torch_lm_utils as tlu
from benchmarks import (
    accuracy,
    adapted_throughput,
    batches,
    caches,
    calibration,
    drafts,
    evaluation,
    exports,
    extraction,
    gguf_models,
    litert_lm_files,
    llama_cpp_peer,
    modules,
    overheads,
    products,
    serving,
    sliding,
    throughput,
    training,
    widths,
)
from benchmarks.checkpoints import SMALL
from benchmarks.report import MISSED, draw_chart
from benchmarks.settings import FORMATS, Settings

CELLS = {
    "widths": widths.speed_against_accuracy,
    "types": products.packed_types,
    "formats": throughput.formats,
    "long": throughput.long_context,
    "cache": caches.int8_cache,
    "1b": throughput.large_model,
    "experts": throughput.experts,
    "hybrids": throughput.hybrids,
    "gguf": gguf_models.same_files,
    "start": gguf_models.first_tokens,
    "modules": modules.any_module,
    "drafts": drafts.speedups,
    "sampling": drafts.sampling_share,
    "adapter": adapted_throughput.adapter_cost,
    "batch": batches.growing_batches,
    "extract": extraction.extraction,
    "training": training.training_steps,
    "json": serving.schema_cost,
    "serve": serving.clients,
    "eval": evaluation.multiple_choice,
    "kl": accuracy.divergence,
    "size": accuracy.file_sizes,
    "calibration": calibration.calibration,
    "sliding": sliding.perplexity,
    "exports": exports.exports,
    "litert": litert_lm_files.litert_lm_files,
    "load": overheads.load_time,
    "memory": overheads.memory,
    "windows": overheads.window_memory,
    "threads": overheads.extra_threads,
    "python": overheads.python_share,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--repeats", type=int, default=5, help="rounds to take each median over (default 5)")
    parser.add_argument("--no-transformers", action="store_true", help="do not time transformers")
    parser.add_argument("--smoke", action="store_true", help="tiny lengths, only to see that the cells run")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results"
    )
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE" and not options.smoke:
        parser.error("OMP_WAIT_POLICY=PASSIVE slows llama.cpp's threads; unset it for a fair comparison")

    settings = Settings(
        tuple(FORMATS[f] for f in options.formats), options.repeats, not options.no_transformers
    )
    if options.smoke:
        settings = replace(
            settings, model=SMALL, repeats=1, prefill=32, decode=8, long_prompt=64, depth=64, prose=16
        )
    transformers.logging.disable_progress_bar()
    options.out.mkdir(parents=True, exist_ok=True)

    report = _preamble(settings)
    if options.smoke:
        report += "\nThis is a smoke run: its figures and verdicts mean nothing.\n"
    print(report)
    for cell in options.cells:
        for table in CELLS[cell](settings):
            print(table.markdown(), flush=True)
            report += "\n" + table.markdown()
            (options.out / "results.md").write_text(report, encoding="utf-8")
            if table.points:
                draw_chart(table, options.out / "speed.png")
    return int(MISSED in report and not options.smoke)


def _preamble(settings: Settings) -> str:
    return (
        f"```text\n{tlu.info()}\n{llama_cpp_peer.system_info()}\n"
        f"transformers {transformers.__version__}\n```\n\n"
        f"Times are medians of {settings.repeats} interleaved rounds, with the same threads for all engines. "
        "llama.cpp has the better of flash attention on and off, and is charged no Python time. "
        "transformers has the better of float32 and bfloat16.\n"
    )


if __name__ == "__main__":
    sys.exit(main())
