"""Backward, forward mode, second order and vmap, against eager torch in float64."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import triton_gemm as tg
from tests.layers import ACTIVATIONS, EAGER
from tests.support import DEVICE, integers, nans, normal

pytestmark = pytest.mark.usefixtures("no_fallback")


def with_residual(op, activation):
    return lambda x, weight, bias, r: op(x, weight, bias, activation=activation, residual=r)


def call(op, **options):
    return tuple((lambda *args, f=f: f(*args, **options)) for f in (op, EAGER[op]))


LINEAR, GATED = [(2, 3, 4), (5, 4), (5,)], [(2, 3, 4), (5, 4), (5, 4), (5,), (5,)]
CASES = {
    "mm": (*call(tg.mm), [(3, 4), (4, 5)]),
    "dot": (*call(tg.matmul), [(4,), (4,)]),
    "vector first": (*call(tg.matmul), [(4,), (2, 4, 5)]),
    "vector second": (*call(tg.matmul), [(2, 3, 4), (4,)]),
    "shared a": (*call(tg.matmul), [(3, 4), (2, 4, 5)]),
    "both broadcast": (*call(tg.matmul), [(2, 1, 3, 4), (1, 3, 4, 2)]),
    "inner broadcast": (*call(tg.matmul), [(2, 3, 1, 4), (2, 1, 4, 9)]),
    "addmm": (*call(tg.addmm, alpha=0.5, beta=-2), [(3, 1), (3, 4), (4, 5)]),
    "beta 0": (*call(tg.baddbmm, beta=0), [(5,), (2, 3, 4), (2, 4, 5)]),
    "linear of a vector": (*call(tg.linear, activation="gelu"), [(4,), (5, 4), (5,)]),
    **{f"linear {name}": (*call(tg.linear, activation=name), LINEAR) for name in ACTIVATIONS},
    **{
        f"residual {name}": (
            *(with_residual(op, name) for op in (tg.linear, EAGER[tg.linear])),
            [*LINEAR, (3, 5)],
        )
        for name in ("relu", "silu")
    },
    "gated silu": (*call(tg.gated_linear), GATED),
    "gated relu": (*call(tg.gated_linear, activation="relu"), GATED[:3]),
}
each_case = pytest.mark.parametrize("case", CASES)
hard_cases = pytest.mark.parametrize(
    "case", ["addmm", "linear relu", "residual silu", "gated silu"]
)


def tensors(shapes, seed=0, **options):
    return [
        normal(*shape, dtype=torch.float64, seed=seed + i).requires_grad_(**options)
        for i, shape in enumerate(shapes)
    ]


def assert_agree(case, transform):
    """`transform(function, *inputs)` gives the same for ours as for torch's."""
    ours, theirs, shapes = CASES[case]
    torch.testing.assert_close(*(transform(f, *tensors(shapes)) for f in (ours, theirs)))


def loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


