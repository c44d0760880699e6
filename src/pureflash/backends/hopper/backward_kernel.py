"""The backward kernel: persistent and warp-specialised, on transposed scores.

A tile is 128 keys of one key head. Two warpgroups each own 64 of them, and sum dk and dv over all the blocks of queries
that see the tile, in all the heads of its group. dq needs both warpgroups' score gradients, so these meet in shared
memory; each warpgroup then computes half of the block's dq and adds it to a sum in global memory. It does so one step
late, which lets the two run out of step: one has the tensor cores while the other is in its exponentials.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..shared import softmax
from ..shared.band import query_band, span, transposed
from ..shared.launch import Aligned
from ..shared.scores import altered
from ..shared.sequences import locate, sequence_at
from ..triton import blocks
from . import board, fragments, ring
from .backward_rows import TILE
from .boxes import corner
from .fragments import ROWS
from .schedule import next_tile

KEYS = gl.constexpr(128)


class Shape(NamedTuple):
    key_heads: int
    heads_per_key: int
    window_left: int
    window_right: int
    row_tiles: int  # of one head, in `Sums`


class Sums(NamedTuple):
    terms_ptr: Aligned
    dq_ptr: Aligned | None  # after a spare tile; absent when another kernel computes dq


class Channels(NamedTuple):
    keys: ring.Ring  # k and v
    queries: ring.Ring  # q and dout, and with them a slot of `terms`
    terms: gl.shared_memory_descriptor  # lse and delta
    dscores: ring.Ring  # between the warpgroups
    board: gl.shared_memory_descriptor


class Task(NamedTuple):
    """Query blocks [first, stop), for a tile of keys. A negative `key_head` ends the program."""

    key_head: gl.tensor
    index: gl.tensor  # of the sequence
    start_k: gl.tensor
    room_k: gl.tensor
    len_q: gl.tensor
    len_k: gl.tensor
    key: gl.tensor
    first: gl.tensor
    stop: gl.tensor
    row_tile: gl.tensor  # the sequence's first, in `Sums`


TASK_FIELDS = gl.constexpr(len(Task._fields))


@gluon.jit
def _band(task, shape):
    return transposed(query_band(task.len_q, task.len_k, shape.window_left, shape.window_right))


@gluon.jit
def _next_task(step, shape, batch, plan, workspace, C: gl.constexpr):
    tile = next_tile(step, plan, workspace)
    if C.packed:
        index, key = locate(tile.number, batch.cu_seqlens_k, batch.size, batch.rows_k, KEYS)
    else:
        index, key = tile.head // shape.key_heads, tile.number * KEYS
    sequence = sequence_at(batch, index)
    seen = span(_band(sequence, shape), key, key + KEYS, C.block_m)
    task = Task(
        gl.where(tile.head < 0, -1, tile.head % shape.key_heads),
        sequence.index,
        sequence.start_k,
        sequence.room_k,
        sequence.len_q,
        sequence.len_k,
        key,
        seen.first,
        gl.where(tile.head < 0, seen.first, seen.stop),
        sequence.start_q // C.block_m + index + 1 if C.packed else index * gl.cdiv(batch.rows_q, C.block_m),
    )
    return task, sequence


@gluon.jit
def _produce(descs, channels, shape, batch, plan, workspace, C: gl.constexpr):
    q_desc, k_desc, v_desc, dout_desc, terms_desc = descs
    tiles, step, use = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    working = gl.to_tensor(True)
    while working:
        task, sequence = _next_task(tiles, shape, batch, plan, workspace, C)
        working, tiles = task.key_head >= 0, tiles + 1
        if (task.key < task.room_k) | ~working:  # packed sequences leave some tile numbers unused
            ring.wait_empty(channels.keys, step)
            board.post(channels.board, 0, task)
            if task.first < task.stop:
                where = corner(task.start_k if C.packed else task.index, task.key, task.len_k, task.key_head, C.packed)
                ring.fill(channels.keys, step, k_desc, where, 0)
                ring.fill(channels.keys, step, v_desc, where, 1)
            else:
                ring.arrive(channels.keys, step)
                ring.arrive(channels.keys, step)
            for head in range(task.key_head * shape.heads_per_key, (task.key_head + 1) * shape.heads_per_key):
                for block in range(task.first, task.stop):
                    origin = sequence.start_q if C.packed else task.index
                    rows = corner(origin, block * C.block_m, task.len_q, head, C.packed)
                    ring.wait_empty(channels.queries, use)
                    ring.fill(channels.queries, use, q_desc, rows, 0)
                    ring.fill(channels.queries, use, dout_desc, rows, 1)
                    place, slot = head * shape.row_tiles + task.row_tile + block, ring.slot(channels.queries, use)
                    ring.fill_beside(
                        channels.queries, use, terms_desc, [place * 2 * C.block_m], channels.terms.index(slot)
                    )
                    use += 1
            step += 1


@gluon.jit
def _product(a, b, COLUMNS: gl.constexpr):
    return warpgroup_mma(a, b, fragments.zeros(COLUMNS), use_acc=False, is_async=True)


@gluon.jit
def _start_dq(channels, step, use, GROUP: gl.constexpr, C: gl.constexpr):
    """This warpgroup's half of a block's dq: half the channels, or half the rows."""
    dscores, k = ring.matrix(channels.dscores, use), ring.matrix(channels.keys, step, 0)
    if C.block_m == ROWS:
        pending = _product(dscores.permute((1, 0)), k.slice(GROUP * 64, 64, 1), 64)
    else:
        pending = _product(dscores.slice(GROUP * ROWS, ROWS, 1).permute((1, 0)), k, 64)
    return pending


@gluon.jit
def _add_dq(dq, sums, place, GROUP: gl.constexpr):
    cells = fragments.thread_cells(sums.dq_ptr + (place.to(gl.int64) * TILE + GROUP * dq.numel), dq.numel)
    gl.atomic_add(cells, fragments.by_thread(dq), sem="relaxed")


@gluon.jit
def _store(x, task, acc, staging, GROUP: gl.constexpr):
    """Through `staging`, 64 channels at a time, so that each thread writes 16 bytes."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    keys = task.key + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LINES))
    starts = blocks.row_starts(x, task.index, task.key_head, task.start_k + keys)[:, None]
    parts = fragments.halves(acc) if acc.shape[1] == 128 else (acc,)
    for i in gl.static_range(len(parts)):
        channels = i * 64 + gl.arange(0, 64, gl.SliceLayout(0, LINES))[None, :]
        staging.store(parts[i].to(staging.dtype))
        gl.store(
            starts + channels, staging.load(LINES), (keys < task.room_k)[:, None] & (channels < blocks.vectors(x.dim))
        )


