"""What a GGUF file says about text, as the files that a Hugging Face folder would have."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch_lm_utils.storage.formats.gguf_file import GgufFile
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.storage.sources.tokenizer_files import TEMPLATE_FOLDER
from torch_lm_utils.text.gguf.keys import Keys
from torch_lm_utils.text.gguf.tokenizer import GgufTokenizer
from torch_lm_utils.text.tokenizer.assets import TextAssets
from torch_lm_utils.text.tokenizer.fast_tokenizer import DescribedTokenizer

_SHORT_NAMES = {"unknown": "unk", "padding": "pad"}
# Each key under `general.sampling`, with its name in generation_config.json and its type.
_SAMPLING: dict[str, tuple[str, type]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
    "penalty_last_n": ("penalty_last_n", int),
    "mirostat": ("mirostat", int),
    "xtc_probability": ("xtc_probability", float),
}


def gguf_text_assets(file: GgufFile, config_fields: Mapping[str, Any]) -> TextAssets:
    """The tokenizer, end tokens, chat templates and sampling defaults of `file`.

    `config_fields` are those of the model's config. A file with no vocabulary gives no tokenizer.

    Raises:
        FormatError: A key has the wrong type, length or range. Merges and scores are checked on first use.
        UnsupportedError: The kind of tokenizer, or one of its steps, is not known.
    """
    keys, origin = Keys(file, "tokenizer.ggml."), file.origin
    generation = _sampling(Keys(file, "general.sampling."))
    if not keys.values.keys() & {"model", "tokens"} or keys.get("model", str) in ("none", "no_vocab"):
        return TextAssets(config_fields, {"generation_config.json": _json_file(generation, origin)})

    # Phi-3 is also published as a llama model, which only its name gives away.
    is_phi3 = re.search("(?i)phi-?3", Keys(file, "general.").get("name", str, ""))
    tokenizer = GgufTokenizer(keys, "phi3" if is_phi3 else config_fields["model_type"])
    tokens = tokenizer.tokens
    named = {_SHORT_NAMES.get(name, name): i for name, i in tokens.named.items() if i in tokens.whole}
    config = {f"{name}_token": tokens.texts[i] for name, i in named.items()}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # This class takes tokenizer.json as it is.
    generation |= {"bos_token_id": tokens.named.get("bos"), "eos_token_id": tokens.ends or None}
    if "suppress_tokens" in keys.values:
        generation["suppress_tokens"] = keys.array("suppress_tokens", int)
    files = {
        "tokenizer.json": DescribedTokenizer(tokenizer.fields(), tokenizer.bpe, origin),
        "tokenizer_config.json": _json_file(config, origin),
        "generation_config.json": _json_file(generation, origin),
        **_templates(Keys(file, "tokenizer.")),
    }
    return TextAssets(config_fields, files)


def _sampling(keys: Keys) -> dict[str, Any]:
    """Fields of generation_config.json. A file has no `do_sample`, so any setting for sampling means that."""
    fields: dict[str, Any] = {}
    for key, (name, kind) in _SAMPLING.items():
        if key in keys.values:
            value: Any = keys.get(key, kind)
            fields[name] = float(f"{value:.7g}") if kind is float else value  # The digits of a float32.
    if fields.get("top_k", 0) < 0:
        fields["top_k"] = 0
    if fields.get("temperature", 1) <= 0:
        del fields["temperature"]
    elif fields.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        fields["do_sample"] = True
    return fields


def _templates(keys: Keys) -> dict[str, TextFile]:
    paths = {"chat_template": "chat_template.jinja"}
    for key in keys.values:
        if key.startswith("chat_template."):
            name = key.removeprefix("chat_template.")
            if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
                raise keys.fault(key, "must end in a name of letters, digits and underscores")
            paths[key] = f"{TEMPLATE_FOLDER}/{name}.jinja"
    sources = {path: keys.get(key, str, "") for key, path in paths.items()}
    return {path: TextFile(source.encode(), keys.origin) for path, source in sources.items() if source}


def _json_file(fields: Mapping[str, Any], origin: str) -> TextFile:
    return TextFile(json.dumps(fields, indent=2).encode(), origin)
