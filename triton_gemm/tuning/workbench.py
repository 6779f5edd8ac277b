"""Random operands laid out as a problem says, so that tuning never touches a user's tensors."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_gemm import modes
from triton_gemm.core import reference
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.core.device import Device
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import FLOATS, Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.formats.packed import CODE_DTYPES, PackedShape
from triton_gemm.runtime import Runner
from triton_gemm.tuning import baselines, timer

# How many rows and columns are checked against float64. Up to a side of 16384, every tile has some.
_CHECKED_LINES = 1024
_CHECKED_ELEMENTS = 2**21
_SET_ALIGNMENT = 256  # elements; as torch's allocator gives
# Standard deviations that use most of a format's range, as quantisers do.
_SPREADS = {torch.uint8: 2, torch.int8: 32, torch.float8_e4m3fn: 64, torch.float8_e5m2: 64}

TOO_LARGE = "it does not fit the GPU"  # how each such message starts
NO_ROOM = f"{TOO_LARGE}'s free memory"


def why_too_large(problem: Problem, memory_bytes: float) -> str | None:
    """Sizes far past the GPU's memory would raise other errors than running out of it."""
    needed = sum(spec.span_bytes for spec in problem.specs())
    cause = f"{TOO_LARGE}: its tensors take {needed / 2**30:,.0f} GiB"
    return cause if needed > memory_bytes else None


class Workbench:
    def __init__(
        self,
        problem: Problem,
        device: Device,
        where: torch.device,
        most_sets: int = timer.MAX_INPUT_SETS,
    ) -> None:
        self.problem, self.device, self.where = problem, device, where
        call = problem.call()
        set_bytes = sum(x.span_bytes for x in (*call.tensors[:2], call.out))
        self.sets = min(timer.input_sets(set_bytes, device), most_sets)
        self._calls = random_calls(call, self.sets, where)
        self._in_turn = itertools.cycle([call[:3] for call in self._calls])
        self.names = self._calls[0].names + problem.epilogue.scalars  # for `runtime.prepare`

        self._rows = _spread(problem.m, _CHECKED_LINES, where)
        self._cols = _spread(problem.n, _CHECKED_LINES, where)
        matrices = _CHECKED_ELEMENTS // (len(self._rows) * len(self._cols))
        picked = _spread(problem.matrices, matrices, where)
        self._matrices = torch.unravel_index(picked, problem.batch) if problem.batch else ()

    def call(self, run: Callable[..., Any]) -> timer.Call:
        """All configs share one cycle of input sets, so none finds another's inputs still in L2."""
        return lambda _: run(*next(self._in_turn))

    def torchs_call(self) -> timer.Call | None:
        """None if torch needs several operators for the problem, or is set to another precision.

        That setting is the whole process's, so changing it would change other threads' results.
        """
        precision = self.problem.precision
        if precision and (precision == "tf32") != (modes.default_precision() == "tf32"):
            return None
        try:
            if run := baselines.one_operator(self._calls[0]):
                run(*self._calls[0][:3])
        except RuntimeError:  # it refuses the layout, or has no room
            return None
        return self.call(run) if run else None

    def try_out(self, run: Runner) -> torch.Tensor:
        """Run once and return the sampled part, marked as spoilt if any of the output is."""
        tensors, out, scalars = self._calls[0][:3]
        run(tensors, reference.spoil(out), scalars)
        checked = self._pick(out, self._rows, self._cols)
        return reference.spoil(checked) if reference.is_spoilt(out) else checked

    def judge(self, results: Sequence[torch.Tensor]) -> list[reference.Verdict]:
        """Check results of `try_out` against the error rule."""
        problem, call, rows, cols = self.problem, self._calls[0], self._rows, self._cols
        depth, call = torch.arange(problem.k, device=rows.device), call.dequantized().as_matmul()
        call = call.map(lambda x: self._pick(x, rows, depth), ("a",))
        call = call.map(lambda x: self._pick(x, depth, cols), call.b_like)
        call = call.map(lambda x: self._pick(x, rows, cols), call.epilogue.inputs)
        of_a, of_b = problem.a.format, problem.b.format
        call = call.map(lambda x: of_a.scales_by_row(x, problem.m)[rows], ("scale_a",))
        call = call.map(lambda x: of_b.scales_by_row(x.T, problem.n)[cols].T, ("scale_b",))
        if problem.groups and problem.groups.side == "m":
            call = call.map(lambda x: torch.searchsorted(rows, x.long()), ("offs",))
        formats = of_a._replace(scale_rows=1), of_b._replace(scale_rows=1)
        return reference.judge(call, results, formats=formats, tf32=problem.precision == "tf32")

    def _pick(self, tensor: torch.Tensor, rows: torch.Tensor, cols: torch.Tensor) -> torch.Tensor:
        if self.problem.groups:  # every group is checked
            return tensor[..., rows[:, None], cols]
        picks = (*(index[:, None, None] for index in self._matrices), rows[:, None], cols)
        return tensor[picks]


