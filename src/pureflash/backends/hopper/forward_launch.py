"""Chooses the forward kernel's variant and schedule, and launches it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import replay
from ...problem import Problem
from ..devices import gpu
from ..shared.launch import Bytes, Kernel, Wide
from ..shared.operands import Described, aligned, block_dim, described, empty, fits, trimmed
from ..shared.scores import alterations
from ..shared.sequences import Batch, Pages, batch_of, count_tiles
from ..shared.tickets import Workspace
from ..triton.cache import appended
from . import boxes, schedule, workspace
from .forward_kernel import Results, hopper_forward
from .forward_producer import Shape

FORWARD = Kernel(hopper_forward)
_NO_WORKSPACE = Workspace(Bytes(0))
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
        keys = (boxes.block_shape(rows, 64 if self.page else d, self.flat_keys) for d in (self.block_d, self.block_dv))
        queries = boxes.block_shape(64, self.block_d, self.packed)
        return queries, *keys, queries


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
    q, k, v = aligned(problem.q), aligned(problem.k), aligned(problem.v)
    launcher = _Launcher(problem, q, k, v)
    if problem.cu_seqlens_q is None and problem.cache is None:
        results = launcher.dense(q, k, v, q.shape, k.shape)
        assert results is not None
        out, lse = results
        if out.shape[-1] == problem.v.shape[-1]:
            replay.note(launcher.dense)
    else:
        out, lse = launcher.flat(q, k, v, batch_of(problem))
    return trimmed(out, problem.v.shape[-1]), lse


class _Launcher:
    """What does not depend on a call's batch size and lengths."""

    def __init__(self, problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.device, self.gpu, self.dtype, self.dim_v = q.device, q.get_device(), q.dtype, v.shape[-1]
        self.how, self.sinks, self.window = (
            alterations(problem),
            problem.sinks,
            (problem.window_left, problem.window_right),
        )
        self.processors, self.pages = gpu(q.device).processors, Pages(None, Wide(0), 0)  # type: ignore[union-attr]
        self.may_share = problem.cache is None or not problem.cache.num_splits  # sharing depends on the batch
        packed, page = q.dim() == 3, 0 if problem.block_table is None else k.shape[1]
        indices = None if problem.cache is None else problem.cache.cache_batch_idx
        optional = problem.sinks, self.how.softcap, problem.alibi_slopes, problem.seqused_k, problem.leftpad_k, indices
        layout = packed, packed or problem.cache is not None, page, problem.alters_scores
        self.variant = _variant(q.shape[-1], self.dim_v, *layout, q.dtype, *(x is None for x in optional))

    def dense(
        self, q: Tensor, k: Tensor, v: Tensor, q_shape: Sequence[int], k_shape: Sequence[int]
    ) -> tuple[Tensor, Tensor] | None:
        """A `replay.Route`."""
        size, len_q, _, _ = q_shape
        _, len_k, key_heads, _ = k_shape
        sources = (
            (q, q.data_ptr(), q_shape, q.stride()),
            (k, k.data_ptr(), k_shape, k.stride()),
            (v, v.data_ptr(), (size, len_k, key_heads, self.dim_v), v.stride()),
        )
        for _, address, shape, strides in sources:
            if not fits(address, shape, strides):
                return None
        return self._run(
            sources, q_shape, Batch(size, len_q, len_k, None, None, None, None, None, self.pages), key_heads, 0
        )

    def flat(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        sources = boxes.flat(q) if self.variant.packed else described(q), boxes.flat(k), boxes.flat(v)
        return self._run(
            sources, q.shape if q.dim() == 4 else (1, *q.shape), batch, k.shape[-2], boxes.rows_per_outer(k)
        )

    def _run(
        self, sources: tuple[Described, ...], q_shape: Sequence[int], batch: Batch, key_heads: int, rows_per_outer: int
    ) -> tuple[Tensor, Tensor]:
        size, len_q, heads, dim = q_shape
        variant, dim_v, len_k, (left, right) = self.variant, self.dim_v, batch.rows_k, self.window
        out_shape, out_strides = (size, len_q, heads, dim_v), (len_q * heads * dim_v, heads * dim_v, dim_v, 1)
        if variant.packed:
            height = variant.groups
            programs, plan = schedule.plan(heads, count_tiles(batch, len_q, 64 * height), 0, False, 1, self.processors)
            out = empty(out_shape[1:], out_strides[1:], self.dtype, self.gpu)
            lse, result = empty((heads, len_q), (len_q, 1), torch.float32, self.gpu), boxes.flat(out)
        else:
            strips, blocks = -(-len_q // 64), -(-len_k // variant.block_n)
            height = schedule.best_height(size * heads, strips, blocks, variant.groups, self.processors)
            even = not (variant.flat_keys or 0 <= left < len_k - 1 or 0 <= right < len_q - 1)
            head_bytes = 2 * len_k * (dim + dim_v) * key_heads // heads + 1
            tiles, saving = -(-strips // height), schedule.saving(strips, height)
            blocks *= self.may_share
            programs, plan = schedule.plan(size * heads, tiles, blocks, even, head_bytes, self.processors, saving)
            out = empty(out_shape, out_strides, self.dtype, self.gpu)
            lse = empty((size, heads, len_q), (heads * len_q, len_q, 1), torch.float32, self.gpu)
            result = out, out.data_ptr(), out_shape, out_strides
        space = _NO_WORKSPACE
        if plan.rounds * programs < plan.heads * plan.tiles:
            records = programs * variant.groups if plan.share else 0
            memory = empty((workspace.size(records, variant.block_dv),), (1,), torch.uint8, self.gpu)
            space = Workspace(memory.data_ptr())  # type: ignore[arg-type]
        shape = Shape(heads, heads // key_heads, left, right, height, rows_per_outer)
        arguments = *sources, result, Results(lse.data_ptr(), self.sinks), shape, batch, self.how, plan, space  # type: ignore[arg-type]
        FORWARD.launch(self.device, programs, arguments, variant)
        return out, lse
