"""`grouped_mm` and its gradients."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.quantised import assert_grouped, eager_grouped, offsets_of
from tests.support import DEVICE, among_nans, integers, of_family
from triton_gemm.core import fallback
from triton_gemm.dispatch import plans
from triton_gemm.workloads.case import LAYOUTS

pytestmark = pytest.mark.usefixtures("no_fallback")
each_family = pytest.mark.parametrize("family", ["pointer", "gluon"])

SIZES = {
    "uneven": [1, 150, 0, 0, 7, 64, 3],
    "one": [70],
    "all empty": [0, 0, 0],
    "more than a warp of them": [i % 4 for i in range(70 if DEVICE == "cuda" else 34)],
    "a warp of them": [2] * 32,
    "a warp of empty ones first": [0] * 40 + [9],
}


def operands(m, groups, n=24, k=72, layout="nt", dtype=torch.float16, **placing):
    a, b = integers(m, k, dtype=dtype), integers(groups, k, n, dtype=dtype, seed=1)
    return among_nans(a, layout[0], **placing), among_nans(b, layout[1], **placing)


def forced(family, a, b, offsets):
    return of_family(family, tg.configs(tg.grouped_mm, a, b, offsets))[0]


@each_family
@pytest.mark.parametrize("left_over", [0, 21] if DEVICE == "cuda" else [21])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_any_sizes_of_groups(sizes, left_over, family):
    (a, b), offsets = operands(max(sum(sizes) + left_over, 1), len(sizes)), offsets_of(sizes)
    assert_grouped(a, b, offsets, config=forced(family, a, b, offsets))


@pytest.mark.parametrize("placing", [{}, {"pad": 1, "offset": 1}], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, placing):
    a, b = operands(45, 3, 19, 37, layout, torch.bfloat16, **placing)
    offsets = offsets_of([5, 0, 0, 0, 33], torch.int64)[::2]
    for config in {
        c.option("repack"): c for c in tg.configs(tg.grouped_mm, a, b, offsets)[::-1]
    }.values():
        assert_grouped(a, b, offsets, config=config)


@each_family
@pytest.mark.parametrize(
    "offsets",
    [[30, 10, 50], [-5, 20, 10**9], [2**31 - 1, -(2**31), 3], [2**40, 0, 0], [-1, -2, -3]],
    ids=str,
)
def test_offsets_that_fall_or_pass_the_end(offsets, family):
    a, b = operands(60, 3)
    offsets = torch.tensor(offsets, dtype=torch.int64 if 2**40 in offsets else torch.int32).to(
        DEVICE
    )
    assert_grouped(a, b, offsets, config=forced(family, a, b, offsets))
    assert torch.equal(
        fallback.group_by_group(a, b, offsets.tolist()), eager_grouped(a, b, offsets)
    )


@pytest.mark.parametrize(
    ("m", "groups", "n", "k"), [(0, 2, 8, 8), (5, 0, 8, 8), (5, 2, 0, 8), (5, 2, 8, 0)]
)
def test_empty_tensors(m, groups, n, k):
    assert_grouped(*operands(m, groups, n, k), offsets_of([m // 2] * groups))


@each_family
def test_a_nan_stays_in_its_group(family):
    """Also those of unused rows, as in a padded buffer, and of an empty group's matrix."""
    (a, b), offsets = operands(40, 4), offsets_of([3, 10, 0, 17])
    gradient = integers(40, 24)
    a[3], a[30:], b[2], gradient[12], gradient[30:] = [math.nan] * 5
    config = forced(family, a, b, offsets)
    result = tg.grouped_mm(a.requires_grad_(), b.requires_grad_(), offsets, config=config)
    of_a, of_b = torch.autograd.grad(result, (a, b), gradient)
    assert result.isnan().any(1).nonzero().tolist() == [[3]]
    assert of_a.isnan().any(1).nonzero().tolist() == [[12]]
    assert of_b.isnan().flatten(1).any(1).tolist() == [False, True, False, False]
    assert not any(x.any() for x in (result[30:], of_a[30:], of_b[2]))


def test_new_offsets_need_no_new_plan():
    a, b = operands(50, 3)
    for sizes in ([10, 20, 20], [0, 49, 0], [1, 1, 1]):
        assert_grouped(a, b, offsets_of(sizes), gradients=False)
    assert len(list(plans.held())) == 1


def test_a_weights_gradient_lies_as_the_weight_does():
    a, weights = integers(20, 16), integers(2, 8, 16).requires_grad_()
    result = tg.grouped_mm(a, weights.mT, offsets_of([5, 15]))
    assert [x is None for x in result.grad_fn.saved_tensors] == [False, True, False]
    assert torch.autograd.grad(result.sum(), weights)[0].is_contiguous()


