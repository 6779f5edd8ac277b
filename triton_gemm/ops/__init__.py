"""Where a product meets the rest of PyTorch: autograd, autocast, tracing and tensor subclasses."""

from contextlib import nullcontext

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_gemm import modes
from triton_gemm.core import fallback, rules
from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.config import Config
from triton_gemm.ops import autocast, foreign, gradients, library, sharding, shortcuts
from triton_gemm.ops import batching as batching  # registers the operator's rule for vmap
from triton_gemm.ops import checkpointing as checkpointing  # and for selective checkpointing
from triton_gemm.ops.library import Options, is_plain, is_watched


def product(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: Config | str | None,
    fusion: Fusion | None = None,
) -> torch.Tensor:
    if precision is not None or config is not None:
        check_options(precision, config)
    # The operator's boundary costs more than a launch, so calls that nothing observes skip it.
    if not is_watched():
        if out is None and not torch_internals.is_any_autocast_enabled():
            mode = modes.active
            result = shortcuts.multiply(op, a, b, out_dtype, precision, config, fusion, mode)
            if result is not None:
                return result
        if (
            is_plain(a)
            and is_plain(b)
            and (out is None or is_plain(out, is_grad_enabled()))
            and (fusion is None or _has_plain_terms(fusion))
        ):
            if torch_internals.is_any_autocast_enabled():
                a, b, fusion = autocast.operands(a, b, out, out_dtype, fusion)
            if not (is_grad_enabled() and _needs_gradients(a, b, fusion)):
                mode = modes.active
                return library.run(op, a, b, out, out_dtype, precision, config, fusion, mode)
            if out is None and gradients.can_skip_checks(a, b, fusion):
                options = Options(out_dtype, precision, config, modes.active)
                return gradients.multiply_unchecked(op, a, b, fusion, options)

    tensors = check_tensors(op, a, b, out, fusion)
    if out is not None:
        _refuse_gradients(op, tensors)
    is_left_to_torch = bool(foreign.why_left_to_torch(tensors.values(), None, config, precision))
    if is_left_to_torch and out is None and out_dtype is None:
        return fallback.eager(op, a, b, fusion)  # under torch's own autocast and checks
    a, b, fusion = autocast.operands(a, b, out, out_dtype, fusion)
    if is_left_to_torch or not (
        rules.suits_the_kernels(a.dtype, out_dtype, None)
        and all(map(rules.is_dense, tensors.values()))
    ):
        return fallback.multiply(op, a, b, out, out_dtype, fusion)
    rules.check_operands(op, a, b, out, out_dtype, fusion)
    sharding.register_once_imported()
    options = Options(out_dtype, precision, config, library.mode_to_trace())
    # In inference mode, torch cannot track a view of a DTensor that was made outside it.
    untracked = not is_dynamo_compiling() and torch.is_inference_mode_enabled()
    with torch_internals.below_view_tracking() if untracked else nullcontext():
        result = _multiply_as_matrices(a, *rules.as_matmul(op, b, fusion or Fusion()), options)
    return result if out is None else fallback.deliver(result, out)


def _multiply_as_matrices(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion, options: Options
) -> torch.Tensor:
    """So that the rules for gradients, vmap and sharding meet no vectors."""
    if b.dim() == 1:
        columns = fusion.map(lambda term: term.unsqueeze(-1))
        return _multiply_as_matrices(a, b.unsqueeze(-1), columns, options).squeeze(-1)
    if a.dim() == 1:
        rows = fusion.map(lambda term: term.unsqueeze(-2) if term.dim() > 1 else term)
        return gradients.multiply(a.unsqueeze(0), b, rows._replace(up=fusion.up), options).squeeze(
            -2
        )
    return gradients.multiply(a, b, fusion, options)


def check_options(precision: object, config: Config | str | None) -> None:
    rules.check_precision(precision)
    if config is not None and not isinstance(config, (Config, str)):
        raise TypeError(f"config must be one of tg.configs(...) or its str(), but got {config!r}")


def check_tensors(
    op: str, a: object, b: object, out: object, fusion: Fusion | None
) -> dict[str, torch.Tensor]:
    """The call's tensors by name."""
    tensors = {}
    values = (a, b, out) if fusion is None else (a, b, out, *fusion.terms)
    for place, (name, value) in enumerate(zip(rules.names(op), values, strict=False)):
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif place < 2 or value is not None:
            raise rules.not_a_tensor(op, name, value)
    return tensors


def check_dense(op: str, **tensors: object) -> None:
    """For the products that torch has no general form of."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise rules.not_a_tensor(op, name, tensor)
        if not rules.is_dense(tensor):
            raise RuntimeError(f"{op} needs dense tensors, but {name} is sparse or nested")


def _has_plain_terms(fusion: Fusion) -> bool:
    addend, residual, up, up_addend = fusion[:4]  # a loop would take twice as long
    return (
        (addend is None or is_plain(addend))
        and (residual is None or is_plain(residual))
        and (up is None or is_plain(up))
        and (up_addend is None or is_plain(up_addend))
    )


def _needs_gradients(a: torch.Tensor, b: torch.Tensor, fusion: Fusion | None) -> bool:
    return torch_internals.any_requires_grad(a, b, *(() if fusion is None else fusion[:4]))


def _refuse_gradients(op: str, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            cause = "requires grad. Leave out out=, or call it under torch.no_grad()"
        elif (
            torch_internals.is_in_dual_level()
            and forward_ad.unpack_dual(tensor).tangent is not None
        ):
            cause = "has a forward-mode tangent"
        else:
            continue
        # A kind of RuntimeError, which is what torch raises.
        raise NotImplementedError(
            f"{op} with out= has no gradients, as in torch, but {name} {cause}"
        )
