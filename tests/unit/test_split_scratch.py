"""How much scratch a float32 product takes, and the panels that keep it so."""

import itertools

import pytest
import torch

from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.kernels.hopper.split_fp32 import _scratch_bytes
from triton_gemm.kernels.hopper.split_fp32.panels import panel_sides, panels_of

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
        limit = min(2.5 * operand_bytes + 64 * MIB, 2048 * MIB)
        sizes = most_scratch(product)
        assert max(sizes.values(), default=0) <= limit, (shape, sizes)
        checked += bool(sizes)
    assert checked >= len(CASES) // 2


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((32768, 32768), (32768, 32768)),
        ((20001, 10007), (10007, 30003)),
        ((3000000, 257), (257, 129)),
        ((7, 9000, 9000), (7, 9000, 9000)),
        ((3, 1, 20000, 20000), (1, 2, 20000, 1000)),
    ],
)
def test_panels_cover_the_output_once(a_shape, b_shape):
    shape = (*torch.broadcast_shapes(a_shape[:-2], b_shape[:-2]), a_shape[-2], b_shape[-1])
    a, b, out = (TensorSpec.contiguous(x, torch.float32) for x in (a_shape, b_shape, shape))
    whole = lower(Call((a, b), out, precision="fp32"))
    sides, boxes = (*whole.batch, whole.m, whole.n), []
    for part in panels_of(whole, panel_sides(whole, _scratch_bytes)):
        a_offset, b_offset, out_offset = (x.offset for x in part.operands)
        corner = [out_offset // 4 // x % n for x, n in zip(whole.out.strides, sides, strict=True)]
        *matrix, row, col = corner
        for offset, x, index in ((a_offset, whole.a, (row, 0)), (b_offset, whole.b, (0, col))):
            assert offset == 4 * torch.tensor([*matrix, *index]) @ torch.tensor(x.strides)
        assert [x.strides for x in part.operands] == [x.strides for x in whole.operands]
        assert part.k == whole.k
        extents = zip(corner, (*part.batch, part.m, part.n), strict=True)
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
    [("12608x768x3072", 2), ("1024x4096x8192", 2), ("12608x768x768", 1), ("8192x8192x8192", 1)],
)
def test_a_layers_long_operand_is_split_half_at_a_time(shape, panels):
    whole = problem(shape, dtype="fp32")
    assert len(panels_of(whole, panel_sides(whole, _scratch_bytes))) == panels


@pytest.mark.parametrize("shape", ["1536x1408x524288", "8x8x128", "4096x4096x64"])
def test_planes_are_refused_where_panels_would_be_small_or_sums_short(shape):
    assert kernels.FAMILIES["planes"].refusal(problem(shape, dtype="fp32"), H100)


def test_an_unfolded_operand_gets_scratch_for_the_memory_that_it_has():
    a = TensorSpec((200_000, 1024), (1, 1), torch.float32)
    b, out = (TensorSpec.contiguous((rows, 128), torch.float32) for rows in (1024, 200_000))
    limit = 2.5 * 4 * (a.span + b.span) + 64 * MIB
    assert most_scratch(lower(Call((a, b), out, precision="fp32")))["planes"] <= limit
