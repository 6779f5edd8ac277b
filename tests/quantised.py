"""Operands for `scaled_mm` and `grouped_mm`, and their products in float64."""

import itertools

import torch

import triton_gemm as tg
from tests.support import DEVICE, among_nans, integers, normal
from triton_gemm.core import reference
from triton_gemm.core.call import Call

E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
FORMS = ["tensor", "row", "block"]


def as_bytes(values, dtype, layout="n", *, pad=16, offset=0):
    """Like `among_nans`. All around lie bytes that are NaN in FP8, and 127 in int8."""
    codes = among_nans(values.to(dtype).view(INT8).half(), layout, pad=pad, offset=offset)
    memory = codes.new_empty(0).set_(codes.untyped_storage()).nan_to_num(127).to(INT8)
    return memory.as_strided(codes.shape, codes.stride(), codes.storage_offset()).view(dtype)


def scales_for(form, m, n, k):
    """Powers of two, so that small integers stay exact."""
    depth, width = -(-k // 128), -(-n // 128)
    shapes = {
        "tensor": [(), (1,)],
        "row": [(m, 1), (1, n)],
        "rows only": [(m, 1), ()],
        "columns only": [(1, 1), (1, n)],
        "block": [(m, depth), (depth, width)],
    }[form]
    found = [2.0 ** integers(*shape, seed=i).float().clamp(-1, 1) for i, shape in enumerate(shapes)]
    return [among_nans(x, "t", pad=1) if x.dim() == 2 else x / 2 for x in found]


class Scaled:
    """A call of `scaled_mm`. With `exact`, its sums are small integers."""

    def __init__(self, form, m, n, k, dtypes=(E4M3, E4M3), layout="nt", exact=True, **placing):
        def operand(*shape, side):
            drawn = integers(*shape, seed=side) if exact else 30 * normal(*shape, seed=side)
            return as_bytes(drawn.clamp(-127, 127), dtypes[side], layout[side], **placing)

        self.a, self.b = operand(m, k, side=0), operand(k, n, side=1)
        self.scales = scales_for(form, m, n, k)
        self.options = {"out_dtype": torch.float32}

    def having(self, **options):
        self.options |= options
        return self

    def __call__(self, **options):
        return tg.scaled_mm(self.a, self.b, *self.scales, **self.options, **options)

    def configs(self):
        return tg.configs(tg.scaled_mm, self.a, self.b, *self.scales, **self.options)

    def expected(self):
        k, n = self.b.shape
        of_a, of_b = (x.double().reshape(1, 1) if x.dim() < 2 else x.double() for x in self.scales)
        depths, cols = (torch.arange(size, device=DEVICE) // 128 for size in (k, n))
        of_a = of_a if of_a.shape[1] == 1 else of_a[:, depths]
        of_b = of_b if of_b.shape[0] == 1 else of_b[depths]
        of_b = of_b if of_b.shape[1] in (1, n) else of_b[:, cols]
        product = (self.a.double() * of_a) @ (self.b.double() * of_b)
        bias = self.options.get("bias")
        return (product if bias is None else product + bias).to(self.options["out_dtype"])

    def assert_exact(self, **options):
        torch.testing.assert_close(self(**options), self.expected(), rtol=0, atol=0)

    def assert_right(self, result):
        fast = self.options.get("fast_accum", False)
        call = Call.scaled(self.a, self.b, *self.scales, self.options.get("bias"), fast_accum=fast)
        (verdict,) = reference.judge(call, [result])
        assert verdict.right, f"the error in norm is {verdict.error}"


def offsets_of(sizes, dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(sizes)], dtype=dtype, device=DEVICE)


def eager_grouped(a, b, offsets):
    """Row by row, and differentiable."""
    rows = torch.arange(len(a), device=a.device)
    result, taken = a.new_zeros(len(a), b.shape[2]), torch.zeros_like(rows, dtype=torch.bool)
    for end, matrix in zip(offsets.tolist(), b, strict=True):
        mine = rows[(rows < end) & ~taken]
        result = result.index_copy(0, mine, a[mine] @ matrix)
        taken[mine] = True
    return result


def assert_grouped(a, b, offsets, *, gradients=True, **options):
    """For small integers: the result and both gradients, exactly."""

    def outcome(function, *operands, **options):
        operands = [x.detach().requires_grad_(gradients) for x in operands]
        result = function(*operands, offsets, **options)
        if not (gradients and result.requires_grad):
            return [result]
        weights = integers(*result.shape, dtype=result.dtype, seed=7)
        return [result, *torch.autograd.grad(result, operands, weights)]

    ours = outcome(tg.grouped_mm, a, b, **options)
    for found, exact in zip(ours, outcome(eager_grouped, a.double(), b.double()), strict=False):
        torch.testing.assert_close(found, exact.to(a.dtype), rtol=0, atol=0)
