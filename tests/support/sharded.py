"""A group of gloo ranks in other processes, and what the tests run on them."""

import concurrent.futures
import contextlib
import datetime
import multiprocessing
from unittest import mock

import torch
import torch.distributed as dist

from pureflash import distributed, ops
from pureflash.distributed import ring


class World(contextlib.ExitStack):
    def __init__(self, size, folder):
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self.size = size
        self.pools = [self.enter_context(concurrent.futures.ProcessPoolExecutor(1, context)) for _ in range(size)]
        for pool in self.pools:
            self.callback(pool.shutdown, wait=False)  # so that they end side by side
        self.each(_join, [((folder / "store").as_uri(), rank, size) for rank in range(size)])

    def each(self, function, arguments):
        """What each rank returns for its own arguments."""
        futures = [pool.submit(function, *own) for pool, own in zip(self.pools, arguments, strict=True)]
        return [future.result() for future in futures]

    def all(self, function, *arguments):
        return self.each(function, [arguments] * self.size)


def _join(store, rank, size):
    torch.set_num_threads(1)
    # With the limit, a rank that is left waiting fails its test.
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), size, rank)


def differentiate(function, q, k, v, dout, dlse=None):
    """[out, dq, dk, dv], with the LSE after out if it has a gradient."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    results = [function(*leaves)] if dlse is None else function(*leaves)
    gradients = torch.autograd.grad(results, leaves, [dout, dlse][: len(results)])
    return [x.detach() for x in (*results, *gradients)]


def attend(scheme, tensors, options, pairs=False):
    """`differentiate` on this rank's shards, gathered. With `pairs`, in groups of every other rank."""
    group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0] if pairs else None
    place = {"layout": options.get("layout", "contiguous"), "group": group}
    shards = [distributed.shard(x, dim=1 if x.dim() == 4 else 2, **place) for x in tensors]
    results = differentiate(lambda *qkv: getattr(distributed, scheme)(*qkv, group=group, **options), *shards)
    return [distributed.gather(x, dim=1 if x.dim() == 4 else 2, **place) for x in results]


def round_trip(layout, length):
    whole = torch.arange(float(length), requires_grad=True)
    mine = distributed.shard(whole, dim=-1, layout=layout)
    again = distributed.gather(mine, dim=-1, layout=layout)
    return mine.tolist(), again.tolist(), torch.autograd.grad(again.sum(), whole)[0].tolist()


def in_mode(scheme, mode, x):
    function = getattr(distributed, scheme)

    def layer(x):
        return function(x, x, x, causal=True, layout="zigzag")

    mine = distributed.shard(x, layout="zigzag").requires_grad_(mode != "inference")
    if mode == "inference":
        with torch.inference_mode():
            return [distributed.gather(layer(mine), layout="zigzag")]
    out = {
        "autocast": torch.autocast("cpu", torch.bfloat16)(layer),
        "compiled": lambda x: torch.compile(layer, backend="aot_eager")(x),
        "checkpointed": lambda x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False),
    }[mode](mine)
    results = out.detach(), *torch.autograd.grad(out.sum(), mine)
    return [distributed.gather(x, layout="zigzag") for x in results]


def ring_events(layout):
    """What a causal ring does, in order: "send" and "wait" with what travels, and each block's number of scores."""
    events, pass_on = [], ring._pass_on

    def noting_transfers(tensors, ranks, tag):
        cargo, arrival = "keys" if tag == ring._KEYS else "gradients", pass_on(tensors, ranks, tag)
        events.append(f"send {cargo}")
        return lambda: events.append(f"wait {cargo}") or arrival()

    def noting_scores(function):
        def noting(problem, *rest):
            events.append(problem.q.shape[1] * problem.k.shape[1] // (2 if problem.window_right == 0 else 1))
            return function(problem, *rest)

        return noting

    x = torch.randn(1, 8, 1, 8, requires_grad=True)
    with (
        mock.patch.object(ring, "_pass_on", noting_transfers),
        mock.patch.multiple(ops, forward=noting_scores(ops.forward), backward=noting_scores(ops.backward)),
    ):
        out = distributed.ring_attention(x, x, x, causal=True, layout=layout)
        forward = len(events)
        out.sum().backward()
    return events[:forward], events[forward:]


def complaint(name, tensors, options):
    try:
        getattr(distributed, name)(*tensors, **options)
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return None


def outside_the_group():
    group = dist.new_group([0])
    return complaint("ring_attention", torch.zeros(3, 1, 2, 1, 8), {"group": group})
