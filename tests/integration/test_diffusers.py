"""diffusers gives with our backend, and with its flash backends on pureflash, what it gives with its native one."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import pureflash
from pureflash import ops

diffusers = pytest.importorskip("diffusers")
dispatcher = pytest.importorskip("diffusers.models.attention_dispatch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
TEXT, IMAGE = 7, 36


@pytest.fixture(autouse=True)
def registered():
    pureflash.register("diffusers")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def flux(backend, dtype=torch.float32):
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    model.set_attention_backend(backend)
    return model.to(DEVICE, dtype)


def denoise(model, mask=None, dtype=torch.float32):
    return model(
        *(normal(*shape).to(dtype) for shape in ((2, IMAGE, 8), (2, TEXT, 16), (2, 16))),
        timestep=torch.tensor([0.2, 0.9], device=DEVICE),
        img_ids=normal(IMAGE, 3) * 5,
        txt_ids=normal(TEXT, 3) * 0,
        joint_attention_kwargs={"attention_mask": mask},
    ).sample


def assert_trains_like_native(backend, package, mask):
    results = []
    with package.dispatch.recording() as served:
        for model in (flux(backend), flux("native")):
            out = denoise(model, mask)
            results.append((out, torch.autograd.grad(out.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results, **CLOSE)
    assert len(served) == 4  # two blocks, two passes


def assert_as_close_as_native(backend):
    with torch.no_grad():
        exact = denoise(flux("native"))
        ours, native = (denoise(flux(name, torch.bfloat16), dtype=torch.bfloat16) for name in (backend, "native"))
    assert (ours - exact).norm() <= 1.5 * (native - exact).norm()


def padding():
    return torch.arange(TEXT + IMAGE, device=DEVICE) < torch.tensor([[TEXT + IMAGE], [20]], device=DEVICE)


@pytest.mark.parametrize("masked", [False, True])
def test_flux(masked):
    assert_trains_like_native("pureflash", pureflash, padding() if masked else None)


def test_flux_in_bfloat16():
    assert_as_close_as_native("pureflash")


@pytest.mark.parametrize(("name", "masked"), [("flash", False), ("flash_varlen", False), ("flash_varlen", True)])
def test_flux_on_the_flash_backends(way, name, masked, monkeypatch):
    monkeypatch.setattr(dispatcher, "HF_HUB_OFFLINE", True)  # or it asks the Hub about the publisher
    backend = f"{name}_hub" if way.is_hub else name
    assert_trains_like_native(backend, way.package, padding() if masked else None)
    assert_as_close_as_native(backend)


@pytest.mark.parametrize(
    ("len_q", "options"),
    [
        (11, {"attn_mask": (2, 11)}),
        (2, {"attn_mask": (2, 11)}),  # as "native" does, we take it for padding
        (5, {"attn_mask": (5, 11)}),
        (5, {"attn_mask": (4, 5, 11)}),
        (5, {"attn_mask": (2, 1, 1, 11)}),
        (5, {"attn_mask": (2, 4, 5, 11), "scale": 0.3}),
        (11, {"is_causal": True}),
        (5, {"is_causal": True}),
        (17, {"is_causal": True, "scale": 0.3}),
    ],
)
@pytest.mark.parametrize("boolean", [False, True])
def test_options_mean_what_they_mean_to_native(len_q, options, boolean):
    if "attn_mask" in options:
        mask = normal(*options["attn_mask"])
        options = options | {"attn_mask": mask > -0.8 if boolean else mask}
    q, (k, v) = normal(2, len_q, 4, 16), normal(2, 2, 11, 2, 16)
    results = [
        dispatcher.dispatch_attention_fn(q, k, v, enable_gqa=True, backend=name, **options)
        for name in ("pureflash", "native")
    ]
    torch.testing.assert_close(*results, **CLOSE)


def test_dropout_the_window_and_the_lse_reach_the_core():
    q, k, v = normal(3, 2, 11, 2, 16)
    extras = {"window_size": (2, 1), "return_lse": True}
    torch.manual_seed(0)
    results = dispatcher.dispatch_attention_fn(q, k, v, dropout_p=0.3, attention_kwargs=extras, backend="pureflash")
    torch.manual_seed(0)
    torch.testing.assert_close(results, pureflash.flash_attn_func(q, k, v, 0.3, **extras), rtol=0, atol=0)


def test_the_context_manager_selects_it():
    model = flux("native")
    model.reset_attention_backend()
    with diffusers.attention_backend("pureflash"), mock.patch.object(ops, "attend", wraps=ops.attend) as spy:
        denoise(model)
    assert spy.call_count == 2


def test_a_model_on_it_can_be_copied_and_compiled():
    model = flux("pureflash")
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    with torch.no_grad(), pureflash.dispatch.recording() as served:
        compiled = denoise(torch.compile(twin, fullgraph=True, backend="aot_eager"), padding())
    assert len(served) == 2
    torch.testing.assert_close(compiled, denoise(model, padding()), **CLOSE)


@pytest.mark.parametrize("extras", [{"return_lse": True}, {"window_size": (2, 0)}])
def test_an_unclear_alignment_is_refused(extras):
    q, k = normal(1, 4, 2, 8), normal(1, 6, 2, 8)
    with pytest.raises(pureflash.InputError, match="as many queries as keys"):
        dispatcher.dispatch_attention_fn(q, k, k, is_causal=True, attention_kwargs=extras, backend="pureflash")


def test_context_parallelism_is_refused():
    x, config = normal(1, 4, 2, 8), diffusers.ContextParallelConfig(ring_degree=2)
    with pytest.raises(pureflash.InputError, match="no context parallelism"):
        dispatcher.dispatch_attention_fn(x, x, x, backend="pureflash", parallel_config=config)
