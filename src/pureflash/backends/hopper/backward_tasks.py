"""The backward kernel's tasks, and two of its single warps: one plans and brings K and V, one feeds the queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import Band, query_band, span, transposed
from ..shared.sequences import locate, sequence_at
from . import board, ring
from .boxes import corner
from .fragments import ROWS
from .mask_bits import Bits
from .schedule import next_tile

LEAD = gl.constexpr(2)  # steps before a task's end at which the feeder asks for the next


class Shape(NamedTuple):
    key_heads: int  # of dk and dv
    window_left: int
    window_right: int
    row_tiles: int  # of one head, in `Rows`
    heads_per_key: int = 1
    abreast: int = 1  # of these heads in one lap over the blocks: all, or 1
    key_repeats: int = 1  # heads of dk that read one of k
    query_repeats: int = 1  # likewise for q, which is k when flipped
    ordered: int = 0
    bits: Bits | None = None


class Channels(NamedTuple):
    k: ring.Ring
    v: ring.Ring  # full together with k
    q: ring.Ring
    dout: ring.Ring  # beside q, unless flipped
    terms: ring.Ring  # lse and delta, beside q
    board: board.Board


class Task(NamedTuple):
    """Query blocks [first, stop), for a tile of keys. A negative `key_head` ends the program."""

    key_head: gl.tensor
    index: gl.tensor  # of the sequence
    origin: gl.tensor  # of its queries
    start_k: gl.tensor
    room_k: gl.tensor
    len_q: gl.tensor
    len_k: gl.tensor
    low: gl.tensor  # as in the band whose rows are keys
    high: gl.tensor
    key: gl.tensor
    first: gl.tensor
    stop: gl.tensor
    row_tile: gl.tensor  # the sequence's first, in `Rows`
    begins: gl.tensor  # no earlier tile sees the blocks from this one on
    ends: gl.tensor  # no later tile sees those before this one


TASK_FIELDS = gl.constexpr(len(Task._fields))


@gluon.jit
def task_at(channels, step):
    return Task(*board.read(channels.board, step, TASK_FIELDS))


@gluon.jit
def key_band(task):
    return Band(task.len_k, task.len_q, task.low, task.high)


@gluon.jit
def nth_step(n, task, shape):
    """(block, head). Blocks go downwards: then no tile outruns the one before it, under any window."""
    by_head = shape.abreast == 1
    inner = gl.where(by_head, task.stop - task.first, shape.abreast)
    outer = (n.to(gl.uint32) // inner.to(gl.uint32)).to(gl.int32)
    rest = n - outer * inner
    earlier, head = gl.where(by_head, rest, outer), gl.where(by_head, outer, rest)
    return task.stop - 1 - earlier, task.key_head * shape.heads_per_key + head


@gluon.jit
def all_steps(task, shape):
    return (task.stop - task.first) * shape.heads_per_key


@gluon.jit
def steps_to(block, task, shape):
    """How many steps of a lap over the blocks take those from `block` on."""
    return (task.stop - block) * shape.abreast


@gluon.jit
def own_key(task, GROUP: gl.constexpr, C: gl.constexpr):
    return task.key + GROUP * (C.block_n - ROWS)


@gluon.jit
def uses(use, step, C: gl.constexpr):
    """(of q's ring, of dout's). After each task, q's ring lends the slots through which dk and dv leave."""
    q_use = use + step * (C.block_n // C.block_m)
    return q_use, use if C.flipped else q_use


@gluon.jit
def place_of(block, head, task, shape):
    return head * shape.row_tiles + task.row_tile + block


@gluon.jit
def _task(tile, plan, shape, batch, C: gl.constexpr):
    number = plan.tiles - 1 - tile.number if C.flipped else tile.number  # under a causal mask, the longest first
    if C.packed:
        index, key = locate(number, batch.cu_seqlens_k, batch.size, batch.rows_k, C.block_n)
        if not (C.apart or C.flipped):
            # Offsets that decrease can hide a sequence's first tiles, for which the others would wait for ever.
            owner = locate(number - key // C.block_n, batch.cu_seqlens_k, batch.size, batch.rows_k, C.block_n)[0]
            key = gl.where(owner == index, key, batch.rows_k)
    else:
        index, key = tile.head // shape.key_heads, number * C.block_n
    sequence = sequence_at(batch, index)
    band = transposed(query_band(sequence.len_q, sequence.len_k, shape.window_left, shape.window_right))
    beyond = key + C.block_n
    seen = span(band, key, beyond, C.block_m)
    start, rows = (sequence.start_k, batch.rows_k) if C.flipped else (sequence.start_q, batch.rows_q)
    return Task(
        gl.where(tile.head < 0, -1, tile.head % shape.key_heads),
        sequence.index,
        sequence.start_q if C.packed else sequence.index,
        sequence.start_k,
        sequence.room_k,
        sequence.len_q,
        sequence.len_k,
        band.low,
        band.high,
        key,
        seen.first,
        seen.stop,
        start // C.block_m + index + 1 if C.packed else index * gl.cdiv(rows, C.block_m),
        span(band, key - C.block_n, key, C.block_m).stop,
        gl.where(beyond < sequence.len_k, span(band, beyond, beyond, C.block_m).first, seen.stop),
    )


@gluon.jit
def plan_tasks(k_desc, v_desc, channels, shape, batch, plan, workspace, C: gl.constexpr):
    tiles, step, working = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    while working:
        board.wait_until_asked(channels.board, step)
        task = _task(next_tile(tiles, plan, workspace), plan, shape, batch, C)
        working, tiles = task.key_head >= 0, tiles + 1
        if (task.key < task.room_k) | ~working:  # packed sequences leave some tile numbers unused
            board.post(channels.board, step, task)
            if working:
                origin = task.start_k if C.packed else task.index
                where = corner(origin, task.key, task.len_k, task.key_head // shape.key_repeats, C.packed)
                ring.wait_empty(channels.k, step)
                ring.fill(channels.k, step, k_desc, where)
                ring.wait_empty(channels.v, step)
                ring.fill(channels.v, step, v_desc, where)
            step += 1


@gluon.jit
def feed_queries(q_desc, dout_desc, terms_desc, channels, shape, C: gl.constexpr):
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    while board.has_task(channels.board, step):
        task = task_at(channels, step)
        steps = all_steps(task, shape)
        board.ask(channels.board, steps < LEAD)
        for n in range(steps):
            board.ask(channels.board, n == steps - LEAD)
            block, head = nth_step(n, task, shape)
            source = head // shape.query_repeats if C.flipped else head
            where = corner(task.origin, block * C.block_m, task.len_q, source, C.packed)
            place = place_of(block, head, task, shape)
            q_use, dout_use = uses(use, step, C)
            ring.wait_empty(channels.dout, dout_use)
            ring.fill(channels.dout, dout_use, dout_desc, where)
            if C.flipped:
                ring.wait_empty(channels.q, q_use)
            else:
                ring.fill(channels.terms, q_use, terms_desc, [place * 2 * C.block_m])
            ring.fill(channels.q, q_use, q_desc, where)
            use += 1
        for lent in range(uses(use, step, C)[0], uses(use, step + 1, C)[0]):
            ring.wait_empty(channels.q, lent)
            for _ in gl.static_range(1 if C.flipped else 3):
                ring.arrive(channels.q, lent)
        step = board.done(channels.board, step)
