"""From tensors to a launch. A warm call is one key, one lookup and one `Plan`."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from triton_gemm import kernels, modes, runtime
from triton_gemm.core import fallback, rules
from triton_gemm.core.device import OLDEST_CAPABILITY, Device
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import VECTOR_BYTES, TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.fusion import UNSCALED, Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import selection
from triton_gemm.tuning.search import TuningError, search
from triton_gemm.tuning.store import Records, user_store

_MAX_PLANS = 4096

Extents = tuple[tuple[int, int], ...]  # for `rules.check_memory`


class Call(NamedTuple):
    """A call that the kernels take."""

    problem: Problem
    device: Device
    where: torch.device
    shape: tuple[int, ...]  # of the result
    config: Config | None


@dataclass(frozen=True)  # no slots, since shortcuts refer to it weakly
class Plan:
    """How to run every call with one key. It holds no tensors."""

    problem: Problem
    device: Device
    gpu: int | None
    extents: Extents  # of a, b, the fusion's inputs, and out if it is passed
    span_bytes: tuple[int, ...]  # of a, b, out and the addend, for calls that pass out
    updates_in_place: bool  # if the addend starts where out does
    allocate: Callable[[], torch.Tensor]
    run: runtime.Runner


_plans: dict[Hashable, Plan] = {}
_planned_from = Records()
_plans_lock = threading.Lock()
_tuning_lock = threading.RLock()  # two searches at once would time each other


def multiply(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: Config | str | None,
    fusion: Fusion | None,
    mode: int,
    on_reuse: Callable[[Plan], None] | None = None,
) -> torch.Tensor:
    """The product of plain strided tensors, with no gradient. `on_reuse` gets a cached plan."""
    if not (a.is_cuda or runtime.INTERPRETING):  # other devices' tensors may have no address
        return fallback.multiply(op, a, b, out, out_dtype, fusion)
    dtype, where = a.dtype, a.device
    if precision is None and dtype is torch.float32:
        precision = modes.default_precision()
    a_start, b_start = a.data_ptr(), b.data_ptr()
    out_start = 0 if out is None else out.data_ptr()
    key = (
        op, out_dtype, precision, config,
        mode, torch_internals.is_deterministic(), fusion and _fusion_key(fusion),
        a.shape, a.stride(), dtype, where, a_start % VECTOR_BYTES == 0,
        b.shape, b.stride(), b.dtype, b.device, b_start % VECTOR_BYTES == 0,
        None if out is None else (out.shape, out.stride(), out.dtype, out.device),
        out_start % VECTOR_BYTES == 0,
    )  # fmt: skip
    tensors = [a, b] if fusion is None else [a, b, *fusion.inputs]
    if out is not None:
        tensors.append(out)
    plan = _plans.get(key)
    if plan is None:
        call = examine(op, a, b, out, out_dtype, precision, config, fusion, mode)
        if isinstance(call, str):
            return fallback.multiply(op, a, b, out, out_dtype, fusion)
        if out is not None and out.shape != call.shape:
            result = multiply(op, a, b, None, out_dtype, precision, config, fusion, mode)
            if out.untyped_storage().nbytes():
                return fallback.deliver(result, out)
            return out.set_(result.untyped_storage(), 0, call.shape, result.stride())
        extents = tuple((x.itemsize, TensorSpec.of(x).span_bytes) for x in tensors)
        by_torch = functools.partial(_by_torch, op, out_dtype)
        plan = _make_plan(key, call, mode, extents, by_torch, has_out=out is not None)
    elif on_reuse is not None:
        on_reuse(plan)
    rules.check_memory(op, tensors, plan.extents)

    if plan.gpu is not None and plan.gpu != torch_internals.current_device():
        with torch.cuda.device(plan.gpu):
            return multiply(op, a, b, out, out_dtype, precision, config, fusion, mode)
    if out is None:
        out = plan.allocate()
    else:
        a_bytes, b_bytes, out_bytes, addend_bytes = plan.span_bytes
        if (
            (a_start < out_start + out_bytes and out_start < a_start + a_bytes)
            or (b_start < out_start + out_bytes and out_start < b_start + b_bytes)
            or (addend_bytes and fusion and _overlaps_addend(plan, out_start, fusion.addend))
        ):
            # One program would overwrite what another has yet to read.
            return fallback.deliver(
                multiply(op, a, b, None, out_dtype, precision, config, fusion, mode), out
            )
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("out was made in inference mode, so it cannot be written outside it")
        torch.autograd.graph.increment_version(out)
    try:
        plan.run(a, b, out, fusion)
    except torch.OutOfMemoryError:
        if mode & modes.INVARIANT or torch.are_deterministic_algorithms_enabled():
            raise  # another route might give other bits
        if config is not None:
            warnings.warn(
                f"config {config} has no room for its scratch; another runs", stacklevel=2
            )
        _without_scratch(plan.problem, plan.device, where)(a, b, out, fusion)
    return out


def _fusion_key(fusion: Fusion) -> tuple[object, ...]:
    """The values of alpha and beta are left to each call."""
    addend, residual, up, up_addend, activation, alpha, beta, kept, scales, fast, offsets = fusion
    if scales:
        return fast, addend is None or _term_key(addend), *map(_term_key, scales)
    if offsets is not None:
        return _term_key(offsets)
    if alpha is beta is UNSCALED and residual is up is up_addend is None:  # most layers
        return activation, not kept, addend is None or _term_key(addend)
    return (
        activation, not kept, alpha == 1, alpha == 0, beta == 1, beta == 0, type(alpha + beta),
        addend is None or _term_key(addend), residual is None or _term_key(residual),
        up is None or _term_key(up), up_addend is None or _term_key(up_addend),
    )  # fmt: skip


def _term_key(x: torch.Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES == 0


def _overlaps_addend(plan: Plan, out_start: int, addend: torch.Tensor) -> bool:
    """An addend that is out itself is safe: tiles do not overlap then (`edges.may_move`)."""
    _, _, out_bytes, addend_bytes = plan.span_bytes
    start = addend.data_ptr()
    if start == out_start and plan.updates_in_place:
        return False
    return start < out_start + out_bytes and out_start < start + addend_bytes


def examine(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: Config | str | None,
    fusion: Fusion | None = None,
    mode: int = 0,
) -> Call | str:
    """A call on dense tensors as the kernels would see it, or the reason why torch gets it."""
    shape, dtype = rules.check_operands(op, a, b, out, out_dtype, fusion)
    where = a.device
    device = runtime.device_for(where)
    if device is None:
        return f"{where} is not an NVIDIA GPU of sm_{OLDEST_CAPABILITY} or later that Triton knows"
    if not rules.suits_the_kernels(a.dtype, out_dtype, fusion):
        return f"{op}'s kernels take fp16, bf16, fp32, fp64, and int8 into int32, not {a.dtype}"
    b, fusion = rules.as_matmul(op, b, fusion or Fusion())
    if fusion.alpha == 0:  # as in BLAS, a NaN in an operand must not reach the result
        a, b = a[..., :0], b[..., :0, :]
    problem = describe(
        a, b, out, shape, dtype, precision, None if fusion.is_plain else fusion, mode
    )
    if lack := kernels.what_is_lacking(problem, device):
        raise RuntimeError(lack)
    return Call(problem, device, where, shape, None if config is None else Config.parse(config))


def describe(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    precision: str | None,
    fusion: Fusion | None = None,
    mode: int = 0,
) -> Problem:
    """For tensors of which `rules.check_operands` gave the result's `shape` and `dtype`."""
    fits = out is not None and out.shape == shape
    out_spec = (
        TensorSpec.of(out) if out is not None and fits else TensorSpec.contiguous(shape, dtype)
    )
    return lower(
        TensorSpec.of(a),
        TensorSpec.of(b),
        out_spec,
        modes.allowed_precision(precision or modes.default_precision()),
        fusion and fusion.map_all(TensorSpec.of),
        invariant=bool(mode & modes.INVARIANT),
    )


