"""A repeated call launches what a call in full would. CPU tensors stand in for an H100's, and launches are logged."""

import concurrent.futures
import contextlib
import importlib
import weakref
from unittest import mock

import pytest
import torch
from support.architectures import SHARED_MEMORY
from support.cache_cases import CacheCase, CacheInputs
from support.cases import cumulative
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import pureflash
from pureflash import dispatch, fa3, replay, shortcut
from pureflash.backends import devices
from pureflash.backends.shared import launch

if torch.cuda.is_available() or devices.triton_release() < (3, 6):
    pytest.skip("it needs the hopper backend, and tests/gpu repeats calls on a real GPU", allow_module_level=True)
importlib.import_module("pureflash.backends.hopper")  # its kernels and the portable ones, before the stand-in


class Gpu:
    def __init__(self):
        self.launches, self.in_full = [], 0

    def load(self, kernel, device, arguments, variant):
        def start(programs, flat):
            leaves = tree_leaves(tree_map_only(torch.Tensor, torch.Tensor.data_ptr, flat))
            self.launches.append([kernel, variant, programs, *leaves])

        def encode(address, *rest):
            return address, [list(x) for x in rest[3:6]]

        self.in_full += 1
        formats = [(0, 0, 0, box) for box in variant.boxes()]
        return launch._Runner(lambda function, *given: function(*given), start, encode, formats)

    def trace(self, function, *arguments):
        """(the results' layouts and the launches, with places for addresses; whether none was planned anew)."""
        self.launches, self.in_full, scratch = [], 0, {}
        with Keeping() as mode:
            results = [x for x in tree_leaves(function(*arguments)) if x is not None]
        named = [replay._span(x) for x in (*tree_leaves(arguments), *results) if torch.is_tensor(x)]
        others = [replay._span(x) for x in tree_leaves(mode.kept) if torch.is_tensor(x)]

        def place(value):
            if type(value) is not int or not any(value in span for span in named + others):
                return "serial" if is_serial(value) else value
            found = [(number, value - span.start) for number, span in enumerate(named) if value in span]
            return found or ("scratch", scratch.setdefault(value, len(scratch)), value % 16)

        layouts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in results]
        return (layouts, [list(map(place, each)) for each in self.launches]), not self.in_full

    def repeats(self, function, *makers):
        """Whether the last call was repeated. Each has the arguments of a maker, and must be as it is in full."""
        for make in makers * 6 if len(makers) == 1 else makers:
            arguments = make()
            trace, repeated = self.trace(function, *arguments)
            with dispatch.recording():
                assert trace[1] and (not repeated or trace == self.trace(function, *arguments)[0])
        return repeated


def is_serial(value):
    return isinstance(value, int) and value < -(2**61)


class Keeping(TorchDispatchMode):
    """Keeps all tensors, so that an address means one of them. Calls stay eager."""

    def __enter__(self):
        self.kept, replay._thread.modes = [], 1
        return super().__enter__()

    def __exit__(self, *error):
        replay._thread.modes = 0
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.kept.append(op(*args, **kwargs or {}))
        return self.kept[-1]


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(launch.Kernel, "_interpreted", property(lambda _: False), raising=False)
    monkeypatch.setattr(launch.Kernel, "_load", lambda *arguments: gpu.load(*arguments))
    monkeypatch.setattr(devices, "_describe", lambda _: devices.Gpu((9, 0), 132, SHARED_MEMORY["sm_90"]))
    monkeypatch.setattr(replay, "_thread", replay._Thread())
    monkeypatch.setattr(shortcut, "_routes", {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True)))
        for cached in (devices.gpu, dispatch._ranking):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield gpu


def blank(*shapes, dtype=torch.bfloat16):
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


def qkv(key_heads=4, dim=64, dtype=torch.bfloat16):
    return blank((2, 300, 4, dim), *[(2, 400, key_heads, dim)] * 2, dtype=dtype)


