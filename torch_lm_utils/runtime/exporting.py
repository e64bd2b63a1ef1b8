"""From a model's weights to a folder with all that an app needs to run it."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.decoder.binding import check_requantized, fold
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.description import DESCRIPTION, describe, heading
from torch_lm_utils.export.litert.lowering import LiteRtPacked
from torch_lm_utils.export.litert.model import LiteRtPlan
from torch_lm_utils.export.plan import MAX_TOKEN_BATCH, MAX_TOKEN_BATCHES, Plan, cut
from torch_lm_utils.export.runtimes import PROGRAM_SUFFIXES, RUNTIMES
from torch_lm_utils.export.signature import refuse_experts
from torch_lm_utils.export.writing import write_programs
from torch_lm_utils.lora.update import MAX_RANK
from torch_lm_utils.models.config.fields import MAX_LENGTH
from torch_lm_utils.models.weights import EMBEDDING, HEAD, TABLES, Weights, layout_for
from torch_lm_utils.quant.layout import INT4, INT5, INT6, INT8, PLAIN_LAYOUTS, Layout
from torch_lm_utils.quant.matrix import Matrix, to_float32
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.quantizer import quantize
from torch_lm_utils.runtime.calibration import Calibration, Widths, calibrated
from torch_lm_utils.runtime.litert_lm_file import LITERT_LM, check_exportable, write_litert_lm
from torch_lm_utils.runtime.origin import ORIGIN, write_origin
from torch_lm_utils.runtime.saving import model_parts, write_side_files
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.hashing import tensor_digest
from torch_lm_utils.storage.overwriting import FolderKind, Target
from torch_lm_utils.storage.sources.tokenizer_files import TOKENIZER_FILES
from torch_lm_utils.storage.system.staging import file_names
from torch_lm_utils.text.tokenizer.assets import TextAssets

_CPU = torch.device("cpu")


def _exported_files(folder: Path) -> list[str]:
    """The files of our export in `folder`. An older `export.json` lists only the programs."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        description = read_json(folder / DESCRIPTION)
        side_files = description.get("files", ["config.json", *TOKENIZER_FILES])
        return [DESCRIPTION, ORIGIN, *map(str, side_files), *map(str, description["sizes"])]
    return []


EXPORT_FOLDER = FolderKind(model_parts, _exported_files)


def make_plan(
    weights: Weights,
    runtime: str,
    kind: str | None,
    token_batches: Iterable[int],
    cache_length: int,
    chunks: int,
    lora_rank: int | None,
) -> Plan | LiteRtPlan:
    """From the arguments of `Model.export`. All that can be refused quickly is refused here."""
    config = weights.config
    names = [LITERT_LM, *RUNTIMES]
    if runtime not in names:
        raise ValueError(f"runtime must be one of {', '.join(map(repr, names))}, not {runtime!r}.")
    width = kind or weights.formats()[0]
    if PLAIN_LAYOUTS.get(width) not in (None, INT8, INT4):
        raise UnsupportedError(
            f"{runtime} has no {width}. Export the float checkpoint with quantize='int8' or quantize='int4'."
        )
    if not isinstance(token_batches, Iterable):
        raise TypeError(f"token_batches must be a list, such as (128, 1), not {token_batches!r}.")
    batches = {count_of("a token batch", size, 1, MAX_TOKEN_BATCH) for size in token_batches}
    count_of("The number of token batches", len(batches), 1, MAX_TOKEN_BATCHES)
    length = min(count_of("cache_length", cache_length, 1, MAX_LENGTH), config.max_length)
    layers = cut(config, count_of("chunks", chunks, 1, config.num_hidden_layers))
    rank = None if lora_rank is None else count_of("lora_rank", lora_rank, 1, MAX_RANK)
    refuse_experts(config, range(config.num_hidden_layers))
    if runtime == LITERT_LM:
        if len(layers) > 1:
            raise UnsupportedError("LiteRT-LM runs the whole model as one graph. Leave chunks out.")
        return LiteRtPlan.of(batches, length, rank)
    plan = Plan(RUNTIMES[runtime](), tuple(sorted(batches, reverse=True)), length, layers, rank)
    plan.runtime.check_exporter()
    return plan


