"""float32 on each route. A test loops over the cases that share a binary, to compile it once."""

import math
from functools import partial

import pytest
import torch

import triton_gemm as tg
from tests import float32
from tests import split_model as model
from tests.float32 import FLOOR, assert_same, assert_within, bound, operands, steered
from tests.split_model import BF16X6, FP16X3, UNSPLIT
from tests.support import (
    DEVICE,
    among_nans,
    assert_only_wrote,
    chunks_in,
    config_of,
    configs_of,
    launches_of,
    nans,
    normal,
)
from triton_gemm.report.inputs import KINDS
from triton_gemm.workloads.case import LAYOUTS

ROUTES = [FP16X3, BF16X6, UNSPLIT]
MIB = 2**20

pytestmark = pytest.mark.usefixtures("_true_float32")
each_width = pytest.mark.parametrize("width", [128, 64])


@pytest.fixture
def _true_float32(matmul_settings):
    """From cuBLAS. Our own default would follow this to "ieee", so calls name their precision."""
    matmul_settings.fp32_precision = "ieee"


def ours(a, b, **options):
    return tg.matmul(a, b, precision="fp32", **options)


def planes_config(a, b, width=128, family="planes"):
    fitting = [c for c in configs_of(family, a, b, precision="fp32") if c.block_n == width]
    return max(fitting, key=str)


def floats(*shape, seed=0):
    return normal(*shape, dtype=torch.float32, seed=seed)


def in_layout(layout, a, b, **options):
    return among_nans(a, layout[0], **options), among_nans(b, layout[1], **options)


def assert_as_modelled(result, a, b, width):
    """Bit for bit, but that float64 sums may go in any order. Gives the routes of the tiles."""
    routes = set()
    for row in range(0, len(a), 128):
        for col in range(0, b.shape[1], width):
            tile = slice(row, row + 128), slice(col, col + width)
            expected, route = model.product(a[tile[0]], b[:, tile[1]])
            ulp = 2**-23 if route == UNSPLIT else 0
            torch.testing.assert_close(result[tile], expected, rtol=ulp, atol=0)
            routes.add(route)
    return routes


def assert_every_route_works(a, b, layout, out, width=128, in_panels=False, **padding):
    """Each band of rows, the ragged one too, takes each route in turn. NaN surrounds all three."""
    for turn in range(len(ROUTES)):
        x, y = in_layout(layout, *steered(a, b, ROUTES[turn:] + ROUTES[:turn]), **padding)
        for family in ("planes stream", "planes"):
            ours(x, y, out=out.fill_(math.nan), config=planes_config(x, y, width, family))
            assert_within(FLOOR, out, x, y)
            assert_only_wrote(out)
    last = (-1,) * (out.ndim - 2)
    if not in_panels:  # those always use stream-K, and the model does not
        assert assert_as_modelled(out[last], x[last], y[last], width) == set(ROUTES)


def out_for(*shape, layout="n", **padding):
    return among_nans(nans(*shape, dtype=torch.float32), layout, **padding)


def assert_contract(multiply, shape):
    for clause in float32.CLAUSES:
        clause(multiply, shape)
    float32.assert_accurate_on(KINDS, multiply, torch.matmul, shape)


@each_width
@pytest.mark.parametrize(
    "shape",
    [(1024, 1024, 128), (72, 40, 256), (260, 136, 1100), (16, 1024, 4096), (256, 256, 16384)],
)
def test_the_contract_with_each_planes_config(shape, width):
    for family in ("planes", "planes stream"):
        config = planes_config(*operands("normal", shape), width, family)
        assert_contract(partial(ours, config=config), shape)


@pytest.mark.parametrize(
    "shape",
    [
        (2048, 2048, 512),
        (1024, 1024, 64),
        (256, 256, 256),
        (256, 256, 16384),
        (32, 1024, 4096),
        (1, 1024, 4096),
        (33, 17, 65),
    ],
)
def test_the_contract_with_the_automatic_choice(shape):
    assert_contract(ours, shape)


@pytest.mark.parametrize("family", [None, "planes", "planes stream"])
def test_a_k_of_a_million(family):
    def multiply(a, b):
        return ours(a, b, config=family and planes_config(a, b, family=family))

    float32.assert_long_sums_beat_a_sequential_one(multiply, 8)


