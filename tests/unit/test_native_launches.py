"""`kernel.cpp` launches a plan just as Python does. The driver is a stand-in, on CPU tensors."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_int32, c_int64, c_void_p
from dataclasses import replace
from unittest import mock

import pytest
import torch

import triton_gemm as tg
from tests.driver import Driver, Kernel, tensor_map
from tests.shadow import formats
from tests.support import H100, record_for
from triton_gemm import runtime
from triton_gemm.core.operand import TensorSpec
from triton_gemm.override import native, serving
from triton_gemm.runtime import counters, direct
from triton_gemm.runtime.arguments import in_order
from triton_gemm.tuning import baseline_formula
from triton_gemm.tuning.store import user_store

IS_SMALL_BATCH = baseline_formula.is_small_batch  # which `taking_all` replaces

pytestmark = [
    pytest.mark.usefixtures("taking_all"),
    pytest.mark.skipif(not runtime.INTERPRETING, reason="the real driver is tested on a GPU"),
]


@pytest.fixture
def driver(monkeypatch):
    """Plans are an H100's. What Python launches is also in its list `launched`."""
    driver = Driver()
    driver.install(monkeypatch)
    driver.graph_status = 1  # so that Python too launches one kernel at a time
    driver.scratch = []

    def prepare(launches, device, where, names):
        def allocate():
            driver.scratch.append(runtime.allocator(scratch, where)())
            return driver.scratch[-1]

        scratch = TensorSpec.contiguous((max(x.scratch_bytes for x in launches),), torch.uint8)
        kernels = [Kernel([*formats(tuple(in_order(x))), "Q", "Q"]) for x in launches]
        size = counters.block_bytes(max(x.counters for x in launches))
        return direct.runner(launches, kernels, names, allocate if scratch.span else None, size, 0)

    def launch(config, function, table, extra):
        return driver.cuLaunchKernelEx(*map(c_void_p, (config, function, table)), extra)

    def replace_address(place, address):
        ctypes.memmove(place, tensor_map(address), 128)
        return 0

    def is_capturing(stream, status):
        status[0] = driver.capturing
        return 0

    callbacks = (
        CFUNCTYPE(c_int, c_int32, c_void_p)(lambda *_: 0),
        CFUNCTYPE(c_int, *[c_void_p] * 4)(launch),
        CFUNCTYPE(c_int, c_void_p, c_void_p)(replace_address),
        CFUNCTYPE(c_int, c_void_p, POINTER(c_int))(is_capturing),
        CFUNCTYPE(c_int, c_void_p, POINTER(c_int64))(
            lambda stream, found: driver.cuStreamGetId(c_void_p(stream), found)
        ),
        CFUNCTYPE(c_int, *[c_void_p] * 3)(
            lambda *x: driver.cuGraphExecKernelNodeSetParams_v2(*map(c_void_p, x))
        ),
        CFUNCTYPE(c_int, *[c_void_p] * 2)(lambda *x: driver.cuGraphLaunch(*map(c_void_p, x))),
    )
    native.library().use_driver((c_void_p * 7)(*[ctypes.cast(x, c_void_p) for x in callbacks]))
    monkeypatch.setattr(runtime, "prepare", prepare)
    monkeypatch.setattr(runtime, "device_for", lambda where: H100)
    monkeypatch.setattr(runtime, "launcher_name", lambda: "direct")
    monkeypatch.setattr(serving, "serve", mock.Mock(wraps=serving.serve))
    tg.enable()
    yield driver
    tg.disable()
    native.library().forget()  # the callbacks are about to go


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launches_of(driver, multiply, tensors):
    """With each address as a tensor's place and an offset, and the scratch's first as 0."""
    driver.launched = []
    tensors = [*tensors, multiply(*tensors)]

    def relative(value):
        address = int.from_bytes(value, "little") if isinstance(value, bytes) else value
        for place, x in enumerate(tensors):
            if 0 <= address - x.data_ptr() < x.nbytes:
                return type(value), place, address - x.data_ptr()
        return "scratch" if 2**44 < address < 2**48 else value

    return [(*rest, list(map(relative, values))) for *rest, values in driver.launched]


