"""`export.json`, which tells an app how to run a folder's programs. docs/export.md has a runner that uses it.

Its fields are:

    format, version   "torch_lm_utils.export" and 1
    runtime           "executorch", "onnx" or "litert-lm"
    token_batches     the numbers of tokens that a run can take
    cache_length      the longest sequence
    cache_capacity    the entries in each KV cache: `cache_length`, and room for padding after the last token
    chunk_starts      the first layer of each chunk
    programs          for each token batch, its programs in the order in which they run. Each has a `name`, a
                      `token_batch`, a `file`, a `data` file if its weights are apart, its `method` in a .pte
                      file, and the `name`, `shape` and `dtype` of each of its `inputs` and `outputs`
    masks             for each mask input, its sliding `window`, or null
    rotary            for each rotary input, the `frequencies` and `amplitude` of its cosines and sines
    query_scale       null, or how to make that input: 1 + beta * log(1 + position // period)
    lora_rank         the rank of the LoRA inputs, or null
    lora              for each LoRA input, its `module` and its `factor`: "a" is scale * A.T, [in, rank], and
                      "b" is B.T, [rank, out]. Pad a smaller rank with zeros
    eos_token_ids     the tokens that end a reply
    weights           the weights' formats, such as "int4 + int8"
    calibrated        whether they were quantised with calibration
    sizes             the size in bytes of each program and data file
    digests           hashes of the embedding and the head, to tell whether an adapter has changed them

LiteRT-LM reads only its own file. Its folder has `cache_length` and `lora_rank`, and no field on programs.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch_lm_utils.export.plan import MAX_TOKEN_BATCH, MAX_TOKEN_BATCHES, Plan
from torch_lm_utils.export.runtimes import RUNTIMES
from torch_lm_utils.export.runtimes.base import Location
from torch_lm_utils.export.signature import Signature, Spec
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.lora.update import MAX_RANK
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.storage.formats.json_file import check_version

DESCRIPTION = "export.json"
_FORMAT, _VERSION = "torch_lm_utils.export", 1
_FILE_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)


def heading(runtime: str, cache_length: int, lora_rank: int | None) -> dict[str, Any]:
    """The first fields for any runtime."""
    fields = {"runtime": runtime, "cache_length": cache_length, "lora_rank": lora_rank}
    return {"format": _FORMAT, "version": _VERSION, **fields}


def describe(plan: Plan, stages: Sequence[Stage], locations: Mapping[str, Location]) -> dict[str, Any]:
    """The fields that describe the programs. `locations` is keyed by their names."""
    signature = next(stage.signature for stage in stages if stage.signature)
    lora = [factor for stage in stages for factor in stage.lora]
    return {
        **heading(plan.runtime.name, plan.cache_length, plan.lora_rank),
        "token_batches": plan.token_batches,
        "cache_capacity": plan.capacity,
        "chunk_starts": [layers.start for layers in plan.chunks],
        **_position_inputs(signature),
        "lora": {spec.name: {"module": path, "factor": side} for spec, path, side in lora},
        "programs": [_program_fields(stage) | locations[stage.program_name]._asdict() for stage in stages],
    }


def read_plan(description: Fields, config: DecoderConfig) -> Plan:
    """Raises `FormatError` for a wrong field, and `MissingExtraError` if the runtime is not installed."""
    if description.values.get("format") != _FORMAT:
        raise description.invalid("format", repr(_FORMAT))
    check_version(description.values.get("version"), _VERSION, description.origin)
    batches, starts = description.integers("token_batches"), description.integers("chunk_starts")
    are_different = 0 < len(set(batches)) == len(batches) <= MAX_TOKEN_BATCHES
    if not are_different or not all(0 < size <= MAX_TOKEN_BATCH for size in batches):
        raise description.invalid("token_batches", f"different numbers from 1 to {MAX_TOKEN_BATCH:,}")
    chunks = tuple(map(range, starts, [*starts[1:], config.num_hidden_layers]))
    if starts[:1] != [0] or not all(chunks):
        raise description.invalid("chunk_starts", "the first layer of each chunk, rising from 0")
    rank = description.integer("lora_rank", high=MAX_RANK) if description.has("lora_rank") else None
    length = description.integer("cache_length", high=config.max_length)
    return Plan(RUNTIMES[description.choice("runtime", RUNTIMES)](), tuple(batches), length, chunks, rank)


def read_locations(description: Fields, stages: Sequence[Stage]) -> dict[str, Location]:
    """Where each program is, by name. Raises `FormatError` if its inputs or outputs are not its stage's."""
    entries = description.entries("programs", len(stages), "stage and token batch")
    locations = {}
    for stage, program in zip(stages, (fields.section(name) for fields, name in entries), strict=True):
        location = Location._make(map(program.values.get, Location._fields))
        for name, value in location._asdict().items():
            is_needed = value is not None or name == "file"
            if is_needed and not (isinstance(value, str) and _FILE_NAME.fullmatch(value)):
                raise program.invalid(name, "a plain name, for something inside the folder")
        for name, value in _program_fields(stage).items():
            if program.values.get(name) != value:
                raise program.invalid(name, "what config.json and the other fields imply")
        locations[stage.program_name] = location
    return locations


def _position_inputs(signature: Signature) -> dict[str, Any]:
    """How to make the inputs that depend only on where the tokens are."""
    tables = {names[0]: signature.tables[rope] for rope, names in signature.rotaries.items()}
    return {
        "masks": {name: {"window": window} for window, name in signature.masks.items()},
        "rotary": {
            name: {"frequencies": table.frequencies.tolist(), "amplitude": table.amplitude}
            for name, table in tables.items()
        },
        "query_scale": signature.query_growth and signature.query_growth._asdict(),
    }


def _program_fields(stage: Stage) -> dict[str, Any]:
    def listed(specs: Sequence[Spec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "shape": list(shape), "dtype": str(dtype).removeprefix("torch.")}
            for name, shape, dtype in specs
        ]

    inputs, outputs = listed(stage.all_inputs), listed(stage.outputs)
    return {"name": stage.name, "token_batch": stage.token_batch, "inputs": inputs, "outputs": outputs}
