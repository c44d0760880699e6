"""The portable forward kernel: one program for each tile of query rows of one head."""

import triton
import triton.language as tl

from ..shared import softmax
from ..shared.band import query_band, span, visible
from ..shared.dropout import dropped_out, with_gain
from ..shared.scores import altered
from ..shared.sequences import locate, sequence_at
from . import blocks, fp8


@triton.jit
def portable_forward(call, out, lse_ptr, sinks_ptr, C: tl.constexpr):
    head, tile = blocks.place(call.heads, True)  # under a causal mask the last rows take longest
    index, first_row = locate(tile, call.batch.cu_seqlens_q, call.batch.size, call.batch.rows_q, C.block_m)
    sequence = sequence_at(call.batch, index)
    key_head = head // (call.heads // call.key_heads)
    band = query_band(sequence.len_q, sequence.len_k, call.window_left, call.window_right, call.chunk)
    seen = span(band, first_row, first_row + C.block_m, C.block_n)
    rows, offsets = first_row + tl.arange(0, C.block_m), tl.arange(0, C.block_n)[None, :]
    scale = tl.full([], 1.0, tl.float32) if C.scale_first else call.how.scale

    q = blocks.load_queries(call.q, sequence, head, first_row, C.block_d, True, C)
    q, gain = fp8.queries(q, call, sequence, key_head)
    top = tl.full([C.block_m], -float("inf"), tl.float32)
    total = tl.zeros([C.block_m], tl.float32)
    acc = tl.zeros([C.block_m, C.block_dv], tl.float32)
    for EDGE in tl.static_range(2):
        for n in range(blocks.count_blocks(seen, EDGE)):
            first_key = blocks.nth_block(seen, n, EDGE) * C.block_n
            k = blocks.load_keys(call.k, call.batch.pages, sequence, key_head, first_key, C.block_d, EDGE, C)
            scores = fp8.products((q,), (k,), gain, call.k, C)
            if C.scale_first:
                scores = altered(scores, call.how, sequence, head, rows[:, None], first_key + offsets)[0]
            if EDGE:
                scores = tl.where(visible(band, rows[:, None], first_key, offsets), scores, -float("inf"))
            weights, top, shrink = softmax.advance(scores, top, scale, EDGE or C.scale_first)
            total = total * shrink + tl.sum(weights, 1)
            weights = dropped_out(weights, call.how.dropout, sequence, head, rows[:, None], first_key + offsets)
            v = blocks.load_keys(call.v, call.batch.pages, sequence, key_head, first_key, C.block_dv, EDGE, C)
            acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc * shrink[:, None], input_precision=C.precision)

    norm, lse = softmax.conclude(top, total, scale)
    norm = with_gain(fp8.descaled(norm, call.descales.v, sequence, key_head), call.how.dropout)
    if sinks_ptr is not None:
        share, _, lse = softmax.two_shares(lse, tl.load(sinks_ptr + head))
        norm *= share
    blocks.store(out, sequence, head, sequence.start_q, first_row, sequence.len_q, acc * norm[:, None])
    tl.store(lse_ptr + blocks.row_offset(call, sequence, head) + rows, lse, rows < sequence.len_q)
