"""torch's rules for shapes and `out=`, and the errors."""

import pytest
import torch

import triton_gemm as tg
from tests.support import DEVICE, SMALL_CONFIG, assert_exact, config_of, integers, nans


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (7, 5)),
        ((5, 7), (7,)),
        ((7,), (2, 3, 7, 5)),
        ((2, 3, 5, 7), (7,)),
        ((2, 3, 5, 7), (7, 4)),
        ((5, 7), (2, 7, 4)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((2, 1, 2, 1, 5, 7), (3, 1, 2, 7, 4)),
        ((4, 3, 1, 7), (3, 7, 7)),
        ((1, 1), (1, 1)),
        ((0, 7), (7, 5)),
        ((5, 7), (7, 0)),
        ((5, 0), (0, 8)),
        ((0,), (0,)),
        ((0, 5, 7), (0, 7, 4)),
        ((0, 5, 7), (7, 4)),
        ((2, 5, 0), (1, 0, 4)),
        ((2, 0, 5, 7), (2, 1, 7, 4)),
    ],
    ids=str,
)
def test_shapes_follow_torch(a_shape, b_shape):
    a, b = integers(*a_shape), integers(*b_shape, seed=1)
    result = tg.matmul(a, b)
    assert_exact(result, a, b)
    assert result.is_contiguous()
    assert_exact(tg.matmul(a, b, out=nans(*result.shape)), a, b)


