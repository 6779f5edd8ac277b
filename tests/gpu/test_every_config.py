"""Every legal config against float64, on ragged sizes in NaN-filled memory."""

import pytest
import torch

import triton_gemm as tg
from tests.support import among_nans, assert_only_wrote, assert_right, nans, normal, tiles_unmoved
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.workloads.case import LAYOUTS

PARTS = 3  # so that parallel workers share the compiling
DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "ieee": torch.float32,
    "tf32": torch.float32,
    "fp64": torch.float64,
}


def check_every_config(part, a, b, out, **options):
    legal = tg.configs(tg.matmul, a, b, out=out, **options)
    binaries = sorted({config.binary for config in legal})[part::PARTS]
    assert legal
    if not binaries:
        pytest.skip("the other parts hold every config")
    for config in (c for c in legal if c.binary in binaries):
        print(config)
        result = tg.matmul(a, b, out=out.fill_(torch.nan), config=config, **options).clone()
        assert_right(result, a, b, tf32=options.get("precision") == "tf32")
        assert_only_wrote(out)
        assert torch.equal(tg.matmul(a, b, out=out, config=config, **options), result)
        with tiles_unmoved():
            assert torch.equal(tg.matmul(a, b, out=out, config=config, **options), result)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DTYPES)
def test_aligned(name, layout, part):
    # More tiles than SMs at every tile size, and more K steps than stages.
    m, n, k, dtype = 2312, 2120, 1352, DTYPES[name]
    a = among_nans(normal(m, k, dtype=dtype), layout[0])
    b = among_nans(normal(k, n, dtype=dtype), layout[1])
    precision = name if name in PRECISIONS else None
    check_every_config(part, a, b, among_nans(nans(m, n, dtype=dtype)), precision=precision)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("name", ["bf16", "fp32", "ieee", "tf32", "fp64"])
def test_unaligned(name, part):
    m, n, k, dtype = 301, 267, 523, DTYPES[name]
    a = among_nans(normal(m, k, dtype=dtype), "t", pad=3, offset=1)
    b = among_nans(normal(k, n, dtype=dtype), "n", pad=1)
    out = among_nans(nans(m, n, dtype=dtype), pad=1, offset=1)
    check_every_config(part, a, b, out, precision=name if name in PRECISIONS else None)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_few_tiles_and_a_long_k(dtype, part):
    a = among_nans(normal(200, 9000, dtype=dtype))
    b = among_nans(normal(9000, 264, dtype=dtype), "t")
    check_every_config(part, a, b, among_nans(nans(200, 264, dtype=dtype)))


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    ("name", "out_name", "out_layout"),
    [("fp16", "fp32", "n"), ("fp16", "fp16", "t"), ("fp64", "fp64", "t")],
)
def test_batches_of_one_k_step(name, out_name, out_layout, part):
    dtype, out_dtype, k = DTYPES[name], DTYPES[out_name], 48 // DTYPES[name].itemsize
    a = among_nans(normal(70, 264, k, dtype=dtype))
    b = among_nans(normal(70, k, 280, dtype=dtype), "t")
    out = among_nans(nans(70, 264, 280, dtype=out_dtype), out_layout)
    check_every_config(part, a, b, out, out_dtype=out_dtype)
