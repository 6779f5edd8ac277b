"""8-bit and grouped products build, fit, and use the instructions that they are meant to."""

import re

import pytest

from tests.support import legal_configs, problem
from triton_gemm.core.device import PRESETS


def ptx_of(build, op, dtype, start, *, gpu="h100", **fields):
    lowered, device = problem("4096x4096x4096", op=op, dtype=dtype, **fields), PRESETS[gpu]
    config = next(c for c in legal_configs(lowered, device) if re.match(start, str(c)))
    return build(lowered, device, config).ptx


def products(ptx):
    return set(re.findall(r"wgmma\.mma_async\.sync\.aligned\.(\S+)", ptx))


@pytest.mark.parametrize(
    ("op", "dtype", "start", "instruction"),
    [
        pytest.param(
            "scaled+block",
            "e4m3",
            "gluon-128x256",
            "m64n128k32.f32.e4m3.e4m3",
            marks=pytest.mark.each_triton,
        ),
        ("scaled+row+bias", "e5m2*e4m3", "gluon-16x64", "m64n16k32.f32.e4m3.e5m2"),
        ("mm", "int8", "gluon-128x256", "m64n128k32.s32.s8.s8"),
        ("scaled+row", "e4m3", "gluon-128x256", "m64n128k32.f32.e4m3.e4m3"),
        ("scaled+fast", "e4m3", "gluon-128x256", "m64n256k32.f32.e4m3.e4m3"),
        ("scaled+block", "int8", "gluon-16x128", "m64n16k32.s32.s8.s8"),
    ],
)
def test_bytes_reach_wgmma_as_they_are(build, op, dtype, start, instruction):
    """And with no `satfinite`, so that int32 sums may wrap on the way."""
    ptx = ptx_of(build, op, dtype, start)
    assert products(ptx) == {instruction}
    assert ("cp.async.mbarrier.arrive" in ptx) == ("block" in op)


@pytest.mark.parametrize(
    ("op", "layout", "start", "ragged"),
    [
        ("grouped", "nt", "gluon-128x256", "4d.global"),
        ("grouped", "nn", "gluon-64x128", "4d.global"),
        ("grouped+k", "tn", "gluon-128x256", "4d.shared"),
    ],
)
def test_tma_clips_at_a_groups_end(build, op, layout, start, ragged):
    ptx = ptx_of(build, op, "bf16", start, layout=layout, batch="8")
    assert f"cp.async.bulk.tensor.{ragged}" in ptx
    assert not re.search(r"st\.global", ptx)


@pytest.mark.parametrize(
    ("gpu", "op", "dtype"),
    [
        ("a100", "mm", "int8"),
        ("a100", "scaled+block", "int8"),
        ("a100", "grouped", "bf16"),
        ("rtx4090", "scaled+row", "e4m3"),
        ("b200", "scaled+block", "e4m3"),
        ("b200", "mm", "int8"),
        ("rtx5090", "scaled+tensor", "e5m2"),
        ("rtx5090", "grouped+k", "fp16"),
    ],
)
def test_other_gpus_use_their_tensor_cores(build, gpu, op, dtype):
    fields = {"batch": "8", "layout": "tn"} if "grouped" in op else {}
    ptx = ptx_of(build, op, dtype, "pointer-64x64", gpu=gpu, **fields)
    assert re.search(r"mma\.sync|tcgen05\.mma", ptx)


def test_a_promoting_pointer_step_starts_from_zero(build):
    ptx = ptx_of(build, "scaled+tensor", "e4m3", "pointer-64x64")
    sums_of_a_thread = 64 * 64 // 128
    assert len(re.findall(r"\badd\.(?:rn\.)?f32", ptx)) >= sums_of_a_thread
