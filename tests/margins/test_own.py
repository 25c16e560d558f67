"""A user's margin: the names of its parameters, its M-step and its guard against collapse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.margins import AbstractExponentialFamily

Y = np.random.default_rng(0).normal(3, 2, 40)
STATES = np.arange(40) % 2


class Gauss(AbstractExponentialFamily):
    centre: jax.Array = ch.parameter(ch.real)
    width: jax.Array = ch.parameter(ch.positive)

    def statistics(self, y):
        return y, y**2

    def expected_log_prob(self, weight, totals):
        squares = totals[1] - 2 * self.centre * totals[0] + weight * self.centre**2
        return -squares / self.width**2 / 2 - weight * jnp.log(self.width * (2 * np.pi) ** 0.5)

    def m_step(self, weight, totals):
        mean = totals[0] / weight
        return {"centre": mean, "width": jnp.sqrt(totals[1] / weight - mean**2)}

    def log_tails(self, y):
        z = (y - self.centre) / self.width
        return jax.scipy.special.log_ndtr(z), jax.scipy.special.log_ndtr(-z)

    def quantile(self, u):
        return self.centre + self.width * jax.scipy.special.ndtri(u)


def model(margin):
    return ch.HMM(ch.Joint({"y": margin}), 2, [0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]])


def known_states(y):
    return ch.Panel.from_frame({"y": y, "state": STATES}, state="state")


def after_one_step(margin):
    return ch.em_step(model(margin), known_states(Y))[0].emission.margins["y"]


def test_a_closed_form_m_step_reaches_the_maximum():
    stepped, by_state = after_one_step(Gauss([0, 1], [1, 1])), Y.reshape(-1, 2)
    assert_allclose([stepped.centre, stepped.width], [by_state.mean(0), by_state.std(0)], 1e-12)


def test_a_closed_form_gives_way_to_fixed_and_shared_parameters():
    stepped = after_one_step(Gauss(ch.fixed([0, 1]), ch.shared(1)))
    assert_allclose(stepped.width, np.sqrt(np.mean((Y - STATES) ** 2)), 1e-9)


def test_an_m_step_must_give_every_parameter():
    class Forgetful(Gauss):
        def m_step(self, weight, totals):
            return {"centre": totals[0] / weight}

    with pytest.raises(ch.ModelError, match=r"Forgetful.m_step .*\['centre', 'width'\]"):
        after_one_step(Forgetful([0, 1], [1, 1]))


@pytest.mark.slow
def test_a_state_on_one_value_is_kept_from_collapsing():
    y = np.where(STATES == 0, 1.0, Y)
    fit = ch.fit(model(Gauss([0, 1], [1, 1])), known_states(y), restarts=1)
    assert fit.pseudo_rows is not None and fit.warnings
    assert fit.model.emission.margins["y"].width.min() > 0.1


def with_parameter(base, name):
    members = {"__annotations__": {name: jax.Array}, name: ch.parameter(ch.positive)}
    return type(base)("Mine", (base,), members)


@pytest.mark.parametrize(
    ("base", "name"),
    [(Gauss, "support"), (Gauss, "quantile"), (ch.Normal, "spacing"), (ch.JoeCopula, "strength")],
)
def test_a_parameter_that_would_hide_a_method_is_refused_by_name(base, name):
    with pytest.raises(ch.ModelError, match=f"Mine has a field called '{name}'"):
        with_parameter(base, name)()


@pytest.mark.parametrize("base", [Gauss, ch.Normal, ch.GaussianCopula, ch.JoeCopula])
def test_likely_names_of_parameters_are_free(base):
    names = "damping draw interior layers location mean penalty rank shape sides start width"
    for name in names.split():
        assert name in with_parameter(base, name)().own_parameters()


@pytest.mark.slow
def test_states_are_ordered_by_a_margin_with_a_parameter_called_location():
    class Logistic(ch.AbstractMargin):
        location: jax.Array = ch.parameter(ch.real)
        width: jax.Array = ch.parameter(ch.positive)

        def log_prob(self, y):
            return sum(self.log_tails(y)) - jnp.log(self.width)

        def log_tails(self, y):
            z = (y - self.location) / self.width
            return jax.nn.log_sigmoid(z), jax.nn.log_sigmoid(-z)

    data = ch.Panel.from_frame({"y": Y + 40 * (np.arange(40) < 20)})
    fit = ch.fit(ch.HMM(ch.Joint({"y": Logistic()}), 2), data, restarts=1)
    assert_allclose(fit.model.emission.margins["y"].location, [3, 43], atol=1)
