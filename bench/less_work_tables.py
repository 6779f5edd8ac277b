"""The manual's tables of `bench.less_work`. Each row maps a heading to its cell."""

from statistics import geometric_mean

from bench import less_work
from bench.program_tables import Row, with_targets
from triton_gemm.report.results import Run

_CONTENTS = {
    "symmetric": "bf16 `x @ x.T`, with sides of 2,048 to 8,192",
    "symmetric-fp32": "the same in float32",
    "complex": "complex64, with sides of 2,048 to 8,192",
    "long-k": "float32, with a K of 100,000 to a million",
}
DETAILS = "Drawn shapes: mean", "Their worst", "Target: mean, worst"  # not in the README


def suites(run: Run) -> list[Row]:
    def mean_and_worst(name: str) -> list[str]:
        ratios = less_work.ratios(run.figures, name)
        return [f"{x:.2f}" for x in (geometric_mean(ratios), min(ratios))]

    def row(name: str, mean: float, worst: float) -> Row:
        found = *mean_and_worst(name), *mean_and_worst(name + less_work.DRAWN), f"{mean}, {worst}"
        figures = zip(("Against cuBLAS", "Worst", *DETAILS), found, strict=True)
        return {"Suite": f"`{name}`", "Contents": _CONTENTS[name], **dict(figures)}

    return [row(name, *least) for name, least in less_work.SUITES.items()]


def muon(run: Run) -> list[Row]:
    columns = {
        "torch, ms": ("torch ms", ".1f"),
        "With `tg.enable()`, ms": ("ours ms", ".1f"),
        "Speed-up": ("ratio", ".2f"),
        "Updates differ by": ("difference", ".0e"),
    }
    return with_targets(run, "Step", dict.fromkeys(less_work.MUON, less_work.MUON_TARGET), columns)


def spoilt(run: Run) -> list[Row]:
    columns = {shape: (shape, ".2f") for shape in less_work.SPOILT_SHAPES}
    targets = dict.fromkeys(less_work.NOT_FINITE, less_work.NOT_FINITE_TARGET)
    return with_targets(run, "Input", {**targets, **dict.fromkeys(less_work.UNSPLIT)}, columns)


def host(run: Run) -> list[Row]:
    columns = {
        "torch, us": ("torch us", ".1f"),
        "Ours, us": ("ours us", ".1f"),
        "Ratio": ("ratio", ".2f"),
    }
    targets = dict.fromkeys(less_work.HOST, less_work.HOST_TARGET)
    return with_targets(run, "1024 cubed", targets, columns)
