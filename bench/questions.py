"""Repeats the experiments in docs/internals/cuda-ladder.md, and prints their tables in Markdown.

Needs a GPU, the CUDA toolkit and Nsight Compute. The kernels are in questions.cu.
"""

import argparse
import ctypes
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reference_cuda import library
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report import counters
from triton_gemm.report.counters import Metrics
from triton_gemm.tuning import timer

SOURCE = Path(__file__).with_suffix(".cu")

_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
_L2_SECTORS = "lts__t_sectors_srcunit_tex_op_read.sum"
_BLOCKS_BY_REGISTERS = "launch__occupancy_limit_registers"
_MIB = 2**20
_COPY_BLOCKS = 2048
_COPY_REQUESTS = _COPY_BLOCKS * 4 * 2 * 64  # warps, slots and repeats, as in the kernel
_SIDE = 4096


class Trial(NamedTuple):
    table: str
    labels: dict[str, object]
    call: Callable[[], None]
    columns: Callable[[Metrics], dict[str, object]]


def _launcher(function: Any, *arguments: Any) -> Callable[[], None]:
    """The arguments are ints, tensors and ctypes values; the stream follows them."""
    function.restype = ctypes.c_char_p

    def launch() -> None:
        values = [
            ctypes.c_void_p(x.data_ptr()) if isinstance(x, torch.Tensor) else x for x in arguments
        ]
        if error := function(*values, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
            raise RuntimeError(error.decode())

    return launch


def _copies(kernels: ctypes.CDLL) -> Iterator[Trial]:
    source = torch.arange(4 * _MIB, dtype=torch.float32, device="cuda")  # 16 MiB: it stays in L2
    lane = torch.arange(32)
    orders = {
        "in order": lane,
        "reversed": 31 - lane,
        "rotated by 1": (lane + 1) % 32,
        "XOR with lane / 8": lane ^ (lane // 8),
        "evens, then odds": lane % 16 * 2 + lane // 16,
        "middle two of each four swapped": lane // 4 * 4 + torch.tensor([0, 2, 1, 3]).repeat(8),
        "upper half evens, then odds": torch.where(
            lane < 16, lane, 16 + lane % 8 * 2 + lane // 8 % 2
        ),
    }

    def trials(table: str, labels: dict, size: int, *lanes: torch.Tensor) -> Iterator[Trial]:
        for method in ("load and store", "memcpy_async"):
            seen = torch.zeros(32, size // 4, device="cuda")
            run_mask = source.nbytes // (32 * size) - 1
            maps = torch.cat(lanes).to("cuda", torch.int32)
            asynchronous = method == "memcpy_async"
            call = _launcher(
                kernels.copy_runs, size, asynchronous, source, run_mask, maps, seen, _COPY_BLOCKS
            )
            call()
            right = torch.equal(seen, source.view(-1, size // 4)[lanes[0]])
            yield Trial(table, labels | {"method": method, "right": right}, call, _copy_columns)

    for name, order in orders.items():
        yield from trials("Permuted lanes", {"source": name, "target": "in order"}, 16, order, lane)
    for name in ("XOR with lane / 8", "upper half evens, then odds"):
        order = orders[name]
        yield from trials("Permuted lanes", {"source": "in order", "target": name}, 16, lane, order)
        yield from trials("Permuted lanes", {"source": name, "target": name}, 16, order, order)
    labels = {"source": "in order", "target": "a gap after every four"}
    yield from trials("Permuted lanes", labels, 16, lane, lane + lane // 4)
    for size, strides in ((4, (1, 2, 8, 32)), (16, (1, 2, 8))):
        for stride in strides:
            yield from trials(
                "Conflicts of copies",
                {"bytes": size, "target stride": stride},
                size,
                lane,
                lane * stride,
            )


def _copy_columns(found: Metrics) -> dict[str, object]:
    conflicts = found["store_bank_conflicts"] + found["copy_bank_conflicts"]
    return {
        "L1 sectors": found["load_sectors_per_request"],
        "L2 sectors": found[_L2_SECTORS] / _COPY_REQUESTS,
        "conflicts": conflicts / _COPY_REQUESTS,
        "wavefronts": found[_WAVEFRONTS] / _COPY_REQUESTS,
    }


def _sizes(kernels: ctypes.CDLL) -> Iterator[Trial]:
    source = torch.ones(64, dtype=torch.uint8, device="cuda")
    for size in (4, 16, 24, 32):
        seen = torch.zeros_like(source)
        call = _launcher(kernels.copy_sized, size, source, seen)
        call()
        labels: dict[str, object] = {"bytes asked": size, "bytes copied": int(seen.sum())}
        yield Trial("Sizes", labels, call, lambda found: {"cp.async": int(found["async_copies"])})


def _segments(kernels: ctypes.CDLL) -> Iterator[Trial]:
    source, unused = torch.randn(256 * _MIB, device="cuda"), torch.zeros(1, device="cuda")
    placements = {"adjacent": (False, 1), "apart": (True, 1), "scattered": (True, 0x9E3779B1)}
    for mib, size, placement in itertools.product((1024, 16), (8, 16), placements):
        apart, scatter = placements[placement]
        bits = (mib * _MIB // 128).bit_length() - 1
        arguments = (size, source, bits, apart, ctypes.c_uint(scatter), unused, 1024)
        yield Trial(
            "Far segments",
            {"buffer MiB": mib, "bytes a thread": size, "segments": placement},
            _launcher(kernels.read_segments, *arguments),
            lambda found: {"L1 sectors": found["load_sectors_per_request"]},
        )


def _paddings(kernels: ctypes.CDLL) -> Iterator[Trial]:
    a, b, c = torch.randn(3, _SIDE, _SIDE, device="cuda")
    scalars = ctypes.c_float(1), ctypes.c_float(0)
    pads = [(0, 0), (1, 0), (2, 0), (4, 0), (5, 0), (0, 4), (4, 4)]
    for share, depth, (a_pad, b_pad) in itertools.product(("thread", "warp"), (8, 16), pads):
        function = kernels[f"sgemm_{share}_{depth}_{a_pad}_{b_pad}"]
        call = _launcher(function, a, b, c, _SIDE, _SIDE, _SIDE, *scalars)
        c.fill_(torch.nan)
        call()
        (verdict,) = reference.judge(Call((a[:256], b)), [c[:256]])
        labels = {
            "tiles": share,
            "K": depth,
            "a pad": a_pad,
            "b pad": b_pad,
            "right": verdict.right,
        }
        yield Trial("Padding", labels, call, _padding_columns)


def _padding_columns(found: Metrics) -> dict[str, object]:
    """Counts are for one warp and one k."""
    warp_steps = (_SIDE // 128) ** 2 * 8 * _SIDE
    return {
        "store conflicts": found["store_bank_conflicts"] / warp_steps,
        "load conflicts": found["load_bank_conflicts"] / warp_steps,
        "shared loads": found["shared_loads"] / warp_steps,
        "registers": int(found["registers"]),
        "blocks": int(found[_BLOCKS_BY_REGISTERS]),
        "occupancy %": round(found["occupancy_percent"]),
    }


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def _report(trials: list[Trial], device: Device) -> None:
    extra = [_WAVEFRONTS, _L2_SECTORS, _BLOCKS_BY_REGISTERS]
    found = counters.profile(["-m", "bench.questions", "--profiled"], extra)
    benchmark = functools.partial(
        timer.benchmark, sets=1, rounds=7, sample_ms=4, warm_ms=200, graphs=True
    )
    for table, group in itertools.groupby(zip(trials, found, strict=True), lambda x: x[0].table):
        members = list(group)
        times = benchmark([lambda _, t=trial: t.call() for trial, _ in members], device)
        rows = [
            trial.labels | trial.columns(metrics) | {"us": round(statistics.median(samples))}
            for (trial, metrics), samples in zip(members, times, strict=True)
        ]
        print(f"\n### {table}\n\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
        print(*(f"| {' | '.join(map(_cell, row.values()))} |" for row in rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.questions", description=__doc__)
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    device = current_gpu()
    if device is None:
        parser.error("this needs an NVIDIA GPU of sm_80 or later")
    try:
        kernels = ctypes.CDLL(str(library.build(SOURCE, device.capability)))
        trials = [*_copies(kernels), *_sizes(kernels), *_paddings(kernels), *_segments(kernels)]
        if args.profiled:
            counters.run_for_profiler(trial.call for trial in trials)
        else:
            print(f"{device.name}, torch {torch.__version__}")
            _report(trials, device)
    except RuntimeError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
