"""Everything that kernels must do differently under different Triton releases, from 3.4 to 3.9."""

import triton
import triton.language as tl

from ..devices import triton_release

RELEASE = triton_release()
CAN_STOP_HOISTING = tl.constexpr(RELEASE >= (3, 5))  # by `disable_licm`


@triton.jit
def wait_for_earlier_kernels():
    """With `launch_pdl`, this kernel is set up while the one before it still runs, and so may the next be.

    Triton has builtins for these instructions, but 3.4's cannot be called.
    """
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1
    )


if RELEASE >= (3, 6):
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
        """The same shared memory, cut into other boxes of flat rows."""
        if _HAS_REINTERPRET:
            view = memory.reinterpret(memory.dtype, [COUNT, 1, 1, ROWS, 1, COLUMNS], memory.layout)
        else:
            view = memory._reinterpret(memory.dtype, [COUNT, 1, 1, ROWS, 1, COLUMNS], memory.layout)
        return view
