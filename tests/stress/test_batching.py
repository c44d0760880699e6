"""A minute of continuous batching on a paged cache: chunked prefills and decode steps in one packed call."""

import dataclasses
import gc
import itertools
import random
import sys
import time
from unittest import mock

import torch
from support import stress
from support.calls import assert_matches_oracle
from support.cases import cumulative

from pureflash import fa3
from pureflash.backends.shared.launch import Kernel

DEVICE = stress.DEVICE
SECONDS = 60 if DEVICE == "cuda" else 8
PAGE, PAGES, MOST_REQUESTS, CHUNK, LONGEST = 16, 1500, 48, 256, 2048
FULL_TABLES = 80_000  # Python's blocks


@dataclasses.dataclass
class Request:
    text: int  # where its tokens begin in the server's q, k and v
    prompt: int
    end: int
    pages: list
    done: int = 0


class Server:
    def __init__(self):
        self.draw, self.requests, self.free = random.Random(0), [], list(range(PAGES))
        torch.manual_seed(0)
        self.tokens = [torch.randn(8 * LONGEST, n, 128, device=DEVICE, dtype=torch.bfloat16) for n in (8, 2, 2)]
        self.pool = torch.full((2, PAGES, PAGE, 2, 128), torch.nan, device=DEVICE, dtype=torch.bfloat16)

    def attend(self, rows, counts, lengths, tables):
        rows, lengths, table = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (rows, lengths, tables))
        (q, k, v), offsets = (x[rows] for x in self.tokens), cumulative(counts, DEVICE)
        packing = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "max_seqlen_q": max(counts)}
        return fa3.flash_attn_with_kvcache(
            q, *self.pool, k, v, cache_seqlens=lengths, page_table=table, causal=True, **packing
        )

    def warm_up(self):
        """As docs/serving.md says."""
        for batch, count in itertools.product((1, 2, 32, 33, MOST_REQUESTS), (2**n for n in range(CHUNK.bit_length()))):
            self.attend([0] * count * batch, [count] * batch, [-1] * batch, [[-1] * (LONGEST // PAGE)] * batch)

    def admit(self, most):
        while len(self.requests) < most and self.draw.random() < 0.7:
            prompt = self.draw.randint(1, self.draw.choice([8, 70, 70, 600, LONGEST - 100]))
            end = prompt + self.draw.randint(0, 100)
            if (needed := -(-end // PAGE)) > len(self.free):
                return
            pages = [self.free.pop() for _ in range(needed)]
            self.requests.append(Request(self.draw.randrange(7 * LONGEST), prompt, end, pages))

    def step(self, sampled):
        batch, budget, counts = self.requests, CHUNK, []
        for request in batch:
            counts.append(max(min(request.prompt - request.done, budget), 0) if request.done < request.prompt else 1)
            budget -= counts[-1]
        rows = [r.text + r.done + i for r, count in zip(batch, counts, strict=True) for i in range(count)]
        tables = [r.pages + [-1] * (LONGEST // PAGE - len(r.pages)) for r in batch]
        out = self.attend(rows, counts, [r.done for r in batch], tables)
        assert out.isfinite().all()
        for request, count in zip(batch, counts, strict=True):
            request.done += count
        if sampled:
            request, ours = self.draw.choice([x for x in zip(batch, out.split(counts), strict=True) if len(x[1])])
            q, k, v = (x[request.text : request.text + request.done] for x in self.tokens)
            assert_matches_oracle(ours, q[-len(ours) :], k, v, causal=True)
        if freed := [page for r in batch if r.done == r.end for page in r.pages]:
            self.pool[:, freed] = torch.nan
            self.free += freed
            self.requests = [r for r in batch if r.done < r.end]


def memory():
    """(Python's blocks, and the device's bytes in use and held)."""
    gc.collect(1)
    return sys.getallocatedblocks(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def test_memory_is_flat_and_nothing_compiles():
    server, quarters = Server(), [[] for _ in range(4)]
    server.warm_up()
    steps = itertools.count()
    with mock.patch.object(Kernel, "compile", autospec=True, side_effect=Kernel.compile) as compiles:
        for samples in quarters:
            stop = time.monotonic() + SECONDS / 4
            while time.monotonic() < stop:
                step = next(steps)
                server.admit((MOST_REQUESTS, 2, 20)[step // 150 % 3])
                if server.requests:
                    server.step(sampled=step % 5 == 0)
                if step % 20 == 0 or not samples:
                    samples.append(memory())
    # The host's tables of signatures fill up and start afresh, so it is each quarter's least that must not grow.
    (blocks, used, held), (last_blocks, last_used, last_held) = (map(min, zip(*x, strict=True)) for x in quarters[1::2])
    print(f"{step} steps; blocks {blocks} to {last_blocks}, used {used} to {last_used}, held {held} to {last_held}")
    assert last_blocks < blocks + FULL_TABLES and last_used < used + 2**20 and last_held < held + 2**28
    assert not [call.args[-1] for call in compiles.call_args_list]


def test_the_warm_up_stores_nothing():
    server = Server()
    server.warm_up()
    assert server.pool.isnan().all()