@gluon.jit
def _consume(channels, dk_out, dv_out, sums, shape, how, GROUP: gl.constexpr, C: gl.constexpr):
    step, use = gl.to_tensor(0), gl.to_tensor(0)
    ring.wait_full(channels.keys, step)
    task = Task(*board.read(channels.board, 0, TASK_FIELDS))
    while tl.condition(task.key_head >= 0, disable_licm=True):
        k = ring.matrix(channels.keys, step, 0).slice(GROUP * ROWS, ROWS)
        v = ring.matrix(channels.keys, step, 1).slice(GROUP * ROWS, ROWS)
        key, band = task.key + GROUP * ROWS, _band(task, shape)
        seen = span(band, key, key + ROWS, C.block_m)
        # The first step has no earlier block. It adds to a spare tile, since a branch there crashes ptxas.
        dk, dv, last_place = fragments.zeros(C.block_d), fragments.zeros(C.block_d), gl.to_tensor(-1)
        SUM: gl.constexpr = dk.type.layout
        for head in tl.range(
            task.key_head * shape.heads_per_key, (task.key_head + 1) * shape.heads_per_key, disable_licm=True
        ):
            for block in tl.range(task.first, task.stop, disable_licm=True):
                ring.wait_full(channels.queries, use)
                q, dout = ring.matrix(channels.queries, use, 0), ring.matrix(channels.queries, use, 1)
                terms = channels.terms.index(ring.slot(channels.queries, use))
                scores_due = _product(k, q.permute((1, 0)), C.block_m)
                dweights_due = _product(v, dout.permute((1, 0)), C.block_m)

                products = warpgroup_mma_wait(1, deps=[scores_due])
                rows = fragments.column_numbers(products)
                COLUMNS: gl.constexpr = rows.type.layout
                keys = (key + fragments.row_numbers(products))[:, None]
                scores, derivative = altered(products, how, task, head, (block * C.block_m + rows)[None, :], keys)
                weights = softmax.recomputed(scores, terms.slice(0, C.block_m).load(COLUMNS)[None, :])
                if (block < seen.clear_first) | (block >= seen.clear_stop):
                    weights = fragments.masked(weights, band, key, block * C.block_m, 0.0)

                dweights = warpgroup_mma_wait(0, deps=[dweights_due])
                dscores = weights * derivative * (dweights - terms.slice(C.block_m, C.block_m).load(COLUMNS)[None, :])
                dscores = dscores.to(q.dtype)
                narrow_weights = fragments.as_operand(weights, q.dtype, SUM)
                narrow_dscores = fragments.as_operand(dscores, q.dtype, SUM)
                dv_due = warpgroup_mma(narrow_weights, dout, dv, is_async=True)
                if sums.dq_ptr is not None:
                    ring.wait_full(channels.dscores, use - 1)  # so the other warpgroup has read this step's slot too
                    dq_due = _start_dq(channels, step, use - 1, GROUP, C)
                dk_due = warpgroup_mma(narrow_dscores, q, dk, is_async=True)
                if sums.dq_ptr is not None:
                    ring.matrix(channels.dscores, use).slice(GROUP * ROWS, ROWS).store(dscores)
                    fence_async_shared()
                    dq = warpgroup_mma_wait(1, deps=[dq_due])
                    ring.arrive(channels.dscores, use)
                    _add_dq(dq, sums, last_place, GROUP)
                dk, dv, _, _ = warpgroup_mma_wait(0, deps=[dk_due, dv_due, narrow_weights, narrow_dscores])
                ring.release(channels.queries, use)
                use, last_place = use + 1, head * shape.row_tiles + task.row_tile + block

        if sums.dq_ptr is not None:
            ring.wait_full(channels.dscores, use - 1)
            _add_dq(warpgroup_mma_wait(0, deps=[_start_dq(channels, step, use - 1, GROUP, C)]), sums, last_place, GROUP)
        task = Task(*board.read(channels.board, 0, TASK_FIELDS))
        ring.release(channels.keys, step)
        # No more shared memory than this: what it leaves is L1, which the atomics need as their buffer.
        staging = ring.matrix(channels.dscores, use).slice(GROUP * ROWS, ROWS).slice(0, 64, 1)
        _store(dk_out, task, dk * how.scale, staging, GROUP)
        _store(dv_out, task, dv, staging, GROUP)
        step += 1
        ring.wait_full(channels.keys, step)
        task = Task(*board.read(channels.board, 0, TASK_FIELDS))


@gluon.jit
def hopper_backward(
    q_desc, k_desc, v_desc, dout_desc, terms_desc, dk, dv, sums, shape, batch, how, plan, workspace, C: gl.constexpr
):
    channels = Channels(
        ring.make(k_desc, KEYS, C.block_d, 1, 2, 2, 2),
        ring.make(q_desc, C.block_m, C.block_d, C.stages, 2, 3, 2),
        gl.allocate_shared_memory(gl.float32, [C.stages, 2 * C.block_m], terms_desc.layout),
        ring.make(q_desc, KEYS, C.block_m, 2, 1, 2, 1),
        board.make(1),
    )
    fence_async_shared()  # TMA must see the barriers initialised
    gl.warp_specialize(
        [
            (_consume, (channels, dk, dv, sums, shape, how, 0, C)),
            (_consume, (channels, dk, dv, sums, shape, how, 1, C)),
            (_produce, ((q_desc, k_desc, v_desc, dout_desc, terms_desc), channels, shape, batch, plan, workspace, C)),
        ],
        [4, 1],
        [240, 24],
    )
