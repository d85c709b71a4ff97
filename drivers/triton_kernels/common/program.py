"""Compiling a kernel once, for a stated signature, and launching it.

Triton's own dispatch compiles again whenever an integer becomes 1 or a multiple of 16, or a
pointer's alignment changes. Stating types and alignments up front rules that out, and makes
launches cheaper.
"""

import math
import sys
from collections.abc import Callable, Iterable
from contextvars import copy_context
from dataclasses import is_dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import hal
from hal.plugins import QUANTISED, SPAN, Cache, Kernel, Scale, Setup

from ...machine import Machine, machine_of
from .arguments import Checks, HeadFloats, RowTable, Scalar, Vector
from .matrix_addresses import disassembled, unaddressed

S = TypeVar("S", bound=hal.Spec)
T = TypeVar("T")

INTERPRETED: bool = triton.knobs.runtime.interpret
RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
GLUON_RELEASES = (3, 6), (3, 8), (3, 9)  # its interface changes, so each new one needs a check
VECTOR_BYTES = 16
TENSOR_COLUMNS = 512  # of Blackwell's tensor memory, which Triton checks only when it loads
TYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2: "fp8e5",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.uint8: "u8",
}
FLOAT_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ABSENT = 3


class Type(NamedTuple):
    name: str
    multiple: int = 1  # of bytes for a pointer, of the value for an integer


Signature: TypeAlias = Type | tuple["Signature", ...]

INT, STRIDE = Type("i32"), Type("i64")
ROWS = RowTable(Type("*i32", VECTOR_BYTES), INT, INT)
CHECKS = Checks(Type("*i64", 8), INT, INT)  # of `checks_of`


def pointer(dtype: torch.dtype, align: int = VECTOR_BYTES) -> Type:
    return Type("*" + TYPE_NAMES[dtype], align)


