"""A matrix product as a plain value: sizes, strides and dtypes, with no tensors."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from triton_gemm.core.call import GROUPED, PACKED, SCALED, Call
from triton_gemm.core.operand import Operand, TensorSpec
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.description import REDUCED_COLS, Epilogue
from triton_gemm.formats.description import Format
from triton_gemm.formats.packed import PackedShape, Packing

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WITH_PRECISION = (torch.float32, torch.complex64)  # the dtypes that `precision` applies to
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
DTYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.complex64: "complex64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
    torch.int32: "int32",
}
PRECISIONS = ("fp32", "ieee", "tf32")
SYMMETRIC = "symmetric"

_OVERFLOWING_K = 2**17  # so many products of int8 can pass int32's range


class Groups(NamedTuple):
    """Offsets divide one side into a group for each matrix of the batch.

    If that is M, each group has its own b. If it is K, as for b's gradient, each has its own out.
    The other two operands have one matrix, which all groups share.
    """

    side: str  # "m" or "k"
    dtype: torch.dtype  # of the offsets
    stride: int


@dataclass(frozen=True)
class Problem:
    """`out = epilogue(a @ b)` for each index of `batch`."""

    batch: tuple[int, ...]
    a: Operand
    b: Operand
    out: Operand
    precision: str | None  # None unless the operands are float32 or complex64
    epilogue: Epilogue = PLAIN
    inputs: tuple[Operand, ...] = ()  # the epilogue's, with out's sizes
    up: Operand | None = None  # the epilogue's second weight, with b's sizes
    # In batch-invariant mode, K is split into parts of this length whatever M and the config are.
    split_length: int = 0
    groups: Groups | None = None
    fast_accum: bool = False
    symmetric: bool = False  # b is a's own transpose, so the product must be exactly symmetric
    up_is_left: bool = False  # in a transposed problem, `up` is a second a
    scratch_bytes: int = 0  # taken by copies of the operands; a kernel's own scratch follows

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
    def outputs(self) -> list[Operand]:
        """The epilogue's."""
        return [replace(self.out, tensor=name) for name in self.epilogue.outputs]

    @property
    def reductions(self) -> list[Operand]:
        """The epilogue's. They are column-major, so that a warp's rows share a sector."""
        assert not (self.epilogue.reductions and self.batch), "a row reduction takes one matrix"
        layout = self.m, -(-self.n // REDUCED_COLS), 1, self.m, (), True
        return [Operand(name, Format(torch.float32), *layout) for name in self.epilogue.reductions]

    @property
    def products(self) -> int:
        """That make one result: two for a gate."""
        return 1 if self.up is None else 2

    @property
    def sides(self) -> tuple[int, int]:
        """M and N as the tiles cover them, with room for both of a gate's products."""
        count = self.products
        return (self.m * count, self.n) if self.up_is_left else (self.m, self.n * count)

    @property
    def packing(self) -> Packing | None:
        """Of a quantised weight."""
        return self.b.format.packing or self.a.format.packing

    @property
    def is_complex(self) -> bool:
        return self.a.dtype.is_complex

    @property
    def is_weight_gradient(self) -> bool:
        """Whether it has the layout of one, in which K counts the tokens."""
        return self.a.layout + self.b.layout == "tn"

    @property
    def has_fixed_splits(self) -> bool:
        return 0 < self.split_length < self.k

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def arithmetic(self) -> str:
        """The format that the hardware multiplies in: a dtype's name, `fp8` or `tf32`."""
        if self.a.dtype in FP8:
            return "fp8"
        return "tf32" if self.precision == "tf32" else DTYPE_NAMES[self.a.dtype.to_real()]

    @property
    def dtype_name(self) -> str:
        """As stores and shapes files have it, such as `bf16`, or `e5m2*e4m3` if a and b differ."""
        if self.packing:
            return f"{self.arithmetic}*{self.packing.name(self.a.dtype)}"
        return "*".join(dict.fromkeys(DTYPE_NAMES[x.dtype] for x in (self.a, self.b)))

    @property
    def matrices_read(self) -> int:
        """The epilogue's inputs that are as large as the result, and so no mere bias."""
        return sum(x.form == "matrix" for x in self.inputs)

    @property
    def has_unstaged_input(self) -> bool:
        """Whether a matrix is of no dtype that comes through a 16-bit result's store buffers."""
        dtypes = {x.dtype for x in self.inputs if x.form == "matrix"}
        return self.out.dtype.itemsize == 2 and not dtypes <= {self.out.dtype, torch.int8}

    @property
    def op(self) -> str:
        """As stores and shapes files name it. A bias or alpha alone is too light to count."""
        if self._variant:
            return "+".join(self._variant)
        activation = self.epilogue.activation_name
        if self.epilogue.name == PLAIN.name and not (activation or self.matrices_read):
            return SYMMETRIC if self.symmetric else "mm"
        words = [self.epilogue.name, *(x for x in self.words if x in ("bias", activation))]
        words += ["residual"] * (self.matrices_read > 0 and not self.up)
        return "+".join(words + [SYMMETRIC] * self.symmetric)

    @property
    def words(self) -> list[str]:
        """All that sets it apart from a plain product, such as `scaled`, `row`, `bias`."""
        epilogue, named = self.epilogue, zip(self.epilogue.inputs, self.inputs, strict=True)
        added = [name if x.form == "matrix" else "bias" for name, x in named if name != "residual"]
        words = [self.packing.name(self.a.dtype)] if self.packing else self._variant
        words += [epilogue.name] * (epilogue.name != PLAIN.name)
        words += ["scaled"] * bool(epilogue.scalars) + list(dict.fromkeys(added))
        words += filter(None, [epilogue.activation_name])
        return words + ["residual"] * ("residual" in epilogue.inputs) + [SYMMETRIC] * self.symmetric

    @property
    def _variant(self) -> list[str]:
        if self.groups:
            return ["grouped"] + ["k"] * (self.groups.side == "k")
        scaling = self.a.format.scaling
        return ["scaled", scaling] + ["fast"] * self.fast_accum if scaling else []

    @property
    def has_block_scales(self) -> bool:
        return self.a.format.scale_depth > 0

    @property
    def promotes(self) -> bool:
        """Whether the sums of 8-bit operands leave the tensor cores after each block of K."""
        if self.a.dtype == torch.int8 and not self.has_block_scales:
            return self.k >= _OVERFLOWING_K
        return self.a.scales is not None and not self.fast_accum

    @property
    def may_update_in_place(self) -> bool:
        """Whether the addend lies as out does, so that a call may pass one tensor as both."""
        names = "addend", self.out.tensor  # the second, where K is divided into panels
        return any(x.tensor in names and x.lies_like(self.out) for x in self.inputs)

    @cached_property
    def kind(self) -> Hashable:
        """All but the sizes: formats, layouts, alignment and the epilogue."""
        return (
            self.precision, bool(self.batch), bool(self.split_length), self.has_fixed_splits,
            *self.a.kind, *self.b.kind, *self.out.kind, self.up and self.up.kind, self.up_is_left,
            self.epilogue, *((x.form, x.kind) for x in self.inputs), self.may_update_in_place,
            self.promotes, self.groups and self.groups.side, self.symmetric,
        )  # fmt: skip

    @property
    def flops(self) -> int:
        """As cuBLAS does them: for both triangles of a symmetric product."""
        matrices = min(self.matrices, 1) if self.groups else self.matrices
        return (8 if self.is_complex else 2) * matrices * self.m * self.n * self.k * self.products

    @cached_property
    def bytes_moved(self) -> int:
        """The least traffic: each distinct element read or written once."""
        total = 0
        b = None if self.symmetric else self.b
        for x in filter(None, (self.a, b, self.out, self.up, *self.inputs)):
            if x.format.packing:
                total += math.prod(PackedShape(x.format.packing, self.n, self.k).stored)
                continue
            axes = zip((*self.batch, x.rows, x.cols), x.strides, strict=True)
            total += x.dtype.itemsize * math.prod([n if step else min(n, 1) for n, step in axes])
        return total

    def transposed(self) -> "Problem":
        """The same product as `out.T = b.T @ a.T`."""
        assert not self.groups, "the result would have no groups"
        a, b, out, *inputs = (x.transposed() for x in (*self.operands, *self.inputs))
        up, up_is_left = self.up and self.up.transposed(), bool(self.up) and not self.up_is_left
        return replace(self, a=b, b=a, out=out, inputs=tuple(inputs), up=up, up_is_left=up_is_left)

    def with_rows(self, m: int) -> "Problem":
        """The same strides, for another M."""
        a, out, *inputs = (replace(x, rows=m) for x in (self.a, self.out, *self.inputs))
        symmetric = self.symmetric and m == self.m
        return replace(self, a=a, out=out, inputs=tuple(inputs), symmetric=symmetric)

    def specs(self) -> list[TensorSpec]:
        """Tensors a, b and out that have this problem's layout."""
        specs = [x.spec(self.batch) for x in self.operands]
        if self.groups:
            for shared in (0, 2) if self.groups.side == "m" else (0, 1):
                spec = specs[shared]
                specs[shared] = spec._replace(shape=spec.shape[1:], strides=spec.strides[1:])
        return specs

    def call(self) -> Call:
        """A call of `TensorSpec`s that lowers to this problem, with stand-ins for any scalars."""
        (*tensors, out), op = self.specs(), "matmul"
        if self.groups:
            op, offsets = GROUPED, TensorSpec(self.batch, (self.groups.stride,), self.groups.dtype)
            tensors.append(offsets)
        if self.a.scales and self.b.scales:
            op = SCALED
            tensors += [self.a.scales.spec(), self.b.scales.spec().t()]
        tensors += [x.spec(self.batch) for x in (self.up, *self.inputs, *self.outputs) if x]
        scalars = tuple(0.5 - 2.5 * i for i in range(len(self.epilogue.scalars)))
        call = Call(tuple(tensors), out, scalars, op, self.epilogue)
        if self.packing:
            return with_packed_weights(call, PackedShape(self.packing, self.n, self.k))
        return call._replace(
            precision=self.precision, fast_accum=self.fast_accum, aliased=self.symmetric
        )

    def __str__(self) -> str:
        dtype = self.dtype_name if self.is_complex else self.arithmetic
        words = [f"{self.m}x{self.n}x{self.k}", dtype, self.a.layout + self.b.layout]
        words += [f"batch={'x'.join(map(str, self.batch))}"] * bool(self.batch)
        words += ["+".join(self.words)] * bool(self.words)
        return " ".join(words + ["batch-invariant"] * bool(self.split_length))


def with_packed_weights(specs: Call, packed: PackedShape) -> Call:
    """A call of `TensorSpec`s, with blocks in place of b and of any second weight."""
    blocks = TensorSpec.contiguous(packed.stored, torch.uint8)
    return specs.map(lambda _: blocks, specs.b_like)._replace(op=PACKED, packed=packed)
