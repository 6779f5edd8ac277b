"""`triton-gemm precompile`: fills Triton's disk cache, so that a first call builds nothing."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch

from triton_gemm import runtime
from triton_gemm.cli.cases import add_many, read_many
from triton_gemm.cli.progress import Progress
from triton_gemm.core.device import PRESETS, Device, current_gpu
from triton_gemm.dispatch import planning
from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime import compiler
from triton_gemm.tuning import selection
from triton_gemm.tuning.search import Step
from triton_gemm.workloads.case import Case

_Finish = Callable[[Sequence[Launch]], object]  # raises if the launches cannot be made ready


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument(
        "--gpu", choices=PRESETS, type=str.lower, help="compile for this GPU, and load nothing"
    )


def run(args: argparse.Namespace) -> int:
    cases = read_many(args)
    if runtime.INTERPRETING:
        raise ValueError("precompile needs TRITON_INTERPRET unset: the interpreter builds nothing")
    if args.gpu:
        preset = PRESETS[args.gpu]
        return precompile_all(cases, preset, partial(_build, device=preset))
    device = current_gpu()
    if device is None:
        presets = "|".join(PRESETS)
        raise ValueError(f"there is no GPU of sm_80 or later here; name one with --gpu {presets}")
    # Loading also builds Triton's driver module and, in 3.6, each launcher.
    index = torch.cuda.current_device()
    return precompile_all(cases, device, partial(runtime.load, device=device, index=index))


def precompile_all(cases: Sequence[Case], device: Device, finish: _Finish) -> int:
    for case in dict.fromkeys(case for case in cases if case.unsupported_on(device)):
        print(f"{case} skipped: {case.unsupported_on(device)}")
    problems = {case.problem(): case for case in cases if not case.unsupported_on(device)}
    records, progress = planning.current_records(), Progress(f"{device.name}:")

    binaries = 0
    chosen = (selection.first_that_loads(problem, device, records, list) for problem in problems)
    launches = (launch for _, its_launches in chosen for launch in its_launches)
    for done, binaries in compiler.build_in_parallel(launches, device):
        progress.show(Step("compiling", done, binaries))

    failed = 0
    for done, (problem, case) in enumerate(problems.items()):
        progress.show(Step("checking", done, len(problems)))
        try:
            selection.first_that_loads(problem, device, records, finish)
        except Exception as error:  # Triton's compiler raises many kinds
            failed += 1
            progress.finish(f"{case} failed: {error}")
    cached = "" if failed else f"; {binaries} binaries are in Triton's cache"
    progress.finish(f"{len(problems) - failed} ready, {failed} failed{cached}")
    return int(failed > 0 or not problems)


def _build(launches: Sequence[Launch], device: Device) -> None:
    """Good builds come from the cache. One that failed in parallel is repeated, and raises."""
    for launch in launches:
        compiler.build(launch, device)
