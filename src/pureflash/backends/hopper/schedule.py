"""Which program works on which tile, and when. `plan` runs on the host, `next_tile` in the planner.

Tiles of equal cost are dealt in rounds. A part-filled last round would leave processors idle, so the key blocks of the
last two rounds (or of all, if there are fewer) are shared out evenly instead. A program that does only the start or the
middle of a tile does that first, and leaves its state in the workspace; the one that ends the tile does so last, and
merges those states. So a program only ever waits for earlier ones, which the GPU started no later.

Tiles of unequal cost (causal, windowed, ragged) are taken by ticket, longest first, among a section of the heads at a
time. A small section keeps what its tiles share in L2, and a large one has the short tiles with which programs end
together. Only the last section needs those, so the first is the one that may be short of heads.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .workspace import take_ticket

# Cycles for a key block with 1, 2 and 3 warpgroups at work, at head size 128 on an H100.
STEP_CYCLES = (2000, 2650, 3500)
HAND_OVER_BLOCKS = 2  # what leaving and merging a state costs
MOST_PARTS = 12  # of one tile, since one program merges them all
MOST_HEADS = 32  # of a section in the forward pass: short sequences gain no balance from more, and lose L2 hits
L2_BYTES = 16 * 2**20  # of an H100's 50 MB, whose two halves each keep their own copy


class Schedule(NamedTuple):
    tiles: int  # of one head
    heads: int  # of all sequences if they are dense, else of one
    section: int  # heads whose tiles are interleaved
    rounds: int  # of tiles that are dealt whole
    blocks: int  # of each tile, if there is a `share`
    share: int  # blocks for each program after those rounds; 0 if the remaining tiles go by ticket
    bonus: int = 0  # more blocks for a program that was dealt one more of the heads' last tiles, which then come first
    rotation: int = 0  # of the programs with each round, so that none always gets the heads' last tiles
    lack: int = 0  # heads that the first section is short of


class Tile(NamedTuple):
    """A negative `head` ends the program."""

    head: gl.tensor
    number: gl.tensor
    first: gl.tensor  # of the blocks that are this program's
    stop: gl.tensor
    merges: gl.tensor  # states of the programs just before this one
    leaves: gl.tensor  # whether a later program ends the tile


def plan(
    heads: int, tiles: int, blocks: int, even: bool, section: int, processors: int, saving: float = 0
) -> tuple[int, Schedule]:
    """(programs, schedule). Tiles are shared out only if `blocks` is not 0.

    A head's last tile costs less than the others by the fraction `saving`.
    """
    count = heads * tiles
    rounds, rest = divmod(count, processors)
    rotation = (1 - processors) % tiles if saving else 0
    if blocks and rest and (even or 3 * count < processors):
        dealt = max(rounds - 1, 0)
        shared = (count - dealt * processors) * blocks
        share = max(-(-shared // processors), -(-blocks // MOST_PARTS), 2 * HAND_OVER_BLOCKS)
        if bonus := int(saving * blocks) * (0 < heads < dealt * processors):
            lower = -(-(shared - heads % processors * bonus) // processors)
            share, bonus = (lower, bonus) if lower >= blocks else (share, 0)
        if share + HAND_OVER_BLOCKS + blocks // share // 2 < (rounds + 1 - dealt) * blocks:
            schedule = Schedule(tiles, heads, 1, dealt, blocks, share, bonus, 0 if bonus else rotation)
            return processors if dealt else -(-shared // share), schedule
    if even or count <= processors:
        return min(count, processors), Schedule(tiles, heads, 1, rounds + (rest > 0), 0, 0, 0, rotation)
    section = -(-heads // -(-heads // section))  # as many sections, of more even sizes
    return processors, Schedule(tiles, heads, section, 1, 0, 0, lack=-heads % section)


def heads_in_l2(head_bytes: int) -> int:
    return max(L2_BYTES // max(head_bytes, 1), 1)


def heads_for_balance(tiles: int, processors: int) -> int:
    """Under a causal mask: as many as have a short tile to follow each program's long one."""
    return -(-2 * processors // max(tiles, 1))


def saving(units: int, height: int) -> float:
    """Of a tile with only the units that are left over: less than is due, since it waits more for memory."""
    return 0.8 * (1 - STEP_CYCLES[(units - 1) % height] / STEP_CYCLES[height - 1]) if units > height else 0


def best_height(heads: int, units: int, blocks: int, even: bool, groups: int, processors: int) -> int:
    """How many warpgroups work on a tile. Fewer use the tensor cores worse, but fill more processors and waste less."""
    if units >= 4 * groups and heads * units >= 2 * groups * processors:
        return groups
    if heads * units <= processors and blocks <= 4 * HAND_OVER_BLOCKS:
        return 1
    best, least = groups, float("inf")
    for height in range(groups, 0, -1):
        rounds = heads * -(-units // height) / processors
        steps = -(-rounds // 1) * blocks
        if even or 3 * rounds < 1:
            steps = min(steps, max(rounds * blocks, blocks / MOST_PARTS) + 3 * HAND_OVER_BLOCKS)
        if steps * STEP_CYCLES[height - 1] < least:
            best, least = height, steps * STEP_CYCLES[height - 1]
    return best


@gluon.jit
def next_tile(step, schedule, workspace):
    """This program's tile number `step`. A head's tiles come in the order of their numbers."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    count, dealt = schedule.heads * schedule.tiles, schedule.rounds * programs
    tile, first, stop, merges, leaves = count, 0, 2**31 - 1, 0, 0
    if step < schedule.rounds:
        tile = step * programs + (program + step * schedule.rotation) % programs
    elif schedule.share > 0:
        lucky = schedule.heads % programs
        begin = program * schedule.share + gl.minimum(program, lucky) * schedule.bonus
        end = begin + schedule.share + gl.where(program < lucky, schedule.bonus, 0)
        end = gl.minimum(end, (count - dealt) * schedule.blocks)
        late = (end - 1) // schedule.blocks - (step - schedule.rounds)
        first = gl.maximum(begin - late * schedule.blocks, 0)
        stop = gl.minimum(end - late * schedule.blocks, schedule.blocks)
        tile = gl.where(first < stop, dealt + late, count)
        leaves = gl.where(stop < schedule.blocks, 1, 0)
        merges = gl.where(stop < schedule.blocks, 0, gl.cdiv(first, schedule.share))
    elif dealt < count:
        tile = dealt + take_ticket(workspace, count - dealt + programs, step == schedule.rounds)

    stop_head = ((tile // schedule.tiles + schedule.lack) // schedule.section + 1) * schedule.section - schedule.lack
    first_head = gl.maximum(stop_head - schedule.section, 0)
    section = stop_head - first_head
    place = tile - first_head * schedule.tiles
    head, number = first_head + place % section, place // section
    if schedule.bonus > 0:
        place = tile - schedule.heads
        head = gl.where(place < 0, tile, place // (schedule.tiles - 1))
        number = gl.where(place < 0, schedule.tiles - 1, place % (schedule.tiles - 1))
    return Tile(gl.where(tile < count, head, -1), number, first, stop, merges, leaves)
