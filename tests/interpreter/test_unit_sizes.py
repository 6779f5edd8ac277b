"""A side of 1 has no stride, so its matrix is both row-major and column-major.

Every product and its gradients run with each size at 1, on every kernel family that takes them,
into outputs that are full of NaN.
"""

from functools import partial

import pytest
import torch

import triton_gemm as tg
from tests.layers import EAGER
from tests.quantised import E4M3, INT8, Scaled, as_bytes, assert_grouped, offsets_of
from tests.support import DEVICE, among_nans, integers
from triton_gemm import runtime
from triton_gemm.dispatch import plans
from triton_gemm.tuning import cost_model, selection

pytestmark = pytest.mark.usefixtures("no_fallback")

# On a GPU, K is long enough to be cut, and to be split into planes.
USUAL = {"batch": 3, "m": 24, "n": 16, "k": 32} | (
    {"m": 72, "n": 80, "k": 2048} if DEVICE == "cuda" else {}
)
PLACINGS = {
    "dense": lambda x: x,
    "columns": lambda x: among_nans(x, "t") if x.dim() > 1 else x,
}
each_placing = pytest.mark.parametrize("placing", PLACINGS)
SIDES = ["m", "n", "k", "m n k"]
BATCHED = ["bmm", "baddbmm", "matmul"] if DEVICE == "cuda" else ["baddbmm"]  # for CI's time


def sizes(ones):
    return (1 if name in ones.split() else size for name, size in USUAL.items())


def route_of(config):
    """Gluon swaps the operands of a tile with few rows."""
    is_cut = bool(config.option("split") or config.option("stream"))
    is_swapped = config.kernel == "gluon" and config.block_m % 64 != 0
    return config.kernel, is_cut, is_swapped, bool(config.option("repack"))


@pytest.fixture
def on_every_route(monkeypatch):
    """Runs a check until each product in it, backward too, has taken each of its routes."""
    prepare, turn, most_routes = runtime.prepare, 0, 1

    def choices(problem, device):
        nonlocal most_routes
        best = {}
        for config in cost_model.rank(problem, device):
            best.setdefault(route_of(config), config)
        # One tile of a family that can be cut shows what another that cannot would.
        routes = [c for r, c in best.items() if r[1] or (r[0], True, *r[2:]) not in best]
        most_routes = max(most_routes, len(routes))
        print(problem, config := routes[turn % len(routes)])
        yield selection.Choice(config, "model")

    def prepare_to_spoil(launches, device, where, names):
        run = prepare(launches, device, where, names)

        def spoil_and_run(tensors, out, scalars):
            saved = [x for name, x in zip(names, tensors, strict=False) if "preactivation" in name]
            for tensor in (out, *saved):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
            run(tensors, out, scalars)

        return spoil_and_run

    def run(check):
        nonlocal turn
        while turn < most_routes:
            plans.drop()
            check()
            turn += 1

    monkeypatch.setattr(selection, "_untuned_choices", choices)
    monkeypatch.setattr(runtime, "prepare", prepare_to_spoil)
    return run


def assert_agrees(ours, theirs, inputs):
    """Small integers give exact sums, which are then rounded once, or twice through a gate."""

    def outcome(function, tensors):
        tensors = [x.detach().requires_grad_() for x in tensors]
        result = function(*tensors)
        weights = integers(*result.shape, dtype=result.dtype, seed=7)
        return [result, *torch.autograd.grad(result, tensors, weights)]

    expected = outcome(theirs, [x.double() for x in inputs])
    for found, exact in zip(outcome(ours, inputs), expected, strict=True):
        assert not found.isnan().any()
        assert (found - exact).norm() <= torch.finfo(found.dtype).eps * 2 * exact.norm()


def layer(op):
    return lambda x, weight, bias, r: op(x, weight, bias, activation="relu", residual=r)


