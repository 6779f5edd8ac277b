"""From a call on plain tensors to a launch. A warm call is one lookup and one `Plan`."""

import warnings

import torch

from triton_gemm import modes
from triton_gemm.core import fallback
from triton_gemm.core.call import Call
from triton_gemm.dispatch import counting, planning, plans
from triton_gemm.dispatch.plans import Plan
from triton_gemm.internals import torch_internals, triton_internals


@torch_internals.never_compiled
def multiply(call: Call, plan: Plan | None = None) -> torch.Tensor:
    """The result, with no gradient. `plan` is the call's, if the caller has found it already."""
    if counting.tallies and not counting.thread.paused:
        with counting.counted(call):
            return multiply(call, plan)
    if plan is None and (plan := plans.find(call)) is None:
        if call.tensors[0].is_complex() and (plain := planning.with_real_rows(call)) is not call:
            result = multiply(plain)
            return result if call.out is plain.out else fallback.deliver(result, call.out)
        if (plan := _plan_for(call)) is None:
            return fallback.multiply(call)
    if plan.gpu is not None and plan.gpu != torch_internals.current_device():
        with torch.cuda.device(plan.gpu):
            return multiply(call, plan)

    tensors, out = call.tensors, call.out
    every = tensors if out is None else (*tensors, out)
    if (place := first_freed(every, plan.extents)) is not None:
        raise freed_storage(call.op, every[place], plan.extents[place][-1])
    if out is None:
        out = plan.allocate()
    elif not _can_write(call, plan):
        return _by_way_of_a_copy(call, out)
    run(call, plan, out)
    return out


def first_freed(tensors: tuple[torch.Tensor, ...], extents: plans.Extents) -> int | None:
    """The place of a tensor whose storage is too small. A kernel would end the CUDA context on it.

    FSDP and offloading free a storage and keep the tensor.
    """
    for place, itemsize, span in extents:
        x = tensors[place]
        if x.storage_offset() * itemsize + span > x.untyped_storage().nbytes() and span:
            return place
    return None


def run(call: Call, plan: Plan, out: torch.Tensor) -> None:
    """On the current device, with nothing checked."""
    try:
        plan.run(call.tensors, out, call.scalars)
    except torch.OutOfMemoryError:
        if (call.mode or 0) & modes.INVARIANT or torch.are_deterministic_algorithms_enabled():
            raise  # another route might give other bits
        if call.config is not None:
            message = f"config {call.config} has no room for its scratch; another runs"
            warnings.warn(message, stacklevel=2)
        other = planning.without_scratch(plan.problem, plan.device, out.device, plan.names)
        other(call.tensors, out, call.scalars)


def _plan_for(call: Call) -> Plan | None:
    """None if torch must compute the product."""
    if not (call.tensors[0].is_cuda or triton_internals.INTERPRETING):  # it may have no address
        return None
    return plans.find_by_layout(call) or planning.new_plan(call)


def _can_write(call: Call, plan: Plan) -> bool:
    """Whether the kernel may write straight to `out`. If so, this counts as an update of it."""
    out = call.out
    if out.shape != plan.shape or overlaps_an_input(call, plan):
        return False
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out was made in inference mode, so it cannot be written outside it")
    torch.autograd.graph.increment_version(out)
    return True


def overlaps_an_input(call: Call, plan: Plan) -> bool:
    """Whether one program could overwrite what another has yet to read. `out` has the plan's shape.

    An addend that is out itself is safe, since tiles do not overlap then (`edges.may_shift`).
    """
    start, problem = call.out.data_ptr(), plan.problem
    end = start + plan.extents[-1][-1]
    for name, x, (*_, span) in zip(plan.names, call.tensors, plan.extents, strict=False):
        first = x.data_ptr()
        is_out = first == start and problem.may_update_in_place
        is_safe = name == "addend" and (is_out or name not in problem.epilogue.inputs)  # beta is 0
        if first < end and start < first + span and not is_safe:
            return True
    return False


def _by_way_of_a_copy(call: Call, out: torch.Tensor) -> torch.Tensor:
    result = multiply(call._replace(out=None))
    if out.untyped_storage().nbytes():
        return fallback.deliver(result, out)
    return out.set_(result.untyped_storage(), 0, result.shape, result.stride())


def freed_storage(op: str, x: torch.Tensor, span: int) -> RuntimeError:
    return RuntimeError(
        f"{op} got a tensor of shape {tuple(x.shape)} that needs "
        f"{x.storage_offset() * x.itemsize + span} bytes, but its storage has "
        f"{x.untyped_storage().nbytes()}: it was freed, or is not allocated yet"
    )
