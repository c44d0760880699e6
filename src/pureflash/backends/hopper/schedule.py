"""Which program works on which tile of query rows, and when. `plan` runs on the host, `next_task` in the producer.

Tiles of equal cost are dealt in rounds. A part-filled last round would leave processors idle, so the last two rounds'
key blocks are shared out evenly instead: a program starts one tile and hands its state to the next program, which
finishes it last of all. The blocks are still summed in order, so the result has the same bits as without a hand-over.
A program only ever waits for the one before it, which the GPU started no later.

Tiles of unequal cost (causal, windowed) are taken by ticket, longest first, among as many heads at a time as keep their
keys and values in L2.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import span
from .workspace import take_ticket

ROWS = gl.constexpr(64)  # of a warpgroup
# Cycles for a key block with 1, 2 and 3 warpgroups at work, at head size 128 on an H100.
STEP_CYCLES = (2000, 2650, 3500)
HAND_OVER_BLOCKS = 2  # what a hand-over costs
L2_BYTES = 16 * 2**20  # of an H100's 50 MB, whose two halves each keep their own copy


class Schedule(NamedTuple):
    height: int  # warpgroups at work on a tile
    row_tiles: int  # of one head
    all_heads: int  # batch x heads
    section: int  # heads whose tiles are interleaved
    rounds: int  # of tiles that are dealt whole
    share: int  # key blocks for each program after those rounds; 0 if the remaining tiles go by ticket


class Task(NamedTuple):
    """Key blocks [first, stop) of a tile. A negative `batch` ends the program."""

    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor  # negative in a head's first tile if that is not a whole one
    first: gl.tensor
    stop: gl.tensor
    resumes: gl.tensor
    suspends: gl.tensor


def plan(
    all_heads: int, len_q: int, blocks: int, even: bool, head_bytes: int, groups: int, processors: int
) -> tuple[int, Schedule]:
    """(programs, schedule), for heads that each read `head_bytes` of keys and values in `blocks` blocks."""
    strips = -(-len_q // 64)
    height = groups
    if strips < 4 * groups or all_heads * strips < 2 * groups * processors:
        height = _best_height(all_heads, strips, blocks > 4 * HAND_OVER_BLOCKS, groups, processors)
    row_tiles = -(-strips // height)
    tiles = all_heads * row_tiles
    if tiles <= processors:
        return tiles, Schedule(height, row_tiles, all_heads, 1, 1, 0)
    if not even:
        sections = -(-all_heads // max(L2_BYTES // head_bytes, 1))
        return processors, Schedule(height, row_tiles, all_heads, -(-all_heads // sections), 1, 0)
    rounds, rest = divmod(tiles, processors)
    share = -(-(processors + rest) * blocks // processors)
    if rest and share + HAND_OVER_BLOCKS < 2 * blocks:
        return processors, Schedule(height, row_tiles, all_heads, 1, rounds - 1, share)
    return processors, Schedule(height, row_tiles, all_heads, 1, rounds + (rest > 0), 0)


def _best_height(all_heads: int, strips: int, divisible: bool, groups: int, processors: int) -> int:
    """Lower tiles use the tensor cores worse, but fill more processors and waste fewer rows."""
    best, least = groups, float("inf")
    for height in range(groups, 0, -1):
        rounds = all_heads * -(-strips // height) / processors
        cycles = STEP_CYCLES[height - 1] * (max(rounds, 1) if divisible else -(-rounds // 1))
        if cycles < least:
            best, least = height, cycles
    return best


@gluon.jit
def next_task(step, schedule, heads, band, workspace, BLOCK_N: gl.constexpr):
    """This program's task number `step`."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    tiles = schedule.all_heads * schedule.row_tiles
    dealt = schedule.rounds * programs
    blocks = gl.cdiv(band.columns, BLOCK_N)
    part_first, part_stop = 0, blocks
    tile = tiles
    if step < schedule.rounds:
        tile = step * programs + program
    elif schedule.share > 0:
        begin = program * schedule.share
        end = gl.minimum(begin + schedule.share, (tiles - dealt) * blocks)
        late = (end - 1) // blocks - (step - schedule.rounds)
        part_first = gl.maximum(begin - late * blocks, 0)
        part_stop = gl.minimum(end - late * blocks, blocks)
        tile = gl.where(part_first < part_stop, dealt + late, tiles)
    elif dealt < tiles:
        tile = dealt + take_ticket(workspace, tiles - dealt + programs, step == schedule.rounds)

    first_head = tile // (schedule.section * schedule.row_tiles) * schedule.section
    section = gl.maximum(gl.minimum(schedule.section, schedule.all_heads - first_head), 1)
    place = tile - first_head * schedule.row_tiles
    head = first_head + place % section
    row = (gl.cdiv(band.rows, ROWS) - (place // section + 1) * schedule.height) * ROWS
    seen = span(band, row, row + schedule.height * ROWS, BLOCK_N)
    return Task(
        gl.where(tile < tiles, head // heads, -1),
        head % heads,
        row,
        gl.maximum(seen.first, part_first),
        gl.minimum(seen.stop, part_stop),
        gl.where(part_first > 0, 1, 0),
        gl.where(part_stop < blocks, 1, 0),
    )


@gluon.jit
def make_board(DEPTH: gl.constexpr):
    """Shared memory where the producer posts the task of each slot of the query ring."""
    return gl.allocate_shared_memory(gl.int32, [DEPTH * 8, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def post(board, slot, task):
    for i in gl.static_range(len(task)):
        board.index(slot * 8 + i).store(gl.full([1], task[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def _field(board, slot, i: gl.constexpr):
    return gl.sum(board.index(slot * 8 + i).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def read(board, slot):
    return Task(
        _field(board, slot, 0),
        _field(board, slot, 1),
        _field(board, slot, 2),
        _field(board, slot, 3),
        _field(board, slot, 4),
        _field(board, slot, 5),
        _field(board, slot, 6),
    )
