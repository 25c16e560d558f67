"""Tempered and sampled E-steps, and chains with more states than the model, by enumeration."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import copulahmm_jax as ch
from copulahmm_jax.numerics import hardware

LOC, FIRST = np.array([0.0, 1.5]), np.array([0.6, 0.4])
MATRIX, RATES = np.array([[0.7, 0.3], [0.2, 0.8]]), np.array([[-0.4, 0.4], [0.3, -0.3]])
Y, TIME = np.array([0.2, 1.9, -0.4, 1.1, 2.3]), np.array([0.0, 0.5, 2.0, 2.2, 4.0])
PANEL = ch.Panel.from_frame(pd.DataFrame({"id": 1, "t": TIME, "y": Y}), id="id", time="t")
EMISSION = ch.Joint({"y": ch.Normal(LOC, 1)})
STEPS = ch.HMM(EMISSION, 2, FIRST, MATRIX)
TIMED = ch.HMM(EMISSION, 2, FIRST, ch.ContinuousTime(RATES))


def enumerated(first, matrices, emission_states=(0, 1)):
    """Every path of the chain, and its log joint density with the data."""
    paths = np.array([*itertools.product(range(len(first)), repeat=len(Y))])
    with np.errstate(divide="ignore"):
        joint = np.log(first[paths[:, 0]])
        for t, matrix in enumerate(matrices):
            joint += np.log(matrix[paths[:, t], paths[:, t + 1]])
    shown = np.array(emission_states)[paths]
    return shown, joint + stats.norm.logpdf(Y, LOC[shown]).sum(1)


def marginals(paths, log_weights):
    return np.stack([special.softmax(log_weights) @ (paths == state) for state in (0, 1)], 1)


@pytest.mark.parametrize("model", [STEPS, TIMED], ids=["steps", "timed"])
@pytest.mark.parametrize("temperature", [0.05, 1.0, 3.0])
def test_a_temperature_divides_the_log_joint_density(model, temperature):
    matrices = [linalg.expm(RATES * gap) if model is TIMED else MATRIX for gap in np.diff(TIME)]
    paths, joint = enumerated(FIRST, matrices)
    weights = marginals(paths, joint / temperature)
    statistics, value = ch.e_step(model, PANEL, temperature=temperature)
    following = ch.m_step(model, statistics, PANEL)
    assert_allclose(value, temperature * special.logsumexp(joint / temperature), rtol=1e-10)
    assert_allclose(following.emission.margins["y"].loc, Y @ weights / weights.sum(0), rtol=1e-9)
    assert_allclose(following.initial.probs, weights[0], atol=1e-9)


def test_a_temperature_is_the_same_on_a_sequence_that_is_cut_in_time(monkeypatch):
    panel = ch.Panel.from_arrays(np.random.default_rng(0).normal(size=(1, 60, 1)), None, ["y"])
    whole = ch.e_step(STEPS, panel, temperature=2.0)
    monkeypatch.setattr(hardware, "CPU", hardware.CPU._replace(cut_from_rows=32))
    data = ch.prepare(STEPS, panel)
    assert data.objective.groups[0].is_cut
    cut = ch.e_step(STEPS, data, temperature=2.0)
    for got, expected in zip(jax.tree.leaves(cut), jax.tree.leaves(whole), strict=True):
        assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_the_counts_of_a_path_replace_the_posterior():
    path = np.array([0, 1, 0, 0, 1])
    statistics, value = ch.e_step(STEPS, PANEL, states=path)
    paths, joint = enumerated(FIRST, [MATRIX] * 4)
    assert_allclose(value, joint[(paths == path).all(1)], rtol=1e-12)
    assert_allclose(statistics.transitions, [[1, 2], [1, 0]], atol=1e-12)
    loc = ch.m_step(STEPS, statistics, PANEL).emission.margins["y"].loc
    assert_allclose(loc, [Y[path == 0].mean(), Y[path == 1].mean()], rtol=1e-12)
    partly = ch.e_step(STEPS, PANEL, states=np.array([0, -1, -1, 0, 1]))[1]
    assert_allclose(partly, special.logsumexp(joint[(paths == path)[:, [0, 3, 4]].all(1)]))


def test_a_scoring_step_follows_a_path_although_the_likelihood_falls():
    model = ch.HMM(ch.Joint({"y": ch.Weibull([2, 2], [1, 3])}), 2, FIRST, MATRIX)
    table = ch.simulate(model, [20] * 5)
    data = ch.prepare(model, ch.Panel.from_frame(table, id="id"))
    statistics, _ = ch.e_step(model, data, states=1 - table.state.to_numpy())
    following = ch.m_step(model, statistics, data)
    assert following.emission.margins["y"].scale[0] > 1.1
    assert ch.log_likelihood(following, data) < ch.log_likelihood(model, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "one positive number"),
        ({"temperature": [1, 2]}, "one positive number"),
        ({"states": np.zeros(4, int)}, "for each row"),
        ({"states": np.zeros(5)}, "whole number"),
        ({"states": np.full(5, 2)}, "from 0 to 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ch.e_step(STEPS, PANEL, **options)


def test_an_impossible_path_is_refused_by_its_row():
    model = ch.HMM(EMISSION, 2, FIRST, [[0.5, 0.5], [0, 1]])
    with pytest.raises(ch.DataError, match=r"(?i)row 2\b.*probability 0"):
        ch.e_step(model, PANEL, states=np.array([0, 1, 0, 1, 1]))


PHASES = np.array([[0.5, 0.5, 0], [0, 0.4, 0.6], [0.3, 0, 0.7]])


class TwoPhases(ch.AbstractTransitions):
    """The first state is passed in two phases."""

    emission_states = (0, 0, 1)
    stay: jax.Array = ch.parameter(ch.unit_interval)

    def log_matrix(self):
        first = jnp.log(jnp.stack([self.stay, 1 - self.stay]))
        return jnp.log(PHASES).at[0, :2].set(first)

    def for_states(self, n_states, n_endpoints):
        return self


class FirstPhase(ch.AbstractInitial):
    probs: tuple = eqx.field(static=True, default=(0.6, 0.0, 0.4))

    def log_initial(self):
        return jnp.log(jnp.array(self.probs))

    def for_chain(self, transitions, n_states):
        return self


def test_states_of_a_chain_can_share_an_emission():
    model = ch.HMM(EMISSION, 2, FirstPhase(), TwoPhases(0.5))
    paths, joint = enumerated(np.array([0.6, 0, 0.4]), [PHASES] * 4, (0, 0, 1))
    weights = marginals(paths, joint)
    following, log_likelihood = ch.em_step(model, PANEL)
    assert_allclose(log_likelihood, special.logsumexp(joint), rtol=1e-12)
    assert_allclose(following.emission.margins["y"].loc, Y @ weights / weights.sum(0), rtol=1e-10)
    assert_allclose(ch.smoothed(model, PANEL), weights, atol=1e-12)
    assert_array_equal(ch.viterbi(model, PANEL), paths[joint.argmax()])
