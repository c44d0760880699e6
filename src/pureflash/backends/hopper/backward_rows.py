"""The pass over query rows before the backward kernel, in plain Triton.

Its buffers hold whole blocks of rows, numbered as by `locate`, so the backward kernel masks no access to them.
"""

import triton
import triton.language as tl

from ..shared.band import query_band, span
from ..shared.sequences import locate, sequence_at
from ..shared.softmax import UNIT
from ..triton import blocks
from ..triton.backward_kernels import row_terms


@triton.jit
def rows_before(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, dq, buffers, C: tl.constexpr):
    """Writes a block's LSEs and deltas side by side, and zeroes its dq if no key is visible."""
    head, tile = blocks.place(call.heads, False)
    index, first_row = locate(tile, call.batch.cu_seqlens_q, call.batch.size, call.batch.rows_q, C.block_m)
    sequence, rows = sequence_at(call.batch, index), tl.arange(0, C.block_m)
    _, lse, delta = row_terms(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, sequence, head, first_row, C)
    has_keys = (first_row + rows < sequence.len_q) & (tl.abs(lse) != float("inf"))
    terms = buffers.terms_ptr + tl.program_id(0).to(tl.int64) * 2 * C.block_m + rows
    tl.store(terms, tl.where(has_keys, lse * (1 / UNIT), float("inf")))
    tl.store(terms + C.block_m, delta)
    tl.store(buffers.counts_ptr + tl.program_id(0), 0)
    band = query_band(sequence.len_q, sequence.len_k, call.window_left, call.window_right)
    seen = span(band, first_row, first_row + C.block_m, C.block_m)
    if seen.first == seen.stop:
        zeros = tl.zeros([C.block_m, C.block_d], tl.float32)
        blocks.store(dq, sequence, head, sequence.start_q, first_row, sequence.len_q, zeros)
