"""The section on speed against size, and the roofline, for each kind of arithmetic."""

from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

from triton_gemm.report import display
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.results import BASELINE, OURS, RIVALS, Run

_MOST_DTYPES = 10
_SPLIT_PRODUCTS = 3  # fp16x3 takes three fp16 products for one in float32


class _Point(NamedTuple):
    flops: float
    intensity: float  # FLOPs a byte
    tflops: float


_Points = dict[str, list[_Point]]  # by contender


def blocks(run: Run) -> Iterator[Block]:
    by_dtype = _points(run)
    if not by_dtype:
        yield Note.missing(
            "There are no speeds to draw. They take a run of bench on an NVIDIA GPU."
        )
        return
    peaks, gb_per_s = run.ceilings.tflops, run.ceilings.gb_per_s
    splits = {"fp32": _split_ceiling(by_dtype.get("fp32", {}), peaks)}
    rows = [
        _row(dtype, points, peaks[dtype], splits.get(dtype), gb_per_s)
        for dtype, points in by_dtype.items()
        if gb_per_s and peaks.get(dtype)
    ]
    if rows:
        yield Note(
            f"This run copied memory at {gb_per_s:,.0f} GB/s, counting reads and writes. An "
            "arithmetic ceiling is the best that cuBLAS did in this run on a large product of "
            "zeros. Real data draws more power and runs slower. A kernel that only reads, or that "
            "multiplies in a narrower format, can pass a ceiling."
        )
        if splits["fp32"]:
            yield Note(
                "cuBLAS runs fp32 on CUDA cores. We pass that ceiling with fp16x3, which splits "
                "the operands and runs three fp16 products on the tensor cores. So our share is of "
                "a third of fp16's ceiling, which the charts show dashed."
            )
        headings = ["Arithmetic", "Ceiling, TFLOPS", "Ridge, FLOPs a byte", "Ours", "cuBLAS"]
        yield Table("Ceilings, and the median share of the roof reached", headings, rows)
    if len(rows) < len(by_dtype):
        which = "some of these charts" if rows else "these charts"
        text = f"The run has no ceilings for {which}. A new run on the GPU measures them:"
        yield Note.missing(text, "triton-gemm bench --suite quick")

    drawn = []
    for dtype, points in list(by_dtype.items())[:_MOST_DTYPES]:
        sizes = {name: [(p.flops, p.tflops) for p in found] for name, found in points.items()}
        loads = {name: [(p.intensity, p.tflops) for p in found] for name, found in points.items()}
        peak, split = peaks.get(dtype), splits.get(dtype)
        by_size = charts.speeds(sizes, "FLOPs in the product", peak, None, split)
        by_load = charts.speeds(loads, "FLOPs for each byte moved", peak, gb_per_s, split)
        roof, caption = "speed against intensity", ""
        if peak and gb_per_s:
            roof = "roofline"
            caption = f"The roof is {gb_per_s:,.0f} GB/s and {display.three_digits(peak)} TFLOPS."
            if split:
                caption += f" With fp16x3, it is {display.three_digits(split)} TFLOPS."
        drawn += [
            Chart(f"{dtype}: speed against size", by_size),
            Chart(f"{dtype}: {roof}", by_load, caption),
        ]
    yield Gallery(drawn)


def _points(run: Run) -> dict[str, _Points]:
    """The points of each dtype, starting with the dtype that has most shapes."""
    by_dtype: dict[str, _Points] = {}
    for result in run.results:
        for name in (*RIVALS, OURS):
            entry = result.timed(name)
            if entry and entry.time_us and entry.tflops and entry.gb_per_s:
                flops, intensity = 1e6 * entry.time_us * entry.tflops, entry.tflops / entry.gb_per_s
                found = by_dtype.setdefault(result.case.dtype, {}).setdefault(name, [])
                found.append(_Point(flops, 1000 * intensity, entry.tflops))
    return dict(sorted(by_dtype.items(), key=lambda item: -len(item[1].get(OURS, []))))


def _split_ceiling(points: _Points, peaks: Mapping[str, float]) -> float | None:
    """fp32's ceiling on the tensor cores, if we passed the one on CUDA cores."""
    peak, split = peaks.get("fp32"), peaks.get("fp16", 0) / _SPLIT_PRODUCTS
    passed = peak and split > peak and any(p.tflops > peak for p in points.get(OURS, []))
    return split if passed else None


def _row(dtype: str, points: _Points, peak: float, split: float | None, gb_per_s: float) -> Row:
    def share(name: str, top: float) -> str:
        found = [p.tflops / min(top, p.intensity * gb_per_s / 1000) for p in points.get(name, [])]
        return f"{median(found):.0%}" if found else display.ABSENT

    ceilings = map(display.three_digits, (peak, 1000 * peak / gb_per_s))
    ours = Cell(share(OURS, split or peak), f"of {display.three_digits(split)}" if split else "")
    return [dtype, *ceilings, ours, share(BASELINE, peak)]