def test_mm_and_bmm():
    a, b = integers(3, 5, 7), integers(3, 7, 4)
    assert_exact(tg.bmm(a, b), a, b)
    assert_exact(tg.mm(a[1], b[1]), a[1], b[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("before", [0, 100])
def test_an_empty_out_is_resized(before):
    a, b, out = integers(5, 7), integers(7, 4), nans(before).resize_(0)
    assert tg.mm(a, b, out=out) is out
    assert_exact(out, a, b)


def test_a_misshapen_out_is_resized_with_a_warning():
    a, b, out = integers(5, 7), integers(7, 4), nans(2, 2)
    with pytest.warns(UserWarning, match=r"\(2, 2\) and is resized to \(5, 4\)"):
        tg.mm(a, b, out=out)
    assert_exact(out, a, b)


@pytest.mark.parametrize("target", [0, 1])
def test_out_may_be_an_operand(target):
    operands = [integers(40, 40), integers(40, 40, seed=1)]
    before = [operand.clone() for operand in operands]
    tg.mm(*operands, out=nans(40, 40), config=SMALL_CONFIG)  # the same plan, with no overlap
    assert tg.mm(*operands, out=operands[target], config=SMALL_CONFIG) is operands[target]
    assert_exact(operands[target], *before)


def test_out_may_overlap_the_end_of_an_operand():
    memory, b = integers(79, 40), integers(40, 40)
    a = memory[:40].clone()
    assert_exact(tg.mm(memory[:40], b, out=memory[39:], config=SMALL_CONFIG), a, b)


def test_autograd_notices_a_write_to_out():
    a, saved = integers(8, 8), integers(8, 8, seed=1)
    loss = (integers(8, 8).requires_grad_() * saved).sum()
    tg.mm(a, a, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_config_and_its_string_are_the_same():
    a, b = integers(24, 16), integers(16, 24)
    config = tg.configs(tg.mm, a, b)[-1]
    assert_exact(tg.mm(a, b, config=str(config)), a, b)
    explanation = tg.explain(tg.mm, a, b, config=str(config))
    assert (explanation.config, explanation.source) == (config, "config")


def test_a_pinned_config_takes_empty_operands():
    a, b = integers(24, 16), integers(16, 24)
    config = config_of("tma", a, b)
    assert_exact(tg.mm(a[:0], b, config=config), a[:0], b)
    assert_exact(tg.mm(a[:, :0], b[:0], config=config), a[:, :0], b[:0])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("unknown-64x64x64-warps4-stages3", "no kernel 'unknown'"),
        ("pointer-8x8x8-warps4-stages3", "not one of the pointer kernel's"),
    ],
)
def test_a_config_that_this_release_lacks_warns_and_gives_way(config, cause):
    a, b = integers(24, 16), integers(16, 24)
    with pytest.warns(UserWarning, match=cause):
        assert_exact(tg.mm(a, b, config=config), a, b)


BAD_CALLS = {
    r"\(4, 6\) and \(5, 3\).*inner sizes 6 and 5": lambda a, b: (tg.mm, a, b[:5], {}),
    r"both must have 2 dimensions": lambda a, b: (tg.mm, a[None], b, {}),
    r"both must have 3 dimensions": lambda a, b: (tg.bmm, a, b, {}),
    r"batch sizes 2 and 1 differ": lambda a, b: (tg.bmm, a.expand(2, 4, 6), b[None], {}),
    r"2 and 3 do not broadcast": lambda a, b: (tg.matmul, a.expand(2, 4, 6), b.expand(3, 6, 3), {}),
    r"at least one dimension": lambda a, b: (tg.matmul, a[0, 0], b, {}),
    r"torch.float16 and torch.float32": lambda a, b: (tg.mm, a, b.float(), {}),
    rf"{DEVICE}.* and meta": lambda a, b: (tg.mm, a, b.to("meta"), {}),
    r"but out is torch.float16": lambda a, b: (tg.mm, a.float(), b.float(), {}),
    r"out_dtype.*got torch.bfloat16": lambda a, b: (tg.mm, a, b, {"out_dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_mismatch_names_its_values_and_writes_nothing(message):
    a, b, out = integers(4, 6), integers(6, 3), nans(4, 3)
    tg.mm(a, b, out=out.clone())  # a warm plan must not hide the error
    op, a, b, options = BAD_CALLS[message](a, b)
    with pytest.raises(RuntimeError, match=message):
        op(a, b, out=out, **options)
    with pytest.raises(RuntimeError, match=message):
        tg.explain(op, a, b, out=out, **options)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "high"}, ValueError, "'fp32', 'ieee', 'tf32'.*'high'"),
        ({"config": "fast"}, ValueError, "'fast' is not a config"),
        ({"config": {"block_m": 64}}, TypeError, "block_m"),
        ({"config": "gluon-1x1x1-warps3-stages9"}, ValueError, "the gluon kernel"),
        ({"config": "tma-128x256x64-warps8-stages4-group8"}, ValueError, "the tma kernel needs"),
    ],
)
@pytest.mark.parametrize("out_shape", [(4, 3), (2,)])
def test_a_bad_option_names_its_value_and_leaves_out_alone(options, error, message, out_shape):
    out = nans(*out_shape)
    with pytest.raises(error, match=message):
        tg.mm(integers(4, 6), integers(6, 3), out=out, **options)
    assert out.shape == out_shape
    assert out.isnan().all()


def test_tma_names_the_strides_that_it_refuses():
    a, b = integers(32, 64), integers(64, 32)
    with pytest.raises(ValueError, match=r"a has strides \(65, 1\)"):
        tg.mm(integers(32, 65)[:, :64], b, config=config_of("tma", a, b))


def test_out_must_be_writable_and_in_place():
    a, b = integers(4, 6), integers(6, 3)
    with pytest.raises(RuntimeError, match=r"strides \(0, 1\).*share one memory location"):
        tg.mm(a, b, out=nans(1, 3).expand(4, 3))
    with pytest.raises(RuntimeError, match="out is on meta"):
        tg.mm(a, b, out=nans(4, 3).to("meta"))


def test_only_tensors_and_our_own_products_are_taken():
    a = integers(4, 4)
    with pytest.raises(TypeError, match="tensor for b, but got list"):
        tg.matmul(a, [1, 2, 3, 4])
    with pytest.raises(TypeError, match=r"triton_gemm\.matmul, triton_gemm\.mm"):
        tg.explain(torch.mm, a, a)
