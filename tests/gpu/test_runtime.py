"""Streams, graphs, threads, memory, launchers and the hardware's limits."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import _allocation

import triton_gemm as tg
from tests.support import (
    SMALL_CONFIG,
    assert_exact,
    config_of,
    each_family,
    forced,
    integers,
    launches_of,
    nans,
)
from triton_gemm import runtime
from triton_gemm.kernels.launch import Launch, Pointer
from triton_gemm.runtime import compiler, direct, public, tensor_maps
from triton_gemm.tuning import timer

GIB = 2**30


@pytest.fixture(params=["direct", "public"])
def launcher(request, monkeypatch):
    if request.param == "public":
        if request.node.callspec.params.get("family") == "cluster":
            pytest.skip("needs the direct launcher")
        monkeypatch.setattr(direct, "available", lambda: False)
    elif direct.available():
        monkeypatch.setattr(public, "runner", None)
    else:
        pytest.skip("the direct launcher is not used with this Triton")


@pytest.fixture
def plenty_of_memory():
    if torch.cuda.mem_get_info()[0] < 24 * GIB:
        pytest.skip("needs 24 GiB of free GPU memory")


@each_family
def test_the_current_stream_is_read_at_each_call(family, launcher):
    a, b, later = integers(2, 256, 256), integers(2, 256, 256), integers(2, 256, 256, seed=1)
    forced(family, a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = forced(family, a.copy_(later), b)
    torch.cuda.synchronize()
    assert_exact(result, later, b)


@each_family
def test_a_graph_replays_with_new_inputs(family, launcher):
    a, b, graph = integers(200, 256), integers(256, 136), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call, inside the capture
        result = forced(family, a, b)
    for seed in (1, 2):
        a.copy_(integers(200, 256, seed=seed))
        graph.replay()
        assert_exact(result, a, b)


@each_family
@pytest.mark.parametrize("graphed", [False, True])
def test_a_chain_of_products_that_start_early(family, graphed):
    """Each reads what the one before wrote, and overwrites what that one read."""
    start = integers(1024, 2048)
    shift = torch.eye(2048, dtype=torch.float16, device="cuda").roll(1, 1)
    config, x, y = config_of(family, start, shift), start.clone(), nans(1024, 2048)

    def chain():
        torch.cuda._sleep(10**7)  # so that the launches queue up
        for _ in range(50):
            tg.mm(tg.mm(x, shift, out=y, config=config), shift, out=x, config=config)

    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chain()
        graph.replay()
    else:
        chain()
    assert torch.equal(x, start.roll(100, 1))


@each_family
def test_a_new_thread_on_a_warm_plan(family, launcher):
    a, b, out = integers(64, 64), integers(64, 64, seed=1), nans(64, 64)
    config = config_of(family, a, b)
    tg.mm(b, a, out=nans(64, 64), config=config)
    with ThreadPoolExecutor(1) as thread:  # ours is its first use of CUDA
        thread.submit(tg.mm, a, b, out=out, config=config).result()
    assert_exact(out, a, b)


@pytest.mark.parametrize("family", ["gluon stream repack", "pointer split"])
def test_threads_share_a_plan_on_their_own_streams(family):
    operands = [(integers(24, 4095, seed=seed), integers(4095, 72, seed=seed)) for seed in range(4)]
    if "repack" not in family:
        operands = [(a[:, :4088].contiguous(), b[:4088]) for a, b in operands]
    config = config_of(family, *operands[0])
    torch.cuda.synchronize()

    def multiply(a, b):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = torch.stack([tg.mm(a, b, config=config) for _ in range(200)])
            assert_exact(results, a.expand(200, -1, -1), b)

    with ThreadPoolExecutor(len(operands)) as threads:
        list(threads.map(multiply, *zip(*operands, strict=True)))


def test_calls_on_a_new_stream_leave_another_threads_capture_alone():
    a, b = integers(1000, 1003), integers(1003, 1001)
    config, stream = config_of("gluon repack", a, b), torch.cuda.Stream(priority=-1)
    out, count = tg.mm(a, b, config=config).fill_(torch.nan), torch.zeros(1, device="cuda")
    spare = torch.empty_like(out)

    def multiply():
        with torch.cuda.stream(stream):
            tg.mm(a, b, out=spare, config=config)  # makes a graph
            tg.mm(a, b, out=out, config=config)  # updates it

    with torch.cuda.stream(stream):  # torch could not get memory from CUDA during the capture
        torch.empty(2**26, device="cuda")
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as thread, torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            count += 1
            thread.submit(multiply).result()
        finally:
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert count.item() == 1
    assert_exact(out, a, b)


def test_queued_calls_that_share_a_graph_keep_their_own_operands():
    b = integers(1003, 1001)
    operands = [integers(1000 - seed // 8, 1003, seed=seed) for seed in range(32)]
    config = config_of("gluon repack", operands[0], b)
    tg.mm(operands[0], b, config=config)
    torch.cuda._sleep(10**8)
    results = [tg.mm(a, b, config=config) for a in operands]
    for a, result in zip(operands, results, strict=True):
        assert_exact(result, a, b)


@each_family
def test_tritons_allocator_is_neither_used_nor_replaced(family):
    def allocator(size, alignment, stream):
        raise AssertionError

    before = _allocation._allocator.get()
    triton.set_allocator(allocator)
    try:
        a = integers(64, 64)
        assert_exact(forced(family, a, a), a, a)
        assert _allocation._allocator.get() is allocator
    finally:
        triton.set_allocator(before)


@each_family
def test_operands_on_a_gpu_that_is_not_current(family):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a = integers(64, 64).to("cuda:1")
    assert_exact(forced(family, a, a), a, a)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "operands",
    [
        lambda: (integers(2048, 1024), integers(1024, 2048)),
        lambda: (integers(1024, 2048).T, integers(2048, 1024).T),
        lambda: (integers(64, 8, 256).transpose(0, 1), integers(256, 512)),
        lambda: (integers(1, 256, 1, 100).repeat(4096, 1, 1, 1), integers(256, 100, 100)),
    ],
    ids=["nn", "tt", "permuted batch", "broadcast"],
)
def test_a_product_allocates_only_its_output_and_its_scratch(operands):
    a, b = operands()

    def allocated():
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    launches = launches_of(tg.explain(tg.matmul, a, b).config, a, b)
    scratch_bytes = max(launch.scratch_bytes for launch in launches)
    assert scratch_bytes <= 1.1 * (a.nbytes + b.nbytes)
    tensor_maps.agree_with_the_driver(a.device.index)  # allocates 4 bytes, once in a process
    before = allocated()
    result = tg.matmul(a, b)
    assert allocated() - before == result.nbytes + scratch_bytes
    assert_exact(result[-2:], a[-2:], b)


def test_a_product_runs_when_there_is_room_for_its_output_alone():
    a, b, out = integers(4095, 4095), integers(4095, 4095, seed=1), nans(4095, 4095)
    assert tg.explain(tg.mm, a, b).config.option("repack")
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    held = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while len(held) < 1000:  # fill the gaps in what the allocator holds
                held.append(torch.empty_like(a))
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        tg.mm(a, b, out=out)
        assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] == before
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_exact(out, a, b)


@pytest.mark.parametrize("family", ["gluon stream", "gluon stream repack", "pointer split"])
def test_scratch_reaches_either_launcher(family, launcher):
    a, b = integers(24, 4095 if "repack" in family else 4096), integers(4096, 72)
    assert_exact(forced(family, a, b[: a.shape[1]]), a, b[: a.shape[1]])


@triton.jit
def _report_cluster(out):
    places = 1024 * tl.program_id(0) + tl.arange(0, 1024)
    size = tl.inline_asm_elementwise("mov.u32 $0, %cluster_nctarank;", "=r", [], tl.int32, True, 1)
    rank = tl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", [], tl.int32, True, 1)
    tl.store(out + places, 10 * size + rank)


@pytest.mark.parametrize("launcher", ["direct"], indirect=True)
@pytest.mark.parametrize("cluster", [1, 2, 4])
def test_a_launch_runs_in_the_clusters_that_it_states(cluster, launcher):
    out = torch.zeros(8, 1024, dtype=torch.int32, device="cuda")
    if not (device := runtime.device_for(out.device)).architecture.has_wgmma:
        pytest.skip("needs Hopper")
    arguments = {"out": Pointer("out", torch.int32, True)}
    launch = Launch(_report_cluster, 8, arguments, 4, 1, cluster=cluster)
    runtime.prepare([launch], device, out.device, ())((), out)
    assert out[:, 0].tolist() == [10 * cluster + program % cluster for program in range(8)]


@pytest.mark.parametrize("launcher", ["public"], indirect=True)
def test_the_public_launcher_passes_over_the_cluster_kernel(launcher):
    a, b = integers(328, 1024), integers(1024, 1024).T
    config = config_of("cluster", a, b)
    assert_exact(tg.mm(a, b), a, b)
    with pytest.warns(UserWarning, match="public launcher cannot run it; another is used"):
        assert_exact(tg.mm(a, b, config=config), a, b)


@pytest.mark.parametrize("in_panels", [False, True])
def test_planes_run_through_either_launcher(in_panels, launcher, limit_scratch):
    if in_panels:
        limit_scratch(1_300_000, side_unit=64)
    a, b = integers(260, 264).float(), integers(264, 264).float().T.triu()
    assert_exact(forced("planes", a, b), a, b)


@pytest.mark.parametrize("shared", ["none", "a", "b"])
def test_gluon_takes_batch_dimensions_that_do_not_merge(shared):
    q, k = integers(3, 136, 5, 64).transpose(1, 2), integers(3, 200, 5, 64).permute(0, 2, 3, 1)
    q, k = q[:1] if shared == "a" else q, k[:, :1] if shared == "b" else k
    assert_exact(forced("gluon", q, k), q, k)


@each_family
def test_a_batch_past_the_grids_second_dimension(family):
    a, b = integers(65537, 8, 8), integers(65537, 8, 8, seed=1)
    assert_exact(forced(family, a, b, out=nans(65537, 8, 8)), a, b)


@each_family
def test_an_output_of_over_2_to_the_31_elements(family, plenty_of_memory):
    a, b = integers(2**16 + 8, 8), integers(8, 2**15 + 8)
    result = forced(family, a, b, out=nans(len(a), b.shape[1]))
    assert not result.amax().isnan()
    assert_exact(result[-300:], a[-300:], b)


@pytest.mark.parametrize("long_side", ["m", "n", "batch"])
def test_a_side_past_32_bits(long_side, plenty_of_memory):
    size = 2**31 + 5
    a = torch.ones(size, 1, dtype=torch.float16, device="cuda")
    a[-3:] = 2
    operands = {"m": (a, a[-1:]), "n": (a[-1:], a.T), "batch": (a[:, None], a[:, None])}[long_side]
    shape = (*operands[0].shape[:-1], operands[1].shape[-1])
    config = SMALL_CONFIG.replace("group8", "group16")  # the most tiles in a band
    result = tg.matmul(*operands, out=nans(*shape), config=config).flatten()
    assert result[-3:].tolist() == [4, 4, 4]
    assert result[:-3].amin() == result[:-3].amax() == (1 if long_side == "batch" else 2)


def test_a_k_past_32_bits_ends_where_it_should(plenty_of_memory):
    memory = nans(2**31 + 1024)
    vector = memory[: 2**31 + 264].zero_()
    vector[-3:] = 2
    assert tg.matmul(vector, vector, config="pointer-16x16x256-warps4-stages5-group8") == 12


def test_many_m_time_nothing_and_compile_little(monkeypatch):
    monkeypatch.setattr(timer, "benchmark", None)
    a, b = integers(2048, 512), integers(768, 512).T
    expected, loaded = (a.double() @ b.double()).half(), len(compiler._loaded)
    assert all(torch.equal(tg.mm(a[:m], b), expected[:m]) for m in range(1, 2049))
    assert len(compiler._loaded) - loaded <= 16
