"""Counters in memory that was never cleared.

A kernel's workspace is allocated for each call, so that streams and CUDA graphs share nothing, and no fill is launched
for it. Instead a word counts as set only when it holds a random 62-bit `mark` (a counter: the mark plus its count),
and its last user zeroes it. So what other tensors or earlier calls left there is never taken for one.
"""

import secrets
from typing import NamedTuple

import triton
import triton.language as tl

from .launch import Aligned, Bytes, Wide

MARK = Wide(2**62 + secrets.randbits(61))


class Workspace(NamedTuple):
    ptr: Bytes | Aligned  # 0 when the call needs none
    mark: Wide = MARK


@triton.jit
def open_counter(counter, found, mark, tickets):
    """Starts the counter unless another program has. `found` is what this program read from it."""
    if (found < mark) | (found >= mark + tickets):
        tl.atomic_cas(counter, found, mark, sem="relaxed")


@triton.jit
def take(counter, mark, tickets, ORDER: tl.constexpr):
    """The next of the numbers [0, tickets), all of which must be taken."""
    ticket = (tl.atomic_add(counter, 1, sem=ORDER) - mark).to(tl.int32)
    if ticket == tickets - 1:
        tl.store(counter, 0)
    return ticket
