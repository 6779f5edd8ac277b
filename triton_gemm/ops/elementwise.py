"""Runs the elementwise kernel on tensors, and keeps the launches that it has prepared."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm import dispatch, runtime
from triton_gemm.core.operand import TensorSpec
from triton_gemm.dispatch import plans
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.internals import torch_internals
from triton_gemm.kernels import elementwise
from triton_gemm.kernels.elementwise import Output
from triton_gemm.ops import routing
from triton_gemm.runtime import compiler
from triton_gemm.tuning import selection

_MOST_PLANS = 1024


class _Plan(NamedTuple):
    run: runtime.Runner
    allocators: tuple[Callable[[], Tensor], ...]
    extents: plans.Extents
    gpu: int | None
    left_to_torch: tuple[int, ...]  # the outputs that are stored whole, for torch to sum


def may_run(tensors: tuple[Tensor, ...]) -> bool:
    """Whether nothing needs to see the operators: no tracer, no subclass and no autograd."""
    if torch_internals.is_watched() or torch.is_grad_enabled():
        return False
    return routing.are_plain(tensors)


def run(
    function: Epilogue,
    inputs: tuple[Tensor, ...],
    scalars: Sequence[float],
    outputs: tuple[Output, ...],
) -> list[Tensor] | None:
    """For inputs that `may_run`. None if the kernel cannot take them."""
    if (plan := plan_for(function, tuple(map(plans.layout_of, inputs)), outputs)) is None:
        return None
    if plan.gpu is not None and plan.gpu != torch_internals.current_device():
        with torch.cuda.device(plan.gpu):
            return run(function, inputs, scalars, outputs)
    if (place := dispatch.first_freed(inputs, plan.extents)) is not None:
        raise dispatch.freed_storage("backward", inputs[place], plan.extents[place][-1])
    results = [allocate() for allocate in plan.allocators]
    plan.run((*inputs, *results[1:]), results[0], scalars)
    for i in plan.left_to_torch:
        results[i] = results[i].sum_to_size(outputs[i].shape).to(outputs[i].dtype)
    return results


@functools.lru_cache(maxsize=_MOST_PLANS)
def plan_for(
    function: Epilogue, layouts: tuple[Any, ...], outputs: tuple[Output, ...]
) -> _Plan | None:
    specs = [
        TensorSpec(tuple(shape), steps, dtype, aligned)
        for shape, steps, dtype, *_, aligned in layouts
    ]
    whole, (where, *elsewhere) = specs[0].shape, {layout[3] for layout in layouts}
    dtypes = {x.dtype for x in specs} | {x.dtype for x in outputs}
    if elsewhere or not whole or 0 in whole or not dtypes <= {*elementwise.FLOATS, torch.int8}:
        return None
    if (device := runtime.device_for(where)) is None:
        return None
    left = tuple(i for i, x in enumerate(outputs) if not elementwise.form_of(x.shape, whole))
    stored = [
        Output(x.result, whole, torch.float32) if i in left else x for i, x in enumerate(outputs)
    ]
    launch = elementwise.launch(function, specs, stored, device)
    try:
        with torch.cuda.device(where) if where.type == "cuda" else nullcontext():
            runner = runtime.prepare(
                [launch], device, where, elementwise.names(function, len(stored))
            )
    except compiler.NOT_THE_KERNELS_FAULT:
        raise
    except Exception as error:  # Triton's compiler raises many kinds
        cause = compiler.describe_failure(error)
        message = f"the elementwise kernel does not build ({cause}). torch runs its backward passes"
        selection.warn_once("torch", f"triton_gemm: {message}")
        return None
    allocators = (
        runtime.allocator(TensorSpec.contiguous(tuple(x.shape), x.dtype), where) for x in stored
    )
    return _Plan(runner, tuple(allocators), plans.extents_of(specs), where.index, left)