def export_model(
    plan: Plan | LiteRtPlan,
    bound: Weights,
    assets: TextAssets,
    target: Target,
    kind: str | None,
    calibration: Calibration,
    origin: Mapping[str, Any],
) -> None:
    """Merge any adapter, quantise to `kind`, and write the programs and their side files in one step."""
    if isinstance(plan, LiteRtPlan):
        check_exportable(assets)
    packed = LiteRtPacked if isinstance(plan, LiteRtPlan) else plan.runtime.packed
    weights = (fold(bound) if bound.unadapted else bound).to(_CPU)
    with target.folder(EXPORT_FOLDER) as staging:
        write_side_files(weights, assets, staging)
        side_files = file_names(staging)
        exported = _exportable(weights, assets, kind, calibration, packed.int4)
        check_requantized(bound, exported)
        if isinstance(plan, LiteRtPlan):
            write_litert_lm(plan, exported, assets, staging)
            description = heading(LITERT_LM, plan.cache_length, plan.lora_rank)
        else:
            description = _write_programs(plan, exported, staging) | {"digests": _digests(plan, weights)}
        programs = sorted(path for path in staging.iterdir() if path.suffix in PROGRAM_SUFFIXES)
        description |= {
            "eos_token_ids": sorted(assets.eos_token_ids),
            "weights": _formats(exported),
            "calibrated": exported.is_calibrated,
            "files": side_files,
            "sizes": {path.name: path.stat().st_size for path in programs},
        }
        (staging / DESCRIPTION).write_text(json.dumps(description, indent=1), encoding="utf-8")
        write_origin(origin, staging)


def _write_programs(plan: Plan, weights: Weights, folder: Path) -> dict[str, Any]:
    stages = plan.stages(weights)
    return describe(plan, stages, write_programs(plan.runtime, stages, weights, folder))


def _digests(plan: Plan, weights: Weights) -> dict[str, str]:
    """PEFT saves copies of these matrices beside their LoRA, which have to be told from changed ones."""
    paths = (EMBEDDING, HEAD) if plan.lora_rank else ()
    return {path: matrix_digest(weights.linears[path].weight) for path in paths}


def matrix_digest(matrix: Matrix) -> str:
    """The same for the same values, however they are stored."""
    return tensor_digest(to_float32(matrix))


def _formats(weights: Weights) -> str:
    """What the programs hold, the commonest first. Whatever its file called it, Q4_0 is int4 here."""
    matrices = (linear.weight for linear in weights.linears.values())
    counts = Counter(
        f"int{matrix.layout.bits}" if isinstance(matrix, Quantized) else "float32" for matrix in matrices
    )
    return " + ".join(name for name, _ in counts.most_common())


def _exportable(
    weights: Weights, assets: TextAssets, kind: str | None, calibration: Calibration, int4: Layout
) -> Weights:
    """With only floats, int8 and int4. If anything is quantised, the tables and the head are int8."""

    def layout(path: str) -> Layout | None:
        matrix = weights.linears[path].weight
        return matrix.layout if isinstance(matrix, Quantized) else None

    def is_kept(path: str) -> bool:
        if isinstance(weights.linears[path].weight, Tensor):
            return True
        if path in (*TABLES, HEAD):
            return layout(path) == INT8
        return layout(path) == INT4 or (layout(path) == INT8 and kind != "int4")

    # Calibrated int4 has some matrices in 5 and 6 bits, which int8 holds almost as they are.
    is_calibrated_int4 = weights.is_calibrated and INT4.name in weights.formats()
    widened = [path for path in weights.linears if is_calibrated_int4 and layout(path) in (INT5, INT6)]
    if not calibration:
        others = filterfalse(is_kept, weights.linears)
        weights = weights.with_matrices({path: to_float32(weights.linears[path].weight) for path in others})
    paths = TABLES if weights.is_tied else (*TABLES, HEAD)
    ends = {path: weights.linears[path].weight for path in (*paths, *widened) if path in weights.linears}
    wanted = int4 if kind == "int4" else layout_for(kind)
    if wanted and calibration:
        weights = calibrated(weights, assets, Widths(wanted, INT8, wanted, wanted, INT8), calibration)
    else:
        weights = weights.quantized(wanted, mixed=True)
    jobs = {
        path: (matrix, INT8)
        for path, matrix in ends.items()
        if isinstance(matrix, Tensor) and layout(path) != INT8
    }
    return weights.with_matrices(quantize(jobs)) if weights.is_quantized else weights
