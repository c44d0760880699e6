"""Runs each piece of a call on a fused kernel or blockwise, and puts the results together."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...conventions import PADDING, marked
from ...errors import InputError
from ...merge import by_row, merge_into
from ...problem import FP8, Gradients, Problem, Upstream
from . import blockwise, fused, operands, places, prefix
from .append import appended
from .pieces import Piece, pieces


def refusal(problem: Problem, upstream: Upstream | None) -> str | None:
    return None


def is_one_fused_call(problem: Problem, upstream: Upstream | None) -> bool:
    plain = problem.cu_seqlens_q is None and problem.cache is None and problem.sinks is None
    if not plain or problem.chunk or problem.k.dtype == FP8 or not fused.may_serve(problem, upstream):
        return False
    return all(not fused.needs_bias(piece) and fused.prepare(piece, upstream is not None) for piece in pieces(problem))


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    with _plain_arithmetic(problem):
        dtype, problem = problem.out_dtype(), appended(problem)
        if problem.k.dtype == FP8:
            problem = problem._replace(q=problem.q.to(problem.lse_dtype()))
        out, lse = prefix.attend(problem, _state)
        if problem.sinks is not None:
            merge_into(out, lse, out.new_zeros(()), problem.sinks[:, None].expand_as(lse))
        return out.to(dtype).contiguous(), lse.contiguous()


def _state(problem: Problem) -> tuple[Tensor, Tensor]:
    """(out, lse), without the sinks."""
    out = _Sum(problem.q, problem.out_shape())
    lse = problem.q.new_full(problem.lse_shape(), -math.inf, dtype=problem.lse_dtype())
    for piece, call in _work(problem, None):
        piece_out, piece_lse = blockwise.forward(piece) if call is None else fused.forward(call)
        rows = places.of_queries(piece)
        out.put(rows, operands.descaled(piece, piece_out))
        rows.write(by_row(lse), piece_lse)
    return out.result(), lse


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    with _plain_arithmetic(problem):
        dq, dk, dv = (_Sum(x, x.shape) for x in problem[:3])
        lse = by_row(marked(upstream.lse))
        delta = torch.zeros(problem.lse_shape(), dtype=lse.dtype, device=lse.device)
        if upstream.dlse is not None:
            delta -= upstream.dlse
        dmask = None
        if upstream.wants_dmask and problem.mask is not None:
            dmask = delta.new_zeros(problem.mask.shape)
        for piece, call in _work(problem, upstream):
            rows, keys = places.of_queries(piece), places.of_keys(piece)
            out, piece_lse, dout = map(rows.read, (upstream.out, lse, upstream.dout))
            if call is None or upstream.wants_delta:
                rows.add(by_row(delta), (out.to(lse.dtype) * dout).sum(-1, keepdim=True))
            if call is None:
                piece_delta = rows.read(by_row(delta))
                piece_dq, piece_dk, piece_dv, dscores = blockwise.backward(piece, piece_lse, dout, piece_delta)
                if dmask is not None:
                    index = places.of_scores(piece, dmask)
                    dmask[index] += dscores.sum_to_size(dmask[index].shape)
            else:
                piece_dq, piece_dk, piece_dv = fused.backward(call, out, piece_lse, dout)
            dq.put(rows, piece_dq)
            for total, values in ((dk, piece_dk), (dv, piece_dv)):
                if len(piece.rows) == piece.run.len_q:
                    total.put(keys, values)
                else:
                    total.add(keys, values)
        if dmask is not None and problem.mask is not None:
            dmask = dmask.to(problem.mask.dtype)
        return Gradients(dq.result(), dk.result(), dv.result(), dmask, delta if upstream.wants_delta else None)


def probabilities(problem: Problem, rows: int, keys: int) -> Tensor:
    """FlashAttention-2's S_dmask, (B, H, rows, keys)."""
    with _plain_arithmetic(problem):
        result = problem.q.new_zeros((problem.batch(), problem.q.shape[-2], rows, keys))
        for piece in pieces(problem):
            if piece.run.len_q > rows or piece.run.len_k > keys:
                raise InputError(
                    f"sequence {int(piece.sequences[0])} has {piece.run.len_q} queries and {piece.run.len_k} keys; "
                    "max_seqlen_q and max_seqlen_k size S_dmask, so they must be at least that"
                )
            for part in blockwise.parts(piece):
                result[places.of_scores(part, result)] = blockwise.signed_weights(part, PADDING).to(result.dtype)
        return result


def _work(problem: Problem, upstream: Upstream | None) -> Iterator[tuple[Piece, fused.Call | None]]:
    """Each piece, with its fused call if it has one."""
    may_fuse, differentiate = fused.may_serve(problem, upstream), upstream is not None
    for piece in pieces(problem):
        for part in fused.parts(piece, differentiate) if may_fuse else [piece]:
            if may_fuse and (call := fused.prepare(part, differentiate)):
                yield part, call
            else:
                yield from ((block, None) for block in blockwise.parts(part))


@contextlib.contextmanager
def _plain_arithmetic(problem: Problem) -> Iterator[None]:
    kind = problem.q.device.type
    autocasting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.no_grad(), torch.autocast(kind, enabled=False) if autocasting else contextlib.nullcontext():
        yield


class _Sum:
    """A result that is zero where no piece writes. A piece that is all of it is taken without a copy."""

    def __init__(self, like: Tensor, shape: tuple[int, ...]) -> None:
        self.like, self.shape = like, shape
        self.value: Tensor | None = None

    def put(self, place: places.Place, values: Tensor) -> None:
        """For a place that only one piece has."""
        if not self._adopt(place, values):
            place.write(self._buffer(self.like.dtype), values)

    def add(self, place: places.Place, values: Tensor) -> None:
        if not self._adopt(place, values):
            place.add(self._buffer(torch.promote_types(self.like.dtype, torch.float32)), values)

    def result(self) -> Tensor:
        return self._buffer(self.like.dtype).to(self.like.dtype).contiguous()

    def _adopt(self, place: places.Place, values: Tensor) -> bool:
        if self.value is not None or isinstance(place, places.Gathered) or values.numel() != math.prod(self.shape):
            return False
        # Detached, since autograd forbids changing in place a view that a custom function returned.
        self.value = values.transpose(1, 2).reshape(self.shape).detach()
        return True

    def _buffer(self, dtype: torch.dtype) -> Tensor:
        """At least as wide as `dtype`."""
        if self.value is None:
            self.value = self.like.new_zeros(self.shape, dtype=dtype)
        elif self.value.itemsize < dtype.itemsize:
            self.value = self.value.to(dtype)
        return self.value
