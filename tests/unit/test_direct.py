"""What the direct launcher hands to the driver, read back as a driver would read it."""

import ctypes
import functools
import random
import struct
from types import SimpleNamespace

import pytest
import torch

from triton_gemm.fusion import Fusion
from triton_gemm.kernels.launch import Constant, Descriptor, Launch, Multiple, Pointer, Scalar, Slot
from triton_gemm.runtime import direct, graphs, libcuda, tensor_maps

ARGUMENTS = {
    "job": (7, (Constant(1), Pointer(Slot.B, torch.half, True, 32)), Multiple(2**40, 8)),
    "tiles": Descriptor(Slot.A, torch.half, (5, 8), (16, 1), (16, 8), 64),
    "ends": (Pointer(Slot.SCRATCH, torch.half, True, 256), Pointer(Slot.OUT, torch.half, True)),
}
FORMATS = ["i", "Q", "q", "128s", "i", "i", "q", "q", "Q", "Q", "Q", "Q"]
PTX_TYPES = {"i": ".u32 p", "q": ".u64 p", "Q": ".u64 .ptr .global .align 1 p"}
SCRATCH, FUNCTION = 2**41, 2**42


class Kernel:
    function = FUNCTION

    def __init__(self, formats=FORMATS, **metadata):
        declared = ",\n".join(f".param {PTX_TYPES.get(x, '.align 64 .b8 p[128]')}" for x in formats)
        self.asm = {"ptx": f".visible .entry kernel(\n{declared}\n)\n{{ ld.param.b32 %r, [p]; }}"}
        layout = {"swizzle": 0, "elem_size": 2, "elem_type": 6, "block_size": [16, 8]}
        usual = {
            "num_warps": 12, "shared": 4096, "tensordesc_meta": [layout], "num_ctas": 1,
            "global_scratch_size": 0, "profile_scratch_size": 0, "launch_cooperative_grid": False,
        }  # fmt: skip
        self.metadata = SimpleNamespace(**usual | metadata)


def read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def parameters(table):
    places = read(f"{len(FORMATS)}P", table)
    return [read(x, place)[0] for x, place in zip(FORMATS, places, strict=True)]


class Driver:
    """Stands in for libcuda, Triton's encoder, and torch's streams and allocator."""

    def __init__(self):
        self.launched, self.stream, self.status = [], 0, 0
        self.has_context, self.during_launch = True, []
        self.graphs, self.graph_status, self.capturing = [], 0, False
        self.capture_mode = 0

    def cuLaunchKernelEx(self, config, function, table, extra):
        if self.status or not self.has_context:
            return self.status or 201
        while self.during_launch:
            self.during_launch.pop()()
        *geometry, stream, attribute, attributes = read("7IPPI", config.value)
        early = attributes == 1 and read("I4xi", attribute) == (6, 1)
        values = parameters(table.value)
        self.launched.append((function.value, geometry, stream, early, values))
        return 0

    def cuGraphCreate(self, graph, flags):
        self.graphs.append({})
        graph._obj.value = len(self.graphs)
        return self.graph_status

    def cuGraphAddKernelNode_v2(self, node, graph, dependencies, count, described):
        nodes = self.graphs[graph.value - 1]
        node._obj.value = len(nodes) + 1
        nodes[node._obj.value] = SimpleNamespace(early=False, after=0)
        return self.cuGraphExecKernelNodeSetParams_v2(graph, node._obj, described)

    def cuGraphAddDependencies_v2(self, graph, first, second, edge, count):
        node = self.graphs[graph.value - 1][second._obj.value]
        node.after, node.early = first._obj.value, edge == bytes([1, 0, 1, 0, 0, 0, 0, 0])
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.capture_mode, mode._obj.value = mode._obj.value, self.capture_mode
        return 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        assert self.capture_mode == 2  # or another thread's capture would fail
        executable._obj.value = graph.value
        return 0

    def cuGraphExecKernelNodeSetParams_v2(self, graph, handle, described):
        node = self.graphs[graph.value - 1][handle.value]
        node.function, *node.geometry, table = read("P7IP", described.value)
        node.values = parameters(table)
        return 0

    def cuGraphLaunch(self, graph, stream):
        for number, x in self.graphs[graph.value - 1].items():
            assert x.after == number - 1
            launch = (x.function, x.geometry, stream.value or 0, x.early, x.values)
            self.launched.append(launch)
        return self.status

    def cuCtxGetCurrent(self, context):
        context._obj.value = int(self.has_context)

    def cuGetErrorString(self, status, cause):
        cause._obj.value = b"the cause"


