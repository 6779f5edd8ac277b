"""Random operands laid out as a problem says, so that tuning never touches a user's tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from triton_gemm import scales
from triton_gemm.core import reference
from triton_gemm.core.device import Device
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import FLOATS, Problem
from triton_gemm.fusion import Fusion
from triton_gemm.runtime import Runner
from triton_gemm.tuning import timer

# The lines of each side that are held to float64. Up to a side of 16384, no tile is passed over.
_CHECKED_LINES = 1024
_CHECKED_ELEMENTS = 2**21
_SET_ALIGNMENT = 256  # elements; as torch's allocator gives
# Standard deviations that use most of a format's range, as quantisers do.
_SPREADS = {torch.int8: 32, torch.float8_e4m3fn: 64, torch.float8_e5m2: 64}

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a, b, out


class Workbench:
    def __init__(self, problem: Problem, device: Device, where: torch.device) -> None:
        self._problem = problem
        specs = problem.specs()
        self.sets = timer.input_sets(sum(x.span_bytes for x in specs), device)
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
        """Run once, and return the checked part of the result: spoilt if any of the whole is."""
        a, b, out, fusion = self._operands[0]
        run(a, b, reference.spoil(out), fusion)
        checked = self._pick(out, self._rows, self._cols)
        return reference.spoil(checked) if reference.is_spoilt(out) else checked

    def judge(self, results: Sequence[torch.Tensor]) -> list[reference.Verdict]:
        """Hold results of `try_out` to the error rule."""
        depth = torch.arange(self._problem.k, device=self._rows.device)
        a, b, _, fusion = self._operands[0]
        a, b = self._pick(a, self._rows, depth), self._pick(b, depth, self._cols)
        if fusion is not None:
            up = None if fusion.up is None else self._pick(fusion.up, depth, self._cols)
            added = fusion._replace(up=None).map(lambda x: self._pick(x, self._rows, self._cols))
            fusion = added._replace(up=up)
        if fusion is not None and fusion.scales:
            of_a, of_b = fusion.scales
            of_a = scales.for_each_line(of_a, self._problem.m, 0)[self._rows]
            of_b = scales.for_each_line(of_b, self._problem.n, 1)[:, self._cols]
            fusion = fusion._replace(scales=(of_a, of_b))
        if fusion is not None and fusion.offsets is not None and b.dim() == 3:
            fusion = fusion._replace(offsets=torch.searchsorted(self._rows, fusion.offsets.long()))
        return reference.judge(a, b, results, fusion=fusion, tf32=self._problem.precision == "tf32")

    def _pick(self, tensor: torch.Tensor, rows: torch.Tensor, cols: torch.Tensor) -> torch.Tensor:
        if self._problem.groups:  # every group is checked
            return tensor[..., rows[:, None], cols]
        picks = (*(index[:, None, None] for index in self._matrices), rows[:, None], cols)
        return tensor[picks]


def random_operands(
    specs: Sequence[TensorSpec], sets: int, where: torch.device, seed: int = 0
) -> list[Operands]:
    """`sets` separate copies of (a, b, out), normally distributed and the same for one seed.

    Zeros would hide wrong indexing, and draw less power than real data.
    """
    generator = torch.Generator(where).manual_seed(seed)  # the user's own stays as it is
    a, b, out = (_random(spec, sets, generator) for spec in specs)
    return list(zip(a, b, out, strict=True))


def random_fusions(
    specs: Fusion | None, operands: Sequence[Operands], seed: int = 0
) -> list[Fusion | None]:
    """One for each set of operands. It scales their b, to put the sums where activations bend."""
    if specs is None:
        return [None] * len(operands)
    a, sets = operands[0][0], len(operands)
    generator = torch.Generator(a.device).manual_seed(seed + 1)
    if specs.offsets:
        size = len(a) if operands[0][1].dim() == 3 else a.shape[1]
        return [Fusion(offsets=_random_offsets(specs.offsets, size, a.device, seed + 2))] * sets
    terms = [_random(x, sets, generator) if x else [None] * sets for x in specs.terms]
    if specs.scales:
        pairs = zip(
            *(_random_scales(x, operands[0][0], sets, generator) for x in specs.scales), strict=True
        )
        return [specs._replace(addend=x, scales=y) for x, y in zip(terms[0], pairs, strict=True)]
    kept = [_random(x, sets, generator) for x in specs.kept]
    for weights in (operands[0][1], terms[2][0]):
        if weights is not None:
            _all_sets(weights).mul_(a.shape[-1] ** -0.5)
    return [
        specs.with_terms(*(x[i] for x in terms))._replace(kept=tuple(x[i] for x in kept))
        for i in range(sets)
    ]


def _random_offsets(spec: TensorSpec, size: int, where: torch.device, seed: int) -> torch.Tensor:
    """Cuts at random places, so the largest group is several times the mean."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.randint(size + 1, spec.shape, generator=generator, device="cpu").sort()[0]
    ends[-1] = size
    offsets = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=where)
    return offsets.copy_(ends) if spec.strides[0] else ends[-1:].to(offsets).expand(spec.shape)


def _random_scales(
    spec: TensorSpec, a: torch.Tensor, sets: int, generator: torch.Generator
) -> Sequence[Any]:
    """They bring the results to about 1."""
    found = _random(spec, sets, generator)
    _all_sets(found[0]).div_(4).exp_().div_(_SPREADS.get(a.dtype, 1) * a.shape[-1] ** 0.25)
    return found


def _random(spec: TensorSpec, sets: int, generator: torch.Generator) -> Sequence[Any]:
    offset, where = 0 if spec.base_aligned else 1, generator.device
    pitch = math.ceil((offset + spec.span) / _SET_ALIGNMENT) * _SET_ALIGNMENT
    drawn = spec.dtype if spec.dtype in FLOATS else torch.float16
    memory = torch.randn(sets * pitch, dtype=drawn, device=where, generator=generator)
    if spec.dtype not in FLOATS:
        memory = memory.clamp_(-3.9, 3.9).mul_(_SPREADS.get(spec.dtype, 1)).to(spec.dtype)
    return memory.as_strided((sets, *spec.shape), (pitch, *spec.strides), offset).unbind()


def _all_sets(tensor: torch.Tensor) -> torch.Tensor:
    """The one storage that `_random` gave them."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _spread(size: int, count: int, where: torch.device) -> torch.Tensor:
    """At most `count` indices below `size`, evenly spaced, with the first and the last."""
    count = min(size, count)
    return torch.arange(count, device=where) * (size - 1) // max(count - 1, 1)
