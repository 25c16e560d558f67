"""A penalty stays only where there is no interior maximum."""

import jax
import numpy as np
import pytest

import copulahmm_jax as ch
from copulahmm_jax.engine.maximisation import shorten
from copulahmm_jax.fitting.degeneracy import reset_scales

OUTLIERS = np.array([999.0, 1000, 1001])
BULK = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize("tol", [1e-6, 0])
def test_a_small_distant_cluster_keeps_its_own_variance(tol):
    data = ch.Panel.from_arrays(np.r_[BULK[:100], OUTLIERS, BULK[100:]])
    model = ch.HMM(ch.Joint({"x0": ch.Normal()}), 2)
    fit = ch.fit(model, data, restarts=2, tol=tol, max_iter=60)
    scale = fit.model.emission.margins["x0"].scale
    np.testing.assert_allclose(scale, [BULK.std(), OUTLIERS.std()], rtol=1e-6)
    assert not any("collapsed" in note for note in fit.warnings)


def test_one_outlier_does_not_widen_a_shared_scale():
    data = ch.Panel.from_arrays(np.r_[BULK[:100], 1000, BULK[100:]])
    fit = ch.fit(ch.HMM(ch.Joint({"x0": ch.Normal(scale=ch.shared())}), 2), data, restarts=4)
    expected = np.sqrt(BULK.var() * 200 / 201)
    np.testing.assert_allclose(fit.model.emission.margins["x0"].scale, expected, rtol=1e-6)


def test_a_start_must_have_the_models_constraints():
    def with_fixed(loc):
        return ch.HMM(ch.Joint({"x0": ch.Normal(ch.fixed(loc))}), 1)

    with pytest.raises(ch.ModelError, match="loc"):
        ch.fit(with_fixed(0), ch.Panel.from_arrays(BULK), restarts=[with_fixed(1)])


def test_a_stationary_chain_that_never_switches_converges():
    x = np.random.default_rng(0).normal(np.repeat([0, 3], 100))
    emission = ch.Joint({"x0": ch.Normal([0, 3], 1)})
    model = ch.HMM(emission, initial="stationary", transitions=[[0.9, 0.1], [0.1, 0.9]])
    fit = ch.fit(model, ch.Panel.from_arrays(x, [5] * 40))
    assert fit.converged
    np.testing.assert_allclose(fit.model.initial.probs, 0.5, atol=1e-3)


def test_a_collapsed_correlation_starts_again_and_nothing_else_does():
    def coupled(loc, correlation):
        margins = {"a": ch.Normal(loc, 1), "b": ch.Normal(0, 1)}
        return ch.HMM(ch.Joint(margins, ch.GaussianCopula(correlation)), None, [1, 0], np.eye(2))

    singular, start = coupled([5, 6], [-0.999997, 0.4]), coupled([0, 1], [0.1, 0])
    emission = reset_scales(singular, start, [np.array([True, False])]).emission
    np.testing.assert_allclose(emission.copula.correlation[:, 0, 1], [0.1, 0.4])
    np.testing.assert_allclose(emission.margins["a"].loc, [5, 6])


def test_a_step_that_is_not_finite_is_not_taken():
    model = ch.HMM(ch.Joint({"y": ch.Weibull(2, 3)}), 1, [1], [[1]])
    proposal = jax.tree.map(lambda leaf: leaf * np.nan, model)
    assert shorten(model, proposal, 0.0, lambda trial: np.nan)[0] == model


def test_an_unfinished_fit_names_the_coefficient_that_runs_away():
    x = np.linspace(-1, 1, 20)
    model = ch.HMM(ch.Joint({"y": ch.Bernoulli(ch.linear("x", 0.5, {"x": 30}))}), 1, [1], [[1]])
    fit = ch.fit(model, ch.Panel.from_frame({"x": x, "y": x > 0}), max_iter=2)
    assert not fit.converged
    assert "margins['y'].probs.slopes['x'] is running to infinity" in fit.warnings[1]
