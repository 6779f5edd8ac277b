"""Races quantised weights, untuned, against bf16 `F.linear` and against other int4 kernels.

The peers are torch's `_weight_int4pack_mm`, and GemLite if it is installed.
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import triton_gemm as tg
from bench import draws, recording, untuned
from bench.targets import Target, as_table, exit_status, none_wrong
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.quantized import rounding
from triton_gemm.report.results import BASELINE, OURS, Entry, Result, Run
from triton_gemm.tuning import timer
from triton_gemm.workloads import shapes
from triton_gemm.workloads.case import Case

SUITE, DRAWN = "weight-only", "drawn"
SEED = 2  # of the drawn shapes; once their results have guided a change, take the next
PEERS = ("torch int4", "GemLite")
_PACE = timer.Pace(rounds=7, sample_ms=4, warm_ms=100)
_GROUP_SIZE = 128
_PEERS_TOLERANCE = 2.0**-5  # in norm; they round the weight otherwise, and may sum in bf16

Layer = Callable[[], Tensor]  # it has its input


class Band(NamedTuple):
    """A range of M, and the least mean speed-up for each width of weight."""

    name: str
    rows: range
    targets: dict[int, float]


BANDS = [
    Band("1 to 16", range(1, 17), {4: 2.9, 8: 1.7}),
    Band("17 to 128", range(17, 129), {4: 1.7, 8: 1.3}),
    Band("512 and more", range(512, 2**40), {4: 0.92, 8: 0.92}),
]


def _torchs_int4(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Layer:
    """Its weight is (code - 8) * scale + offset."""
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    both = torch.stack([scales.T, ((8 - zeros.float()) * scales).T], 2).bfloat16().contiguous()
    return lambda: torch._weight_int4pack_mm(x, packed, _GROUP_SIZE, both)


def _gemlite(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Layer:
    """In fp16. It sums with atomics, and in bf16 those make one row many times slower."""
    from gemlite.helper import A16Wn

    layer = A16Wn().from_weights(codes, scales.half(), zeros.half(), 4, _GROUP_SIZE)
    return partial(layer, x.half())


def _contenders(case: Case, x: Tensor, dense: Tensor) -> dict[str, Callable[[], Layer]]:
    """Each function makes another copy of the contender's weight."""
    weight = tg.quantize(dense, case.dtype.partition("*")[2])
    dense.copy_(weight.dequantize())

    def with_a_copy(original: Tensor) -> Callable[[], Layer]:
        return lambda: partial(functional.linear, x, original.clone())

    found = {BASELINE: with_a_copy(dense), OURS: with_a_copy(weight)}
    if weight.format == "int4" and case.suite == SUITE and case.m in BANDS[0].rows:
        parts = rounding.to_four_bits(dense, _GROUP_SIZE, zero_point=True)
        found[PEERS[0]] = partial(_torchs_int4, x, *parts)
        if importlib.util.find_spec("gemlite"):
            found[PEERS[1]] = partial(_gemlite, x, *parts)
    return found


def measure(case: Case, device: Device) -> Result:
    """Each contender cycles through enough copies of its weight to outgrow L2."""
    torch.manual_seed(0)
    x, dense = (torch.randn(n, case.k, device="cuda").bfloat16() for n in (case.m, case.n))
    contenders = _contenders(case, x, dense.mul_(case.k**-0.5))
    sets = timer.input_sets(case.problem().bytes_moved, device)
    calls, entries = [], []
    for name, make in contenders.items():
        layers = [make() for _ in range(sets)]
        calls.append(lambda i, layers=layers: layers[i % sets]())
        rows = slice(None, None, max(case.m // 64, 1))
        (verdict,) = reference.judge(Call((x[rows], dense.T)), [layers[0]()[rows].bfloat16()])
        is_right = verdict.right if name == OURS else verdict.error < _PEERS_TOLERANCE
        entries.append(Entry(name, is_right, verdict.error))
    samples = timer.benchmark(calls, device, sets=sets, graphs=True, **_PACE._asdict())
    for entry, times in zip(entries, samples, strict=True):
        if entry.right:
            entry.time_us = round(statistics.median(times), 2)
            entry.ratio = round(statistics.median(samples[0]) / entry.time_us, 4)
    return Result(case, entries)


def in_band(run: Run, suite: str, band: Band, bits: int) -> list[Result]:
    def is_wanted(case: Case) -> bool:
        return case.suite == suite and case.m in band.rows and ("int4" in case.dtype) == (bits == 4)

    return [result for result in run.results if is_wanted(result.case)]


def ratios(results: Sequence[Result], name: str = OURS) -> list[float] | None:
    """None unless the contender ran, and was right, on them all."""
    found = [x.ratio for result in results for x in result.entries if x.name == name and x.ratio]
    return found if found and len(found) == len(results) else None


def targets(run: Run) -> Iterator[Target]:
    for band in BANDS:
        for bits, least in band.targets.items():
            ours = ratios(in_band(run, SUITE, band, bits))
            name = f"{bits} bits, {band.name} rows: mean"
            yield Target(name, ">=", least, geometric_mean(ours) if ours else None)
    decoding = in_band(run, SUITE, BANDS[0], 4)
    for peer in PEERS:
        ours, theirs = ratios(decoding), ratios(decoding, peer)
        lead = min(x / y for x, y in zip(ours, theirs, strict=True)) if ours and theirs else None
        yield Target(f"4 bits, {BANDS[0].name} rows: least lead over {peer}", ">=", 1, lead)
    yield none_wrong(not x.right for each in run.results for x in each.entries if x.name == OURS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.weight_only", description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--out", type=Path, default=Path("bench-results/weight-only.json"))
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    cases = [*shapes.suite(SUITE), *draws.weight_only_cases(args.seed, DRAWN)]
    run = recording.new_run(device, seed=str(args.seed))
    with untuned.empty_store(), run.saving(args.out) as add:
        untuned.compile_choices((case.problem() for case in cases), device)
        for case in cases:
            torch.cuda.empty_cache()  # or the last shape's graphs would keep their memory
            add(measure(case, device))
    print(as_table(found := list(targets(run))))
    return exit_status(found)


if __name__ == "__main__":
    sys.exit(main())
