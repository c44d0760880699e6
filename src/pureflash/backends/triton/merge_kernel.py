"""The end of a decode step: the merge of the parts that workers left, and the writing of a sequence's result.

It has a program for each worker. Those that continued a sequence share its rows among them, and add up the parts in a
fixed order. Within the decode kernel only the last worker to end could do this, and for many parts that takes longer.
"""

import triton
import triton.language as tl

from ..shared import compat, softmax
from ..shared.sequences import sequence_at
from . import blocks, partials, prefix_kernel
from .rows import lane_of, rows_of, stop_row_of

FEW_PARTS = tl.constexpr(16)
FLOATS = tl.constexpr(16384)  # that a program loads at a time


@triton.jit
def finish(result, lse, rows, call, sequence, results):
    out = results.out
    if results.prefix is not None:
        result, lse = prefix_kernel.merged(result, lse, results.prefix, call, sequence, rows)
    if results.sinks_ptr is not None:
        share, _, lse = softmax.two_shares(lse, tl.load(results.sinks_ptr + rows.heads, rows.live, 0.0))
        result *= share[:, None]
    pointers, channels = blocks.cells(out, sequence.index, rows.heads, sequence.start_q + rows.tokens, result.shape[1])
    tl.store(pointers, result.to(out.ptr.dtype.element_ty), rows.live[:, None] & channels)
    tl.store(results.lse_ptr + blocks.row_offset(call, sequence, rows.heads) + rows.tokens, lse, rows.live)


@triton.jit
def _merge(note, call, results, teams, workspace, ROWS: tl.constexpr, C: tl.constexpr):
    key_head, first_row = lane_of(tl.program_id(0) // teams.workers, call, teams, workspace.rows)
    records = partials.records_from(workspace, tl.program_id(0) - note.part, C.block_dv)
    sequence = sequence_at(call.batch, note.sequence)
    stop_row = tl.minimum(stop_row_of(call, sequence, teams), first_row + workspace.rows)
    for row in tl.range((note.part - 1) * ROWS, workspace.rows, (note.parts - 1) * ROWS, num_stages=1):
        PARTS: tl.constexpr = FLOATS // (ROWS * C.block_dv)
        out, lse = partials.merged(records, note.parts, row + tl.arange(0, ROWS), C.block_dv, PARTS)
        finish(out, lse, rows_of(call, key_head, first_row + row, stop_row, ROWS), call, sequence, results)


@triton.jit
def portable_merge(call, results, teams, workspace, C: tl.constexpr):
    if C.early_start:
        compat.wait_for_earlier_kernels()
    note = partials.read_note(partials.records_from(workspace, tl.program_id(0), C.block_dv))
    if note.parts > FEW_PARTS:
        _merge(note, call, results, teams, workspace, 1, C)
    elif note.part > 0:
        _merge(note, call, results, teams, workspace, FLOATS // (FEW_PARTS * C.block_dv), C)
