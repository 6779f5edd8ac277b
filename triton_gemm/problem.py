"""A matrix product as a plain value: sizes, strides and dtypes, with no tensors."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from triton_gemm.fusion import Fusion

DTYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
PRECISIONS = ("fp32", "ieee", "tf32")

# The widest access that a thread can make, and the alignment that TMA demands.
VECTOR_BYTES = 16
LINE_BYTES = 128


class TensorSpec(NamedTuple):
    """All that a product needs to know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    base_aligned: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        aligned = tensor.data_ptr() % VECTOR_BYTES == 0
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "TensorSpec":
        strides = [1] * len(shape)
        for dim in reversed(range(1, len(shape))):
            strides[dim - 1] = strides[dim] * max(shape[dim], 1)
        return cls(shape, tuple(strides), dtype)

    @property
    def span(self) -> int:
        """The elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def stride(self, dim: int) -> int:
        """The step along a negative `dim`: 0 where broadcasting would repeat the element."""
        return self.strides[dim] if -dim <= len(self.shape) and self.shape[dim] > 1 else 0

    def with_unit_dim(self, position: int) -> "TensorSpec":
        return self._replace(
            shape=(*self.shape[:position], 1, *self.shape[position:]),
            strides=(*self.strides[:position], 0, *self.strides[position:]),
        )


@dataclass(frozen=True)
class Operand:
    """Where a batch of matrices lies in memory.

    Strides count elements. A dimension that is broadcast, or has one element, has stride 0.
    """

    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...]
    base_aligned: bool
    zero_padded: bool = False  # zeros follow each contiguous row or column, up to 16 bytes

    def transposed(self) -> "Operand":
        return Operand(
            self.dtype, self.cols, self.rows, self.col_stride, self.row_stride,
            self.batch_strides, self.base_aligned, self.zero_padded,
        )  # fmt: skip

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.col_stride)

    @cached_property
    def layout(self) -> str:
        """`n` for row-major, `t` for column-major and `s` for any other strides."""
        if self.col_stride == 1 and (self.rows == 1 or self.row_stride >= self.cols):
            return "n"
        if self.row_stride == 1 and (self.cols == 1 or self.col_stride >= self.rows):
            return "t"
        return "s"

    @cached_property
    def alignment(self) -> int:
        """The bytes, up to 16, that divide the address of every contiguous row or column."""
        size = self.dtype.itemsize
        if not self.base_aligned or 1 not in (self.row_stride, self.col_stride):
            return size
        outer = self.row_stride if self.col_stride == 1 else self.col_stride
        return math.gcd(VECTOR_BYTES, *(stride * size for stride in (outer, *self.batch_strides)))

    @property
    def is_far_flung(self) -> bool:
        """Whether a stride is too long for TMA."""
        return max(self.strides) * self.dtype.itemsize >= 2**40

    @property
    def pitch_alignment(self) -> int:
        """Like `alignment`, but up to a cache line, and within one matrix."""
        outer = self.row_stride if self.col_stride == 1 else self.col_stride
        if self.alignment < VECTOR_BYTES:
            return self.alignment
        return math.gcd(LINE_BYTES, outer * self.dtype.itemsize)

    @cached_property
    def vector(self) -> int:
        """The elements that one aligned access can move without passing the matrix's edge."""
        contiguous = self.cols if self.col_stride == 1 else self.rows
        return math.gcd(
            self.alignment // self.dtype.itemsize, 0 if self.zero_padded else contiguous
        )

    @property
    def form(self) -> str:
        """A `row` repeats down the matrix, a `column` across it, and a `matrix` neither way."""
        return "row" if not self.row_stride else "matrix" if self.col_stride else "column"

    @property
    def kind(self) -> tuple[Hashable, ...]:
        """All but the sizes."""
        return (
            self.dtype, self.layout, self.row_stride == 1, self.col_stride == 1,
            self.vector, self.pitch_alignment, self.is_far_flung,
        )  # fmt: skip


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
        """The format that the hardware multiplies in: a dtype's name, or `tf32`."""
        return "tf32" if self.precision == "tf32" else DTYPE_NAMES[self.a.dtype]

    @cached_property
    def kind(self) -> Hashable:
        """All but the sizes: dtypes, layouts and alignment."""
        return (
            self.precision, bool(self.batch), bool(self.run_length), self.has_several_runs,
            *self.a.kind, *self.b.kind, *self.out.kind,
            *(() if self.epilogue == PLAIN else self.epilogue.kind),
        )  # fmt: skip

    @property
    def flops(self) -> int:
        return 2 * self.matrices * self.m * self.n * self.k * self.epilogue.ways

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
        a, b, out = (operand.transposed() for operand in self.operands)
        epilogue = PLAIN if self.epilogue == PLAIN else self.epilogue.transposed()
        return Problem(self.batch, b, a, out, self.precision, epilogue, self.run_length)

    def with_rows(self, m: int) -> "Problem":
        """The same strides, for another M."""
        a, out, epilogue = replace(self.a, rows=m), replace(self.out, rows=m), self.epilogue
        if epilogue != PLAIN:
            taller = epilogue.with_terms(*(x and replace(x, rows=m) for x in epilogue.terms))
            epilogue = taller._replace(up=epilogue.up)
        return Problem(self.batch, a, self.b, out, self.precision, epilogue, self.run_length)

    def specs(self) -> list[TensorSpec]:
        """Tensors a, b and out that have this problem's layout."""
        return list(map(self._spec, self.operands))

    def fusion(self) -> Fusion | None:
        """The same for the epilogue, with stand-ins for alpha and beta."""
        if (epilogue := self.epilogue) == PLAIN:
            return None
        alpha, beta = (0.5, -2.0) if epilogue.scaled else (1.0, 1.0)
        kept = (self._spec(self.out),) * (epilogue.keeps * epilogue.ways)
        return Fusion._make((*epilogue.terms, epilogue.activation, alpha, beta, kept)).map(
            self._spec
        )

    def _spec(self, x: Operand) -> TensorSpec:
        return TensorSpec((*self.batch, x.rows, x.cols), x.strides, x.dtype, x.base_aligned)

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", self.arithmetic, self.a.layout + self.b.layout]
        words += [f"batch={'x'.join(map(str, self.batch))}"] * bool(self.batch)
        words += ["+".join(self.epilogue.words)] * bool(self.epilogue.words)
        return " ".join(words + ["batch-invariant"] * bool(self.run_length))
