"""A boolean mask as bits, in the order in which the tensor cores' threads hold the scores.

For each row and each 128 columns there are four words, one for each lane that has a share of them. So a thread loads
two words a block. The backward kernel's rows are keys, and it gets the bits of the transposed mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...problem import Problem
from ..shared.launch import Kernel, Wide
from ..shared.scores import ABSENT, Alterations, alterations, cells
from ..triton.arguments import variant_of
from ..triton.tiles import Tile
from . import fragments

BLOCK = tl.constexpr(128)


class Bits(NamedTuple):
    """Words (B, H, blocks, rows, 4). An axis that broadcasts has stride 0."""

    ptr: Tensor
    batch: Wide
    head: Wide
    block: Wide
    row: int
    blocks: int
    rows: int


class _Whole(NamedTuple):
    """All of a mask's rows and keys, as a sequence."""

    index: Any
    len_q: Any
    len_k: Any


@triton.jit
def pack_mask(mask, words_ptr, heads, blocks, rows, transposed, C: tl.constexpr):
    tiles, inner = tl.cdiv(rows, BLOCK), tl.arange(0, BLOCK)
    plane, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles  # a plane is one block of one head
    block, head, index = plane % blocks, plane // blocks % heads, plane // blocks // heads
    queries, keys = inner[:, None], inner[None, :]
    if transposed is None:
        queries, keys = queries + tile * BLOCK, keys + block * BLOCK
    else:
        queries, keys = queries + block * BLOCK, keys + tile * BLOCK
    shown = tl.load(*cells(mask, _Whole(index, mask.rows, mask.keys), head, queries, keys), 0) != 0
    shown = shown.to(tl.int32).broadcast_to(BLOCK, BLOCK)
    if transposed is not None:
        shown = tl.trans(shown)
    words = tl.sum(tl.sum((shown << ((inner >> 3) * 2 + (inner & 1))[None, :]).reshape(BLOCK, 16, 4, 2), 3), 1)
    own = (tile * BLOCK + inner)[:, None]
    tl.store(words_ptr + (plane.to(tl.int64) * rows + own) * 4 + tl.arange(0, 4)[None, :], words, own < rows)


PACK = Kernel(pack_mask)


def split(problem: Problem, transposed: bool) -> tuple[Alterations, Bits | None]:
    """The problem's alterations, with a boolean mask taken out as bits."""
    how = alterations(problem)
    if how.mask.ptr is None or how.mask.ptr.dtype != torch.bool:
        return how, None
    batch, heads, *matrix = how.mask.ptr.shape
    rows, columns = reversed(matrix) if transposed else matrix
    blocks = -(-columns // BLOCK.value)
    words = problem.q.new_empty((batch, heads, blocks, rows, 4), dtype=torch.int32)
    variant = variant_of(problem, Tile(BLOCK.value, BLOCK.value, 8, 1), extra=(transposed,))
    programs = batch * heads * blocks * -(-rows // BLOCK.value)
    PACK.launch(words.device, programs, (how.mask, words, heads, blocks, rows, 1 if transposed else None), variant)
    sizes = batch, heads, columns, rows
    strides: list[Any] = [stride * (size > 1) for size, stride in zip(sizes, words.stride(), strict=False)]
    return how._replace(mask=ABSENT), Bits._make((words, *strides, blocks, rows))


@gluon.jit
def load(bits, index, head, like, first_row, first_column):
    """The word of each element of `like`. Past a packed mask's end it repeats the last ones."""
    rows, lanes = first_row + fragments.row_numbers(like)[:, None], fragments.column_numbers(like)[None, :] >> 1 & 3
    start = bits.ptr + (
        index * bits.batch + head * bits.head + gl.minimum(first_column >> 7, bits.blocks - 1) * bits.block
    )
    PTX: gl.constexpr = "ld.global.nc.b32 $0, [$1];"  # as `gl.load`, equal ones would not be merged
    pointers = start + (gl.minimum(rows, bits.rows - 1) * bits.row + lanes)
    words = gl.inline_asm_elementwise(PTX, "=r,l", [pointers], gl.int32, is_pure=True, pack=1)
    return words if like.shape[1] == BLOCK else words >> (first_column >> 2 & 16)
