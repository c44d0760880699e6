"""A warpgroup's way through the key blocks of its part.

With three warpgroups each runs the plain algorithm, and the others fill the tensor cores during its softmax. Two are
too few for that, but have the registers to `overlap`: a block's softmax runs while the block before is added to the
output.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared import softmax
from ..shared.dropout import dropped_out, with_gain
from ..shared.scores import altered, capped
from . import fragments, mask_bits, products, ring, turns
from .forward_tasks import band_of, part_at, task_at
from .fragments import ROWS, as_rows


@gluon.jit
def pass_over(channels, use, blocks, group, C: gl.constexpr):
    """Lets key blocks go by that only other warpgroups see."""
    for _ in range(blocks):
        turns.take(group)
        turns.give(group, C)
        ring.wait_full(channels.k, use)
        ring.release(channels.k, use)
        ring.wait_full(channels.v, use)
        ring.release(channels.v, use)
        use += 1
    return use


@gluon.jit
def _start_scores(at, use, group, C: gl.constexpr):
    channels, step = at[:2]
    ring.wait_full(channels.k, use)
    turns.take(group)
    # Found anew each time. Given one for both loops, ptxas reuses in the second what only the first worked out.
    q = ring.matrix(channels.q, step * C.groups + group)
    return products.start_scores(q, ring.matrix(channels.k, use), C.dim)


@gluon.jit
def _weigh(scores, top, total, at, block, group, EDGE: gl.constexpr, C: gl.constexpr):
    """(the block's weights, the new top and total, the factor by which the sums shrink)."""
    channels, step, shape, how = at
    task, part, key = task_at(channels, step), part_at(channels, step, group), block * C.block_n
    rows, keys = fragments.positions(scores, part.row, key)
    if C.cap_last:
        scores = capped(scores, how, True)
    elif C.scale_first:
        scores = altered(scores, how, task, part.head, rows, keys, True)[0]
    visible = fragments.in_band(scores, band_of(task, shape), part.row, key) if EDGE else -1
    if shape.bits is not None:
        visible = mask_bits.load(shape.bits, task.index, part.head, scores, part.row, key) & visible
    if EDGE or shape.bits is not None:
        scores = fragments.masked(scores, visible, -float("inf"))
    MASKED: gl.constexpr = EDGE or shape.bits is not None or how.mask.ptr is not None
    if C.anchored and not MASKED:
        weights, shrink = softmax.against(scores, top, _scale(how, C)), gl.zeros_like(top) + 1.0
    else:
        weights, top, shrink = softmax.advance(scores, top, _scale(how, C), MASKED)
    total = total * as_rows(shrink, total)[:, None] + fragments.lane_sums(weights)
    return dropped_out(weights, how.dropout, task, part.head, rows, keys, True), top, total, shrink


@gluon.jit
def _scale(how, C: gl.constexpr):
    """What is left for the softmax to multiply by."""
    if C.cap_last:
        scale = how.softcap
    else:
        scale = gl.to_tensor(1.0) if C.scale_first else how.scale
    return scale


@gluon.jit
def _plain_step(state, at, use, block, group, EDGE: gl.constexpr, C: gl.constexpr):
    top, total, sums = state
    channels = at[0]
    scores = products.wait(_start_scores(at, use, group, C))
    turns.give(group, C)
    ring.release(channels.k, use)
    # A wait here, not before its use, also keeps ptxas from sinking the two lines above into the softmax.
    ring.wait_full(channels.v, use)
    weights, top, total, shrink = _weigh(scores, top, total, at, block, group, EDGE, C)
    # In two halves, so that the tensor cores start while the later exponentials still run.
    HALF: gl.constexpr = C.block_n // 2
    sums, v = products.scaled(sums, shrink), ring.matrix(channels.v, use)
    early, late = fragments.halves(weights)
    early = products.operand(early, v, sums)
    due = products.start_sums(early, v.slice(0, HALF), sums, C.dim_v)
    late = products.operand(late, v, sums)
    sums = products.wait_all(products.start_sums(late, v.slice(HALF, HALF), due, C.dim_v), (early, late))
    ring.release(channels.v, use)
    return top, total, sums


@gluon.jit
def _overlapped_step(state, at, use, block, group, EDGE: gl.constexpr, C: gl.constexpr):
    top, total, sums, earlier = state
    channels = at[0]
    scores_due = _start_scores(at, use, group, C)
    ring.wait_full(channels.v, use - 1)
    sums_due = products.start_sums(earlier, ring.matrix(channels.v, use - 1), sums, C.dim_v)
    turns.give(group, C)
    scores = products.wait(scores_due, len(sums))
    ring.release(channels.k, use)
    weights, top, total, shrink = _weigh(scores, top, total, at, block, group, EDGE, C)
    sums = products.wait_all(sums_due, (earlier,))
    ring.release(channels.v, use - 1)
    return top, total, products.scaled(sums, shrink), products.operand(weights, channels.v.boxes, sums)


@gluon.jit
def _steps(STEP: gl.constexpr, state, at, use, first, part, group, C: gl.constexpr):
    """Over the key blocks from `first` on. Even a branch round the mask would slow the clear ones by 2%."""
    # Masked blocks come before and after the clear ones. Two rounds of one loop keep it to one copy of their code.
    block = first
    while tl.condition(block < part.stop, disable_licm=True):
        for _ in tl.range(block, gl.where(block < part.clear_first, block, part.clear_stop), disable_licm=True):
            state = STEP(state, at, use + block - first, block, group, False, C)
            block += 1
        for _ in tl.range(block, gl.where(block < part.clear_first, part.clear_first, part.stop), disable_licm=True):
            state = STEP(state, at, use + block - first, block, group, True, C)
            block += 1
    return state


@gluon.jit
def _overlapped(top, total, sums, at, use, part, group, C: gl.constexpr):
    channels, step = at[:2]
    if part.first < part.stop:
        due = _start_scores(at, use, group, C)
        turns.give(group, C)
        scores = products.wait(due)
        ring.release(channels.k, use)
        if C.scale_first or C.anchored or (part.first < part.clear_first) | (part.first >= part.clear_stop):
            weights, top, total, _ = _weigh(scores, top, total, at, part.first, group, True, C)
        else:
            weights, top, total, _ = _weigh(scores, top, total, at, part.first, group, False, C)
        state = top, total, sums, products.operand(weights, channels.v.boxes, sums)
        top, total, sums, last = _steps(_overlapped_step, state, at, use + 1, part.first + 1, part, group, C)
        ring.release(channels.q, step * C.groups + group)
        use += part.stop - part.first - 1
        ring.wait_full(channels.v, use)
        sums = products.wait_all(products.start_sums(last, ring.matrix(channels.v, use), sums, C.dim_v), (last,))
        ring.release(channels.v, use)
    else:
        ring.release(channels.q, step * C.groups + group)
    return top, total, sums


@gluon.jit
def attend(channels, step, use, part, shape, how, group, C: gl.constexpr):
    """(out, lse)"""
    at, no_scores = (channels, step, shape, how), fragments.zeros(C.block_n)
    top = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, no_scores.type.layout))
    total, sums = fragments.lane_sums(no_scores), products.zeros(C.dim_v)
    if C.overlap:
        top, total, sums = _overlapped(top, total, sums, at, use, part, group, C)
    else:
        top, total, sums = _steps(_plain_step, (top, total, sums), at, use, part.first, part, group, C)
    total = gl.convert_layout(gl.sum(total, 1), top.type.layout)
    if C.anchored:
        total = gl.where(total < softmax.OVERFLOW, total, float("inf"))
    norm, lse = softmax.conclude(top, total, _scale(how, C), True)
    out = products.whole(products.scaled(sums, with_gain(norm, how.dropout)))
    return out, as_rows(lse, out)
