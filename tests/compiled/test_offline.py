"""The kernels compile for GPUs that are not here, and fit in them.

A pairwise sample of Triton, architecture and call runs by default, and `--full-matrix` runs all. Besides the installed
Triton, each one in `.venv-older/tritons/` is tried, with that environment's Python (see docs/contributing.md).
"""

import dataclasses
import importlib.metadata
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
from support.architectures import SHARED_MEMORY
from support.cache_cases import CacheCase
from support.named import NAMED, dense, packed
from support.processes import ROOT

OLDER = ROOT / ".venv-older"
# The Python that imports each release, and from where.
TRITONS = {importlib.metadata.version("triton"): (sys.executable, sys.path)} | {
    folder.name: (OLDER / "bin/python", [folder, ROOT / "src", ROOT / "tests"])
    for folder in sorted(OLDER.glob("tritons/*"))
}
LINKER = shutil.which("/opt/rocm/llvm/bin/ld.lld") or shutil.which("ld.lld-19") or ""
MASKED = {"mask": "additive", "alibi": "heads", "sinks": True, "lse_gradient": True}
CALLS = [
    *(("bfloat16", dense(9, 9, dim=dim)) for dim in (64, 128, 256, 512)),
    ("float16", dense(9, 9, dim=192, dim_v=128, dropout=0.1)),
    ("float16", packed(dim=80, page=6, leftpad=2, unused_keys=1, softcap=9.0)),
    ("bfloat16", NAMED["everything"]),
    ("bfloat16", dense(9, 9, dim=256, **MASKED)),
    ("float32", dense(9, 9, dim=128, mask="bool")),
    ("float32", dense(9, 9, dim=512)),
    ("float32", NAMED["everything"]),
    ("float16", dense(60, 60, batch=256, key_heads=4, mask="additive")),
    ("bfloat16", dense(20, 99, batch=256, key_heads=4, dim=72)),
    ("bfloat16", CacheCase(dim=128, page=16, rotary=64, sinks=True)),
    ("float16", CacheCase(dim=256, queries=20, shuffled_rows=True, leftpad=True, softcap=9.0, alibi=True)),
    ("float32", CacheCase(dim=507)),
]
TUNED_HOPPER_CALLS = list(itertools.product(("bfloat16", "float16"), (dense(9, 9, dim=64), dense(9, 9, dim=128))))
OTHER_HOPPER_CALLS = [
    ("bfloat16", packed(dim=128)),
    ("float16", packed(dim=64, deterministic=True)),
    ("bfloat16", packed(dim=128, page=16, sinks=True)),
    ("bfloat16", dense(9, 9, dim=128, softcap=3.0, alibi="heads")),
    ("bfloat16", dense(9, 9, dim=96, chunk=4)),
    ("bfloat16", dense(9, 9, dim=256)),
    ("bfloat16", dense(9, 9, dim=128, mask="bool", dropout=0.1)),
    ("bfloat16", dense(9, 9, dim=192, dim_v=128)),
    ("bfloat16", CacheCase(queries=140, new=140, shuffled_rows=True, leftpad=True)),
]
MORE_CALLS = [
    (dtype, dense(9, 9, dim=dim, **options))
    for dtype, dim, options in itertools.product(("float16", "float32"), (32, 64, 128, 256, 512), ({}, MASKED))
]


def release(version):
    return tuple(int(part) for part in version.split(".")[:2])


HOPPER_TRITONS = [version for version in TRITONS if release(version) >= (3, 6)]


def compile_calls(version, calls):
    python, sites = TRITONS[version]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sites))
    environment.setdefault("TRITON_HIP_LLD_PATH", LINKER)
    listing = json.dumps([(*rest, dataclasses.asdict(case)) for *rest, case in calls])
    command = [python, "-m", "support.offline"]
    done = subprocess.run(command, input=listing, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(records) >= len(calls)
    assert [r for r in records if r["shared"] > SHARED_MEMORY[r["architecture"]]] == []
    return records


@pytest.mark.parametrize("version", HOPPER_TRITONS)
@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "options"])
def test_hopper_kernels_fit_in_registers(version, tuned, pytestconfig):
    """The tuned forward variants spill nothing. Elsewhere ptxas may keep a few words on the stack."""
    calls, turn = TUNED_HOPPER_CALLS if tuned else OTHER_HOPPER_CALLS, HOPPER_TRITONS.index(version)
    if not pytestconfig.getoption("full_matrix"):  # both head sizes in one type, or this Triton's share of the options
        calls = calls[turn % 2 * 2 :][:2] if tuned else calls[turn :: len(HOPPER_TRITONS)]
    for record in compile_calls(version, [("hopper", "sm_90", *call) for call in calls]):
        strict = tuned and record["kernel"] == "hopper_forward" and release(version) < (3, 9)
        assert not record["serialised"] and record["spilled"] <= (0 if strict else 128), record
        assert not record["idle_barriers"] and not record["unset"], record


@pytest.mark.parametrize("version", HOPPER_TRITONS)
def test_all_options_at_once_fit_beside_the_largest_tiles(version):
    """The arguments reach the warps through shared memory."""
    case = packed(dim=64, mask="additive", frozen_mask=True, alibi="batch", dropout=0.1)
    assert "hopper_backward" in [r["kernel"] for r in compile_calls(version, [("hopper", "sm_90", "float16", case)])]


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("version", TRITONS)
def test_portable_kernels_fit(version, architecture, pytestconfig):
    if architecture == "gfx942" and release(version) < (3, 5) and not LINKER:
        pytest.skip("this Triton needs a linker for AMD: ROCm's, or Debian's lld-19")
    # Stepping through the calls like this gives every pair of Triton, architecture and call.
    first = list(TRITONS).index(version) + list(SHARED_MEMORY).index(architecture)
    calls = CALLS + MORE_CALLS if pytestconfig.getoption("full_matrix") else CALLS[first % len(TRITONS) :: len(TRITONS)]
    records = compile_calls(version, [("triton", architecture, *call) for call in calls])
    assert [record for record in records if record.get("unset")] == []
