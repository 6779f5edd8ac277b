"""Writes the recorded run's chart and tables into the README and the manual. It needs no GPU."""

import re
import textwrap
from pathlib import Path
from statistics import geometric_mean

from bench import (
    fused_tables,
    ladder_tables,
    less_work_tables,
    mixed,
    models,
    program_tables,
    quantized_tables,
)
from bench.figures import HOST_CASES
from bench.means import RECORDED_APART
from bench.targets import (
    ACCURACY_CASE,
    FLOAT32_GOALS,
    INVARIANT_TARGETS,
    Goal,
    figure_targets,
    invariant_ratios,
)
from triton_gemm.report import display
from triton_gemm.report.contenders import FUSED_SUITE
from triton_gemm.report.render import accuracy, markdown_text
from triton_gemm.report.render.suites import mean_cell, suites_chart
from triton_gemm.report.results import BASELINE, CUBLASLT, INDUCTOR, OURS, RIVALS, RUNG, Result, Run
from triton_gemm.report.summary import LOSS, SuiteSummary, by_suite

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "bench" / "results" / "h100.json"
RECORDED_MODELS = RECORDED.with_name("h100-models.json")
RECORDED_PROGRAMS = RECORDED.with_name("h100-programs.json")
RECORDED_WAITS = RECORDED.with_name("h100-waits.json")
RECORDED_TWO_CORES = RECORDED.with_name("h100-waits-two-cores.json")
RECORDED_WEIGHTS = RECORDED.with_name("h100-weight-only.json")
RECORDED_QUANTIZED = RECORDED.with_name("h100-quantized-models.json")
RECORDED_EPILOGUES = RECORDED.with_name("h100-epilogues.json")
RECORDED_TRAINING = RECORDED.with_name("h100-training.json")
RECORDED_LESS_WORK = RECORDED.with_name("h100-less-work.json")
RECORDED_MIXED = RECORDED.with_name("h100-mixed.json")
RECORDED_MEANS = RECORDED.with_name("h100-means.json")  # under another Triton
CHART = "docs/speed.svg"
DETAILS_PAGE = "docs/reference/measurements.md"
LADDER_PAGE = "docs/internals/cuda-ladder.md"

_CHART_WIDTH = 7.5  # inches
_LINE_WIDTH = 100
_CONTENTS = {
    "layers": "random bf16 products of linear layers, untuned",
    "prefill": "two Llamas' projections for 64 to 3,000 tokens, untuned",
    "large": "large 16-bit products",
    "waves": "16-bit sizes that leave the last wave partly empty",
    "decode": "16-bit, 1 to 128 rows",
    "odd": "16-bit rows not aligned to 16 bytes",
    "batched": "16-bit batches",
    "fused": "layers with an epilogue, against eager code",
    "fp32": "large float32",
    "fp32-small": "small or skinny float32",
    "tf32": "float32 as TF32",
    "fp8": "scaled FP8, against `torch._scaled_mm`",
    "int8": "int8, against `torch._int_mm`",
    "grouped": "bf16 experts, against `torch._grouped_mm`",
}
_HOST_PATHS = {
    "pointer": "small and unaligned",
    "repacked": "repacked, which takes two launches",
    "bias": "`linear` with a bias",
    "float32": "small float32",
}
_HOST_APART = "split float32"  # `less_work` has it, with and without `tg.enable()`


def main() -> None:
    for name, text in publications(Run.load(RECORDED)).items():
        (ROOT / name).write_text(text, encoding="utf-8")
        print(f"Wrote {name}")


