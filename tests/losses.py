"""Layers and judges for `tg.linear_cross_entropy`."""

from unittest import mock

import torch
from torch.nn import functional

import triton_gemm as tg
from tests.support import DEVICE, among_nans, assert_only_wrote, integers, nans, normal, of_family
from triton_gemm import dispatch
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.dispatch import planning
from triton_gemm.epilogues import softmax
from triton_gemm.loss import passes, sums
from triton_gemm.loss.logits import Logits, Options
from triton_gemm.tuning import cost_model


def layer(tokens, vocabulary, width, dtype=torch.bfloat16, *, spread=1.0, bias=False, seed=0):
    """x, the weight, the bias and the targets. `spread` is the logits' standard deviation."""
    x = normal(tokens, width, dtype=torch.float32, seed=seed)
    weight = normal(vocabulary, width, dtype=torch.float32, seed=seed + 1) * (spread / width**0.5)
    tensors = [x, weight, normal(vocabulary, dtype=torch.float32) if bias else None]
    generator = torch.Generator().manual_seed(seed)
    target = (torch.rand(tokens, generator=generator) ** 3 * vocabulary).long()  # many repeat
    target[2::7] = -100
    return [x if x is None else x.to(dtype).requires_grad_() for x in tensors] + [target.to(DEVICE)]


def ours(x, weight, bias, target, **options):
    return tg.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)


def eager(x, weight, bias, target, softcap=None, temperature=1, **options):
    """As transformers does it, with the softmax in float32."""
    logits = functional.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return functional.cross_entropy(logits / temperature, target, **options)


def outcome(function, tensors, factor=1.0, dtype=None, **options):
    """The loss, and then the gradients of its weighted sum."""
    *floats, target = tensors
    floats = [
        x if x is None else x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad)
        for x in floats
    ]
    loss = function(*floats, target, **options)
    weights = normal(*loss.shape, dtype=torch.float32) if loss.dim() else 1
    tracked = [x for x in floats if x is not None and x.requires_grad]
    return loss.detach(), *torch.autograd.grad((loss * weights * factor).sum(), tracked)


def assert_as_close_as_torch(tensors, function=ours, factor=1.0, slack=2, **options):
    """In norm, against float64. A few roundings decide a small case, so it needs `slack`."""
    found, theirs = (outcome(f, tensors, factor, **options) for f in (function, eager))
    exact = outcome(eager, tensors, factor, torch.float64, **options)
    for i, (mine, torchs, true) in enumerate(zip(found, theirs, exact, strict=True)):
        assert (mine.shape, mine.dtype) == (torchs.shape, torchs.dtype)
        error, allowed = ((x.double() - true).norm() for x in (mine, torchs))
        noise = 8 * torch.finfo(torch.promote_types(mine.dtype, torch.float32)).eps * true.norm()
        assert error <= slack * allowed + noise, f"result {i}: {error} against torch's {allowed}"
    return found


def products(tokens, vocabulary, width, **options):
    """The problems of a bf16 loss and its gradients, in order. Nothing is allocated or run."""
    found = []

    def lowering(call):
        out = None if call.out is None else TensorSpec.of(call.out)
        found.append(lower(call.map(TensorSpec.of)._replace(out=out)))

    def new(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    bias, weights = (
        new(vocabulary) if options.pop("bias", False) else None,
        new(tokens, dtype=torch.float32),
    )
    settings = Options(options.get("label_smoothing", 0), options.get("softcap"), 1, 0)
    tensors = new(tokens, width), new(vocabulary, width), bias, new(tokens, dtype=torch.int32)
    logits, wanted = Logits(*tensors, settings), [True, True, bias is not None]
    with (
        mock.patch.object(dispatch, "multiply", lowering),
        mock.patch.object(passes, "run_once"),
        mock.patch("triton_gemm.loss.logits.run_once"),
    ):
        passes.losses_and_gradients(logits, weights, wanted)
        passes.gradients(logits, weights, weights, weights, wanted)
    return list(dict.fromkeys(found))


def run_in_each_design(step, kernel, m, n, k, each="unordered"):
    """The operands are whole numbers, so the product itself is exact."""
    a, b = integers(m, k, dtype=torch.bfloat16), integers(n, k, dtype=torch.bfloat16).T
    exact, before = a.double() @ b.double(), integers(m, n, dtype=torch.float32) / 4
    target = (torch.arange(m, device=DEVICE, dtype=torch.int32) * 37 % n)[:, None]
    out, written, scalars = among_nans(nans(m, n, dtype=torch.bfloat16)), [], ()
    if step == "exponentials":
        epilogue = softmax.exponentials(has_bias=False, has_cap=False, has_smoothing=False)
        inputs, scalars = [target], (1.5,)
        written = [nans(-(-n // 64), m, dtype=torch.float32) for _ in epilogue.reductions]
    elif step == "gradient":
        epilogue, scalars = softmax.gradient(has_bias=False, has_cap=False), (0.125, 0.0)
        inputs = [target, *normal(3, m, 1, dtype=torch.float32).clone().unbind()]
    else:
        a, b = among_nans(a, "t"), among_nans(b)
        epilogue, inputs = (sums._ROUNDING, [before]) if step == "rounding" else (sums._ADDING, [])
        out = out if step == "rounding" else among_nans(before)
    call = Call((a, b, *inputs, *written), out, scalars, epilogue=epilogue, out_dtype=out.dtype)
    expected = call.evaluate([exact], dict(zip(epilogue.inputs, inputs, strict=True)))
    expected = [expected[0] + before] if step == "adding" else expected

    found = planning.examine(call)
    configs = of_family(kernel, cost_model.rank(found.problem, found.device))
    configs = list({getattr(config, each): config for config in configs}.values())
    if kernel == "pointer":  # each is a binary of its own
        configs = [max(configs, key=lambda config: config.block_n), configs[0]]
    for config in configs:
        for x in (out, *written):
            x.copy_(before) if step == "adding" else x.fill_(torch.nan)
        dispatch.multiply(call._replace(config=config))
        for x, true in zip((out, *written), expected, strict=False):
            rtol = 2**-8 if x.itemsize == 2 else 1e-5
            torch.testing.assert_close(
                x.double(), true, rtol=rtol, atol=2**-126, msg=lambda text, c=config: f"{c}: {text}"
            )
        assert_only_wrote(out)
