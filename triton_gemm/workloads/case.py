"""A product as a person names it: on the command line, in a suite or in a shapes file."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from triton_gemm import kernels
from triton_gemm.core.call import GROUPED, Call
from triton_gemm.core.device import Device
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import (
    DTYPE_NAMES,
    PRECISIONS,
    SYMMETRIC,
    Problem,
    with_packed_weights,
)
from triton_gemm.epilogues.activations import ACTIVATIONS
from triton_gemm.formats import scaled
from triton_gemm.formats.packed import PACKINGS, PackedShape
from triton_gemm.workloads.strides import Strides

LAYOUTS = ("nn", "nt", "tn", "tt")

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_TORCH_DTYPES |= dict.fromkeys(PRECISIONS, torch.float32)
_FP8 = ("e4m3", "e5m2", "e4m3*e5m2", "e5m2*e4m3")  # a's, then b's if it differs
_DTYPE_ALIASES = {str(dtype).removeprefix("torch."): name for dtype, name in DTYPE_NAMES.items()}
_DTYPE_ALIASES |= {"half": "fp16", "float": "fp32", "double": "fp64"}
_DTYPE_ALIASES |= {"f16": "fp16", "f32": "fp32", "f64": "fp64", "i8": "int8", "i32": "int32"}
_DTYPE_ALIASES |= {"h": "fp16", "s": "fp32", "single": "fp32", "d": "fp64"}  # as in BLAS
_DTYPE_ALIASES |= dict.fromkeys(("c", "c64", "cfloat", "cuda_c_32f", "f32_c"), "complex64")
_DTYPE_ALIASES |= {"16f": "fp16", "16bf": "bf16", "32f": "fp32", "64f": "fp64"}  # and in CUDA
_DTYPE_ALIASES |= {"8i": "int8", "32i": "int32", "8f_e4m3": "e4m3", "8f_e5m2": "e5m2"}
_PLAIN_OPS = ("mm", "bmm")
# The words that each may add, beside any one activation.
_FUSED_OPS = {"linear": ("bias", "residual", SYMMETRIC), "gated": ("bias",)}
_SCALED_OP = re.compile(rf"scaled(\+({'|'.join(scaled.SCALINGS)}))?(\+bias|\+fast)*")
_GROUPED_OPS = ("grouped", "grouped+k")
_DTYPES = ("fp16", "bf16", "fp32", "fp64", "ieee", "tf32", *_FP8, "int8", "complex64")
# x's dtype, then the quantised weight's format, as in `bf16*int4`.
_PACKED = {
    f"{x}*{packing.name(_TORCH_DTYPES[x])}": packing
    for x in ("bf16", "fp16")
    for packing in PACKINGS
}
_OPS = (*_PLAIN_OPS, SYMMETRIC, *_FUSED_OPS, "scaled", "grouped")
_MAX_SIZE = 2**40


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: str
    layout: str  # of a, then b: `n` is row-major and `t` a transposed view
    batch: int
    op: str
    suite: str
    count: int | None = field(default=None, compare=False)  # calls in a recorded program
    out_dtype: str = ""  # where it is not the usual one
    strides: str = ""  # the text of a `Strides`, for tensors that are not dense
    variants: str = field(default="", compare=False)  # see `variants.py`

    @classmethod
    def parse(
        cls,
        m: str,
        n: str,
        k: str,
        dtype: str = "bf16",
        layout: str = "nt",
        batch: str = "1",
        op: str = "mm",
        suite: str = "",
        count: str = "",
        out_dtype: str = "",
        strides: str = "",
    ) -> "Case":
        """Raises `ValueError` with the field and its value."""
        dtype, layout, op = dtype_name(dtype), layout.lower(), op.lower()
        for name, value, allowed in (
            ("dtype", dtype, _DTYPES),
            ("layout", layout, LAYOUTS),
            ("op", op.partition("+")[0] if not op.startswith(_PLAIN_OPS) else op, _OPS),
        ):
            if value not in allowed and not (name == "dtype" and value in _PACKED):
                others = ", or a quantised weight's, such as bf16*int4" * (name == "dtype")
                raise ValueError(
                    f"{name} is {value!r}, but must be one of {', '.join(allowed)}{others}"
                )
        matrices = _size("batch", batch)
        op = "bmm" if op == "mm" and matrices > 1 else op
        sizes = _size("m", m), _size("n", n), _size("k", k)
        extras = (
            _size("count", count, least=0) if count else None,
            _unusual_out_dtype(op, dtype, dtype_name(out_dtype)) if out_dtype else "",
            str(Strides.parse(strides, matrices)) if strides else "",
        )
        return cls(*sizes, dtype, layout, matrices, op, suite, *extras)

    @classmethod
    def of(cls, problem: Problem) -> "Case":
        """The case whose `problem()` this is."""
        a, b, out = problem.operands
        op = "bmm" if problem.batch and problem.op == "mm" else problem.op
        dtype = (
            problem.dtype_name if problem.is_complex else problem.precision or problem.dtype_name
        )
        dense = cls(
            problem.m,
            problem.n,
            problem.k,
            dtype=dtype,
            layout=(a.layout + b.layout).replace("s", "n"),
            batch=problem.matrices,
            op=op,
            suite="",
            out_dtype=_unusual_out_dtype(op, dtype, DTYPE_NAMES[out.dtype]),
        )
        return replace(dense, strides=str(Strides.between(problem, dense.problem())))

    @classmethod
    def parse_shape(cls, shape: str, **fields: str) -> "Case":
        sizes = shape.lower().split("x")
        if len(sizes) != 3:
            raise ValueError(f"a shape is MxNxK, such as 4096x6144x4096, but got {shape!r}")
        return cls.parse(sizes[0], sizes[1], sizes[2], **fields)

    @property
    def unsupported(self) -> str | None:
        product, *words = self.op.split("+")
        is_narrow = self.dtype in (*_FP8, "int8")
        if self.dtype in _PACKED and (self.layout[1] != "t" or product in ("scaled", "grouped")):
            return f"dtype {self.dtype} takes the layouts nt and tt, and a layer's ops"
        if SYMMETRIC in (product, *words) and (cause := self._why_not_symmetric()):
            return cause
        if self.dtype == "complex64" and (product == "gated" or set(words) & ACTIVATIONS.keys()):
            return "dtype complex64 takes no activation and no gate"
        if product == "scaled":
            if not _SCALED_OP.fullmatch(self.op):
                return f"op scaled adds {' or '.join(scaled.SCALINGS)}, and then only bias and fast"
            if not is_narrow or self.batch > 1:
                return "op scaled takes one pair of e4m3, e5m2 or int8 matrices"
        elif product == "grouped":
            if self.op not in _GROUPED_OPS or self.dtype not in ("fp16", "bf16") or self.out_dtype:
                return f"the ops {' and '.join(_GROUPED_OPS)} take and give only fp16 or bf16"
        elif self.dtype in _FP8 or (is_narrow and product in _FUSED_OPS):
            return f"dtype {self.dtype} needs op scaled{'' if self.dtype in _FP8 else ' or mm'}"
        elif product in _FUSED_OPS:
            others = [word for word in words if word not in _FUSED_OPS[product]]
            if others[1:] or not set(others) <= ACTIVATIONS.keys():
                allowed = ", ".join(_FUSED_OPS[product])
                return f"op {product} adds only {allowed} and one of {', '.join(ACTIVATIONS)}"
        return None

    def _why_not_symmetric(self) -> str | None:
        if self.op.startswith(f"{SYMMETRIC}+"):
            return f"op {SYMMETRIC} comes last, as in linear+bias+{SYMMETRIC}"
        if self.dtype not in ("fp16", "bf16", "fp64", *PRECISIONS):
            return f"op {SYMMETRIC} takes real operands of 16 bits or more"
        if self.m != self.n or not (self.m == 1 or self.problem().symmetric):
            return f"op {SYMMETRIC} needs b to be a's transpose: equal m and n, and layout nt or tn"
        return None

    def unsupported_on(self, device: Device) -> str | None:
        return self.unsupported or kernels.what_is_lacking(self.problem(), device)

    @property
    def precision(self) -> str:
        return self.dtype if self.dtype in PRECISIONS else "fp32"

    def specs(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        """The tensors a, b and out. A quantised b counts as dense here."""
        stated = Strides.parse(self.strides, self.batch)
        batched = self.op in ("bmm", *_GROUPED_OPS) or self.batch > 1
        sizes = stated.batch or ((self.batch,) if batched else ())
        shared = {"grouped": ("a", "out"), "grouped+k": ("a", "b")}.get(self.op, ())

        def spec(name: str, rows: int, cols: int, layout: str, dtype: str) -> TensorSpec:
            batch = () if name in shared else sizes
            dense = TensorSpec.contiguous((*batch, rows, cols), _TORCH_DTYPES[dtype])
            if layout == "t":
                dense = dense._replace(strides=(*dense.strides[:-2], 1, rows))
            return stated.apply(name, dense)

        of_a, of_b = self.dtype.partition("*")[0], self.dtype.rpartition("*")[2]
        return (
            spec("a", self.m, self.k, self.layout[0], of_a),
            spec("b", self.k, self.n, self.layout[1], of_a if self.dtype in _PACKED else of_b),
            spec(
                "out", self.m, self.n, "n", self.out_dtype or _usual_out_dtype(self.op, self.dtype)
            ),
        )

    @property
    def is_plain(self) -> bool:
        return self.op in _PLAIN_OPS

    def call(self) -> Call:
        """With a `TensorSpec` for each tensor."""
        (product, *words), (a, b, out) = self.op.split("+"), self.specs()
        settings: dict[str, Any] = {"out": out, "precision": self.precision}
        settings["out_dtype"] = None if out.dtype == a.dtype else out.dtype
        if product == "grouped":
            offsets = TensorSpec.contiguous((self.batch,), torch.int32)
            return Call((a, b, offsets), op=GROUPED, **settings)
        bias_dtype = out.dtype if product == "scaled" else b.dtype
        bias = TensorSpec.contiguous((self.n,), bias_dtype) if "bias" in words else None
        if product == "scaled":
            of_a, of_b = self._scales(next(filter(scaled.SCALINGS.get, words), "tensor"))
            return Call.scaled(a, b, of_a, of_b, bias, fast_accum="fast" in words, **settings)
        residual = TensorSpec.contiguous(out.shape, out.dtype) if "residual" in words else None
        up, up_bias = (b, bias) if product == "gated" else (None, None)
        activation = next(filter(ACTIVATIONS.get, words), None)
        call = Call.fused(a, b, bias, residual, up, up_bias, activation, **settings)
        call = call._replace(aliased=SYMMETRIC in (product, *words))
        if packing := _PACKED.get(self.dtype):
            return with_packed_weights(call, PackedShape(packing, self.n, self.k))
        return call

    def _scales(self, scaling: str) -> list[TensorSpec]:
        """Those of blocks are column-major, as torch wants them."""
        shapes = map(tuple, scaled.scale_shapes(scaling, self.m, self.n, self.k))
        if scaled.SCALINGS[scaling][0][1]:
            return [TensorSpec(shape, (1, shape[0]), torch.float32) for shape in shapes]
        return [TensorSpec.contiguous(shape, torch.float32) for shape in shapes]

    def problem(self) -> Problem:
        return lower(self.call())

    def shrunk(self) -> "Case":
        """Small enough for the interpreter. Each side keeps its remainder by 16: its alignment.

        It is dense, since strides belong to the sizes that they were written for.
        """

        def shrink(size: int, limit: int) -> int:
            return min(size, limit + size % 16)

        m, n, k = shrink(self.m, 144), shrink(self.n, 272), shrink(self.k, 80)
        return replace(self, m=m, n=n, k=k, batch=min(self.batch, 2), strides="")

    def __str__(self) -> str:
        batch = f" batch={self.batch}" if self.batch > 1 else ""
        dtype = f"{self.dtype}->{self.out_dtype}" if self.out_dtype else self.dtype
        strides = f" ({self.strides})" if self.strides else ""
        return f"{self.m}x{self.n}x{self.k} {dtype} {self.layout} {self.op}{batch}{strides}"


def dtype_name(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    name = name.removeprefix("cuda_r_").removesuffix("_r")  # real, as in CUDA_R_16F and f16_r
    return _DTYPE_ALIASES.get(name, name)


def _usual_out_dtype(op: str, dtype: str) -> str:
    if op.startswith("scaled") or dtype in _FP8:
        return "bf16"
    if dtype in _PACKED:
        return dtype.partition("*")[0]
    return "int32" if dtype == "int8" else "fp32" if dtype in PRECISIONS else dtype


def _unusual_out_dtype(op: str, dtype: str, out_dtype: str) -> str:
    """`out_dtype`, or nothing if it goes without saying."""
    if out_dtype in (dtype, _usual_out_dtype(op, dtype)):
        return ""
    is_scaled = op.startswith("scaled") and dtype in (*_FP8, "int8")
    others = (
        ("fp16", "fp32") if is_scaled else ("fp32",) if dtype in ("fp16", "bf16", *_PACKED) else ()
    )
    if out_dtype not in others:
        raise ValueError(f"out_dtype is {out_dtype!r}, which {dtype} operands cannot give")
    return out_dtype


def _size(name: str, text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,13}", text) or not least <= int(text) <= _MAX_SIZE:
        raise ValueError(f"{name} is {text!r}, but must be a whole number from {least} to 2^40")
    return int(text)
