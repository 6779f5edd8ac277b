"""How a case's tensors differ from dense ones, as one cell of text: `a=4160x1+1 out=1x512`."""

import math
import re
from typing import NamedTuple

from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import Problem

_TENSORS = ("a", "b", "out")
_UNALIGNED = "+1"
# An x separates the numbers, since a spreadsheet would take other marks for a date or a time.
_PART = re.compile(r"(batch|a|b|out)=([0-9]{1,18}(?:x[0-9]{1,18})+)(\+1)?")


class Strides(NamedTuple):
    batch: tuple[int, ...]  # the batch's sizes, if it has several dimensions
    tensors: dict[str, tuple[tuple[int, ...], bool]]  # strides, and whether the base is aligned

    @classmethod
    def parse(cls, text: str, matrices: int) -> "Strides":
        """Raises `ValueError` with the cause."""

        def refuse(cause: str) -> ValueError:
            return ValueError(f"strides is {text!r}, but {cause}")

        parts = {}
        for word in text.lower().split():
            match = _PART.fullmatch(word)
            if match is None or match[1] in parts:
                raise refuse("must give a, b, out or batch once each, as in a=4160x1")
            parts[match[1]] = tuple(map(int, match[2].split("x"))), not match[3]
        batch, _ = parts.pop("batch", ((), True))
        if batch and math.prod(batch) != matrices:
            raise refuse(f"the batch column says {matrices} matrices")
        dimensions = 2 + (len(batch) or int(matrices > 1))
        for name, (strides, _) in parts.items():
            if len(strides) != dimensions:
                raise refuse(f"{name} needs {dimensions} strides")
        return cls(batch, parts)

    @classmethod
    def between(cls, problem: Problem, dense: Problem) -> "Strides":
        first = -2 if problem.matrices == 1 else 0
        tensors = {
            name: (operand.strides[first:], operand.base_aligned)
            for name, operand, usual in zip(_TENSORS, problem.operands, dense.operands, strict=True)
            if not operand.lies_like(usual)
        }
        return cls(problem.batch if len(problem.batch) > 1 else (), tensors)

    def apply(self, name: str, dense: TensorSpec) -> TensorSpec:
        if name not in self.tensors:
            return dense
        strides, aligned = self.tensors[name]
        batch_of_one = (0,) * (len(dense.shape) - len(strides))
        return dense._replace(
            strides=(batch_of_one + strides)[-len(dense.shape) :], base_aligned=aligned
        )

    def __str__(self) -> str:
        parts = ({"batch": (self.batch, True)} if self.batch else {}) | self.tensors
        return " ".join(
            f"{name}={'x'.join(map(str, numbers))}{'' if aligned else _UNALIGNED}"
            for name, (numbers, aligned) in parts.items()
        )
