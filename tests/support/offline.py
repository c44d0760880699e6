"""Compiles the kernels of a list of calls for a GPU that is not there. Prints one JSON record a kernel.

It is a program of its own, since a process has one Triton, which either interprets or compiles.
Standard input is a JSON list of [backend, architecture, dtype, the fields of a Case or a CacheCase].
"""

import importlib
import json
import pathlib
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pureflash.backends import devices
from pureflash.backends.shared.launch import Kernel
from pureflash.problem import Upstream

from .architectures import SHARED_MEMORY
from .cache_cases import CacheCase, CacheInputs
from .cases import Case, Inputs
from .descriptors import unset_descriptors


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture
        nvidia = architecture.startswith("sm_")
        self.target = GPUTarget("cuda", int(architecture[3:]), 32) if nvidia else GPUTarget("hip", architecture, 64)
        self.facts = devices.Gpu(divmod(self.target.arch, 10) if nvidia else None, 132, SHARED_MEMORY[architecture])

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.architecture  # Triton keeps a target for each device

    def get_current_stream(self, device):
        return 0


def machine_code(compiled):
    """Bytes of spilled registers, and whether ptxas ran out of them and made each tensor-core instruction wait."""
    if "cubin" not in compiled.asm:
        return {}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.kernel)
        cubin.flush()
        tool = pathlib.Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        flags = ["-res-usage", *["-sass"] * (compiled.metadata.target.arch == 90)]
        text = subprocess.run([tool, *flags, cubin.name], capture_output=True, text=True).stdout
    stack = re.search(r"STACK:(\d+)", text)  # an older cuobjdump cannot read the newest GPUs' code
    serialised = text.count("WARPGROUP.DEPBAR") >= text.count("HGMMA") > 0
    return {"spilled": stack and int(stack[1]), "serialised": serialised, "unset": unset_descriptors(text)}


def idle_barriers(compiled):
    """Those that no warp is given. Triton reuses their memory, and the GPU may then write their state over it."""
    text = compiled.asm["ttgir"]
    given = re.findall(r"%\w+", "".join(re.findall(r"ttg.warp_specialize\(.*?\)", text)))
    return [name for name in re.findall(r"(%\w+) = ttg.local_alloc .*x1xi64", text) if name not in given]


def compile_call(backend, architecture, dtype, case):
    gpu = AbsentGpu(architecture)
    triton.runtime.driver.set_active(gpu)
    devices.gpu.cache_clear()

    def report(kernel, device, programs, arguments, variant):
        compiled = kernel.compile(arguments, variant)
        record = {"kernel": compiled.name, "architecture": architecture, "dtype": dtype, "variant": repr(variant)}
        record |= {"shared": compiled.metadata.shared, "idle_barriers": idle_barriers(compiled)}
        print(json.dumps(record | machine_code(compiled)), flush=True)

    host = importlib.import_module(f"pureflash.backends.{backend}")
    problem = (CacheInputs if isinstance(case, CacheCase) else Inputs)(case, getattr(torch, dtype), "cpu").problem()
    with (
        mock.patch.object(Kernel, "launch", report),
        mock.patch.object(devices, "_describe", lambda _: gpu.facts),
        torch.no_grad(),
    ):
        out, lse = host.forward(problem)
        if problem.cache or not case.has_backward(backend):
            return
        upstream = Upstream(out, lse, out, lse if case.lse_gradient else None, case.trains_mask, case.sinks)
        if host.refusal(problem, upstream) is None:
            host.backward(problem, upstream)


if __name__ == "__main__":
    for backend, architecture, dtype, fields in json.load(sys.stdin):
        compile_call(backend, architecture, dtype, (CacheCase if "new" in fields else Case)(**fields))