CALLS = {
    "mm": (torch.mm, [(700, 512), (512, 1024)]),
    "split-K": (torch.mm, [(16, 8192), (8192, 72)]),
    "repacked": (torch.mm, [(1000, 1003), (1003, 1001)]),
    "bmm with out": (lambda a, b, c: torch.bmm(a, b, out=c), [(4, 256, 256)] * 3),
    "scalars": (lambda *x: torch.addmm(*x, alpha=2.5, beta=-3), [(256,), (256, 256), (256, 256)]),
    "in place": (torch.Tensor.addmm_, [(256, 256)] * 3),
    "vector": (torch.addmv, [(512,), (512, 256), (256,)]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_launches_the_same_on_its_own_tensors(driver, name, dtype):
    multiply, shapes = CALLS[name]
    sets = [[empty(*shape, dtype=dtype) for shape in shapes] for _ in range(3)]
    first, *later = (launches_of(driver, multiply, tensors) for tensors in sets)
    assert first
    assert later == [first, first]
    assert (serving.serve.call_count, tg.summary().taken) == (1, 3)


def test_a_split_product_is_one_graph_outside_a_capture(driver):
    driver.graph_status = 0
    sets = [[empty(2048, 2048, dtype=torch.float32) for _ in "ab"] for _ in range(3)]
    first, second = (launches_of(driver, torch.mm, tensors) for tensors in sets[:2])
    assert len(first) == 5
    assert (second, serving.serve.call_count, driver.clusters) == (first, 1, [])

    launches_of(driver, tg.mm, sets[2])  # Python makes itself another graph
    assert (launches_of(driver, torch.mm, sets[0]), len(driver.graphs)) == (first, 2)
    driver.capturing = True
    launches_of(driver, torch.mm, sets[2])
    assert len(driver.clusters) == 5  # an entry for each kernel that was launched alone


def test_python_is_asked_again_whenever_its_answer_could_differ(driver, matmul_settings):
    a, b = empty(64, 64, dtype=torch.float32), empty(64, 64, dtype=torch.float32)

    def asks(a, b):
        before = serving.serve.call_count
        a @ b
        return serving.serve.call_count > before

    assert asks(a, b)
    assert not asks(b, a)
    assert asks(a.T, b)
    assert asks(empty(4097, dtype=a.dtype)[1:].view(64, 64), b)
    with tg.batch_invariant():
        assert asks(a, b)
    with tg.enable(precision="tf32"):
        assert asks(a, b)
    assert not asks(a, b)
    matmul_settings.fp32_precision = "tf32"
    assert asks(a, b)


def test_a_capture_does_not_get_a_streams_counters(driver):
    a, b = empty(16, 8192, dtype=torch.float32), empty(8192, 72, dtype=torch.float32)
    outside = launches_of(driver, torch.mm, (a, b))
    driver.capturing = True
    assert launches_of(driver, torch.mm, (a, b)) != outside
    driver.capturing = False
    assert launches_of(driver, torch.mm, (a, b)) == outside
    assert serving.serve.call_count == 2


def test_a_thread_with_no_context_gets_one(driver):
    a = empty(256, 256)
    expected = launches_of(driver, torch.mm, (a, a))
    driver.has_context = False
    assert launches_of(driver, torch.mm, (a, a)) == expected


def test_the_drivers_error_is_raised(driver):
    a = empty(256, 256)
    a @ a
    driver.status = 700
    with pytest.raises(RuntimeError, match="CUDA error 700 from the driver: the cause"):
        a @ a


@pytest.fixture
def leaving_small_batches(taking_all, driver, monkeypatch):
    monkeypatch.setattr(baseline_formula, "is_small_batch", IS_SMALL_BATCH)


def is_taken(*tensors, multiply=torch.bmm):
    """On a CPU, torch may compute a larger batch by `addmm`, which is then taken."""
    before = tg.summary().left
    multiply(*tensors)
    return tg.summary().left == before


@pytest.mark.usefixtures("leaving_small_batches")
def test_one_answer_leaves_small_batches_of_every_size():
    for length in range(2, 40):
        q, keys, bias = empty(8, 1, 8), empty(8, length, 8), empty(8, 1, length)
        assert not is_taken(q, keys.mT)
        assert not is_taken(bias, q, keys.mT, multiply=torch.baddbmm)
    assert (serving.serve.call_count, tg.summary().left) == (2, 76)


@pytest.mark.usefixtures("leaving_small_batches")
def test_but_none_that_python_would_take():
    small = empty(8, 16, 64), empty(8, 64, 16)
    assert not is_taken(*small)
    assert is_taken(empty(64, 512, 64), empty(64, 64, 512))  # too many bytes
    assert is_taken(empty(4096, 8, 8), empty(4096, 8, 8))
    assert is_taken(small[0], small[1][:1].expand(8, 64, 16))  # one tall product
    assert is_taken(small[0][:1], small[1][:1])
    with tg.batch_invariant():
        assert is_taken(*small)


@pytest.mark.usefixtures("leaving_small_batches")
def test_nor_one_that_was_tuned():
    a, b = empty(8, 16, 64), empty(8, 64, 16)
    record = record_for(a, b, tg.explain(tg.bmm, a, b).config)
    user_store().save(replace(record, torch_us=2 * record.time_us))
    assert not is_taken(empty(8, 16, 32), empty(8, 32, 16))
    assert is_taken(a, b)
