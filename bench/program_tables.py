"""The manual's tables of `bench.enabled` and `bench.waits`. Each row maps a heading to its cell."""

from collections.abc import Mapping

from bench import losses, waits
from bench.enabled import CONVERTED, CONVERTED_TARGET
from bench.programs import PROGRAMS
from triton_gemm.report import display
from triton_gemm.report.results import Run

_PROGRAM_COLUMNS = {
    "torch, ms": ("torch ms", ".1f"),
    "With `tg.enable()`, ms": ("ours ms", ".1f"),
    "Speed-up": ("ratio", ".2f"),
    "Products taken": ("taken", ",.0f"),
    "Left": ("left", ",.0f"),
    "Peak memory over torch's": ("memory", ".2f"),
    "Results differ by": ("difference", ".0e"),
}
_LOSS_COLUMNS = {
    "First loss": ("first loss", ".3f"),
    "Last loss": ("last loss", ".4f"),
    "torch's last loss": ("torch's last loss", ".4f"),
    "Our difference": ("ours", ".1e"),
    "The least of torch's own": ("torch's nearest", ".1e"),
    "The greatest": ("torch's farthest", ".1e"),
}
DETAILS = ("Target", *list(_PROGRAM_COLUMNS)[3:])  # headings that the README leaves out

Row = dict[str, str]


def programs(run: Run) -> list[Row]:
    return with_targets(run, "Program", {x.name: x.target for x in PROGRAMS}, _PROGRAM_COLUMNS)


def converted(run: Run) -> list[Row]:
    columns = {
        "torch, ms": ("torch ms", ".1f"),
        "Ours, ms": ("ours ms", ".1f"),
        "Ratio": ("ratio", ".2f"),
    }
    return with_targets(run, "Step", dict.fromkeys(CONVERTED, CONVERTED_TARGET), columns)


def trainings(run: Run) -> list[Row]:
    return [{"Run": name, **cells(run, name, _LOSS_COLUMNS)} for name in losses.TRAININGS]


def with_targets(
    run: Run, heading: str, targets: Mapping[str, float | None], columns: dict[str, tuple[str, str]]
) -> list[Row]:
    """A row for each name in `targets`: the name under `heading`, its figures, and its target."""
    return [
        {heading: name, **cells(run, name, columns), "Target": display.number(target, ".2f")}
        for name, target in targets.items()
    ]


def cells(run: Run, name: str, columns: dict[str, tuple[str, str]]) -> Row:
    return {
        heading: display.number(run.figures.get(f"{name}: {figure}"), form)
        for heading, (figure, form) in columns.items()
    }


def compiler_waits(run: Run) -> list[Row]:
    def row(program: waits.Program) -> Row:
        stall = {"Longest late call, ms": ("stall ms" if program.settled else "", ",.0f")}
        columns = {"torch, s": ("torch s", ".1f"), "Added, s": ("cold s", ".1f")}
        return {
            "Program": program.name,
            **cells(run, program.name, columns),
            "Target": f"{program.target:.1f}",
            **cells(run, program.name, stall | {"With the cache kept, s": ("warm s", ".2f")}),
        }

    return [row(program) for program in waits.PROGRAMS]
