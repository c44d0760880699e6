"""The kernel repository, loaded by whichever release of `kernels` is installed."""

import json
import pathlib
import shutil
from unittest import mock

import pytest
import torch
from support import oracle
from support.processes import run_python

import pureflash
from pureflash.integrations import hub

REPOSITORY = "kernels-community/flash-attn2"
FUNCTIONS = [f"flash_attn_{a}{b}func" for a in ("", "varlen_") for b in ("", "qkvpacked_", "kvpacked_")]
FUNCTIONS += ["flash_attn_with_kvcache", "fwd", "varlen_fwd", "bwd", "varlen_bwd", "fwd_kvcache"]


@pytest.fixture
def load(monkeypatch):
    kernels = pytest.importorskip("kernels")

    def get_kernel(folder):
        monkeypatch.setenv("LOCAL_KERNELS", f"{REPOSITORY}={folder}")
        return kernels.get_kernel(repo_id=REPOSITORY, revision=None, version=1, trust_remote_code=False)

    return get_kernel


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_has_all_that_the_compiled_kernel_has(load, repository):
    kernel = load(repository)
    assert {*FUNCTIONS, "bert_padding", "flash_attn_interface"} <= set(kernel.__all__)
    functions = [getattr(kernel, name) for name in FUNCTIONS] + [kernel.bert_padding.unpad_input]
    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        functions += [getattr(kernel.flash_attn_interface, f"{x}_flash_attn_{name}") for x in ("", "_wrapped")]
    assert {function.__module__.partition(".")[0] for function in functions} == {kernel.__name__}
    assert kernel.flash_attn_func is kernel.fa2.flash_attn_func  # the core itself, so nothing is added to a call


def test_its_kernels_run_under_the_new_name(load, repository, target):
    kernel = load(repository)
    q, k, v = torch.randn(3, 2, 5, 4, 8, device=target.device, dtype=torch.float16)
    with kernel.backend(target.backend):
        out = kernel.fwd(q=q, k=k, v=v, is_causal=False)[0]
    exact, plain = (oracle.attend(*(x[1].to(dtype) for x in (q, k, v)))[0] for dtype in (torch.float64, q.dtype))
    oracle.assert_close("out", out[1], exact, plain, 2, q.dtype)


def test_each_copy_keeps_its_own_ops(load, repository):
    kernel, x = load(repository), torch.randn(1, 9, 2, 8)
    for package, other in ((kernel, pureflash), (pureflash, kernel)):
        with (
            package.dispatch.recording() as served,
            other.dispatch.recording() as strayed,
        ):
            torch.compile(package.flash_attn_func, fullgraph=True, backend="aot_eager")(x, x, x)
        assert (served, strayed) == (["torch"], [])


def test_it_needs_no_installed_pureflash_and_no_known_torch(repository, tmp_path):
    pytest.importorskip("kernels")
    code = f"""
import sys, torch
sys.modules.update(pureflash=None, tabulate=None)  # importing these now fails
import kernels
torch.__version__ = type(torch.__version__)("9.1.0")
kernel = kernels.get_kernel(repo_id="{REPOSITORY}", revision=None, version=1, trust_remote_code=False)
q, k, v = torch.randn(3, 1, 1, 2, 8, requires_grad=True)
out = kernel.flash_attn_func(q, k, v)
print(torch.allclose(out, v), torch.autograd.grad(out.sum(), v)[0].mean().item())
"""
    assert run_python(tmp_path, "-c", code, LOCAL_KERNELS=f"{REPOSITORY}={repository}").split() == ["True", "1.0"]


@pytest.mark.parametrize(
    ("variant", "built_for"),
    [("cpu", {}), ("cuda", {"cuda": "13.0"}), ("rocm", {"hip": "7.1.25424"}), ("xpu", {"xpu": "20250301"})],
)
def test_each_build_of_torch_finds_its_variant(load, repository, variant, built_for):
    versions = dict.fromkeys(("cuda", "hip", "rocm", "xpu")) | built_for
    with mock.patch.multiple(torch.version, create=True, **versions):
        kernel = load(repository)
    assert pathlib.Path(kernel.__file__).parent.name == f"torch-{variant}"


