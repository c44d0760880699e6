"""The end of a decode step: the merge of the parts that workers left, and the writing of a sequence's result.

The helpers of the workers that continued a sequence share out its rows and channels, and add up the parts in a fixed
order. Within the decode kernel only the last worker to end could do this, and for many parts that takes much longer.
"""

import triton
import triton.language as tl

from ..shared import compat, softmax
from ..shared.sequences import sequence_at
from . import blocks, partials, prefix_kernel
from .rows import lane_of, rows_of, stop_row_of

HELPERS = tl.constexpr(4)  # programs of one warp, for each worker
FLOATS = tl.constexpr(2048)  # that a program loads at a time: of more parts, fewer channels


@triton.jit
def finish(result, lse, rows, call, sequence, results, channel=0):
    out = results.out
    if results.prefix is not None:
        result, lse = prefix_kernel.merged(result, lse, results.prefix, call, sequence, rows, channel)
    if results.sinks_ptr is not None:
        share, _, lse = softmax.two_shares(lse, tl.load(results.sinks_ptr + rows.heads, rows.live, 0.0))
        result *= share[:, None]
    tokens = sequence.start_q + rows.tokens
    pointers, channels = blocks.cells(out, sequence.index, rows.heads, tokens, result.shape[1], first=channel)
    tl.store(pointers, result.to(out.ptr.dtype.element_ty), rows.live[:, None] & channels)
    tl.store(results.lse_ptr + blocks.row_offset(call, sequence, rows.heads) + rows.tokens, lse, rows.live)


@triton.jit
def _merge(note, worker, call, results, teams, workspace, CHANNELS: tl.constexpr, C: tl.constexpr):
    key_head, first_row = lane_of(worker // teams.workers, call, teams, workspace.rows)
    records = partials.records_from(workspace, worker - note.part, C.block_dv)
    sequence = sequence_at(call.batch, note.sequence)
    stop_row = tl.minimum(stop_row_of(call, sequence, teams), first_row + workspace.rows)
    PIECES: tl.constexpr = C.block_dv // CHANNELS
    job = tl.program_id(0) % HELPERS * (note.parts - 1) + note.part - 1
    while job < (stop_row - first_row) * PIECES:
        rows, channel = rows_of(call, key_head, first_row + job // PIECES, stop_row, 1), job % PIECES * CHANNELS
        row = rows.numbers - first_row
        out, lse = partials.merged(records, note.parts, row, channel, C.block_dv, CHANNELS, FLOATS // CHANNELS)
        finish(out, lse, rows, call, sequence, results, channel)
        job += (note.parts - 1) * HELPERS


@triton.jit
def portable_merge(call, results, teams, workspace, C: tl.constexpr):
    if C.early_start:
        compat.wait_for_earlier_kernels()
    worker = tl.program_id(0) // HELPERS
    note = partials.read_note(partials.records_from(workspace, worker, C.block_dv))
    if note.parts > 64:
        _merge(note, worker, call, results, teams, workspace, 8, C)
    elif note.parts > 16:
        _merge(note, worker, call, results, teams, workspace, 32, C)
    elif note.parts > 0:
        _merge(note, worker, call, results, teams, workspace, 128 if C.block_dv > 128 else C.block_dv, C)
