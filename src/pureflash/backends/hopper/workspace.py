"""What the forward's programs tell each other: tickets for tiles, and the state of a tile that is handed over."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared import tickets
from ..shared.compat import barrier

COUNTER_BYTES = gl.constexpr(128)
# A warpgroup's record: the flag, each thread's two totals and two tops, then the accumulator.
SUMS_AT, ACC_AT = gl.constexpr(128), gl.constexpr(128 + 128 * 16)


def size(records: int, dim_v: int) -> int:
    return COUNTER_BYTES.value + records * (ACC_AT.value + 64 * dim_v * 4)


@gluon.jit
def take_ticket(workspace, count, first):
    """`first` is true for a program's first."""
    counter = workspace.address.to(gl.pointer_type(gl.int64))
    if first:
        tickets.open_counter(counter, gl.atomic_add(counter, 0, sem="relaxed"), workspace.mark, count)
    return tickets.take(counter, workspace.mark, count, "relaxed")


@gluon.jit
def _record(workspace, index, acc):
    return workspace.address + COUNTER_BYTES + index * (ACC_AT + acc.numel * 4)


@gluon.jit
def _cells(address, COUNT: gl.constexpr):
    """Each thread has four adjacent floats of every 512."""
    base = gl.multiple_of(address.to(gl.pointer_type(gl.float32)), 16)
    return base + gl.arange(0, COUNT, gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _store(address, x):
    """Stores (64, n) in the tensor cores' layout, in the order that moves nothing between threads."""
    cells = _cells(address, x.numel)
    # Rows are (warp, register, lane) and columns (register, lane, register).
    x = x.reshape([4, 2, 8, x.shape[1] // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([x.numel])
    gl.store(cells, gl.convert_layout(x, cells.type.layout, assert_trivial=True))


@gluon.jit
def _load(address, like):
    x = gl.load(_cells(address, like.numel), cache_modifier=".cg")
    x = x.reshape([like.shape[1] // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape(like.shape)
    return gl.convert_layout(x, like.type.layout, assert_trivial=True)


@gluon.jit
def _sums(top, total):
    top = gl.convert_layout(top, gl.SliceLayout(1, total.type.layout), assert_trivial=True)
    return gl.join(total, gl.broadcast(top[:, None], total)[0]).reshape([64, 8])


@gluon.jit
def suspend(workspace, index, top, total, acc):
    record = _record(workspace, index, acc)
    _store(record + SUMS_AT, _sums(top, total))
    _store(record + ACC_AT, acc)
    barrier()  # one thread sets the flag for all four warps
    gl.atomic_xchg(record.to(gl.pointer_type(gl.int64)), workspace.mark, sem="release")


@gluon.jit
def resume(workspace, index, top, total, acc):
    """Waits for `suspend` on the same record, and returns what it stored."""
    record = _record(workspace, index, acc)
    flag = record.to(gl.pointer_type(gl.int64))
    while gl.atomic_cas(flag, workspace.mark, workspace.mark * 0, sem="acquire") != workspace.mark:
        pass
    totals, tops = _load(record + SUMS_AT, _sums(top, total)).reshape([64, 4, 2]).split()
    return (
        gl.convert_layout(gl.max(tops, 1), top.type.layout, assert_trivial=True),
        gl.convert_layout(totals, total.type.layout, assert_trivial=True),
        _load(record + ACC_AT, acc),
    )
