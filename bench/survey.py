"""Times every plausible design on seeded random shapes, for the cost model's fit and its score.

The result is a tuning store whose records keep all the timings, compressed with xz. A later run
times only the designs that a shape lacks, if one of them may well be the best.
"""

import argparse
import lzma
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import draws, untuned
from triton_gemm import kernels
from triton_gemm.core.device import PRESETS, Device, current_gpu
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model, search, timer
from triton_gemm.tuning.store import Key, Record, Records
from triton_gemm.tuning.workbench import Workbench

TIMINGS = Path(__file__).parent / "timings"
_H100 = PRESETS["h100"]
_HOPELESS = 2.0  # times the best prediction
# A third of each family's designs are timed, within these limits. Repacked ones count separately.
_FEWEST_DESIGNS, _MOST_DESIGNS = 4, 32
_MOST_REPACKED = 2  # the limit on repacked designs, if the family can also run without repacking
_FINALISTS = 6
_ANCHORS = 3  # designs that are timed again, to put new times and old on one scale
_PROMISING = 1.15  # times the best prediction
_THROTTLED_US = 20  # longer products meet the power limit, which makes rough times noisy
_CALLS_IN_A_SAMPLE = 24
_MOST_CACHED_BYTES = 2**35
_SAVED_EVERY = 500  # shapes; compressing them all takes seconds
_UNTIMED_US = 1e9  # so that a choice which was not timed scores near 0

Times = dict[Config, float]  # in microseconds, the fastest first if they were saved

SETS = {
    "fitting": draws.fitting_cases,
    "packed": draws.packed_cases,
    "symmetric": draws.symmetric_cases,
    "held-out": draws.held_out_cases,
}


class Choice(NamedTuple):
    predicted_us: float
    measured_us: float
    best_us: float  # of any design


def read(path: Path) -> dict[tuple[Key, int], Record]:
    text = lzma.decompress(path.read_bytes()).decode() if path.exists() else ""
    return {(record.key, record.m): record for record in Records.parse(text, path).all}