def view_type(
    dtype: torch.dtype, width: int, strides: int, bound: Iterable[Tensor] = ()
) -> tuple[Type, ...]:
    """Of `view(tensor)`, for a dense last axis of `width`: an activation, or the `bound` parts."""
    align = math.gcd(VECTOR_BYTES, width * dtype.itemsize)
    for tensor in bound:
        align = math.gcd(align, tensor.data_ptr(), math.gcd(*tensor.stride()[:-1]) * dtype.itemsize)
    return pointer(dtype, align), *[Type("i64", align // dtype.itemsize)] * strides


def view(tensor: Tensor) -> tuple[Any, ...]:
    """(pointer, every stride but the last)"""
    strides = tensor.stride()
    if len(strides) == 3:  # as most activations have, for which this takes half the time
        return tensor, strides[0], strides[1]
    return tensor, *strides[:-1]


def checks_of(fault: Tensor, cache: Cache, linked: int) -> tuple[Tensor, int, int]:
    """A state kernel's `checks`, as `span_language` reads them."""
    return fault, int(SPAN in cache), linked


def by_cache(caches: Iterable[Cache], derive: Callable[[Cache], T]) -> dict[int, T]:
    """By `id`, what a launch needs of each bound cache, so that no call derives it again."""
    return {id(cache): derive(cache) for cache in caches}


def floats_type(strides: int) -> tuple[Type, ...]:
    """Of `Compiler.floats`: one compilation serves every dtype, and None."""
    return Type("*i16", 2), INT, *[STRIDE] * strides


SCALE = Scalar(Type("*i16", 2), INT, Type("fp32"))
VECTOR, HEAD_FLOATS = Vector(*floats_type(1)), HeadFloats(*floats_type(2))


class Program:
    """A compiled kernel. Call it with the number of programs and the kernel's arguments."""

    def __init__(self, device: torch.device, kernel: Any, constants: Any) -> None:
        self._kernel, self._constants, self._device = kernel, constants, device
        self._scratch = getattr(getattr(kernel, "metadata", None), "global_scratch_size", 0)

    def __call__(self, programs: int, *args: Any) -> None:
        if torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                self(programs, *args)
        elif self._scratch:
            copy_context().run(self._launch_with_scratch, programs, args)
        else:
            self._kernel[programs, 1, 1](*args, self._constants)

    def resident(self, machine: Machine) -> int:
        """How many of its programs a processor runs at once."""
        if not hasattr(self._kernel, "n_regs"):  # interpreted, or compiled and not loaded
            return 1
        warps, kernel = self._constants.warps, self._kernel
        held = -(-kernel.n_regs // 8) * 8 * warps * (32 if machine.nvidia else 64)
        reserved = 1024 * machine.nvidia  # bytes, for each program
        by_memory = (machine.shared + reserved) // max(1, kernel.metadata.shared + reserved)
        return max(1, min(by_memory, (2**16 if machine.nvidia else 2**17) // held))

    def _launch_with_scratch(self, programs: int, args: tuple[Any, ...]) -> None:
        """Descriptors are built in memory from Triton's allocator, set for this launch only."""
        triton.set_allocator(lambda n, *_: torch.empty(n, dtype=torch.int8, device=self._device))
        self._kernel[programs, 1, 1](*args, self._constants)


class InterpretedProgram(Program):
    """The interpreter takes no signature, so each launch's tuples get their fields' names here."""

    def __init__(
        self, device: torch.device, kernel: Any, constants: Any, types: tuple[Signature, ...]
    ) -> None:
        super().__init__(device, kernel, constants)
        self._types = types

    def __call__(self, programs: int, *args: Any) -> None:
        self._kernel[programs, 1, 1](*_named(args, self._types), self._constants)


def _like(model: tuple[Any, ...], items: Iterable[Any]) -> Any:
    """A tuple with the model's fields, if that has any."""
    return getattr(model, "_make", tuple)(items)


def _named(value: Any, types: Signature) -> Any:
    if isinstance(types, Type):
        return value
    return _like(types, (_named(*pair) for pair in zip(value, types, strict=True)))


def build(machine: Machine, kernel: Any, types: tuple[Signature, ...], constants: Any) -> Any:
    """Compile for the machine's architecture. This needs no GPU."""
    hints = {}

    def names(given: Signature, path: tuple[int, ...]) -> Any:
        if not isinstance(given, Type):
            return _like(given, (names(inner, (*path, at)) for at, inner in enumerate(given)))
        if given.multiple > 1:
            hints[path] = [["tt.divisibility", given.multiple]]
        return given.name

    signature = dict(zip(kernel.arg_names, names(types, ())))
    name = machine.architecture
    options = {
        "num_warps": constants.warps,
        "num_stages": constants.stages,
        "enable_fp_fusion": True,
    }
    if machine.nvidia and getattr(constants, "registers", None):
        options["maxnreg"] = constants.registers
    if getattr(constants, "follows", False):  # it starts early, and waits for the kernel before
        options["launch_pdl"] = True
    compiled = triton.compile(
        _source_type(kernel)(
            kernel, signature | {"S": "constexpr"}, {"S": _folded(constants)}, hints
        ),
        target=GPUTarget("cuda", int(name[3:]), 32)
        if machine.nvidia
        else GPUTarget("hip", name, 64),
        options=options,
    )
    if compiled.metadata.shared > machine.shared:
        raise hal.HalError(
            f"{kernel.__name__} needs {compiled.metadata.shared} bytes of shared memory for "
            f"{constants}, and {name} has {machine.shared}"
        )
    if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > TENSOR_COLUMNS:
        raise hal.HalError(
            f"{kernel.__name__} needs {columns} columns of tensor memory for {constants}, and "
            f"{name} has {TENSOR_COLUMNS}"
        )
    if kernel.is_gluon() and unaddressed(disassembled(compiled.asm["cubin"])):
        raise hal.HalError(
            f"ptxas miscompiled {kernel.__name__} for {constants}: a matrix instruction has no "
            "address. Set HAL_KERNELS='!*-hopper', and the portable kernel takes its place"
        )
    return compiled


def settle_hashes(package: str) -> None:
    """Triton's hash of a function depends on which of its callees were hashed before. Taking all in
    one order lets a process find what another has compiled, whatever layers each opened first."""
    for name in sorted(name for name in sys.modules if name.startswith(f"{package}.")):
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, triton.JITFunction):
                hash(value)


def _source_type(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    return import_module("triton.experimental.gluon._runtime").GluonASTSource


def _folded(constants: Any) -> Any:
    """With each field a `tl.constexpr`, which is how the compiler must meet it."""
    own = vars(constants).items()
    return replace(
        constants, **{n: tl.constexpr(_folded(x) if is_dataclass(x) else x) for n, x in own}
    )


@cache
def _load(
    device: torch.device,
    machine: Machine,
    kernel: Any,
    types: tuple[Signature, ...],
    constants: Any,
) -> Any:
    compiled = build(machine, kernel, types, constants)
    with torch.cuda.device(device):
        compiled[1, 1, 1]  # loads the binary and builds its launcher, which a launch would else do
    return compiled


class Compiler:
    """Compiles kernels for a driver's device, and makes their arguments."""

    def __init__(self, driver: hal.Driver) -> None:
        self.device, self.machine = driver.device, machine_of(driver)
        self.nothing = torch.empty(VECTOR_BYTES, device=self.device)  # for pointers left unused

    def compile(self, kernel: Any, constants: Any, **types: Signature) -> Program:
        """The kernel's last argument, `S`, is `constants`, a frozen dataclass.

        Arguments that `types` does not name are int32.
        """
        signature = tuple(types.get(name, INT) for name in kernel.arg_names[:-1])
        if INTERPRETED:
            return InterpretedProgram(self.device, kernel, constants, signature)
        compiled = _load(self.device, self.machine, kernel, signature, constants)
        return Program(self.device, compiled, constants)

    def floats(self, tensor: Tensor | None, axes: int = 1) -> tuple[Any, ...]:
        """(pointer, dtype code, every stride), for `load_floats`."""
        if tensor is None:
            return self.nothing, ABSENT, *(0,) * axes
        return (tensor, FLOAT_CODES[tensor.dtype]) + tensor.stride()  # noqa: RUF005 (quicker)

    def scale(self, scale: Scale) -> tuple[Any, ...]:
        """For `load_scale`."""
        if scale is None:
            return self.nothing, ABSENT, 1.0
        if isinstance(scale, Tensor):
            return scale, FLOAT_CODES[scale.dtype], 1.0
        return self.nothing, ABSENT, float(scale)


class TritonKernel(Kernel[S], Compiler):
    alignment = VECTOR_BYTES
    capturable = True
    host_lengths = False

    @classmethod
    def decline(cls, setup: Setup[Any]) -> str | None:
        machine = machine_of(setup.driver)
        return (
            cls._decline(setup) if machine.shared else f"it has no tiles for {machine.architecture}"
        )

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        return None

    def __init__(self, setup: Setup[S]) -> None:
        Kernel.__init__(self, setup)
        Compiler.__init__(self, setup.driver)


def unreadable(setup: Setup[Any]) -> str | None:
    """Why Triton cannot load one of the cache's parts on this device, if it cannot."""
    machine = machine_of(setup.driver)
    for part in setup.parts.values():
        if part.dtype in QUANTISED and part.dtype not in machine.fp8:
            return f"it has no conversion for {part.dtype} on {machine.architecture}"
        if part.dtype == torch.float8_e4m3fnuz and INTERPRETED and RELEASE < (3, 9):
            return f"Triton's interpreter reads {part.dtype} from release 3.9"
    return None


def without_hopper_gluon(setup: Setup[Any]) -> str | None:
    """Why a kernel in Gluon for Hopper cannot run here, if it cannot."""
    if INTERPRETED:
        return "Triton's interpreter does not run Gluon"
    if machine_of(setup.driver).architecture != "sm_90":
        return "it is written for sm_90"
    if RELEASE not in GLUON_RELEASES:
        releases = ", ".join(f"{major}.{minor}" for major, minor in GLUON_RELEASES)
        return f"it is written for the Gluon of Triton {releases}"
    return None


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`. A dot needs 16."""
    return max(least, 1 << (size - 1).bit_length())


def cdiv(a: int, b: int) -> int:
    return -(-a // b)
