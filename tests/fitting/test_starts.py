import numpy as np
import pytest

import copulahmm_jax as ch


def test_a_one_way_chain_gets_its_clusters_in_the_order_of_time():
    matrix = 0.7 * np.eye(4) + 0.3 * np.eye(4, k=1)
    matrix[3, 3] = 1
    truth = ch.HMM(ch.Joint({"x": ch.Normal([0, 6, 3, 9], 1)}), None, [1, 0, 0, 0], matrix)
    data = ch.Panel.from_frame(ch.simulate(truth, [12] * 100), id="id")
    blank = ch.HMM(
        ch.Joint({"x": ch.Normal()}), None, [1, 0, 0, 0], ch.Transitions(None, matrix > 0)
    )
    for seed in range(5):
        loc = ch.fit(blank, data, restarts=5, seed=seed).model.emission.margins["x"].loc
        np.testing.assert_allclose(loc, [0, 6, 3, 9], atol=0.3)


def test_states_without_a_known_row_are_still_put_in_order():
    x = np.random.default_rng(0).normal(np.tile(np.repeat([10, 0, 5], 10), 4))
    data = ch.Panel.from_frame({"x": x, "state": np.where(x > 10, 0, np.nan)}, state="state")
    for seed in range(4):
        fit = ch.fit(ch.HMM(ch.Joint({"x": ch.Normal()}), 3), data, restarts=4, seed=seed)
        np.testing.assert_allclose(fit.model.emission.margins["x"].loc, [10, 0, 5], atol=0.5)


@pytest.mark.parametrize("solver", [None, ch.EM(), ch.IFM()])
def test_scoring_steps_arrive_from_two_hundred_deviations_away(solver):
    x = np.random.default_rng(0).normal(np.repeat([20, 30], 100), 2).round()
    emission = ch.Joint({"x0": ch.Rounded(ch.Normal([0, 50], 0.1))})
    model = ch.HMM(emission, initial=[0.5, 0.5], transitions=[[0.9, 0.1], [0.1, 0.9]])
    fit = ch.fit(model, ch.Panel.from_arrays(x), solver=solver, max_iter=200)
    assert fit.converged
    loc = fit.model.emission.margins["x0"].margin.loc
    np.testing.assert_allclose(np.sort(loc), x.reshape(2, -1).mean(1), atol=0.02)


def test_em_reaches_the_maximum_when_a_state_sits_in_one_interval():
    x = np.r_[np.full(100, 5.0), np.random.default_rng(0).normal(0, 2, 100).round()]
    model = ch.HMM(ch.Joint({"x0": ch.Rounded(ch.Normal())}), 2)
    data = ch.prepare(model, ch.Panel.from_arrays(x))
    best = ch.fit(model, data, restarts=4).log_likelihood
    for seed in range(5):
        fit = ch.fit(model, data, solver=ch.EM(), restarts=1, seed=seed)
        assert fit.converged and fit.log_likelihood == pytest.approx(best, abs=1e-3)
