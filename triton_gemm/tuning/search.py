"""Finds one problem's fastest right config: rank, compile, check, time."""

import statistics
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from triton_gemm import kernels, runtime
from triton_gemm.device import Device
from triton_gemm.kernels.config import Config
from triton_gemm.problem import Problem
from triton_gemm.runtime import compiler
from triton_gemm.tuning import cost_model, timer
from triton_gemm.tuning.store import Record
from triton_gemm.tuning.workbench import Workbench

_MAX_CANDIDATES = 30
_HOPELESS = 2.0  # times the best prediction
_FINALISTS = 4
_CLOSE = 1.1  # times the best heat


class Step(NamedTuple):
    """What the search is about to do. A supervisor blames `config` if the step never ends."""

    stage: str
    done: int
    total: int
    config: Config | None = None


class Outcome(NamedTuple):
    record: Record
    timed: int
    rejected: dict[Config, str]


class TuningError(RuntimeError):
    pass


def candidates(problem: Problem, device: Device, skip: Collection[Config] = ()) -> list[Config]:
    ranked = [config for config in cost_model.rank(problem, device) if config not in skip]
    predicted = [cost_model.predict_us(problem, device, c) for c in ranked[:_MAX_CANDIDATES]]
    return [c for c, us in zip(ranked, predicted, strict=False) if us <= _HOPELESS * predicted[0]]


def search(
    problem: Problem,
    device: Device,
    where: torch.device,
    *,
    skip: Collection[Config] = (),
    parallel: bool = True,
    announce: Callable[[Step], None] = lambda step: None,
) -> Outcome:
    """Measure on the current stream of `where`. Without `parallel`, compiles are steps too."""
    if problem.flops == 0:
        raise TuningError(f"{problem} is empty, so there is nothing to time")
    launches = {c: kernels.launches(problem, device, c) for c in candidates(problem, device, skip)}
    with torch.cuda.device(where), torch.inference_mode():
        bench = Workbench(problem, device, where)
        if parallel:
            every_launch = [launch for some in launches.values() for launch in some]
            for done, total in compiler.build_in_parallel(every_launch, device):
                announce(Step("compiling", done, total))

        runners, results, rejected = {}, {}, {}
        for done, config in enumerate(launches):
            announce(Step("checking", done, len(launches), config))
            try:
                runners[config] = runtime.prepare(launches[config], device, where)
            except Exception as error:  # Triton's compiler raises many kinds
                rejected[config] = f"did not build: {error}"
            else:
                results[config] = bench.try_out(runners[config])

        announce(Step("timing", 0, 2))
        verdicts = bench.judge(list(results.values())) if results else []
        for config, verdict in zip(results, verdicts, strict=True):
            if not verdict.right:
                rejected[config] = f"gave a wrong result (error {verdict.error:.1e})"
        calls = {c: bench.call(run) for c, run in runners.items() if c not in rejected}
        if not calls:
            causes = "".join(f"\n  {config} {cause}" for config, cause in rejected.items())
            raise TuningError(f"no config works for {problem}{causes}")

        def race(
            configs: list[Config], rounds: int, sample_ms: float, warm_ms: float
        ) -> dict[Config, float]:
            times = timer.race(
                [calls[config] for config in configs],
                device,
                sets=bench.sets,
                rounds=rounds,
                sample_ms=sample_ms,
                warm_ms=warm_ms,
                graphs=False,
            )
            return dict(zip(configs, map(statistics.median, times), strict=True))

        # Slow contenders let the GPU cool, which flatters the next: the best race again alone.
        heats = race(list(calls), rounds=3, sample_ms=1, warm_ms=0)
        fastest = sorted(heats, key=heats.__getitem__)[:_FINALISTS]
        announce(Step("timing", 1, 2))
        finalists = [c for c in fastest if heats[c] <= _CLOSE * heats[fastest[0]]]
        final = race(finalists, rounds=12, sample_ms=8, warm_ms=150)
    winner = min(final, key=final.__getitem__)
    return Outcome(Record.measured(problem, device, winner, final[winner]), len(calls), rejected)
