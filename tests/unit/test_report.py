"""What reports say, and the commands that write them."""

import html
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from bench.invented import invented_run
from tests.reports import HOSTILE, hostile_run
from tests.support import ROOT, SAMPLES, run_python
from triton_gemm.cli import main
from triton_gemm.report.changes import Changes
from triton_gemm.report.results import (
    BASELINE,
    INDUCTOR,
    OURS,
    Ceilings,
    Entry,
    Nearby,
    Result,
    Run,
    Sweep,
    Trial,
)
from triton_gemm.report.saving import Saving
from triton_gemm.report.summary import LOSS, TIE, WIN, accuracy_rows, by_suite
from triton_gemm.workloads.case import Case


def benchmarked(m, our_us, *, count=None, noise=0.01, suite="s", right=True, torch_us=100.0):
    def entry(name, us, right):
        return Entry(name, right, 1e-3, None, None, us, 1e3 / us, 1e4 / us, torch_us / us)

    case = replace(Case.parse_shape(f"{m}x8x8", suite=suite), count=count)
    return Result(case, [entry(BASELINE, torch_us, True), entry(OURS, our_us, right)], noise)


def run_of(*results, **environment):
    return Run({"gpu": "test"} | environment, True, results=list(results))


@pytest.fixture
def report(tmp_path, capsys):
    """Gives what the terminal, the page (as text) and the Markdown say."""

    def render(run, against=None):
        run.save(tmp_path / "new.json")
        options = []
        if against:
            against.save(tmp_path / "old.json")
            options = ["--against", str(tmp_path / "old.json")]
        assert main(["report", str(tmp_path / "new.json"), *options]) == 0
        body = (tmp_path / "report.html").read_text().partition("<body>")[2]
        page = " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())
        return capsys.readouterr().out, page, (tmp_path / "report.md").read_text()

    return render


def test_a_ratio_within_the_noise_is_a_tie():
    (suite,) = by_suite(run_of(benchmarked(1, 50), benchmarked(2, 100.5), benchmarked(3, 400)))
    assert [c.outcome for c in suite.comparisons] == [LOSS, TIE, WIN]
    assert suite.mean == pytest.approx((2 / 1.005 / 4) ** (1 / 3))


def test_only_the_shapes_that_inductor_ran_count_against_it():
    run = run_of(benchmarked(1, 50), benchmarked(2, 50), benchmarked(3, 50, right=False))
    run.results[0].entries.append(replace(benchmarked(1, 40).entries[1], name=INDUCTOR))
    (suite,) = by_suite(run, INDUCTOR)
    assert (len(suite.results), suite.mean, suite.wrong) == (1, pytest.approx(0.8), 0)


def test_time_saved_is_weighted_by_counts_and_names_what_it_lacks(report):
    results = (
        benchmarked(1, 50, count=10),
        benchmarked(2, 110, count=100),
        benchmarked(3, 1, count=7, right=False),
    )
    saving = Saving.of([*results, benchmarked(4, 1)])
    assert (saving.by_all.saved_us, saving.by_wins.saved_us, saving.untimed_calls) == (-500, 500, 7)
    assert saving.by_enable is None
    for said in report(run_of(*results)):
        assert "500 us lost" in said
        assert "4.5% of the 11 ms that cuBLAS takes for 110 calls" in said
        assert "leave out 7 more" in said


def test_the_headline_is_what_enable_saves_and_part_of_a_recording_says_so(report):
    nearby = Nearby(rows=3, calls=10, share=0.15, their_us=100, our_us=60, enabled_us=80)
    taken_win = replace(benchmarked(1, 50, count=10), why_left="", share=0.2, nearby=nearby)
    taken_loss = replace(benchmarked(2, 110, count=10), why_left="", share=0.2)
    left_win = replace(benchmarked(3, 10, count=10), why_left="it is too small", share=0.2)
    run = replace(run_of(taken_win, taken_loss, left_win), rows=9)
    terminal, page, markdown = report(run)
    assert re.search(r"^- .*", markdown, re.M)[0].startswith("- With tg.enable(): **600 us saved**")
    for said in (terminal, page, markdown):
        assert "15.0% of the 4 ms that cuBLAS takes for 40 calls" in said
        assert "1.7 ms saved" in said  # if all were converted
        assert "Only 3 of 9 shapes measured, covering 60.0%" in said
        assert "3 more that are estimated from a nearby length, the time saved covers 75.0%" in said
    assert "| it is too small | 1 |" in markdown
    assert "Only" not in "".join(report(replace(run, rows=3)))


@pytest.mark.parametrize("version", [1, 3])
def test_a_shape_that_ran_as_ieee_does_not_read_as_fp32(version, report):
    for said in report(Run.load(SAMPLES / f"results-v{version}.json"))[1:]:
        assert "Kernels at 4096x4096x4096 ieee" in said
        assert "4096x4096x4096 fp32" not in said


