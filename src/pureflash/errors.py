"""The exceptions and the warning that pureflash raises. FlashAttention's errors are `RuntimeError`s, so ours are."""


class InputError(RuntimeError):
    """An argument is wrong. Nothing has been written, unless this only rewords its `__cause__`."""


class BackendError(RuntimeError):
    """The forced backend cannot serve the call."""


class BuildError(BackendError):
    """A kernel could not be compiled or loaded on this machine."""


class FallbackWarning(RuntimeWarning):
    """A slower backend serves the call, because a faster one could not be built."""
