"""Compiles each variant of a kernel once, and launches it without Triton's per-call inspection of the arguments.

Triton would specialise a kernel on the values that it first sees (a length of 1, a multiple of 16, an aligned pointer).
Here it sees stand-ins, so the compiled code assumes only what the `Variant` and the arguments' annotations say.
This is the one module that relies on Triton's internals.
"""

import dataclasses
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NewType, Protocol

import torch
import triton
from torch import Tensor

from ...errors import BuildError
from .. import interpreting

# Annotations for the fields of a kernel's argument records. A plain `int` has 32 bits.
Wide = NewType("Wide", int)
Aligned = NewType("Aligned", Tensor)  # starts at a multiple of 16 bytes

_NOT_A_BUILD_FAULT = re.compile("out of memory|illegal|misaligned|device-side assert|launch fail|uncorrectable", re.I)


class Variant(Protocol):
    """A frozen record that decides every constant, type and absent argument of a kernel. It is the last argument."""

    def options(self) -> dict[str, Any]:
        """For Triton's compiler."""


class Descriptor:
    """A tensor for TMA. It has the attributes that Triton's launcher reads, without its descriptor's checks."""

    __slots__ = ("base", "block_shape", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, base: Tensor, block_shape: tuple[int, ...]) -> None:
        self.base = base
        self.shape = base.shape
        self.strides = base.stride()
        self.block_shape = block_shape


@dataclasses.dataclass
class _Pointer:
    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def stand_in(value: Any, annotation: Any = None) -> Any:
    """A value of the same type to Triton, with nothing to specialise on."""
    if isinstance(value, Descriptor):
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        layout = NVMMASharedLayout(128, 8 * value.base.element_size(), rank=len(value.shape))
        return TensorDescriptor.from_tensor(value.base, list(value.block_shape), layout)
    if isinstance(value, Tensor):
        return _Pointer(value.dtype, 16 if annotation is Aligned else 1)
    if isinstance(value, tuple):
        return type(value)(*map(stand_in, value, type(value).__annotations__.values()))
    if isinstance(value, int):
        return 2**40 + 1 if annotation is Wide else 3
    return value


def _constants(variant: Any) -> Any:
    """The variant with each field a `constexpr`, as kernels need for shapes."""
    return type(variant)(*map(triton.language.constexpr, vars(variant).values()))


class _Loaded(NamedTuple):
    run: Callable[..., None]
    function: Any
    metadata: Any
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]


class Kernel:
    """A `@triton.jit` or `@gluon.jit` function with its compiled variants."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._interpreted = interpreting()
        self._loaded: dict[tuple[Variant, torch.device], _Loaded] = {}
        self._failures: dict[tuple[Variant, torch.device], str] = {}
        self._lock = threading.Lock()

    def launch(self, device: torch.device, programs: int, arguments: tuple[Any, ...], variant: Variant) -> None:
        """Runs on the current stream of `device`. Raises `BuildError` only if nothing was launched."""
        loaded = self._loaded.get((variant, device))
        if loaded is None:
            self._launch_first(device, programs, arguments, variant)
        elif loaded.current_device() == device.index:
            _run(loaded, device, programs, arguments, variant)
        else:
            with torch.get_device_module(device).device(device):
                _run(loaded, device, programs, arguments, variant)

    def compile(self, arguments: tuple[Any, ...], variant: Variant) -> Any:
        """Compiles for Triton's active target, through its cache on disk."""
        stand_ins = map(stand_in, arguments)
        return self.function.run(*stand_ins, _constants(variant), grid=(1,), warmup=True, **variant.options())

    def _launch_first(self, device: torch.device, programs: int, arguments: tuple[Any, ...], variant: Variant) -> None:
        if self._interpreted:
            self.function[(programs,)](*arguments, _constants(variant))
            return
        key = (variant, device)
        with self._lock, torch.get_device_module(device).device(device):
            if key in self._failures:
                raise BuildError(self._failures[key])
            try:
                compiled = self.compile(arguments, variant)
                compiled._init_handles()
                driver = triton.runtime.driver.active
                loaded = _Loaded(
                    compiled.run,
                    compiled.function,
                    compiled.packed_metadata,
                    driver.get_current_device,
                    driver.get_current_stream,
                )
                _run(loaded, device, 0, arguments, variant)  # launches nothing, but fails under an unknown launcher
            except Exception as error:
                if isinstance(error, MemoryError) or _NOT_A_BUILD_FAULT.search(str(error)):
                    raise
                self._failures[key] = _cause(error)
                raise BuildError(self._failures[key]) from error
            self._loaded[key] = loaded
            _run(loaded, device, programs, arguments, variant)


def _run(loaded: _Loaded, device: torch.device, programs: int, arguments: tuple[Any, ...], variant: Variant) -> None:
    run, function, metadata, _, current_stream = loaded
    run(programs, 1, 1, current_stream(device.index), function, metadata, None, None, None, *arguments, variant)


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return (
        f"Triton {triton.__version__} could not build a kernel ({type(error).__name__}: {last_line}). "
        "pureflash knows Triton 3.4 to 3.9, which needs a C compiler, Python's headers and a writable cache: "
        "install gcc and python3-dev, or set CC and TRITON_CACHE_DIR"
    )
