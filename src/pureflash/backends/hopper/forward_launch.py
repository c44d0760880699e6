"""Chooses the forward kernel's variant and schedule, and launches it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import replay, shortcut
from ...problem import Problem
from ..devices import gpu
from ..shared.compat import FRUGAL
from ..shared.launch import Bytes, Kernel, Wide
from ..shared.operands import Described, aligned, block_dim, described, empty, fits, trimmed
from ..shared.scores import signature
from ..shared.sequences import Batch, Pages, batch_of, count_tiles
from ..triton.cache import appended
from . import boxes, mask_bits, one_copy, products, schedule, workspace
from .forward_kernel import hopper_forward
from .forward_tasks import Alarm, Results, Shape
from .workspace import Workspace

_NO_WORKSPACE = Workspace(Bytes(0))
_TILE_BYTES = 224 * 1024  # of shared memory


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    dim: int  # that the tensor cores get
    dim_v: int
    block_d: int  # in shared memory
    block_dv: int
    block_n: int
    groups: int
    registers: int
    other_registers: int  # of the single warps
    overlap: bool
    q_slots: int
    stages: int
    packed: bool
    flat_keys: bool
    page: int
    scale_first: bool
    cap_last: bool  # nothing is added after the softcap, so it serves as the softmax's scale
    anchored: bool

    def options(self) -> dict[str, Any]:
        registers = 512 // (self.groups + 1) // 8 * 8
        return {"num_warps": 4, "maxnreg": registers, "enable_fp_fusion": True, "ptx_options": FRUGAL}

    def rewrite(self, ptx: str) -> str:
        return one_copy.rewrite(ptx, self.groups, self.registers, self.other_registers)

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        """A page, or a piece of one, is copied in columns of 64 channels."""
        rows = math.gcd(self.page, self.block_n)
        keys = (boxes.block_shape(rows, 64 if self.page else d, self.flat_keys) for d in (self.block_d, self.block_dv))
        q, out = (boxes.block_shape(64, d, self.packed) for d in (self.block_d, self.block_dv))
        return q, *keys, out if self.overlap else q


FORWARD = Kernel(hopper_forward, Variant.rewrite)


@functools.cache
def _variant(
    dim: int,
    dim_v: int,
    packed: bool,
    flat_keys: bool,
    page: int,
    scale_first: bool,
    cap_last: bool,
    anchored: bool,
    *kinds: Any,
) -> Variant:
    """`kinds` tell apart calls whose arguments differ in type, or in which are absent."""
    block_d, block_dv = block_dim(dim, 64), block_dim(dim_v, 64)
    wide = max(block_d, block_dv) > 128
    overlap = scale_first or wide  # three warpgroups have no registers for these
    groups, block_n = 2 if overlap else 3, 64 if wide else 128
    block_d = block_d if overlap else max(block_d, block_dv)  # the output leaves through the queries' slot
    q_slots = groups if wide else 2 * groups
    room = _TILE_BYTES - 128 * (q_slots * block_d + overlap * block_dv)
    stages = min(room // (2 * block_n * (block_d + block_dv)), 4)
    registers = (232, 40) if overlap else (160, 32)  # all warpgroups together have 512 for a lane
    tiling = dim, dim_v, block_d, block_dv, block_n, groups, *registers, overlap, q_slots, stages
    return Variant(*tiling, packed, flat_keys, page, scale_first, cap_last, anchored)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = problem if problem.cache is None else appended(problem)
    q, k, v = aligned(problem.q), aligned(problem.k), aligned(problem.v)
    batch = None if problem.cu_seqlens_q is None and problem.cache is None else batch_of(problem)
    launcher = _Launcher(problem, q, v, batch)
    if batch is None:
        results = launcher.dense(q, k, v, q.shape, k.shape)
        assert results is not None
        out, lse = results
        if out.shape[-1] == problem.v.shape[-1]:
            shortcut.offer(launcher.dense)
    else:
        out, lse = launcher.flat(q, k, v, batch)
    return trimmed(out, problem.v.shape[-1]), lse


class _Launcher:
    """What does not depend on a call's batch size and lengths."""

    def __init__(self, problem: Problem, q: Tensor, v: Tensor, batch: Batch | None) -> None:
        self.device, self.gpu, self.dtype, self.dim_v = q.device, q.get_device(), q.dtype, v.shape[-1]
        (self.how, self.bits), self.sinks = mask_bits.split(problem, False), problem.sinks
        self.band = problem.window_left, problem.window_right, problem.chunk or None
        self.processors, self.pages = gpu(q.device).processors, Pages(None, Wide(0), 0)  # type: ignore[union-attr]
        self.may_share = problem.cache is None or not problem.cache.num_splits  # sharing depends on the batch
        page = 0 if problem.block_table is None else problem.k.shape[1]
        altered = problem._replace(mask=self.how.mask.ptr).alters_scores
        cap_last = problem.softcap > 0 and self.how.slopes.ptr is self.how.mask.ptr is None
        layout = q.dim() == 3, batch is not None, page, altered, cap_last, problem.anchored
        optional = problem.sinks, *self.band, *(batch or ())
        dims = products.width(q.shape[-1]), products.width(self.dim_v)
        self.variant = _variant(*dims, *layout, q.dtype, *signature(problem), *(x is None for x in optional))

    def dense(
        self, q: Tensor, k: Tensor, v: Tensor, q_shape: Sequence[int], k_shape: Sequence[int]
    ) -> tuple[Tensor, Tensor] | None:
        """A `shortcut.Route`."""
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
        variant, dim_v, len_k, (left, right, chunk) = self.variant, self.dim_v, batch.rows_k, self.band
        out_shape, out_strides = (size, len_q, heads, dim_v), (len_q * heads * dim_v, heads * dim_v, dim_v, 1)
        units, blocks = -(-len_q // 64) * (heads // key_heads), -(-len_k // variant.block_n)
        if variant.packed:
            height = schedule.best_height(key_heads, units, blocks, False, variant.groups, self.processors)
            tiles = count_tiles(batch, len_q, 64 * height)
            programs, plan = schedule.plan(heads, tiles, 0, False, heads, self.processors)
            out = empty(out_shape[1:], out_strides[1:], self.dtype, self.gpu)
            lse, result = empty((heads, len_q), (len_q, 1), torch.float32, self.gpu), boxes.flat(out)
        else:
            slanted = 0 <= right < len_q - 1 and 8 * len_q > len_k
            even = not (variant.flat_keys or chunk or 0 <= left < len_k - 1 or slanted)
            height = schedule.best_height(size * key_heads, units, blocks, even, variant.groups, self.processors)
            tiles, saving = -(-units // height), schedule.saving(units, height)
            section = schedule.heads_in_l2(2 * len_k * (dim + dim_v))
            if slanted:
                section = min(schedule.heads_for_balance(tiles, self.processors), 2 * section, schedule.MOST_HEADS)
            blocks *= self.may_share
            programs, plan = schedule.plan(size * key_heads, tiles, blocks, even, section, self.processors, saving)
            out = empty(out_shape, out_strides, self.dtype, self.gpu)
            lse = empty((size, heads, len_q), (heads * len_q, len_q, 1), torch.float32, self.gpu)
            result = out, out.data_ptr(), out_shape, out_strides
        space = _NO_WORKSPACE
        if plan.rounds * programs < plan.heads * plan.tiles:
            records = programs * variant.groups if plan.share else 0
            memory = empty((workspace.size(records, variant.block_dv),), (1,), torch.uint8, self.gpu)
            space = Workspace(memory.data_ptr())  # type: ignore[arg-type]
        shape = Shape(key_heads, heads // key_heads, left, right, chunk, height, rows_per_outer, self.bits)
        descs, call = (*sources, result), (shape, batch, self.how)
        if variant.anchored:
            word, value = empty((1,), (1,), torch.int64, self.gpu), Wide(replay.serial())
            dealt = schedule.plan(plan.heads, plan.tiles, 0, True, 1, self.processors)
            for mending, (count, order) in enumerate(((programs, plan), dealt)):
                results = Results(Bytes(lse.data_ptr()), self.sinks, Alarm(Bytes(word.data_ptr()), value, mending))
                FORWARD.launch(self.device, count, (*descs, results, *call, order, space), variant)
        else:
            arguments = *descs, Results(lse.data_ptr(), self.sinks, None), *call, plan, space  # type: ignore[arg-type]
            FORWARD.launch(self.device, programs, arguments, variant)
        return out, lse