def random_calls(specs: Call, sets: int, where: torch.device, seed: int = 0) -> list[Call]:
    """`sets` copies of a call of `TensorSpec`s, normally distributed and the same for one seed.

    Zeros would hide wrong indexing, and draw less power than real data.
    """
    a, b = specs.tensors[:2]
    generator = torch.Generator(where).manual_seed(seed)  # torch's global one is left alone
    drawn = {"a": _random(a, sets, generator), "b": _random(b, sets, generator)}
    if specs.aliased:
        drawn["b"] = [x.mT for x in drawn["a"]]
    outs = _random(specs.out, sets, generator)
    generator = torch.Generator(where).manual_seed(seed + 1)
    for name, spec in list(specs.named.items())[2:]:
        if specs.op == GROUPED:
            size = a.shape[0] if len(b.shape) == 3 else a.shape[1]
            drawn[name] = [_random_offsets(spec, size, where, seed + 2)] * sets
        else:
            drawn[name] = _random(spec, sets, generator)
        if name.startswith("scale_"):  # scales that bring the results to about 1
            spread = _SPREADS.get(a.dtype, 1) * a.shape[-1] ** 0.25
            _all_sets(drawn[name][0]).div_(4).exp_().div_(spread)
    if specs.packed:
        for name in specs.b_like:
            drawn[name] = _random_blocks(specs.packed, sets, generator)
    elif specs.op != SCALED and specs.epilogue is not PLAIN:  # keep the epilogue's input near 1
        for name in specs.b_like:
            _all_sets(drawn[name][0]).mul_(a.shape[-1] ** (-0.25 if specs.aliased else -0.5))
    each_set = zip(*drawn.values(), strict=True)
    return [specs._replace(tensors=x, out=out) for x, out in zip(each_set, outs, strict=True)]


def _random_blocks(packed: PackedShape, sets: int, generator: torch.Generator) -> Sequence[Any]:
    """Bell-shaped codes, as a real weight has, with scales that bring the results to about 1."""
    packing, n, k = packed
    dtype, where = CODE_DTYPES[packing.codes], generator.device
    groups = n, -(-k // packing.group_size)
    codes = _random(TensorSpec.contiguous((n, k), dtype), 1, generator)[0]
    scales = torch.rand(groups, device=where, generator=generator).add_(0.5)
    zeros = None
    if packing.codes == "int4":
        zeros = torch.randint(7, 10, groups, dtype=dtype, device=where, generator=generator)
    blocks = packed.pack(codes, scales / (_SPREADS[dtype] * max(k, 1) ** 0.5), zeros)
    return blocks.repeat(sets, 1, 1).chunk(sets)


def _random_offsets(spec: TensorSpec, size: int, where: torch.device, seed: int) -> torch.Tensor:
    """Random group boundaries, so the largest group is several times the mean."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.randint(size + 1, spec.shape, generator=generator, device="cpu").sort()[0]
    ends[-1] = size
    offsets = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=where)
    return offsets.copy_(ends) if spec.strides[0] else ends[-1:].to(offsets).expand(spec.shape)


def _random(spec: TensorSpec, sets: int, generator: torch.Generator) -> Sequence[Any]:
    offset, where = 0 if spec.base_aligned else 1, generator.device
    pitch = math.ceil((offset + spec.span) / _SET_ALIGNMENT) * _SET_ALIGNMENT
    drawn = spec.dtype if spec.dtype in (*FLOATS, torch.complex64) else torch.float16
    memory = torch.randn(sets * pitch, dtype=drawn, device=where, generator=generator)
    memory = memory.conj() if spec.conjugated else memory
    if spec.dtype != drawn:
        memory = memory.clamp_(-3.9, 3.9).mul_(_SPREADS.get(spec.dtype, 1))
        memory = (memory.add_(8) if spec.dtype == torch.uint8 else memory).to(spec.dtype)
    return memory.as_strided((sets, *spec.shape), (pitch, *spec.strides), offset).unbind()


def _all_sets(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of all the sets, which `_random` puts in one storage."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _spread(size: int, count: int, where: torch.device) -> torch.Tensor:
    """At most `count` indices below `size`, evenly spaced, with the first and the last."""
    count = min(size, count)
    return torch.arange(count, device=where) * (size - 1) // max(count - 1, 1)
