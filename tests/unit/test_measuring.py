"""What a run records beside the timings: Inductor, the sweep and the ceilings."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, H100, SMALL_CONFIG, assert_right
from triton_gemm import runtime
from triton_gemm.cli.bench import Additions, benchmark_all
from triton_gemm.kernels.config import Config
from triton_gemm.report import ceilings, contenders, profiled
from triton_gemm.report import measure as measuring
from triton_gemm.report.contenders import Contender
from triton_gemm.report.measure import measure
from triton_gemm.report.results import (
    BASELINE,
    CUBLASLT,
    INDUCTOR,
    OURS,
    Ceilings,
    Entry,
    Result,
    Run,
    environment,
)
from triton_gemm.tuning import timer
from triton_gemm.tuning.store import Record, Records, user_store
from triton_gemm.tuning.workbench import random_calls
from triton_gemm.workloads.agenda import Row
from triton_gemm.workloads.case import Case

WHERE = torch.empty(0, device=DEVICE).device
HERE = runtime.device_for(WHERE)
CASE = Case.parse_shape("48x40x32")
CPU = torch.device("cpu")


def torch_twice(case, operands, device, **_):
    a, b, out = operands[0].all_tensors
    return [Contender(name, lambda turn: torch.mm(a, b, out=out)) for name in (BASELINE, OURS)]


@pytest.fixture
def fake_timer(monkeypatch):
    """The nth contender of a benchmark takes n times 100 us at best."""

    def benchmark(calls, device, **schedule):
        return [[100.0 * n, 100.0 * n, 150.0 * n] for n, _ in enumerate(calls, 1)]

    monkeypatch.setattr(timer, "benchmark", benchmark)
    monkeypatch.setattr(timer, "rough_us", lambda call: 100.0)
    monkeypatch.setattr(timer, "host_us", lambda calls, **schedule: [9.0] * len(calls))


def test_inductor_compiles_once_for_each_shape_and_never_copies_into_out():
    from torch._dynamo import config, utils

    with config.patch(recompile_limit=1, error_on_recompile=True):
        for case in (Case.parse_shape("8x8x8", dtype="tf32"), Case.parse_shape("8x4x8", batch="2")):
            calls = random_calls(case.call(), 3, WHERE)
            operands = [call.all_tensors for call in calls]
            outs = [out.clone() for _, _, out in operands]
            graphs = utils.counters["stats"]["unique_graphs"]
            with contenders.torch_precision(case):
                entrant = contenders.compile_inductor(calls, HERE)
                products = [entrant.call(turn) for turn in range(3, 6)]
            assert utils.counters["stats"]["unique_graphs"] == graphs + 1
            for (a, b, out), product, before in zip(operands, products, outs, strict=True):
                torch.testing.assert_close(product, a @ b, rtol=0.02, atol=0.02)
                assert torch.equal(out, before)


@pytest.mark.parametrize("scale", [1, 2])
def test_inductor_is_checked_and_its_mistake_is_not_ours(scale, monkeypatch, fake_timer):
    monkeypatch.setattr(torch, "compile", lambda f, **options: lambda *args: scale * f(*args))
    result = measure(CASE, H100, CPU, rivals=[INDUCTOR], line_up=torch_twice)
    theirs = result.entries[-1]
    assert theirs.name == INDUCTOR
    assert (theirs.right, theirs.time_us) == ((True, 300.0) if scale == 1 else (False, None))
    assert result.ratio
    assert not result.wrong


def test_inductors_failure_to_compile_costs_only_its_entry(monkeypatch, fake_timer):
    def fail(function, **options):
        raise AssertionError("no valid choice\nand pages of advice")

    monkeypatch.setattr(torch, "compile", fail)
    result = measure(CASE, H100, CPU, rivals=[INDUCTOR], line_up=torch_twice)
    assert [entry.name for entry in result.entries if entry.time_us] == [BASELINE, OURS]
    assert result.left_out == {INDUCTOR: "AssertionError: no valid choice"}


@pytest.mark.parametrize("batch", ["1", "2"])
def test_every_contender_can_write_an_output_wider_than_its_operands(batch):
    case = Case.parse_shape("48x40x32", batch=batch, out_dtype="fp32")
    operands = random_calls(case.call(), 1, WHERE)
    a, b, out = operands[0].all_tensors
    for entrant in contenders.line_up(case, operands, HERE, cuda=False):
        out.fill_(torch.nan)
        entrant.call(0)
        assert_right(out, a, b)


@pytest.mark.parametrize(
    ("scales", "found"), [((2, 1, 1), "algorithm 2 of 3"), ((2, None), None), ((), None)]
)
def test_cublaslts_fastest_right_algorithm_is_raced(scales, found, monkeypatch, fake_timer):
    def run(scale, a, b, out):
        return scale and torch.mm(a * scale, b, out=out)

    product = SimpleNamespace(algorithms=lambda: scales, run=run)
    monkeypatch.setattr(contenders.cublaslt, "Product", lambda *tensors, tf32: product)
    result = measure(CASE, H100, CPU, rivals=[CUBLASLT], line_up=torch_twice)
    assert getattr(result.timed(CUBLASLT), "config", None) == found
    assert ("error rule" in result.left_out.get(CUBLASLT, "")) == (found is None)
    assert result.ratio


def test_counters_pass_over_inductor(monkeypatch):
    monkeypatch.setattr(profiled.counters, "profile", lambda arguments: [{"registers": 8}] * 2)
    result = Result(CASE, [Entry(name, True, 0.0) for name in (BASELINE, OURS, INDUCTOR)])
    profiled.add_counters(result, H100, cuda=False)
    assert [bool(entry.counters) for entry in result.entries] == [True, True, False]


def test_the_sweep_comes_from_the_store_then_the_table_for_exactly_that_problem(monkeypatch):
    config = Config.parse(SMALL_CONFIG)

    def record(case, us):
        return Record.measured(case.problem(), HERE, config, 1.0, {config: us} if us else None)

    def found():
        sweep = measure(CASE, HERE, WHERE, line_up=torch_twice).sweep
        return sweep and (sweep.source, sweep.timings)

    user_store().save(record(replace(CASE, m=47), 1.0))
    user_store().save(record(CASE, None))
    user_store().save(record(CASE, float("nan")))
    assert found() is None
    monkeypatch.setattr(measuring, "shipped_records", lambda: Records([record(CASE, 2.0)]))
    assert found() == ("table", {SMALL_CONFIG: 2.0})
    user_store().save(record(CASE, 3.0))
    assert found() == ("store", {SMALL_CONFIG: 3.0})


def test_ceilings_are_the_best_rates_and_are_measured_once(fake_timer):
    small = replace(H100, l2_bytes=10**5, sm_count=1, clock_mhz=1)
    cases = [Case.parse_shape("1x1x1", dtype=dtype) for dtype in ("bf16", "tf32", "fp32", "e4m3")]
    found = Ceilings(tflops={"fp32": 1.0})
    ceilings.add_ceilings(found, cases, small, CPU)
    peak = round(2 * 1024**3 / 100e-6 / 1e12, 3)
    assert found == Ceilings(20.0, {"fp32": 1.0, "bf16": peak, "tf32": peak, "fp16": peak})


@pytest.mark.parametrize("side", [2**31, 2**40])
def test_a_shape_past_every_limit_is_skipped(side):
    assert measure(Case.parse_shape(f"{side}x{side}x{side}"), HERE, WHERE).skipped


def test_a_shape_that_runs_out_of_memory_is_skipped_and_the_rest_are_measured(
    monkeypatch, tmp_path
):
    def allocate(specs, sets, where):
        if specs.tensors[0].shape[0] > CASE.m:
            raise torch.OutOfMemoryError
        return random_calls(specs, sets, where)

    monkeypatch.setattr(measuring, "random_calls", allocate)
    path, cases = tmp_path / "results.json", [replace(CASE, m=64), replace(CASE, count=7)]
    run, additions = Run(environment(HERE), timed=False), dict.fromkeys(cases, Additions())
    benchmark_all(list(map(Row, cases)), additions, HERE, run, path)
    skipped, measured = Run.load(path).results
    assert "does not fit" in skipped.skipped
    assert measured.entries
    assert measured.case.count == 7
