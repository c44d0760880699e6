"""Merges the results of the programs that shared one sequence's keys, within the launch.

Each leaves its (out, lse) in the workspace and takes a ticket. Whoever is last of FAN_IN neighbours merges them, always
in the same order, and goes on as one part of the next level. Nobody waits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..shared import softmax, tickets

FAN_IN = tl.constexpr(16)
HEADER = tl.constexpr(32)  # a record starts with a counter for each of four levels


class Records(NamedTuple):
    workspace: tickets.Workspace
    first_worker: tl.tensor  # of the sequence, counted over the launch
    rows: tl.tensor


def workspace_bytes(workers: int, rows: int, dim: int) -> int:
    return 2 * workers * (HEADER.value + rows * (dim + 4) * 4)


@triton.jit
def _record(records, part, out):
    """A worker has two: one for a sequence that it starts, and one for a sequence that it continues."""
    number = (records.first_worker + part).to(tl.int64) * 2 + tl.where(part == 0, 1, 0)
    return records.workspace.address + number * (HEADER + records.rows * (out.shape[1] + 4) * 4)


@triton.jit
def _cells(records, part, out):
    """(out's, lse's). A row is its output, then its LSE."""
    base = tl.multiple_of((_record(records, part, out) + HEADER).to(tl.pointer_type(tl.float32)), 16)
    rows = base + tl.arange(0, out.shape[0])[:, None] * (out.shape[1] + 4)
    return rows + tl.arange(0, out.shape[1])[None, :], rows + out.shape[1]


@triton.jit
def merged(out, lse, records, part, parts):
    """(out, lse, whether this program holds the result over all parts). `lse` is (rows, 1)."""
    live, mark = tl.arange(0, out.shape[0])[:, None] < records.rows, records.workspace.mark
    stride, level, holds = part * 0 + 1, part * 0, part >= 0
    while holds & (stride < parts):
        leader = part // (stride * FAN_IN) * (stride * FAN_IN)
        count = tl.minimum(tl.cdiv(parts - leader, stride), FAN_IN)
        counter = _record(records, leader, out).to(tl.pointer_type(tl.int64)) + level
        found = tl.load(counter, volatile=True)
        out_cells, lse_cells = _cells(records, part, out)
        tl.store(out_cells, out, live)
        tl.store(lse_cells, lse, live)
        tickets.open_counter(counter, found, mark, count)
        tl.debug_barrier()  # one thread takes the ticket for all
        holds = tickets.take(counter, mark, count, "acq_rel") == count - 1
        if holds:
            top, total, acc = tl.full(lse.shape, -float("inf"), tl.float32), tl.zeros_like(lse), tl.zeros_like(out)
            for i in tl.static_range(FAN_IN):
                out_cells, lse_cells = _cells(records, leader + i * stride, out)
                other = tl.load(lse_cells, live & (i < count), -float("inf"), cache_modifier=".cg")
                top, shrink, weight = softmax.joined(top, other)
                total = total * shrink + weight
                acc = acc * shrink + weight * tl.load(out_cells, live & (i < count), 0.0, cache_modifier=".cg")
            out, lse = acc * tl.where(total == 0, 0.0, 1 / total), top + tl.log(total)
        part, stride, level = leader, stride * FAN_IN, level + 1
    return out, lse, holds
