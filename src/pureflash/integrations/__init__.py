"""Ways into pureflash from other libraries. Those are imported only by `register`."""

import importlib
import importlib.util
import warnings

from ..errors import BackendError, InputError

LIBRARIES = ("transformers", "diffusers")


def register(*libraries: str) -> None:
    """Adds `attn_implementation="pureflash2"` to transformers and `set_attention_backend("pureflash")` to diffusers.

    By default it serves those of the two that are installed. If one is of a release that does not fit, that is a
    warning when the other does fit and none was named, and else an error. It may be called any number of times.
    """
    for library in libraries:
        if library not in LIBRARIES:
            raise InputError(f"the library is {library!r}; it must be one of {', '.join(LIBRARIES)}")
        if importlib.util.find_spec(library) is None:
            raise InputError(f"pureflash.register() cannot add attention to {library}, which is not installed")
    chosen = libraries or [library for library in LIBRARIES if importlib.util.find_spec(library)]
    if not chosen:
        raise InputError("pureflash.register() adds attention to transformers and diffusers; neither is installed")
    failures = [failure for library in chosen if (failure := _register(library))]
    if failures and (libraries or len(failures) == len(chosen)):
        raise failures[0]
    for failure in failures:
        warnings.warn(f"{failure}. To leave it out, name the other library in register().", stacklevel=2)


def _register(library: str) -> BackendError | None:
    try:
        importlib.import_module(f".{library}_registry", __package__).register()
    except (ImportError, RuntimeError) as error:  # their lazy imports raise the latter
        failure = BackendError(f"pureflash cannot be added to {library}: {error}")
        failure.__cause__ = error
        return failure
    return None
