"""`attach` and `merge` under all that people do to modules. The oracle is PEFT, or the sum written out."""

import pickle
import threading
from copy import deepcopy

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_lm_utils as tlu
from support.adapters import factors, peft_adapter
from support.tiny import reference_logits, tiny_model
from torch_lm_utils.lora import update as update_module

WIDTH = 32
X = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))
IDS = list(range(0, 131, 7))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def lora(*paths, rows=WIDTH, **extra):
    state = {}
    for path in paths or ["0"]:
        state[f"{path}.lora_A.weight"] = 0.2 * torch.randn(2, WIDTH)
        state[f"{path}.lora_B.weight"] = 0.2 * torch.randn(rows, 2)
    return tlu.load_adapter(state | extra, lora_scaling=1.5)


def delta(adapter, path="0"):
    return 1.5 * adapter[path].b @ adapter[path].a


def stack(layer=nn.Linear, count=1):
    return nn.Sequential(*(layer(WIDTH, WIDTH) for _ in range(count)))


def with_delta(module, adapter):
    expected = deepcopy(module)
    for path in adapter:
        expected.get_submodule(path).weight.data += delta(adapter, path)
    return expected


def work_of(function):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        function()
    return counter.get_total_flops()


class Reader(nn.Module):
    """Reads its layer's weight, and never calls the layer."""

    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(WIDTH, WIDTH), read

    def forward(self, x):
        return self.read(x, self.layer.weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient.T @ ctx.saved_tensors[0]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Coded(nn.Linear):
    def __init__(self, inputs, outputs, dtype=torch.int8):
        super().__init__(inputs, outputs, bias=False)
        self.weight = nn.Parameter((self.weight * 500).round().to(dtype), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight.float() / 500)


LOW_RANK_READS = {
    "linear": F.linear,
    "matmul": lambda x, w: x @ w.T,
    "untransposed": lambda x, w: x @ w,
    "cast": lambda x, w: F.linear(x.to(w.dtype), w.to(x.device).float()) * w.shape[0],
}
READS = LOW_RANK_READS | {
    "einsum": lambda x, w: torch.einsum("ti,oi->to", x, w),
    "slice": lambda x, w: F.linear(x, torch.cat([w[:3], w[7:]])),
    "keywords": lambda x, w: F.linear(x, weight=w),
    "function": Product.apply,
}


@pytest.mark.parametrize("read", READS)
def test_a_parent_reads_the_adapted_weight_and_gradients_reach_both(read):
    module, adapter = Reader(READS[read]), lora("layer")
    tensors = module.layer.weight, *(factor.requires_grad_() for factor in adapter["layer"].factors)
    expected = READS[read](X, module.layer.weight + delta(adapter, "layer"))
    gradients = torch.autograd.grad(expected.square().mean(), tensors)
    with tlu.attach(module, adapter):
        result = module(X)
        result.square().mean().backward()
        with torch.inference_mode():
            assert_close(module(X), result)
    assert_close(result, expected, atol=1e-4, rtol=1e-4)
    assert_close([tensor.grad for tensor in tensors], list(gradients), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("read", LOW_RANK_READS)
def test_products_fold_nothing(read):
    module = Reader(READS[read])
    base = work_of(lambda: module(X))
    with tlu.attach(module, lora("layer")):
        assert work_of(lambda: module(X)) == base + 2 * len(X) * 2 * 2 * WIDTH


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_experts_in_every_implementation(experts, tmp_path):
    model = tiny_model("qwen3_moe", hidden_size=64, moe_intermediate_size=32, num_hidden_layers=1)
    weights = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    expected = peft_adapter(model, tmp_path, target_modules=[], target_parameters=weights)
    model.set_experts_implementation(experts)
    adapter = tlu.load_adapter(tmp_path)
    tlu.attach(model, adapter)
    assert_close(reference_logits(model, IDS), reference_logits(expected, IDS), atol=1e-4, rtol=0)
    if experts != "batched_mm":
        with FlopCounterMode(display=False) as counter:
            reference_logits(model, [1])
        assert not counter.get_flop_counts()["Global"].keys() & {
            torch.ops.aten.baddbmm,
            torch.ops.aten.addmm_,
        }


def test_the_fast_path_of_torchs_encoder_layer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True).eval()
    adapter = lora("self_attn.out_proj", "linear1")
    expected = with_delta(layer, adapter)
    with torch.no_grad(), tlu.attach(layer, adapter):
        assert_close(layer(X[None]), expected(X[None]))


def test_a_head_that_reads_the_embedding():
    table, a, b = nn.Embedding(9, WIDTH), torch.randn(2, 9), torch.randn(WIDTH, 2)
    module, expected = nn.Sequential(table), table.weight + (b @ a).T
    tlu.attach(module, tlu.load_adapter({"0.lora_embedding_A": a, "0.lora_embedding_B": b}, lora_scaling=1))
    assert_close(F.linear(X, table.weight), X @ expected.T, atol=1e-4, rtol=0)
    assert_close(F.embedding(torch.tensor([[3, 1]]), table.weight)[0], expected[[3, 1]])


@pytest.mark.parametrize("build", [lambda: stack(count=2), lambda: stack(Doubling, 2)])
def test_swaps_reach_a_compiled_model_and_compile_once(build):
    torch.compiler.reset()
    graphs, module = [], build()
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    base = compiled(X)
    for adapter in (lora(), lora(), lora("0", "1")):
        with tlu.attach(compiled, adapter):
            assert_close(compiled(X), module(X))
            assert not torch.allclose(compiled(X), base)
            adapter["0"].b.data.neg_()
            assert_close(compiled(X), module(X))
        assert compiled(X).equal(base)
    assert len(graphs) == 3 or type(module[0]) is Doubling


def test_a_compiled_model_takes_more_strengths_and_ranks_than_torch_would_recompile_for():
    torch.compiler.reset()
    module, adapter = stack(), lora()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    base = compiled(X)
    for step in range(2, 14):
        adapter = adapter + lora()
        with tlu.attach(compiled, adapter / step):
            assert_close(compiled(X), base + X @ adapter["0"].delta().T / step)
            with tlu.attach(compiled, None):
                assert compiled(X).equal(base)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True, "modules_to_save": ["norm"]},
        ),
        (
            "qwen3_moe",
            {"target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.gate.weight"]},
        ),
    ],
)
def test_a_compiled_transformers_model_has_one_graph(family, settings, tmp_path):
    torch.compiler.reset()
    model, ids = tiny_model(family, num_hidden_layers=1), torch.tensor([IDS])
    expected = peft_adapter(model, tmp_path, **settings)
    model.set_experts_implementation("batched_mm" if family == "qwen3_moe" else "eager")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad(), tlu.attach(model, tlu.load_adapter(tmp_path)):
        assert_close(compiled(ids, use_cache=False).logits, expected(ids).logits, atol=1e-4, rtol=0)