def test_a_wrong_result_has_no_speed_even_if_its_file_gives_one(report):
    wrong = benchmarked(2, 12.34, right=False)
    wrong.sweep = Sweep("store", "3", {"tma-64x64x64-warps4-stages2": 12.34})
    terminal, *reports = report(run_of(benchmarked(1, 50), wrong))
    assert "geometric mean 2.000" in terminal
    assert "1 WRONG" in terminal
    for said in reports:
        assert "without 1 WRONG" in said
        assert not re.search(r"12\.3|8\.10|81\b|810", said)


def test_the_sections_come_in_reading_order_and_are_filled(report):
    _, page, markdown = report(Run.load(SAMPLES / "results-v4.json"))
    parts = [
        "Time saved",
        "Wrong results",
        "Against cuBLAS",
        "Against Inductor",
        "Against cuBLASLt",
        "InductorError: an invented failure",
        "fp32 within its limit",
        "copied memory at 1,000 GB/s",
        "Load conflicts",
        "Each sweep",
        "skipped: it does not fit",
        "Hardware and versions",
        "max-autotune-no-cudagraphs",
    ]
    for said in (page, markdown):
        places = [said.index(part) for part in parts]
        assert places == sorted(places)
        assert "triton-gemm bench" not in said


@pytest.mark.parametrize(
    ("theirs", "ours", "k", "limit", "within"),
    [
        (1e-6, 2e-6, 16384, 2e-6, True),
        (1e-6, 2.1e-6, 8, 2e-6, False),
        (0, 4e-7, 8, 2**-21, True),
        (1e-6, None, 8, 2e-6, False),
        (1e-6, 1e-7, 16385, None, False),
    ],
)
def test_fp32s_limit_is_twice_cublass_error_with_a_floor(theirs, ours, k, limit, within):
    trials = [Trial("relu", BASELINE, True, theirs), Trial("relu", "fp32", bool(ours), ours)]
    (row,) = accuracy_rows(Result(Case.parse_shape(f"8x8x{k}", dtype="fp32"), trials=trials))
    assert (row.limit, row.within_limit) == (limit, within)


def test_a_wrong_route_has_no_speed_and_an_error_past_the_limit_is_named(report):
    run = run_of(replace(benchmarked(1, 50), trials=invented_run(1).results[0].trials))
    ours = {row.kind: row.trials["fp32"] for row in accuracy_rows(run.results[0])}
    ours["relu"].right, ours["relu"].ratio = False, 43.21
    ours["sparse"].worst, ours["normal"].worst = 1e300, 0
    terminal, page, markdown = report(run)
    assert "on 10 of 12 kinds of input, and OUTSIDE it on relu, sparse" in terminal
    assert "WRONG: fp32 on relu" in terminal
    assert "Speed against error at 1x8x8" in page
    for said in (page, markdown):
        assert "fp32 on relu: WRONG" in said
        assert "OUTSIDE its limit on 2 inputs" in said
    assert "43.2" not in terminal + page + markdown


def test_fp32_that_passes_the_cuda_cores_ceiling_is_held_to_a_third_of_fp16s(report):
    result = replace(benchmarked(1, 10), case=Case.parse_shape("8x8x8", dtype="fp32"))
    _, page, markdown = report(
        replace(run_of(result), ceilings=Ceilings(1e4, {"fp32": 20, "fp16": 600}))
    )
    assert "| fp32 | 20 | 2 | 50% (of 200) | 50% |" in markdown
    assert "With fp16x3, it is 200 TFLOPS" in page


def test_the_sweep_compares_stages_with_all_else_equal(report):
    timings = {
        "new-192x144x64-warps8-stages4-group8": 10.0,
        "new-192x144x64-warps8-stages4-group16": 30.0,
        "new-192x144x64-warps8-stages2-group4": 12.5,
        "new-192x144x64-warps4-stages3-group8": 50.0,
        "new-64x64x64-warps8-stages4-group8": 20.0,
        "old-64x32x64-warps8-stages4": 40.0,
    }
    _, page, markdown = report(
        run_of(replace(benchmarked(1, 50), sweep=Sweep("table", "3", timings)))
    )
    assert "| 6 | 10.0 | 0.50 (new 64x64x64) | 0.25 (old 64x32x64) | 0.80 (2 stages) |" in markdown
    assert "new, 2 stages new, 4 stages" in page


