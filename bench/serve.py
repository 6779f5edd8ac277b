"""Serves random products from several threads under `tg.enable()`, and watches memory.

Each thread has its own stream, and changes shape, dtype and mode from call to call. Every
result is checked. There are more distinct calls than any cache holds, so a cache without a limit
would show as growth.
"""

import argparse
import contextlib
import faulthandler
import os
import random
import re
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

import triton_gemm as tg
from bench import draws, random_problems, untuned
from triton_gemm import modes
from triton_gemm.core import reference
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.core.lowering import lower
from triton_gemm.tuning import baselines
from triton_gemm.tuning.workbench import random_calls
from triton_gemm.workloads.case import Case

LAPS = 9  # memory is read between them, when no product is in flight
_THREADS = 4
# A thread enqueues this many kinds of call before it waits. The first of a kind makes a plan,
# the second finds it, and the third takes the fast start.
_KINDS, _REPEATS = 2, 3
_EVERY = 9  # of the mixed products, one in this many is served
RANDOM_KINDS = 3 * len(random_problems.PRODUCTS)  # for gradients, and for the other products
_EACH_KIND = 200
_LONGEST_RANDOM_SIDE = 400  # their checks must fit in the blocks that the layers' warm-up leaves
ROWS = range(1, 2048, 7)
_LONGEST_SIDE = 2048
_MOST_ELEMENTS = 2**24
_HANG_SECONDS = 60
_MOST_GROWTH = 0.02
_CONTEXTS: dict[str, Callable[[], Any]] = {
    "plain": contextlib.nullcontext,
    "out=": contextlib.nullcontext,
    "torch": contextlib.nullcontext,  # torch's own operator, which we may take
    "autocast": lambda: torch.autocast("cuda", torch.bfloat16),
    "inference": torch.inference_mode,
    "invariant": tg.batch_invariant,  # process-wide, so it affects other threads too
}
MODES = [*_CONTEXTS, "torch", "torch"]


class Request(NamedTuple):
    case: Case
    mode: str
    call: Call

    @classmethod
    def of(cls, case: Case, mode: str, where: torch.device, seed: int) -> "Request":
        """Each request has its own values, so reading an earlier call's tensors is an error."""
        (call,) = random_calls(case.call(), 1, where, seed)
        reference.spoil(call.out)
        if (mode == "autocast" and case.dtype != "bf16") or (mode == "out=" and not case.is_plain):
            mode = "plain"
        if mode == "torch" and (case.dtype == "tf32" or not _is_an_operator(call)):
            mode = "plain"
        return cls(case, mode, call)

    def submit(self) -> torch.Tensor:
        case, mode, call = self
        (a, b), out, named = call.tensors[:2], call.out, call.named
        with _CONTEXTS[mode]():
            if mode == "torch":
                return baselines.one_operator(call)(*call[:3])  # type: ignore[misc]
            if call.op == SCALED:
                return tg.scaled_mm(*call.tensors[:4], bias=named.get("addend"))
            if call.op == GROUPED:
                return tg.grouped_mm(*call.tensors)
            a = a.float() if mode == "autocast" else a
            options: dict[str, Any] = {"precision": case.precision} if case.dtype == "tf32" else {}
            if case.is_plain:
                options |= {"out_dtype": call.out_dtype, "out": out if mode == "out=" else None}
                return tg.matmul(a, b, **options)
            options["activation"], bias = call.epilogue.activation_name, named.get("addend")
            if "up" not in named:
                return tg.linear(a, b.T, bias, residual=named.get("residual"), **options)
            return tg.gated_linear(a, b.T, named["up"].T, bias, named.get("up_addend"), **options)

    def is_answered_by(self, result: torch.Tensor) -> bool:
        """Also spoils the result, so a later call that reuses its memory must write to pass."""
        tf32 = self.case.dtype == "tf32"
        with torch.inference_mode(), modes.bypassing_the_override():
            (verdict,) = reference.judge(self.call, [result], tf32=tf32)
            reference.spoil(result)
        return verdict.right


def _is_an_operator(call: Call) -> bool:
    """With no epilogue and no scales, since torch's own kernels round those more often."""
    is_exact = not (call.epilogue.tensors or call.epilogue.activation_name or call.op == SCALED)
    return is_exact and baselines.one_operator(call) is not None


@dataclass
class Log:
    checked: list[int] = field(default_factory=lambda: [0] * _THREADS)
    faults: list[str] = field(default_factory=list)
    memory: dict[str, list[float]] = field(default_factory=dict)  # MiB, after each lap

    def growing(self) -> list[str]:
        """The kinds of memory that had not levelled off by the last third of the laps."""
        settled = 2 * LAPS // 3
        return [
            name
            for name, used in self.memory.items()
            if max(used) > (1 + _MOST_GROWTH) * max(used[:settled])
        ]


