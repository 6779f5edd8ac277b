"""How every main loop multiplies, accumulates and rounds."""

import torch
import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.internals.triton_internals import INTERPRETING

# Triton's interpreter holds bf16 as integers: its dot multiplies those, and its casts truncate.
# Its casts from FP8 lose NaN.
INTERPRETED = tl.constexpr(INTERPRETING)


def accumulator_dtype(problem: Problem, device: Device) -> torch.dtype:
    """Precision "fp32" accumulates in float64 where that is as fast, so a long K adds no error."""
    if problem.a.dtype == torch.int8 and not (problem.promotes and problem.a.scales):
        return torch.int32
    is_cheap = device.flops_per_clock("fp64") >= device.flops_per_clock("fp32")
    widened = problem.precision == "fp32" and is_cheap
    return torch.float64 if widened or problem.a.dtype == torch.float64 else torch.float32


def as_triton(dtype: torch.dtype) -> tl.dtype:
    """Triton's dtype for an accumulator's torch dtype."""
    return getattr(tl, str(dtype).removeprefix("torch."))


def tf32_rounding(problem: Problem, device: Device) -> str:
    """A kernel's `tf32`: how it rounds operands. From Hopper on, one `cvt` rounds ties to even."""
    if problem.precision != "tf32":
        return ""
    return "by cvt" if device.architecture.rounds_to_tf32 and not device.interpreted else "by bits"


def adds_in_one_order(problem: Problem, device: Device) -> bool:
    """wgmma sums 8- and 16-bit operands 32 bytes of K at a time, whatever the tile and layout."""
    uses_wgmma = device.architecture.has_wgmma and not device.interpreted
    return uses_wgmma and problem.a.dtype.itemsize <= 2


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    if acc.dtype == tl.float64:
        a, b = a.to(tl.float64), b.to(tl.float64)
    if INTERPRETED and (a.dtype == tl.bfloat16 or a.dtype.is_fp8()):
        a, b = widen(a), widen(b)
    a, b = to_tf32(a, tf32), to_tf32(b, tf32)
    precision: tl.constexpr = "ieee" if tf32 == "" else "tf32"
    return tl.dot(a, b, acc, input_precision=precision, out_dtype=acc.dtype)


@triton.jit
def to_tf32(x: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    """Round to nearest, unless `tf32` is "". Tensor cores would truncate the low 13 bits."""
    if tf32 == "by cvt":
        x = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    elif tf32 == "by bits":
        x = _round_off_bits(x, 13)
    return x


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The result's one rounding."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = _round_off_bits(x, 16).to(tl.uint32, bitcast=True)
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """An operand in the dtype of its accumulator."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and x.dtype.is_fp8():
        return _fp8_by_bits(x)
    else:
        return x if x.dtype == tl.float64 else x.to(tl.float32)


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right columns. Each thread holds some of both, so nothing moves."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _fp8_by_bits(x: tl.tensor) -> tl.tensor:
    """e5m2 is the top of an fp16. e4m3 is one too, but for its bias and its NaN."""
    bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    if x.dtype == tl.float8e5:
        return (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        return tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256)


@triton.jit
def _round_off_bits(x: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest, ties to even, so that its low `count` bits are zero."""
    bits = x.to(tl.uint32, bitcast=True)
    bits += (1 << (count - 1)) - 1 + ((bits >> count) & 1)
    rounded = (bits >> count << count).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, float("nan"))  # the carry can turn a NaN into a zero
