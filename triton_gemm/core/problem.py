"""A matrix product as a plain value: sizes, strides and dtypes, with no tensors."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from triton_gemm.core.operand import Operand, TensorSpec
from triton_gemm.fusion import Fusion
from triton_gemm.scales import blocks

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
DTYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
    torch.int32: "int32",
}
PRECISIONS = ("fp32", "ieee", "tf32")

_OVERFLOWING_K = 2**17  # so many products of int8 can pass int32's range


class Epilogue(NamedTuple):
    """A `Fusion` with no tensors. `up` has b's sizes, and the other operands have out's."""

    addend: Operand | None = None
    residual: Operand | None = None
    up: Operand | None = None
    up_addend: Operand | None = None
    activation: str | None = None
    scaled: bool = False  # by alpha and beta, whose values each call supplies
    keeps: bool = False  # stores `Fusion.kept`, which lie as out does
    multiplies: bool = False  # by the residual, in place of adding it
    up_is_left: bool = False  # in a transposed problem it is a second a

    @property
    def terms(self) -> tuple[Operand | None, ...]:
        return self[:4]

    def with_terms(self, *terms: Operand | None) -> "Epilogue":
        return Epilogue._make((*terms, *self[4:]))

    @property
    def ways(self) -> int:
        """The sums that make one result."""
        return 1 if self.up is None else 2

    @property
    def matrices_read(self) -> int:
        """The terms that are as large as the result, and so no mere bias."""
        added = (self.addend, self.residual, self.up_addend)
        return sum(x is not None and x.form == "matrix" for x in added)

    @property
    def words(self) -> list[str]:
        """Such as `bias`, `gelu`, `residual`."""
        words = ["gated"] * (self.up is not None or self.multiplies) + ["scaled"] * self.scaled
        if addend := self.addend or self.up_addend:
            words.append("addend" if addend.form == "matrix" else "bias")
        words += [self.activation] if self.activation else []
        return words + ["residual"] * (self.residual is not None and not self.multiplies)

    @property
    def op(self) -> str:
        """As stores and shapes files name it. A bias or a scale alone is too light to count."""
        if not (self.activation or self.up or self.matrices_read):
            return "mm"
        words = ["gated" if self.up else "linear"]
        words += ["bias"] * ("bias" in self.words) + ([self.activation] if self.activation else [])
        return "+".join(words + ["residual"] * (self.matrices_read > 0 and not self.up))

    @property
    def kind(self) -> tuple[Hashable, ...]:
        return (*(x and (x.form, *x.kind) for x in self.terms), *self[4:])

    def transposed(self) -> "Epilogue":
        turned = self.with_terms(*(x and x.transposed() for x in self.terms))
        return turned._replace(up_is_left=self.up is not None and not self.up_is_left)


PLAIN = Epilogue()


class Scale(NamedTuple):
    """Where the scales of a's rows, or of b's columns, lie."""

    lines: int  # that share one: 1, or a block's. One for a whole tensor has strides of 0.
    line_stride: int
    block_stride: int  # along K


class Scales(NamedTuple):
    a: Scale
    b: Scale
    blockwise: bool
    fast_accum: bool
    swapped: bool = False  # in a transposed problem

    @property
    def words(self) -> list[str]:
        form = "block" if self.blockwise else "row" if self.a.lines == 1 else "tensor"
        return ["scaled", form] + ["fast"] * self.fast_accum

    @property
    def kind(self) -> tuple[Hashable, ...]:
        return self.a.lines, self.b.lines, *self[2:]

    def transposed(self) -> "Scales":
        return self._replace(a=self.b, b=self.a, swapped=not self.swapped)

    def span(self, m: int, n: int, k: int) -> int:
        return max(spec.span for spec in self.specs(m, n, k))

    def specs(self, m: int, n: int, k: int) -> tuple[TensorSpec, TensorSpec]:
        def along_rows(scale: Scale, lines: int) -> TensorSpec:
            rows = -(-lines // scale.lines) if self.blockwise or scale.lines == 1 else 1
            return TensorSpec((rows, blocks(k) if self.blockwise else 1), scale[1:], torch.float32)

        of_a, of_b = along_rows(self.a, m), along_rows(self.b, n)
        return of_a, of_b._replace(shape=of_b.shape[::-1], strides=of_b.strides[::-1])


class Groups(NamedTuple):
    """Offsets cut one side into a part for each matrix of the batch.

    With M cut, each part has its own b. With K cut, as for b's gradient, each has its own out.
    The other two operands have one matrix, which all parts share.
    """

    side: str  # "m" or "k"
    dtype: torch.dtype  # of the offsets
    stride: int

    @property
    def words(self) -> list[str]:
        return ["grouped"] + ["k"] * (self.side == "k")


@dataclass(frozen=True)
class Problem:
    """`out = a @ b` for each index of `batch`. `precision` is None unless operands are float32.

    In batch-invariant mode, K is summed in runs of `run_length` elements, whatever M and the
    config are. Outside it, that is 0.
    """

    batch: tuple[int, ...]
    a: Operand
    b: Operand
    out: Operand
    precision: str | None
    epilogue: Epilogue = PLAIN
    run_length: int = 0
    scales: Scales | None = None
    groups: Groups | None = None

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.cols

    @property
    def k(self) -> int:
        return self.a.cols

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.a, self.b, self.out

    @property
    def sides(self) -> tuple[int, int]:
        """M and N as the tiles cover them. A gated product has two sums for each result."""
        ways = self.epilogue.ways
        return (self.m * ways, self.n) if self.epilogue.up_is_left else (self.m, self.n * ways)

    @property
    def has_several_runs(self) -> bool:
        return 0 < self.run_length < self.k

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def arithmetic(self) -> str:
        """The format that the hardware multiplies in: a dtype's name, `fp8` or `tf32`."""
        if self.a.dtype in FP8:
            return "fp8"
        return "tf32" if self.precision == "tf32" else DTYPE_NAMES[self.a.dtype]

    @property
    def dtype_name(self) -> str:
        """As stores and shapes files have it, such as `bf16`, or `e5m2*e4m3` if a and b differ."""
        return "*".join(dict.fromkeys(DTYPE_NAMES[x.dtype] for x in (self.a, self.b)))

    @property
    def op(self) -> str:
        """Likewise."""
        variant = self.scales or self.groups
        return "+".join(variant.words) if variant else self.epilogue.op

    @property
    def words(self) -> list[str]:
        """All that sets it apart from a plain product, such as `scaled`, `row`, `bias`."""
        variant = self.scales or self.groups
        return (variant.words if variant else []) + self.epilogue.words

    @property
    def promotes(self) -> bool:
        """Whether the sums of 8-bit operands leave the tensor cores after each block of K."""
        if self.scales and self.scales.blockwise:
            return True
        if self.a.dtype == torch.int8:
            return self.k >= _OVERFLOWING_K
        return bool(self.scales and not self.scales.fast_accum)

    @property
    def may_update_in_place(self) -> bool:
        """Whether the addend lies as out does, so that a call may pass one tensor as both."""
        return self.epilogue.addend == self.out

    @cached_property
    def kind(self) -> Hashable:
        """All but the sizes: dtypes, layouts and alignment."""
        return (
            self.precision, bool(self.batch), bool(self.run_length), self.has_several_runs,
            *self.a.kind, *self.b.kind, *self.out.kind,
            *(() if self.epilogue == PLAIN else (*self.epilogue.kind, self.may_update_in_place)),
            self.promotes, self.scales and self.scales.kind, self.groups and self.groups.side,
        )  # fmt: skip

    @property
    def flops(self) -> int:
        matrices = min(self.matrices, 1) if self.groups else self.matrices
        return 2 * matrices * self.m * self.n * self.k * self.epilogue.ways

    @cached_property
    def bytes_moved(self) -> int:
        """The least traffic: each distinct element read or written once."""
        total = 0
        for x in filter(None, (*self.operands, *self.epilogue.terms)):
            axes = zip((*self.batch, x.rows, x.cols), x.strides, strict=True)
            total += x.dtype.itemsize * math.prod([n if step else min(n, 1) for n, step in axes])
        return total

    def transposed(self) -> "Problem":
        """The same product as `out.T = b.T @ a.T`."""
        assert not self.groups, "the result would have no groups"
        a, b, out = (operand.transposed() for operand in self.operands)
        epilogue = PLAIN if self.epilogue == PLAIN else self.epilogue.transposed()
        scales = self.scales and self.scales.transposed()
        return Problem(self.batch, b, a, out, self.precision, epilogue, self.run_length, scales)

    def with_rows(self, m: int) -> "Problem":
        """The same strides, for another M."""
        a, out, epilogue = replace(self.a, rows=m), replace(self.out, rows=m), self.epilogue
        if epilogue != PLAIN:
            taller = epilogue.with_terms(*(x and replace(x, rows=m) for x in epilogue.terms))
            epilogue = taller._replace(up=epilogue.up)
        rest = self.run_length, self.scales, self.groups
        return Problem(self.batch, a, self.b, out, self.precision, epilogue, *rest)

    def specs(self) -> list[TensorSpec]:
        """Tensors a, b and out that have this problem's layout."""
        specs = list(map(self._spec, self.operands))
        if self.groups:
            for shared in (0, 2) if self.groups.side == "m" else (0, 1):
                spec = specs[shared]
                specs[shared] = spec._replace(shape=spec.shape[1:], strides=spec.strides[1:])
        return specs

    def fusion(self) -> Fusion | None:
        """The same for the epilogue, with stand-ins for alpha and beta."""
        if self.groups:
            return Fusion(offsets=TensorSpec(self.batch, (self.groups.stride,), self.groups.dtype))
        if (epilogue := self.epilogue) == PLAIN and not self.scales:
            return None
        alpha, beta = (0.5, -2.0) if epilogue.scaled else (1.0, 1.0)
        kept = (self._spec(self.out),) * (epilogue.keeps * epilogue.ways)
        fusion = Fusion(None, None, None, None, epilogue.activation, alpha, beta, kept)
        if self.scales:
            specs = self.scales.specs(self.m, self.n, self.k)
            fusion = fusion._replace(scales=specs, fast_accum=self.scales.fast_accum)
        return fusion.with_terms(*epilogue.terms).map(self._spec)

    def _spec(self, x: Operand) -> TensorSpec:
        return TensorSpec((*self.batch, x.rows, x.cols), x.strides, x.dtype, x.base_aligned)

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", self.arithmetic, self.a.layout + self.b.layout]
        words += [f"batch={'x'.join(map(str, self.batch))}"] * bool(self.batch)
        words += ["+".join(self.words)] * bool(self.words)
        return " ".join(words + ["batch-invariant"] * bool(self.run_length))
