"""The tokenizer files of a sum of two adapters."""

import json
from collections.abc import Mapping

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.storage.formats.text_file import TextFile

_TRAINING_ONLY = {"padding", "padding_side", "pad_token", "pad_token_id", "truncation", "truncation_side"}
_TRAINING_ONLY |= {"max_length", "model_max_length", "name_or_path", "is_local", "transformers_version"}
"""Fields in which two runs on one tokenizer may differ, to no effect on the ids of a text."""


def joined_tokenizer(first: Mapping[str, bytes], second: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """Files that say all that either set does, or `AdapterError` where the two disagree."""
    if not first or not second or first == second:
        return first or second
    ours, theirs = _settings(first), _settings(second)
    if conflicts := [name for name in ours if name in theirs and ours[name] != theirs[name]]:
        raise AdapterError(
            f"The adapters cannot be added: their tokenizers differ in {listing(conflicts)}. Choose one by "
            "dropping the other's, with dataclasses.replace(adapter, tokenizer_files={})."
        )
    files = {**second, **first}
    for name in first.keys() & second.keys():
        if name.endswith(".json") and first[name] != second[name]:
            fields = _fields(name, second[name]) | _fields(name, first[name])
            files[name] = json.dumps(fields, indent=2).encode()
    return files


def _settings(files: Mapping[str, bytes]) -> dict[str, object]:
    """What the files say, by names that do not depend on which file holds the chat template."""
    settings: dict[str, object] = {}
    for name, content in files.items():
        if name in ("added_tokens.json", "vocab.json"):  # Two tokens with one id would have different keys.
            settings[name] = _fields(name, content)
        elif name.endswith(".json"):
            fields = _fields(name, content)
            if template := fields.pop("chat_template", None):
                settings.setdefault("the chat template", template)
            settings |= {f"{key} of {name}": fields[key] for key in fields if key not in _TRAINING_ONLY}
        elif name == "chat_template.jinja":
            settings["the chat template"] = TextFile(content, name).text()
        else:
            settings[name] = content
    return settings


def _fields(name: str, content: bytes) -> dict[str, object]:
    return TextFile(content, f"the adapter's {name}").json()