def write(path: Path, records: Iterable[Record]) -> None:
    lines = "".join(f"{record.to_line()}\n" for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(lzma.compress(lines.encode(), preset=9 | lzma.PRESET_EXTREME))
    draft.replace(path)


def timings(name: str) -> Iterator[tuple[Problem, dict[str, float]]]:
    """Each shape of a saved survey, with the microseconds of the designs that are still legal."""
    records = read(TIMINGS / f"{name}.jsonl.xz")
    for case in SETS[name]():
        problem = case.problem()
        if record := records.get((Key.of(problem, _H100), problem.m)):
            legal = {design[0].unordered for design in cost_model.table(problem, _H100).designs}
            yield problem, {c.unordered: us for c, us in record.timings if c.unordered in legal}


def choices(name: str) -> Iterator[Choice]:
    """The model's choice for each shape, among the families that the survey has timed."""
    surveyed = list(timings(name))
    known = {Config.parse(design).kernel for _, times in surveyed for design in times}
    for problem, times in surveyed:
        config, us = next(x for x in cost_model.predictions(problem, _H100) if x[0].kernel in known)
        yield Choice(us, times.get(config.unordered, _UNTIMED_US), min(times.values()))


def scores(name: str) -> list[float]:
    return [choice.best_us / choice.measured_us for choice in choices(name)]


def plausible(problem: Problem, device: Device) -> list[Config]:
    """Far more designs than the tuner times, from every family, to expose the model's mistakes."""
    ranked = search.distinct_designs(problem, device)
    sizes = Counter((config.kernel, config.option("repack")) for config in ranked)
    limit_us, taken = _HOPELESS * min(ranked.values()), Counter[tuple[str, int]]()
    configs = []
    for config, predicted_us in ranked.items():
        group = config.kernel, config.option("repack")
        most = min(max(sizes[group] // 3, _FEWEST_DESIGNS), _MOST_DESIGNS)
        most = _MOST_DESIGNS if config.option("packed") else most  # there are few of them
        most = _MOST_REPACKED if group[1] and (config.kernel, 0) in sizes else most
        taken[group] += 1
        if predicted_us <= limit_us and taken[group] <= most:
            configs.append(config)
    return configs


def to_time(problem: Problem, device: Device, known: Times) -> list[Config]:
    """The plausible designs that are not `known`, and then a few that are."""
    configs, predicted = plausible(problem, device), search.distinct_designs(problem, device)
    timed = {config.unordered for config in known}
    new = [config for config in configs if config.unordered not in timed]
    limit_us, families = _PROMISING * min(predicted.values()), {c.kernel for c in known}
    if not any(predicted[c] <= limit_us or c.kernel not in families for c in new):
        return []
    return new + list(known)[:_ANCHORS]


def measure(
    problem: Problem, device: Device, configs: Sequence[Config], known: Times, *, rough: bool
) -> Record:
    """`rough` timing is quicker. It suits fitting, which needs many shapes, but not scoring."""
    where = torch.device("cuda", torch.cuda.current_device())
    release_memory()
    bench = Workbench(problem, device, where)
    calls, rejected = search.check(configs, bench, lambda step: None, parallel=False)
    for config, cause in rejected.items():
        print(f"{problem}: {config} {cause}", flush=True)

    def benchmark(configs: Sequence[Config], **schedule: Any) -> Times:
        timed, sets = [calls[c] for c in configs], min(bench.sets, _CALLS_IN_A_SAMPLE)
        samples = timer.benchmark(timed, device, sets=sets, graphs=True, **schedule)
        return dict(zip(configs, map(statistics.median, samples), strict=True))

    times = benchmark(list(calls), rounds=3, sample_ms=0.25, warm_ms=0)
    if not rough or min(times.values()) > _THROTTLED_US:
        # The least of many rough times is too low by chance, so the leaders are timed again, with
        # the model's favourites.
        leaders = sorted(times, key=times.__getitem__)[:_FINALISTS] + list(times)[: _FINALISTS // 2]
        again = benchmark(list(dict.fromkeys(leaders)), rounds=7, sample_ms=1, warm_ms=30)
        times = _updated(times, again)
    times = _updated(known, times)
    winner = min(times, key=times.__getitem__)
    return Record.measured(problem, device, winner, times[winner], times)


def release_memory() -> None:
    if torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
        torch.cuda.empty_cache()  # earlier graphs' pools, which a capture could not free


def _updated(earlier: Times, later: Times) -> Times:
    """The card's clock differs between benchmarks, so the earlier times are rescaled."""
    scale = statistics.median([later[c] / earlier[c] for c in later if c in earlier] or [1])
    return {config: us * scale for config, us in earlier.items()} | later


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.survey", description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("--out", type=Path, help="default: bench/timings/NAME.jsonl.xz")
    args = parser.parse_args()
    path, device = args.out or TIMINGS / f"{args.name}.jsonl.xz", current_gpu()
    if device is None or device.name != _H100.name:
        parser.error("the cost model is fitted to an H100, and this machine has none")

    saved, pending = read(path), []
    for problem in (case.problem() for case in SETS[args.name]()):
        before = saved.get((Key.of(problem, device), problem.m))
        times = dict(before.timings) if before else {}
        known = {c: us for c, us in times.items() if not kernels.why_illegal(problem, device, c)}
        if configs := to_time(problem, device, known):
            pending.append((problem, configs, known))
    untuned.compile_all(((problem, c) for problem, configs, _ in pending for c in configs), device)
    try:
        for number, (problem, configs, known) in enumerate(pending, 1):
            record = measure(problem, device, configs, known, rough=args.name != "held-out")
            saved[record.key, record.m] = record
            print(f"[{number}/{len(pending)}] {problem}: {record.config}", flush=True)
            if number % _SAVED_EVERY == 0:
                write(path, saved.values())
    finally:
        write(path, saved.values())
    return 0


if __name__ == "__main__":
    sys.exit(main())
