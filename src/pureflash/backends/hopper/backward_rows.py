"""The passes over query rows before and after the backward kernel, in plain Triton.

Their buffers hold whole tiles of rows, numbered as by `locate`, so the backward kernel masks no access to them.
"""

import triton
import triton.language as tl

from ..shared.sequences import locate, sequence_at
from ..triton import blocks
from ..triton.backward_kernels import row_terms

TILE = tl.constexpr(8192)  # elements of dq: 64 rows of 128 channels, or 128 of 64


@triton.jit
def _tile(call, C: tl.constexpr):
    """(head, sequence, first row, place in the buffers)."""
    head, tile = blocks.place(call.heads, False)
    index, first_row = locate(tile, call.batch.cu_seqlens_q, call.batch.size, call.batch.rows_q, C.block_m)
    return head, sequence_at(call.batch, index), first_row, tl.program_id(0).to(tl.int64)


@triton.jit
def rows_before(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, sums, C: tl.constexpr):
    """Writes each tile's LSEs and deltas side by side, and zeroes its sum for dq."""
    head, sequence, first_row, place = _tile(call, C)
    _, lse, delta = row_terms(call, out, dout, lse_ptr, dlse_ptr, delta_ptr, sequence, head, first_row, C)
    rows = tl.arange(0, C.block_m)
    lse = tl.where((first_row + rows < sequence.len_q) & (lse != -float("inf")), lse, float("inf"))
    tl.store(sums.terms_ptr + place * 2 * C.block_m + rows, lse)
    tl.store(sums.terms_ptr + (place * 2 + 1) * C.block_m + rows, delta)
    if sums.dq_ptr is not None:
        tl.store(sums.dq_ptr + place * TILE + tl.arange(0, TILE), 0.0)


@triton.jit
def rows_after(call, dq, sums, C: tl.constexpr):
    """Scales a tile's sum, and undoes `fragments.by_thread` on each warpgroup's 64 x 64 half of it."""
    head, sequence, first_row, place = _tile(call, C)
    halves = (tl.load(sums.dq_ptr + place * TILE + tl.arange(0, TILE)) * call.how.scale).to(dq.ptr.dtype.element_ty)
    halves = halves.reshape(2, 8, 4, 8, 4, 2, 2)
    if C.block_m == 64:
        tile = halves.permute(2, 5, 3, 0, 1, 4, 6).reshape(64, 128)
    else:
        tile = halves.permute(0, 2, 5, 3, 1, 4, 6).reshape(128, 64)
    blocks.store(dq, sequence, head, sequence.start_q, first_row, sequence.len_q, tile)
