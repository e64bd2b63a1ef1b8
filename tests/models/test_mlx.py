"""mlx-lm's folders, against transformers on the values that they hold."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.mlx_folders import mlx_model, write_mlx
from support.parity import EXACT, assert_close, edit_json, edit_safetensors, mean_kl, random_ids
from support.tiny import reference_logits

IDS = random_ids(24)
FOUR_BITS = {"group_size": 64, "bits": 4}
UP = "model.layers.0.mlp.up_proj"
REARRANGED = ("phi3", "granitemoe", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4", "lfm2", "lfm2_moe")


def logits(folder, **options):
    return (
        tlu.load_model(folder, **{"backend": "torch"} | options).session(**EXACT).feed(IDS, all_logits=True)
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_mlx(mlx_model(), tmp_path_factory.mktemp("mlx"), FOUR_BITS)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "mlx")


@pytest.mark.parametrize("quantization", [None, FOUR_BITS], ids=["float", "4bit"])
@pytest.mark.parametrize("family", REARRANGED)
def test_families_load_and_save(tmp_path, family, quantization):
    reference = mlx_model(family)
    folder = write_mlx(reference, tmp_path / "mlx", quantization)
    assert_close(logits(folder), reference_logits(reference, IDS))
    tlu.load_model(folder).save(tmp_path / "saved")
    assert torch.equal(logits(tmp_path / "saved"), logits(folder))
    assert "quantization" not in (tmp_path / "saved/config.json").read_text()


@pytest.mark.parametrize(
    ("bits", "group", "dtype"),
    [
        (4, 64, torch.bfloat16),
        (8, 64, torch.float16),
        (2, 32, torch.float16),
        (3, 128, torch.bfloat16),
        (5, 32, torch.float32),
        (6, 128, torch.float16),
    ],
)
def test_bits_groups_and_dtypes(tmp_path, target, bits, group, dtype):
    reference = mlx_model(tie_word_embeddings=True)
    write_mlx(reference, tmp_path, {"group_size": group, "bits": bits, "mode": "affine"}, dtype)
    found = tlu.load_model(tmp_path, **target).session(**EXACT).feed(IDS, all_logits=True)
    assert mean_kl(found, reference_logits(reference, IDS)) < (2e-3 if "native" in target.values() else 1e-8)


def test_mxfp4_keeps_its_values(folder):
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes, exponents = torch.randint(16, (128, 4, 32)), torch.randint(118, 124, (128, 4))
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).byte().flatten(1).view(torch.uint32)
    tensors = {f"{UP}.weight": packed, f"{UP}.scales": exponents.byte(), f"{UP}.biases": None}
    edit_safetensors(folder / "model.safetensors", tensors)
    edit_json(folder / "config.json", quantization=FOUR_BITS | {UP: {"mode": "mxfp4"}})
    model, expected = (
        tlu.load_model(folder),
        torch.cat([fp4, -fp4])[codes] * 2.0 ** (exponents[..., None] - 127),
    )
    assert torch.equal(model.weights[f"{UP}.weight"], expected.flatten(1))
    assert "MXFP4" in str(model)


def test_modules_have_settings_of_their_own(tmp_path):
    own = {UP: {"group_size": None, "bits": 6}, "lm_head": {"group_size": 128, "bits": 8}}
    reference = mlx_model()
    write_mlx(reference, tmp_path, {"group_size": 32, "bits": 4, "model.embed_tokens": False, **own})
    assert_close(logits(tmp_path), reference_logits(reference, IDS))
    assert set(tlu.load_model(tmp_path)._engine.weights.formats()) == {
        "float32",
        *(f"mlx-{n}bit" for n in "468"),
    }


def test_fused_projections_stay_packed_and_routers_do_not(tmp_path):
    phi = tlu.load_model(write_mlx(mlx_model("phi3"), tmp_path / "phi", FOUR_BITS))
    assert phi._engine.weights.formats() == ["mlx-4bit"]
    granite = tlu.load_model(write_mlx(mlx_model("granitemoe"), tmp_path / "granite", FOUR_BITS))
    assert (
        granite._engine.weights.linears["model.layers.0.block_sparse_moe.router"].weight.dtype
        == torch.float32
    )


def test_a_peft_adapter_applies(tmp_path):
    reference = mlx_model()
    model = tlu.load_model(write_mlx(reference, tmp_path / "mlx", FOUR_BITS), backend="torch")
    tuned = peft_adapter(reference, tmp_path / "adapter")
    session = model.session(adapter=tlu.load_adapter(tmp_path / "adapter"), **EXACT)
    assert_close(session.feed(IDS, all_logits=True), reference_logits(tuned, IDS))


@pytest.mark.parametrize(
    "fields",
    [
        {"quantization": None},
        {"quantization_config": None},
        {"quantization_config": {"quant_method": "fp8"}},  # Of the checkpoint that was converted.
    ],
)
def test_either_section_is_enough(llama, folder, fields):
    edit_json(folder / "config.json", **fields)
    assert torch.equal(logits(folder), logits(llama))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mode": "mxfp4", "group_size": 32}, tlu.FormatError, "scales .* in uint8"),
        ({"mode": "mxfp4"}, tlu.UnsupportedError, "quantization.group_size is 64"),
        ({UP: {"mode": "nvfp4"}}, tlu.UnsupportedError, f"quantization.{UP}.mode is 'nvfp4'"),
        ({"bits": 1}, tlu.UnsupportedError, "quantization.bits is 1"),
        ({"group_size": 16}, tlu.UnsupportedError, "quantization.group_size is 16"),
        ({"rotation": "hadamard"}, tlu.UnsupportedError, "quantization is .*rotation"),
        ({"bits": "4"}, tlu.FormatError, "quantization.bits is '4'"),
        ({"bits": 8}, tlu.FormatError, "for 8 bits in groups of 64"),
        ({"bits": 8, "group_size": 32}, tlu.FormatError, r"is \[280, 64\], not \[280, 128\]"),
    ],
)
def test_settings_that_are_refused(folder, changes, error, message):
    edit_json(folder / "config.json", quantization=FOUR_BITS | changes, quantization_config=None)
    with pytest.raises(error, match=message):
        tlu.load_model(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_file": "model.py"}, "model_file"),
        ({"rope_traditional": True}, "rope_traditional"),
        ({"quantization": None, "quantization_config": None}, "is torch.uint32"),
        ({"quantization": None, "quantization_config": FOUR_BITS | {"quant_method": "gptq"}}, "'gptq'"),
    ],
)
def test_configs_that_are_refused(folder, fields, message):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(tlu.UnsupportedError, match=message):
        tlu.load_model(folder)


@pytest.mark.parametrize("part", ["weight", "scales", "biases"])
@pytest.mark.parametrize(
    "damage",
    [lambda x: None, lambda x: x[1:], lambda x: x[:, :0], lambda x: x[0, 0], lambda x: x.view(torch.int32)],
)
def test_a_damaged_module_is_named(folder, part, damage):
    path, name = folder / "model.safetensors", f"{UP}.{part}"
    edit_safetensors(path, {name: damage(load_file(path)[name])})
    with pytest.raises(tlu.Error, match=UP):
        tlu.load_model(folder)
