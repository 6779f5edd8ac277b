"""A kernel that this Triton cannot build costs only the calls that need it, and one warning."""

import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

import triton_gemm as tg
from tests.support import H100, assert_exact, integers, problem, run_python
from triton_gemm import kernels, runtime
from triton_gemm.internals import lookup, triton_internals
from triton_gemm.kernels.hopper import gluon
from triton_gemm.runtime import compiler, public
from triton_gemm.runtime.arguments import shared_layout
from triton_gemm.tuning import cost_model, selection
from triton_gemm.tuning.store import Records

SHAPES = ["3000x3000x4000", "16x1024x4096", "4095x4095x4095"]


@contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [text in str(warning.message) for warning in caught] == [True]


def is_gluon(launch):
    return triton_internals.is_gluon(launch.kernel)


@pytest.fixture
def failing(monkeypatch):
    """Nothing is really compiled. Gives the attempts; its `when` says which of them fail."""

    class Attempts(list):
        when = staticmethod(lambda launch: False)

    def pretend(launch, variant, device):
        attempts.append(launch)
        if attempts.when(launch):
            raise RuntimeError("at 3:4\nno attribute 'warp_specialize'")

    attempts = Attempts()
    monkeypatch.setattr(compiler, "_compile", pretend)
    monkeypatch.setattr(compiler, "_failures", {})
    return attempts


@pytest.fixture
def without_clusters(monkeypatch):
    monkeypatch.delitem(kernels.FAMILIES, "cluster")


def loaded_kernel(shape, requested=None, **fields):
    def load(launches):
        for launch in launches:
            compiler.build(launch, H100)
        return launches[-1].kernel.__name__

    lowered = problem(shape, **fields)
    return selection.first_that_loads(lowered, H100, Records(), load, requested)[1]


@pytest.mark.usefixtures("without_clusters")
@pytest.mark.parametrize("stage", ["layout", "compile"])
def test_one_warning_and_then_the_other_kernels(stage, failing, monkeypatch):
    assert {cost_model.rank(problem(shape), H100)[0].kernel for shape in SHAPES} == {"gluon"}
    if stage == "compile":
        failing.when = is_gluon
    else:
        kernels.launches(problem(SHAPES[0]), H100, cost_model.rank(problem(SHAPES[0]), H100)[0])
        shared_layout.cache_clear()
        compiler._descriptor_type.cache_clear()
        monkeypatch.setattr(lookup, "missing", set())
        monkeypatch.delattr("triton.experimental.gluon.language.NVMMASharedLayout")
    with one_warning("gluon kernel does not build for"):
        assert {loaded_kernel(shape) for shape in SHAPES} <= {"tma_gemm", "pointer_gemm"}


def test_a_gluon_that_does_not_import():
    script = f"""
import sys
sys.modules["triton_gemm.kernels.hopper.gluon.kernel"] = None
from triton_gemm.core.device import PRESETS
from triton_gemm.workloads.case import Case
from triton_gemm.tuning import cost_model
for shape in {SHAPES}:
    for dtype in ("bf16", "fp32"):
        ranked = cost_model.rank(Case.parse_shape(shape, dtype=dtype).problem(), PRESETS["h100"])
        assert ranked and not {{"gluon", "cluster", "planes"}} & {{c.kernel for c in ranked}}
"""
    assert run_python("-W", "always", "-c", script).stderr.count("does not import under") == 1


def test_the_gluon_kernel_stands_in_for_the_cluster_kernel(failing):
    assert loaded_kernel("787x8192x2048") == "cluster_gemm"
    failing.when = lambda launch: launch.needs_direct_launcher
    with one_warning("cluster kernel does not build for"):
        assert loaded_kernel("787x8192x2048") == "gluon_gemm"


