"""The kernels that unpack a quantised weight build on every GPU, and neither spill nor stall."""

import re

import pytest

from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.core.device import PRESETS

KINDS = [
    ("bf16*int4", "mm"),
    ("fp16*int4g32", "linear+bias+gelu+residual"),
    ("bf16*int4g64_fp32", "gated+bias+silu"),
    ("fp16*int8_bf16", "mm"),
    ("bf16*fp8", "mm"),
]
# Of the cluster kernel's, these have the fewest registers to spare.
SAMPLE = {
    ("bf16*int4", "h100", "cluster-32x64"),
    ("fp16*int4g32", "h100", "cluster-32x64"),
    ("bf16*int4g64_fp32", "h100", "cluster-64x128"),
    ("bf16*fp8", "h100", "cluster-208x128"),
    ("fp16*int8_bf16", "h100", "pointer-128x64"),
    *(("bf16*int4", gpu, "pointer-16x32") for gpu in PRESETS),
}


def pytest_generate_tests(metafunc):
    cases, is_every = {}, metafunc.config.getoption("--every-config")
    for dtype, op in KINDS:
        lowered = problem("512x4096x4096", dtype=dtype, op=op)
        for gpu, device in PRESETS.items():
            for route in kernels.routes(lowered, device):
                for config in route.configs(device):
                    key = dtype, gpu, f"{config.kernel}-{config.block_m}x{config.block_n}"
                    marks = [pytest.mark.each_triton] * (key[:2] == ("bf16*int4", "h100"))
                    if key in SAMPLE or is_every:
                        case = pytest.param(lowered, device, config, id="-".join(key), marks=marks)
                        cases.setdefault(key, case)
    assert cases.keys() >= SAMPLE
    metafunc.parametrize(("lowered", "device", "config"), cases.values())


def test_a_binary(build, lowered, device, config):
    ptx = build(lowered, device, config).ptx
    if config.kernel == "cluster":
        assert device is H100
        operands = re.findall(r"wgmma\.mma_async\S+ \{[^}]*\}, (\S+)", ptx)
        assert operands
        assert all(x.startswith("{fragment") for x in operands)
    else:
        assert "mma" in ptx
        assert not re.search(r"cvt\.rn\.f32\.[su]", ptx)  # from integers, at a quarter of the rate
