"""Every legal config of `scaled_mm`, int8 `mm` and `grouped_mm`; their bits; graphs; memory."""

import pytest
import torch

import triton_gemm as tg
from tests.quantised import (
    E4M3,
    E5M2,
    FORMS,
    INT8,
    Scaled,
    as_bytes,
    assert_grouped,
    eager_grouped,
    offsets_of,
)
from tests.support import among_nans, assert_exact, integers, normal
from triton_gemm import dispatch, kernels
from triton_gemm.core.call import Call
from triton_gemm.dispatch import planning, plans
from triton_gemm.tuning import cost_model, selection
from triton_gemm.tuning.store import Records

PARTS = 3  # so that parallel workers share the compiling
each_part = pytest.mark.parametrize("part", range(PARTS))
# More tiles than SMs and more steps than stages; then few tiles, whose K is cut.
MANY_TILES, LONG_K, UNALIGNED = (2312, 2128, 1424), (40, 272, 9008), (301, 267, 523)


def share_of(configs, part):
    binaries = sorted({config.binary for config in configs})[part::PARTS]
    return {c.unordered: c for c in configs if c.binary in binaries}.values()


def assert_each_is_exact(run, configs, expected):
    wrong = [config for config in configs if not torch.equal(run(config=config), expected)]
    assert not wrong


@each_part
@pytest.mark.parametrize(
    ("form", "dtypes", "options"),
    [
        *((form, (E4M3, E4M3), {}) for form in FORMS),
        ("row", (E5M2, E4M3), {"fast_accum": True}),
        ("row", (INT8, INT8), {}),
        ("block", (INT8, INT8), {}),
    ],
    ids=str,
)
def test_scaled(form, dtypes, options, part):
    for sizes in (MANY_TILES, LONG_K):
        call = Scaled(form, *sizes, dtypes).having(out_dtype=torch.bfloat16, **options)
        assert_each_is_exact(call, share_of(call.configs(), part), call.expected())


@each_part
def test_scaled_with_a_bias_and_nothing_aligned(part):
    call = Scaled("row", *UNALIGNED, layout="tn", pad=1, offset=1).having(bias=integers(267))
    assert_each_is_exact(call, share_of(call.configs(), part), call.expected())


@each_part
def test_int8(part):
    for m, n, k in (MANY_TILES, LONG_K):
        a, b = ((60 * normal(rows, k)).clamp(-128, 127) for rows in (m, n))
        a, b = as_bytes(a, INT8), as_bytes(b, INT8).T

        def run(config, a=a, b=b):
            return tg.mm(a, b, out_dtype=torch.int32, config=config)

        configs = tg.configs(tg.mm, a, b, out_dtype=torch.int32)
        assert_each_is_exact(run, share_of(configs, part), (a.double() @ b.double()).int())


def test_int8_batches():
    a, b = as_bytes(60 * integers(5, 136, 272), INT8), as_bytes(60 * integers(5, 272, 72), INT8)
    configs = tg.configs(tg.bmm, a, b, out_dtype=torch.int32)
    for config in {(c.kernel, c.block_m < 64): c for c in configs[::-1]}.values():
        assert_exact(tg.bmm(a, b, out_dtype=torch.int32, config=config), a, b)


def test_int8_asks_for_its_out_dtype():
    a = as_bytes(integers(32, 32), INT8)
    with pytest.raises(RuntimeError, match=r"needs out_dtype=torch\.int32"):
        tg.mm(a, a)


def test_a_tall_int8_product_with_a_short_k():
    a, b = as_bytes(60 * integers(200704, 144), INT8), as_bytes(60 * integers(64, 144), INT8).T
    assert_exact(tg.mm(a, b, out_dtype=torch.int32), a, b)


GROUPS = [700, 0, 1, 129, *[3, 0, 40] * 12, 1100, 64]


@each_part
@pytest.mark.parametrize(("layout", "n"), [("t", 1096), ("n", 1096), ("t", 267)])
def test_grouped(layout, n, part):
    a = among_nans(integers(sum(GROUPS) + 300, 712))
    b, offsets = among_nans(integers(len(GROUPS), 712, n), layout), offsets_of(GROUPS)
    expected = eager_grouped(a.double(), b.double(), offsets).half()
    configs = share_of(tg.configs(tg.grouped_mm, a, b, offsets), part)
    assert_each_is_exact(
        lambda config: tg.grouped_mm(a, b, offsets, config=config), configs, expected
    )


