"""The `planes` launches that are plain Triton, against the model. The last one is Gluon, so
the tests read scratch through its arguments, and stand in for it."""

import itertools
import math

import pytest
import torch
import triton.language as tl

from tests import split_model as model
from tests.float32 import FLOOR, assert_same, assert_within
from tests.split_model import BF16X6, FP16X3, UNSPLIT
from tests.support import among_nans, assert_only_wrote, nans, normal
from triton_gemm import runtime
from triton_gemm.core.call import Call
from triton_gemm.core.device import INTERPRETER
from triton_gemm.dispatch import planning
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper.split_fp32 import FAMILY
from triton_gemm.kernels.hopper.split_fp32.split import INEXACT
from triton_gemm.kernels.launch import Descriptor
from triton_gemm.runtime import public
from triton_gemm.runtime.arguments import bind

pytestmark = pytest.mark.skipif(not runtime.INTERPRETING, reason="a GPU runs the whole family")

SQUARE = Config.parse("planes-128x128x64-warps8-stages6-group8")
NARROW = Config.parse("planes-128x64x64-warps8-stages8-group4-stream1")
JUNK, MARGIN = 0x7F, 256  # as a sample it is full, and as fp16 NaN


@pytest.fixture(autouse=True)
def _constants_as_compiled(monkeypatch):
    """The interpreter makes a constant of `constant + tensor`, and lacks `int % constant`."""

    def deferring(operator):
        return lambda x, y: NotImplemented if isinstance(y, tl.tensor) else operator(x, y)

    for name in ("__add__", "__sub__"):
        monkeypatch.setattr(tl.constexpr, name, deferring(getattr(tl.constexpr, name)))
    monkeypatch.setattr(tl.constexpr, "__rmod__", lambda x, y: y % x.value, raising=False)


def floats(*shape, seed=0):
    return normal(*shape, dtype=torch.float32, seed=seed)


def view(argument, batch, tensors):
    """The matrices that a `Strided` or a `Descriptor` stands for."""
    if isinstance(argument, Descriptor):
        described = bind(argument, tensors)
        return described.base.as_strided(described.shape, described.strides)
    start, sizes, strides = bind(argument, tensors)
    return start.as_strided((*batch, *sizes), strides)


def tiles_in_order(batch, order):
    tiles_m, tiles_n, group = order
    for matrix in itertools.product(*map(range, batch)):
        for band, top in enumerate(range(0, tiles_m, group)):
            for col in range(tiles_n)[:: -1 if band % 2 else 1]:
                yield from ((matrix, row, col) for row in range(top, min(top + group, tiles_m)))


def checked_lines(lines, stack, statistics, samples, routes):
    """Holds one matrix's scratch to the model. Gives what each route's planes add up to."""
    assert_same(samples.float(), model.samples(lines))
    assert_same(statistics[:, 0], model.ceilings(lines))
    assert_same(
        statistics[:, 3], model.largest_integers(lines).maximum(model.are_short(lines) * 2.0**-20)
    )
    assert_same(statistics[:, 4], model.sign_classes(lines) + 3 * model.are_sparse(lines))
    assert_same(statistics[:, 5], model.nonzero_samples(lines))
    assert_same(statistics[:, 6], (model.samples(lines) == 127).sum(1).float())
    joined = {}
    for route, planes in ((FP16X3, stack[:2]), (BF16X6, stack[2:].view(torch.bfloat16))):
        undo = statistics[:, route - 1, None].double() ** 2
        assert_same(undo, model.two_to(-model.shifts(lines, route)))
        if route == FP16X3 or BF16X6 in routes:
            assert_same(planes, torch.stack(model.planes(lines, route)))
            joined[route] = planes.double().sum(0) * undo
    return joined


