"""The decode kernel: append, rotary, attention and merge in one launch.

The query heads and tokens that share a key head are the rows of one tile, so the cache is read once. The keys are
shared out among workers by the lengths on the device. A sequence's new keys count as its last block. They are attended
from the caller's tensors, so no program reads a slot that another one writes.
"""

import triton
import triton.language as tl

from ..shared import softmax
from ..shared.band import Band, query_band, span, visible
from ..shared.scores import altered
from ..shared.sequences import Sequence, sequence_at
from . import append_kernel, blocks, partials

TEAM = tl.constexpr(256)  # the most sequences of one team


@triton.jit
def _wait_for_earlier_kernels():
    """With `launch_pdl`, this kernel is set up while the one before it still runs, and so may the next be."""
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, False, 1
    )


@triton.jit
def _extent(call, new, index, C: tl.constexpr):
    """(the sequence in the cache, the band with its new keys, its cached blocks, its blocks in all)."""
    cached = sequence_at(call.batch, index)
    len_k, extra = cached.len_k, 0
    if new.k.ptr is not None:
        len_k, extra = len_k + new.rows, 1
    band = query_band(cached.len_q, len_k, call.window_left, call.window_right)
    seen = span(Band(band.rows, cached.len_k, band.low, band.high), index * 0, band.rows, C.block_n)
    return cached, band, seen, tl.maximum(seen.stop - seen.first + extra, 1)


@triton.jit
def _units(count, share, one_each):
    """Into how many units a sequence of `count` blocks is cut."""
    return tl.where(one_each, tl.maximum((count / share).to(tl.int32), 1), count)


@triton.jit
def _with_length(s, len_k):
    return Sequence(s.index, s.outer_k, s.start_q, s.len_q, s.start_k, s.room_k, s.leftpad_k, len_k)


@triton.jit
def _fold(top, total, acc, q, k, v, keep, keys, call, sequence, heads, tokens, scale, C: tl.constexpr):
    scores = tl.dot(q, tl.trans(k), input_precision=C.precision)
    if C.scale_first:
        scores = altered(scores, call.how, sequence, heads[:, None], tokens[:, None], keys)[0]
    scores = tl.where(keep, scores, -float("inf"))
    top, shrink = softmax.advance(scores, top, scale)
    weights = softmax.weigh(scores, top, scale)
    acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision=C.precision)
    return top, total * shrink + tl.sum(weights, 1), acc


