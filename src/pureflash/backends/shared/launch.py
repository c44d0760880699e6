"""Compiles each variant of a kernel once, and launches it without Triton's per-call inspection of the arguments.

Triton would specialise a kernel on the values that it first sees (a length of 1, a multiple of 16, an aligned pointer).
Here it sees stand-ins, so the compiled code assumes only what the `Variant` and the arguments' annotations say.
Only this module and `compat` rely on Triton's internals.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
import threading
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NewType, Protocol, get_args

import torch
import triton
from torch import Tensor

from ... import replay
from ...errors import BuildError
from ..devices import interpreting
from .disk_cache import with_writable_cache
from .operands import Described

# Annotations for the fields of a kernel's argument records. A plain `int` has 32 bits.
Wide = NewType("Wide", int)
Aligned = NewType("Aligned", Tensor)  # starts at a multiple of 16 bytes
Bytes = NewType("Bytes", int)  # an address that the kernel gets as an aligned pointer to bytes

_NOT_A_BUILD_FAULT = re.compile("out of memory|illegal|misaligned|device-side assert|launch fail|uncorrectable", re.I)


class Variant(Protocol):
    """A frozen record that decides every constant, type and absent argument of a kernel. It is the last argument."""

    def options(self) -> dict[str, Any]:
        """For Triton's compiler."""

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        """The block shapes of the first arguments, which are `Described` and reach the kernel as TMA descriptors."""


class _Runner(NamedTuple):
    """A compiled variant on one device."""

    on_device: Callable[..., Any]  # calls its first argument with the others, while that device is current
    start: Callable[[int, Sequence[Any]], None]  # (programs, the arguments as Triton's launcher takes them)
    encode: Any = None  # makes a TMA descriptor
    formats: Sequence[tuple[Any, ...]] = ()  # of each descriptor

    def run(self, programs: int, arguments: tuple[Any, ...]) -> None:
        flat = []
        for (_, address, shape, strides), (swizzle, size, kind, box) in zip(arguments, self.formats, strict=False):
            flat.append(self.encode(address, swizzle, size, kind, box, shape, strides, 0))
            flat += shape
            flat += strides
        flat += arguments[len(self.formats) :]
        self.start(programs, flat)

    def again(self, programs: int, arguments: tuple[Any, ...]) -> tuple[replay.Start, list[replay.Slot]]:
        """A `replay.Launch`."""
        flat: list[Any] = []
        slots: list[replay.Slot] = []
        for (_, address, shape, strides), form in zip(arguments, self.formats, strict=False):
            descriptors = _Descriptors(functools.partial(self.on_device, self.encode), *form, shape, strides, 0)
            slots.append((flat, len(flat), address, descriptors.__getitem__))
            flat += None, *shape, *strides
        flat += arguments[len(self.formats) :]
        return functools.partial(self.on_device, self.start, programs, _open(flat, (), slots)), slots


class Kernel:
    """A `@triton.jit` or `@gluon.jit` function with its compiled variants."""

    def __init__(self, function: Any, rewrite: Callable[[Any, str], str] | None = None) -> None:
        """`rewrite(variant, ptx)` gives the PTX that is to run."""
        self.function, self._rewrite = function, rewrite
        self._interpreted = interpreting()
        if not self._interpreted:
            # Triton's key for its disk cache depends on which kernels it hashed before. On import that order is fixed.
            _ = function.cache_key
        self._runners: dict[tuple[Variant, torch.device], _Runner] = {}
        self._failures: dict[tuple[Variant, torch.device], str] = {}
        self._lock = threading.Lock()

    def launch(self, device: torch.device, programs: int, arguments: tuple[Any, ...], variant: Variant) -> None:
        """Runs on the current stream of `device`. Raises `BuildError` only if nothing was launched."""
        if self._interpreted:
            self.function[(programs,)](*arguments, _constants(variant))
            return
        runner = self._runners.get((variant, device)) or self._load(device, arguments, variant)
        if programs:
            runner.on_device(runner.run, programs, arguments)
            replay.note(lambda: runner.again(programs, arguments))

    def compile(self, arguments: tuple[Any, ...], variant: Variant) -> Any:
        """Compiles for Triton's active target, through its cache on disk."""
        descriptors = list(map(_descriptor, arguments, variant.boxes()))
        stand_ins = *descriptors, *map(_stand_in, arguments[len(descriptors) :]), _constants(variant)
        compiled = self.function.run(*stand_ins, grid=(1,), warmup=True, **variant.options())
        if self._rewrite is not None:
            compiled.kernel = _assembled(self._rewrite(variant, compiled.asm["ptx"]), compiled)
        return compiled

    def _load(self, device: torch.device, arguments: tuple[Any, ...], variant: Variant) -> _Runner:
        key = (variant, device)
        with self._lock, torch.get_device_module(device).device(device):
            if key in self._failures:
                raise BuildError(self._failures[key])
            try:
                boxes = len(variant.boxes())
                runner = with_writable_cache(lambda: _runner(self.compile(arguments, variant), device, boxes))
                runner.run(0, arguments)  # launches nothing, but fails if this Triton's launcher is not as we know it
            except Exception as error:
                if isinstance(error, MemoryError) or _NOT_A_BUILD_FAULT.search(str(error)):
                    raise
                self._failures[key] = _cause(error)
                raise BuildError(self._failures[key]) from error
            self._runners[key] = runner
        return runner


