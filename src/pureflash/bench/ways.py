"""Times each public way in by the wall clock, eager and compiled, beside what PyTorch has for the same call."""

import functools
import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import fa2, fa3, kvcache, nn, raw, sdpa
from ..errors import InputError
from ..integrations import hub, register
from .contenders import OURS, Timed, aten
from .results import Result, failure, set_speedups
from .workloads import compare

FA2, SDPA = "torch-fa2", "torch-sdpa"
SIZES = {"tiny": (1, 128, 4, 64), "vit": (32, 197, 12, 64)}  # on a CPU, a batch is 2 at most
MODES, PASSES = ("eager", "compiled"), ("fwd", "both")
QUICKLY_COMPILED = ("tiny", "dense"), ("tiny", "kvcache")  # once compiled, every way is one of these two ops
LAYERS = 8  # calls in a step. As in a model, they share one hand-over to autograd's thread
BURST = 3e-3  # seconds
Function = Callable[..., Tensor]


class Way(NamedTuple):
    ours: Function
    sdpa: Function  # in float32 it is also the reference
    fa2: Function | None = None
    operands: Callable[..., Sequence[Tensor]] = lambda *qkv: qkv  # from (batch, length, heads, head size)
    trains: bool = True


def run(device: torch.device, quick: bool, only: str) -> list[Result]:
    results: list[Result] = []
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    with tempfile.TemporaryDirectory() as folder:
        built = _hub_build(Path(folder))
        for size, (batch, *rest) in SIZES.items():
            shape = min(batch, 2) if device.type == "cpu" else batch, *rest
            qkv = torch.randn(3, *shape, device=device, dtype=dtype, generator=torch.Generator(device).manual_seed(0))
            for (name, way), mode, passes in itertools.product(_ways(qkv[0], built).items(), MODES, PASSES):
                skipped = quick and mode == "compiled" and (size, name) not in QUICKLY_COMPILED
                workload = f"{size}_{mode}_{passes}_{name}"
                if only in workload and not skipped and (way.trains or passes == "fwd"):
                    results += _race(workload, way, qkv, mode == "compiled", passes == "both", 5 if quick else 15)
    if not results:
        raise InputError(f"no workload of the ways suite has {only!r} in its name")
    return results


def _ways(x: Tensor, built: Any) -> dict[str, Way]:
    batch, length, heads, dim = x.shape
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length
    packing, lengths = (offsets, offsets, length, length), offsets.diff()
    module = nn.Attention(nn.AttentionConfig(heads * dim, heads), device=x.device, dtype=x.dtype).requires_grad_(False)

    def layer(x: Tensor) -> Tensor:
        weights = [p.weight.to(x.dtype) for p in (module.q_proj, module.k_proj, module.v_proj, module.o_proj)]
        out = _sdpa(*(functional.linear(x, weight).unflatten(-1, (heads, dim)) for weight in weights[:3]))
        return functional.linear(out.flatten(-2), weights[3])

    ways = {
        "dense": Way(fa2.flash_attn_func, _sdpa, _fa2),
        "qkvpacked": Way(
            fa2.flash_attn_qkvpacked_func,
            lambda qkv: _sdpa(*qkv.unbind(2)),
            lambda qkv: _fa2(*qkv.unbind(2)),
            lambda *qkv: [torch.stack(qkv, 2)],
        ),
        "varlen": Way(
            lambda q, k, v: fa2.flash_attn_varlen_func(q, k, v, *packing),
            lambda *qkv: _sdpa(*(x.unflatten(0, (batch, length)) for x in qkv)).flatten(0, 1),
            lambda q, k, v: aten._flash_attention_forward(q, k, v, *packing, 0.0, False, False)[0],
            lambda *qkv: [x.flatten(0, 1) for x in qkv],
        ),
        "kvcache": Way(
            lambda q, k, v: kvcache.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),
            _sdpa,
            _fa2,
            lambda q, k, v: (q[:, :1], k, v),
            trains=False,
        ),
        "fa3": Way(fa3.flash_attn_func, _sdpa, _fa2),
        "raw": Way(lambda q, k, v: _Raw.apply(q, k, v) if q.requires_grad else raw.fwd(q, k, v)[0], _sdpa, _fa2),
        "hub": Way(built.flash_attn_func, _sdpa, _fa2),
        "sdpa": Way(
            sdpa.scaled_dot_product_attention,
            lambda q, k, v: functional.scaled_dot_product_attention(q, k, v),
            lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v)[0],
            _heads_first,
        ),
        "module": Way(module, layer, None, lambda q, k, v: [2 * q.flatten(-2)]),  # or the check could not fail
    }
    if importlib.util.find_spec("transformers"):
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        from ..integrations.transformers_attention import attention

        owner: Any = types.SimpleNamespace(is_causal=False)
        ways["transformers"] = Way(
            lambda q, k, v: attention(owner, q, k, v, None)[0],
            lambda q, k, v: sdpa_attention_forward(owner, q, k, v, None)[0],
            lambda *qkv: _fa2(*_heads_first(*qkv)),
            _heads_first,
        )
    if importlib.util.find_spec("diffusers"):
        from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

        register("diffusers")
        ours, native = (
            functools.partial(dispatch_attention_fn, backend=AttentionBackendName(name)) for name in (OURS, "native")
        )
        ways["diffusers"] = Way(ours, native)
    return ways


