"""Tile sizes, from the bytes in a row of a head and the GPU's shared memory."""

from typing import NamedTuple

import torch

from ...problem import FP8, Problem
from ..devices import allows_tf32, gpu, is_hopper
from ..shared.compat import CAN_SPLIT_FLOAT32
from ..shared.operands import block_dim

RESIDENT_WARPS = 8  # of the decode kernel, which fill the registers of a processor


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


MERGE = Tile(16, 16, 1, 1)


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile
    apart: bool  # dk and dv get a launch each, because both sums do not fit in the registers


def _table(rows: dict[int, tuple[tuple[int, int, int, int], ...]]) -> dict[int, Tiles]:
    return {width: Tiles(Tile(*a), Tile(*b), Tile(*c), apart=width >= 256) for width, (a, b, c) in rows.items()}


# For 16-bit types, by head size. The fastest found on an H100 at lengths 1k to 16k.
_HOPPER = _table({
    64: ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    128: ((64, 64, 4, 3), (128, 64, 8, 3), (32, 64, 4, 3)),
    256: ((128, 64, 8, 2), (128, 32, 8, 3), (32, 128, 8, 3)),
    512: ((32, 64, 8, 2), (32, 32, 8, 1), (32, 32, 8, 1)),
})  # fmt: skip
# An explicit mask passes through shared memory too.
_HOPPER_MASKED = _table({
    64: ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    128: ((64, 64, 4, 2), (128, 64, 8, 2), (64, 64, 4, 2)),
    256: ((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    512: ((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
})  # fmt: skip
_HOPPER_FLOAT32 = _table({
    64: ((128, 64, 8, 1), (64, 32, 4, 1), (32, 64, 4, 1)),
    128: ((128, 64, 8, 1), (128, 32, 8, 1), (32, 128, 8, 1)),
})  # fmt: skip
# Chosen to fit 99 KB, as on sm_86, and not timed.
_MEDIUM = _table({
    64: ((128, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)),
    128: ((64, 64, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
    256: ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 1)),
    512: ((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
})  # fmt: skip
# Chosen to fit 64 KB, as on AMD and Intel GPUs, and not timed.
_SMALL = _table({
    64: ((128, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1)),
    128: ((128, 32, 4, 1), (64, 32, 4, 1), (32, 64, 4, 1)),
    256: ((64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    512: ((32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
})  # fmt: skip
# True float32 products are unrolled on the ordinary cores, so small tiles also keep the compile short.
_FLOAT32 = _table({
    64: ((64, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
    128: ((32, 32, 4, 1), (32, 32, 8, 1), (32, 32, 8, 1)),
    256: ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    512: ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
})  # fmt: skip


def choose(problem: Problem) -> Tiles:
    """In Triton's interpreter there is no GPU."""
    facts, masked = gpu(problem.q.device), problem.mask is not None
    if problem.q.element_size() == 4:
        table = _HOPPER_FLOAT32 if _can_split(problem) else _FLOAT32
    elif problem.is_short:
        size = block_dim(problem.mean_length, 16)
        tile = Tile(size, size, size // 16, 1)
        return Tiles(tile, tile, tile, apart=False)
    elif facts is None or facts.shared_memory < 99 * 1024:
        table = _SMALL
    elif facts.capability == (9, 0):
        table = _HOPPER_MASKED if masked else _HOPPER
    else:
        table = _SMALL if masked else _MEDIUM
    sizes = table[_width(problem)]
    if problem.has_few_queries:
        return sizes._replace(dq=sizes.dq._replace(block_m=block_dim(problem.q.shape[1], 16), warps=4))
    return sizes


def precision(problem: Problem) -> str:
    """Of the products. Six of bfloat16 parts are as exact as one in float32, and on Hopper several times as fast."""
    if problem.q.dtype != torch.float32:
        return "ieee"
    return "tf32" if allows_tf32(problem.q.device) else "bf16x6" if _can_split(problem) else "ieee"


def _can_split(problem: Problem) -> bool:
    """The parts of wider heads do not fit in the registers."""
    return CAN_SPLIT_FLOAT32 and is_hopper(problem.q.device) and _width(problem) <= 128


def for_decoding(problem: Problem, rows: int) -> Tile:
    """For `rows` queries a key head."""
    facts, width = gpu(problem.q.device), _width(problem)
    row_bytes = width * problem.out_dtype().itemsize
    block_m = min(block_dim(rows, 16), max(16384 // row_bytes, 16), 64)
    block_n = min(max(16384 // row_bytes, 16), 64)
    if facts is None or facts.shared_memory < 99 * 1024 or row_bytes > 1024:
        return Tile(block_m, block_n, 4, 1)
    if facts.capability == (9, 0):
        # The load of the page numbers takes two stages of its own.
        stages = 3 if problem.block_table is None else 5
        fixed = problem.cache is not None and problem.cache.num_splits > 0  # then no bit may depend on the batch
        unsplit = not fixed and problem.batch() * problem.k.shape[-2] >= 3.5 * facts.processors
        if problem.k.dtype == FP8 and unsplit and block_m == 16 and row_bytes <= 256:
            # FP8 leaves half the time for a key. Smaller programs lose less of it at barriers, but merge slowly,
            # so they need nearly a sequence's head each.
            return Tile(block_m, 4096 // width, 2, stages)
        return Tile(block_m, block_n, 4, stages)
    return Tile(block_m, block_n, 4, 2)


def _width(problem: Problem) -> int:
    return block_dim(max(problem.q.shape[-1], problem.v.shape[-1]), 64)
