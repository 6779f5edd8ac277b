"""The contenders: torch, our Triton kernels and, on request, other rivals and the CUDA ladder."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import reference_cuda
from triton_gemm import modes
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.dispatch import planning
from triton_gemm.explanation import explain_problem
from triton_gemm.kernels.config import Config
from triton_gemm.ops import routing
from triton_gemm.report import cublaslt
from triton_gemm.report.results import (
    BASELINE,
    CUBLASLT,
    INDUCTOR,
    LADDER_SUITE,
    OURS,
    RUNG,
    TORCH_TF32,
)
from triton_gemm.tuning import baselines, cost_model, timer
from triton_gemm.workloads.case import Case

FUSED_SUITE = "fused"  # Inductor always runs in this suite, since it also fuses epilogues
_SEARCH_PACE = timer.Pace(rounds=5, sample_ms=3, warm_ms=50)
_MAX_RUNG_BATCH = 256  # a rung takes one launch for each matrix
RUNGS_NEED = f"it takes only --dtype fp32, in batches of at most {_MAX_RUNG_BATCH}"
# Triton at rung 9's tile, with 1 to 4 stages. Not legal on unaligned operands, where it spills.
_STAGES = {
    f"pointer-128x128x16-warps8-stages{n}-group8": f"triton stages_{n}" for n in (1, 2, 3, 4)
}


class Contender(NamedTuple):
    name: str
    call: timer.Call  # multiplies one of the sets of operands, into that set's `out`
    config: str | None = None
    source: str | None = None
    allocates: bool = False  # `call` returns a new tensor, and leaves `out` alone


LineUp = Callable[..., list[Contender]]  # `line_up`, or a function that takes the same arguments


def line_up(case: Case, calls: Sequence[Call], device: Device, *, cuda: bool) -> list[Contender]:
    """A case's contenders, the baseline first. Ours runs as a user's call would."""
    precision = case.precision

    def legal() -> list[Config]:
        return cost_model.rank(case.problem(), device)

    dense = as_dense(calls)
    program, note = baselines.program(dense[0])
    if baselines.is_plain(dense[0]):
        baseline = Contender(BASELINE, _in_turn(dense, lambda a, b, out: program(a, b, out=out)))
    else:
        baseline = _allocating(BASELINE, program, dense)
    found = [baseline._replace(config="with 16-bit weights" if calls[0].packed else note)]
    if device.interpreted:  # nothing is timed, so show each kernel's error
        best = {config.kernel: config for config in reversed(legal())}.values()
        return found + [ours(OURS, calls, precision, config) for config in best]
    found.append(ours(OURS, calls, precision))
    if cuda:
        # The rungs take row-major operands only. Any copy is made here, outside their time.
        row_major = [call.map(torch.Tensor.contiguous) for call in calls]
        found += [_rung(name, row_major) for name in reference_cuda.variants()]
    if case.suite == LADDER_SUITE:
        configs = sorted(_STAGES.keys() & map(str, legal()))
        found += [ours(_STAGES[config], calls, precision, config) for config in configs]
    return found


def as_dense(calls: Sequence[Call]) -> Sequence[Call]:
    """What a quantised weight is raced against: the same values in the activations' dtype."""
    return [call.dequantized().as_matmul() for call in calls] if calls[0].packed else calls


def route(name: str, case: Case, calls: Sequence[Call]) -> Contender:
    """The contender for one of `ROUTES`. Each sets its own precision, so they can interleave."""
    if name in PRECISIONS:
        return ours(name, calls, name)
    torchs_case = replace(case, dtype="tf32" if name == TORCH_TF32 else "ieee")

    def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        with torch_precision(torchs_case):
            torch.matmul(a, b, out=out)

    return Contender(name, _in_turn(calls, multiply))


def compile_inductor(calls: Sequence[Call], device: Device) -> Contender:
    """`torch.compile` with max-autotune for these sizes. Raises whatever its compiler does."""
    from torch import _dynamo, _inductor  # they take seconds to import

    # Dynamo keeps only a few shapes for a function, and past them would run it eagerly.
    _dynamo.reset()
    quiet = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
    options = _inductor.list_mode_options("max-autotune-no-cudagraphs") | {
        name: quiet[name] for name in quiet.keys() & _inductor.list_options()
    }
    calls = as_dense(calls)
    program, _ = baselines.program(calls[0])
    compiled = torch.compile(program, fullgraph=True, dynamic=False, options=options)
    return _allocating(INDUCTOR, compiled, calls)


