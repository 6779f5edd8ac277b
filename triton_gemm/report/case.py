"""A product as a person names it: on the command line, in a suite or in a shapes file."""

import re
from dataclasses import dataclass, field, replace

import torch

from triton_gemm.lowering import lower
from triton_gemm.problem import DTYPE_NAMES, Problem, TensorSpec

LAYOUTS = ("nn", "nt", "tn", "tt")

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"tf32": torch.float32}
_DTYPE_ALIASES = {str(dtype).removeprefix("torch."): name for dtype, name in DTYPE_NAMES.items()}
_RUNNABLE_OPS = ("mm", "bmm")
# The suites also name products that this release cannot run. They are read, and skipped.
_DTYPES = (*_TORCH_DTYPES, "e4m3", "e5m2", "int8")
_OPS = (*_RUNNABLE_OPS, "linear", "gated", "scaled", "grouped")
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
    ) -> "Case":
        """Raises `ValueError` with the field and its value."""
        dtype = dtype.lower().removeprefix("torch.")
        dtype, layout, op = _DTYPE_ALIASES.get(dtype, dtype), layout.lower(), op.lower()
        for name, value, allowed in (
            ("dtype", dtype, _DTYPES),
            ("layout", layout, LAYOUTS),
            ("op", op.partition("+")[0] if not op.startswith(_RUNNABLE_OPS) else op, _OPS),
        ):
            if value not in allowed:
                raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(allowed)}")
        matrices = _size("batch", batch)
        op = "bmm" if op == "mm" and matrices > 1 else op
        return cls(_size("m", m), _size("n", n), _size("k", k), dtype, layout, matrices, op, suite)

    @classmethod
    def parse_shape(cls, shape: str, **fields: str) -> "Case":
        sizes = shape.lower().split("x")
        if len(sizes) != 3:
            raise ValueError(f"a shape is MxNxK, such as 4096x6144x4096, but got {shape!r}")
        return cls.parse(sizes[0], sizes[1], sizes[2], **fields)

    @property
    def unsupported(self) -> str | None:
        if self.op not in _RUNNABLE_OPS:
            return f"this release has no op {self.op}"
        if self.dtype not in _TORCH_DTYPES:
            return f"this release has no dtype {self.dtype}"
        return None

    @property
    def precision(self) -> str:
        return "tf32" if self.dtype == "tf32" else "fp32"

    def specs(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        """The tensors a, b and out."""
        batch = (self.batch,) if self.op == "bmm" else ()

        def spec(rows: int, cols: int, layout: str) -> TensorSpec:
            dense = TensorSpec.contiguous((*batch, rows, cols), _TORCH_DTYPES[self.dtype])
            return (
                dense if layout == "n" else dense._replace(strides=(*dense.strides[:-2], 1, rows))
            )

        a, b = spec(self.m, self.k, self.layout[0]), spec(self.k, self.n, self.layout[1])
        return a, b, spec(self.m, self.n, "n")

    def problem(self) -> Problem:
        return lower(*self.specs(), self.precision)

    def shrunk(self) -> "Case":
        """Small enough for the interpreter. Each side keeps its remainder by 16: its alignment."""

        def shrink(size: int, limit: int) -> int:
            return min(size, limit + size % 16)

        m, n, k = shrink(self.m, 144), shrink(self.n, 272), shrink(self.k, 80)
        return replace(self, m=m, n=n, k=k, batch=min(self.batch, 2))

    def __str__(self) -> str:
        batch = f" batch={self.batch}" if self.batch > 1 else ""
        return f"{self.m}x{self.n}x{self.k} {self.dtype} {self.layout} {self.op}{batch}"


def _size(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,13}", text) or not 0 < int(text) <= _MAX_SIZE:
        raise ValueError(f"{name} is {text!r}, but must be a whole number from 1 to 2^40")
    return int(text)
