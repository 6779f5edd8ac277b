"""Quantised weights whose values are known without the package's own unpacking."""

import torch

import triton_gemm as tg
from tests.support import DEVICE

# A format, and its group size.
SCHEMES = [("int4", 32), ("int4", 64), ("int4", 128), ("int4", None), ("int8", None), ("fp8", None)]
SCHEME_IDS = [f"{format}-{group_size}" for format, group_size in SCHEMES]


def known(n, k, format="int4", group_size=None, *, dtype=torch.bfloat16, exact=True, seed=0):
    """A quantised weight, and the same as a dense one.

    If `exact`, the weights are small multiples of a half, so their sums with integers are exact.
    Otherwise every code appears, and the scales have all their bits.
    """
    generator = torch.Generator().manual_seed(seed + n * k)
    groups = n, -(-k // group_size) if group_size else 1

    def integers(low, high, shape):
        return torch.randint(low, high, shape, generator=generator)

    zeros = None
    if format == "int4":
        codes, zeros = integers(0, 16, (n, k)).byte(), integers(0, 17, groups).byte()
    elif exact:
        codes = integers(-8, 9, (n, k)).to(torch.int8 if format == "int8" else torch.float8_e4m3fn)
    elif format == "int8":
        codes = integers(-128, 128, (n, k)).char()
    else:
        codes = (integers(0, 127, (n, k)) + 128 * integers(0, 2, (n, k))).byte()
        codes = codes.view(torch.float8_e4m3fn)
    scales = (
        2.0 ** integers(-1, 2, groups) if exact else torch.rand(groups, generator=generator) / 50
    )
    scales = scales.to(dtype)

    def for_each_weight(x):
        return x.double().repeat_interleave(group_size or k, 1)[:, :k]

    values = codes.double() - (0 if zeros is None else for_each_weight(zeros))
    weight = tg.QuantizedTensor.from_codes(codes, scales, zeros, group_size=group_size)
    return weight.to(DEVICE), (values * for_each_weight(scales)).to(DEVICE, dtype)


def one_of_each_design(op, *args, kernel=None, **kwargs):
    found = tg.configs(op, *args, **kwargs)
    return list({c.unordered: c for c in found if kernel in (None, c.kernel)}.values())


def one_of_each_binary(op, *args, **kwargs):
    """And with the cluster kernel's, one that splits K."""
    found = one_of_each_design(op, *args, **kwargs)[::-1]
    return list({(c.binary, c.option("cluster_k") > 0): c for c in found}.values())


def assert_equal(result, expected, message=None):
    expected = expected.to(result.dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, msg=lambda x: f"{message}: {x}")
