import pytest
import torch

from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def lowered(a, b, precision=None):
    return lower(Call((a, b), precision=precision).map(TensorSpec.of))


@pytest.mark.parametrize(
    ("a", "b", "batch", "m", "n"),
    [
        (meta(8, 128, 64), meta(64, 32), (), 1024, 32),
        (meta(2, 4, 1, 64), meta(32, 64).T, (), 8, 32),
        (meta(2, 3, 16, 64), meta(2, 3, 64, 32), (6,), 16, 32),
        (meta(4096, 256, 1, 64), meta(256, 64, 100), (256,), 4096, 100),
        (meta(16, 64), meta(5, 64, 1), (), 16, 5),
        (meta(16, 64), meta(5, 64, 32), (5,), 16, 32),
        (meta(128, 8, 64).transpose(0, 1), meta(64, 32), (8,), 128, 32),
        (meta(2, 16, 3, 64).transpose(1, 2), meta(2, 3, 64, 32), (2, 3), 16, 32),
        (meta(64), meta(64), (), 1, 1),
    ],
)
def test_batches_fold_where_the_strides_allow(a, b, batch, m, n):
    problem = lowered(a, b)
    assert (problem.batch, problem.m, problem.n, problem.k) == (batch, m, n, 64)


@pytest.mark.parametrize(
    ("a", "layout", "alignment", "vector"),
    [
        (meta(8, 64), "n", 16, 8),
        (meta(64, 8).T, "t", 16, 8),
        (meta(8, 68)[:, :64], "n", 8, 4),
        (meta(8, 65)[:, :64], "n", 2, 1),
        (meta(64, 8).T[:6], "t", 16, 2),
        (meta(8, 128)[:, ::2], "s", 2, 1),
        (meta(1, 64).expand(8, 64), "s", 16, 8),
        (meta(8, 65)[:1, :64], "n", 16, 8),
    ],
)
def test_layout_and_alignment(a, layout, alignment, vector):
    operand = lowered(a, meta(64, 8)).a
    assert (operand.layout, operand.alignment, operand.vector) == (layout, alignment, vector)


def test_a_broadcast_operand_is_counted_once():
    problem = lowered(meta(16, 64), meta(5, 64, 32))
    assert problem.bytes_moved == 2 * (16 * 64 + 5 * 64 * 32 + 5 * 16 * 32)
    assert problem.flops == 2 * 5 * 16 * 32 * 64


def test_precision_is_kept_for_float32_alone():
    single = meta(4, 4, dtype=torch.float32)
    assert lowered(single, single).precision == "fp32"
    assert lowered(single, single, precision="tf32").arithmetic == "tf32"
    assert lowered(meta(4, 4), meta(4, 4), precision="tf32").precision is None
