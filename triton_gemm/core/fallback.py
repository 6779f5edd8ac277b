"""torch computes the products whose devices, dtypes or layouts the kernels do not take."""

import warnings
from contextlib import nullcontext

import torch
from torch.nn import functional

from triton_gemm.core import rules
from triton_gemm.core.call import GROUPED, LAYERS, SCALED, UPDATES, Call, group_slices
from triton_gemm.epilogues import program
from triton_gemm.internals import torch_internals


def multiply(call: Call) -> torch.Tensor:
    """For a call that autocast has already seen."""
    if any(x.is_nested for x in call.tensors):  # no one shape to check
        rules.check_dtypes(call)
    else:
        rules.check(call)
    call = call.dequantized()
    (a, b), out_dtype = call.tensors[:2], call.out_dtype
    if a.is_cuda and a.dtype == (out_dtype or a.dtype) == torch.int8 and a.numel() * b.numel():
        raise NotImplementedError(
            f"{call.op} on int8 operands needs out_dtype=torch.int32 on a GPU"
        )
    if call.op == SCALED:
        call = call.decoded(torch.float32)
    elif a.is_cuda and out_dtype == torch.int32:  # a GPU has no integer matmul, and this is exact
        call = call.map(torch.Tensor.double)
    elif out_dtype is not None and out_dtype != a.dtype:  # torch has `out_dtype` on CUDA alone
        call = call.map(lambda x: x.to(out_dtype))
    casting = torch_internals.is_any_autocast_enabled()
    with (
        torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False) if casting else nullcontext()
    ):
        result = eager(call)
    result = result if out_dtype is None else result.to(out_dtype)
    return result if call.out is None else deliver(result, call.out)


def eager(call: Call) -> torch.Tensor:
    """The torch code that a user would write for the same result."""
    op, named, (a, b) = call.op, call.named, call.tensors[:2]
    if op == GROUPED:
        offsets = named["offs"]
        return group_by_group(a, b, [0] * len(offsets) if offsets.is_meta else offsets.tolist())
    if op in UPDATES:
        alpha, beta = call.scalars or (1, 1)
        return getattr(torch, op)(named["addend"], a, b, beta=beta, alpha=alpha)
    inputs = {name: named[name] for name in call.epilogue.inputs}
    if op in LAYERS:
        pairs = zip(call.b_like, ("addend", "up_addend"), strict=False)
        products = [_linear(a, named[name], inputs.pop(bias, None)) for name, bias in pairs]
    else:
        products = [getattr(torch, op)(a, named[name]) for name in call.b_like]
    if program.is_traced(call.epilogue) and (dtype := products[0].dtype) != torch.float64:
        inputs = {name: x.float() for name, x in inputs.items()}
        result, *values = (x.to(dtype) for x in call.evaluate([products[0].float()], inputs))
    else:
        result, *values = call.evaluate(products, inputs)
    for name, value in zip(call.epilogue.outputs, values, strict=False):
        named[name].copy_(value)
    return result


def group_by_group(a: torch.Tensor, b: torch.Tensor, offsets: list[int]) -> torch.Tensor:
    if b.dim() == 2:
        products = [a[:, part] @ b[part] for part in group_slices(offsets, len(b))]
        return torch.stack(products) if products else a.new_empty(0, len(a), b.shape[1])
    result = a.new_zeros(len(a), b.shape[2])
    for part, matrix in zip(group_slices(offsets, len(a)), b, strict=True):
        result[part] = a[part] @ matrix
    return result


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if bias is None or (bias.dim(), weight.dim()) == (1, 2):
        return functional.linear(x, weight, bias)
    return functional.linear(x, weight) + bias  # `linear` takes such a bias for some x only


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Give `out` a result that was computed elsewhere."""
    if out.shape != result.shape:
        if out.numel():
            message = f"out had shape {tuple(out.shape)} and is resized to {tuple(result.shape)}"
            warnings.warn(f"{message}; as in torch, only an empty one should be", stacklevel=2)
        out.resize_(result.shape)
    return out.copy_(result)
