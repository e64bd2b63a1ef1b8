"""A session as a safetensors file. Its structure is checked on reading, and its values have no checksum.

The metadata of version 4 has `torch_lm_utils.session`, which is the version, and `state`, a JSON object:

    model, adapter  SHA-256 of their weights, or null for no adapter
    token_batch, chunks, max_length, slide, keep_first, cache_dtype  as in `Model.session`
    keeps_system_prompt  whether a chat may raise `keep_first`; false if it is missing
    kept            how many tokens were fed under earlier adapters
    chat_end        how many of the tokens are the conversation's
    turns           each `[message, end, start, markers]`. `end` and `start` are token positions, with a
                    `start` for generated replies. `markers` are the ids that it may spell, or null for all.
                    A picture in a message is `{"torch_lm_utils.picture": the name of its tensor}`

Its tensors are:

    tokens                int64 `[n]`
    row_positions, rows   int64 `[m]` and float32 `[m, input_size]`: the embeddings and media rows that were
                          fed, each followed by any per-layer embeddings
    pictures.<i>          uint8 `[height, width, 3]`
    layers.<i>.cache      the last keys and then values of an attention layer that borrows no cache,
                          `[2, kv_heads, entries, head_dim]`. An int8 cache has uint8 `[..., head_dim + 2]`,
                          as `decoder/int8_cache.py` describes
    layers.<i>.first      likewise those of the `keep_first` tokens, if the cache no longer starts with them
    snapshot_positions    with recurrent layers, int64 `[s]`: at most eight, rising to `n`
    layers.<i>.snapshots  float32 `[s, state]`. A state is the convolution's last inputs,
                          `[taps - 1, channels]`, and then a delta rule's `[value_heads, value_dim, key_dim]`

Version 3 has no int8 cache. Any other session is still marked as that version, so older releases open it.
Version 2 has no `chat_end` or `markers`. Its messages are taken as literal, but for the markers of media.
Its release ignored an adapter in the model's folder, and read a few models otherwise (`older_fingerprint`).
The cache of such a file is computed again.
Version 1 also has no `cache_dtype` or `keep_first`, and one `cache.<i>` for each chunk, with an axis for its
layers after the first.
"""

import dataclasses
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.decoder.state import CACHE_DTYPES
from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError
from torch_lm_utils.extras import MissingExtraError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.media.pictures import from_pixels, is_image, pictures_in, to_pixels
from torch_lm_utils.models.config.fields import MAX_LAYERS
from torch_lm_utils.models.fingerprint import older_fingerprint
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.log import NO_TOKEN, Inputs, TokenLog
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.settings import Settings
from torch_lm_utils.sequence.stepping import catch_up
from torch_lm_utils.storage import open_tensors, save_tensors
from torch_lm_utils.storage.formats.json_file import check_stored_version
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.text.chat.conversation import Conversation
from torch_lm_utils.text.templates.messages import Turn

_FORMAT, _VERSION, _FLOAT_CACHE_VERSION = "torch_lm_utils.session", 4, 3
_PICTURE = "torch_lm_utils.picture"


def save_session(sequence: TokenSequence, conversation: Conversation, path: StrPath, overwrite: bool) -> None:
    sequence.rebind_adapter()
    catch_up(sequence)
    if sequence.cursor.hooked_from < sequence.length:
        raise UnsupportedError(
            "A hook has changed this session's cache, and a file cannot hold the hook. Remove it, then save."
        )
    log, settings, state = sequence.log, sequence.settings, sequence.cursor.state
    fields = {
        "model": sequence.engine.fingerprint,
        "adapter": _fingerprint(log.adapter or sequence.engine.adapter),
        "token_batch": settings.token_batch,
        "chunks": len(settings.chunks),
        "max_length": settings.max_length,
        "slide": settings.slide,
        "keep_first": settings.keep_first,
        "keeps_system_prompt": settings.keeps_system_prompt,
        "cache_dtype": str(state.dtype),
        "kept": max((span.end for span in log.spans if span.weights is not sequence.weights), default=0),
        "chat_end": conversation.end,
        "turns": conversation,
    }
    pictures: dict[str, Tensor] = {}
    try:
        metadata = {
            _FORMAT: str(_VERSION if state.dtype == torch.int8 else _FLOAT_CACHE_VERSION),
            "state": json.dumps(fields, default=partial(_put_picture, pictures)),
        }
    except TypeError as error:
        raise TypeError(f"A session's messages are saved as JSON, but: {error}.") from None
    size = sequence.config.input_size
    tensors = {
        "tokens": torch.tensor(log.tokens, dtype=torch.int64),
        "row_positions": torch.tensor(list(log.rows), dtype=torch.int64),
        "rows": (torch.stack(list(log.rows.values())) if log.rows else torch.empty(0, size)).float(),
    }
    save_tensors(tensors | pictures | state.saved(), path, metadata=metadata, overwrite=overwrite)


