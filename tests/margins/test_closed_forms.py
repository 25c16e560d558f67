"""Rounding, yes/no columns and M-steps, held to SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import copulahmm_jax as ch
from tests import oracle

PARAMETERS = {
    "Normal": {"loc": 1.0, "scale": 2.0},
    "LogNormal": {"loc": 0.5, "scale": 0.75},
    "Exponential": {"rate": 0.25},
    "Gamma": {"concentration": 2.5, "rate": 0.5},
}


def pair(family):
    parameters = PARAMETERS[family]
    return getattr(ch, family)(**parameters), oracle.FAMILIES[family](**parameters)


def on(method, values):
    return jax.device_get(jax.jit(jax.vmap(lambda y: method(y)))(np.array(values, float)))


@pytest.mark.parametrize(
    ("family", "step", "how"),
    [
        ("Normal", 0.1, "down"),
        ("Gamma", 7, "up"),
        *(("Exponential", 1, h) for h in oracle.INTERVALS),
    ],
)
def test_rounded_masses_are_the_intervals_and_sum_to_one(family, step, how):
    margin, law = pair(family)
    rounded, y = ch.Rounded(margin, step, how), step * np.arange(-250, 251)
    low, high = (y + step * end for end in oracle.INTERVALS[how])
    expected = np.where(
        low > law.median(), law.sf(low) - law.sf(high), law.cdf(high) - law.cdf(low)
    )
    masses = np.exp(on(rounded.log_prob, y))
    assert_allclose(masses, expected, rtol=1e-9, atol=1e-290)
    assert_allclose(masses.sum(), 1, rtol=1e-12)
    u = np.array([0.001, 0.2, 0.55, 0.999])
    assert_allclose(on(rounded.quantile, u), y[np.searchsorted(expected.cumsum(), u)], atol=1e-12)


def test_a_rounded_mass_is_exact_far_out():
    margin = ch.Rounded(ch.Exponential(0.25))
    assert_allclose(on(margin.log_prob, [1e6]), -(1e6 - 0.5) / 4 + np.log(-np.expm1(-0.25)), 1e-14)


@pytest.mark.parametrize("p", [0, 1e-300, 0.3, 1])
def test_bernoulli(p):
    margin, law = ch.Bernoulli(p), stats.bernoulli(p)
    with np.errstate(divide="ignore"):
        no, yes = np.log1p(-p), np.log(p)
    assert_allclose(on(margin.log_prob, [0, 1]), [no, yes], rtol=1e-13)
    assert_allclose(on(margin.log_tails, [-1, 0, 1]), [[-np.inf, no, 0], [0, yes, -np.inf]], 1e-13)
    assert_array_equal(on(margin.quantile, [0.1, 0.69, 0.71]), law.ppf([0.1, 0.69, 0.71]))


def test_one_step_with_one_state_is_the_maximum_likelihood_estimate():
    rng = np.random.default_rng(0)
    x, b = rng.gamma(3, 2, 80), rng.random(80) < 0.3
    table = {family: x for family in PARAMETERS} | {"far": 1e9 + x, "b": b, "id": np.arange(80)}
    table["w"] = weights = rng.integers(1, 4, 80)
    table |= {"count": x.round(), "share": x / (5 + x), "grade": np.digitize(x, [3, 7])}
    margins = {family: pair(family)[0] for family in PARAMETERS}
    margins |= {"far": ch.Normal(1e9, 1), "b": ch.Bernoulli(0.9)}
    margins |= {"count": ch.Poisson(1), "share": ch.Beta(2, 2)}
    margins |= {"grade": ch.Categorical([0.2, 0.3, 0.5])}
    model = ch.HMM(ch.Joint(margins), 1, [1], [[1]])
    got = ch.em_step(model, ch.Panel.from_frame(table, id="id", weight="w"))[0].emission.margins
    x, b = np.repeat(x, weights), np.repeat(b, weights)
    assert_allclose([got["Normal"].loc, got["Normal"].scale], [[x.mean()], [x.std()]], 1e-12)
    assert_allclose([got["far"].loc - 1e9, got["far"].scale], [[x.mean()], [x.std()]], 1e-6)
    assert_allclose(got["LogNormal"].loc, np.log(x).mean(), 1e-12)
    assert_allclose(got["LogNormal"].scale, np.log(x).std(), 1e-12)
    assert_allclose(got["Exponential"].rate, 1 / x.mean(), 1e-12)
    assert_allclose(got["b"].probs, b.mean(), 1e-12)
    assert_allclose(got["count"].rate, x.round().mean(), 1e-12)
    assert_allclose(got["grade"].probs[0], np.bincount(np.digitize(x, [3, 7])) / len(x), 1e-12)
    share = np.ravel([got["share"].concentration1, got["share"].concentration0])
    assert_allclose(share, stats.beta.fit(x / (5 + x), floc=0, fscale=1)[:2], 1e-7)
    shape, _, scale = stats.gamma.fit(x, floc=0)
    assert_allclose([got["Gamma"].concentration, got["Gamma"].rate], [[shape], [1 / scale]], 1e-7)


def test_a_rounded_margin_fits_the_interval_likelihood():
    y = np.random.default_rng(0).exponential(1.5, 200).round()

    def cost(rate):
        return -np.log(np.exp(-rate * np.maximum(y - 0.5, 0)) - np.exp(-rate * (y + 0.5))).sum()

    best = optimize.minimize_scalar(cost, bounds=(0.1, 5), options={"xatol": 1e-10})
    model = ch.HMM(ch.Joint({"y": ch.Rounded(ch.Exponential(2.0))}), 1, [1], [[1]])
    data = ch.prepare(model, oracle.sequences(y))
    for _ in range(20):
        model, value = ch.em_step(model, data)
    assert_allclose(model.emission.margins["y"].margin.rate, best.x, 1e-6)
    assert_allclose(value, -best.fun, 1e-12)
