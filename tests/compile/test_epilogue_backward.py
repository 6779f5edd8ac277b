"""The kernel of an epilogue's backward pass builds, with wide accesses and no float atomics."""

import re

import pytest
import torch

from tests.backward import every_form, traced
from tests.compile.toolchain import accesses_before_waiting
from tests.fused import capped
from tests.support import H100, normal
from triton_gemm.core.device import PRESETS
from triton_gemm.core.operand import TensorSpec
from triton_gemm.epilogues import derivation
from triton_gemm.epilogues.activations import ACTIVATIONS
from triton_gemm.epilogues.program import epilogue_of
from triton_gemm.kernels import builtin_backward, elementwise
from triton_gemm.workloads import variants
from triton_gemm.workloads.case import Case

SAMPLE = ["linear+bias+gelu", "gated+bias+silu"]
OTHERS = {f"{op}+bias+{name}" for op in ("linear", "gated") for name in ACTIVATIONS} - {*SAMPLE}


def check(binary, device=H100):
    assert not re.search(r"(atom|red)\S*\.f32", binary.ptx)
    assert device is not H100 or not accesses_before_waiting(binary.ptx)


@pytest.mark.parametrize(
    ("op", "gpu"),
    [
        *(pytest.param(op, "h100", marks=pytest.mark.each_triton) for op in SAMPLE),
        *(pytest.param(op, "h100", marks=pytest.mark.every_config) for op in sorted(OTHERS)),
        *(pytest.param(SAMPLE[0], gpu, marks=pytest.mark.every_config) for gpu in ("a100", "b200")),
    ],
)
def test_built_in_epilogues(compile_all, op, gpu):
    case = Case.parse_shape("12608x3072x768", op=op)
    trained = variants.problem_of(case.call(), f"{variants.of(case.problem())}+saved")
    binaries = compile_all(trained, PRESETS[gpu], builtin_backward.possible_launches)
    assert len(binaries) == 2
    for binary in binaries:
        check(binary, PRESETS[gpu])
        assert not binary.spilled_bytes
        assert all(".v4." in x for x in re.findall(r"ld\.global\S*", binary.ptx))
        assert "st.global.v4" in binary.ptx
        assert "div.full" not in binary.ptx


def of_a_program(job, device):
    program, specs, given = job
    backward = derivation.backward_of(program, (True,), (True,) * len(specs))
    outputs = [elementwise.Output(i, x.shape, x.dtype) for i, x in enumerate(specs)]
    return [elementwise.launch(epilogue_of(backward.program), [*specs, given], outputs, device)]


@pytest.mark.each_triton
@pytest.mark.parametrize(
    ("function", "shapes", "strides"),
    [
        (lambda x, bias: capped.function(x, bias, 30.0), [(2, 8, 16), (16,)], (16, 32, 1)),
        (every_form, [(5, 7), (5, 7), (7,), (5, 1), ()], (1, 5)),
    ],
)
def test_a_users_function(compile_all, function, shapes, strides):
    program, _, sources = traced(function, *(normal(*x, dtype=torch.bfloat16) for x in shapes))
    specs = list(map(TensorSpec.of, sources))
    (binary,) = compile_all(
        (program, specs, specs[0]._replace(strides=strides)), H100, of_a_program
    )
    check(binary)
    assert binary.spilled_bytes <= 32  # as for any kernel that stores by pointers
