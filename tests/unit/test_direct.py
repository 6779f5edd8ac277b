"""What the direct launcher hands to the driver, read back as a driver would read it."""

import random
import struct
import warnings
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.driver import Driver, Kernel, tensor_map
from triton_gemm.kernels.launch import Constant, Descriptor, Launch, Multiple, Pointer, Scalar
from triton_gemm.runtime import counters, direct, tensor_maps

ARGUMENTS = {
    "job": (7, (Constant(1), Pointer("b", torch.half, True, 32)), Multiple(2**40, 8)),
    "tiles": Descriptor("a", torch.half, (5, 8), (16, 1), (16, 8), 64),
    "ends": (Pointer("scratch", torch.half, True, 256), Pointer("out", torch.half, True)),
}
FORMATS = ["i", "Q", "q", "128s", "i", "i", "q", "q", "Q", "Q", "Q", "Q"]
SCRATCH, FUNCTION = 2**41, Kernel(FORMATS).function


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    driver.install(monkeypatch)
    return driver


def runner(*programs, kernel=None, counter_bytes=0, names=("a", "b"), cluster=1, **changes):
    source, arguments = SimpleNamespace(arg_names=list(ARGUMENTS)), ARGUMENTS | changes
    launches = [
        Launch(source, count, arguments, 4, 1, count > 1, cluster=cluster) for count in programs
    ]
    kernels = [kernel or Kernel(FORMATS)] * len(launches)
    run = direct.runner(launches, kernels, names, lambda: tensors(SCRATCH)[0], counter_bytes, 0)
    return run and (lambda *tensors, scalars=(): run(tensors[:-1], tensors[-1], scalars))


def tensors(*addresses):
    return [SimpleNamespace(data_ptr=lambda address=address: address) for address in addresses]


def values(a, b, out):
    return [7, b + 32, 2**40, tensor_map(a + 64), 5, 8, 16, 1, SCRATCH + 256, out, 0, 0]


@pytest.mark.parametrize(
    ("capturing", "graph_status", "graphs_made"),
    [(False, 0, 2), (True, 0, 0), (False, 2, 2)],
    ids=["as a graph", "in a capture", "graph refused"],
)
def test_each_call_has_its_own_addresses_and_stream(driver, capturing, graph_status, graphs_made):
    driver.capturing, driver.graph_status = capturing, graph_status
    run = runner(1, 0, 9)
    for *addresses, driver.stream in [(16, 32, 0, 0), (48, 32, 64, 0), (48, 2**46, 64, 2**45)]:
        driver.launched.clear()
        run(*tensors(*addresses))
        expected = values(*addresses)
        assert driver.launched == [
            (FUNCTION, [1, 1, 1, 384, 1, 1, 4096], driver.stream, False, expected),
            (FUNCTION, [9, 1, 1, 384, 1, 1, 4096], driver.stream, True, expected),
        ]
    assert len(driver.graphs) == graphs_made
    assert driver.capture_mode == 0


@pytest.mark.parametrize("name", ["bias", "residual", "alpha", "beta"])
def test_each_of_a_calls_tensors_and_scalars_reaches_its_parameter(driver, name):
    names = ("a", "b", "bias", "residual", "alpha", "beta")
    taken = Scalar(name) if name in ("alpha", "beta") else Pointer(name, torch.half, True)
    run = runner(1, names=names, ends=(Pointer("out", torch.half, True), taken))
    for start in (64, 512):
        addresses, scalars = (16, 32, start, start + 16), (start / 3, -start / 7)
        run(*tensors(*addresses, 48), scalars=scalars)
        expected = [*addresses, *struct.unpack("2Q", struct.pack("2d", *scalars))]
        assert driver.launched[-1][4][8:10] == [48, expected[names.index(name)]]


@pytest.mark.parametrize("programs", [(2,), (6,), (6, 6)])
def test_a_launch_states_its_cluster(driver, programs):
    runner(*programs, cluster=2)(*tensors(16, 32, 48))
    assert [(x[1][0], x[3]) for x in driver.launched] == [(n, True) for n in programs]
    assert driver.clusters == [(2, 1, 1)] * len(programs)


@pytest.mark.parametrize("programs", [(), (0,)], ids=["no launch", "no program"])
def test_an_empty_product_launches_nothing(driver, programs):
    runner(*programs)(*tensors(0, 32, 0))
    assert driver.launched == []


