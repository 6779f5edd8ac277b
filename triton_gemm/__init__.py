"""Autotuned matrix products for PyTorch, written in Triton.

The names in `__all__` are the public interface. The submodules are not.
"""

from triton_gemm.api import bmm, configs, explain, matmul, mm, tune
from triton_gemm.modes import autotune
from triton_gemm.report.recording import record
from triton_gemm.version import __version__ as __version__

__all__ = ["autotune", "bmm", "configs", "explain", "matmul", "mm", "record", "tune"]
