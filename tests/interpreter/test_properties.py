"""Seeded random shapes, strides, alignments, broadcasts and configs, each checked exactly."""

import math
import random

import pytest
import torch

import triton_gemm as tg
from tests.quantised import assert_grouped, offsets_of
from tests.support import FLOATS, among_nans, assert_exact, assert_only_wrote, integers, nans


def scattered(values, rng):
    """`values` in NaN-filled memory, with dimensions in any order, gaps and an offset."""
    order = rng.sample(range(values.dim()), values.dim())
    strides, stride = [0] * values.dim(), rng.choice([1, 1, 1, 2])
    for dim in order:
        strides[dim] = stride
        stride *= max(values.shape[dim], 1)
        stride += rng.choice([0, 0, 1, -stride % 8])
    offset = rng.choice([0, 0, 1, 4, 8])
    memory = nans(offset + stride + 8, dtype=values.dtype)
    return memory.as_strided(values.shape, strides, offset).copy_(values)


def some_config(rng, a, b, **options):
    """Any legal one that needs few enough steps for the interpreter."""
    work = math.prod(options["out"].shape) * a.shape[-1]
    legal = tg.configs(tg.matmul, a, b, **options)
    return rng.choice([c for c in legal if work < 64 * c.block_m * c.block_n * c.block_k])


@pytest.mark.parametrize("seed", range(80))
def test_any_shapes_and_strides(seed):
    rng = random.Random(seed)
    dtype = rng.choice(FLOATS)
    m, n, k = (rng.choice([0, 1, 1, 1, 1, 2, 8, 16, 17, rng.randrange(50)]) for _ in range(3))
    batch = [rng.choice([1, 1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))]

    def operand(*matrix):
        if rng.random() < 0.1:
            return scattered(integers(k, dtype=dtype, seed=seed), rng)
        shape = [*(rng.choice([1, size, size]) for size in batch[rng.randrange(2) :]), *matrix]
        stored = [1 if rng.random() < 0.1 else size for size in shape]
        return scattered(integers(*stored, dtype=dtype, seed=rng.randrange(99)), rng).expand(shape)

    a, b = operand(m, k), operand(k, n)
    assert_exact(tg.matmul(a, b), a, b)
    out = scattered(nans(*(a.double() @ b.double()).shape, dtype=dtype), rng)
    assert_exact(tg.matmul(a, b, out=out, config=some_config(rng, a, b, out=out)), a, b)
    assert_only_wrote(out)


@pytest.mark.parametrize("seed", range(30))
def test_any_problem_that_tma_takes(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    out_dtype = rng.choice([dtype, dtype, torch.float32])
    m, n, k = rng.randint(2, 300), 8 * rng.randint(1, 40), rng.randint(2, 200)
    batch = rng.choice([(), (), (1,), (2,)])
    m = 1 if rng.random() < 0.25 and batch != (2,) else m
    a_layout = "n" if m == 1 else rng.choice("nt")  # a lone row with gaps is not TMA's
    a = among_nans(integers(*rng.choice([(), batch]), m, k, dtype=dtype), a_layout)
    b = among_nans(integers(*batch, k, n, dtype=dtype), rng.choice("nt"))
    options = {"out": among_nans(nans(*batch, m, n, dtype=out_dtype)), "out_dtype": out_dtype}
    legal = [c for c in tg.configs(tg.matmul, a, b, **options) if c.kernel == "tma"]
    if not legal and a.is_cuda and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("TMA needs Hopper")
    assert_exact(tg.matmul(a, b, config=rng.choice(legal), **options), a, b)
    assert_only_wrote(options["out"])


@pytest.mark.parametrize("seed", range(24))
def test_any_groups(seed):
    rng = random.Random(seed)
    groups, m, n, k = (rng.choice([1, 1, 1, 2, 8, 16, 17]) for _ in range(4))
    a, b = (scattered(integers(*shape), rng) for shape in [(m, k), (groups, k, n)])
    offsets = offsets_of([rng.choice([0, 1, 1, rng.randint(0, m)]) for _ in range(groups)])
    assert_grouped(a, b, offsets, config=rng.choice(tg.configs(tg.grouped_mm, a, b, offsets)))
