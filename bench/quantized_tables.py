"""The manual's tables of quantised weights. Each row maps a heading to its cell."""

from collections.abc import Sequence
from statistics import geometric_mean

from bench import quantized_models, weight_only
from bench.program_tables import Row, cells, with_targets
from triton_gemm.report import display
from triton_gemm.report.results import Result, Run

_FORMATS = {4: "int4", 8: "int8 and FP8"}


def speed_ups(run: Run) -> list[Row]:
    def row(band: weight_only.Band, bits: int) -> Row:
        listed, drawn = (
            weight_only.in_band(run, suite, band, bits)
            for suite in (weight_only.SUITE, weight_only.DRAWN)
        )
        return {
            "Weights": _FORMATS[bits],
            "Rows": band.name,
            "Mean": _mean(listed),
            "Target": f"{band.targets[bits]:.2f}",
            "Worst": _worst(listed),
            "Drawn shapes: mean": _mean(drawn),
            "Their worst": _worst(drawn),
        }

    return [row(band, bits) for bits in _FORMATS for band in weight_only.BANDS]


def peers(run: Run) -> list[Row]:
    decoding = weight_only.in_band(run, weight_only.SUITE, weight_only.BANDS[0], 4)
    names = {"Ours": weight_only.OURS} | {name: name for name in weight_only.PEERS}
    return [
        {"Rows": str(m)}
        | {x: _mean([r for r in decoding if r.case.m == m], name) for x, name in names.items()}
        for m in sorted({result.case.m for result in decoding})
    ]


def models(run: Run) -> list[Row]:
    columns = {
        "bf16, ms": ("torch ms", ".2f"),
        "Quantised, ms": ("ours ms", ".2f"),
        "Speed-up": ("ratio", ".2f"),
        "Logits differ by": ("logits", ".0e"),
    }
    targets = {x.name: x.target for x in quantized_models.WORKLOADS}
    return with_targets(run, "Llama-3-8B", targets, columns)


def perplexities(run: Run) -> list[Row]:
    def row(format: str) -> Row:
        columns = {
            "In torch": (format if format == "bf16" else f"{format} dequantised", ".3f"),
            "On our kernels": ("" if format == "bf16" else format, ".3f"),
            "With 8-bit activations too": (f"{format} activations", ".3f"),
        }
        return {"Weights": format, **cells(run, "Perplexity", columns)}

    return [row(format) for format in ("bf16", *quantized_models.FORMATS)]


def _mean(results: Sequence[Result], name: str = weight_only.OURS) -> str:
    ratios = weight_only.ratios(results, name)
    return display.number(geometric_mean(ratios) if ratios else None, ".2f")


def _worst(results: Sequence[Result]) -> str:
    return display.number(min(weight_only.ratios(results) or [], default=None), ".2f")
