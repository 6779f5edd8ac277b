import pytest

from triton_gemm import runtime


def pytest_runtest_setup(item):
    if runtime.INTERPRETING:
        pytest.skip("needs a GPU")
