"""Which rows of a recording are measured, in which order, and what is made of the others."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from tests.support import H100
from triton_gemm.cli import bench
from triton_gemm.report.results import BASELINE, OURS, Entry, Result, Run
from triton_gemm.report.saving import Saving
from triton_gemm.tuning import baseline_formula, cost_model
from triton_gemm.tuning.store import bucket
from triton_gemm.workloads.agenda import Agenda
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.shapes import VERSION_LINE

LENGTHS = sorted(random.Random(0).sample(range(16, 2048), 30))
WEIGHTS = [(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192)]


def case(shape, count=None, **fields):
    return replace(Case.parse_shape(shape, **fields), count=count)


def prompts():
    """Thirty prompts of a Llama, with decoding and a rotary embedding."""
    layers = [case(f"{m}x{n}x{k}", 32) for m in LENGTHS for n, k in WEIGHTS]
    steps = [case(f"1x{n}x{k}", 3000) for n, k in WEIGHTS] + [case("1x128256x2048", 120)]
    return layers + steps + [case(f"32x{n}x1", 1, dtype="fp32", layout="nn") for n in LENGTHS]


def test_each_layer_is_measured_at_a_few_lengths_that_stand_for_most_of_its_time():
    agenda = Agenda.of(prompts(), H100)
    assert (len(agenda.everything), len(agenda.rows)) == (155, 5 * 5 + 1)
    covered = [row.share + sum(x.share for x in row.nearby) for row in agenda.rows]
    assert covered == pytest.approx(sorted(covered, reverse=True))
    assert 0.97 < sum(covered) < 1
    assert sum(row.case.m == 1 for row in agenda.rows) == 5
    assert all(bucket(x.length) == bucket(row.length) for row in agenda.rows for x in row.nearby)
    assert len(Agenda.of(prompts(), H100, math.inf).rows) == 155


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ("{}x512x512", {"layout": "tn"}),
        ("512x768x{}", {"layout": "tn"}),  # a weight's gradient
        ("{0}x{0}x64", {"batch": "8"}),  # attention
        ("{0}x64x{0}", {"batch": "8", "layout": "nn"}),
    ],
)
def test_any_side_that_counts_tokens_makes_a_family(shape, fields):
    cases = [case(shape.format(length), 1, **fields) for length in LENGTHS]
    assert len(Agenda.of(cases, H100, lengths=3).rows) == 3


def test_other_widths_dtypes_and_layouts_are_other_families():
    cases = [case(f"64x{n}x512", 1) for n in range(512, 520)]
    cases += [case("64x512x512", 1, dtype="fp16"), case("64x512x512", 1, layout="nn")]
    assert len(Agenda.of(cases, H100, lengths=1).rows) == len(cases)


def test_a_length_with_most_of_its_buckets_time_is_the_one_measured():
    cases = [case(f"{m}x4096x4096", 5000 if m == 1025 else 1) for m in range(1, 4097, 4)]
    first, second, *_ = Agenda.of(cases, H100).rows
    assert first.case.m == 1025
    assert 2900 < second.case.m < 3500


def test_every_row_with_no_count_is_measured_but_shared_buckets_wait():
    cases = [case(f"{m}x4096x4096") for m in (*range(4000, 4010), 16)]
    order = [row.case.m for row in Agenda.of(cases, H100, lengths=2).rows]
    assert order[1] == 16
    assert sorted(order) == [16, *range(4000, 4010)]


def test_a_named_shape_is_measured_beside_a_recording_and_is_no_part_of_its_time():
    recorded = [case(f"{m}x4096x4096", 1) for m in range(1030, 2040, 10)]
    agenda = Agenda.of([case("1040x4096x4096"), case("9999x9999x9999"), *recorded], H100)
    assert [row.case.count for row in agenda.rows if row.case.m == 1040] == [1]
    assert sum(row.share for row in agenda.everything if row.case.count) == pytest.approx(1)


def test_repeated_rows_add_their_counts_and_a_count_may_be_0():
    cases = [case("8x8x8", 2), case("8x8x8"), case("8x8x8", 4), *[case("9x8x8")] * 2]
    assert [row.case.count for row in Agenda.of(cases, H100).rows] == [6, None]
    assert len(Agenda.of([case(f"{m}x8x8", 0) for m in range(1, 99)], H100).rows) == 5


@pytest.fixture
def bench_on_an_h100(cli, monkeypatch, tmp_path):
    """Each shape takes a second to measure, and runs in twice the time that the models predict."""
    clock = itertools.count()

    def measure(case, *_, **options):
        times = (
            baseline_formula.torch_us(case.problem(), H100),
            next(cost_model.predictions(case.problem(), H100))[1],
        )
        entries = zip((BASELINE, OURS), times, strict=True)
        speeds = {"tflops": 1, "gb_per_s": 1, "host_us": 1}
        made = [
            Entry(x, True, 0, time_us=2 * us, ratio=times[0] / us, **speeds) for x, us in entries
        ]
        return Result(case, made, 0.0)

    monkeypatch.setattr(bench.runtime, "INTERPRETING", False)
    monkeypatch.setattr(bench.runtime, "launcher_name", lambda: "direct")
    monkeypatch.setattr(bench.report, "write", lambda *_: None)
    monkeypatch.setattr(bench, "current_gpu", lambda: H100)
    monkeypatch.setattr(bench, "add_ceilings", lambda *_: None)
    monkeypatch.setattr(bench, "measure", measure)
    monkeypatch.setattr(bench, "why_skipped", lambda *_: None)
    monkeypatch.setattr(bench, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    rows = "".join(f"{x.m},{x.n},{x.k},{x.dtype},{x.layout},{x.count}\n" for x in prompts())
    (tmp_path / "shapes.csv").write_text(f"{VERSION_LINE}\nm,n,k,dtype,layout,count\n{rows}")

    def run(*options, status=0):
        printed = cli(
            "bench", "--shapes", tmp_path / "shapes.csv", "--out", tmp_path, *options, status=status
        )
        return printed, Run.load(tmp_path / "results.json")

    return run


def test_a_few_lengths_give_nearly_the_saving_that_all_of_them_do(bench_on_an_h100):
    (said_of_few, few), (said_of_all, every) = bench_on_an_h100(), bench_on_an_h100("--lengths=all")
    assert "Only 26 of 155 shapes measured" in said_of_few
    assert "Only" not in said_of_all
    assert {bool(result.why_left) for result in few.results} == {True, False}
    estimated, whole = Saving.of(few.results), Saving.of(every.results)
    share = sum(
        result.share + (result.nearby.share if result.nearby else 0) for result in few.results
    )
    assert estimated.their_us == pytest.approx(share * whole.their_us)
    assert estimated.by_enable.saved_us == pytest.approx(whole.by_enable.saved_us, rel=0.05)


@pytest.mark.parametrize(("budget", "measured"), [(0.1, 1), (4.5, 4)])
def test_a_budget_keeps_the_costliest_shapes(bench_on_an_h100, budget, measured):
    printed, run = bench_on_an_h100(f"--budget={budget}")
    costliest = Agenda.of(prompts(), H100).rows[:measured]
    assert [result.case for result in run.results] == [row.case for row in costliest]
    assert f"Only {measured} of 155 shapes measured" in printed


def spoil(result):
    result.entries[1].right = False


def stand_in(result):
    result.entries[0].config = "in float64, since torch refuses"


@pytest.mark.parametrize("change", [spoil, stand_in])
def test_enable_saves_nothing_on_a_wrong_shape_or_one_that_torch_refuses(
    bench_on_an_h100, monkeypatch, change
):
    def measure(case, *arguments, measure=bench.measure, **options):
        result = measure(case, *arguments, **options)
        if case.n != 128256:
            change(result)
        return result

    monkeypatch.setattr(bench, "measure", measure)
    _, run = bench_on_an_h100(status=int(change is spoil))
    saving, (head,) = Saving.of(run.results), [x for x in run.results if x.case.n == 128256]
    assert saving.by_enable.saved_us == Saving.of([head]).by_enable.saved_us
    covered = (x for row in Agenda.of(prompts(), H100).rows for x in (row, *row.nearby))
    assert saving.calls + saving.untimed_calls == sum(row.calls for row in covered)


def test_a_shape_beside_the_ladder_says_that_it_ran_as_ieee(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(bench.report, "write", lambda *_: None)
    (tmp_path / "shapes.csv").write_text("m,n,k,count\n9,8,8,5\n")
    cli(
        "bench",
        "8x8x8",
        "--shapes",
        tmp_path / "shapes.csv",
        "--dtype=fp32",
        "--cuda",
        "--out",
        tmp_path,
    )
    results = Run.load(tmp_path / "results.json").results
    assert {(x.case.m, x.case.dtype, x.case.count) for x in results} == {
        (8, "ieee", None), (9, "ieee", None), (9, "fp32", 5),
    }  # fmt: skip
