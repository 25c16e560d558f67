import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import copulahmm_jax as ch

SOLVERS = [None, ch.EM(), ch.IFM()]
MATRIX = [[0.8, 0.2], [0.3, 0.7]]


def coupled(first, second, correlation, **chain):
    margins = {"a": ch.Exponential(first), "b": ch.Exponential(second)}
    chain = {"initial": [0.5, 0.5], "transitions": MATRIX} | chain
    return ch.HMM(ch.Joint(margins, ch.GaussianCopula(correlation)), 2, **chain)


TRUTH = coupled([2, 0.2], [1, 0.1], [0.6, -0.4])


@pytest.fixture(scope="module")
def table():
    return ch.simulate(TRUTH, [8] * 100)


@pytest.fixture(scope="module")
def data(table):
    return ch.prepare(TRUTH, ch.Panel.from_frame(table, id="id"))


def test_em_and_the_default_climb_to_one_maximum_and_ifm_ends_below(data):
    default, plain, staged = (ch.fit(TRUTH, data, solver=solver) for solver in SOLVERS)
    assert default.converged and plain.converged and staged.converged
    assert plain.log_likelihood == pytest.approx(default.log_likelihood, abs=1e-4)
    assert 1e-3 < default.log_likelihood - staged.log_likelihood < 5
    assert min(np.diff(default.history).min(), np.diff(plain.history).min()) > -1e-9
    assert default.passes < plain.passes


def test_em_at_the_maximum_in_single_precision_has_converged(table):
    with jax.enable_x64(False):
        start = coupled([2, 0.2], [1, 0.1], [0.6, -0.4])
        first = ch.fit(start, ch.Panel.from_frame(table, id="id"), solver=ch.EM())
        again = ch.fit(first.model, first.data, solver=ch.EM())
    assert first.converged and again.converged
    assert again.log_likelihood == pytest.approx(first.log_likelihood, abs=0.02)


def test_a_fit_that_is_cut_short_says_so(data):
    fit = ch.fit(TRUTH, data, max_iter=2)
    assert not fit.converged
    assert "did not converge" in fit.warnings[0]
    assert "NOT CONVERGED" in fit.summary()


def test_a_probability_that_starts_at_the_boundary_comes_back(data):
    stuck = coupled(
        [2, 0.2],
        [1, 0.1],
        [0.6, -0.4],
        initial=[1 - 1e-25, 1e-25],
        transitions=[[1 - 1e-25, 1e-25], [0.3, 0.7]],
    )
    assert ch.fit(stuck, data).log_likelihood == pytest.approx(
        ch.fit(TRUTH, data).log_likelihood, abs=1e-4
    )


def test_criteria_and_tables(data):
    lines = []
    starts = [TRUTH, coupled([1, 0.5], [1, 0.5], [0, 0])]
    fit = ch.fit(TRUTH, data, restarts=starts, progress=lambda done, text: lines.append(done))
    assert fit.bic == pytest.approx(9 * np.log(800) - 2 * fit.log_likelihood)
    assert fit.aic == pytest.approx(18 - 2 * fit.log_likelihood)
    assert fit.restarts.converged.all() and fit.restarts.passes.sum() == fit.passes
    assert fit.trace.objective.iloc[-1] == fit.log_likelihood
    assert lines and all(0 < done <= 1 for done in lines)
    path = data.source.panel
    known = pd.DataFrame({c: path.numbers(c) for c in ("id", "a", "b")})
    known["state"] = np.asarray(ch.viterbi(fit.model, data))
    joint = ch.log_likelihood(fit.model, ch.Panel.from_frame(known, id="id", state="state"))
    assert fit.icl == pytest.approx(fit.bic - 2 * (joint - fit.log_likelihood))


@pytest.mark.parametrize("solver", SOLVERS)
def test_fixed_and_tied_values_under_a_copula(solver, data):
    model = coupled(
        ch.fixed([1.7, 0.2], where=[True, False]),
        [1, 0.1],
        ch.shared(0.1),
        transitions=ch.fixed(MATRIX, where=[[True, True], [False, False]]),
    )
    fit = ch.fit(model, data, solver=solver)
    emission = fit.model.emission
    assert fit.converged and fit.n_parameters == 6
    assert emission.margins["a"].rate[0] == 1.7
    assert fit.model.transitions.matrix[0].tolist() == MATRIX[0]
    assert emission.copula.correlation[0, 0, 1] == emission.copula.correlation[1, 0, 1] != 0.1


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fixed_mean_stays_and_its_variance_is_taken_about_it(solver):
    def normal(loc):
        return ch.HMM(ch.Joint({"x": ch.Normal(loc, 1)}), initial=[0.6, 0.4], transitions=MATRIX)

    table = ch.simulate(normal([1, 6]), [10] * 40)
    data = ch.Panel.from_frame(table, id="id")
    fit = ch.fit(normal(ch.fixed([0, 3], where=[True, False])), data, solver=solver)
    margin, w = fit.model.emission.margins["x"], np.asarray(ch.smoothed(fit.model, data))[:, 0]
    assert margin.loc[0] == 0 and fit.n_parameters == 6
    assert margin.scale[0] ** 2 == pytest.approx(w @ table.x**2 / w.sum(), rel=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_subject_of_weight_two_is_that_subject_twice(solver, table):
    weighted = table.assign(w=1 + (table.id < 30))
    twice = pd.concat([table, table[table.id < 30].assign(id=lambda t: t.id + 1000)])
    panels = ch.Panel.from_frame(weighted, id="id", weight="w"), ch.Panel.from_frame(twice, id="id")
    one, other = (ch.fit(TRUTH, panel, solver=solver) for panel in panels)
    assert one.n == other.n == 1040
    assert one.bic == pytest.approx(other.bic, abs=1e-6)
    np.testing.assert_allclose(one.model.transitions.matrix, other.model.transitions.matrix, 1e-6)


def test_known_states_give_the_supervised_estimates_and_keep_their_labels():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"state": rng.integers(2, size=300)})
    table["x"] = rng.gamma(2 + 3 * table.state, 5 - 4.5 * table.state)
    data = ch.Panel.from_frame(table, state="state")
    fit = ch.fit(ch.HMM(ch.Joint({"x": ch.Gamma()}), 2), data, restarts=2)
    shapes = [stats.gamma.fit(group.x, floc=0)[0] for _, group in table.groupby("state")]
    np.testing.assert_allclose(fit.model.emission.margins["x"].concentration, shapes, rtol=1e-5)
    assert (ch.viterbi(fit.model, data) == table.state.to_numpy()).all()


def test_an_explicit_penalty_adds_pseudo_rows_and_the_likelihood_stays_plain():
    x = np.r_[0.1, -0.1, 0, 9, 10, 11, 12]
    data = ch.Panel.from_frame({"x": x, "state": [0] * 3 + [1] * 4}, state="state")
    fit = ch.fit(ch.HMM(ch.Joint({"x": ch.Normal()}), 2), data, restarts=1, penalty=2)
    expected = (np.array([0.02, 5]) + 2 * x.var()) / (np.array([3, 4]) + 2)
    np.testing.assert_allclose(fit.model.emission.margins["x"].scale ** 2, expected, rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(float(ch.log_likelihood(fit.model, data)))
