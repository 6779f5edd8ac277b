"""`tg.record`: what it sees, and that its rows are the problems that calls look up."""

import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.quantised import E4M3, E5M2, INT8, Scaled, offsets_of
from tests.support import DEVICE, among_nans, integers, nans
from triton_gemm import runtime
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.dispatch import plans
from triton_gemm.ops import intercept
from triton_gemm.tuning.store import Key, Record, user_store
from triton_gemm.workloads import shapes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.csv"


@pytest.fixture
def _no_earlier_threads(monkeypatch):
    """On a GPU, autograd's thread outlives the test that used it, and keeps torch intercepted."""
    monkeypatch.setattr(intercept, "_callers", set())


def counts(path):
    return {str(case): case.count for case in shapes.read_shapes(path)}


def is_intercepted():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


def ones(*shape, device=DEVICE):
    return torch.ones(shape, device=device)


MM, BMM = "4x6x5 fp32 nn mm", "4x6x5 fp32 nn bmm batch=3"
CALLS = {
    "operator": (lambda t: t(4, 5) @ t(5, 6), MM),
    "tall": (lambda t: t(2, 2, 5) @ t(5, 6), MM),
    "out": (lambda t: torch.mm(t(4, 5), t(5, 6), out=t(0)), MM),
    "strided out": (lambda t: torch.mm(t(4, 5), t(5, 6), out=t(6, 4).T), f"{MM} (out=1x4)"),
    "addmm": (lambda t: torch.addmm(t(6), t(4, 5), t(5, 6), beta=2), MM),
    "in place": (lambda t: t(4, 6).addmm_(t(4, 5), t(5, 6)), MM),
    "linear": (lambda t: F.linear(t(2, 2, 5), t(6, 5), t(6)), "4x6x5 fp32 nt mm"),
    "bmm": (lambda t: torch.bmm(t(3, 4, 5), t(3, 5, 6)), BMM),
    "baddbmm": (lambda t: torch.baddbmm(t(6), t(3, 4, 5), t(3, 5, 6)), BMM),
    "einsum": (lambda t: torch.einsum("bik,bkj->bij", t(3, 4, 5), t(3, 5, 6)), BMM),
    "vmap": (lambda t: torch.vmap(torch.mm)(t(3, 4, 5), t(3, 5, 6)), BMM),
    "mv": (lambda t: t(4, 5) @ t(5), "4x1x5 fp32 nt mm"),
    "dot": (lambda t: t(5) @ t(5), "1x1x5 fp32 nt mm"),
    "unaligned": (lambda t: t(4, 6)[:, 1:] @ t(5, 6), f"{MM} (a=6x1+1)"),
    "ours": (lambda t: tg.matmul(t(2, 2, 5), t(5, 6)), MM),
    "ours, widened": (
        lambda t: tg.mm(t(4, 5).half(), t(5, 6).half(), out_dtype=torch.float32),
        "4x6x5 fp16->fp32 nn mm",
    ),
}


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize("name", CALLS)
def test_each_call_counts_once_and_keeps_its_result(path, name, device):
    call, case = CALLS[name]

    def tensor(*shape):
        return integers(*shape, dtype=torch.float32).to(device)

    with tg.record(path):
        result = call(tensor)
        with torch.inference_mode():
            call(tensor)
        with FlopCounterMode(display=False):
            call(tensor)
    assert counts(path) == {case: 3}
    torch.testing.assert_close(result, call(tensor), rtol=0, atol=0)


def test_torchs_own_out_dtype(path):
    a = ones(4, 5, device="meta" if DEVICE == "cpu" else DEVICE).half()
    with tg.record(path):
        torch.mm(a, a.clone().T, out_dtype=torch.float32)
    assert counts(path) == {"4x4x5 fp16->fp32 nt mm": 1}


def test_a_training_step_under_autocast(path):
    layer, x = torch.nn.Linear(5, 6, device=DEVICE), ones(4, 5).requires_grad_()
    with tg.record(path):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = layer(x)
        y.backward(torch.ones_like(y))
    assert counts(path) == {"4x6x5 bf16 nt mm": 1, "4x5x6 bf16 nn mm": 1, "6x5x4 bf16 tn mm": 1}


def test_the_transformers_fast_path_stays_on(path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=DEVICE).eval()
    x = torch.randn(2, 3, 16, device=DEVICE)
    with torch.no_grad():
        with tg.record(path):
            result = layer(x)
        assert torch.equal(result, layer(x))
    linears = {f"6x{n}x{k} fp32 nt mm": 1 for n, k in ((48, 16), (16, 16), (32, 16), (16, 32))}
    assert counts(path).items() >= linears.items()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@inductor.patch(shape_padding=False)  # whether it pads depends on timings
