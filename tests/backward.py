"""An epilogue's backward pass, and float64 autograd to compare it with."""

from unittest import mock

import torch

import triton_gemm as tg
from triton_gemm.ops import epilogue_backward


def traced(function, product, *args):
    """The program, its scalars and its sources."""
    a, b = product.new_empty(*product.shape[:-1], 8), product.new_empty(8, product.shape[-1])
    call = tg.fuse(function).examine(a, b, *args)
    by_address = {x.data_ptr(): x for x in args if torch.is_tensor(x)}
    inputs = [by_address[x.data_ptr()] for x in call.tensors[2:]]  # a bool is a view there
    return call.epilogue.reference, call.scalars, [product, *inputs]


def found_and_expected(function, product, *args, given, exact=torch.float64):
    """Of every floating-point source, by the kernel. `given` has an entry for each result."""
    program, scalars, sources = traced(function, product, *args)
    wanted = [x.is_floating_point() for x in sources]
    only_the_kernel = mock.patch.object(epilogue_backward, "_by_torch", side_effect=AssertionError)
    with torch.no_grad(), only_the_kernel:
        found = epilogue_backward.gradients(program, scalars, sources, given, wanted, product.dtype)

    leaves = {
        id(x): x.detach().to(exact).requires_grad_() for x in sources if x.is_floating_point()
    }
    results = function(*(leaves.get(id(x), x) for x in (product, *args)))
    pairs = zip(results if isinstance(results, tuple) else [results], given, strict=True)
    loss = sum((x * y.to(exact)).sum() for x, y in pairs if y is not None)
    expected = [None] * len(leaves)
    if loss.requires_grad:
        expected = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    floats = [(x, y) for x, y in zip(sources, found, strict=True) if x.is_floating_point()]
    return (
        [torch.zeros_like(x) if y is None else y for x, y in floats],
        [
            torch.zeros_like(x) if y is None else y.to(x.dtype)
            for (x, _), y in zip(floats, expected, strict=True)
        ],
    )


def every_form(product, matrix, row, column, element):
    """Whole numbers give whole gradients, so any wrong index shows."""
    return (product * row + column * matrix) * element + product * column


def layer_gradients(layer, gradient, *tensors, **options):
    leaves = [x if x is None else x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(
        layer(*leaves, **options), [x for x in leaves if x is not None], gradient
    )
