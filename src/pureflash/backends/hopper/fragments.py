"""Matrices of 64 rows as a warpgroup's tensor cores hold them. Nothing here moves a value between threads.

The bits of a row are (warp, register, lane), and those of a column (register, lane, register).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.band import leftmost, rightmost

ROWS = gl.constexpr(64)
BY_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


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
def positions(matrix, first_row, first_column):
    """(rows, columns), which broadcast to its shape."""
    return first_row + row_numbers(matrix)[:, None], first_column + column_numbers(matrix)[None, :]


@gluon.jit
def as_rows(x, matrix):
    """`x` (rows,), with each value in the threads that hold that row of `matrix`."""
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@gluon.jit
def as_operand(x, DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    """`x` as the left side of a product that has COLUMNS."""
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def halves(x):
    return x.reshape([ROWS, 2, x.shape[1] // 2]).permute(0, 2, 1).split()


@gluon.jit
def joined(left, right):
    x = gl.join(left, gl.convert_layout(right, left.type.layout, assert_trivial=True))
    x = x.permute(0, 2, 1).reshape([ROWS, 2 * left.shape[1]])
    return gl.convert_layout(x, zeros(x.shape[1]).type.layout, assert_trivial=True)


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
def _bits_before(column):
    """A thread has the columns 0, 1, 8, 9, 16 and so on from its first. One bit for each of them before `column`."""
    column = gl.maximum(column, 0)
    count = 2 * (column >> 3) + gl.minimum(column & 7, 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, is_pure=True, pack=1)


@gluon.jit
def in_band(x, band, first_row, first_column):
    """For `masked`: the visible columns of each element's row in its thread, as the bits of a word."""
    rows = first_row + row_numbers(x)[:, None]
    origin = first_column + (column_numbers(x)[None, :] & 6)  # these bits come from the lane; the others are constants
    beyond = gl.minimum(rightmost(band, rows) + 1, band.columns)
    return _bits_before(beyond - origin) & ~_bits_before(leftmost(band, rows) - origin)


@gluon.jit
def masked(x, visible, FILL: gl.constexpr):
    """With bits, an element costs two instructions in place of four."""
    columns = column_numbers(x)[None, :]
    bits, fill = 1 << ((columns >> 3) * 2 + (columns & 1)), gl.zeros_like(x) + FILL
    # As `gl.where`, LLVM packs the conditions into vectors and unpacks them again.
    PTX: gl.constexpr = "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, $4, p; }"
    return gl.inline_asm_elementwise(PTX, "=f,f,r,r,f", [x, visible, bits, fill], gl.float32, is_pure=True, pack=1)


@gluon.jit
def thread_cells(base, COUNT: gl.constexpr):
    """Pointers in which each thread has four adjacent floats of every 512."""
    return gl.multiple_of(base, 16) + gl.arange(0, COUNT, BY_THREAD)


@gluon.jit
def by_thread(x):
    """`x` flattened for `thread_cells`."""
    x = x.reshape([4, 2, 8, x.shape[1] // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([x.numel])
    return gl.convert_layout(x, BY_THREAD, assert_trivial=True)


@gluon.jit
def from_threads(x, like):
    x = x.reshape([like.shape[1] // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape(like.shape)
    return gl.convert_layout(x, like.type.layout, assert_trivial=True)
