"""Finds one problem's fastest correct config: rank, compile, check, time."""

import statistics
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any, NamedTuple

import torch

from triton_gemm import kernels, runtime
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.runtime import compiler
from triton_gemm.tuning import cost_model, timer
from triton_gemm.tuning.store import Record
from triton_gemm.tuning.workbench import Workbench

_MAX_BINARIES, _MAX_DESIGNS = 12, 24
_HOPELESS = 1.8  # times the best prediction
_FINAL_DESIGNS = 3
_FINAL_PACE = timer.Pace(rounds=7, sample_ms=5, warm_ms=100)
_FINAL_MS = 400  # past that time, the final timing has fewer rounds
_NOISE = 1.01
_CLOSE, _FAVOURITE_CLOSE = 1.1, 1.25  # times the best time in screening


class Step(NamedTuple):
    """What the search is about to do. A supervisor blames `config` if the step never ends."""

    stage: str
    done: int
    total: int
    config: Config | None = None


Announce = Callable[[Step], None]


class Outcome(NamedTuple):
    record: Record
    timed: int
    rejected: dict[Config, str]


class TuningError(RuntimeError):
    pass


def distinct_designs(problem: Problem, device: Device) -> dict[Config, float]:
    """One tile order of each design with its prediction, the best first.

    Configs that come to the same launch, such as one that may split K but does not, count once.
    """
    first: dict[tuple[str, float], Config] = {}
    seen: set[str] = set()
    for config, predicted_us in cost_model.predictions(problem, device):
        if config.unordered not in seen:
            seen.add(config.unordered)
            first.setdefault((kernels.fitted(problem, device, config).binary, predicted_us), config)
    return {config: predicted_us for (_, predicted_us), config in first.items()}


def candidates(problem: Problem, device: Device, skip: Collection[Config] = ()) -> list[Config]:
    """The designs of the best predicted binaries, each in all its tile orders."""
    skipped = {config.binary for config in skip}
    ranked = {
        c: us for c, us in distinct_designs(problem, device).items() if c.binary not in skipped
    }
    limit_us = _HOPELESS * min(ranked.values(), default=0)
    hopeful = [config for config, us in ranked.items() if us <= limit_us]
    binaries = list(dict.fromkeys(config.binary for config in hopeful))[:_MAX_BINARIES]
    designs = [config.unordered for config in hopeful if config.binary in binaries][:_MAX_DESIGNS]
    return [config for config in cost_model.rank(problem, device) if config.unordered in designs]


def search(
    problem: Problem,
    device: Device,
    where: torch.device,
    *,
    skip: Collection[Config] = (),
    parallel: bool = True,
    graphs: bool = False,
    announce: Announce = lambda step: None,
) -> Outcome:
    """Measure on the current stream of `where`. Without `parallel`, checking also compiles.

    `graphs` times as the benchmark does, but is safe only in a process of our own (`timer`).
    """
    if problem.flops == 0:
        raise TuningError(f"{problem} is empty, so there is nothing to time")
    with torch.cuda.device(where), torch.inference_mode():
        bench = Workbench(problem, device, where)
        calls, rejected = check(candidates(problem, device, skip), bench, announce, parallel)
        if not calls:  # perhaps this Triton cannot build their family, so try the others
            failed = {config.kernel for config in rejected}
            its_others = [c for c in cost_model.rank(problem, device) if c.kernel in failed]
            remaining = candidates(problem, device, [*skip, *its_others])
            calls, more = check(remaining, bench, announce, parallel)
            rejected |= more
        if not calls:
            causes = "".join(f"\n  {config} {cause}" for config, cause in rejected.items())
            raise TuningError(f"no config works for {problem}{causes}")
        times, torch_us = _time(calls, bench, device, announce, graphs=graphs)
    winner = _winner(times, favourite=next(iter(calls)))
    record = Record.measured(problem, device, winner, times[winner], times, torch_us)
    return Outcome(record, len(calls), rejected)


