"""The steps before and after attention over a prefix that sequences share.

The rows of all sequences are attended over the first sequence's prefix as one long sequence. A sequence that really has
those keys then skips them as left padding, and merges that result into its own. Any other drops the result.
"""

import triton
import triton.language as tl

from ..shared import compat, softmax
from ..shared.sequences import sequence_at
from . import blocks, fp8
from .rows import load_rows, rows_of

ENTRIES = tl.constexpr(1024)  # that are compared at a time


@triton.jit
def _differences(descale, index, key_heads):
    count = 0
    if descale is not None:
        for head in range(key_heads):
            count += (fp8.factor(descale, index, head) != fp8.factor(descale, 0, head)).to(tl.int32)
    return count


@triton.jit
def _has_prefix(call, new, sequence, length, C: tl.constexpr):
    """Whether a sequence has the first one's keys up to `length`, and each of its queries sees them all."""
    pages = call.batch.pages
    count = _differences(call.descales.k, sequence.index, call.key_heads)
    count += _differences(call.descales.v, sequence.index, call.key_heads)
    for first in range(0, length // C.page, ENTRIES):
        entries = first + tl.arange(0, ENTRIES)
        wanted = entries < length // C.page
        own = tl.load(pages.table_ptr + sequence.index * pages.sequence_stride + entries, wanted, 0)
        count += tl.sum((own != tl.load(pages.table_ptr + entries, wanted, 0)).to(tl.int32), 0)
    return (count == 0) & (sequence.len_k + tl.minimum(new.rows + 1 - sequence.len_q, 0) >= length)


@triton.jit
def portable_share(call, new, queries, length, skipped_ptr, C: tl.constexpr):
    """Gathers the rows in `queries`, and writes how many keys each sequence skips: `length` or 0."""
    index, key_head = tl.program_id(0) // (call.key_heads + 1), tl.program_id(0) % (call.key_heads + 1)
    if C.early_start:
        compat.wait_for_earlier_kernels()
    sequence = sequence_at(call.batch, index)
    if key_head == call.key_heads:
        tl.store(skipped_ptr + index, tl.where(_has_prefix(call, new, sequence, length, C), length, 0))
    else:
        count = call.heads // call.key_heads * sequence.len_q
        for first in range(0, count, C.block_m):
            rows = rows_of(call, key_head, first, count, C.block_m)
            q = load_rows(call, new.rotary, sequence, rows, C).to(queries.ptr.dtype.element_ty)
            pointers, channels = blocks.cells(queries, 0, key_head, index * count + rows.numbers, C.block_d)
            tl.store(pointers, q, rows.live[:, None] & channels)


@triton.jit
def merged(out, lse, prefix, call, sequence, rows, channel):
    group = call.heads // call.key_heads
    count, shares = group * sequence.len_q, rows.live & (sequence.leftpad_k > 0)
    key_heads, places = rows.heads // group, sequence.index * count + rows.numbers
    pointers, channels = blocks.cells(prefix.out, 0, key_heads, places, out.shape[1], first=channel)
    other = tl.load(pointers, shares[:, None] & channels, 0.0).to(tl.float32)
    other_lse = tl.load(prefix.lse_ptr + key_heads * count * call.batch.size + places, shares, -float("inf"))
    mine, theirs, lse = softmax.two_shares(lse, other_lse)
    return out * mine[:, None] + other * theirs[:, None], lse
