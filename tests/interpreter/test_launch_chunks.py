"""Products that take several launches, each for some of the waves."""

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    among_nans,
    assert_exact,
    assert_only_wrote,
    chunks_in,
    integers,
    launches_of,
    nans,
    of_family,
    stream_k_of,
)
from triton_gemm.kernels.hopper import launch_chunks

each_persistent_family = pytest.mark.parametrize("family", ["tma", "gluon", "gluon stream"])


@pytest.fixture(autouse=True)
def three_chunks(monkeypatch):
    monkeypatch.setenv("TRITON_GEMM_SM_LIMIT", "3")
    monkeypatch.setattr(launch_chunks, "_wanted", lambda *_: 3)


def square_tile(family, configs, side=64):
    return next(c for c in of_family(family, configs) if c.block_m == c.block_n == side)


@each_persistent_family
def test_every_tile_is_written(family):
    """The tenth tile is alone in its wave, and so is cut where the config allows that."""
    a, b, out = integers(83, 2048), integers(2048, 264), among_nans(nans(83, 264))
    config = square_tile(family, tg.configs(tg.matmul, a, b, out=out))
    launches = launches_of(config, a, b, out=out)
    assert len(launches) == 3
    assert not config.option("stream") or stream_k_of(launches[-1]).splits > 1
    assert_exact(tg.matmul(a, b, out=out, config=config), a, b)
    assert_only_wrote(out)


@each_persistent_family
def test_an_update_in_place_adds_once(family):
    a, b, c = integers(83, 2048), integers(2048, 264), integers(83, 264)
    expected = (c + a.float() @ b.float()).half()
    config = square_tile(family, tg.configs(tg.addmm, c, a, b, out=c))
    assert torch.equal(tg.addmm(c, a, b, out=c, config=config), expected)


@pytest.mark.parametrize(
    ("family", "dtype", "side"), [("gluon repack", torch.half, 64), ("planes", torch.float, 128)]
)
def test_every_leg_reads_the_copies(family, dtype, side):
    a, b = integers(259, 263, dtype=dtype), integers(263, 391, dtype=dtype)
    config = square_tile(family, tg.configs(tg.matmul, a, b), side)
    assert chunks_in(launches_of(config, a, b)) == 3
    assert_exact(tg.matmul(a, b, config=config), a, b)
