"""Rings of shared-memory slots between the warps that fill them and those that read them.

Both sides count their uses of a ring from 0. Use n has slot n % DEPTH, and its barriers flip once a lap. A barrier
cannot tell one lap from the next but one, so a ring whose uses go round the warpgroups has more barriers than slots:
a multiple of the warpgroups, which gives each barrier one waiter.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..shared.compat import tma_load, viewed


class Ring(NamedTuple):
    boxes: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # completed by the writes into a slot
    empty: gl.shared_memory_descriptor  # completed by its readers


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Some warp must use them. Triton gives away the memory of idle ones, and the GPU may then write over it."""
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(memory.index(i), count=ARRIVALS)
    return memory


@gluon.jit
def matrices(desc, ROWS: gl.constexpr, COLUMNS: gl.constexpr, DEPTH: gl.constexpr):
    """Boxes for the copies of `desc`."""
    if len(desc.block_shape) == 5:
        boxes = gl.allocate_shared_memory(desc.dtype, [DEPTH, 1, 1, ROWS, 1, COLUMNS], desc.layout)
    else:
        boxes = gl.allocate_shared_memory(desc.dtype, [DEPTH, 1, ROWS, 1, COLUMNS], desc.layout)
    return boxes


@gluon.jit
def make(boxes, BARRIERS: gl.constexpr, FILLS: gl.constexpr, READERS: gl.constexpr):
    return Ring(boxes, barriers(BARRIERS, FILLS), barriers(BARRIERS, READERS))


@gluon.jit
def beside(ring, boxes):
    """More memory for each slot of `ring`, under the same barriers."""
    return Ring(boxes, ring.full, ring.empty)


@gluon.jit
def slot(memory, use):
    return (use.to(gl.uint32) % memory.shape[0]).to(gl.int32)


@gluon.jit
def entry(memory, use):
    return memory.index(slot(memory, use))


@gluon.jit
def wait(memory, use, LAPS_BEFORE: gl.constexpr = 0):
    lap = (use.to(gl.uint32) // memory.shape[0] & 1).to(gl.int32)
    mbarrier.wait(entry(memory, use), lap ^ LAPS_BEFORE)


@gluon.jit
def box(ring, use):
    return entry(ring.boxes, use)


@gluon.jit
def matrix(ring, use):
    """A box as (rows, channels)."""
    return box(ring, use).reshape([ring.boxes.shape[-3], ring.boxes.shape[-1]])


@gluon.jit
def wait_empty(ring, use):
    SPARE: gl.constexpr = ring.empty.shape[0] - ring.boxes.shape[0]
    wait(ring.empty, use + SPARE if SPARE > 0 else use, 1)


@gluon.jit
def fill(ring, use, desc, coordinates):
    """Counts one of the slot's fills as done once the copy is there."""
    mbarrier.expect(entry(ring.full, use), desc.block_type.nbytes)
    tma_load(desc, coordinates, entry(ring.full, use), box(ring, use))


@gluon.jit
def expect_pieces(ring, use):
    BYTES: gl.constexpr = ring.boxes.shape[-3] * ring.boxes.shape[-1] * ring.boxes.dtype.primitive_bitwidth // 8
    mbarrier.expect(entry(ring.full, use), BYTES)


@gluon.jit
def fill_piece(ring, use, desc, coordinates, piece):
    """Some rows of a box, which lies in shared memory as columns of 64 channels."""
    COLUMNS: gl.constexpr = ring.boxes.shape[-1] // 64
    PIECES: gl.constexpr = ring.boxes.shape[-3] // desc.block_shape[2]
    SHAPE: gl.constexpr = [ring.boxes.shape[0] * COLUMNS * PIECES, 1, 1, desc.block_shape[2], 1, 64]
    pieces = viewed(ring.boxes, SHAPE, ring.boxes)
    for column in gl.static_range(COLUMNS):
        place = pieces.index((slot(ring.boxes, use) * COLUMNS + column) * PIECES + piece)
        corner = [coordinates[0], coordinates[1], coordinates[2], coordinates[3], column * 64]
        tma_load(desc, corner, entry(ring.full, use), place)


@gluon.jit
def arrive(ring, use, when=True):
    """Counts one of the slot's fills as done, without a copy."""
    mbarrier.arrive(entry(ring.full, use), pred=when)


@gluon.jit
def wait_full(ring, use):
    wait(ring.full, use)


@gluon.jit
def release(ring, use, when=True):
    mbarrier.arrive(entry(ring.empty, use), pred=when)
