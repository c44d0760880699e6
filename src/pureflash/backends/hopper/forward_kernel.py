"""The forward kernel: persistent and warp-specialised.

One producer warp follows the schedule and feeds Q, K and V through TMA. Each consumer warpgroup owns 64 query rows
and runs the plain algorithm on them. The overlap comes from there being several, which take turns: while two are in
their softmax, the third has the tensor cores.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..shared import softmax
from ..shared.band import not_left, not_right, query_band, span
from ..shared.compat import tma_store
from . import ring, schedule, turns
from .schedule import ROWS
from .workspace import resume, suspend


class Shape(NamedTuple):
    len_q: int
    len_k: int
    heads: int
    heads_per_key: int
    window_left: int
    window_right: int
    scale: float


class Channels(NamedTuple):
    """From the producer to the consumers. A tile's output leaves through its slot of `q`."""

    q: ring.Ring
    k: ring.Ring
    v: ring.Ring
    board: gl.shared_memory_descriptor


@gluon.jit
def _produce(q_desc, k_desc, v_desc, channels, shape, plan, workspace, C: gl.constexpr):
    band = query_band(shape.len_q, shape.len_k, shape.window_left, shape.window_right)
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    working = gl.to_tensor(True)
    while working:
        task = schedule.next_task(step, plan, shape.heads, band, workspace, C.block_n)
        working = task.batch >= 0
        ring.wait_empty(channels.q, step)
        schedule.post(channels.board, ring.slot(channels.q, step), task)  # published by the arrivals below
        for group in gl.static_range(C.groups):
            row = task.row + group * ROWS
            if working & (row >= 0) & (group < plan.height):
                ring.fill(channels.q, step, q_desc, [task.batch, row, task.head, 0], group)
            else:
                ring.leave_unfilled(channels.q, step)
        key_head = task.head // shape.heads_per_key
        for block in range(task.first, gl.where(working, task.stop, 0)):
            ring.wait_empty(channels.k, use)
            ring.fill(channels.k, use, k_desc, [task.batch, block * C.block_n, key_head, 0])
            ring.wait_empty(channels.v, use)
            ring.fill(channels.v, use, v_desc, [task.batch, block * C.block_n, key_head, 0])
            use += 1
        step += 1


@gluon.jit
def _pass_over(channels, use, blocks, GROUP: gl.constexpr, C: gl.constexpr):
    """Lets key blocks go by that only other warpgroups see."""
    for _ in range(blocks):
        turns.take(GROUP)
        turns.give(GROUP, C.groups)
        ring.wait_full(channels.k, use)
        ring.release(channels.k, use)
        ring.wait_full(channels.v, use)
        ring.release(channels.v, use)
        use += 1
    return use


@gluon.jit
def _lane_sums(weights):
    """Row sums within each thread. A row's four lanes are added up only once, after the last block."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _as_rows(x, matrix):
    """`x` (rows,), with each value in the threads that hold that row of `matrix`."""
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@gluon.jit
def _task(channels, step):
    """Consumers read their task again wherever they need it: kept across the main loop, it would spill registers."""
    return schedule.read(channels.board, ring.slot(channels.q, step))


@gluon.jit
def _masked(scores, band, first_row, block, left_too):
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    # Bits 1 and 2 of a column come from the lane. The others are constants, which take no registers.
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    origin, offsets = block * scores.shape[1] + (columns & 6), columns & ~6
    scores = gl.where(not_right(band, rows, origin, offsets), scores, -float("inf"))
    if left_too:
        scores = gl.where(not_left(band, rows, origin, offsets), scores, -float("inf"))
    return scores


@gluon.jit
def _start_half(scores, v, top, total, acc, scale, OPERAND: gl.constexpr):
    weights = softmax.weigh(scores, _as_rows(top, scores), scale)
    total += gl.convert_layout(_lane_sums(weights), total.type.layout, assert_trivial=True)
    weights = gl.convert_layout(weights.to(v.dtype), OPERAND, assert_trivial=True)
    return weights, total, warpgroup_mma(weights, v, acc, is_async=True)


@gluon.jit
def _accumulate(scores, v, top, total, acc, scale):
    """Adds a block to total and acc in two halves: the tensor cores start while the later exponentials still run."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    HALF: gl.constexpr = scores.shape[1] // 2
    early, late = scores.reshape([ROWS, 2, HALF]).permute(0, 2, 1).split()
    early, total, pending = _start_half(early, v.slice(0, HALF), top, total, acc, scale, OPERAND)
    late, total, pending = _start_half(late, v.slice(HALF, HALF), top, total, pending, scale, OPERAND)
    return total, warpgroup_mma_wait(0, deps=[pending, early, late])[0]


