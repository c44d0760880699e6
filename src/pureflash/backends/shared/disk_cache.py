"""Triton cannot compile without writing to its cache. Where that is read-only, full or missing, we lend it another."""

import functools
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

import triton

_Built = TypeVar("_Built")
_lock = threading.Lock()  # Triton has one setting for the whole process


def with_writable_cache(build: Callable[[], _Built]) -> _Built:
    """The usual cache comes first each time, since a read-only one may hold the kernel."""
    try:
        return build()
    except OSError:
        with _lock:
            with triton.knobs.cache.scope():
                triton.knobs.cache.dir = _spare_folder().name
                built = build()
            _warn_once(triton.knobs.cache.dir)
        return built


@functools.cache
def _spare_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="pureflash-", ignore_cleanup_errors=True)


@functools.cache
def _warn_once(folder: str) -> None:
    warnings.warn(
        f"Triton cannot write to {folder}, so each process compiles pureflash's kernels anew; "
        "set TRITON_CACHE_DIR to a writable folder to keep them",
        stacklevel=2,
    )
