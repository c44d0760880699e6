"""FP8 operands. For other types, each function here compiles to nothing beyond the plain step.

FP8 is multiplied as float16, which holds it exactly and is one instruction away. The descales are applied to the scores
and to the output, never to a block of keys.
"""

import triton
import triton.language as tl

from ...problem import FP8_MAX
from ..shared.softmax import EXPONENT_BITS

LARGEST = tl.constexpr(FP8_MAX)


@triton.jit
def widened(block):
    if block.dtype.is_fp8():
        block = block.to(tl.float16)
    return block


@triton.jit
def factor(descale, index, key_head):
    return tl.load(descale.ptr + index * descale.sequence + key_head * descale.head)


@triton.jit
def descaled(x, descale, sequence, key_head):
    if descale is not None:
        x *= factor(descale, sequence.index, key_head)
    return x


@triton.jit
def queries(q, call, sequence, key_head):
    """(q in the type that is multiplied, the gain of each row's products)."""
    q, gain = widened(q), tl.full([q.shape[0]], 1.0, tl.float32)
    if q.dtype.is_bf16() and call.k.ptr.dtype.element_ty.is_fp8():
        # A power of two brings each row's largest number to the top of float16's range.
        wide = q.to(tl.float32)
        top = tl.maximum(tl.max(tl.abs(wide), 1), 2.0**-100)
        gain = (top.to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True) * 2.0**-14
        q = (wide * (1 / gain)[:, None]).to(tl.float16)
    return q, descaled(descaled(gain, call.descales.q, sequence, key_head), call.descales.k, sequence, key_head)


@triton.jit
def products(q, k, gain, C: tl.constexpr):
    result = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision=C.precision)
    if k.dtype.is_fp8():
        result *= gain[:, None]
    return result


@triton.jit
def stored(block, source, cache, descale, sequence, key_head):
    """New rows in the cache's type. Those whose `source` is FP8 have been divided by the descale already."""
    if cache.ptr.dtype.element_ty.is_fp8():
        wide = block.to(tl.float32)
        if descale is not None and not source.ptr.dtype.element_ty.is_fp8():
            wide = tl.math.div_rn(wide, factor(descale, sequence.index, key_head))
        block = tl.clamp(wide, -LARGEST, LARGEST, tl.PropagateNan.ALL).to(cache.ptr.dtype.element_ty)
    return block
