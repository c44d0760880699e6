"""Which calls the Hopper kernels take, and how they are launched."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ...problem import Gradients, Problem, Upstream
from ..devices import gpu
from ..shared.launch import Kernel, Wide
from ..shared.operands import aligned, block_dim, trimmed
from ..shared.tickets import Workspace
from . import schedule, workspace
from .forward_kernel import Shape, hopper_forward

FORWARD = Kernel(hopper_forward)
_NO_WORKSPACE = Workspace(Wide(0))


@dataclasses.dataclass(frozen=True, eq=False)
class ForwardVariant:
    dtype: torch.dtype
    block_d: int
    stages: int
    block_n: int = 128
    groups: int = 3
    q_stages: int = 2

    def options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": 128, "enable_fp_fusion": True}

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        rows, keys = (1, 64, 1, self.block_d), (1, self.block_n, 1, self.block_d)
        return rows, keys, keys, rows


@functools.cache
def _forward_variant(dtype: torch.dtype, block_d: int) -> ForwardVariant:
    return ForwardVariant(dtype, block_d, stages=256 // block_d)


@functools.cache
def _setup(device: torch.device, dtype: torch.dtype, dim: int, dim_v: int) -> tuple[ForwardVariant, int]:
    """(the variant, the GPU's processors), in one look-up."""
    facts = gpu(device)
    assert facts is not None
    return _forward_variant(dtype, block_dim(max(dim, dim_v), 64)), facts.processors


def refusal(problem: Problem, upstream: Upstream | None) -> str | None:
    if upstream is not None:
        return "it has no backward pass"
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes float16 and bfloat16, not {problem.q.dtype}"
    dim, dim_v = problem.q.shape[-1], problem.v.shape[-1]
    if dim > 128 or dim_v > 128:
        return f"it takes head sizes up to 128, not {max(dim, dim_v)}"
    if problem.cu_seqlens_q is not None or problem.cache is not None:
        return "it takes no packed sequences and no KV cache"
    if problem.alters_scores or problem.dropout_p or problem.sinks is not None:
        return "it takes no softcap, alibi_slopes, attn_mask, s_aux or dropout"
    if problem.scale <= 0:
        return f"it takes a positive softmax_scale, not {problem.scale}"
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, v = aligned(problem.q), aligned(problem.k), aligned(problem.v)
    batch, len_q, heads, dim = q.shape
    _, len_k, key_heads, dim_v = v.shape
    left, right, device = problem.window_left, problem.window_right, q.device
    variant, processors = _setup(device, q.dtype, dim, dim_v)
    programs, plan = schedule.plan(
        batch * heads,
        len_q,
        -(-len_k // variant.block_n),
        not (0 <= left < len_k - 1 or 0 <= right < len_q - 1),
        2 * len_k * (dim + dim_v) * key_heads // heads + 1,
        variant.groups,
        processors,
    )
    out = q.new_empty(batch, len_q, heads, dim_v)
    lse = q.new_empty(batch, heads, len_q, dtype=torch.float32)
    space = _NO_WORKSPACE
    if plan.rounds * programs < plan.all_heads * plan.row_tiles:
        records = programs * variant.groups if plan.share else 0
        memory = torch.UntypedStorage(workspace.size(records, variant.block_d), device=device)
        space = Workspace(Wide(memory.data_ptr()))
    shape = Shape(len_q, len_k, heads, heads // key_heads, left, right, problem.scale)
    FORWARD.launch(device, programs, (q, k, v, out, lse, shape, plan, space), variant)
    return (out if v is problem.v else trimmed(out, problem.v.shape[-1])), lse


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    raise NotImplementedError(refusal(problem, upstream))
