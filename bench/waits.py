"""Measures how long programs wait for the compiler under `tg.enable()`: the time added to torch's.

Each run is a new process. The extension of torch is built once, and timed apart.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import triton_gemm as tg
from bench import draws, programs, recording
from bench.models import wall_seconds
from bench.targets import Target, as_table
from triton_gemm.core.device import current_gpu
from triton_gemm.override import native, serving
from triton_gemm.report.results import Run

EXTENSION = "seconds to build the extension"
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


def _run(number: int, cores: list[int], folder: Path | None) -> tuple[float, float]:
    """The seconds in all, and the milliseconds of the longest late call. No folder means torch."""
    os.sched_setaffinity(0, cores)
    torch.set_default_device("cuda")
    program, draw, calls, serve = PROGRAMS[number], random.Random(0), [], serving.serve
    step = program.build()

    def timed_serve(product: Any) -> Any:
        start = time.perf_counter()
        result = serve(product)
        calls.append(1000 * (time.perf_counter() - start))
        return result

    def whole() -> None:
        if folder:
            os.environ.update(TRITON_CACHE_DIR=str(folder), TRITON_GEMM_STORE=str(folder / "store"))
            serving.serve = timed_serve
            tg.enable()
        for done in range(program.steps):
            if done == program.settled:
                calls.clear()
            step(draws.log_uniform(draw, 16, 2048))

    return wall_seconds(whole), max(calls, default=0)


def _build_the_extension(folder: Path) -> float:
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    start = time.perf_counter()
    native.binary_path()
    return time.perf_counter() - start


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A fork has the imports, which torch's run needs too. This process has not started CUDA."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def measure(number: int, cores: list[int], with_the_extension: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as parent:
        folder = shutil.copytree(with_the_extension, Path(parent, "cache"))
        (cold, stall), (warm, _), (theirs, _) = (
            _in_a_new_process(_run, number, cores, each) for each in (folder, folder, None)
        )
    return {"torch s": theirs, "cold s": cold - theirs, "warm s": warm - theirs, "stall ms": stall}


def targets(figures: dict[str, float]) -> Iterator[Target]:
    """From an empty cache, a program also waits for the extension."""
    for name, _, _, most, settled in PROGRAMS:
        cold = figures.get(f"{name}: cold s")
        yield Target(f"{name}, seconds", "<=", most, cold and cold + figures[EXTENSION])
        yield Target("  with the cache kept", "<=", WARM_TARGET, figures.get(f"{name}: warm s"))
        if settled:
            stall = figures.get(f"{name}: stall ms")
            yield Target("  longest late call, ms", "<=", _STALL_TARGET_MS, stall)


def _new_run() -> Run | None:
    return recording.new_run(device) if (device := current_gpu()) else None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.waits", description=__doc__)
    parser.add_argument("--cores", type=int, help="hold each program to so many; default: all")
    parser.add_argument("--out", type=Path, default=Path("bench-results/waits.json"))
    args = parser.parse_args()
    if (run := _in_a_new_process(_new_run)) is None:
        parser.error("this needs a GPU")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or these imports would start CUDA
    from peft import LoraConfig  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    cores = sorted(os.sched_getaffinity(0))[: args.cores]
    with tempfile.TemporaryDirectory() as folder:
        seconds = _in_a_new_process(_build_the_extension, Path(folder))
        run.figures |= {"cores": len(cores), EXTENSION: round(seconds, 2)}
        for number, program in enumerate(PROGRAMS):
            print(program.name, found := measure(number, cores, Path(folder)), flush=True)
            run.figures |= {f"{program.name}: {name}": round(x, 2) for name, x in found.items()}
            run.save(args.out)
    print(as_table(found_targets := list(targets(run.figures))))
    return int(any(target.status == "MISSED" for target in found_targets))


if __name__ == "__main__":
    sys.exit(main())