def _race(workload: str, way: Way, qkv: Tensor, compiled: bool, trains: bool, rounds: int) -> list[Result]:
    field = {OURS: way.ours, **({FA2: way.fa2} if way.fa2 and qkv.is_cuda else {}), SDPA: way.sdpa}
    results, clocks = {name: Result.on(qkv.device, workload, name) for name in field}, {}
    layers = [[x.clone().requires_grad_(trains) for x in way.operands(*qkv)] for _ in range(LAYERS)]
    wide = [x.detach().float().requires_grad_(trains) for x in layers[0]]
    dout = way.sdpa(*wide).detach().to(qkv.dtype) if trains else None
    expected = _step(way.sdpa, [wide], None if dout is None else dout.float())
    for name, function in field.items():
        try:
            function = torch.compile(function, dynamic=False, fullgraph=True) if compiled else function
            step = functools.partial(_step, function, layers, dout)
            step()
            results[name].ok, results[name].absmax = compare(step(), expected)
            clocks[name] = functools.partial(_burst, step, qkv, max(int(BURST / LAYERS / _burst(step, qkv, 1)), 1))
        except Exception as error:
            results[name].error = failure(error)
    tokens = expected[0].numel() / qkv[0, 0, 0].numel()
    samples = [[clock() for clock in clocks.values()] for _ in range(rounds)]
    for name, seconds in zip(clocks, map(statistics.median, zip(*samples, strict=True)), strict=True):
        results[name].p50_ms, results[name].tokens_per_s = seconds * 1e3, tokens / seconds
    set_speedups(results, list(field)[1])
    return list(results.values())


def _step(function: Function, layers: list[list[Tensor]], dout: Tensor | None) -> list[Tensor]:
    """The last layer's output, and with `dout` its gradients."""
    outs = [function(*operands) for operands in layers]
    if dout is None:
        return outs[-1:]
    gradients = torch.autograd.grad(outs, [x for operands in layers for x in operands], [dout] * len(outs))
    return [outs[-1], *gradients[-len(layers[-1]) :]]


def _burst(step: Timed, x: Tensor, steps: int) -> float:
    """Seconds a call: the host's or the device's, whichever is slower."""
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - start) / steps / LAYERS


def _heads_first(*qkv: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in qkv]


def _sdpa(*qkv: Tensor) -> Tensor:
    q, k, v = _heads_first(*qkv)
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def _fa2(*qkv: Tensor) -> Tensor:
    return aten._flash_attention_forward(*qkv, None, None, qkv[0].shape[1], qkv[1].shape[1], 0.0, False, False)[0]


class _Raw(torch.autograd.Function):
    """As the clients of the raw ops have it."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse, _, _ = raw.fwd(q, k, v)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> Any:
        return raw.bwd(douts[0], *ctx.saved_tensors)[:3]


def _hub_build(folder: Path) -> Any:
    """Imported as the `kernels` library does it. The name is new each time, since the folder is."""
    hub.build(folder)
    spec: Any = importlib.util.spec_from_file_location(f"_{folder.name}", folder / "build/torch-cpu/__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
