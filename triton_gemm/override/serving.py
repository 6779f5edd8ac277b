"""Decides who computes one of torch's calls, runs it if we do, and tells `kernel.cpp`."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from triton_gemm import dispatch, modes
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.core.problem import DTYPE_NAMES
from triton_gemm.dispatch import planning, plans
from triton_gemm.dispatch.plans import Plan
from triton_gemm.internals import torch_internals
from triton_gemm.ops.torch_products import TorchProduct
from triton_gemm.override import native, operators, tallies
from triton_gemm.precompile import background
from triton_gemm.runtime import direct
from triton_gemm.tuning import verdicts
from triton_gemm.tuning.baseline_formula import Amounts, small_batch_limits
from triton_gemm.tuning.verdicts import Verdict

_NO_KERNELS = "our kernels cannot run them on this GPU"
_DOES_NOT_BUILD = "the kernel that would win does not build or load under this Triton"
_OVERLAPS = "`out` overlaps an input"


class Decision(NamedTuple):
    verdict: Verdict
    plan: Plan | None = None  # if we take the product
    is_final: bool = True  # not while autotuning waits for a capture to end
    batch_limits: Amounts | None = None  # if every batch under these is left too


class Served(NamedTuple):
    result: Tensor | None  # None to leave the product to torch
    call: Call | str
    decision: Decision
    answer: native.Answer  # without the launches


def answer(product: TorchProduct) -> Tensor | None:
    """For `kernel.cpp`, about a call that it has not met."""
    result, call, decision, answer = serve(product, decide)
    if decision.is_final and isinstance(call, Call) and decision.plan and result is not None:
        with torch_internals.without_modes(), torch.cuda.device(result.get_device()):
            _describe_launches(answer, product, call, decision.plan, result)
    elif decision.is_final:
        native.answer_left(answer)
    return result


def serve(product: TorchProduct, decide: Callable[[Call], Decision]) -> Served:
    with torch_internals.without_modes():
        settings, result = modes.for_torchs_products(), None
        if isinstance(call := operators.as_call(product), str):
            decision = Decision(Verdict(call))
        else:
            call = _in_effect(call, product.name, settings)
            if call.out is not None and not call.out.numel():  # as torch would, whoever computes it
                call.out.resize_(rules.result_of(call).shape)
            plan = (decision := decide(call)).plan
            if plan and call.out is not None and dispatch.overlaps_an_input(call, plan):
                decision = Decision(decision.verdict._replace(why_left=_OVERLAPS))
            elif plan:
                result = _run(call, plan)
        native.count(answer := _answer(product, decision, settings))
        return Served(result, call, decision, answer)


def _in_effect(call: Call, name: str, settings: modes.Settings) -> Call:
    precision = modes.allowed_precision(settings.precision)
    if name.startswith("addmv") and settings.precision is None and precision == "tf32":
        precision = "fp32"  # torch's TF32 setting does not apply to vectors
    return call._replace(mode=settings.mode, precision=precision)


def decide(call: Call) -> Decision:
    try:
        lowered = planning.examine(call)
    except RuntimeError:  # the GPU lacks the dtype
        lowered = _NO_KERNELS
    if isinstance(lowered, str):
        return Decision(Verdict(_NO_KERNELS))
    problem, device, where = lowered[:3]
    is_final = planning.tune_at_first_sight(problem, device, where, call.mode or 0)
    addend, records = call.named.get("addend"), planning.current_records()
    in_place = addend is not None and call.out is not None and call.out.is_set_to(addend)
    verdict = verdicts.verdict(problem, device, records, in_place)
    background.note(call, problem, device, may_be_left=True)
    if verdict.why_left == verdicts.TOO_SMALL:
        may_be_tuned = modes.autotuning(call.mode or 0) or any(x.key.batch for x in records.all)
        limits = None if may_be_tuned else small_batch_limits(problem, device)
        return Decision(verdict, None, is_final, limits)
    if verdict.why_left:
        return Decision(verdict, None, is_final)
    plan = plans.find_by_layout(call) or planning.plan_for(call, lowered, is_final=is_final)
    if plan.config is None or verdict.config not in (None, plan.config):
        return Decision(verdict._replace(why_left=_DOES_NOT_BUILD))
    return Decision(verdict, plan, is_final)


def _run(call: Call, plan: Plan) -> Tensor:
    with torch.cuda.device(call.tensors[0].get_device()):
        out = plan.allocate() if call.out is None else call.out
        dispatch.run(call, plan, out)
    return out


def _answer(product: TorchProduct, decision: Decision, settings: modes.Settings) -> native.Answer:
    verdict, dtype = decision.verdict, product.operands[0].dtype
    name = DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))
    tally = tallies.tally_for(name, verdict.why_left)
    our_us = verdict.torch_us if verdict.why_left else verdict.our_us
    times = round(1000 * verdict.torch_us), round(1000 * our_us)
    limits = tuple(decision.batch_limits or ())
    return native.Answer(settings.number, ctypes.pointer(tally), *times, batch_limits=limits)


def _describe_launches(
    answer: native.Answer, product: TorchProduct, call: Call, plan: Plan, out: Tensor
) -> None:
    if (runner := direct.runner_of(plan.run)) is None:
        return
    position = {name: i for i, name in enumerate(product.arguments)}
    answer.out = native.NEW_RESULT if call.out is None else position[product.out_name]
    positions = [position[product.name_of(name)] for name in call.names + call.epilogue.scalars]
    native.answer_taken(answer, runner, positions, out)
