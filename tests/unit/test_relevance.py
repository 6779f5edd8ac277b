"""Where a tuning record is used, and where the untuned choice replaces it."""

from dataclasses import replace

import pytest

from tests.support import H100, problem
from triton_gemm.core.device import PRESETS
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model, selection
from triton_gemm.tuning.store import Record, Records

# 1164 rows make one nearly full wave of these tiles, and 1637 a second that is nearly empty.
TILE = Config.parse("gluon-128x192x64-warps8-stages4-group16")
TUNED = problem("1164x2048x2048")


def source(record, lowered, device=H100):
    return next(selection.choices(lowered, device, Records([record]))).source


def test_a_record_serves_another_m_only_where_it_loses_no_ground():
    record = Record.measured(TUNED, H100, TILE, 1.0)
    served = [m for m in range(1000, 2100, 2) if source(record, TUNED.with_rows(m)) == "store"]
    assert 1164 in served
    assert len(served) > 10
    assert min(served) > 1024
    assert max(served) <= 1536  # where its second wave begins


def test_a_record_never_serves_another_kind_of_product():
    record = Record.measured(TUNED, H100, TILE, 1.0)
    for other in (problem("1164x2048x2056"), problem("1164x2048x2048", layout="nn")):
        assert source(record, other) == "model"


@pytest.mark.parametrize("release", ["", "0.1.5"])
def test_an_earlier_releases_record_does_not_hide_a_kernel_that_it_never_timed(release):
    untuned = cost_model.rank(TUNED, H100)[0]
    unraced = replace(Record.measured(TUNED, H100, TILE, 20.0, {TILE: 20.0}), release=release)
    raced = replace(unraced, timings=((TILE, 20.0), (untuned, 21.0)))
    assert [source(record, TUNED) for record in (unraced, raced)] == ["model", "store"]


def test_on_a_gpu_that_the_model_was_not_fitted_to_a_measurement_stands():
    card = PRESETS["a100"]
    record = replace(Record.measured(TUNED, card, cost_model.rank(TUNED, card)[-1], 1), release="")
    assert source(record, TUNED, card) == "store"


def test_the_release_is_saved_with_a_record():
    record = Record.measured(TUNED, H100, TILE, 1.0)
    assert record.release
    assert Record.from_line(record.to_line()) == record
