"""DTensor: the ways in which a product can be split among ranks."""

import functools
from typing import Any

from triton_gemm.core import rules
from triton_gemm.internals import torch_internals
from triton_gemm.ops import library


@torch_internals.run_while_tracing
def register_for(kind: type) -> None:
    """DTensor takes a second to import, so this waits for a tensor of that type.

    Being in `sys.modules` is not enough, since another thread may still be importing it.
    """
    if any(base.__name__ == "DTensor" for base in kind.__mro__):
        _register()


@functools.cache
def _register() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(library.OPERATORS["product"].overload)(_strategies)


def _strategies(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """For one dimension of the mesh: the results' placements, and the arguments'."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    a, b, addend, residual, up, up_addend = tensors = arguments[: library.TENSORS]
    shape = rules.result_shape("matmul", a.shape, b.shape)

    def along(tensor: Any, dim: int, size: int) -> Any:
        if tensor is None:
            return None
        has_it = -dim <= len(tensor.shape) and tensor.shape[dim] == size
        return Shard(len(tensor.shape) + dim) if has_it else Replicate()

    def everywhere(placement: Any, *which: Any) -> list[Any]:
        return [None if tensor is None else placement for tensor in which]

    found: list[tuple[list[Any], list[Any]]] = []
    found.append(([Replicate(), Replicate()], everywhere(Replicate(), *tensors)))
    for dim, size in enumerate(shape, -len(shape)):
        if size != 1:
            placed = [along(tensor, dim, size) for tensor in tensors]
            if dim == -1:  # the other operand has K there
                placed[0] = Replicate()
            elif dim == -2:
                placed[1], placed[4] = everywhere(Replicate(), b, up)
            found.append(([Shard(len(shape) + dim), Shard(len(shape) + dim + 1)], placed))
    # Ranks that share K have partial sums, so whatever follows must be linear.
    if arguments[library.TENSORS] is None and up is None:
        operands = [Shard(len(a.shape) - 1), Shard(len(b.shape) - 2)]
        terms = everywhere(Partial(), addend, residual, up, up_addend)
        found.append(([Partial(), Partial()], operands + terms))
    others = [None] * (len(arguments) - library.TENSORS)
    return [(results, placed + others) for results, placed in found]
