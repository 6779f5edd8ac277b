"""Where tiles start once they have moved, by the kernel's own functions on plain numbers."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import problem
from triton_gemm.kernels import scheduler
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import edges
from triton_gemm.kernels.scheduler import Tiling

CONFIG = Config.parse("gluon-64x48x64-warps4-stages4-group4")


@pytest.fixture(autouse=True)
def _plain_numbers(monkeypatch):
    language = SimpleNamespace(minimum=min, where=lambda test, yes, no: yes if test else no)
    monkeypatch.setattr(edges, "tl", language)
    monkeypatch.setattr(scheduler, "tl", language)


def corners(lowered, whole_tiles, config=CONFIG):
    """Each tile's matrix, first row and first column."""
    tiling, found = Tiling.of(lowered, config), edges.argument(lowered, config, whole_tiles)
    bottom, right = (edge._replace(last_start=edge.last_start.value) for edge in found)
    for tile in range(tiling.tiles):
        matrix, down, across = scheduler.locate_tile.fn(
            tile, scheduler.tile_order(tiling, config), True
        )
        row, col = down * config.block_m, across * config.block_n // lowered.products
        yield matrix, edges._shifted.fn(tile, row, bottom), edges._shifted.fn(tile, col, right)


def test_every_result_is_written_and_never_by_both_a_cut_tile_and_a_whole_one():
    draw, moved = random.Random(0), np.zeros(2)
    for _ in range(600):
        m, n, batch = draw.randint(1, 700), draw.randint(1, 300), draw.randint(1, 3)
        lowered = problem(f"{m}x{n}x64", batch=str(batch), layout=draw.choice(["nt", "tn"]))
        whole = draw.randint(0, Tiling.of(lowered, CONFIG).tiles)
        written = np.zeros((2, batch, m, n), bool)
        for tile, (matrix, row, col) in enumerate(corners(lowered, whole)):
            assert min(row, col) >= 0
            assert row % 8 == col % 8 == 0
            written[int(tile >= whole), matrix, row : row + 64, col : col + 48] = True
            moved[int(tile >= whole)] += bool(row % 64 or col % 48)
        assert (written[0] ^ written[1]).all()
    assert moved.min() > 500


@pytest.mark.parametrize(
    ("shape", "options", "last"),
    [
        ("131x200x64", {"layout": "nt"}, (72, 152)),
        ("131x200x64", {"layout": "nt", "op": "gated+silu"}, (72, 176)),
        ("136x200x64", {"layout": "tn"}, (72, 152)),
        ("40x40x64", {"layout": "nt"}, (0, 0)),
    ],
)
def test_a_last_tile_ends_within_a_unit_of_the_edge(shape, options, last):
    assert max(corners(problem(shape, **options), 0))[1:] == last


def test_lines_that_start_on_a_sector_stay_on_one():
    padded = problem("144x208x64", layout="tn").with_rows(131)
    assert max(corners(padded, 0))[1] == 80


@pytest.mark.parametrize(
    "options", [{"dtype": "e4m3", "op": "scaled+block"}, {"op": "grouped", "batch": "3"}]
)
def test_tiles_keep_to_their_blocks_of_scales_and_their_groups(options):
    assert edges.argument(problem("200x384x512", layout="nt", **options), CONFIG, 0) == ()
