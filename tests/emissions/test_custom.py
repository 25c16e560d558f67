"""Custom emissions: their parameters, optional methods, and the guard against collapse."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm, poisson
from numpy.testing import assert_allclose
from scipy import stats

import copulahmm_jax as ch


class Mixture(ch.AbstractEmission):
    columns = ("a", "b")
    weights: jax.Array = ch.parameter(ch.simplex)
    loc: jax.Array = ch.parameter(ch.real_vector)
    scale: jax.Array = ch.parameter(ch.positive_vector)
    correlation: jax.Array = ch.parameter(ch.correlation)

    def log_prob(self, y):
        covariance = self.correlation * jnp.outer(self.scale, self.scale)
        parts = jnp.stack([multivariate_normal.logpdf(x, self.loc, covariance) for x in (y, -y)])
        return jax.nn.logsumexp(parts, b=self.weights)


def test_each_state_scores_with_its_own_vectors():
    locs, correlations = np.array([[0.5, 1], [4, -2]]), [0.2, -0.7]
    emission = Mixture([0.9, 0.1], locs, [1, 3], correlations)
    model = ch.HMM(emission, initial=[0.3, 0.7], transitions=np.full((2, 2), 0.5))
    assert model.n_parameters == 3 + 2 * (1 + 2 + 2 + 1)

    y = np.array([1.0, -0.5])
    densities = [
        stats.multivariate_normal(loc, [[1, 3 * r], [3 * r, 9]]).pdf([y, -y]) @ [0.9, 0.1]
        for loc, r in zip(locs, correlations, strict=True)
    ]
    found = ch.log_likelihood(model, ch.Panel.from_arrays(y[None], columns=["a", "b"]))
    assert_allclose(found, np.log(np.dot([0.3, 0.7], densities)), rtol=1e-10)


CHAIN = {"initial": [0.5, 0.5], "transitions": [[0.8, 0.2], [0.3, 0.7]]}


class Spherical(ch.AbstractEmission):
    columns = ("a", "b")
    loc: jax.Array = ch.parameter(ch.real_vector)
    scale: jax.Array = ch.parameter(ch.positive)

    def log_prob(self, y):
        return norm.logpdf(y, self.loc, self.scale).sum()

    def statistics(self, y):
        return y, y @ y

    def m_step(self, weight, totals):
        loc = totals[0] / weight
        return {"loc": loc, "scale": jnp.sqrt((totals[1] / weight - loc @ loc) / 2)}


class Family(Spherical):
    def expected_log_prob(self, weight, totals):
        squares = totals[1] - 2 * self.loc @ totals[0] + weight * self.loc @ self.loc
        return -2 * weight * jnp.log(self.scale) - squares / self.scale**2 / 2


class Gappy(Spherical):
    def marginal_log_prob(self, y, seen):
        return jnp.where(seen, norm.logpdf(y, self.loc, self.scale), 0).sum()

    def conditional_cdf(self, y, seen, j):
        return norm.cdf(y[j], self.loc[j], self.scale), norm.sf(y[j], self.loc[j], self.scale)


def spherical(kind, missing=False, scale=(1.0, 2.0), structure="VVI"):
    """A custom model, the same one built in, and data."""
    loc, values = [[0, 1], [3, 2]], np.random.default_rng(0).normal(2, 2, (60, 2))
    values[::9] = np.nan
    if missing:
        values[::4, 0] = np.nan
    variances = np.square(scale if structure == "VVI" else [1.5, 1.5])[:, None, None] * np.eye(2)
    built_in = ch.MultivariateNormal(["a", "b"], structure, 0, loc, variances)
    panel = ch.Panel.from_arrays(values, [10] * 6, columns=["a", "b"])
    return ch.HMM(kind(loc, scale), **CHAIN), ch.HMM(built_in, **CHAIN), panel


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Gappy, {}), (Family, {}), (Family, {"scale": ch.shared(1.5), "structure": "VEI"})],
)
def test_one_step_of_a_closed_form_is_that_of_the_built_in_emission(kind, options):
    custom, built_in, panel = spherical(kind, **options)
    got, expected = (ch.em_step(model, panel)[0].emission for model in (custom, built_in))
    assert_allclose(got.loc, expected.loc, rtol=1e-9)
    assert_allclose(got.scale**2, expected.d_factor[:, 0], rtol=1e-9)


def test_with_missing_cells_a_closed_form_gives_way_to_scoring():
    custom, built_in, panel = spherical(Gappy, missing=True)
    got = ch.em_step(custom, panel)[0]
    scored = type("Scored", (Gappy,), {"m_step": None})(custom.emission.loc, custom.emission.scale)
    assert_allclose(got.emission.loc, ch.em_step(ch.HMM(scored, **CHAIN), panel)[0].emission.loc)
    assert ch.log_likelihood(got, panel) > ch.log_likelihood(built_in, panel)


def test_a_conditional_cdf_gives_the_built_in_residuals():
    custom, built_in, panel = spherical(Gappy, missing=True)
    got, expected = (ch.residuals(m, panel, columns=["b", "a"]) for m in (custom, built_in))
    assert_allclose(got, expected, atol=1e-9)


class Count(ch.AbstractEmission):
    columns = ("n",)
    rate: jax.Array = ch.parameter(ch.positive)
    log_rate: jax.Array | None = None

    def precompute(self):
        return self.replace(log_rate=jnp.log(self.rate))

    def log_prob(self, y):
        return y[0] * self.log_rate - self.rate - jax.scipy.special.gammaln(y[0] + 1)

    def conditional_cdf(self, y, seen, j):
        return poisson.cdf(y[0], self.rate)

    def statistics(self, y):
        return (y[0],)

    def m_step(self, weight, totals):
        return {"rate": totals[0] / weight}


def test_a_discrete_emission_with_precomputed_work_and_a_covariate_matches_the_margin():
    rng, rate = np.random.default_rng(0), ch.linear("x", [1, 4], {"x": 0.2})
    table = {"id": np.arange(60) // 10, "n": rng.poisson(2, 60), "x": rng.normal(size=60)}
    panel = ch.Panel.from_frame(table, id="id")
    models = [ch.HMM(e, **CHAIN) for e in (Count(rate), ch.Joint({"n": ch.Poisson(rate)}))]
    assert_allclose(*(ch.residuals(model, panel) for model in models), atol=1e-8)
    got, expected = (jax.grad(ch.log_likelihood)(m, ch.prepare(m, panel)) for m in models)
    assert_allclose(*(np.concatenate(jax.tree.leaves(g)) for g in (got, expected)), atol=1e-9)


class Components(ch.AbstractEmission):
    columns = ("y",)
    weights: jax.Array = ch.parameter(ch.simplex)
    loc: jax.Array = ch.parameter(ch.real_vector)
    scale: jax.Array = ch.parameter(ch.positive_vector)

    def log_prob(self, y):
        return jax.nn.logsumexp(norm.logpdf(y[0], self.loc, self.scale), b=self.weights)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_component_has_a_bounded_density_on_tied_values(unit):
    y = np.append(np.random.default_rng(0).normal(size=200), [3.14159] * 3) * unit
    panel = ch.Panel.from_arrays(y[:, None], columns=["y"])
    loc = ch.fixed(np.array([0, 3.14159]) * unit)
    model = ch.HMM(Components([0.9, 0.1], loc, np.array([1, 0.1]) * unit), 1)

    def peaks(emission):
        return unit * emission.weights / emission.scale

    for options in ({}, {"penalty": 1.0}):
        fit = ch.fit(model, panel, restarts=1, **options)
        assert fit.converged and (peaks(fit.model.emission) < 5).all()
    fit = ch.fit(model, panel, restarts=1, penalty=0)
    assert not fit.converged and "collapsed in 'y'" in fit.warnings[0]


class Flow(ch.AbstractEmission):
    columns = ("a", "b")
    loc: jax.Array = ch.parameter(ch.real)
    net: eqx.nn.Linear = ch.module()

    def log_prob(self, y):
        return norm.logpdf(y[0], self.loc) + norm.logpdf(y[1], self.net(y[:1])[0])


def test_a_module_keeps_its_weights_through_a_start_and_is_then_fitted():
    net, panel = eqx.nn.Linear(1, 1, key=jax.random.key(0)), spherical(Spherical)[2]
    start = ch.initialize(ch.HMM(Flow(net=net), 2), panel, jax.random.key(0))
    assert_allclose(start.emission.net.weight, net.weight)
    stepped, before = ch.em_step(start, panel)
    assert ch.log_likelihood(stepped, panel) > before
    assert stepped.emission.net.bias != net.bias


def test_prepared_data_serve_a_closed_form_with_a_parameter_fixed():
    free, _, panel = spherical(Spherical)
    fixed = ch.HMM(Spherical(free.emission.loc, ch.fixed([1.0, 2.0])), **CHAIN)
    data = ch.prepare(free, panel)
    assert_allclose(ch.log_likelihood(fixed, data), ch.log_likelihood(free, data))


def test_a_field_cannot_hide_a_method():
    class Hiding(ch.AbstractEmission):
        columns = ("a",)
        sample: jax.Array = ch.parameter(ch.real)

    with pytest.raises(ch.ModelError, match="field called 'sample'"):
        Hiding(0.0)
