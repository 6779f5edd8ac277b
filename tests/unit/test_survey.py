"""What a second survey of a shape times."""

import pytest

from bench import survey
from tests.support import H100, problem


def test_only_a_promising_design_that_is_missing_is_timed_beside_a_few_known_ones():
    lowered = problem("1000x2000x3000")
    everything = survey.to_time(lowered, H100, {})
    assert everything == survey.plausible(lowered, H100)
    assert survey.to_time(lowered, H100, dict.fromkeys(everything, 1.0)) == []
    unpromising = [config for config in everything if config.kernel == "gluon"][-1]
    assert survey.to_time(lowered, H100, {c: 1.0 for c in everything if c != unpromising}) == []
    assert survey.to_time(lowered, H100, dict.fromkeys(everything[1:], 1.0)) == everything[:4]


def test_earlier_times_are_put_on_the_scale_of_later_ones():
    merged = survey._updated({"a": 10, "b": 20, "c": 30}, {"a": 11, "b": 22, "d": 5})
    assert merged == pytest.approx({"a": 11, "b": 22, "c": 33, "d": 5})
