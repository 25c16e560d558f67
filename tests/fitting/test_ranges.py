"""The ranges that a fit keeps. `tests/cli/test_risks.py` follows them through a file."""

import numpy as np

import copulahmm_jax as ch
from copulahmm_jax.fitting.ranges import is_far_outside, ranges_of


def test_a_range_holds_the_data_closely_at_any_scale():
    rng, model = np.random.default_rng(0), ch.HMM(ch.Joint({"y": ch.Normal()}), 1)
    for _ in range(200):
        y = (rng.normal(size=5) + rng.choice([0, 3, -2000])) * 10.0 ** rng.integers(-9, 9)
        low, high = ranges_of(model, ch.Panel.from_frame({"y": [*y, None]}))["y"]
        assert 0 < y.min() - low < 0.1 * np.ptp(y) and 0 < high - y.max() < 0.1 * np.ptp(y)
        assert not is_far_outside(y, low, high).any()


def test_only_columns_of_numbers_have_a_range():
    margins = {"y": ch.Normal(ch.linear("lag(x) + C(ward)")), "grade": ch.Categorical()}
    table = {"y": [0, 0, 0], "x": [1995, 2003, 2001], "ward": [1, 2, 2], "grade": [1, 2, 3]}
    model, panel = ch.HMM(ch.Joint(margins), 1), ch.Panel.from_frame(table)
    assert ranges_of(model, panel) == {"x": (1995, 2003), "y": (0, 0)}


def test_far_is_a_quarter_of_the_width_or_of_its_logarithm():
    values = np.array([-26, -24, 124, 126, np.nan])
    assert is_far_outside(values, 0, 100).tolist() == [True, False, False, True, False]
    values = np.array([0, 0.09, 0.11, 12_000])
    assert is_far_outside(values, 1, 10_000).tolist() == [True, True, False, False]
