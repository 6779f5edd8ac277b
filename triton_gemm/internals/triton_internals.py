"""The private and experimental names of Triton that the package uses, from 3.6 to 3.9.

Each is looked up where it is used, since Gluon and the interpreter are slow to import.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import triton

from triton_gemm.internals.lookup import find

# `@triton.jit` reads this when a kernel is imported, so a later change has no effect.
INTERPRETING: bool = triton.knobs.runtime.interpret

NEWEST_KNOWN = (3, 9)  # raise it once the GPU tests pass on a newer one

_GLUON = "triton.experimental.gluon"
_TMA, _COPY = f"{_GLUON}.language.nvidia.hopper.tma", f"{_GLUON}.language.nvidia.ampere.async_copy"
# Where a release renamed one, the newer name comes first.
NAMES = {
    "JITFunction": ["triton.runtime.jit:JITFunction"],
    "ASTSource": ["triton.compiler:ASTSource"],
    "cache_folder": ["triton.runtime.cache:get_cache_manager"],
    "GPUTarget": ["triton.backends.compiler:GPUTarget"],
    "TENSOR_MAP_TYPES": ["triton.backends.nvidia.driver:TMA_DTYPE_DEVICE_TO_HOST"],
    "Launcher": ["triton.backends.nvidia.driver:CudaLauncher"],
    "GluonASTSource": [f"{_GLUON}._runtime:GluonASTSource"],
    "GluonDescriptor": [f"{_GLUON}.nvidia.hopper:TensorDescriptor"],
    "SharedLayout": [f"{_GLUON}.language:NVMMASharedLayout"],
    "tma_load": [f"{_TMA}:async_load", f"{_TMA}:async_copy_global_to_shared"],
    "tma_store": [f"{_TMA}:async_store", f"{_TMA}:async_copy_shared_to_global"],
    "async_load": [f"{_COPY}:async_load", f"{_COPY}:async_copy_global_to_shared"],
    "reinterpret": [
        f"{_GLUON}.language:shared_memory_descriptor.{name}"
        for name in ("reinterpret", "_reinterpret")
    ],
}

_Function = Callable[..., Any]


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return find(NAMES[name])


def is_known_release() -> bool:
    return tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST_KNOWN


class FunctionTable:
    """The base of a dataclass that holds jit functions, and that a kernel takes as a constexpr.

    Triton hashes only the functions that a kernel calls by name. `cache_key` adds these.
    """

    def __repr__(self) -> str:
        values = [getattr(self, field.name) for field in fields(self)]  # type: ignore[arg-type]
        return f"{type(self).__name__}{list(map(_name_of, values))}"

    @property
    def cache_key(self) -> str:
        return repr(self) + "".join(getattr(x, "cache_key", "") for x in vars(self).values())


def _name_of(value: Any) -> Any:
    return f"{value.fn.__module__}.{value.fn.__name__}" if hasattr(value, "fn") else value


def is_gluon(kernel: Any) -> bool:
    return type(kernel).__name__.startswith("Gluon")


def descriptor_layouts(kernel: Any) -> list[dict[str, Any]]:
    """For each TMA descriptor that a compiled kernel takes: its swizzle, block and element type."""
    return kernel.metadata.tensordesc_meta or []


def needs_tritons_launcher(kernel: Any) -> bool:
    """Instrumented builds take scratch memory from Triton, and these others launch attributes."""
    metadata = kernel.metadata
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    return bool(scratch or metadata.launch_cooperative_grid or metadata.shared > 228 * 1024)


def build_launcher(kernel: Any) -> None:
    """Triton 3.6 compiles some C for each signature when it loads a kernel. It needs no GPU."""
    if triton.__version__.startswith("3.6."):
        __getattr__("Launcher")(kernel.src, kernel.metadata)


@functools.cache
def tensor_map_type(compiled: int) -> int:
    """The driver's number for an element type in `descriptor_layouts`."""
    return __getattr__("TENSOR_MAP_TYPES")[compiled]


def start_the_driver() -> None:
    _ = triton.runtime.driver.active


@functools.cache
def tensor_map_encoder() -> _Function:
    """Looking it up needs a GPU."""
    utils = "triton.runtime:driver.active.utils"
    start_the_driver()  # an error here is not a missing name
    return find([f"{utils}.fill_tma_descriptor_tiled", f"{utils}.fill_tma_descriptor"])


@contextmanager
def patched_interpreter() -> Iterator[None]:
    """Makes Triton's interpreter faster, and mends two of its faults."""
    from triton.runtime import interpreter

    def keep_booleans(splat: _Function) -> _Function:
        """A comparison of scalars would spread as integers, which Triton 3.9 refuses as a mask."""

        def splat_as_it_is(builder: Any, block_type: Any, scalar: Any) -> Any:
            if scalar.data.dtype == bool:
                scalar = interpreter.TensorHandle(scalar.data, triton.language.int1)
            return splat(builder, block_type, scalar)

        return splat_as_it_is

    with (
        _replaced(interpreter, "_patch_lang", _patch_once),
        _replaced(interpreter, "_patch_lang_tensor", _with_loop_bounds),
        _replaced(interpreter.InterpreterBuilder, "create_splat", keep_booleans),
    ):
        yield


@contextmanager
def _replaced(owner: Any, name: str, wrap: Callable[[_Function], _Function]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _patch_once(patch_language: _Function) -> _Function:
    """The interpreter patches the language at each call of a helper, which is most of its time.

    Our functions all name the language one way, and Triton's own another.
    """
    scopes = {}

    def patch_once(function: Any) -> Any:
        package = function.__module__.partition(".")[0]
        if package not in scopes:
            scopes[package] = patch_language(function)
        return scopes[package]

    return patch_once


def _with_loop_bounds(patch_tensor: _Function) -> _Function:
    """Triton 3.6 calls `int()` on a one-element array, which NumPy refuses from 2.4 on."""

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch_tensor_and_index if triton.__version__.startswith("3.6.") else patch_tensor