@each_case
def test_first_and_second_order(case):
    def both_orders(function, *inputs):
        first = torch.autograd.grad(loss(function)(*inputs), inputs, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return first, torch.autograd.grad(penalty, inputs, materialize_grads=True)

    assert_agree(case, both_orders)


@hard_cases
def test_each_input_alone(case):
    def one_by_one(function, *inputs):
        found = []
        for wanted in inputs:
            some = [x if x is wanted else x.detach() for x in inputs]
            found += torch.autograd.grad(function(*some).sum(), wanted)  # a gradient of stride 0
            with forward_ad.dual_level():
                some = [forward_ad.make_dual(x, x.cos()) if x is wanted else x for x in some]
                found.append(forward_ad.unpack_dual(function(*some)).tangent)
        return found

    assert_agree(case, one_by_one)


@each_case
def test_forward_mode(case):
    assert_agree(case, lambda f, *xs: torch.func.jvp(f, xs, tuple(x.cos() for x in xs)))


@hard_cases
@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
@pytest.mark.usefixtures("without_the_interpreter")
def test_nested_transforms(case, outer, inner):
    def hessian(function, *inputs):
        def along_a_line(t):
            return loss(function)(*(x + t[i % 2] * x.cos() for i, x in enumerate(inputs)))

        return getattr(torch.func, outer)(getattr(torch.func, inner)(along_a_line))(
            inputs[0].new_ones(2)
        )

    assert_agree(case, hessian)


@pytest.mark.parametrize("case", ["residual silu", "gated relu"])
@pytest.mark.usefixtures("without_the_interpreter")
def test_gradcheck(case):
    ours, _, shapes = CASES[case]
    shapes = [tuple(2 for _ in shape) for shape in shapes]  # it takes a product for each element
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(ours, tensors(shapes), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(ours, tensors(shapes), check_fwd_over_rev=True, **options)


@pytest.mark.filterwarnings("error")  # torch warns when it has no rule, and loops
@pytest.mark.parametrize("case", ["dot", "both broadcast", "addmm", "residual silu", "gated silu"])
@pytest.mark.usefixtures("without_the_interpreter")
def test_vmap_over_each_input(case):
    def mapped(function, *inputs):
        found = []
        for wanted in (*inputs, None):
            dims = tuple(-1 if wanted is None or x is wanted else None for x in inputs)
            pairs = zip(inputs, dims, strict=True)
            stacked = [torch.stack([x, x.cos()], -1) if dim else x for x, dim in pairs]
            found.append(torch.vmap(function, dims)(*stacked))
            found += torch.autograd.grad(found[-1].sin().sum(), inputs)
        return found, torch.vmap(torch.func.grad(loss(function), 1), dims)(*stacked)

    assert_agree(case, mapped)


def saved_bytes(function, inputs):
    """Beside the inputs and the result, which are there anyway."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function(*inputs)
    saved.pop(result.untyped_storage().data_ptr(), None)
    return sum(saved.values())


@each_case
def test_no_more_is_saved_than_eager_code_would(case):
    ours, theirs, shapes = CASES[case]
    for wanted in (*range(len(shapes)), None):
        inputs = [x.requires_grad_(wanted in (i, None)) for i, x in enumerate(tensors(shapes))]
        assert saved_bytes(ours, inputs) <= saved_bytes(theirs, inputs), wanted


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and "unsafe_view" not in op.name():
            self.seen.append((op.name(), tree_leaves(result)[0].numel()))
        return result


@pytest.mark.parametrize("case", ["mm", "linear None", "vector second"])
@pytest.mark.parametrize("transposed", [False, True])
def test_backward_is_two_products_and_no_copy(case, transposed):
    ours, _, shapes = CASES[case]
    inputs = tensors(shapes[:2])
    if transposed:
        inputs = [
            x.t().contiguous().t().detach().requires_grad_() if x.dim() == 2 else x for x in inputs
        ]
    result = ours(*inputs)
    gradient = torch.ones_like(result)
    with Operators() as operators:
        result.backward(gradient)
    assert [name for name, _ in operators.seen] == ["triton_gemm::product"] * 2
    assert [x.grad.stride() for x in inputs] == [x.stride() for x in inputs]


def test_a_broadcast_gradient_is_not_made_for_each_matrix():
    a, b = tensors([(16, 3, 1, 8), (3, 8, 8)])
    result = tg.matmul(a, b).sum()
    with Operators() as operators:
        result.backward()
    assert max(elements for _, elements in operators.seen) == a.numel()


def test_autocast_gives_float32_weights_float32_gradients():
    x, weight, bias = (integers(*s, dtype=torch.float32).requires_grad_() for s in LINEAR)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = tg.linear(x, weight, bias)
    result.sum().backward()
    assert result.dtype == torch.bfloat16
    assert torch.equal(weight.grad, x.detach().sum((0, 1)).expand(5, 4))
    assert torch.equal(bias.grad, torch.full_like(bias, 6))


def test_float32_sums_of_halves():
    a, b = integers(3, 4).requires_grad_(), integers(4, 5).requires_grad_()
    c = integers(5, dtype=torch.float32).requires_grad_()
    (tg.addmm(c, a, b, out_dtype=torch.float32) * (1 + 2.0**-20)).sum().backward()
    assert torch.equal(a.grad, b.detach().sum(1).expand(3, 4))
    assert torch.equal(c.grad, torch.full_like(c, 3 + 3 * 2.0**-20))


@pytest.mark.parametrize("shapes", [[(0, 3, 4), (4, 5)], [(3, 0), (0, 5)], [(3, 4), (2, 4, 0)]])
def test_empty_sizes(shapes):
    inputs = tensors(shapes)
    found = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (tg.matmul, torch.matmul))
    torch.testing.assert_close(*found)


def test_a_result_may_be_changed_in_place():
    assert_agree("linear gelu", lambda f, *xs: torch.autograd.grad(f(*xs).mul_(2).sum(), xs))


def test_a_write_to_what_was_saved_is_noticed():
    a, b = integers(4, 4), integers(4, 4, seed=1).requires_grad_()
    result = tg.mm(a, b)
    tg.addmm(a, b.detach(), b.detach(), out=a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("name", ["c", "a", "b", "out"])
def test_out_takes_no_gradients(name):
    given = {"c": integers(3), "a": integers(4, 6), "b": integers(6, 3), "out": nans(4, 3)}
    given[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"out= has no gradients.* {name} requires grad"):
        tg.addmm(**given)
    assert given["out"].isnan().all()


def test_backward_keeps_the_precision_of_its_forward_call(matmul_settings):
    a = torch.eye(16, device=DEVICE).requires_grad_()
    result = tg.mm(a, torch.eye(16, device=DEVICE))
    matmul_settings.fp32_precision = "tf32"
    result.backward(torch.full_like(result, 2049))
    assert a.grad.unique().tolist() == [2049]