@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_second_order_forward_mode_and_vmap(layout):
    (a, b), offsets = operands(12, 2, 8, 8, layout), offsets_of([3, 7])

    def outcomes(function, a, b):
        def product(a, b):
            return function(a, b, offsets)

        def slopes(a, b):
            of_a, of_b = torch.func.vjp(product, a, b)[1](a.flip(0))
            return (of_a * a).sum() + (of_b * b).sum()

        def slope(s):
            return torch.func.jvp(lambda s: product(a * s, b * s), (s,), (torch.ones_like(s),))[1]

        return (
            torch.func.jvp(slope, (a.new_ones(()),), (a.new_ones(()),)),
            torch.func.grad(slopes, (0, 1))(a, b),
            torch.func.jvp(product, (a, b), (a.flip(1), b.flip(0))),
            torch.func.jvp(lambda b: product(a, b), (b,), (b.flip(0),)),
        )

    a, b = a.clone(), b.clone()
    expected = outcomes(eager_grouped, a.double(), b.double())
    torch.testing.assert_close(
        outcomes(tg.grouped_mm, a, b), expected, check_dtype=False, rtol=0, atol=0
    )
    mapped = torch.vmap(tg.grouped_mm, (0, None, None))(torch.stack([a, -a]), b, offsets)
    assert torch.equal(mapped[1], -eager_grouped(a, b, offsets))


def test_autocast_gives_float32_weights_float32_gradients():
    a, b = (x.float().requires_grad_() for x in operands(20, 2))
    with torch.autocast(DEVICE, torch.bfloat16):
        result = tg.grouped_mm(a, b, offsets_of([5, 15]))
    result.sum().backward()
    assert (result.dtype, b.grad.dtype) == (torch.bfloat16, torch.float32)


def test_an_exported_program_keeps_every_derivative_and_takes_any_m():
    class Experts(torch.nn.Module):
        def forward(self, a):
            return tg.grouped_mm(a, b, offsets)

    (a, b), offsets = (x.clone() for x in operands(20, 2)), offsets_of([5, 9])
    shapes = [{0: torch.export.Dim("m")}]
    program = torch.export.export(Experts(), (a,), dynamic_shapes=shapes).module()

    def derivatives(function):
        gradient = torch.func.grad(lambda a: function(a).sum())(a[:17])
        return gradient, torch.func.jvp(function, (a,), (a.flip(0),))

    expected = derivatives(lambda a: eager_grouped(a, b, offsets))
    torch.testing.assert_close(derivatives(program), expected, rtol=0, atol=0)


def test_meta_tensors():
    a, b, offsets = (x.to("meta") for x in (*operands(20, 2), offsets_of([5, 9])))
    tg.grouped_mm(a.requires_grad_(), b.requires_grad_(), offsets).sum().backward()
    assert (a.grad.shape, b.grad.shape) == (a.shape, b.shape)


def test_more_rows_than_32_bits_can_count():
    a, b = operands(1, 2)
    with pytest.raises(RuntimeError, match=r"over 2\^30"):
        tg.grouped_mm(a.expand(2**30, -1), b, offsets_of([5, 9]))


def test_the_operator():
    a, b = (x.clone().requires_grad_() for x in operands(20, 2))
    offsets = offsets_of([5, 15])
    torch.library.opcheck(torch.ops.triton_gemm.grouped_mm.default, (a, b, offsets, None, None))
    with FlopCounterMode(display=False) as counter:
        tg.grouped_mm(a, b, offsets).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 20 * 24 * 72


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"offs": torch.tensor([1, 2, 3])}, r"each of b's 2 matrices, but offs has shape \(3,\)"),
        ({"offs": torch.tensor([1.0, 2])}, "offs to be torch.int32 or torch.int64"),
        ({"offs": [1, 2]}, "needs a tensor for offs, but got list"),
        ({"a": torch.ones(20, 72)}, "torch.float16 or torch.bfloat16, but got torch.float32"),
        ({"a": torch.ones(20, 70).half()}, "inner sizes 70 and 72 differ"),
        (
            {"b": torch.ones(72, 24).half()},
            r"b of shape \(G, K, N\), but got \(20, 72\) and \(72, 24\)",
        ),
    ],
)
def test_bad_arguments_say_what_is_accepted(change, words):
    given = dict(zip(("a", "b", "offs"), (*operands(20, 2), offsets_of([5, 15])), strict=True))
    given |= {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises((RuntimeError, TypeError), match=words):
        tg.grouped_mm(**given)
