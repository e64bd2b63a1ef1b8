"""What people do to a module after `quantize_module`."""

import io
import pickle
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.modules import assert_near, float_twin, formats, gpt2, logits, mlp
from support.tiny import tiny_model

X = torch.linspace(-2, 2, 150).view(3, 50).sin()
FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed_module_v1.pt"
pytestmark = pytest.mark.filterwarnings("ignore:A quantised weight was written to", "ignore:fan_in_fan_out")


@pytest.fixture
def model():
    return tlu.quantize_module(gpt2(), "int4")


@pytest.fixture
def module():
    return tlu.quantize_module(mlp(), "int8")


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_saved_state_dict_loads(model, is_quantized, assign):
    file = saved(model.state_dict())
    assert len(file.getvalue()) < 0.4 * len(saved(gpt2().state_dict()).getvalue())
    other = tlu.quantize_module(gpt2(1), "int8") if is_quantized else gpt2(1)
    other.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    if is_quantized or assign:
        assert formats(other).items() >= formats(model).items()
        assert torch.equal(logits(other), logits(model))
    else:
        assert torch.equal(logits(other), logits(float_twin(model)))


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_packed_tied_and_independent(model, copy):
    other, expected = copy(model), logits(model)
    assert formats(other) == formats(model) and other.lm_head.weight is other.transformer.wte.weight
    assert torch.equal(logits(other), expected)
    other.lm_head.weight.data.mul_(2)
    assert torch.equal(logits(model), expected)
    assert torch.equal(copy(other).transformer.wte.weight, 2 * model.lm_head.weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_keeps_it_packed_and_tied(model, dtype):
    before, expected = formats(model), logits(model)
    model.to("cpu").to(dtype)
    assert formats(model) == before and model.lm_head.weight is model.transformer.wte.weight
    assert model.dtype == model.lm_head.weight.dtype == dtype
    assert_near(logits(model), expected.to(dtype), 0.04)
    assert_near(logits(tlu.quantize_module(gpt2().to(dtype), "int8")), logits(gpt2()).to(dtype), 0.04)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_peft_trains_on_top_and_merges_exactly(model, use_dora, safe_merge):
    original, expected = deepcopy(model), logits(model)
    config = peft.LoraConfig(target_modules=["c_attn", "c_fc"], use_dora=use_dora, init_lora_weights=False)
    adapted = []
    for base in (model, float_twin(model)):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(base, deepcopy(config)))
        logits(adapted[-1]).square().mean().backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in adapted
    ]
    assert_near(*gradients, 0.05)
    assert len(formats(model)) == 9
    ours, theirs = (each.merge_and_unload(safe_merge=safe_merge).state_dict() for each in adapted)
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[name] + 0, tensor)
    assert torch.equal(logits(original), expected)


def test_attach_and_merge_equal_peft(model, tmp_path):
    oracle = peft_adapter(float_twin(model), tmp_path, target_modules=["c_attn", "c_fc", "wte"])
    adapter, before = tlu.load_adapter(tmp_path), logits(model)
    with tlu.attach(model, adapter):
        assert_near(logits(model), logits(oracle), 0.04)
    assert torch.equal(logits(model), before)
    assert_near(logits(tlu.merge(model, adapter)), logits(oracle), 0.04)


def test_a_module_is_quantised_under_its_adapter(tmp_path):
    base = tiny_model(num_hidden_layers=1)
    adapted = peft_adapter(base, tmp_path)
    expected = logits(adapted)
    assert not any("lora" in name for name in formats(tlu.quantize_module(adapted, "int8")))
    assert_near(logits(adapted), expected, 0.04)
    with tlu.attach(base, tlu.load_adapter(tmp_path)):
        assert_near(logits(tlu.quantize_module(base, "int8")), expected, 0.04)
    assert len(formats(base)) == 8


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.T,
        lambda w: w[3],
        lambda w: w[17:40, 5:9].sum(0),
        lambda w: w[torch.tensor([60, 2])],
        lambda w: w.view(-1)[75:200:3],
        lambda w: w.reshape(7, 10, 50).permute(2, 0, 1).contiguous(),
        lambda w: w.chunk(2)[1].double(),
        lambda w: w.norm(dim=1),
        lambda w: w[:0],
        lambda w: w.new_ones(3) + torch.ones_like(w)[0, :3],
        lambda w: w @ X.T,
        lambda w: torch.einsum("bi,oi->bo", X, w),
        lambda w: X @ w[19:61].T,
        lambda w: nn.functional.linear(input=X, weight=w[16:40]),
        lambda w: torch.addmm(torch.ones(70), X, w.T, alpha=2),
        lambda w: torch.tensor(w.tolist()) + torch.tensor(w.numpy()) + torch.from_dlpack(w) + w[1, 2].item(),
    ],
)
def test_a_parent_can_read_the_weight_in_any_way(module, read, mode):
    floats = module[0].weight.dequantize()
    with mode():
        assert_near(read(module[0].weight), read(floats))
    assert len(formats(module)) == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1e-4),
        lambda w: w.__setitem__((slice(None), slice(3, 9)), 0),
        lambda w: w.data.T[5].zero_(),
        lambda w: torch.mul(w, 2, out=w),
        lambda w: torch._foreach_mul_([w], 3),
        lambda w: nn.init.constant_(w, 0.5),
        lambda w: setattr(w, "data", w.data * 2),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_exact_and_reaches_every_view(module, write, mode):
    twin = float_twin(module)
    states = module.state_dict(), twin.state_dict()
    with mode():
        for each in (module, twin):
            write(each[0].weight)
    assert torch.equal(module[0](X), twin[0](X))
    assert torch.equal(*(state["0.weight"] for state in states))


