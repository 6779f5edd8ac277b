"""Checks seeded random problems against float64, on every core and under `tg.enable()`."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import triton_gemm as tg
from bench import random_problems, untuned
from triton_gemm.core.device import current_gpu

_HANG_SECONDS = 120


def faults_of(
    kind: int, seed: int, count: int, where: str, longest: int = random_problems.LONGEST_SIDE
) -> list[str]:
    """It waits for the GPU only once, since processes that share a GPU take turns at each wait."""
    faults, checks = [], {}
    for number in range(count):
        name = f"kind {kind}, problem {number}"
        try:
            checks[name] = random_problems.check(seed, kind, number, torch.device(where), longest)
        except Exception as error:
            faults.append(f"{name} raised {error!r}")
    return faults + [
        f"{name} is wrong: {what}" for name, (right, what) in checks.items() if not right
    ]


def _watched(kind: int, seed: int, count: int) -> list[str]:
    tg.enable()
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        faults = faults_of(kind, seed, count, "cuda")
    except RuntimeError as error:  # a fault on the GPU shows at the wait, and ruins the process
        raise RuntimeError(f"kind {kind} of seed {seed} faulted") from error
    faulthandler.cancel_dump_traceback_later()
    torch.cuda.empty_cache()
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", type=int, default=500, help="each needs a few binaries")
    parser.add_argument("--each", type=int, default=200, help="the problems of each kind")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if current_gpu() is None:
        parser.error("this needs a GPU")
    start, failed = time.monotonic(), 0
    spawn = multiprocessing.get_context("spawn")
    with untuned.empty_store(), ProcessPoolExecutor(args.processes, spawn) as pool:
        each_kind = partial(_watched, seed=args.seed, count=args.each)
        for done, faults in enumerate(pool.map(each_kind, range(args.kinds)), 1):
            failed += len(faults)
            if faults:
                print(f"{faults[0]} (and {len(faults) - 1} more of its kind)", flush=True)
            if done % 50 == 0 or done == args.kinds:
                seconds = time.monotonic() - start
                print(
                    f"{done * args.each:,} problems in {seconds:.0f} s: {failed} failed", flush=True
                )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
