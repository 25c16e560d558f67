"""Levels, zeros, bounds and values that a margin cannot score."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import copulahmm_jax as ch

NAN = np.nan


def alone(margin):
    return ch.HMM(ch.Joint({"y": margin}), 1, [1], [[1]])


def column(*values, **others):
    return ch.Panel.from_frame({"y": list(values), **others})


def test_a_level_that_training_did_not_see():
    fit = ch.fit(alone(ch.Categorical([0.25] * 4)), column(0, 1, 3, 3))
    assert_allclose(fit.model.emission.margins["y"].probs, [[0.25, 0.25, 0, 0.5]], atol=1e-6)
    assert fit.n_parameters == 3
    assert -np.inf < ch.log_likelihood(fit.model, column(2, 0, 0, 0)) < -10
    assert fit.parameters().boundary.tolist()[-4:] == [False, False, True, False]
    with pytest.raises(ch.DataError, match=r"Row 1, column 'y' \(7"):
        ch.log_likelihood(fit.model, column(2, 7))


def test_levels_are_found_once_and_kept():
    model = ch.initialize(alone(ch.Categorical()), column("b", None, "a", "b"), jax.random.key(0))
    assert model.emission.margins["y"].levels == ("a", "b")
    assert set(ch.simulate(model, [50]).y) == {"a", "b"}
    with pytest.raises(ch.DataError, match=r"column 'y' \('c'"):
        ch.prepare(model, column("a", "c"))


def test_probabilities_with_covariates_take_their_levels_and_start_from_the_data():
    data = column(*"aaaabaac", age=range(8))
    model = ch.initialize(alone(ch.Categorical(ch.linear("age"))), data, jax.random.key(0))
    probs = model.emission.margins["y"].probs.baseline
    assert_allclose(probs, [[0.75, 0.125, 0.125]], atol=0.02)


def test_zeros_in_positive_data():
    with pytest.raises(ch.DataError, match=r"1 zero\..*ZeroInflated\(Gamma\(\)\)"):
        ch.prepare(alone(ch.Gamma(2, 1)), column(0, 2))
    found = ch.log_likelihood(alone(ch.ZeroInflated(ch.Gamma(2, 1), 0.25)), column(0, 2))
    assert_allclose(found, -2.980829, atol=1e-6)
    with pytest.raises(ch.DataError, match=r"Row 1.*probs of exactly 1"):
        ch.fit(alone(ch.ZeroInflated(ch.Gamma(2, 1), 1)), column(0, 2))


def test_bounds_and_values_off_the_grid():
    law, margin = stats.weibull_min(1.5, scale=4), ch.Rounded(ch.Weibull(1.5, 4), how="up")
    data = column(3, 3.25, 3, 3, NAN, above=[0, 0, 1, 0, None], below=[0, 0, 0, 1, None])
    found = ch.log_likelihood(alone(ch.Censored(margin, "above", "below")), data, per="row")
    masses = law.cdf([3, 3.25]) - law.cdf([2, 2.25])
    assert_allclose(np.exp(found), [*masses, law.sf(3), law.cdf(3), 1], rtol=1e-12)


@pytest.mark.parametrize(
    ("margin", "value", "message"),
    [
        (ch.Poisson(), 1.5, "multiples of 1"),
        (ch.NegativeBinomial(), -1, "a negative value"),
        (ch.Beta(), 1, r"edge of its range\. .*Rounded"),
        (ch.Beta(), 1.2, "outside 0 to 1"),
        (ch.Weibull(), 0, "ZeroInflated"),
        (ch.ZeroInflated(ch.Rounded(ch.Gamma(), 0.5)), 0.2, "multiples of 0.5"),
        (ch.Rounded(ch.ZeroInflated(ch.Gamma()), 0.5), 0.2, "multiples of 0.5"),
    ],
)
def test_a_value_that_cannot_be_scored_is_named(margin, value, message):
    with pytest.raises(ch.DataError, match=f"Row 1, column 'y'.*{message}"):
        ch.prepare(alone(margin), column(NAN, value))


@pytest.mark.parametrize(("above", "message"), [(None, "flag is blank"), (1, "one bound")])
def test_flags_must_say_one_thing(above, message):
    data = column(1, 2, above=[0, above], below=[0, 1])
    with pytest.raises(ch.DataError, match=f"Row 1.*{message}"):
        ch.prepare(alone(ch.Censored(ch.Gamma(), "above", "below")), data)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ch.Censored(ch.Gamma()), "right_flag or left_flag"),
        (lambda: ch.Censored(ch.Gamma, "flag"), "wraps a margin"),
        (lambda: ch.ZeroInflated(ch.Bernoulli()), "Use it alone"),
        (lambda: ch.ZeroInflated(ch.Rounded(ch.ZeroInflated(ch.Gamma()))), "twice"),
        (lambda: ch.Categorical(levels=["a", "a"]), "different levels"),
        (lambda: ch.Categorical([0.5, 0.5], "abc"), "a list"),
        (lambda: ch.FromTFP("Gumble"), "takes a class"),
        (lambda: ch.FromTFP("Dirichlet"), "family of scalars"),
        (lambda: ch.FromTFP("Gumbel", mean=0), r"\['loc', 'scale'\]"),
        (lambda: ch.FromTFP("Gumbel", scale=-1), "scale"),
        (lambda: ch.FromTFP("Binomial"), "total_count cannot be estimated"),
    ],
)
def test_a_margin_that_makes_no_sense_is_refused(build, message):
    with pytest.raises(ch.ModelError, match=message):
        build()


def test_a_binomial_score_refuses_more_than_its_total():
    model = alone(ch.FromTFP("Binomial", total_count=10, probs=0.3))
    assert model.n_parameters == 1
    expected = stats.binom.logpmf([0, 10], 10, 0.3).sum()
    assert_allclose(ch.log_likelihood(model, column(0, 10)), expected, rtol=1e-12)
    with pytest.raises(ch.DataError, match="Row 1"):
        ch.log_likelihood(model, column(0, 11))