def test_compiled_code_counts_its_runs_and_is_not_compiled_again(path, tmp_path, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, b: tg.mm(a @ b, b.T), backend=backend, fullgraph=True)
    a, b = ones(4, 5), ones(5, 6)
    with tg.record(path):
        compiled(a, b)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(a, b)
        with tg.record(tmp_path / "warm.csv"):
            assert (compiled(a, b) == 30).all()
    assert counts(path) == counts(tmp_path / "warm.csv") == {MM: 1, "4x5x6 fp32 nt mm": 1}


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_block_may_be_inside_a_compiled_function(path):
    @torch.compile(backend="aot_eager")
    def step(a, b):
        with tg.record(path):
            return a @ b

    step(ones(4, 5), ones(5, 6))
    assert counts(path) == {MM: 1}


def test_fake_and_empty_tensors_and_failed_calls_are_no_products(path):
    with pytest.warns(UserWarning, match="no product ran"), tg.record(path):  # noqa: PT031
        with FakeTensorMode():
            tg.mm(ones(4, 5, device="cpu") @ ones(5, 6, device="cpu"), ones(6, 7, device="cpu"))
        ones(0, 5) @ ones(5, 6)
        for multiply in (torch.mm, tg.mm):
            with pytest.raises(RuntimeError):
                multiply(ones(4, 5), ones(4, 5))


def test_what_a_row_cannot_hold_is_named(path):
    a, b = ones(4, 5, device="cpu"), ones(5, 6, device="cpu")
    kinds = r"complex128 \(2\); sparse or nested tensors \(1\); torch._scaled_mm \(1\)"
    with pytest.warns(UserWarning, match=kinds) as caught, tg.record(path):  # noqa: PT031
        a @ b
        a.cdouble() @ b.cdouble()
        tg.mm(a.cdouble(), b.cdouble())
        a.to_sparse() @ b
        x, one = torch.empty(16, 16, dtype=E4M3, device="meta"), ones(device="meta")
        torch._scaled_mm(x, x.T, one, one)  # gives FP8
    assert caught[-1].filename == __file__
    assert counts(path) == {MM: 1}


def test_our_quantised_and_grouped_products(path):
    a, b = integers(20, 16).requires_grad_(), integers(3, 8, 16).requires_grad_()
    with tg.record(path):
        Scaled("block", 32, 256, 256, (E5M2, E4M3), pad=1).having(out_dtype=torch.bfloat16)()
        call = Scaled("row", 32, 16, 16)
        call.a, call.b = call.a.clone(), call.b.clone()
        call(fast_accum=True)
        tg.mm(call.a.view(INT8), call.b.view(INT8), out_dtype=torch.int32)
        tg.grouped_mm(a, b.mT, offsets_of([5, 5, 10])).backward(integers(20, 8))
    assert counts(path) == {
        "32x256x256 e5m2*e4m3 nt scaled+block (a=257x1 b=1x257)": 1,
        "32x16x16 e4m3->fp32 nt scaled+row+fast": 1,
        "32x16x16 int8 nt mm": 1,
        "20x8x16 fp16 nt grouped batch=3": 1,
        "20x16x8 fp16 nn grouped batch=3": 1,
        "8x16x20 fp16 tn grouped+k batch=3": 1,
    }
    device = runtime.device_for(a.device)
    keys = {Key.of(case.problem(), device) for case in shapes.read_shapes(path)}
    assert keys == {Key.of(plan.problem, device) for plan in plans.held()}


def test_torchs_quantised_and_grouped_products(path):
    def meta(*shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, scale = meta(32, 32, dtype=E4M3), meta(32, 1, dtype=torch.float32)
    weights = meta(2, 32, 32, dtype=torch.bfloat16)
    with tg.record(path):
        torch._scaled_mm(x, x.T, scale, scale.T, out_dtype=torch.float16, use_fast_accum=True)
        torch._int_mm(x.view(INT8), x.view(INT8))
        torch._grouped_mm(weights[0], weights.mT, meta(2, dtype=torch.int32))
    assert counts(path) == {
        "32x32x32 e4m3->fp16 nt scaled+row+fast": 1,
        "32x32x32 int8 nn mm": 1,
        "32x32x32 bf16 nt grouped batch=2": 1,
    }


def test_past_the_row_limit_the_cheapest_go(path, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_ROWS", 2)
    with pytest.warns(UserWarning, match=r"past 2 rows \(1\)"), tg.record(path):
        [ones(m, 5) @ ones(5, 6) for m in (2, 2, 2, 3, 4)]
    assert list(counts(path).items()) == [("2x6x5 fp32 nn mm", 3), (MM, 1)]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (integers(2, 1, 9, 16), integers(3, 16, 8), {}),
        lambda: (integers(9, 16), integers(3, 16, 8), {}),
        lambda: (integers(2, 9, 3, 16).transpose(1, 2), integers(2, 3, 16, 8), {}),
        lambda: (among_nans(integers(9, 13)), among_nans(integers(13, 8), "t", offset=1), {}),
        lambda: (integers(9, 32)[:, ::2], integers(16, 8), {"out": nans(8, 9).T}),
        lambda: (integers(9, 16), integers(16, 8), {"out_dtype": torch.float32}),
        lambda: (ones(9, 16), ones(16, 8), {"precision": "tf32"}),
        lambda: (ones(9, 16), ones(16, 8), {"precision": "ieee"}),
    ],
    ids=["broadcast", "shared a", "heads", "padded", "strided", "widened", "tf32", "ieee"],
)
def test_a_record_made_for_a_row_serves_the_call(path, arguments):
    a, b, options = arguments()
    with tg.record(path):
        tg.matmul(a, b, **options)
    (case,) = shapes.read_shapes(path)
    device = runtime.device_for(a.device)
    config = tg.configs(tg.matmul, a, b, **options)[-1]
    user_store().save(Record.measured(case.problem(), device, config, 1.0))
    explained = tg.explain(tg.matmul, a, b, **options)
    assert (explained.source, explained.config) == ("store", config)


