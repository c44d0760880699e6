"""The portable backward kernels. One sums over keys for dq, the other over queries for dk and dv.

Each recomputes the probabilities, and in return no result needs atomics: dq, dk and dv always repeat bit for bit.
"""

import triton
import triton.language as tl

from ..shared import softmax
from ..shared.band import query_band, span, transposed, visible
from ..shared.dropout import dropped_out, with_gain
from ..shared.scores import altered, cells
from ..shared.sequences import locate, sequence_at
from . import blocks


@triton.jit
def _weights(products, lse, call, sequence, head, rows, keys):
    """(the probabilities, the softcap's derivative), before the window hides any."""
    scores, derivative = altered(products, call.how, sequence, head, rows, keys)
    if call.how.mask.ptr is not None:  # it may hide a whole row
        lse = tl.where(lse == -float("inf"), float("inf"), lse)
    return softmax.recomputed(scores, lse), derivative


@triton.jit
def _row_products(dout, out, C: tl.constexpr):
    """Each row's dout·out, rounded as dout·v will be: a row with one key then has no gradient, as it should."""
    products = tl.dot(dout, tl.trans(out), input_precision=C.precision)
    rows = tl.arange(0, C.block_m)
    return tl.sum(tl.where(rows[:, None] == rows[None, :], products, 0.0), 1)


@triton.jit
def row_terms(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, sequence, head, first_row, C: tl.constexpr):
    """(dout, lse, delta) of a tile of rows. Also stores delta."""
    rows = first_row + tl.arange(0, C.block_m)
    at, inside = blocks.row_offset(call, sequence, head) + rows, rows < sequence.len_q
    do = blocks.load_queries(dout, sequence, head, first_row, C.block_dv, True, C)
    delta = _row_products(do, blocks.load_queries(out, sequence, head, first_row, C.block_dv, True, C), C)
    delta = tl.where(sequence.len_k > 0, delta, 0.0)  # outside every sequence, dout may hold anything
    if dlse_ptr is not None:
        delta -= tl.load(dlse_ptr + at, inside, 0.0)
    tl.store(delta_ptr + at, delta, inside)
    lse = tl.load(lse_ptr + at, inside, 0.0)
    return do, lse, delta


@triton.jit
def _score_gradient(weights, dweights, delta, call, sequence, head, rows, keys):
    dweights = with_gain(dropped_out(dweights, call.how.dropout, sequence, head, rows, keys), call.how.dropout)
    return weights * (dweights - delta)


@triton.jit
def _store_keys(x, sums, sequence, key_head, first_slot):
    """Unused keys get zeros."""
    keys = (first_slot - sequence.leftpad_k + tl.arange(0, sums.shape[0]))[:, None]
    sums = tl.where((keys >= 0) & (keys < sequence.len_k), sums, 0.0)
    blocks.store(x, sequence, key_head, sequence.start_k, first_slot, sequence.room_k, sums)


@triton.jit
def portable_dq(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, dq, dk, dv, dmask, C: tl.constexpr):
    """Also writes delta, and adds up the mask's gradient. It is given dk and dv if a head has only this tile."""
    head, tile = blocks.place(call.heads, True)
    index, first_row = locate(tile, call.batch.cu_seqlens_q, call.batch.size, call.batch.rows_q, C.block_m)
    sequence = sequence_at(call.batch, index)
    key_head = head // (call.heads // call.key_heads)
    band = query_band(sequence.len_q, sequence.len_k, call.window_left, call.window_right)
    seen = span(band, first_row, first_row + C.block_m, C.block_n)
    rows, offsets = first_row + tl.arange(0, C.block_m), tl.arange(0, C.block_n)[None, :]

    do, lse, delta = row_terms(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, sequence, head, first_row, C)
    q = blocks.load_queries(call.q, sequence, head, first_row, C.block_d, True, C)
    acc = tl.zeros([C.block_m, C.block_d], tl.float32)
    for EDGE in tl.static_range(0 if dk is None else 1, 2):
        for n in range(blocks.count_blocks(seen, EDGE) if dk is None else tl.cdiv(sequence.len_k, C.block_n)):
            first_key = (blocks.nth_block(seen, n, EDGE) if dk is None else n) * C.block_n
            keys = first_key + offsets
            k = blocks.load_keys(call.k, call.batch.pages, sequence, key_head, first_key, C.block_d, EDGE, C)
            v = blocks.load_keys(call.v, call.batch.pages, sequence, key_head, first_key, C.block_dv, EDGE, C)
            products = tl.dot(q, tl.trans(k), input_precision=C.precision)
            dweights = tl.dot(do, tl.trans(v), input_precision=C.precision)
            weights, derivative = _weights(products, lse[:, None], call, sequence, head, rows[:, None], keys)
            if EDGE:
                weights = tl.where(visible(band, rows[:, None], first_key, offsets), weights, 0.0)
            dscores = _score_gradient(weights, dweights, delta[:, None], call, sequence, head, rows[:, None], keys)
            if dmask.ptr is not None:
                pointers, in_mask = cells(dmask, sequence, head, rows[:, None], keys)
                if dmask.row is None:
                    summed = tl.sum(tl.where(rows[:, None] < sequence.len_q, dscores, 0.0), 0, keep_dims=True)
                    tl.atomic_add(pointers, summed, in_mask, sem="relaxed")
                else:
                    tl.atomic_add(pointers, dscores, in_mask, sem="relaxed")
            dscores = (dscores * derivative).to(k.dtype)
            acc = tl.dot(dscores, k, acc, input_precision=C.precision)
            if dk is not None:
                survivors = dropped_out(weights, call.how.dropout, sequence, head, rows[:, None], keys).to(do.dtype)
                _store_keys(dv, with_gain(tl.dot(tl.trans(survivors), do), call.how.dropout), sequence, head, first_key)
                _store_keys(dk, tl.dot(tl.trans(dscores), q) * call.how.scale, sequence, head, first_key)
    blocks.store(dq, sequence, head, sequence.start_q, first_row, sequence.len_q, acc * call.how.scale)


