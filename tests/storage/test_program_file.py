"""Every payload here only makes a marker file in the test's own folder."""

import io
import json
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_lm_utils as tlu
from support.stored import count_refusals, damaged_bytes
from torch_lm_utils import external
from torch_lm_utils.storage.formats.program_file import load_program

GRAPH, EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS, CONSTANTS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
TOUCH = "open('marker', 'w').close()"


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(3, 3), torch.arange(3.0)

    def forward(self, x, *, mode):
        return self.linear(x) * self.gain


class Varied(nn.Module):
    """Dynamic shapes, guards, control flow, text arguments, infinities and nested outputs."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"first-half": nn.Linear(3, 3)})

    def forward(self, x, target, options):
        with torch.no_grad():
            x = torch.einsum("ij,jk->ik", x, target).clamp(-torch.inf, options["limit"])
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.parts["first-half"](x),))
        scale = 2 if x.shape[0] % 2 == 0 else 3
        return {"rows": x[: x.shape[0] // 2] * scale, "more": [x.flatten(), x[x > 0]]}


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


@pytest.fixture(scope="module")
def members():
    file = io.BytesIO()
    torch.export.save(torch.export.export(Small(), (torch.ones(2, 3),), {"mode": "fast"}), file)
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("marks_as_enum", "marks_as_factory"):
        Path(f"{name}.py").write_text(TOUCH, encoding="utf-8")


def write(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("program.pt2", "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(f"archive/{name}", content)
    return Path("program.pt2")


def edited(members, member, path, value):
    """`members`, with the JSON value at a path such as `a/0/b` replaced."""
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("/"))
    document = holder = json.loads(members[member])
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return members | {member: json.dumps(document)}


def replaced(members, old, new):
    """`members`, with a string replaced throughout the graph."""
    return members | {GRAPH: members[GRAPH].decode().replace(json.dumps(old), json.dumps(new))}


def saved_by_torch(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def pickled_weight(members):
    members = edited(members, WEIGHTS, "config/linear.weight/use_pickle", True)
    name = json.loads(members[WEIGHTS])["config"]["linear.weight"]["path_name"]
    return members | {f"data/weights/{name}": saved_by_torch(Touch())}


def opaque_constant(members):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members = edited(members, CONSTANTS, "config/other", entry)
    return members | {"data/constants/opaque_obj_0": pickle.dumps(Touch())}


def with_tree(members, kind, context):
    tree = json.dumps([1, {"type": kind, "context": context, "children_spec": []}])
    return edited(members, GRAPH, "graph_module/module_call_graph/0/signature/out_spec", tree)


def with_call(members, target, *arguments):
    inputs = [{"name": name, "arg": argument, "kind": kind} for name, argument, kind in arguments]
    node = {"target": target, "inputs": inputs, "outputs": [], "metadata": {}}
    nodes = json.loads(members[GRAPH])["graph_module"]["graph"]["nodes"]
    return edited(members, GRAPH, "graph_module/graph/nodes", [node, *nodes])


def with_size(members, expression):
    size = {"as_expr": {"expr_str": expression, "hint": None}}
    return edited(members, GRAPH, "graph_module/graph/tensor_values/x/sizes/0", size)


ENUM = json.dumps([{"__enum__": True, "fqn": "marks_as_enum:E", "name": "A"}])
FACTORY = {"default_factory_module": "marks_as_factory", "default_factory_name": "f", "dict_context": []}
FILE = ("filename", {"as_string": "marker"}, 1), ("shared", {"as_bool": True}, 1), ("size", {"as_int": 1}, 1)
NAMES = "graph_module/module_call_graph/0/signature/forward_arg_names/1"

# What the refusal names, and the payload. torch's own loader runs each of these.
PAYLOADS = {
    "pickled constant 'linear.weight'": pickled_weight,
    "member 'data/constants/opaque_obj_0'": opaque_constant,
    "member 'data/weights/model.pt'": lambda m: m | {"data/weights/model.pt": saved_by_torch(Touch())},
    "pickled example inputs": lambda m: m | {EXAMPLES: saved_by_torch(Touch())},
    "guards_code": lambda m: edited(m, GRAPH, "guards_code", ["open(chr(109) + 'arker', 'w').close()"]),
    "expr_str .open": lambda m: with_size(m, TOUCH),
    "expr_str .Max": lambda m: with_size(m, f"Max({TOUCH!r}, Integer(1))"),
    "out_spec .*enum": lambda m: with_tree(m, "builtins.dict", ENUM),
    "out_spec .*factory": lambda m: with_tree(m, "collections.defaultdict", FACTORY),
    "as_string": lambda m: replaced(m, "fast", f"fast' and {TOUCH} and '"),
}


@pytest.mark.parametrize("named", PAYLOADS)
def test_what_could_run_code_is_refused_by_name(members, named):
    with pytest.raises(tlu.FormatError, match=f"program.pt2 is refused, because .*{named}.* could run code"):
        load_program(write(PAYLOADS[named](members)))
    assert not Path("marker").exists()


@pytest.mark.release  # It holds for the pinned torch, and another may have closed some of these routes.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("named", PAYLOADS)
def test_the_payloads_are_live(members, named):
    with suppress(Exception):
        torch.export.load(write(PAYLOADS[named](members))).module()(torch.ones(2, 3), mode="fast")
    assert Path("marker").exists()


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("member 'data/aotinductor", lambda m: m | {"data/aotinductor/model/model.so": b""}),
        ("member 'models/other.json'", lambda m: m | {"models/other.json": m[GRAPH]}),
        (
            "target 'torch.os.mkdir'",
            lambda m: with_call(m, "torch.os.mkdir", ("", {"as_string": "marker"}, 1)),
        ),
        (
            "target 'torch.ops.aten.from_file",
            lambda m: with_call(m, "torch.ops.aten.from_file.default", *FILE),
        ),
        ("forward_arg_names", lambda m: edited(m, GRAPH, NAMES, f"mode={TOUCH}")),
        ("the name", lambda m: replaced(m, "linear", f"_ = {TOUCH}; linear")),
        ("target '_operator.call'", lambda m: with_call(m, "_operator.call")),
        ("target 'torch.ops.aten.add.op'", lambda m: with_call(m, "torch.ops.aten.add.op")),
        ("target 'torch.ops.debugprims", lambda m: with_call(m, "torch.ops.debugprims.load_tensor.default")),
        (
            "as_operator 'torch.os.mkdir'",
            lambda m: with_call(m, "torch.ops.higher_order.cond", ("", {"as_operator": "torch.os.mkdir"}, 1)),
        ),
        ("parameter_name", lambda m: replaced(m, "linear.bias", f'linear.x", {TOUCH} or "bias')),
        ("parameter_name", lambda m: replaced(m, "linear.bias", "forward.__globals__.bias")),
        ("example input", lambda m: m | {EXAMPLES: saved_by_torch((({'"': 1},), {}))}),
        ("the novelty", lambda m: edited(m, GRAPH, "novelty", TOUCH)),
    ],
)
def test_what_is_not_known_to_be_harmless_is_refused(members, named, change):
    with pytest.raises(tlu.FormatError, match=f"refused, because .*{named}"):
        load_program(write(change(members)))


def test_a_payload_cannot_pose_as_a_comment(members):
    with pytest.raises(tlu.FormatError):
        load_program(write(with_size(members, {"metadata": {"stack_trace": TOUCH}})))
    assert not Path("marker").exists()


def test_internalize_refuses_it_too(members):
    manifest = {"extra/external_weights.json": '{"version": 1, "tensors": {}}'}
    with pytest.raises(tlu.FormatError, match="could run code"):
        external.internalize(write(pickled_weight(members) | manifest))
    assert not Path("marker").exists()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_ordinary_program_loads_with_its_guards(decomposed):
    module, rest = Varied(), (torch.randn(3, 3), {"limit": 0.5})
    shapes = ({0: Dim.AUTO}, None, {"limit": None})
    program = torch.export.export(module, (torch.randn(8, 3), *rest), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decomposed else program, "program.pt2")
    loaded, x = load_program(Path("program.pt2")).module(), torch.randn(12, 3)
    torch.testing.assert_close(loaded(x, *rest), module(x, *rest))
    if not decomposed:
        with pytest.raises(AssertionError, match="Guard failed"):
            loaded(x[1:], *rest)


def test_a_file_that_is_no_program_is_named(members):
    path = write(members, zipfile.ZIP_DEFLATED)
    with pytest.raises(tlu.FormatError, match="does not compress"):
        load_program(path)
    for content, message in [
        (b"", "holds no program"),
        (write(members).read_bytes()[:-100], "is incomplete"),
        (saved_by_torch(Touch()), "holds no program"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tlu.FormatError, match=message):
            load_program(path)


def test_a_mutated_archive_gives_only_our_errors(members):
    path = write(members)
    assert count_refusals(path, damaged_bytes(path.read_bytes(), 100), lambda: load_program(path)) > 50
