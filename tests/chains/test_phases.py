"""Coxian stays in continuous time, against sums over the paths of phases."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import copulahmm_jax as ch

NAN = np.nan
PHASES, STATES = [2, 1], np.array([0, 0, 1, 2])
SUMS, IS_WITHIN = np.eye(3)[STATES], STATES[:, None] == STATES
RATES = np.array([[0, 1.5, 0.1, 0.3], [0, 0, 0.6, 0.05], [0.4, 0, 0, 0.2], [0, 0, 0, 0]])
BY_STATE = np.array([[0, 0.3, 0.1], [0.4, 0, 0.2], [0, 0, 0]])
SLOPES = np.array([[0, 0.4, -0.3], [0.2, 0, 0.5], [0, 0, 0]])
WIDE_SLOPES = SLOPES[STATES][:, STATES] * (RATES > 0)
INITIAL, MEANS = np.array([0.7, 0.3]), np.array([0.0, 1.5])
EMISSION = ch.Joint({"y": ch.Normal(MEANS, 1)})
TABLE = pd.DataFrame(
    [
        (0, 0.0, None, 0.3, 0, 0, 0, 0.5),
        (0, 0.7, None, 1.2, 0, 0, 1, -1.0),
        (0, 1.9, None, NAN, 0, 0, 0, 0.2),
        (0, 2.4, None, NAN, 1, 0, 1, 0.2),
        (1, 0.0, "0", 0.9, 0, 0, 0, 1.0),
        (1, 1.1, "0", NAN, 0, 0, 1, 0.0),
        (1, 1.5, "0|1", 2.0, 0, 0, 0, 0.4),
        (1, 4.0, None, NAN, 0, 1, 1, 0.4),
        (2, 0.0, "1", NAN, 0, 0, 0, -0.5),
        (2, 0.4, "0", 1.6, 0, 0, 1, 0.3),
        (2, 3.0, None, NAN, 1, 0, 0, 0.3),
    ],
    columns=["id", "time", "state", "y", "died", "censored", "exact", "x"],
)
ROLES = {"id": "id", "time": "time", "state": "state"}
PANEL = ch.Panel.from_frame(TABLE, **ROLES)


def phased(*arguments, initial=INITIAL, **options):
    chain = ch.ContinuousTime(*arguments, **options, phases=PHASES)
    return ch.HMM(EMISSION, initial=initial, transitions=chain, endpoints="died")


MODEL = phased(RATES)
REGRESSED = phased(ch.linear("x", RATES, {"x": WIDE_SLOPES}))


def generator(rates):
    return rates - np.diag(rates.sum(1))


def step_matrix(rates, before, row, is_exact):
    gap = row.time - before.time
    if not is_exact:
        passed = linalg.expm(generator(rates) * gap)
        return passed @ rates if row.died else passed
    may_move = row.died or pd.notna(row.state) or pd.notna(row.y)
    passed = linalg.expm(generator(rates) * IS_WITHIN * gap)
    return passed + may_move * passed @ (rates * ~IS_WITHIN)


def enumerated(slopes, has_exact):
    """Return the log-likelihood, and each row's posterior over the phases."""
    total, posteriors = 0, []
    for _, table in TABLE.groupby("id"):
        rows = [*table.itertuples()]
        paths = np.array([*itertools.product(range(4), repeat=len(rows))])
        joint = np.array([INITIAL[0], 0, INITIAL[1], 0])[paths[:, 0]]
        for t, row in enumerate(rows):
            density = np.append(stats.norm.pdf(row.y, MEANS) if pd.notna(row.y) else [1, 1], 0)
            density = np.array([0, 0, 1]) if row.died else density
            if pd.notna(row.state):
                density = density * np.isin([0, 1, 2], [*map(int, row.state.split("|"))])
            joint = joint * density[STATES][paths[:, t]]
            if t:
                rates = RATES * np.exp(slopes * rows[t - 1].x)
                matrix = step_matrix(rates, rows[t - 1], row, has_exact and row.exact)
                joint = joint * matrix[paths[:, t - 1], paths[:, t]]
        total += np.log(joint.sum())
        posteriors += [np.bincount(column, joint, 4) / joint.sum() for column in paths.T]
    return total, np.array(posteriors)


