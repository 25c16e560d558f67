import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import copulahmm_jax as ch

EMISSION = ch.Joint({"x": ch.Normal([0, 2, 4], 1)})
MATRIX = np.array([[0.8, 0.15, 0.05], [0.2, 0.7, 0.1], [0.3, 0.1, 0.6]])


def stationary(matrix):
    return np.linalg.solve((np.eye(3) - matrix + 1).T, np.ones(3))


def test_the_law_solves_its_equation_and_costs_no_parameter():
    model = ch.HMM(EMISSION, initial="stationary", transitions=MATRIX)
    np.testing.assert_allclose(model.initial.probs, stationary(MATRIX), rtol=1e-13)
    assert model.n_parameters == 12 == sum(leaf.size for leaf in jax.tree.leaves(model))
    swapped = ch.reorder_states(model, [2, 0, 1])
    np.testing.assert_allclose(swapped.initial.probs, stationary(MATRIX)[[2, 0, 1]])


def test_transient_states_and_rare_moves():
    matrix = [[0.5, 0.25, 0.25], [0, 1 - 1e-30, 1e-30], [0, 3e-30, 1 - 3e-30]]
    model = ch.HMM(EMISSION, initial="stationary", transitions=matrix)
    np.testing.assert_allclose(model.initial.probs, [0, 0.75, 0.25], rtol=1e-12)


def test_the_update_maximises_and_normalised_counts_do_not():
    start = ch.HMM(EMISSION, initial=[0.1, 0.1, 0.8], transitions=MATRIX)
    table = ch.simulate(start, [3] * 200)
    first = np.bincount(table.state[::3])
    paths = table.state.to_numpy().reshape(-1, 3)
    moves = pd.crosstab(paths[:, :2].ravel(), paths[:, 1:].ravel()).to_numpy()

    def objective(matrix):
        return first @ np.log(stationary(matrix)) + (moves * np.log(matrix)).sum()

    model = ch.HMM(EMISSION, initial="stationary", transitions=MATRIX)
    data = ch.Panel.from_frame(table, id="id", state="state")
    reached = objective(np.asarray(ch.em_step(model, data)[0].transitions.matrix))
    best = optimize.minimize(lambda v: -objective(special.softmax(v.reshape(3, 3), 1)), np.zeros(9))
    assert reached == pytest.approx(-best.fun, abs=1e-7)
    assert reached > objective(moves / moves.sum(1, keepdims=True)) + 1


def test_solvers_agree_where_the_gradient_vanishes():
    model = ch.HMM(EMISSION, initial="stationary", transitions=MATRIX)
    data = ch.prepare(model, ch.Panel.from_frame(ch.simulate(model, [4] * 150), id="id"))
    default, plain = ch.fit(model, data), ch.fit(model, data, solver=ch.EM())
    assert default.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-4)
    assert np.diff(plain.history).min() > -1e-9
    gradient = jax.grad(ch.log_likelihood)(default.model, data)
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"endpoints": ["died"]}, "endpoint"), ({"transitions": np.eye(3)}, "closed classes")],
)
def test_chains_without_one_stationary_law_are_refused(options, message):
    with pytest.raises(ch.ModelError, match=message):
        ch.HMM(EMISSION, initial="stationary", **options)
