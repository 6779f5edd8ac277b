"""Products with quantised weights. `tests/gpu/test_packed.py` has every config of Hopper's."""

import pytest
import torch
from torch.nn import functional

import triton_gemm as tg
from tests.packed import SCHEME_IDS, SCHEMES, assert_equal, known, one_of_each_binary
from tests.support import DEVICE, among_nans, integers, normal
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.dispatch import plans
from triton_gemm.kernels.packed import PackingTraits, unpack_weight
from triton_gemm.quantized.tensor import storage_of
from triton_gemm.workloads import shapes

BF16 = torch.bfloat16
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=SCHEME_IDS)
each_dtype = pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=["bf16", "fp16"])


@pytest.mark.each_triton
@each_scheme
@each_dtype
def test_the_kernels_unpack_every_code_to_the_dequantised_weight(scheme, dtype):
    """With x the identity, the result is the weight."""
    weight, dense = known(70, 136, *scheme, dtype=dtype, exact=False)
    assert_equal(weight.dequantize(), dense)
    assert_equal(tg.linear(torch.eye(136, dtype=dtype, device=DEVICE), weight).T, dense)

    unpacked, packing = torch.empty_like(dense), weight.header.packed.packing
    unpack_weight[4,](weight.codes, unpacked, 70, 136, PackingTraits.of(packing, dtype))
    assert_equal(unpacked, dense)


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize(
    ("stored", "used"), [(torch.float32, BF16), (BF16, torch.float16), (torch.float16, BF16)]
)
def test_scales_of_another_dtype_are_rounded_as_they_are_read(format, stored, used):
    weight = known(40, 72, format, dtype=stored, exact=False)[0].to(used)
    result = tg.linear(torch.eye(72, dtype=used, device=DEVICE), weight)
    assert_equal(result.T, weight.cpu().dequantize().to(DEVICE))


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 1, 130), (2, 65, 1), (1, 129, 127), (17, 9, 385), (0, 8, 8), (2, 0, 8)]
)
@pytest.mark.parametrize("scheme", [("int4", 32), ("int8", None)], ids=["int4", "int8"])
def test_any_sizes(sizes, scheme):
    m, n, k = sizes
    x, (weight, dense) = among_nans(integers(m, k, dtype=BF16), pad=1), known(n, k, *scheme)
    assert_equal(tg.linear(x, weight), x.double() @ dense.double().T)


def test_an_empty_k_gives_the_bias():
    weight, bias = tg.quantize(normal(5, 0), "int4"), integers(5)
    assert_equal(tg.linear(normal(3, 0), weight, bias), bias.expand(3, 5))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0],
        lambda x: x,
        lambda x: x.transpose(0, 1),
        lambda x: x[:, -1:],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x[0].T.contiguous().T,
    ],
)
def test_any_layout_of_x(view):
    x, (weight, dense) = view(integers(3, 5, 136, dtype=BF16)), known(24, 136)
    for multiply in (tg.linear, functional.linear):
        assert_equal(multiply(x, weight), x.double() @ dense.double().T)


def test_every_binary():
    x, (weight, dense) = integers(20, 520, dtype=BF16), known(72, 520, "int4", 128)
    for config in one_of_each_binary(tg.linear, x, weight):
        assert_equal(tg.linear(x, weight, config=config), x.double() @ dense.double().T, config)


@pytest.mark.parametrize("residual", [(2, 5, 40), (5, 40), (2, 5, 1)])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_bias_an_activation_and_a_residual_are_rounded_once(residual, dtype):
    x, (weight, dense) = integers(2, 5, 136, dtype=BF16), known(40, 136)
    bias, residual = 9 * integers(40, dtype=BF16), integers(*residual, dtype=dtype)
    result = tg.linear(x, weight, bias, activation="relu", residual=residual)
    assert result.dtype == dtype
    assert_equal(result, (x.double() @ dense.double().T + bias).relu() + residual)


