"""The forward kernel's producer warp: it follows the schedule, and feeds Q, K and V through TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import query_band, span
from ..shared.sequences import locate, page_of, sequence_at
from . import board, ring
from .boxes import corner
from .fragments import ROWS
from .schedule import next_tile


class Shape(NamedTuple):
    heads: int
    heads_per_key: int
    window_left: int
    window_right: int
    height: int  # warpgroups at work on a tile
    rows_per_outer: int  # of flat keys


class Channels(NamedTuple):
    """From the producer to the consumers. A tile's output leaves through its slot of `q`."""

    q: ring.Ring
    k: ring.Ring
    v: ring.Ring
    board: gl.shared_memory_descriptor


class Task(NamedTuple):
    """Key blocks [first, stop) of a tile of queries. A negative `head` ends the program."""

    head: gl.tensor
    index: gl.tensor  # of the sequence
    origin: gl.tensor  # of its queries
    len_q: gl.tensor
    len_k: gl.tensor
    low: gl.tensor
    high: gl.tensor
    row: gl.tensor  # negative in a sequence's first tile if that is not a whole one
    first: gl.tensor
    stop: gl.tensor
    merges: gl.tensor
    leaves: gl.tensor


@gluon.jit
def _task(tile, plan, shape, batch, C: gl.constexpr):
    """(the task, its sequence). The last rows come first, since under a causal mask they take longest."""
    number = plan.tiles - 1 - tile.number
    if C.packed:
        index, row = locate(number, batch.cu_seqlens_q, batch.size, batch.rows_q, C.groups * ROWS)
    else:
        index, row = tile.head // shape.heads, number * shape.height * ROWS
    sequence = sequence_at(batch, index)
    strips = gl.cdiv(sequence.len_q, ROWS)
    row -= (gl.cdiv(strips, shape.height) * shape.height - strips) * ROWS
    band = query_band(sequence.len_q, sequence.len_k, shape.window_left, shape.window_right)
    seen = span(band, row, row + shape.height * ROWS, C.block_n)
    first = gl.maximum(seen.first, tile.first)
    task = Task(
        gl.where(tile.head < 0, -1, tile.head % shape.heads),
        sequence.index,
        sequence.start_q if C.packed else sequence.index,
        sequence.len_q,
        sequence.len_k,
        band.low,
        band.high,
        row,
        first,
        gl.where(tile.head < 0, first, gl.maximum(gl.minimum(seen.stop, tile.stop), first)),
        tile.merges,
        tile.leaves,
    )
    return task, sequence


@gluon.jit
def _feed(channel, use, desc, pages, sequence, shape, head, key, C: gl.constexpr):
    ring.wait_empty(channel, use)
    if pages.table_ptr is None:
        origin = sequence.outer_k
        if C.flat_keys:
            origin = origin * shape.rows_per_outer + sequence.start_k + sequence.leftpad_k
        ring.fill(channel, use, desc, corner(origin, key, sequence.len_k, head, C.flat_keys))
    else:
        PIECE: gl.constexpr = desc.block_shape[2]
        ring.expect_whole(channel, use)
        for piece in range(C.block_n // PIECE):
            slot = key + piece * PIECE
            page, there = page_of(pages, sequence, slot, slot < sequence.len_k, C.page)
            origin = page * shape.rows_per_outer + slot % C.page
            length = gl.where(there, gl.minimum(sequence.len_k - slot, PIECE), 0)
            ring.fill_piece(channel, use, desc, corner(origin, slot * 0, length, head, True), piece)


@gluon.jit
def produce(q_desc, k_desc, v_desc, channels, shape, batch, plan, workspace, C: gl.constexpr):
    tiles, step, use = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    working = gl.to_tensor(True)
    while working:
        task, sequence = _task(next_tile(tiles, plan, workspace), plan, shape, batch, C)
        working, tiles = task.head >= 0, tiles + 1
        if (task.row < task.len_q) | ~working:  # packed sequences leave some tile numbers unused
            ring.wait_empty(channels.q, step)
            board.post(channels.board, ring.slot(channels.q, step), task)
            for group in gl.static_range(C.groups):
                row = task.row + group * ROWS
                if working & (row >= 0) & (group < shape.height):
                    ring.fill(
                        channels.q, step, q_desc, corner(task.origin, row, task.len_q, task.head, C.packed), group
                    )
                else:
                    ring.arrive(channels.q, step)
            key_head = task.head // shape.heads_per_key
            for block in range(task.first, task.stop):
                _feed(channels.k, use, k_desc, batch.pages, sequence, shape, key_head, block * C.block_n, C)
                _feed(channels.v, use, v_desc, batch.pages, sequence, shape, key_head, block * C.block_n, C)
                use += 1
            step += 1