def test_a_version_1_run_says_how_to_get_what_it_lacks(report):
    for said in report(Run.load(SAMPLES / "results-v1.json"))[1:]:
        assert "0.820" in said
        for advice in (
            "--inductor",
            "--accuracy",
            "tg.record",
            "has no ceilings",
            "triton-gemm tune",
        ):
            assert advice in said


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ([], "has no shapes"),
        ([Result(benchmarked(1, 1).case, skipped="too large")], "skipped: too large"),
        ([Result(benchmarked(1, 1).case)], "skipped: no result"),
        ([benchmarked(1, 1, right=False)], "No shape has a speed"),
        (
            [replace(benchmarked(1, 1), entries=benchmarked(1, 1).entries[1:])],
            "No shape has a speed",
        ),
        ([benchmarked(1, 1e-6, noise=None), benchmarked(2, 1e9, count=0)], "slower on 1"),
        ([benchmarked(m, 50, suite=f"layer {m}", count=1) for m in range(1, 99)], "layer 98"),
    ],
    ids=["empty", "skipped", "no entries", "all wrong", "no torch", "extremes", "many suites"],
)
def test_odd_runs_render(results, words, report):
    run = replace(run_of(*results), environment={}, ceilings=Ceilings(0, {"bf16": 0}))
    for said in report(run, against=run)[1:]:
        assert words in said


def test_only_changes_beyond_the_noise_are_shown(report):
    old = run_of(*(benchmarked(m, 100) for m in range(1, 8)), triton="3.6")
    new = run_of(
        benchmarked(1, 102),
        benchmarked(2, 110, noise=0.1),
        benchmarked(3, 110, torch_us=110),  # a slower clock
        benchmarked(4, 110),
        benchmarked(5, 80, suite="renamed"),
        benchmarked(6, 100, right=False),
        benchmarked(9, 100),
        triton="3.8",
    )
    changes = Changes.between(old, new)
    assert [pair.new.result.case.m for pair in changes.slower + changes.faster] == [4, 5]
    for said in report(new, against=old):
        assert "1 slower, 1 faster, 3 within the noise" in said
        assert "Newly WRONG: 1 shape" in said
        assert "1 in the new, 1 in the old" in said
        assert "The versions differ, which may explain a change: triton was 3.6 and is 3.8" in said
    assert "hardware differs" in Changes.between(old, run_of(gpu="other")).warning
    assert Changes.between(old, old).warning is None


def test_users_text_stays_text_in_markdown_and_the_terminal(report, tmp_path):
    terminal, _, markdown = report(hostile_run(tmp_path / "hostile.json"), invented_run(3))
    assert "\x1b" not in terminal
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    ours = {"h1", "h2", "h3", "p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", rendered)) == ours | {"a", "strong"}
    assert (rendered.count("<a "), rendered.count("<h1>")) == (1, 1)
    assert "<strong>b" not in rendered
    assert not re.search(r"(?<!\\)(\$|://)|www\.\w", markdown)  # GitHub's maths and links
    cells = map(html.unescape, re.findall("<td>(.*)</td>", rendered))
    assert any(cell.startswith(HOSTILE.partition("\n")[0]) for cell in cells)


@pytest.mark.parametrize("content", [None, b"", b"[]", b"\xff\xfe", b"m,n,k"])
def test_an_unreadable_file_gets_a_message(content, tmp_path, capsys):
    path, good = tmp_path / "results.json", str(SAMPLES / "results-v1.json")
    if content is not None:
        path.write_bytes(content)
    for arguments in ([str(path)], [good, f"--against={path}", f"--out={tmp_path}"]):
        assert main(["report", *arguments]) == 2
        assert f"cannot read results from {path}" in capsys.readouterr().err


def test_only_rendering_needs_matplotlib(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from triton_gemm.cli import main; "
    done = run_python("-c", f"{script}sys.exit(main(['bench', '8x8x8', '--out={tmp_path}']))")
    assert "1 right" in done.stdout
    assert "The report is left out: it needs matplotlib" in done.stderr


@pytest.mark.parametrize("stop", ["Ctrl-C", "kill"])
def test_an_interrupted_bench_leaves_its_results_and_a_report(stop, tmp_path):
    shapes = [f"{m}x256x64" for m in range(144, 5, -1)]
    command = [sys.executable, "-m", "triton_gemm", "bench", *shapes, f"--out={tmp_path}"]
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as bench:
        next(line for line in bench.stdout if line.startswith("143x256x64"))
        if stop == "Ctrl-C":
            os.killpg(bench.pid, signal.SIGINT)
        else:
            bench.terminate()
        bench.communicate()
    assert bench.returncode == 130
    assert 2 <= len(Run.load(tmp_path / "results.json").results) < len(shapes)
    for name in ("report.html", "report.md"):
        assert "143x256x64" in (tmp_path / name).read_text()
        assert "Nothing was timed" in (tmp_path / name).read_text()
