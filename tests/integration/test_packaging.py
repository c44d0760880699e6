"""The wheels, and the manual's examples."""

import os
import pathlib
import re
import subprocess
import sys
import zipfile

import pytest

ROOT = pathlib.Path(__file__).parents[2]


def built_wheel(project, folder):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, project]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
        return wheel.name, archive.namelist()


def run_python(folder, *arguments, sites):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sites))}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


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


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/serving.md", "docs/benchmarking.md"])
def test_the_examples_run(page):
    blocks, names = [block for block in examples(ROOT / page) if "from_pretrained" not in block], {}
    for block in blocks:
        exec(block, names)
    assert blocks and "pureflash" in names
