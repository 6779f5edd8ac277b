"""A Triton on which the Gluon kernel does not import, or does not compile."""

import sys
import warnings

import pytest

from tests.support import H100, problem
from triton_gemm import kernels
from triton_gemm.runtime import compiler
from triton_gemm.runtime.arguments import is_gluon, shared_layout
from triton_gemm.tuning import cost_model, selection
from triton_gemm.tuning.store import Records

SHAPES = ["3000x3000x4000", "16x1024x4096", "4095x4095x4095"]


@pytest.fixture(params=["import", "layout", "compile"])
def broken_gluon(request, monkeypatch):
    def compile_all_but_gluon(source_type, launch, device):
        if is_gluon(launch):
            raise RuntimeError("at 3:4\nno attribute 'warp_specialize'")

    monkeypatch.setattr(kernels.FAMILIES["gluon"], "failure", None)
    monkeypatch.setattr(compiler, "_compile", compile_all_but_gluon)
    if request.param == "import":
        monkeypatch.setitem(sys.modules, "triton_gemm.kernels.gluon.kernel", None)
    elif request.param == "layout":
        kernels.launches(problem(SHAPES[0]), H100, cost_model.rank(problem(SHAPES[0]), H100)[0])
        shared_layout.cache_clear()
        monkeypatch.delattr("triton.experimental.gluon.language.NVMMASharedLayout")


def loaded_kernel(shape, requested=None):
    def load(launches):
        list(compiler.build_in_parallel(launches, H100))
        for launch in launches:
            compiler.build(launch, H100)
        return launches[-1].kernel.__name__

    return selection.first_that_loads(problem(shape), H100, Records(), load, requested)


def test_one_warning_and_then_the_other_kernels(broken_gluon):
    assert {cost_model.rank(problem(shape), H100)[0].kernel for shape in SHAPES} == {"gluon"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {loaded_kernel(shape) for shape in SHAPES} <= {"tma_gemm", "pointer_gemm"}
    (warning,) = caught
    assert "gluon kernel does not build under Triton" in str(warning.message)


def test_a_pinned_gluon_config_falls_back(broken_gluon):
    pinned = cost_model.rank(problem(SHAPES[0]), H100)[0]
    with pytest.warns(UserWarning, match="does not build"):
        assert loaded_kernel(SHAPES[0], pinned) == "tma_gemm"
