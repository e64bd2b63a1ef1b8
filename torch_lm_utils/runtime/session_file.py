"""A session as a safetensors file.

docs/sessions.md describes the format.
"""

import json
from typing import TYPE_CHECKING, Any

import torch

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import AdapterError, FormatError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.checkpoint import check_stored_version
from torch_lm_utils.runtime.context import Inputs
from torch_lm_utils.storage import TensorMap, open_tensors, save_tensors
from torch_lm_utils.storage.source import StrPath, local_path
from torch_lm_utils.text.conversation import Turn

if TYPE_CHECKING:
    from torch_lm_utils.runtime.model import Model
    from torch_lm_utils.runtime.session import Session

_FORMAT, _VERSION = "torch_lm_utils.session", 1


def save_session(session: "Session", path: StrPath) -> None:
    context, model = session._context, session._model
    context.settle()
    state = {
        "model": model._fingerprint,
        "adapter": _fingerprint(session.adapter),
        "token_batch": context.token_batch,
        "chunks": len(context.caches),
        "max_length": context.caches[0].length + 1,
        "slide": session._settings.slide,
        "kept": max((end for end, engine in context.earlier if engine is not context.engine), default=0),
        "turns": session._turns,
    }
    try:
        metadata = {_FORMAT: str(_VERSION), "state": json.dumps(state)}
    except TypeError as error:
        raise TypeError(f"A session's messages are saved as JSON, but: {error}.") from None
    rows = (
        torch.stack(list(context.rows.values())) if context.rows else torch.empty(0, model.config.hidden_size)
    )
    tensors = {
        "tokens": torch.tensor(context.tokens, dtype=torch.int64),
        "row_positions": torch.tensor(list(context.rows), dtype=torch.int64),
        "rows": rows.float(),
    }
    tensors |= {f"cache.{i}": cache.data[..., : cache.held, :] for i, cache in enumerate(context.caches)}
    save_tensors(tensors, path, metadata=metadata)


def restore_session(model: "Model", path: StrPath, adapter: Adapter | None) -> "Session":
    tensors = open_tensors(local_path(path))
    if _FORMAT not in tensors.metadata:
        raise FormatError(f"{path} is not a saved session.")
    check_stored_version(tensors.metadata[_FORMAT], _VERSION, f"The session file {path}")
    model._bound(adapter)
    try:
        state = json.loads(tensors.metadata["state"])
        if state["model"] != model._fingerprint:
            raise FormatError(f"{path} was saved with another model, or another quantisation of this one.")
        if state["adapter"] != _fingerprint(adapter):
            wanted = "an adapter" if adapter is None else "another adapter"
            saved_with = "no adapter" if state["adapter"] is None else wanted
            raise AdapterError(f"{path} was saved with {saved_with}. Restore it with the same adapter=.")
        return _rebuild(model, adapter, state, tensors)
    except (FormatError, AdapterError):
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path} is a damaged session file ({error!r}).") from None


def _rebuild(model: "Model", adapter: Adapter | None, state: dict[str, Any], tensors: TensorMap) -> "Session":
    options = {name: state[name] for name in ("token_batch", "chunks", "max_length", "slide")}
    session = model.session(adapter=adapter, cache_dtype=tensors["cache.0"].dtype, **options)
    context = session._context

    for name, dtype in {"tokens": torch.int64, "row_positions": torch.int64, "rows": torch.float32}.items():
        _require(tensors[name].dtype == dtype, f"dtype of {name}")
    _require(tensors["tokens"].ndim == 1, "shape of tokens")
    context.check_room(0, len(tensors["tokens"]))
    tokens, rows = tensors["tokens"].tolist(), tensors["rows"]
    positions = token_ids(tensors["row_positions"], len(tokens))
    _require(rows.shape == (len(positions), model.config.hidden_size), "shape of rows")
    inputs = Inputs(tokens, dict(zip(positions, rows.to(model.device, copy=True), strict=True)))
    ids = [token for i, token in enumerate(tokens) if i not in inputs.rows]
    token_ids(ids, context.engine.weights.vocab_size)
    context.replace(0, inputs)

    for index, cache in enumerate(context.caches):
        entries, empty = tensors[f"cache.{index}"], cache.data
        _require(entries.ndim == 5 and entries[..., :0, :].shape == empty.shape, "cache shape")
        _require(entries.dtype == empty.dtype, "cache dtype")
        _require(min(len(tokens), cache.length) <= entries.shape[3] <= len(tokens), "cache length")
        cache.hold(entries, len(tokens))
    context.cached = len(tokens)
    _require(type(state["kept"]) is int and 0 <= state["kept"] <= len(tokens), "kept")
    context.earlier = [(state["kept"], None)] if state["kept"] else []

    session._turns = [Turn(*turn) for turn in state["turns"]]
    for message, end, start in session._turns:
        _require(isinstance(message, dict) and type(end) is int and 0 <= end <= len(tokens), "turn")
        _require(start is None or (type(start) is int and 0 <= start <= end), "turn")
    return session


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise ValueError(f"wrong {part}")


def _fingerprint(adapter: Adapter | None) -> str | None:
    return None if adapter is None else adapter.fingerprint
