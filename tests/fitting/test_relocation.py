import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.fitting import lockstep
from copulahmm_jax.fitting.contest import Contest
from copulahmm_jax.fitting.progress import silent
from copulahmm_jax.fitting.relocation import relocate
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.fitting.transplant import transplant
from copulahmm_jax.model.objective import Objective

CENTRES = [0, 10, 20, 24]
CHAIN = {"initial": [0.25] * 4, "transitions": 0.6 * np.eye(4) + 0.1}
# Two states share one group of rows, and one state covers two groups.
TRAPS = [[-1, 1, 10, 22], [0, 9, 11, 22]] * 2


def normal(loc):
    return ch.HMM(ch.Joint({"x": ch.Normal(loc, np.ones(4))}), **CHAIN)


BLANK = ch.HMM(ch.Joint({"x": ch.Normal()}), 4)


@pytest.fixture(scope="module")
def data():
    return ch.prepare(BLANK, ch.Panel.from_frame(ch.simulate(normal(CENTRES), [10] * 80), id="id"))


def raced(model, starts, data):
    contest = Contest(model, model, data, Settings())
    contest.race(contest.add(starts), silent, len(starts))
    return contest


def test_a_state_moves_to_where_two_groups_share_one(data, monkeypatch):
    contest, best = raced(BLANK, [*map(normal, TRAPS)], data), ch.fit(normal(CENTRES), data)
    before = contest.result()
    assert before.converged and before.log_likelihood < best.log_likelihood - 50

    expect, calls = Objective.e_step, []
    monkeypatch.setattr(lockstep, "width", lambda *_: 0)  # So that each pass is a call.
    monkeypatch.setattr(Objective, "e_step", lambda *a: calls.append(0) or expect(*a))
    relocate(contest, silent)
    fit = contest.result()
    assert fit.converged and fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-5)
    assert_allclose(fit.model.emission.margins["x"].loc, CENTRES, atol=0.3)
    assert fit.passes == fit.restarts.passes.sum() == before.passes + len(calls)
    assert len(fit.restarts) == 4 and np.diff(fit.history).min() > -1e-9


def test_few_starts_reach_the_maximum_whatever_the_seed(data):
    best = ch.fit(normal(CENTRES), data).log_likelihood
    reached = [ch.fit(BLANK, data, restarts=4, seed=seed).log_likelihood for seed in range(12)]
    assert_allclose(reached, best, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "starts"),
    [(BLANK, [CENTRES] * 3 + TRAPS[:1]), (normal(TRAPS[0]), TRAPS)],
    ids=["the starts agree", "the user told the states apart"],
)
def test_nothing_moves_if(model, starts, data):
    contest = raced(model, [*map(normal, starts)], data)
    leader, passes = contest.leader, contest.leader.passes
    relocate(contest, silent)
    assert contest.leader is leader and leader.passes == passes


def in_continuous_time(loc, rates, initial=(0.25,) * 4):
    return ch.HMM(ch.Joint({"x": ch.Normal(loc, np.ones(4))}), 4, initial, ch.ContinuousTime(rates))


RATES = 0.1 * (1 - np.eye(4))


@pytest.fixture(scope="module")
def timed():
    table = ch.simulate(in_continuous_time(CENTRES, RATES), [10] * 80)
    return ch.Panel.from_frame(table, id="id", time="time")


def test_the_halves_of_a_split_state_share_its_rates_and_exchange():
    model = in_continuous_time(CENTRES, RATES)
    rates = transplant(model, model, np.array([0, 1, 2, 2]), None).transitions.rates
    assert_allclose(rates[:2], [[0, 0.1, 0.05, 0.05], [0.1, 0, 0.05, 0.05]])
    split = transplant(model, model, np.array([0, 1, 2, 2]), np.random.default_rng(0))
    assert min(split.transitions.rates[2, 3], split.transitions.rates[3, 2]) > 1e-5


@pytest.mark.parametrize(
    ("solver", "initial"), [(None, (0.25,) * 4), (ch.EM(), (0.25,) * 4), (None, "stationary")]
)
def test_a_rate_that_is_all_but_zero_grows_again(solver, initial, timed):
    best = ch.fit(in_continuous_time(CENTRES, RATES, initial), timed)
    stuck = RATES.copy()
    stuck[2, 3] = stuck[3, 2] = 1e-30
    fit = ch.fit(in_continuous_time(CENTRES, stuck, initial), timed, solver=solver)
    assert fit.converged and fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-4)
