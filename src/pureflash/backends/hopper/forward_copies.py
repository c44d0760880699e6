"""Two single warps of the forward kernel: one feeds K and V, and one sends the output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..shared.compat import tma_store
from ..shared.sequences import page_of
from . import board, ring
from .boxes import corner
from .forward_tasks import part_at, task_at


@gluon.jit
def _feed(channel, use, desc, pages, task, shape, block, C: gl.constexpr):
    key = block * C.block_n
    ring.wait_empty(channel, use)
    if pages.table_ptr is None:
        ring.fill(channel, use, desc, corner(task.origin_k, key, task.len_k, task.key_head, C.flat_keys))
    else:
        PIECE: gl.constexpr = desc.block_shape[2]
        ring.expect_pieces(channel, use)
        for piece in range(C.block_n // PIECE):
            slot = key + piece * PIECE
            page, there = page_of(pages, task, slot, slot < task.len_k, C.page)
            origin = page * shape.rows_per_outer + slot % C.page
            length = gl.where(there, gl.minimum(task.len_k - slot, PIECE), 0)
            ring.fill_piece(channel, use, desc, corner(origin, slot * 0, length, task.key_head, True), piece)


@gluon.jit
def feed_keys(k_desc, v_desc, channels, shape, pages, C: gl.constexpr):
    LAG: gl.constexpr = 1 if C.overlap else 0  # of V, as it comes free a step after K
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    while board.has_task(channels.board, step):
        task = task_at(channels, step)
        board.ask(channels.board, task.first == task.stop)
        use -= task.first
        for block in range(task.first, task.stop + LAG):
            if block < task.stop:
                board.ask(channels.board, block == task.stop - 1)
                _feed(channels.k, use + block, k_desc, pages, task, shape, block, C)
            if block - LAG >= task.first:
                _feed(channels.v, use + block - LAG, v_desc, pages, task, shape, block - LAG, C)
        use += task.stop
        step = board.done(channels.board, step)


@gluon.jit
def send_output(out_desc, channels, C: gl.constexpr):
    step = gl.to_tensor(0)
    while board.has_task(channels.board, step):
        task = task_at(channels, step)
        for group in range(C.groups):
            use = step * C.groups + group
            ring.wait_full(channels.out, use)
            part = part_at(channels, step, group)
            if (part.rows > 0) & (task.leaves == 0):
                where = corner(task.origin, part.row, task.len_q, part.head, C.packed)
                tma_store(out_desc, where, ring.box(channels.out, use))
                tma.store_wait(0)
            ring.release(channels.out, use)
        step = board.done(channels.board, step)
