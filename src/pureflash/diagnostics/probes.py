"""Tries other packages, each in a process of its own: importing a mismatched extension can kill the interpreter."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import integrations

SECONDS = 120
_MARK = "pureflash probe: "  # the packages may print too
_PROGRAM = f"""
import json, sys
sys.path[:], name, arguments = json.loads(sys.argv[1])
import {__name__} as probes
print("\\n{_MARK}" + json.dumps(probes.caught(name, arguments)), flush=True)
"""


class Failed(Exception):
    """What the probe raised, or how its process ended."""


def run(probe: Callable[..., Any], *arguments: str) -> Any:
    command = [sys.executable, "-c", _PROGRAM, json.dumps([sys.path, probe.__name__, arguments], default=str)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise Failed(f"no answer in {SECONDS} s") from None
    if _MARK not in done.stdout:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise Failed(f"Python ended with status {done.returncode} {last_line}".strip())
    result, error = json.loads(done.stdout.rpartition(_MARK)[2].partition("\n")[0])
    if error:
        raise Failed(error)
    return result


def caught(name: str, arguments: list[str]) -> tuple[Any, str | None]:
    try:
        return globals()[name](*arguments), None
    except Exception as error:
        return None, " ".join(f"{type(error).__name__}: {error}".split())


def is_ours(module: str) -> bool:
    function = getattr(importlib.import_module(module), "flash_attn_func", None)
    return getattr(function, "__module__", "").startswith(f"{__name__.partition('.')[0]}.")


def register(library: str) -> None:
    integrations.register(library)


def load_kernel(folder: str) -> None:
    importlib.import_module("kernels").get_local_kernel(Path(folder))


def hub_cache() -> str:
    return importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE


def kernels_wanted() -> str | None:
    """The releases of `kernels` that transformers takes, if the installed one is not among them."""
    utils = importlib.import_module("transformers.utils.import_utils")
    if utils.is_kernels_available():
        return None
    return f"kernels>={utils.KERNELS_MIN_VERSION},<{utils.KERNELS_MAX_VERSION}"