def finish_panel(refused, product, tensors):
    """Checks what the launches before `product` left, and does its work. Gives the routes."""
    schedule, traits = product["schedule"], product["traits"].value
    batch, stores = schedule.batch, traits.store
    route_table, *statistics = product["mainloop_args"]
    tiles = list(tiles_in_order(batch, schedule.order))
    flagged = bind(route_table, tensors)[: len(tiles)]
    routes, flags = (flagged % INEXACT.value).tolist(), (flagged >= INEXACT.value).tolist()
    counts = bind(refused["verdicts"].counts, tensors)[:2].tolist()
    assert counts == [BF16X6 in routes, routes.count(UNSPLIT)]

    def operand(name, blocks, turned, statistics):
        stack = view(product[blocks], batch, tensors)
        stack = (stack.mT if turned else stack).movedim(0, -3)
        lines = view(refused[name].source, batch, tensors)
        tables = (view(x, batch, tensors) for x in (statistics, refused[name].samples))
        parts = lines, stack.expand(*batch, -1, -1, -1), *tables
        return lines, {
            matrix: checked_lines(*(part[matrix] for part in parts), routes)
            for matrix in itertools.product(*map(range, batch))
        }

    a, a_joined = operand("a", "a", traits.mma.a_transposed, statistics[0])
    b, b_joined = operand("b", "b_wide", not traits.mma.b_transposed, statistics[1])
    out = view(product["out_wide" if stores.buffers else "out_strided"], batch, tensors)
    out = out.mT if stores.buffers and stores.transposed else out
    out = out.view(*batch, *out.shape[-2:])
    for (matrix, row, col), route, is_inexact in zip(tiles, routes, flags, strict=True):
        rows = slice(row * traits.block_m, (row + 1) * traits.block_m)
        cols = slice(col * traits.block_n, (col + 1) * traits.block_n)
        lines = a[matrix][rows], b[matrix][cols]
        assert route == model.route_of(lines[0], lines[1].T)
        assert is_inexact == (route == FP16X3 and not all(model.are_short(x).any() for x in lines))
        if route != UNSPLIT:
            assert out[matrix][rows, cols].isnan().all()
            joined = a_joined[matrix][route][rows] @ b_joined[matrix][route][cols].T
            out[matrix][rows, cols] = joined
        else:
            expected = model.multiply(a[matrix][rows], b[matrix][cols].T, UNSPLIT)
            assert_same(out[matrix][rows, cols], expected)
    return routes


def routes_of(a, b, config=SQUARE, out=None):
    """Runs and checks a product. Gives the routes of each panel's tiles."""
    out = among_nans(nans(*(a @ b).shape, dtype=torch.float32)) if out is None else out
    problem = planning.examine(Call((a, b), out, precision="fp32")).problem
    launches = FAMILY.launches(problem, INTERPRETER, config)
    size = max(launch.scratch_bytes for launch in launches)
    memory = torch.full((size + 2 * MARGIN,), JUNK, dtype=torch.uint8)
    tensors, routes = {"a": a, "b": b, "out": out, "scratch": memory[MARGIN:-MARGIN]}, []
    for launch in launches:
        if "partial_sums" in launch.arguments:
            refused = launch.arguments
        if "traits" in launch.arguments:
            routes.append(finish_panel(refused, launch.arguments, tensors))
        else:
            public.interpreted_runner(launch)(tensors)
    assert (torch.cat([memory[:MARGIN], memory[-MARGIN:]]) == JUNK).all()

    assert_within(FLOOR, out, a, b)
    assert_only_wrote(out.nan_to_num_())
    return routes


@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_every_route_on_ragged_unaligned_operands(layout):
    a, b = floats(131, 67), floats(67, 70)
    a[130, 5], a[0, 0], b[66, 69], a[:, 66] = 1e9, math.inf, 2.0**120, 0
    a, b = among_nans(a, layout[0], pad=1, offset=1), among_nans(b, layout[1], pad=3)
    assert routes_of(a, b, NARROW) == [[FP16X3, BF16X6, UNSPLIT, UNSPLIT]]


def test_lines_that_take_several_steps_and_cuts():
    """Their extremes lie at either end."""
    a, b = floats(3, 1100), floats(1100, 4)
    a[0, -1], a[1, 0], b[-1, 0], b[0, 1] = 40, 40, 40, 40
    a[2, -1], b[-1, 2], b[0, 3] = 1e-44, 1e-44, 1e-44
    assert routes_of(among_nans(a), among_nans(b)) == [[FP16X3]]


def test_lines_at_the_ends_of_the_range():
    scales = torch.tensor([0, 2.0**-149, 2.0**-130, 2.0**-126, 1, 2.0**126])
    a, b = floats(6, 64).clamp(-3.9, 3.9) * scales[:, None], floats(2, 64).T / 64
    assert routes_of(a, b) == [[FP16X3]]
    assert routes_of(a[:5].T.contiguous().T, torch.eye(64, 2)) == [[BF16X6]]


