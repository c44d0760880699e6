"""Warpgroups take turns to start a key block.

Left alone they fall into step, and then all wait for the tensor cores or all leave them idle: a tenth slower.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIRST_BARRIER = gl.constexpr(8)  # Triton uses the low numbers


@gluon.jit
def _meet(INSTRUCTION: gl.constexpr, GROUP: gl.constexpr):
    gl.inline_asm_elementwise(
        INSTRUCTION + " $1, 256;", "=r,r", [gl.to_tensor(FIRST_BARRIER + GROUP)], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def take(GROUP: gl.constexpr):
    _meet("bar.sync", GROUP)


@gluon.jit
def give(GROUP: gl.constexpr, GROUPS: gl.constexpr):
    """To the next warpgroup. The last one gives once before all else, and the first takes once after."""
    _meet("bar.arrive", (GROUP + 1) % GROUPS)
