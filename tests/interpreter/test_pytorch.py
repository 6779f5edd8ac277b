"""Autocast, tentrants and unusual tensors: a right result or a clear error."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import triton_gemm as tg
from tests.support import DEVICE, assert_exact, integers, nans, run_python


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_work_where_no_gradient_is_needed(mode):
    x, weight = integers(4, 6), torch.nn.Parameter(integers(3, 6))
    with mode():
        assert_exact(tg.mm(x, weight.T, out=nans(4, 3)), x, weight.T)
        assert_exact(tg.mm(weight, x.T), weight, x.T)


def test_autocast_gives_torchs_dtypes():
    x, weight = integers(4, 6, dtype=torch.bfloat16), integers(6, 3, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = tg.matmul(x, weight)
        assert result.dtype == torch.matmul(x, weight).dtype == torch.bfloat16
        assert tg.matmul(x.double(), weight.double()).dtype == torch.float64
        assert "bf16" in str(tg.explain(tg.matmul, x.float(), weight))
    assert_exact(result, x, weight)


def test_a_lazily_negated_tensor():
    real = integers(6, 6, dtype=torch.float32)
    negated = torch.complex(real, real).conj().imag
    assert negated.is_neg()
    assert_exact(tg.mm(negated, real), -real, real)
    out = torch.complex(real, real).conj().imag
    assert_exact(tg.mm(real, real, out=out), real, real)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, *inputs: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
        lambda f, *inputs: make_fx(f)(*inputs),
        pytest.param(
            lambda f, *inputs: torch.jit.trace(f, inputs, check_trace=False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch removed it"),
        ),
    ],
    ids=["compile", "make_fx", "jit.trace"],
)
def test_a_traced_program_still_multiplies(trace):
    def program(a, b):
        return tg.matmul(a, b)

    a, b = integers(2, 5, 6), integers(6, 3)
    traced = trace(program, a, b)
    assert_exact(traced(a, b), a, b)
    a = integers(2, 9, 6, seed=1)
    assert_exact(traced(a, b), a, b)


@pytest.mark.filterwarnings("ignore")
def test_what_the_kernels_do_not_take_goes_to_torch_and_says_so():
    real = integers(5, 5, dtype=torch.float32)
    for a, b, reason in [
        (real.cdouble().conj(), real.cdouble() * 1j, "not torch.complex128"),
        (real.to_sparse(), real, "dense tensors only"),
    ]:
        assert torch.equal(tg.mm(a, b), torch.mm(a, b))
        explanation = tg.explain(tg.mm, a, b)
        assert explanation.kernel == "torch"
        assert reason in str(explanation)
        assert tg.configs(tg.mm, a, b) == []
        with pytest.raises(RuntimeError, match=reason):
            tg.tune(tg.mm, a, b)
    assert tg.mm(real.to("meta"), real.to("meta")).shape == (5, 5)


@pytest.mark.filterwarnings("ignore")
def test_nested_tensors_go_to_torch():
    pieces = [integers(2, 4, dtype=torch.float32), integers(3, 4, dtype=torch.float32)]
    nested = torch.nested.nested_tensor(pieces)
    assert_exact(tg.bmm(nested, nested.transpose(1, 2))[1], pieces[1], pieces[1].T)


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        out = nans(4, 4)
    with pytest.raises(RuntimeError, match="inference mode"):
        tg.mm(integers(4, 4), integers(4, 4), out=out)
    assert out.isnan().all()


def test_cpu_tensors_go_to_torch_and_touch_no_gpu():
    script = """
import torch, triton, triton_gemm as tg
a = torch.full((3, 300), 1.0, dtype=torch.bfloat16)
a[:, 0] = 2
assert torch.equal(tg.matmul(a, a.T), a @ a.T)
assert tg.mm(a, a.T, out=torch.empty(0), out_dtype=torch.float32).unique().item() == 303
assert "cpu is not an NVIDIA GPU" in str(tg.explain(tg.mm, a, a.T))
assert not torch.cuda.is_initialized() and triton.runtime.driver._default is None
"""
    run_python("-c", script, interpret=False)
