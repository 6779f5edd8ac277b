"""The passes as operators with gradients, so that `torch.compile` sees each as one step.

No exported program holds these, since export takes the route of `plain.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_gemm.internals import torch_internals
from triton_gemm.loss import passes, plain
from triton_gemm.loss.logits import Logits, Options
from triton_gemm.ops import routing
from triton_gemm.ops.library import LIBRARY

_LAYER = "Tensor x, Tensor weight, Tensor? bias, Tensor target"
_OPTIONS = "float smoothing, float? softcap, float temperature, int mode"
_TENSORS, _SETTINGS = 4, len(Options._fields)


def _define(
    name: str, others: str, results: int, real: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """`real` takes a `Logits`, and `fake` the layer's tensors. Both then take the `others`."""
    LIBRARY.define(
        f"{name}({_LAYER}, {_OPTIONS}{others}) -> ({', '.join(['Tensor'] * results)})",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
    )

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Any:
        with torch.cuda.device_of(x):
            logits = Logits(x, weight, bias, target, Options(*rest[:_SETTINGS]))
            return real(logits, *rest[_SETTINGS:])

    def describe(*arguments: Any) -> Any:
        return fake(arguments[:3], *arguments[_TENSORS + _SETTINGS :])

    operator = getattr(torch.ops.triton_gemm, name).default
    torch.library.register_kernel(operator, None, run, lib=LIBRARY)
    torch.library.register_fake(operator, describe, lib=LIBRARY)
    return operator


def weighted(losses: Tensor, weights: Tensor) -> Tensor:
    """An ignored token's loss is 0, even if its logits are not finite."""
    return torch.where(weights == 0, 0, losses * weights)


def _loss_and_gradients(logits: Logits, weights: Tensor, wanted: Sequence[bool]) -> Any:
    found, gradients = passes.losses_and_gradients(logits, weights, wanted)
    return weighted(found, weights).sum(), *gradients


def _fake_losses(layer: Any) -> Any:
    return tuple(layer[0].new_empty(layer[0].shape[0], dtype=torch.float32) for _ in range(3))


def _fake_gradients(layer: Any, *others: Any) -> Any:
    pairs = zip(layer, others[-1], strict=True)
    return tuple(layer[0].new_empty(x.shape if is_wanted else 0) for x, is_wanted in pairs)


def _fake_loss_and_gradients(layer: Any, *others: Any) -> Any:
    return layer[0].new_empty((), dtype=torch.float32), *_fake_gradients(layer, *others)


losses = _define("cross_entropy", "", 3, passes.losses, _fake_losses)
_gradients = _define(
    "cross_entropy_backward", ", Tensor log_sum, Tensor share, Tensor weights, bool[] wanted", 3,
    passes.gradients, _fake_gradients,
)  # fmt: skip
loss_and_gradients = _define(
    "cross_entropy_and_gradients", ", Tensor weights, bool[] wanted", 4,
    _loss_and_gradients, _fake_loss_and_gradients,
)  # fmt: skip


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = Options(*inputs[_TENSORS : _TENSORS + _SETTINGS])
    weights = inputs[_TENSORS + _SETTINGS :][:1]
    ctx.save_for_backward(*inputs[:_TENSORS], *weights, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward_of_losses(ctx: Any, weights: Tensor | None, *_: Any) -> Any:
    (*layer, log_sum, share), wanted = ctx.saved_tensors, _wanted(ctx)
    if weights is None:
        return _returned(ctx, ())
    if torch.is_grad_enabled():
        return _returned(ctx, _with_history(ctx, layer, weights))
    return _returned(ctx, _gradients(*layer, *ctx.options, log_sum, share, weights, wanted))


def _backward_of_the_sum(ctx: Any, factor: Tensor | None, *_: Any) -> Any:
    """Forward has found the gradients for a factor of 1."""
    saved = ctx.saved_tensors
    layer, (weights, *gradients) = saved[:_TENSORS], saved[_TENSORS:]
    if factor is None:
        return _returned(ctx, ())
    if torch.is_grad_enabled():
        return _returned(ctx, _with_history(ctx, layer, weights * factor))
    if torch_internals.is_watched() or not routing.are_plain((factor,)):
        return _returned(ctx, [(x.float() * factor).to(x.dtype) for x in gradients])
    if torch_internals.keeps_the_graph():
        gradients = [x.clone() for x in gradients]
    return _returned(ctx, [passes.scale_in_place(x, factor) if len(x) else x for x in gradients])


def _with_history(ctx: Any, layer: Sequence[Any], weights: Tensor) -> list[Tensor | None]:
    """For a second derivative. The views keep apart a tensor that was given twice."""
    sources: list[Any] = [x if x is None else x.view_as(x) for x in layer[:3]]
    (x, weight, bias), wanted = sources, _wanted(ctx)
    found = plain.losses(x, weight, bias, layer[3], ctx.options)
    tracked = [x for x, is_wanted in zip(sources, wanted, strict=True) if is_wanted]
    gradients = iter(torch.autograd.grad(found, tracked, weights, create_graph=True))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def _wanted(ctx: Any) -> list[bool]:
    return list(ctx.needs_input_grad[:3])


def _returned(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    found = [
        x if is_wanted else None for x, is_wanted in zip(gradients, _wanted(ctx), strict=False)
    ]
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


torch.library.register_autograd(losses, _backward_of_losses, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(
    loss_and_gradients, _backward_of_the_sum, setup_context=_save, lib=LIBRARY
)
