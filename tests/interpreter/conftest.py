import pytest

from tests.shadow import Shadow
from triton_gemm import runtime


@pytest.fixture(autouse=True)
def _through_the_direct_launcher_too(monkeypatch):
    """The interpreter has a launcher of its own, so nothing else tries the GPU's on these calls."""
    if runtime.INTERPRETING:
        Shadow(monkeypatch)
