"""The online softmax.

A row keeps `top`, its largest score so far, and `total`, the sum of exp(scale * (score - top)). `scale` is positive.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
HUGE = tl.constexpr(2.0**26)
OVERFLOW = tl.constexpr(2.0**64)  # of an anchored total. It leaves as much range for the values
UNIT = tl.constexpr(256.0)
EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _exponent(top, scale):
    """(factor, offset), such that a score's weight is exp2(fma(score, factor, -offset)).

    The fused product is exact but the offset is rounded, so the top weight is off by the offset's rounding error. That
    cancels in the softmax until it overflows. From HUGE on, where neighbouring scores are already e**2 apart, the
    factor is cut to a power of two, which makes the offset exact.
    """
    factor = scale * LOG2_E
    exact = (factor.to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    factor = tl.where(tl.abs(top * factor) < HUGE, factor, exact)
    return factor, top * factor


@triton.jit
def _finite(top):
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def against(scores, top, scale):
    """The weights of a block. An anchored softmax keeps an early `top`, so these may be far above 1."""
    factor, offset = _exponent(top, scale)
    return tl.exp2(tl.fma(scores, factor[:, None], -offset[:, None]))


@triton.jit
def advance(scores, top, scale, MASKED: tl.constexpr):
    """Takes in a block. Returns (its weights, the new top, the factor by which all earlier sums shrink).

    Only after MASKED blocks can a row still have no key.
    """
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = _finite(new_top) if MASKED else new_top
    return against(scores, base, scale), new_top, tl.exp2((top - base) * (scale * LOG2_E))


@triton.jit
def conclude(top, total, scale, PTX: tl.constexpr = False):
    """(the factor that normalises a row's weighted sum, its log-sum-exp); (0, -inf) for a row with no key."""
    base = _finite(top)
    factor, offset = _exponent(base, scale)
    rounding = tl.fma(base, factor, -offset)
    if PTX:  # as good for a total that is 0, or about 1 or more, in far fewer instructions
        CODE: tl.constexpr = "rcp.approx.ftz.f32 $0, $2; lg2.approx.ftz.f32 $1, $2;"
        inverse, log = tl.inline_asm_elementwise(CODE, "=&f,=f,f", [total], (tl.float32, tl.float32), True, 1)
    else:
        inverse, log = 1.0 / total, tl.log2(total)
    return tl.where(total == 0, 0.0, inverse), base * scale + (log - rounding) * LN_2


@triton.jit
def relative(logit, top):
    return tl.exp2((logit - _finite(top)) * LOG2_E)


@triton.jit
def two_shares(a, b):
    """For the LSEs over two disjoint sets of keys (a sink is one): the share of each, and the LSE over both."""
    top = tl.maximum(a, b)
    a, b = relative(a, top), relative(b, top)
    norm = tl.where(a + b == 0, 0.0, 1 / (a + b))
    return a * norm, b * norm, top + tl.log(a + b)


@triton.jit
def recomputed(scores, lse):
    """The probabilities, for the backward pass, from scaled scores and the LSE.

    The top score must round as it did within the LSE, so the kernel is compiled without fusing the scale's product into
    this difference. The minimum keeps a difference in the last bit of a huge score from overflowing.
    """
    return tl.exp2(tl.minimum(scores - lse, 0.0) * LOG2_E)


@triton.jit
def recomputed_by_ptx(scores, scale, lse_in_units):
    """The same, for the LSE over UNIT, and a scale still to apply that is a power of two, so that it rounds nothing.

    Saturation takes the minimum's place, as exp(-UNIT) is 0.
    """
    operands = [scores, tl.cast(scale * (-1 / UNIT), tl.float32), lse_in_units]
    gap = tl.inline_asm_elementwise("fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, tl.float32, True, 1)
    return tl.exp2(gap * (-UNIT * LOG2_E))
