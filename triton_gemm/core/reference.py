"""The float64 oracle, and the rule for whether a result is right (docs/internals/error-rule.md)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product as corners
from typing import Any, NamedTuple

import torch

from triton_gemm.core.call import GROUPED, SCALED, Call, group_slices
from triton_gemm.epilogues.activations import IDENTITY, Activation
from triton_gemm.formats import scaled
from triton_gemm.formats.description import Format

# The oracle works in pieces, so that checking needs little memory beside the operands.
_PIECE_ELEMENTS = 2**24
_PIECE_DEPTH = 4096
_STEPS = 3  # the product, the bias and the activation
_FP8_ROUNDING = 2.0**-13  # of an addition inside a tensor core
_STEEPEST = 1.13  # no built-in activation's slope is more
_OWN_ROUNDING = 0.25  # of a step of a user's epilogue, beside that of a sum: 8 ulps or more

_Pieces = Iterator[tuple[Call, Sequence[torch.Tensor]]]


class Verdict(NamedTuple):
    right: bool
    error: float  # ||result - C|| / ||C||; NaN if the result holds one
    worst: float  # the largest element of |result - C| / (|A||B|), with 0/0 as 0; NaN likewise


def judge(
    call: Call,
    results: Sequence[torch.Tensor],
    *,
    formats: tuple[Format, Format] | None = None,
    stepwise: bool = False,
    tf32: bool = False,
    torch_result: torch.Tensor | None = None,
) -> list[Verdict]:
    """Hold each result to the error rule for a call whose operands have two or more dimensions.

    With `torch_result`, twice its error in norm also passes. `stepwise` allows for eager code,
    which rounds after each step of the epilogue. `formats` are for scales whose shapes do not
    show them.
    """
    entries = [*results] if torch_result is None else [*results, torch_result]
    if entries[0].is_complex():
        reals = [_interleaved(x) for x in entries]
        options: Any = {"stepwise": stepwise, "tf32": tf32}
        options["torch_result"] = None if torch_result is None else reals.pop()
        return judge(_as_real(call.as_matmul()), reals, **options)
    if not entries[0].is_floating_point():
        return _judge_exactly(call, results)
    call = call.dequantized().as_matmul()
    a, k = call.tensors[0], call.tensors[0].shape[-1]
    output = torch.finfo(entries[0].dtype)
    output_rounding = output.eps / 2
    underflow = output.smallest_normal * output.eps
    # A whole ulp for each addition, because tensor cores round toward zero.
    sum_rounding = 2.0**-52 if a.dtype == torch.float64 else 2.0**-23
    input_rounding = 2.0**-10 + 2.0**-22 if tf32 else 0.0
    step = output if call.op == SCALED else torch.finfo(a.dtype)
    step_rounding = _STEPS * step.eps / 2 if stepwise else 0.0
    run = 0  # the FP8 products that are summed before they are promoted
    if call.op == SCALED:
        if a.is_floating_point():
            run = k if call.fast_accum else min(k, scaled.BLOCK)
        call = call.decoded(torch.float64, formats)
    run_rounding = math.sqrt(run) * _FP8_ROUNDING

    exact_squares = drift_squares = magnitude_squares = 0.0
    each_rounding = (k + 16) * sum_rounding + input_rounding + 2 * run * _FP8_ROUNDING
    error_squares = [0.0] * len(entries)
    elements_right = [True] * len(entries)
    worst = a.new_zeros(len(entries), dtype=torch.float64)
    for part, pieces in _all_pieces(call, entries):
        exact, drift, magnitude = _exact_and_scales(part, each_rounding)
        drift_squares += drift.square().sum().item()
        exact_squares += exact.square().sum().item()
        magnitude_squares += magnitude.square().sum().item()
        bound = output_rounding * exact.abs() + underflow
        bound += each_rounding * magnitude + step_rounding * drift.abs()
        for i, piece in enumerate(pieces):
            error = (piece.double() - exact).abs()
            error_squares[i] += error.square().sum().item()
            elements_right[i] &= bool((error <= bound).all())  # false for NaN
            if error.numel():
                worst[i] = worst[i].maximum((error / magnitude).where(error != 0, 0).max())

    exact_norm, magnitude_norm = math.sqrt(exact_squares), math.sqrt(magnitude_squares)
    errors = [math.sqrt(squares) for squares in error_squares]
    norm_bound = (
        output_rounding * exact_norm
        + (math.sqrt(k) * sum_rounding + input_rounding + step_rounding) * math.sqrt(drift_squares)
        + (2 * sum_rounding + input_rounding / math.sqrt(max(k, 1))) * magnitude_norm
        + run_rounding * (math.sqrt(drift_squares) + magnitude_norm / math.sqrt(max(k, 1)))
        + underflow * math.sqrt(entries[0].numel())
    )
    if torch_result is not None and elements_right[-1]:
        norm_bound = max(norm_bound, 2 * errors[-1])
    return [
        Verdict(right and error <= norm_bound, error / (exact_norm or 1.0), share)
        for right, error, share in zip(elements_right, errors, worst.tolist(), strict=True)
    ][: len(results)]


def spoil(out: torch.Tensor) -> torch.Tensor:
    """Fill it with what no right result holds: NaN, or for integers the least."""
    is_integer = not (out.is_floating_point() or out.is_complex())
    return out.fill_(torch.iinfo(out.dtype).min if is_integer else math.nan)


def is_spoilt(out: torch.Tensor) -> bool:
    """Anywhere."""
    least = out.real.amin()
    return bool(least.isnan() if least.is_floating_point() else least == torch.iinfo(out.dtype).min)


def _as_real(call: Call) -> Call:
    """A complex product's real and imaginary parts are each a real sum of 2K terms."""
    a, b = call.tensors[:2]
    blocks = torch.stack([_interleaved(b), _interleaved(torch.complex(-b.imag, b.real))], -2)
    inputs = [_interleaved(x.expand(*x.shape[:-1], b.shape[-1])) for x in call.tensors[2:]]
    return call._replace(tensors=(_interleaved(a), blocks.flatten(-3, -2), *inputs))


