"""`tg.enable()` with the real driver: launches from C++, streams, graphs and the real verdicts."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn import functional

import triton_gemm as tg
from tests.overriding import reasons
from tests.support import integers, normal
from triton_gemm.core.device import current_gpu
from triton_gemm.override import serving
from triton_gemm.precompile import lengths
from triton_gemm.tuning import baseline_formula, verdicts
from triton_gemm.tuning.store import user_store

BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = [
    (1, 2048, 2048, BF16), (16, 1024, 8192, BF16), (700, 2048, 2048, BF16),
    (1000, 1001, 1003, BF16), (64, 63, 65, BF16), (1536, 1024, 1024, FP32), (16, 72, 8192, FP32),
    (256, 256, 256, torch.float64),
]  # fmt: skip
each_shape = pytest.mark.parametrize(("m", "n", "k", "dtype"), SHAPES)


@pytest.fixture
def asked(monkeypatch):
    monkeypatch.setattr(serving, "serve", spy := mock.Mock(wraps=serving.serve))
    return spy


def layer(m, n, k, dtype, seed=0):
    return [normal(*shape, dtype=dtype, seed=seed) for shape in ((m, k), (n, k), (n,))]


@each_shape
@pytest.mark.usefixtures("taking_all")
def test_repeated_calls_give_the_bits_of_our_own_call(m, n, k, dtype, asked):
    sets = [layer(m, n, k, dtype, seed) for seed in range(4)]
    with tg.enable():
        found = [functional.linear(*tensors) for tensors in sets]
    assert (asked.call_count, tg.summary().taken) == (1, 4)
    torch.testing.assert_close(found, [tg.linear(*x) for x in sets], rtol=0, atol=0)


@pytest.mark.usefixtures("taking_all")
def test_a_descriptor_serves_any_allocation_and_offset():
    large = integers(1 << 26, dtype=BF16)
    views = [large[start : start + 65536].view(256, 256) for start in (0, 8, (1 << 26) - 65536)]
    for a in (views[0].clone(), *views, views[1].clone()):
        with tg.enable():
            found = a @ a
        assert torch.equal(found, (a.double() @ a.double()).to(BF16))


@each_shape
@pytest.mark.usefixtures("taking_all")
@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_replays_our_kernels(m, n, k, dtype, warm):
    (x, weight, bias), graph = layer(m, n, k, dtype), torch.cuda.CUDAGraph()
    tg.enable()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        (functional.linear if warm else tg.linear)(x, weight, bias)
    with torch.cuda.graph(graph, stream=stream):
        results = [functional.linear(x, weight, bias) for _ in range(2)]
    assert tg.summary().taken == 2 + warm
    tg.disable()
    for seed in (1, 2):
        x.copy_(normal(m, k, dtype=dtype, seed=seed))
        graph.replay()
        assert all(torch.equal(each, tg.linear(x, weight, bias)) for each in results)


@pytest.mark.usefixtures("taking_all")
def test_threads_on_their_own_streams():
    sets = [layer(*shape) for shape in SHAPES]
    expected = [tg.linear(*tensors) for tensors in sets]
    torch.cuda.synchronize()

    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            found = [[functional.linear(*x) for x in sets] for _ in range(30)]
            return all(all(map(torch.equal, each, expected)) for each in found)

    with tg.enable(), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(4)))
    assert tg.summary().taken == 4 * 30 * len(sets)


@pytest.mark.usefixtures("taking_all")
def test_a_compiled_program_in_cuda_graphs():
    x, weight, _ = layer(512, 1024, 1024, BF16)
    compiled = torch.compile(lambda x, w: (x @ w.T).relu(), mode="reduce-overhead")
    with tg.enable():
        for _ in range(4):
            assert torch.equal(compiled(x, weight), tg.linear(x, weight).relu())
    assert tg.summary().taken


@pytest.mark.usefixtures("may_enable")
def test_what_is_left_has_torchs_bits_and_never_reaches_python_again(asked):
    a = normal(4, 16, 16, dtype=FP32)
    expected = a @ a
    with tg.enable():
        assert all(torch.equal(a @ a, expected) for _ in range(3))
    assert (asked.call_count, tg.summary().left, reasons()) == (1, 3, {verdicts.TOO_SMALL})


@pytest.mark.usefixtures("may_enable")
def test_an_h100_takes_the_clear_wins():
    if not baseline_formula.is_measured(current_gpu()):
        pytest.skip("the verdicts differ on other GPUs")
    with tg.enable():
        functional.linear(*layer(2048, 2048, 2048, FP32))
        functional.linear(*layer(2048, 5003, 768, BF16))
    assert reasons() == {""}


@pytest.mark.usefixtures("may_enable")
def test_tuning_while_it_is_on_times_torchs_own_kernel_and_decides_the_next_call():
    x, weight, _ = layer(300, 1001, 1003, BF16)
    with tg.enable():
        tg.tune(tg.linear, x, weight)
        assert not tg.summary().rows
        functional.linear(x, weight)
    ((record,), (row,)) = user_store().records().all, tg.summary().rows
    assert row.torch_us == pytest.approx(record.torch_us)
    assert bool(row.why_left) == (record.torch_us <= record.time_us)


@pytest.mark.usefixtures("may_enable")
def test_a_rotary_embedding_compiles_nothing(monkeypatch):
    monkeypatch.setattr(serving.background, "note", note := mock.Mock())
    frequencies, positions = normal(1, 32, 1, dtype=FP32), normal(1, 1, 963, dtype=FP32)
    with tg.enable():
        frequencies @ positions
    assert reasons() == {verdicts.OUTER_PRODUCT}
    assert not any(lengths.varying_sides(call.args[1]) for call in note.call_args_list)
