"""How far an export for LiteRT-LM is from its original, in that runtime's own engine.

The engine gives only the log-probability of each token of a text. Half the mean square of their errors is an
estimate of the KL divergence.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.diagnostics.difference import DECODED_TOKENS, ids_to_compare
from torch_lm_utils.diagnostics.exports import limits_for, load_original
from torch_lm_utils.display import Summarized, Summary
from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.export.description import DESCRIPTION
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.runtime.exported import checked_file, find_file
from torch_lm_utils.runtime.litert_lm_file import LITERT_LM, MODEL_FILE, start_ids
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

_SPARE_TOKENS = 4
"""For the start token, and because the parts of a text may have more tokens than the whole."""
_QUESTION = "Why is the sky blue?"


@dataclass(frozen=True, repr=False)
class EngineAgreement(Summarized):
    agrees: bool
    facts: Mapping[str, object]

    def _summary(self) -> Summary:
        return Summary(f"{'Agrees with' if self.agrees else 'DIFFERS from'} the original", self.facts)


def check_litert_lm(
    files: Source, source: StrPath | None, adapter: Adapter | None, text: str | None, max_kl: float | None
) -> EngineAgreement:
    """Against the original at `source`. `adapter` is the one that was built in, or else goes as a sidecar."""
    library = import_extra("litert_lm")
    description = Fields(read_json(find_file(files, DESCRIPTION)), DESCRIPTION)
    path = checked_file(find_file(files, MODEL_FILE), description.section("sizes"))
    original, swapped_in = load_original(files, source, adapter)
    session = original.session(adapter=adapter, cache_dtype=torch.float32)
    tokenizer = session.tokenizer
    ids = ids_to_compare(original, adapter, text)[len(start_ids(tokenizer)) :]
    ids = ids[: max(description.integer("cache_length") - _SPARE_TOKENS, 0)]
    if len(ids) < 2:
        raise ValueError("The text to compare on, and the export's cache, must hold a few tokens.")
    # The first split tries decoding, and the second a long prefill.
    splits = max(1, len(ids) // 8), max(1, len(ids) - DECODED_TOKENS)
    texts = [(tokenizer.decode(ids[:split]), tokenizer.decode(ids[split:])) for split in splits]

    library.set_min_log_severity(library.LogSeverity.ERROR)
    backend = library.Backend.CPU(thread_count=torch.get_num_threads())
    with TemporaryDirectory() as scratch:
        sidecar = None
        if swapped_in is not None:
            sidecar = library.LoraConfig(lora_path=str(Path(scratch, "adapter.tflite")))
            swapped_in.save(sidecar.lora_path, "litert", find_file(files, "config.json"))
        try:
            # Its disk cache would serve the weights of an earlier file of this name.
            with library.Engine(str(path), backend=backend, cache_dir=":nocache") as engine:
                errors = torch.cat([_errors(engine, sidecar, session, *pair) for pair in texts])
                same_chat = _has_same_chat(engine, tokenizer)
        except RuntimeError as error:
            raise FormatError(f"LiteRT-LM cannot run {path}: {error}") from error

    formats = str(description.values.get("weights"))
    kl, limit = float(errors.square().mean() / 2), limits_for(formats)[0] if max_kl is None else max_kl
    facts = {
        "export": files,
        "runtime": LITERT_LM,
        "original": original._name,
        "weights": formats,
        "scored tokens": f"{len(errors):,}",
        "estimated KL": f"{kl:.1e}, and the limit is {limit:.1e}",
        "max log-probability error": f"{float(errors.abs().max()):.1e}",
        "chat prompt": {True: "the same", False: "DIFFERS", None: "no template"}[same_chat],
    }
    return EngineAgreement(kl <= limit and same_chat is not False, facts)


def _errors(engine: Any, sidecar: Any, session: Session, prompt: str, target: str) -> Tensor:
    """Of the engine's log-probability for each token of `target`."""
    tokenizer = session.tokenizer
    prompt_ids, target_ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, target))
    if [engine.tokenize(prompt), engine.tokenize(target)] != [prompt_ids, target_ids]:
        raise FormatError("The export's tokenizer is not the original's. Is it an export of that model?")
    with engine.create_session(apply_prompt_template=False, lora_config=sidecar) as running:
        running.run_prefill([prompt])
        scores = running.run_text_scoring([target], store_token_lengths=True).token_scores[0]
    session.reset()
    session.feed(_start(engine) + prompt_ids)
    return torch.tensor(scores) - session.score(target_ids)


def _has_same_chat(engine: Any, tokenizer: Tokenizer) -> bool | None:
    try:
        expected = tokenizer.apply_chat_template([{"role": "user", "content": _QUESTION}])
    except Error:
        return None
    with engine.create_conversation() as conversation:
        prompt: list[int] = engine.tokenize(conversation.render_message_to_string(_QUESTION))
    return _start(engine) + prompt == expected


def _start(engine: Any) -> list[int]:
    """What the engine feeds before a session's first text."""
    return [] if engine.bos_token_id is None else [engine.bos_token_id]