def test_either_side_of_each_of_the_guards_limits():
    """The samples' overlap and number, the last bit that thirds hold, and the largest sum."""
    cases = [
        ([1, 1, 1, 1] + [1e-9] * 12, FP16X3),
        ([1, 1, 1, 0.999 / 64] + [1e-9] * 12, BF16X6),
        ([1] * 15, BF16X6),
        ([2.0**31, 2.0**-103], BF16X6),
        ([2.0**31, 2.0**-104], UNSPLIT),
        ([0.999 * 2.0**89], BF16X6),
        ([2.0**89], UNSPLIT),
    ]
    a = torch.tensor([[start + [0] * (64 - len(start))] * 2 for start, _ in cases])
    b = torch.tensor([1.0, -1]).repeat(len(cases), 2, 32).mT
    assert routes_of(a, b) == [[route for _, route in cases]]


@pytest.mark.parametrize(("shared", "route"), [(3, BF16X6), (4, FP16X3)])
def test_full_samples_that_only_just_have_to_overlap(shared, route):
    a, b = torch.tensor([1.0, -1]).repeat(2, 2, 64)
    a[:, 64 + shared :] *= 1e-9
    b[:, :64] *= 1e-9
    assert routes_of(a, b.T) == [[route]]


def test_large_integers_and_sums_that_would_drift_are_refused():
    peaked, sparse = [1] * 8 + [1 / 100] * 56, [0.3, -0.3, 0.3] + [0] * 61
    cases = [
        ([2048] * 64, [2048] * 64, FP16X3),
        ([2049] * 64, [2048] * 64, BF16X6),
        ([2049.5] * 64, [2048] * 64, FP16X3),
        (peaked, [1] * 64, BF16X6),
        ([-1] * 64, peaked, BF16X6),
        (peaked, [1, -1] * 32, FP16X3),
        (peaked, [0.3] * 64, UNSPLIT),
        (sparse, [0.3, -0.3] * 32, UNSPLIT),
        ([0.3, -0.3] * 32, sparse, UNSPLIT),
        ([*sparse[:-1], 1e-9], [0.3, -0.3] * 32, BF16X6),
        (sparse, [1, -1] * 32, BF16X6),
    ]
    a, b = (torch.tensor([[case[side]] * 2 for case in cases]).float() for side in range(2))
    assert routes_of(a, b.mT) == [[route for *_, route in cases]]


def test_broadcast_batches_with_any_strides():
    a, b = floats(2, 1, 130, 3)[..., ::2, :].mT, floats(1, 2, 65, 10)[..., ::2]
    a[1, 0, 2, 64], b[0, 1, 0, 0], b[0, 0, 0, 0] = 1e9, 2.0**120, math.nan
    out = among_nans(nans(2, 2, 3, 5, dtype=torch.float32), "t", pad=3, offset=1)
    assert routes_of(a, b, out=out) == [[FP16X3, UNSPLIT, BF16X6, UNSPLIT]]


def test_a_few_unsplit_tiles_are_spread_over_programs_along_k():
    a, b = floats(70, 400), floats(400, 3)
    a[0, 0], b[0] = 2.0**120, 0
    assert routes_of(a, b) == [[UNSPLIT]]


def test_panels_take_the_same_scratch_in_turn(limit_scratch):
    """The second must not inherit the first's need for bf16x6."""
    limit_scratch(85_000, side_unit=32)
    a, b = floats(129, 64), floats(2, 64).T
    a[0, 0] = 1e9
    first, *others = routes_of(a, b)
    assert first == [BF16X6]
    assert others == [[FP16X3]]


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize("long_side", ["m", "n"])
def test_a_later_panel_keeps_the_other_operands_parts_and_may_need_more(
    layout, long_side, limit_scratch
):
    limit_scratch(135_000, side_unit=32)
    long, short = floats(190, 64), floats(3, 64, seed=1)
    long[-1, 0] = 1e9
    a, b = (long, short.T) if long_side == "m" else (short, long.T)
    assert routes_of(among_nans(a, layout[0]), among_nans(b, layout[1])) == [[FP16X3], [BF16X6]]


def test_panels_of_a_batch(limit_scratch):
    limit_scratch(11_000)
    a, b = floats(3, 2, 64), floats(3, 2, 64, seed=1).mT
    a[0, 0, 0], b[2, 0, 0] = 1e9, -(2.0**120)
    assert routes_of(a, b) == [[BF16X6, FP16X3], [UNSPLIT]]
