"""The forward kernel's planner: a single warp that turns tiles into tasks, and brings their queries.

A unit is 64 rows of one query head, and a tile is one unit for each warpgroup. A key head's units are numbered row by
row across its query heads, so a tile's warpgroups see as nearly the same keys as they can. Tiles are counted back from
the sequence's end, where a causal mask makes them longest.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import Band, ChunkedBand, query_band, span
from ..shared.launch import Bytes, Wide
from ..shared.sequences import locate, sequence_at
from . import board, ring
from .boxes import corner
from .fragments import ROWS
from .mask_bits import Bits
from .schedule import next_tile


class Shape(NamedTuple):
    key_heads: int
    heads_per_key: int
    window_left: int
    window_right: int
    chunk: int | None
    height: int  # warpgroups at work on a tile
    rows_per_outer: int  # of flat keys
    bits: Bits | None


class Alarm(NamedTuple):
    """An anchored softmax that overflows leaves an LSE of +inf or NaN, and `value` here. A second launch mends it."""

    ptr: Bytes
    value: Wide
    mending: int


class Results(NamedTuple):
    lse_ptr: Bytes
    sinks_ptr: Tensor | None
    alarm: Alarm | None


class Channels(NamedTuple):
    """A task has one use of `q` and of `out` for each warpgroup."""

    q: ring.Ring
    k: ring.Ring
    v: ring.Ring
    out: ring.Ring
    board: board.Board


class Task(NamedTuple):
    """Key blocks [first, stop) of a tile. A negative `key_head` ends the program."""

    key_head: gl.tensor
    index: gl.tensor  # of the sequence
    origin: gl.tensor  # of its queries
    origin_k: gl.tensor
    len_q: gl.tensor
    len_k: gl.tensor
    low: gl.tensor
    high: gl.tensor
    unit: gl.tensor  # negative in a sequence's first tile if that is not a whole one
    first: gl.tensor
    stop: gl.tensor
    merges: gl.tensor
    leaves: gl.tensor


class Part(NamedTuple):
    """A warpgroup's part of a task, which comes with its queries."""

    skipped_before: gl.tensor  # blocks that only other warpgroups see; negative at the end of the program
    skipped_after: gl.tensor
    first: gl.tensor
    clear_first: gl.tensor
    clear_stop: gl.tensor
    stop: gl.tensor
    head: gl.tensor
    row: gl.tensor
    rows: gl.tensor  # up to the sequence's end; 0 if the warpgroup idles
    lse_head: gl.tensor
    lse_row: gl.tensor


TASK_FIELDS, PART_FIELDS = gl.constexpr(len(Task._fields)), gl.constexpr(len(Part._fields))
ROOM = gl.constexpr(16)  # on the board, for a task or a part


@gluon.jit
def task_at(channels, step):
    return Task(*board.read(channels.board, step, TASK_FIELDS))


@gluon.jit
def part_at(channels, step, group):
    return Part(*board.read(channels.board, step, PART_FIELDS, ROOM * (1 + group)))


@gluon.jit
def band_of(task, shape):
    if shape.chunk is None:
        band = Band(task.len_q, task.len_k, task.low, task.high)
    else:
        band = ChunkedBand(task.len_q, task.len_k, task.low, task.high, shape.chunk, task.len_k - task.len_q)  # type: ignore[assignment]
    return band


@gluon.jit
def lse_cells(results, batch, part, rows):
    start = part.lse_head.to(gl.int64) * batch.rows_q + part.lse_row
    return results.lse_ptr.to(gl.pointer_type(gl.float32)) + start + rows


