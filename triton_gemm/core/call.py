"""A product as its caller asks for it. This one record goes down all the layers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from triton_gemm.epilogues import builtin
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.formats import scaled
from triton_gemm.formats.description import Format
from triton_gemm.formats.packed import PackedShape

UPDATES = ("addmm", "baddbmm")
LAYERS = ("linear", "gated_linear")  # their b is a weight, of shape (N, K)
SCALED, GROUPED = "scaled_mm", "grouped_mm"
PACKED = "packed_linear"  # a layer whose weights are the blocks that `Call.packed` describes

_OPERANDS = {SCALED: ("a", "b", "scale_a", "scale_b"), GROUPED: ("a", "b", "offs")}


class Call(NamedTuple):
    """Its tensors may be real, fake, or `TensorSpec`s.

    Every field from `op` on is part of a plan's key, whatever is added here.
    """

    tensors: tuple[Any, ...]  # one for each of `names`
    out: Any = None
    scalars: tuple[Any, ...] = ()  # the values of the epilogue's
    op: str = "matmul"  # the public function's name
    epilogue: Epilogue = builtin.PLAIN  # code that Dynamo traces must state it, in torch 2.11
    mode: int | None = 0  # as in `modes.active`; None follows that when the product runs
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    config: Any = None  # a `Config`, its string or None
    fast_accum: bool = False
    packed: PackedShape | None = None
    aliased: bool = False  # a and b start at one address; stated for `TensorSpec`s, which have none

    @classmethod
    def fused(
        cls,
        a: Any,
        b: Any,
        addend: Any = None,
        residual: Any = None,
        up: Any = None,
        up_addend: Any = None,
        activation: str | None = None,
        alpha: Any = 1,
        beta: Any = 1,
        **settings: Any,
    ) -> "Call":
        """With a built-in epilogue. Its arguments are in the order of `triton_gemm::product`'s."""
        has_scalars = not (alpha == 1 and beta == 1) or isinstance(alpha * beta, complex)
        epilogue = builtin.select(addend, residual, up, up_addend, activation, has_scalars)
        tensors = (a, b, *[x for x in (up, addend, up_addend, residual) if x is not None])
        scalars = (alpha, beta) if has_scalars else ()
        return cls(tensors, scalars=scalars, epilogue=epilogue, **settings)

    @classmethod
    def scaled(
        cls, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, **settings: Any
    ) -> "Call":
        call = cls.fused(a, b, bias, op=SCALED, **settings)
        return call._replace(tensors=(a, b, scale_a, scale_b, *call.tensors[2:]))

    @property
    def names(self) -> tuple[str, ...]:
        """Of its tensors. A call lacks the epilogue's outputs until it is about to run."""
        return _OPERANDS.get(self.op, ("a", "b")) + self.epilogue.tensors

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.names, self.tensors, strict=False))

    @property
    def all_tensors(self) -> tuple[Any, ...]:
        return self.tensors if self.out is None else (*self.tensors, self.out)

    @property
    def b_like(self) -> tuple[str, ...]:
        """The names of b, and of the other weights that a is multiplied by."""
        return ("b", *self.epilogue.weights)

    def map(self, function: Callable[[Any], Any], names: tuple[str, ...] | None = None) -> "Call":
        """With `function` of each tensor, or of those that have these names. `out` stays."""
        pairs = zip(self.names, self.tensors, strict=False)
        tensors = [function(x) if names is None or name in names else x for name, x in pairs]
        return self._replace(tensors=tuple(tensors))

    def as_matmul(self) -> "Call":
        """With a layer's weights transposed, so that every b has shape (K, N)."""
        if self.op not in LAYERS:
            return self
        return self.map(lambda weight: weight.t(), self.b_like)._replace(op="matmul")

    def as_layer(self, weight_for: Callable[[Any], Any]) -> "Call":
        """A call with packed weights as a dense layer's, given what stands for each weight."""
        op = LAYERS[len(self.epilogue.weights)]
        return self.map(weight_for, self.b_like)._replace(op=op, packed=None)

    def dequantized(self) -> "Call":
        """With dense weights in place of any packed ones."""
        if (packed := self.packed) is None:
            return self
        return self.as_layer(lambda blocks: packed.decode(blocks, self.tensors[0].dtype))

    def formats(self) -> tuple[Format, Format]:
        """Of a and b. Raises if the scales' shapes fit no format."""
        a, b, *scales = self.tensors[:4]
        if self.op != SCALED:
            return Format(a.dtype), Format(b.dtype)
        scaling = scaled.scaling_of(a.shape[0], b.shape[1], a.shape[1], *[x.shape for x in scales])
        return scaled.formats(scaling, a.dtype, b.dtype)

    def decoded(self, dtype: torch.dtype, formats: tuple[Format, Format] | None = None) -> "Call":
        """The same product of dense operands, for a call of `scaled_mm`."""
        (a, b, *scales), (of_a, of_b) = self.tensors[:4], formats or self.formats()
        scale_a, scale_b = [x if x.dim() == 2 else x.reshape(1, 1) for x in scales]
        a, b = of_a.decode(a, scale_a, dtype), of_b.decode(b.T, scale_b.T, dtype).T
        return self._replace(tensors=(a, b, *self.tensors[4:]), op="matmul")

    def evaluate(self, products: list[Any], inputs: dict[str, Any], activation: Any = None) -> Any:
        """The epilogue's reference, on these products and inputs."""
        scalars = dict(zip(self.epilogue.scalars, self.scalars, strict=True))
        activation = activation or self.epilogue.activation.reference
        return self.epilogue.reference(*products, **inputs, **scalars, activation=activation)


FIRST_SETTING = Call._fields.index("op")


def group_slices(offsets: list[int], size: int) -> list[slice]:
    """Each offset counts as no less than 0 and those before it, and as no more than `size`."""
    ends = list(itertools.accumulate((min(end, size) for end in offsets), max, initial=0))
    return list(map(slice, ends, ends[1:]))  # torch 2.11 cannot trace starmap over pairwise
