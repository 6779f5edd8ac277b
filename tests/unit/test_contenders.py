"""The settings under which rivals race."""

import pytest
import torch

from triton_gemm.report import contenders
from triton_gemm.tuning import baselines
from triton_gemm.tuning.workbench import random_calls
from triton_gemm.workloads.case import Case


@pytest.mark.parametrize(("dtype", "older_name"), [("tf32", "high"), ("fp32", "highest")])
def test_both_of_torchs_switches_agree_since_inductor_reads_the_older(dtype, older_name):
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision, torch.get_float32_matmul_precision()
    with contenders.torch_precision(Case.parse_shape("8x8x8", dtype=dtype)):
        assert torch.get_float32_matmul_precision() == older_name
        assert settings.allow_tf32 == (settings.fp32_precision == "tf32") == (dtype == "tf32")
    assert (settings.fp32_precision, torch.get_float32_matmul_precision()) == before


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"op": "symmetric"},
        {"dtype": "int8"},
        {"dtype": "fp16", "out_dtype": "fp32"},
        {"op": "linear+bias+silu"},
        {"op": "linear+bias+gelu+residual", "batch": "2"},
        {"op": "gated+silu"},
        {"op": "scaled+row", "dtype": "e4m3"},
        {"op": "scaled+block", "dtype": "e4m3"},
        {"op": "grouped", "batch": "3"},
    ],
    ids=str,
)
def test_torchs_program_compiles_once_for_all_sets_of_operands(fields):
    """Only the first set runs before the timer's capture, in which Inductor could not tune."""
    specs = Case.parse_shape("128x128x128", **fields).call()
    calls, graphs = random_calls(specs, 3, torch.device("cpu")), []
    torch.compiler.reset()
    compiled = torch.compile(
        baselines.program(calls[0])[0],
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=False,
    )
    for call in calls:
        compiled(*call.tensors)
    assert len(graphs) == 1
