"""Which products are divided into chunks, and where."""

import pytest

from tests.support import H100, chunks_in, problem
from triton_gemm import kernels
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import launch_chunks
from triton_gemm.tuning import cost_model

CONFIG = Config.parse("gluon-128x256x64-warps8-stages4-group16")


@pytest.mark.parametrize(
    ("shape", "fields", "has_chunks"),
    [
        ("12000x12000x12008", {}, True),
        ("12000x12001x12032", {}, True),  # only the stores are slow
        ("12001x12032x12032", {"layout": "tn"}, True),  # the copy's last tile is off its lines
        ("16384x16384x16384", {"dtype": "e4m3", "op": "scaled+row"}, True),
        ("16384x16384x16384", {}, False),
        ("16383x16384x16384", {}, False),
        ("40000x40000x2056", {}, False),  # a wave's blocks fit L2
        ("4000x4000x12008", {}, False),  # too short to drift
        ("8x4000000x12008", {}, False),
    ],
)
def test_only_long_products_with_an_uneven_pace_have_them(shape, fields, has_chunks):
    lowered = problem(shape, **fields)
    config = next(c for c in cost_model.rank(lowered, H100) if c.kernel == "gluon")
    count = chunks_in(kernels.launches(lowered, H100, config))
    assert (count > 1) == has_chunks


@pytest.mark.parametrize("tiles", [0, 1, 132, 133, 1000, 132 * 40, 10**6])
@pytest.mark.parametrize("k", [12008, 2**20 + 8])
def test_they_take_each_tile_once_in_full_waves(tiles, k):
    found = launch_chunks.of(problem(f"12000x12000x{k}"), H100, CONFIG, tiles, programs=132)
    assert [tile for chunk in found for tile in chunk] == list(range(tiles))
    assert all(len(chunk) >= 132 and len(chunk) % 132 == 0 for chunk in found[:-1])
    assert found[-1] or not tiles
    assert len(found) <= launch_chunks._MOST_CHUNKS
