"""Summaries under jit, vmap and grad, against SciPy and finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import copulahmm_jax as ch
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.exponential import exponential
from tests.chains.test_varying import BASE, RATES, build, example

EMISSION, ENDPOINTS = ch.Joint({"y": ch.Normal(0, 1)}), ["left", "died"]


def test_the_host_check_refuses_only_what_would_meet_a_tracer():
    def on_host(x, argument):
        check_not_traced("table", argument, instead="Use array().")
        return x

    assert on_host(1.0, 2.0) == 1
    assert jax.grad(lambda x: on_host(x, 2.0))(1.0) == 1
    for traced in (jax.jit(lambda x: on_host(x, 2.0)), jax.grad(lambda x: on_host(x, {"a": x}))):
        with pytest.raises(ch.ModelError, match=r"table works on the host.* Use array\(\)\."):
            traced(1.0)


def chain(values, is_timed):
    transitions = (ch.ContinuousTime if is_timed else ch.Transitions)(values)
    return ch.HMM(EMISSION, 2, [1, 0], transitions, ENDPOINTS)


def generator(rates):
    return rates - np.diag(rates.sum(1))


def summaries(model, horizons, covariates):
    results = (
        ch.transition_probabilities(model, horizons, covariates=covariates),
        ch.time_in_states(model, horizons, covariates=covariates),
        ch.time_in_states(model, covariates=covariates),
        ch.sojourn(model, covariates=covariates),
        ch.endpoint_probabilities(model, covariates=covariates),
        ch.time_to_endpoint(model, covariates=covariates),
    )
    assert len({type(result) is np.ndarray for result in results}) == 1
    return results


@pytest.mark.parametrize("kind", ["regressed steps", "regressed rates"])
def test_traced_summaries_equal_plain_ones_and_their_differences(kind):
    model, horizons = build(kind), np.array([0, 1, 13])
    leaves, structure = jax.tree.flatten((model, np.array([30.0])))
    start = np.concatenate(leaves)
    places = np.split(np.arange(len(start)), np.cumsum([len(leaf) for leaf in leaves[:-1]]))

    def flat(vector):
        model, age = structure.unflatten([vector[place] for place in places])
        results = summaries(model, horizons, {"age": age[0], "sex": "M"})
        return vector.__array_namespace__().concatenate([result.ravel() for result in results])

    values, jacobian = jax.jit(lambda v: (flat(v), jax.jacrev(flat)(v)))(start)
    assert_allclose(values, flat(start), rtol=1e-12)
    for direction in np.random.default_rng(0).normal(size=(3, len(start))):
        difference = (flat(start + 1e-6 * direction) - flat(start - 1e-6 * direction)) / 2e-6
        assert_allclose(np.asarray(jacobian) @ direction, difference, rtol=1e-5, atol=1e-7)


def test_the_derivative_in_time_is_kolmogorovs():
    model, times, q = chain(RATES, True), jnp.array([0, 0.01, 2.5, 40]), generator(RATES)
    exact = np.array([linalg.expm(q * time) for time in np.asarray(times)])

    def both(time):
        return ch.transition_probabilities(model, time), ch.time_in_states(model, time)

    (probs, _), (change, growth) = jax.vmap(lambda t: (both(t), jax.jacrev(both)(t)))(times)
    assert_allclose(probs, exact, atol=1e-14)
    assert_allclose(change, exact @ q, atol=1e-13)
    assert_allclose(growth, exact[:, :2, :2], atol=1e-13)
    # The likelihood's own exponential has the same relative accuracy.
    assert_allclose(probs, np.moveaxis(jax.jit(exponential)(RATES, times), -1, 0), rtol=1e-12)


def test_a_time_that_cannot_be_traced_spoils_no_other():
    model = chain(RATES, True)
    probs = jax.jit(ch.transition_probabilities)(model, np.array([2, -1, np.inf, 1e30]))
    assert_allclose(probs[0], linalg.expm(2 * generator(RATES)), atol=1e-14)
    assert np.isnan(probs[1:]).all()


def test_a_traced_number_of_steps_is_whole_and_has_no_derivative():
    model = chain(BASE, False)
    probs = jax.vmap(lambda n: ch.transition_probabilities(model, n))(jnp.array([0, 6, 1.5, -1]))
    assert_allclose(probs[:2], [np.eye(4), np.linalg.matrix_power(BASE, 6)])
    assert np.isnan(probs[2:]).all()
    with pytest.raises(ch.ModelError, match="whole steps"):
        jax.grad(lambda n: ch.time_in_states(model, n)[0, 0])(3.0)


def test_a_state_that_is_never_left_spoils_no_other_derivative():
    def finite(rate):
        rates = jnp.zeros((3, 3)).at[0, 1:].set(jnp.array([rate, 0.1]))
        transitions = ch.ContinuousTime(rates, allowed=[[0, 1, 1], [0, 0, 0], [0, 0, 0]])
        model = ch.HMM(EMISSION, 2, [1, 0], transitions, "died")
        results = ch.sojourn(model), ch.time_in_states(model), ch.time_to_endpoint(model)
        return jnp.array([result.ravel()[0] for result in results])

    assert_allclose(jax.jit(jax.jacrev(finite))(0.3), -1 / 0.4**2)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, data: ch.forecast(model, data, times=1),
        ch.prevalence,
        lambda model, _: ch.hazard_ratios(model),
        lambda model, _: ch.odds_ratios(model),
        lambda model, _: ch.hoeffding_test(*[jax.tree.leaves(model)[0]] * 2),
        lambda model, _: ch.sojourn(fit_of(model)),
        lambda model, _: fit_of(model).parameters(),
    ],
)
def test_tables_say_that_they_cannot_be_traced(call):
    model, data = example("regressed rates")
    with pytest.raises(ch.ModelError, match="cannot be traced"):
        jax.grad(lambda model: call(model, data))(model)


def fit_of(model):
    fields = {field.name: None for field in dataclasses.fields(ch.Fit)}
    return ch.Fit(**fields | {"model": model})