@dataclasses.dataclass
class _Pointer:
    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def _stand_in(value: Any, annotation: Any = None) -> Any:
    """A value of the same type to Triton, with nothing to specialise on."""
    if isinstance(value, Tensor):
        return _Pointer(value.dtype, 16 if _allows(annotation, Aligned) else 1)
    if isinstance(value, tuple):
        return type(value)(*map(_stand_in, value, type(value).__annotations__.values()))
    if _allows(annotation, Bytes):
        return _Pointer(torch.uint8, 16)
    if isinstance(value, int):
        return 2**40 + 1 if _allows(annotation, Wide) else 3
    return value


def _allows(annotation: Any, kind: Any) -> bool:
    return kind in (annotation, *get_args(annotation))


@functools.cache
def _bare_addresses(record: type) -> set[int]:
    kinds = getattr(record, "__annotations__", {}).values()
    return {index for index, annotation in enumerate(kinds) if _allows(annotation, Bytes)}


def _open(record: list[Any], bare: Container[int], slots: list[replay.Slot]) -> list[Any]:
    """Turns inner records into lists, and adds a slot for whatever differs between calls."""
    for index, value in enumerate(record):
        if value is None or (type(value) is int and index not in bare):
            continue
        if isinstance(value, tuple):
            record[index] = _open(list(value), _bare_addresses(type(value)), slots)
        elif isinstance(value, Tensor) or index in bare or type(value) is replay.Serial:
            value = record[index] = value if isinstance(value, int) else value.data_ptr()
            slots += [(record, index, value, int)] if value else []
    return record


class _Descriptors(dict[int, Any]):
    """Of one layout, by address. The allocator hands out the same ones in every step of a model."""

    def __init__(self, encode: Callable[..., Any], *rest: Any) -> None:
        self.encode, self.rest = encode, rest

    def __missing__(self, address: int) -> Any:
        if len(self) >= 32:
            self.clear()
        return self.setdefault(address, self.encode(address, *self.rest))


def _descriptor(source: Described, box: tuple[int, ...]) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    x, _, shape, strides = source
    layout = NVMMASharedLayout(128 if x.element_size() == 2 else 0, 8 * x.element_size(), rank=len(box))
    return TensorDescriptor(x, list(shape), list(strides), list(box), layout)


def _constants(variant: Any) -> Any:
    """The variant with each field a `constexpr`, as kernels need for shapes."""
    return type(variant)(*map(triton.language.constexpr, vars(variant).values()))


def _assembled(ptx: str, like: Any) -> bytes:
    """With the options of a compiled kernel, and through Triton's cache."""
    cache = triton.runtime.cache.get_cache_manager(hashlib.sha256((like.hash + ptx).encode()).hexdigest())
    name, options = f"{like.name}.cubin", like.metadata
    if path := cache.get_file(name):
        return Path(path).read_bytes()
    cubin = triton.compiler.make_backend(options.target).make_cubin(
        ptx, options._asdict(), options, options.target.arch
    )
    cache.put(cubin, name)
    return cubin


def _runner(compiled: Any, device: torch.device, descriptors: int) -> _Runner:
    compiled._init_handles()
    driver, index = triton.runtime.driver.active, device.index
    current_device = torch._C._cuda_getDevice if device.type == "cuda" else driver.get_current_device
    stream = functools.partial(driver.get_current_stream, index)

    def on_device(function: Callable[..., Any], *arguments: Any) -> Any:
        if current_device() == index:
            return function(*arguments)
        with torch.get_device_module(device).device(device):
            return function(*arguments)

    return _Runner(on_device, *(_with_descriptors if descriptors else _plain)(compiled, stream))


def _plain(compiled: Any, stream: Callable[[], int]) -> tuple[Any, ...]:
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    return (lambda programs, flat: run(programs, 1, 1, stream(), *fixed, *flat, None),)


def _with_descriptors(compiled: Any, stream: Callable[[], int]) -> tuple[Any, ...]:
    """Calls the C launcher itself. The Python round it spends 6 µs a call on finding and encoding descriptors."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    launcher, utils, metadata = compiled.run, triton.runtime.driver.active.utils, compiled.packed_metadata
    launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
    encode = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    formats = [
        (meta["swizzle"], meta["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]], meta["block_size"])
        for meta in compiled.metadata.tensordesc_meta
    ]
    fixed: tuple[Any, ...] = (compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
    if hasattr(launcher, "arg_annotations"):  # from Triton 3.7
        fixed += (metadata, None, None, None, None, None, launcher.arg_annotations, launcher.kernel_signature)
        return lambda programs, flat: launch(programs, 1, 1, stream(), *fixed, (*flat, None)), encode, formats
    fixed += (None, None, metadata, None, None, None)
    return lambda programs, flat: launch(programs, 1, 1, stream(), *fixed, *flat, None), encode, formats


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return (
        f"Triton {triton.__version__} could not build a kernel ({type(error).__name__}: {last_line}). "
        "pureflash knows Triton 3.4 to 3.9, which needs a C compiler, Python's headers and a writable cache: "
        "install gcc and python3-dev, or set CC and TRITON_CACHE_DIR"
    )
