"""Runs that the tests of reports share."""

import json
from dataclasses import replace

from bench.invented import invented_run
from triton_gemm.report.results import Result, Run, Trial

# Markup for HTML, SVG, Markdown, Jinja and matplotlib, and characters that no file can hold.
HOSTILE = (
    r"$\x$ <i>&amp;</svg><script>window.hit=1</script><img src=x onerror='window.hit=1'>"
    '"--> | `c` **b** _i_ [l](http://example.invalid) www.example.invalid {{ 7*7 }} \u5c42'
    "\n# h\x00\x1b[2J\ud800" + "w" * 200
)


def hostile_run(path):
    """Saves a run with HOSTILE in every place that a results file has for text."""
    run = invented_run(6)
    run.environment = dict.fromkeys([*run.environment, HOSTILE], HOSTILE)
    run.date, run.figures, run.ceilings.tflops[HOSTILE] = HOSTILE, {HOSTILE: 1.0}, 400.0
    for result in run.results:
        result.case = replace(result.case, dtype=HOSTILE, layout=HOSTILE, op=HOSTILE, suite=HOSTILE)
        result.sweep.source = result.sweep.triton = HOSTILE
        result.sweep.timings[HOSTILE] = 1.0
        result.left_out[HOSTILE] = HOSTILE
        result.entries[1].config = result.entries[1].source = HOSTILE
    rung = run.results[-1].entries[-1]
    rung.name, rung.counters[HOSTILE] = f"cuda {HOSTILE}", 1.0
    for trial in run.results[-1].trials[:5]:
        trial.kind = trial.config = HOSTILE
    run.results[-1].trials.append(Trial(HOSTILE, HOSTILE, False, None, HOSTILE))
    run.results[1].entries[1].right = False
    run.results.append(Result(replace(result.case, m=1), skipped=HOSTILE))
    run.save(path)
    assert json.dumps(HOSTILE) in path.read_text()
    return Run.load(path)
