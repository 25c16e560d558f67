"""One table of families. Adding a family is one row of `FAMILIES`."""

import functools
import json
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import copulahmm_jax as ch
from copulahmm_jax.parameters.part import expand
from tests.copulas import oracles
from tests.copulas.oracles import MISSING, joined, log_chances


class Family(NamedTuple):
    make: Callable
    # The parameters of three states: at independence or the Gaussian, moderate, and strong.
    values: dict
    # The log chance of one row of cells, given one state's parameters.
    oracle: Callable
    tolerance: float = 1e-9


def archimedean(make, cdf, theta, flip=()):
    return Family(make, {"theta": theta}, functools.partial(oracles.from_cdf, cdf, flip=flip))


def rotated(theta):
    return ch.Rotated(ch.GumbelCopula(theta), "0")


FAMILIES = {
    "gaussian": Family(ch.GaussianCopula, {"loading": [0, 0.7, 0.95]}, oracles.one_factor, 1e-7),
    "t": Family(
        ch.StudentTCopula,
        {"loading": [0, 0.7, 0.95], "df": [1e12, 4, 1.5]},
        oracles.one_factor,
        1e-5,
    ),
    "clayton": archimedean(ch.ClaytonCopula, oracles.clayton, [0, 2, 12]),
    "gumbel": archimedean(ch.GumbelCopula, oracles.gumbel, [1, 2, 8]),
    "frank": archimedean(ch.FrankCopula, oracles.frank, [0, 5, 30]),
    "joe": archimedean(ch.JoeCopula, oracles.joe, [1, 2, 9]),
    "rotated": archimedean(rotated, oracles.gumbel, [1, 2, 8], flip=[0]),
}
every_family = pytest.mark.parametrize("name", FAMILIES)
# All calls are padded to these numbers of rows, so that a family compiles twice.
PAIRS, TRIPLES = 3072, 50


def build(name, size, **values):
    values = values or dict(FAMILIES[name].values)
    if "loading" in values:
        loadings = np.outer(values.pop("loading"), oracles.LOADINGS[:size])
        values["correlation"] = np.where(np.eye(size), 1, loadings[:, None] * loadings[..., None])
    return joined(FAMILIES[name].make(**values), size, 3)


@jax.jit
def with_gradient(copula, logits):
    """Log densities [states, rows] of complete rows, and the gradient of their mean."""
    values, pull = jax.vjp(
        lambda *own: log_chances(own[0], own[1][..., None].repeat(2, 2), None), copula, logits
    )
    return values, pull(np.full(values.shape, 1 / values.size))


def of_pairs(copula, logits):
    return np.asarray(with_gradient(copula, np.resize(logits, (PAIRS, 2)))[0])[:, : len(logits)]


def of_triples(copula, cells):
    """Any column may be missing, and the last two may be intervals."""
    cells = np.array([[np.broadcast_to(cell, 2) for cell in row] for row in cells], float)
    return np.asarray(log_chances(copula, np.resize(cells, (TRIPLES, 3, 2)), 2))[:, : len(cells)]


def assert_close(got, expected, tolerance):
    assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [*FAMILIES][:6])
def test_the_reference_densities(name, reference):
    table = pd.read_csv(reference / "copula_logpdf.csv", dtype=str).set_index("family")
    table = table.loc[name].astype(float).fillna(0).astype({"dim": int})
    assert len(table) > 50
    for (size, theta, df, a, b, c), rows in table.groupby([*table.columns[:6]]):
        correlation = np.array([[[1, a, b], [a, 1, c], [b, c, 1]]] * 3)[:, :size, :size]
        values = {"theta": theta} if theta else {"correlation": correlation}
        copula = build(name, size, **values, **({"df": df} if df else {}))
        u = rows[["u0", "u1", "u2"][:size]].to_numpy()
        got = (of_pairs if size == 2 else of_triples)(copula, np.log(u) - np.log1p(-u))[0]
        assert (abs(got - rows.logpdf) <= 1e-9 * np.maximum(1, abs(rows.logpdf))).all()


