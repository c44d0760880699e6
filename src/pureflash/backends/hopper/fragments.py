"""Matrices of 64 rows as a warpgroup's tensor cores hold them. Nothing here moves a value between threads.

The bits of a row are (warp, register, lane), and those of a column (register, lane, register).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import not_left, not_right

ROWS = gl.constexpr(64)
_LANES = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@gluon.jit
def row_numbers(matrix):
    return gl.arange(0, ROWS, gl.SliceLayout(1, matrix.type.layout))


@gluon.jit
def column_numbers(matrix):
    return gl.arange(0, matrix.shape[1], gl.SliceLayout(0, matrix.type.layout))


@gluon.jit
def as_rows(x, matrix):
    """`x` (rows,), with each value in the threads that hold that row of `matrix`."""
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@gluon.jit
def as_operand(x, DTYPE: gl.constexpr, PRODUCT: gl.constexpr):
    """`x` as the left side of a product in the layout PRODUCT."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def halves(x):
    return x.reshape([ROWS, 2, x.shape[1] // 2]).permute(0, 2, 1).split()


@gluon.jit
def lanes(VALUE: gl.constexpr):
    """(rows, 4): a value for each of the four threads that share a row."""
    return gl.full([ROWS, 4], VALUE, gl.float32, _LANES)


@gluon.jit
def _chain(x, so_far, MAXIMUM: gl.constexpr):
    """One value after another. From Triton 3.8 a reduction is a tree, whose branches take registers that we lack."""
    if x.shape[1] == 8:
        for_even, for_odd = x.reshape([ROWS, 4, 2]).split()
        even, odd = (
            gl.convert_layout(for_even, _LANES, assert_trivial=True),
            gl.convert_layout(for_odd, _LANES, assert_trivial=True),
        )
        result = gl.maximum(gl.maximum(so_far, even), odd) if MAXIMUM else so_far + even + odd
    else:
        left, right = halves(x)
        result = _chain(right, _chain(left, so_far, MAXIMUM), MAXIMUM)
    return result


@gluon.jit
def lane_sums(x, so_far):
    return _chain(x, so_far, False)


@gluon.jit
def lane_maxima(x):
    return _chain(x, lanes(-float("inf")), True)


@gluon.jit
def masked(x, band, first_row, first_column, left_too, FILL: gl.constexpr):
    rows, columns = first_row + row_numbers(x)[:, None], column_numbers(x)[None, :]
    # The bits of a column that do not come from the lane are constants, which take no registers.
    origin, offsets = first_column + (columns & 6), columns & ~6
    x = gl.where(not_right(band, rows, origin, offsets), x, FILL)
    if left_too:
        x = gl.where(not_left(band, rows, origin, offsets), x, FILL)
    return x


@gluon.jit
def thread_cells(base, COUNT: gl.constexpr):
    """Pointers in which each thread has four adjacent floats of every 512."""
    return gl.multiple_of(base, 16) + gl.arange(0, COUNT, gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def by_thread(x):
    """`x` flattened for `thread_cells`."""
    x = x.reshape([4, 2, 8, x.shape[1] // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([x.numel])
    return gl.convert_layout(x, gl.BlockedLayout([4], [32], [4], [0]), assert_trivial=True)


@gluon.jit
def from_threads(x, like):
    x = x.reshape([like.shape[1] // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape(like.shape)
    return gl.convert_layout(x, like.type.layout, assert_trivial=True)
