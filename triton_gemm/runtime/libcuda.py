"""The CUDA driver's library, and the structures that its launches read (`cuda.h`)."""

import ctypes
import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triton_gemm.internals import torch_internals

_CONFIG = struct.Struct("7I P P I 4x")  # CUlaunchConfig
STREAM_WORD = 4  # where a config has its stream, in words of 8 bytes

_NODE = struct.Struct("P 7I 4P")  # CUDA_KERNEL_NODE_PARAMS_v2
TABLE_WORD = 5  # where a node has the address of its table of parameters

_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # of CUlaunchAttributeID
_ATTRIBUTE = struct.Struct("I 4x 3I 52x")  # CUlaunchAttribute

_RELAXED = 2  # CUstreamCaptureMode
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute

# The addresses of a config, a function and a table of its parameters; then no `extra`.
LaunchArguments = tuple[ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, None]


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def config(blocks: int, threads: int, shared_bytes: int, pdl: bool, cluster: int) -> bytes:
    """A CUlaunchConfig on the default stream. `pdl` turns on programmatic dependent launch."""
    attributes, count = _attributes(pdl, cluster)
    geometry = blocks, 1, 1, threads, 1, 1, shared_bytes
    return _CONFIG.pack(*geometry, 0, ctypes.addressof(attributes), count)


@functools.cache  # which also keeps the memory alive
def _attributes(pdl: bool, cluster: int) -> tuple[ctypes.Array[ctypes.c_char], int]:
    wanted = [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * pdl
    wanted += [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    return ctypes.create_string_buffer(b"".join(wanted)), len(wanted)


def node(function: int, programs: int, threads: int, shared_bytes: int) -> bytes:
    """A launch as a node of a graph, with no parameters yet."""
    return _NODE.pack(function, programs, 1, 1, threads, 1, 1, shared_bytes, 0, 0, 0, 0)


def edge(pdl: bool) -> bytes:
    """The CUgraphEdgeData that leads to a node: the two ports and the type."""
    programmatic = int(pdl)
    return struct.pack("3B 5x", programmatic, 0, programmatic)


def allow_shared_memory(function: int, count: int) -> None:
    """A launch gets over 48 KiB only if its kernel has asked."""
    check(library().cuFuncSetAttribute(ctypes.c_void_p(function), _MAX_DYNAMIC_SHARED_BYTES, count))


def recover(status: int, arguments: LaunchArguments) -> None:
    """After a launch that failed: launch again if the thread only lacked a context, or raise."""
    context = ctypes.c_void_p()
    library().cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        bind_context()
        status = library().cuLaunchKernelEx(*arguments)
    check(status)


def check(status: int) -> None:
    if status:
        cause = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(cause))
        raise RuntimeError(f"CUDA error {status} from the driver: {(cause.value or b'').decode()}")


@contextmanager
def sparing_captures() -> Iterator[None]:
    """Wraps driver calls that may allocate, which would otherwise break any thread's capture."""
    mode = ctypes.c_int(_RELAXED)
    check(library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)))
    try:
        yield
    finally:
        library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def stream_id(stream: int) -> int | None:
    """The stream's unique id, or None during a capture.

    A handle is not unique: 0 is a different stream in each context, and handles are reused.
    """
    if torch_internals.is_capturing():
        return None
    found, handle = (ctypes.c_uint64 * 1)(), ctypes.c_void_p(stream)
    if library().cuStreamGetId(handle, found):
        bind_context()
        check(library().cuStreamGetId(handle, found))
    return found[0]


def capture(stream: int) -> tuple[int, ctypes.c_void_p]:
    """The id and the graph of the capture that the stream is in."""
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    results = map(ctypes.byref, (status, number, graph))
    check(library().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *results, None, None))
    if not graph:
        raise RuntimeError("an earlier error has invalidated this stream's CUDA graph capture")
    return number.value, graph


def is_green(stream: int) -> bool:
    """Whether the stream belongs to a green context, which has only some of the SMs."""
    context = ctypes.c_void_p()
    check(library().cuStreamGetGreenCtx(ctypes.c_void_p(stream), ctypes.byref(context)))
    return bool(context)


def bind_context() -> None:
    """Give this thread its CUDA context, which launching and encoding a TMA descriptor need.

    A new thread has none until its first call to the CUDA runtime; this one is legal in capture.
    """
    torch.cuda.is_current_stream_capturing()
