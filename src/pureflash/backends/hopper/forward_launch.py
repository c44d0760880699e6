"""Chooses the forward kernel's variant and schedule, and launches it."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ..devices import gpu
from ..shared.launch import Bytes, Kernel
from ..shared.operands import block_dim, described, empty, trimmed
from ..shared.scores import alterations
from ..shared.sequences import batch_of, count_tiles
from ..shared.tickets import Workspace
from ..triton.cache import appended
from . import boxes, schedule, workspace
from .forward_kernel import Results, hopper_forward
from .forward_producer import Shape

FORWARD = Kernel(hopper_forward)
_TILE_BYTES = 224 * 1024  # of shared memory


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    block_d: int
    block_dv: int
    block_n: int
    groups: int
    q_stages: int
    stages: int
    packed: bool
    flat_keys: bool
    page: int
    scale_first: bool

    def options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": 128 if self.groups == 3 else 168, "enable_fp_fusion": True}

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        """A page, or a piece of one, is copied in columns of 64 channels."""
        rows = math.gcd(self.page, self.block_n)
        keys = ((1, rows, 1, 64 if self.page else dim) for dim in (self.block_d, self.block_dv))
        return (1, 64, 1, self.block_d), *keys, (1, 64, 1, self.block_d)


@functools.cache
def _variant(
    dim: int, dim_v: int, packed: bool, flat_keys: bool, page: int, scale_first: bool, *signature: Any
) -> Variant:
    """`signature` tells apart calls whose arguments differ in type, or in which are absent."""
    block_dv = block_dim(dim_v, 64)
    block_d = max(block_dim(dim, 64), block_dv)  # the output leaves through the queries' slot
    # Three warpgroups have registers for no more than plain attention with 128 channels of output.
    groups = 2 if scale_first or block_d > 128 else 3
    block_n, q_stages = (64, 1) if block_d > 128 else (128, 2)
    stages = (_TILE_BYTES - q_stages * groups * 128 * block_d) // (2 * block_n * (block_d + block_dv))
    return Variant(block_d, block_dv, block_n, groups, q_stages, min(stages, 4), packed, flat_keys, page, scale_first)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = problem if problem.cache is None else appended(problem)
    q, k, v = described(problem.q), described(problem.k), described(problem.v)
    *outer, len_q, heads, dim = q[2]
    *_, len_k, key_heads, dim_v = v[2]
    device, dtype, left, right = problem.q.device, problem.q.dtype, problem.window_left, problem.window_right
    batch, how, processors = batch_of(problem), alterations(problem), gpu(device).processors  # type: ignore[union-attr]
    packed, flat_keys, page = (
        not outer,
        not outer or problem.cache is not None,
        0 if problem.block_table is None else len_k,
    )
    absent = (
        problem.sinks is None,
        how.softcap is None,
        how.slopes.ptr is None,
        batch.seqused_k is None,
        batch.leftpad_k is None,
    )
    variant = _variant(
        dim, dim_v, packed, flat_keys, page, problem.alters_scores, dtype, absent, batch.cache_batch_idx is None
    )

    if packed:
        height = variant.groups
        programs, plan = schedule.plan(heads, count_tiles(batch, len_q, 64 * height), 0, False, 1, processors)
    else:
        all_heads, strips, blocks = outer[0] * heads, -(-len_q // 64), -(-batch.rows_k // variant.block_n)
        height = schedule.best_height(all_heads, strips, blocks, variant.groups, processors)
        even = not (flat_keys or 0 <= left < len_k - 1 or 0 <= right < len_q - 1)
        head_bytes = 2 * batch.rows_k * (dim + dim_v) * key_heads // heads + 1
        programs, plan = schedule.plan(all_heads, -(-strips // height), blocks, even, head_bytes, processors)

    out_shape, out_strides = (*outer, len_q, heads, dim_v), (len_q * heads * dim_v, heads * dim_v, dim_v, 1)[packed:]
    out = empty(out_shape, out_strides, dtype, device)
    lse = empty((*outer, heads, len_q), (heads * len_q, len_q, 1)[packed:], torch.float32, device)
    address = 0
    if plan.rounds * programs < plan.heads * plan.tiles:
        size = workspace.size(programs * variant.groups if plan.share else 0, variant.block_dv)
        memory = empty((size,), (1,), torch.uint8, device)
        address = memory.data_ptr()
    result, rows_per_outer = (out, out.data_ptr(), out_shape, out_strides), 0
    if packed:
        q, result = boxes.flat(q[0]), boxes.flat(out)
    if flat_keys:
        k, v, rows_per_outer = boxes.flat(k[0]), boxes.flat(v[0]), boxes.rows_per_outer(k[0])
    shape = Shape(heads, heads // key_heads, left, right, height, rows_per_outer)
    arguments = (
        q,
        k,
        v,
        result,
        Results(Bytes(lse.data_ptr()), problem.sinks),
        shape,
        batch,
        how,
        plan,
        Workspace(Bytes(address)),
    )
    FORWARD.launch(device, programs, arguments, variant)
    return (out if dim_v == problem.v.shape[-1] else trimmed(out, problem.v.shape[-1])), lse