@every_family
def test_points_gaps_and_boxes_equal_the_oracle(name):
    rows = [
        [0.3, -1, 2],
        [-60, -55, -62],
        [50, 60, -1],
        [1, MISSING, -2],
        [MISSING, MISSING, 1],
        [MISSING, MISSING, MISSING],
        [0.5, -0.2, (-1, 1)],
        [-1, (-np.inf, -1), (2, np.inf)],
        [MISSING, (0, 1), (0.5, 0.5001)],
        [2, (1, 1.00001), (3, 3.001)],
        [MISSING, (30, 31), (29, np.inf)],
        [-20, (-np.inf, -22), (-21, -19)],
    ]
    family, got = FAMILIES[name], of_triples(build(name, 3), rows)
    for state in range(3):
        values = {key: each[state] for key, each in family.values.items()}
        assert_close(got[state], [family.oracle(row, **values) for row in rows], family.tolerance)


@every_family
def test_densities_and_masses_sum_to_one(name):
    # Integrating out one column leaves a uniform margin.
    grid = np.linspace(-40, 40, 1001)
    logits = np.stack(np.meshgrid([-3, 0.2, 4], grid, indexing="ij"), 2).reshape(-1, 2)
    density = np.exp(of_pairs(build(name, 2), logits)).reshape(3, 3, -1)
    assert_allclose(density @ stats.logistic.pdf(grid) * 0.08, 1, atol=1e-6)

    edges = [-np.inf, -3, -0.5, -0.499, 2, np.inf]
    sides = [*pairwise(edges)]
    rows = [[first, a, b] for first in (MISSING, 1.5) for a in sides for b in sides]
    masses = np.exp(of_triples(build(name, 3), rows)).reshape(3, 2, -1)
    assert_allclose(masses.sum(2), 1, atol=FAMILIES[name].tolerance)


@functools.cache
def sample(name, state):
    return build(name, 3).draw_ranks(np.random.default_rng(state), np.full(PAIRS, state), 3)


@functools.cache
def traced_samples(name):
    keys = jax.random.split(jax.random.key(0), PAIRS)
    by_key = jax.vmap(lambda one, key: one.sample(key, 3), (None, 0))
    with jax.numpy_rank_promotion("raise"):
        return np.asarray(jax.jit(jax.vmap(by_key, (0, None)))(expand(build(name, 3)), keys))


def first_pair(by_state):
    return np.asarray(by_state)[:, 0, 1] if by_state.ndim > 1 else np.asarray(by_state)


@every_family
@pytest.mark.parametrize("is_traced", [False, True])
def test_samples_have_the_masses_and_kendalls_tau(name, is_traced):
    edges = special.logit([0, 0.1, 0.5, 0.9, 1])
    sides = [*pairwise(edges)]
    masses = np.exp(of_triples(build(name, 3), [[MISSING, a, b] for a in sides for b in sides]))
    tau = first_pair(jax.jit(lambda copula: copula.kendall_tau)(build(name, 3)))
    for state, expected in enumerate(masses * PAIRS):
        u = traced_samples(name)[state] if is_traced else sample(name, state)
        counts = np.histogram2d(*u[:, 1:].T, [special.expit(edges)] * 2)[0].ravel()
        assert stats.chi2.sf(((counts - expected) ** 2 / (expected + 1)).sum(), 15) > 1e-3
        assert stats.kstest(u[:, 0], "uniform").pvalue > 1e-3
        assert abs(stats.kendalltau(u[:, 0], u[:, 1]).statistic - tau[state]) < 0.03


@every_family
def test_tail_dependence_is_the_limit_in_each_corner(name):
    corners = jax.jit(lambda copula: copula.tail_dependence)(build(name, 3))
    low, high = (-np.inf, -600), (600, np.inf)
    rows = [[MISSING, *ends] for ends in [(low, low), (high, high), (low, high), (high, low)]]
    limits = np.exp(of_triples(build(name, 3), rows) + 600).T
    got = [np.asarray(each)[:, 1, 2] if each.ndim > 1 else each for each in corners]
    assert_allclose(got, limits, atol=1e-4)


