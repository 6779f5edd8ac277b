"""`tg.batch_invariant`, deterministic algorithms, and the limit on SMs."""

import pytest
import torch

import triton_gemm as tg
from tests.layers import Layer
from tests.support import (
    DEVICE,
    FLOATS,
    H100,
    SMALL_CONFIG,
    legal_configs,
    normal,
    problem,
    save_record,
    stream_k_of,
)
from triton_gemm import kernels, modes
from triton_gemm.core import device
from triton_gemm.core.lowering import lower
from triton_gemm.tuning import cost_model
from triton_gemm.workloads.case import Case

ROWS = [1, 2, 17, 70] + [300, 2500] * (DEVICE == "cuda")


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kind", "n", "k"), [("bias+gelu", 40, 264), ("gated+silu", 16, 4104)])
def test_a_row_is_the_same_in_any_company(dtype, kind, n, k):
    if DEVICE == "cpu" and k > 1000 and dtype != torch.float32:
        pytest.skip("slow in the interpreter, where every dtype takes the same steps")
    layer = Layer(kind, ROWS[-1], n, k, dtype)
    row = layer.x[0].clone()
    with tg.batch_invariant():
        layer.assert_right(layer())
        alone = layer.op(row, *layer.args[1:], **layer.options)
        for m in ROWS:
            x = layer.x[:m] * 1000
            x[0], x[m * 2 // 3] = torch.nan, row
            result = layer.op(x, *layer.args[1:], **layer.options)
            assert torch.equal(bits(result[m * 2 // 3]), bits(alone)), m


def test_tuning_and_pinning_cannot_change_the_bits():
    a, b = normal(16, 2048, dtype=torch.float32), normal(2048, 16, dtype=torch.float32)
    cutting = next(config for config in tg.configs(tg.mm, a, b) if config.option("split"))
    with tg.batch_invariant():
        before = tg.mm(a, b)
        save_record(a, b, cutting)
        assert tg.explain(tg.mm, a, b).source == "model"
        assert torch.equal(tg.mm(a, b), before)
        with pytest.raises(ValueError, match="not batch-invariant"):
            tg.mm(a, b, config=cutting)
    assert tg.explain(tg.mm, a, b).config == cutting


def test_blocks_may_end_in_any_order():
    a, first, second = normal(4, 4), tg.batch_invariant(), tg.batch_invariant()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert "batch-invariant" in str(tg.explain(tg.mm, a, a))
    second.__exit__(None, None, None)
    assert "batch-invariant" not in str(tg.explain(tg.mm, a, a))


@pytest.mark.parametrize("gpu", device.PRESETS.values(), ids=device.PRESETS)
@pytest.mark.parametrize("dtype", ["bf16", "fp32", "tf32", "fp64"])
@pytest.mark.parametrize("sides", ["4096x4096", "63x65537"])
def test_every_m_sums_k_in_the_same_runs(gpu, dtype, sides):
    def summation(m):
        case = Case.parse_shape(f"{m}x{sides}", dtype=dtype)
        lowered = lower(case.call()._replace(mode=modes.INVARIANT))
        for config in cost_model.rank(lowered, gpu):
            stream_k = stream_k_of(kernels.launches(lowered, gpu, config)[-1])
            cut = stream_k is not None and stream_k.splits > 1
            assert not (cut and stream_k.whole_tiles)
            tile = (
                None if (gpu, dtype) == (H100, "bf16") else config.with_option("repack", 0).binary
            )
            yield tile, stream_k.split_steps * config.block_k if cut else None

    assert len({found for m in (1, 64, 5000) for found in summation(m)}) == 1


def test_deterministic_algorithms_ignore_a_record_that_may_change_the_bits(deterministic):
    a, b = normal(40, 512, dtype=torch.float32), normal(512, 40, dtype=torch.float32)
    untuned = tg.explain(tg.mm, a, b).config
    assert str(untuned) != SMALL_CONFIG
    save_record(a, b, SMALL_CONFIG)
    assert tg.explain(tg.mm, a, b).config == untuned
    torch.use_deterministic_algorithms(False)
    assert str(tg.explain(tg.mm, a, b).config) == SMALL_CONFIG


def test_which_configs_are_sure_to_give_the_same_bits():
    lowered = problem("4096x4096x4096")
    configs = legal_configs(lowered, H100)
    same = {c for c in configs if kernels.give_same_bits(lowered, H100, configs[0], c)}
    assert {config.kernel for config in same} >= {"pointer", "tma", "gluon"}
    assert not any(config.option("stream") or config.option("split") for config in same)


@pytest.mark.parametrize(
    ("shape", "dtype"), [("4096x4096x4096", "fp16"), ("16x14336x4096", "bf16*int4")]
)
def test_a_limit_on_sms_holds_persistent_kernels_to_it(monkeypatch, shape, dtype):
    monkeypatch.setenv("TRITON_GEMM_SM_LIMIT", "100")
    limited, lowered = device.within_limit(H100), problem(shape, dtype=dtype)
    assert cost_model.rank(lowered, limited)[0].kernel in ("gluon", "cluster")
    for config in legal_configs(lowered, limited):
        (launch,) = kernels.launches(lowered, limited, config)
        assert not launch.pdl
        assert config.kernel in ("pointer", "vector") or launch.programs <= 100
    monkeypatch.setenv("TRITON_GEMM_SM_LIMIT", "132")
    assert device.within_limit(H100) is H100


def test_products_are_right_within_the_limit(monkeypatch):
    monkeypatch.setenv("TRITON_GEMM_SM_LIMIT", "3")
    layer = Layer("bias+relu", 200, 264, 136)
    layer.assert_right(layer())
    assert "on 3 SMs" in str(tg.explain(layer.op, *layer.args))


@pytest.mark.parametrize("text", ["0", "-4", "half"])
def test_a_bad_limit_is_named(monkeypatch, text):
    monkeypatch.setenv("TRITON_GEMM_SM_LIMIT", text)
    with pytest.raises(ValueError, match=f"TRITON_GEMM_SM_LIMIT is '{text}'"):
        tg.mm(normal(4, 4), normal(4, 4))