@pytest.mark.parametrize("up_scheme", [("int4", 128), ("int8", None), None])
def test_a_gate_is_one_kernel_if_its_weights_are_alike(up_scheme, tmp_path):
    x, biases = normal(5, 136, dtype=BF16), normal(2, 72, dtype=BF16)
    gate, dense_gate = known(72, 136, "int4", 128, exact=False)
    up, dense_up = known(72, 136, *up_scheme or (), exact=False, seed=1)
    with tg.record(tmp_path / "shapes.csv"):
        result = tg.gated_linear(x, gate, up if up_scheme else dense_up, *biases)
    is_fused = up_scheme == ("int4", 128)
    call = Call.fused(x, dense_gate.T, biases[0], None, dense_up.T, biases[1], "silu")
    assert reference.judge(call, [result], stepwise=not is_fused)[0].right
    ops = [case.op for case in shapes.read_shapes(tmp_path / "shapes.csv")]
    assert ops == (["gated+bias+silu"] if is_fused else ["mm", "mm"])


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_the_gradients_are_those_of_the_dequantised_layer(activation, is_gated):
    (gate, dense_gate), (up, dense_up) = (known(40, 72, exact=False, seed=i) for i in range(2))
    gradient = normal(2, 3, 40, dtype=BF16)

    def gradients(*weights):
        x, bias = (normal(*shape, dtype=BF16).requires_grad_() for shape in ((2, 3, 72), (40,)))
        if is_gated:
            y = tg.gated_linear(x, *weights, bias, activation=activation)
        else:
            y = tg.linear(x, weights[0], bias, activation=activation)
        return torch.autograd.grad(y, (x, bias), gradient)

    torch.testing.assert_close(gradients(gate, up), gradients(dense_gate, dense_up))


