"""With `tg.enable()` on, torch's operators look just as they do with it off."""

import pytest
import torch

import triton_gemm as tg
from tests.interpreter.test_opinfo import op_infos
from tests.overriding import is_cublass_fault, outcome
from tests.support import DEVICE, integers
from tests.torch_calls import KINDS, Draw
from triton_gemm.core.call import Call
from triton_gemm.ops.torch_products import TorchProduct
from triton_gemm.override import operators

pytestmark = pytest.mark.usefixtures("each_override", "taking_all")

ON_GPU = DEVICE == "cuda"
# The rules for these are those of torch's CUDA kernels, and its CPU kernels have others.
each_kind = pytest.mark.parametrize("kind", KINDS if ON_GPU else ["dense", "int8"])


def drawn_calls(kind, seeds, oddness):
    for seed in seeds:
        drawn = getattr(Draw(seed, oddness), kind)()
        if ON_GPU or "dtype" not in drawn.operator.name():  # CUDA alone has `out_dtype`
            yield seed, drawn


@each_kind
def test_we_may_take_only_what_torch_accepts_and_lays_out_as_we_do(kind):
    taken, faults = 0, []
    for _, drawn in drawn_calls(kind, range(6000 if ON_GPU else 1500), 0.12):
        if isinstance(call := operators.as_call(TorchProduct.of(*drawn)), Call):
            taken, shown = taken + 1, repr(drawn)
            given = call.out.stride() if call.out is not None and call.out.numel() else None
            result, seen = outcome(drawn)
            if is_cublass_fault(seen):
                continue
            if result is None or seen[-1]:
                faults.append((shown, seen))
            elif result.stride() != (given or torch.empty(result.shape, device="meta").stride()):
                faults.append((shown, result.stride()))
    assert not faults, "\n".join([str(len(faults)), *map(str, faults[:25])])
    assert taken > 100


@each_kind
@pytest.mark.parametrize("part", range(4 if ON_GPU else 1))
def test_results_errors_and_flags_are_torchs(kind, part):
    count = {"dense": 30 if ON_GPU else 200}.get(kind, 12)
    seeds = range(1000 * part, 1000 * part + count)
    expected = {seed: outcome(drawn) for seed, drawn in drawn_calls(kind, seeds, 0.06)}
    tg.enable()
    for _ in ("asks Python", "remembers"):
        for seed, drawn in drawn_calls(kind, seeds, 0.06):
            (result, seen), (values, wanted) = outcome(drawn), expected[seed]
            if is_cublass_fault(wanted):
                continue
            assert seen == wanted, drawn
            # A kernel that overwrites what it reads has no one right result.
            overlaps = any(drawn.kwargs.get("out") is x for x in drawn.args)
            if result is not None and not overlaps:
                close = torch.allclose(result.double(), values.double(), 1e-2, 1e-2, True)
                assert close, drawn
    assert tg.summary().taken


NAMES = ["mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "matmul", "einsum", "tensordot"]


@pytest.mark.parametrize("name", [*NAMES, "nn.functional.linear"])
@pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16] * ON_GPU)
def test_torchs_own_samples(name, dtype):
    def outcomes(info):
        torch.manual_seed(0)
        for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
            for each in (sample, sample.noncontiguous()):
                given = each.input if isinstance(each.input, list) else [each.input, *each.args]
                leaves = [x for x in given if getattr(x, "requires_grad", False) and each is sample]
                result = info.op(each.input, *each.args, **each.kwargs)
                weights = integers(*result.shape, dtype=dtype)
                yield result.detach()
                yield from torch.autograd.grad(result, leaves, weights) if leaves else ()

    for info in op_infos(name):
        expected = list(outcomes(info))
        with tg.enable():
            found = list(outcomes(info))
        assert tg.summary().taken
        for ours, theirs in zip(found, expected, strict=True):
            scale = max(theirs.abs().max().item(), 1) if theirs.numel() else 1
            tolerance = (4 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps * scale
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, check_stride=True)


@pytest.mark.parametrize("name", NAMES)
def test_torchs_own_errors(name):
    def messages(info):
        for error in info.error_inputs(DEVICE) if info.error_inputs_func else ():
            sample = error.sample_input
            with pytest.raises(error.error_type) as raised:
                info.op(sample.input, *sample.args, **sample.kwargs)
            yield str(raised.value)
        with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
            info.op(integers(3, 4), integers(5, 6))
        yield str(raised.value)

    for info in op_infos(name):
        expected = list(messages(info))
        with tg.enable():
            assert list(messages(info)) == expected


def test_what_is_not_plain_memory_goes_to_torch():
    a, b = integers(8, 8, dtype=torch.float32), integers(8, 8, dtype=torch.float32, seed=1)
    kinds = [a.to_sparse(), a.to_sparse_csr(), torch._neg_view(a), torch.complex(a, b).conj()]
    expected = [x @ b.to(x.dtype) for x in kinds]
    with tg.enable():
        a @ b  # the answer for plain tensors of this shape must not serve them
        torch.testing.assert_close([x @ b.to(x.dtype) for x in kinds], expected)


def test_an_out_that_overlaps_an_operand_is_told_from_one_that_does_not():
    memory, b = integers(4, 16, 16), integers(16, 16, seed=1)
    a, flat = memory[0], memory.flatten()
    with tg.enable():
        for _ in range(2):
            assert torch.equal(
                torch.mm(a, b, out=memory[2]).cpu(), a.cpu().long().mm(b.cpu().long())
            )
        taken = tg.summary().taken
        torch.mm(a, b, out=flat[128:384].view(16, 16))
    assert tg.summary().taken == taken == 2


def test_alpha_and_beta_are_read_at_each_call():
    a, b, c = (integers(16, 16, seed=seed) for seed in range(3))
    pairs = [(2, 3), (-1, 0.5), (1, 1), (4, 0), (0, 2), (3, 2)]
    expected = [torch.addmm(c, a, b, alpha=x, beta=y) for x, y in pairs]
    with tg.enable():
        found = [torch.addmm(c, a, b, alpha=x, beta=y) for x, y in pairs]
        assert torch.equal(torch.addmm(c * torch.nan, a, b, alpha=4, beta=0), expected[3])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
