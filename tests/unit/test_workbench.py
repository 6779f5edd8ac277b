"""The tuner's check of a config, with torch standing in for the kernels."""

import pytest
import torch

from tests.support import H100, problem
from triton_gemm.core.call import Call
from triton_gemm.core.fallback import eager, multiply
from triton_gemm.tuning import baselines
from triton_gemm.tuning.workbench import Workbench


@pytest.mark.parametrize(
    ("shape", "batch"), [("33x17x64", "6"), ("1x1x64", "1"), ("1500x9x8", "1")]
)
def test_only_a_whole_and_right_result_passes(shape, batch):
    bench = Workbench(problem(shape, dtype="fp32", batch=batch), H100, torch.device("cpu"))
    runners = [
        lambda ab, out, _: out.copy_(torch.matmul(*ab)),
        lambda ab, out, _: None,
        lambda ab, out, _: out[..., :-1, :].copy_(torch.matmul(*ab)[..., :-1, :]),
        lambda ab, out, _: out.copy_(torch.matmul(*ab))[..., -1, -1].add_(1),
    ]
    verdicts = bench.judge([bench.try_out(run) for run in runners])
    assert [verdict.right for verdict in verdicts] == [True, False, False, False]


@pytest.mark.parametrize("op", ["linear+bias+gelu+residual", "gated+bias+silu"])
def test_an_epilogue_is_checked_too(op):
    lowered = problem("33x17x64", dtype="fp32", op=op)
    bench = Workbench(lowered, H100, torch.device("cpu"))

    def runner(bias=1, **mistake):
        def run(tensors, out, _):
            call = Call(tensors, epilogue=lowered.epilogue).map(lambda x: bias * x, ("addend",))
            out.copy_(eager(call._replace(epilogue=call.epilogue.but(**mistake))))

        return run

    runners = [runner(), runner(bias=0), runner(activation_name="gelu_tanh")]
    verdicts = bench.judge([bench.try_out(run) for run in runners])
    assert [verdict.right for verdict in verdicts] == [True, False, False]


@pytest.mark.parametrize(
    ("op", "dtype"), [("grouped", "bf16"), ("scaled+block", "e4m3"), ("gated+silu", "fp32")]
)
def test_torchs_default_device_and_dtype_make_no_difference(op, dtype):
    lowered = problem("33x17x64", op=op, dtype=dtype, batch="3" if op == "grouped" else "1")

    def run(tensors, out, _):
        with torch.device("cpu"):
            multiply(lowered.call()._replace(tensors=tensors, out=out, out_dtype=out.dtype))

    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            bench = Workbench(lowered, H100, torch.device("cpu"))
            assert [verdict.right for verdict in bench.judge([bench.try_out(run)])] == [True]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("op", "batch", "operators"),
    [
        ("mm", "1", ["aten::matmul"]),
        ("linear+bias", "1", ["aten::select", "aten::addmm"]),
        ("linear+residual", "1", ["aten::addmm"]),
        ("linear+bias+relu", "1", ["aten::select", "aten::_addmm_activation"]),
        ("bmm", "3", ["aten::matmul"]),
    ],
)
def test_torch_is_timed_on_the_one_operator_that_a_program_would_call(op, batch, operators):
    lowered = problem("33x17x64", dtype="fp32", op=op, batch=batch)
    bench = Workbench(lowered, H100, torch.device("cpu"))
    timed = bench.torchs_call()
    with torch.autocast("cpu"), torch.profiler.profile() as profile:
        timed(0)
    assert [event.name for event in profile.events() if event.cpu_parent is None] == operators
    assert bench.judge([bench.try_out(baselines.one_operator(bench._calls[0]))])[0].right


@pytest.mark.parametrize("op", ["linear+bias+silu", "linear+bias+residual", "gated+silu"])
def test_torch_is_not_timed_where_it_needs_several(op):
    bench = Workbench(problem("33x17x64", dtype="fp32", op=op), H100, torch.device("cpu"))
    assert bench.torchs_call() is None
