"""A user's initial law, transition law and emission, each given by one formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch


class Sticky(ch.AbstractTransitions):
    stay: float = ch.parameter(ch.unit_interval)

    def log_matrix(self):
        return jnp.log(jnp.where(jnp.eye(2), self.stay, 1 - self.stay))


class Coin(ch.AbstractInitial):
    heads: float = ch.parameter(ch.unit_interval)

    def log_initial(self):
        return jnp.log(jnp.stack([self.heads, 1 - self.heads]))


class Round(ch.AbstractEmission):
    columns = ("a", "b")
    loc: float = ch.parameter(ch.real)
    scale: float = ch.parameter(ch.positive)

    def log_prob(self, y):
        return jax.scipy.stats.norm.logpdf(y, self.loc, self.scale).sum()

    def sample(self, key):
        return self.loc + self.scale * jax.random.normal(key, (2,))


TRUTH = ch.HMM(Round([0, 3], [1, 2]), initial=Coin(0.8), transitions=Sticky(0.9))


@pytest.fixture(scope="module")
def table():
    return ch.simulate(TRUTH, [8] * 300)


def test_they_score_as_the_built_in_parts_do(table):
    margin = ch.Normal([0, 3], [1, 2])
    same = ch.HMM(ch.Joint({"a": margin, "b": margin}), 2, [0.8, 0.2], [[0.9, 0.1], [0.1, 0.9]])
    data = ch.Panel.from_frame(table, id="id")
    assert_allclose(ch.log_likelihood(TRUTH, data), ch.log_likelihood(same, data), rtol=1e-12)


def test_they_fit_from_nothing_and_save(table, tmp_path):
    blank = ch.HMM(Round(), initial=Coin(), transitions=Sticky())
    fit = ch.fit(blank, ch.Panel.from_frame(table, id="id"), restarts=3)
    assert fit.converged and fit.n_parameters == 6 and "scale" in fit.summary()
    assert_allclose(fit.model.transitions.stay, 0.9, atol=0.02)
    assert_allclose(np.sort(fit.model.emission.scale), [1, 2], rtol=0.06)
    ch.save(fit, tmp_path / "own.json")
    assert ch.load(tmp_path / "own.json", like=blank).model == fit.model


def test_a_cell_that_the_emission_cannot_integrate_out_is_named(table):
    data = ch.Panel.from_frame(table.assign(b=table.b.mask(table.index == 9)), id="id")
    with pytest.raises(ch.DataError, match=r"row 9.*'b'.*marginal_log_prob"):
        ch.prepare(TRUTH, data)


def test_a_field_that_is_no_parameter_is_refused():
    class Loose(Round):
        width: float = 1.0

    with pytest.raises(ch.ModelError, match="width"):
        ch.HMM(Loose(), 2)
