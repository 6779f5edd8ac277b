"""Compiles a launch for a `Device`, which takes no GPU, and loads it on one."""

import contextlib
import functools
import hashlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources as OutOfResources
from triton.runtime.errors import PTXASError

from triton_gemm.core.device import Device
from triton_gemm.core.operand import VECTOR_BYTES
from triton_gemm.core.problem import DTYPE_NAMES
from triton_gemm.internals import triton_internals
from triton_gemm.kernels.launch import (
    TRITONS_SHARED_BYTES,
    Argument,
    Constant,
    Descriptor,
    Launch,
    Multiple,
    Pointer,
    Scalar,
    like,
)
from triton_gemm.runtime import dmma, libcuda, locks, progress
from triton_gemm.runtime.arguments import in_order, shared_layout

# A full disk or too little memory would stop any other kernel as well.
NOT_THE_KERNELS_FAULT = (OSError, MemoryError, torch.OutOfMemoryError)
_MOST_FAILURES = 2
_PATIENCE_SECONDS = 10  # with another process's build, which may have been stopped or starved
_JOINED = "joined.ptx"

_Path = tuple[int, ...]
_TYPE_NAMES = DTYPE_NAMES | {
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_TENSOR_MAP_TFLOAT32 = 11  # in CUDA's CUtensorMapDataType

# Never evicted: dropping a kernel unloads it, and a CUDA graph may still hold it.
_loaded: dict[Hashable, CompiledKernel] = {}
_failures: dict[Hashable, tuple[str, ...]] = {}
_loading: dict[Hashable, threading.Lock] = {}  # so that a call waits for no other's binary
_launcher_lock = threading.Lock()
_hash_lock = threading.Lock()

on_a_miss: list[Callable[[], object]] = []  # called when a call finds its binary not in the cache


class _Variant(NamedTuple):
    """The parts of a launch that its binary depends on."""

    function: Any  # not the kernel, whose hash must wait for `_settle_cache_keys`
    types: tuple[Any, ...]
    constants: tuple[tuple[_Path, object], ...]
    factors: tuple[tuple[_Path, int], ...]
    options: tuple[tuple[str, int | None], ...]


class _Missing(Exception):
    pass


def build(launch: Launch, device: Device) -> CompiledKernel:
    """Compile, or fetch from Triton's disk cache.

    After two failures a binary is not tried again, or each new shape would wait for it to fail.
    """
    key = (variant := variant_of(launch)), device.capability
    if len(failures := _failures.get(key, ())) >= _MOST_FAILURES:
        raise RuntimeError(failures[-1])
    try:
        return _compile(launch, variant, device)
    except Exception as error:  # Triton's compiler raises many kinds
        if not isinstance(error, NOT_THE_KERNELS_FAULT):
            _failures[key] = (*failures, describe_failure(error))
        raise


def cached(launch: Launch, device: Device) -> CompiledKernel | None:
    with contextlib.suppress(_Missing):
        return _compile(launch, variant_of(launch), device, may_build=False)
    return None


def build_for_a_call(launch: Launch, device: Device) -> CompiledKernel:
    """If a worker or another rank has begun the binary, it waits for that. If not, it builds it."""
    with contextlib.suppress(Exception):  # `build` meets any error again, and counts it
        if kernel := cached(launch, device):
            return kernel
    for listener in on_a_miss:
        listener()
    with progress.compiling(launch.kernel.__name__):
        return _build_in_turn(launch, device)


def _build_in_turn(launch: Launch, device: Device) -> CompiledKernel:
    with locks.building(_identity(launch, device), _PATIENCE_SECONDS):
        return build(launch, device)


def build_ahead(launch: Launch, device: Device) -> None:
    """For a worker, which has no GPU. It leaves a binary that another process has begun."""
    with locks.building(_identity(launch, device), patience_seconds=0) as is_free:
        if is_free:
            triton_internals.build_launcher(build(launch, device))


def _identity(launch: Launch, device: Device) -> str:
    """The same in every process that would write the same file."""
    variant = variant_of(launch)
    source = _source(launch, variant).hash()
    return str(
        (source, variant.options, device.capability, os.path.abspath(triton.knobs.cache.dir))
    )


def describe_failure(error: BaseException) -> str:
    """The line that names the cause, without the source or the command that errors also quote."""
    lines = str(error).strip().splitlines() or [repr(error)]
    return next((line for line in lines if line.startswith("ptxas")), lines[-1]).strip()


@functools.cache
def can_target(device: Device) -> bool:
    """Whether Triton's assembler knows the GPU, which may be newer than it. If not, it warns."""
    if not device.architecture.may_be_new_to_triton:
        return True
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Triton prints the PTX that failed
            _compile(trial := Launch(_nothing, 1, {}, 1, 1), variant_of(trial), device)
    except PTXASError as error:
        warnings.warn(
            f"Triton {triton.__version__} cannot compile for {device.name} "
            f"({describe_failure(error)}), so torch computes triton_gemm's products. "
            "A newer Triton may know this GPU",
            stacklevel=2,
        )
        return False
    return True


@triton.jit
def _nothing() -> None:
    pass


def build_in_parallel(launches: Iterable[Launch], device: Device) -> Iterator[tuple[int, int]]:
    """Fill the disk cache, yielding (done, total). A failure is left for `load` to raise.

    Threads suffice: LLVM and ptxas, which take most of the time, run without the GIL.
    """
    distinct = {variant_of(launch): launch for launch in launches}.values()
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        builds = [pool.submit(_build_in_turn, launch, device) for launch in distinct]
        for done, _ in enumerate(as_completed(builds), 1):
            yield done, len(builds)
    finally:
        pool.shutdown(cancel_futures=True)


def is_loaded(launch: Launch, index: int) -> bool:
    return (variant_of(launch), index) in _loaded


def load(launch: Launch, device: Device, index: int) -> CompiledKernel:
    """The launch's kernel on GPU `index`. Raises `OutOfResources` if it does not fit."""
    key = (variant_of(launch), index)
    with contextlib.suppress(KeyError):
        return _loaded[key]
    with _loading.setdefault(key, threading.Lock()), torch.cuda.device(index):
        if key not in _loaded:
            with _building_tritons_driver():
                kernel = build_for_a_call(launch, device)
            if launch.shared_bytes and (taken := kernel.metadata.shared) > TRITONS_SHARED_BYTES:
                raise OutOfResources(taken, TRITONS_SHARED_BYTES, "Triton's shared memory")
            _ask_tma_to_round(launch, kernel)
            with _launcher_lock, writing_the_cache():
                kernel[1, 1, 1]  # asking for a launcher builds it, and loads the binary
            if launch.shared_bytes:
                libcuda.allow_shared_memory(kernel.function, device.shared_bytes)
            _loaded[key] = kernel
    return _loaded[key]


@contextlib.contextmanager
def _building_tritons_driver() -> Iterator[None]:
    """It is a C module, which another core can compile while this one compiles a kernel."""

    def build_it() -> None:
        with _launcher_lock, contextlib.suppress(Exception), writing_the_cache():
            triton_internals.start_the_driver()  # `load` meets any error again

    thread = threading.Thread(target=build_it, daemon=True)
    if not _loaded:
        with contextlib.suppress(RuntimeError):  # no thread can start in an exit handler
            thread.start()
    try:
        yield
    finally:
        if thread.is_alive():
            thread.join()


def _ask_tma_to_round(launch: Launch, kernel: CompiledKernel) -> None:
    """Make TMA round to TF32 by editing the kernel's metadata. Triton 3.6 has no other way."""
    described = [argument for argument in in_order(launch) if isinstance(argument, Descriptor)]
    layouts = triton_internals.descriptor_layouts(kernel)
    for descriptor, layout in zip(described, layouts, strict=True):
        if descriptor.rounds_to_tf32:
            layout["elem_type"] = _TENSOR_MAP_TFLOAT32


@functools.cache
def _settle_cache_keys(with_gluon: bool) -> None:
    """Hash the kernels' sources in a fixed order. Gluon's are imported later, so they go last.

    A kernel's key in Triton's disk cache depends on whether a helper that reads a global was hashed
    before it. A process that met its kernels in another order would compile them all again.
    """
    ours = (name for name in list(sys.modules) if name.startswith("triton_gemm."))
    for name in sorted(ours, key=lambda name: (_is_in_gluon(name), name)):
        if with_gluon or not _is_in_gluon(name):
            for value in list(vars(sys.modules[name]).values()):
                if isinstance(value, triton_internals.JITFunction):
                    _ = value.cache_key


def _is_in_gluon(module: str) -> bool:
    return ".gluon." in module or ".cluster." in module


@contextlib.contextmanager
def writing_the_cache() -> Iterator[None]:
    """Wraps any Triton build, to give a clear error if its disk cache cannot be written."""
    folder, advice = triton.knobs.cache.dir, "Set TRITON_CACHE_DIR to a folder that can be written"
    if folder.startswith("~"):  # Triton would make a folder of that name
        raise OSError(f"Triton has no home folder in which to find {folder}. {advice}")
    try:
        yield
    except OSError as error:
        raise OSError(f"Triton cannot build in {folder} ({error}). {advice}") from error


def _source(launch: Launch, variant: _Variant) -> Any:
    with _hash_lock:
        _settle_cache_keys(gluon := triton_internals.is_gluon(launch.kernel))
    source_type = triton_internals.GluonASTSource if gluon else triton_internals.ASTSource
    return source_type(
        launch.kernel,
        signature=dict(zip(launch.kernel.arg_names, variant.types, strict=True)),
        constexprs=dict(variant.constants),
        attrs={path: [["tt.divisibility", factor]] for path, factor in variant.factors},
    )


def _refuse_to_build(*arguments: object) -> None:
    raise _Missing


def _compile(
    launch: Launch, variant: _Variant, device: Device, *, may_build: bool = True
) -> CompiledKernel:
    source = _source(launch, variant)
    if not may_build:  # Triton asks for the IR only if its cache lacks the binary
        source.make_ir = _refuse_to_build
    target = triton_internals.GPUTarget("cuda", device.capability, 32)
    with writing_the_cache():
        kernel = triton.compile(source, target, options := dict(variant.options))
        if device.architecture.has_wgmma and dmma.HALF_RATE in kernel.asm.get("ptx", ""):
            # The file's name is part of the second build's key, so it must follow from its text.
            ptx = dmma.joined(kernel.asm["ptx"])
            cache = triton_internals.cache_folder(hashlib.sha256(ptx.encode()).hexdigest())
            path = cache.get_file(_JOINED) or cache.put(ptx, _JOINED, binary=False)
            return triton.compile(source, target, options | {"ir_override": path})
    return kernel


def variant_of(launch: Launch) -> _Variant:
    constants: list[tuple[_Path, object]] = []
    factors: list[tuple[_Path, int]] = []
    gluon = triton_internals.is_gluon(launch.kernel)
    types = _types(tuple(in_order(launch)), (), gluon, constants, factors)
    options = (
        ("num_warps", launch.num_warps),
        ("num_stages", launch.num_stages),
        ("maxnreg", launch.max_registers),
        ("launch_pdl", launch.pdl),
        ("enable_fp_fusion", True),  # its default changes after Triton 3.9
    )
    return _Variant(launch.kernel.fn, types, tuple(constants), tuple(factors), options)


def _types(
    arguments: tuple[Argument, ...],
    path: _Path,
    gluon: bool,
    constants: list[tuple[_Path, object]],
    factors: list[tuple[_Path, int]],
) -> tuple[Any, ...]:
    """Also appends to the two lists. A recursive closure would leave cycles for the collector."""
    types: list[Any] = []
    for i, argument in enumerate(arguments):
        if isinstance(argument, Multiple):
            factors.append(((*path, i), argument.factor))
            argument = argument.value
        if isinstance(argument, int):
            types.append("i32" if argument < 2**31 else "i64")
        elif isinstance(argument, tuple):
            types.append(_types(argument, (*path, i), gluon, constants, factors))
        elif isinstance(argument, Constant):
            constants.append(((*path, i), argument.value))
            types.append("constexpr")
        elif isinstance(argument, Scalar):
            types.append("i64")
        elif isinstance(argument, Pointer):
            factor = VECTOR_BYTES if argument.aligned else argument.dtype.itemsize
            factors.append(((*path, i), factor))
            types.append(f"*{_TYPE_NAMES[argument.dtype]}")
        else:
            types.append(_descriptor_type(argument.dtype, argument.block, gluon))
    return like(arguments, types)


@functools.cache
def _descriptor_type(dtype: torch.dtype, block: tuple[int, ...], gluon: bool) -> str:
    layout = f",{shared_layout(dtype, block)!r}" if gluon else ""
    return f"tensordesc<{_TYPE_NAMES[dtype]}{list(block)}{layout}>"
