"""Makes a new call's plan: check it, lower it, perhaps tune it, choose a config, and compile."""

import functools
import threading
import warnings
from typing import Any, NamedTuple

import torch

from triton_gemm import kernels, modes, runtime
from triton_gemm.core import fallback, rules
from triton_gemm.core.architecture import OLDEST_CAPABILITY
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.dispatch import plans
from triton_gemm.dispatch.plans import Plan
from triton_gemm.kernels.config import Config
from triton_gemm.precompile import background
from triton_gemm.tuning import relevance, selection
from triton_gemm.tuning.search import TuningError, search
from triton_gemm.tuning.store import Records, user_store

_planned_from = Records()
_tuning_lock = threading.RLock()  # two searches at once would time each other


class Lowered(NamedTuple):
    """A call that the kernels take."""

    problem: Problem
    device: Device
    where: torch.device
    config: Config | None
    specs: Call  # with a `TensorSpec` for each tensor
    result: TensorSpec


def examine(call: Call) -> Lowered | str:
    """A call on dense tensors as the kernels would see it, or the reason why torch gets it."""
    result = TensorSpec.contiguous(*rules.check(call))
    dtype, where = call.tensors[0].dtype, call.tensors[0].device
    if (device := runtime.device_for(where)) is None:
        return f"{where} is not an NVIDIA GPU of sm_{OLDEST_CAPABILITY} or later that Triton knows"
    if not rules.suits_the_kernels(call):
        return f"{call.op}'s kernels take {rules.KERNELS_DTYPES}, not {dtype}"
    fits = call.out is not None and call.out.shape == result.shape
    out = TensorSpec.of(call.out) if fits else None
    specs = Call(tuple(map(TensorSpec.of, call.tensors)), out, *call[2:])
    specs = specs._replace(aliased=call.tensors[0].data_ptr() == call.tensors[1].data_ptr())
    if call.packed and not all(_is_as_allocated(specs.named[x]) for x in call.b_like):
        raise RuntimeError("a packed weight must be contiguous and start on 16 bytes; clone it")
    problem = lower(specs)
    if lack := kernels.what_is_lacking(problem, device):
        raise RuntimeError(lack)
    config = None if call.config is None else Config.parse(call.config)
    return Lowered(problem, device, where, config, specs, result)


def with_real_rows(call: Call) -> Call:
    """A complex call, with copies of the inputs that lie otherwise, and without such an `out`."""
    (shape, _), named = rules.check(call), call.named
    odd = tuple(name for name in call.epilogue.inputs if not rules.has_real_rows(named[name], call))
    if odd:
        call = call.map(lambda x: x.new_empty((*x.shape[:-1], *shape[-1:])).copy_(x), odd)
    if call.out is not None and not (
        call.out.shape == shape and rules.has_real_rows(call.out, call)
    ):
        call = call._replace(out=None)
    return call


def _is_as_allocated(x: TensorSpec) -> bool:
    dense = TensorSpec.contiguous(x.shape, x.dtype)
    return x.base_aligned and all(x.stride(d) == dense.stride(d) for d in range(-len(x.shape), 0))


def new_plan(call: Call) -> Plan | None:
    """None if torch must compute the product. The plan is cached, unless tuning has yet to run."""
    if isinstance(lowered := examine(call), str):
        return None
    if lowered.config is None:
        background.note(call, lowered.problem, lowered.device)
    is_final = lowered.config is not None or tune_at_first_sight(*lowered[:3], call.mode or 0)
    return plan_for(call, lowered, is_final=is_final)


def plan_for(call: Call, lowered: Lowered, *, is_final: bool) -> Plan:
    (problem, device, where, requested, specs, result), mode = lowered, call.mode or 0
    config: Config | None
    records, names = current_records(), call.names + call.epilogue.scalars
    prepare = functools.partial(runtime.prepare, device=device, where=where, names=names)
    try:
        config, run = selection.first_that_loads(problem, device, records, prepare, requested)
    except selection.NothingBuilds as error:
        if mode & modes.INVARIANT or problem.epilogue.owner:  # torch could not stand in
            raise
        selection.warn_once("torch", f"triton_gemm: {error}. torch computes such products")
        config, run = None, functools.partial(_run_by_torch, specs)
    plan = Plan(
        problem,
        device,
        where.index if where.type == "cuda" and torch.cuda.device_count() > 1 else None,
        result.shape,
        names,
        tuple(map(plans.layout_of, call.all_tensors)),
        plans.extents_of(specs.all_tensors),
        runtime.allocator(result, where),
        run,
        config,
    )
    with plans.lock:
        if is_final and records is _planned_from:
            plans.add(call, plan)
    return plan


def _run_by_torch(specs: Call, tensors: Any, out: torch.Tensor, scalars: Any = ()) -> None:
    fallback.multiply(specs._replace(tensors=tensors, out=out, scalars=scalars))


@functools.lru_cache(maxsize=64)
def without_scratch(
    problem: Problem, device: Device, where: torch.device, names: tuple[str, ...]
) -> runtime.Runner:
    prepare = functools.partial(runtime.prepare, device=device, where=where, names=names)
    return selection.first_that_loads(problem, device, Records(), prepare, scratch=False)[1]


def current_records() -> Records:
    """The user's records as they are now. Plans that a change affects are dropped."""
    global _planned_from
    with plans.lock:
        before, records = _planned_from, user_store().records()
        if records is before:
            return records
        plans.drop(
            lambda x: records.serving(x.problem, x.device) != before.serving(x.problem, x.device)
        )
        _planned_from = records
    if records.complaints and records.complaints != before.complaints:
        more = f" (and {len(records.complaints) - 1} more)" if len(records.complaints) > 1 else ""
        warnings.warn(f"triton_gemm store: {records.complaints[0]}{more}", stacklevel=2)
    return records


def tune(problem: Problem, device: Device, where: torch.device) -> Config:
    """Measure in this process and save the winner, which the next call uses."""
    with _tuning_lock, modes.bypassing_the_override():
        outcome = search(problem, device, where)
        store = user_store()
        try:
            store.save(outcome.record)
        except OSError as error:
            message = f"{store.why_unwritable(error)}. This tuning lasts for this process only"
            warnings.warn(message, stacklevel=2)
    current_records()
    for config, cause in outcome.rejected.items():
        warnings.warn(f"tuning {problem}: {config} {cause}", stacklevel=2)
    return outcome.record.config


def tune_at_first_sight(problem: Problem, device: Device, where: torch.device, mode: int) -> bool:
    """Tune if the user asked and no M nearby is tuned. False if it must wait for a later call."""

    def has_record() -> bool:
        near = selection.legal_records(problem, device, current_records())
        return any(not relevance.is_outdated(record, problem, device) for record in near)

    can_be_timed = problem.flops and not (device.interpreted or problem.epilogue.owner)
    if not (modes.autotuning(mode) and can_be_timed) or has_record():
        return True
    with torch.cuda.device(where):
        if torch.cuda.is_current_stream_capturing():
            return False
    with _tuning_lock:
        try:
            if not has_record():  # another thread may have tuned it while we waited
                tune(problem, device, where)
        except (torch.OutOfMemoryError, TuningError) as error:
            warnings.warn(f"{problem} runs untuned: {error}", stacklevel=2)
    return True
