"""`tg.fuse`, and the way that a fused function's call takes to the kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from triton_gemm import dispatch, modes, runtime
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.program import PRODUCT, Program, epilogue_of
from triton_gemm.fused.tracing import NotFusable, Trace
from triton_gemm.internals import torch_internals
from triton_gemm.ops import autocast, routing

_HALVES = torch.float16, torch.bfloat16


def fuse(function: Callable[..., Any]) -> "Fused":
    """Make a pointwise function the epilogue of a product.

    Its first parameter is the product. So `fuse(f)(a, b, *args)` gives `f(a @ b, *args)`, in one
    kernel and rounded once. The call also takes `matmul`'s `precision` and `config`.

    It may use numbers and tensors that broadcast to the product, and return several tensors. The
    operators are arithmetic, powers, comparisons, logic, casts, `where`, `masked_fill`, `clamp`,
    `minimum`, `maximum`, `abs`, `sign`, `floor`, `ceil`, `isnan`, `isfinite`, `detach`, `exp`,
    `exp2`, `expm1`, the logarithms, `sqrt`, `rsqrt`, `sin`, `cos`, `erf`, `tanh`, `sigmoid`, and
    the activations `relu`, `relu6`, `leaky_relu`, `elu`, `gelu`, `silu`, `mish`, `softplus`,
    `logsigmoid`, `hardtanh`, `hardsigmoid` and `hardswish`. Any other raises `ValueError`.
    """
    if not callable(function):
        raise TypeError(f"fuse needs a function, but got {type(function).__name__}")
    return Fused(function)


class _Traced(NamedTuple):
    call: Call  # with no epilogue yet
    program: Program
    dtypes: list[torch.dtype]  # of the results
    container: type | None  # that the function returned them in


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(
        self, a: Tensor, b: Tensor, *args: Any, precision: Any = None, config: Any = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        product = _product(a, b, precision, config)
        if torch_internals.is_watched() or isinstance(
            traced := self._trace(product, args, kwargs), str
        ):
            return self.function(routing.multiply(product), *args, **kwargs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in traced.call.tensors):
            results = _Tracked.apply(traced, *traced.call.tensors)
        else:
            results = _run(traced.call, traced.program)
        results = [x.to(dtype) for x, dtype in zip(results, traced.dtypes, strict=True)]
        return results[0] if traced.container is None else traced.container(results)

    def examine(
        self, a: Tensor, b: Tensor, *args: Any, precision: Any = None, config: Any = None,
        **kwargs: Any,
    ) -> Call:  # fmt: skip
        """The product that a call without gradients runs, for `explain`, `configs` and `tune`."""
        product = _product(a, b, precision, config)
        if isinstance(traced := self._trace(product, args, kwargs), str):
            return product
        return _with_epilogue(traced.call, traced.program)

    def _trace(self, product: Call, args: Any, kwargs: Any) -> _Traced | str:
        """Or the reason why the function must run by itself, after the product."""
        routing.check_options(product)
        rules.check_types(product)
        if not routing.has_plain_tensors(product):
            return "the operands are not plain tensors"
        product = autocast.cast(product, may_be_watched=False)
        (shape, dtype), (a, b) = rules.check(product), product.tensors
        if not dtype.is_floating_point:
            return "the operands are not floats"

        trace = Trace(shape, a.device)
        named = {name: trace.argument(x) for name, x in kwargs.items()}
        returned = self.function(trace.product(dtype), *map(trace.argument, args), **named)
        container = type(returned) if type(returned) in (tuple, list) else None
        results = list(returned) if container else [returned]
        if not (results and all(map(trace.is_of_the_product, results))):
            raise NotFusable(
                "a fused function must return a tensor or a tuple, each made from the product"
            )

        dtypes = [x.dtype for x in results]
        if min(a.dim(), b.dim()) < 2 or runtime.device_for(a.device) is None:
            return "no kernel takes the operands"
        if (product.mode or 0) & modes.INVARIANT:
            return "binaries may contract its multiplications and additions differently"
        if trace.has_own_gradients:
            return "its steps do not show how it is differentiated"
        if not trace.fits_float32:
            return "an epilogue computes in float32"
        inputs = Call(tuple(trace.tensors))
        if not routing.has_plain_tensors(inputs) or any(
            x.device != a.device for x in trace.tensors
        ):
            return "an input is not a plain tensor on the operands' device"
        is_wider = dtype in _HALVES and not {*dtypes} <= {dtype, torch.bool}
        call = product._replace(
            tensors=(a, b, *trace.tensors),
            scalars=tuple(trace.numbers),
            out_dtype=torch.float32 if is_wider else None,
        )
        return _Traced(call, trace.program(results), dtypes, container)


def _product(a: Tensor, b: Tensor, precision: Any, config: Any) -> Call:
    return Call((a, b), epilogue=PLAIN, mode=modes.active, precision=precision, config=config)


def _with_epilogue(call: Call, program: Program) -> Call:
    tensors = tuple(x.view(torch.int8) if x.dtype is torch.bool else x for x in call.tensors)
    return call._replace(tensors=tensors, epilogue=epilogue_of(program))


def _run(call: Call, program: Program) -> list[Tensor]:
    """All the results have one dtype."""
    call, outputs = _with_epilogue(call, program), []
    if names := call.epilogue.outputs:
        spec = rules.result_of(call)
        outputs = [call.tensors[0].new_empty(spec.shape, dtype=spec.dtype) for _ in names]
    return [dispatch.multiply(call._replace(tensors=(*call.tensors, *outputs))), *outputs]


class _Tracked(torch.autograd.Function):
    """Forward also stores the product. Backward runs the function on that again, under autograd."""

    @staticmethod
    def forward(ctx: Any, traced: _Traced, *tensors: Tensor) -> tuple[Tensor, ...]:
        call, program = traced[:2]
        saving = Program(
            program.steps, program.inputs, program.scalars, (*program.results, PRODUCT)
        )
        *results, product = _run(call, saving)
        ctx.save_for_backward(product, *tensors)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.program = call._replace(tensors=()), program
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (product, a, b, *inputs), (_, of_a, of_b, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        needed = of_a or of_b, *wanted
        of_product, *of_inputs = _slopes(
            ctx.program, ctx.call.scalars, [product, *inputs], needed, gradients
        )
        if of_product is None:
            return None, None, None, *of_inputs
        gradient, settings = (
            of_product.to(a.dtype),
            {"mode": ctx.call.mode, "precision": ctx.call.precision},
        )

        def times(x: Tensor, y: Tensor, like: Tensor) -> Tensor:
            return routing.multiply(Call((x, y), **settings)).sum_to_size(like.shape)

        to_a = times(gradient, b.mT, a) if of_a else None
        if b.dim() == 2:  # the batch is then more rows
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
        return None, to_a, times(a.mT, gradient, b) if of_b else None, *of_inputs


def _slopes(
    program: Program, scalars: tuple[float, ...], tensors: list[Tensor],
    needed: tuple[bool, ...], gradients: tuple[Tensor | None, ...],
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of the product and of each input, in float32."""
    leaves = [x.detach().float().requires_grad_(y) for x, y in zip(tensors, needed, strict=True)]
    epilogue = epilogue_of(program)
    named = dict(zip(epilogue.inputs + epilogue.scalars, (*leaves[1:], *scalars), strict=True))
    with torch.enable_grad():
        pairs = zip(program(leaves[0], **named), gradients, strict=True)
        used = [(x, y.float()) for x, y in pairs if y is not None and x.requires_grad]
    if not used:
        return [None] * len(leaves)
    results, given = zip(*used, strict=True)
    sources = [x for x in leaves if x.requires_grad]
    found = iter(torch.autograd.grad(results, sources, given, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in leaves]
