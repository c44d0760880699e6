"""How the tiles of keys that see a block of queries add up its dq, in a float32 sum with a counter.

The first tile stores, so nothing has to clear the sum. The next ones add once it has: in any order, or with
`deterministic` one after another. The last one fetches the sum, and writes dq itself. A tile waits only for tiles with
lower numbers, and tickets give those out first.

Two single warps move the parts, taking every other step. Each has a slot of shared memory, half for each warpgroup.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..shared.band import span, transposed
from ..shared.compat import barrier, tma_add, tma_load, tma_store, viewed
from . import board, fragments, ring
from .backward_tasks import all_steps, key_band, nth_step, place_of, task_at
from .boxes import corner
from .fragments import ROWS

BOX = (8, 256)  # of a sum: 32 channels of a part
LINES, LINE = gl.constexpr(BOX[0]), gl.constexpr(BOX[1])


class Slots(NamedTuple):
    ring: ring.Ring  # of boxes of dq, two for each half. A slot counts as empty when it holds the sum so far, if any
    sums_desc: tma.tensor_descriptor


@gluon.jit
def make(sums_desc, dq_desc):
    return Slots(ring.make(ring.matrices(dq_desc, ROWS, 64, 8), 2, 2, 1), sums_desc)


@gluon.jit
def _in_float32(slots, PIECES: gl.constexpr):
    """Each warp makes its own view, since all that the warps are given takes shared memory, and little is left."""
    return viewed(slots.ring.boxes, [PIECES, 8 * LINES // PIECES, LINE], slots.sums_desc)


@gluon.jit
def _write(dq, slots, use, finishes, fetched, scale, GROUP: gl.constexpr):
    ring.wait(slots.ring.empty, use)
    half = ring.entry(_in_float32(slots, 4), 2 * use + GROUP)
    cells = fragments.by_thread(dq).reshape([dq.numel // LINE, LINE])
    if dq.shape[1] < 64:
        half = half.slice(0, LINES)
    if not finishes:
        half.store(cells)
    else:
        if fetched:
            dq += fragments.from_threads(half.load(cells.type.layout), dq)
        barrier()
        result = ring.matrix(slots.ring, 4 * use + 2 * GROUP)
        if dq.shape[1] < 64:
            result = result.slice(0, dq.shape[1], 1)
        result.store((dq * scale).to(result.dtype))


@gluon.jit
def hand_over(dq, slots, use, kind, scale, GROUP: gl.constexpr):
    """`kind` is whether there is a dq, whether this tile is its last, and whether another came first. It fences."""
    real, finishes, fetched = kind
    if real:
        _write(dq, slots, use, finishes, fetched, scale, GROUP)
    fence_async_shared()
    ring.arrive(slots.ring, use, real)


@gluon.jit
def _order(INSTRUCTION: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _wait_for_tiles(counter, count):
    if count > 0:
        while gl.atomic_add(counter, 0, sem="acquire") < count:
            pass
        _order("fence.proxy.async.global;")


@gluon.jit
def _move(dq_desc, counts_ptr, slots, use, block, head, task, shape, PARITY: gl.constexpr, C: gl.constexpr):
    sums_desc, boxes = slots.sums_desc, _in_float32(slots, 8)
    row, place = block * C.block_m, place_of(block, head, task, shape)
    rank = task.key // C.block_n - span(transposed(key_band(task)), row, row + C.block_m, C.block_n).first
    BOXES: gl.constexpr = 3 if C.dim == 96 else 4
    last, empty = block < task.ends, ring.entry(slots.ring.empty, use)
    fetches = last & (rank > 0)
    mbarrier.arrive(empty, pred=~fetches)
    _wait_for_tiles(counts_ptr + place, gl.where(last | (shape.ordered != 0), rank, gl.minimum(rank, 1)))
    if fetches:
        mbarrier.expect(empty, BOXES * sums_desc.block_type.nbytes)
        for i in gl.static_range(BOXES):
            tma_load(sums_desc, [(4 * place + i) * LINES, 0], empty, boxes.index(4 * PARITY + i))
    ring.wait_full(slots.ring, use)
    if last:
        for group in gl.static_range(2):
            where = corner(task.origin, row + group * (C.block_m - ROWS), task.len_q, head, C.packed)
            where = where[: len(where) - 1] + (row * 0 + group * (128 - C.block_m),)
            tma_store(dq_desc, where, slots.ring.boxes.index(4 * PARITY + 2 * group))
        tma.store_wait(0)
    else:
        for i in gl.static_range(BOXES):
            if rank == 0:
                tma_store(sums_desc, [(4 * place + i) * LINES, 0], boxes.index(4 * PARITY + i))
            else:
                tma_add(sums_desc, [(4 * place + i) * LINES, 0], boxes.index(4 * PARITY + i))
        _order("cp.async.bulk.wait_group 0;")  # until written, where `store_wait` is until read
        barrier()
        gl.atomic_add(counts_ptr + place, 1, sem="release")


@gluon.jit
def move_parts(dq_desc, counts_ptr, slots, channels, shape, PARITY: gl.constexpr, C: gl.constexpr):
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    while tl.condition(board.has_task(channels.board, step), disable_licm=True):
        task = task_at(channels, step)
        steps = all_steps(task, shape)
        for n in tl.range((use ^ PARITY) & 1, steps, 2, disable_licm=True):
            task = task_at(channels, step)
            block, head = nth_step(n, task, shape)
            _move(dq_desc, counts_ptr, slots, use + n, block, head, task, shape, PARITY, C)
        use += steps
        step = board.done(channels.board, step)
