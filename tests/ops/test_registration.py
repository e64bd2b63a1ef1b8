"""The ops as torch sees them: schemas, gradients, compilation and export."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from torch_lm_utils import ops

OPS = torch.ops.torch_lm_utils


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def randn(request):
    device = request.getfixturevalue("card") if request.param == "cuda" else "cpu"
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64).to(device)


def test_opcheck(randn):
    a, b = randn(2, 3, 4).requires_grad_(), randn(2, 4, 5).mT.requires_grad_()
    for op, arguments, keywords in [
        (OPS.expand_buffer.default, (a, [2, 5, 4]), {}),
        (OPS.expand_buffer.out, (a.detach(), [2, 5, 4]), {"out": randn(2, 5, 4)}),
        (OPS.copy_buffer.default, (a.detach(), randn(30), 8, 16), {}),
        (OPS.combine_embeddings.default, ([a, b],), {}),
        (OPS.combine_embeddings.default, ([a, b], True), {}),
    ]:
        assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_equal_finite_differences(randn, packed):
    def both(a, b):
        return ops.combine_embeddings([ops.expand_buffer(a, [2, 2, 3]), b, b[:, :0]], packed).square()

    inputs = (randn(2, 2, 2).requires_grad_(), randn(2, 1, 3).requires_grad_())
    assert torch.autograd.gradcheck(both, inputs, check_forward_ad=True, check_batched_forward_grad=True)
    assert torch.autograd.gradgradcheck(both, inputs, check_fwd_over_rev=True)


def tangent_of(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def jvp_of(f, x):
    return func.jvp(f, (x,), (x.cos(),))[1]


TRANSFORMS = {
    "jvp": jvp_of,
    "forward mode": tangent_of,
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(torch.stack([x, 2 * x], 1)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x),
    "an outer jvp": lambda f, x: jvp_of(lambda x: func.grad(lambda y: (f(x) * y).sum())(x.new_ones(())), x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "a compiled jvp": lambda f, x: torch.compile(jvp_of, fullgraph=True, backend="aot_eager")(f, x),
    "make_fx": lambda f, x: make_fx(f)(x)(x + 1),
}


@pytest.mark.parametrize("module", [ops, OPS], ids=["function", "op"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_equal_those_of_pad_and_cat(randn, module, transform):
    x, constant = randn(2, 2, 2), randn(2, 1, 3)

    def ours(x):
        items = [module.expand_buffer(x, [2, 2, 3]), constant]
        return (module.combine_embeddings(items) + 2 * module.combine_embeddings(items, True)).sin()

    def theirs(x):
        items = [F.pad(x, (0, 1)), constant]
        packed = torch.cat([item.flatten() for item in items]).view(2, 3, 3)
        return (torch.cat(items, 1) + 2 * packed).sin()

    torch.testing.assert_close(TRANSFORMS[transform](ours, x), TRANSFORMS[transform](theirs, x))


@pytest.mark.parametrize("write", [ops.copy_buffer, lambda src, dst: ops.expand_buffer(src, [3], out=dst)])
@pytest.mark.parametrize("transform", ["jvp", "forward mode", "grad", "vmap"])
def test_a_write_in_place_refuses_to_lose_a_derivative(randn, write, transform):
    src, dst = randn(2), randn(3)
    for f, x in ((lambda x: write(src, x), dst), (lambda x: write(x, dst), src)):
        with pytest.raises(ValueError, match=r"torch\.func cannot|requires a gradient"):
            TRANSFORMS[transform](f, x)


@pytest.mark.parametrize("write", [ops.copy_buffer, lambda src, dst: ops.expand_buffer(src, [3], out=dst)])
def test_autograd_notices_an_overwritten_tensor(randn, write):
    factor = randn(3)
    loss = (randn(3).requires_grad_() * factor).sum()
    write(randn(2), factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class AllOps(torch.nn.Module):
    def forward(self, x):
        batch, tokens, hidden = x.shape
        grown = ops.expand_buffer(x, [batch, tokens + 2, hidden])
        doubled = ops.expand_buffer(x + 1, [batch, 2 * tokens, hidden], out=x.repeat(1, 2, 1))
        ops.copy_buffer(x, grown, 8, 0, 16)
        return ops.combine_embeddings([grown, doubled]) * 2


def all_ops_in_torch(x):
    grown = F.pad(x, (0, 0, 0, 2))
    grown.view(-1)[:2] = x.flatten()[1:3]
    return torch.cat([grown, F.pad(x + 1, (0, 0, 0, x.shape[1]))], dim=1) * 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.release)])
def test_compile(randn, backend):
    compiled = torch.compile(AllOps(), fullgraph=True, dynamic=True, backend=backend)
    for x in (randn(2, 3, 4), randn(2, 7, 4)):
        assert torch.equal(compiled(x), all_ops_in_torch(x))


def test_export_with_a_dynamic_length(randn):
    tokens = torch.export.Dim("tokens", min=2, max=64)
    program = torch.export.export(AllOps(), (randn(2, 3, 4),), dynamic_shapes=({1: tokens},))
    x = randn(2, 9, 4)
    assert torch.equal(program.module()(x), all_ops_in_torch(x))
    assert torch.equal(program.run_decompositions().module()(x), all_ops_in_torch(x))


def test_using_the_ops_does_not_import_dynamo():
    code = (
        "import sys, torch; from torch_lm_utils import ops; x = torch.ones(1, 1);"
        "ops.copy_buffer(ops.expand_buffer(x, [1, 2]), ops.combine_embeddings([x, x]));"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
