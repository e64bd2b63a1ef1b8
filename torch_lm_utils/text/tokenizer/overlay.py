"""Laying an adapter's tokenizer files over its base model's."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.storage.sources.tokenizer_files import SLOW_VOCABULARY_FILES, TEMPLATE_FOLDER
from torch_lm_utils.text.tokenizer.fast_tokenizer import add_tokens, read_backend, read_config, token_text

_FAST, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_DEFAULT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_TOKEN_FILES = (_CONFIG, "special_tokens_map.json", "added_tokens.json", *SLOW_VOCABULARY_FILES)
# A SentencePiece model starts with a record for each token: its length, its text and its score.
_PIECE = re.compile(rb"\n.\n.(.+?)\x15.{4}(?:\x18.)?(?=[\n\x12])", re.DOTALL)


def overlay(base: Mapping[str, TextFile], adapter: Mapping[str, TextFile]) -> dict[str, TextFile]:
    """The tokenizer files of a model that has the adapter. Saved in a folder, they give the same tokenizer.

    What happens depends on the adapter's files:

    - `tokenizer.json` and `tokenizer_config.json` together replace the model's tokenizer and templates.
    - A chat template replaces all the model's. One in `TEMPLATE_FOLDER` replaces only the one of its name.
    - The tokens and settings in `tokenizer_config.json`, `special_tokens_map.json` or `added_tokens.json`,
      such as a new EOS, go on top of the model's.
    - A slow tokenizer's `vocab.json`, `merges.txt` or `tokenizer.model` is refused unless it is the model's.
    """
    if _FAST in adapter and _CONFIG in adapter:
        return {name: base[name] for name in base if name == "generation_config.json"} | {**adapter}
    files, config, changes = dict(base), read_config(base), read_config(adapter)
    if changes.get("chat_template") or adapter.keys() & _DEFAULT_TEMPLATES:
        # None of the model's templates may stay, because some would take precedence over the adapter's.
        config.pop("chat_template", None)
        files = {n: f for n, f in files.items() if not n.startswith((*_DEFAULT_TEMPLATES, TEMPLATE_FOLDER))}
    else:
        changes.pop("chat_template", None)
    files |= adapter
    # tokenizer_config.json cannot hold the dicts of special_tokens_map.json.
    config = {name: token_text(value) for name, value in (config | changes).items()}
    if _FAST in files and adapter.keys() & _TOKEN_FILES:
        backend = read_backend(files[_FAST])
        add_tokens(backend, base)
        add_tokens(backend, adapter)
        if _FAST not in adapter:
            _refuse_other_vocabulary(backend, adapter)
            _follow_add_bos(backend, changes.get("add_bos_token"), config.get("bos_token"))
        added = backend.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {i: token.__getstate__() for i, token in added.items()}
        files[_FAST] = TextFile(backend.to_str().encode(), files[_FAST].origin)
    origin = files[_CONFIG].origin if _CONFIG in files else _CONFIG
    return files | {_CONFIG: TextFile(json.dumps(config, indent=2).encode(), origin)}


def _refuse_other_vocabulary(backend: Any, adapter: Mapping[str, TextFile]) -> None:
    for name in filter(adapter.get, SLOW_VOCABULARY_FILES):
        if not _is_same_vocabulary(backend, name, adapter[name]):
            raise AdapterError(
                f"The vocabulary in {adapter[name].origin} differs from the model's. To use the adapter's, "
                "write a tokenizer.json into its folder with AutoTokenizer.save_pretrained."
            )


def _is_same_vocabulary(backend: Any, name: str, file: TextFile) -> bool:
    if name == "merges.txt":
        merges = [line.split(" ") for line in file.text().splitlines() if not line.startswith("#version")]
        return merges == list(json.loads(backend.to_str())["model"].get("merges", []))
    if name == "vocab.json":
        vocabulary = file.json()
    else:
        vocabulary = {
            piece.decode(errors="replace"): i for i, piece in enumerate(_PIECE.findall(file.content))
        }
    # An added token may be in the one vocabulary and not in the other, or be spelt in another way.
    added = backend.get_added_tokens_decoder()
    return all(i in added for _, i in backend.get_vocab().items() ^ vocabulary.items())


def _follow_add_bos(backend: Any, add_bos: object, bos: object) -> None:
    """A slow tokenizer has `add_bos_token` in its config, where a fast one has a post-processor."""
    from tokenizers.processors import TemplateProcessing

    if add_bos is False:
        backend.post_processor = TemplateProcessing("$A")
    elif add_bos and bos and isinstance(bos, str):
        token = {"id": "bos", "ids": [backend.token_to_id(bos)], "tokens": [bos]}
        backend.post_processor = TemplateProcessing("bos $A", special_tokens=[token])
