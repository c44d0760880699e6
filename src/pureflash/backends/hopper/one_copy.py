"""Lets several warpgroups run one copy of the code.

Gluon gives each warpgroup its own. Three copies overflow the instruction cache, which slows short tiles, and they take
longer to compile. So a kernel has the consumer once, as its first partition, and `stand_in` for the other warpgroups.
`rewrite` then edits the PTX to send those into the first partition too, numbered as its own threads are.

Such code must not use Triton's scratch memory: no scalar atomic with a result, no reduction or new layout across warps.
"""

import re
from collections.abc import Callable

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..devices import triton_release

FIRST_BARRIER = 12  # Triton has those below 8, and `turns` the next
# The reduction makes ptxas keep it in a uniform register.
_GROUP = gl.constexpr("mov.b32 $0, %tid.x; shr.u32 $0, $0, 7; redux.sync.max.u32 $0, $0, -1;")


@gluon.jit
def stand_in():
    """Only makes Triton launch a warpgroup, which it numbers before the smaller partitions."""


@gluon.jit
def group():
    return gl.inline_asm_elementwise(_GROUP, "=r", [], gl.int32, is_pure=False, pack=1)


def rewrite(ptx: str, groups: int, registers: int, other_registers: int) -> str:
    """`registers` is for each of the first `groups` warpgroups, and `other_registers` for the last."""

    def budget(match: re.Match[str]) -> str:
        """Every way through the first partition starts with one of these."""
        if int(match[1]) < registers:
            return f"setmaxnreg.dec.sync.aligned.u32 {other_registers};"
        own_barrier = f"{_GROUP.value.replace('$0', 'own')} add.u32 own, own, {FIRST_BARRIER};"
        return f"setmaxnreg.inc.sync.aligned.u32 {registers}; {own_barrier}"

    edits: dict[str, str | Callable[[re.Match[str]], str]] = {
        **_entry(groups),
        r"(\.maxnreg \d+\s+\{)": r"\1 .reg .b32 own;",
        r"\bbar\.sync\s+0, 128;": "bar.sync own, 128;",
        r"setmaxnreg\.\w+\.sync\.aligned\.u32\s+(\d+);": budget,
    }
    # Before 3.9 the warps meet after nearly every mbarrier that one thread initialises, which delays a call by 0.6 µs.
    ptx = re.sub(r"(mbarrier\.init[^;]*;[^;]*?)bar\.sync\s+0, 128;", r"\1", ptx)
    for pattern, replacement in edits.items():
        ptx, count = re.subn(pattern, replacement, ptx)
        if not count:
            raise RuntimeError(f"its PTX has nothing like {pattern}")
    return ptx


def _entry(groups: int) -> dict[str, str]:
    """The edit that sends `groups` warpgroups into the first partition.

    From 3.7, Triton leaves a scalar store to the program's warp 0, so each warpgroup's warps must count from 0.
    """
    release = triton_release()
    if release >= (3, 9):
        wrap = rf"{{ .reg .pred wraps; setp.lt.u32 wraps, \1, {128 * groups}; @wraps and.b32 \1, \1, 127; }}"
        return {r"mov\.u32\s+(%r\d+), %tid\.x;": rf"\g<0> {wrap}"}
    # Under 3.8 a wrapped thread number would make ptxas spill, so here the branch is widened and the warp's is wrapped.
    branch = r"(shfl\.sync\.idx\.b32\s+(%r\d+), (%r\d+), [^;]*;\s+setp\.lt\.u32\s+(%p\d+), \2,) 4;"
    return {branch: rf"\1 {4 * groups};" + (r" @\4 and.b32 \3, \3, 3;" if release >= (3, 7) else "")}
