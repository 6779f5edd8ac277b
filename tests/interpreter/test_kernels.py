"""Each family, forced, on awkward sizes, strides and values."""

import itertools
import math

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    DEVICE,
    FLOATS,
    TILED,
    among_nans,
    assert_exact,
    assert_only_wrote,
    assert_right,
    config_of,
    configs_of,
    each_family,
    forced,
    integers,
    nans,
    normal,
)
from triton_gemm import runtime
from triton_gemm.kernels.portable import pointer

FP16X3 = [torch.float16, torch.bfloat16]
# Between them, the two that are repeated have each operand in each layout.
LAYOUTS_OF_THREE = [
    pytest.param(layouts, marks=[pytest.mark.each_triton] * (layouts in ("ntn", "tnt")))
    for layouts in map("".join, itertools.product("nt", repeat=3))
]


@each_family
@pytest.mark.parametrize("layouts", LAYOUTS_OF_THREE)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["matrix", "batch"])
def test_every_layout_with_ragged_edges(family, layouts, batch):
    a = among_nans(integers(*batch, 136, 75), layouts[0])
    b = among_nans(integers(*batch, 75, 72), layouts[1])
    out = among_nans(nans(*batch, 136, 72), layouts[2])
    assert forced(family, a, b, out=out) is out
    assert_exact(out, a, b)
    assert_only_wrote(out)


@pytest.mark.each_triton
@pytest.mark.parametrize(
    ("family", "dtype"),
    [(name, dtype) for name in TILED for dtype in (FLOATS if "pointer" in name else FP16X3)],
    ids=str,
)
def test_rounding_meets_the_error_rule(family, dtype):
    a, b = normal(40, 200, dtype=dtype), normal(200, 56, dtype=dtype)
    assert_right(forced(family, a, b), a, b)


