"""`triton-gemm precompile`: fills Triton's disk cache, so that a first call builds nothing."""

import argparse
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from triton_gemm import runtime
from triton_gemm.cli.cases import add_many, read_many
from triton_gemm.cli.progress import Progress
from triton_gemm.core.device import PRESETS, Device, current_gpu
from triton_gemm.core.problem import Problem
from triton_gemm.dispatch import planning
from triton_gemm.kernels import builtin_backward
from triton_gemm.kernels.launch import Launch
from triton_gemm.override import extension
from triton_gemm.precompile import lengths
from triton_gemm.runtime import compiler
from triton_gemm.tuning import selection
from triton_gemm.tuning.search import Step
from triton_gemm.workloads import variants
from triton_gemm.workloads.case import Case

_Finish = Callable[[Sequence[Launch]], object]  # raises if the launches cannot be made ready


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument(
        "--gpu", choices=PRESETS, type=str.lower, help="compile for this GPU, and load nothing"
    )
    parser.add_argument("--only-listed", action="store_true", help="and no other number of tokens")


def run(args: argparse.Namespace) -> int:
    cases = read_many(args)
    if runtime.INTERPRETING:
        raise ValueError("precompile needs TRITON_INTERPRET unset: the interpreter builds nothing")
    finish: _Finish
    if args.gpu:
        device, finish = PRESETS[args.gpu], partial(_build, device=PRESETS[args.gpu])
    elif (gpu := current_gpu()) is None:
        presets = "|".join(PRESETS)
        raise ValueError(f"there is no GPU of sm_80 or later here; name one with --gpu {presets}")
    else:  # loading also builds Triton's driver module and, in 3.6, each launcher
        device, finish = gpu, partial(runtime.load, device=gpu, index=torch.cuda.current_device())
    with ThreadPoolExecutor(1) as beside:
        built = beside.submit(lambda: extension.Build().result())
        status = precompile_all(cases, device, finish, only_listed=args.only_listed)
        if error := built.exception():
            print(f"triton-gemm: warning: {error}", file=sys.stderr)
    return status


def precompile_all(
    cases: Sequence[Case], device: Device, finish: _Finish, *, only_listed: bool
) -> int:
    for case in dict.fromkeys(case for case in cases if case.unsupported_on(device)):
        print(f"{case} skipped: {case.unsupported_on(device)}")
    cases = [case for case in cases if not case.unsupported_on(device)]
    records, progress = planning.current_records(), Progress(f"{device.name}:")

    needed: dict[Hashable, Launch] = {}
    examples: dict[Hashable, tuple[Case, Problem]] = {}  # one for each binary of each row
    families: set[Hashable] | None = None if only_listed else set()
    for done, case in enumerate(cases):
        progress.show(Step("choosing", done, len(cases)))
        for problem in _problems(case, families):
            launches = selection.first_that_loads(problem, device, records, list)[1]
            for launch in (*launches, *builtin_backward.possible_launches(problem, device)):
                needed.setdefault(binary := compiler.variant_of(launch), launch)
                examples.setdefault((case, binary), (case, problem))
    for done, total in compiler.build_in_parallel(needed.values(), device):
        progress.show(Step("compiling", done, total))

    failed: set[Case] = set()
    for done, (case, problem) in enumerate(checks := dict.fromkeys(examples.values())):
        progress.show(Step("checking", done, len(checks)))
        try:
            if case not in failed:
                selection.first_that_loads(problem, device, records, finish)
                if of_backward := builtin_backward.possible_launches(problem, device):
                    finish(of_backward)
        except Exception as error:  # Triton's compiler raises many kinds
            failed.add(case)
            progress.finish(f"{case} failed: {error}")
    ready = len({case.problem() for case in cases if case not in failed})
    cached = "" if failed else f"; {len(needed)} binaries are in Triton's cache"
    progress.finish(f"{ready} ready, {len(failed)} failed{cached}")
    return int(bool(failed) or not cases)


def _problems(case: Case, families: set[Hashable] | None) -> Iterator[Problem]:
    """The row's own, and every length of a family that is not yet among `families`."""
    stated = case.problem()
    unnamed = {variants.of(stated)} if families is None else variants.likely(stated)
    for variant in case.variants.split() or sorted(unnamed):
        yield (problem := variants.problem_of(case.call(), variant))
        if families is not None and (family := lengths.family_of(problem)) not in families:
            families.add(family)
            yield from lengths.at_every_length(problem)


def _build(launches: Sequence[Launch], device: Device) -> None:
    """Good builds come from the cache. One that failed in parallel is repeated, and raises."""
    for launch in launches:
        compiler.build(launch, device)
