import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.engine.objective import Objective
from copulahmm_jax.fitting import loop, moves
from copulahmm_jax.fitting.fit import to_fit
from copulahmm_jax.fitting.multistart import new_search, successive_halving
from copulahmm_jax.fitting.progress import silent
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.fitting.split_merge import split_and_merge, warm_start

CENTRES = [0, 10, 20, 24]
CHAIN = {"initial": [0.25] * 4, "transitions": 0.6 * np.eye(4) + 0.1}
# Two states share one group of rows, and one state covers two groups.
TRAPS = [[-1, 1, 10, 22], [0, 9, 11, 22]] * 2


def normal(loc):
    return ch.HMM(ch.Joint({"x": ch.Normal(loc, np.ones(4))}), **CHAIN)


INCOMPLETE = ch.HMM(ch.Joint({"x": ch.Normal()}), 4)


@pytest.fixture(scope="module")
def data():
    return ch.prepare(
        INCOMPLETE, ch.Panel.from_frame(ch.simulate(normal(CENTRES), [10] * 80), id="id")
    )


def searched(model, starts, data):
    return successive_halving(new_search(model, model, data, Settings()), starts, len(starts))


def test_a_state_moves_to_where_two_groups_share_one(data, monkeypatch):
    search, best = searched(INCOMPLETE, [*map(normal, TRAPS)], data), ch.fit(normal(CENTRES), data)
    before = to_fit(search)
    assert before.converged and before.log_likelihood < best.log_likelihood - 50

    expect, calls = Objective.after_e_step, []
    monkeypatch.setattr(loop, "batch_width", lambda *_: 0)  # So that each pass is a call.
    monkeypatch.setattr(Objective, "after_e_step", lambda *a: calls.append(0) or expect(*a))
    fit = to_fit(split_and_merge(search, silent))
    assert to_fit(search).passes == before.passes
    assert fit.converged and fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-5)
    assert_allclose(fit.model.emission.margins["x"].loc, CENTRES, atol=0.3)
    assert fit.passes == fit.restarts.passes.sum() == before.passes + len(calls)
    assert len(fit.restarts) == 4 and np.diff(fit.history).min() > -1e-9


def test_few_starts_reach_the_maximum_whatever_the_seed(data):
    best = ch.fit(normal(CENTRES), data).log_likelihood
    reached = [ch.fit(INCOMPLETE, data, restarts=4, seed=seed).log_likelihood for seed in range(12)]
    assert_allclose(reached, best, atol=1e-5, rtol=0)


def test_the_search_stops_after_one_round_only_if_the_starts_agree():
    easy, hard = (
        ch.fit(INCOMPLETE, ch.Panel.from_frame(ch.simulate(normal(loc), [10] * 80), id="id"))
        for loc in ([0, 4, 8, 12], [0, 0, 10, 10])
    )
    assert (len(easy.restarts), easy.n_agreeing) == (8, 8)
    assert "8 of 8 starts reached this maximum" in easy.summary()
    assert len(hard.restarts) == 64
    assert hard.n_agreeing == (abs(hard.restarts.objective - hard.history[-1]) < 0.05).sum() < 32


def test_a_candidate_with_a_neighbour_still_moves_its_states(monkeypatch):
    panel = ch.Panel.from_frame(ch.simulate(normal([0, 0, 10, 10]), [10] * 80), id="id")
    alone, moved = ch.fit(INCOMPLETE, panel, restarts=4), []

    def note(search, report):
        moved.append(search.model.n_states)
        return split_and_merge(search, report)

    monkeypatch.setattr(moves, "split_and_merge", note)
    models = {3: ch.HMM(ch.Joint({"x": ch.Normal()}), 3), 4: INCOMPLETE}
    selected = ch.select(models, panel, restarts=4).fits[4]
    assert sorted(moved) == [3, 4] and selected.log_likelihood > alone.log_likelihood - 1e-5


def test_select_moves_the_states_of_a_lone_candidate():
    # With more states than groups, the starts end on many maxima.
    panel = ch.Panel.from_frame(ch.simulate(normal([0, 0, 10, 10]), [10] * 80), id="id")
    alone = ch.fit(INCOMPLETE, panel, restarts=4)
    selected = ch.select({4: INCOMPLETE}, panel, restarts=4).best
    assert (selected.log_likelihood, selected.passes) == (alone.log_likelihood, alone.passes)
    # Without a move, a start takes one pass more than it takes steps.
    assert (selected.restarts.passes > selected.restarts.steps + 100).any()


@pytest.mark.parametrize(
    ("model", "starts"),
    [(INCOMPLETE, [CENTRES] * 3 + TRAPS[:1]), (normal(TRAPS[0]), TRAPS)],
    ids=["the starts agree", "the user told the states apart"],
)
def test_nothing_moves_if(model, starts, data):
    search = searched(model, [*map(normal, starts)], data)
    assert split_and_merge(search, silent) is search


def in_continuous_time(loc, rates, initial=(0.25,) * 4):
    return ch.HMM(ch.Joint({"x": ch.Normal(loc, np.ones(4))}), 4, initial, ch.ContinuousTime(rates))


RATES = 0.1 * (1 - np.eye(4))


@pytest.fixture(scope="module")
def timed():
    table = ch.simulate(in_continuous_time(CENTRES, RATES), [10] * 80)
    return ch.Panel.from_frame(table, id="id", time="time")


def test_the_halves_of_a_split_state_share_its_rates_and_exchange():
    model = in_continuous_time(CENTRES, RATES)
    rates = warm_start(model, model, np.array([0, 1, 2, 2]), None).transitions.rates
    assert_allclose(rates[:2], [[0, 0.1, 0.05, 0.05], [0.1, 0, 0.05, 0.05]])
    split = warm_start(model, model, np.array([0, 1, 2, 2]), np.random.default_rng(0))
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
