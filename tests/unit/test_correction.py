"""The network that corrects the cost model's formula."""

from statistics import geometric_mean

import numpy as np
import pytest

from bench import fit, survey, train
from tests.support import H100, problem
from triton_gemm.core.device import PRESETS
from triton_gemm.tuning import correction, cost_model, search


@pytest.fixture
def switch_off(monkeypatch):
    def switch():
        monkeypatch.setattr(cost_model, "_corrections", lambda *_: 1)
        monkeypatch.setattr(cost_model, "_rankings", {})

    return switch


def test_it_improves_the_choice_on_shapes_that_it_has_not_seen(switch_off):
    corrected = survey.scores("held-out")
    switch_off()
    # The survey times what the corrected model finds plausible. Any other choice scores near 0.
    pairs = [
        pair for pair in zip(corrected, survey.scores("held-out"), strict=True) if pair[1] > 0.01
    ]
    assert len(pairs) >= 95
    with_it, without = map(geometric_mean, zip(*pairs, strict=True))
    assert with_it > without > 0.9


@pytest.mark.parametrize("gpu", ["h100", "a100"])
@pytest.mark.parametrize("shape", ["1x1x1", "300x200x5000", f"{2**30}x7x{2**30}"])
def test_it_at_most_doubles_or_halves_a_time_and_only_on_hopper(gpu, shape, switch_off):
    corrected = dict(cost_model.predictions(problem(shape), PRESETS[gpu]))
    switch_off()
    plain = dict(cost_model.predictions(problem(shape), PRESETS[gpu]))
    assert all(0.499 < corrected[config] / us < 2.001 for config, us in plain.items())
    assert (corrected == plain) == (gpu != "h100" or "1073741824" in shape)


def test_stream_k_that_cuts_nothing_is_still_known_as_the_plain_design():
    for shape in ("512x512x64", "2048x4096x64", "100x72x32"):
        designs = search.distinct_designs(problem(shape), H100)
        assert not [config for config in list(designs)[:8] if config.option("stream")]


def test_a_saved_network_gives_what_it_learnt(tmp_path, monkeypatch, request):
    """The first column is a path, which the last rows do not take. The second is far from 0."""
    sizes = np.linspace(100, 110, 64)
    features, missed = np.stack([sizes < 109, sizes], axis=1), 0.1 * abs(sizes - 105) - 0.2
    monkeypatch.setattr(correction, "NETWORK", tmp_path / "network.json")
    monkeypatch.setattr(train, "_STEPS", 200)
    request.addfinalizer(cost_model.forget)
    network = train.train(["a path"], features, missed, np.arange(64) % 2, np.ones(64))
    fit.save(correction.NETWORK, network._asdict())
    cost_model.forget()

    factors = correction.network().factors(features[:, :1], features[:, 1:])
    np.testing.assert_allclose(np.log(factors), missed * features[:, 0], atol=0.04)
    assert correction.network().factors(features[:1, :1], np.array([[-1e6]])) == factors[0]


def test_a_side_longer_than_any_it_has_seen_is_left_to_the_formula(switch_off):
    def predictions():
        return [dict(cost_model.predictions(problem(f"16x{n}x4096"), H100)) for n in (8192, 2**17)]

    within, beyond = predictions()
    switch_off()
    assert [within == predictions()[0], beyond == predictions()[1]] == [False, True]
