"""Epilogues as users write them."""

import torch

import triton_gemm as tg
from tests.support import normal
from triton_gemm.core.operand import TensorSpec


@tg.fuse
def capped(product, bias, cap):
    return cap * torch.tanh((product + bias) / cap)


EPILOGUES = {
    "soft cap": capped,
    "scale and shift": tg.fuse(lambda product, scale, shift: product * (1 + scale) + shift),
    "squared relu": tg.fuse(lambda product: product.relu() ** 2),
    "mask": tg.fuse(lambda product, keep: torch.where(keep, product, -100)),
    "two outputs": tg.fuse(lambda product, bias: (product.sigmoid(), product + bias)),
}


def operands_for(name, m, n, k, dtype=torch.bfloat16):
    a, b, bias = (
        normal(m, k, dtype=dtype),
        normal(n, k, dtype=dtype).T / k**0.5,
        normal(n, dtype=dtype),
    )
    others = {
        "soft cap": (bias, 3.0),
        "scale and shift": (bias, bias.flip(0)),
        "squared relu": (),
        "mask": (normal(m, n) > 0,),
        "two outputs": (bias,),
    }
    return a, b, *others[name]


def grown(call, side):
    """A call of `TensorSpec`s, with every size made `side`."""

    def spec_of(x):
        spec = TensorSpec.contiguous((side,) * x.dim(), x.dtype)
        return spec if x.is_contiguous() else spec.t()

    return call.map(spec_of)