def test_backward_keeps_no_dense_copy_of_the_weight():
    x, (weight, _), saved = normal(3, 256, dtype=BF16).requires_grad_(), known(64, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        functional.linear(x, weight)
    assert [tensor.data_ptr() for tensor in saved] == [weight.codes.data_ptr()]


def test_forward_mode_and_vmap():
    x, (weight, dense) = integers(2, 3, 72, dtype=BF16), known(24, 72)
    _, tangent = torch.func.jvp(lambda x: tg.linear(x, weight), (x,), (x + 1,))
    assert_equal(tangent, (x + 1).double() @ dense.double().T)
    mapped = torch.vmap(lambda x: tg.linear(x, weight), 1, 1)(x)
    assert_equal(mapped, x.double() @ dense.double().T)


def test_activation_order():
    (weight, _), order = known(24, 72, "int4", 32), torch.randperm(72, device=DEVICE)
    weight = tg.QuantizedTensor(storage_of(weight)._replace(order=order))
    x, dense = integers(3, 72, dtype=BF16).requires_grad_(), weight.dequantize()
    assert_equal(dense[:, order], known(24, 72, "int4", 32)[1])
    (y := tg.linear(x, weight)).sum().backward()
    assert_equal(y, x.double() @ dense.double().T)
    assert_equal(x.grad, dense.double().sum(0).expand(3, -1))
    with pytest.raises(RuntimeError, match="the last sizes 80 and 72 differ"):
        tg.linear(integers(3, 80, dtype=BF16), weight)


def test_autocast_and_float32():
    x, (weight, dense) = integers(3, 72, dtype=torch.float32), known(24, 72, dtype=torch.float32)
    assert_equal(functional.linear(x, weight), x.double() @ dense.double().T)
    with torch.autocast(DEVICE, BF16):
        result = functional.linear(x, weight, dense[:, 0])
        assert "int4" in str(tg.explain(tg.linear, x, weight))
    assert result.dtype == BF16
    assert_equal(result, x.double() @ dense.double().T + dense[:, 0])


def test_a_nan_stays_in_its_row():
    x, (weight, dense) = integers(4, 72, dtype=BF16), known(24, 72)
    x[1, 70] = torch.nan
    expected = (x.double() @ dense.double().T).to(BF16)
    torch.testing.assert_close(tg.linear(x, weight), expected, rtol=0, atol=0, equal_nan=True)


def test_batch_invariance():
    x, (weight, _) = normal(70, 4200, dtype=BF16), known(24, 4200, exact=False)
    with tg.batch_invariant():
        whole = tg.linear(x, weight)
        for config in one_of_each_binary(tg.linear, x[:3], weight):
            assert torch.equal(tg.linear(x[:3], weight, config=config), whole[:3])


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("multiply", [tg.linear, functional.linear])
def test_compiled_with_gradients(multiply, activations):
    weight = tg.quantize(normal(24, 72, dtype=BF16), activations or "int4", activations=activations)
    bias = normal(24, dtype=BF16).requires_grad_()

    def layer(x):
        return multiply(2 * x, weight, bias)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        x = normal(2, rows, 72, dtype=BF16).requires_grad_()
        found, expected = (
            (y := each(x), *torch.autograd.grad(y.sum(), (x, bias))) for each in (compiled, layer)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_recording_names_the_format(tmp_path):
    x = normal(3, 72, dtype=BF16)
    weights = known(24, 72, "int4", 32)[0], known(24, 72, "fp8", dtype=torch.float32)[0].to(BF16)
    with tg.record(tmp_path / "shapes.csv"):
        for weight in weights:
            functional.linear(x, weight, x[0, :24])
    cases = shapes.read_shapes(tmp_path / "shapes.csv")
    assert [case.dtype for case in cases] == ["bf16*int4g32", "bf16*fp8_fp32"]
    assert [case.problem().packing for case in cases] == [x.header.packed.packing for x in weights]
    assert {(x.m, x.n, x.k, x.strides, x.variants) for x in cases} == {(3, 24, 72, "", "bias")}


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, bias: (x[:, :64], bias), "the last sizes 64 and 72 differ"),
        (lambda x, bias: (x.half(), bias), r"weight.to\(torch.float16\) converts it"),
        (lambda x, bias: (x, bias[:5]), r"bias of shape \(5,\) does not broadcast"),
        (lambda x, bias: (x, bias.float()), "needs bias to be torch.bfloat16"),
        (lambda x, bias: (x.to("meta"), bias), "operands on one device"),
    ],
)
def test_bad_operands(change, message, activations):
    weight = tg.quantize(normal(24, 72, dtype=BF16), "int8", activations=activations)
    x, bias = change(normal(3, 72, dtype=BF16), normal(24, dtype=BF16))
    with pytest.raises(RuntimeError, match=message):
        tg.linear(x, weight, bias)


def test_the_operators_pass_torchs_checks():
    x, (weight, _) = normal(3, 72, dtype=BF16).requires_grad_(), known(24, 72)
    ops, shape = torch.ops.triton_gemm, ("int4", 128, BF16, 24, 72)
    arguments = x, weight.codes, *[None] * 4, "silu", *shape, None, 0, False
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(ops.packed_linear.default, arguments, test_utils=checks)
    torch.library.opcheck(ops.unpack.default, (weight.codes, BF16, *shape))
    torch.library.opcheck(ops.quantize_rows.default, (x.detach(), torch.int8))
    with pytest.raises(RuntimeError, match=r"is stored as torch.uint8 of shape \(1, 1, 4288\)"):
        ops.packed_linear(x, weight.codes[..., :-16], *arguments[2:])


@pytest.mark.usefixtures("no_fallback")
def test_a_transposed_weight_is_never_left_to_torch():
    x, weight = integers(5, 128), tg.quantize(integers(24, 128), "int8")
    assert tg.explain(tg.matmul, x, weight.T).config is not None
    found = tg.matmul(x, weight.T)
    assert len(list(plans.held())) == 1
    assert torch.equal(found, tg.matmul(x, weight.dequantize().T))
