import pytest

from triton_gemm import kernels, runtime


def pytest_runtest_setup(item):
    if runtime.INTERPRETING:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _gluon_still_works():
    """Once it has given up, a test of every config would pass without it."""
    yield
    gluon = kernels.FAMILIES["gluon"]
    failure, gluon.failure = gluon.failure, None
    assert failure is None
