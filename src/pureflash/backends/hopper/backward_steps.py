"""A warpgroup's work on one block of queries, in each of the backward kernel's roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared import softmax
from ..shared.dropout import dropped_out
from ..shared.scores import altered
from . import backward_sums, fragments, mask_bits, products, ring
from .backward_tasks import key_band, nth_step, own_key, place_of, task_at, uses
from .fragments import ROWS


@gluon.jit
def _own_rows(channel, use, GROUP: gl.constexpr):
    matrix = ring.matrix(channel, use)
    return matrix if matrix.shape[0] == ROWS else matrix.slice(GROUP * ROWS, ROWS)


@gluon.jit
def _term(channels, use, NUMBER: gl.constexpr, C: gl.constexpr):
    """The queries' LSEs, or their deltas."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, fragments.zeros(C.block_m).type.layout)
    return ring.box(channels.terms, use).slice(NUMBER * C.block_m, C.block_m).load(LAYOUT)[None, :]


@gluon.jit
def resident_terms(rows, task, key, shape, C: gl.constexpr):
    """When flipped, the queries are the rows."""
    numbers = fragments.row_numbers(fragments.zeros(C.block_m))[:, None]
    cells = rows.terms_ptr + place_of(key // ROWS, task.key_head, task, shape) * 2 * ROWS + numbers
    return gl.load(cells, key + numbers < task.len_k, 0.0), gl.load(cells + ROWS, key + numbers < task.len_k, 0.0)


@gluon.jit
def _position(at, n, GROUP: gl.constexpr, C: gl.constexpr):
    """(the task, the head, the first key, the first query). Read again at each use, they take no registers between."""
    channels, _, step, shape, _ = at
    task = task_at(channels, step)
    block, head = nth_step(n, task, shape)
    return task, head, own_key(task, GROUP, C), block * C.block_m


@gluon.jit
def _in_band(at, n, GROUP: gl.constexpr, C: gl.constexpr):
    task, _, key, row = _position(at, n, GROUP, C)
    return fragments.in_band(fragments.zeros(C.block_m), key_band(task), key, row)


@gluon.jit
def _visible(at, n, edge, GROUP: gl.constexpr, C: gl.constexpr):
    """For `_weights`. It is found before the products take the registers."""
    return _in_band(at, n, GROUP, C) if edge else fragments.zeros(C.block_m).to(gl.int32) - 1


@gluon.jit
def _weights(scores, lse, visible, edge, at, n, GROUP: gl.constexpr, C: gl.constexpr):
    """(the probabilities, those times the softcap's derivative)."""
    task, head, key, row = _position(at, n, GROUP, C)
    if C.scale_first:
        keys, queries = fragments.positions(scores, key, row)
        scores, derivative = altered(scores, at[4], task, head, queries, keys, True)
        weights = softmax.recomputed_by_ptx(scores, 1.0, lse)
    else:
        weights, derivative = softmax.recomputed_by_ptx(scores, at[4].scale, lse), 1.0
    if at[3].bits is not None:
        visible &= mask_bits.load(at[3].bits, task.index, head, weights, key, row)
    # In `whole` a branch here makes ptxas spill, which costs more than masking every block. Dropout spills anyway.
    if at[3].bits is not None or (not (C.apart or C.flipped) and at[4].dropout.rng_state_ptr is None) or edge:
        weights = fragments.masked(weights, visible, 0.0)
    return weights, weights * derivative


@gluon.jit
def _dropout_gains(like, at, n, GROUP: gl.constexpr, C: gl.constexpr):
    task, head, key, row = _position(at, n, GROUP, C)
    keys, queries = fragments.positions(like, key, row)
    return dropped_out(gl.zeros_like(like) + at[4].dropout.gain, at[4].dropout, task, head, queries, keys, True)


@gluon.jit
def start_dq(at, use, GROUP: gl.constexpr, C: gl.constexpr):
    """This warpgroup's half of a block's dq: some of the channels, or half the rows."""
    channels, between, step, _, _ = at
    ring.wait_full(between, use)  # so the other warpgroup has read the next step's slot too
    dscores, k = ring.matrix(between, use), ring.matrix(channels.k, step)
    if C.block_m == ROWS:
        due = products.start(dscores.permute((1, 0)), k.slice(GROUP * 64, C.dim - 64 if GROUP else 64, 1))
    else:
        due = products.start(dscores.slice(GROUP * ROWS, ROWS, 1).permute((1, 0)), k)
    return due


@gluon.jit
def whole(dk, dv, at, slots, use, n, edge, earlier, GROUP: gl.constexpr, C: gl.constexpr):
    """`earlier` is for `hand_over`, about the step before."""
    channels, between, step, _, how = at
    q_use = uses(use, step, C)[0]
    q, dout = ring.matrix(channels.q, q_use), ring.matrix(channels.dout, q_use)
    visible = _visible(at, n, edge, GROUP, C)
    ring.wait_full(channels.q, q_use)
    if C.block_m == ROWS:  # the tensor cores make a load slow, but more terms than these have no registers to wait in
        lse = _term(channels, q_use, 0, C)
    scores_due = products.start_scores(_own_rows(channels.k, step, GROUP), q, C.dim)
    dweights_due = products.start_scores(_own_rows(channels.v, step, GROUP), dout, C.dim_v)
    scores = products.wait(scores_due, len(dv))
    if C.block_m > ROWS:
        lse = _term(channels, q_use, 0, C)
    weights, slopes = _weights(scores, lse, visible, edge, at, n, GROUP, C)
    if C.block_m == ROWS:
        delta = _term(channels, q_use, 1, C)
    dweights = products.wait(dweights_due)
    if how.dropout.rng_state_ptr is not None:
        gains = _dropout_gains(weights, at, n, GROUP, C)
    if C.block_m > ROWS:
        delta = _term(channels, q_use, 1, C)
    if how.dropout.rng_state_ptr is None:
        dweights -= delta
    else:
        weights, dweights = weights * gains, gl.fma(dweights, gains, -delta)
    dscores = (slopes * dweights).to(q.dtype)

    narrow_dscores, narrow_weights = products.operand(dscores, q, dk), products.operand(weights, dout, dv)
    dv_due = products.start_sums(narrow_weights, dout, dv, C.dim_v)
    dq_due = start_dq(at, use - 1, GROUP, C)  # even in the first step, as ptxas serialises the products round a branch
    dk_due = products.start_sums(narrow_dscores, q, dk, C.dim)
    _own_rows(between, use, GROUP).store(dscores)
    backward_sums.hand_over(products.wait(dq_due, len(dk)), slots, use - 1, earlier, how.scale, GROUP)
    ring.arrive(between, use)
    dk, dv = products.wait_all(dk_due, (narrow_dscores,)), products.wait_all(dv_due, (narrow_weights,))
    ring.release(channels.q, q_use)
    return dk, dv


@gluon.jit
def _add(sums, weights, channel, use, WIDTH: gl.constexpr):
    """Ends a step."""
    values = ring.matrix(channel, use)
    weights = products.operand(weights, values, sums)
    sums = products.wait_all(products.start_sums(weights, values, sums, WIDTH), (weights,))
    ring.release(channel, use)
    return sums


@gluon.jit
def for_dv(dv, at, use, n, edge, C: gl.constexpr):
    channels, between, step, _, _ = at
    q_use, visible = uses(use, step, C)[0], _visible(at, n, edge, 0, C)
    ring.wait_full(channels.q, q_use)
    lse = _term(channels, q_use, 0, C)
    scores = products.wait(products.start_scores(ring.matrix(channels.k, step), ring.matrix(channels.q, q_use), C.dim))
    weights, slopes = _weights(scores, lse, visible, edge, at, n, 0, C)
    ring.wait_empty(between, use)
    ring.box(between, use).store(fragments.by_thread(slopes))
    ring.arrive(between, use)
    return _add(dv, weights, channels.dout, q_use, C.dim_v)


@gluon.jit
def for_dk(dk, at, use, C: gl.constexpr):
    channels, between, step, _, _ = at
    q_use = uses(use, step, C)[0]
    ring.wait_full(channels.q, q_use)
    delta = _term(channels, q_use, 1, C)
    due = products.start_scores(ring.matrix(channels.v, step), ring.matrix(channels.dout, q_use), C.dim_v)
    dweights = products.wait(due)
    ring.wait_full(between, use)
    slopes = fragments.from_threads(ring.box(between, use).load(fragments.BY_THREAD), dweights)
    ring.release(between, use)
    return _add(dk, slopes * (dweights - delta), channels.q, q_use, C.dim)


@gluon.jit
def flipped(dk, terms, at, use, n, edge, GROUP: gl.constexpr, C: gl.constexpr):
    channels, _, step, _, _ = at
    q_use, lse, delta = uses(use, step, C)[0], terms[0], terms[1]
    visible = _visible(at, n, edge, GROUP, C)
    ring.wait_full(channels.dout, use)  # first, to give its one slot the most time to fill again
    dweights_due = products.start_scores(_own_rows(channels.v, step, GROUP), ring.matrix(channels.dout, use), C.dim_v)
    ring.wait_full(channels.q, q_use)
    scores_due = products.start_scores(_own_rows(channels.k, step, GROUP), ring.matrix(channels.q, q_use), C.dim)
    dweights = products.wait(dweights_due, len(dk))
    ring.release(channels.dout, use)
    slopes = _weights(products.wait(scores_due), lse, visible, edge, at, n, GROUP, C)[1]
    return _add(dk, slopes * (dweights - delta), channels.q, q_use, C.dim)