@triton.jit
def portable_dkdv(call, dout, dk, dv, lse_ptr, delta_ptr, C: tl.constexpr):
    """Works on transposed scores: keys are the rows. dk or dv may be None."""
    key_head, tile = blocks.place(call.key_heads, False)
    index, first_slot = locate(tile, call.batch.cu_seqlens_k, call.batch.size, call.batch.rows_k, C.block_n)
    sequence = sequence_at(call.batch, index)
    first_key = first_slot - sequence.leftpad_k
    band = transposed(query_band(sequence.len_q, sequence.len_k, call.window_left, call.window_right))
    seen = span(band, first_key, first_key + C.block_n, C.block_m)
    keys, offsets = (first_key + tl.arange(0, C.block_n))[:, None], tl.arange(0, C.block_m)
    group = call.heads // call.key_heads

    k = blocks.load_keys(call.k, call.batch.pages, sequence, key_head, first_key, C.block_d, True, C)
    v = blocks.load_keys(call.v, call.batch.pages, sequence, key_head, first_key, C.block_dv, True, C)
    dk_acc = tl.zeros([C.block_n, C.block_d], tl.float32)
    dv_acc = tl.zeros([C.block_n, C.block_dv], tl.float32)
    for EDGE in tl.static_range(2):
        count = blocks.count_blocks(seen, EDGE)
        for n in range(group * count):
            head = key_head * group + n // count
            at = blocks.row_offset(call, sequence, head)
            first_row = blocks.nth_block(seen, n % count, EDGE) * C.block_m
            rows = first_row + offsets
            q = blocks.load_queries(call.q, sequence, head, first_row, C.block_d, EDGE, C)
            do = blocks.load_queries(dout, sequence, head, first_row, C.block_dv, EDGE, C)
            if EDGE:
                lse = tl.load(lse_ptr + at + rows, rows < sequence.len_q, 0.0)
                delta = tl.load(delta_ptr + at + rows, rows < sequence.len_q, 0.0)
            else:
                lse, delta = tl.load(lse_ptr + at + rows), tl.load(delta_ptr + at + rows)
            products = tl.dot(k, tl.trans(q), input_precision=C.precision)
            weights, derivative = _weights(products, lse[None, :], call, sequence, head, rows[None, :], keys)
            if EDGE:
                weights = tl.where(visible(band, keys, first_row, offsets[None, :]), weights, 0.0)
            if dv is not None:
                survivors = dropped_out(weights, call.how.dropout, sequence, head, rows[None, :], keys)
                dv_acc = tl.dot(survivors.to(do.dtype), do, dv_acc, input_precision=C.precision)
            if dk is not None:
                dweights = tl.dot(v, tl.trans(do), input_precision=C.precision)
                dscores = _score_gradient(weights, dweights, delta[None, :], call, sequence, head, rows[None, :], keys)
                dk_acc = tl.dot((dscores * derivative).to(q.dtype), q, dk_acc, input_precision=C.precision)

    if dk is not None:
        _store_keys(dk, dk_acc * call.how.scale, sequence, key_head, first_slot)
    if dv is not None:
        _store_keys(dv, with_gain(dv_acc, call.how.dropout), sequence, key_head, first_slot)
