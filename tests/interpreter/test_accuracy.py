"""The float32 routes are each checked and timed on the same data, in the case's own layout."""

from itertools import product
from unittest import mock

import pytest
import torch

from tests.support import DEVICE, H100
from triton_gemm import runtime
from triton_gemm.dispatch import planning
from triton_gemm.report import accuracy, contenders, inputs, measure
from triton_gemm.report.results import BASELINE, ROUTES, TORCH_TF32, Result, Run
from triton_gemm.report.summary import accuracy_rows
from triton_gemm.tuning import timer
from triton_gemm.workloads import shapes
from triton_gemm.workloads.case import Case

WHERE = torch.empty(0, device=DEVICE).device
HERE = runtime.device_for(WHERE)
CASE = Case.parse_shape("16x16x32", dtype="fp32")


def tried(programme, case=CASE, device=HERE):
    result = Result(case)
    accuracy.add_trials(result, programme, device, WHERE)
    return result


def test_the_command_tries_every_route_on_every_kind_for_float32_shapes(cli, tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("m,n,k,dtype\n16,16,32,fp32\n8,8,8,bf16\n")
    printed = cli("bench", "--shapes", shapes, "--accuracy", "--out", tmp_path)
    assert "within its limit on 12 of 12 kinds" in printed
    single, half = Run.load(tmp_path / "results.json").results
    assert not half.trials
    assert sorted((t.kind, t.route) for t in single.trials) == sorted(product(inputs.KINDS, ROUTES))
    assert all(t.right and bool(t.ratio) == (DEVICE == "cuda") for t in single.trials)
    assert accuracy_rows(single)[0].error("tf32") > 50 * accuracy_rows(single)[0].error("ieee")
    assert "| opposed scales |" in (tmp_path / "report.md").read_text()


def test_a_route_that_is_wrong_on_one_kind_has_no_speed_there(monkeypatch):
    real, settings = contenders.route, []

    def route(name, case, operands):
        entrant, (a, _, out) = real(name, case, operands), operands[0].all_tensors

        def call(turn):
            entrant.call(turn)
            if name == "fp32" and a.max() > 1e6:
                out[-1, -1] = torch.nan

        return entrant._replace(call=call)

    def benchmark(calls, device, **schedule):
        for call in calls:
            call(1)
        return [[120.0 / n] * 3 for n, _ in enumerate(calls, 1)]

    def matmul(a, b, out, multiply=torch.matmul):
        settings.append(torch.backends.cuda.matmul.fp32_precision)
        multiply(a, b, out=out)

    monkeypatch.setattr(contenders, "route", route)
    monkeypatch.setattr(timer, "benchmark", benchmark)
    monkeypatch.setattr(torch, "matmul", matmul)
    result = tried({"normal": ["fp32", TORCH_TF32], "opposed scales": ROUTES}, device=H100)
    normal, opposed = ({r: t.ratio for r, t in row.trials.items()} for row in accuracy_rows(result))
    assert normal == {BASELINE: 1, "fp32": 2, TORCH_TF32: 3}
    assert opposed == {BASELINE: 1, "fp32": None, "ieee": 2, TORCH_TF32: 3, "tf32": 4}
    assert result.wrong
    assert settings == ["ieee", "tf32"] * 4


@pytest.mark.parametrize(
    "fields", [{"layout": "tn"}, {"batch": "2", "strides": "a=600x33x1+1 b=0x1x32"}], ids=str
)
def test_every_set_holds_the_kind_in_the_cases_layout(fields, monkeypatch):
    case = Case.parse_shape("16x16x32", dtype="ieee", **fields)
    sets = measure.operand_sets(case, H100, WHERE)[:3]
    monkeypatch.setattr(measure, "operand_sets", lambda *arguments: sets)
    assert [trial.right for trial in tried({"triangular": ["ieee"]}, case).trials] == [True] * 2
    expected = inputs.operands("triangular", 16, 16, 32, device=WHERE)
    for operands in sets:
        for tensor, spec, values in zip(operands.tensors, case.specs(), expected, strict=False):
            assert tensor.stride() == spec.strides
            assert (tensor == values).all()


def test_a_lack_of_memory_costs_only_the_trials_that_are_left(monkeypatch):
    def too_large(source):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(inputs.KINDS, "relu", too_large)
    result = tried({"normal": [], "relu": []})
    assert [trial.kind for trial in result.trials] == ["normal"]
    assert "does not fit" in result.left_out["accuracy"]


def test_the_ladders_suite_keeps_to_cuda_cores_without_its_rungs():
    case = Case.parse_shape(
        "128x128x32", dtype=shapes.suite("ladder")[0].dtype, layout="nn", suite="ladder"
    )
    with mock.patch.object(planning, "examine", wraps=planning.examine) as examine:
        entrants = contenders.line_up(
            case, measure.operand_sets(case, HERE, WHERE), H100, cuda=False
        )
    assert entrants[-1].name == "triton stages_4"
    assert {call.args[0].precision for call in examine.call_args_list} == {"ieee"}
