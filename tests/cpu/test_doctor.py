"""`pureflash doctor`, on installations that are made up in a temporary folder."""

import importlib.util
import json
import pathlib
import shutil
import sys

import pytest
import torch

from pureflash import backends, cli, dispatch
from pureflash.backends import devices
from pureflash.diagnostics import hub_kernels, machine, probes, ways
from pureflash.errors import BuildError

CPU = torch.device("cpu")
OUR_FLASH_ATTN = pathlib.Path(__file__).parents[2] / "packages/flash-attn/src"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """It comes first on the path, and no other flash-attn or kernel is in sight."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(entry for entry in sys.path if "flash-attn" not in entry)])
    for module in ("flash_attn", "flash_attn_interface"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LOCAL_KERNELS", raising=False)
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()


def install(site, name, version):
    write(site / f"{name.replace('-', '_')}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")


def cache_kernel(site, repository, metadata):
    write(site / f"cache/kernels--{repository}/snapshots/1f2e/build/torch-cuda/metadata.json", json.dumps(metadata))


def test_the_report_and_its_exit_status(site, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(ways, "_SELECTORS", {"transformers": "its name"})
    monkeypatch.setattr(ways, "_IMPORTS", {})
    monkeypatch.setattr(probes, "run", lambda *arguments: None)
    assert cli.main(["doctor", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert torch.__version__ in text and "not hopper: it needs an NVIDIA GPU" in text and "No problem found." in text
    cache_kernel(site, "kernels-community--flash-attn2", {"version": 1})
    assert cli.main(["doctor", "--device", "cpu"]) == 1
    assert "Problem 1, Hub cache: " in capsys.readouterr().out
    assert cli.main(["doctor", "--device", "gpu"]) == 2


def test_a_cached_kernel_without_a_name(site, monkeypatch):
    cache_kernel(site, "kernels-community--flash-attn2", {"python-depends": []})
    cache_kernel(site, "kernels-community--rotary", {"name": "rotary"})
    (finding,) = hub_kernels.cached()
    assert "kernels-community/flash-attn2" in finding.state and "lacks `name`" in finding.state
    assert "pureflash build-hub DIR" in finding.fix
    monkeypatch.setenv("LOCAL_KERNELS", f"kernels-community/flash-attn2={site}")
    assert not list(hub_kernels.cached())


def test_the_hubs_own_cache_and_a_broken_huggingface_hub(site, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.delenv("KERNELS_CACHE")
    monkeypatch.setenv("HF_HUB_CACHE", str(site / "cache"))
    cache_kernel(site, "kernels-community--flash-attn2", {})
    (finding,) = hub_kernels.cached()
    assert "lacks `name`" in finding.state
    write(site / "huggingface_hub/__init__.py", "raise ImportError('no httpx')")
    (finding,) = hub_kernels.cached()
    assert "no httpx" in finding.state and finding.fix


@pytest.mark.parametrize(("setting", "state"), [("", "loads nothing"), ("a/b=absent", "which holds no kernel")])
def test_a_bad_local_kernels(monkeypatch, setting, state):
    monkeypatch.setenv("LOCAL_KERNELS", setting)
    finding = next(hub_kernels.loader())
    assert state in finding.state and finding.fix


def test_the_line_that_build_hub_prints_turns_the_loader_on(site, monkeypatch, capsys):
    assert next(hub_kernels.loader()).state.startswith("off")
    assert cli.main(["build-hub", str(site / "kernel")]) == 0
    monkeypatch.setenv("LOCAL_KERNELS", capsys.readouterr().out.partition("export LOCAL_KERNELS=")[2].strip())
    finding = next(hub_kernels.loader())
    if importlib.util.find_spec("kernels"):
        assert finding.state.startswith("on: kernels-community/flash-attn2 is pureflash") and not finding.fix
    else:
        assert finding.fix.startswith("pip install") and "kernels" in finding.fix


def test_a_release_of_kernels_that_transformers_ignores(site, monkeypatch):
    pytest.importorskip("transformers")
    write(site / "kernels/__init__.py", "def get_local_kernel(folder): ...")
    install(site, "kernels", "0.15.2")
    write(site / "kernel/build/torch-cpu/metadata.json", '{"name": "pureflash", "pureflash-version": "0.0.1"}')
    monkeypatch.setenv("LOCAL_KERNELS", f"kernels-community/flash-attn2={site / 'kernel'}")
    loader, mismatch = hub_kernels.loader()
    assert loader.state.startswith("on: ") and "renew" in loader.state and not loader.fix
    assert "0.15.2" in mismatch.state and mismatch.fix.startswith('pip install "kernels>=')


def test_build_hub_refuses_a_folder_in_use(site, capsys):
    write(site / "notes.txt", "mine")
    assert cli.main(["build-hub", str(site)]) == 2
    assert "did not write it" in capsys.readouterr().err and [path.name for path in site.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("print('hello'); raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c10')", "undefined symbol"),
        ("import os; os._exit(11)", "Python ended with status 11"),
    ],
)
def test_a_compiled_flash_attn_that_no_longer_imports(site, source, cause):
    write(site / "flash_attn/__init__.py", source)
    install(site, "flash-attn", "2.7.4")
    finding = ways._import_name("flash_attn")
    assert "flash-attn 2.7.4 does not import" in finding.state and cause in finding.state
    assert "pip install ./packages/flash-attn" in finding.fix


def test_whose_flash_attn_it_is(site):
    write(site / "flash_attn_interface.py", "def flash_attn_func(): ...")
    assert ways._import_name("flash_attn_interface").state.startswith("off, another package")
    pytest.importorskip("einops")
    shutil.copytree(OUR_FLASH_ATTN, site, dirs_exist_ok=True)
    install(site, "flash-attn", "2.8.3+pureflash")
    assert ways._import_name("flash_attn")[1:] == ("on: flash-attn 2.8.3+pureflash", None)


def test_a_library_that_cannot_be_registered(site):
    write(site / "diffusers/__init__.py", "")
    finding = ways._library("diffusers")
    assert "register() fails" in finding.state and "diffusers.models" in finding.state and finding.fix


def test_the_batching_wrapper_is_a_problem_only_where_it_is_reached():
    transformers = pytest.importorskip("transformers")
    fixes = [[bool(finding.fix) for finding in ways._batching_wrapper(reached)] for reached in (False, True)]
    assert fixes == ([[False], [True]] if transformers.__version__.startswith("5.17") else [[], []])


def test_a_forced_backend_that_cannot_serve():
    with dispatch.backend("hopper"):
        (finding,) = machine.typical_calls(CPU)
    assert "forced but cannot serve" in finding.state and "Unset PUREFLASH_BACKEND" in finding.fix


def test_a_torch_without_cuda_beside_a_driver(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    assert "CUDA build" in list(machine.hardware(CPU))[-1].fix


def test_an_h100_with_an_old_triton_and_no_compiler(monkeypatch):
    class Broken:
        def refusal(problem, upstream):
            return None

        def forward(problem):
            raise BuildError("no C compiler")

    monkeypatch.setattr(dispatch, "_load", dict.fromkeys(backends.NAMES, Broken).get)
    monkeypatch.setattr(dispatch, "_ranking", dispatch._ranking.__wrapped__)
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu((9, 0), 132, 232448))
    monkeypatch.setattr(devices, "triton_release", lambda: (3, 4))
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: "H100", raising=False)
    device, hopper, triton = machine.hardware(CPU)
    assert device.state == "cpu: H100, compute capability 9.0"
    assert "Triton 3.6" in hopper.state and "torch 2.10" in hopper.fix
    assert triton.state == "no C compiler" and triton.fix
