"""The products of `tg.linear_cross_entropy` build, in the configs that real heads get."""

import pytest
import triton

from tests.losses import products
from triton_gemm.core.device import PRESETS
from triton_gemm.tuning import cost_model

every = pytest.mark.every_config
spills = pytest.mark.xfail(
    triton.__version__.startswith("3.9."),
    reason="Triton 3.9 computes the columns' indices before the main loop, and spills 176 bytes",
    raises=AssertionError,
)


@pytest.mark.parametrize(
    ("gpu", "step"),
    [
        pytest.param("h100", "exponentials", marks=[pytest.mark.each_triton, spills]),
        pytest.param("h100", "adding"),
        pytest.param("h100", "softmax_gradient", marks=every),
        *(
            pytest.param(gpu, step, marks=every)
            for gpu in PRESETS
            if gpu != "h100"
            for step in ("exponentials", "softmax_gradient", "adding")
        ),
    ],
)
def test_the_best_config(build, gpu, step):
    found = products(8192, 128256, 4096)
    problem = next(
        x for x in found if ("adding" if x.epilogue.adds_to_out else x.epilogue.name) == step
    )
    config = cost_model.rank(problem, PRESETS[gpu])[0]
    binary = build(problem, PRESETS[gpu], config, known_to_spill=step == "softmax_gradient")
    if gpu == "h100":
        assert ("atom.global" in binary.ptx) == (step == "adding")
