"""The tuner's heats and final, with a timer that reads from a list."""

from types import SimpleNamespace

import pytest

from tests.support import H100, problem
from triton_gemm.tuning import search, timer

CONFIGS = search.candidates(problem("4096x4096x4096"), H100)
DESIGNS = list(dict.fromkeys(config.unordered for config in CONFIGS))


def times(monkeypatch, heats, final):
    """Each maps a design's place in the model's ranking to its microseconds. Others take 400."""
    readings, entrants = iter([heats, final]), []

    def benchmark(calls, device, **schedule):
        reading = next(readings)
        entrants.append(set(calls))
        return [[reading.get(place, 400)] for place in calls]

    monkeypatch.setattr(timer, "benchmark", benchmark)
    monkeypatch.setattr(timer, "rough_us", lambda call: 200)
    calls = {config: DESIGNS.index(config.unordered) for config in CONFIGS}
    bench = SimpleNamespace(sets=1, torchs_call=lambda: None)
    found, _ = search._time(calls, bench, H100, lambda step: None, graphs=False)
    return DESIGNS.index(min(found, key=found.get).unordered), entrants[-1]


def test_the_models_choice_wins_despite_a_bad_heat(monkeypatch):
    heats, final = {0: 226, 1: 200, 2: 201, 3: 202}, {0: 205, 1: 210, 2: 211, 3: 212}
    assert times(monkeypatch, heats, final) == (0, {0, 1, 2})


@pytest.mark.parametrize(
    ("heats", "finalists"),
    [({0: 300, 1: 200, 2: 201, 3: 202}, {1, 2, 3}), ({0: 210, 1: 200, 2: 230}, {0, 1})],
)
def test_a_slow_design_stays_out_of_the_final(monkeypatch, heats, finalists):
    assert times(monkeypatch, heats, heats) == (1, finalists)


def test_a_near_tie_goes_to_the_models_choice():
    favourite, other = CONFIGS[0], CONFIGS[-1]
    assert search._winner({favourite: 100.9, other: 100}, favourite) == favourite
    assert search._winner({favourite: 101.1, other: 100}, favourite) == other


@pytest.mark.parametrize("shape", ["512x512x64", "2048x4096x64", "100x72x32"])
def test_k_of_one_step_is_not_timed_again_as_if_it_were_split(shape):
    designs = list(search.distinct_designs(problem(shape), H100))[:8]
    assert not [c for c in designs if c.option("stream") or c.option("cluster_k")]