def check(
    configs: Collection[Config], bench: Workbench, announce: Announce, parallel: bool
) -> tuple[dict[Config, timer.Call], dict[Config, str]]:
    """Compile and run the configs. Returns a call for each right one, and why the others failed."""
    device, where = bench.device, bench.where
    launches = {config: kernels.launches(bench.problem, device, config) for config in configs}
    if parallel:
        new = (x for x in chain(*launches.values()) if not compiler.is_loaded(x, where.index))
        for done, total in compiler.build_in_parallel(new, device):
            announce(Step("compiling", done, total))
    runners, results, rejected = {}, {}, {}
    for done, config in enumerate(launches):
        announce(Step("checking", done, len(launches), config))
        try:
            runners[config] = runtime.prepare(launches[config], device, where, bench.names)
        except compiler.NOT_THE_KERNELS_FAULT:
            raise
        except Exception as error:  # Triton's compiler raises many kinds
            rejected[config] = f"did not build: {error}"
            continue
        try:
            results[config] = bench.try_out(runners[config])
        except torch.OutOfMemoryError:
            rejected[config] = "has no room for its scratch"
    announce(Step("checking", len(launches), len(launches)))
    verdicts = bench.judge(list(results.values())) if results else []
    for config, verdict in zip(results, verdicts, strict=True):
        if not verdict.right:
            rejected[config] = f"gave a wrong result (error {verdict.error:.1e})"
    return {c: bench.call(run) for c, run in runners.items() if c not in rejected}, rejected


def _time(
    calls: dict[Config, timer.Call], bench: Workbench, device: Device, announce: Announce,
    *, graphs: bool,
) -> tuple[dict[Config, float], float | None]:  # fmt: skip
    """A short screening of each design, then a final timing of the best in all their tile orders.

    A slow config lets the GPU cool, which speeds up the next one, so the final timing omits it.
    torch is in the final timing, if it can be, and its time is the second result.
    """

    def medians(contenders: dict[Any, timer.Call], pace: timer.Pace) -> dict[Any, float]:
        times = timer.benchmark(
            list(contenders.values()), device, sets=bench.sets, graphs=graphs, **pace._asdict()
        )
        return dict(zip(contenders, map(statistics.median, times), strict=True))

    announce(Step("timing", 0, 2))
    one_of_each = {config.unordered: config for config in reversed(calls)}.values()
    long_calls = timer.rough_us(next(iter(calls.values()))) > 1000  # then one round is enough
    screening = timer.Pace(1 if long_calls else 3, sample_ms=1, warm_ms=0)
    screened = medians({config: calls[config] for config in one_of_each}, screening)
    designs = _final_designs(screened, favourite=next(iter(calls)))
    fastest = min(screened, key=screened.__getitem__)

    announce(Step("timing", 1, 2))
    finalists: dict[Any, timer.Call] = {c: calls[c] for c in calls if c.unordered in designs}
    affordable = int(1000 * _FINAL_MS / (len(finalists) * screened[fastest]))
    rounds = min(_FINAL_PACE.rounds, max(3, affordable))
    if torchs := bench.torchs_call():
        finalists["torch"] = torchs
    final = medians(finalists, _FINAL_PACE._replace(rounds=rounds))
    torch_us = final.pop("torch", None)
    # The card is hotter in the final timing, so the losers' times are put on its scale.
    scale = final[fastest] / screened[fastest]
    return {config: us * scale for config, us in screened.items()} | final, torch_us


def _winner(times: dict[Config, float], favourite: Config) -> Config:
    """The least of many noisy times is too low by chance, so a near tie goes to the model."""
    fastest = min(times, key=times.__getitem__)
    return favourite if times[favourite] <= _NOISE * times[fastest] else fastest


def _final_designs(screened: dict[Config, float], favourite: Config) -> list[str]:
    """At the power limit screening can be off by a tenth, so the model's `favourite` stays in."""
    best_us = min(screened.values())
    ranked = sorted(screened, key=screened.__getitem__)
    designs = [config.unordered for config in ranked if screened[config] <= _CLOSE * best_us]
    if screened[favourite] <= _FAVOURITE_CLOSE * best_us:
        designs.insert(0, favourite.unordered)
    return list(dict.fromkeys(designs))[:_FINAL_DESIGNS]
