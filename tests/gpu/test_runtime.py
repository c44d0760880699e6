"""Streams, threads, CUDA graphs, the launch cache and a machine with no compiler."""

import concurrent.futures
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import cache_cases
from support.cache_cases import CacheCase, CacheInputs
from support.calls import assert_matches_oracle, attend_with_gradients, random_on_gpu
from support.cases import cumulative

import pureflash
from pureflash import dispatch
from pureflash.backends.shared import launch


def captured(function):
    """(the graph, what `function` returned in it), after a run that compiles."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.parametrize("causal", [False, True])
def test_graphs_replay_side_by_side(kernel_target, causal):
    inputs = [[x * (n + 1) for x in random_on_gpu(*[(1, 2200, 24, 128)] * 3)] for n in range(2)]
    with pureflash.backend(kernel_target.backend):
        graphs = [captured(lambda x=x: pureflash.flash_attn_func(*x, causal=causal)) for x in inputs]
        for x in inputs:
            x[0].neg_()
        expected = [pureflash.flash_attn_func(*x, causal=causal) for x in inputs]
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(out, right) for (_, out), right in zip(graphs, expected, strict=True))


def test_threads_use_their_own_streams(kernel_target):
    q, k, v = random_on_gpu(*[(1, 2200, 24, 128)] * 3)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()), pureflash.backend(kernel_target.backend):
            torch.cuda._sleep(10**7)  # a kernel on another stream would read `scaled` too early
            scaled = q * number
            return [pureflash.flash_attn_func(scaled, k, v, causal=number % 2) for _ in range(5)][-1].cpu()

    torch.cuda.synchronize()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(1, 5)))
    assert all(torch.equal(out, work(number)) for number, out in enumerate(together, 1))


def test_a_graph_replays_with_longer_sequences():
    q, k, v = random_on_gpu((64, 4, 64), (1024, 4, 64), (1024, 4, 64))
    cu_q, cu_k = cumulative([32, 32], "cuda"), cumulative([128, 100], "cuda")
    graph, out = captured(lambda: pureflash.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 32, 128))
    cu_q.copy_(cumulative([4, 60], "cuda"))
    cu_k.copy_(cumulative([100, 900], "cuda"))
    graph.replay()
    assert_matches_oracle(out[4:], q[4:], k[100:1000], v[100:1000])


def test_each_replay_has_a_new_dropout_mask_that_its_backward_shares(target):
    q, k, dout = random_on_gpu(*[(1, 64, 1, 64)] * 3)
    v = torch.eye(64, dtype=q.dtype, device="cuda")[None, :, None]
    graph, (out, _, _, dv) = captured(lambda: attend_with_gradients(target, q, k, v, dout, dropout_p=0.3))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)
    torch.testing.assert_close(dv[0, :, 0], out[0, :, 0].T @ dout[0, :, 0], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("rows", [0, 90])
def test_nothing_waits_for_the_device(rows):
    q, k, v = (x.requires_grad_() for x in random_on_gpu(*[(rows, 4, 64)] * 3))
    offsets = cumulative([rows // 3, rows // 2], "cuda")
    longest = offsets.diff().max()
    torch.cuda.set_sync_debug_mode("error")
    try:
        pureflash.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, 0.1).sum().backward()
        out, lse, _, _ = pureflash.varlen_fwd(q, k, v, offsets, offsets, max_seqlen_q=longest, zero_tensors=True)
        pureflash.varlen_bwd(out, q, k, v, out, lse, offsets, offsets)
        pureflash.flash_attn_func(q[None], k[None], v[None], causal=True).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert q.grad.isfinite().all()


def test_new_sizes_compile_nothing(kernel_target):
    def run(number):
        batch, len_q, len_k, heads = 1 + number % 17, 1 + number * 7 % 300, 1 + number * 11 % 400, 1 + number % 16
        q, k = random_on_gpu((batch, len_q, heads, 64), (batch, len_k, 1, 64))
        with pureflash.backend(kernel_target.backend):
            pureflash.flash_attn_func(q, k, k, causal=number % 2)
        offsets = cumulative([1] * batch, "cuda")
        table = torch.zeros(batch, 1 + number % 32, dtype=torch.int32, device="cuda")
        pages = k.new_zeros(batch, 16, 1, 64)
        pureflash.flash_attn_varlen_func(q[:, 0], pages, pages, offsets, offsets, 1, 1, block_table=table)

    run(0)
    with mock.patch.object(launch.Kernel, "compile", side_effect=AssertionError("compiled again")):
        for number in range(1, 200):
            run(number)
    torch.cuda.synchronize()


def test_the_tensors_device_is_made_current_for_the_launch(monkeypatch):
    (x,) = random_on_gpu((1, 128, 4, 64))
    guard = mock.MagicMock()
    compiled = mock.Mock()
    compiled.run.side_effect = lambda *_: guard.launched()
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: x.device.index + 1)
    monkeypatch.setattr(torch.cuda, "device", guard.device)
    runner = launch._runner(compiled, x.device, 0)
    runner.on_device(runner.run, 1, ())
    assert [call[0] for call in guard.mock_calls] == ["device", "device().__enter__", "launched", "device().__exit__"]
    guard.device.assert_called_once_with(x.device)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(kernel_target):
    q, k, v = (x.to("cuda:1") for x in random_on_gpu(*[(1, 128, 4, 64)] * 3))
    with pureflash.backend(kernel_target.backend):
        out = pureflash.flash_attn_func(q, k, v)
    assert torch.cuda.current_device() == 0
    assert_matches_oracle(out[0], q[0], k[0], v[0])


def test_no_c_compiler_gives_one_warning_and_the_right_result(tmp_path):
    code = """
