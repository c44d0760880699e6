"""Rings of shared-memory slots between the producer warp and the consumer warpgroups.

Both sides count their uses of a ring from 0. Use n has slot n % DEPTH, and its barriers flip once a lap.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..shared.compat import as_boxes, tma_load


class Ring(NamedTuple):
    boxes: gl.shared_memory_descriptor  # a slot is one or more TMA boxes
    full: gl.shared_memory_descriptor  # completed by the copies into a slot
    empty: gl.shared_memory_descriptor  # completed by its readers


@gluon.jit
def make(
    desc,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    BOXES: gl.constexpr,
    FILLS: gl.constexpr,
    READERS: gl.constexpr,
):
    if len(desc.block_shape) == 5:
        boxes = gl.allocate_shared_memory(desc.dtype, [DEPTH * BOXES, 1, 1, ROWS, 1, COLUMNS], desc.layout)
    else:
        boxes = gl.allocate_shared_memory(desc.dtype, [DEPTH * BOXES, 1, ROWS, 1, COLUMNS], desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(DEPTH):
        mbarrier.init(full.index(i), count=FILLS)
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
    """A box as (rows, channels)."""
    return box(ring, use, BOX).reshape([ring.boxes.shape[-3], ring.boxes.shape[-1]])


@gluon.jit
def wait_empty(ring, use):
    mbarrier.wait(ring.empty.index(slot(ring, use)), _lap(ring, use) ^ 1)


@gluon.jit
def expect_whole(ring, use):
    """Counts one of the slot's fills as done once a box's bytes are there."""
    BYTES: gl.constexpr = ring.boxes.shape[-3] * ring.boxes.shape[-1] * ring.boxes.dtype.primitive_bitwidth // 8
    mbarrier.expect(ring.full.index(slot(ring, use)), BYTES)


@gluon.jit
def fill(ring, use, desc, coordinates, BOX: gl.constexpr = 0):
    expect_whole(ring, use)
    tma_load(desc, coordinates, ring.full.index(slot(ring, use)), box(ring, use, BOX))


@gluon.jit
def fill_piece(ring, use, desc, coordinates, piece):
    """Some rows of a slot's one box, which lies in shared memory as columns of 64 channels."""
    COLUMNS: gl.constexpr = ring.boxes.shape[-1] // 64
    PIECES: gl.constexpr = ring.boxes.shape[-3] // desc.block_shape[2]
    pieces = as_boxes(ring.boxes, ring.boxes.shape[0] * COLUMNS * PIECES, desc.block_shape[2], 64)
    for column in gl.static_range(COLUMNS):
        place = pieces.index((slot(ring, use) * COLUMNS + column) * PIECES + piece)
        corner = [coordinates[0], coordinates[1], coordinates[2], coordinates[3], column * 64]
        tma_load(desc, corner, ring.full.index(slot(ring, use)), place)


@gluon.jit
def fill_beside(ring, use, desc, coordinates, memory):
    """Other memory, that is to be there when the slot is."""
    mbarrier.expect(ring.full.index(slot(ring, use)), desc.block_type.nbytes)
    tma_load(desc, coordinates, ring.full.index(slot(ring, use)), memory)


@gluon.jit
def arrive(ring, use):
    """Counts one of the slot's fills as done, without a copy."""
    mbarrier.arrive(ring.full.index(slot(ring, use)))


@gluon.jit
def wait_full(ring, use):
    mbarrier.wait(ring.full.index(slot(ring, use)), _lap(ring, use))


@gluon.jit
def release(ring, use):
    mbarrier.arrive(ring.empty.index(slot(ring, use)))
