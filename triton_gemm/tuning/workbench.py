"""Random operands laid out as a problem says, so that tuning never touches a user's tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from triton_gemm import reference
from triton_gemm.device import Device
from triton_gemm.fusion import Fusion
from triton_gemm.problem import Problem, TensorSpec
from triton_gemm.runtime import Runner
from triton_gemm.tuning import timer

# The lines of each side that are held to float64. Up to a side of 16384, no tile is passed over.
_CHECKED_LINES = 1024
_CHECKED_ELEMENTS = 2**21
_SET_ALIGNMENT = 256  # elements; as torch's allocator gives

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a, b, out


class Workbench:
    def __init__(self, problem: Problem, device: Device, where: torch.device) -> None:
        self._problem = problem
        specs = problem.specs()
        self.sets = timer.input_sets(sum(x.span * x.dtype.itemsize for x in specs), device)
        operands = random_operands(specs, self.sets, where)
        fusions = random_fusions(problem.fusion(), operands)
        self._operands = [(*each, fusion) for each, fusion in zip(operands, fusions, strict=True)]
        self._in_turn = itertools.cycle(self._operands)

        self._rows = _spread(problem.m, _CHECKED_LINES, where)
        self._cols = _spread(problem.n, _CHECKED_LINES, where)
        matrices = _CHECKED_ELEMENTS // (len(self._rows) * len(self._cols))
        picked = _spread(problem.matrices, matrices, where)
        self._matrices = torch.unravel_index(picked, problem.batch) if problem.batch else ()

    def call(self, run: Runner) -> timer.Call:
        """All contenders count turns together, or each would find the last one's sets in L2."""
        return lambda _: run(*next(self._in_turn))

    def try_out(self, run: Runner) -> torch.Tensor:
        """Run once, and return the checked part of the result: all NaN if any of the whole is."""
        a, b, out, fusion = self._operands[0]
        run(a, b, out.fill_(math.nan), fusion)
        checked = self._pick(out, self._rows, self._cols)
        return checked.fill_(math.nan) if out.amax().isnan().item() else checked

    def judge(self, results: Sequence[torch.Tensor]) -> list[reference.Verdict]:
        """Hold results of `try_out` to the error rule."""
        depth = torch.arange(self._problem.k, device=self._rows.device)
        a, b, _, fusion = self._operands[0]
        a, b = self._pick(a, self._rows, depth), self._pick(b, depth, self._cols)
        if fusion is not None:
            up = None if fusion.up is None else self._pick(fusion.up, depth, self._cols)
            added = fusion._replace(up=None).map(lambda x: self._pick(x, self._rows, self._cols))
            fusion = added._replace(up=up)
        return reference.judge(a, b, results, fusion=fusion, tf32=self._problem.precision == "tf32")

    def _pick(self, tensor: torch.Tensor, rows: torch.Tensor, cols: torch.Tensor) -> torch.Tensor:
        picks = (*(index[:, None, None] for index in self._matrices), rows[:, None], cols)
        return tensor[picks]


def random_operands(specs: Sequence[TensorSpec], sets: int, where: torch.device) -> list[Operands]:
    """`sets` separate copies of (a, b, out), normally distributed and the same on every run.

    Zeros would hide wrong indexing, and draw less power than real data.
    """
    generator = torch.Generator(where).manual_seed(0)  # the user's own stays as it is
    a, b, out = (_random(spec, sets, generator) for spec in specs)
    return list(zip(a, b, out, strict=True))


def random_fusions(specs: Fusion | None, operands: Sequence[Operands]) -> list[Fusion | None]:
    """One for each set of operands. It scales their b, to put the sums where activations bend."""
    if specs is None:
        return [None] * len(operands)
    a, sets = operands[0][0], len(operands)
    generator = torch.Generator(a.device).manual_seed(1)
    terms = [_random(x, sets, generator) if x else [None] * sets for x in specs.terms]
    kept = [_random(x, sets, generator) for x in specs.kept]
    for weights in (operands[0][1], terms[2][0]):
        if weights is not None:  # all sets share one storage
            weights.new_empty(0).set_(weights.untyped_storage()).mul_(a.shape[-1] ** -0.5)
    return [
        specs.with_terms(*(x[i] for x in terms))._replace(kept=tuple(x[i] for x in kept))
        for i in range(sets)
    ]


def _random(spec: TensorSpec, sets: int, generator: torch.Generator) -> Sequence[Any]:
    offset, where = 0 if spec.base_aligned else 1, generator.device
    pitch = math.ceil((offset + spec.span) / _SET_ALIGNMENT) * _SET_ALIGNMENT
    memory = torch.randn(sets * pitch, dtype=spec.dtype, device=where, generator=generator)
    return memory.as_strided((sets, *spec.shape), (pitch, *spec.strides), offset).unbind()


def _spread(size: int, count: int, where: torch.device) -> torch.Tensor:
    """At most `count` indices below `size`, evenly spaced, with the first and the last."""
    count = min(size, count)
    return torch.arange(count, device=where) * (size - 1) // max(count - 1, 1)
