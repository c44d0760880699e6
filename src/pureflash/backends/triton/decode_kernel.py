"""The decode kernel: append, rotary and attention. The merge kernel follows it.

The query heads and tokens that share a key head are the rows of one tile, so the cache is read once. The keys are
shared out among workers by the lengths on the device. A sequence's new keys count as its last block. They are attended
from the caller's tensors, so no program reads a slot that another one writes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..shared import compat, softmax
from ..shared.band import query_band, span, visible, with_columns
from ..shared.scores import altered
from ..shared.sequences import Sequence, sequence_at
from . import append_kernel, blocks, fp8, partials
from .merge_kernel import finish
from .rows import lane_of, load_rows, rows_of, stop_row_of


class Stint(NamedTuple):
    """A program's rows, and its units [begin, end) among those of its team's sequences."""

    key_head: tl.tensor
    first_row: tl.tensor
    worker: tl.tensor
    number: tl.tensor  # of this worker among all, with those of a lane together
    share: tl.tensor
    one_each: tl.tensor
    stretch: tl.tensor
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def _extent(call, new, index, C: tl.constexpr):
    """(the sequence in the cache, the band with its new keys, its cached blocks, its blocks in all)."""
    cached = sequence_at(call.batch, index)
    len_k, extra = cached.len_k, 0
    if new.k.ptr is not None:
        len_k, extra = len_k + append_kernel.new_rows(new, call.batch, index).count, 1
    band = query_band(cached.len_q, len_k, call.window_left, call.window_right, call.chunk)
    seen = span(with_columns(band, cached.len_k), index * 0, band.rows, C.block_n)
    return cached, band, seen, tl.maximum(seen.stop - seen.first + extra, 1)


@triton.jit
def _units(count, share, one_each):
    """Into how many units a sequence of `count` blocks is cut."""
    return tl.where(one_each, tl.maximum((count / share).to(tl.int32), 1), count)


@triton.jit
def _with_length(s, len_k):
    return Sequence(s.index, s.outer_k, s.start_q, s.len_q, s.start_k, s.room_k, s.leftpad_k, len_k)


@triton.jit
def _fold(state, q, gain, k, v, keep, keys, call, sequence, rows, scale, C: tl.constexpr):
    """The totals are kept for each column, since adding them up takes an exchange between warps."""
    top, totals, acc = state
    scores = fp8.products(fp8.parted(q, call.k), k, gain, call.k, C)
    if C.scale_first:
        scores = altered(scores, call.how, sequence, rows.heads[:, None], rows.tokens[:, None], keys)[0]
    scores = tl.where(keep, scores, -float("inf"))
    weights, top, shrink = softmax.advance(scores, top, scale, True)
    if weights.shape[1] < totals.shape[1]:
        weights_in_first = tl.where(tl.arange(0, totals.shape[1])[None, :] == 0, tl.sum(weights, 1)[:, None], 0.0)
        totals = totals * shrink[:, None] + weights_in_first
    else:
        totals = totals * shrink[:, None] + weights
    weights, sums = weights.to(q.dtype), ()
    for i in tl.static_range(len(acc)):
        part = tl.dot(weights, v[i].to(q.dtype), acc[i] * shrink[:, None], input_precision=C.precision)
        sums = sums + (part,)  # type: ignore[assignment]
    return top, totals, sums


@triton.jit
def _attend(call, new, cached, band, seen, first, stop, key_head, rows, stores, C: tl.constexpr):
    """(out, lse) over the blocks [first, stop) of a sequence."""
    sequence, pages = _with_length(cached, band.columns), call.batch.pages
    scale = tl.full([], 1.0, tl.float32) if C.scale_first else call.how.scale
    q, gain = fp8.queries(load_rows(call, new.rotary, cached, rows, C), call, cached, key_head)
    top = tl.full([C.block_m], -float("inf"), tl.float32)
    acc = fp8.parted(tl.zeros([C.block_m, C.block_dv], tl.float32), call.v)
    state = top, tl.zeros([C.block_m, C.block_n], tl.float32), acc
    for block in range(first, tl.minimum(stop, seen.stop)):
        keys = block * C.block_n + tl.arange(0, C.block_n)[None, :]
        k = fp8.load_parts(call.k, pages, cached, key_head, block * C.block_n, C.block_d, C)
        v = fp8.load_parts(call.v, pages, cached, key_head, block * C.block_n, C.block_dv, C)
        keep = visible(band, rows.tokens[:, None], 0, keys) & (keys < cached.len_k)
        state = _fold(state, q, gain, k, v, keep, keys, call, sequence, rows, scale, C)
    if new.k.ptr is not None:  # noqa: SIM102, one test is for the compiler and one for the device
        if stop > seen.stop:
            fresh = append_kernel.new_rows(new, call.batch, cached.index)
            fits = append_kernel.has_room(fresh.count, pages, cached, C)
            keeps = fits & stores
            for row in tl.range(0, fresh.count, append_kernel.ROWS, num_stages=1):
                keys = cached.len_k + row + tl.arange(0, append_kernel.ROWS)[None, :]
                k, v = append_kernel.load_new(new, fresh, call.k, call.descales, cached, key_head, row, C)
                append_kernel.store_new(call.k, k, fresh.count, pages, cached, key_head, row, keeps, blocks.ALIGNED, C)
                append_kernel.store_new(call.v, v, fresh.count, pages, cached, key_head, row, keeps, blocks.ALIGNED, C)
                keep = visible(band, rows.tokens[:, None], 0, keys) & fits
                k, v = fp8.parted(k.to(q.dtype), call.k), fp8.parted(tl.where(fits, v.to(q.dtype), 0.0), call.v)
                state = _fold(state, q, gain, k, v, keep, keys, call, sequence, rows, scale, C)
    top, totals, acc = state
    norm, lse = softmax.conclude(top, tl.sum(totals, 1), scale)
    return fp8.joined(acc) * fp8.descaled(norm, call.descales.v, cached, key_head)[:, None], lse


@triton.jit
def _work_on(index, before, stint, call, new, results, teams, workspace, C: tl.constexpr):
    """Does this program's part of a sequence, whose units start at `before`. Returns where they end."""
    key_head, first_row, worker, _, share, one_each, stretch, begin, end = stint
    cached, band, seen, count = _extent(call, new, index, C)
    rows = rows_of(call, key_head, first_row, stop_row_of(call, cached, teams), C.block_m)
    units = _units(count, share, one_each)
    size, spare = count // units, count % units  # the first `spare` units have a block more
    low, high = tl.maximum(begin - before, 0), tl.minimum(end - before, units)
    first, stop = (
        seen.first + low * size + tl.minimum(low, spare),
        seen.first + high * size + tl.minimum(high, spare),
    )
    result, lse = _attend(call, new, cached, band, seen, first, stop, key_head, rows, first_row == 0, C)

    if high - low == units:
        finish(result, lse, rows, call, cached, results)
    else:
        part, parts = worker - before // stretch, (before + units - 1) // stretch - before // stretch + 1
        partials.store(partials.records_from(workspace, stint.number - part, C.block_dv), part, result, lse)
        if part > 0:
            partials.write_note(partials.records_from(workspace, stint.number, C.block_dv), index, part, parts)
    return before + units


