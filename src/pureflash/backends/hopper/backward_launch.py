"""Launches the backward pass."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...problem import Gradients, Problem, Upstream
from ..devices import gpu
from ..shared.launch import Aligned, Bytes, Kernel
from ..shared.operands import Described, aligned, block_dim, described
from ..shared.scores import Alterations, signature
from ..shared.sequences import Batch, count_tiles
from ..triton import host as portable
from ..triton.arguments import Call, call_of, strided, variant_of
from ..triton.tiles import Tile
from . import backward_sums, boxes, mask_bits, products, schedule, workspace
from .backward_kernel import Rows, hopper_backward
from .backward_rows import rows_before
from .backward_tasks import Shape
from .workspace import Workspace

BEFORE, BACKWARD = Kernel(rows_before), Kernel(hopper_backward)


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    dim: int
    dim_v: int
    block_d: int
    block_dv: int
    block_m: int
    block_n: int
    packed: bool
    scale_first: bool  # or else the softmax folds the scale in
    apart: bool
    flipped: bool

    @property
    def has_dq(self) -> bool:
        return not (self.apart or self.flipped)

    def options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": False}

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        m, n, d, e = self.block_m, self.block_n, self.block_d, self.block_dv
        sizes = (m, d), (n, d), (n, e), (m, e), (64, d), (64, e), (64, 64)
        q, k, v, dout, dk, dv, dq = (boxes.block_shape(*size, self.packed) for size in sizes)
        return q, k, v, dout, (2 * m,), dk, dv, *[backward_sums.BOX, dq] * self.has_dq


@functools.cache
def _variant(dim: int, dim_v: int, packed: bool, scale_first: bool, flipped: bool, *kinds: Any) -> Variant:
    widest = max(dim, dim_v)
    dim = max(dim, 96) if widest > 64 else dim  # each warpgroup needs some channels of dq
    apart = widest > 128 and not flipped
    blocks = block_dim(dim, 64), block_dim(dim_v, 64), 128 if widest == 64 else 64, 64 if apart else 128
    return Variant(dim, dim_v, *blocks, packed, scale_first, apart, flipped)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    q, k, v, dout = (aligned(x) for x in (*problem[:3], upstream.dout))
    unmasked, (how, bits) = problem._replace(mask=None), mask_bits.split(problem, True)
    call, packed = call_of(unmasked._replace(q=q, k=k, v=v)), problem.cu_seqlens_q is not None
    widths, kinds = (products.width(call.q.dim), products.width(call.v.dim)), (q.dtype, *signature(problem))
    scale_first = problem._replace(mask=how.mask.ptr).alters_scores or math.frexp(problem.scale)[0] != 0.5
    variant, batch = _variant(*widths, packed, scale_first, False, *kinds), call.batch
    row_tiles = count_tiles(batch, batch.rows_q, variant.block_m)
    blocks = call.heads * row_tiles

    dq, terms = q.new_empty(q.shape), q.new_empty(blocks * 2 * variant.block_m, dtype=torch.float32)
    buffers = Rows(Aligned(terms), q.new_empty(blocks, dtype=torch.int32))
    rows = portable.row_arguments(upstream._replace(dout=dout))
    before = variant_of(unmasked, Tile(variant.block_m, 16, 4, 1), upstream.dlse)
    BEFORE.launch(q.device, blocks, (call, *rows, strided(dq), buffers), before)

    describe, group = boxes.flat if packed else described, call.heads // call.key_heads
    parts, abreast = _sharing(call, variant, q.device)
    dk, dv = (x.new_empty(*x.shape[:-2], call.key_heads * parts, x.shape[-1]) for x in (k, v))
    q_source, k_source, v_source, dout_source = map(describe, (q, k, v, dout))
    terms_source, left, right = _whole(terms), problem.window_left, problem.window_right
    sums: tuple[Any, Any] = None, None
    if variant.has_dq:
        (lines, line), count = backward_sums.BOX, blocks if batch.rows_k > variant.block_n else 1  # one tile needs none
        sums = _whole(terms.new_empty(count * 4 * lines, line)), describe(dq)
    shape = Shape(call.key_heads * parts, left, right, row_tiles, ordered=int(problem.deterministic), bits=bits)
    shape = shape._replace(heads_per_key=group // parts, abreast=abreast, key_repeats=parts)
    operands = q_source, k_source, v_source, dout_source, terms_source, describe(dk), describe(dv), *sums, buffers
    _launch(operands, shape, batch, how, variant)

    if not variant.has_dq:
        shape = Shape(call.heads, right, left, row_tiles, query_repeats=group)
        batch = batch._replace(
            rows_q=batch.rows_k, rows_k=batch.rows_q, cu_seqlens_q=batch.cu_seqlens_k, cu_seqlens_k=batch.cu_seqlens_q
        )
        operands = k_source, q_source, dout_source, v_source, terms_source, describe(dq), dout_source, *sums, buffers
        _launch(operands, shape, batch, how, _variant(*widths, packed, scale_first, True, *kinds))
    if parts > 1:
        dk, dv = (x.unflatten(-2, (-1, parts)).sum(-2, dtype=x.dtype) for x in (dk, dv))
    return portable.gradients(problem, upstream, (dq, dk, dv), None, rows)


def _whole(x: Tensor) -> Described:
    return x, x.data_ptr(), x.shape, x.stride()


def _sharing(call: Call, variant: Variant, device: torch.device) -> tuple[int, int]:
    """(among how many tiles the query heads of a key head are shared out, how many of a tile's go abreast).

    Under a sliding window the next tile reads a block later by a step for each head abreast, and by then it has left
    L2. A lap for each head avoids that, but holds the short tiles at a sequence's end to the pace of the others.
    """
    batch, group = call.batch, call.heads // call.key_heads
    length = batch.rows_q // (max(batch.size, 1) if variant.packed else 1)
    tiles = call.key_heads * count_tiles(batch, batch.rows_k, variant.block_n)
    enough = 2 * gpu(device).processors  # type: ignore[union-attr]
    parts = next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)
    if 0 <= call.window_left < length // 2:
        return parts if call.window_left < length // 8 else group, 1
    return parts, group // parts


def _launch(operands: tuple[Any, ...], shape: Shape, batch: Batch, how: Alterations, variant: Variant) -> None:
    q = operands[0][0]
    processors = gpu(q.device).processors  # type: ignore[union-attr]
    if variant.packed:
        heads, tiles = shape.key_heads, count_tiles(batch, batch.rows_k, variant.block_n)
        section = heads
    else:
        heads, tiles = shape.key_heads * batch.size, -(-batch.rows_k // variant.block_n)
        # Tiles that add up dq wait less for each other the further apart they start.
        head_bytes = 8 * batch.rows_q * shape.heads_per_key * variant.block_d
        section = schedule.heads_in_l2(head_bytes) if variant.has_dq else 1
        if max(shape.window_left, shape.window_right) >= 0:
            section = max(section, schedule.heads_for_balance(tiles, processors))
    workers, plan = schedule.plan(heads, tiles, 0, False, section, processors)
    if variant.has_dq and heads * tiles > processors:  # no tile may wait for one whose program has not started
        plan = plan._replace(rounds=0)
    counter = q.new_empty(workspace.size(0, 0), dtype=torch.uint8)
    space = Workspace(Bytes(counter.data_ptr()))
    BACKWARD.launch(q.device, workers, (*operands, shape, batch, how, plan, space), variant)
