"""Launches the backward pass."""

import dataclasses
import functools
from typing import Any

import torch

from ...problem import Gradients, Problem, Upstream
from ..devices import gpu
from ..shared.launch import Aligned, Bytes, Kernel
from ..shared.operands import aligned, block_dim, described, trimmed
from ..shared.sequences import count_tiles
from ..shared.tickets import Workspace
from ..triton import host as portable
from ..triton.arguments import call_of, strided, variant_of
from ..triton.tiles import Tile
from . import boxes, schedule, workspace
from .backward_kernel import KEYS, Shape, Sums, hopper_backward
from .backward_rows import TILE, rows_after, rows_before

BEFORE, BACKWARD, AFTER = Kernel(rows_before), Kernel(hopper_backward), Kernel(rows_after)


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    block_d: int
    block_m: int
    stages: int
    packed: bool

    def options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": False}

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        rows, keys = (boxes.block_shape(n, self.block_d, self.packed) for n in (self.block_m, KEYS.value))
        return rows, keys, keys, rows, (2 * self.block_m,)


@functools.cache
def _variant(block_d: int, packed: bool, *signature: Any) -> Variant:
    """`signature` tells apart calls whose arguments differ in type, or in which are absent."""
    return Variant(block_d, TILE.value // block_d, 2, packed)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    """With `deterministic`, dq comes from the portable kernel, which needs no atomics."""
    q, k, v, dout = (aligned(x) for x in (*problem[:3], upstream.dout))
    call, device, packed = call_of(problem._replace(q=q, k=k, v=v)), q.device, problem.cu_seqlens_q is not None
    absent = problem.deterministic, call.how.softcap is None, call.how.slopes.ptr is None
    variant = _variant(block_dim(max(call.q.dim, call.v.dim), 64), packed, q.dtype, absent)
    row_tiles = count_tiles(call.batch, call.batch.rows_q, variant.block_m)
    programs, row_tile = call.heads * row_tiles, Tile(variant.block_m, 16, 4, 1)

    terms = q.new_empty(programs * 2 * variant.block_m, dtype=torch.float32)
    sums = Sums(
        Aligned(terms), None if problem.deterministic else Aligned(terms.new_empty(programs + 1, TILE.value)[1:])
    )
    rows = portable.row_arguments(upstream._replace(dout=dout))
    BEFORE.launch(device, programs, (call, *rows, sums), variant_of(problem, row_tile, upstream.dlse, sums.dq_ptr))

    dk, dv, group = k.new_empty(k.shape), v.new_empty(v.shape), call.heads // call.key_heads
    heads = call.key_heads * (1 if packed else call.batch.size)
    tiles = count_tiles(call.batch, call.batch.rows_k, KEYS.value) if packed else -(-call.batch.rows_k // KEYS.value)
    even = not packed and problem.window_left < 0 and problem.window_right < 0
    head_bytes = 1 if packed else 8 * call.batch.rows_q * group * variant.block_d
    workers, plan = schedule.plan(heads, tiles, 0, even, head_bytes, gpu(device).processors)  # type: ignore[union-attr]
    counter = q.new_empty(workspace.size(0, 0), dtype=torch.uint8)
    sources = *map(boxes.flat if packed else described, (q, k, v, dout)), (terms, terms.data_ptr(), terms.shape, (1,))
    shape = Shape(call.key_heads, group, problem.window_left, problem.window_right, row_tiles)
    arguments = strided(dk), strided(dv), sums, shape, call.batch, call.how, plan, Workspace(Bytes(counter.data_ptr()))
    BACKWARD.launch(device, workers, (*sources, *arguments), variant)

    if problem.deterministic:
        dq = portable.query_gradient(problem, call, rows, None)
    else:
        dq = q.new_empty(q.shape)
        AFTER.launch(device, programs, (call, strided(dq), sums), variant_of(problem, row_tile))
    dq, dk, dv = (trimmed(x, like.shape[-1]) for x, like in zip((dq, dk, dv), problem[:3], strict=True))
    return Gradients(dq, dk, dv, None, rows.delta if upstream.wants_delta else None)