import torch, pureflash
x = torch.ones(1, 40, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
for softcap in (0.0, 5.0):
    out = pureflash.flash_attn_func(x, x, x, softcap=softcap)
    out.sum().backward()
    assert out.eq(1).all()
"""
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": "/sbin", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        done.stderr.count("FallbackWarning: ") == 1 and "C compiler" in done.stderr and "Traceback" not in done.stderr
    )


def test_float32_follows_torchs_tf32_setting():
    q, k, v = (x.float() * 1.001 for x in random_on_gpu(*[(1, 100, 2, 64)] * 3))
    with pureflash.backend("triton"):
        true = pureflash.flash_attn_func(q, k, v)
        torch.set_float32_matmul_precision("high")
        try:
            rough = pureflash.flash_attn_func(q, k, v)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert_matches_oracle(true[0], q[0], k[0], v[0])
    assert 1e-5 < (rough - true).abs().max() < 2e-2


@pytest.mark.parametrize("splits", [0, 4])
def test_decode_graphs_replay_side_by_side_with_new_lengths_and_tables(splits):
    runs = []
    for seed in range(2):
        captured_with = CacheInputs(CacheCase((3000, 5, 700), page=16, splits=splits), torch.bfloat16, "cuda", seed)
        graph, out = captured(lambda given=captured_with.arguments: pureflash.flash_attn_with_kvcache(**given))
        replayed_with = CacheInputs(CacheCase((-1, 3000, 64), page=16, splits=splits), torch.bfloat16, "cuda", seed + 2)
        for name, x in replayed_with.arguments.items():
            if torch.is_tensor(x):
                captured_with.arguments[name].copy_(x)
        runs.append((torch.cuda.Stream(), graph, out, captured_with, replayed_with))
    torch.cuda.synchronize()
    for stream, graph, *_ in runs * 50:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for _, _, out, captured_with, replayed_with in runs:
        assert torch.equal(out, pureflash.flash_attn_with_kvcache(**replayed_with.arguments))
        torch.testing.assert_close(captured_with.pool, replayed_with.pool, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", [CacheCase(page=16, rotary=32, alibi=True), CacheCase(dim=59), CacheCase(sinks=True)])
def test_a_repeated_decode_call_reads_its_own_tensors(case):
    for seed in range(5):
        cache_cases.check(case, "triton", torch.bfloat16, "cuda", seed)


def test_decode_steps_see_the_step_before():
    """Each step's query and new keys are the last one's output, with no other kernel in between."""
    q, *caches = random_on_gpu((2, 1, 4, 128), *[(2, 2048, 4, 128)] * 2)
    lengths = torch.arange(1000, 1100, dtype=torch.int32, device="cuda")[:, None].repeat(1, 4)[:, :2]

    def steps(between):
        x, copies = q, [cache.clone() for cache in caches]
        for length in lengths:
            x = pureflash.flash_attn_with_kvcache(x, *copies, x, x, cache_seqlens=length)
            between()
        return x

    graph, out = captured(lambda: steps(lambda: None))
    graph.replay()
    assert torch.equal(out, steps(torch.cuda.synchronize))


@pytest.mark.parametrize("key_heads", [4, 1])
def test_repeated_passes_give_the_bits_of_those_in_full(kernel_target, key_heads):
    def passes(inputs):
        return attend_with_gradients(kernel_target, *inputs, deterministic=True)

    shapes = (2, 300, 4, 64), *[(2, 200, key_heads, 64)] * 2, (2, 300, 4, 64)
    layers = [[x * (1 + n / 8) for x in random_on_gpu(*shapes)] for n in range(12)]
    with dispatch.recording():
        expected = list(map(passes, layers))
    results = list(map(passes, layers[:4]))
    with mock.patch.object(launch.Kernel, "launch", side_effect=AssertionError("planned again")):
        results += map(passes, layers[4:])
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