def packed():
    return *blank(*[(700, 4, 64)] * 3), cumulative([300, 400], "cpu"), cumulative([400, 300], "cpu"), 400, 400


def gradients(function, **options):
    def both_passes(dout, *arguments):
        leaves = [x.detach().requires_grad_() for x in arguments[:3]]
        out = function(*leaves, *arguments[3:], **options)
        return out, torch.autograd.grad(out, leaves, dout)

    return both_passes


def with_dout(make):
    return lambda: (torch.empty_like((arguments := make())[0]), *arguments)


attend = pureflash.flash_attn_func
REPEATED = {
    "dense": (attend, qkv),
    "float32": (attend, lambda: qkv(dtype=torch.float32)),
    "with the LSE": (lambda *x: attend(*x, causal=True, return_lse=True), qkv),
    "fast_softmax": (lambda *x: attend(*x, fast_softmax=True), qkv),
    "a mask": (lambda q, k, v, mask: attend(q, k, v, attn_mask=mask), lambda: (*qkv(), *blank((300, 400)))),
    "dropout": (lambda *x: attend(*x, 0.1), qkv),
    "sinks to cast": (lambda q, k, v, sinks: attend(q, k, v, s_aux=sinks), lambda: (*qkv(), *blank(4))),
    "qkvpacked": (pureflash.flash_attn_qkvpacked_func, lambda: blank((2, 300, 3, 4, 64))),
    "parts of one tensor": (attend, lambda: blank((2, 300, 3, 4, 64))[0].unbind(2)),
    "varlen": (pureflash.flash_attn_varlen_func, packed),
    "FA3": (fa3.flash_attn_func, qkv),
    "raw": (pureflash.fwd, qkv),
    "raw varlen": (pureflash.varlen_fwd, lambda: packed()[:5]),
    "raw backward": (pureflash.bwd, lambda: (*blank(*[(2, 300, 4, 64)] * 5), torch.empty(2, 4, 300))),
    "SDPA": (pureflash.scaled_dot_product_attention, lambda: blank(*[(2, 4, 300, 64)] * 3)),
    "SDPA without heads": (pureflash.scaled_dot_product_attention, lambda: blank(*[(2, 300, 64)] * 3)),
    "gradients": (gradients(attend), with_dout(qkv)),
    "gradients of shared heads": (gradients(attend), with_dout(lambda: qkv(key_heads=1))),
    "gradients of wide heads": (gradients(attend), with_dout(lambda: qkv(dim=256))),
    "gradients with dropout": (gradients(attend, dropout_p=0.1), with_dout(qkv)),
    "gradients of varlen": (gradients(pureflash.flash_attn_varlen_func), with_dout(packed)),
    "gradients of SDPA": (gradients(pureflash.scaled_dot_product_attention), lambda: blank(*[(2, 4, 300, 64)] * 4)),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", REPEATED)
def test_these_are_repeated(gpu, name, mode):
    with contextlib.nullcontext() if "gradients" in name else mode():
        assert gpu.repeats(*REPEATED[name])


@pytest.mark.parametrize(
    "case",
    [
        CacheCase(page=16, rotary=32, alibi=True),
        CacheCase(queries=(1, 2, 1, 1), new=(1, 2, 1, 1), page=16),
        CacheCase((600,) * 40, page=16, prefix=512),
        CacheCase(queries=300, new=300, page=16),
    ],
)
def test_calls_on_a_cache_are_repeated(gpu, case):
    function = (fa3 if case.is_fa3 else pureflash).flash_attn_with_kvcache
    assert gpu.repeats(lambda given: function(**given), lambda: [CacheInputs(case, torch.bfloat16, "cpu").arguments])


def test_a_compiled_call_is_repeated(gpu):
    torch._dynamo.reset()
    compiled, arguments = gradients(torch.compile(attend, backend="aot_eager", fullgraph=True)), with_dout(qkv)
    for _ in range(4):
        gpu.launches, gpu.in_full = [], 0
        compiled(*arguments())
    assert gpu.launches and not gpu.in_full


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("make", [lambda: qkv(dim=59), lambda: [x[..., ::2] for x in qkv(dim=128)]])
def test_a_call_that_copies_is_not_repeated(gpu, make, mode):
    with mode():
        assert not gpu.repeats(attend, make)


def test_tensors_that_were_one_may_part(gpu):
    def same():
        return blank((2, 300, 4, 64)) * 3

    def apart():
        return blank(*[(2, 300, 4, 64)] * 3)

    assert gpu.repeats(attend, same, same, same, same, apart, apart, same)


def test_tensors_that_overlap_anew_are_not_recorded_anew(gpu):
    (x,) = blank((2, 400, 4, 64))
    with mock.patch.object(replay, "_Recorder", wraps=replay._Recorder) as recorder:
        gpu.repeats(attend, *[lambda n=n: (x[:, :300], x[:, n : n + 300], x[:, n : n + 300]) for n in range(16)])
    assert 0 < recorder.call_count <= 4  # twice by the function, and twice by the pass within it


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("dtype", "setting"),
    [
        (torch.float32, tf32),
        (torch.float32, lambda: torch.autocast("cpu")),
        (torch.bfloat16, lambda: pureflash.backend("triton")),
    ],
)
def test_a_setting_of_the_process_is_followed(gpu, dtype, setting):
    assert gpu.repeats(attend, lambda: qkv(dtype=dtype))
    before, _ = gpu.trace(attend, *qkv(dtype=dtype))
    with setting():
        assert gpu.trace(attend, *qkv(dtype=dtype))[0] != before


