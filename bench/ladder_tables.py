"""The rows of the tables in docs/internals/cuda-ladder.md, from a run's suite `ladder`."""

from bench.targets import LADDER_CASE
from triton_gemm.report import display
from triton_gemm.report.results import BASELINE, LADDER_SUITE, OURS, RUNG, Result, Run

_STAGES = (1, 2, 3, 4)
# Each variant's rung, and the technique that it adds.
_RUNGS = {
    "naive": (1, "one thread an output, lanes along rows"),
    "coalesced": (2, "lanes along columns"),
    "shared_tiles": (3, "32x32 tiles in shared memory"),
    "register_tiles": (4, "8x8 outputs a thread"),
    "vectorized": (5, "`float4`, A transposed, 128x128x16"),
    "padded": (6, "padding against bank conflicts"),
    "swizzled": (7, "a swizzle instead; coalesced stores"),
    "warp_tiles": (8, "32x64 outputs a warp"),
    **{f"pipeline_{n}": (9, f"`memcpy_async`, {display.counted(n, 'stage')}") for n in _STAGES},
    "double_buffered": (10, "128x256x8, 16x8 a thread, all prefetched"),
}
# The cells Rung, Name and Adds, for each contender's name.
_CONTENDERS = {
    **{RUNG + name: (str(rung), f"`{name}`", adds) for name, (rung, adds) in _RUNGS.items()},
    OURS: ("", "Triton", '`tg.matmul`, `precision="ieee"`'),
    BASELINE: ("", "cuBLAS", "`torch.matmul`"),
}
# Each column's counter, unit and format.
_COUNTERS = {
    "Load sectors": ("load_sectors_per_request", 1, ".3g"),
    "Store sectors": ("store_sectors_per_request", 1, ".3g"),
    "Load conflicts": ("load_bank_conflicts", 1e6, ".1f"),
    "Store conflicts": ("store_bank_conflicts", 1e6, ".1f"),
    "Copy conflicts": ("copy_bank_conflicts", 1e6, ".1f"),
    "Registers": ("registers", 1, ".0f"),
    "Occupancy %": ("occupancy_percent", 1, ".0f"),
}

Rows = list[dict[str, str]]


def rungs(run: Run) -> Rows:
    results = [result for result in run.results if result.case.suite == LADDER_SUITE]
    return [
        {
            **dict(zip(("Rung", "Name", "Adds"), cells, strict=True)),
            "TFLOPS at 4096 cubed": _figure(cubed, name, "tflops", ".1f"),
            **{f"{r.case.m}x{r.case.n}x{r.case.k}": _figure(r, name) for r in results},
        }
        for cubed in _cubed(run)
        for name, cells in _CONTENDERS.items()
    ]


def stages(run: Run) -> Rows:
    return [
        {"Stages": label, **{str(n): _figure(cubed, f"{prefix}{n}") for n in _STAGES}}
        for cubed in _cubed(run)
        for label, prefix in (("rung 9", f"{RUNG}pipeline_"), ("Triton", "triton stages_"))
    ]


def counters(run: Run) -> Rows:
    return [
        {
            "Kernel": label,
            **{
                heading: format(entry.counters[counter] / unit, form)
                for heading, (counter, unit, form) in _COUNTERS.items()
            },
        }
        for cubed in _cubed(run)
        for name, (_, label, _) in _CONTENDERS.items()
        if (entry := cubed.timed(name)) and entry.counters
    ]


def _cubed(run: Run) -> list[Result]:
    return [result for result in run.results if result.case == LADDER_CASE]


def _figure(result: Result, name: str, field: str = "ratio", form: str = ".2f") -> str:
    entry = result.timed(name)
    return display.number(getattr(entry, field) if entry else None, form)