@every_family
def test_a_sample_gives_its_parameters_back(name):
    logits, truth = special.logit(sample(name, 1)[:, :2]), FAMILIES[name].values
    middle, start = np.array([each[1] for each in truth.values()]), np.full(len(truth), 0.9)

    def cost(shares):
        values = dict(zip(truth, np.outer(middle * shares, np.ones(3)), strict=True))
        return -of_pairs(build(name, 2, **values), logits)[0].sum()

    found = optimize.minimize(
        cost, start, method="Powell", bounds=[(0.6, 1.4)] * len(start), tol=0.01
    )
    assert (abs(found.x - 1) < [0.06, 0.25][: len(start)]).all()


@pytest.mark.parametrize("name", ["clayton", "gumbel", "frank", "joe"])
def test_they_leave_independence_smoothly(name):
    family, logits = FAMILIES[name], np.array([[-2, -1], [3, 2.5], [-6, 4]])
    theta = family.values["theta"][0] + np.array([1e-12, 1e-7, 1e-3])
    expected = [[family.oracle(row, theta=own) for row in logits] for own in theta]
    assert_allclose(of_pairs(build(name, 2, theta=theta), logits), expected, atol=1e-13, rtol=1e-9)


@every_family
def test_gradients_equal_differences(name):
    at = build(name, 2), special.logit(sample(name, 1)[:, :2])
    (point, rebuild), gradient = ravel_pytree(at), ravel_pytree(with_gradient(*at)[1])[0]
    step = 1e-5 * np.random.default_rng(0).normal(size=len(point))
    ahead, behind = (of_pairs(*rebuild(point + move)).mean() for move in (step, -step))
    assert_allclose(gradient @ step, (ahead - behind) / 2, rtol=1e-5)


def test_a_two_column_frank_takes_negative_dependence():
    theta, logits = [-1e-6, -5, -40], np.array([[-2, -1], [3, 2.5], [-40, 45]])
    copula = build("frank", 2, theta=theta)
    expected = [[oracles.from_cdf(oracles.frank, row, own) for row in logits] for own in theta]
    assert_close(of_pairs(copula, logits), expected, 1e-11)
    u = copula.draw_ranks(np.random.default_rng(0), np.full(PAIRS, 1), 2)
    assert abs(stats.kendalltau(*u.T).statistic + 0.4567) < 0.03
    with pytest.raises(ch.ModelError, match="3 or more columns"):
        build("frank", 3, theta=theta)


def test_kendalls_tau_of_frank_and_joe_equals_its_integral():
    for name, thetas in [("frank", [-0.04, 0.06, 300]), ("joe", [1.001, 2, 50])]:
        got = jax.jit(lambda copula: copula.kendall_tau)(build(name, 2, theta=thetas))
        assert_close(got, [oracles.kendall_tau(name, theta) for theta in thetas], 1e-10)


@pytest.mark.parametrize("name", [*FAMILIES][:6])
def test_gamma_margins_on_pbcseq(name, reference):
    stored = json.loads((reference / "pbcseq_gamma_copulas.json").read_text())
    case, values = stored["cases"][name], stored["parameters"]
    margins = {column: ch.Gamma(**own) for column, own in values["emission"]["margins"].items()}
    emission = ch.Joint(margins, FAMILIES[name].make(**case["copula"]))
    model = ch.HMM(emission, 3, values["initial"]["probs"], values["transitions"]["matrix"])
    data = ch.Panel.from_frame(pd.read_csv(reference / stored["data"]), **stored["panel"])
    assert model.n_parameters == case["n_parameters"]
    by_subject = np.asarray(ch.log_likelihood(model, data, per="subject"))
    assert_allclose(by_subject.sum(), case["log_likelihood"], rtol=1e-9)
    assert_allclose(by_subject[:5], case["log_likelihood_first_subjects"], rtol=1e-9)
