"""Everything that kernels must do differently under different Triton releases, from 3.4 to 3.9."""

from typing import Any

import triton
import triton.language as tl

from ..devices import triton_release

RELEASE = triton_release()
CAN_STOP_HOISTING = tl.constexpr(RELEASE >= (3, 5))  # by `disable_licm`
CAN_SPLIT_FLOAT32 = RELEASE >= (3, 6)  # for a product, into three bfloat16 numbers
# The option with which each release's ptxas fits three warpgroups in their registers.
FRUGAL = f"--register-usage-level={5 if RELEASE == (3, 8) else 3}"


@triton.jit
def wait_for_earlier_kernels():
    """With `launch_pdl`, this kernel is set up while the one before it still runs, and so may the next be.

    Triton has builtins for these instructions, but 3.4's cannot be called.
    """
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1
    )


if RELEASE >= (3, 6):
    from triton._C.libtriton import ir
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import tma

    def _tma_add(desc: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
        """Before 3.8 only the compiler has it."""
        coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        _semantic.builder.create_async_tma_reduce(
            ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coordinates, source.handle
        )

    # 3.9 keeps the old names of the copies, but they raise, so the new ones are tried first.
    tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
    tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
    tma_add = getattr(tma, "async_atomic_add", None) or gl._core.builtin(_tma_add)
    barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    _HAS_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))

    @gluon.jit
    def viewed(memory, SHAPE: gl.constexpr, like):
        """The same shared memory, cut into other boxes with the type and layout of `like`."""
        if _HAS_REINTERPRET:
            view = memory.reinterpret(like.dtype, SHAPE, like.layout)
        else:
            view = memory._reinterpret(like.dtype, SHAPE, like.layout)
        return view