@gluon.jit
def _row(unit, shape):
    return (gl.maximum(unit, 0).to(gl.uint32) // shape.heads_per_key.to(gl.uint32)).to(gl.int32) * ROWS


@gluon.jit
def _task(tile, plan, shape, batch, C: gl.constexpr):
    """(the task, whether it has any rows). Packed sequences leave some tile numbers unused."""
    number, group = plan.tiles - 1 - tile.number, shape.heads_per_key
    if C.packed:  # a tile number stands for as many tiles as a key head has query heads
        index, row = locate(number, batch.cu_seqlens_q, batch.size, batch.rows_q, shape.height * ROWS)
        sequence, key_head = sequence_at(batch, index), tile.head // group
        spare = gl.cdiv(sequence.len_q, shape.height * ROWS) * shape.height - gl.cdiv(sequence.len_q, ROWS)
        unit = (row // ROWS - spare) * group + (tile.head - key_head * group) * shape.height
        used = (row < sequence.len_q) & (unit + shape.height > 0)
    else:
        sequence, key_head = sequence_at(batch, tile.head // shape.key_heads), tile.head % shape.key_heads
        unit, used = gl.cdiv(sequence.len_q, ROWS) * group - (tile.number + 1) * shape.height, True
    band = query_band(sequence.len_q, sequence.len_k, shape.window_left, shape.window_right, shape.chunk)
    seen = span(band, _row(unit, shape), _row(unit + shape.height - 1, shape) + ROWS, C.block_n)
    first, origin_k = gl.maximum(seen.first, tile.first), sequence.outer_k
    if C.flat_keys:
        origin_k = origin_k * shape.rows_per_outer + sequence.start_k + sequence.leftpad_k
    task = Task(
        gl.where(tile.head < 0, -1, key_head),
        sequence.index,
        sequence.start_q if C.packed else sequence.index,
        origin_k,
        sequence.len_q,
        sequence.len_k,
        band.low,
        band.high,
        unit,
        first,
        gl.maximum(gl.minimum(seen.stop, tile.stop), first),
        tile.merges,
        tile.leaves,
    )
    return task, used


@gluon.jit
def _part(task, group, shape, alarm, C: gl.constexpr):
    unit = task.unit + group
    row, works = _row(unit, shape), (task.key_head >= 0) & (unit >= 0) & (group < shape.height)
    head = (task.key_head - row // ROWS) * shape.heads_per_key + unit
    seen = span(band_of(task, shape), row, row + gl.where(works, ROWS, 0), C.block_n)
    first = gl.minimum(gl.maximum(seen.first, task.first), task.stop)
    stop = gl.maximum(gl.minimum(seen.stop, task.stop), first)
    clear_first = gl.maximum(seen.clear_first, first)
    if alarm is not None:  # masked steps follow the maximum. One of them finds every row its anchor
        clear_first = gl.where(alarm.mending != 0, stop, clear_first + 1)
    clear_first = gl.minimum(clear_first, stop)
    return Part(
        gl.where(task.key_head < 0, -1, first - task.first),
        task.stop - stop,
        first,
        clear_first,
        gl.maximum(gl.minimum(seen.clear_stop, stop), clear_first),
        stop,
        head,
        row,
        gl.where(works, task.len_q - row, 0),
        head if C.packed else task.index * shape.key_heads * shape.heads_per_key + head,
        task.origin + row if C.packed else row,
    )


@gluon.jit
def _overflowed(task, results, shape, batch, C: gl.constexpr):
    rows, found = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0])), gl.to_tensor(0)
    for group in tl.range(C.groups, loop_unroll_factor=1):
        part = _part(task, group, shape, None, C)
        lse = gl.load(lse_cells(results, batch, part, rows), rows < part.rows, 0.0)
        found |= gl.max(gl.where(lse < float("inf"), 0, 1), 0)
    return found != 0


@gluon.jit
def plan_tasks(q_desc, channels, results, shape, batch, plan, workspace, C: gl.constexpr):
    tiles, step, working, alarm = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True), results.alarm
    if alarm is not None and alarm.mending != 0:
        tiles = gl.where(gl.load(alarm.ptr.to(gl.pointer_type(gl.int64))) == alarm.value, 0, plan.rounds)
    while working:
        board.wait_until_asked(channels.board, step)
        task, used = _task(next_tile(tiles, plan, workspace), plan, shape, batch, C)
        working, tiles = task.key_head >= 0, tiles + 1
        used &= working
        if alarm is not None and used & (alarm.mending != 0):
            used = _overflowed(task, results, shape, batch, C)
        if used | ~working:
            board.post(channels.board, step, task)
            for group in tl.range(C.groups, loop_unroll_factor=1):
                part, use = _part(task, group, shape, alarm, C), step * C.groups + group
                board.note(channels.board, step, ROOM * (1 + group), part)
                ring.wait_empty(channels.q, use)
                if part.rows > 0:
                    ring.fill(channels.q, use, q_desc, corner(task.origin, part.row, task.len_q, part.head, C.packed))
                else:
                    ring.arrive(channels.q, use)
            step += 1
