"""The tuner's check of a config, with torch standing in for the kernels."""

import pytest
import torch

from tests.support import H100, problem
from triton_gemm.core.fallback import eager, multiply
from triton_gemm.tuning.workbench import Workbench


@pytest.mark.parametrize(
    ("shape", "batch"), [("33x17x64", "6"), ("1x1x64", "1"), ("1500x9x8", "1")]
)
def test_only_a_whole_and_right_result_passes(shape, batch):
    bench = Workbench(problem(shape, dtype="fp32", batch=batch), H100, torch.device("cpu"))
    runners = [
        lambda a, b, out, _: out.copy_(a @ b),
        lambda a, b, out, _: None,
        lambda a, b, out, _: out[..., :-1, :].copy_(a[..., :-1, :] @ b),
        lambda a, b, out, _: out.copy_(a @ b)[..., -1, -1].add_(1),
    ]
    verdicts = bench.judge([bench.try_out(run) for run in runners])
    assert [verdict.right for verdict in verdicts] == [True, False, False, False]


@pytest.mark.parametrize("op", ["linear+bias+gelu+residual", "gated+bias+silu"])
def test_an_epilogue_is_checked_too(op):
    bench = Workbench(problem("33x17x64", dtype="fp32", op=op), H100, torch.device("cpu"))

    def runner(**mistake):
        return lambda a, b, out, f: out.copy_(eager("matmul", a, b, f._replace(**mistake)))

    runners = [runner(), runner(addend=None), runner(activation="gelu_tanh")]
    verdicts = bench.judge([bench.try_out(run) for run in runners])
    assert [verdict.right for verdict in verdicts] == [True, False, False]


@pytest.mark.parametrize(
    ("op", "dtype"), [("grouped", "bf16"), ("scaled+block", "e4m3"), ("gated+silu", "fp32")]
)
def test_torchs_default_device_and_dtype_make_no_difference(op, dtype):
    lowered = problem("33x17x64", op=op, dtype=dtype, batch="3" if op == "grouped" else "1")

    def run(a, b, out, fusion):
        with torch.device("cpu"):
            multiply("matmul", a, b, out, out.dtype if fusion.scales else None, fusion)

    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            bench = Workbench(lowered, H100, torch.device("cpu"))
            assert [verdict.right for verdict in bench.judge([bench.try_out(run)])] == [True]
    finally:
        torch.set_default_dtype(torch.float32)
