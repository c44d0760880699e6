"""The records that pass between the interfaces and the backends.

Shapes: B sequences, Sq and Sk rows each (Tq and Tk in all when packed), H query heads, Hk key heads, D and Dv channels.
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

MAX_HEAD_DIM = 512
# Kernels add a row index to a window of up to 2**30 in 32 bits.
MAX_ROWS = 2**29
# A call counts as decoding with at most so many queries for a key head, and at least so many keys.
DECODING_ROWS, DECODING_KEYS = 64, 512
NARROW_PREFIX_ROWS = 16  # up to so many for a key head, the decode kernel is fastest on a shared prefix too
SHORT = 64  # rows of a sequence, on average
MANY_SHORT = 1024  # heads of all sequences, from which kernels for short ones are worth compiling
MANY_POOLED = 128  # heads with few queries, from which a program for each fills the GPU
DROPOUT_BITS = 0b111001  # in which the positions differ that one thread has of a tensor core's result
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0


def is_decoding(len_q: int, len_k: int, heads: int, key_heads: int) -> bool:
    return len_k >= DECODING_KEYS and len_q * heads <= DECODING_ROWS * key_heads


def is_short(length: int, sequences: int, heads: int, dim: int) -> bool:
    return sequences * heads >= MANY_SHORT and _fits_a_small_tile(length, dim)


def _fits_a_small_tile(length: int, dim: int) -> bool:
    return dim <= 128 and length <= (SHORT if dim <= 64 else SHORT // 2)


def varies(x: Tensor) -> tuple[bool, ...]:
    """Along which axes it does not just repeat its elements."""
    return tuple(size > 1 and stride != 0 for size, stride in zip(x.shape, x.stride(), strict=True))


class Cache(NamedTuple):
    """What a call on a KV cache has beside its `Problem`, whose k and v are the caches."""

    new_k: Tensor | None  # (B, n, Hk, D), or packed: stored from slot seqused_k on, and then attended too
    new_v: Tensor | None
    cu_seqlens_new: Tensor | None  # (B + 1,) int32, present when the new keys are packed
    rotary_cos: Tensor | None  # (positions, pairs)
    rotary_sin: Tensor | None
    rotary_seqlens: Tensor | None  # (B,) int32: the first new key's position, if that is not seqused_k
    cache_batch_idx: Tensor | None  # (B,) int32: each sequence's row of a dense cache
    rotary_interleaved: bool
    rotary_step: int  # query i turns by the first new key's position + rotary_step * i
    num_splits: int  # 0 is automatic
    shared_prefix: int  # so many leading keys, in whole pages, are probably the same in all sequences
    is_prefix: bool  # this is the call over those keys, of all sequences' queries as one

    def without_new(self) -> "Cache":
        cache = self._replace(new_k=None, new_v=None, cu_seqlens_new=None)
        return cache._replace(rotary_cos=None, rotary_sin=None, rotary_seqlens=None)


class Problem(NamedTuple):
    """One attention call, as `checks.describe` validated it. The custom ops take these fields in this order."""

    q: Tensor  # (B, Sq, H, D), or packed (Tq, H, D)
    k: Tensor  # (B, Sk, Hk, D), packed (Tk, Hk, D), or paged (pages, page size, Hk, D)
    v: Tensor  # as k, with Dv
    sinks: Tensor | None  # (H,) in lse's type
    mask: Tensor | None  # (B, H, Sq, Sk), any of them 1; boolean or additive
    alibi_slopes: Tensor | None  # (B, H) float32
    rng_state: Tensor | None  # (2,) int64, present with dropout
    cu_seqlens_q: Tensor | None  # (B + 1,) int32, present when packed
    cu_seqlens_k: Tensor | None  # present with cu_seqlens_q, except on a cache
    seqused_k: Tensor | None  # (B,) int32: a sequence's keys are those from leftpad_k up to this; -1 is padding
    leftpad_k: Tensor | None
    block_table: Tensor | None  # (B, pages a sequence) int32
    q_descale: Tensor | None  # (B, Hk) float32: what an FP8 tensor's numbers are multiplied by
    k_descale: Tensor | None
    v_descale: Tensor | None
    scale: float
    window_left: int  # -1 is unbounded
    window_right: int  # 0 is causal
    chunk: int  # if not 0, a query sees only the keys in its own stretch of so many positions
    softcap: float
    dropout_p: float
    max_seqlen_q: int  # of packed sequences, as the caller says, or 0. These two steer only speed
    max_seqlen_k: int
    deterministic: bool
    anchored: bool  # the softmax may keep an early maximum in place of the true one
    backend: str  # the forced one, or ""
    cache: Cache | None = None

    # Not properties, because torch 2.8 cannot trace those on a named tuple.
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.v.shape[-1])

    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype

    def lse_shape(self) -> tuple[int, ...]:
        shape = self.q.shape
        return (*shape[:-3], shape[-2], shape[-3])

    def lse_dtype(self) -> torch.dtype:
        """Also the type that sums are kept in."""
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries and keys of a sequence, or 0 where the host does not know."""
        if self.cu_seqlens_q is None:
            return self.q.shape[1], self.k.shape[1]
        return (self.max_seqlen_q, self.max_seqlen_k) if self.batch() else (0, 0)

    @property
    def is_decoding(self) -> bool:
        """Whether a few queries read many keys, so that the time goes into reading."""
        len_q, len_k = self.longest
        if self.cache is None:
            return not self.dropout_p and len_q > 0 and is_decoding(len_q, len_k, self.q.shape[-2], self.k.shape[-2])
        return self.rows_per_key_head <= 4 * DECODING_ROWS or len_q <= 8 or self.cache.is_prefix

    @property
    def mean_length(self) -> int:
        """Of the queries or of the keys, whichever is greater."""
        rows = max(self.q.shape[-3], self.k.shape[-3])
        return rows if self.cu_seqlens_q is None else rows // max(self.batch(), 1)

    @property
    def is_short(self) -> bool:
        """Whether there are many sequences that would fill only a corner of a usual tile."""
        widest, unpaged = max(self.q.shape[-1], self.v.shape[-1]), self.cache is None and self.block_table is None
        even = all(0 < length <= 2 * SHORT for length in self.longest)
        return unpaged and even and is_short(self.mean_length, self.batch(), self.q.shape[-2], widest)

    @property
    def has_few_queries(self) -> bool:
        """Whether many 16-bit heads each have keys of their own and one small tile of queries, as in pooling."""
        heads, widest = self.q.shape[-2], max(self.q.shape[-1], self.v.shape[-1])
        plain = self.cu_seqlens_q is None and heads == self.k.shape[-2] and self.q.element_size() == 2
        return plain and self.batch() * heads >= MANY_POOLED and _fits_a_small_tile(self.q.shape[1], widest)

    @property
    def is_wide_prefix(self) -> bool:
        """Whether so many queries share a prefix that the time goes into arithmetic."""
        return self.cache is not None and self.cache.is_prefix and self.rows_per_key_head > NARROW_PREFIX_ROWS

    @property
    def rows_per_key_head(self) -> int:
        """Of the longest sequence."""
        return self.longest[0] * self.q.shape[-2] // self.k.shape[-2]

    @property
    def dropout_threshold(self) -> int:
        """A weight is dropped when its random int32 is below this."""
        return int(self.dropout_p * 2**32) - 2**31

    @property
    def alters_scores(self) -> bool:
        """Whether anything but the scale and the window comes between q·k and the softmax."""
        return self.softcap > 0 or self.alibi_slopes is not None or self.mask is not None

    def over_prefix(self, q: Tensor) -> "Problem":
        """The call of `q`, as one sequence, over the first sequence's `shared_prefix` keys."""
        assert self.cache is not None and self.block_table is not None
        table = self.block_table[:1, : self.cache.shared_prefix // self.k.shape[1]]
        k_descale, v_descale = (None if x is None else x[:1] for x in (self.k_descale, self.v_descale))
        cache = self.cache.without_new()._replace(shared_prefix=0, is_prefix=True)
        keys = self._replace(seqused_k=None, block_table=table, k_descale=k_descale, v_descale=v_descale, cache=cache)
        return keys._replace(q=q, sinks=None, window_right=-1)

    def after_append(self, q: Tensor, seqused_k: Tensor) -> "Problem":
        """The call that remains when the new keys are stored and the queries turned."""
        assert self.cache is not None
        return self._replace(q=q, seqused_k=seqused_k, cache=self.cache.without_new())


class Upstream(NamedTuple):
    """What a backward pass is given. `out` and `lse` may have been merged over other keys too."""

    out: Tensor
    lse: Tensor  # either infinity marks a row with no key
    dout: Tensor
    dlse: Tensor | None
    wants_dmask: bool
    wants_delta: bool


class Gradients(NamedTuple):
    """Contiguous, in the inputs' shapes and types."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dmask: Tensor | None
    delta: Tensor | None  # like lse: each row's dout·out - dlse


_Record = TypeVar("_Record", Problem, Cache)


def replaced(record: _Record, **changes: Any) -> _Record:
    """`record._replace`, which torch 2.8 cannot trace."""
    fields: list[Any] = [changes.get(name, getattr(record, name)) for name in type(record)._fields]
    return type(record)(*fields)