def tensor_map(address):
    return address.to_bytes(128, "little")


@pytest.fixture
def driver(monkeypatch):
    def encode(address, fields):
        owner = ctypes.create_string_buffer(tensor_map(address))
        return owner, ctypes.addressof(owner)

    driver = Driver()
    monkeypatch.setattr(direct, "available", lambda: True)
    monkeypatch.setattr(libcuda, "library", lambda: driver)
    monkeypatch.setattr(libcuda, "bind_context", lambda: setattr(driver, "has_context", True))
    monkeypatch.setattr(graphs, "of", functools.cache(graphs.of.__wrapped__))
    monkeypatch.setattr(tensor_maps, "encode", encode)
    for name, stand_in in {
        "_cuda_getCurrentRawStream": lambda index: driver.stream,
        "_cuda_isCurrentStreamCapturing": lambda: driver.capturing,
    }.items():
        monkeypatch.setattr(torch._C, name, stand_in, raising=False)
    return driver


def runner(*programs, kernel=None, **changes):
    source, arguments = SimpleNamespace(arg_names=list(ARGUMENTS)), ARGUMENTS | changes
    launches = [Launch(source, count, arguments, 4, 1, count > 1) for count in programs]
    return direct.runner(
        launches, [kernel or Kernel()] * len(launches), lambda: tensors(SCRATCH)[0], 0
    )


def tensors(*addresses):
    return [SimpleNamespace(data_ptr=lambda address=address: address) for address in addresses]


def values(a, b, out):
    return [7, b + 32, 2**40, tensor_map(a + 64), 5, 8, 16, 1, SCRATCH + 256, out, 0, 0]


@pytest.mark.parametrize(
    ("capturing", "graph_status", "graphs_made"),
    [(False, 0, 2), (True, 0, 0), (False, 2, 1)],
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


@pytest.mark.parametrize("slot", [slot for slot in Slot if slot >= Slot.ADDEND], ids=str)
def test_each_part_of_a_fusion_reaches_its_parameter(driver, slot):
    taken = Scalar(slot) if slot >= Slot.ALPHA else Pointer(slot, torch.half, True)
    run = runner(1, ends=(Pointer(Slot.OUT, torch.half, True), taken))
    for start in (64, 512):
        addresses, scalars = range(start, start + 96, 16), (start / 3, -start / 7)
        *terms, kept, kept_up = tensors(*addresses)
        run(*tensors(16, 32, 48), Fusion(*terms, None, *scalars, (kept, kept_up)))
        expected = [*addresses, *struct.unpack("2Q", struct.pack("2d", *scalars))]
        assert driver.launched[-1][4][8:10] == [48, expected[slot - Slot.ADDEND]]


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


def test_a_thread_with_no_context_gets_one(driver):
    driver.has_context = False
    runner(1)(*tensors(16, 32, 48))
    assert [launch[4] for launch in driver.launched] == [values(16, 32, 48)]


@pytest.mark.parametrize("programs", [(1,), (1, 1)])
def test_a_launch_that_fails_raises(driver, programs):
    driver.status = 700
    with pytest.raises(RuntimeError, match=r"700.*the cause"):
        runner(*programs)(*tensors(16, 32, 48))


@pytest.mark.parametrize(
    "kernel",
    [
        Kernel([*FORMATS, "Q"]),
        Kernel(["q", *FORMATS[1:]]),
        Kernel(tensordesc_meta=None),
        Kernel(num_ctas=2),
        Kernel(profile_scratch_size=64),
    ],
    ids=["another parameter", "a wider one", "no TMA", "cluster", "instrumented"],
)
def test_any_other_kernel_is_left_to_the_public_launcher(driver, kernel):
    assert runner(1, kernel=kernel) is None
