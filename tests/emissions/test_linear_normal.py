"""The closed-form M-step of a multivariate normal with a linear mean."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize, stats

import copulahmm_jax as ch

pytestmark = pytest.mark.slow


def test_one_step_is_least_squares():
    p = 6
    y, columns = 1e3 + np.random.default_rng(0).normal(size=(60, p)), [f"x{j}" for j in range(p)]
    slopes = {f"lag({name})": np.zeros(p) for name in columns}
    loc = ch.linear(" + ".join(slopes), np.full(p, 1e3), slopes)
    model = ch.HMM(ch.MultivariateNormal(columns, loc=loc, covariance=np.eye(p)), 1, [1], [[1]])
    fitted = ch.em_step(model, ch.Panel.from_arrays(y))[0].emission
    x = np.c_[np.ones(59), y[:-1]]
    best = np.linalg.lstsq(x, y[1:])[0]
    found = np.concatenate([fitted.loc.baseline, *fitted.loc.coefficients.values()])
    assert_allclose(found, best, rtol=1e-5)
    assert_allclose(fitted.covariance[0], np.cov((y[1:] - x @ best).T, ddof=0), atol=1e-7)


def test_missing_cells_and_fixed_entries_reach_the_maximum():
    rng = np.random.default_rng(1)
    x = rng.normal(size=80)
    y = np.outer(x, [1, -1]) + rng.normal(size=(80, 2)) @ [[1, 0.8], [0, 0.6]]
    y[rng.random(y.shape) < 0.2] = np.nan
    panel = ch.Panel.from_arrays(np.c_[y, x], columns=["a", "b", "x"])
    loc = ch.linear("x", [0.0, 0.0], {"x": ch.fixed([0.5, 0.0], [True, False])})
    model = ch.HMM(ch.MultivariateNormal(["a", "b"], loc=loc, covariance=np.eye(2)), 1, [1], [[1]])
    data = ch.prepare(model, panel)

    def by_scipy(model):
        part = model.emission
        residuals = y - np.asarray(part.loc.baseline) - np.outer(x, part.loc.coefficients["x"])
        covariance, seen = np.asarray(part.covariance[0]), ~np.isnan(y)
        total = stats.multivariate_normal.logpdf(residuals[seen.all(1)], cov=covariance).sum()
        alone = stats.norm.logpdf(residuals, 0, np.sqrt(np.diag(covariance)))[~seen.all(1)]
        return total + np.nansum(alone)

    def slopes(model):
        point, unravel = ravel_pytree(model)
        return optimize.approx_fprime(np.asarray(point), lambda at: by_scipy(unravel(at)))

    assert_allclose(ch.log_likelihood(model, data), by_scipy(model))
    gradient = ravel_pytree(jax.grad(ch.log_likelihood)(model, data))[0]
    assert_allclose(gradient, slopes(model), atol=1e-3)
    for _ in range(60):
        model = ch.em_step(model, data)[0]
    assert_allclose(slopes(model), 0, atol=1e-3)