def product(name, batch, m, n, k):
    """Ours, torch's, and the shapes of their arguments."""
    if name == "linear":
        return layer(tg.linear), layer(EAGER[tg.linear]), [(m, k), (n, k), (n,), (m, n)]
    op, options, shapes = {
        "mm": (tg.mm, {}, [(m, k), (k, n)]),
        "bmm": (tg.bmm, {}, [(batch, m, k), (batch, k, n)]),
        "matmul": (tg.matmul, {}, [(m, k), (batch, k, n)]),
        "addmm": (tg.addmm, {"alpha": 2}, [(m, n), (m, k), (k, n)]),
        "baddbmm": (tg.baddbmm, {}, [(m, 1), (batch, m, k), (batch, k, n)]),
        "gated": (tg.gated_linear, {"activation": "relu"}, [(m, k), (n, k), (n, k)]),
    }[name]
    return partial(op, **options), partial(EAGER[op], **options), shapes


@each_placing
@pytest.mark.parametrize(
    ("name", "ones"),
    [
        *((name, ones) for name in ("mm", "addmm", "linear", "gated") for ones in SIDES),
        *((name, ones) for name in BATCHED for ones in ("batch", *SIDES)),
    ],
)
def test_16_bit_products(name, ones, placing, on_every_route):
    ours, theirs, shapes = product(name, *sizes(ones))
    inputs = [PLACINGS[placing](integers(*shape, seed=i)) for i, shape in enumerate(shapes)]
    on_every_route(lambda: assert_agrees(ours, theirs, inputs))


@pytest.mark.parametrize("ones", ["batch", *SIDES])
@pytest.mark.parametrize("precision", ["fp32", "ieee", "tf32", None], ids=str)
def test_wide_products(precision, ones, on_every_route):
    ours, theirs, shapes = product("bmm" if ones == "batch" else "mm", *sizes(ones))
    dtype = torch.float32 if precision else torch.float64
    inputs = [integers(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    on_every_route(lambda: assert_agrees(partial(ours, precision=precision), theirs, inputs))


@each_placing
@pytest.mark.parametrize("ones", ["batch", "batch m", "batch n", "batch k", *SIDES])
def test_groups(ones, placing, on_every_route):
    groups, m, n, k = sizes(ones)
    k = min(k, 200)
    a, b = (PLACINGS[placing](x) for x in (integers(m, k), integers(groups, k, n, seed=1)))
    offsets = offsets_of([m // 3 + 1, 0, m // 3][:groups])
    on_every_route(lambda: assert_grouped(a, b, offsets))


@pytest.mark.parametrize("step", [8, 9] if DEVICE == "cuda" else [9])
def test_groups_with_one_column_of_results(step, on_every_route):
    k = 2672 if DEVICE == "cuda" else 72
    a, b = (integers(*shape, dtype=torch.bfloat16) for shape in [(80, k), (9, k, 1)])
    on_every_route(lambda: assert_grouped(a, b, offsets_of([8] + [step] * 8)))


@pytest.mark.parametrize("ones", SIDES)
@pytest.mark.parametrize("form", ["tensor", "row", "block"])
def test_scaled_products(form, ones, on_every_route):
    _, m, n, k = sizes(ones)
    call = Scaled(form, m, n, k, (E4M3, E4M3), pad=1 if form == "row" else 16)
    on_every_route(call.having(bias=integers(n, dtype=torch.float32)).assert_exact)


@pytest.mark.parametrize("ones", SIDES)
def test_int8(ones, on_every_route):
    _, m, n, k = sizes(ones)
    a, b = as_bytes(integers(m, k), INT8), integers(k, n, dtype=INT8, seed=1)

    def check():
        assert torch.equal(tg.mm(a, b, out_dtype=torch.int32).double(), a.double() @ b.double())

    on_every_route(check)


@pytest.mark.parametrize("zero", ["batch", "m", "n", "k"])
@pytest.mark.parametrize("name", ["baddbmm", "matmul", "linear", "gated"])
def test_sizes_of_zero(name, zero, on_every_route):
    ours, theirs, shapes = product(name, *(0 if side == zero else 8 for side in USUAL))
    inputs = [integers(*shape, seed=i) for i, shape in enumerate(shapes)]
    on_every_route(lambda: assert_agrees(ours, theirs, inputs))
