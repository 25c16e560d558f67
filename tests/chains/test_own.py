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


class Counted(Sticky):
    def m_step(self, counts):
        return {"stay": jnp.trace(counts) / counts.sum()}


def test_a_closed_form_m_step_ends_where_newton_s_method_does(table):
    data = ch.Panel.from_frame(table, id="id")
    models = [ch.HMM(TRUTH.emission, 2, Coin(0.8), kind(0.6)) for kind in (Sticky, Counted)]
    newton, closed = (ch.em_step(model, data)[0].transitions.stay for model in models)
    assert_allclose(closed, newton, rtol=1e-9)
    held = ch.HMM(TRUTH.emission, 2, Coin(0.8), Counted(ch.fixed(0.6)))
    assert ch.em_step(held, data)[0].transitions.stay == 0.6


def test_their_parameters_take_covariates():
    def model(initial, transitions):
        emission = ch.Joint({"a": ch.Normal(ch.fixed([0, 3]), ch.fixed(1))})
        return ch.HMM(emission, 2, initial, transitions)

    rng = np.random.default_rng(0)
    plan = {"id": np.arange(400).repeat(6), "x": rng.normal(size=2400)}
    own = model(Coin(ch.linear("x", 0.5, {"x": 1.0})), Sticky(ch.linear("x", 0.8, {"x": -1.0})))
    built_in = model(
        ch.Initial(ch.linear("x", [0.5, 0.5], {"x": [0, -1]})),
        ch.Transitions(ch.linear("x", [[0.8, 0.2], [0.2, 0.8]], {"x": [[0, 1], [1, 0]]})),
    )
    data = ch.Panel.from_frame(ch.simulate(own, ch.Panel.from_frame(plan, id="id")), id="id")
    assert_allclose(ch.log_likelihood(own, data), ch.log_likelihood(built_in, data), rtol=1e-12)
    fit = ch.fit(model(Coin(ch.linear("x")), Sticky(ch.linear("x"))), data, restarts=1)
    assert fit.converged and 0 < fit.log_likelihood - ch.log_likelihood(own, data) < 10
    assert_allclose(fit.model.transitions.stay.coefficients["x"], -1, atol=0.25)
    assert "x on transitions.stay" in fit.summary()
    ratios = ch.odds_ratios(fit).set_index("parameter").estimate
    assert_allclose(
        ratios["transitions.stay"], np.exp(fit.model.transitions.stay.coefficients["x"])
    )
    with pytest.raises(ch.ModelError, match="odds_ratios"):
        ch.hazard_ratios(fit)


class BirthDeath(ch.AbstractTransitions):
    up: float = ch.parameter(ch.unit_interval)
    down: float = ch.parameter(ch.unit_interval)

    def log_matrix(self):
        u, d = self.up, self.down
        return jnp.log(jnp.array([[1 - u, u, 0], [d, 1 - u - d, u], [0, d, 1 - d]]))


def test_a_chain_that_is_defined_for_some_values_only_starts_and_stays_among_them():
    emission = ch.Joint({"a": ch.Normal(ch.fixed([0, 4, 8]), ch.fixed(1))})
    truth = ch.HMM(emission, 3, ch.fixed([0.3, 0.4, 0.3]), BirthDeath(0.55, 0.4))
    assert truth.transitions.allowed.tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    data = ch.Panel.from_frame(ch.simulate(truth, [10] * 100), id="id")
    fit = ch.fit(ch.HMM(emission, 3, truth.initial, BirthDeath()), data, restarts=1)
    assert fit.converged
    assert_allclose([fit.model.transitions.up, fit.model.transitions.down], [0.55, 0.4], atol=0.05)
    beyond = ch.replace(truth, lambda model: model.transitions.down, 0.6)
    assert jax.jit(ch.log_likelihood)(beyond, ch.prepare(truth, data)) == -np.inf


def test_probabilities_that_do_not_sum_to_1_are_refused():
    class Leaky(Sticky):
        def log_matrix(self):
            return jnp.log(jnp.where(jnp.eye(2), self.stay, 0.5))

    for make in (Leaky, lambda: BirthDeath(0.7, 0.6)):
        with pytest.raises(ch.ModelError, match="log_matrix must give the logs of probabilities"):
            ch.HMM(Round(), transitions=make())
