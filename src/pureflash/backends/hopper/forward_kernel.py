"""The forward kernel: persistent and warp-specialised.

One producer warp feeds the consumer warpgroups. Each of them owns 64 query rows and runs the plain algorithm on them.
The overlap comes from there being several, which take turns: while the others are in their softmax, one has the tensor
cores. Three of them leave each thread some 20 registers beside its scores and output, so consumers keep little: they
read their task again wherever they need it, and no loop hoists what it could recompute.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..shared import softmax
from ..shared.band import Band, span
from ..shared.compat import tma_store
from ..shared.launch import Bytes
from ..shared.scores import altered
from . import board, fragments, ring, turns, workspace
from .boxes import corner
from .forward_producer import Channels, Task, produce
from .fragments import ROWS, as_rows

TASK_FIELDS = gl.constexpr(len(Task._fields))


class Results(NamedTuple):
    lse_ptr: Bytes
    sinks_ptr: Tensor | None


@gluon.jit
def _task(channels, step):
    return Task(*board.read(channels.board, ring.slot(channels.q, step), TASK_FIELDS))


@gluon.jit
def _band(task):
    return Band(task.len_q, task.len_k, task.low, task.high)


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
def _scores(q, channels, use, GROUP: gl.constexpr, C: gl.constexpr):
    ring.wait_full(channels.k, use)
    turns.take(GROUP)
    keys = ring.matrix(channels.k, use).permute((1, 0))
    scores = warpgroup_mma_wait(
        0, deps=[warpgroup_mma(q, keys, fragments.zeros(C.block_n), use_acc=False, is_async=True)]
    )
    turns.give(GROUP, C.groups)
    ring.release(channels.k, use)
    # A wait here, not before its use, also keeps ptxas from sinking the two lines above into the softmax.
    ring.wait_full(channels.v, use)
    return scores


@gluon.jit
def _accumulate(acc, weights, v):
    """acc + weights @ v, in two halves, so that the tensor cores start while the later exponentials still run."""
    HALF: gl.constexpr = weights.shape[1] // 2
    LAYOUT: gl.constexpr = acc.type.layout
    early, late = fragments.halves(weights)
    early = fragments.as_operand(early, v.dtype, LAYOUT)
    pending = warpgroup_mma(early, v.slice(0, HALF), acc, is_async=True)
    late = fragments.as_operand(late, v.dtype, LAYOUT)
    pending = warpgroup_mma(late, v.slice(HALF, HALF), pending, is_async=True)
    return warpgroup_mma_wait(0, deps=[pending, early, late])[0]


@gluon.jit
def _step(state, channels, step, use, block, how, scale, GROUP: gl.constexpr, EDGE: gl.constexpr, C: gl.constexpr):
    top, total, acc = state
    scores = _scores(ring.matrix(channels.q, step, GROUP), channels, use, GROUP, C)
    if C.scale_first or EDGE:
        task, key = _task(channels, step), block * C.block_n
        row = task.row + GROUP * ROWS
    if C.scale_first:
        rows, keys = row + fragments.row_numbers(scores), key + fragments.column_numbers(scores)
        scores = altered(scores, how, task, task.head, rows[:, None], keys[None, :])[0]
    if EDGE:
        scores = fragments.masked(scores, _band(task), row, key, -float("inf"))
    weights, top, shrink = softmax.advance(scores, top, scale, EDGE)
    total = total * as_rows(shrink, total)[:, None] + fragments.lane_sums(weights)
    acc = _accumulate(acc * as_rows(shrink, acc)[:, None], weights, ring.matrix(channels.v, use))
    ring.release(channels.v, use)
    return top, total, acc


@gluon.jit
def _attend(channels, step, use, first, stop, seen, how, GROUP: gl.constexpr, C: gl.constexpr):
    """(out, lse) over the key blocks [first, stop). Even a branch round the mask would slow the clear ones by 2%."""
    scale = gl.to_tensor(1.0) if C.scale_first else how.scale
    no_scores = fragments.zeros(C.block_n)
    top = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, no_scores.type.layout))
    state = top, fragments.lane_sums(no_scores), fragments.zeros(C.block_dv)
    block = first
    # Masked blocks come before and after the clear ones. Two rounds of one loop keep it to one copy of their code.
    for _ in tl.range(gl.where(first < gl.minimum(seen.clear_first, stop), 0, 1), 2, disable_licm=True):
        edge_stop = gl.where(block < seen.clear_first, gl.minimum(seen.clear_first, stop), stop)
        if block >= seen.clear_first:
            clear_stop = gl.maximum(gl.minimum(seen.clear_stop, stop), block)
            for clear in tl.range(block, clear_stop, disable_licm=True):
                state = _step(state, channels, step, use + clear - first, clear, how, scale, GROUP, False, C)
            block = clear_stop
        for edge in tl.range(block, edge_stop, disable_licm=True):
            state = _step(state, channels, step, use + edge - first, edge, how, scale, GROUP, True, C)
        block = gl.maximum(block, edge_stop)
    top, total, acc = state
    norm, lse = softmax.conclude(top, gl.convert_layout(gl.sum(total, 1), top.type.layout), scale)
    return acc * as_rows(norm, acc)[:, None], as_rows(lse, acc)


@gluon.jit
def _deliver(out, lse, channels, step, out_desc, results, shape, batch, space, GROUP: gl.constexpr, C: gl.constexpr):
    task, record = _task(channels, step), gl.program_id(0) * C.groups + GROUP
    if task.leaves != 0:
        workspace.leave(space, record, out, lse)
    else:
        for before in tl.range(task.merges, disable_licm=True):
            out, lse = workspace.merge(space, record - (before + 1) * C.groups, out, lse)
        if results.sinks_ptr is not None:
            share, _, lse = softmax.two_shares(lse, gl.load(results.sinks_ptr + task.head))
            out *= share[:, None]
        row, staging = task.row + GROUP * ROWS, ring.matrix(channels.q, step, GROUP)
        if C.block_dv < C.block_d:  # TMA clips the other channels
            staging = staging.slice(0, C.block_dv, 1)
        staging.store(out.to(staging.dtype))
        fence_async_shared()
        where = corner(task.origin, row, task.len_q, task.head, C.packed)
        tma_store(out_desc, where, ring.box(channels.q, step, GROUP))
        head = task.head if C.packed else task.index * shape.heads + task.head
        start = head.to(gl.int64) * batch.rows_q + (task.origin + row if C.packed else row)
        rows = fragments.row_numbers(out)
        gl.store(results.lse_ptr.to(gl.pointer_type(gl.float32)) + start + rows, lse, rows < task.len_q - row)


@gluon.jit
def _consume(channels, out_desc, results, shape, batch, how, space, GROUP: gl.constexpr, C: gl.constexpr):
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    if C.groups == GROUP + 1:
        turns.give(GROUP, C.groups)
    ring.wait_full(channels.q, step)
    while tl.condition(_task(channels, step).head >= 0, disable_licm=True):
        task = _task(channels, step)
        row, stop_use = task.row + GROUP * ROWS, use + task.stop - task.first
        if (row >= 0) & (shape.height > GROUP):
            seen = span(_band(task), row, row + ROWS, C.block_n)
            first = gl.minimum(gl.maximum(seen.first, task.first), task.stop)
            stop = gl.maximum(gl.minimum(seen.stop, task.stop), first)
            use = _pass_over(channels, use, first - task.first, GROUP, C)
            out, lse = _attend(channels, step, use, first, stop, seen, how, GROUP, C)
            use += stop - first
            _deliver(out, lse, channels, step, out_desc, results, shape, batch, space, GROUP, C)
        use = _pass_over(channels, use, stop_use - use, GROUP, C)
        tma.store_wait(0)
        ring.release(channels.q, step)
        step += 1
        ring.wait_full(channels.q, step)
    if GROUP == 0:
        turns.take(GROUP)


@gluon.jit
def hopper_forward(q_desc, k_desc, v_desc, out_desc, results, shape, batch, how, plan, space, C: gl.constexpr):
    channels = Channels(
        ring.make(q_desc, ROWS, C.block_d, C.q_stages, C.groups, C.groups, C.groups),
        ring.make(k_desc, C.block_n, C.block_d, C.stages, 1, 1, C.groups),
        ring.make(v_desc, C.block_n, C.block_dv, C.stages, 1, 1, C.groups),
        board.make(C.q_stages),
    )
    fence_async_shared()  # TMA must see the barriers initialised
    # The registers of all warpgroups, the producer's too, add up to the 512 that a thread's lane has.
    if C.groups == 3:
        gl.warp_specialize(
            [
                (_consume, (channels, out_desc, results, shape, batch, how, space, 0, C)),
                (_consume, (channels, out_desc, results, shape, batch, how, space, 1, C)),
                (_consume, (channels, out_desc, results, shape, batch, how, space, 2, C)),
                (produce, (q_desc, k_desc, v_desc, channels, shape, batch, plan, space, C)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (channels, out_desc, results, shape, batch, how, space, 0, C)),
                (_consume, (channels, out_desc, results, shape, batch, how, space, 1, C)),
                (produce, (q_desc, k_desc, v_desc, channels, shape, batch, plan, space, C)),
            ],
            [4, 1],
            [232, 40],
        )
