"""The compile server. It works out which binaries a program can reach, and forks a worker for each.

It is a new process because the program's has threads and CUDA, and so is not safe to fork. Threads
would not do: Triton's front end holds the GIL, for which each of torch's operators would then wait.
"""

import gc
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import triton

from triton_gemm import kernels
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import builtin_backward
from triton_gemm.kernels.launch import Launch
from triton_gemm.precompile import lengths, resources
from triton_gemm.precompile.background import Order, Request
from triton_gemm.runtime import compiler, locks
from triton_gemm.tuning import search, selection, verdicts
from triton_gemm.tuning.store import user_store

_NICENESS = 10
_IDLE_SECONDS, _POLL_SECONDS, _LONGEST_BUILD_SECONDS = 60, 0.01, 300
_MOST_REQUEST_BYTES = 2**16


class _Job(NamedTuple):
    launch: Launch
    device: Device
    cache: str


class Server:
    def __init__(self, program: socket.socket) -> None:
        self._program, self._slots = program, range(resources.most_workers())
        # Each takes a turn for one length, so all the families get their likeliest binaries first.
        self._searches: deque[tuple[Request, Iterator[Problem]]] = deque()
        self._jobs: deque[_Job] = deque()
        self._ordered: deque[_Job] = deque()  # these go before the others
        self._seen: set[Hashable] = set()
        self._workers: dict[int, int] = {}  # the slot of each process

    def run(self) -> None:
        """Until the program ends, or has long had nothing to compile."""
        while True:
            self._reap()
            while (jobs := self._ordered or self._jobs) and (slot := self._free_slot()) is not None:
                self._workers[_fork(jobs.popleft())] = slot
            is_busy = bool(self._searches or jobs or self._workers)
            timeout = 0 if self._searches else _POLL_SECONDS if is_busy else _IDLE_SECONDS
            if select.select([self._program], [], [], timeout)[0]:
                if not (message := self._program.recv(_MOST_REQUEST_BYTES)):
                    return
                self._accept(pickle.loads(message))
            elif self._searches:
                self._search()
            elif not is_busy:
                return

    def _accept(self, request: Request | Order) -> None:
        """The product that the program is running goes first, and its gradients next."""
        if isinstance(request, Order):
            self._ordered.extend(self._new_jobs(request, _ordered_launches(request)))
            return
        problem, by_torch = request.problem, request.may_be_left
        problems = [problem, *lengths.backward(problem, *request.gradients, by_torch=by_torch)]
        launches = (launch for problem in problems for launch in _launches(request, problem))
        urgent = list(self._new_jobs(request, launches))
        self._jobs.extendleft(reversed(urgent))
        for problem in problems:
            if (family := (lengths.family_of(problem), *request[1:])) not in self._seen:
                self._seen.add(family)
                self._searches.appendleft((request, lengths.at_every_length(problem)))

    def _search(self) -> None:
        request, problems = self._searches.popleft()
        if problem := next(problems, None):
            self._jobs.extend(self._new_jobs(request, _launches(request, problem)))
            self._searches.append((request, problems))

    def _new_jobs(self, request: Request | Order, launches: Iterable[Launch]) -> Iterator[_Job]:
        for launch in launches:
            if (key := (compiler.variant_of(launch), request.device, request.cache)) in self._seen:
                continue
            self._seen.add(key)
            triton.knobs.cache.dir = request.cache
            if not compiler.cached(launch, request.device):
                yield _Job(launch, request.device, request.cache)

    def _free_slot(self) -> int | None:
        others = (slot for slot in self._slots if slot not in self._workers.values())
        return next(filter(locks.acquire, others), None)

    def _reap(self) -> None:
        for process in list(self._workers):
            if os.waitpid(process, os.WNOHANG)[0]:
                locks.release(self._workers.pop(process))


def _launches(request: Request, problem: Problem) -> Iterable[Launch]:
    device, records = request.device, user_store().records()
    if request.may_be_left and verdicts.verdict(problem, device, records).why_left:
        return []
    launches = selection.first_that_loads(problem, device, records, list)[1]
    if request.may_be_left or not (problem.epilogue.outputs or any(request.gradients)):
        return launches
    return [*launches, *builtin_backward.possible_launches(problem, device)]


def _ordered_launches(order: Order) -> Iterable[Launch]:
    problem, device = order.problem, order.device
    if not order.to_tune:
        return selection.first_that_loads(problem, device, user_store().records(), list)[1]
    designs = {config.unordered: config for config in search.candidates(problem, device)}
    return (x for config in designs.values() for x in kernels.launches(problem, device, config))


def _fork(job: _Job) -> int:
    return os.fork() or _work(job)


def _work(job: _Job) -> NoReturn:
    """If it fails, the program builds the binary itself, and reports any error."""
    try:
        os.close(sys.stdin.fileno())  # so that the program can tell if the server has died
        signal.alarm(_LONGEST_BUILD_SECONDS)
        triton.knobs.cache.dir = job.cache
        compiler.build_ahead(job.launch, job.device)
    finally:
        os._exit(0)


def main() -> None:
    os.setpgid(0, 0)  # a group of just this process and its workers
    os.nice(_NICENESS)
    with suppress(OSError):  # if memory runs out, Linux ends these processes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()  # or the collector would write to torch's objects, and each worker would copy them
    locks.release(0)  # opens their file, while the temporary folder is still the usual one
    tempfile.tempdir = tempfile.mkdtemp(prefix="triton_gemm-")  # for what a killed ptxas leaves
    try:
        Server(socket.socket(fileno=sys.stdin.fileno())).run()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
        shutil.rmtree(tempfile.tempdir, ignore_errors=True)
