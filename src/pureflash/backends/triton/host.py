"""Which calls the portable kernels take, and how they are launched."""

from typing import Any

import torch
from torch import Tensor

from ...problem import Gradients, Problem, Upstream
from ..devices import gpu, interpreting
from ..shared.launch import Aligned, Kernel, Wide
from ..shared.operands import aligned, block_dim, trimmed
from ..shared.scores import alterations, broadcast
from ..shared.sequences import batch_of, count_tiles
from . import tiles
from .arguments import Call, Dropout, Strided, Variant
from .backward_kernels import portable_dkdv, portable_dq
from .forward_kernel import portable_forward

FORWARD, DQ, DKDV = Kernel(portable_forward), Kernel(portable_dq), Kernel(portable_dkdv)


def refusal(problem: Problem, upstream: Upstream | None) -> str | None:
    if problem.q.dtype == torch.float64:
        return "it takes float16, bfloat16 and float32, not float64"
    if problem.q.dtype == torch.bfloat16 and interpreting():
        return "Triton's interpreter multiplies bfloat16 wrongly"
    if (
        upstream is not None
        and problem.q.dtype == torch.float32
        and max(problem.q.shape[-1], problem.v.shape[-1]) > 256
    ):
        facts = gpu(problem.q.device)
        if facts is not None and facts.shared_memory < 128 * 1024:  # 16 rows each of q, k, v and dout
            return "its float32 backward pass needs 128 KB of shared memory for head sizes above 256"
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    call = _call(problem)
    out = problem.q.new_empty((*problem.q.shape[:-1], call.v.dim))
    lse = problem.q.new_empty(problem.lse_shape, dtype=torch.float32)
    variant = _variant(problem, call, _tiles(problem, call).forward, True, problem.sinks)
    programs = call.heads * count_tiles(call.batch, call.batch.rows_q, variant.block_m)
    FORWARD.launch(out.device, programs, (call, _strided(out), lse, problem.sinks), variant)
    return trimmed(out, problem.v.shape[-1]), lse


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    call, device = _call(problem), problem.q.device
    sizes = _tiles(problem, call)
    dq, dk, dv = (x.ptr.new_empty(x.ptr.shape) for x in (call.q, call.k, call.v))
    out, dout, lse = _strided(aligned(upstream.out)), _strided(aligned(upstream.dout)), upstream.lse.contiguous()
    dlse = None if upstream.dlse is None else upstream.dlse.contiguous()
    delta = lse.new_empty(lse.shape)
    dmask = _mask_gradient(problem) if upstream.wants_dmask else None

    variant = _variant(problem, call, sizes.dq, False, dlse, dmask)
    programs = call.heads * count_tiles(call.batch, call.batch.rows_q, variant.block_m)
    DQ.launch(device, programs, (call, out, dout, _strided(dq), lse, dlse, delta, broadcast(dmask)), variant)
    for parts in ((dk, None), (None, dv)) if sizes.apart else ((dk, dv),):
        variant = _variant(problem, call, sizes.dkdv, False, *parts)
        programs = call.key_heads * count_tiles(call.batch, call.batch.rows_k, variant.block_n)
        results = (None if x is None else _strided(x) for x in parts)
        DKDV.launch(device, programs, (call, dout, *results, lse, delta), variant)

    if dmask is not None and problem.mask is not None:
        dmask = dmask.sum_to_size(problem.mask.shape).to(problem.mask.dtype)
    dim, dim_v = problem.q.shape[-1], problem.v.shape[-1]
    return Gradients(
        trimmed(dq, dim), trimmed(dk, dim), trimmed(dv, dim_v), dmask, delta if upstream.wants_delta else None
    )


def _mask_gradient(problem: Problem) -> Tensor:
    """Zeros to add into. Along a broadcast axis the order of the additions varies, so `deterministic` has none."""
    assert problem.mask is not None
    shape = problem.mask.shape
    if problem.deterministic:
        longest = problem.q.shape[-3], problem.k.shape[-3]
        lengths = (most if size == 1 else size for size, most in zip(shape[2:], longest, strict=True))
        shape = torch.Size((problem.batch, problem.q.shape[-2], *lengths))
    return problem.mask.new_zeros(shape, dtype=torch.float32)


def _strided(x: Tensor) -> Strided:
    *outer, row, head, _ = x.stride()
    return Strided(Aligned(x), Wide(outer[0] if outer else 0), Wide(row), Wide(head), x.shape[-1])


def _call(problem: Problem) -> Call:
    rng_state = None if problem.rng_state is None else problem.rng_state.contiguous()
    return Call(
        _strided(aligned(problem.q)),
        _strided(aligned(problem.k)),
        _strided(aligned(problem.v)),
        batch_of(problem),
        alterations(problem),
        Dropout(rng_state, problem.dropout_threshold, 1 / (1 - problem.dropout_p)),
        problem.q.shape[-2],
        problem.k.shape[-2],
        problem.window_left,
        problem.window_right,
    )


def _tiles(problem: Problem, call: Call) -> tiles.Tiles:
    width = block_dim(max(call.q.dim, call.v.dim), 32)
    return tiles.choose(gpu(problem.q.device), width, problem.q.element_size(), problem.mask is not None)


def _variant(problem: Problem, call: Call, tile: tiles.Tile, fusion: bool, *optional: Tensor | None) -> Variant:
    block_d, block_dv = block_dim(call.q.dim, 32), block_dim(call.v.dim, 32)
    tensors: tuple[Any, ...] = (problem.q, problem.mask, problem.alibi_slopes, problem.rng_state, *call.batch[3:7])
    return Variant(
        *tile,
        block_d,
        block_dv,
        whole=(block_d, block_dv) == (call.q.dim, call.v.dim),
        precision="tf32" if problem.q.dtype == torch.float32 and _allows_tf32(problem.q.device) else "ieee",
        scale_first=problem.alters_scores or problem.scale <= 0,
        fusion=fusion,
        signature=(
            problem.softcap > 0,
            *(x if x is None else x.dtype for x in (*tensors, problem.block_table, *optional)),
        ),
    )


def _allows_tf32(device: torch.device) -> bool:
    facts = gpu(device)
    if facts is None or facts.capability is None:
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    return matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
