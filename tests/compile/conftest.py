import re

import pytest

from tests.compile.toolchain import accesses_before_waiting, toolchain
from tests.support import H100
from triton_gemm import kernels


@pytest.fixture(scope="session")
def compile_all():
    with toolchain() as compile_all:
        yield compile_all


@pytest.fixture(scope="session")
def build(compile_all):
    """Compile, and check what must hold for every binary."""

    def checked(lowered, device, config, *, known_to_spill=False):
        *copies, product = compile_all(lowered, device, config)
        seen = kernels.first_panel(lowered, config)
        bound = kernels.FAMILIES[config.kernel].shared_bytes(seen, device, config)
        assert product.shared_bytes <= bound <= device.shared_bytes
        for binary in (*copies, product):
            assert "serialized" not in binary.ptxas_log  # wgmma, warnings C7510 and on
            assert re.search(rf"\.target sm_{device.capability}", binary.ptx)
            if device.capability >= H100.capability:
                assert not accesses_before_waiting(binary.ptx)
        # ptxas spills a few addresses in some tiles; which ones changes by version.
        by_tma = re.search(r"cp\.async\.bulk\.tensor\.\dd\.global", product.ptx)
        spilled, allowed = (
            product.spilled_bytes,
            0 if by_tma and lowered.arithmetic != "fp64" else 32,
        )
        for copy in copies:  # refused tiles are rare, and their kernel has many jobs
            assert copy.spilled_bytes <= 128 * ("serve_refused_tiles" in copy.ptx)
        known = 64 * known_to_spill
        if config.kernel == "planes":  # three accumulators push out what is used once a tile
            allowed = 64
        if allowed < spilled <= known:
            pytest.xfail(f"this Triton spills {spilled} bytes")
        assert spilled <= allowed
        return product

    return checked
