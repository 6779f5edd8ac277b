import os
from unittest import mock

import pytest
import torch

from tests import interpreting

pytest.register_assert_rewrite("tests.shadow")

# Triton reads this when it is imported. With a GPU, the interpreter tier runs on that instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Tests meet thousands of kinds of product, whose other lengths none of them runs.
os.environ["TRITON_GEMM_WORKERS"] = "0"


def pytest_addoption(parser):
    parser.addoption(
        "--every-config",
        action="store_true",
        help="compile every config for every GPU, and run the cases marked every_config",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-config"):
        left_out = [item for item in items if item.get_closest_marker("every_config")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    if not torch.cuda.is_available():
        interpreting.speed_up()


@pytest.fixture(autouse=True)
def store_path(tmp_path, monkeypatch):
    """Each test has an empty store and no plans."""
    from triton_gemm.dispatch import planning, plans
    from triton_gemm.ops import elementwise
    from triton_gemm.tuning import selection

    path = tmp_path / "store.jsonl"
    monkeypatch.setenv("TRITON_GEMM_STORE", str(path))
    monkeypatch.delenv("TRITON_GEMM_AUTOTUNE", raising=False)
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(selection, "_warned", set())
    planning.without_scratch.cache_clear()
    elementwise.plan_for.cache_clear()
    return path


@pytest.fixture
def limit_scratch(monkeypatch):
    """Give it the bytes that copies may take, and a small product is divided into panels."""
    from triton_gemm.kernels import panels, repack
    from triton_gemm.kernels.hopper import split_fp32

    def forget():
        repack._panels.cache_clear()
        split_fp32.panels_of.cache_clear()

    def limit(size, side_unit=128, depth_unit=256):
        for module in (repack, split_fp32):
            monkeypatch.setattr(module, "scratch_limit", lambda problem: size)
            monkeypatch.setattr(module, "_PARTIAL_SUMS", 0)
        monkeypatch.setattr(split_fp32, "_LEAST_PANEL_SIDE", 1)
        monkeypatch.setattr(panels, "_SIDE_UNIT", side_unit)
        monkeypatch.setattr(panels, "_DEPTH_UNIT", depth_unit)
        forget()

    yield limit
    forget()


@pytest.fixture
def without_the_interpreter(monkeypatch):
    """With no GPU, torch multiplies. For tests of autograd that have too many products."""
    from triton_gemm import runtime

    if runtime.INTERPRETING:
        monkeypatch.setattr(runtime, "device_for", lambda where: None)


@pytest.fixture
def no_fallback(monkeypatch, request):
    """Fails the test if a product goes to torch."""
    from triton_gemm import runtime
    from triton_gemm.core import fallback

    if runtime.INTERPRETING and "without_the_interpreter" in request.fixturenames:
        return

    def only_for_meta(call, multiply=fallback.multiply):
        assert call.tensors[0].is_meta, "torch got a product"
        return multiply(call)

    monkeypatch.setattr(fallback, "multiply", only_for_meta)


@pytest.fixture
def may_enable():
    """`tg.enable()` remembers nothing from other tests, and is off afterwards."""
    import triton_gemm as tg
    from triton_gemm.dispatch import planning, plans

    planning.current_records()
    plans.drop()
    yield
    tg.disable()


@pytest.fixture(params=["extension", "stand-in"])
def each_override(request, monkeypatch):
    """With `kernel.cpp`, and as if it were still being built."""
    from triton_gemm.override import extension
    from triton_gemm.precompile import background, resources

    if request.param == "stand-in":
        running = mock.Mock(has_succeeded=lambda: False, is_running=lambda: True)
        monkeypatch.setattr(extension, "build", lambda: running)
        monkeypatch.setattr(resources, "most_workers", lambda: 1)
        monkeypatch.setattr(background, "_connection", mock.Mock())


@pytest.fixture
def taking_all(may_enable, monkeypatch):
    from tests.overriding import take_all

    take_all(monkeypatch.setattr)


@pytest.fixture
def matmul_settings():
    """torch's float32 settings, restored afterwards."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _leave_gpu_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def ladder():
    """For tests that build the CUDA ladder. CI must not pass by skipping them."""
    from reference_cuda import library

    try:
        library.find_toolkit()
    except RuntimeError as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Gives its output, or for bad input its message."""
    from triton_gemm.cli import main

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        run.stderr = printed.err
        return printed.err if status == 2 else printed.out

    return run
