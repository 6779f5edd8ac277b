"""The products that may come next are those that real tensors of other sizes lower to."""

import pytest
import torch

from tests.support import problem
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.precompile import lengths
from triton_gemm.workloads import variants
from triton_gemm.workloads.case import Case

BATCH = {"batch": "4"}


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ("{0}x96x80", {"op": "linear+bias+residual"}),
        ("{0}x96x80", {"op": "gated+bias+silu"}),
        ("{0}x1x80", {}),
        ("96x80x{0}", {"layout": "tn"}),
        ("{0}x{0}x64", BATCH),
        ("{0}x64x{0}", BATCH | {"layout": "nn"}),
        ("64x{0}x{0}", BATCH | {"layout": "tn"}),
        ("1x{0}x64", BATCH),
        ("{0}x96x80", BATCH | {"op": "grouped"}),
    ],
)
def test_it_reaches_other_lengths(shape, fields):
    """The first length equals the head's size, which leaves several sides that may vary."""
    first = problem(shape.format(64), **fields)
    reached = {(x.m, x.n, x.k, x.kind) for x in lengths.at_every_length(first)}
    for length in (7, 31, 96, 1024, 4096):
        other = problem(shape.format(length), **fields)
        assert (other.m, other.n, other.k, other.kind) in reached


def test_a_family_has_one_batch_and_any_length():
    def family(shape, batch):
        return lengths.family_of(problem(shape, batch=batch))

    assert family("512x512x64", "4") == family("1024x1024x64", "4") != family("512x512x64", "8")


@pytest.mark.parametrize(
    ("fields", "by_torch", "expected"),
    [
        ({}, True, ["32x80x96 bf16 nn", "96x80x32 bf16 tn"]),
        ({"layout": "nn"}, True, ["32x80x96 bf16 nt", "80x96x32 bf16 tn"]),
        (BATCH, True, ["32x80x96 bf16 nn batch=4", "80x96x32 bf16 tn batch=4"]),
        (
            {"op": "gated+silu"},
            False,
            ["32x80x96 bf16 nn", "96x80x32 bf16 tn", "32x80x96 bf16 nn addend"],
        ),
        (
            BATCH | {"op": "grouped", "layout": "nn"},
            False,
            ["32x80x96 bf16 nt batch=4 grouped", "80x96x32 bf16 tn batch=4 grouped+k"],
        ),
    ],
)
def test_the_gradients_products(fields, by_torch, expected):
    found = lengths.backward(problem("32x96x80", **fields), True, True, by_torch=by_torch)
    assert list(map(str, found)) == expected


def test_a_variant_keeps_an_unusual_dtype():
    def spec(*shape, dtype=torch.bfloat16):
        return TensorSpec.contiguous(shape, dtype)

    fp8, scale = spec(32, 32, dtype=torch.float8_e4m3fn), spec(dtype=torch.float32)
    wide = spec(32, 32, dtype=torch.float32)
    for call, words in [
        (Call.fused(spec(32, 32), spec(32, 32), spec(32), wide), "bias+residual+fp32"),
        (Call.scaled(fp8, fp8.t(), scale, scale, spec(32), out_dtype=torch.float32), "bias+bf16"),
    ]:
        assert variants.of(lowered := lower(call)) == words
        assert variants.problem_of(Case.of(lowered).call(), words) == lowered
