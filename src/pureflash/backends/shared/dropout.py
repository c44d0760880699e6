"""Dropout's mask: a hash of the seeds and the position, whatever the tiles. torch/scores.py makes the same one.

Each row and each key of a head has a random odd number, and a weight's hash is their product.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...problem import DROPOUT_BITS, Problem

IN_THREAD = tl.constexpr(DROPOUT_BITS)


class Dropout(NamedTuple):
    rng_state_ptr: Tensor | None
    threshold: int
    gain: float
    heads: int


def dropout_of(problem: Problem) -> Dropout:
    rng_state = None if problem.rng_state is None else problem.rng_state.contiguous()
    return Dropout(rng_state, problem.dropout_threshold, 1 / (1 - problem.dropout_p), problem.q.shape[-2])


@triton.jit
def _scramble(x):
    """Two rounds of shift, xor and multiply, with MurmurHash3's constants. The high bits are well mixed."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * -0x7A143595
    return (x ^ ((x >> 13) & 0x7FFFF)) * -0x3D4D51CB


@triton.jit
def _numbers(dropout, head, positions, SIDE: tl.constexpr):
    """The positions that a thread holds share the first factor, and the compiler works out the second."""
    seed = _scramble(tl.load(dropout.rng_state_ptr + SIDE).to(tl.int32) + head)
    within = positions & IN_THREAD
    return (_scramble(seed + (positions & (-1 - IN_THREAD))) | 1) * (_scramble(within + 64 * SIDE + 64) | 1)


@triton.jit
def dropped_out(x, dropout, sequence, head, rows, keys, PTX: tl.constexpr = False):
    """`x` with zeros where dropout strikes. `rows` and `keys` broadcast. The survivors' gain is applied elsewhere."""
    if dropout.rng_state_ptr is not None:
        head += sequence.index * dropout.heads
        hashes = _numbers(dropout, head, rows, 0) * _numbers(dropout, head, keys, 1)
        if PTX:  # as `tl.where`, LLVM moves it past the rounding to 16 bits, where it takes three instructions
            CODE: tl.constexpr = "{ .reg .pred p; setp.ge.s32 p, $2, $3; selp.f32 $0, $1, 0f00000000, p; }"
            x = tl.inline_asm_elementwise(CODE, "=f,f,r,r", [x, hashes, dropout.threshold], tl.float32, True, 1)
        else:
            x = tl.where(hashes >= dropout.threshold, x, 0.0)
    return x


@triton.jit
def with_gain(x, dropout):
    if dropout.rng_state_ptr is not None:
        x *= dropout.gain
    return x
