"""Margins read traced arrays as they read tables."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import copulahmm_jax as ch
from copulahmm_jax.parameters.part import expand

NAN = np.nan
GRADES = ch.Categorical([[0.2, 0.3, 0.5]], levels=[30, 0.5, 10])


def from_arrays(margin, **columns):
    arrays = {name: np.array([values], float) for name, values in columns.items()}
    return jax.jit(lambda arrays: margin.from_arrays(arrays, "y"))(arrays)


def in_first_state(margin):
    return jax.tree.map(lambda leaf: leaf[0], expand(margin))


@pytest.mark.parametrize(
    "margin",
    [
        ch.Normal(),
        GRADES,
        ch.Censored(GRADES, "above", "below"),
        ch.ZeroInflated(ch.Rounded(ch.Censored(ch.Gamma(), left_flag="below"), 0.5)),
    ],
)
def test_arrays_read_as_the_table_does_and_are_written_back(margin):
    columns = {"y": [10, NAN, 30, 0.5], "above": [1, NAN, 0, 0], "below": [0, 1, 1, 0]}
    panel, (values, sides) = ch.Panel.from_frame(columns), from_arrays(margin, **columns)
    assert_array_equal(values[0], margin.from_panel(panel, "y"))
    assert_array_equal(None if sides is None else sides[0], margin.sides_from_panel(panel, "y"))
    written = jax.jit(lambda values: margin.to_arrays(values, "y"))(values)
    assert_array_equal(written["y"][0], columns["y"])
    again, sides = margin.from_arrays(written, "y")
    assert_array_equal(again, values)
    assert sides is None or not sides.any()


def test_text_levels_are_given_as_their_codes():
    margin = ch.Categorical(levels=["mild", 7, "severe"])
    values, _ = from_arrays(margin, y=[2, 0, NAN, 7])
    assert_array_equal(values[0], [2, 0, NAN, -1])
    assert_array_equal(margin.to_arrays(values[0, :3], "y")["y"], [2, 0, NAN])


@pytest.mark.parametrize("margin", [GRADES, ch.Bernoulli([0.5])])
def test_a_value_that_is_no_level_has_probability_0(margin):
    values, _ = from_arrays(margin, y=[-1, 0.4, 2, 31, np.inf])
    assert_array_equal(jax.vmap(in_first_state(margin).log_prob)(values[0]), -np.inf)


def test_a_bound_that_a_table_would_refuse_has_probability_0():
    margin = ch.Censored(GRADES, "above", "below")
    values, sides = from_arrays(margin, y=[5, 30, 30, 30], above=[1, NAN, 2, 1], below=[0, 0, 0, 1])
    assert_array_equal(sides, 1)
    assert_array_equal(jax.vmap(in_first_state(margin).log_tails)(values[0])[1], -np.inf)


def test_arrays_need_known_levels():
    with pytest.raises(ch.ModelError, match="has `levels`"):
        from_arrays(ch.Categorical(), y=[0])
