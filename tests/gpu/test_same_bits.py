"""The same bits every time, whichever program arrives last and whatever else is on the GPU."""

import pytest
import torch
import triton
import triton.language as tl

import triton_gemm as tg
from tests.support import assert_right, configs_of, launches_of, normal, stream_k_of

RUNS = 1000
# Each is a family, the tile or the design, and (M, N, K).
CASES = {
    "many parts": ("gluon stream", (16, 64), (16, 1024, 4096)),
    "two programs on an SM": ("gluon stream", (16, 64), (16, 4096, 4096)),
    "stores by pointers": ("gluon stream", (16, 64), (16, 4095, 4096)),
    "heads and tails": ("gluon stream", (128, 256), (2560, 2560, 4096)),
    "three consumers": ("gluon stream", (192, 192), (760, 1500, 4096)),
    "in turn": ("gluon stream", (128, 128), (2560, 2560, 2560)),
    "repacked": ("gluon stream repack", (64, 64), (101, 203, 9999)),
    "planes": ("planes stream", (128, 128), (640, 520, 4096)),
    "float64": ("gluon stream", (128, 64), (1144, 1540, 2048)),
    "pointer": ("pointer split", (16, 64), (15, 1001, 4099)),
    "eight splits": ("cluster", "128x64x64-warps4-stages16-fit_m1-cluster_k8", (16, 512, 4096)),
    "splits and multicast": (
        "cluster", "256x128x64-warps8-stages16-fit_m1-cluster_m2-cluster_k3", (325, 2048, 2048),
    ),
    "multicast in turn": (
        "cluster", "208x128x64-warps8-stages16-fit_m1-turns1-cluster_n2", (1164, 4104, 520),
    ),
}  # fmt: skip
DTYPES = {"planes": torch.float32, "float64": torch.float64}


@pytest.fixture(params=CASES)
def product(request):
    """A function that multiplies, and the result that it must always give."""
    family, tile, (m, n, k) = CASES[request.param]
    dtype = DTYPES.get(request.param, torch.float16)
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype, seed=1).T
    fitting = [
        c
        for c in configs_of(family, a, b)
        if tile == (c.block_m, c.block_n) or c.unordered == f"{family}-{tile}"
    ]
    config = min(fitting, key=lambda config: config.block_k)  # the least shared memory
    if torch.cuda.get_device_properties().multi_processor_count == 132:
        launch = launches_of(config, a, b)[-1]
        assert launch.cluster > 1 or stream_k_of(launch).splits > 1

    def multiply():
        return tg.mm(a, b, config=config, out_dtype=out_dtype)

    # Unrounded sums show any change of order.
    widens = dtype == torch.float16 and config in tg.configs(tg.mm, a, b, out_dtype=torch.float32)
    out_dtype = torch.float32 if widens else None
    first = multiply()
    assert_right(first, a, b)
    return multiply, first


def differences(multiply, first, runs):
    results = (multiply() for _ in range(runs))
    # In bursts, so that one call's kernel starts while the last is still running.
    return sum((torch.stack(burst) != first).sum() for burst in zip(*[results] * 10, strict=True))


def test_in_a_thousand_runs(product):
    assert differences(*product, RUNS) == 0


def test_on_two_streams_at_once(product):
    torch.cuda.synchronize()
    streams, counts = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(5 * 10**7)  # so that both queues fill
            counts.append(differences(*product, RUNS // 10))
    torch.cuda.synchronize()
    assert sum(counts) == 0


def test_in_two_graphs_that_replay_at_once(product):
    graphs, totals = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], torch.zeros(2, device="cuda")
    for graph, total in zip(graphs, totals, strict=True):
        with torch.cuda.graph(graph):
            total += differences(*product, 20)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for turn in range(2 * RUNS // 20):
        with torch.cuda.stream(streams[turn % 2]):
            graphs[turn % 2].replay()
    torch.cuda.synchronize()
    assert totals.tolist() == [0, 0]


@triton.jit
def hold_an_sm(flags, patience):
    """Until flags[0] is set; flags[1] counts those that gave up."""
    tries = 0
    while (tl.load(flags, volatile=True) == 0) & (tries < patience):
        tries += 1
    if tries == patience:
        tl.atomic_add(flags + 1, 1)


def test_while_another_stream_holds_most_of_the_sms(product, request):
    # A cluster needs room for all its programs in one GPC, so it is left three quarters.
    left = 100 if CASES[request.node.callspec.params["product"]][0] == "cluster" else 5
    multiply, first = product
    flags = torch.ones(2, dtype=torch.int32, device="cuda")
    hold_an_sm[(1,)](flags, 10**7, num_warps=32)
    flags.fill_(0)  # loading a kernel for the first time would wait for the GPU
    results = [multiply() for _ in range(3)]  # and so might allocating
    del results
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        held = torch.cuda.get_device_properties().multi_processor_count - left
        hold_an_sm[(held,)](flags, 10**7, num_warps=32)
    results = [multiply() for _ in range(3)]
    flags[:1].fill_(1)
    torch.cuda.synchronize()
    assert flags[1] == 0
    assert all(torch.equal(result, first) for result in results)