def publications(run: Run) -> dict[str, str]:
    """The full text that each published file should have, by its path from the root."""
    left_out = *mixed.REPEATING_SUITES, *RECORDED_APART
    suites = [s for s in by_suite(run) if (s.comparisons or s.wrong) and s.name not in left_out]
    if not suites:
        raise ValueError("the run has no timed suite")
    drawn = [Run.load(RECORDED.with_name(f"h100-{name}.json")) for name in mixed.MODEL_SUITES]
    suites = [suite for each in drawn for suite in by_suite(each)] + suites
    rows = [_row(suite, run) for suite in suites]
    brief = _table(rows, omit=("Shapes", "Best", "Slower on"))
    if RECORDED_MEANS.exists():
        means = Run.load(RECORDED_MEANS)
        for row, suite in zip(rows, suites, strict=True):
            mean = display.number(means.figures.get(f"{suite.name}: mean"), ".2f")
            row[f"Under Triton {markdown_text(means.environment['triton'])}"] = mean
    chart = f"![Each shape's speed relative to cuBLAS, by suite]({CHART})"
    fused = [result for result in run.results if result.case.suite == FUSED_SUITE]
    model_run, program_run = Run.load(RECORDED_MODELS), Run.load(RECORDED_PROGRAMS)
    programs = program_tables.programs(program_run)
    programs_caption = f"Untuned, once its kernels are compiled. {_recorded_on(program_run)}"
    headline = _table(programs, omit=program_tables.DETAILS)
    two_cores = program_tables.compiler_waits(Run.load(RECORDED_TWO_CORES))
    weights, quantized = Run.load(RECORDED_WEIGHTS), Run.load(RECORDED_QUANTIZED)
    steps = quantized_tables.models(quantized)
    trained, with_less_work = Run.load(RECORDED_TRAINING), Run.load(RECORDED_LESS_WORK)
    return {
        CHART: suites_chart(suites, BASELINE, _CHART_WIDTH),
        "README.md": _fill(
            "README.md",
            programs=f"{headline}\n\n{programs_caption}",
            quantized_models=_table(steps, omit=("Logits differ by", "Target")),
            fused_loss=_table(fused_tables.headline(trained)),
            less_work=_table(less_work_tables.suites(with_less_work), less_work_tables.DETAILS),
            speed=f"{chart}\n\n{brief}\n\n{_caption(run)}",
        ),
        "docs/performance.md": _fill(
            "docs/performance.md",
            programs=f"{_table(programs)}\n\n{_recorded_on(program_run)}",
            converted=_table(program_tables.converted(program_run)),
            losses=_table(program_tables.trainings(program_run)),
            waits=_table(program_tables.compiler_waits(Run.load(RECORDED_WAITS))),
            weights=_table(quantized_tables.speed_ups(weights)),
            peers=_table(quantized_tables.peers(weights)),
            quantized_models=_table(steps),
            perplexity=_table(quantized_tables.perplexities(quantized)),
            epilogues=_table(fused_tables.users_epilogues(Run.load(RECORDED_EPILOGUES))),
            fused_steps=_table(fused_tables.steps(trained)),
            fused_loss=_table(fused_tables.losses(trained)),
            suites=_table(rows),
            less_work=_table(less_work_tables.suites(with_less_work)),
            muon=_table(less_work_tables.muon(with_less_work)),
            spoilt=_table(less_work_tables.spoilt(with_less_work)),
            split_host=_table(less_work_tables.host(with_less_work)),
            models=_table([_model_row(each, model_run) for each in models.WORKLOADS]),
            float32=_table([_goal_row(goal, run) for goal in FLOAT32_GOALS]),
        ),
        DETAILS_PAGE: _fill(
            DETAILS_PAGE,
            fused=_table([_fused_row(result) for result in fused]),
            invariant=_table([_invariant_row(suite, run) for suite in INVARIANT_TARGETS]),
            accuracy=_accuracy(run),
            mixed=_mixed(Run.load(RECORDED_MIXED)),
            host=_table([_host_row(path, run) for path in HOST_CASES if path != _HOST_APART]),
            two_cores=_table(two_cores, omit=("Target",)),
            tuning=_table([target.cells() for target in figure_targets(run)]),
        ),
        LADDER_PAGE: _fill(
            LADDER_PAGE,
            rungs=_table(ladder_tables.rungs(run)),
            stages=_table(ladder_tables.stages(run)),
            counters=_table(ladder_tables.counters(run)),
        ),
    }


def _row(suite: SuiteSummary, run: Run) -> dict[str, str]:
    ratios = [f"{c.ratio:.2f}" for c in suite.comparisons] or [display.ABSENT]
    row = {
        "Suite": f"`{suite.name}`",
        "Contents": _CONTENTS.get(suite.name, ""),
        "Shapes": str(len(suite.comparisons)),
        "Against cuBLAS": _mean(suite),
        "Worst": ratios[0],
        "Best": ratios[-1],
        "Slower on": str(suite.count(LOSS)),
    }
    for rival in (rival for rival in (CUBLASLT, INDUCTOR) if by_suite(run, rival)):
        against = SuiteSummary.of("", suite.results, rival)
        count = len(against.comparisons)
        some = f" ({display.counted(count, 'shape')})" * (0 < count < len(suite.comparisons))
        heading = "cuBLASLt's best" if rival == CUBLASLT else RIVALS[rival]
        row[f"Against {heading}"] = _mean(against) + some
    return row


def _goal_row(goal: Goal, run: Run) -> dict[str, str]:
    mean, worst = (display.number(figure, ".2f") for figure in goal.figures(run))
    precision = "tf32" if goal.suite == "tf32" else goal.route
    return {
        "Suite": f"`{goal.suite}`",
        "Input": ", ".join(goal.kinds or ["normal"]),
        "`precision=`": f'`"{precision}"`',
        "Geometric mean": mean,
        "Worst shape": worst,
        "Target: mean, worst": f"{goal.mean:.2f}, {goal.worst:.2f}",
    }


def _fused_row(result: Result) -> dict[str, str]:
    eager, compiled, ours = (
        entry.time_us if (entry := result.timed(name)) else None
        for name in (BASELINE, INDUCTOR, OURS)
    )
    return {
        "Op": f"`{result.case.op}`",
        "Shape": f"{result.case.m}x{result.case.n}x{result.case.k}",
        "Eager, us": display.number(eager, ".1f"),
        "`torch.compile`, us": display.number(compiled, ".1f"),
        "Ours, us": display.number(ours, ".1f"),
        "Against eager": display.number(result.ratio, ".2f"),
        "Against `torch.compile`": display.number(compiled and ours and compiled / ours, ".2f"),
    }


