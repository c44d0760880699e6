"""Launches the kernels for a KV cache: decoding, and appending on its own."""

import torch
from torch import Tensor

from ... import replay
from ...problem import Problem
from ...rotary import turned_queries
from ..devices import gpu
from ..shared.launch import Aligned, Kernel, Wide
from ..shared.operands import aligned, is_aligned, trimmed
from ..shared.sequences import batch_of
from ..shared.tickets import Workspace
from . import append_kernel, partials, tiles
from .arguments import Loose, New, Rotary, Strided, Teams, call_of, strided, variant_of
from .decode_kernel import portable_decode

APPEND, DECODE = Kernel(append_kernel.portable_append), Kernel(portable_decode)
TEAM = 256  # the most sequences in one
_ABSENT = Strided(None, Wide(0), Wide(0), Wide(0), 0)
_NOTHING_NEW = New(_ABSENT, _ABSENT, 0, Rotary(None, None, 0, 0, 0, 0))


def decode(problem: Problem) -> tuple[Tensor, Tensor]:
    if not (is_aligned(problem.k) and is_aligned(problem.v)):
        problem = appended(problem)  # the decode kernel reads copies of such caches
    q, new, facts = problem.q, _new(problem), gpu(problem.q.device)
    call = call_of(problem)
    batch, len_q, heads, _ = q.shape
    rows = len_q * heads // call.key_heads
    tile, resident = tiles.for_decoding(problem, rows)
    row_tiles = -(-rows // tile.block_m)
    lanes, most_blocks = call.key_heads * row_tiles, -(-call.batch.rows_k // tile.block_n) + 1
    if problem.cache is not None and problem.cache.num_splits:
        count, teams = batch, Teams(1, min(problem.cache.num_splits, most_blocks), row_tiles)
    else:
        count = -(-batch // TEAM)
        size = -(-batch // count)
        workers = (4 if facts is None else facts.processors) * resident // (count * lanes)
        teams = Teams(size, max(min(workers, size * most_blocks), 1), row_tiles)

    early_start = facts is not None and facts.capability is not None and facts.capability >= (9, 0)
    variant = variant_of(
        problem,
        tile,
        problem.sinks,
        new.k.ptr,
        new.rotary.cos_ptr,
        early_start=early_start,
        team=32 if teams.sequences <= 32 else TEAM,
    )
    programs = count * teams.workers * lanes
    out = q.new_empty(batch, len_q, heads, call.v.dim)
    lse = q.new_empty(batch, heads, len_q, dtype=torch.float32)
    size = partials.workspace_bytes(programs if teams.workers > 1 else 0, min(rows, tile.block_m), variant.block_dv)
    memory = q.new_empty(size + 1, dtype=torch.uint8)
    arguments = call, new, strided(out), lse, problem.sinks, teams, Workspace(Aligned(memory))
    runner = DECODE.launch(q.device, programs, arguments, variant)
    replay.note(replay.Launch(runner, programs, arguments, (out, lse, memory)))
    return trimmed(out, problem.v.shape[3]), lse


def appended(problem: Problem) -> Problem:
    """The call that remains once its new keys, if it has any, are in the cache."""
    new = _new(problem)
    if new is _NOTHING_NEW or problem.seqused_k is None:
        return problem
    ends, key_heads = torch.empty_like(problem.seqused_k), problem.k.shape[2]
    programs = key_heads * problem.batch() * max(-(-new.rows // append_kernel.ROWS.value), 1)
    arguments = (
        Loose._make(strided(problem.k)),
        Loose._make(strided(problem.v)),
        new,
        batch_of(problem),
        key_heads,
        ends,
    )
    variant = variant_of(problem, tiles.Tile(16, 16, 4, 1), new.rotary.cos_ptr)
    APPEND.launch(problem.q.device, programs, arguments, variant)
    with torch.no_grad():
        return problem.after_append(turned_queries(problem), ends)


def _new(problem: Problem) -> New:
    cache = problem.cache
    if cache is None or cache.new_k is None or cache.new_v is None:
        return _NOTHING_NEW
    rotary = _NOTHING_NEW.rotary
    if cache.rotary_cos is not None and cache.rotary_sin is not None:
        cos, sin = cache.rotary_cos.contiguous(), cache.rotary_sin.contiguous()
        rotary = Rotary(cos, sin, cos.shape[0], cos.shape[1], int(cache.rotary_interleaved), cache.rotary_step)
    return New(strided(aligned(cache.new_k)), strided(aligned(cache.new_v)), cache.new_k.shape[1], rotary)
