"""Where a product meets the rest of PyTorch: autograd, autocast, tracing and tensor subclasses."""

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_gemm import dispatch, observer, rules
from triton_gemm.kernels.config import Config
from triton_gemm.observer import is_dense

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def product(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: Config | str | None,
) -> torch.Tensor:
    if precision is not None or config is not None:
        check_options(precision, config)
    # The custom op's boundary costs more than a launch, so calls that nothing observes skip it.
    if not _is_observed() and _is_plain(a) and _is_plain(b) and (out is None or _is_plain(out)):
        if torch._C._is_any_autocast_enabled():
            a, b = autocast(a, b, out, out_dtype)
        if observer.tallies:
            with observer.counting(a, b, out, out_dtype, precision):
                return dispatch.multiply(op, a, b, out, out_dtype, precision, config)
        return dispatch.multiply(op, a, b, out, out_dtype, precision, config)

    tensors = check_tensors(op, a, b, out)
    _refuse_gradients(op, tensors)
    a, b = autocast(a, b, out, out_dtype)
    if not all(map(is_dense, tensors.values())):
        return dispatch.multiply_in_torch(op, a, b, out, out_dtype)
    rules.check_operands(op, a, b, out, out_dtype)
    result = _product_op(op, a, b, out_dtype, precision, None if config is None else str(config))
    return result if out is None else dispatch.deliver(result, out)


def check_options(precision: object, config: Config | str | None) -> None:
    rules.check_precision(precision)
    if config is not None and not isinstance(config, (Config, str)):
        raise TypeError(f"config must be one of tg.configs(...) or its str(), but got {config!r}")


def check_tensors(op: str, a: object, b: object, out: object) -> dict[str, torch.Tensor]:
    """The call's tensors by name."""
    tensors = {}
    for name, value in (("a", a), ("b", b), ("out", out)):
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif name != "out" or value is not None:
            raise TypeError(f"{op} needs a tensor for {name}, but got {type(value).__name__}")
    return tensors


def autocast(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, out_dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands as `torch.autocast` would cast them. It leaves a stated result dtype alone."""
    kind = a.device.type
    if out is not None or out_dtype is not None or kind == "meta":
        return a, b
    if not torch.is_autocast_enabled(kind):
        return a, b

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(torch.get_autocast_dtype(kind)) if eligible else tensor

    return cast(a), cast(b)


def _is_observed() -> bool:
    """Whether a tracer or a transform is active, which would not see a bare kernel launch."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory, read by its strides, is all that there is to it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and is_dense(tensor)
        and not tensor.is_neg()
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _refuse_gradients(op: str, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            cause = "requires grad. Call it under torch.no_grad(), or detach the tensor"
        elif forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            cause = "has a forward-mode tangent"
        else:
            continue
        raise NotImplementedError(f"triton_gemm.{op} has no gradients yet, but {name} {cause}")


@torch.library.custom_op("triton_gemm::_product", mutates_args=())
def _product_op(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: str | None,
) -> torch.Tensor:
    """Opaque to compilers, because choosing a kernel takes real sizes and addresses."""
    if observer.tallies:
        with observer.counting(a, b, None, out_dtype, precision):
            return dispatch.multiply(op, a, b, None, out_dtype, precision, config)
    return dispatch.multiply(op, a, b, None, out_dtype, precision, config)


@_product_op.register_fake
def _(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: str | None,
) -> torch.Tensor:
    shape, dtype = rules.check_operands(op, a, b, None, out_dtype)
    with observer.counting(a, b, None, out_dtype, precision):  # meta tensors come here too
        return a.new_empty(shape, dtype=dtype)
