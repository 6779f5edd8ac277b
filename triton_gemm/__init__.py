"""Autotuned matrix products for PyTorch, written in Triton.

The names in `__all__` are the public interface. Other submodules are not.
"""

from triton_gemm import nn
from triton_gemm.api import (
    addmm,
    baddbmm,
    bmm,
    configs,
    explain,
    gated_linear,
    grouped_mm,
    linear,
    matmul,
    mm,
    scaled_mm,
    tune,
)
from triton_gemm.fused.function import fuse
from triton_gemm.loss.function import linear_cross_entropy
from triton_gemm.modes import autotune, batch_invariant
from triton_gemm.nn import convert
from triton_gemm.override import disable, enable
from triton_gemm.override.tallies import summary
from triton_gemm.quantized.checkpoints import load_quantized
from triton_gemm.quantized.models import quantize_
from triton_gemm.quantized.rounding import quantize
from triton_gemm.quantized.tensor import QuantizedTensor
from triton_gemm.version import __version__ as __version__
from triton_gemm.workloads.recording import record

__all__ = [
    "QuantizedTensor",
    "addmm",
    "autotune",
    "baddbmm",
    "batch_invariant",
    "bmm",
    "configs",
    "convert",
    "disable",
    "enable",
    "explain",
    "fuse",
    "gated_linear",
    "grouped_mm",
    "linear",
    "linear_cross_entropy",
    "load_quantized",
    "matmul",
    "mm",
    "nn",
    "quantize",
    "quantize_",
    "record",
    "scaled_mm",
    "summary",
    "tune",
]