def _interleaved(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()).flatten(-2)


def _judge_exactly(call: Call, results: Sequence[torch.Tensor]) -> list[Verdict]:
    verdicts = judge(call.map(torch.Tensor.double), [result.double() for result in results])
    return [verdict._replace(right=verdict.worst == 0) for verdict in verdicts]


def _all_pieces(call: Call, results: Sequence[torch.Tensor]) -> _Pieces:
    a, b = call.tensors[:2]
    if call.op != GROUPED:
        call = call.map(lambda x: x.expand(*results[0].shape[:-2], -1, -1), ("a", *call.b_like))
        call = call.map(lambda x: x.expand_as(results[0]), call.epilogue.inputs)
        yield from _pieces(call, results)
    elif b.dim() == 2:
        for group, part in enumerate(group_slices(call.named["offs"].tolist(), len(b))):
            yield from _pieces(Call((a[:, part], b[part])), [x[group] for x in results])
    else:
        *parts, rest = group_slices([*call.named["offs"].tolist(), len(a)], len(a))
        for part, matrix in zip(parts, b, strict=True):
            yield from _pieces(Call((a[part], matrix)), [x[part] for x in results])
        nothing = a[rest, :0], b.new_empty(0, b.shape[2])
        yield from _pieces(Call(nothing), [x[rest] for x in results])


def _pieces(call: Call, results: Sequence[torch.Tensor]) -> _Pieces:
    """Halve the output's longest side until the float64 copies are small."""
    shape = results[0].shape
    *batch, m, n = shape
    depth = min(call.tensors[0].shape[-1], _PIECE_DEPTH)
    if math.prod(batch) * max(m * n, m * depth, depth * n) <= _PIECE_ELEMENTS:
        yield call, results
        return
    dim = max(range(-len(shape), 0), key=lambda d: shape[d])
    operands = {-2: ("a",), -1: call.b_like}.get(
        dim, ("a", *call.b_like)
    )  # the others have K there
    for half in range(2):

        def cut(tensor: torch.Tensor, half: int = half) -> torch.Tensor:
            return tensor.tensor_split(2, dim)[half]

        yield from _pieces(call.map(cut, operands + call.epilogue.inputs), [*map(cut, results)])


@dataclass(frozen=True)
class _Uncertain:
    """A value, and how far it can move for each unit of relative error in what it was made from.

    Running an epilogue's reference on these gives its error bound (running error analysis).
    """

    value: torch.Tensor
    scale: torch.Tensor
    rounding: float  # the most relative error that there can be

    def __add__(self, other: "_Uncertain") -> "_Uncertain":
        return _Uncertain(self.value + other.value, self.scale + other.scale, self.rounding)

    def __mul__(self, other: "_Uncertain | float") -> "_Uncertain":
        if not isinstance(other, _Uncertain):
            return _Uncertain(self.value * other, self.scale * abs(other), self.rounding)
        scale = self.scale * (other.value.abs() + self.rounding * other.scale)
        scale += self.value.abs() * other.scale
        return _Uncertain(self.value * other.value, scale, self.rounding)

    def of(self, function: Callable[..., torch.Tensor], operands: Sequence[Any]) -> "_Uncertain":
        """Any pointwise function, by trying the ends of its operands' ranges. That finds jumps."""
        values = [getattr(x, "value", x) for x in operands]
        ends = [
            (x.value - x.rounding * x.scale, x.value + x.rounding * x.scale)
            if isinstance(x, _Uncertain)
            else (x,)
            for x in operands
        ]
        value = function(*values)
        moves = [(function(*corner) - value).abs().nan_to_num(0) for corner in corners(*ends)]
        scale = torch.stack(moves).amax(0) / self.rounding + _OWN_ROUNDING * value.abs()
        return _Uncertain(value, scale, self.rounding)

    def through(self, activation: Activation) -> "_Uncertain":
        if activation is IDENTITY:
            return self
        slope = activation.backward(torch.ones_like(self.value), self.value)
        scale = self.scale * slope.abs().clamp(min=_STEEPEST)
        return _Uncertain(activation.reference(self.value), scale, self.rounding)


def _exact_and_scales(call: Call, rounding: float) -> tuple[torch.Tensor, ...]:
    """The result, and how far it moves for each unit of relative error in AB, and in |A||B|."""
    named = call.named
    products = [_exact_and_magnitude(named["a"], named[name]) for name in call.b_like]
    doubles = {name: named[name].double() for name in call.epilogue.inputs}
    inputs = {name: _Uncertain(x, x.abs(), rounding) for name, x in doubles.items()}

    def result(products: list[_Uncertain]) -> _Uncertain:
        return call.evaluate(products, inputs, lambda x: x.through(call.epilogue.activation))[0]

    by_size = result([_Uncertain(exact, exact.abs(), rounding) for exact, _ in products])
    by_magnitude = result([_Uncertain(*product, rounding) for product in products])
    return by_size.value, by_size.scale, by_magnitude.scale


def _exact_and_magnitude(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """AB and |A||B| in float64."""
    exact = a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=torch.float64)
    magnitude = torch.zeros_like(exact)
    for a_part, b_part in zip(a.split(_PIECE_DEPTH, -1), b.split(_PIECE_DEPTH, -2), strict=True):
        a_part, b_part = a_part.double(), b_part.double()
        exact += a_part @ b_part
        magnitude += a_part.abs() @ b_part.abs()
    return exact, magnitude