def test_floats_load_exactly_with_a_warning_and_can_be_packed_again(module):
    with pytest.warns(UserWarning, match="held as floats"):
        module.load_state_dict(mlp(1).state_dict())
    assert torch.equal(module(X), mlp(1)(X))
    assert torch.equal(tlu.quantize_module(module, "int8")(X), tlu.quantize_module(mlp(1), "int8")(X))


def test_packing_again_is_refused_where_it_would_undo_a_change():
    module = tlu.quantize_module(mlp(), "int4")
    module[0].weight.data += 1e-4 * torch.randn(70, 50)
    with pytest.raises(tlu.UnsupportedError, match=r"0\.weight again would keep only"):
        tlu.quantize_module(module, "int4")


def test_a_weight_that_is_unfrozen_trains_as_a_float_one(module):
    twin = float_twin(module)
    for each in (module, twin):
        optimizer = torch.optim.SGD(each.requires_grad_().parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            each(X).square().mean().backward()
            optimizer.step()
    assert_near(module[0].weight.grad, twin[0].weight.grad)
    assert_near(module(X), twin(X))


def test_other_formats_get_the_dequantised_floats(model, module, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(float_twin(model))) and len(formats(model)) == 9
    assert "lm_head.weight" not in tlu.open_tensors(tmp_path)
    for index, save in enumerate((safetensors.torch.save_file, tlu.save_tensors)):
        save(module.state_dict(), path := tmp_path / f"{index}.safetensors")
        assert torch.equal(safetensors.torch.load_file(path)["2.weight"], module[2].weight)


def test_autocast_gives_its_dtype(model):
    with torch.autocast("cpu"):
        assert_near(logits(model), logits(float_twin(model)), 0.04)


def test_it_compiles_whole_and_notices_a_write(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    gain = model.transformer.h[0].ln_1.weight
    ours, eager = (torch.autograd.grad(logits(each).square().sum(), gain)[0] for each in (compiled, model))
    assert_near(ours, eager)
    layer = model.transformer.h[0].mlp.c_fc
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.ones(2, 54)
    assert compiled(x).any()
    layer.weight.data.zero_()
    assert not compiled(x).any()


def test_only_weights_of_one_layout_share_a_cached_graph():
    def key(quantize, view=lambda weight: weight):
        return view(tlu.quantize_module(nn.Linear(32, 32), quantize).weight)._stable_hash_for_caching()

    assert key("int8") == key("int8")
    assert len({key("int8"), key("int4"), key("int8", torch.t), key("int8", torch.Tensor.half)}) == 4


def test_it_exports_and_works_in_torch_func(module):
    assert torch.equal(torch.export.export(module, (X,)).module()(X), module(X))
    assert_near(*(torch.func.vmap(torch.func.jacrev(each))(X) for each in (module, float_twin(module))))


def test_it_prints_its_values_and_format(module):
    weight, floats = module[0].weight, module[0].weight.dequantize()
    assert str(weight[0, :3]) == f"{floats[0, :3]}, stored as int8"
    assert f"{weight[1, 2]:.3f}" == f"{floats[1, 2]:.3f}"


def test_it_moves_to_another_device(module):
    assert module.to("meta")(X.to("meta")).shape == (3, 21)
    module.to_empty(device="cpu").load_state_dict(mlp().state_dict())
    assert torch.equal(module(X), mlp()(X))


def test_reshaping_in_place_is_refused(module):
    with pytest.raises(tlu.UnsupportedError, match="t_ cannot reshape"):
        module[0].weight.t_()


def test_a_released_pickle_still_loads():
    stored = torch.load(FIXTURE, weights_only=True)
    for name, tensor in stored["packed"].items():
        assert torch.equal(tensor, stored["floats"][name])
    with mock.patch("torch_lm_utils.nn.packed_storage._VERSION", 99):
        newer = pickle.dumps(stored["packed"])
    with pytest.raises(tlu.FormatError, match="version 99"):
        pickle.loads(newer)


def test_a_module_that_outlives_the_interpreter_prints_nothing():
    """As one does in the caches of torch.compile's default backend."""
    program = (
        "import ctypes, torch, torch_lm_utils as tlu\n"
        "module = tlu.quantize_module(torch.nn.Sequential(torch.nn.Linear(64, 64)), 'int8')\n"
        "module(torch.ones(64))\n"
        "ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"nanobind" not in done.stderr
