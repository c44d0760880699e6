"""Matrices of 64 rows as a warpgroup's tensor cores hold them. Nothing here moves a value between threads.

The bits of a row are (warp, register, lane), and those of a column (register, lane, register).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import not_left, not_right

ROWS = gl.constexpr(64)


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
def _chain(x, so_far):
    """Adds up groups of 8 columns one by one. From Triton 3.8 `gl.sum` is a tree, which holds more registers."""
    if x.shape[1] == 8:
        total = x if so_far is None else so_far + x
    else:
        left, right = halves(x)
        total = _chain(right, _chain(left, so_far))
    return total


@gluon.jit
def lane_sums(x):
    """(rows, 4): the row sums within each thread."""
    return gl.sum(_chain(x, None).reshape([ROWS, 4, 2]), 2)


@gluon.jit
def masked(x, band, first_row, first_column, FILL: gl.constexpr):
    rows, columns = first_row + row_numbers(x)[:, None], column_numbers(x)[None, :]
    # The bits of a column that do not come from the lane are constants, which take no registers.
    origin, offsets = first_column + (columns & 6), columns & ~6
    x = gl.where(not_right(band, rows, origin, offsets), x, FILL)
    return gl.where(not_left(band, rows, origin, offsets), x, FILL)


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
