"""Loads `kernel.cpp`'s binary, and describes plans to it."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import torch

from triton_gemm.core.operand import SCRATCH, VECTOR_BYTES
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.launch import COUNTERS
from triton_gemm.override import extension
from triton_gemm.runtime import libcuda, tensor_maps
from triton_gemm.runtime.direct import DirectRunner
from triton_gemm.runtime.parameters import FIRST_ADDRESSES, WORD_BYTES

NEW_RESULT = -4
_SOURCES = {"stream": -1, SCRATCH: -2, COUNTERS: -3, "out": NEW_RESULT}  # `Source`
# Values of c10::ScalarType.
_DTYPES = {
    torch.int32: 3,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.complex64: 9,
    torch.bfloat16: 15,
}
# The members of `Driver`, after the first.
_DRIVER = (
    "cuLaunchKernelEx", "cuTensorMapReplaceAddress", "cuStreamIsCapturing", "cuStreamGetId",
    "cuGraphExecKernelNodeSetParams_v2", "cuGraphLaunch",
)  # fmt: skip
_LEAST_GRAPHED = 4  # fewer launches cost the host less than cuBLAS's call, and start sooner


class Tally(ctypes.Structure):
    """Some products' calls, and their estimated times."""

    _fields_ = tuple((name, c_int64) for name in ("calls", "torch_ns", "our_ns"))


class Answer(ctypes.Structure):
    _fields_ = (
        ("settings", c_int64),
        ("tally", ctypes.POINTER(Tally)),
        *((name, c_int64) for name in ("torch_ns", "our_ns", "out", "dtype", "rank")),
        ("shape", c_int64 * 3),
        *((name, c_int64) for name in ("scratch_bytes", "counters", "stream_id")),
        ("graph", c_void_p),
        ("graph_is_busy", c_void_p),
        ("batch_limits", ctypes.c_double * 3),
    )


@functools.cache
def library() -> ctypes.PyDLL:
    """Its calls keep the GIL, so no other thread starts a product while a kernel is replaced."""
    return ctypes.PyDLL(str(extension.build().result()))


def is_loaded() -> bool:
    return library.cache_info().currsize > 0


def count(answer: Answer) -> None:
    if is_loaded():  # it counts without the GIL, so only it can count atomically
        library().count_one(ctypes.byref(answer))
    else:
        tally = answer.tally.contents
        tally.calls += 1
        tally.torch_ns += answer.torch_ns
        tally.our_ns += answer.our_ns


def use_the_driver() -> None:
    torch_cuda = ctypes.CDLL(str(extension.TORCH / "lib" / "libtorch_cuda.so"))
    functions = [getattr(libcuda.library(), name) for name in _DRIVER]
    functions.insert(0, torch_cuda.aoti_torch_get_current_cuda_stream)
    library().use_driver(
        (c_void_p * len(functions))(*[ctypes.cast(x, c_void_p) for x in functions])
    )


def answer_left(answer: Answer) -> None:
    """Calls like the present one are to go straight to torch."""
    library().answer(ctypes.byref(answer), (c_int64 * 4)(), None, None, None, None)


def answer_taken(
    answer: Answer, runner: DirectRunner, positions: Sequence[int], out: torch.Tensor
) -> None:
    """Calls like the present one are to launch as `runner` does.

    `positions` says which of the operator's arguments are the runner's tensors and scalars.
    """
    answer.dtype, answer.rank, answer.scratch_bytes = (
        _DTYPES[out.dtype], out.dim(), runner.scratch_bytes,
    )  # fmt: skip
    answer.shape[: out.dim()] = out.shape
    stream = torch_internals.current_stream(out.get_device())
    template, graph = runner.template, None
    shared = runner.graphs if len(template.steps) >= _LEAST_GRAPHED else None
    if (runner.counter_bytes or shared) and (stream_id := libcuda.stream_id(stream)) is not None:
        answer.stream_id = stream_id
        if size := runner.counter_bytes:
            answer.counters = runner.counters.block(size, stream, stream_id)
        if shared and (graph := shared.reserved(stream_id)):
            answer.graph, answer.graph_is_busy = graph.executable, ctypes.addressof(graph.is_busy)
    elif runner.counter_bytes:
        return  # each capture has counters of its own

    sources = [*(_SOURCES[x] for x in FIRST_ADDRESSES), *positions]
    any_address = out.data_ptr() // VECTOR_BYTES * VECTOR_BYTES  # each launch replaces it
    maps: list[bytes] = []
    patches, steps = array("q"), array("q")
    for place, words in template.patches:
        for word, offset, fields in words:
            patches.extend((sources[place], word, offset, -1 if fields is None else len(maps)))
            if fields is not None:
                _owner, address = tensor_maps.encode(any_address, fields)
                maps.append(ctypes.string_at(address, tensor_maps.BYTES))
    for i, step in enumerate(template.steps):
        steps.extend((step.function, (graph and graph.nodes[i].value) or 0))
        steps.extend(start // WORD_BYTES for start in (step.config, step.node, step.parameters))
    counts = (c_int64 * 4)(len(template.words), len(maps), len(patches) // 4, len(template.steps))
    arrays = template.words.tobytes(), b"".join(maps), patches.tobytes(), steps.tobytes()
    library().answer(ctypes.byref(answer), counts, *arrays)