def test_random_views_come_back_as_the_same_problems(path):
    rng = random.Random(0)

    def view(batch, rows, cols):
        shape = [*(rng.choice((size, size, 1)) for size in batch), rows, cols]
        order = rng.sample(range(len(shape)), len(shape))
        whole = torch.empty([shape[dim] + rng.choice((0, 0, 3)) for dim in order], device="meta")
        whole = whole.permute([order.index(dim) for dim in range(len(shape))])
        return whole[tuple(slice(-size, None) for size in shape)]

    expected = Counter()
    with tg.record(path):
        for _ in range(1000):
            batch = rng.choices((2, 3), k=rng.randrange(4))
            m, n, k = rng.choices((1, 2, 8), k=3)
            a, b = view(batch, m, k), view(batch, k, n)
            tg.matmul(a, b)
            expected[lower(Call((a, b)).map(TensorSpec.of))] += 1
    assert {case.problem(): case.count for case in shapes.read_shapes(path)} == expected


def test_tf32_follows_torchs_setting(path, matmul_settings):
    matmul_settings.fp32_precision = "tf32"
    with tg.record(path):
        ones(4, 5) @ ones(5, 6)
    assert counts(path) == {"4x6x5 tf32 nn mm": 1}


@pytest.mark.usefixtures("_no_earlier_threads")
def test_every_thread_is_seen_even_one_that_was_running(path):
    a, b = ones(4, 5), ones(5, 6)
    with ThreadPoolExecutor(4) as pool:
        pool.submit(torch.mm, a, b).result()
        with tg.record(path):
            list(pool.map(lambda _: [a @ b for _ in range(100)], range(8)))
        assert (pool.submit(torch.mm, a, b).result() == 5).all()
        assert is_intercepted()
    assert (a @ b == 5).all()
    assert not is_intercepted()
    assert counts(path) == {MM: 800}


@pytest.mark.filterwarnings("ignore:.*no product ran")
def test_blocks_come_and_go_while_other_threads_multiply(path):
    a, stop, interval = ones(4, 4, device="cpu"), threading.Event(), sys.getswitchinterval()

    def multiply():
        while not stop.is_set():
            assert (a @ a)[0, 0] == 4

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(multiply) for _ in range(3)]
        try:
            for _ in range(20):
                with tg.record(path):
                    pass
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    assert [worker.exception() for worker in workers] == [None] * 3


@pytest.mark.usefixtures("_no_earlier_threads")
def test_blocks_may_overlap_and_leave_torch_as_it_was(path, tmp_path):
    other = tmp_path / "other.csv"
    blocks = [tg.record(path), tg.record(other), tg.record(str(path))]
    for step in [block.__enter__ for block in blocks]:
        step()
        ones(4, 5) @ ones(5, 6)
    for block in blocks[0], blocks[2], blocks[1]:
        block.__exit__(None, None, None)
        ones(4, 5) @ ones(5, 6)
    assert (counts(path), counts(other)) == ({MM: 4}, {MM: 4})
    assert not is_intercepted()


def test_the_file_is_replaced_at_the_end_even_by_an_exception(path, monkeypatch):
    path.write_text("m,n,k\n1,2,3\n")
    monkeypatch.chdir(path.parent)

    def program():
        monkeypatch.chdir("/")
        ones(4, 5) @ ones(5, 6)
        assert counts(path) == {"1x2x3 bf16 nt mm": None}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), tg.record(path.name):
        program()
    assert counts(path) == {MM: 1}


def test_a_path_that_cannot_be_written_fails_before_the_block(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        tg.record(tmp_path / "missing" / "shapes.csv").__enter__()


def test_ranks_share_the_file_and_each_replaces_its_own_rows(path, monkeypatch):
    def run(rank, world_size, *ms):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        with tg.record(path):
            [ones(m, 5) @ ones(5, 6) for m in ms]
        return {case.m: case.count for case in shapes.read_shapes(path)}

    assert run(0, 1, 9) == {9: 1}
    assert run(2, 3, 4, 7) == {4: 1, 7: 1}
    assert run(0, 3, 4, 4) == {4: 3, 7: 1}
    assert run(0, 3, 4) == {4: 2, 7: 1}
    assert run(1, 2, 8) == {4: 1, 8: 1}
