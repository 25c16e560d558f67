"""Margins under a Gaussian copula."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import copulahmm_jax as ch


def one_state(margins, correlation):
    return ch.HMM(ch.Joint(margins, ch.GaussianCopula(correlation)), 1, [1], [[1]])


def by_row(model, values):
    data = ch.Panel.from_arrays(np.array(values, float), columns=[*model.emission.margins])
    return np.asarray(ch.log_likelihood(model, data, per="row"))


@pytest.mark.parametrize("dim", [2, 3])
def test_the_reference_densities(reference, dim):
    table = pd.read_csv(reference / "copula_logpdf.csv", dtype=str).set_index("family")
    table = table.loc["gaussian"].astype(float).query(f"dim == {dim}")
    assert len(table) > 20
    margins = {f"u{j}": ch.Exponential(1.0) for j in range(dim)}
    for (a, b, c), rows in table.fillna(0).groupby(["r01", "r02", "r12"]):
        y = -np.log1p(-rows[[*margins]].to_numpy())
        model = one_state(margins, np.array([[[1, a, b], [a, 1, c], [b, c, 1]]])[:, :dim, :dim])
        error = by_row(model, y) + y.sum(1) - rows.logpdf
        assert (abs(error) <= 1e-9 * np.maximum(1, abs(rows.logpdf))).all()


def test_ranks_that_round_to_one_are_not_clipped():
    y = np.array([[40, 1], [800, 900], [1e5, 1e-300], [1e-200, 1e-250]])
    z = np.where(y > 1, -special.ndtri_exp(-y), special.ndtri(-np.expm1(-y)))
    joint = stats.multivariate_normal.logpdf(z, cov=[[1, -0.8], [-0.8, 1]])
    model = one_state({"a": ch.Exponential(1.0), "b": ch.Exponential(1.0)}, [-0.8])
    assert_allclose(by_row(model, y), joint - (stats.norm.logpdf(z) + y).sum(1), rtol=1e-10)


def test_two_binary_columns_get_their_quadrants():
    model = one_state({"a": ch.Bernoulli(0.5), "b": ch.Bernoulli(0.5)}, [0.5])
    got = np.exp(by_row(model, [[0, 0], [0, 1], [1, 0], [1, 1], [1, np.nan], [np.nan, np.nan]]))
    assert_allclose(got, [1 / 3, 1 / 6, 1 / 6, 1 / 3, 1 / 2, 1], rtol=1e-12)


def test_the_rectangles_of_two_rounded_columns_sum_to_the_margins():
    margins = {"a": ch.Rounded(ch.Exponential(1.0), how="up"), "b": ch.Rounded(ch.Exponential(2.0))}
    a, b = np.meshgrid(np.arange(1, 41), np.arange(20), indexing="ij")
    for rho in (-0.9, 0, 0.9):
        logs = by_row(one_state(margins, [rho]), np.stack([a.ravel(), b.ravel()], 1))
        assert np.isfinite(logs).all()
        masses = np.exp(logs).reshape(a.shape)
        assert_allclose(masses.sum(1), np.diff(stats.expon.cdf(np.arange(41))), atol=1e-10)
        assert_allclose(masses.sum(0), np.diff(stats.expon.cdf(2 * np.arange(21) - 1)), atol=1e-10)


def test_em_reaches_the_full_maximum_and_not_the_two_stage_one():
    rng = np.random.default_rng(0)
    y = np.exp(rng.multivariate_normal([0, 1], [[0.5, 0.4], [0.4, 0.6]], 150))

    def cost(x):
        z, rho = stats.norm.isf(np.exp(-np.exp(x[:2]) * y)), np.tanh(x[2])
        joint = stats.multivariate_normal.logpdf(z, cov=[[1, rho], [rho, 1]]).sum()
        return -joint + stats.norm.logpdf(z).sum() - (x[:2] - np.exp(x[:2]) * y).sum()

    best = optimize.minimize(cost, [0, -1, 0.5])
    model = one_state({"a": ch.Exponential(1.0), "b": ch.Exponential(1.0)}, [0.0])
    data = ch.prepare(model, ch.Panel.from_arrays(y, columns=["a", "b"]))
    for _ in range(200):
        model, value = ch.em_step(model, data)
    assert_allclose(value, -best.fun, atol=1e-6)
    assert_allclose(model.emission.copula.correlation[0, 0, 1], np.tanh(best.x[2]), atol=1e-4)
