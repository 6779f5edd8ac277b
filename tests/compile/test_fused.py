"""Users' epilogues build in each family."""

import pytest

from tests.fused import EPILOGUES, grown, operands_for
from tests.support import H100
from triton_gemm.core.device import PRESETS
from triton_gemm.core.lowering import lower
from triton_gemm.epilogues.pointwise import OPERATIONS
from triton_gemm.epilogues.program import PRODUCT, Program, epilogue_of
from triton_gemm.tuning import cost_model

SAMPLE = [("soft cap", "cluster"), ("mask", "gluon")]
SPILLING = dict.fromkeys(
    [("scale and shift", "gluon"), ("two outputs", "gluon")],
    (pytest.mark.xfail(reason="its widest tiles spill under some Tritons", strict=False),),
)
OTHERS = [
    pytest.param(name, family, marks=[pytest.mark.every_config, *SPILLING.get((name, family), ())])
    for name in EPILOGUES
    for family in ("cluster", "gluon", "tma", "pointer")
    if (name, family) not in SAMPLE
    and not (family == "cluster" and name in ("mask", "two outputs"))
]


def call_of(name, side):
    return grown(EPILOGUES[name].examine(*operands_for(name, 16, 16, 16)), side)


@pytest.mark.parametrize(("name", "family"), SAMPLE + OTHERS)
def test_the_best_config(build, name, family):
    problem = lower(call_of(name, 4096))
    config = next(x for x in cost_model.rank(problem, H100) if x.kernel == family)
    build(problem, H100, config)


@pytest.mark.parametrize(
    ("gpu", "family"),
    [
        pytest.param("h100", "gluon", marks=pytest.mark.each_triton),
        *(pytest.param("h100", x, marks=pytest.mark.every_config) for x in ("cluster", "tma")),
        *(pytest.param(gpu, "pointer", marks=pytest.mark.every_config) for gpu in PRESETS),
    ],
)
def test_every_operation(compile_all, gpu, family):
    """Each step feeds the next, so that the compiler keeps them all."""
    steps, last = [], PRODUCT
    for i, (name, operation) in enumerate(OPERATIONS.items()):
        count = sum(f"{{{j}}}" in operation.source for j in range(3))
        steps += [(name, *(last, "x0", "s0")[:count]), ("add", f"t{2 * i}", PRODUCT)]
        last = f"t{2 * i + 1}"
    epilogue = epilogue_of(Program(tuple(steps), 1, 1, (last,)))
    problem = lower(call_of("soft cap", 64)._replace(epilogue=epilogue, scalars=(2.0,)))
    configs = [x for x in cost_model.rank(problem, PRESETS[gpu]) if x.kernel == family]
    smallest = min(configs, key=lambda x: x.block_m * x.block_n)
    assert "ex2.approx" in compile_all(problem, PRESETS[gpu], smallest)[-1].ptx
