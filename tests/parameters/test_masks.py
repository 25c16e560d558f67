import equinox as eqx
import numpy as np
import pytest

import copulahmm_jax as ch


@pytest.mark.parametrize("where", [0, 1, [0], [1], [0, 1, 2], [0.5, 0, 1], "first", {0}])
def test_positions_are_not_taken_for_a_mask(where):
    with pytest.raises(ch.ModelError, match="not positions"):
        ch.fixed([0.0, 1.0, 2.0], where=where)


@pytest.mark.parametrize("where", [[False, True, False], [0, 1, 0], np.eye(3)[1]])
def test_a_mask_holds_the_entries_that_it_marks(where):
    assert ch.Poisson(ch.fixed([1, 2, 3], where)).is_free("rate").tolist() == [True, False, True]


def _normal(loc):
    return ch.HMM(ch.MultivariateNormal(["a", "b"], loc=loc), 3)


def _rates(rates):
    return ch.HMM(ch.Joint({"a": ch.Normal()}), 2, None, ch.ContinuousTime(rates), "died")


@pytest.mark.parametrize(
    ("build", "spelled_out"),
    [
        (lambda value: _normal(ch.shared(value)), [0.2, 0.2]),
        (lambda value: _normal(ch.fixed(ch.shared(value))), [0.2, 0.2]),
        (lambda value: _normal(ch.linear("x", coefficients={"x": ch.shared(value)})), [0.2, 0.2]),
        (lambda value: _rates(ch.shared(value)), [0.2] * 3),
    ],
)
def test_one_shared_number_stands_for_every_entry_of_a_vector(build, spelled_out):
    assert eqx.tree_equal(build(0.2), build(spelled_out))
