"""torch.compile, torch.export, autocast and opcheck."""

import pytest
import torch
from support.calls import normal
from support.cases import Inputs, cumulative
from support.named import NAMED

import pureflash
from pureflash import ops
from pureflash.problem import Upstream


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def loss_and_gradients(function, *inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    loss = function(*leaves)
    return loss, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad])


def test_dynamic_shapes_compile_once(target):
    def dense(q, k, v, sinks, bias):
        out, lse = pureflash.flash_attn_func(q, k, v, causal=True, s_aux=sinks, attn_mask=bias, return_lse=True)
        return out.float().square().sum() + lse.sum()

    compiled = torch.compile(dense, fullgraph=True, dynamic=True, backend="aot_eager")
    with pureflash.backend(target.backend), torch._dynamo.config.patch(error_on_recompile=True):
        for batch, len_q, len_k in ((3, 20, 30), (5, 41, 17)):
            keys = (batch, len_k, 2, 64)
            inputs = normal(target, (batch, len_q, 4, 64), keys, keys, (4,), (len_q, len_k))
            torch.testing.assert_close(loss_and_gradients(compiled, *inputs), loss_and_gradients(dense, *inputs))


def test_packed_with_a_tensor_for_the_maximum(target):
    def packed(qkv, offsets):
        longest = offsets.diff().max()
        return pureflash.flash_attn_varlen_qkvpacked_func(qkv, offsets, longest, window_size=(9, 0)).float().sum()

    compiled = torch.compile(packed, fullgraph=True, dynamic=True)
    with pureflash.backend(target.backend):
        for lengths in ([5, 30, 7], [11, 2, 0, 50]):
            inputs = *normal(target, (sum(lengths), 3, 2, 64)), cumulative(lengths, target.device)
            ours, eager = loss_and_gradients(compiled, *inputs), loss_and_gradients(packed, *inputs)
            torch.testing.assert_close(ours, eager, rtol=1e-2, atol=1e-2)


def test_raw_ops_compile(target):
    def both_passes(q, k, v, dq):
        out, lse, _, _ = pureflash.fwd(q, k, v, is_causal=True)
        return out, lse, *pureflash.bwd(out, q, k, v, out, lse, dq, is_causal=True)[1:]

    q, k, v, dq, eager_dq = normal(target, *[(2, n, 2, 64) for n in (30, 20, 20, 30, 30)])
    with pureflash.backend(target.backend):
        ours = torch.compile(both_passes, fullgraph=True, backend="aot_eager")(q, k, v, dq)
        torch.testing.assert_close((*ours, dq), (*both_passes(q, k, v, eager_dq), eager_dq))


@pytest.mark.parametrize("strict", [False, True])
def test_export(target, strict):
    class Model(torch.nn.Module):
        def forward(self, q, kv):
            return pureflash.flash_attn_kvpacked_func(q, kv, causal=True)

    shapes = {"q": {1: torch.export.Dim("queries", max=2**20)}, "kv": {1: torch.export.Dim("keys", max=2**20)}}
    with pureflash.backend(target.backend):
        example = tuple(normal(target, (2, 20, 4, 64), (2, 30, 2, 2, 64)))
        program = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=strict)
        inputs = normal(target, (2, 45, 4, 64), (2, 70, 2, 2, 64))
        assert "pureflash.forward" in str(program.graph)
        assert torch.equal(program.module()(*inputs), Model()(*inputs))


def test_a_compiled_call_follows_the_forced_backend(target):
    graphs = []
    compiled = torch.compile(pureflash.flash_attn_func, backend=lambda graph, _: graphs.append(graph.code) or graph)
    with pureflash.backend(target.backend):
        compiled(*normal(target, *[(1, 9, 2, 64)] * 3))
    assert repr(target.backend) in "".join(graphs)


def test_autocast(target):
    q, k, v = (x.float().requires_grad_() for x in normal(target, *[(1, 30, 2, 64)] * 3))
    with pureflash.backend(target.backend):
        with torch.autocast(target.device, target.dtype):
            out = pureflash.flash_attn_func(q, k, v.to(target.dtype), softcap=5.0)
            out.sum().backward()
        assert torch.equal(out, pureflash.flash_attn_func(*(x.to(out.dtype) for x in (q, k, v)), softcap=5.0))
    assert out.dtype == target.dtype and q.grad.dtype == torch.float32


@pytest.mark.parametrize("name", ["head size 59", "shared bias, deterministic", "sinks"])
def test_opcheck(target, name):
    with pureflash.backend(target.backend):
        problem = Inputs(NAMED[name], target.dtype, target.device).problem()._replace(deterministic=True)
    problem = type(problem)(*(x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in problem))
    problem = problem._replace(**{name: getattr(problem, name)[:, :9].detach().requires_grad_() for name in "qkv"})
    if problem.mask is not None:
        problem = problem._replace(mask=problem.mask[..., :9].detach().requires_grad_())
    torch.library.opcheck(ops.forward_op, ops.flat(problem))
    problem = type(problem)(*(x.detach() if torch.is_tensor(x) else x for x in problem))
    out, lse = ops.forward(problem)
    torch.library.opcheck(
        ops.backward_op, (*ops.flat(problem), *Upstream(out, lse, out, None, problem.mask is not None, True))
    )


def test_the_output_may_be_changed_in_place(target):
    (x,) = normal(target, (1, 20, 2, 64))
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_func(x.requires_grad_(), x, x)
    doubled = out.detach() * 2
    assert torch.equal(out.mul_(2), doubled)
