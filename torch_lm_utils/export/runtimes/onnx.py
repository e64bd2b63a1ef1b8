"""ONNX, for ONNX Runtime. Float programs have only standard operators; quantised ones have `MatMulNBits`."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from torch_lm_utils.export.packing import Packed
from torch_lm_utils.export.program import Function
from torch_lm_utils.export.runtimes.base import Location, Runtime, Traced
from torch_lm_utils.export.signature import Spec
from torch_lm_utils.extras import import_extra
from torch_lm_utils.quant.layout import GROUP_COLUMNS
from torch_lm_utils.storage.system.region import map_bytes

_DTYPES = {"tensor(int64)": torch.int64, "tensor(float)": torch.float32}
_INT8_ACTIVATIONS = 4
_INLINE_BYTES = 256
"""Smaller constants stay in the program, as shape inference must read some of them."""
_ALIGNMENT = 64


class _MatMulNBits(Packed):
    """ONNX Runtime's quantised product, which groups weights and rounds activations as our kernels do."""

    def _pack(self, levels: Tensor, scales: Tensor) -> dict[str, Tensor]:
        codes = levels.add_(2 ** (self.bits - 1)).to(torch.uint8)
        if self.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        return {"codes": codes, "scales": scales.flatten(1)}

    def multiply(self, x: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        sizes = {"K": x.shape[1], "N": self.rows, "bits": self.bits, "block_size": GROUP_COLUMNS}
        return import_extra("torch.onnx.ops").symbolic(  # type: ignore[no-any-return]
            "com.microsoft::MatMulNBits",
            (x, self.part("codes", named), self.part("scales", named)),
            sizes | {"accuracy_level": _INT8_ACTIVATIONS},
            dtype=x.dtype,
            shape=(len(x), self.rows),
            version=1,
        )

    def look_up(self, ids: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        codes, scales = (self.part(part, named).index_select(0, ids) for part in ("codes", "scales"))
        return ((codes.float() - 128) * scales[..., None]).flatten(1)[:, : self.columns]


class Onnx(Runtime):
    """Each program is an `.onnx` file, and those with the same weights have one `.data` file."""

    name = "onnx"
    suffixes = (".onnx", ".data")
    packed = _MatMulNBits
    has_dynamic_shapes = True

    def __init__(self) -> None:
        self._library, self.threads = import_extra("onnxruntime"), torch.get_num_threads()

    def check_exporter(self) -> None:
        import_extra("onnxscript")

    def write(self, folder: Path, stem: str, programs: Mapping[str, Traced]) -> dict[str, Location]:
        ir, data, offsets = import_extra("onnx_ir"), f"{stem}.data", dict[bytes, int]()
        with (folder / data).open("wb") as file:
            for name, (program, outputs) in programs.items():
                names = [spec.name for spec in outputs]
                # The optimiser would fold weights into new ones. ONNX Runtime has its own.
                converted: Any = torch.onnx.export(program, output_names=names, optimize=False, verbose=False)
                model = converted.model
                # The metadata has the exporter's stack traces, which give away local paths.
                import_extra("onnx_ir.passes.common").ClearMetadataAndDocStringPass()(model)
                for value in model.graph.initializers.values():
                    tensor = value.const_value
                    if tensor.nbytes > _INLINE_BYTES:
                        offset = _store(tensor.tobytes(), file, offsets)
                        value.const_value = ir.ExternalTensor(
                            data, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name
                        )
                ir.save(model, folder / f"{name}.onnx")
        return {name: Location(f"{name}.onnx", data) for name in programs}

    def load(
        self, file: Path, data: Path | None, method: str | None
    ) -> tuple[Function, list[Spec], list[Spec]]:
        options = self._library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        # Each program has its own threads, which would otherwise spin while the next one runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if data and data.resolve().parent != file.resolve().parent:
            # The hub's cache links them to different folders, and ONNX Runtime opens only one.
            content = map_bytes(data)
            options.add_external_initializers_from_files_in_memory([data.name], [content], [len(content)])
        session = self._library.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        specs = list(map(_spec, session.get_inputs()))

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            feeds = {spec.name: value.numpy() for spec, value in zip(specs, inputs, strict=True)}
            return list(map(torch.from_numpy, session.run(None, feeds)))

        return run, specs, list(map(_spec, session.get_outputs()))


def _spec(info: Any) -> Spec:
    return Spec(info.name, tuple(info.shape), _DTYPES.get(info.type, torch.uint8))


def _store(content: bytes, file: BinaryIO, offsets: dict[bytes, int]) -> int:
    """Where `content` is in the file. It is added unless `offsets` has its digest."""
    digest = hashlib.sha256(content).digest()
    if digest not in offsets:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offsets[digest] = file.tell()
        file.write(content)
    return offsets[digest]
