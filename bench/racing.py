"""Times whole steps by the wall clock, so that the host's time counts too."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

_LEAST_ROUNDS = 16

Figures = dict[str, float]


def wall_seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def race(step: Callable[[int, int], float], seconds: float, rounds: int = _LEAST_ROUNDS) -> Figures:
    """`step` takes 0 for the rival or 1 for us, and the round's number. It returns its seconds.

    Each round times both, and the next has the other order.
    """
    found, end = [], time.perf_counter() + seconds
    for number in itertools.count(1):
        times = {who: step(who, number) for who in (number % 2, 1 - number % 2)}
        found.append((times[0], times[1]))
        if number >= rounds and number % 2 == 0 and time.perf_counter() > end:
            break
    theirs, ours = (1000 * statistics.median(each) for each in zip(*found, strict=True))
    ratio = statistics.median(first / second for first, second in found)
    return {"torch ms": theirs, "ours ms": ours, "ratio": ratio, "rounds": len(found)}


def relative_error(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """In norm, over all the tensors."""
    errors = [x.float() - y.float() for x, y in zip(found, expected, strict=True)]
    error, size = (
        torch.stack([x.float().norm() for x in each]).norm() for each in (errors, expected)
    )
    return (error / size).item()