@pytest.mark.parametrize(
    ("is_regressed", "has_exact"),
    [
        (False, False),
        pytest.param(False, True, marks=pytest.mark.slow),
        pytest.param(True, True, marks=pytest.mark.slow),
    ],
)
def test_the_likelihood_and_its_gradient_are_those_of_all_paths(is_regressed, has_exact):
    model = REGRESSED if is_regressed else MODEL
    panel = ch.Panel.from_frame(TABLE, **ROLES, exact="exact") if has_exact else PANEL
    total, posteriors = enumerated(WIDE_SLOPES * is_regressed, has_exact)
    data = ch.prepare(model, panel)
    value, gradient = jax.value_and_grad(ch.log_likelihood)(model, data)
    assert_allclose(value, total, rtol=1e-10)
    assert_allclose(ch.smoothed(model, data), posteriors @ SUMS, atol=1e-10)

    rng, (leaves, tree) = np.random.default_rng(0), jax.tree.flatten(model)
    steps = [1e-5 * rng.normal(size=leaf.shape) for leaf in leaves]
    sides = [
        tree.unflatten([np.asarray(x) + sign * step for x, step in zip(leaves, steps, strict=True)])
        for sign in (1, -1)
    ]
    high, low = (jax.value_and_grad(ch.log_likelihood)(side, data)[0] for side in sides)
    change = sum(np.dot(g, step) for g, step in zip(jax.tree.leaves(gradient), steps, strict=True))
    assert_allclose(change, (high - low) / 2, rtol=1e-6)


def test_summaries_are_from_the_entry_to_a_state():
    entries, times = [0, 2], np.linalg.inv(-generator(RATES)[:3, :3])
    ahead = linalg.expm(2 * generator(RATES))[[0, 2, 3]] @ SUMS
    assert_allclose(ch.transition_probabilities(MODEL, 2), ahead, atol=1e-12)
    assert_allclose(ch.time_in_states(MODEL), times[entries] @ SUMS[:3, :2])
    assert_allclose(ch.time_to_endpoint(MODEL)[:, 0], times[entries].sum(1))
    assert_allclose(ch.sojourn(MODEL), [(1 + 1.5 / 0.65) / 1.9, 1 / 0.6])


def test_rates_by_state_give_exponential_stays():
    rates = ch.linear("x", BY_STATE, {"x": SLOPES})
    plain = ch.HMM(EMISSION, 2, INITIAL, ch.ContinuousTime(rates), "died")
    model, at = phased(rates), {"covariates": {"x": 0.7}}
    assert model.n_parameters == plain.n_parameters + 3
    assert_allclose(*(ch.transition_probabilities(m, 1.5, **at) for m in (model, plain)))
    pd.testing.assert_frame_equal(ch.hazard_ratios(model), ch.hazard_ratios(plain))
    pd.testing.assert_frame_equal(ch.effects(model), ch.effects(plain))


@pytest.mark.slow
def test_forecasts_remember_the_phase():
    filtered = enumerated(0, False)[1][7]
    ahead = filtered @ linalg.expm(generator(RATES) * 1.5) @ SUMS
    table = ch.forecast(MODEL, PANEL, times=1.5).set_index("id")
    assert_allclose(table.loc[1, ["state_0", "state_1", "risk_died"]], ahead, atol=1e-10)

    first = np.array([INITIAL[0], 0, INITIAL[1], 0])
    expected = first @ linalg.expm(generator(RATES)) @ SUMS
    table = ch.prevalence(MODEL, PANEL, times=[1])
    assert_allclose(table["expected"], expected, atol=1e-10)
    assert_allclose(table["observed"].sum(), 1)


def test_simulated_stays_have_the_coxian_distribution():
    n = 3000
    plan = {"id": np.arange(n).repeat(2), "time": np.tile([0, 200.0], n), "exact": 1}
    plan = ch.Panel.from_frame(pd.DataFrame(plan), id="id", time="time", exact="exact")
    table = ch.simulate(phased(RATES, initial=[1, 0]), plan, seed=0)
    assert (table.groupby("id")["state"].diff() != 0).all()
    stays, within = table.groupby("id")["time"].nth(1).to_numpy(), generator(RATES)[:2, :2]
    survival = linalg.expm(within[None] * stays[:, None, None])[:, 0].sum(1)
    assert stats.kstest(survival, "uniform").pvalue > 0.01


@pytest.mark.slow
def test_a_fit_is_shown_in_the_models_states_and_holds_the_memoryless_one():
    data = ch.Panel.from_frame(ch.simulate(MODEL, [5] * 60), **ROLES)
    plain, fit = (
        ch.fit(ch.HMM(None, 2, INITIAL, chain, "died"), data, restarts=1)
        for chain in (ch.ContinuousTime(BY_STATE), MODEL.transitions)
    )
    stays = next(line for line in fit.summary().splitlines() if line.startswith("mean stay"))
    assert_allclose([*map(float, stays.split()[2:])], ch.sojourn(fit.model), rtol=1e-3)
    assert "rate from 0 (phase 2) to" in fit.summary()
    # The nesting is found before the method is judged.
    with pytest.raises(ch.ModelError, match="limit fails for the number of states, phases"):
        ch.likelihood_ratio_test(plain, fit, method="delta")