@triton.jit
def portable_decode(call, new, out, lse_ptr, sinks_ptr, teams, workspace, C: tl.constexpr):
    if C.early_start:
        _wait_for_earlier_kernels()
    # Neighbouring programs take the key heads of the same tokens, which are neighbours in memory.
    lanes = call.key_heads * teams.row_tiles
    lane, member = tl.program_id(0) % lanes, tl.program_id(0) // lanes
    key_head, row_tile = lane % call.key_heads, lane // call.key_heads
    team, worker = member // teams.workers, member % teams.workers
    group, pages = call.heads // call.key_heads, call.batch.pages
    rows = row_tile * C.block_m + tl.arange(0, C.block_m)
    live = rows < group * call.batch.rows_q
    tokens, heads = rows // group, key_head * group + rows % group
    scale = tl.full([], 1.0, tl.float32) if C.scale_first else call.how.scale

    # If they suffice, each sequence gets whole workers, in proportion to its length. If not, the units are single
    # blocks, and each worker takes an equal stretch of them, across sequences.
    places = tl.arange(0, TEAM)
    present = (places < teams.sequences) & (team * teams.sequences + places < call.batch.size)
    counts = tl.where(present, _extent(call, new, team * teams.sequences + places, C)[3], 0)
    share = tl.maximum(tl.sum(counts, 0) / teams.workers, teams.least) * 0.9999  # an exact multiple must not round down
    one_each = tl.sum(tl.where(present, _units(counts, share, True), 0), 0) <= teams.workers
    units = tl.where(present, _units(counts, share, one_each), 0)
    ends, all_units = tl.cumsum(units, 0), tl.sum(units, 0)
    stretch = tl.cdiv(all_units, teams.workers)
    begin, end = worker * stretch, tl.minimum(worker * stretch + stretch, all_units)
    place, before = tl.sum((ends <= begin).to(tl.int32), 0), tl.max(tl.where(ends <= begin, ends, 0), 0)

    while tl.maximum(before, begin) < end:
        cached, band, seen, count = _extent(call, new, team * teams.sequences + place, C)
        own = _units(count, share, one_each)
        first = seen.first + (tl.maximum(begin - before, 0).to(tl.int64) * count // own).to(tl.int32)
        stop = seen.first + (tl.minimum(end - before, own).to(tl.int64) * count // own).to(tl.int32)
        sequence = _with_length(cached, band.columns)
        positions = cached.leftpad_k + cached.len_k + tokens * new.rotary.step
        q = append_kernel.load_turned(call.q, cached.index, heads, tokens, live, new.rotary, positions, C.block_d)
        top = tl.full([C.block_m], -float("inf"), tl.float32)
        total, acc = tl.zeros_like(top), tl.zeros([C.block_m, C.block_dv], tl.float32)

        for block in range(first, tl.minimum(stop, seen.stop)):
            keys = block * C.block_n + tl.arange(0, C.block_n)[None, :]
            k = blocks.load_keys(call.k, pages, cached, key_head, block * C.block_n, C.block_d, True, C)
            v = blocks.load_keys(call.v, pages, cached, key_head, block * C.block_n, C.block_dv, True, C)
            keep = visible(band, tokens[:, None], 0, keys) & (keys < cached.len_k)
            top, total, acc = _fold(top, total, acc, q, k, v, keep, keys, call, sequence, heads, tokens, scale, C)
        if new.k.ptr is not None:  # noqa: SIM102, one test is for the compiler and one for the device
            if stop > seen.stop:
                fits = append_kernel.has_room(new, pages, cached, C)
                stores = fits & (row_tile == 0)
                for row in tl.range(0, new.rows, append_kernel.ROWS, num_stages=1):
                    keys = cached.len_k + row + tl.arange(0, append_kernel.ROWS)[None, :]
                    k, v = append_kernel.load_new(new, cached, key_head, row, C)
                    append_kernel.store_new(call.k, k, new, pages, cached, key_head, row, stores, blocks.ALIGNED, C)
                    append_kernel.store_new(call.v, v, new, pages, cached, key_head, row, stores, blocks.ALIGNED, C)
                    keep, v = visible(band, tokens[:, None], 0, keys) & fits, tl.where(fits, v, 0.0)
                    top, total, acc = _fold(
                        top, total, acc, q, k, v, keep, keys, call, sequence, heads, tokens, scale, C
                    )

        norm, lse = softmax.conclude(top, total, scale)
        first_worker = before // stretch
        parts = (before + own - 1) // stretch - first_worker + 1
        number = (team * lanes + lane) * teams.workers + first_worker
        records = partials.Records(workspace, number, tl.minimum(group * call.batch.rows_q, C.block_m))
        result, lse, holds = partials.merged(acc * norm[:, None], lse[:, None], records, worker - first_worker, parts)
        if holds:
            if sinks_ptr is not None:
                gain, lse = softmax.with_sink(1.0, lse, tl.load(sinks_ptr + heads[:, None], live[:, None], 0.0))
                result *= gain
            pointers, channels = blocks.cells(out, cached.index, heads, tokens, C.block_dv)
            tl.store(pointers, result.to(out.ptr.dtype.element_ty), live[:, None] & channels)
            tl.store(lse_ptr + (blocks.row_offset(call, cached, heads) + tokens)[:, None], lse, live[:, None])
        place, before = place + 1, before + own
