"""The doctor's findings on Hugging Face's `kernels`: what LOCAL_KERNELS replaces, and what is in the cache."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import __version__
from ..integrations.hub import NAME
from . import probes
from .findings import Finding, installed_version

SUBJECT = "Hub loader"
REPLACED = "kernels-community/flash-attn2"
_SWITCH = f"pureflash build-hub DIR && export LOCAL_KERNELS={REPLACED}=DIR"


def loader() -> Iterator[Finding]:
    for entry in _entries():
        if "=" not in entry:
            state = f"LOCAL_KERNELS has the entry {entry!r}, so kernels loads nothing"
            yield Finding(SUBJECT, state, "Unset it, or write it as org/name=DIR, with : between entries.")
            return
    is_replaced = False
    for repository, folder in _overrides().items():
        variants = [*folder.glob("build/*/metadata.json"), *folder.glob("*/metadata.json"), folder / "metadata.json"]
        if ours := [metadata for metadata in map(_read, variants) if metadata.get("name") == NAME]:
            is_replaced = True
            yield _replacement(repository, folder, ours[0].get("pureflash-version"))
        elif not any(map(Path.is_file, variants)):
            state = f"LOCAL_KERNELS points {repository} at {folder}, which holds no kernel"
            yield Finding(SUBJECT, state, f"Correct the path, or run: pureflash build-hub {folder}")
    if not is_replaced:
        yield Finding(SUBJECT, f"off; to turn it on: {_SWITCH}")
    elif importlib.util.find_spec("transformers"):
        yield from _fit_with_transformers()


def _fit_with_transformers() -> Iterator[Finding]:
    with contextlib.suppress(probes.Failed):  # a transformers that does not import has its own line
        if wanted := probes.run(probes.kernels_wanted):
            state = f"transformers uses only {wanted}, and finds {installed_version('kernels') or 'none'}"
            yield Finding("kernels", state, f'pip install "{wanted}"')


def _replacement(repository: str, folder: Path, version: str | None) -> Finding:
    if importlib.util.find_spec("kernels") is None:
        return Finding(SUBJECT, "LOCAL_KERNELS is set, but kernels is not installed", "pip install kernels")
    try:
        probes.run(probes.load_kernel, str(folder))
    except probes.Failed as error:
        return Finding(SUBJECT, f"{folder} does not load: {error}", "Write it again: pureflash build-hub NEW_DIR")
    age = "" if version == __version__ else f"; build-hub would renew it to {__version__}"
    return Finding(SUBJECT, f"on: {repository} is pureflash {version}, from {folder}{age}")


def cached() -> Iterator[Finding]:
    """The snapshots that today's loader cannot read, unless LOCAL_KERNELS stands in front of them."""
    cache = os.environ.get("KERNELS_CACHE")
    if not cache and importlib.util.find_spec("huggingface_hub"):
        try:
            cache = probes.run(probes.hub_cache)
        except probes.Failed as error:
            yield Finding("Hub cache", f"huggingface_hub does not import: {error}", "Install huggingface_hub again.")
    files = Path(cache).glob("*--*/snapshots/*/build/*/metadata.json") if cache else ()
    for snapshot in sorted({file.parents[2] for file in files if "name" not in _read(file)}):
        repository = "/".join(snapshot.parents[1].name.split("--")[1:])
        if repository not in _overrides():
            state = f"the metadata of {repository} in {snapshot} lacks `name`, so kernels 0.14.1 and later refuse it"
            fix = "Ask for a newer version of that kernel, and delete that folder."
            yield Finding("Hub cache", state, fix + f" Or replace it: {_SWITCH}" * (repository == REPLACED))


def _entries() -> list[str]:
    return os.environ["LOCAL_KERNELS"].split(":") if "LOCAL_KERNELS" in os.environ else []


def _overrides() -> dict[str, Path]:
    return {name: Path(folder) for name, _, folder in (entry.partition("=") for entry in _entries())}


def _read(metadata: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
