"""The `.tflite` flatbuffer as a container of named tensors."""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_lm_utils.display import Summary, listing
from torch_lm_utils.errors import AdapterError, Error, FormatError, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora.litert_names import parse_input_name
from torch_lm_utils.lora.module_paths import layer_of
from torch_lm_utils.lora.saving import MARK, has_mark
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.system.region import map_bytes

SCHEMA, SCHEMA_VERSION = "ai_edge_litert.schema_py_generated", 3
_DTYPES = {0: torch.float32, 1: torch.float16, 10: torch.float64, 18: torch.bfloat16}
_RANK = b"lora_rank"
_MODULES = b"torch_lm_utils.modules.1"
"""The metadata whose buffer is a JSON object, with the module of each tensor. Its name ends in a version."""
_OFFSET_SLOT = 6
"""Where a Buffer's vtable locates its `offset` field."""
_MAX_BYTES = 2**31 - 2**24
# LiteRT-LM maps the file in whole blocks, and needs a minimum size.
_BLOCK_BYTES, _MIN_BYTES = 2**16, 2**20


class NoWeightsError(AdapterError):
    """The `.tflite` file is a base model, not an adapter. `summary` lists its LoRA inputs."""

    summary: Summary


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of an adapter's file, as views of it, and the module of each if the file says."""
    tflite, data = import_extra(SCHEMA), map_bytes(path)
    try:
        model = tflite.Model.GetRootAs(data.data)
        runnable = model.SignatureDefsLength() or model.Subgraphs(0).OperatorsLength()
        if runnable and not any(_stored(model, tensor, data).size for tensor in _lora_tensors(model)):
            raise _model_error(model, path)
        tensors: dict[str, Tensor] = {}
        for tensor in _all(model.Subgraphs(0), "Tensors"):
            name = tensor.Name().decode()
            if name in tensors:
                raise FormatError(f"{path} has two tensors named {name!r}.")
            tensors[name] = _values(tensor, _stored(model, tensor, data), f"{path}: tensor {name!r}")
        return tensors, _modules(model, data)
    except Error:
        raise
    except (struct.error, AttributeError, IndexError, TypeError, ValueError) as error:
        # flatbuffers follows offsets without checking them.
        raise FormatError(f"{path} is an incomplete or damaged .tflite file: {str(error)[:200]}") from error


def write(tensors: Mapping[str, Tensor], target: Target, rank: int, modules: Mapping[str, str]) -> None:
    """float32 tensors, stored once but found both ways: inline by litert-torch, by offset by LiteRT-LM."""
    tflite, size = import_extra(SCHEMA), sum(tensor.nbytes for tensor in tensors.values())
    if size > _MAX_BYTES:
        raise UnsupportedError(f"The adapter has {size:,} bytes, and a .tflite file holds {_MAX_BYTES:,}.")
    builder = import_extra("flatbuffers").Builder(size + 256 * len(tensors) + _BLOCK_BYTES)

    def table(kind: str, **fields: int) -> int:
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return int(getattr(tflite, f"{kind}End")(builder))

    def vector(tables: Sequence[int]) -> int:
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())

    buffers, entries, starts = [table("Buffer")], [], []
    for name, tensor in tensors.items():
        builder.Prep(64, tensor.nbytes)
        starts.append(builder.CreateByteVector(tensor.numpy(force=True).tobytes()))
        buffers.append(table("Buffer", Data=starts[-1], Offset=1, Size=tensor.nbytes))
        shape = builder.CreateNumpyVector(np.array(tensor.shape, np.int32))
        entries.append(table("Tensor", Name=builder.CreateString(name), Shape=shape, Buffer=len(starts)))
    # The rank is stored as a buffer's index, so a buffer with that index has to exist.
    buffers += [table("Buffer") for _ in range(len(buffers), rank + 1)]
    metadata = [table("Metadata", Name=builder.CreateString(_RANK), Buffer=rank)]
    if modules:
        metadata.append(table("Metadata", Name=builder.CreateString(_MODULES), Buffer=len(buffers)))
        buffers.append(table("Buffer", Data=builder.CreateByteVector(json.dumps(modules).encode())))
    graph = table("SubGraph", Name=builder.CreateString("lora_params"), Tensors=vector(entries))
    lists = {"Subgraphs": vector([graph]), "Buffers": vector(buffers), "Metadata": vector(metadata)}
    mark = builder.CreateString(MARK)  # Last, which puts it at the start of the file.
    builder.Finish(table("Model", Version=SCHEMA_VERSION, Description=mark, **lists), b"TFL3")

    # A flatbuffer is built from its end, so offsets from its start are known only now.
    data = bytearray(builder.Output())
    for index, start in enumerate(starts, 1):
        set_offset(data, index, len(data) - start + 4)
    with target.file(has_mark) as staged:
        staged.write_bytes(data.ljust(max(_MIN_BYTES, len(data) + -len(data) % _BLOCK_BYTES), b"\0"))


