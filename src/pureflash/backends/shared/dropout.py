"""Dropout's mask: a hash of the seeds and the position, whatever the tiles. torch/scores.py makes the same one."""

import triton
import triton.language as tl


@triton.jit
def _scramble(x):
    """Two rounds of shift, xor and multiply, with MurmurHash3's constants. The high bits are well mixed."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * -0x7A143595
    return (x ^ ((x >> 13) & 0x7FFFF)) * -0x3D4D51CB


@triton.jit
def kept(rng_state_ptr, head, rows, keys, threshold):
    """Whether the weights of `rows` and `keys`, which broadcast, survive. `head` counts through the whole batch."""
    row_seed, key_seed = tl.load(rng_state_ptr).to(tl.int32), tl.load(rng_state_ptr + 1).to(tl.int32)
    rows = _scramble(_scramble(row_seed + head) + rows)
    keys = _scramble(_scramble(key_seed + head) + keys)
    return _scramble(rows ^ keys) >= threshold
