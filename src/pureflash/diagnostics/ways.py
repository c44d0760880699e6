"""The doctor's findings on the ways into pureflash from code that does not name it."""

import concurrent.futures
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import torch

from . import hub_kernels, probes
from .findings import Finding, installed_version

_IMPORTS = {"flash_attn": "flash-attn", "flash_attn_interface": "flash-attn-3"}
_SELECTORS = {"transformers": 'attn_implementation="pureflash2"', "diffusers": 'set_attention_backend("pureflash")'}


def ways_in() -> Iterator[Finding]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        hub = pool.submit(list, hub_kernels.loader())
        imports, libraries = pool.map(_import_name, _IMPORTS), pool.map(_library, _SELECTORS)
    replacements: list[Finding] = [*hub.result(), *imports]
    yield from replacements
    yield from libraries
    yield from hub_kernels.cached()
    yield from _batching_wrapper(any(finding.state.startswith("on:") for finding in replacements))
    yield from _own_modules()


def _import_name(module: str) -> Finding:
    subject, distribution = f"import {module}", _IMPORTS[module]
    switch = f"in a clone of pureflash, pip install ./packages/{distribution}"
    if importlib.util.find_spec(module) is None:
        return Finding(subject, f"off; to turn it on: {switch}")
    version = installed_version(distribution)
    try:
        is_ours = probes.run(probes.is_ours, module)
    except probes.Failed as error:
        state = f"{distribution} {version or 'of no version'} does not import with torch {torch.__version__}: {error}"
        return Finding(subject, state, f"pip uninstall {distribution}; then, {switch}")
    if not is_ours:
        return Finding(subject, f"off, another package has that name; to replace it: {switch}")
    if version is None:
        state = f"it is pureflash's, but transformers and diffusers look for the distribution {distribution}"
        return Finding(subject, state, f"Install it rather than put it on the path: {switch}")
    return Finding(subject, f"on: {distribution} {version}")


def _library(library: str) -> Finding:
    if importlib.util.find_spec(library) is None:
        return Finding(library, "not installed")
    try:
        probes.run(probes.register, library)
    except probes.Failed as error:
        return Finding(library, f"register() fails: {error}", f"Install a release of {library} that the manual names.")
    return Finding(library, f"ready: pureflash.register(), then {_SELECTORS[library]}")


def _batching_wrapper(is_reached: bool) -> Iterator[Finding]:
    """By its source, since not every release between the two that we test has been looked at."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return
    wrapper = Path(spec.origin).parent / "integrations" / "flash_paged.py"
    source = wrapper.read_bytes() if wrapper.is_file() else b""
    if b"def _paged_decode_forward" in source and b"softcap" not in source:
        state = (
            f"transformers {installed_version('transformers')} loses softcap (Gemma 2) and Mistral's window "
            'for every flash attention but "pureflash2"'
        )
        fix = f"Upgrade to transformers 5.27, or use pureflash.register() and {_SELECTORS['transformers']}."
        yield Finding("generate_batch", state, fix if is_reached else None)


def _own_modules() -> Iterator[Finding]:
    yield Finding("PyTorch's SDPA", "ready: pureflash.scaled_dot_product_attention")
    yield Finding("FA3's signatures", "ready: pureflash.fa3")
    caveat = "" if importlib.util.find_spec("yaml") else "; from_yaml needs: pip install pyyaml"
    yield Finding("module", f"ready: pureflash.nn.Attention{caveat}")
    has_groups = torch.distributed.is_available()
    yield Finding("several devices", "ready: pureflash.distributed" if has_groups else "this torch has no distributed")
