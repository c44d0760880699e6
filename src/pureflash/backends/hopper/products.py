"""Tensor-core products over head sizes that need not be powers of two.

Shared memory holds the next power of two. The tensor cores get one or two pieces of it, such as 64 + 32 channels for a
WIDTH of 96, and a sum over those channels is a tuple with a matrix for each piece.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from . import fragments

WIDTHS = (64, 96, 128, 192, 256)


def width(dim: int) -> int:
    return next(each for each in WIDTHS if each >= dim)


@gluon.jit
def pieces(matrix, WIDTH: gl.constexpr):
    if WIDTH % 3 == 0:
        parts = matrix.slice(0, WIDTH // 3 * 2, 1), matrix.slice(WIDTH // 3 * 2, WIDTH // 3, 1)
    else:
        parts = (matrix if matrix.shape[1] == WIDTH else matrix.slice(0, WIDTH, 1),)  # type: ignore[assignment]
    return parts


@gluon.jit
def zeros(WIDTH: gl.constexpr):
    if WIDTH % 3 == 0:
        sums = fragments.zeros(WIDTH // 3 * 2), fragments.zeros(WIDTH // 3)
    else:
        sums = (fragments.zeros(WIDTH),)  # type: ignore[assignment]
    return sums


@gluon.jit
def start(a, b):
    return warpgroup_mma(a, b, fragments.zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def start_scores(rows, columns, WIDTH: gl.constexpr):
    """rows @ columns.T"""
    rows, columns = pieces(rows, WIDTH), pieces(columns, WIDTH)
    due = start(rows[0], columns[0].permute((1, 0)))
    if len(rows) == 2:
        due = warpgroup_mma(rows[1], columns[1].permute((1, 0)), due, is_async=True)
    return due


@gluon.jit
def operand(weights, values, sums):
    return fragments.as_operand(weights, values.dtype, sums[0].shape[1])


@gluon.jit
def start_sums(weights, values, sums, WIDTH: gl.constexpr):
    """sums + weights @ values, for `weights` from `operand`."""
    values, due = pieces(values, WIDTH), ()
    for i in gl.static_range(len(sums)):
        left = fragments.as_operand(weights, weights.dtype, values[i].shape[1])
        due = due + (warpgroup_mma(left, values[i], sums[i], is_async=True),)  # type: ignore[assignment]
    return due


@gluon.jit
def wait(due, LATER: gl.constexpr = 0):
    """The result of a product, after which LATER more were started. Each piece counts as one."""
    return warpgroup_mma_wait(LATER, deps=[due])


@gluon.jit
def wait_all(due, operands):
    """The tuple of results. `operands` are the registers that the tensor cores read until then."""
    return warpgroup_mma_wait(0, deps=due + operands)[: len(due)]


@gluon.jit
def scaled(sums, factors):
    """Each row by its factor."""
    result = ()
    for i in gl.static_range(len(sums)):
        result = result + (sums[i] * fragments.as_rows(factors, sums[i])[:, None],)  # type: ignore[assignment]
    return result


@gluon.jit
def whole(sums):
    """One matrix, with zeros up to the power of two."""
    if len(sums) == 2:
        matrix = fragments.joined(sums[0], fragments.joined(sums[1], gl.zeros_like(sums[1])))
    else:
        matrix = sums[0]
    return matrix
