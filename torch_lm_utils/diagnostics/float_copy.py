"""A model that transformers cannot read, written as a float checkpoint that it can."""

from dataclasses import replace
from pathlib import Path

import torch

from torch_lm_utils.models.weights import Weights
from torch_lm_utils.quant.matrix import to_float32
from torch_lm_utils.runtime.reading import read_gguf_model
from torch_lm_utils.runtime.saving import save_model
from torch_lm_utils.storage.formats.gguf_file import GgufFile, GgufTensor
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.text.tokenizer.assets import TextAssets


def save_gguf_as_floats(file: GgufFile, folder: Path) -> None:
    """The gguf package decodes the tensors, so the copy owes nothing to our quantised layout."""

    def decoded(tensor: GgufTensor) -> GgufTensor:
        values = tensor.floats()
        is_float32 = values.dtype == torch.float32 and values.ndim
        return GgufTensor("F32", tensor.shape, values.view(torch.uint8)) if is_float32 else tensor

    tensors = {name: decoded(tensor) for name, tensor in file.tensors.items()}
    save_as_floats(read_gguf_model(replace(file, tensors=tensors))[0], folder)


def save_as_floats(weights: Weights, folder: Path) -> None:
    """The config and the dequantised weights, with no tokenizer. What is tied stays tied."""
    matrices = {path: linear.weight for path, linear in weights.linears.items()}
    floats = {path: to_float32(matrix) for path, matrix in matrices.items() if not torch.is_tensor(matrix)}
    save_model(weights.with_matrices(floats), TextAssets(weights.config.fields, {}), Target(folder))
