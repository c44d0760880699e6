"""The checks that only calls on a KV cache need."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .blame import reword
from .errors import InputError
from .problem import FP8, MAX_ROWS, Cache, Problem, replaced

MAX_SPLITS = 128


class Tensors(NamedTuple):
    """A call's arguments as they were given: first those of every interface, then FlashAttention-2's, then -3's."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cache_seqlens: int | Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    table: Tensor | None
    s_aux: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    alibi_slopes: Tensor | None
    q_descale: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_seqlens: Tensor | None = None


class Settings(NamedTuple):
    softmax_scale: float | None
    causal: bool
    window_size: Any
    softcap: float
    rotary_interleaved: bool
    num_splits: int
    shared_prefix_len: int = 0
    is_fa3: bool = False
    attention_chunk: int = 0
    max_seqlen_q: int | None = None


def describe(given: Tensors, settings: Settings) -> Problem:
    q, k, v, cos, sin = _autocast(given)
    k_cache, v_cache, splits = given.k_cache, given.v_cache, settings.num_splits
    packing = None if given.cu_seqlens_q is None else checks.Packing(given.cu_seqlens_q, None)
    scores = settings.softmax_scale, settings.causal, settings.window_size, settings.softcap, given.alibi_slopes
    extras = given.s_aux, None, True, settings.attention_chunk, (given.q_descale, given.k_descale, given.v_descale)
    try:
        problem = checks.describe(q, k_cache, v_cache, packing, 0.0, *scores, False, *extras)
    except InputError as error:
        reword(error, {"k": "k_cache", "v": "v_cache"})
        raise
    batch = problem.batch()
    if batch == 0 and q.shape[0] > 0:
        raise InputError(f"cu_seqlens_q holds no sequence, but q has {q.shape[0]} rows; it must be (batch + 1,)")
    if k_cache.stride(3) != 1 or v_cache.stride(3) != 1:
        raise InputError(f"k_cache, v_cache have strides {k_cache.stride()}, {v_cache.stride()}; each must end in 1")
    if not (isinstance(splits, int) and 0 <= splits <= MAX_SPLITS):
        raise InputError(f"num_splits is {splits!r}; it must be 0 (automatic) to {MAX_SPLITS}")
    indices, leftpad, table = _places(given, settings.is_fa3, batch)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])

    cache = Cache(
        k,
        v,
        None
        if given.cu_seqlens_k_new is None
        else checks.offsets("cu_seqlens_k_new", given.cu_seqlens_k_new, batch, q),
        cos,
        sin,
        checks.per_sequence("rotary_seqlens", given.rotary_seqlens, batch, q),
        indices,
        bool(settings.rotary_interleaved),
        # Without a window the queries have no order, so they all turn alike.
        int(problem.window_left >= 0 or problem.window_right >= 0 or problem.chunk > 0),
        splits,
        _shared_prefix(settings, problem, table, room),
        False,
    )
    lengths = given.cache_seqlens
    appended = _check_new(cache, problem, lengths)
    _check_rotary(cache, problem, room, appended)
    lengths = room if lengths is None and packing is not None else lengths
    if isinstance(lengths, (int, torch.SymInt)):
        if not -1 <= lengths <= room - appended:
            raise InputError(f"cache_seqlens is {lengths} and {appended} keys are new; the cache holds 0 to {room}")
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    lengths = checks.per_sequence("cache_seqlens", lengths, batch, q)
    longest = 0 if packing is None else _longest(settings.max_seqlen_q, q.shape[0], batch)
    return replaced(problem, max_seqlen_q=longest, seqused_k=lengths, leftpad_k=leftpad, block_table=table, cache=cache)


def _autocast(given: Tensors) -> tuple[Any, ...]:
    """A cast of the cache would be a copy, so the other tensors take its type, or for an FP8 one that of q."""
    tensors = given.q, given.k, given.v, given.rotary_cos, given.rotary_sin
    if not (torch._C._is_any_autocast_enabled() and isinstance(given.k_cache, Tensor) and isinstance(given.q, Tensor)):
        return tensors
    dtype = checks.autocast(given.q).dtype if given.k_cache.dtype == FP8 else given.k_cache.dtype
    if dtype == FP8:
        return tensors
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in checks.FLOATS else x for x in tensors)


