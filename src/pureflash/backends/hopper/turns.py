"""Warpgroups take turns to start a key block.

Left alone they fall into step, and then all wait for the tensor cores or all leave them idle: a tenth slower.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIRST_BARRIER = gl.constexpr(8)  # Triton uses the low numbers


@gluon.jit
def _meet(INSTRUCTION: gl.constexpr, group):
    gl.inline_asm_elementwise(INSTRUCTION + " $1, 256;", "=r,r", [FIRST_BARRIER + group], gl.int32, False, 1)


@gluon.jit
def take(group):
    _meet("bar.sync", group)


@gluon.jit
def give(group, C: gl.constexpr):
    """To the next warpgroup. The last one gives once before all else, and the first takes once after."""
    _meet("bar.arrive", gl.where(group + 1 == C.groups, 0, group + 1))
