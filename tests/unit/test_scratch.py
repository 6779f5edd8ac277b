"""How much scratch a product takes, and the panels that keep it so."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.kernels.hopper.split_fp32 import panels_of
from triton_gemm.tuning import cost_model

MIB = 2**20
# Each is a shape and a batch.
CASES = [
    ("4095x4095x4095", 1),
    ("32768x32768x32768", 1),
    ("20001x30003x10007", 1),
    ("3000000x129x257", 1),
    ("2x5000000x257", 1),
    ("60000x60000x128", 1),
    ("130x130x1000000", 1),
    ("9x9x3000001", 1),
    ("1500x1500x257", 1),
    ("3000000x3x5", 1),
    ("2049x2049x2049", 100),
    ("3x3x257", 100000),
]


def most_scratch(product):
    """For each route that copies the operands, over its configs."""
    most = {}
    for route in kernels.routes(product, H100):
        if route.repacks or route.family.name == "planes":
            configs = {config.unordered: config for config in route.configs(H100)}.values()
            launches = (x for c in configs for x in kernels.launches(product, H100, c))
            most[route.family.name] = max(launch.scratch_bytes for launch in launches)
    return most


@pytest.mark.parametrize(
    ("dtype", "layout"), [("fp32", "nn"), ("fp32", "tt"), ("ieee", "nt"), ("tf32", "tn")]
)
def test_scratch_keeps_to_its_limit(dtype, layout):
    checked = 0
    for shape, batch in CASES:
        product = problem(shape, dtype=dtype, layout=layout, batch=str(batch))
        operand_bytes = 4 * batch * (product.m + product.n) * product.k
        limit = min(2.5 * operand_bytes + 64 * MIB, 512 * MIB)
        sizes = most_scratch(product)
        assert max(sizes.values(), default=0) <= limit, (shape, sizes)
        checked += bool(sizes)
    assert checked >= len(CASES) // 2


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ("16384x768x50257", {"dtype": "bf16", "layout": "nn"}),
        ("50257x768x16384", {"dtype": "bf16", "layout": "tn"}),
        ("32768x32768x32768", {"dtype": "e4m3", "layout": "nn"}),
        ("8192x8192x8192", {"dtype": "complex64"}),
        ("8192x8192x100001", {"dtype": "fp32", "op": "symmetric"}),
        ("1536x1408x524288", {"dtype": "fp32"}),
    ],
)
def test_large_products_take_a_fast_route_within_512_mib(shape, fields):
    product = problem(shape, **fields)
    config = cost_model.rank(product, H100)[0]
    assert config.kernel != "pointer"
    assert 0 < max(x.scratch_bytes for x in kernels.launches(product, H100, config)) <= 512 * MIB


def test_so_do_the_partial_sums_of_batch_invariant_mode():
    product = replace(problem("400000x512x16384"), split_length=2048)
    launches = kernels.launches(product, H100, cost_model.rank(product, H100)[0])
    assert len(launches) > 1
    assert max(x.scratch_bytes for x in launches) <= 512 * MIB


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((32768, 32768), (32768, 32768)),
        ((600, 1000003), (1000003, 700)),
        ((20001, 10007), (10007, 30003)),
        ((3000000, 257), (257, 129)),
        ((7, 9000, 9000), (7, 9000, 9000)),
        ((3, 1, 20000, 20000), (1, 2, 20000, 1000)),
    ],
)
def test_panels_cover_the_product_once(a_shape, b_shape):
    shape = (*torch.broadcast_shapes(a_shape[:-2], b_shape[:-2]), a_shape[-2], b_shape[-1])
    a, b, out = (TensorSpec.contiguous(x, torch.float32) for x in (a_shape, b_shape, shape))
    whole = lower(Call((a, b), out, precision="fp32"))
    sides, boxes = (*whole.batch, whole.m, whole.n, whole.k), []
    for part in panels_of(whole):
        a_offset, b_offset, out_offset = (x.offset for x in part.operands)
        steps = zip(whole.out.strides, sides, strict=False)
        *matrix, row, col = corner = [out_offset // 4 // x % n for x, n in steps]
        corner.append(run := a_offset // 4 % whole.k)
        for offset, x, at in ((a_offset, whole.a, (row, run)), (b_offset, whole.b, (run, col))):
            assert offset == 4 * torch.tensor([*matrix, *at]) @ torch.tensor(x.strides)
        assert [x.strides for x in part.operands] == [x.strides for x in whole.operands]
        assert len(part.inputs) == (run > 0)  # the sums so far
        extents = zip(corner, (*part.batch, part.m, part.n, part.k), strict=True)
        boxes.append(tuple((first, first + size) for first, size in extents))

    # The boxes are a grid, whose cuts run from end to end of each side.
    cuts = [sorted(set(spans)) for spans in zip(*boxes, strict=True)]
    assert len(boxes) > 1
    assert sorted(boxes) == list(itertools.product(*cuts))
    for spans, side in zip(cuts, sides, strict=True):
        starts, ends = zip(*spans, strict=True)
        assert (*starts, side) == (0, *ends)


@pytest.mark.parametrize(
    ("shape", "panels"),
    [("12608x768x3072", 2), ("1024x4096x8192", 2), ("12608x768x768", 1), ("4096x4096x4096", 1)],
)
def test_a_layers_long_operand_is_split_half_at_a_time(shape, panels):
    whole = problem(shape, dtype="fp32")
    assert len(panels_of(whole)) == panels


@pytest.mark.parametrize("shape", ["8x8x128", "4096x4096x64"])
def test_planes_are_refused_where_sums_are_short(shape):
    assert kernels.FAMILIES["planes"].refusal(problem(shape, dtype="fp32"), H100)


def test_an_unfolded_operand_gets_scratch_for_the_memory_that_it_has():
    a = TensorSpec((200_000, 1024), (1, 1), torch.float32)
    b, out = (TensorSpec.contiguous((rows, 128), torch.float32) for rows in (1024, 200_000))
    limit = 2.5 * 4 * (a.span + b.span) + 64 * MIB
    assert most_scratch(lower(Call((a, b), out, precision="fp32")))["planes"] <= limit
