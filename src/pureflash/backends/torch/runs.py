"""Groups a call's sequences into dense batches."""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from .extents import Extents, extents

CPU_BYTES, GPU_BYTES = 2**20, 2**25  # copying so many takes about as long as the host spends on a run


class Run(NamedTuple):
    """Sequences of the same lengths. Neighbours are given by ranges and are viewed; others are gathered."""

    len_q: int
    len_k: int
    sequences: range | Tensor
    start_q: range | Tensor  # in the first axis of q
    start_k: range | Tensor  # in that of k, or of the block table
    leftpad_k: int | Tensor = 0
    filler: Tensor | None = None  # hidden keys that go before each sequence's own, to make up len_k


def runs(problem: Problem) -> list[Run]:
    if problem.cu_seqlens_q is None and problem.cache is None:
        batch = range(problem.batch())
        return [Run(problem.q.shape[1], problem.k.shape[1], batch, batch, batch)]
    found = extents(problem)
    return [
        _viewed(problem, found, group[0]) if len(group) == 1 else _gathered(problem, found, group)
        for group in _groups(problem, found)
    ]


def _neighbours(problem: Problem, found: Extents) -> Iterator[range]:
    """The stretches of sequences that have work to do and lie in their tensors as a dense batch does."""
    skipped = itertools.repeat(0) if problem.cache is None else map(operator.sub, found.start_k, itertools.count())
    first, kinds = 0, zip(found.len_q, found.len_k, found.room_k, found.leftpad_k, skipped, strict=False)
    for (len_q, len_k, *_), alike in itertools.groupby(kinds):
        stop = first + len(list(alike))
        if len_q and len_k:
            yield range(first, stop)
        first = stop


def _groups(problem: Problem, found: Extents) -> Iterator[list[range]]:
    """Joins stretches wherever to copy them, and to fill up their keys, costs less than a run of their own."""
    q, k, cache = problem.q, problem.k, problem.cache
    limit = CPU_BYTES if q.is_cpu else GPU_BYTES
    query_bytes, key_bytes = (2 * x.shape[-2] * x.shape[-1] * x.element_size() for x in (q, k))
    copied_key_bytes = key_bytes if problem.block_table is None else 0  # pages are copied in any case
    # Filler would shift what counts from the first key, and make a result's bits depend on the batch.
    may_fill = cache is not None and not problem.chunk and not cache.num_splits
    small = []
    for stretch in _neighbours(problem, found):
        len_q, len_k = found.len_q[stretch.start], found.len_k[stretch.start]
        if len(stretch) * (len_q * query_bytes + len_k * copied_key_bytes) < limit:
            small.append((len_q, len_k, stretch))
        else:
            yield [stretch]

    group: list[range] = []
    group_q = group_k = filled = 0
    for len_q, len_k, stretch in sorted(small, key=operator.itemgetter(0, 1), reverse=True):
        filled += len(stretch) * (group_k - len_k) * len_q * key_bytes
        if len_q != group_q or filled > limit * may_fill:
            if group:
                yield group
            group, group_q, group_k, filled = [], len_q, len_k, 0
        group.append(stretch)
    if group:
        yield group


def _viewed(problem: Problem, found: Extents, stretch: range) -> Run:
    len_q, len_k, room_k, leftpad_k, start_q, start_k = (column[stretch.start] for column in found)
    rows = stretch if problem.cu_seqlens_q is None else range(start_q, start_q + len(stretch) * len_q, len_q)
    step = room_k if problem.k.dim() == 3 else 1
    return Run(len_q, len_k, stretch, rows, range(start_k, start_k + len(stretch) * step, step), leftpad_k)


def _gathered(problem: Problem, found: Extents, group: list[range]) -> Run:
    members = list(itertools.chain.from_iterable(group))
    columns = ([column[b] for b in members] for column in (found.start_q, found.start_k, found.leftpad_k, found.len_k))
    sequences, start_q, start_k, leftpad_k, lengths = torch.tensor([members, *columns], device=problem.q.device)
    len_q, len_k = found.len_q[members[0]], found.len_k[members[0]]
    filler = None if found.len_k[members[-1]] == len_k else len_k - lengths
    return Run(
        len_q, len_k, sequences, sequences if problem.cu_seqlens_q is None else start_q, start_k, leftpad_k, filler
    )