def restore_session(
    engine: Engine, path: StrPath, adapter: Adapter | None
) -> tuple[TokenSequence, Conversation]:
    tensors = open_tensors(local_path(path))
    if _FORMAT not in tensors.metadata:
        raise FormatError(f"{path} is not a saved session.")
    check_stored_version(tensors.metadata[_FORMAT], _VERSION, f"The session file {path}")
    engine.bind(adapter)
    try:
        fields = json.loads(tensors.metadata["state"], object_hook=partial(_take_picture, tensors))
        version = int(tensors.metadata[_FORMAT])
        is_same_model = fields["model"] == engine.fingerprint
        if not is_same_model and (version > 2 or fields["model"] != older_fingerprint(engine.weights)):
            raise FormatError(f"{path} was saved with another model, or another quantisation of this one.")
        is_same_adapter = fields["adapter"] == _fingerprint(adapter or engine.adapter)
        if not is_same_adapter and (version > 2 or fields["adapter"] != _fingerprint(adapter)):
            wanted = "an adapter" if adapter is None else "another adapter"
            saved_with = "no adapter" if fields["adapter"] is None else wanted
            raise AdapterError(f"{path} was saved with {saved_with}. Restore it with the same adapter=.")
        contents = _from_version_1(fields, tensors) if version == 1 else (fields, tensors)
        return _rebuild(engine, adapter, *contents, keep_cache=is_same_model and is_same_adapter)
    except (FormatError, AdapterError, MissingExtraError):
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path} is a damaged session file ({error!r}).") from None


def _put_picture(pictures: dict[str, Tensor], value: object) -> dict[str, str]:
    if not is_image(value):
        raise TypeError(f"an object of type {type(value).__name__} is not JSON serializable")
    pictures[name := f"pictures.{len(pictures)}"] = to_pixels(value)
    return {_PICTURE: name}


def _take_picture(tensors: Mapping[str, Tensor], value: dict[str, Any]) -> Any:
    return from_pixels(tensors[value[_PICTURE]]) if value.keys() == {_PICTURE} else value


def _from_version_1(
    fields: dict[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """It has one `[2, layers, kv_heads, entries, head_dim]` for each chunk."""
    layers: list[Tensor] = []
    for index in range(fields["chunks"]):
        chunk = tensors[f"cache.{index}"]
        _require(chunk.ndim == 5 and chunk.shape[1] <= MAX_LAYERS, "cache shape")
        layers += chunk.unbind(1)
    by_layer = {f"layers.{index}.cache": entries for index, entries in enumerate(layers)}
    return fields | {"cache_dtype": str(tensors["cache.0"].dtype)}, {**tensors, **by_layer}


def _rebuild(
    engine: Engine,
    adapter: Adapter | None,
    fields: dict[str, Any],
    tensors: Mapping[str, Tensor],
    *,
    keep_cache: bool,
) -> tuple[TokenSequence, Conversation]:
    options = {name: fields[name] for name in ("token_batch", "chunks", "max_length", "slide")}
    options["cache_dtype"] = {str(dtype): dtype for dtype in CACHE_DTYPES}[fields["cache_dtype"]]
    settings = Settings.checked(engine.weights.config, keep_first=fields.get("keep_first", 0), **options)
    settings = dataclasses.replace(settings, keeps_system_prompt=fields.get("keeps_system_prompt") is True)
    sequence = TokenSequence(engine, adapter, settings)

    for name in ("tokens", "row_positions"):
        _require(tensors[name].dtype == torch.int64 and tensors[name].ndim == 1, name)
    sequence.check_room(0, len(tensors["tokens"]))
    tokens, rows = tensors["tokens"].tolist(), tensors["rows"]
    positions = token_ids(tensors["row_positions"], len(tokens))
    shape = (len(positions), sequence.config.input_size)
    _require(rows.dtype == torch.float32 and rows.shape == shape, "rows")
    inputs = Inputs(tokens, dict(zip(positions, rows.to(engine.weights.device, copy=True), strict=True)))
    token_ids([token for i, token in enumerate(tokens) if i not in inputs.rows], sequence.weights.vocab_size)
    _require(type(fields["kept"]) is int and 0 <= fields["kept"] <= len(tokens), "kept")

    state = sequence.cursor.state.copy()
    state.restore(tensors, len(tokens))
    sequence.replace(0, inputs)
    if keep_cache:
        sequence.adopt(state)
    if fields["kept"]:
        sequence.log.set_stored(state.copy(), fields["kept"])
    return sequence, _conversation(fields, sequence.log)


def _conversation(fields: dict[str, Any], log: TokenLog) -> Conversation:
    turns = [Turn(*turn) for turn in fields["turns"]]
    chat_end = fields.get("chat_end", turns[-1].end if turns else 0)
    _require(type(chat_end) is int and 0 <= chat_end <= len(log.tokens), "chat_end")
    for message, end, start, markers in turns:
        _require(isinstance(message, dict) and type(end) is int and 0 <= end <= chat_end, "turn")
        _require(start is None or (type(start) is int and 0 <= start <= end), "turn")
        _require(markers is None or all(type(marker) is int for marker in markers), "turn")
    placeholders = {log.tokens[i] for i in log.rows if i < chat_end} - {NO_TOKEN}
    if "chat_end" not in fields and placeholders and not pictures_in([turn.message for turn in turns]):
        markers = (*placeholders, *log.binding.assets.tokenizer._literal.media_markers)
        turns = [turn._replace(markers=markers) for turn in turns]
    return Conversation(turns, chat_end)


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise ValueError(f"wrong {part}")


def _fingerprint(adapter: Adapter | None) -> str | None:
    return None if adapter is None else adapter.fingerprint