def set_offset(model: bytearray, index: int, offset: int) -> None:
    """Change where in the file a buffer of a finished model lies. It must have been built with an offset."""
    buffer = import_extra(SCHEMA).Model.GetRootAs(model).Buffers(index)._tab
    struct.pack_into("<Q", model, buffer.Pos + buffer.Offset(_OFFSET_SLOT), offset)


def _modules(model: Any, data: Any) -> dict[str, str]:
    for entry in _all(model, "Metadata"):
        if entry.Name() == _MODULES:
            return {name: str(path) for name, path in json.loads(bytes(_stored(model, entry, data))).items()}
    return {}


def _all(owner: Any, field: str) -> list[Any]:
    return [getattr(owner, field)(index) for index in range(getattr(owner, f"{field}Length")())]


def _lora_tensors(model: Any) -> list[Any]:
    return [t for t in _all(model.Subgraphs(0), "Tensors") if parse_input_name((t.Name() or b"").decode())]


def _stored(model: Any, tensor: Any, data: Any) -> Any:
    """The bytes of a tensor or of metadata. An offset of 0 or 1 means that they are inline."""
    if tensor.Buffer() >= model.BuffersLength():
        raise IndexError(f"buffer {tensor.Buffer()} does not exist")
    buffer = model.Buffers(tensor.Buffer())
    if buffer.Offset() > 1:
        return data[buffer.Offset() : buffer.Offset() + buffer.Size()]
    return buffer.DataAsNumpy() if buffer.DataLength() else data[:0]


def _values(tensor: Any, stored: Any, where: str) -> Tensor:
    if tensor.Type() not in _DTYPES:
        raise UnsupportedError(f"{where} has TFLite type {tensor.Type()}; expected floats.")
    dtype = _DTYPES[tensor.Type()]
    shape = _all(tensor, "Shape") if tensor.ShapeLength() <= 8 else [0]
    if min(shape, default=1) < 1 or stored.size != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"{where} has {stored.size:,} bytes for {dtype} {shape}. Is the file incomplete?")
    values = torch.from_numpy(stored)
    return (values.clone() if values.data_ptr() % dtype.itemsize else values).view(dtype).view(shape)


def _model_error(model: Any, path: Path) -> NoWeightsError:
    """Signatures name their inputs as the runtime sees them; a graph's own names are decorated."""
    facts: dict[str, object] = {"source": path, "adapter weights": "none"}
    for signature in _all(model, "SignatureDefs"):
        graph = model.Subgraphs(signature.SubgraphIndex())
        inputs = {entry.Name().decode(): entry.TensorIndex() for entry in _all(signature, "Inputs")}
        lora = list(filter(parse_input_name, inputs))
        # The rank is the first size, except in litert-torch's `a`.
        ranks = {str(graph.Tensors(inputs[name]).Shape(int("_a_prime" in name))) for name in lora}
        layers = len({layer_of(module) for module, _ in filter(None, map(parse_input_name, lora))})
        details = f" of rank {listing(sorted(ranks))}, in {layers} layers" if lora else ""
        facts[signature.SignatureKey().decode()] = f"{len(lora):,} LoRA inputs{details}"
    takes = listing([f"{name} takes {fact}" for name, fact in list(facts.items())[2:]], "; ")
    error = NoWeightsError(f"{path} is a LiteRT base model with no adapter weights. {takes}".strip())
    error.summary = Summary("LiteRT base model", facts)
    return error
