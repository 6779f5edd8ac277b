"""Seeded random calls of every product, each with its check against float64.

They lean toward sizes of 0 and 1, views and gradients. The problems of one kind share a product,
a dtype and the form of each view, so they need few binaries. They differ in sizes and values.
Values are small integers, so sums are exact and a single wrong index shows.
"""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_gemm as tg
from triton_gemm import modes
from triton_gemm.core.call import group_slices

LONGEST_SIDE = 2100
_HALVES = [torch.bfloat16, torch.float16]
_FLOATS = [*_HALVES, torch.bfloat16, torch.float32, torch.float32, torch.float64]
_WIDE = 2**11 + 1  # a float32 of this many bits needs both of its 16-bit parts
_INVARIANT_EVERY = 7  # one kind in so many runs in batch-invariant mode
_POISON = 0x7F  # as every byte of any dtype, it is a NaN or a value far larger than ours
_SIDES = {
    range(1): 6, range(1, 2): 22, range(3, 16, 2): 10, range(16, 300, 16): 20, range(8, 300, 16): 8,
    range(17, 300, 2): 12, range(256, LONGEST_SIDE, 64): 16, range(257, LONGEST_SIDE, 2): 6,
}  # fmt: skip


class Draw:
    """`form` draws the same for all the problems of a kind, and `size` anew for each."""

    def __init__(self, kind: str, number: int, where: torch.device, longest: int) -> None:
        self.form, self.size = random.Random(kind), random.Random(f"{kind} {number}")
        self.generator = torch.Generator(where).manual_seed(self.size.getrandbits(32))
        self.where, self._longest = where, longest

    def chance(self, share: float) -> bool:
        return self.form.random() < share

    def sides(self, count: int = 3) -> list[int]:
        allowed = [sides for sides in _SIDES if sides.start <= self._longest]
        drawn = self.form.choices(allowed, [_SIDES[x] for x in allowed], k=count)
        return [
            self.size.choice(range(x.start, min(x.stop, self._longest + 1), x.step)) for x in drawn
        ]

    def batch(self, dimensions: int) -> list[int]:
        choices = self.form.choices([[0], [1], [2, 3, 4]], [1, 5, 14], k=dimensions)
        return list(map(self.size.choice, choices))

    def integers(self, shape: Sequence[int], least: int, most: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=self.generator, device=self.where)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In poisoned memory, perhaps with its dimensions in another order, gaps and an offset."""
        order, strides = list(range(len(shape)))[::-1], [0] * len(shape)
        if self.chance(0.4):
            order[:2] = order[1::-1]
        if self.chance(0.05):
            self.form.shuffle(order)
        stride = 1 + self.chance(0.05)
        unit, gap = self.form.choices([(1, 0), (16, 0), (16, 16), (1, 1)], [6, 2, 1, 1])[0]
        for dim in order:
            strides[dim] = stride
            stride = math.ceil(stride * max(shape[dim], 1) / unit) * unit + gap
        offset = self.form.choices([0, 16, 1], [7, 2, 1])[0]
        size = (offset + stride + 16) * dtype.itemsize
        memory = torch.full((size,), _POISON, dtype=torch.uint8, device=self.where)
        return memory.view(dtype).as_strided(tuple(shape), strides, offset)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype, most: int = 1) -> Tensor:
        """A view, which may repeat its elements along some dimensions."""
        stored = [min(size, 1) if self.chance(0.03) else size for size in shape]
        values = self.integers(stored, -most, most).float()
        if dtype.is_complex:
            values = torch.complex(values, self.integers(stored, -most, most).float())
        view = self.empty(stored, dtype).copy_(values).expand(tuple(shape))
        return view.conj() if dtype.is_complex and self.chance(0.3) else view

    def addend(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Of a shape that broadcasts to this one."""
        return self.tensor(self.form.choice([shape, shape[-1:], (shape[-2], 1), ()]), dtype)


class Problem(NamedTuple):
    ours: Callable[..., Tensor]
    torchs: Callable[..., Tensor]  # in float64 it is the reference
    tensors: list[Tensor]
    is_exact: bool = True
    has_gradients: bool = True
    is_one_operator: bool = False  # of torch's, which `tg.enable()` reaches
    out: Tensor | None = None


