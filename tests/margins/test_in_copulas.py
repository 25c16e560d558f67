"""Censored, zero-inflated, discrete and users' margins inside a copula."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize, stats

import copulahmm_jax as ch
from tests import oracle
from tests.margins.table import Logistic

THETA, RHO = 1.5, 0.6


def one_state(margins, copula=None):
    return ch.HMM(ch.Joint(margins, copula), 1, [1], [[1]])


class Clayton:
    part = ch.ClaytonCopula(THETA)

    @staticmethod
    def cdf(u, v):
        return (u**-THETA + v**-THETA - 1) ** (-1 / THETA) if min(u, v) > 0 else 0

    def given(self, u, v):
        return (self.cdf(u, v) / u) ** (1 + THETA)

    def density(self, u, v):
        return (1 + THETA) * (u * v) ** (-1 - THETA) * self.cdf(u, v) ** (1 + 2 * THETA)


class Gaussian:
    part, matrix = ch.GaussianCopula([RHO]), np.array([[1, RHO], [RHO, 1]])

    def cdf(self, u, v):
        box = [(-np.inf, stats.norm.ppf(each)) for each in (u, v)]
        return oracle.box_mass(box, np.zeros(2), self.matrix) if min(u, v) > 0 else 0

    def given(self, u, v):
        return stats.norm.cdf(stats.norm.ppf(v), RHO * stats.norm.ppf(u), np.sqrt(1 - RHO**2))

    def density(self, u, v):
        z = stats.norm.ppf([u, v])
        return stats.multivariate_normal.pdf(z, cov=self.matrix) / stats.norm.pdf(z).prod()


def probability(copula, first, second):
    """A cell is (lower rank, upper rank), or (rank, None, density) for a point."""
    first, second = sorted([first, second], key=len, reverse=True)
    if len(second) == 3:
        return first[2] * second[2] * copula.density(first[0], second[0])
    if len(first) == 3:
        return first[2] * np.ptp([copula.given(first[0], v) for v in second])
    return np.ptp([np.ptp([copula.cdf(u, v) for v in second]) for u in first])


WEIBULL, COUNT, AMOUNT = stats.weibull_min(1.5, scale=4), stats.poisson(3), stats.expon(scale=2)
# A margin, and for each of its cells the value, the right and left flags and the meaning.
TIMES = (
    ch.Censored(ch.Weibull(1.5, 4), "above", "below"),
    [
        (3, 0, 0, (WEIBULL.cdf(3), None, WEIBULL.pdf(3))),
        (3, 1, 0, (WEIBULL.cdf(3), 1)),
        (2, 0, 1, (0, WEIBULL.cdf(2))),
        (0, 1, 0, (0, 1)),
        (np.nan, np.nan, np.nan, (0, 1)),
    ],
)
COUNTS = (
    ch.Censored(ch.ZeroInflated(ch.Poisson(3), 0.2), "above", "below"),
    [
        (0, 0, 0, (0, 0.2 + 0.8 * COUNT.cdf(0))),
        (4, 0, 0, tuple(0.2 + 0.8 * COUNT.cdf([3, 4]))),
        (4, 1, 0, (0.2 + 0.8 * COUNT.cdf(4), 1)),
        (0, 1, 0, (0.2 + 0.8 * COUNT.cdf(0), 1)),
        (1, 0, 1, (0, 0.2 + 0.8 * COUNT.cdf(1))),
    ],
)
AMOUNTS = [(0, (0, 0.3)), (1, (0.3 + 0.7 * AMOUNT.cdf(1), None, 0.7 * AMOUNT.pdf(1)))]


@pytest.mark.parametrize(
    ("copula", "margin", "cells", "copies"),
    [(Gaussian(), *TIMES, 1), (Clayton(), *COUNTS, 8)],
    ids=["row by row", "from tables"],
)
def test_every_kind_of_cell_gets_its_true_probability(copula, margin, cells, copies):
    pairs = [*itertools.product(cells, [*AMOUNTS, (np.nan, (0, 1))])]
    table = pd.DataFrame([(*a[:3], b[0]) for a, b in pairs] * copies)
    data = ch.Panel.from_frame(table.set_axis(["a", "above", "below", "b"], axis=1))
    model = one_state({"a": margin, "b": ch.ZeroInflated(ch.Exponential(0.5), 0.3)}, copula.part)
    expected = [probability(copula, a[3], b[1]) for a, b in pairs] * copies
    assert_allclose(np.exp(ch.log_likelihood(model, data, per="row")), expected, rtol=1e-9)


def test_two_binary_columns_give_their_correlation_back():
    x = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [200, 100, 100, 200], axis=0)
    start = one_state({"a": ch.Bernoulli(0.3), "b": ch.Bernoulli(0.6)}, ch.GaussianCopula([0.0]))
    for rows in (x, np.random.default_rng(0).permutation(x)):
        model, data = start, ch.prepare(start, ch.Panel.from_arrays(rows, columns=["a", "b"]))
        for _ in range(15):
            model, value = ch.em_step(model, data)
        assert_allclose(model.emission.copula.correlation[0, 0, 1], 0.5, atol=1e-6)
        assert_allclose(value, 400 * np.log(1 / 3) + 200 * np.log(1 / 6), rtol=1e-12)


def test_repeated_rows_have_the_gradient_of_their_likelihood():
    grade = ch.Categorical([[0.2, 0, 0.8], [0.5, 0.3, 0.2]])
    margins = {"grade": grade, "days": ch.Exponential(ch.shared(0.5))}
    emission = ch.Joint(margins, ch.GaussianCopula(ch.fixed([0.3, -0.5], [True, False])))
    model = ch.HMM(emission, 2, [0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]])
    table = oracle.panel(ch.simulate(model, [10] * 30).assign(days=lambda t: np.ceil(t.days)))
    data = ch.prepare(model, table)
    assert data.objective.groups[0].shared[0].distinct is not None
    position, rebuild = ravel_pytree(model)
    evaluate = jax.jit(jax.value_and_grad(lambda x: ch.log_likelihood(rebuild(x), data)))
    steps = 1e-5 * np.eye(len(position))
    differences = [evaluate(position + step)[0] - evaluate(position - step)[0] for step in steps]
    assert_allclose(evaluate(position)[1], np.array(differences) / 2e-5, rtol=1e-6, atol=1e-7)


def test_a_ninth_discrete_column_is_refused():
    margins = {f"x{j}": ch.Poisson() for j in range(7)} | {"y": ch.Normal()}
    margins["zeros"] = ch.ZeroInflated(ch.Gamma())
    assert ch.HMM(ch.Joint(margins, ch.GaussianCopula()), 1).n_parameters == 48
    with pytest.raises(ch.ModelError, match=r"at most 8 .* 9 are.*Product"):
        ch.Joint(margins | {"open": ch.Censored(ch.Gamma(), "flag")}, ch.GaussianCopula())


def test_a_margin_with_only_a_density_and_tails_is_fitted_in_a_copula():
    z = np.random.default_rng(0).multivariate_normal([0, 0], Gaussian.matrix, 300)
    y = np.stack([stats.logistic.ppf(stats.norm.cdf(z[:, 0]), 5000, 200), z[:, 1]], 1)

    def cost(x):
        laws = stats.logistic(1000 * x[0], np.exp(x[1])), stats.norm(x[2], np.exp(x[3]))
        z = stats.norm.ppf([law.cdf(own) for law, own in zip(laws, y.T, strict=True)]).T
        joint = stats.multivariate_normal.logpdf(z, cov=[[1, np.tanh(x[4])], [np.tanh(x[4]), 1]])
        margins = laws[0].logpdf(y[:, 0]) + laws[1].logpdf(y[:, 1])
        return stats.norm.logpdf(z).sum() - (joint + margins).sum()

    best = optimize.minimize(cost, [5, 5.3, 0, 0, 0.7])
    model = ch.HMM(ch.Joint({"a": Logistic(), "b": ch.Normal()}, ch.GaussianCopula()), 1)
    fit = ch.fit(model, ch.Panel.from_arrays(y, columns=["a", "b"]), restarts=1)
    assert fit.converged
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-3)
    assert_allclose(fit.model.emission.margins["a"].loc, 1000 * best.x[0], atol=1)
