"""Writes this package as a kernel repository for Hugging Face's `kernels` library.

Each variant is a whole copy, which the library imports under the variant's id, so it needs no installed pureflash.
"""

import base64
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import InputError

NAME = "pureflash"
VERSION = 1  # of the interface; on the Hub it names the branch, v1
# The library picks by the build of torch, not by the hardware. Its "universal" type parses only from 0.19.
BACKENDS = ("cpu", "cuda", "metal", "rocm", "xpu")
_PACKAGE = Path(__file__).resolve().parents[1]
_METADATA = "metadata.json"
_SCRATCH = ".pureflash-build-"
_SUBMODULES = b"""
# Clients of the Hub kernel reach these as attributes.
from . import bert_padding, flash_attn_interface

__all__ += ["bert_padding", "flash_attn_interface"]
"""
_CARD = """---
license: apache-2.0
library_name: kernels
tags: [kernels]
---

# pureflash

FlashAttention in pure Python, with the interface of `kernels-community/flash-attn2`, for torch 2.8 or later on any
device. `pureflash build-hub` wrote the folder `build`.
"""


def build(folder: Path) -> None:
    """Writes the repository into `folder`, which must be new, empty, or one that this function wrote.

    Only `build/` is replaced, and only if nothing in it was added or changed since.
    """
    _check_writable(folder)
    files = {path.relative_to(_PACKAGE).as_posix(): path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))}
    files["__init__.py"] += _SUBMODULES
    folder.mkdir(parents=True, exist_ok=True)
    # Staged, so that a full disk leaves the earlier build whole.
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        staged = Path(scratch, "build")
        for backend in BACKENDS:
            metadata = json.dumps(_metadata(backend, files), indent=2).encode()
            for name, content in (files | {_METADATA: metadata}).items():
                path = staged / f"torch-{backend}" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        if (folder / "build").exists():
            (folder / "build").rename(Path(scratch, "earlier"))
        staged.rename(folder / "build")
    if not (folder / "README.md").exists():
        (folder / "README.md").write_text(_CARD, encoding="utf-8")


def _metadata(backend: str, files: dict[str, bytes]) -> dict[str, Any]:
    digests = {name: _digest(content) for name, content in files.items()}
    fields = {
        "name": NAME,
        "version": VERSION,
        "license": "Apache-2.0",
        "python-depends": [],  # the library refuses "triton" here; torch brings it
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": digests},
        "pureflash-version": __version__,
    }
    return {"id": _id(fields)} | fields


def _id(fields: dict[str, Any]) -> str:
    """The library keeps one module for an id, and our ops are named after the module."""
    return f"_{NAME}_{fields['backend']['type']}_{hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:12]}"


def _digest(content: bytes) -> str:
    return base64.b64encode(hashlib.sha256(content).digest()).decode()


def _check_writable(folder: Path) -> None:
    if folder.resolve().is_relative_to(_PACKAGE):
        raise InputError(f"{folder} is inside the package that is to be copied; name a folder elsewhere")
    if not folder.exists() or (folder.is_dir() and all(map(_is_leftover, folder.iterdir()))):
        return
    variants = sorted(folder.glob("build/*"))
    if not variants:
        raise InputError(f"{folder} exists, and build-hub did not write it; name a new or empty folder")
    links = [path for path in (folder / "build", *folder.glob("build/**/*")) if path.is_symlink()]
    if stranger := next(filter(None, [*links, *map(_stranger, variants)]), None):
        raise InputError(f"{stranger} is not as build-hub wrote it, and would be lost; name a new or empty folder")


def _is_leftover(path: Path) -> bool:
    """What remains of our work when the process was killed, or `build/` was deleted."""
    is_card = path.name == "README.md" and path.is_file() and path.read_text("utf-8", "replace") == _CARD
    return is_card or path.name.startswith(_SCRATCH)


def _stranger(variant: Path) -> Path | None:
    """Something in a variant that we did not write. Its metadata lists all that we did, and its id hashes that."""
    try:
        metadata = json.loads((variant / _METADATA).read_bytes())
        digests = dict(metadata["digest"]["files"])
        is_ours = metadata.pop("id") == _id(metadata) and variant.name == f"torch-{metadata['backend']['type']}"
    except (OSError, ValueError, LookupError, TypeError):
        return variant
    if not is_ours:
        return variant
    for path in sorted(variant.rglob("*")):
        name = path.relative_to(variant).as_posix()
        is_content = path.is_file() and name != _METADATA and not path.match("__pycache__/*.pyc")
        if is_content and digests.get(name) != _digest(path.read_bytes()):
            return path
    return None
