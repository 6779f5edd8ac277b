"""The operator that tracers, transforms and tensor subclasses see in place of a launch.

It is opaque to compilers, because choosing a kernel takes real sizes and addresses.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from triton_gemm import dispatch, modes
from triton_gemm.core import rules
from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.config import Config
from triton_gemm.ops import observer

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# A `matmul` of two or more dimensions, with a `Fusion` and `Options`. With `keep`, the second
# result stacks `Fusion.kept`; otherwise it stacks nothing.
_SCHEMA = """product(
    Tensor a, Tensor b, Tensor? addend, Tensor? residual, Tensor? up, Tensor? up_addend,
    str? activation, float alpha, float beta,
    ScalarType? out_dtype, str? precision, str? config, int? mode, bool keep
) -> (Tensor, Tensor)"""
TENSORS = 6  # of its arguments

LIBRARY = torch.library.Library("triton_gemm", "FRAGMENT")


def define(schema: str) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    return getattr(torch.ops.triton_gemm, name).default


PRODUCT = define(_SCHEMA)


class Options(NamedTuple):
    out_dtype: torch.dtype | None
    precision: str | None
    config: Config | str | None
    mode: int | None  # as in `modes.active`; None follows that when the product runs

    def settled(self, dtype: torch.dtype) -> "Options":
        """With today's settings in place of None, so that backward follows them."""
        out_dtype, precision, config, mode = self
        if precision is None and dtype is torch.float32:
            precision = modes.default_precision()
        elif mode is not None:
            return self
        return Options(out_dtype, precision, config, settled_mode(mode))


def is_watched() -> bool:
    """Whether a tracer or a transform is active, which would not see a bare kernel launch."""
    return (
        is_dynamo_compiling()
        or torch_internals.count_dispatch_modes() > 0
        or torch_internals.is_transforming()
        or torch_internals.is_in_dual_level()
        or torch_internals.is_jit_tracing()
    )


def is_traced() -> bool:
    """Whether a program is being recorded to run later. A mode that only looks on does not."""
    if is_dynamo_compiling() or torch_internals.is_jit_tracing():
        return True
    return torch_internals.count_dispatch_modes() > 0 and torch_internals.has_tracing_mode()


def settled_mode(mode: int | None) -> int:
    return modes.active if mode is None else mode


def mode_to_trace() -> int | None:
    if _is_being_saved():
        return None
    is_dual = is_dynamo_compiling() and torch_internals.is_in_dual_level()
    return modes.active + modes.FORWARD * is_dual


@torch_internals.run_while_tracing  # in torch 2.11, Dynamo would take `is_exporting` to be true
def _is_being_saved() -> bool:
    """Such a program follows the modes of the process that runs it."""
    return torch.compiler.is_exporting() or torch_internals.is_jit_tracing()


def is_plain(tensor: torch.Tensor, tracks: bool = False) -> bool:
    """Whether the tensor's memory, read by its strides, is all that there is to it.

    If autograd `tracks` the call, needing a gradient is more.
    """
    return (
        type(tensor) in PLAIN_TYPES
        and not (tracks and tensor.requires_grad)
        and torch_internals.has_storage(tensor)  # sparse tensors and transforms' wrappers have none
        and not (tensor.is_nested or tensor.is_neg() or torch_internals.is_zero_tensor(tensor))
    )


def are_unobserved(tensors: Sequence[torch.Tensor], tracks: bool) -> bool:
    """Whether a product of these may skip its operator. `tracks` is as in `is_plain`."""
    return not is_watched() and all(is_plain(x, tracks) for x in tensors)


def call(
    a: torch.Tensor,
    b: torch.Tensor,
    fusion: Fusion,
    options: Options,
    keep: bool,
    operator: Any = PRODUCT,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Through torch's dispatcher."""
    out_dtype, precision, config, mode = options
    text = None if config is None else str(config)
    scalars = fusion.activation, fusion.alpha, fusion.beta
    return operator(a, b, *fusion.terms, *scalars, out_dtype, precision, text, mode, keep)


def bundled(arguments: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor, Fusion, Options, bool]:
    """The operator's arguments as `call` takes them."""
    a, b, *rest, keep = arguments
    return a, b, Fusion(*rest[:7]), Options(*rest[7:]), keep


@torch_internals.never_compiled
def run(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: Config | str | None,
    fusion: Fusion | None,
    mode: int,
) -> torch.Tensor:
    """Past the dispatcher, for plain tensors."""
    if not observer.tallies:
        return dispatch.multiply(op, a, b, out, out_dtype, precision, config, fusion, mode)
    right, fused = rules.as_matmul(op, b, fusion or Fusion())
    with observer.counting(a, right, out, out_dtype, precision, fused):
        return dispatch.multiply(op, a, b, out, out_dtype, precision, config, fusion, mode)


def compute(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion, options: Options, keep: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`call` for plain tensors, but with None where nothing is kept."""
    out_dtype, precision, config, mode = options
    kept = None
    if keep:
        shape, dtype = rules.check_operands("matmul", a, b, None, out_dtype, fusion)
        kept = a.new_empty((_kept_count(fusion, keep), *shape), dtype=dtype)
        fusion = fusion._replace(kept=kept.unbind())
    fused = None if fusion.is_plain else fusion
    result = run("matmul", a, b, None, out_dtype, precision, config, fused, settled_mode(mode))
    return result, None if kept is None else kept.to(a.dtype)


def _kept_count(fusion: Fusion, keep: bool) -> int:
    return 0 if not keep else 1 if fusion.up is None else 2


@torch.library.register_kernel(PRODUCT, None, lib=LIBRARY)
def _real(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    result, kept = compute(*bundled(arguments))
    # torch's own result, on another device, may lie as its addend does.
    return result.contiguous(), arguments[0].new_empty((0, *result.shape)) if kept is None else kept


@torch.library.register_fake(PRODUCT, lib=LIBRARY)
def _fake(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    a, b, fusion, options, keep = bundled(arguments)
    shape, dtype = rules.check_operands("matmul", a, b, None, options.out_dtype, fusion)
    with observer.counting(a, b, None, options.out_dtype, options.precision, fusion):  # if meta
        return a.new_empty(shape, dtype=dtype), a.new_empty((_kept_count(fusion, keep), *shape))


@register_flop_formula(torch.ops.triton_gemm.product)
def _flops(a: Sequence[int], *shapes: Any, out_shape: Sequence[Sequence[int]]) -> int:
    """As torch counts: the products alone."""
    _, _, _, up, *_ = shapes
    return 2 * math.prod(out_shape[0]) * a[-1] * (1 if up is None else 2)
