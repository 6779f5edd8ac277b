"""Who races on a case: torch, our Triton kernels and, on request, Inductor and the CUDA ladder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import reference_cuda
from triton_gemm import dispatch, modes, ops
from triton_gemm.core import reference
from triton_gemm.core.device import Device
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.explanation import explain_problem
from triton_gemm.fusion import Fusion
from triton_gemm.kernels.config import Config
from triton_gemm.report import baselines
from triton_gemm.report.results import BASELINE, INDUCTOR, INVARIANT, OURS, RUNG, TORCH_TF32
from triton_gemm.tuning import cost_model, timer
from triton_gemm.tuning.workbench import Operands
from triton_gemm.workloads.case import Case

Fusions = Sequence[Fusion | None]  # for each set of operands, or none at all

LADDER_SUITE = "ladder"
FUSED_SUITE = "fused"  # Inductor always joins it, since it fuses too
_MAX_RUNG_BATCH = 256  # a rung takes one launch for each matrix
RUNGS_NEED = f"it races only --dtype fp32, in batches of at most {_MAX_RUNG_BATCH}"
# Triton's pipeline at the tile of rung 9. Unaligned, that tile would spill, and is not legal.
_STAGES = {
    f"pointer-128x128x16-warps8-stages{n}-group8": f"triton stages_{n}" for n in (1, 2, 3, 4)
}


class Contender(NamedTuple):
    name: str
    call: timer.Call  # multiplies one of the sets of operands, into that set's `out`
    config: str | None = None
    source: str | None = None
    allocates: bool = False  # `call` returns a new tensor, and leaves `out` alone


def line_up(
    case: Case, operands: Sequence[Operands], device: Device, *, cuda: bool, fusions: Fusions = ()
) -> list[Contender]:
    """The baseline first. Ours is the call that a user would make."""
    precision = our_precision(case, cuda=cuda)

    def ours(name: str, config: Any = None) -> Contender:
        return _ours(name, operands, fusions, precision, config)

    def legal() -> list[Config]:
        return cost_model.rank(case.problem(precision), device)

    if any(fusions):
        program, note = baselines.program(operands[0], fusions[0])
        racers = [_allocating(BASELINE, program, operands, fusions)._replace(config=note)]
    else:
        multiply, note = baselines.product(operands[0])
        call = _in_turn(operands, lambda a, b, out: multiply(a, b, out=out))
        racers = [Contender(BASELINE, call, note)]
    if device.interpreted:  # nothing is timed, so show each kernel's error
        return racers + [ours(OURS, c) for c in {c.kernel: c for c in reversed(legal())}.values()]
    racers.append(ours(OURS))
    if cuda:
        # The rungs take row-major operands only. Any copy is made here, outside their time.
        row_major = [(a.contiguous(), b.contiguous(), out) for a, b, out in operands]
        racers += [_rung(name, row_major) for name in reference_cuda.variants()]
    if case.suite == LADDER_SUITE:
        racers += [ours(_STAGES[c], c) for c in sorted(_STAGES.keys() & map(str, legal()))]
    return racers


def batch_invariant(case: Case, operands: Sequence[Operands]) -> Contender:
    with modes.batch_invariant():
        ours = _ours(INVARIANT, operands, (), case.precision)
    return ours._replace(call=modes.batch_invariant()(ours.call))


def route(name: str, case: Case, operands: Sequence[Operands]) -> Contender:
    """One of `ROUTES`. Each sets its own precision, so that they can race side by side."""
    if name in PRECISIONS:
        return _ours(name, operands, (), name)
    torchs_case = replace(case, dtype="tf32" if name == TORCH_TF32 else "ieee")

    def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        with torch_precision(torchs_case):
            torch.matmul(a, b, out=out)

    return Contender(name, _in_turn(operands, multiply))


def our_precision(case: Case, *, cuda: bool) -> str:
    """Beside the rungs, and in their suite even without them, Triton keeps to the CUDA cores."""
    on_ladder = cuda or (case.suite == LADDER_SUITE and case.dtype == "fp32")
    return "ieee" if on_ladder else case.precision


def compile_inductor(operands: Sequence[Operands], fusions: Fusions = ()) -> Contender:
    """`torch.compile` with max-autotune for these sizes. Raises whatever its compiler does."""
    from torch import _dynamo, _inductor  # they take seconds to import

    # Dynamo keeps only a few shapes for a function, and past them would run it eagerly.
    _dynamo.reset()
    quiet = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
    options = _inductor.list_mode_options("max-autotune-no-cudagraphs") | {
        name: quiet[name] for name in quiet.keys() & _inductor.list_options()
    }
    program, _ = baselines.program(operands[0], _each(fusions, operands)[0])
    compiled = torch.compile(program, fullgraph=True, dynamic=False, options=options)
    return _allocating(INDUCTOR, compiled, operands, fusions)


def rungs_can_run(case: Case) -> bool:
    if case.unsupported or case.fusion():
        return False
    if case.problem().arithmetic != "fp32" or case.batch > _MAX_RUNG_BATCH:
        return False
    out = case.specs()[2]  # a and b are copied to suit them, but this is not
    return len(out.shape) <= 3 and out == TensorSpec.contiguous(out.shape, out.dtype)


def what_the_rungs_lack(device: Device) -> str | None:
    """Builds the ladder, if it can be built."""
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


def _ours(
    name: str, operands: Sequence[Operands], fusions: Fusions, precision: str, config: Any = None
) -> Contender:
    a, b, out = operands[0]
    out_dtype, fusions = None if out.dtype == a.dtype else out.dtype, _each(fusions, operands)
    options = out_dtype, precision, config
    seen = dispatch.examine("matmul", a, b, out, *options, fusions[0], modes.active)
    if isinstance(seen, str):
        raise RuntimeError(f"torch would compute this product, because {seen}")
    chosen = explain_problem(seen.problem, seen.device, dispatch.current_records(), seen.config)

    def call(turn: int) -> None:  # as each public function does
        turn %= len(operands)
        ops.product("matmul", *operands[turn], *options, fusions[turn])

    return Contender(name, call, str(chosen.config), chosen.source)


def _allocating(
    name: str, multiply: Callable[..., torch.Tensor], operands: Sequence[Operands], fusions: Fusions
) -> Contender:
    """Each set's result is kept, so that these outputs outgrow L2 as the others' do."""
    results: dict[int, torch.Tensor] = {}
    fusions = _each(fusions, operands)

    def call(turn: int) -> torch.Tensor:
        turn %= len(operands)
        results.pop(turn, None)
        results[turn] = multiply(*operands[turn][:2], fusions[turn])
        return results[turn]

    reference.spoil(call(0))  # the next call is checked, and is likely to get this memory
    return Contender(name, call, allocates=True)


def _each(fusions: Fusions, operands: Sequence[Operands]) -> Fusions:
    return fusions or [None] * len(operands)


def _rung(name: str, operands: Sequence[Operands]) -> Contender:
    def multiply(*tensors: torch.Tensor) -> None:
        for a, b, c in zip(*tensors, strict=True) if tensors[0].dim() == 3 else [tensors]:
            reference_cuda.sgemm(name, a, b, c)

    return Contender(RUNG + name, _in_turn(operands, multiply))


def _in_turn(operands: Sequence[Operands], multiply: Callable[..., object]) -> timer.Call:
    return lambda turn: multiply(*operands[turn % len(operands)])
