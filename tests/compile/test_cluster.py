"""Each binary of the cluster kernel has a loop for every width, and neither spills nor stalls."""

import re

import pytest

from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.kernels.hopper import cluster
from triton_gemm.kernels.launch import TRITONS_SHARED_BYTES

KINDS = {
    "plain": {},
    "in boxes": {"layout": "tn", "dtype": "fp16"},
    "epilogue": {"op": "linear+bias+gelu"},
    "promoted": {"dtype": "e5m2*e4m3", "op": "scaled+row+bias"},
    "fast": {"dtype": "e4m3", "op": "scaled+row+fast"},
    "float32": {"dtype": "tf32", "layout": "nt"},
}
# These have the fewest registers to spare, and between them every branch of the source.
SAMPLE = {
    ("plain", "208x128-fit_m1-turns1"),
    ("in boxes", "192x192-fit_n1"),
    ("epilogue", "128x64-fit_m1"),
    ("promoted", "192x128-fit_m1"),
    ("float32", "128x64-fit_m1"),
}


def pytest_generate_tests(metafunc):
    cases = {}
    for kind, fields in KINDS.items():
        lowered, seen = problem("4096x4096x4096", **fields), set()
        for config in cluster.FAMILY.space(lowered, H100):
            binary = cluster.configs.fits_m(config), *cluster.configs.binary_of(config)[:4]
            name = re.sub(r"^cluster-|x\d+-warps\d+-stages\d+", "", config.binary)
            is_sampled = (kind, name) in SAMPLE
            if binary not in seen and (is_sampled or metafunc.config.getoption("--every-config")):
                marks = [pytest.mark.each_triton] * (is_sampled and kind in ("plain", "promoted"))
                cases[kind, name] = pytest.param(lowered, config, id=f"{kind}-{name}", marks=marks)
            seen.add(binary)
    assert cases.keys() >= SAMPLE
    metafunc.parametrize(("lowered", "config"), cases.values())


def test_a_binary(build, lowered, config):
    binary = build(lowered, H100, config)
    traits = kernels.launches(lowered, H100, config)[0].arguments["traits"].value
    widths = re.findall(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)", binary.ptx)
    assert sorted(set(map(int, widths))) == list(traits.widths)
    assert ".multicast::cluster" in binary.ptx
    assert ("st.async" in binary.ptx) == traits.may_split
    assert binary.shared_bytes <= TRITONS_SHARED_BYTES

    # The kernel names its descriptors by their places among the parameters.
    declared = re.findall(r"\.param \.align \d+ \.b8 (\w+)\[128\]", binary.ptx)
    assert set(re.findall(r"mov\.u64 %\w+, (\w+_param_\d+); cvta", binary.ptx)) == set(declared)
    assert len(declared) == 2 + traits.b_in_boxes + 2 * (lowered.out.dtype.itemsize == 2)
