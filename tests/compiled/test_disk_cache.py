"""A kernel compiled by one process must be found by the next."""

import os
import subprocess
import sys

from support.processes import run_python


def test_a_kernels_key_does_not_depend_on_what_ran_before():
    def key_after(statement):
        code = f"from pureflash.backends.triton import host; {statement}; print(host.DQ.function.cache_key)"
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout

    assert key_after("pass") == key_after("host.FORWARD.function.cache_key, host.DKDV.function.cache_key")


def test_kernels_compile_where_the_cache_cannot_be_made(tmp_path):
    code = """
import os, pytest, triton
from unittest import mock
from pureflash.backends.shared import disk_cache, launch
from support import named, offline

compile = launch.Kernel.compile
with mock.patch.object(launch.Kernel, "compile", lambda *x: disk_cache.with_writable_cache(lambda: compile(*x))):
    with pytest.warns(match="cannot write to .*file/cache"):
        offline.compile_call("triton", "sm_80", "float16", named.dense(9, 9, dim=16, inference=True))
assert triton.knobs.cache.dir == os.environ["TRITON_CACHE_DIR"]
"""
    (tmp_path / "file").touch()
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "file/cache"), "TMPDIR": str(tmp_path)}
    assert "portable_forward" in run_python(tmp_path, "-c", code, sites=sys.path, **variables)
    assert not list(tmp_path.glob("pureflash-*"))