def _places(given: Tensors, is_fa3: bool, batch: int) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """(each sequence's row of a dense cache, its left padding, its pages)."""
    q, rows = given.q, given.k_cache.shape[0]
    indices = checks.per_sequence("cache_batch_idx", given.cache_batch_idx, batch, q)
    leftpad = checks.per_sequence("cache_leftpad", given.cache_leftpad, batch, q)
    name = "page_table" if is_fa3 else "block_table"
    table = checks.page_table(name, given.table, batch if indices is None else None, q)
    if table is None:
        if indices is None and rows < batch:
            raise InputError(f"k_cache has {rows} rows for {batch} sequences; give each one, or a {name}")
    elif not is_fa3 and (indices is not None or leftpad is not None):
        raise InputError("block_table places every key itself; pass neither cache_batch_idx nor cache_leftpad")
    elif indices is not None:
        checks.within("cache_batch_idx", indices, table.shape[0] - 1, f"a row of page_table, below {table.shape[0]}")
        # A row that the table does not have is padding.
        padded = torch.nn.functional.pad(table, (0, 0, 1, 1), value=-1)
        return None, leftpad, padded[indices.clamp(-1, table.shape[0]) + 1]
    return indices, leftpad, table


def _longest(max_seqlen_q: Any, rows: int, batch: int) -> int:
    """Without a maximum, the mean stands in."""
    if max_seqlen_q is None:
        return (rows + batch - 1) // max(batch, 1)
    return max(min(checks.count("max_seqlen_q", max_seqlen_q), rows), 1)


def _shared_prefix(settings: Settings, problem: Problem, table: Tensor | None, room: int) -> int:
    length = checks.count("shared_prefix_len", settings.shared_prefix_len)
    if length == 0:
        return 0
    if table is None:
        raise InputError(f"shared_prefix_len is {length}, but only pages can be shared, so it needs a block_table")
    # Under a left window or ALiBi, each query sees the prefix in its own way. Fixed splits promise the same bits.
    if problem.window_left >= 0 or problem.alibi_slopes is not None or settings.num_splits or problem.batch() < 2:
        return 0
    return min(length, room, MAX_ROWS) // max(problem.k.shape[1], 1) * problem.k.shape[1]


def _check_new(cache: Cache, problem: Problem, lengths: int | Tensor | None) -> int:
    """Returns how many keys each sequence gets, or 0 if only the device knows."""
    k, v, device = cache.new_k, cache.new_v, problem.q.device
    if k is None and v is None:
        if cache.cu_seqlens_new is not None:
            raise InputError("cu_seqlens_k_new says where each sequence's new keys are, so it needs k and v")
        return 0
    if lengths is None:
        raise InputError("k and v are stored after each sequence's keys, so they need cache_seqlens")
    checks.tensor("k", k, (problem.out_dtype(), FP8) if problem.k.dtype == FP8 else (problem.q.dtype,), device, "q")
    assert k is not None
    count = k.shape[-3] if k.dim() >= 3 else 1
    rows = (problem.batch(), count) if cache.cu_seqlens_new is None else (count,)
    checks.shaped("k", k, (*rows, *problem.k.shape[2:]), k.dtype, device)
    checks.shaped("v", v, (*rows, *problem.v.shape[2:]), k.dtype, device)
    return count if cache.cu_seqlens_new is None else 0


def _check_rotary(cache: Cache, problem: Problem, room: int, appended: int) -> None:
    cos, sin, dim, device = cache.rotary_cos, cache.rotary_sin, problem.q.shape[-1], problem.q.device
    if cos is None and sin is None:
        if cache.rotary_seqlens is not None:
            raise InputError("rotary_seqlens gives positions to turn by, so it needs rotary_cos and rotary_sin")
        return
    if cache.new_k is None:
        raise InputError("rotary_cos and rotary_sin turn the new keys with the queries, so they need k and v")
    checks.tensor("rotary_cos", cos, (problem.out_dtype(), torch.float32), device)
    assert cos is not None
    if cos.dim() != 2 or cos.shape[0] < room or 2 * cos.shape[1] > dim:
        raise InputError(f"rotary_cos has shape {tuple(cos.shape)}; it must be (at least {room}, at most {dim // 2})")
    checks.shaped("rotary_sin", sin, cos.shape, cos.dtype, device)
    if cache.rotary_seqlens is not None:
        # Only on the host can `within` look, and only there is the subtraction free of a launch.
        offsets = cache.cu_seqlens_new
        counts = offsets.diff() if offsets is not None and offsets.is_cpu else appended
        rule = f"0 or more, and leave the new keys room in the {cos.shape[0]} positions of rotary_cos"
        checks.within("rotary_seqlens", cache.rotary_seqlens, cos.shape[0] - counts, rule)
