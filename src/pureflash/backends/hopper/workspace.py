"""What programs tell each other: tickets for tiles, and the state of a tile that another program ends.

A workspace is allocated for each call, so that streams and CUDA graphs share nothing, and no fill is launched for it.
Instead a word counts as set only when it holds a random 62-bit `mark` (a counter: the mark plus its count), and its
last user zeroes it. So what other tensors or earlier calls left there is never taken for one.
"""

import secrets
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared import softmax
from ..shared.compat import barrier
from ..shared.launch import Bytes, Wide
from .fragments import as_rows, by_thread, from_threads, thread_cells

MARK = Wide(2**62 + secrets.randbits(61))
COUNTER_BYTES = gl.constexpr(128)
# A warpgroup's record: the flag, the LSEs of its 64 rows, then their output.
LSE_AT, OUT_AT = gl.constexpr(128), gl.constexpr(384)


class Workspace(NamedTuple):
    ptr: Bytes  # 0 when the call needs none
    mark: Wide = MARK


def size(records: int, dim_v: int) -> int:
    return COUNTER_BYTES.value + records * (OUT_AT.value + 64 * dim_v * 4)


@gluon.jit
def take_ticket(workspace, count, first):
    """The next of the numbers [0, count), all of which must be taken. `first` is true for a program's first."""
    counter = workspace.ptr.to(gl.pointer_type(gl.int64))
    if first:  # starts the counter unless another program has
        found = gl.atomic_add(counter, 0, sem="relaxed")
        if (found < workspace.mark) | (found >= workspace.mark + count):
            gl.atomic_cas(counter, found, workspace.mark, sem="relaxed")
    ticket = (gl.atomic_add(counter, 1, sem="relaxed") - workspace.mark).to(gl.int32)
    if ticket == count - 1:
        gl.store(counter, 0)
    return ticket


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
