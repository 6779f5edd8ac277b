"""The backward pass of a user's epilogue: in one kernel, or by torch's autograd of its steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_gemm import runtime
from triton_gemm.epilogues import derivation
from triton_gemm.epilogues.program import Program, epilogue_of
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.elementwise import Output
from triton_gemm.ops import elementwise


def gradients(
    program: Program,
    scalars: tuple[float, ...],
    sources: Sequence[Tensor],
    given: Sequence[Tensor | None],
    wanted: Sequence[bool],
    product_dtype: torch.dtype,
) -> list[Tensor | None]:
    """The gradient of each source, in its shape. None if it is not wanted, or has no effect.

    Args:
        sources: The product, and then the inputs. If gradient mode is on, the results have a
            history that leads to these and to `given`.
        given: The gradient of each of the program's results, or None.
        product_dtype: Of the product's gradient. An input's has the input's dtype.
    """
    dtypes = [product_dtype, *[x.dtype for x in sources[1:]]]
    found = _by_kernel(program, scalars, sources, given, wanted, dtypes)
    if found is not None:
        return found
    found = _by_torch(program, scalars, sources, given, wanted)
    return [x if x is None else x.to(dtype) for x, dtype in zip(found, dtypes, strict=True)]


def _by_kernel(
    program: Program, scalars: tuple[float, ...], sources: Sequence[Tensor],
    given: Sequence[Tensor | None], wanted: Sequence[bool], dtypes: list[torch.dtype],
) -> list[Tensor | None] | None:  # fmt: skip
    tensors = *sources, *[x for x in given if x is not None]
    # Anomaly detection names the operator that gave a NaN, so it needs torch's.
    if not elementwise.may_run(tensors) or torch.is_anomaly_enabled():
        return None
    if not (sources[0].is_cuda or runtime.INTERPRETING):
        return None
    backward = derivation.backward_of(program, tuple([x is not None for x in given]), tuple(wanted))
    if backward is None:
        return None

    found: list[Tensor | None] = [None] * len(sources)
    outputs = []
    for i, (source, copied) in enumerate(zip(backward.sources, backward.copies, strict=True)):
        shape, dtype = sources[source].shape, dtypes[source]
        if copied and tensors[copied].shape == shape and tensors[copied].dtype is dtype:
            found[source] = tensors[copied]
        else:
            outputs.append(Output(i, shape, dtype))
    if outputs:
        inputs = tuple([x.view(torch.int8) if x.dtype is torch.bool else x for x in tensors])
        function, numbers = epilogue_of(backward.program), (*scalars, *backward.constants)
        if (results := elementwise.run(function, inputs, numbers, tuple(outputs))) is None:
            return None
        for output, result in zip(outputs, results, strict=True):
            found[backward.sources[output.result]] = result
    return found


def _by_torch(
    program: Program, scalars: tuple[float, ...], sources: Sequence[Tensor],
    given: Sequence[Tensor | None], wanted: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    has_doubles = any(x.dtype is torch.float64 for x in sources)
    dtype, create_graph = torch.float64 if has_doubles else torch.float32, torch.is_grad_enabled()
    given = [x if x is None else x.to(dtype) for x in given]
    # Copies, so that autograd stops at each, even if one source was made from another.
    copies = [x.to(dtype, copy=True) for x in sources]
    if torch_internals.is_transforming() or torch.compiler.is_dynamo_compiling():
        return _by_vjp(program, scalars, copies, given, wanted)
    for x, is_wanted in zip(copies, wanted, strict=True):
        if is_wanted:
            x.requires_grad_()
    found = derivation.by_autograd(program, scalars, copies, given, create_graph=create_graph)
    return [x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True)]


def _by_vjp(
    program: Program, scalars: tuple[float, ...], sources: list[Tensor],
    given: Sequence[Tensor | None], wanted: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    """Under torch.func and Dynamo, no tensor may be told to require a gradient."""

    def results(chosen: dict[int, Tensor]) -> list[Tensor]:
        values = [chosen.get(i, x) for i, x in enumerate(sources)]
        pairs = zip(derivation.evaluate(program, scalars, values), given, strict=True)
        return [x for x, gradient in pairs if gradient is not None]

    chosen = {i: x for i, x in enumerate(sources) if wanted[i]}
    used = [x for x in given if x is not None]
    found: Any = torch.func.vjp(results, chosen)[1](used)[0] if chosen and used else {}
    return [found.get(i) for i in range(len(sources))]
