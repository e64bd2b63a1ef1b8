"""Each type from llama.cpp's own quantiser, against transformers on the weights that `gguf` decodes."""

import ctypes
from functools import cache

import gguf
import pytest

import torch_lm_utils as tlu
from support.gguf_files import gguf_model, with_weights_of, write_gguf
from support.parity import assert_runs_packed_as, random_ids

pytestmark = pytest.mark.release

IDS = random_ids(64)
# The smallest sizes at which the quantiser never falls back to a type with blocks of 32.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
SETTINGS = {"qwen3_5_text": {"linear_num_value_heads": 8}, "gemma4_text": {"global_head_dim": 128}}
PACKED = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")


@cache
def original(family):
    return gguf_model(family, **SIZES | SETTINGS.get(family, {}))


def quantized(family, recipe, folder, *, pure):
    """With `pure`, every matrix has the recipe's main type. Also gives the types in the file."""
    import llama_cpp

    options, path = llama_cpp.llama_model_quantize_default_params(), folder / f"{recipe}.gguf"
    options.ftype, options.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}"), pure
    source = write_gguf(original(family), folder / "F32.gguf")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
    return path, {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} - {"F32"}


@pytest.mark.parametrize("kind", [*PACKED, "F16", "BF16"])
def test_each_type_runs_as_it_is_stored(kind, target, tmp_path):
    recipe = f"{kind}_S" if kind in ("Q3_K", "Q4_K", "Q5_K") else kind
    path, kinds = quantized("llama", recipe, tmp_path, pure=True)
    model = tlu.load_model(path, **target)
    assert kinds == {kind}
    assert model._engine.weights.formats() == [{"F16": "float16", "BF16": "bfloat16"}.get(kind, kind)]
    assert_runs_packed_as(model, with_weights_of(path, original("llama")), IDS)


@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS"])
@pytest.mark.parametrize("family", ["llama", "phi3", "granitemoe", "qwen3_5_text", "gemma4_text"])
def test_the_usual_mixtures_run_and_save(family, recipe, target, tmp_path):
    path, kinds = quantized(family, recipe, tmp_path, pure=False)
    assert len(kinds) > 1
    tlu.load_model(path).save(tmp_path / "saved")
    for source in (path, tmp_path / "saved"):
        assert_runs_packed_as(tlu.load_model(source, **target), with_weights_of(path, original(family)), IDS)


@pytest.mark.parametrize("kind", ["IQ3_S", "TQ1_0", "TQ2_0"])
def test_another_type_is_expanded(kind, tmp_path):
    path, _ = quantized("llama", kind, tmp_path, pure=True)
    with pytest.warns(UserWarning, match=f"{kind} tensors are expanded"):
        model = tlu.load_model(path, backend="torch")
    assert_runs_packed_as(model, with_weights_of(path, original("llama")), IDS)
