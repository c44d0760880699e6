"""Attention as torch custom ops with autograd, and the short way round them for plain eager calls."""

import re
from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .errors import InputError
from .problem import FP8, Cache, Gradients, Problem, Upstream

# A second copy of the package, imported under another name, must not replace this one's ops.
NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])
SEEDS = 2**31 - 1  # dropout's two seeds are below this
_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", bool: "bool", str: "str"}
_FIELDS = Problem._fields.index("cache")
_TENSORS = Problem._fields.index("scale")
_PLAIN = (Tensor, torch.nn.Parameter)


def _schema(*records: type) -> str:
    fields = (field for record in records for field in record.__annotations__.items() if field[0] != "cache")
    return ", ".join(f"{_TYPES[kind]} {name}" for name, kind in fields)


@torch.library.custom_op(f"{NAMESPACE}::forward", mutates_args=(), schema=f"({_schema(Problem)}) -> (Tensor, Tensor)")
def forward_op(*fields: Any) -> tuple[Tensor, Tensor]:
    return dispatch.forward(Problem(*fields))


_WRITES_CACHES = _schema(Problem, Cache).replace("Tensor k, Tensor v,", "Tensor(a!) k, Tensor(b!) v,")


@torch.library.custom_op(
    f"{NAMESPACE}::kvcache", mutates_args=("k", "v"), schema=f"({_WRITES_CACHES}) -> (Tensor, Tensor)"
)
def kvcache_op(*fields: Any) -> tuple[Tensor, Tensor]:
    return dispatch.forward(Problem(*fields[:_FIELDS])._replace(cache=Cache(*fields[_FIELDS:])))


def _fake_forward(*fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields[:_FIELDS])
    out = problem.q.new_empty(problem.out_shape(), dtype=problem.out_dtype())
    return out, out.new_empty(problem.lse_shape(), dtype=problem.lse_dtype())


forward_op.register_fake(_fake_forward)
kvcache_op.register_fake(_fake_forward)


@torch.library.custom_op(
    f"{NAMESPACE}::backward", mutates_args=(), schema=f"({_schema(Problem, Upstream)}) -> Tensor[]"
)
def backward_op(*fields: Any) -> list[Tensor]:
    """The gradients that were asked for."""
    return [x for x in dispatch.backward(Problem(*fields[:_FIELDS]), Upstream(*fields[_FIELDS:])) if x is not None]


@backward_op.register_fake
def _(*fields: Any) -> list[Tensor]:
    problem, upstream = Problem(*fields[:_FIELDS]), Upstream(*fields[_FIELDS:])
    mask, lse = problem.mask if upstream.wants_dmask else None, upstream.lse if upstream.wants_delta else None
    return [x.new_empty(x.shape) for x in (problem.q, problem.k, problem.v, mask, lse) if x is not None]


@torch.library.custom_op(
    f"{NAMESPACE}::probabilities", mutates_args=(), schema=f"(SymInt rows, SymInt keys, {_schema(Problem)}) -> Tensor"
)
def probabilities_op(rows: int, keys: int, *fields: Any) -> Tensor:
    from .backends.torch import probabilities

    return probabilities(Problem(*fields), rows, keys)


@probabilities_op.register_fake
def _(rows: int, keys: int, *fields: Any) -> Tensor:
    problem = Problem(*fields)
    return problem.q.new_empty((problem.batch(), problem.q.shape[-2], rows, keys))


@torch.library.custom_op(f"{NAMESPACE}::seeds", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def seeds_op(blank: Tensor) -> Tensor:
    """Inductor would replace `randint`, and lose its checkpoint. A new `blank` keeps two draws from being merged."""
    return torch.empty_like(blank).random_(SEEDS)


seeds_op.register_fake(lambda blank: torch.empty_like(blank))


def flat(problem: Problem) -> tuple[Any, ...]:
    """The problem's part of an op's arguments."""
    return tuple(problem)[:_FIELDS]  # torch 2.8 cannot trace a slice of a named tuple


def is_eager(q: Tensor) -> bool:
    """Whether nothing is tracing or transforming this call, so that it may skip torch's dispatcher."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or type(q) not in _PLAIN
        or q.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """(out, lse), both differentiable."""
    if not is_eager(problem.q):
        return forward_op(*flat(problem))
    if torch.is_grad_enabled():
        for x in problem[:5]:
            if x is not None and x.requires_grad:
                return _Attention.apply(*flat(problem))
    return dispatch.forward(problem)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """(out, lse), outside autograd."""
    if is_eager(problem.q):
        return dispatch.forward(problem)
    with torch.no_grad():
        return forward_op(*flat(problem)) if problem.cache is None else kvcache_op(*flat(problem), *problem.cache)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    if problem.k.dtype == FP8:
        raise InputError("attention on FP8 tensors has no backward pass; dequantise them to train")
    if is_eager(problem.q) and is_eager(upstream.dout):
        return dispatch.backward(problem, upstream)
    with torch.no_grad():
        dq, dk, dv, *rest = backward_op(*flat(problem), *upstream)
    return Gradients(dq, dk, dv, rest[0] if upstream.wants_dmask else None, rest[-1] if upstream.wants_delta else None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    problem = Problem(*tensors, *ctx.settings)
    wants_dsinks, wants_dmask = ctx.needs_input_grad[3:5]
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, dmask, delta = backward(problem, Upstream(out, lse, dout, dlse, wants_dmask, wants_dsinks))
    dsinks = None
    if delta is not None and problem.sinks is not None:
        share = torch.where(lse.isinf(), 0, torch.exp(problem.sinks[:, None] - lse))
        dsinks = -(share * delta).transpose(0, -2).flatten(1).sum(1)
    return dq, dk, dv, dsinks, dmask, *(None,) * (_FIELDS - 5)


forward_op.register_autograd(_differentiate, setup_context=_save)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor]:
        output = dispatch.forward(Problem(*fields))
        _save(ctx, fields, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _differentiate(ctx, *gradients)
