"""An epilogue that no kernel has heard of. Its arguments, keys and oracle all follow from it."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support import DEVICE, each_family, nans, normal, of_family
from triton_gemm import dispatch
from triton_gemm.core import fallback, reference
from triton_gemm.core.call import Call
from triton_gemm.dispatch import planning
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.tuning import cost_model
from triton_gemm.tuning.store import Key
from triton_gemm.tuning.workbench import Workbench


@triton.jit
def _modulated(x, gain, shift, strength, activation: tl.constexpr):
    x = tl.fma(x, gain, shift * strength)
    return activation(x, None), x * gain


def _modulated_reference(x, gain, shift, strength, *, activation):
    x = x * gain + shift * strength
    return activation(x), x * gain


MODULATED = Epilogue("modulated", _modulated, _modulated_reference).but(
    inputs=("gain", "shift"), scalars=("strength",), activation_name="relu"
)


def call_of(epilogue=MODULATED, strength=0.5):
    tensors = normal(72, 64), normal(64, 40), normal(40), normal(72, 40)
    return Call(tensors, scalars=(strength,), epilogue=epilogue)


@each_family
def test_every_family_runs_it(family):
    with_output = MODULATED.but(outputs=("amplified",))
    for strength in (0.5, -3):
        call, output, expected = call_of(with_output, strength), nans(72, 40), nans(72, 40).double()
        fallback.eager(call._replace(tensors=(*(x.double() for x in call.tensors), expected)))
        call = call._replace(tensors=(*call.tensors, output))
        seen = planning.examine(call)
        config = of_family(family, cost_model.rank(seen.problem, seen.device))[0]
        result = dispatch.multiply(call._replace(config=config))
        assert reference.judge(call, [result])[0].right
        assert not reference.judge(call._replace(scalars=(strength + 0.01,)), [result])[0].right
        torch.testing.assert_close(output.double(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_its_records_are_its_own(activation):
    call = call_of(MODULATED.but(activation_name=activation)).map(lambda x: x[0], ("shift",))
    seen = planning.examine(call)
    assert Key.of(seen.problem, seen.device).op.startswith("modulated+bias")


def test_the_tuner_can_check_it():
    seen = planning.examine(call := call_of())
    bench = Workbench(seen.problem, seen.device, torch.empty(0, device=DEVICE).device)

    def runner(error):
        def run(tensors, out, scalars):
            exact = call._replace(tensors=tensors, scalars=(scalars[0] + error,))
            out.copy_(fallback.eager(exact.map(torch.Tensor.double)))

        return run

    verdicts = bench.judge([bench.try_out(runner(error)) for error in (0, 0.01)])
    assert [verdict.right for verdict in verdicts] == [True, False]
