"""A call of one of torch's product operators, and the same call as ours."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm.core.call import GROUPED, Call
from triton_gemm.internals import torch_internals

# Every other product, such as matmul, linear, einsum or addbmm, is made of these.
PLAIN = ("mm", "bmm", "mv", "dot")
UPDATES = ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addmv", "addmv_")
SPECIAL = ("_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_mm_v2", "_scaled_grouped_mm")

_defaults = functools.cache(torch_internals.argument_defaults)


def overloads_of(names: Iterable[str]) -> Iterator[Any]:
    for packet in (getattr(torch.ops.aten, name) for name in names):
        yield from (getattr(packet, overload) for overload in packet.overloads())


class TorchProduct(NamedTuple):
    name: str  # the operator's, without its overload
    arguments: dict[str, Any]  # all of them, in the schema's order

    @classmethod
    def of(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "TorchProduct":
        defaults = _defaults(operator)
        given = dict(zip(defaults, args, strict=False))
        return cls(operator.overloadpacket.__name__, defaults | given | kwargs)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.arguments[self.name_of("a")], self.arguments[self.name_of("b")]

    @property
    def out_name(self) -> str:
        return "self" if self.name.endswith("_") else "out"

    def name_of(self, ours: str) -> str:
        """torch's name for one of a `Call`'s tensors or scalars."""
        if ours in ("a", "b"):
            return list(self.arguments)[(self.name in UPDATES) + (ours == "b")]
        return ours if ours != "addend" else "self" if self.name in UPDATES else "bias"

    def bare(self) -> Call:
        """The product of its two operands, with nothing else that the operator does."""
        stated = None if self.name in SPECIAL else self.arguments.get("out_dtype")
        return Call(self.operands, self.arguments.get(self.out_name), out_dtype=stated)

    def whole(self) -> Call | None:
        """None for a form that we lack. The call has not been checked."""
        name, given, call = self.name, self.arguments, self.bare()
        (a, b), settings = call.tensors, {"out": call.out, "out_dtype": call.out_dtype}
        settings["op"] = "bmm" if name.startswith(("bmm", "baddbmm")) else "matmul"
        if name in PLAIN:
            return call._replace(op=settings["op"])
        if name in UPDATES:
            scalars = {"alpha": given["alpha"], "beta": given["beta"]}
            return Call.fused(
                a, b, given["self"], activation=self._activation(), **scalars, **settings
            )
        if name == "_int_mm":
            return call._replace(out_dtype=torch.int32)
        if name == "_scaled_mm":
            tensors = a, b, given["scale_a"], given["scale_b"], given["bias"]
            fast, dtype = given["use_fast_accum"], given["out_dtype"]
            return Call.scaled(*tensors, out=call.out, out_dtype=dtype, fast_accum=fast)
        if name == "_grouped_mm" and a.dim() == 2 and b.dim() > 1 and given["offs"] is not None:
            return Call((a, b, given["offs"]), op=GROUPED)
        return None

    def _activation(self) -> str | None:
        if "use_gelu" not in self.arguments:
            return None
        if not self.arguments["use_gelu"]:
            return "relu"
        return "gelu_tanh" if self.operands[0].is_cuda else "gelu"  # cuBLAS has only the first