@gluon.jit
def _consume(out_desc, lse_ptr, channels, shape, height, workspace, GROUP: gl.constexpr, C: gl.constexpr):
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.block_n, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.block_d, 16])
    no_scores = gl.zeros([ROWS, C.block_n], gl.float32, SCORES)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    band = query_band(shape.len_q, shape.len_k, shape.window_left, shape.window_right)
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    if C.groups - 1 == GROUP:
        turns.give(GROUP, C.groups)
    ring.wait_full(channels.q, step)
    task = _task(channels, step)
    while tl.condition(task.batch >= 0, disable_licm=True):  # hoisted addresses would spill
        row = task.row + GROUP * ROWS
        stop_use = use + task.stop - task.first
        if (row >= 0) & (height > GROUP):
            seen = span(band, row, row + ROWS, C.block_n)
            first = gl.minimum(gl.maximum(seen.first, task.first), task.stop)
            use = _pass_over(channels, use, first - task.first, GROUP, C)

            q = ring.matrix(channels.q, step, GROUP)
            top = gl.full([ROWS], -float("inf"), gl.float32, rows.type.layout)
            total = _lane_sums(no_scores)
            acc = gl.zeros([ROWS, C.block_d], gl.float32, ACC)
            if task.resumes != 0:
                top, total, acc = resume(workspace, (gl.program_id(0) - 1) * C.groups + GROUP, top, total, acc)

            for block in tl.range(first, gl.minimum(seen.stop, task.stop), disable_licm=True):
                ring.wait_full(channels.k, use)
                turns.take(GROUP)
                keys = ring.matrix(channels.k, use).permute((1, 0))
                pending = warpgroup_mma(q, keys, no_scores, use_acc=False, is_async=True)
                scores = warpgroup_mma_wait(0, deps=[pending])
                turns.give(GROUP, C.groups)
                ring.release(channels.k, use)
                # A wait here, not before its use, also keeps ptxas from sinking the two lines above into the softmax.
                ring.wait_full(channels.v, use)
                if (block < seen.clear_first) | (block >= seen.clear_stop):
                    first_row = row
                    scores = _masked(scores, band, first_row, block, block < seen.clear_first)
                top, shrink = softmax.advance(scores, top, shape.scale)
                total, acc = total * _as_rows(shrink, total)[:, None], acc * _as_rows(shrink, acc)[:, None]
                total, acc = _accumulate(scores, ring.matrix(channels.v, use), top, total, acc, shape.scale)
                ring.release(channels.v, use)
                use += 1

            task = _task(channels, step)
            row = task.row + GROUP * ROWS
            if task.suspends != 0:
                suspend(workspace, gl.program_id(0) * C.groups + GROUP, top, total, acc)
            else:
                norm, lse = softmax.conclude(top, gl.convert_layout(gl.sum(total, 1), top.type.layout), shape.scale)
                q.store((acc * _as_rows(norm, acc)[:, None]).to(q.dtype))
                fence_async_shared()
                tma_store(out_desc, [task.batch, row, task.head, 0], ring.box(channels.q, step, GROUP))
                lse_at = (task.batch * shape.heads + task.head).to(gl.int64) * shape.len_q + row
                gl.store(lse_ptr + lse_at + rows, lse, row + rows < shape.len_q)
        use = _pass_over(channels, use, stop_use - use, GROUP, C)
        tma.store_wait(0)
        ring.release(channels.q, step)
        step += 1
        ring.wait_full(channels.q, step)
        task = _task(channels, step)
    if GROUP == 0:
        turns.take(GROUP)


@gluon.jit
def hopper_forward(q_desc, k_desc, v_desc, out_desc, lse_ptr, shape, plan, workspace, C: gl.constexpr):
    channels = Channels(
        ring.make(q_desc, C.q_stages, C.groups, C.groups),
        ring.make(k_desc, C.stages, 1, C.groups),
        ring.make(v_desc, C.stages, 1, C.groups),
        schedule.make_board(C.q_stages),
    )
    fence_async_shared()  # TMA must see the barriers initialised
    gl.warp_specialize(
        [
            (_consume, (out_desc, lse_ptr, channels, shape, plan.height, workspace, 0, C)),
            (_consume, (out_desc, lse_ptr, channels, shape, plan.height, workspace, 1, C)),
            (_consume, (out_desc, lse_ptr, channels, shape, plan.height, workspace, 2, C)),
            (_produce, (q_desc, k_desc, v_desc, channels, shape, plan, workspace, C)),
        ],
        [4, 4, 1],
        # 128 threads x (3 x 160 + 32) registers are the whole file.
        [160, 160, 32],
    )
