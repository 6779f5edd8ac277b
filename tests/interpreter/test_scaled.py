"""`scaled_mm`, and `mm` on int8."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.quantised import E4M3, E5M2, FORMS, INT8, Scaled, as_bytes
from tests.support import DEVICE, assert_exact, config_of, integers, normal, of_family
from triton_gemm import runtime
from triton_gemm.core import fallback
from triton_gemm.core.call import Call
from triton_gemm.core.device import PRESETS
from triton_gemm.workloads.case import LAYOUTS

pytestmark = pytest.mark.usefixtures("no_fallback")
torchs_own = fallback.multiply
each_family = pytest.mark.parametrize(
    "family", ["pointer", "pointer split", "gluon", "gluon stream", "cluster"]
)


def forced(family, call):
    return of_family(family, call.configs())[0]


@each_family
@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=str)
@pytest.mark.parametrize("form", [*FORMS, "rows only", "columns only"])
def test_each_form_of_scales_on_ragged_sizes(form, dtype, family):
    call = Scaled(form, 37, 141, 1100, (dtype, dtype)).having(bias=integers(141))
    call.assert_exact(config=forced(family, call))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("repack", [0, 1])
def test_layouts_and_addresses_that_torch_refuses(layout, repack):
    call = Scaled("block", 35, 131, 259, (E5M2, E4M3), layout, pad=1, offset=1)
    call.assert_exact(config=next(c for c in call.configs() if c.option("repack") == repack))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_rounding(form, fast_accum, out_dtype):
    call = Scaled(form, 20, 136, 300, (E4M3, E5M2), exact=False)
    call.scales = [scale * (1.5 + normal(*scale.shape).float().sin()) / 77 for scale in call.scales]
    call.having(out_dtype=out_dtype, fast_accum=fast_accum, bias=normal(136, dtype=out_dtype))
    call.assert_right(call())


@pytest.mark.parametrize("sizes", [(0, 8, 16), (8, 0, 16), (8, 8, 0), (1, 1, 1), (1, 300, 128)])
@pytest.mark.parametrize("form", FORMS)
def test_empty_and_tiny_sizes(form, sizes):
    Scaled(form, *sizes).having(bias=integers(sizes[1])).assert_exact()


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_fp8_value(dtype):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)[:, None]
    one = torch.ones(1, 1, device=DEVICE)
    result = tg.scaled_mm(codes, one.to(dtype), one, one, out_dtype=torch.float32)
    torch.testing.assert_close(result, codes.float(), rtol=0, atol=0, equal_nan=True)


@each_family
@pytest.mark.parametrize("form", FORMS)
def test_small_products_survive_a_large_one_in_another_block(form, family):
    """A tensor core would drop them: they lie more than 14 bits below it."""
    call = Scaled(form, 8, 8, 1024)
    row = torch.full((8, 1024), 0.25, device=DEVICE)
    row[:, :128], row[:, 0] = 0, 256
    call.a, call.b = row.to(E4M3), row.to(E4M3).T
    call.assert_exact(config=forced(family, call))


def test_a_nan_scale_spoils_only_its_own_results():
    call = Scaled("block", 20, 260, 300)
    call.scales[0][3, 1], call.scales[1][2, 1] = math.nan, math.nan
    assert torch.equal(call().isnan(), call.expected().isnan())


def test_the_scales_are_read_at_each_call():
    call = Scaled("tensor", 8, 8, 32)
    for _ in range(4):
        call.scales = [2 * scale for scale in call.scales]
        call.assert_exact()


@pytest.mark.parametrize("form", FORMS)
def test_torchs_way_means_the_same(form):
    call = Scaled(form, 5, 300, 200).having(bias=integers(300), out_dtype=torch.float16)
    tensors = call.a, call.b, *call.scales, call.options["bias"]
    result = torchs_own(Call.scaled(*tensors, out_dtype=torch.float16))
    assert torch.equal(result, call.expected())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"scale_a": torch.ones(6)}, r"\(6, 3\) and \(3, 2\), a scale for each block"),
        ({"scale_a": torch.ones(6, 3)}, r"shapes \(6, 3\) and \(1, 130\)"),
        ({"scale_b": torch.ones(130, 1)}, r"\(6, 1\) and \(1, 130\), a scale for each row"),
        ({"scale_b": torch.ones(1).half()}, "scale_b to be torch.float32, but got torch.float16"),
        ({"scale_a": 2.0}, "needs a tensor for scale_a, but got float"),
        ({"bias": torch.ones(1, 130)}, r"bias of shape \(130,\)"),
        ({"bias": torch.ones(130).int()}, "bias to be torch.bfloat16 or"),
        ({"a": torch.ones(6, 300)}, "float8_e4m3fn or torch.float8_e5m2, or both torch.int8"),
        ({"a": torch.ones(6, 300).to(INT8)}, "but got torch.int8 and torch.float8_e4m3fn"),
        ({"a": torch.ones(6, 301).to(E4M3)}, "inner sizes 301 and 300 differ"),
        ({"a": torch.ones(1, 6, 300).to(E4M3)}, "both must have 2 dimensions$"),
        ({"out_dtype": torch.int32}, "takes out_dtype torch.bfloat16 or torch.float16 or"),
        ({"bias": torch.ones(130).to_sparse()}, "bias is sparse or nested"),
    ],
)
def test_bad_arguments_say_what_is_accepted(change, words):
    call = Scaled("row", 6, 130, 300)
    given = dict(zip(("a", "b", "scale_a", "scale_b"), (call.a, call.b, *call.scales), strict=True))
    tg.scaled_mm(**given)
    given |= {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises((RuntimeError, TypeError), match=words):
        tg.scaled_mm(**given)


def test_fp8_on_a_gpu_without_it(monkeypatch):
    monkeypatch.setattr(runtime, "device_for", lambda where: PRESETS["a100"])
    with pytest.raises(RuntimeError, match=r"sm_89 or later.*A100.*sm_80.*takes int8"):
        Scaled("row", 8, 8, 32)()
    assert Scaled("row", 8, 8, 32, (INT8, INT8)).configs()


def test_there_is_no_derivative_and_none_is_dropped_in_silence():
    call = Scaled("tensor", 8, 8, 32)
    result = call(bias=integers(8).requires_grad_())
    with pytest.raises(RuntimeError, match="has no derivative"):
        result.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no derivative"):
        call(bias=forward_ad.make_dual(integers(8), integers(8)))


def test_torch_func_is_told_so_too():
    call = Scaled("tensor", 8, 8, 32)
    with pytest.raises(NotImplementedError, match="has no derivative"):
        torch.func.grad(lambda bias: call(bias=bias).sum())(integers(8))


def test_the_operator():
    call = Scaled("block", 6, 130, 300, (INT8, INT8))
    arguments = (call.a, call.b, *call.scales, None, torch.float32, False, None, None)
    torch.library.opcheck(torch.ops.triton_gemm.scaled_mm.default, arguments)
    with FlopCounterMode(display=False) as counter:
        call.assert_exact()
    ours = counter.get_flop_counts()["Global"][torch.ops.triton_gemm.scaled_mm]
    assert ours == 2 * 6 * 130 * 300


def int8s(*shape, layout="n", seed=0, **placing):
    drawn = torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed))
    return as_bytes(drawn.to(DEVICE), INT8, layout, **placing)


@each_family
def test_int8_is_exact_past_float32s_24_bits(family):
    a, b = int8s(35, 5000) | 64, int8s(5000, 45, layout="t", seed=1) | 64
    a[0], b[:, 0] = 127, 127
    a, b = as_bytes(a, INT8), as_bytes(b, INT8, "t")
    config = config_of(family, a, b, out_dtype=torch.int32)
    assert_exact(tg.mm(a, b, out_dtype=torch.int32, config=config), a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(300, 64, 144), (1, 1, 1), (17, 3, 0), (33, 29, 131)])
def test_int8_in_any_layout_and_size(sizes, layout):
    m, n, k = sizes
    a, b = int8s(m, k, layout=layout[0], pad=1), int8s(k, n, layout=layout[1], pad=1, seed=1)
    assert_exact(tg.mm(a, b, out_dtype=torch.int32), a, b)


def test_int8_batches_vectors_and_out():
    a, b = int8s(3, 1, 9, 40), int8s(2, 40, 7, seed=1)
    assert_exact(tg.matmul(a, b, out_dtype=torch.int32), a, b)
    assert_exact(tg.matmul(a, b[0, :, 0], out_dtype=torch.int32), a, b[0, :, 0])
    out = torch.empty(7, 9, dtype=torch.int32, device=DEVICE).T
    assert_exact(tg.mm(a[0, 0], b[0], out_dtype=torch.int32, out=out), a[0, 0], b[0])


@pytest.mark.parametrize("family", ["pointer", "gluon"])
def test_sums_may_pass_int32_on_the_way(family):
    a, b = (torch.full((1, 2**18), -128, dtype=INT8, device=DEVICE) for _ in "ab")
    b[:, 2**17 + 999 :] = 127
    config = config_of(family, a, b.T, out_dtype=torch.int32)
    assert_exact(tg.mm(a, b.T, out_dtype=torch.int32, config=config), a, b.T)

    call = Scaled("tensor", 1, 1, 1, (INT8, INT8))
    call.a, call.b = a, a.T
    call.assert_exact(config=forced(family, call))


def test_int8_updates_are_refused():
    a = int8s(4, 4)
    with pytest.raises(RuntimeError, match=r"takes out_dtype torch\.int8, but got torch\.int32"):
        tg.addmm(a.int(), a, a, out_dtype=torch.int32)


def test_one_number_expanded_to_each_row_is_a_scale_for_the_tensor():
    call = Scaled("tensor", 8, 8, 32)
    scales = call.scales[0].reshape(1, 1).expand(8, 1), call.scales[1].reshape(1, 1).expand(1, 8)
    assert "scaled+tensor" in repr(tg.explain(tg.scaled_mm, call.a, call.b, *scales))
    assert torch.equal(tg.scaled_mm(call.a, call.b, *scales, **call.options), call.expected())


def test_autocast_leaves_it_alone_even_with_no_out_dtype():
    call = Scaled("row", 8, 8, 32)
    with torch.autocast(DEVICE), pytest.raises(RuntimeError, match=r"takes out_dtype.*got None"):
        tg.scaled_mm(call.a, call.b, *call.scales, out_dtype=None)
