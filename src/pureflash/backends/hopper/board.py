"""Where a program's planner posts its tasks, as records of integers, for the other warps to read.

The planner takes a tile only when the feeder asks for one, shortly before it runs out of work. A tile that was taken
any earlier might wait here while other programs idle.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import ring


class Board(NamedTuple):
    tasks: ring.Ring
    asked: gl.shared_memory_descriptor


@gluon.jit
def make(DEPTH: gl.constexpr, FIELDS: gl.constexpr, READERS: gl.constexpr):
    fields = gl.allocate_shared_memory(gl.int32, [DEPTH * FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Board(ring.make(fields, DEPTH, 1, READERS), ring.barriers(1, 1))


@gluon.jit
def ask(board, when):
    """Once for each task."""
    mbarrier.arrive(board.asked.index(0), pred=when)


@gluon.jit
def wait_until_asked(board, step):
    ring.wait(board.asked, step, 1)


@gluon.jit
def _field(board, step, number):
    FIELDS: gl.constexpr = board.tasks.boxes.shape[0] // board.tasks.full.shape[0]
    return board.tasks.boxes.index(ring.slot(board.tasks.full, step) * FIELDS + number)


@gluon.jit
def note(board, step, start, record):
    """Writes fields from `start` on. Its caller tells the readers."""
    for i in gl.static_range(len(record)):
        _field(board, step, start + i).store(gl.full([1], record[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def post(board, step, task):
    ring.wait_empty(board.tasks, step)
    note(board, step, 0, task)
    ring.arrive(board.tasks, step)


@gluon.jit
def read(board, step, COUNT: gl.constexpr, start=0):
    """Only the fields that are used are loaded."""
    fields = ()
    for i in gl.static_range(COUNT):
        field = gl.sum(_field(board, step, start + i).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
        fields = fields + (field,)  # type: ignore[assignment]
    return fields


@gluon.jit
def has_task(board, step):
    """Waits for the post. A negative first field ends the program."""
    ring.wait_full(board.tasks, step)
    return read(board, step, 1)[0] >= 0


@gluon.jit
def done(board, step):
    ring.release(board.tasks, step)
    return step + 1