def test_plans_that_share_a_graph_take_turns_with_captures_between(driver):
    runs, choose = {size: runner(size, size) for size in (2, 3)}, random.Random(0).choice
    for _ in range(200):
        size, addresses = choose([2, 2, 3]), [choose([16, 16, 32]) for _ in range(3)]
        driver.capturing, driver.launched = choose([False, False, True]), []
        runs[size](*tensors(*addresses))
        assert [(x[1][0], x[4]) for x in driver.launched] == [(size, values(*addresses))] * 2
    assert len(driver.graphs) == 1


def test_a_call_that_overtakes_another_leaves_its_parameters_alone(driver):
    run = runner(1)
    run(*tensors(16, 32, 48))
    driver.during_launch.append(lambda: run(*tensors(64, 80, 96)))
    run(*tensors(16, 32, 48))
    assert [launch[4] for launch in driver.launched[1:]] == [values(64, 80, 96), values(16, 32, 48)]


def test_a_green_contexts_stream_gets_no_graph(driver):
    driver.stream, driver.green_streams = 64, {64}
    runner(1, 1)(*tensors(16, 32, 48))
    assert [launch[2] for launch in driver.launched] == [64, 64]
    assert not driver.graphs


def test_counters_are_shared_only_by_launches_that_run_in_turn(driver, monkeypatch):
    monkeypatch.setattr(counters, "_SLAB_BYTES", 4096)
    ends = Pointer("counters", torch.int32, True), Pointer("out", torch.half, True)
    runs = [runner(programs, counter_bytes=4096, ends=ends) for programs in (1, 2)]

    def block(stream, capture=None):
        driver.stream, driver.capturing, driver.capture_id = stream, bool(capture), capture
        for run in runs:
            run(*tensors(16, 32, 48))
        (address,) = {launch[4][8] for launch in driver.launched[-2:]}
        return address

    owners = [(0, None), (64, None), (64, 1), (128, 1), (64, 2)]
    blocks = [block(*owner) for owner in owners]
    assert len(set(blocks)) == len(owners)
    assert [block(*owner) for owner in owners] == blocks
    driver.user_objects[2]()  # that graph is destroyed
    assert block(64, 3) == blocks[-1]
    assert block(64, 4) not in blocks


@pytest.mark.parametrize(
    ("version", "is_direct"), [("3.7.1", True), ("3.9.0+git0abc", True), ("3.10.0", False)]
)
def test_any_patch_release_is_direct_and_a_newer_triton_warns_once(version, is_direct, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    direct._warn_of_the_public_launcher.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [direct.available.__wrapped__() for _ in range(2)] == [is_direct] * 2
    assert ["public launcher" in str(x.message) for x in caught] == [True] * (not is_direct)


def test_an_unknown_encoder_costs_only_kernels_with_descriptors_their_launcher(driver, monkeypatch):
    monkeypatch.setattr(tensor_maps, "agree_with_the_driver", lambda index: False)
    direct._warn_of_the_public_launcher.cache_clear()
    with pytest.warns(UserWarning, match="TMA descriptors"):
        assert runner(1) is None
    kernel = Kernel("QQQ")
    launch = Launch(
        SimpleNamespace(arg_names=["a"]), 1, {"a": Pointer("a", torch.half, True)}, 4, 1
    )
    assert direct.runner([launch], [kernel], ("a",), None, 0, 0)


def test_a_thread_with_no_context_gets_one(driver):
    driver.has_context = False
    runner(1)(*tensors(16, 32, 48))
    assert [launch[4] for launch in driver.launched] == [values(16, 32, 48)]


@pytest.mark.parametrize("programs", [(1,), (1, 1)])
def test_a_launch_that_fails_raises(driver, programs):
    driver.status = 700
    with pytest.raises(RuntimeError, match=r"700.*the cause"):
        runner(*programs)(*tensors(16, 32, 48))


@pytest.mark.filterwarnings("ignore:.*public launcher")
@pytest.mark.parametrize(
    "kernel",
    [
        Kernel([*FORMATS, "Q"]),
        Kernel(["q", *FORMATS[1:]]),
        Kernel(FORMATS, tensordesc_meta=None),
        Kernel(FORMATS, profile_scratch_size=64),
    ],
    ids=["another parameter", "a wider one", "no TMA", "instrumented"],
)
def test_any_other_kernel_is_left_to_the_public_launcher(driver, kernel):
    assert runner(1, kernel=kernel) is None