def search_cublaslt(calls: Sequence[Call], device: Device) -> Contender:
    """The fastest algorithm that is right. Raises `RuntimeError` if there is none."""
    calls = as_dense(calls)
    first, tf32 = calls[0], calls[0].precision == "tf32"
    if not baselines.is_plain(first):
        raise RuntimeError("only plain products are searched")
    product = cublaslt.Product(*first.all_tensors, tf32=tf32)
    runs = [_in_turn(calls, functools.partial(product.run, x)) for x in product.algorithms()]
    times = timer.benchmark(runs, device, sets=len(calls), graphs=True, **_SEARCH_PACE._asdict())
    for place in sorted(range(len(runs)), key=lambda i: statistics.median(times[i])):
        reference.spoil(first.out)
        runs[place](0)
        if reference.judge(first, [first.out], tf32=tf32)[0].right:
            return Contender(CUBLASLT, runs[place], f"algorithm {place + 1} of {len(runs)}")
    raise RuntimeError("none of its algorithms keeps the error rule")


# How each optional rival is made from the operands.
ON_REQUEST = {INDUCTOR: compile_inductor, CUBLASLT: search_cublaslt}


def rungs_can_run(case: Case) -> bool:
    if case.unsupported or not case.is_plain:
        return False
    if case.dtype not in ("fp32", "ieee") or case.batch > _MAX_RUNG_BATCH:
        return False
    out = case.specs()[2]  # a and b can be copied to row-major, but out cannot
    return len(out.shape) <= 3 and out == TensorSpec.contiguous(out.shape, out.dtype)


def what_the_rungs_lack(device: Device) -> str | None:
    """Build the CUDA ladder. Returns why that failed, or None."""
    if device.interpreted:
        return "it needs a GPU"
    one = torch.ones(1, 1, dtype=torch.float32, device="cuda")
    try:
        reference_cuda.sgemm("naive", one, one)
    except RuntimeError as error:
        return str(error)
    return None


@contextmanager
def torch_precision(case: Case) -> Iterator[None]:
    """The baseline uses TF32 where the case says so, and nowhere else."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    # Inductor reads torch's older switch, and fails if that forbids what the newer one allows.
    if allowing := case.dtype == "tf32" and before != "tf32":
        settings.allow_tf32 = True
    settings.fp32_precision = "tf32" if case.dtype == "tf32" else "ieee"
    try:
        yield
    finally:
        if allowing:
            settings.allow_tf32 = False
        settings.fp32_precision = before


def ours(name: str, calls: Sequence[Call], precision: str, config: Any = None) -> Contender:
    calls = [x._replace(precision=precision, config=config, mode=modes.active) for x in calls]
    if isinstance(seen := planning.examine(calls[0]), str):
        raise RuntimeError(f"torch would compute this product, because {seen}")
    chosen = explain_problem(seen.problem, seen.device, planning.current_records(), seen.config)
    return Contender(
        name, lambda i: routing.multiply(calls[i % len(calls)]), str(chosen.config), chosen.source
    )


def _allocating(
    name: str, multiply: Callable[..., torch.Tensor], calls: Sequence[Call]
) -> Contender:
    """For code that allocates its output. Results are kept, to outgrow L2 like other outputs."""
    results: dict[int, torch.Tensor] = {}

    def call(i: int) -> torch.Tensor:
        i %= len(calls)
        results.pop(i, None)
        results[i] = multiply(*calls[i].tensors)
        return results[i]

    reference.spoil(call(0))  # the next call is checked, and is likely to get this memory
    return Contender(name, call, allocates=True)


def _rung(name: str, calls: Sequence[Call]) -> Contender:
    def multiply(*tensors: torch.Tensor) -> None:
        for a, b, c in zip(*tensors, strict=True) if tensors[0].dim() == 3 else [tensors]:
            reference_cuda.sgemm(name, a, b, c)

    return Contender(RUNG + name, _in_turn(calls, multiply))


def _in_turn(calls: Sequence[Call], multiply: Callable[..., object]) -> timer.Call:
    operands = [call.all_tensors for call in calls]
    return lambda i: multiply(*operands[i % len(operands)])
