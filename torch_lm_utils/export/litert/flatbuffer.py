"""Writing graphs as one `.tflite` file, in which equal constants are stored once."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.export.litert.nodes import Graph, Node, Operand, QuantizedMatrix
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora.formats.tflite import SCHEMA, SCHEMA_VERSION, set_offset
from torch_lm_utils.quant.layout import GROUP_COLUMNS
from torch_lm_utils.storage.hashing import tensor_digest
from torch_lm_utils.storage.transfer import byte_blocks

_TYPES = {
    torch.bool: "BOOL",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
    torch.int8: "INT8",
    torch.int32: "INT32",
    torch.int64: "INT32",  # Token ids and positions fit, and LiteRT-LM gives them so.
}
# The tables of options that are not named after their operator.
_OPTIONS = {"BATCH_MATMUL": "BatchMatMul", "MEAN": "Reducer", "REDUCE_MAX": "Reducer", "SUM": "Reducer"}
_VERSIONS = {"BROADCAST_TO": 2}
_ALIGNMENT = 64
_SMALLEST_FLOAT16 = 2**-24


class ModelWriter:
    """Constants follow the flatbuffer, which could hold only 2 GB of them."""

    def __init__(self) -> None:
        self._schema = import_extra(SCHEMA)
        self._subgraphs: list[Any] = []
        self._signatures: list[Any] = []
        self._opcodes: dict[str, int] = {}
        self._buffers: dict[str, tuple[int, Tensor]] = {}
        """By digest, the index and the contents of each. Buffer 0 stands for none."""

    def add(self, name: str, graph: Graph) -> None:
        """Add a signature, with only the operators that its outputs need."""
        schema, subgraph = self._schema, _Subgraph(self)
        inputs = {key: subgraph.add_input(key, node) for key, node in graph.inputs.items()}
        for node in _needed(graph.outputs.values()):
            subgraph.add_operator(node)
        outputs = {key: subgraph.indices[node] for key, node in graph.outputs.items()}
        maps = ([schema.TensorMapT(*entry) for entry in named.items()] for named in (inputs, outputs))
        self._signatures.append(schema.SignatureDefT(*maps, name, len(self._subgraphs)))
        ends = list(inputs.values()), list(outputs.values())
        self._subgraphs.append(schema.SubGraphT(subgraph.tensors, *ends, subgraph.operators, name))

    def write(self, path: Path) -> None:
        schema, constants = self._schema, [tensor for _, tensor in self._buffers.values()]
        model = schema.ModelT(
            version=SCHEMA_VERSION,
            operatorCodes=list(map(self._operator_code, self._opcodes)),
            subgraphs=self._subgraphs,
            buffers=[
                schema.BufferT(),
                *(schema.BufferT(offset=1, size=tensor.nbytes) for tensor in constants),
            ],
            signatureDefs=self._signatures,
        )
        builder = import_extra("flatbuffers").Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        head = bytearray(builder.Output())
        with path.open("wb") as file:
            file.seek(len(head))
            for index, tensor in self._buffers.values():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                set_offset(head, index, file.tell())
                file.writelines(byte_blocks(tensor))
            file.write(bytes(_ALIGNMENT))  # XNNPACK reads a little past a tensor's end.
            file.seek(0)
            file.write(head)

    def buffer(self, contents: Tensor) -> int:
        return self._buffers.setdefault(tensor_digest(contents), (len(self._buffers) + 1, contents))[0]

    def opcode(self, operator: str) -> int:
        return self._opcodes.setdefault(operator, len(self._opcodes))

    def _operator_code(self, operator: str) -> Any:
        builtins = self._schema.BuiltinOperator
        code = getattr(builtins, operator)
        in_one_byte = min(code, builtins.PLACEHOLDER_FOR_GREATER_OP_CODES)
        return self._schema.OperatorCodeT(in_one_byte, version=_VERSIONS.get(operator, 1), builtinCode=code)


class _Subgraph:
    """Equal constants are one tensor, and so are the results of equal operators on the same inputs."""

    def __init__(self, model: ModelWriter) -> None:
        self._model, self._schema = model, import_extra(SCHEMA)
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.indices: dict[Node, int] = {}
        self._known: dict[object, int] = {}

    def add_input(self, name: str, node: Node) -> int:
        self.indices[node] = self._tensor(node.shape, _TYPES[node.dtype], name=name)
        return self.indices[node]

    def add_operator(self, node: Node) -> None:
        schema, operator, inputs = self._schema, str(node.operator), list(map(self._index, node.inputs))
        key = (operator, node.dtype, *inputs, *node.options.items())
        if key not in self._known:
            self._known[key] = self._tensor(node.shape, _TYPES[node.dtype])
            entry = schema.OperatorT(self._model.opcode(operator), inputs, [self._known[key]])
            if node.options:
                table = _OPTIONS.get(operator, operator.title().replace("_", "")) + "Options"
                entry.builtinOptionsType = getattr(schema.BuiltinOptions, table)
                entry.builtinOptions = getattr(schema, f"{table}T")(**node.options)
            self.operators.append(entry)
        self.indices[node] = self._known[key]

    def _index(self, operand: Operand | None) -> int:
        if operand is None:
            return -1
        if isinstance(operand, Node):
            return self.indices[operand]
        return self._constant(operand) if isinstance(operand, Tensor) else self._quantized(operand)

    def _constant(self, tensor: Tensor) -> int:
        buffer = self._model.buffer(tensor.int() if tensor.dtype == torch.int64 else tensor)
        key = (buffer, tensor.shape, _TYPES[tensor.dtype])
        if key not in self._known:
            self._known[key] = self._tensor(tensor.shape, _TYPES[tensor.dtype], buffer=buffer)
        return self._known[key]

    def _quantized(self, matrix: QuantizedMatrix) -> int:
        schema, (codes, scales, bits) = self._schema, matrix
        if bits == 8:
            zeros = torch.zeros(len(scales), dtype=torch.int64)
            quantization = schema.QuantizationParametersT(
                scale=scales.flatten().numpy(), zeroPoint=zeros.numpy()
            )
            return self._tensor(
                codes.shape, "INT8", buffer=self._model.buffer(codes), quantization=quantization
            )
        scales_index = self._constant(scales.clamp(min=_SMALLEST_FLOAT16).half())
        quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales_index, zeroPoints=-1, blockSize=GROUP_COLUMNS),
        )
        nibbles = codes[:, ::2] & 15 | codes[:, 1::2] << 4
        return self._tensor(
            codes.shape, "INT4", buffer=self._model.buffer(nibbles), quantization=quantization
        )

    def _tensor(self, shape: Iterable[int], kind: str, name: str = "", **fields: object) -> int:
        kind = getattr(self._schema.TensorType, kind)
        self.tensors.append(self._schema.TensorT(list(shape), kind, name=name, hasRank=True, **fields))
        return len(self.tensors) - 1


def _needed(outputs: Iterable[Node]) -> list[Node]:
    """The operators that the outputs depend on, in an order in which they can run."""
    needed: set[Node] = set()
    pending: list[Operand | None] = list(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node.operator and node not in needed:
            needed.add(node)
            pending += node.inputs
    return sorted(needed, key=lambda node: node.serial)