def tune(problem: Problem, device: Device, where: torch.device) -> Config:
    """Measure in this process and save the winner, which the next call uses."""
    with _tuning_lock:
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


def current_records() -> Records:
    """The user's records as they are now. Plans that a change affects are dropped."""
    global _planned_from
    with _plans_lock:
        before, records = _planned_from, user_store().records()
        if records is before:
            return records
        for key, plan in list(_plans.items()):
            if records.serving(plan.problem, plan.device) != before.serving(
                plan.problem, plan.device
            ):
                del _plans[key]
        _planned_from = records
    if records.complaints and records.complaints != before.complaints:
        more = f" (and {len(records.complaints) - 1} more)" if len(records.complaints) > 1 else ""
        warnings.warn(f"triton_gemm store: {records.complaints[0]}{more}", stacklevel=2)
    return records


def _make_plan(
    key: Hashable,
    call: Call,
    mode: int,
    extents: Extents,
    by_torch: runtime.Runner,
    *,
    has_out: bool,
) -> Plan:
    problem, device, where, shape, requested = call
    settled = requested is not None or _tune_at_first_sight(problem, device, where, mode)
    records = current_records()
    prepare = functools.partial(runtime.prepare, device=device, where=where)
    try:
        run = selection.first_that_loads(problem, device, records, prepare, requested)
    except selection.NothingBuilds as error:
        if mode & modes.INVARIANT:  # torch's products are not
            raise
        selection.warn_once("torch", f"triton_gemm: {error}. torch computes such products")
        run = by_torch
    plan = Plan(
        problem,
        device,
        where.index if where.type == "cuda" else None,
        extents,
        _span_bytes(problem) if has_out else (),
        problem.may_update_in_place,
        runtime.allocator(TensorSpec.contiguous(shape, problem.out.dtype), where),
        run,
    )
    with _plans_lock:
        if settled and records is _planned_from:
            if len(_plans) >= _MAX_PLANS:
                del _plans[next(iter(_plans))]  # the oldest: a hit then needs no bookkeeping
            _plans[key] = plan
    return plan


def _by_torch(
    op: str,
    out_dtype: torch.dtype | None,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    fusion: Fusion | None,
) -> None:
    fallback.multiply(op, a, b, out, out_dtype, fusion)


def _span_bytes(problem: Problem) -> tuple[int, ...]:
    specs = (*problem.specs(), (problem.fusion() or Fusion()).addend)
    return tuple(spec.span_bytes if spec else 0 for spec in specs)


@functools.lru_cache(maxsize=64)
def _without_scratch(problem: Problem, device: Device, where: torch.device) -> runtime.Runner:
    prepare = functools.partial(runtime.prepare, device=device, where=where)
    return selection.first_that_loads(problem, device, Records(), prepare, scratch=False)


def _tune_at_first_sight(problem: Problem, device: Device, where: torch.device, mode: int) -> bool:
    """Tune if the user asked and no record serves. False if that must wait for a later call."""

    def has_record() -> bool:
        return bool(selection.legal_records(problem, device, current_records()))

    if not modes.autotuning(mode) or device.interpreted or problem.flops == 0 or has_record():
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
