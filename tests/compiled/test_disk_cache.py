"""A kernel compiled by one process must be found by the next."""

import os
import subprocess
import sys


def test_a_kernels_key_does_not_depend_on_what_ran_before():
    def key_after(statement):
        code = f"from pureflash.backends.triton import host; {statement}; print(host.DQ.function.cache_key)"
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout

    assert key_after("pass") == key_after("host.FORWARD.function.cache_key, host.DKDV.function.cache_key")
