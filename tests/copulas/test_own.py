"""A user's copula, and what the constructors refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import copulahmm_jax as ch


class Bare(ch.AbstractCopula):
    """Farlie, Gumbel and Morgenstern's."""

    theta: float = ch.parameter(ch.unit_interval)

    def log_prob(self, log_cdf, log_survival):
        return jnp.log1p(self.theta * jnp.prod(jnp.exp(log_survival) - jnp.exp(log_cdf)))


class Full(Bare):
    def cdf(self, u):
        return jnp.prod(u) * (1 + self.theta * jnp.prod(1 - u))

    def sample(self, key, d):
        u, w = jax.random.uniform(key, (2,))
        a = self.theta * (1 - 2 * u)
        return jnp.stack([u, 2 * w / (1 + a + jnp.sqrt((1 + a) ** 2 - 4 * a * w))])


def model(copula, second):
    return ch.HMM(
        ch.Joint({"x": ch.Exponential(ch.fixed(1.0)), "y": second}, copula), 1, [1], [[1]]
    )


def test_a_density_is_enough_to_fit_with_missing_cells():
    table = ch.simulate(model(Full(0.7), ch.Exponential(2.0)), [10] * 100)
    table.loc[::7, "x"] = np.nan
    fit = ch.fit(model(Bare(), ch.Exponential()), ch.Panel.from_frame(table, id="id"), restarts=1)

    def cost(point):
        theta, rate = point
        tilt = theta * (2 * np.exp(-table.x) - 1) * (2 * np.exp(-rate * table.y) - 1)
        return table.x.sum() - np.log1p(tilt).sum() - (np.log(rate) - rate * table.y).sum()

    best = optimize.minimize(cost, [0.5, 1], bounds=[(0, 1), (0.1, 9)])
    assert fit.converged and abs(best.x[0] - 0.7) < 0.25
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-4)
    assert_allclose(fit.model.emission.copula.theta, best.x[0], atol=1e-3)


def test_a_cdf_gives_discrete_cells_and_residuals():
    x, y = np.array([0.2, 1, 3]), np.array([1, 0, 1])
    data = ch.Panel.from_frame({"x": x, "y": y})
    own, u = model(Full(0.7), ch.Bernoulli(0.4)), stats.expon.cdf(x)
    of_zero = 0.6 * (1 + 0.7 * 0.4 * (1 - 2 * u))
    expected = np.log(np.where(y, 1 - of_zero, of_zero)) - x
    assert_allclose(ch.log_likelihood(own, data, per="row"), expected, rtol=1e-12)
    given_y = u * (1 + 0.7 * (1 - u) * np.where(y, -0.6, 0.4))
    assert_allclose(ch.residuals(own, data, columns=["y", "x"]).x, special.ndtri(given_y))
    with pytest.raises(ch.ModelError, match="Bare needs a cdf"):
        ch.log_likelihood(model(Bare(0.7), ch.Bernoulli(0.4)), data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ch.ClaytonCopula(-0.5), "at least 0.*Rotated"),
        (lambda: ch.GumbelCopula(0.5), "at least 1"),
        (lambda: ch.StudentTCopula(df=0), "df"),
        (lambda: ch.Rotated(ch.Normal()), "wraps a copula"),
        (lambda: ch.Rotated(ch.JoeCopula(), [0, 2]), "True or False"),
        (lambda: ch.Rotated(ch.JoeCopula(), "z"), r"columns are \['x', 'y'\]"),
        (lambda: ch.Rotated(ch.JoeCopula(), [True] * 3), r"columns are \['x', 'y'\]"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ch.ModelError, match=message):
        model(make(), ch.Normal())


def test_every_family_is_saved_and_loaded(tmp_path):
    copulas = [ch.StudentTCopula(np.eye(3)[None], 5), ch.FrankCopula(3), ch.ClaytonCopula(0)]
    copulas += [ch.Rotated(ch.JoeCopula(ch.fixed(2)), "b"), ch.GumbelCopula(ch.shared(2))]
    margins = dict.fromkeys("abc", ch.Normal(0, 1))
    branches = {level: ch.Joint(margins, copula) for level, copula in enumerate(copulas)}
    saved = ch.HMM(ch.Gated("kind", branches, [[0.2] * 5]), 1, [1], [[1]])
    ch.save(saved, tmp_path / "model.json")
    loaded = ch.load(tmp_path / "model.json")
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    assert isinstance(loaded.emission.branches[1].copula, ch.PositiveFrankCopula)
    assert_allclose(*(np.concatenate(jax.tree.leaves(each)) for each in (loaded, saved)))
