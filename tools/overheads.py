"""Measures what `pureflash bench` does not: compile time, host time, memory, growth and error. Needs an H100."""

import itertools
import os
import statistics
import tempfile
import time

os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()

import torch

import pureflash


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def fa2(q, k, v, causal=False):
    return torch.ops.aten._flash_attention_forward(q, k, v, None, None, q.shape[1], k.shape[1], 0.0, causal, False)[0]


def host_microseconds(call, arguments):
    """The median over bursts that are too short to fill the GPU's queue."""
    source, samples = itertools.cycle(arguments), []
    for _ in range(15):
        burst = list(itertools.islice(source, 200))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for each in burst:
            call(*each)
        samples.append((time.perf_counter() - start) / len(burst))
    return f"{statistics.median(samples) * 1e6:.1f} µs"


def first_call():
    x = normal(1, 4352, 24, 128)
    start = time.perf_counter()
    import triton.runtime.cache

    triton.runtime.cache.triton_key()  # Triton hashes its own files once in every process
    imported = time.perf_counter()
    pureflash.flash_attn_func(x, x, x)
    print(f"first call: {imported - start:.1f} s to load Triton, {time.perf_counter() - imported:.1f} s to compile")


def host_time():
    """What `pureflash bench --suite ways` leaves out."""
    short, long = normal(1, 3500, 4, 128), normal(1, 4608, 24, 128)
    inputs = {
        "one length": [(short[:, :512],) * 3],
        "a new length every call": [(short[:, :n],) * 3 for n in range(200, 3200)],
        "a new length every 24 calls": [(short[:, :n],) * 3 for n in range(200, 600) for _ in range(24)],
        "the benchmark's size, with a workspace": [(long[:, :n],) * 3 for n in range(4300, 4600)],
    }
    for name, arguments in inputs.items():
        times = (host_microseconds(call, arguments) for call in (pureflash.flash_attn_func, pureflash.fwd, fa2))
        print("host time, {}: flash_attn_func {}, fwd {}, FA2 {}".format(name, *times))

    def decode(q, k, v, k_cache, v_cache, lengths, table):
        pureflash.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table, causal=True
        )

    table = torch.arange(128, dtype=torch.int32, device="cuda").view(2, 64)
    steps = [
        (normal(2, 1, 16, 128), *normal(2, 2, 1, 8, 128), *normal(2, 128, 16, 8, 128), table.new_full((2,), n), table)
        for n in range(1000, 1020)
    ]
    print("host time, paged decode with an append:", host_microseconds(decode, steps))
    x = short[:, :512].transpose(1, 2)
    for name, rest in (("plain", ()), ("with a mask", (normal(512, 512),)), ("with dropout", (None, 0.1))):
        calls = pureflash.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
        times = (host_microseconds(call, [(x, x, x, *rest)]) for call in calls)
        print("host time, SDPA {}: ours {}, torch's {}".format(name, *times))


def extra_memory():
    for length in (4352, 43520):
        x = normal(1, length, 24, 128)
        torch.cuda.reset_peak_memory_stats()
        out, lse = pureflash.flash_attn_func(x, x, x, return_lse=True)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        print(f"memory beyond out and LSE at length {length}: {extra / 1e6:.1f} MB")
        del out, lse


def ten_times():
    """Each job at a usual size and at ten times that. Room that is not used should cost nothing."""

    def both_passes(function, *shape, **options):
        x = normal(*shape).requires_grad_()
        return lambda: torch.autograd.grad(out := function(x, x, x, **options), x, out)

    def packed(count, length):
        offsets = torch.arange(count + 1, dtype=torch.int32, device="cuda") * length
        packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": length, "max_seqlen_k": length}
        return both_passes(pureflash.flash_attn_varlen_func, count * length, 8, 64, **packing)

    def decode(batch=64, pool=16384, width=128):
        q, cache = normal(batch, 1, 32, 128), normal(pool, 16, 8, 128)
        table = torch.randint(16384, (batch, width), dtype=torch.int32, device="cuda")
        pages = {"block_table": table, "cache_seqlens": table.new_full((batch,), 2048)}
        return lambda: pureflash.flash_attn_with_kvcache(q, cache, cache, **pages)

    padding = torch.ones(1, 1, 1, 512, dtype=torch.bool, device="cuda")
    jobs = {
        "the batch, with a mask": lambda n: both_passes(
            pureflash.flash_attn_func, 64 * n, 512, 12, 64, attn_mask=padding
        ),
        "the length, under a window": lambda n: both_passes(
            pureflash.flash_attn_func, 1, 16384 * n, 16, 128, window_size=(1023, 0)
        ),
        "packed sequences of 16": lambda n: packed(4096 * n, 16),
        "packed sequences of 200": lambda n: packed(512 * n, 200),
        "the decode batch": lambda n: decode(batch=64 * n),
        "the pool of pages": lambda n: decode(pool=16384 * n),
        "the block table's width": lambda n: decode(width=128 * n),
    }

    def cost(call):
        call()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for _ in range(20):
            call()
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    for name, job in jobs.items():
        growth = (large / usual for usual, large in zip(cost(job(1)), cost(job(10)), strict=True))
        print("ten times {}: {:.1f}x the time, {:.1f}x the memory".format(name, *growth))


def long_sequence():
    leaves = [normal(1, 131072, heads, 128).requires_grad_() for heads in (8, 8, 8)]
    for name, function in (("pureflash", pureflash.flash_attn_func), ("FA2", fa2)):
        torch.cuda.reset_peak_memory_stats()
        out = function(*leaves, causal=True)
        finite = all(x.isfinite().all() for x in torch.autograd.grad(out, leaves, out))
        print(f"both passes at length 128k, {name}: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB, finite: {finite}")
        del out


def error():
    def exact(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    for dim, (name, largest) in itertools.product((64, 128, 256), (("flat", 1), ("peaked", 4))):
        inputs = [x * torch.randint_like(x, 1, largest + 1) for x in normal(4, 1, 4352, 8, dim)]
        results = []
        for function, dtype in (
            (exact, torch.float64),
            (fa2, torch.bfloat16),
            (pureflash.flash_attn_func, torch.bfloat16),
        ):
            *leaves, dout = (x.to(dtype).detach().requires_grad_() for x in inputs)
            out = function(*leaves)
            results.append((out, *torch.autograd.grad(out, leaves, dout)))
        ratios = ((ours - right).norm() / (theirs - right).norm() for right, theirs, ours in zip(*results, strict=True))
        print(f"head size {dim}, {name} scores")
        print("  RMS error over FA2's: out {:.3f}, dq {:.3f}, dk {:.3f}, dv {:.3f}".format(*ratios))
        fast, default = (
            x - results[0][0] for x in (pureflash.flash_attn_func(*inputs[:3], fast_softmax=True), results[2][0])
        )
        rms, most = fast.norm() / default.norm(), fast.abs().max() / default.abs().max()
        print(f"  fast_softmax's error over the default's: RMS {rms:.2f}, largest {most:.2f}")


if __name__ == "__main__":
    for measure in (first_call, host_time, extra_memory, ten_times, long_sequence, error):
        measure()
