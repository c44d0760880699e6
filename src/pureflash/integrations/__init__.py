"""Ways into pureflash from other libraries. They are imported only by `register`."""

import importlib.util

from ..errors import InputError


def register() -> None:
    """Makes `attn_implementation="pureflash2"` work in transformers. It may be called any number of times."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("pureflash.register() adds attention to transformers, which is not installed")
    from . import transformers_registry

    transformers_registry.register()
