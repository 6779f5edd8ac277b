"""The tile order of a symmetric product."""

import numpy as np
import pytest

from triton_gemm.kernels import triangle
from triton_gemm.kernels.config import Config


class Numbers(np.ndarray):
    def to(self, dtype):
        return self.astype(dtype)


@pytest.mark.parametrize("block", [(128, 128), (128, 256), (256, 128), (128, 208), (192, 128)])
@pytest.mark.parametrize("group", [1, 4, 16])
def test_each_tile_that_reaches_the_lower_triangle_comes_once(block, group, monkeypatch):
    monkeypatch.setattr(triangle.tl, "minimum", np.minimum)
    block_m, block_n = block
    config = Config.parse(f"gluon-{block_m}x{block_n}x64-warps8-stages4-group{group}")
    for side in (1, 128, 129, 896, 1000, 3329, 8192):
        order = triangle.Triangle.of(side, config)
        tiles = np.arange(2 * order.tiles).view(Numbers)
        found = triangle.locate_tile.fn(tiles, order, True, block_m, block_n)
        assert sorted(zip(*found, strict=True)) == [
            (matrix, row // block_m, col // block_n)
            for matrix in range(2)
            for row in range(0, side, block_m)
            for col in range(0, min(row + block_m, side), block_n)
        ]
