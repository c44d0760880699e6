"""Rings of shared-memory slots between the producer warp and the consumer warpgroups.

Both sides count their uses of a ring from 0. Use n has slot n % DEPTH, and its barriers flip once a lap.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..shared.compat import tma_load


class Ring(NamedTuple):
    boxes: gl.shared_memory_descriptor  # a slot is one or more TMA boxes
    full: gl.shared_memory_descriptor  # completed by the copies into a slot
    empty: gl.shared_memory_descriptor  # completed by its readers


@gluon.jit
def make(desc, DEPTH: gl.constexpr, BOXES: gl.constexpr, READERS: gl.constexpr):
    boxes = gl.allocate_shared_memory(desc.dtype, [DEPTH * BOXES] + desc.block_type.shape, desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(DEPTH):
        mbarrier.init(full.index(i), count=BOXES)
        mbarrier.init(empty.index(i), count=READERS)
    return Ring(boxes, full, empty)


@gluon.jit
def slot(ring, use):
    return (use.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring, use):
    return (use.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def box(ring, use, BOX: gl.constexpr = 0):
    return ring.boxes.index(slot(ring, use) * (ring.boxes.shape[0] // ring.full.shape[0]) + BOX)


@gluon.jit
def matrix(ring, use, BOX: gl.constexpr = 0):
    """A (1, rows, 1, channels) box as (rows, channels)."""
    return box(ring, use, BOX).reshape([ring.boxes.shape[2], ring.boxes.shape[4]])


@gluon.jit
def wait_empty(ring, use):
    mbarrier.wait(ring.empty.index(slot(ring, use)), _lap(ring, use) ^ 1)


@gluon.jit
def fill(ring, use, desc, coordinates, BOX: gl.constexpr = 0):
    full = ring.full.index(slot(ring, use))
    mbarrier.expect(full, desc.block_type.nbytes)
    tma_load(desc, coordinates, full, box(ring, use, BOX))


@gluon.jit
def leave_unfilled(ring, use):
    """Counts one box of the slot as there."""
    mbarrier.arrive(ring.full.index(slot(ring, use)))


@gluon.jit
def wait_full(ring, use):
    mbarrier.wait(ring.full.index(slot(ring, use)), _lap(ring, use))


@gluon.jit
def release(ring, use):
    mbarrier.arrive(ring.empty.index(slot(ring, use)))
