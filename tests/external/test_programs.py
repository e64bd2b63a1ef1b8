import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch_lm_utils as tlu
from support.stored import assert_same, count_refusals, damaged_bytes, handles_under, linux_only, mapped_file
from torch_lm_utils import external


class Layer(nn.Module):
    """A parameter, both kinds of buffer and a plain constant, two of them rows of one bf16 tensor."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        fused = torch.randn(3 * 128, 128).bfloat16()
        self.linear = nn.Linear(128, 128)
        self.register_buffer("query", fused[:128])
        self.register_buffer("key", fused[128:256], persistent=False)
        self.gain = torch.randn(128).bfloat16()

    def forward(self, x):
        with torch.no_grad():
            x = x @ self.query.float().t()
        return self.linear(x @ self.key.float()) * self.gain


class Cache(nn.Module):
    """Two equal buffers that the graph writes to, one of them through a view."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 4))
        self.register_buffer("values", torch.zeros(2, 4))

    def forward(self, x):
        self.keys[0].add_(x)
        with torch.no_grad():
            self.values.sub_(2 * x)
        return self.keys + 3 * self.values


def constants(program):
    return {**program.state_dict, **program.constants}


@pytest.fixture(scope="module")
def layer():
    return Layer()


@pytest.fixture(scope="module")
def program(layer):
    return torch.export.export(layer, (torch.ones(1, 128),))


@linux_only
@pytest.mark.parametrize("mode", ["separate", "combined"])
def test_two_programs_share_one_mapped_copy(tmp_path, layer, program, mode):
    external.externalize(program, tmp_path / "1.pt2", mode=mode)
    prompt = torch.export.export(layer, (torch.ones(8, 128),))
    report = external.externalize(prompt, tmp_path / "8.pt2", mode=mode)
    assert (report.written, report.reused) == ((), ("gain", "key", "linear.bias", "linear.weight", "query"))
    assert (tmp_path / "8.pt2").stat().st_size < layer.linear.weight.nbytes / 2

    loaded = {rows: external.internalize(tmp_path / f"{rows}.pt2") for rows in (1, 8)}
    for name in report.reused:
        assert constants(loaded[1])[name].data_ptr() == constants(loaded[8])[name].data_ptr()
        assert mapped_file(constants(loaded[1])[name]).parent == tmp_path / "weight"
    for rows in (1, 8):
        x = torch.randn(rows, 128)
        assert torch.equal(loaded[rows].module()(x), layer(x))
    del loaded
    assert handles_under(tmp_path) == (0, 0)


def test_the_given_program_is_not_changed(tmp_path, program):
    before = copy.deepcopy(constants(program))
    external.externalize(program, tmp_path / "p.pt2")
    assert_same(constants(program), before)


@pytest.mark.filterwarnings("ignore:No complete tensor found")  # torch's, on the slice left in the archive
def test_constants_go_out_and_come_back_one_by_one(tmp_path, layer, program):
    path, x = tmp_path / "p.pt2", torch.randn(1, 128)
    external.externalize(program, path, names=["query", "linear.weight"])
    assert_same(external.load(path), {"query": layer.query, "linear.weight": layer.linear.weight})
    partial = external.internalize(path, names=["query"])
    assert torch.equal(partial.state_dict["query"], layer.query)
    with pytest.raises(RuntimeError):
        partial.module()(x)
    external.internalize(path, names=["linear.weight"], into=partial)
    assert torch.equal(partial.module()(x), layer(x))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_state_that_a_graph_writes_is_not_shared(tmp_path, functional):
    x = torch.arange(4.0)
    program = torch.export.export(Cache(), (x,))
    external.externalize(program.run_decompositions({}) if functional else program, tmp_path / "p.pt2")
    for module in [external.internalize(tmp_path / "p.pt2").module() for _ in range(2)]:
        eager = Cache()
        for _ in range(2):
            assert torch.equal(module(x), eager(x))


def test_state_that_is_written_under_two_names_stays_one(tmp_path):
    def aliased():
        cache = Cache()
        cache.values = cache.keys[:1]
        return cache

    x = torch.arange(4.0)
    external.externalize(torch.export.export(aliased(), (x,)), tmp_path / "p.pt2")
    assert torch.equal(external.internalize(tmp_path / "p.pt2").module()(x), aliased()(x))


def test_a_constant_keeps_the_strides_that_the_graph_relies_on(tmp_path):
    class Transposed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.arange(6.0).reshape(2, 3).t())

        def forward(self, x):
            return self.table.t().view(-1) + x

    x = torch.ones(6)
    external.externalize(torch.export.export(Transposed(), (x,)), tmp_path / "p.pt2")
    assert torch.equal(external.internalize(tmp_path / "p.pt2").module()(x), Transposed()(x))


@pytest.mark.parametrize("mode", ["embedded", "separate"])
def test_a_program_is_verified_and_moved_like_a_model(tmp_path, layer, program, mode):
    external.externalize(program, tmp_path / "old/p.pt2", mode=mode)
    external.move(tmp_path / "old/p.pt2", tmp_path / "new/q.pt2")
    x = torch.randn(1, 128)
    assert external.verify(tmp_path / "new/q.pt2") == 5
    assert torch.equal(external.internalize(tmp_path / "new/q.pt2").module()(x), layer(x))


def test_an_archive_holds_no_local_path_and_the_program_keeps_its_traces(tmp_path):
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) + 1

    program = torch.export.export(Branches(), (torch.ones(2),))
    external.externalize(program, tmp_path / "p.pt2")
    assert __file__.encode() not in (tmp_path / "p.pt2").read_bytes()
    assert any(__file__ in (node.stack_trace or "") for node in program.graph.nodes)


def test_mistakes_are_named(tmp_path, layer, program):
    with pytest.raises(TypeError, match="got a Layer"):
        external.externalize(layer, tmp_path / "p.pt2")
    with pytest.raises(ValueError, match=r"no constant \['qeury'\]"):
        external.externalize(program, tmp_path / "p.pt2", names=["qeury"])
    external.save(layer, tmp_path / "m.json")
    with pytest.raises(tlu.FormatError, match="no program"):
        external.internalize(tmp_path / "m.json")
    torch.save({}, tmp_path / "plain.pt2")
    with pytest.raises(tlu.FormatError, match="holds no manifest"):
        external.internalize(tmp_path / "plain.pt2")


def test_a_mutated_archive_gives_only_our_errors(tmp_path, program):
    path = tmp_path / "p.pt2"
    external.externalize(program, path)
    assert count_refusals(path, damaged_bytes(path.read_bytes(), 400), lambda: external.verify(path)) > 50


def test_importing_brings_in_nothing_slow():
    script = (
        "import sys, torch; before = set(sys.modules); import torch_lm_utils.external; "
        "print(*set(sys.modules) - before)"
    )
    added = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "torch_lm_utils.external" in added
    assert not added & {"torch._dynamo", "huggingface_hub", "filelock", "sympy"}
