"""Switching `tg.enable()` on and off, what it reaches, and what it lives with."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import triton_gemm as tg
from tests.overriding import reasons
from tests.support import DEVICE, integers, normal, run_python
from triton_gemm.dispatch import plans
from triton_gemm.override import operators
from triton_gemm.tuning import verdicts
from triton_gemm.workloads.shapes import read_shapes

pytestmark = pytest.mark.usefixtures("each_override", "taking_all")

KEY = DEVICE.upper()
A, B = integers(16, 24), integers(24, 8)
PRODUCT = A @ B


def is_taken():
    before = tg.summary().taken
    assert torch.equal(A @ B, PRODUCT)
    return tg.summary().taken > before


def kernels():
    return [torch._C._dispatch_dump(x.name()) for x in operators.overridden(KEY)]


def test_disabling_restores_torchs_own_table_and_both_can_be_repeated():
    before = kernels()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            tg.enable()
            tg.enable()
            assert is_taken()
            assert kernels() != before
            tg.disable()
            tg.disable()
            assert not is_taken()
            assert kernels() == before


def test_a_block_restores_the_earlier_state_even_after_an_error():
    def precisions():
        plans.drop()
        A.float() @ B.float()
        return [plan.problem.precision for plan in plans.held()]

    with tg.enable(precision="tf32"):
        with pytest.raises(ZeroDivisionError), tg.enable(precision="fp32"):
            raise ZeroDivisionError
        assert precisions() == ["tf32"]
        with tg.enable():
            assert precisions() == ["fp32"]
            tg.disable()
        assert is_taken()
    assert not is_taken()


def test_blocks_of_two_threads_may_end_in_any_order():
    first = tg.enable()
    first.__enter__()
    second = tg.enable()
    second.__enter__()
    first.__exit__()
    assert is_taken()
    second.__exit__()
    assert not is_taken()


def test_a_bad_precision_is_refused_and_changes_nothing():
    with pytest.raises(ValueError, match="precision"):
        tg.enable(precision="fast")
    assert not is_taken()


def test_switching_while_other_threads_multiply():
    stop = threading.Event()

    def multiply():
        count = 0
        while not stop.is_set() or count < 3:
            assert torch.equal(A @ B, PRODUCT)
            count += 1

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(multiply) for _ in range(3)]
        try:
            for _ in range(60):
                with tg.enable():
                    stop.wait(0.002)
        finally:
            stop.set()
        for each in running:
            each.result()


def test_it_serves_a_thread_that_started_earlier():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_taken).result()
        tg.enable()
        assert is_taken()
        assert pool.submit(is_taken).result()
    with ThreadPoolExecutor(1) as pool:  # on a GPU, this one has no context yet
        assert pool.submit(is_taken).result()


def attention_and_more():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, device=DEVICE)
    return layer, normal(2, 8, 16, dtype=torch.float32)


def gradients(model, x):
    return torch.autograd.grad((model(x) * x).sum(), list(model.parameters()))


@pytest.mark.parametrize("autocast", [False, True])
def test_forward_and_backward(autocast):
    model, x = attention_and_more()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        expected = gradients(model, x)
        with tg.enable():
            found = gradients(model, x)
    assert tg.summary().taken >= 11  # four layers' three products, and the input needs no gradient
    assert not tg.summary().left
    torch.testing.assert_close(found, expected, rtol=0, atol=0.3 if autocast else 1e-4)


def test_a_compiled_program_follows_the_switch_without_compiling_again():
    compiled = torch.compile(lambda a, b: a @ b, fullgraph=True)
    a, b = A.float(), B.float()
    compiled(a, b)
    with tg.enable(), torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(a, b), PRODUCT)
    assert tg.summary().taken == 1


def test_compiling_while_it_is_on():
    model, x = attention_and_more()
    expected = gradients(model, x)
    with tg.enable():
        found = gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    assert tg.summary().taken >= 11
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_transforms_and_modes_see_torchs_operators():
    from torch.utils.flop_counter import FlopCounterMode

    a, b = A.float(), B.float()
    with tg.enable():
        with FlopCounterMode(display=False) as counter:
            a @ b
        batched = torch.vmap(torch.mm)(torch.stack([a, a]), torch.stack([b, b]))
        _, tangent = torch.func.jvp(torch.mm, (a, b), (a, b))
    assert counter.get_flop_counts()["Global"] == {torch.ops.aten.mm: 2 * 16 * 24 * 8}
    assert torch.equal(batched[1], PRODUCT)
    assert torch.equal(tangent, 2 * PRODUCT)
    assert tg.summary().taken == 5


@pytest.mark.parametrize("records_first", [True, False])
def test_a_recording_counts_each_product_once(tmp_path, records_first):
    layer = tg.nn.Linear(24, 4, device=DEVICE, dtype=A.dtype)
    blocks = [lambda: tg.record(tmp_path / "shapes.csv"), tg.enable][:: 1 if records_first else -1]
    with blocks[0](), blocks[1](), torch.no_grad():
        for _ in range(3):
            A @ B
            layer(A)
    assert {(x.n, x.count) for x in read_shapes(tmp_path / "shapes.csv")} == {(8, 3), (4, 3)}
    assert tg.summary().taken == 3


def test_converted_layers_give_the_same_bits_with_it():
    model, x = attention_and_more()
    model = tg.convert(copy.deepcopy(model.linear1))
    expected = model(x)
    with tg.enable():
        assert torch.equal(model(x), expected)


@contextmanager
def another_librarys_override():
    earlier, calls = torch.library.get_kernel("aten::mm", KEY), []

    def kernel(keys, a, b):
        calls.append(a.dtype)
        return earlier.call_boxed(keys, a, b)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mm", kernel, KEY, with_keyset=True, allow_override=True)
        yield calls


def left_to_torch():
    z = torch.eye(2, dtype=torch.complex128, device=DEVICE)
    assert torch.equal(z @ z, z)


def test_an_earlier_override_gets_what_we_leave_and_stays_after_us():
    with another_librarys_override() as calls:
        with tg.enable():
            assert is_taken()
            left_to_torch()
        assert not is_taken()
    assert calls == [torch.complex128, A.dtype]


def test_an_earlier_override_may_go_first():
    before = kernels()
    with another_librarys_override():
        tg.enable()
    left_to_torch()
    assert is_taken()
    tg.disable()
    assert kernels() == before


def test_a_later_override_passes_calls_on_to_us_or_past_us():
    before = kernels()
    tg.enable()
    with another_librarys_override() as calls:
        assert is_taken()
        tg.disable()
        assert not is_taken()
        tg.enable()
        assert is_taken()
    assert len(calls) == 3
    tg.disable()
    assert kernels() == before


def test_an_unmodified_models_rows_are_invariant(monkeypatch):
    monkeypatch.setattr(verdicts, "_why_left", lambda *_: verdicts.NO_GAIN)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(600, 24), nn.Linear(24, 8)).to(DEVICE)
    x = normal(37, 600, dtype=torch.float32)
    with tg.enable(), tg.batch_invariant(), torch.no_grad():
        whole = model(x)
        assert torch.equal(model(x[5:6]), whole[5:6])
        assert torch.equal(model(x[5]), whole[5])
        assert torch.equal(model(x[3:9]), whole[3:9])
    assert reasons() == {""}


def test_the_summary_counts_since_it_was_switched_on():
    with tg.enable():
        A @ B
    with tg.enable():
        assert "no product" in str(tg.summary())
        for _ in range(3):
            A @ B
            left_to_torch()
        A[:0] @ B
    A @ B
    summary = tg.summary()
    assert (summary.taken, summary.left) == (3, 4)
    assert reasons() == {"", operators.OTHER_DTYPE, operators.EMPTY}
    first, times, _, taken, *left = str(summary).splitlines()
    assert first == "triton_gemm took 3 products and left 4 to torch."
    assert "estimated GPU time" in times
    assert taken.split()[:3] == ["taken", "fp16", "3"]
    assert any("complex128" in line and operators.OTHER_DTYPE in line for line in left)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: torch.set_float32_matmul_precision("highest"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False),
    ],
)
def test_the_summary_says_how_to_get_the_float32_gain_back(ask, matmul_settings):
    a, b = A.float(), B.float()
    with tg.enable():
        a @ b
        assert tg.summary().taken == 1
        ask()
        a @ b
    assert reasons() == {"", verdicts.CUDA_CORES}
    assert 'precision="fp32"' in str(tg.summary())
    with tg.enable(precision="fp32"):
        a @ b
    assert reasons() == {""}
    assert "precision" not in str(tg.summary())


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-c++", "set CXX"), ("false", "failed")])
def test_without_a_compiler_it_says_so_and_torch_still_works(compiler, cause, tmp_path):
    script = """
import torch, triton_gemm as tg
try:
    tg.enable()
except RuntimeError as error:
    print(error)
print((torch.ones(2, 3) @ torch.ones(3, 2)).sum().item())
"""
    said = run_python("-c", script, CXX=compiler, TRITON_CACHE_DIR=str(tmp_path)).stdout
    assert all(words in said for words in ("C++20 compiler", cause, "12.0"))


def test_a_converted_layer_under_autocast_adds_nothing_to_the_summary():
    layer = tg.nn.Linear(24, 8, device=DEVICE)
    with tg.enable(), torch.autocast(DEVICE, torch.float16):
        layer(A)
    assert not tg.summary().rows
