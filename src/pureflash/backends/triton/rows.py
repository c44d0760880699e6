"""The rows of a key head in decoding: a sequence's queries for that head, token by token."""

from typing import NamedTuple

import triton
import triton.language as tl

from .append_kernel import first_position, load_turned


class Rows(NamedTuple):
    numbers: tl.tensor
    tokens: tl.tensor
    heads: tl.tensor
    live: tl.tensor


@triton.jit
def lane_of(number, call, teams, height):
    """(key head, first row). A team has a lane of workers for each tile of rows of each key head."""
    return number % call.key_heads, number // call.key_heads % teams.row_tiles * height


@triton.jit
def stop_row_of(call, sequence, teams):
    return tl.minimum(teams.rows, call.heads // call.key_heads * sequence.len_q)


@triton.jit
def rows_of(call, key_head, first, stop, COUNT: tl.constexpr):
    group = call.heads // call.key_heads
    numbers = first + tl.arange(0, COUNT)
    return Rows(numbers, numbers // group, key_head * group + numbers % group, numbers < stop)


@triton.jit
def load_rows(call, rotary, sequence, rows, C: tl.constexpr):
    """The queries, turned."""
    positions, tokens = first_position(rotary, sequence) + rows.tokens * rotary.step, sequence.start_q + rows.tokens
    return load_turned(call.q, sequence.index, rows.heads, tokens, rows.live, rotary, positions, C.block_d)
