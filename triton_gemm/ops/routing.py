"""The way that every call takes: autocast, then autograd or the operator, then `dispatch`."""

from contextlib import nullcontext

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_gemm import dispatch, modes, runtime
from triton_gemm.core import fallback, rules
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.dispatch import plans
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.internals import torch_internals
from triton_gemm.internals.torch_internals import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_watched,
)
from triton_gemm.kernels.config import Config
from triton_gemm.ops import autocast, foreign, layer_forward, library, sharding

_PLAIN_TYPES = frozenset(plans.PLAIN_TYPES)


def multiply(call: Call) -> Tensor:
    """An operator's boundary costs more than a launch, so a call that nothing observes skips it."""
    if call.precision is not None or call.config is not None:
        check_options(call)
    if not is_watched():
        if call.mode is None:  # the backward pass of a traced product
            call = call._replace(mode=modes.active)
        if is_any_autocast_enabled() and _PLAIN_TYPES.issuperset(map(type, call.tensors)):
            call = autocast.cast(call, may_be_watched=False)
        # The fast start: having a plan stands for all of the checks.
        if (plan := plans.find(call)) is not None or (
            has_plain_tensors(call) and not _has_complex_scalars(call)
        ):
            tracks = call.out is not None and call.out.requires_grad
            for x in call.tensors:  # quicker than `any`
                tracks = tracks or x.requires_grad
            if not (tracks and is_grad_enabled()):
                return dispatch.multiply(call, plan)
            if call.out is None and _has_no_vectors(call):
                if plan is not None:
                    return library.operator_for(call).track(call, library.compute, plan)[0]
                if (result := layer_forward.repeat(call)) is not None:
                    return result
    return _check_and_multiply(call)


def check_options(call: Call) -> None:
    rules.check_precision(call.precision)
    if call.config is not None and not isinstance(call.config, (Config, str)):
        raise TypeError(
            f"config must be one of tg.configs(...) or its str(), but got {call.config!r}"
        )


def _check_and_multiply(call: Call) -> Tensor:
    rules.check_types(call)
    if call.out is not None:
        _refuse_gradients(call)
    if foreign.why_left_to_torch(call := foreign.materialised(call)):
        return foreign.multiply(call)
    call = autocast.cast(call)
    suits = rules.suits_the_kernels(call) and all(map(rules.is_dense, call.all_tensors))
    if not suits and call.op not in (SCALED, GROUPED):  # torch has no more general form of these
        return fallback.multiply(call)
    rules.check(call)
    if _has_complex_scalars(call):
        on_kernels = has_kernels(call.tensors[0].device)
        return _with_complex_scalars(call) if on_kernels else fallback.multiply(call)
    for x in call.tensors:
        sharding.register_for(type(x))
    # In inference mode, torch cannot track a view of a DTensor that was made outside it.
    untracked = not is_dynamo_compiling() and torch.is_inference_mode_enabled()
    with torch_internals.below_view_tracking() if untracked else nullcontext():
        result = _multiply_as_matrices(call._replace(out=None))
    return result if call.out is None else fallback.deliver(result, call.out)


def _has_complex_scalars(call: Call) -> bool:
    return any(isinstance(x, complex) for x in call.scalars)


def _with_complex_scalars(call: Call) -> Tensor:
    """The kernels' alpha and beta are real, so torch's pointwise operators apply these."""
    a, b, addend = call.tensors
    if call.scalars[0] == 0:  # as in BLAS, a NaN in an operand must not reach the result
        a, b = a[..., :0], b[..., :0, :]
    product = multiply(
        call._replace(tensors=(a, b), out=None, scalars=(), op="matmul", epilogue=PLAIN)
    )
    result, _ = call.evaluate([product], {"addend": addend})
    return result if call.out is None else fallback.deliver(result, call.out)


def _multiply_as_matrices(call: Call) -> Tensor:
    """So that the rules for gradients, vmap and sharding meet no vectors."""
    if not _has_no_vectors(call):
        call = call.as_matmul()
        if call.tensors[1].dim() == 1:
            columns = call.map(lambda x: x.unsqueeze(-1), call.names[1:])
            return _multiply_as_matrices(columns).squeeze(-1)
        rows = call.map(lambda x: x.unsqueeze(-2) if x.dim() > 1 else x, call.epilogue.inputs)
        return _multiply_as_matrices(rows.map(lambda a: a.unsqueeze(0), ("a",))).squeeze(-2)
    operator = library.operator_for(call)
    if is_watched() or not has_plain_tensors(call):
        return operator.call(call._replace(mode=_mode_to_trace(call.mode)))[0]
    if is_grad_enabled() and any_requires_grad(*call.tensors):
        return operator.track(call, library.compute, None)[0]
    return dispatch.multiply(call)


def _has_no_vectors(call: Call) -> bool:
    return call.tensors[0].dim() > 1 and call.tensors[1].dim() > 1


def has_plain_tensors(call: Call) -> bool:
    return are_plain(call.all_tensors)


def are_plain(tensors: tuple[Tensor, ...]) -> bool:
    """Whether each one's memory, read by its strides, is all that there is to it."""
    for x in tensors:
        # Sparse tensors and transforms' wrappers have no storage.
        if type(x) not in plans.PLAIN_TYPES or not torch_internals.has_storage(x):
            return False
        if x.is_nested or x.is_neg() or torch_internals.is_zero_tensor(x):
            return False
    return True


@torch_internals.run_while_tracing
def has_kernels(where: torch.device) -> bool:
    return runtime.device_for(where) is not None


def _mode_to_trace(mode: int | None) -> int | None:
    if mode is None or is_being_saved():
        return None
    is_dual = is_dynamo_compiling() and torch_internals.is_in_dual_level()
    return mode | modes.FORWARD if is_dual else mode


@torch_internals.run_while_tracing  # in torch 2.11, Dynamo would take `is_exporting` to be true
def is_being_saved() -> bool:
    """Such a program follows the modes of the process that runs it."""
    return torch.compiler.is_exporting() or torch_internals.is_jit_tracing()


def _refuse_gradients(call: Call) -> None:
    for name, tensor in rules.by_parameter(call).items():
        if tensor.requires_grad and torch.is_grad_enabled():
            cause = "requires grad. Leave out out=, or call it under torch.no_grad()"
        elif (
            torch_internals.is_in_dual_level()
            and forward_ad.unpack_dual(tensor).tangent is not None
        ):
            cause = "has a forward-mode tangent"
        else:
            continue
        # A kind of RuntimeError, which is what torch raises.
        raise NotImplementedError(
            f"{call.op} with out= has no gradients, as in torch, but {name} {cause}"
        )
