"""A cache that Triton cannot write to costs a warning and a compile, but not the fast kernels."""

import sys

import pytest
from support import stress
from support.processes import run_python

# Permissions do not bind root, so an audit hook plays the read-only file system.
PROGRAM = """
import errno, os, sys, warnings
import torch, pureflash
from support import draws, stress

def refuse(event, arguments):
    writes = event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(arguments[0]).startswith(sys.argv[1]):
        raise OSError(errno.EROFS, "Read-only file system", arguments[0])

if sys.argv[1:]:
    sys.addaudithook(refuse)
warnings.showwarning = lambda message, *_: print(message)
warnings.simplefilter("error", pureflash.FallbackWarning)
stress.check(draws.PREFILL, None, torch.bfloat16)
"""


def warnings_with(cache, folder, read_only=False):
    arguments = [str(cache)] * read_only
    output = run_python(folder, "-c", PROGRAM, *arguments, sites=sys.path, TRITON_CACHE_DIR=str(cache))
    return output.count("set TRITON_CACHE_DIR")


def test_a_missing_cache_is_made_and_then_serves_read_only(tmp_path):
    cache = tmp_path / "not" / "there"
    assert warnings_with(cache, tmp_path) == 0
    assert cache.exists() or stress.DEVICE == "cpu"
    assert warnings_with(cache, tmp_path, read_only=True) == 0


@pytest.mark.parametrize("obstacle", ["mkdir", "touch"], ids=["read-only", "under a file"])
def test_a_cache_that_cannot_be_filled(tmp_path, obstacle):
    getattr(home := tmp_path / "home", obstacle)()
    assert warnings_with(home / "cache", tmp_path, read_only=home.is_dir()) == (stress.DEVICE == "cuda")