def test_the_id_follows_the_source(repository, tmp_path, monkeypatch):
    def ids(folder):
        return {json.loads(path.read_text())["id"] for path in folder.glob("build/*/metadata.json")}

    monkeypatch.setattr(hub, "_PACKAGE", shutil.copytree(hub._PACKAGE, tmp_path / "source"))
    hub.build(tmp_path / "kernel")
    assert ids(tmp_path / "kernel") == ids(repository) and len(ids(repository)) == len(hub.BACKENDS)
    (tmp_path / "source/merge.py").unlink()
    hub.build(tmp_path / "kernel")
    assert not ids(tmp_path / "kernel") & ids(repository) and not list(tmp_path.glob("kernel/build/*/merge.py"))


def test_building_again_keeps_what_lies_beside_the_build(tmp_path):
    hub.build(tmp_path)
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "notes.txt").write_text("mine too")
    before = contents(tmp_path)
    (tmp_path / "build/torch-cpu/__pycache__").mkdir()
    (tmp_path / "build/torch-cpu/__pycache__/ops.pyc").touch()
    hub.build(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("built", "name", "text"),
    [
        (False, "notes.txt", "mine"),
        (False, "README.md", "mine"),
        (False, "build/lib/x.py", "mine"),
        (False, "build/torch-cpu/metadata.json", '{"name": "pureflash", "digest": {"files": {}}}'),
        (True, "build/notes.txt", "mine"),
        (True, "build/torch-cuda/mine.py", "mine"),
        (True, "build/torch-cuda/ops.py", "edited"),
        (True, "build/torch-cuda/__pycache__/notes.txt", "mine"),
        (True, "build/torch-cuda/metadata.json", "[]"),
    ],
)
def test_it_overwrites_nothing_that_it_did_not_write(tmp_path, built, name, text):
    if built:
        hub.build(tmp_path)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(pureflash.InputError, match="name a new or empty folder"):
        hub.build(tmp_path)
    assert contents(tmp_path) == before


def edit_metadata(build):
    path = build / "torch-cpu/metadata.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 3'))


@pytest.mark.parametrize(
    "change",
    [
        edit_metadata,
        lambda build: shutil.copytree(build / "torch-cpu", build / "torch-npu"),
        lambda build: (build / "torch-cpu/link").symlink_to(build / "torch-cuda"),
        lambda build: build.symlink_to(build.rename(build.with_name("elsewhere"))),
    ],
    ids=["edited metadata", "copied variant", "link in a variant", "build is a link"],
)
def test_it_undoes_no_change_to_a_build(tmp_path, change):
    hub.build(tmp_path)
    change(tmp_path / "build")
    before = contents(tmp_path)
    with pytest.raises(pureflash.InputError, match="would be lost"):
        hub.build(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_and_the_package_itself_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(pureflash.InputError, match="did not write it"):
        hub.build(tmp_path / "file")
    monkeypatch.setattr(hub, "_PACKAGE", tmp_path)
    with pytest.raises(pureflash.InputError, match="inside the package"):
        hub.build(tmp_path / "kernel")


def test_a_failed_write_leaves_the_earlier_build(tmp_path):
    hub.build(tmp_path)
    before = contents(tmp_path)
    with mock.patch.object(pathlib.Path, "write_bytes", side_effect=[1, OSError("full")]), pytest.raises(OSError):
        hub.build(tmp_path)
    assert contents(tmp_path) == before


def test_it_builds_again_after_it_was_killed_or_its_build_was_deleted(tmp_path):
    code = f"""
import os, pathlib
from pureflash.integrations import hub
pathlib.Path.write_bytes = lambda *_: os._exit(0)
hub.build(pathlib.Path({str(tmp_path)!r}))
"""
    run_python(tmp_path, "-c", code)
    assert any(tmp_path.iterdir()) and not (tmp_path / "build").exists()
    hub.build(tmp_path)
    before = contents(tmp_path)
    shutil.rmtree(tmp_path / "build")
    hub.build(tmp_path)
    assert contents(tmp_path) == before