def test_a_compiled_parent_reads_the_adapted_weight():
    module, adapter = Reader(READS["matmul"]), lora("layer")
    compiled, expected = torch.compile(module, backend="eager", fullgraph=True), with_delta(module, adapter)
    compiled(X)
    with tlu.attach(module, adapter):
        assert_close(compiled(X), expected(X))


def step(module):
    optimizer = torch.optim.AdamW([module[0].weight], 0.1, fused=True)
    module[0].weight.grad = torch.ones(WIDTH, WIDTH)
    optimizer.step()


CHANGES = {
    "load": lambda module: module.load_state_dict(stack(count=2).state_dict()),
    "assign": lambda module: module.load_state_dict(stack(count=2).state_dict(), assign=True),
    "cast": lambda module: module.double(),
    "step": step,
    "data": lambda module: module[0].weight.data[3].neg_(),
    "in place": lambda module: module[0].weight.detach().mul_(3),
    "item": lambda module: module[0].weight.detach().__setitem__(2, 1.0),
    "out": lambda module: torch.full((WIDTH, WIDTH), 0.5, out=module[0].weight.detach()),
    "init": lambda module: module[0].reset_parameters(),
    "move": lambda module: accelerate.utils.set_module_tensor_to_device(module, "0.weight", "cpu"),
    "rewrap": lambda module: setattr(module[0], "weight", nn.Parameter(module[0].weight.detach())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_dora_and_replaced_weights_follow_the_module(change):
    module, magnitude, replaced = stack(count=2), 1 + torch.rand(WIDTH), torch.randn(WIDTH, WIDTH)
    adapter, base = lora(**{"0.lora_magnitude_vector": magnitude, "1.weight": replaced}), deepcopy(module)
    with tlu.attach(module, adapter):
        module(X)
        for target in (module, base):
            torch.manual_seed(1)
            CHANGES[change](target)
        x, weight = X.to(base[0].weight.dtype), base[0].weight + delta(adapter)
        hidden = F.linear(x, magnitude[:, None] * F.normalize(weight), base[0].bias)
        assert_close(module(x), F.linear(hidden, replaced.to(x), base[1].bias), atol=1e-4, rtol=0)
        assert_close(module.state_dict(), base.state_dict(), atol=0, rtol=0)
    assert module(x).equal(base(x))
    assert {type(parameter) for parameter in module.parameters()} == {nn.Parameter}


def test_a_write_that_would_be_lost_raises():
    module = stack()
    with torch.no_grad(), tlu.attach(module, lora()), pytest.raises(tlu.AdapterError, match=r"weight\.data"):
        module[0].weight[0].zero_()


def test_tying_again_and_saving_keep_the_base_model(tmp_path):
    base = tiny_model(tie_word_embeddings=True, num_hidden_layers=1)
    expected, model = peft_adapter(base, tmp_path / "a", target_modules=["embed_tokens"]), deepcopy(base)
    with tlu.attach(model, tlu.load_adapter(tmp_path / "a")):
        model.tie_weights()
        assert_close(reference_logits(model, IDS), reference_logits(expected, IDS), atol=1e-4, rtol=0)
        model.save_pretrained(tmp_path / "m")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert_close(saved.state_dict(), base.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("layer", [nn.Linear, Doubling])
@pytest.mark.parametrize("clone", [deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_has_the_adapter_and_a_handle_of_its_own(clone, layer):
    module = stack(layer)
    base, handle = module(X), tlu.attach(module, lora())
    copy, copied_handle = clone((module, handle))
    assert copy(X).equal(module(X))
    copied_handle.remove()
    assert copy(X).equal(base) and not module(X).equal(base)


def test_functional_calls_and_export():
    module, other, adapter = stack(), stack(), lora()
    expected, expected_other = with_delta(module, adapter), with_delta(other, adapter)
    tlu.attach(module, adapter)
    assert_close(torch.func.functional_call(module, dict(other.named_parameters()), X), expected_other(X))
    assert_close(torch.export.export(module, (X,)).module()(X), expected(X))
    assert_close(torch.func.jacrev(module)(X[0]), expected[0].weight)


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda x: prune.l1_unstructured(x, "weight", 9)]
)
def test_a_computed_weight_takes_attach_but_no_merge(wrap):
    module, adapter = nn.Sequential(wrap(nn.Linear(WIDTH, WIDTH))), lora()
    base = module(X)
    with tlu.attach(module, adapter):
        assert_close(module(X), base + X @ delta(adapter).T)
    with pytest.raises(tlu.AdapterError, match=r"0\.weight is no parameter"):
        tlu.merge(module, adapter)
    assert module(X).equal(base)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_a_linear_with_its_own_forward_follows_peft(settings, tmp_path):
    module = stack(Doubling)
    expected = peft_adapter(module, tmp_path, target_modules=["0"], **settings)
    tlu.attach(module, tlu.load_adapter(tmp_path))
    with pytest.raises(RuntimeError, match="shapes"):
        module(X.T)
    assert_close(module(X), expected(X))
    assert not module[0].weight.equal(module[0].weight.data)


def test_one_threads_call_does_not_hide_the_adapter_from_another():
    seen = []

    class Waiting(nn.Linear):
        def forward(self, x):
            thread = threading.Thread(target=lambda: seen.append(self.weight.clone()))
            thread.start()
            thread.join()
            return super().forward(x)

    module, adapter = stack(Waiting), lora()
    expected = with_delta(module, adapter)
    with tlu.attach(module, adapter):
        assert_close(module(X), F.linear(X, expected[0].weight, expected[0].bias))
    assert_close(seen[0], expected[0].weight)


def quantised(kind):
    if kind != "subclass":
        return nn.Sequential(Coded(WIDTH, WIDTH, kind))
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    module = stack()
    quantize_(module, Int8WeightOnlyConfig())
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn, "subclass"], ids=str)
def test_a_quantised_layer_takes_attach_but_no_merge(kind):
    module, adapter = quantised(kind), lora()
    base = module(X)
    with tlu.attach(module, adapter):
        assert_close(module(X), base + X @ delta(adapter).T)
        if kind == "subclass":
            assert_close(module[0].weight + 0, module[0].weight.data.dequantize() + delta(adapter))
    with pytest.raises(tlu.AdapterError, match="0 is quantised"):
        tlu.merge(module, adapter)
    assert module(X).equal(base)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    "read",
    [
        lambda x, w: F.linear(x, w.float() / 500),
        lambda x, w: x @ w.detach().T.to(x.dtype),
        lambda x, w: w.data_ptr(),
    ],
)
def test_a_parent_cannot_use_codes_past_their_adapter(read, dtype):
    module, adapter = Reader(read), lora("layer")
    module.layer = Coded(WIDTH, WIDTH, dtype)
    adapter["layer"].a.requires_grad_()
    with tlu.attach(module, adapter):
        with pytest.raises(tlu.AdapterError, match="outside a call of that layer"):
            module(X)
        with pytest.raises(Exception, match="outside a call of that layer"):  # The compiler may wrap it.
            torch.compile(module, backend="eager")(X)
        with tlu.attach(module, None):
            module(X)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_parent_may_look_at_codes_and_call_their_layer(is_compiled):
    layer, adapter = Coded(WIDTH, WIDTH), lora("layer")
    module = Reader(lambda x, w: layer(x.to(w.device)[:, : w.shape[1]]) * w.dtype.itemsize * w.factor)
    module.layer, layer.weight.factor = layer, 1
    expected = 2 * (layer(X) + X @ delta(adapter, "layer").T)
    with tlu.attach(module, adapter):
        layer.weight.factor = 2
        module.load_state_dict(deepcopy(module).state_dict())
        assert_close((torch.compile(module, backend="eager") if is_compiled else module)(X), expected)
    assert layer.weight.factor == 2


