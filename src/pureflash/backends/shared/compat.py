"""Gluon's names that differ between Triton 3.6 and 3.9."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# 3.9 keeps the old names of the copies, but they raise, so the new ones are tried first.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_HAS_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def as_boxes(memory, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """The same shared memory, cut into other boxes."""
    if _HAS_REINTERPRET:
        view = memory.reinterpret(memory.dtype, [COUNT, 1, ROWS, 1, COLUMNS], memory.layout)
    else:
        view = memory._reinterpret(memory.dtype, [COUNT, 1, ROWS, 1, COLUMNS], memory.layout)
    return view
