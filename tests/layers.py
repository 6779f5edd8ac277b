"""Layers with every kind of epilogue, and the eager torch code that they stand for."""

import pytest
import torch
from torch.nn import functional as F

import triton_gemm as tg
from tests.support import among_nans, normal
from triton_gemm.core import reference
from triton_gemm.core.call import Call

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}

# Addends of a square product, each with a tile whose stages it crowds out of shared memory.
CROWDING = [
    pytest.param(lambda n, dtype: normal(n, dtype=dtype), "tma-64x256x64", id="row"),
    pytest.param(lambda n, dtype: normal(n, 1, dtype=dtype), "tma-256x128x64", id="column"),
    pytest.param(
        lambda n, dtype: normal(n, n + 1, dtype=dtype)[:, :n], "tma-128x256x64", id="unaligned"
    ),
]


def eager_linear(x, weight, bias=None, *, activation=None, residual=None):
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else y + residual


def eager_gated(x, gate_weight, up_weight, gate_bias=None, up_bias=None, *, activation="silu"):
    gate = eager_linear(x, gate_weight, gate_bias, activation=activation)
    return gate * F.linear(x, up_weight, up_bias)


EAGER = {
    tg.matmul: torch.matmul,
    tg.mm: torch.mm,
    tg.bmm: torch.bmm,
    tg.addmm: torch.addmm,
    tg.baddbmm: torch.baddbmm,
    tg.linear: eager_linear,
    tg.gated_linear: eager_gated,
}


class Layer:
    """`kind` is such as `bias+gelu+residual` or `gated+silu`. NaN lies all around its tensors."""

    def __init__(self, kind, m, n, k, dtype=torch.float16, *, batch=(), layout="nt", **placing):
        def tensor(*shape, seed, layout="n", scale=1):
            return among_nans(normal(*shape, dtype=dtype, seed=seed) * scale, layout, **placing)

        words = kind.split("+")
        self.x = tensor(*batch, m, k, seed=0, layout=layout[0])
        self.weight, self.up = (
            tensor(k, n, seed=seed, layout=layout[1], scale=max(k, 1) ** -0.5).T for seed in (1, 2)
        )
        bias, up_bias = (tensor(1, n, seed=s)[0] if "bias" in words else None for s in (3, 4))
        residual = tensor(*batch, m, n, seed=5) if "residual" in words else None
        activation = next(filter(ACTIVATIONS.get, words), None)
        self.options = {"activation": activation}
        if "gated" in words:
            self.op, self.args = tg.gated_linear, (self.x, self.weight, self.up, bias, up_bias)
            self.call = Call.fused(
                self.x, self.weight.T, bias, None, self.up.T, up_bias, activation
            )
        else:
            self.op, self.args = tg.linear, (self.x, self.weight, bias)
            self.options["residual"] = residual
            self.call = Call.fused(self.x, self.weight.T, bias, residual, activation=activation)

    def __call__(self, **options):
        return self.op(*self.args, **self.options, **options)

    def configs(self, **options):
        return tg.configs(self.op, *self.args, **self.options, **options)

    def assert_right(self, result, *, tf32=False):
        with torch.no_grad():
            (verdict,) = reference.judge(self.call, [result], tf32=tf32)
        assert verdict.right, f"the error in norm is {verdict.error}"

    def assert_keeps(self, **options):
        """For training: the same result, and beside it the activation's argument and factor."""
        expected = self(**options)
        result = self.op(
            self.x.detach().requires_grad_(), *self.args[1:], **self.options, **options
        )
        assert torch.equal(result, expected)
        kept, tf32 = result.grad_fn.saved_tensors[-1], options.get("precision") == "tf32"
        ways = zip(
            (self.weight, self.up), map(self.call.named.get, ("addend", "up_addend")), strict=True
        )
        assert len(kept) == 1 + (self.op is tg.gated_linear)
        for sums, (weight, bias) in zip(kept.detach(), ways, strict=False):
            (verdict,) = reference.judge(Call.fused(self.x, weight.T, bias), [sums], tf32=tf32)
            assert verdict.right
