"""A model that was pickled or exported with an earlier release still opens and runs."""

import pytest
import torch

import triton_gemm as tg
from tests.support import DEVICE, SAMPLES

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_fallback")]


def test_a_pickled_model():
    model = torch.load(SAMPLES / "model-0.1.pt", DEVICE, weights_only=False)
    assert [(isinstance(x, tg.nn.Linear), x.precision) for x in model[::2]] == [(True, "ieee")] * 2
    assert model(torch.ones(5, 4, device=DEVICE)).tolist() == [[19, 16]] * 5


@pytest.mark.skipif(DEVICE != "cpu", reason="the program was exported for a CPU")
def test_an_exported_program():
    program = torch.export.load(SAMPLES / "program-0.1.pt2")
    assert program.module()(torch.ones(5, 4)).tolist() == [[19, 16]] * 5


@pytest.mark.skipif(DEVICE != "cpu", reason="the program was exported for a CPU")
def test_an_exported_program_with_quantised_weights():
    """An int4 layer sums 0 to 15 twice, and negates that. An int8 one then doubles the second."""
    program = torch.export.load(SAMPLES / "quantized-program-v1.pt2")
    assert program.module()(torch.ones(2, 32, dtype=torch.bfloat16)).tolist() == [[240, -480]] * 2
