"""Attention as torch custom ops with autograd, and the short way round them for plain eager calls."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import dispatch, transforms
from .errors import InputError
from .problem import FP8, Cache, Gradients, Problem, Upstream
from .replay import is_eager, repeated

# A second copy of the package, imported under another name, must not replace this one's ops.
NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])
SEEDS = 2**31 - 1  # dropout's two seeds are below this
_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", bool: "bool", str: "str"}
_FIELDS = Problem._fields.index("cache")
_TENSORS = Problem._fields.index("scale")
_TRAINED = Problem._fields.index("mask") + 1  # the fields that may have a gradient
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_is_first_import = not hasattr(getattr(torch.ops, NAMESPACE), "forward")  # else the ops of that one stay


def _schema(*records: type) -> str:
    fields = (field for record in records for field in record.__annotations__.items() if field[0] != "cache")
    return ", ".join(f"{_TYPES[kind]} {name}" for name, kind in fields)


def _op(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """`torch.library.custom_op` would wrap each call in more Python than all of ours."""
    if _is_first_import:
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


@repeated(differentiable=False)
def _forward(*fields: Any) -> tuple[Tensor, Tensor]:
    cache = Cache(*fields[_FIELDS:]) if len(fields) > _FIELDS else None
    return dispatch.forward(Problem._make((*fields[:_FIELDS], cache)))


def _fake_forward(*fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields[:_FIELDS])
    out = problem.q.new_empty(problem.out_shape(), dtype=problem.out_dtype())
    return out, out.new_empty(problem.lse_shape(), dtype=problem.lse_dtype())


@repeated(differentiable=False)
def _backward(*fields: Any) -> tuple[Tensor, ...]:
    """The gradients that were asked for."""
    gradients = dispatch.backward(Problem(*fields[:_FIELDS]), Upstream(*fields[_FIELDS:]))
    return tuple(x for x in gradients if x is not None)


def _fake_backward(*fields: Any) -> list[Tensor]:
    problem, upstream = Problem(*fields[:_FIELDS]), Upstream(*fields[_FIELDS:])
    mask, lse = problem.mask if upstream.wants_dmask else None, upstream.lse if upstream.wants_delta else None
    return [x.new_empty(x.shape) for x in (problem.q, problem.k, problem.v, mask, lse) if x is not None]


def _probabilities(rows: int, keys: int, *fields: Any) -> Tensor:
    from .backends.torch import probabilities

    return probabilities(Problem(*fields), rows, keys)


def _fake_probabilities(rows: int, keys: int, *fields: Any) -> Tensor:
    problem = Problem(*fields)
    return problem.q.new_empty((problem.batch(), problem.q.shape[-2], rows, keys))


def _seeds(blank: Tensor) -> Tensor:
    """Inductor would replace `randint`, and lose its checkpoint. A new `blank` keeps two draws from being merged."""
    return torch.empty_like(blank).random_(SEEDS)


_WRITES_CACHES = _schema(Problem, Cache).replace("Tensor k, Tensor v,", "Tensor(a!) k, Tensor(b!) v,")
forward_op = _op("forward", f"({_schema(Problem)}) -> (Tensor, Tensor)", _forward, _fake_forward)
kvcache_op = _op("kvcache", f"({_WRITES_CACHES}) -> (Tensor, Tensor)", _forward, _fake_forward)
backward_op = _op("backward", f"({_schema(Problem, Upstream)}) -> Tensor[]", _backward, _fake_backward)
probabilities_op = _op(
    "probabilities", f"(SymInt rows, SymInt keys, {_schema(Problem)}) -> Tensor", _probabilities, _fake_probabilities
)
seeds_op = _op("seeds", "(Tensor blank) -> Tensor", _seeds, torch.empty_like, torch.Tag.nondeterministic_seeded)


def flat(problem: Problem) -> tuple[Any, ...]:
    """The problem's part of an op's arguments."""
    return tuple(problem)[:_FIELDS]  # torch 2.8 cannot trace a slice of a named tuple


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """(out, lse), both differentiable."""
    if is_eager(problem.q):
        return _attend(*flat(problem))
    return (_Transformed.apply if transforms.differentiating() else forward_op)(*flat(problem))


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """(out, lse), outside autograd."""
    fields = flat(problem) if problem.cache is None else (*flat(problem), *problem.cache)
    if is_eager(problem.q):
        return _forward(*fields)
    with torch.no_grad():
        return (forward_op if problem.cache is None else kvcache_op)(*fields)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    if problem.k.dtype == FP8:
        raise InputError("attention on FP8 tensors has no backward pass; dequantise them to train")
    if is_eager(problem.q) and is_eager(upstream.dout):
        dq, dk, dv, *rest = _backward(*flat(problem), *upstream)
    else:
        with torch.no_grad():
            dq, dk, dv, *rest = backward_op(*flat(problem), *upstream)
    return Gradients(dq, dk, dv, rest[0] if upstream.wants_dmask else None, rest[-1] if upstream.wants_delta else None)


def _attend(*fields: Any) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*(trained := fields[:_TRAINED])):
        return (_apply if is_eager(fields[0]) else _Attention.apply)(*trained, fields)
    return _below_autograd(fields)


def _below_autograd(fields: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    if is_eager(fields[0]):
        return _forward(*fields)
    with torch._C._AutoDispatchBelowAutograd():
        return forward_op(*fields)


if _is_first_import:
    _library.impl("forward", _attend, "Autograd")
    torch.library.register_vmap(backward_op, transforms.one_by_one(backward_op), lib=_library)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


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
    return dq, dk, dv, dsinks, dmask, None


_differentiate_once = torch.autograd.function.once_differentiable(_differentiate)


class _Attention(torch.autograd.Function):
    """Takes the trained fields, and then all as one tuple, since autograd spends time on each argument."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _below_autograd(fields := arguments[-1])
        _save(ctx, fields, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (_differentiate_once if torch.is_grad_enabled() else _differentiate)(ctx, *gradients)


class _Transformed(torch.autograd.Function):
    """For `torch.func`, which must see each tensor as an argument, and cannot reach a function behind the op."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *fields: forward_op(*fields))
    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        with torch.no_grad():
            found = _differentiate(ctx, *gradients)[:_TRAINED]
        sources = *ctx.saved_tensors, *gradients
        return *(x if x is None else transforms.Final.apply(x, *sources) for x in found), *[None] * (_FIELDS - _TRAINED)


_apply = super(torch.autograd.Function, _Attention).apply  # without functorch's steps
