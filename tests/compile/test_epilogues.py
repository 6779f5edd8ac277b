"""Epilogues build in each family, fit, and keep the main loops' instructions."""

import re
from dataclasses import replace

import pytest

from tests.support import H100, legal_configs, problem
from triton_gemm.core.device import PRESETS
from triton_gemm.epilogues import builtin

LAYER, GATED = "linear+bias+gelu_tanh+residual", "gated+bias+silu"


def config_for(lowered, device, start):
    return next(c for c in legal_configs(lowered, device) if re.match(start, str(c)))


def for_training(lowered):
    return replace(lowered, epilogue=builtin.saving(lowered.epilogue))


TRAINED = [
    ("h100", "bf16", 4096, "gluon-128x96"),
    ("h100", "bf16", 16, "gluon-16x64x256"),
    ("h100", "fp32", 4096, "planes-128x64"),
    ("h100", "bf16", 4096, "tma-64x128x64"),
    ("h100", "bf16", 1, "vector-1x4"),
    ("a100", "fp64", 64, "pointer-32x32x32.*split"),
    ("b200", "bf16", 64, "pointer-64x64x64"),
]
MARKS = {
    (GATED, "gluon-128x96"): pytest.mark.each_triton,
    (LAYER, "planes-128x64"): pytest.mark.every_config,
}


@pytest.mark.parametrize(
    ("op", "gpu", "dtype", "m", "start"),
    [
        pytest.param(op, *case, marks=MARKS.get((op, case[-1]), ()))
        for case in TRAINED
        for op in (LAYER, GATED)
    ],
)
def test_each_family_with_all_that_training_asks(build, op, gpu, dtype, m, start):
    lowered, device = for_training(problem(f"{m}x4096x4096", dtype=dtype, op=op)), PRESETS[gpu]
    config = config_for(lowered, device, start)
    entry = re.search(r"\.entry (\w+)", build(lowered, device, config).ptx)[1]
    assert f"_gemm_{dtype}_" in entry
    assert re.search("bias_gelu_tanh_residual$" if op == LAYER else "gated_(up_)?bias_silu$", entry)


@pytest.mark.parametrize("op", ["linear+bias", "linear+bias+residual"])
def test_the_largest_tma_tile_still_fits(build, op):
    lowered = problem("4096x4096x4096", op=op)
    build(lowered, H100, config_for(lowered, H100, "tma-128x256"))


def test_gluon_takes_a_residual_by_tma_and_a_bias_in_pairs(build):
    lowered = problem("4096x4096x4096", op="linear+bias+gelu+residual")
    ptx = build(lowered, H100, config_for(lowered, H100, "gluon-128x128x64.*turns")).ptx
    columns_of_a_thread, consumers = 32, 2
    loads = re.findall(r"ld\.global\.(b\d+)", ptx)
    assert loads == ["b32"] * (consumers * columns_of_a_thread // 2)
    assert not re.search(r"\bdiv\.\S*f32|\bcall\b", ptx)


def test_a_gated_tile_is_one_wide_product(build):
    lowered = problem("4096x4096x4096", op="gated+silu")
    ptx = build(lowered, H100, config_for(lowered, H100, "gluon-128x256")).ptx
    assert set(re.findall(r"wgmma\.mma_async\S*?\.(m64n\d+)", ptx)) == {"m64n256"}
