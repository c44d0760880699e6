"""The backward kernel: persistent and warp-specialised, on transposed scores.

A tile is some keys of one key head. Two warpgroups sum its dk and dv in registers, over all the blocks of queries that
see it in all the heads of its group.

Up to head size 128 each warpgroup owns 64 keys. dq needs both warpgroups' score gradients, so these meet in shared
memory, and each warpgroup then computes half of the block's dq. It does so one step late, which lets the two run out of
step: one has the tensor cores while the other is in its exponentials.

Above that, a warpgroup has registers for only one sum, and adding up dq would be bound by L2. So there are two
launches. In the first the warpgroups work `apart` on the same 64 keys: one has the scores and dv, and the other dk. The
second is `flipped`: q and dout take the places of k and v and the other way round, so that its dk is dq.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..shared.band import span
from ..shared.compat import barrier, tma_store, viewed
from ..shared.launch import Aligned
from . import backward_steps, backward_sums, board, products, ring
from .backward_tasks import Channels, all_steps, feed_queries, key_band, own_key, plan_tasks, steps_to, task_at, uses
from .boxes import corner
from .fragments import ROWS


class Rows(NamedTuple):
    """For each block of queries."""

    terms_ptr: Aligned
    counts_ptr: Tensor


@gluon.jit
def _send(sums, scale, desc, channel, number, where):
    """Through box `number` of `channel`, counting in boxes of 64 rows."""
    boxes = channel.boxes
    if boxes.shape[-3] > ROWS:
        boxes = viewed(boxes, [4, 1, 1, ROWS, 1, 64] if len(desc.block_shape) == 5 else [4, 1, ROWS, 1, 64], desc)
    box = ring.entry(boxes, number)
    box.reshape([ROWS, box.shape[-1]]).store((products.whole(sums) * scale).to(box.dtype))
    fence_async_shared()
    barrier()
    tma_store(desc, where, box)


@gluon.jit
def _let_go(channel, use):
    ring.wait_full(channel, use)
    ring.release(channel, use)


@gluon.jit
def _consume(channels, between, slots, dk_desc, dv_desc, rows, shape, how, GROUP: gl.constexpr, C: gl.constexpr):
    LENT: gl.constexpr = C.block_n // C.block_m
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    while tl.condition(board.has_task(channels.board, step), disable_licm=True):
        task = task_at(channels, step)
        key, lap, taken = own_key(task, GROUP, C), steps_to(task.first, task, shape), gl.to_tensor(0)
        seen = span(key_band(task), key, key + ROWS, C.block_m)
        clear_from, clear_to = steps_to(seen.clear_stop, task, shape), steps_to(seen.clear_first, task, shape)
        fetch_from, finish_from = steps_to(task.begins, task, shape), steps_to(task.ends, task, shape)
        dk, dv, at = products.zeros(C.dim), products.zeros(C.dim_v), (channels, between, step, shape, how)
        terms = backward_steps.resident_terms(rows, task, key, shape, C) if C.flipped else ()
        ring.wait_full(channels.k, step)
        for n in tl.range(all_steps(task, shape), disable_licm=True):
            earlier = taken > 0, taken > finish_from, taken > fetch_from
            taken = gl.where(taken == lap, 0, taken) + 1  # steps of this lap
            edge = (taken <= clear_from) | (taken > clear_to)
            if C.flipped:
                dk = backward_steps.flipped(dk, terms, at, use, n, edge, GROUP, C)
            elif C.apart and GROUP == 0:
                dv = backward_steps.for_dv(dv, at, use, n, edge, C)
            elif C.apart:
                dk = backward_steps.for_dk(dk, at, use, C)
            else:
                dk, dv = backward_steps.whole(dk, dv, at, slots, use, n, edge, earlier, GROUP, C)
            use += 1

        ring.release(channels.v, step)
        if not (C.flipped or C.apart):
            dq = products.wait(backward_steps.start_dq(at, use - 1, GROUP, C))
        ring.release(channels.k, step)
        task, lent = task_at(channels, step), uses(use, step, C)[0]
        own = lent + GROUP * (LENT - 1)
        if LENT == 2 and GROUP == 1:
            _let_go(channels.q, lent)
        ring.wait_full(channels.q, own)
        origin, number = task.start_k if C.packed else task.index, 2 * own + GROUP if C.block_m > ROWS else own
        where = corner(origin, own_key(task, GROUP, C), task.room_k, task.key_head, C.packed)
        if not C.apart or GROUP == 1:
            _send(dk, how.scale, dk_desc, channels.q, number, where)
        if not C.flipped and not (C.apart and GROUP == 1):
            _send(dv, 1.0, dv_desc, channels.dout, number, where)
        if not (C.flipped or C.apart):
            last = taken > 0, taken > finish_from, taken > fetch_from
            backward_sums.hand_over(dq, slots, use - 1, last, how.scale, GROUP)
        if LENT == 2 and GROUP == 0:
            _let_go(channels.q, lent + 1)
        tma.store_wait(0)
        ring.release(channels.q, own)
        step = board.done(channels.board, step)


@gluon.jit
def _channels(q_desc, k_desc, v_desc, dout_desc, terms_desc, READERS: gl.constexpr, C: gl.constexpr):
    q = ring.make(ring.matrices(q_desc, C.block_m, C.block_d, 2), 2, 1 if C.flipped else 3, 2)
    if C.flipped:  # there is no room for two
        dout = ring.make(ring.matrices(dout_desc, C.block_m, C.block_dv, 1), 1, 1, 2)
    else:
        dout = ring.beside(q, ring.matrices(dout_desc, C.block_m, C.block_dv, 2))
    k = ring.make(ring.matrices(k_desc, C.block_n, C.block_d, 1), 1, 2, 2)
    return Channels(
        k,
        ring.Ring(ring.matrices(v_desc, C.block_n, C.block_dv, 1), k.full, ring.barriers(1, 2)),
        q,
        dout,
        ring.beside(q, gl.allocate_shared_memory(gl.float32, [2, 2 * C.block_m], terms_desc.layout)),
        board.make(2, 16, READERS),
    )


@gluon.jit
def hopper_backward(
    q_desc,
    k_desc,
    v_desc,
    dout_desc,
    terms_desc,
    dk,
    dv,
    sums_desc,
    dq,
    rows,
    shape,
    batch,
    how,
    plan,
    space,
    C: gl.constexpr,
):
    channels = _channels(q_desc, k_desc, v_desc, dout_desc, terms_desc, 3 if dq is None else 5, C)
    if dq is None:
        if C.apart:
            weights = gl.allocate_shared_memory(gl.float32, [2, ROWS * ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
            between = ring.make(weights, 2, 1, 1)
        else:
            between = ()
        fence_async_shared()  # TMA must see the barriers initialised
        gl.warp_specialize(
            [
                (_consume, (channels, between, (), dk, dv, rows, shape, how, 0, C)),
                (_consume, (channels, between, (), dk, dv, rows, shape, how, 1, C)),
                (plan_tasks, (k_desc, v_desc, channels, shape, batch, plan, space, C)),
                (feed_queries, (q_desc, dout_desc, terms_desc, channels, shape, C)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        arrivals = ring.barriers(2, 2)
        between = ring.Ring(ring.matrices(q_desc, C.block_n, C.block_m, 2), arrivals, arrivals)
        slots = backward_sums.make(sums_desc, dq)
        fence_async_shared()
        gl.warp_specialize(
            [
                (_consume, (channels, between, slots, dk, dv, rows, shape, how, 0, C)),
                (_consume, (channels, between, slots, dk, dv, rows, shape, how, 1, C)),
                (plan_tasks, (k_desc, v_desc, channels, shape, batch, plan, space, C)),
                (feed_queries, (q_desc, dout_desc, terms_desc, channels, shape, C)),
                (backward_sums.move_parts, (dq, rows.counts_ptr, slots, channels, shape, 0, C)),
                (backward_sums.move_parts, (dq, rows.counts_ptr, slots, channels, shape, 1, C)),
            ],
            [4, 1, 1, 1, 1],
            [240, 24, 24, 24, 24],
        )
