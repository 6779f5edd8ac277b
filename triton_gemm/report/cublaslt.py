"""cuBLASLt's algorithms for a plain product, through its C interface (`cublasLt.h`).

torch runs the first algorithm that cuBLAS's heuristic offers. Here each of them can be run.
"""

import ctypes
import functools
import math
import weakref
from ctypes import byref, c_double, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_ALGORITHMS = 100
_WORKSPACE_BYTES = 32 * 2**20  # as NVIDIA recommends for Hopper
_WIDEST_ALIGNMENT = 256

_DATA_TYPES = {
    torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.int8: 3, torch.complex64: 4,
    torch.int32: 10, torch.bfloat16: 14,
}  # fmt: skip
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32I, _COMPUTE_TF32 = 68, 70, 72, 77
# The compute type, and the dtype and C type of alpha and beta.
_USUAL_ARITHMETIC = _COMPUTE_32F, torch.float32, c_float
_ARITHMETIC: dict[torch.dtype, tuple[int, torch.dtype, Any]] = {
    torch.float64: (_COMPUTE_64F, torch.float64, c_double),
    torch.int8: (_COMPUTE_32I, torch.int32, c_int32),
    torch.complex64: (_COMPUTE_32F, torch.complex64, c_float),
}
# The numbers of the attributes.
_TRANSPOSED = 3, 4  # of an operation's A and B
_BATCH_COUNT, _BATCH_STRIDE = 5, 6  # of a layout
_WORKSPACE_LIMIT, _ALIGNMENTS = 1, (5, 6, 7, 8)  # of a preference; for A, B, C and D


class Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t, which starts with the algorithm itself."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


class _Stored(NamedTuple):
    """The column-major matrix in a tensor's memory."""

    rows: int
    cols: int
    leading: int
    is_the_tensor: bool  # and not its transpose

    @classmethod
    def of(cls, x: Tensor) -> "_Stored":
        for is_the_tensor, view in enumerate((x.mT, x)):
            (rows, cols), (down, across) = view.shape[-2:], view.stride()[-2:]
            if (down == 1 or rows == 1) and (across >= rows or cols == 1):
                return cls(rows, cols, across if cols > 1 else rows, bool(is_the_tensor))
        raise RuntimeError("cuBLASLt needs contiguous rows or columns")


class Product:
    """For tensors that lie as these do. Raises `RuntimeError` with what cuBLASLt refuses."""

    def __init__(self, a: Tensor, b: Tensor, out: Tensor, *, tf32: bool) -> None:
        if out.dim() > 3:
            raise RuntimeError("cuBLASLt takes a batch of one dimension")
        # Its result is column-major, so for a row-major one it computes out.T = b.T @ a.T.
        self._swaps = not _Stored.of(out).is_the_tensor
        tensors = (b, a, out) if self._swaps else (a, b, out)
        compute, scale_dtype, scale_type = _ARITHMETIC.get(a.dtype, _USUAL_ARITHMETIC)
        self._one, self._zero = (scale_type * 2)(1, 0), (scale_type * 2)(0, 0)
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=a.device)

        compute = _COMPUTE_TF32 if tf32 else compute
        self._operation = self._create("MatmulDesc", compute, _DATA_TYPES[scale_dtype])
        for attribute, x in zip(_TRANSPOSED, tensors, strict=False):
            transposes = _Stored.of(x).is_the_tensor == self._swaps
            _set("MatmulDesc", self._operation, attribute, c_int32(transposes))
        self._layouts = list(map(self._layout, tensors))

        self._preference = self._create("MatmulPreference")
        _set("MatmulPreference", self._preference, _WORKSPACE_LIMIT, c_uint64(_WORKSPACE_BYTES))
        for attribute, x in zip(_ALIGNMENTS, (*tensors, out), strict=True):
            alignment = math.gcd(x.data_ptr(), _WIDEST_ALIGNMENT)
            _set("MatmulPreference", self._preference, attribute, c_int32(alignment))

    def algorithms(self) -> list[Algorithm]:
        """In the heuristic's order."""
        found, count = (Algorithm * _MOST_ALGORITHMS)(), c_int32()
        _call(
            "MatmulAlgoGetHeuristic", _handle(), self._operation, *self._layouts,
            self._layouts[-1], self._preference, _MOST_ALGORITHMS, found, byref(count),
        )  # fmt: skip
        return [each for each in found[: count.value] if not each.status]

    def run(self, algorithm: Algorithm, a: Tensor, b: Tensor, out: Tensor) -> None:
        """On the current stream."""
        tensors = (b, a, out) if self._swaps else (a, b, out)
        left, right, result = (
            (c_void_p(x.data_ptr()), layout)
            for x, layout in zip(tensors, self._layouts, strict=True)
        )
        _call(
            "Matmul", _handle(), self._operation, self._one, *left, *right, self._zero, *result,
            *result, byref(algorithm), c_void_p(self._workspace.data_ptr()),
            c_size_t(_WORKSPACE_BYTES), c_void_p(torch.cuda.current_stream().cuda_stream),
        )  # fmt: skip

    def _layout(self, x: Tensor) -> c_void_p:
        sizes = map(c_int64, _Stored.of(x)[:3])
        layout = self._create("MatrixLayout", _DATA_TYPES[x.dtype], *sizes)
        if x.dim() == 3:
            _set("MatrixLayout", layout, _BATCH_COUNT, c_int32(len(x)))
            _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(x.stride(0)))
        return layout

    def _create(self, kind: str, *arguments: object) -> c_void_p:
        _call(f"{kind}Create", byref(created := c_void_p()), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", created)
        return created


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that torch has loaded."""
    library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    return library


@functools.cache
def _handle() -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


def _set(kind: str, owner: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", owner, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        cause = _library().cublasLtGetStatusString(status).decode()
        raise RuntimeError(f"cublasLt{name} failed: {cause}")