def _invariant_row(suite: str, run: Run) -> dict[str, str]:
    ratios = invariant_ratios(run, suite)
    return {
        "Suite": f"`{suite}`",
        "In the mode, against cuBLAS": display.number(
            geometric_mean(ratios) if ratios else None, ".2f"
        ),
        "Target": f"{INVARIANT_TARGETS[suite]:.2f}",
        "Worst shape": display.number(min(ratios, default=None), ".2f"),
    }


def _model_row(workload: models.Workload, run: Run) -> dict[str, str]:
    def figure(name: str, form: str) -> str:
        return display.number(run.figures.get(f"{workload.name}: {name}"), form)

    tokens = f" on {workload.batch} x {workload.tokens} tokens" * (workload.task == "training")
    return {
        "Workload": workload.name + tokens,
        "torch, ms": figure("torch ms", ".2f"),
        "Ours, ms": figure("ours ms", ".2f"),
        "Ratio": display.number(models.speed(workload, run.figures), ".3f"),
        "Target": f"{workload.target:.2f}",
        "Peak memory over torch's": figure("memory", ".2f"),
        "Logits differ by": figure("logits", ".0e"),
        "Losses differ by": figure("losses", ".0e"),
    }


def _host_row(path: str, run: Run) -> dict[str, str]:
    case = HOST_CASES[path]
    return {
        "Warm call, in us on the host": _HOST_PATHS.get(path, path),
        "Shape": f"{case.m}x{case.n}x{case.k}",
        **{
            who: display.number(run.figures.get(f"host us, {path}, {who}"), ".1f")
            for who in ("ours", "torch")
        },
    }


def _mixed(run: Run) -> str:
    rows = [
        {
            "Kind": suite.name,
            "Products": str(len(suite.comparisons)),
            "Geometric mean": _mean(suite),
            "Worst": f"{suite.comparisons[0].ratio:.2f}",
            f"Under {mixed.AIM:.2f}": str(sum(c.ratio < mixed.AIM for c in suite.comparisons)),
            "The worst product": str(suite.comparisons[0].result.case),
        }
        for suite in [*by_suite(run), SuiteSummary.of("**all**", run.results)]
    ]
    return _table(rows)


def _accuracy(run: Run) -> str:
    result = next((r for r in run.results if r.case == ACCURACY_CASE and r.trials), None)
    if result is None:
        return "The recorded run has no figures by kind of input. `make record` measures them."
    table = accuracy.table(result)
    texts = [[f"{c.text} ({c.aside})" if c.aside else c.text for c in row] for row in table.cells]
    rows = [dict(zip(table.headings, row, strict=True)) for row in texts]
    return f"{table.title}:\n\n{_table(rows)}\n\n{textwrap.fill(accuracy.LEGEND, _LINE_WIDTH)}"


def _mean(suite: SuiteSummary) -> str:
    cell = mean_cell(suite, digits=2)
    return f"{cell.text} {cell.aside}".strip()


def _table(rows: list[dict[str, str]], omit: tuple[str, ...] = ()) -> str:
    if not rows:
        return "The recorded run has no such figures. `make record` measures them."
    headings = [heading for heading in rows[0] if heading not in omit]
    heading, *body = (
        f"| {' | '.join(cells)} |"
        for cells in [headings, *([row[name] for name in headings] for row in rows)]
    )
    return "\n".join([heading, "|" + "---|" * len(headings), *body])


def _recorded_on(run: Run) -> str:
    gpu, torch, triton = (markdown_text(run.environment[x]) for x in ("gpu", "torch", "triton"))
    return f"Recorded on an {gpu} with torch {torch} and Triton {triton}."


def _caption(run: Run) -> str:
    lines = [
        "Each figure is the rival's time over ours, as a geometric mean, so above 1 we win.",
        _recorded_on(run),
    ]
    for result in run.results:
        rungs = [e.ratio for e in result.entries if e.name.startswith(RUNG) and e.right and e.ratio]
        if rungs:
            case = result.case
            lines.append(
                f"The best rung of the [CUDA ladder]({LADDER_PAGE}) reaches {max(rungs):.2f} "
                f"in float32 at {case.m}x{case.n}x{case.k}."
            )
            break
    return "\n".join(lines)


def _fill(page: str, **contents: str) -> str:
    """The page, with each content between the comments `begin NAME` and `end NAME`."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for marker, content in contents.items():
        place = rf"<!-- begin {marker}\b.*?-->\n(.*?)<!-- end {marker} -->"
        found = list(re.finditer(place, text, flags=re.DOTALL))
        if len(found) != 1:
            raise ValueError(f"{page} must have one pair of comments that begin and end {marker}")
        start, end = found[0].span(1)
        text = f"{text[:start]}\n{content}\n\n{text[end:]}"
    return text


if __name__ == "__main__":
    main()
