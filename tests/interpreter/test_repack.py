"""Unaligned operands, copied into padded rows ahead of each family."""

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    among_nans,
    assert_exact,
    assert_only_wrote,
    config_of,
    forced,
    integers,
    launches_of,
    nans,
    problem,
)
from triton_gemm.kernels import repack
from triton_gemm.workloads.case import LAYOUTS

each_family = pytest.mark.parametrize("family", ["pointer repack", "tma repack", "gluon repack"])


@each_family
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("unaligned", ["a", "b", "ab"])
def test_every_layout(family, layout, unaligned):
    a = among_nans(integers(37, 261), layout[0], offset="a" in unaligned)
    b = among_nans(integers(261, 24), layout[1], pad=1 if "b" in unaligned else 8)
    if "b" in unaligned:
        b = among_nans(b, layout[1], offset=3)
    out = among_nans(nans(37, 24))
    assert_exact(forced(family, a, b, out=out), a, b)
    assert_only_wrote(out)


@pytest.mark.parametrize("family", ["pointer repack", "gluon repack"])
@pytest.mark.parametrize("layout", "nt")
def test_an_unaligned_output(family, layout):
    a, b = integers(2, 131, 67), integers(2, 67, 45)
    out = among_nans(nans(2, 131, 45), layout, pad=3, offset=1)
    assert_exact(forced(family, a, b, out=out), a, b)
    assert_only_wrote(out)


@each_family
@pytest.mark.parametrize(
    "view",
    [
        lambda: integers(19, 2 * 33)[:, ::2],
        lambda: integers(2 * 33, 2 * 19)[::2, ::2].T,
        lambda: integers(34)[1:][None],
    ],
    ids=["every other column", "by columns", "one row"],
)
def test_any_strides(family, view):
    a, b = view(), integers(33, 16)
    assert_exact(forced(family, a, b), a, b)


@pytest.mark.parametrize("family", ["pointer repack", "gluon repack"])
def test_a_broadcast_operand_is_copied_once(family):
    a, b = integers(3, 1, 17, 33), integers(1, 5, 33, 9)
    config = config_of(family, a, b)
    assert launches_of(config, a, b)[0].scratch_bytes < 2 * (3 * 17 * 40 + 5 * 33 * 16) + 256
    assert_exact(tg.matmul(a, b, config=config), a, b)


@pytest.mark.parametrize("family", ["pointer repack", "gluon repack"])
def test_float64(family):
    a, b = integers(35, 17, dtype=torch.float64) + 2**-30, integers(17, 19, dtype=torch.float64)
    assert_exact(forced(family, a, b), a, b)


def test_aligned_operands_are_not_repacked():
    config, a = config_of("pointer repack", integers(16, 17), integers(17, 16)), integers(16, 16)
    with pytest.raises(ValueError, match="none is repacked"):
        tg.mm(a, a, config=config)


@each_family
def test_rows_that_start_in_mid_sector(family):
    a, b = integers(24, 264), integers(2048, 264).T
    assert_exact(forced(family, a, b), a, b)


@pytest.mark.parametrize(
    ("shape", "options", "pitches"),
    [
        ("1000x4096x1032", {}, (1088, 1032)),
        ("4096x1000x1032", {}, (1032, 1088)),
        ("4096x4096x1032", {}, (1088, 1032)),
        ("4096x1000x1032", {"op": "gated+silu"}, (1032, 1088)),
        ("4096x4096x1028", {"dtype": "tf32"}, (1056, 1028)),
        ("1000x1000x1032", {}, None),  # too few uses
        ("4096x4096x1040", {}, None),  # on sectors already
        ("4096x4096x72", {}, None),  # a copy of short rows would be no better
        ("4096x4096x1026", {"dtype": "fp64"}, None),
    ],
)
def test_only_the_more_used_operand_is_moved_onto_sectors(shape, options, pitches):
    seen = next(iter(repack.repacked(problem(shape, layout="nt", **options), repack.USUAL)), None)
    assert (seen and (seen.a.row_stride, seen.b.col_stride)) == pitches
    assert not seen or not seen.up or seen.up.lies_like(seen.b)


@pytest.mark.parametrize(
    ("precision", "layouts", "way", "turned"),
    [
        ("ieee", "nt", repack.USUAL, "nn"),
        ("ieee", "tt", repack.USUAL, "tn"),
        ("tf32", "tn", repack.USUAL, "tt"),
        ("tf32", "tn", repack.TRANSPOSING_A, "nn"),
    ],
)
def test_float32_is_turned_where_it_lies_the_wrong_way(precision, layouts, way, turned):
    a = among_nans(integers(3, 21, 70, dtype=torch.float32), layouts[0])
    b = among_nans(integers(3, 70, 67, dtype=torch.float32), layouts[1])
    configs = tg.configs(tg.bmm, a, b, precision=precision)
    best = {c.kernel: c for c in configs[::-1] if c.option("repack") == way}
    assert best
    for config in best.values():
        assert_exact(tg.bmm(a, b, config=config, precision=precision), a, b)
    (seen,) = repack.repacked(problem("20x68x72", dtype=precision, layout=layouts), way)
    assert seen.a.layout + seen.b.layout == turned
    assert not repack.repacked(problem("20x68x72", dtype=precision, layout=turned), way)


def test_a_matrix_that_repeats_its_elements_is_not_repacked():
    for a in (integers(1, 1).expand(512, 64), integers(575).unfold(0, 64, 1)):
        assert not any(c.option("repack") for c in tg.configs(tg.mm, a, integers(64, 64)))
