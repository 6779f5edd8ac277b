"""PyTorch's own samples for the six operations: as they are, non-contiguous, and enlarged."""

import functools

import pytest
import torch

import triton_gemm as tg
from tests.support import DEVICE, integers
from triton_gemm.dispatch import plans

pytestmark = pytest.mark.usefixtures("no_fallback")

NAMES = ["matmul", "mm", "bmm", "addmm", "baddbmm", "nn.functional.linear"]
# Most samples' sides are 3 to 20, and the interpreter is slow.
GROWTH, TILE = (67, None) if DEVICE == "cuda" else (14, "pointer-32x32x32-warps2-stages2-group8")
LONGEST = 20 if DEVICE == "cuda" else 7
DTYPES = [torch.float32] + [torch.bfloat16, torch.float16, torch.float64] * (DEVICE == "cuda")


@functools.cache
def op_infos(name):
    pytest.importorskip("expecttest", reason="torch's samples need it")
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


def samples(name, dtype):
    found = [s for info in op_infos(name) for s in info.sample_inputs(DEVICE, dtype, True)]
    assert found
    return found


def assert_matches(name, tensors, options, *, config=None, gradients=True):
    """Against torch in float64, to within a few roundings of the largest element."""

    def outcome(function, tensors, **extra):
        result = function(*tensors, **options, **extra)
        weights = integers(*result.shape, dtype=result.dtype)
        return result, *(torch.autograd.grad(result, tensors, weights) if gradients else ())

    plans.drop()
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    found = outcome(getattr(tg, name.rpartition(".")[2]), tensors, config=config)
    assert plans._plans, "our kernels did not run"
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    for ours, exact in zip(found, outcome(op_infos(name)[0].op, wide), strict=True):
        assert ours.dtype == tensors[0].dtype
        scale = max(exact.abs().max().item(), 1) if exact.numel() else 1
        roundings = 2 if ours.itemsize == 2 else 64
        tolerance = roundings * torch.finfo(ours.dtype).eps * scale
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_plain_and_non_contiguous(name, dtype):
    for sample in samples(name, dtype):
        for each in (sample, sample.noncontiguous()):
            assert_matches(name, (each.input, *each.args), each.kwargs, gradients=each is sample)


@pytest.mark.parametrize("name", NAMES)
def test_past_several_tiles(name):
    def enlarged(tensor, seed):
        batch, sides = tensor.shape[:-2], tensor.shape[-2:]
        sides = [GROWTH * min(n, LONGEST) + 1 if n > 1 else n for n in sides]
        return integers(*(min(n, 2) for n in batch), *sides, seed=seed)

    seen = set()
    for sample in samples(name, torch.float32):
        tensors = [enlarged(x, i) for i, x in enumerate((sample.input, *sample.args))]
        if (key := repr(([x.shape for x in tensors], sample.kwargs))) not in seen:
            seen.add(key)
            assert_matches(name, tensors, sample.kwargs, config=TILE, gradients=DEVICE == "cuda")
