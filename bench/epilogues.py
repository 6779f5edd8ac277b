"""Five users' epilogues on the shapes of the suite `fused`, in bf16 and untuned."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton_gemm as tg
from bench import recording, untuned
from bench.racing import Figures
from bench.targets import Target, none_wrong
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.dispatch import planning
from triton_gemm.epilogues import builtin
from triton_gemm.fused.products import as_results
from triton_gemm.ops import library
from triton_gemm.report.contenders import FUSED_SUITE
from triton_gemm.tuning import timer
from triton_gemm.workloads import shapes

TARGETS = {"built-in": 1 / 1.03, "eager": 1.3, "Inductor": 1.1}  # each one's time over ours
_PACE = timer.Pace(rounds=7, sample_ms=3, warm_ms=60)
_TOLERANCE = 2.0**-7  # in norm, against the function in float64


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    scale: Tensor
    residual: Tensor
    keep: Tensor

    @classmethod
    def random(cls, m: int, n: int, k: int) -> "Operands":
        sizes = (m, k), (n, k), (n,), (n,), (m, n)
        x, weight, *others = (torch.randn(each, device="cuda").bfloat16() for each in sizes)
        return cls(x, weight * k**-0.5, *others, others[-1] > 0)  # type: ignore[call-arg]

    def layer(self, bias: Any, residual: Any = None, activation: str | None = None) -> Call:
        return Call.fused(self.x, self.weight.T, bias, residual, activation=activation)


class Example(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[Operands], tuple[Any, ...]]
    built_in: Callable[[Operands], Call]  # the one that moves the most nearly equal bytes

    def operands(self, t: Operands) -> tuple[Any, ...]:
        return t.x, t.weight.T, *self.arguments(t)


def _saving(t: Operands) -> Call:
    call = t.layer(t.bias, activation="silu")
    return call._replace(epilogue=builtin.saving(call.epilogue))


EXAMPLES = {
    "soft cap": Example(
        lambda product, bias, cap: cap * torch.tanh((product + bias) / cap),
        lambda t: (t.bias, 30.0),
        lambda t: t.layer(t.bias, activation="gelu"),
    ),
    "scale and shift": Example(
        lambda product, scale, shift: product * scale + shift,
        lambda t: (t.scale, t.bias),
        lambda t: t.layer(t.bias),
    ),
    "squared ReLU": Example(
        lambda product, bias: torch.relu(product + bias) ** 2,
        lambda t: (t.bias,),
        lambda t: t.layer(t.bias, activation="relu"),
    ),
    "mask": Example(
        lambda product, keep: torch.where(keep, product, 0),
        lambda t: (t.keep,),
        lambda t: t.layer(None, t.residual),
    ),
    "two outputs": Example(
        lambda product, bias: (torch.nn.functional.silu(product + bias), product + bias),
        lambda t: (t.bias,),
        _saving,
    ),
}
SIZES = [(case.m, case.n, case.k) for case in shapes.suite(FUSED_SUITE)]


def name_of(example: str, sizes: tuple[int, int, int]) -> str:
    return f"{example}, {'x'.join(map(str, sizes))}"


def measure(example: Example, sizes: tuple[int, int, int], device: Device) -> Figures:
    m, n, k = sizes
    sets = [
        Operands.random(*sizes)
        for _ in range(timer.input_sets(2 * (m * k + n * k + m * n), device))
    ]

    def eager(a: Tensor, b: Tensor, *others: Any) -> Any:
        return example.function(a @ b, *others)

    torch.compiler.reset()
    fused, operands = tg.fuse(example.function), [example.operands(t) for t in sets]
    a, b, *others = operands[0]
    pairs = zip(
        as_results(fused(a, b, *others))[0],
        as_results(eager(a.double(), b.double(), *others))[0],
        strict=True,
    )
    error = max(((ours - exact).norm() / exact.norm()).item() for ours, exact in pairs)
    built_in, compiled = [example.built_in(t) for t in sets], torch.compile(eager, dynamic=False)
    calls: list[timer.Call] = [
        lambda i: fused(*operands[i % len(sets)]),
        lambda i: library.compute(built_in[i % len(sets)]),
        lambda i: eager(*operands[i % len(sets)]),
        lambda i: compiled(*operands[i % len(sets)]),
    ]
    samples = timer.benchmark(calls, device, sets=len(sets), graphs=True, **_PACE._asdict())
    ours, *rivals = map(statistics.median, samples)
    ratios = {name: x / ours for name, x in zip(TARGETS, rivals, strict=True)}
    return {"ours us": ours, "error": error, **ratios}


def ratios(figures: Figures, rival: str, examples: list[str]) -> list[float] | None:
    """None unless every shape ran, and was right."""
    names = [name_of(example, sizes) for example in examples for sizes in SIZES]
    is_whole = all(figures.get(f"{name}: error", 1) < _TOLERANCE for name in names)
    return [figures[f"{name}: {rival}"] for name in names] if is_whole else None


def targets(figures: Figures) -> Iterator[Target]:
    for rival, least in TARGETS.items():
        found = ratios(figures, rival, list(EXAMPLES))
        mean = statistics.geometric_mean(found) if found else None
        yield Target(f"against {rival}: mean", ">=", least, mean)
    errors = [x for name, x in figures.items() if name.endswith(": error")]
    yield none_wrong(not x < _TOLERANCE for x in errors)


def _compile(device: Device) -> None:
    calls = []
    for t in (Operands.random(*sizes) for sizes in SIZES):
        for example in EXAMPLES.values():
            calls += [tg.fuse(example.function).examine(*example.operands(t)), example.built_in(t)]
    found = [planning.examine(call) for call in calls]
    untuned.compile_choices([x.problem for x in found if not isinstance(x, str)], device)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.epilogues", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-results/epilogues.json"))
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    every = {
        name_of(name, sizes): partial(measure, example, sizes, device)
        for sizes in SIZES
        for name, example in EXAMPLES.items()
    }
    _compile(device)
    return recording.measure_all(every, targets, device, args.out)


if __name__ == "__main__":
    sys.exit(main())