def _matmul(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice([*_FLOATS, torch.complex64]), draw.sides()
    batch, options = draw.batch(draw.form.choice([0, 0, 0, 1, 1, 2])), _precision(draw, dtype)

    def operand(*matrix: int, most: int = 1) -> Tensor:
        sizes = [1 if draw.chance(0.2) else size for size in batch[draw.chance(0.2) :]]
        return draw.tensor([k] if draw.chance(0.08) else [*sizes, *matrix], dtype, most)

    is_wide = dtype == torch.float32 and options.get("precision") != "tf32"
    a, b = operand(m, k, most=_WIDE if is_wide else 1), operand(k, n)
    if dtype in _HALVES and draw.chance(0.15):
        options["out_dtype"] = torch.float32
    out = None
    if draw.chance(0.25):
        shape = (a.to("meta") @ b.to("meta")).shape
        out = options["out"] = draw.empty(shape, options.get("out_dtype", dtype))
    ours = partial(tg.matmul, **options)
    return Problem(ours, torch.matmul, [a, b], True, out is None, not options, out)


def _symmetric(draw: Draw) -> Problem:
    x = draw.tensor([*draw.batch(draw.chance(0.3)), *draw.sides(2)], draw.form.choice(_FLOATS))
    return Problem(lambda x: tg.matmul(x, x.mT), lambda x: x @ x.mT, [x], is_one_operator=True)


def _update(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice([*_FLOATS, torch.complex64]), draw.sides()
    batch = draw.batch(draw.chance(0.3))
    operands = [draw.tensor([*batch, *matrix], dtype) for matrix in ((m, k), (k, n))]
    scalars = {name: draw.form.choice([1, 1, 1, 0, -1, 2]) for name in ("alpha", "beta")}
    pair: Any = (tg.baddbmm, torch.baddbmm) if batch else (tg.addmm, torch.addmm)
    ours, torchs = (partial(function, **scalars) for function in pair)
    tensors = [draw.addend([*batch, m, n], dtype), *operands]
    return Problem(ours, torchs, tensors, is_one_operator=True)


def _linear(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice(_FLOATS), draw.sides()
    rows = [*draw.batch(draw.chance(0.3)), m]
    tensors = [draw.tensor(shape, dtype) for shape in ([*rows, k], (n, k), (n,))]
    if draw.chance(0.5):
        return Problem(tg.linear, F.linear, tensors[: 2 + draw.chance(0.6)], is_one_operator=True)
    options = {"activation": "relu", **_precision(draw, dtype)}
    return Problem(
        lambda *layer: tg.linear(*layer[:3], residual=layer[3], **options),
        lambda *layer: F.linear(*layer[:3]).relu() + layer[3],
        [*tensors, draw.addend([*rows, n], dtype)],
    )


def _gated(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice(_FLOATS), draw.sides()
    return Problem(
        partial(tg.gated_linear, activation="relu"),
        lambda x, gate, up: F.linear(x, gate).relu() * F.linear(x, up),
        [draw.tensor(shape, dtype) for shape in ((m, k), (n, k), (n, k))],
    )


def _shift_and_scale(product: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.relu(product + shift) * scale


_FUSED = tg.fuse(_shift_and_scale)


def _fused(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice(_FLOATS), draw.sides()
    tensors = [draw.tensor(shape, dtype) for shape in ((m, k), (k, n))]
    tensors += [draw.addend((m, n), dtype) for _ in range(2)]
    return Problem(_FUSED, lambda a, b, *inputs: _shift_and_scale(a @ b, *inputs), tensors)


def _loss(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice(_FLOATS), draw.sides()
    n, reduction = max(n, 1), draw.form.choice(["sum", "none"])
    target, temperature = draw.integers((m,), 0, n - 1), math.sqrt(k + 1)
    options: dict[str, Any] = {"target": target, "reduction": reduction}
    return Problem(
        partial(tg.linear_cross_entropy, **options, temperature=temperature),
        lambda x, weight: F.cross_entropy(F.linear(x, weight) / temperature, **options),
        [draw.tensor(shape, dtype) for shape in ((m, k), (n, k))],
        is_exact=False,
    )


def _scaled(draw: Draw) -> Problem:
    dtype = draw.form.choice([torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
    m, n, k = draw.sides()
    operands = [draw.tensor(shape, dtype) for shape in ((m, k), (k, n))]
    if dtype == torch.int8 and draw.chance(0.5):
        return Problem(partial(tg.mm, out_dtype=torch.int32), torch.mm, operands, True, False)
    shapes = draw.form.choice([[(1, 1), (1, 1)], [(m, 1), (1, n)]])
    scales = [draw.tensor(shape, torch.float32).exp2() for shape in shapes]
    return Problem(
        tg.scaled_mm,
        lambda a, b, of_a, of_b: a @ b * of_a * of_b,
        [*operands, *scales],
        has_gradients=False,
    )


def _grouped(draw: Draw) -> Problem:
    dtype, (m, n, k), groups = draw.form.choice(_HALVES), draw.sides(), draw.form.choice([1, 2, 9])
    ends = list(
        accumulate(draw.size.choice([0, 1, draw.size.randint(0, m)]) for _ in range(groups))
    )
    offsets = torch.tensor(ends, dtype=torch.int32, device=draw.where)

    def group_by_group(a: Tensor, b: Tensor) -> Tensor:
        used = torch.cat([a[rows] @ x for rows, x in zip(group_slices(ends, m), b, strict=True)])
        return F.pad(used, (0, 0, 0, m - len(used)))

    tensors = [draw.tensor(shape, dtype) for shape in ((m, k), (groups, k, n))]
    return Problem(partial(tg.grouped_mm, offs=offsets), group_by_group, tensors)


def _quantised(draw: Draw) -> Problem:
    dtype, (m, n, k) = draw.form.choice(_HALVES), draw.sides()
    n, k, format = max(n, 1), max(k, 1), draw.form.choice(["int4", "int8", "fp8"])
    weight = tg.quantize(draw.tensor((n, k), dtype, most=7), format)
    return Problem(
        lambda x, bias: tg.linear(x, weight, bias),
        lambda x, bias: F.linear(x, weight.dequantize().double(), bias),
        [draw.tensor(shape, dtype) for shape in ((m, k), (n,))],
        is_exact=False,
    )


def _precision(draw: Draw, dtype: torch.dtype) -> dict[str, Any]:
    is_stated = dtype in (torch.float32, torch.complex64) and draw.chance(0.4)
    return {"precision": draw.form.choice(["ieee", "tf32"])} if is_stated else {}


PRODUCTS = [
    _matmul, _linear, _update, _symmetric, _matmul, _gated, _scaled, _matmul, _grouped, _linear,
    _fused, _matmul, _update, _quantised, _loss, _matmul,
]  # fmt: skip


def check(
    seed: int, kind: int, number: int, where: torch.device, longest: int = LONGEST_SIDE
) -> tuple[Tensor, str]:
    """Enqueues a problem. Returns whether it was right, and its description.

    Some kinds call torch's own operator, which reaches our kernels under `tg.enable()`.
    """
    draw, product = Draw(f"{seed} {kind}", number, where, longest), PRODUCTS[kind % len(PRODUCTS)]
    problem = product(draw)
    by_torch = problem.is_one_operator and draw.chance(0.3)
    is_trained = problem.has_gradients and draw.chance(0.6)
    wanted = [is_trained and draw.chance(0.8) for _ in problem.tensors]
    with modes.bypassing_the_override(), torch.autograd.set_multithreading_enabled(False):
        expected = problem.torchs(*(doubles := _leaves(map(_in_float64, problem.tensors), wanted)))
        is_complex = expected.is_complex()
        seed_gradient = draw.tensor(
            expected.shape, torch.complex64 if is_complex else torch.float32
        )
        references = _with_gradients(expected, doubles, seed_gradient)

    leaves = _leaves(problem.tensors, wanted)
    with tg.batch_invariant() if kind % _INVARIANT_EVERY == 1 else contextlib.nullcontext():
        result = (problem.torchs if by_torch else problem.ours)(*leaves)
        found = _with_gradients(result, leaves, seed_gradient)
    verdicts = [
        _agrees(x, reference, problem, is_rounded_once=x is result and not by_torch)
        for x, reference in zip(found, references, strict=True)
    ]
    if problem.out is not None:  # nothing around it was written
        memory = problem.out.new_empty(0).set_(problem.out.untyped_storage()).view(torch.uint8)
        problem.out.copy_(memory.new_full((result.itemsize,), _POISON).view(result.dtype)[0])
        verdicts.append((memory == _POISON).all())
    shapes = ", ".join(f"{list(x.shape)} by {x.stride()}" for x in problem.tensors)
    name = f"{product.__name__[1:]}{' through torch' * by_torch}"
    return torch.stack(verdicts).all(), f"{name} in {problem.tensors[0].dtype} of {shapes}"


def _in_float64(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _leaves(tensors: Any, wanted: Sequence[bool]) -> list[Tensor]:
    return [x.detach().requires_grad_(flag) for x, flag in zip(tensors, wanted, strict=True)]


def _with_gradients(result: Tensor, leaves: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
    if not (needed := [x for x in leaves if x.requires_grad]):
        return [result]
    return [result, *torch.autograd.grad(result, needed, gradient.to(result.dtype))]


@torch.no_grad()
def _agrees(x: Tensor, reference: Tensor, problem: Problem, *, is_rounded_once: bool) -> Tensor:
    """Other results may be rounded twice, but that changes no integer that the dtype holds."""
    if x.shape != reference.shape or not x.numel():
        return x.new_full((), x.shape == reference.shape, dtype=torch.bool)
    if problem.is_exact and is_rounded_once:
        return (x == reference.to(x.dtype)).all()
    eps, peak = torch.finfo(problem.tensors[0].dtype).eps, reference.abs().max()
    if problem.is_exact:
        allowed = eps * peak * (eps * peak > 1)
    else:
        allowed = max(2 * eps, 1e-5) * peak.clamp(min=1)
    return ((_in_float64(x) - reference).abs() <= allowed).all()
