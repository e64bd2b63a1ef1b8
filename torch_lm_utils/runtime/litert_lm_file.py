"""`model.litertlm`: the graph, the tokenizer and the metadata that LiteRT-LM's stock runner needs."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch_lm_utils.errors import Error, UnsupportedError
from torch_lm_utils.export.litert.model import LiteRtPlan, sidecar_inputs, write_model
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora.formats.tflite import SCHEMA
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.text.templates.plain_template import plain_template
from torch_lm_utils.text.tokenizer.assets import TextAssets
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

LITERT_LM, MODEL_FILE = "litert-lm", "model.litertlm"
_PROTO = "litert_lm_builder.runtime.proto"
_STATE_TYPES = {"k": "TYPE_GLOBAL_KEY_CACHE", "v": "TYPE_GLOBAL_VALUE_CACHE", "c": "TYPE_LINEAR_ATTENTION"}
_POSITION_AXES = {"k": 2, "v": 3}
_SEAM = "\ufdd0"
"""A noncharacter that the tokenizer drops, so that it does not take the rest of a chat for a text's start."""


def check_exportable(assets: TextAssets) -> None:
    """Raise `UnsupportedError` if a package is missing, or something that the runner cannot do without."""
    import_extra(SCHEMA, extra="litert")
    import_extra("litert_lm_builder")
    if not assets.has_tokenizer:
        raise UnsupportedError(
            "LiteRT-LM takes text, and this model has no tokenizer.json. Add one to its folder."
        )
    if not assets.eos_token_ids:
        raise UnsupportedError(
            "LiteRT-LM needs a stop token. Add an eos_token_id to the model's config.json."
        )


def write_litert_lm(plan: LiteRtPlan, weights: Weights, assets: TextAssets, folder: Path) -> None:
    """Write the file, and add what a sidecar has to fit to the `config.json` that is in `folder`."""
    library = import_extra("litert_lm_builder")
    with TemporaryDirectory(dir=folder) as scratch:
        model, tokenizer, metadata, executor = (
            Path(scratch, name) for name in ("model.tflite", "tokenizer.json", "llm.pb", "executor.pb")
        )
        metadata.write_bytes(_llm_metadata(plan, assets).SerializeToString())
        tokenizer.write_text(_tokenizer_json(assets.tokenizer), encoding="utf-8")
        states = write_model(plan, weights, model)
        executor.write_bytes(_executor_metadata(plan, states).SerializeToString())
        builder = library.LitertLmFileBuilder().add_llm_metadata(str(metadata))
        builder.add_executor_metadata(str(executor)).add_hf_tokenizer(str(tokenizer))
        builder.add_tflite_model(str(model), library.TfLiteModelType.PREFILL_DECODE)
        with (folder / MODEL_FILE).open("wb") as file:
            builder.build(file)
    inputs = sidecar_inputs(weights) if plan.lora_rank else {}
    config = read_json(folder / "config.json") | {"lora_rank": plan.lora_rank, "lora_inputs": inputs}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _llm_metadata(plan: LiteRtPlan, assets: TextAssets) -> Any:
    metadata = import_extra(f"{_PROTO}.llm_metadata_pb2").LlmMetadata(max_num_tokens=plan.cache_length)
    metadata.llm_model_type.generic_model.SetInParent()
    for token in sorted(assets.eos_token_ids):
        metadata.stop_tokens.add().token_ids.ids.append(token)
    tokenizer, source = assets.tokenizer, ""
    start = start_ids(tokenizer)
    with suppress(Error):
        source = tokenizer._templates.written_text()
        if tokenizer.apply_chat_template([{"role": "user", "content": "a"}])[: len(start)] != start:
            start = []  # The runner would feed it before a chat too.
    if start:
        metadata.start_token.token_ids.ids.extend(start)
    stops = [tokenizer.decode([token]) for token in sorted(assets.eos_token_ids)]
    seam = _SEAM if _marks_first_word(tokenizer) else ""
    template = plain_template(tokenizer.render_chat, source, tokenizer.decode(start), stops, seam)
    metadata.jinja_prompt_template = template
    return metadata


def start_ids(tokenizer: Tokenizer) -> list[int]:
    """The token that the tokenizer puts before a text, if any."""
    first = tokenizer.encode("a")[:1]
    return [] if first == tokenizer.encode("a", add_special_tokens=False)[:1] else first


def _executor_metadata(plan: LiteRtPlan, states: list[str]) -> Any:
    metadata = import_extra(f"{_PROTO}.executor_metadata_pb2").ExecutorMetadata()
    executor = metadata.llm_executor_metadata
    kinds = {name: name.split("_")[2] for name in states}
    executor.max_history_size = 0 if "c" in kinds.values() else plan.capacity  # How far it may roll back.
    for name, kind in kinds.items():
        executor.state_buffers.add(
            prefill_input_name=name,
            prefill_output_name=name,
            decode_input_name=name,
            decode_output_name=name,
            type=_STATE_TYPES[kind],
            sequence_axis=_POSITION_AXES.get(kind),
        )
    return metadata


def _marks_first_word(tokenizer: Tokenizer) -> bool:
    """Whether it puts a space before a whole text, but not after a special token, as Llama 2's does."""
    return "prepend_scheme=first" in repr(tokenizer._backend.pre_tokenizer)


def _tokenizer_json(tokenizer: Tokenizer) -> str:
    fields = json.loads(tokenizer._backend.to_str())
    if _marks_first_word(tokenizer):
        drop_seam = {"type": "Split", "pattern": {"String": _SEAM}, "behavior": "Removed", "invert": False}
        fields["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [drop_seam, fields["pre_tokenizer"]]}
    return json.dumps(fields, ensure_ascii=False)
