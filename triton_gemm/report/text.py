"""Results as a table for the terminal. It needs no GPU."""

from collections.abc import Iterable
from statistics import geometric_mean

from triton_gemm.report.results import BASELINE, Entry, Result, Run

_CASE = "{:<34} {:<20}"
_SPEEDS = "{:>10} {:>7} {:>6} {:>6} {:>6} {:>8}"
_ERROR = "{:>8}  {}"
_COUNTER_HEADINGS = {
    "load_sectors_per_request": ("sectors", "a load"),
    "store_sectors_per_request": ("sectors", "a store"),
    "load_bank_conflicts": ("load", "conflicts"),
    "store_bank_conflicts": ("store", "conflicts"),
    "copy_bank_conflicts": ("copy", "conflicts"),
    "registers": ("", "registers"),
    "occupancy_percent": ("occupancy", "%"),
}


def heading(run: Run) -> str:
    names = run.environment
    versions = f"torch {names['torch']}, Triton {names['triton']}"
    if run.timed:
        title = f"{names['gpu']}, {versions}. Ratio is torch's time over ours: above 1 we win."
    else:
        title = f"Triton's interpreter, {versions}. The shapes are shrunk, and nothing is timed."
    speeds = ["time us", "TFLOPS", "GB/s", "ratio", "noise", "host us"] if run.timed else []
    return f"{title}\n\n{_line('problem', 'contender', speeds, 'error', 'config')}"


def rows(result: Result, *, timed: bool) -> str:
    if result.skipped:
        return _CASE.format(str(result.case), f"skipped: {result.skipped}")
    lines = [
        _line(
            "" if position else str(result.case),
            entry.name,
            _speeds(entry, result.noise) if timed else [],
            "NaN" if entry.error is None else f"{entry.error:.1e}",
            _remark(entry),
        )
        for position, entry in enumerate(result.entries)
    ]
    lines += [_CASE.format("", name) + f" left out: {why}" for name, why in result.left_out.items()]
    if counted := [entry for entry in result.entries if entry.counters]:
        lines += [
            _counter_line("", words) for words in zip(*_COUNTER_HEADINGS.values(), strict=True)
        ]
        for entry in counted:
            values = (entry.counters.get(name) for name in _COUNTER_HEADINGS)
            lines.append(_counter_line(entry.name, map(_count, values)))
    return "\n".join(lines)


def summary(run: Run) -> str:
    lines = []
    for suite in dict.fromkeys(result.case.suite for result in run.results):
        if ratios := run.ratios(suite):
            lines.append(
                f"{suite or 'shapes'}: geometric mean {geometric_mean(ratios):.3f}, "
                f"worst {min(ratios):.3f}, slower than torch on "
                f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"
            )
    checked = [result for result in run.results if not result.skipped]
    wrong, skipped = sum(result.wrong for result in checked), len(run.results) - len(checked)
    lines.append(
        f"Against float64: {len(checked) - wrong} right, {wrong} wrong, {skipped} skipped."
    )
    if not run.timed:
        lines.append("Nothing was timed: that takes an NVIDIA GPU, with TRITON_INTERPRET unset.")
    return "\n".join(lines)


def _line(case: str, name: str, speeds: list[str], error: str, remark: str) -> str:
    middle = _SPEEDS.format(*speeds) if speeds else ""
    return f"{_CASE.format(case, name)}{middle} {_ERROR.format(error, remark)}".rstrip()


def _counter_line(name: str, cells: Iterable[str]) -> str:
    return _CASE.format("", name) + "".join(f"{cell:>12}" for cell in cells)


def _count(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _speeds(entry: Entry, noise: float | None) -> list[str]:
    if entry.time_us is None:
        return ["-"] * 6
    versus = ["", f"{noise:.1%}"] if entry.name == BASELINE else [f"{entry.ratio:.3f}", ""]
    rates = [f"{entry.tflops:.1f}", f"{entry.gb_per_s:.0f}"]
    return [f"{entry.time_us:.1f}", *rates, *versus, f"{entry.host_us:.1f}"]


def _remark(entry: Entry) -> str:
    choice = f"{entry.config} ({entry.source})" if entry.config else ""
    if entry.right:
        return choice
    return "outside the error rule" if entry.name == BASELINE else f"WRONG {choice}"