def cases(rows: Sequence[int]) -> list[Case]:
    """Layers whose number of rows varies, as a server's do."""
    layers = [
        replace(case, n=_shortened(case.n), k=_shortened(case.k), batch=min(case.batch, 8))
        for case in list(draws.mixed_cases(seed=0))[::_EVERY]
    ]
    # Where M is contiguous, keeping its remainder keeps its alignment, and so the binaries few.
    served = (
        replace(layer, m=m if layer.layout[0] == "n" else 16 * (m // 16 + 1) + layer.m % 16)
        for layer, m in product(layers, rows)
    )
    return [case for case in served if case.batch * case.m * case.n <= _MOST_ELEMENTS]


def largest(served: Sequence[Case]) -> list[Case]:
    """Each layer with its most rows."""
    by_rows = sorted(served, key=lambda case: case.m)
    return list({replace(case, m=1): case for case in by_rows}.values())


def serve(served: Sequence[Case], seconds: float, device: Device, kinds: int = 0) -> Log:
    """Between the layers, it runs so many kinds of `random_problems`."""
    served = [case for case in served if not case.unsupported_on(device)]
    untuned.compile_choices(
        (
            lower(case.call()._replace(mode=mode))
            for case, mode in product(served, (0, modes.INVARIANT))
        ),
        device,
    )
    log = Log()
    # The threads last, as a server's do. torch gives each new pair of a thread and a stream a
    # workspace for the reference's products, which would show as growth.
    between_laps = threading.Barrier(_THREADS + 1, timeout=seconds / LAPS + _HANG_SECONDS)

    def client(number: int) -> None:
        draw, stream = random.Random(number), torch.cuda.Stream()
        with contextlib.suppress(threading.BrokenBarrierError), torch.cuda.stream(stream):
            # torch keeps the blocks of a stream's largest burst so far, and random bursts go on
            # setting records. So the largest come first, as in a server's warm-up.
            for case in largest(served):
                log.checked[number] += _burst(draw, [case], log.faults)
            if kinds:
                _give_autograd_its_workspaces()
            for _ in range(LAPS):
                between_laps.wait()
                end = time.monotonic() + seconds / LAPS
                while time.monotonic() < end and (checked := _burst(draw, served, log.faults)):
                    log.checked[number] += checked + _random_problem(draw, kinds, log.faults)
                between_laps.wait()

    with tg.enable(), _without_16_bit_sums():
        for number in range(_THREADS):
            threading.Thread(target=client, args=(number,), daemon=True).start()
        try:
            for _ in range(LAPS):
                between_laps.wait()
                between_laps.wait()
                for name, used in _memory().items():
                    log.memory.setdefault(name, []).append(used / 2**20)
        except threading.BrokenBarrierError:
            faulthandler.dump_traceback()
            log.faults.append(f"a thread was still busy {_HANG_SECONDS} s after its lap")
    return log


@contextlib.contextmanager
def _without_16_bit_sums() -> Iterator[None]:
    """By default cuBLAS may add its splits of K in 16 bits, which breaks the error rule."""
    settings = torch.backends.cuda.matmul
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    before = {name: getattr(settings, name) for name in names}
    for name in names:
        setattr(settings, name, False)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def _give_autograd_its_workspaces() -> None:
    """cuBLAS takes one for each stream of autograd's thread. We never take complex128."""
    x = torch.ones(2, 2, 2, dtype=torch.complex128, device="cuda", requires_grad=True)
    (x @ x).real.sum().backward()


def _random_problem(draw: random.Random, kinds: int, faults: list[str]) -> int:
    """Returns how many results it checked."""
    if not kinds:
        return 0
    kind, number = draw.randrange(kinds), draw.randrange(_EACH_KIND)
    try:
        where = torch.cuda.current_stream().device
        right, what = random_problems.check(0, kind, number, where, _LONGEST_RANDOM_SIDE)
        faults += [] if right else [f"{what} was wrong"]
    except Exception as error:
        faults.append(f"{error!r} in problem {number} of kind {kind}")
    return 1


def _burst(draw: random.Random, served: Sequence[Case], faults: list[str]) -> int:
    """Run one burst of calls. Returns how many results it checked, or 0 after an error."""
    kinds = [(case, draw.choice(MODES)) for case in draw.choices(served, k=_KINDS)]
    try:
        where = torch.cuda.current_stream().device
        burst = [Request.of(*kind, where, seed=draw.getrandbits(32)) for kind in kinds * _REPEATS]
        for asked, result in [(each, each.submit()) for each in burst]:
            if not asked.is_answered_by(result):
                faults.append(f"{asked.case} was wrong in the mode {asked.mode}")
    except Exception as error:
        faults.append(f"{error!r} among {', '.join(f'{x} {y}' for x, y in kinds)}")
        return 0
    return len(burst)


def _memory() -> dict[str, int]:
    """Memory use in bytes. The driver's count, if available, includes kernels and graphs."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {
        "host": pages * resource.getpagesize(),
        "GPU, in tensors": torch.cuda.memory_allocated(),
        "GPU, in torch's allocator": torch.cuda.memory_reserved(),
    }
    with contextlib.suppress(OSError):
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,nounits"]
        listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        if ours := re.search(rf"^{os.getpid()}, (\d+)$", listed, re.MULTILINE):
            used["GPU, by the driver's count"] = int(ours[1]) * 2**20
    return used


def _shortened(side: int) -> int:
    return side if side <= _LONGEST_SIDE else _LONGEST_SIDE + side % 512


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.serve", description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    with untuned.empty_store():
        log = serve(cases(ROWS), args.seconds, device, RANDOM_KINDS)
    print(tg.summary())
    print(f"Checked {sum(log.checked)} results, by thread {log.checked}.")
    for name, used in log.memory.items():
        print(f"MiB after each lap, {name}:", *(f"{each:.0f}" for each in used))
    faults = log.faults + [f"memory was still growing: {name}" for name in log.growing()]
    print(*faults or ["No faults."], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
