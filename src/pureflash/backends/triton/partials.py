"""The workspace in which the decode kernel's workers leave their (out, lse) over parts of a sequence's keys.

A worker has two records: one for a sequence that it continues, and one for a sequence that it starts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..shared import softmax

HEADER = tl.constexpr(4)  # words before a worker's records: the `Note` on the sequence that it continues


class Note(NamedTuple):
    sequence: tl.tensor
    part: tl.tensor  # 0 if it continues none
    parts: tl.tensor


class Records(NamedTuple):
    """Of the workers from one on. In a record, each row is its output, its LSE, and three unused floats."""

    ptr: tl.tensor
    size: tl.tensor  # of one worker's, in fours of floats
    rows: tl.tensor


def floats(workers: int, rows: int, dim: int) -> int:
    return workers * (HEADER.value + 2 * rows * (dim + 4))


@triton.jit
def records_from(workspace, worker, WIDTH: tl.constexpr):
    size = HEADER // 4 + workspace.rows * (WIDTH // 2 + 2)
    return Records(workspace.ptr + worker.to(tl.int64) * size * 4, size, workspace.rows)


@triton.jit
def write_note(records, sequence, part, parts):
    cells = records.ptr.to(tl.pointer_type(tl.int32))
    tl.store(cells, sequence)
    tl.store(cells + 1, part)
    tl.store(cells + 2, parts)


@triton.jit
def read_note(records):
    cells = records.ptr.to(tl.pointer_type(tl.int32))
    return Note(tl.load(cells), tl.load(cells + 1), tl.load(cells + 2))


@triton.jit
def _row_starts(records, part, rows, WIDTH: tl.constexpr):
    """`records` begin with the worker that starts the sequence."""
    rows += tl.where(part == 0, records.rows, 0)
    return records.ptr + (part * records.size + HEADER // 4 + rows * (WIDTH // 4 + 1)) * 4


@triton.jit
def store(records, part, out, lse):
    rows = tl.arange(0, out.shape[0])
    starts = _row_starts(records, part, rows, out.shape[1])
    tl.store(starts[:, None] + tl.arange(0, out.shape[1])[None, :], out, (rows < records.rows)[:, None])
    tl.store(starts + out.shape[1], lse, rows < records.rows)


@triton.jit
def merged(records, parts, row, channel, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr):
    """(CHANNELS of out from `channel` on, lse) of one row over all parts, which are read PARTS at a time."""
    top = tl.full([1], -float("inf"), tl.float32)
    total, acc = tl.zeros_like(top), tl.zeros([1, CHANNELS], tl.float32)
    for first in tl.range(0, parts, PARTS, num_stages=1):
        some = first + tl.arange(0, PARTS)[:, None]
        starts = _row_starts(records, some, row[None, :], WIDTH)
        out = tl.load(starts + (channel + tl.arange(0, CHANNELS)[None, :]), some < parts, 0.0)
        lse = tl.load(starts + WIDTH, some < parts, -float("inf"))
        new_top = tl.maximum(top, tl.max(lse, 0))
        weights, shrink, top = softmax.relative(lse, new_top[None, :]), softmax.relative(top, new_top), new_top
        total = total * shrink + tl.sum(weights, 0)
        acc = acc * shrink[:, None] + tl.sum(out * weights, 0, keep_dims=True)
    return acc * tl.where(total == 0, 0.0, 1 / total)[:, None], top + tl.log(total)
