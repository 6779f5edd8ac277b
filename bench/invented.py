"""A run of invented numbers that fills every part of a report, for testing the renderer."""

import random
from itertools import product

from triton_gemm.report.inputs import KINDS
from triton_gemm.report.results import (
    BASELINE,
    CUBLASLT,
    INDUCTOR,
    OURS,
    RUNG,
    TORCH_TF32,
    Ceilings,
    Entry,
    Nearby,
    Result,
    Run,
    Sweep,
    Trial,
)
from triton_gemm.workloads.case import Case

GPU = "NOT A MEASUREMENT: invented numbers"
_GB_PER_S = 1000.0
_TFLOPS = {"bf16": 400.0, "fp16": 400.0, "tf32": 200.0, "fp32": 25.0, "ieee": 25.0, "fp64": 20.0}
_TILES = ["128x256x64", "192x192x64", "128x128x64", "64x144x128", "64x64x64"]
_SUITES = ["model", "prefill", "decode", "vision"]
# Each route's typical error and speed.
_ROUTES = {
    BASELINE: (4e-7, 1.0),
    TORCH_TF32: (1e-4, 7.0),
    "fp32": (8e-8, 3.0),
    "ieee": (4e-7, 0.8),
    "tf32": (1e-4, 6.5),
}


def invented_run(shapes: int, seed: int = 0) -> Run:
    """The first suite has counts, and the last shape has the ladder and the trials."""
    pick, speeds = random.Random(0), random.Random(seed)
    cases = [
        Case(
            m=pick.randint(1, 8) << pick.randint(0, 11),
            n=pick.randint(1, 8) << pick.randint(6, 11),
            k=pick.randint(1, 8) << pick.randint(6, 11),
            dtype=pick.choice([*_TFLOPS, *["bf16"] * 6]),
            layout="nt",
            batch=1,
            op="mm",
            suite=_SUITES[i * len(_SUITES) // shapes],
            count=pick.randint(1, 2000) if i * len(_SUITES) < shapes else None,
        )
        for i in range(shapes - 1)
    ]
    results = [_race(case, speeds, [OURS, INDUCTOR, CUBLASLT]) for case in cases]
    for place, result in enumerate(x for x in results if x.case.count):
        result.why_left, result.share = "an invented reason" * (place % 2), 0.1
        result.nearby = Nearby(3, 40, 0.2, 100.0, 90.0, 95.0)
    ladder = Case.parse_shape("4096x4096x4096", dtype="ieee", layout="nn", suite="ladder")
    results.append(_race(ladder, speeds, [OURS, f"{RUNG}naive", f"{RUNG}padded"]))
    for entry in results[-1].entries:
        entry.counters = {"load_bank_conflicts": speeds.randint(0, 10**6), "registers": 128}
    results[-1].trials = invented_trials(speeds)
    versions = dict.fromkeys(("triton_gemm", "torch", "triton", "cuda"), "0.0")
    ceilings = Ceilings(_GB_PER_S, dict(_TFLOPS))
    date = "2000-01-01T00:00:00Z"
    return Run({"gpu": GPU, **versions}, True, date, results, {}, ceilings, rows=4 * shapes)


def invented_trials(speeds: random.Random) -> list[Trial]:
    trials = []
    for kind in KINDS:
        hardness = 10 ** speeds.uniform(-0.5, 0.8)
        for route, (error, ratio) in _ROUTES.items():
            if route != BASELINE:
                slowing = speeds.choice([1, 0.6]) if route == "fp32" else 1
                ratio = round(ratio * slowing * speeds.uniform(0.93, 1.07), 4)
            worst = float(f"{error * hardness * speeds.uniform(0.8, 1.2):.3g}")
            trials.append(Trial(kind, route, True, worst, None, round(5000 / ratio, 2), ratio))
    return trials


def _race(case: Case, speeds: random.Random, names: list[str]) -> Result:
    flops, moved = case.problem().flops, case.problem().bytes_moved
    torch_us = 2 + 1.3 * max(flops / _TFLOPS[case.dtype] / 1e6, moved / _GB_PER_S / 1e3)

    def entry(name: str, ratio: float) -> Entry:
        us = torch_us / ratio
        rates = (round(rate, 4) for rate in (us, flops / us / 1e6, moved / us / 1e3, ratio))
        made = Entry(name, True, 1e-3, host_us=10.0, spread=0.01)
        made.time_us, made.tflops, made.gb_per_s, made.ratio = rates
        return made

    entries = [entry(BASELINE, 1), *(entry(name, speeds.uniform(0.7, 1.3)) for name in names)]
    timings = {
        f"invented-{tile}-warps8-stages{stages}-group8": round(
            torch_us * speeds.uniform(1, 1.2) * (1 + place / 12) * (1 + 0.5 / stages**2), 2
        )
        for (place, tile), stages in product(enumerate(_TILES), (2, 3, 4, 5))
        if speeds.random() < 0.8
    }
    entries[1].config, entries[1].source = min(timings, key=timings.__getitem__), "store"
    return Result(case, entries, 0.02, sweep=Sweep("store", "0.0", timings))