@pytest.mark.parametrize("apply", [tlu.attach, tlu.merge])
def test_layers_that_peft_has_wrapped_are_refused_as_such(apply, llama, tmp_path):
    wrapped = peft_adapter(llama, tmp_path)
    expected, adapter = reference_logits(wrapped, IDS), tlu.load_adapter(tmp_path)
    for module in (wrapped, wrapped.get_base_model()):
        with pytest.raises(tlu.AdapterError, match=r"PEFT has wrapped.*unload\(\)"):
            apply(module, adapter)
    apply(base := wrapped.unload(), adapter)
    assert_close(reference_logits(base, IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_an_equal_adapter_is_not_doubled_across_a_block_with_none(order):
    module, adapter, other = stack(), lora(), lora()
    without, expected = with_delta(module, other)(X), with_delta(with_delta(module, adapter), other)(X)
    handles = [tlu.attach(module, adapter)]
    tlu.attach(module, other)
    for equal in (1.0 * adapter, adapter):
        with tlu.attach(module, None):
            handles.append(tlu.attach(module, equal))
    for handle in handles[::order]:
        assert_close(module(X), expected)
        handle.remove()
    assert_close(module(X), without)


def test_dora_on_codes_is_refused():
    with pytest.raises(tlu.AdapterError, match="quantised layer, because it has DoRA"):
        tlu.attach(stack(Coded), lora(**{"0.lora_magnitude_vector": torch.ones(WIDTH)}))


@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "modules_to_save": ["norm"]}])
def test_an_offloaded_model_takes_attach_but_no_merge(settings, llama, tmp_path):
    expected, model = peft_adapter(llama, tmp_path, **settings), deepcopy(llama)
    accelerate.cpu_offload(model, torch.device("cpu"))
    adapter, ids = tlu.load_adapter(tmp_path), torch.tensor([IDS])
    with torch.no_grad():
        with tlu.attach(model, adapter):
            for _ in range(2):
                assert_close(model(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)
        with pytest.raises(tlu.AdapterError, match=r"layers\.0\..* is offloaded"):
            tlu.merge(model, adapter)
        assert model(ids).logits.equal(llama(ids).logits)


def test_a_module_that_is_offloaded_under_an_adapter_loses_it_with_the_block():
    module, adapter = stack(), lora()
    base = module(X)
    with tlu.attach(module, adapter):
        accelerate.cpu_offload(module, torch.device("cpu"))
        assert_close(module(X), base + X @ delta(adapter).T)
    assert_close(module(X), base)


def test_a_merge_that_rounding_would_lose_is_refused():
    module, adapter = stack().bfloat16(), 0.001 * lora()
    weight = module[0].weight
    with pytest.raises(tlu.AdapterError, match=r"round most of it away.*module\.float\(\)"):
        tlu.merge(module, adapter)
    assert module[0].weight is weight
    assert tlu.merge(module, 0 * adapter)[0].weight.equal(weight)
    merged = tlu.merge(module.float(), adapter)[0].weight
    assert_close(1000 * (merged - weight), delta(adapter), atol=1e-4, rtol=0)


def test_blocks_nest_and_a_handle_works_again():
    module, first, second = stack(), lora(), lora()
    base = module(X)

    def assert_has(*adapters):
        assert_close(module(X), base + sum(X @ delta(adapter).T for adapter in adapters))

    handle = tlu.attach(module, first)
    for _ in range(2):
        with handle:
            with handle, tlu.attach(module, first):
                assert_has(first)
            equal = deepcopy(first)
            with tlu.attach(module, equal):
                equal["0"].b.neg_()
                assert_has(equal)
            with tlu.attach(module, None):
                assert module(X).equal(base)
                with tlu.attach(module, second):
                    assert_has(second)
                with handle:
                    assert_has(first)
            with tlu.attach(module, second):
                assert_has(first, second)
            assert_has(first)
        assert module(X).equal(base)
    assert repr(handle) == "Attachment(an adapter of 1 modules, removed from Sequential)"
    with pytest.raises(AttributeError, match="adapter"):
        handle.adapter = second


def test_adapters_that_have_no_sum_are_refused_when_they_meet():
    module, dora, plain = stack(), lora(**{"0.lora_magnitude_vector": torch.ones(WIDTH)}), lora()
    expected = with_delta(module, plain)(X)
    handle = tlu.attach(module, dora)
    with tlu.attach(module, None):
        tlu.attach(module, plain)
    with pytest.raises(tlu.AdapterError, match="DoRA"):
        module(X)
    handle.remove()
    assert_close(module(X), expected)


def test_adapters_on_a_module_and_on_its_child_come_off_in_any_order():
    module, outer, inner = nn.Sequential(stack()), lora("0.0"), lora()
    expected = with_delta(module[0], inner)
    handle = tlu.attach(module, outer)
    tlu.attach(module[0], inner)
    assert_close(module(X), expected(X) + X @ delta(outer, "0.0").T)
    handle.remove()
    assert_close(module(X), expected(X))


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "lm_head"]}]
)
def test_the_factors_get_pefts_gradients(settings, llama, tmp_path):
    expected, model, ids = peft_adapter(llama, tmp_path, **settings), deepcopy(llama), torch.tensor([IDS])
    adapter = tlu.load_adapter(tmp_path)
    tlu.attach(model, adapter)
    ours = [factor.requires_grad_() for path in factors(expected) for factor in adapter[path].factors]
    theirs = [
        parameter.requires_grad_()
        for path in factors(expected)
        for name, parameter in expected.base_model.model.get_submodule(path).named_parameters()
        if name.startswith(("lora_A", "lora_B", "lora_embedding"))
    ]
    gradients = torch.autograd.grad(model(ids, labels=ids).loss, ours)
    assert_close(gradients, torch.autograd.grad(expected(ids, labels=ids).loss, theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_model_fused", [False, True])
def test_factors_that_are_fused_or_split_train(is_model_fused):
    separate, fused = {"gate_proj": WIDTH, "up_proj": WIDTH}, {"gate_up_proj": 2 * WIDTH}
    in_model, in_adapter = (fused, separate) if is_model_fused else (separate, fused)
    mlp = nn.ModuleDict({name: nn.Linear(WIDTH, rows) for name, rows in in_model.items()})
    adapter = lora(*(f"mlp.{name}" for name in in_adapter), rows=max(in_adapter.values()))

    def run():
        return torch.cat([layer(X) for layer in mlp.values()], 1)

    base = run()
    with torch.no_grad():
        tlu.attach(nn.ModuleDict({"mlp": mlp}), adapter)
    optimizer = torch.optim.SGD([update.b.requires_grad_() for update in adapter.values()], 0.1, fused=True)
    for _ in range(2):
        run().square().mean().backward()
        optimizer.step()
    assert all(update.b.grad.any() for update in adapter.values())
    expected = base + X @ torch.cat([delta(adapter, path) for path in adapter]).T
    assert_close(run(), expected)
    assert_close(torch.compile(run, backend="eager", fullgraph=True)(), expected)


def test_each_adapter_costs_the_same_to_attach(monkeypatch):
    reads, tensors = [], update_module.Update.tensors
    monkeypatch.setattr(update_module.Update, "tensors", lambda self: reads.append(self) or tensors(self))
    monkeypatch.setattr(update_module.Update, "rank", property(lambda self: reads.append(self) or 2))
    module, adapters, costs = stack(), [lora() for _ in range(20)], []
    expected = module(X) + X @ sum(map(delta, adapters)).T
    for adapter in adapters:
        reads.clear()
        tlu.attach(module, adapter)
        costs.append(len(reads))
    assert len(set(costs[2:])) == 1
    assert_close(module(X), expected)


def test_an_adapter_on_another_device_warns_of_the_copies():
    module, adapter = stack(), lora()
    with pytest.warns(UserWarning, match=r"adapter\.to\('cpu'\)") as caught:
        tlu.attach(module, adapter.to("meta"))
    assert caught[0].filename == __file__


@torch.no_grad()
def test_a_padded_batch_in_an_encoder_whose_first_layer_is_not_adapted():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), 2).eval()
    adapter = tlu.new_adapter(encoder, layers=1)
    for factor in adapter.parameters():
        factor.normal_(std=0.1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = tlu.merge(deepcopy(encoder), adapter)(X[None, :3])
    with tlu.attach(encoder, adapter):
        assert_close(encoder(X.repeat(2, 1, 1), src_key_padding_mask=padding)[1:, :3], expected)
    assert encoder.use_nested_tensor
