"""What programs tell each other through global memory: tickets for tiles, and the state of a tile handed over.

The workspace is allocated for each call and never cleared, so that streams and CUDA graphs share nothing and no fill
is launched. A word counts as set only when it holds a random 62-bit `mark` (for the ticket counter, the mark plus a
small count), and its last reader zeroes it, so leftovers of other tensors or earlier calls are never taken for one.
"""

import secrets
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.compat import barrier
from ..shared.launch import Wide

MARK = Wide(2**62 + secrets.randbits(61))
COUNTER_BYTES = gl.constexpr(128)
# A warpgroup's record: the flag, its 64 tops, its 64 x 4 lane totals, then its accumulator.
TOP_AT, TOTAL_AT, ACC_AT = gl.constexpr(128), gl.constexpr(384), gl.constexpr(1408)


class Workspace(NamedTuple):
    address: Wide  # 0 when the schedule needs none
    mark: Wide


def size(records: int, dim_v: int) -> int:
    return COUNTER_BYTES.value + records * (ACC_AT.value + 64 * dim_v * 4)


@gluon.jit
def take_ticket(workspace, tickets, first):
    """The next of the numbers [0, tickets), all of which must be taken. `first` is true for a program's first."""
    counter = workspace.address.to(gl.pointer_type(gl.int64))
    if first:
        found = gl.atomic_add(counter, 0, sem="relaxed")
        if (found < workspace.mark) | (found >= workspace.mark + tickets):
            gl.atomic_cas(counter, found, workspace.mark, sem="relaxed")
    ticket = (gl.atomic_add(counter, 1, sem="relaxed") - workspace.mark).to(gl.int32)
    if ticket == tickets - 1:
        gl.store(counter, 0)
    return ticket


@gluon.jit
def _record(workspace, index, acc):
    return workspace.address + COUNTER_BYTES + index * (ACC_AT + acc.numel * 4)


@gluon.jit
def _cells(address, x):
    """Pointers for `x`, row by row."""
    base = gl.multiple_of(address.to(gl.pointer_type(gl.float32)), 16)
    if len(x.shape) == 1:
        return base + gl.arange(0, x.shape[0], x.type.layout)
    else:
        rows = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))
        columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))
        return base + (rows[:, None] * x.shape[1] + columns[None, :])


@gluon.jit
def suspend(workspace, index, top, total, acc):
    record = _record(workspace, index, acc)
    gl.store(_cells(record + TOP_AT, top), top)
    gl.store(_cells(record + TOTAL_AT, total), total)
    gl.store(_cells(record + ACC_AT, acc), acc)
    barrier()  # one thread sets the flag for all four warps
    gl.atomic_xchg(record.to(gl.pointer_type(gl.int64)), workspace.mark, sem="release")


@gluon.jit
def resume(workspace, index, top, total, acc):
    """Waits for `suspend` on the same record, and returns what it stored."""
    record = _record(workspace, index, acc)
    flag = record.to(gl.pointer_type(gl.int64))
    while gl.atomic_cas(flag, workspace.mark, workspace.mark * 0, sem="acquire") != workspace.mark:
        pass
    return (
        gl.load(_cells(record + TOP_AT, top), cache_modifier=".cg"),
        gl.load(_cells(record + TOTAL_AT, total), cache_modifier=".cg"),
        gl.load(_cells(record + ACC_AT, acc), cache_modifier=".cg"),
    )
