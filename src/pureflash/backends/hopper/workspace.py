"""What programs tell each other: tickets for tiles, and the state of a tile that another program ends."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared import softmax, tickets
from ..shared.compat import barrier
from .fragments import as_rows, by_thread, from_threads, thread_cells

COUNTER_BYTES = gl.constexpr(128)
# A warpgroup's record: the flag, the LSEs of its 64 rows, then their output.
LSE_AT, OUT_AT = gl.constexpr(128), gl.constexpr(384)


def size(records: int, dim_v: int) -> int:
    return COUNTER_BYTES.value + records * (OUT_AT.value + 64 * dim_v * 4)


@gluon.jit
def take_ticket(workspace, count, first):
    """`first` is true for a program's first."""
    counter = workspace.ptr.to(gl.pointer_type(gl.int64))
    if first:
        tickets.open_counter(counter, gl.atomic_add(counter, 0, sem="relaxed"), workspace.mark, count)
    return tickets.take(counter, workspace.mark, count, "relaxed")


@gluon.jit
def _record(workspace, index, out, lse):
    """(the flag, the cells of `out`, those of `lse`)."""
    start = workspace.ptr + COUNTER_BYTES + index * (OUT_AT + out.numel * 4)
    lse_cells = (start + LSE_AT).to(gl.pointer_type(gl.float32)) + gl.arange(0, lse.shape[0], lse.type.layout)
    out_cells = thread_cells((start + OUT_AT).to(gl.pointer_type(gl.float32)), out.numel)
    return start.to(gl.pointer_type(gl.int64)), out_cells, lse_cells


@gluon.jit
def leave(workspace, index, out, lse):
    flag, out_cells, lse_cells = _record(workspace, index, out, lse)
    gl.store(out_cells, by_thread(out))
    gl.store(lse_cells, lse)
    barrier()  # one thread sets the flag for all four warps
    gl.atomic_xchg(flag, workspace.mark, sem="release")


@gluon.jit
def merge(workspace, index, out, lse):
    """Waits for `leave` on the same record, and returns (out, lse) over its keys too."""
    flag, out_cells, lse_cells = _record(workspace, index, out, lse)
    while (
        gl.inline_asm_elementwise("ld.acquire.gpu.b64 $0, [$1];", "=l,l,~{memory}", [flag], gl.int64, False, 1)
        != workspace.mark
    ):
        pass
    barrier()
    gl.store(flag, 0)
    other = from_threads(gl.load(out_cells, cache_modifier=".cg"), out)
    mine, theirs, lse = softmax.two_shares(lse, gl.load(lse_cells, cache_modifier=".cg"))
    return out * as_rows(mine, out)[:, None] + other * as_rows(theirs, out)[:, None], lse