@pytest.mark.parametrize("kind", float32.REPEATED)
@pytest.mark.parametrize("side", ["left", "right"])
def test_two_thousand_products_drift_no_more_than_twice_cublas(kind, side):
    q, start = float32.repeated(kind, 1024), operands("all-positive", (1024, 1024, 1024))[1]
    assert tg.explain(tg.mm, q, start, precision="fp32").kernel == "planes"

    def chain(multiply, dtype):
        matrix, y = q.to(dtype), start.to(dtype)
        for _ in range(2000):
            y = multiply(matrix, y) if side == "left" else multiply(y, matrix)
        return y

    exact = chain(torch.mm, torch.float64)
    mine, cublas = ((chain(f, torch.float32) - exact).norm() for f in (ours, torch.mm))
    assert mine <= 2 * cublas


@each_width
def test_the_bits_are_the_models(width):
    """With routes that differ along both sides, and sums of several runs."""
    a, b = steered(*operands("uniform", (260, 136, 1100)), ROUTES)
    b[0, -1], a[:, 0] = 2.0**27, 0
    result = ours(a, b, config=planes_config(a, b, width))
    assert assert_as_modelled(result, a, b, width) == set(ROUTES)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout):
    assert_every_route_works(floats(260, 264), floats(264, 136), layout, out_for(260, 136))


@pytest.mark.parametrize(("layout", "out_layout", "width"), [("nn", "n", 128), ("tt", "t", 64)])
def test_unaligned_sizes_and_addresses(layout, out_layout, width):
    out = out_for(257, 131, layout=out_layout, pad=3, offset=1)
    assert_every_route_works(
        floats(257, 259), floats(259, 131), layout, out, width, pad=1, offset=3
    )


def test_operands_and_an_output_with_no_unit_stride():
    def spread(x):
        return nans(2 * len(x), 3 * x.shape[1], dtype=x.dtype)[::2, ::3].copy_(x)

    a, b = map(spread, steered(floats(260, 257), floats(257, 70), ROUTES))
    out = spread(nans(260, 70, dtype=torch.float32))
    ours(a, b, out=out, config=planes_config(a, b))
    assert assert_as_modelled(out, a, b, 128) == set(ROUTES)
    assert_only_wrote(out)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), (3,)), ((3,), (1,)), ((2, 1), (1, 3))], ids=str
)
def test_batches(a_batch, b_batch):
    out = out_for(*torch.broadcast_shapes(a_batch, b_batch), 260, 72)
    assert_every_route_works(floats(*a_batch, 260, 264), floats(*b_batch, 264, 72), "nt", out)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_panels(batch, limit_scratch):
    limit_scratch(2_700_000)
    a, b = floats(*batch, 516, 264), floats(*batch, 264, 520)
    launches = launches_of(planes_config(a, b), a, b, precision="fp32")
    assert chunks_in(launches) == 4 * math.prod(batch)
    assert_every_route_works(a, b, "nt", out_for(*batch, 516, 520), in_panels=True)


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_the_contract_with_k_in_runs(layout, limit_scratch):
    limit_scratch(4_000_000)
    shape = 260, 136, 3000

    def multiply(a, b):
        a, b = in_layout(layout, a, b)
        return ours(a, b, config=planes_config(a, b))

    a, b = operands("normal", shape)
    runs = chunks_in(launches_of(planes_config(a, b), a, b, precision="fp32"))
    assert runs > 3
    *clauses, at_the_ends = float32.CLAUSES
    for clause in clauses:
        clause(multiply, shape)
    at_the_ends(multiply, shape, roundings=runs)
    float32.assert_accurate_on(KINDS, multiply, torch.matmul, shape)


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_a_k_past_any_scratch(layout):
    a, b = in_layout(layout, *operands("all-positive", (512, 520, 300_001)))
    assert tg.explain(tg.matmul, a, b, precision="fp32").kernel == "planes"
    assert_within(FLOOR, ours(a, b), a, b)


@pytest.mark.parametrize("shape", [(128, 128, 8192), (384, 260, 4100), (2048, 2048, 300)])
def test_unsplit_tiles_are_shared_out_in_pieces(shape):
    """From one tile, whose K is split 32 ways, to more pieces than there are programs."""
    for routes in ([UNSPLIT], [FP16X3, UNSPLIT]):
        a, b = steered(*operands("normal", shape), routes)
        multiply = partial(ours, a, b, config=planes_config(a, b))
        assert_within(FLOOR, first := multiply(), a, b)
        assert all(torch.equal(multiply(), first) for _ in range(10))


