"""FP8 operands. For other types, each function here compiles to nothing beyond the plain step.

FP8 is multiplied as float16, which holds it exactly and is one instruction away. The descales are applied to the scores
and to the output, never to a block of keys.
"""

import triton
import triton.language as tl

from ...problem import FP8_MAX
from ..devices import interpreting
from ..shared.softmax import EXPONENT_BITS
from . import blocks
from .arguments import Strided

LARGEST = tl.constexpr(FP8_MAX)
INTERPRETED = tl.constexpr(interpreting())
_OF_PAIRS = (
    "{.reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $1, 0, 0x3120; mov.b32 {even, odd}, t; cvt.rn.f16x2.e4m3x2 $0, "
)
EVEN_OF_PAIRS, ODD_OF_PAIRS = tl.constexpr(_OF_PAIRS + "even;}"), tl.constexpr(_OF_PAIRS + "odd;}")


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
def products(q, k, gain, cache, C: tl.constexpr):
    """q and k are tuples of parts."""
    result = tl.dot(q[0], tl.trans(k[0].to(q[0].dtype)), input_precision=C.precision)
    if len(q) == 2:
        result = tl.dot(q[1], tl.trans(k[1].to(q[1].dtype)), result, input_precision=C.precision)
    if cache.ptr.dtype.element_ty.is_fp8():
        result *= gain[:, None]
    return result


@triton.jit
def stored(block, source, cache, descale, sequence, key_head):
    """New rows in the cache's type. Those whose `source` is FP8 have been divided by the descale already."""
    if cache.ptr.dtype.element_ty.is_fp8():
        wide = block.to(tl.float32)
        if descale is not None and not source.ptr.dtype.element_ty.is_fp8():
            wide = tl.where(wide == 0, wide, tl.math.div_rn(wide, factor(descale, sequence.index, key_head)))
        block = tl.clamp(wide, -LARGEST, LARGEST, tl.PropagateNan.ALL).to(cache.ptr.dtype.element_ty)
    return block


# Eight-bit numbers can be transposed on their way out of shared memory only one by one, which would take the decode
# kernel longer than reading them. So it reads FP8 as pairs of channels, and multiplies the even and the odd channels
# apart. Its operands and sums are tuples of those two parts, or for other types of the whole.


@triton.jit
def _channel(pairs, ODD: tl.constexpr):
    if INTERPRETED:
        part = (pairs >> 8 * ODD).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the same, in a quarter of the instructions
        part = tl.inline_asm_elementwise(ODD_OF_PAIRS if ODD else EVEN_OF_PAIRS, "=r,r", [pairs], tl.float16, True, 2)
    return part


@triton.jit
def load_parts(x, pages, sequence, head, first, WIDTH: tl.constexpr, C: tl.constexpr):
    if x.ptr.dtype.element_ty.is_fp8():
        source = Strided(x.ptr.to(tl.pointer_type(tl.uint16)), x.outer >> 1, x.row >> 1, x.head >> 1, x.dim >> 1)
        pairs = blocks.load_keys(source, pages, sequence, head, first, WIDTH // 2, True, C)
        parts = _channel(pairs, 0), _channel(pairs, 1)
    else:
        parts = (blocks.load_keys(x, pages, sequence, head, first, WIDTH, True, C),)  # type: ignore[assignment]
    return parts


@triton.jit
def parted(block, cache):
    if cache.ptr.dtype.element_ty.is_fp8():
        even, odd = block.reshape(block.shape[0], block.shape[1] // 2, 2).split()
        parts = even, odd
    else:
        parts = (block,)  # type: ignore[assignment]
    return parts


@triton.jit
def joined(parts):
    if len(parts) == 2:
        block = tl.interleave(parts[0], parts[1])
    else:
        block = parts[0]
    return block