@pytest.mark.slow
def test_the_phases_of_a_single_state_get_many_starts():
    def survival(rates):
        return ch.HMM(None, transitions=ch.ContinuousTime(rates, phases=[2]), endpoints="died")

    truth = survival([[0, 0.15, 0.3], [0, 0, 0.02], [0, 0, 0]])
    data = ch.Panel.from_frame(ch.simulate(truth, [15] * 200), id="id", time="time")
    fit = ch.fit(survival(None), data)
    assert " starts reached" in fit.summary()
    assert fit.log_likelihood > ch.fit(truth, data).log_likelihood - 1e-3


def test_a_stationary_start_is_over_the_phases():
    model = ch.HMM(EMISSION, 2, "stationary", ch.ContinuousTime(RATES[:3, :3], phases=PHASES))
    balance = linalg.null_space(generator(RATES[:3, :3]).T)[:, 0]
    panel = ch.Panel.from_frame({"id": [0], "time": [0], "y": [0.4]}, id="id", time="time")
    terms = np.log(balance / balance.sum()) + stats.norm.logpdf(0.4, MEANS[STATES[:3]])
    assert_allclose(ch.log_likelihood(model, panel), special.logsumexp(terms), rtol=1e-10)


def test_formulas_ties_and_priors_are_by_the_models_moves():
    def sized(model):
        return ch.initialize(model, PANEL, jax.random.key(0))

    by_move = sized(phased(allowed=BY_STATE > 0, formula={"0->1": "x", "*->died": "time"}))
    slopes = by_move.transitions.stored("rates").slopes
    assert_array_equal(np.argwhere(slopes["x"].layout.is_free), [[0, 2], [1, 2]])
    assert [slope.layout.n_free for slope in slopes.values()] == [1, 2]

    deaths = ch.tied([[0, 0, 1], [0, 0, 1], [0, 0, 0]])
    assert phased(deaths).n_parameters == phased().n_parameters - 2
    one_effect = phased(ch.linear("x", BY_STATE, {"x": ch.tied(deaths.tie_numbers, 0.2)}))
    assert one_effect.n_parameters == phased().n_parameters + 3

    model = phased(ch.prior(ch.Gamma(2.0, 3.0), RATES))
    wanted = ch.Gamma(2.0, 3.0).log_prob(RATES[RATES > 0]).sum()
    assert_allclose(ch.log_prior(model), wanted)
    model = phased(ch.prior(ch.Gamma(2.0, 3.0), BY_STATE))
    rates = np.asarray(model.transitions.rates)
    assert_allclose(ch.log_prior(model), ch.Gamma(2.0, 3.0).log_prob(rates[RATES > 0]).sum())


def test_states_take_their_phases_with_them():
    moved = ch.reorder_states(REGRESSED, [1, 0])
    assert moved.transitions.phases == (1, 2)
    at = {"covariates": {"x": 1.0}}
    assert_allclose(ch.sojourn(moved, **at), ch.sojourn(REGRESSED, **at)[::-1])


def test_a_file_keeps_the_phases(tmp_path):
    ch.save(REGRESSED, tmp_path / "model.json")
    for path in (tmp_path / "model.json", Path(__file__).parents[1] / "fixtures" / "phases.json"):
        loaded = ch.load(path)
        assert jax.tree.structure(loaded) == jax.tree.structure(REGRESSED)
        assert_allclose(*(np.concatenate(jax.tree.leaves(m)) for m in (loaded, REGRESSED)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"phases": 2}, "whole number from 1 for each"),
        ({"phases": [2, 0]}, "whole number from 1 for each"),
        ({"phases": [100, 1]}, "may add up to 100"),
        ({"phases": [2, 1, 1]}, "each of the 2 hidden states"),
        ({"rates": np.ones((5, 5)) - np.eye(5)}, r"\(3, 3\).*or \(4, 4\)"),
        ({"rates": RATES + np.eye(4, k=-1) * [1, 0, 0, 0]}, r"'0 \(phase 2\)->0 \(phase 1\)'"),
        ({"rates": RATES * [1, 0, 1, 1]}, "never reached"),
        ({"allowed": [[0, 0, 0], [1, 0, 1]]}, "State 0 is never left"),
        ({"rates": ch.linear("x", RATES, {"x": RATES})}, "same in all phases"),
        ({"formula": {"0->0": "x"}}, "Its moves are: 0->1, 0->died, 1->0, 1->died"),
    ],
)
def test_what_has_no_meaning_is_refused(arguments, message):
    with pytest.raises(ch.ModelError, match=message):
        ch.HMM(EMISSION, 2, None, ch.ContinuousTime(**{"phases": PHASES} | arguments), "died")
