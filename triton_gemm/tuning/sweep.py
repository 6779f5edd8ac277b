"""Runs searches in a child process, so that tuning survives a config that hangs or faults.

A fault poisons its process's CUDA context for good, and only ending the process stops a hang.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model
from triton_gemm.tuning.search import Announce, Outcome, Step, TuningError, search
from triton_gemm.tuning.workbench import NO_ROOM

_SLOW_STEP = 10  # starting, compiling and timing may take this many times `patience_s`
_MAX_LOST_CONFIGS = 5
_SEARCH = functools.partial(search, graphs=True)


class _WorkerLost(Exception):
    pass


@dataclass(eq=False)
class Sweep(contextlib.AbstractContextManager["Sweep"]):
    """A context manager; `tune` may be called for many problems. Tests replace `searcher`."""

    device: Device
    where: torch.device
    searcher: Callable[..., Outcome] = _SEARCH
    patience_s: float = 30.0  # for one config to load and run once
    _worker: tuple[BaseProcess, Connection] | None = field(default=None, init=False)

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def tune(self, problem: Problem, announce: Announce) -> Outcome:
        """Raises `TuningError` if this problem cannot be tuned; the sweep stays usable."""
        lost: dict[Config, str] = {}
        parallel = True
        _, best_us = next(cost_model.predictions(problem, self.device))
        patience_s = self.patience_s * (1 + best_us / 1e6)  # a huge product is slow, not stuck
        while True:
            step = Step("starting", 0, 1)
            announce(step)
            try:
                pipe = self._pipe()
                pipe.send((problem, self.device, self.where, set(lost), parallel))
                while isinstance(reply := self._receive(pipe, step, patience_s), Step):
                    announce(step := reply)
            except _WorkerLost as cause:
                self._stop()
                if step.config is not None and len(lost) < _MAX_LOST_CONFIGS:
                    lost[step.config] = str(cause)
                elif step.config is None and parallel:
                    parallel = False  # one compile at a time shows which one is to blame
                else:
                    raise TuningError(f"the search {cause} while {step.stage}") from None
                continue
            if isinstance(reply, TuningError):
                raise reply
            return reply._replace(rejected=lost | reply.rejected)

    def _receive(self, pipe: Connection, step: Step, patience_s: float) -> Any:
        limit_s = patience_s * (1 if step.config else _SLOW_STEP)
        try:
            if not pipe.poll(limit_s):
                raise _WorkerLost(f"hung for {limit_s:.0f} s")
            reply = pipe.recv()
        except (EOFError, OSError):
            raise _WorkerLost("crashed its process") from None
        if isinstance(reply, _WorkerLost):
            raise reply
        return reply

    def _pipe(self) -> Connection:
        if self._worker is None or not self._worker[0].is_alive():
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self.searcher), daemon=True)
            # Ctrl-C reaches the whole process group. The child inherits a mask that blocks it.
            resource_tracker.ensure_running()  # starting it would unblock the signal
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                process.start()
                self._worker = process, ours
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()
        return self._worker[1]

    def _stop(self) -> None:
        if self._worker is not None:
            process, pipe = self._worker
            process.kill()
            process.join()
            pipe.close()
            self._worker = None


def _serve(pipe: Connection, searcher: Callable[..., Outcome]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        problem, device, where, skip, parallel = pipe.recv()
        # The search times torch too, if that is set to the problem's precision.
        torch.backends.cuda.matmul.fp32_precision = (
            "tf32" if problem.precision == "tf32" else "ieee"
        )
        reply: object
        try:
            reply = searcher(
                problem, device, where, skip=skip, parallel=parallel, announce=pipe.send
            )
        except (TuningError, OSError) as error:
            reply = TuningError(str(error))
        except torch.OutOfMemoryError:
            reply = TuningError(NO_ROOM)
        except Exception as error:  # a CUDA fault surfaces as one of several kinds
            first_line = str(error).partition("\n")[0]
            reply = _WorkerLost(f"faulted ({first_line})")
        pipe.send(reply)
        with contextlib.suppress(RuntimeError):  # after a fault, the parent ends us anyway
            torch.cuda.empty_cache()  # another rank may be waiting for this GPU


def _end_with_parent() -> None:
    """Exit when the parent does. Otherwise a hung kernel could hold the GPU for ever."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
