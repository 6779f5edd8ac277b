"""Which of the named products `tune` measures, in which order, and on which rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.tuning import cost_model
from triton_gemm.tuning.store import Key, bucket
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.ranks import Rank

# A bucket is the values of M that one tuning record can serve. An M is tuned on its own if it
# takes more than this share of its bucket's time.
_OWN_RECORD_SHARE = 0.25


@dataclass
class Job:
    case: Case
    problem: Problem
    calls: int = 0
    named: bool = False  # a row with no count names this M, so it is always tuned
    cost_us: float = 0  # predicted, for all the calls that its record will serve


class Agenda(NamedTuple):
    jobs: list[Job]
    served: int  # how many problems use the record of a nearby M instead
    unsupported: list[Case]


def plan(cases: Sequence[Case], device: Device, rank: Rank) -> Agenda:
    """This rank's jobs, the costliest first. An M that another's record can serve comes last."""
    first: list[Job] = []
    others: list[Job] = []
    for jobs in _buckets(cases, device)[rank.number :: rank.world_size]:
        for job in jobs:
            _, best_us = next(cost_model.predictions(job.problem, device))
            job.cost_us = job.calls * best_us
        leaders = _leaders(jobs)
        for job in jobs:
            nearest = min(leaders, key=lambda leader: abs(leader.problem.m - job.problem.m))
            if nearest is not job:
                nearest.cost_us += job.cost_us
                others.append(job)
        first += leaders

    last = [job for job in others if job.named]
    ordered = [job for part in (first, last) for job in sorted(part, key=lambda j: -j.cost_us)]
    unsupported = list(dict.fromkeys(case for case in cases if case.unsupported_on(device)))
    return Agenda(ordered, len(others) - len(last), unsupported[rank.number :: rank.world_size])


def _buckets(cases: Sequence[Case], device: Device) -> list[list[Job]]:
    """The jobs in each bucket, sorted by M. The order is the same on every rank and GPU."""
    buckets: dict[tuple[Key, int], dict[int, Job]] = {}
    for case in cases:
        if not case.unsupported_on(device):
            problem = case.problem()
            by_m = buckets.setdefault((Key.of(problem, device), bucket(problem.m)), {})
            job = by_m.setdefault(problem.m, Job(case, problem))
            job.calls += 1 if case.count is None else case.count
            job.named |= case.count is None
    groups = ([by_m[m] for m in sorted(by_m)] for by_m in buckets.values())
    return sorted(groups, key=lambda jobs: -sum(job.calls * job.problem.flops for job in jobs))


def _leaders(jobs: Sequence[Job]) -> list[Job]:
    """The jobs that take much of the bucket's time, or else its median job, weighted by time."""
    total = sum(job.cost_us for job in jobs)
    if major := [job for job in jobs if job.cost_us > _OWN_RECORD_SHARE * total]:
        return major
    so_far = accumulate(job.cost_us for job in jobs)
    return [next(job for job, cost in zip(jobs, so_far, strict=True) if cost >= total / 2)]