def test_a_setting_in_a_tensor_is_read_each_time(gpu):
    left = torch.tensor(5)
    gpu.repeats(lambda *x: attend(*x, window_size=(left.add_(0), 0)), qkv)
    left += 1
    assert not gpu.trace(lambda *x: attend(*x, window_size=(left, 0)), *qkv())[1]


def test_a_gradient_is_recorded_after_calls_without(gpu):
    q, k, v = qkv()
    v.requires_grad_()
    with torch.no_grad():
        assert gpu.repeats(attend, lambda: (q, k, v))
    assert attend(q, k, v).requires_grad


def test_checkpointing_finds_the_same_tensors_saved(gpu):
    function = gradients(lambda *x: checkpoint(pureflash.scaled_dot_product_attention, *x, use_reentrant=False))
    assert [gpu.trace(function, *blank(*[(2, 4, 300, 64)] * 4))[1] for _ in range(5)][-1]


def test_each_alarm_has_its_own_value(gpu):
    for _ in range(5):
        attend(*qkv(), fast_softmax=True)
    values = [x for each in gpu.launches for x in each if is_serial(x)]
    assert values[::2] == values[1::2] and len(set(values)) == 5


def test_no_tensor_is_kept(gpu):
    for _ in range(4):
        given = qkv()
        references = [weakref.ref(x) for x in (*given, *attend(*given, return_lse=True))]
        del given
        assert not any(reference() is not None for reference in references)


def test_threads_share_no_arguments(gpu):
    assert gpu.repeats(attend, qkv)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert not pool.submit(gpu.trace, attend, *qkv()).result()[1]


def test_the_tables_are_bounded(gpu, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SIGNATURES", 4)
    for length in range(20):
        gpu.repeats(attend, lambda n=length: blank(*[(1, 300 + n, 4, 64)] * 3))
    assert len(replay._thread.replays) <= 4 and len(replay._thread.hopeful) <= 4


@pytest.mark.parametrize("cut", [lambda lse: lse[1:], lambda lse: lse.nan_to_num()[1:], lambda lse: lse.sum(0).mT])
def test_a_result_is_never_that_of_an_earlier_call(gpu, cut):
    function = replay.repeated(differentiable=False)(lambda *x: cut(attend(*x, return_lse=True)[1]))
    results = [function(*qkv()) for _ in range(5)]
    assert len({x.data_ptr() for x in results}) == 5 and len({(x.shape, x.stride()) for x in results}) == 1
