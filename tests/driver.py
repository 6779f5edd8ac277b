"""A stand-in for the CUDA driver, which reads a launch from memory as the real one would."""

import ctypes
import functools
import struct
from types import SimpleNamespace

from triton_gemm.internals import torch_internals
from triton_gemm.runtime import counters, direct, graphs, libcuda, tensor_maps

PTX_TYPES = {
    "i": ".u32 p",
    "q": ".u64 p",
    "Q": ".u64 .ptr .global .align 1 p",
    "128s": ".align 64 .b8 p[128]",
}
COUNTERS = 2**43
_FIRST_FUNCTION = 2**42
_signatures = []  # by function


class Kernel:
    """A loaded binary, whose parameters have these `struct` formats."""

    def __init__(self, formats, **metadata):
        if formats not in _signatures:
            _signatures.append(formats)
        self.function = _FIRST_FUNCTION + _signatures.index(formats)
        declared = ",\n".join(f".param {PTX_TYPES[x]}" for x in formats)
        self.asm = {"ptx": f".visible .entry kernel(\n{declared}\n)\n{{ ld.param.b32 %r, [p]; }}"}
        layout = {"swizzle": 0, "elem_size": 2, "elem_type": 6, "block_size": [16, 8]}
        usual = {
            "num_warps": 12, "shared": 4096, "tensordesc_meta": [layout] * formats.count("128s"),
            "num_ctas": 1, "global_scratch_size": 0, "profile_scratch_size": 0,
            "launch_cooperative_grid": False,
        }  # fmt: skip
        self.metadata = SimpleNamespace(**usual | metadata)


def read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def parameters(function, table):
    formats = _signatures[function - _FIRST_FUNCTION]
    places = read(f"{len(formats)}P", table)
    return [read(x, place)[0] for x, place in zip(formats, places, strict=True)]


def tensor_map(address):
    return address.to_bytes(128, "little")


def encode(address, fields):
    owner = ctypes.create_string_buffer(tensor_map(address))
    return owner, ctypes.addressof(owner)


class Driver:
    """Stands in for libcuda, Triton's encoder, and torch's streams and allocator."""

    def __init__(self):
        self.launched, self.stream, self.status = [], 0, 0
        self.has_context, self.during_launch = True, []
        self.graphs, self.graph_status, self.capturing = [], 0, False
        self.capture_mode, self.capture_id, self.green_streams = 0, 1, set()
        self.allocated, self.user_objects, self.clusters = [], {}, []

    def install(self, monkeypatch):
        monkeypatch.setattr(direct, "available", lambda: True)
        monkeypatch.setattr(libcuda, "library", lambda: self)
        monkeypatch.setattr(libcuda, "bind_context", lambda: setattr(self, "has_context", True))
        monkeypatch.setattr(graphs, "of", functools.cache(graphs.of.__wrapped__))
        monkeypatch.setattr(counters, "_pools", {})
        monkeypatch.setattr(tensor_maps, "encode", encode)
        monkeypatch.setattr(tensor_maps, "agree_with_the_driver", lambda index: True)
        for name, stand_in in {
            "current_stream": lambda index: self.stream,
            "is_capturing": lambda: self.capturing,
        }.items():
            monkeypatch.setattr(torch_internals, name, stand_in)

    def cuLaunchKernelEx(self, config, function, table, extra):
        if self.status or not self.has_context:
            return self.status or 201
        while self.during_launch:
            self.during_launch.pop()()
        *geometry, stream, attribute, attributes = read("7IPPI", config.value)
        stated = {
            x[0]: x[1:] for i in range(attributes) for x in [read("I4x3I", attribute + 72 * i)]
        }
        early = stated.get(6) == (1, 0, 0)
        self.clusters.append(stated.get(4))
        values = parameters(function.value, table.value)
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
        node.values = parameters(node.function, table)
        return 0

    def cuGraphLaunch(self, graph, stream):
        for number, x in self.graphs[graph.value - 1].items():
            assert x.after == number - 1
            launch = (x.function, x.geometry, stream.value or 0, x.early, x.values)
            self.launched.append(launch)
        return self.status

    def cuStreamGetId(self, stream, found):
        found[0] = (stream.value or 0) + 1
        return 0

    def cuStreamGetGreenCtx(self, stream, context):
        context._obj.value = int(stream.value in self.green_streams)
        return 0

    def cuStreamGetCaptureInfo_v2(self, stream, status, number, graph, *_):
        number._obj.value = graph._obj.value = self.capture_id
        return 0

    def cuMemAlloc_v2(self, start, size):
        assert self.capture_mode == 2
        start._obj.value = COUNTERS + sum(self.allocated)
        self.allocated.append(size.value)
        return 0

    def cuUserObjectCreate(self, handle, argument, destroy, *_):
        self.user_objects[self.capture_id] = functools.partial(destroy, argument)
        return 0

    def _succeed(self, *_):
        return 0

    cuStreamCreate = cuStreamSynchronize = cuStreamDestroy_v2 = _succeed
    cuMemsetD8Async = cuGraphRetainUserObject = _succeed

    def cuCtxGetCurrent(self, context):
        context._obj.value = int(self.has_context)

    def cuGetErrorString(self, status, cause):
        cause._obj.value = b"the cause"