@each_part
def test_grouped_along_k(part):
    """b's gradient, whose config only tuning can choose."""
    rows, offsets = sum(GROUPS), offsets_of(GROUPS)
    a, b = (among_nans(integers(rows + 9, width)) for width in (392, 520))
    a[rows:] = b[rows:] = torch.nan
    parts = zip(a[:rows].double().split(GROUPS), b[:rows].double().split(GROUPS), strict=True)
    expected = torch.stack([x.T @ y for x, y in parts]).half()
    gradient = Call((a.T, b, offsets), op="grouped_mm")
    call = planning.examine(gradient)

    def run(config):
        return dispatch.multiply(gradient._replace(config=config))

    configs = cost_model.rank(call.problem, call.device)
    assert_each_is_exact(run, share_of(configs, part), expected)


def test_gradients_of_operands_that_start_their_own_allocations():
    """Nothing is mapped just before them, so a descriptor may not begin there."""
    torch.cuda.empty_cache()
    a, b = integers(16384, 1536), integers(4, 1536, 2048)
    assert_grouped(a, b, offsets_of([1, 0, 9001, 7000]))


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("positive", [False, True])
def test_fp8_keeps_the_error_rule_on_a_long_k(positive, form, fast_accum):
    call = Scaled(form, 256, 512, 4096, exact=False).having(fast_accum=fast_accum)
    if positive and not fast_accum:
        call.a, call.b = ((x.view(INT8) & 127).view(E4M3) for x in (call.a, call.b))
    call.assert_right(call())


@pytest.mark.parametrize(
    ("form", "n", "layout", "fast_accum"),
    [
        ("tensor", 528, "nt", True),
        ("row", 528, "tn", False),
        ("row", 48, "nt", False),  # in runs
        ("block", 528, "nt", False),
    ],
)
def test_a_scaled_row_is_batch_invariant(form, n, layout, fast_accum):
    call = Scaled(form, 300, n, 4112, layout=layout, exact=False)
    call.having(bias=normal(n), fast_accum=fast_accum)
    call.scales = [scale * (1.5 + normal(*scale.shape).float().sin()) for scale in call.scales]
    with tg.batch_invariant():
        whole = call()
        assert_each_is_exact(call, {c.unordered: c for c in call.configs()}.values(), whole)
        call.a = call.a[200:203]
        call.scales[0] = call.scales[0][200:203] if form != "tensor" else call.scales[0]
        assert torch.equal(call(), whole[200:203])


def test_a_grouped_row_is_batch_invariant():
    a, b = normal(900, 1032), normal(2, 264, 1032).mT
    with tg.batch_invariant():
        whole = tg.grouped_mm(a, b, offsets_of([333, 567]))
        assert torch.equal(tg.grouped_mm(a[330:335], b, offsets_of([3, 2])), whole[330:335])


def test_a_graph_follows_its_scales_and_offsets():
    call = Scaled("block", 200, 272, 1040)
    a, b, offsets = integers(500, 136), integers(3, 72, 136).mT, offsets_of([100, 300, 100])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a wait on the host would fail here
        scaled, grouped = call(), tg.grouped_mm(a, b, offsets)
    for sizes in ([0, 499, 1], [7, 7, 7]):
        offsets.copy_(offsets_of(sizes))
        call.scales[0].mul_(2)
        graph.replay()
        assert torch.equal(scaled, call.expected())
        assert torch.equal(grouped, eager_grouped(a.double(), b.double(), offsets).half())


def test_native_layouts_allocate_only_the_output():
    call = Scaled("block", 4096, 4096, 1024)
    a, b, offsets = integers(4096, 1024), integers(4, 512, 1024).mT, offsets_of([1000] * 4)
    bytes_a, bytes_b = call.a.view(INT8), call.b.view(INT8)
    for run in (
        call,
        lambda: tg.mm(bytes_a, bytes_b, out_dtype=torch.int32),
        lambda: tg.grouped_mm(a, b, offsets),
    ):
        run()
        (plan,) = list(plans.held())[-1:]
        config = next(selection.choices(plan.problem, plan.device, Records())).config
        scratch = max(x.scratch_bytes for x in kernels.launches(plan.problem, plan.device, config))
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), run()
        assert not config.option("repack")
        assert torch.cuda.max_memory_allocated() - before <= result.nbytes + scratch + 2**21
        del result


def test_each_can_be_tuned():
    call = Scaled("block", 64, 256, 512).having(out_dtype=torch.bfloat16)
    a, b, offsets = integers(300, 136), integers(3, 72, 136).mT, offsets_of([100, 7, 100])
    for op, args, options in (
        (tg.scaled_mm, (call.a, call.b, *call.scales), {}),
        (tg.mm, (call.a.view(INT8), call.b.view(INT8)), {"out_dtype": torch.int32}),
        (tg.grouped_mm, (a, b, offsets), {}),
    ):
        winner, explanation = tg.tune(op, *args, **options), tg.explain(op, *args, **options)
        assert (explanation.config, explanation.source) == (winner, "store")