@pytest.mark.parametrize("family", ["planes", "planes stream"])
def test_the_same_bits_every_time(family):
    a, b = steered(*operands("normal", (384, 256, 4096)), ROUTES)
    multiply = partial(ours, a, b, config=planes_config(a, b, family=family))
    first = multiply()
    assert_within(FLOOR, first, a, b)
    assert (torch.stack([multiply() for _ in range(50)]) == first).all()


@pytest.mark.parametrize("family", ["planes", "planes stream"])
def test_a_graph_follows_its_inputs_from_route_to_route(family):
    shape = 256, 256, 4096
    (a, b), graph = operands("normal", shape), torch.cuda.CUDAGraph()
    multiply = partial(ours, a, b, config=planes_config(a, b, family=family))
    multiply()
    with torch.cuda.graph(graph):
        result = multiply()
    for seed, route in enumerate([FP16X3, BF16X6, UNSPLIT, FP16X3, UNSPLIT, BF16X6, FP16X3]):
        x, y = steered(*operands("normal", shape, seed), [route])
        if route == UNSPLIT:
            x[0, 0], y[1, -1] = math.inf, math.nan
        a.copy_(x)
        b.copy_(y)
        graph.replay()
        assert_within(FLOOR, result, a, b)
        assert_same(result, multiply())


def test_a_route_without_scratch_runs_when_memory_is_short():
    (a, b), out = operands("relu", (2048, 2048, 2048)), out_for(2048, 2048)
    config = planes_config(a, b)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    held = []
    try:
        with pytest.raises(torch.OutOfMemoryError):  # fill the gaps in what the allocator holds
            held.extend(torch.empty_like(a) for _ in range(1000))
        with pytest.warns(UserWarning, match="no room for its scratch"):
            ours(a, b, out=out, config=config)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_within(FLOOR, out, a, b)


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (65536, 128, 4096), (8192, 8192, 8192)])
def test_peak_memory(shape):
    (a, b), out = operands("normal", shape), nans(*shape[:2], dtype=torch.float32)
    config = planes_config(a, b, family="planes stream")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    ours(a, b, out=out, config=config)
    scratch = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert b.nbytes < scratch <= min(2.5 * (a.nbytes + b.nbytes) + 64 * MIB, 512 * MIB)
    assert_within(FLOOR, out[127::128], a[127::128], b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tf32_rounds_as_cublas_does(layout, matmul_settings):
    """To nearest, with ties to even. No NaN, whatever its payload, becomes a number."""
    side, family = 1024, "gluon repack" if layout == "tn" else "gluon"
    bits = floats(side, side).view(torch.int32)
    bits[::2] = bits[::2] & ~0x1FFF | 0x1000
    is_tie = bits & 0x1FFF == 0x1000
    rounded = ((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF).view(torch.float32)
    for row, payload in enumerate([0x7F80_0001, 0x7FFF_FFFF, -1]):
        bits[row, 0], rounded[row] = payload, math.nan
    values, identity = bits.view(torch.float32), torch.eye(side, device=DEVICE)
    matmul_settings.fp32_precision = "tf32"

    for pair, turned in (((values, identity), False), ((identity, values.T), True)):
        a, b = in_layout(layout, *pair)
        result = tg.mm(a, b, precision="tf32", config=config_of(family, a, b, precision="tf32"))
        result, cublas = (x.T if turned else x for x in (result, a @ b))
        assert_same(result, rounded)
        assert_same(result[3:][~is_tie[3:]], cublas[3:][~is_tie[3:]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ieee_with_repacking(layout):
    """A b that lies along K is copied even where it is aligned."""
    for padding in [{"pad": 1, "offset": 1}, {}][: 1 + (layout[1] == "t")]:
        a, b = in_layout(layout, *operands("opposed scales", (260, 136, 200)), **padding)
        out = out_for(260, 136)
        config = config_of("pointer repack", a, b, precision="ieee")
        tg.mm(a, b, out=out, precision="ieee", config=config)
        assert_within(bound(200), out, a, b)
        assert_only_wrote(out)
