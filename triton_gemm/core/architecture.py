"""What each generation of NVIDIA GPU can do. No other module tests a compute capability."""

from dataclasses import dataclass, replace

OLDEST_CAPABILITY, FP8_CAPABILITY, HOPPER = 80, 89, 90


@dataclass(frozen=True)
class Architecture:
    # Dense floating-point operations per SM and clock, accumulating in float32 or wider.
    fp16: int
    tf32: int
    fp32: int
    fp64: int
    has_fp8: bool = False
    has_wgmma: bool = False  # and TMA: it runs the kernels of `kernels/hopper`
    has_pdl: bool = False  # programmatic dependent launch
    rounds_to_tf32: bool = False  # in one instruction, with ties to even
    multiplies_from_shared: bool = False  # tensor cores read their operands in shared memory
    is_measured: bool = False  # the cost model was fitted to its timings
    may_be_new_to_triton: bool = False


_HOPPER = Architecture(
    fp16=4096, tf32=2048, fp32=256, fp64=256, has_fp8=True, has_wgmma=True, has_pdl=True,
    rounds_to_tf32=True, multiplies_from_shared=True, is_measured=True,
)  # fmt: skip
_BLACKWELL = Architecture(
    fp16=8192, tf32=4096, fp32=256, fp64=128, has_fp8=True, has_pdl=True,
    rounds_to_tf32=True, multiplies_from_shared=True, may_be_new_to_triton=True,
)  # fmt: skip

_GRAPHICS = Architecture(fp16=1024, tf32=512, fp32=256, fp64=4)
_SMALL_BLACKWELL = replace(_BLACKWELL, fp16=1024, tf32=512, fp64=4)

# Each serves from its capability up to the next.
_ARCHITECTURES = {
    OLDEST_CAPABILITY: Architecture(fp16=2048, tf32=1024, fp32=128, fp64=128),
    86: _GRAPHICS,
    FP8_CAPABILITY: replace(_GRAPHICS, has_fp8=True),
    HOPPER: _HOPPER,
    100: _BLACKWELL,
    101: _SMALL_BLACKWELL,
    120: replace(_SMALL_BLACKWELL, multiplies_from_shared=False),
}


def architecture_of(capability: int) -> Architecture:
    return _ARCHITECTURES[max(first for first in _ARCHITECTURES if first <= capability)]
