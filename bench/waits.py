"""Measures how long programs wait for the compiler under `tg.enable()`: the time added to torch's.

Each run is a new process. With `--cores`, programs run side by side, each on cores of its own.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import triton_gemm as tg
from bench import draws, programs, recording
from bench.racing import wall_seconds
from bench.targets import Target, as_table, exit_status
from triton_gemm.core.device import current_gpu
from triton_gemm.override import extension, registration, serving
from triton_gemm.report.results import Run

WARM_TARGET, _STALL_TARGET_MS = 0.7, 50

Step = Callable[[int], object]  # takes a number of tokens


class Program(NamedTuple):
    name: str
    build: Callable[[], Step]
    steps: int
    target: float  # seconds
    settled: int = 0  # after so many steps, no call is to wait


def _product() -> Step:
    x, weight = torch.randn(2, 2048, 2048, dtype=torch.bfloat16)
    return lambda _: x[:16] @ weight.T


def _training(*, with_adapters: bool) -> Step:
    model = programs.llama_with_adapters() if with_adapters else programs.llama()
    text = torch.randint(model.config.vocab_size, (1, 2048))

    def step(tokens: int) -> None:
        part = text[:, :tokens]
        with torch.autocast("cuda", torch.bfloat16, enabled=with_adapters):
            loss = model(part, labels=part, use_cache=False).loss
        loss.backward()

    return step


def _prompts() -> Step:
    model, text = programs.llama().eval(), torch.randint(128256, (1, 2048))
    options = {"do_sample": False, "pad_token_id": 0, "min_new_tokens": 4, "max_new_tokens": 4}
    return lambda tokens: model.generate(text[:, :tokens], **options)


def _attention() -> Step:
    def step(tokens: int) -> None:
        queries, keys, values = torch.randn(3, 32, tokens, 64, dtype=torch.bfloat16)
        (queries @ keys.mT).softmax(-1) @ values

    return step


PROGRAMS = [
    Program("A first product", _product, 1, 2.5),
    Program("A first Llama-1B training step", partial(_training, with_adapters=False), 1, 5),
    Program("30 prompts of varied length", _prompts, 30, 5, 3),
    Program("40 LoRA steps of varied length", partial(_training, with_adapters=True), 40, 8, 3),
    Program("500 requests to attention-shaped batches", _attention, 500, 6, 10),
]  # fmt: skip


def _use(folder: Path) -> None:
    """As if the machine were the program's own: the workers' locks are in the temporary folder."""
    names = "TRITON_CACHE_DIR", "TRITON_GEMM_STORE", "TMPDIR"
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(folder / name)
    tempfile.tempdir = None


def _run(number: int, cores: list[int], folder: Path, is_enabled: bool) -> tuple[float, float]:
    """The seconds in all, and the milliseconds of the longest late call."""
    os.sched_setaffinity(0, cores)
    _use(folder)
    torch.set_default_device("cuda")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new length for longer than we do
    program, draw, calls = PROGRAMS[number], random.Random(0), []
    step = program.build()

    def time_the_calls_of(owner: Any, name: str) -> None:
        function = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            calls.append(1000 * (time.perf_counter() - start))
            return result

        setattr(owner, name, timed)

    def whole() -> None:
        if is_enabled:
            time_the_calls_of(serving, "serve")  # only a call that reaches Python can wait
            time_the_calls_of(registration, "_hand_over_if_built")
            tg.enable()
        for done in range(program.steps):
            if done == program.settled:
                calls.clear()
            step(draws.log_uniform(draw, 16, 2048))

    seconds, stall = wall_seconds(whole), max(calls, default=0)
    print(f"{program.name}, {'ours' if is_enabled else 'torch'}: {seconds:.2f} s", flush=True)
    return seconds, stall


def _wait_for_the_extension(folder: Path) -> None:
    _use(folder)
    extension.Build().result()


def _in_new_processes(function: Callable[..., Any], jobs: list[tuple[Any, ...]]) -> list[Any]:
    """A fork has the imports, which torch's run needs too. This process has not started CUDA."""
    with ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        runs = [
            stack.enter_context(ProcessPoolExecutor(1, fork)).submit(function, *x) for x in jobs
        ]
        return [run.result() for run in runs]


def measure(cores_each: int, parent: Path) -> dict[str, float]:
    cores, numbers = sorted(os.sched_getaffinity(0)), range(len(PROGRAMS))
    folders, at_once = [parent / str(number) for number in numbers], len(cores) // cores_each

    def run_all(is_enabled: bool) -> Iterator[tuple[float, float]]:
        jobs = [
            (x, cores[x % at_once * cores_each :][:cores_each], folders[x], is_enabled)
            for x in numbers
        ]
        for first in numbers[::at_once]:
            yield from _in_new_processes(_run, jobs[first : first + at_once])

    _in_new_processes(
        _run, [(x, cores, folders[x], False) for x in numbers]
    )  # fills the file cache
    torchs, colds = list(run_all(False)), list(run_all(True))
    _in_new_processes(_wait_for_the_extension, [(folder,) for folder in folders])
    figures: dict[str, float] = {}
    for program, (theirs, _), (cold, stall), (warm, _) in zip(
        PROGRAMS, torchs, colds, run_all(True), strict=True
    ):
        found = {"torch s": theirs, "cold s": cold - theirs, "warm s": warm - theirs}
        found["stall ms"] = stall
        figures |= {f"{program.name}: {name}": round(x, 2) for name, x in found.items()}
    return figures


def targets(figures: dict[str, float]) -> Iterator[Target]:
    for name, _, _, most, settled in PROGRAMS:
        yield Target(f"{name}, seconds", "<=", most, figures.get(f"{name}: cold s"))
        yield Target("  with the cache kept", "<=", WARM_TARGET, figures.get(f"{name}: warm s"))
        if settled:
            stall = figures.get(f"{name}: stall ms")
            yield Target("  longest late call, ms", "<=", _STALL_TARGET_MS, stall)


def _new_run() -> Run | None:
    return recording.new_run(device) if (device := current_gpu()) else None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.waits", description=__doc__)
    every = len(os.sched_getaffinity(0))
    parser.add_argument(
        "--cores", type=int, choices=range(1, every + 1), default=every, metavar="N",
        help="hold each program to so many; default: all",
    )  # fmt: skip
    parser.add_argument("--out", type=Path, default=Path("bench-results/waits.json"))
    args = parser.parse_args()
    if (run := _in_new_processes(_new_run, [()])[0]) is None:
        parser.error("this needs a GPU")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or these imports would start CUDA
    from peft import LoraConfig  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run.figures |= {"cores": args.cores} | measure(args.cores, Path(folder))
    run.save(args.out)
    print(as_table(found_targets := list(targets(run.figures))))
    return exit_status(found_targets)


if __name__ == "__main__":
    sys.exit(main())