@each_family
@pytest.mark.parametrize("dtype", FP16X3, ids=str)
def test_float32_output_keeps_the_sums_unrounded(family, dtype):
    a, b = normal(70, 96, dtype=dtype), normal(96, 136, dtype=dtype)
    result = forced(family, a, b, out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_right(result, a, b)


@pytest.mark.each_triton
@each_family
def test_bf16_rounds_to_nearest_even(family):
    a = torch.tensor([[256.0, 1], [256, 3], [256, 1.5], [-256, -3]]).to(DEVICE, torch.bfloat16)
    b = torch.ones(2, 8, dtype=torch.bfloat16, device=DEVICE)
    assert forced(family, among_nans(a), b)[:, 0].tolist() == [256, 260, 258, -260]


@pytest.mark.each_triton
@each_family
def test_the_tail_of_k_reads_nothing_past_it(family):
    a = among_nans(torch.ones(32, 34, dtype=torch.float16, device=DEVICE))
    b = among_nans(torch.ones(34, 32, dtype=torch.float16, device=DEVICE))
    assert (forced(family, a, b) == 34).all()


@each_family
def test_partial_sums_are_float32(family):
    a = torch.ones(16, 8192, dtype=torch.bfloat16, device=DEVICE)
    b = torch.ones(8192, 16, dtype=torch.bfloat16, device=DEVICE)
    b[4096:] = -1
    b[0] = 2
    assert (forced(family, a, b) == 1).all()


@each_family
@pytest.mark.parametrize("dtype", FP16X3, ids=str)
def test_infinities_and_nans_stay_in_their_rows(family, dtype):
    a, b = integers(24, 40, dtype=dtype), integers(40, 24, dtype=dtype)
    a[3, 39], a[7, 0] = math.inf, math.nan
    expected = (a.double()[:, :, None] * b.double()).sum(1).to(dtype)
    torch.testing.assert_close(forced(family, a, b), expected, rtol=0, atol=0, equal_nan=True)


@each_family
@pytest.mark.parametrize("waves", [1, 2])
@pytest.mark.parametrize("spare", [-1, 0, 1])
def test_tile_counts_around_the_number_of_sms(family, waves, spare):
    b = integers(72, 16)
    config = max(configs_of(family, integers(8, 72), b), key=lambda config: config.block_m)
    a = integers(config.block_m * (waves * runtime.device_for(b.device).sm_count + spare), 72)
    assert_exact(tg.mm(a, b, out=nans(len(a), 16), config=config), a, b)


@each_family
def test_every_tile_order_covers_a_last_band_that_is_short(family):
    a, b = integers(64 * 19 - 8, 16), integers(16, 136)
    if not (configs := [c for c in configs_of(family, a, b) if c.option("group") == 4]):
        pytest.skip("this family has one order")
    nearest = min(configs, key=lambda c: abs(c.block_m - 64) + abs(c.block_n - 64))
    orders = [c for c in configs_of(family, a, b) if c.unordered == nearest.unordered]
    assert len({c.option("group") for c in orders}) > 1
    for config in orders:
        assert_exact(tg.mm(a, b, out=nans(len(a), 136), config=config), a, b)


@pytest.mark.each_triton
@each_family
@pytest.mark.parametrize("shared", ["a", "b"])
def test_a_batch_made_by_expand(family, shared):
    a, b = among_nans(integers(3, 24, 40)), among_nans(integers(3, 40, 16))
    a, b = (a[0].expand_as(a), b) if shared == "a" else (a, b[0].expand_as(b))
    assert_exact(forced(family, a, b), a, b)


@each_family
def test_heads_that_interleave_in_memory(family):
    q, k = integers(24, 3, 16).transpose(0, 1), integers(40, 3, 16).permute(1, 2, 0)
    assert_exact(forced(family, q, k), q, k)


@each_family
@pytest.mark.parametrize(("m", "n"), [(1, 24), (24, 1), (1, 8)])
def test_a_single_row_or_column(family, m, n):
    a, b = among_nans(integers(m, 35)), among_nans(integers(35, n), "t")
    assert_exact(forced(family, a, b), a, b)


@pytest.mark.parametrize(
    "view",
    [
        lambda: integers(97, 65)[:, :64],
        lambda: integers(64, 128).T[:97],
        lambda: integers(97 * 64 + 1)[1:].view(97, 64),
        lambda: integers(97, 128)[:, ::2],
        lambda: integers(1, 64).expand(97, 64),
        lambda: integers(97, 1).expand(97, 64),
        lambda: integers(1, 1).expand(97, 64),
        lambda: integers(8 * 96 + 64).unfold(0, 64, 8),
        lambda: integers(97 + 63).unfold(0, 64, 1),
    ],
    ids=[
        "odd pitch",
        "padded columns",
        "base off by one",
        "every other column",
        "one row",
        "one column",
        "one element",
        "overlapping rows",
        "both strides 1",
    ],
)
def test_real_tensors_after_an_aligned_call(view):
    a, b = view(), integers(64, 40)
    aligned = a.clone(memory_format=torch.contiguous_format)
    assert_exact(tg.mm(aligned, b), a, b)
    assert_exact(tg.mm(a, b), a, b)
    assert_exact(tg.mm(b.T, a.T), b.T, a.T)


@each_family
@pytest.mark.parametrize("far", ["a rows", "b rows", "out rows", "a batch", "out batch"])
def test_offsets_past_32_bits(family, far):
    def spread(values):  # untouched pages cost no memory on a CPU
        strides = (2**30, *values.stride()[1:])
        return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=DEVICE)

    name, along = far.split()
    batch = (3,) if along == "batch" else ()
    k = 3 if name == "b" else 64
    tensors = {
        "a": among_nans(integers(*batch, 3, k)),
        "b": integers(*batch, k, 16),
        "out": nans(*batch, 3, 16),
    }
    tensors[name] = spread(tensors[name]).copy_(tensors[name])
    assert_exact(forced(family, **tensors), tensors["a"], tensors["b"])


def test_more_tiles_than_one_grid_holds(monkeypatch):
    monkeypatch.setattr(pointer, "MAX_COUNT", 4)
    a, b = integers(11, 5, 7), integers(11, 7, 3)
    assert_exact(tg.bmm(a, b, out=nans(11, 5, 3), config=config_of("pointer", a, b)), a, b)
