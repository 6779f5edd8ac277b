"""Layers that quantise their inputs too."""

from contextlib import nullcontext

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

import triton_gemm as tg
from tests.support import DEVICE, normal
from triton_gemm import runtime
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.internals import triton_internals
from triton_gemm.kernels.quantize_rows import quantize_rows as kernel
from triton_gemm.ops import row_quantizer

BF16 = torch.bfloat16
CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
each_format = pytest.mark.parametrize("format", CODES)


def awkward_rows(k):
    x = normal(6, k, dtype=BF16)
    x[0], x[1], x[2] = 0, 1e-38 * x[1], 5e37 * x[2]
    x[3, -1] = 100
    return x


@each_format
@pytest.mark.parametrize("k", [1, 100, 300])
def test_the_kernel_gives_torchs_codes_and_scales(format, k):
    if format == "fp8" and runtime.INTERPRETING:
        pytest.skip("the interpreter does not round to FP8 as a GPU does")
    x, dtype = awkward_rows(k), CODES[format]
    expected = row_quantizer.by_torch(x.cpu(), dtype)
    in_blocks = [torch.empty_like(y, device=DEVICE) for y in expected]
    constants = row_quantizer.LARGEST[dtype], row_quantizer.SMALLEST_SCALE, 128
    with triton_internals.patched_interpreter() if runtime.INTERPRETING else nullcontext():
        kernel[6,](x, *in_blocks, k, *constants, enable_fp_fusion=False)
    for found in (in_blocks, row_quantizer.quantize_rows(x, dtype)):
        assert all(y.cpu().float().equal(z.float()) for y, z in zip(found, expected, strict=True))


@each_format
def test_the_result_is_the_product_of_the_rounded_operands(format):
    x, dense, bias = (normal(*shape, dtype=BF16) for shape in ((2, 5, 136), (40, 136), (40,)))
    weight = tg.quantize(dense, format, activations=format)
    codes, scales = row_quantizer.by_torch(x.flatten(0, 1), CODES[format])
    call = Call.scaled(codes, weight.codes.T, scales, weight.scales.T, bias, out_dtype=BF16)
    result = functional.linear(x, weight, bias)
    assert reference.judge(call, [result.flatten(0, 1)])[0].right
    unrounded = functional.linear(x, dense, bias).float()
    assert (result - unrounded).norm() < (0.05 if format == "fp8" else 0.015) * unrounded.norm()
    assert "scaled+row" in str(tg.explain(tg.linear, x, weight, bias))

    fused = tg.linear(x, weight, bias, activation="relu", residual=x[..., :40])
    assert fused.equal(result.relu() + x[..., :40])
    assert tg.gated_linear(x, weight, weight, bias, bias).equal(functional.silu(result) * result)


@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(format, value):
    x, weight = normal(3, 72), tg.quantize(normal(24, 72), format, activations=format)
    clean = tg.linear(x, weight)
    x[1, 70] = value
    result = tg.linear(x, weight)
    assert result[::2].equal(clean[::2])
    assert not result[1].isfinite().any()


def test_gradients_pass_through_the_rounding():
    x, bias, gradient = (
        normal(2, 3, 72).requires_grad_(),
        normal(24).requires_grad_(),
        normal(2, 3, 24),
    )
    weight = tg.quantize(normal(24, 72), "int8", activations="int8")
    found, expected = (
        torch.autograd.grad(tg.linear(x, each, bias).mul_(2), (x, bias), gradient)
        for each in (weight, weight.dequantize())
    )
    torch.testing.assert_close(found, expected)


def test_a_compiler_gets_the_rounding_as_torchs_operators():
    model, graphs = torch.nn.Sequential(torch.nn.Linear(72, 24)).to(DEVICE, BF16), []
    tg.quantize_(model, "int8", activations="int8")

    def keep(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    x = normal(3, 72, dtype=BF16)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=keep))
        assert compiled(x).equal(model(x))
    assert "amax" in graphs[0]
    assert "quantize_rows" not in graphs[0]
