"""The wheels."""

import subprocess
import sys
import zipfile

import pytest
from support.processes import ROOT, run_python


def built_wheel(project, folder):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, project]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
        return wheel.name, archive.namelist()


def test_the_wheel_is_pure_and_runs_the_benchmark_outside_the_checkout(tmp_path):
    name, files = built_wheel(ROOT, tmp_path)
    assert name.endswith("-py3-none-any.whl") and "pureflash/py.typed" in files
    assert all(file.startswith("pureflash") for file in files)  # so it never shadows a real flash_attn
    sites = [tmp_path / "site"]
    assert str(tmp_path) in run_python(tmp_path, "-c", "import pureflash; print(pureflash.__file__)", sites=sites)
    arguments = "-m", "pureflash", "bench", "--quick", "--device", "cpu", "--only", "L128"
    assert "pureflash (torch)" in run_python(tmp_path, *arguments, sites=sites)


def test_the_flash_attn_wheel_is_found_as_transformers_looks_for_it(tmp_path):
    built_wheel(ROOT / "packages/flash-attn", tmp_path)
    code = """
import importlib.metadata as metadata, flash_attn, flash_attn.bert_padding, flash_attn_2_cuda
print(*metadata.packages_distributions()["flash_attn"], metadata.version("flash-attn"), flash_attn.__version__)
"""
    found = run_python(tmp_path, "-c", code, sites=[tmp_path / "site", ROOT / "src"])
    assert found.split() == ["flash-attn", "2.8.3+pureflash", "2.8.3+pureflash"]


@pytest.mark.parametrize(
    ("distribution", "clients"), [("flash-attn", ["flash_names", "diffusers"]), ("flash-attn-3", ["flash_names"])]
)
def test_the_clients_work_on_a_distribution(tmp_path, distribution, clients):
    """They look for it when they are imported, so their tests run again in a new process."""
    built_wheel(ROOT / "packages" / distribution, tmp_path)
    tests = [f"tests/integration/test_{name}.py" for name in clients]
    options = "-o", "pythonpath=src tests", "-k", "(flash_names and not sinks) or flash_backends"
    run_python(ROOT, "-m", "pytest", "-q", *options, *tests, sites=[tmp_path / "site"], WAY_IN=distribution)
