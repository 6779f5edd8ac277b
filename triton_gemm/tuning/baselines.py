"""The torch code that a user would write for a call's result.

Where torch's own kernel refuses the operands, a note says what runs in its place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_gemm.core import fallback
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.epilogues.builtin import PLAIN


def is_plain(call: Call) -> bool:
    return len(call.tensors) == 2 and call.epilogue.activation_name is None


def program(call: Call) -> tuple[Callable[..., Tensor], str | None]:
    """A function of the call's tensors, and any note. A plain product's also accepts `out`."""
    (a, b, *rest), like = call.tensors, call.out
    if is_plain(call):
        if a.dtype != torch.int8:
            return torch.matmul if like.dtype == a.dtype else partial(_widening, like), None
        if _runs(torch._int_mm, a, b):
            return torch._int_mm, None
        return _in_float64, "in float64, since torch._int_mm refuses"
    call = call._replace(out=None, out_dtype=like.dtype)

    def by_fallback(*tensors: Tensor) -> Tensor:
        return fallback.multiply(call._replace(tensors=tensors))

    def scaled(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, bias: Any = None) -> Tensor:
        return torch._scaled_mm(a, b, of_a, of_b, bias, None, call.out_dtype, call.fast_accum)

    def layer(*tensors: Tensor) -> Tensor:
        eager = call._replace(tensors=tensors)
        if tensors[1].dim() == 2:  # `F.linear` fuses the bias
            eager = eager.map(lambda weight: weight.t(), call.b_like)._replace(op="linear")
        return fallback.eager(eager)

    if call.op == SCALED:
        if _runs(scaled, *call.tensors):
            return scaled, None
        return by_fallback, "dequantised, since torch._scaled_mm refuses"
    if call.op == GROUPED:
        if _has_a_grouped_kernel(a, b) and _runs(torch._grouped_mm, *call.tensors):
            return torch._grouped_mm, None
        offsets = rest[0].tolist()
        note = "group by group, since torch._grouped_mm has no kernel for this"
        return lambda a, b, _: fallback.group_by_group(a, b, offsets), note
    return layer, None


def one_operator(call: Call) -> Callable[..., Tensor] | None:
    """The operator that `tg.enable()` would leave the call to, or None if torch has none.

    It takes the call's tensors, its `out` and its scalars. With `out`, autocast leaves it alone.
    """
    if call.packed or call.epilogue.name != PLAIN.name:
        return None
    if call.op in (SCALED, GROUPED) or (is_plain(call) and not call.scalars):
        multiply, stand_in = program(call)
        if stand_in:
            return None
        if call.op in (SCALED, GROUPED):
            return lambda tensors, *_: multiply(*tensors)
        return lambda tensors, out, _: multiply(*tensors, out=out)

    a, epilogue = call.tensors[0], call.epilogue
    operators: dict[tuple[int, str | None], Any] = {
        (2, None): torch.addmm,
        (3, None): torch.baddbmm,
        (2, "relu"): torch._addmm_activation,
        (2, "gelu_tanh"): partial(torch._addmm_activation, use_gelu=True),
    }
    update = operators.get((a.dim(), epilogue.activation_name))
    adds_one = epilogue.tensors in ((), ("addend",)) or (
        epilogue.tensors == ("residual",) and not epilogue.activation_name
    )
    if update is None or not adds_one or call.out.dtype != a.dtype:
        return None

    def run(tensors: tuple[Tensor, ...], out: Tensor, scalars: tuple[float, ...]) -> Tensor:
        (a, b, *addends), (alpha, beta) = tensors, scalars or (1, 1)
        addend = addends[0] if addends else out
        if addend.stride(0) == 0:  # cuBLAS fuses only a bias of one dimension
            addend = addend[0]
        return update(addend, a, b, alpha=alpha, beta=beta * len(addends), out=out)

    return run


def _runs(multiply: Callable[..., Tensor], *tensors: Tensor) -> bool:
    try:
        return tensors[0].is_cuda and multiply(*tensors) is not None
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False


def _has_a_grouped_kernel(a: Tensor, b: Tensor) -> bool:
    """If not, torch reads the offsets on the host, or traps on K groups not 16-byte aligned."""
    suits = a.is_cuda and a.dtype == torch.bfloat16 and b.dim() == 3 and a.stride(1) == 1
    return suits and torch.cuda.get_device_capability(a.device)[0] in (9, 10)


def _in_float64(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    sums = a.double() @ b.double()
    return sums.int() if out is None else out.copy_(sums)


def _widening(like: Tensor, a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    if not a.is_cuda:  # torch has `out_dtype` on CUDA alone, and only for mm and bmm
        return torch.matmul(a.to(like.dtype), b.to(like.dtype), out=out)
    if a.dim() == 2:
        return torch.mm(a, b, like.dtype, out=out)
    out = None if out is None else out.flatten(0, -3)
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3), like.dtype, out=out).view(like.shape)
