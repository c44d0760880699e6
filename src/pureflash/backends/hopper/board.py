"""Shared memory where the producer posts a record of integers for each slot of a ring, for the consumers to read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIELDS = gl.constexpr(16)


@gluon.jit
def make(DEPTH: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [DEPTH * FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def post(board, slot, record):
    """It is published by the arrivals on the slot's `full` barrier that follow."""
    for i in gl.static_range(len(record)):
        board.index(slot * FIELDS + i).store(gl.full([1], record[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def read(board, slot, COUNT: gl.constexpr):
    """The first COUNT fields. Only those that are used are loaded."""
    fields = ()
    for i in gl.static_range(COUNT):
        field = gl.sum(board.index(slot * FIELDS + i).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
        fields = fields + (field,)  # type: ignore[assignment]
    return fields