def test_a_triton_that_is_too_new_for_the_direct_launcher_has_no_cluster_kernel(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    assert "cluster" not in {config.kernel for config in cost_model.rank(problem(SHAPES[0]), H100)}


@pytest.mark.usefixtures("without_clusters")
def test_a_pinned_config_that_does_not_build_gives_way(failing):
    failing.when = is_gluon
    with one_warning("does not build"):
        assert loaded_kernel(SHAPES[0], cost_model.rank(problem(SHAPES[0]), H100)[0]) == "tma_gemm"


def test_a_descriptor_that_refuses_float64_spares_other_products(monkeypatch):
    """As Gluon's does in Triton 3.7, where the public launcher makes one."""
    from triton.experimental.gluon.nvidia import hopper

    def descriptor(base, *fields):
        if base.itemsize == 8:
            raise AssertionError("the dtype must have 8, 16 or 32 bits")
        return type("Descriptor", (), {})()

    def loaded(dtype):
        def load(launches):
            public.runner(launches[-1], {(launches[-1].programs, 1, 1): None})
            return launches[-1].kernel.__name__

        lowered = problem("4096x4096x4096", dtype=dtype, layout="nn")
        return selection.first_that_loads(lowered, H100, Records(), load)[1]

    monkeypatch.setattr(hopper, "TensorDescriptor", descriptor)
    with one_warning("8, 16 or 32 bits"):
        found = [loaded(dtype) for dtype in ("fp64", "tf32", "fp32", "fp64")]
    assert found == ["pointer_gemm", "gluon_gemm", "gluon_gemm", "pointer_gemm"]
    assert gluon.FAMILY.failure is None


@pytest.mark.usefixtures("without_clusters")
def test_a_failure_is_tried_again_but_not_for_ever(failing):
    failing.when = is_gluon
    with one_warning("does not build"):
        loaded_kernel(SHAPES[0])
        failing.when = lambda launch: False
        assert loaded_kernel(SHAPES[0]) == "gluon_gemm"
        failing.when = is_gluon
        assert {loaded_kernel(SHAPES[0]) for _ in range(5)} == {"tma_gemm"}
    assert sum(map(is_gluon, failing)) == 3


def test_torch_computes_a_product_for_which_nothing_builds(monkeypatch):
    def refuse(launches, device, where, names):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(runtime, "prepare", refuse)
    x, weight = integers(4, 6).requires_grad_(), integers(3, 6)
    with one_warning("Failed to find C compiler"):
        for _ in range(3):
            assert_exact(tg.linear(x.detach(), weight), x.detach(), weight.T)
        tg.linear(x, weight, activation="silu").sum().backward()
    exact = x.detach().double().requires_grad_()
    torch.nn.functional.silu(exact @ weight.double().T).sum().backward()
    torch.testing.assert_close(x.grad, exact.grad.half(), atol=0.01, rtol=0.01)
    with tg.batch_invariant(), pytest.raises(RuntimeError, match="no kernel builds"):
        tg.linear(x, weight)


def test_a_gpu_that_is_newer_than_the_assembler_goes_to_torch(monkeypatch):
    def compile_nothing(source, target, options):
        raise PTXASError("`ptxas` stderr:\nptxas fatal   : 'sm_990a' is not defined\n\nRepro: ...")

    monkeypatch.setattr(triton, "compile", compile_nothing)
    monkeypatch.setattr(triton.compiler, "ASTSource", lambda *args, **options: None)
    monkeypatch.setattr(runtime, "INTERPRETING", False)
    monkeypatch.setattr(runtime, "probe_gpu", lambda index: replace(H100, capability=990))
    with one_warning("'sm_990a' is not defined), so torch computes"):
        assert [runtime.device_for(torch.device("cuda", 0)) for _ in range(2)] == [None, None]


BUILD = """
import os, pwd, sys
if "HOME" not in os.environ:
    pwd.getpwuid = lambda uid: {}[uid]
from triton_gemm.cli import main
main(["store", "merge", sys.argv[1]])
main(["precompile", "8x8x8", "--gpu", "h100"])
"""


@pytest.mark.parametrize("home", ["/proc/self/read-only", None])
def test_with_no_usable_home_each_error_names_its_variable(home, tmp_path, monkeypatch):
    for name in ("HOME", "TRITON_HOME", "TRITON_CACHE_DIR", "TRITON_GEMM_STORE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    (source := tmp_path / "empty.jsonl").touch()
    variables = {"PYTHONPATH": ":".join(sys.path)} | ({"HOME": home} if home else {})
    done = run_python("-c", BUILD, source, interpret=False, cwd=tmp_path, **variables)
    assert "set TRITON_GEMM_STORE" in done.stderr
    assert "Set TRITON_CACHE_DIR" in done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == [source]
