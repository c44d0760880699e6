"""Reads a YAML file of settings. Only this module imports PyYAML."""

import os
from typing import Any

from ..errors import InputError

try:
    import yaml  # type: ignore[import-untyped, unused-ignore]
except ImportError as error:
    raise ImportError("AttentionConfig.from_yaml needs PyYAML: pip install pyyaml") from error

MAX_BYTES = 2**16
_FORM = "Write `key: value` lines in UTF-8, with no code fence, no tabs and no no-break spaces."


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would let the last of two equal keys win."""
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise InputError(f"line {key.start_mark.line + 1} gives the key {name} a second time")
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_mapping(path: str | os.PathLike[str]) -> dict[Any, Any]:
    if (size := os.path.getsize(path)) > MAX_BYTES:
        raise InputError(f"it has {size} bytes; the limit for a file of settings is {MAX_BYTES}")
    try:
        with open(path, "rb") as file:
            settings = yaml.load(file, _Loader)
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:  # PyYAML lets these through
        raise InputError(f"it is not valid YAML: {error}\n{_FORM}") from None
    if not isinstance(settings, dict):
        raise InputError(f"it holds {'nothing' if settings is None else repr(settings)[:60]}. {_FORM}")
    return settings
