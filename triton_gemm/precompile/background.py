"""Tells the compile server which products the program has run, and starts it if they need it.

A program starts the server only when a binary is missing from the cache, so a warm one has none.
Nothing here waits for it, and whatever happens to it costs only time.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
import triton

from triton_gemm.core.call import Call
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.builtin import GATED, PLAIN
from triton_gemm.precompile import lengths, resources
from triton_gemm.runtime import INTERPRETING, compiler

MOST_FAMILIES = 256  # more are no model's layers, and their binaries would seldom be used again
LOOKAHEAD = 16  # the shapes that `tune` and `bench` have compiled ahead
_MOST_STARTS = 10  # a server that always fails must not cost an import of torch at every miss

# The shell leaves at once, so the server is no child that the program might wait for. It would
# give a background job an empty input, so the socket goes by way of descriptor 3.
_DETACHED = 'exec 3<&0; "$0" -c "$1" <&3 3<&- &'
_SERVE = """
import sys
sys.path[:] = filter(None, sys.path)  # without the current folder, unless the program has it too
import triton_gemm.precompile.server
triton_gemm.precompile.server.main()
"""
_SERVERS_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Request(NamedTuple):
    problem: Problem
    device: Device
    gradients: tuple[bool, bool]  # whether a and b need them
    may_be_left: bool  # it is torch's product, so `tg.enable()` takes only some of its lengths
    cache: str


class Order(NamedTuple):
    """For a product that is certain to run, unlike those that a `Request` leads to."""

    problem: Problem
    device: Device
    to_tune: bool  # so every config that a search tries is needed
    cache: str


class _ThreadState(threading.local):
    is_tracking = False


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.server: socket.socket | None = None
        self.sent, self.starts = 0, 0

    def send(self, *, may_start: bool) -> None:
        with self.lock, suppress(OSError, subprocess.SubprocessError):
            if self.server and _has_ended(self.server):
                self.close()
            if may_start and not self.server and self.starts < _MOST_STARTS:
                self.starts += 1
                self.server = _start_server()
            while self.server and self.sent < len(_requests):
                # With a full buffer it raises, and the rest go the next time.
                self.server.send(pickle.dumps(_requests[self.sent]), socket.MSG_NOSIGNAL)
                self.sent += 1

    def place(self, order: Order) -> bool:
        with self.lock, suppress(OSError):
            return bool(self.server and self.server.send(pickle.dumps(order), socket.MSG_NOSIGNAL))
        return False

    def close(self) -> None:
        """The server ends when its socket does."""
        if self.server:
            self.server.close()
        self.server, self.sent = None, 0


_requests: list[Request] = []
_families: set[Hashable] = set()
_ordered: set[Order] = set()
_connection = _Connection()
_thread = _ThreadState()


def note(call: Call, problem: Problem, device: Device, *, may_be_left: bool = False) -> None:
    """Before the call's own binary is built."""
    is_built_in = problem.epilogue.name in (PLAIN.name, GATED.name)  # the server knows no others
    is_foreseeable = problem.flops and is_built_in and lengths.varying_sides(problem)
    if device.interpreted or not is_foreseeable or len(_requests) >= MOST_FAMILIES:
        return
    is_tracked, (a, b) = _thread.is_tracking or torch.is_grad_enabled(), call.tensors[:2]
    # A first layer's input needs no gradient, but later layers share its plan, and theirs do.
    of_b = is_tracked and b.requires_grad
    gradients = of_b or (is_tracked and a.requires_grad), of_b
    if (family := (lengths.family_of(problem), device, gradients, may_be_left)) not in _families:
        resources.most_workers()  # refuses a bad setting here, where it is not a failed build
        _families.add(family)
        cache = os.path.abspath(triton.knobs.cache.dir)
        _requests.append(Request(problem, device, gradients, may_be_left, cache))
        _connection.send(may_start=False)


def compile_ahead(problems: Iterable[Problem], device: Device, *, to_tune: bool) -> None:
    """Have the workers build these products' binaries, in this order and before any others."""
    cache = os.path.abspath(triton.knobs.cache.dir)
    for order in (Order(problem, device, to_tune, cache) for problem in problems):
        if order not in _ordered:
            start()
            if not _connection.place(order):
                return
            _ordered.add(order)


@contextmanager
def tracking_gradients() -> Iterator[None]:
    """Inside an autograd function, torch says that gradients are off."""
    before, _thread.is_tracking = _thread.is_tracking, True
    try:
        yield
    finally:
        _thread.is_tracking = before


def start() -> None:
    is_python = "python" in os.path.basename(sys.executable or "")  # and no frozen application
    with suppress(ValueError):  # `note` reports it
        if is_python and not INTERPRETING and resources.most_workers():
            _connection.send(may_start=True)


def _start_server() -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with theirs:
        # In a session of its own Ctrl-C passes it by. It holds none of the program's pipes open.
        subprocess.run(
            ["/bin/sh", "-c", _DETACHED, sys.executable, _SERVE],
            stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
            env=os.environ | _SERVERS_VARIABLES | {"PYTHONPATH": path},
            start_new_session=True, check=True,
        )  # fmt: skip
    ours.setblocking(False)
    return ours


def _has_ended(server: socket.socket) -> bool:
    """It sends nothing, so its socket has something to say only when it has closed."""
    try:
        server.recv(1)
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def _after_a_fork() -> None:
    """Or the server would live as long as the child."""
    global _connection
    _connection.close()
    _connection = _Connection()


os.register_at_fork(after_in_child=_after_a_fork)
compiler.on_a_miss.append(start)