@triton.jit
def _unplanned(call, new, results, planned_rows, C: tl.constexpr):
    """The packed rows that no team has: outside every sequence, or past a `max_seqlen_q` that is too low."""
    for job in range(tl.program_id(0), (call.batch.size + 2) * call.key_heads, tl.num_programs(0)):
        index, key_head = job // call.key_heads - 1, job % call.key_heads
        cached, band, seen, count = _extent(call, new, index, C)
        stop_row = call.heads // call.key_heads * cached.len_q
        for row in range(tl.where(index == cached.index, planned_rows, 0), stop_row, C.block_m):
            rows = rows_of(call, key_head, row, stop_row, C.block_m)
            result, lse = _attend(
                call, new, cached, band, seen, seen.first, seen.first + count, key_head, rows, False, C
            )
            finish(result, lse, rows, call, cached, results)


@triton.jit
def portable_decode(call, new, results, teams, workspace, C: tl.constexpr):
    # Neighbouring programs take the key heads of the same tokens, which are neighbours in memory.
    lanes = call.key_heads * teams.row_tiles
    lane, member = tl.program_id(0) % lanes, tl.program_id(0) // lanes
    key_head, first_row = lane_of(lane, call, teams, C.block_m)
    team, worker = member // teams.workers, member % teams.workers
    if C.early_start:
        compat.wait_for_earlier_kernels()

    # If they suffice, each sequence gets whole workers, in proportion to its length. If not, the units are single
    # blocks, and each worker takes an equal stretch of them, across sequences.
    places = tl.arange(0, C.team)
    present = (places < teams.sequences) & (team * teams.sequences + places < call.batch.size)
    counts = tl.where(present, _extent(call, new, team * teams.sequences + places, C)[3], 0)
    all_blocks = tl.sum(counts, 0)
    share = tl.maximum(all_blocks / teams.workers, 1.0) * 0.9999  # an exact multiple must not round down
    all_parts = tl.sum(tl.where(present, _units(counts, share, True), 0), 0)
    one_each = all_parts <= teams.workers
    stretch = tl.where(one_each, 1, tl.cdiv(all_blocks, teams.workers))
    begin, end = worker * stretch, tl.minimum(worker * stretch + stretch, tl.where(one_each, all_parts, all_blocks))
    units = tl.where(present, _units(counts, share, one_each), 0)
    ends = tl.cumsum(units, 0)
    mine = (tl.maximum(ends - units, begin) < tl.minimum(ends, end)).to(tl.int32)
    passed = tl.sum((ends <= begin).to(tl.int32) + (mine << 16), 0)  # two counts in one sum
    first = team * teams.sequences + (passed & 0xFFFF)
    before = tl.max(tl.where(ends <= begin, ends, 0), 0)

    number = (team * lanes + lane) * teams.workers + worker
    if teams.workers > 1:
        partials.write_note(partials.records_from(workspace, number, C.block_dv), 0, 0, 0)
    stint = Stint(key_head, first_row, worker, number, share, one_each, stretch, begin, end)
    if compat.CAN_STOP_HOISTING:  # the addresses of all phases would be kept at once, and fill the registers
        for index in tl.range(first, first + (passed >> 16), disable_licm=True):
            before = _work_on(index, before, stint, call, new, results, teams, workspace, C)
    else:
        for index in range(first, first + (passed >> 16)):
            before = _work_on(index, before, stint, call, new, results, teams, workspace, C)
    if call.batch.cu_seqlens_q is not None:
        _unplanned(call, new, results, teams.rows, C)
