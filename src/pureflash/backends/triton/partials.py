"""Merges the results of the programs that shared one sequence's keys, within the launch.

Each leaves its (out, lse) in the workspace and takes a ticket. Whoever is last of FAN_IN neighbours merges them, always
in the same order, and goes on as one part of the next level. Nobody waits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..shared import softmax, tickets

FAN_BITS = tl.constexpr(4)
FAN_IN = tl.constexpr(2**FAN_BITS.value)
HEADER = tl.constexpr(8)  # floats at a record's start: a counter for each of four levels


class Records(NamedTuple):
    """Of the parts of one sequence. After the header, each row is its output, its LSE, and three unused floats."""

    first_ptr: tl.tensor
    size: tl.tensor  # floats from one worker's records to the next one's
    rows: tl.tensor
    mark: tl.tensor


def workspace_bytes(workers: int, rows: int, dim: int) -> int:
    return workers * 2 * (HEADER.value + rows * (dim + 4)) * 4


@triton.jit
def records_from(workspace, first_worker, rows, WIDTH: tl.constexpr):
    size = 2 * (HEADER + rows * (WIDTH + 4))
    return Records(
        workspace.ptr.to(tl.pointer_type(tl.float32)) + first_worker.to(tl.int64) * size, size, rows, workspace.mark
    )


@triton.jit
def _record(records, part):
    """A worker has two: one for a sequence that it continues, and one for a sequence that it starts."""
    return records.first_ptr + tl.where(part == 0, records.size >> 3, part * (records.size >> 2)) * 4


@triton.jit
def store(records, part, rows, out, lse):
    starts = _record(records, part) + (HEADER + rows * (out.shape[1] + 4))
    tl.store(starts[:, None] + tl.arange(0, out.shape[1])[None, :], out, (rows < records.rows)[:, None])
    tl.store(starts + out.shape[1], lse, rows < records.rows)


@triton.jit
def arrive(records, part, parts, level):
    """(whether this program is the last of its neighbours to have stored its part, the first of them, their number)."""
    shift = level * FAN_BITS
    leader = part >> (shift + FAN_BITS) << (shift + FAN_BITS)
    count = tl.minimum(((parts - leader - 1) >> shift) + 1, FAN_IN)
    counter = _record(records, leader).to(tl.pointer_type(tl.int64)) + level
    tickets.open_counter(counter, tl.load(counter, volatile=True), records.mark, count)
    tl.debug_barrier()  # one thread takes the ticket for all
    return tickets.take(counter, records.mark, count, "acq_rel") == count - 1, leader, count


@triton.jit
def merged(records, leader, count, level, rows, WIDTH: tl.constexpr):
    """(out, lse) of some rows, over the neighbours that `arrive` found."""
    within = HEADER + rows[:, None] * (WIDTH + 4)
    starts, later = _record(records, leader) + within, records.first_ptr + (leader * (records.size >> 2) * 4 + within)
    top, parts = tl.full(within.shape, -float("inf"), tl.float32), ()
    for i in tl.static_range(FAN_IN):  # unrolled, so that all the loads are under way at once
        there = (rows[:, None] < records.rows) & (i < count)
        lse = tl.load(starts + WIDTH, there, -float("inf"), cache_modifier=".cg")
        out = tl.load(starts + tl.arange(0, WIDTH)[None, :], there, 0.0, cache_modifier=".cg")
        top, parts = tl.maximum(top, lse), parts + ((out, lse),)  # type: ignore[assignment]
        later += (records.size >> 2 << level * FAN_BITS) * 4
        starts = later
    total, acc = tl.zeros_like(top), tl.zeros([rows.shape[0], WIDTH], tl.float32)
    for i in tl.static_range(FAN_IN):
        out, lse = parts[i]
        weight = softmax.relative(lse, top)
        total, acc = total + weight, acc + out * weight
    return acc * tl.where(total == 0, 0.0, 1 / total), tl.sum(top + tl.log(total), 1)
