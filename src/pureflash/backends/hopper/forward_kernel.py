"""The forward kernel: persistent and warp-specialised.

Three single warps plan and copy for two or three consumer warpgroups, each of which owns 64 query rows. Three of them
leave each thread some 20 registers beside its scores and output, so consumers keep little: they read their task again
wherever they need it, and no loop hoists what it could recompute. They all run one copy of the code, so this kernel
works only after `one_copy.rewrite`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..shared import softmax
from . import board, fragments, one_copy, ring, turns, workspace
from .forward_copies import feed_keys, send_output
from .forward_steps import attend, pass_over
from .forward_tasks import ROOM, Channels, lse_cells, part_at, plan_tasks, task_at
from .fragments import ROWS


@gluon.jit
def _deliver(out, lse, channels, step, results, batch, space, group, C: gl.constexpr):
    task, part = task_at(channels, step), part_at(channels, step, group)
    record, use = gl.program_id(0) * C.groups + group, step * C.groups + group
    if C.overlap:
        ring.wait_empty(channels.out, use)
    if part.rows > 0:
        if task.leaves != 0:
            workspace.leave(space, record, out, lse)
        else:
            for before in tl.range(task.merges, disable_licm=True):
                out, lse = workspace.merge(space, record - (before + 1) * C.groups, out, lse)
            if results.sinks_ptr is not None:
                share, _, lse = softmax.two_shares(lse, gl.load(results.sinks_ptr + part.head))
                out *= share[:, None]
            staging = ring.matrix(channels.out, use)
            if out.shape[1] < staging.shape[1]:  # TMA clips the other channels
                staging = staging.slice(0, out.shape[1], 1)
            staging.store(out.to(staging.dtype))
            fence_async_shared()
            rows = fragments.row_numbers(out)
            gl.store(lse_cells(results, batch, part, rows), lse, rows < part.rows)
            if C.anchored:
                cell = results.alarm.ptr.to(gl.pointer_type(gl.int64)) + rows * 0
                gl.store(cell, results.alarm.value, ~(lse < float("inf")))
    ring.arrive(channels.out, use)


@gluon.jit
def _consume(channels, results, shape, batch, how, space, C: gl.constexpr):
    step, use, group = gl.to_tensor(0), gl.to_tensor(0), one_copy.group()
    if C.groups == group + 1:
        turns.give(group, C)
    ring.wait_full(channels.q, step + group)
    while tl.condition(part_at(channels, step, group).skipped_before >= 0, disable_licm=True):
        part = part_at(channels, step, group)
        use = pass_over(channels, use, part.skipped_before, group, C)
        out, lse = attend(channels, step, use, part, shape, how, group, C)
        part = part_at(channels, step, group)
        use += part.stop - part.first
        if C.overlap:  # the wait for the one slot of `out` must not hold up a turn
            use = pass_over(channels, use, part.skipped_after, group, C)
        _deliver(out, lse, channels, step, results, batch, space, group, C)
        if not C.overlap:
            use = pass_over(channels, use, part.skipped_after, group, C)
        step += 1
        ring.wait_full(channels.q, step * C.groups + group)
    if group == 0:
        turns.take(group)


@gluon.jit
def _channels(q_desc, k_desc, v_desc, out_desc, C: gl.constexpr):
    q = ring.make(ring.matrices(q_desc, ROWS, C.block_d, C.q_slots), 2 * C.groups, 1, 1)
    if C.overlap:  # so that the next queries can come while the output leaves
        out = ring.make(ring.matrices(out_desc, ROWS, C.block_dv, 1), C.groups, 1, 1)
    else:
        out = ring.Ring(q.boxes, ring.barriers(2 * C.groups, 1), q.empty)
    k = ring.make(ring.matrices(k_desc, C.block_n, C.block_d, C.stages), C.stages, 1, C.groups)
    v = ring.make(ring.matrices(v_desc, C.block_n, C.block_dv, C.stages), C.stages, 1, C.groups)
    # The consumers need not count as the board's readers: the planner is never three tasks ahead of their queries.
    return Channels(q, k, v, out, board.make(4, 4 * ROOM, 2))


@gluon.jit
def hopper_forward(q_desc, k_desc, v_desc, out_desc, results, shape, batch, how, plan, space, C: gl.constexpr):
    channels = _channels(q_desc, k_desc, v_desc, out_desc, C)
    fence_async_shared()  # TMA must see the barriers initialised
    if C.groups == 3:
        gl.warp_specialize(
            [
                (_consume, (channels, results, shape, batch, how, space, C)),
                (one_copy.stand_in, ()),
                (one_copy.stand_in, ()),
                (plan_tasks, (q_desc, channels, results, shape, batch, plan, space, C)),
                (feed_keys, (k_desc, v_desc, channels, shape, batch.pages, C)),
                (send_output, (out_desc, channels, C)),
            ],
            [4, 4, 1, 1, 1],
            [C.registers, C.registers, C.other_registers, C.other_registers, C.other_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (channels, results, shape, batch, how, space, C)),
                (one_copy.stand_in, ()),
                (plan_tasks, (q_desc, channels, results, shape, batch, plan, space, C)),
                (feed_keys, (k_desc, v_desc, channels, shape, batch.pages, C)),
                (send_output, (out_desc, channels, C)),
            ],
            [4, 1, 1, 1],
            [C.registers, C.other_registers, C.other_registers, C.other_registers],
        )
