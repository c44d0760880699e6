"""Launches the kernels for a KV cache: decoding, and appending on its own."""

import torch
from torch import Tensor

from ... import dispatch
from ...problem import Problem
from ..devices import gpu, has_early_start
from ..rotation import turned_cache_queries
from ..shared.launch import Aligned, Kernel, Wide
from ..shared.operands import trimmed
from ..shared.sequences import batch_of, tile_numbers
from . import append_kernel, partials, tiles
from .arguments import (
    Heads,
    Loose,
    New,
    Prefix,
    Results,
    Rotary,
    Strided,
    Teams,
    Workspace,
    call_of,
    descales_of,
    is_readable,
    readable,
    strided,
    variant_of,
)
from .decode_kernel import portable_decode
from .merge_kernel import HELPERS, portable_merge
from .prefix_kernel import portable_share

APPEND, SHARE = Kernel(append_kernel.portable_append), Kernel(portable_share)
DECODE, MERGE = Kernel(portable_decode), Kernel(portable_merge)
TEAM = 256  # the most sequences in one
_ABSENT = Strided(None, Wide(0), Wide(0), Wide(0), 0)
_NOTHING_NEW = New(_ABSENT, _ABSENT, 0, None, Rotary(None, None, None, 0, 0, 0, 0))


def decode(problem: Problem) -> tuple[Tensor, Tensor]:
    if not (is_readable(problem.k) and is_readable(problem.v)):
        problem = appended(problem)  # the decode kernel reads copies of such caches
    prefix = None
    if problem.cache is not None and problem.cache.shared_prefix:
        problem, prefix = _shared(problem, problem.cache.shared_prefix)
    q, new, facts = problem.q, _new(problem), gpu(problem.q.device)
    call, batch, rows = call_of(problem), problem.batch(), problem.rows_per_key_head
    tile = tiles.for_decoding(problem, rows)
    row_tiles = -(-rows // tile.block_m)
    lanes, most_blocks = call.key_heads * row_tiles, -(-call.batch.rows_k // tile.block_n) + 1
    if problem.cache is not None and problem.cache.num_splits:
        count, teams = batch, Teams(1, min(problem.cache.num_splits, most_blocks), row_tiles, rows)
    else:
        count = -(-batch // TEAM)
        size = -(-batch // count)
        workers = (4 if facts is None else facts.processors) * (tiles.RESIDENT_WARPS // tile.warps) // (count * lanes)
        teams = Teams(size, max(min(workers, size * most_blocks), 1), row_tiles, rows)

    joining, early_start = (problem.sinks, None if prefix is None else prefix.lse_ptr), has_early_start(q.device)
    team = 32 if teams.sequences <= 32 else TEAM
    variant = variant_of(problem, tile, *joining, *_optional(new), early_start=early_start, team=team)
    programs, height = count * teams.workers * lanes, min(rows, tile.block_m)
    out = q.new_empty((*q.shape[:-1], call.v.dim), dtype=problem.out_dtype())
    lse = q.new_empty(problem.lse_shape(), dtype=torch.float32)
    memory = lse.new_empty(partials.floats(programs if teams.workers > 1 else 1, height, variant.block_dv))
    shared = Results(strided(out), lse, problem.sinks, prefix), teams, Workspace(Aligned(memory), height)
    merging = variant_of(problem, tiles.MERGE, *joining, early_start=early_start)
    heads = Heads(call.batch, call.heads, call.key_heads)
    helpers = programs * HELPERS.value if teams.workers > 1 else 0  # even with none it is compiled, for later batches
    DECODE.launch(q.device, programs, (call, new, *shared), variant)
    MERGE.launch(q.device, helpers, (heads, *shared), merging)
    return trimmed(out, problem.v.shape[-1]), lse


def _shared(problem: Problem, length: int) -> tuple[Problem, Prefix]:
    """(the call without the keys that each sequence has in the shared prefix, the result over that prefix)."""
    q, call, new, batch = problem.q, call_of(problem), _new(problem), problem.batch()
    queries = q.new_empty((1, batch * problem.rows_per_key_head, call.key_heads, call.q.dim), dtype=problem.out_dtype())
    skipped = q.new_empty(batch, dtype=torch.int32)
    variant = variant_of(problem, tiles.Tile(16, 16, 4, 1), *_optional(new), early_start=has_early_start(q.device))
    programs, arguments = batch * (call.key_heads + 1), (call, new, strided(queries), length, skipped)
    SHARE.launch(q.device, programs, arguments, variant)
    out, lse = dispatch.forward(problem.over_prefix(queries[..., : q.shape[-1]]))
    return problem._replace(leftpad_k=skipped), Prefix(readable(out), lse)


def appended(problem: Problem) -> Problem:
    """The call that remains once its new keys, if it has any, are in the cache."""
    new = _new(problem)
    if new is _NOTHING_NEW or problem.seqused_k is None:
        return problem
    ends, key_heads = torch.empty_like(problem.seqused_k), problem.k.shape[2]
    programs = key_heads * tile_numbers(new.cu_seqlens, problem.batch(), max(new.rows, 1), append_kernel.ROWS.value)
    arguments = (
        Loose._make(strided(problem.k)),
        Loose._make(strided(problem.v)),
        new,
        batch_of(problem),
        descales_of(problem),
        key_heads,
        ends,
    )
    variant = variant_of(problem, tiles.Tile(16, 16, 4, 1), *_optional(new))
    APPEND.launch(problem.q.device, programs, arguments, variant)
    with torch.no_grad():
        return problem.after_append(turned_cache_queries(problem), ends)


def _new(problem: Problem) -> New:
    cache = problem.cache
    if cache is None or cache.new_k is None or cache.new_v is None:
        return _NOTHING_NEW
    rotary = _NOTHING_NEW.rotary
    if cache.rotary_cos is not None and cache.rotary_sin is not None:
        cos, sin = cache.rotary_cos.contiguous(), cache.rotary_sin.contiguous()
        positions, pairs = cos.shape
        interleaved = int(cache.rotary_interleaved)
        rotary = Rotary(cos, sin, cache.rotary_seqlens, positions, pairs, interleaved, cache.rotary_step)
    return New(readable(cache.new_k), readable(cache.new_v), cache.new_k.shape[-3], cache.cu_seqlens_new, rotary)


def _optional(new: New) -> tuple[Tensor | None, ...]:
    return new.k.ptr, new.cu_seqlens, new.rotary.cos_ptr, new.rotary.seqlens_ptr
