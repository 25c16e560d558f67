import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from tests import oracle


def test_given_rows_are_conditioned_on_and_not_scored():
    model = oracle.model_m()
    table = ch.simulate(model, [1, 5, 3, 4]).assign(given=[1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0])
    terms = np.asarray(ch.log_likelihood(model, ch.Panel.from_frame(table, id="id"), per="row"))
    data = ch.Panel.from_frame(table, id="id", given="given")
    assert_allclose(ch.log_likelihood(model, data, per="row"), terms * (1 - table.given))
    assert_allclose(ch.log_likelihood(model, data), terms @ (1 - table.given))


def survivors(truth, subjects, rows):
    """Only those with so many living rows, which are then given."""
    table = ch.simulate(truth, [30] * subjects)
    table = table[table.groupby("id").died.transform(lambda died: (died == 0).sum()) >= rows]
    return table, ch.Panel.from_frame(table.assign(early=table.time < rows), id="id", given="early")


def test_keeping_only_long_histories_invents_no_state_once_their_first_rows_are_given():
    emission = ch.Joint({"y": ch.Normal(0, 1)})
    truth = ch.HMM(emission, initial=[1], transitions=[[0.7, 0.3]], endpoints=["died"])
    table, data = survivors(truth, 3000, 4)
    models = {k: ch.HMM(ch.Joint({"y": ch.Normal()}), k, endpoints=["died"]) for k in (1, 2)}
    best = ch.select(models, data, restarts=3).best
    later = table[table.time >= 4]
    assert best.model.n_states == 1 and best.converged and best.n == (later.died == 0).sum()
    assert best.model.transitions.matrix[0, 1] == pytest.approx(later.died.mean(), rel=1e-4)
    assert later.died.mean() == pytest.approx(0.3, abs=0.02)


TRUTH = ch.HMM(
    ch.Joint({"y": ch.Normal([0, 2], 1)}),
    initial=ch.fixed([0.5, 0.5]),
    transitions=[[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]],
    endpoints=["died"],
)


@pytest.fixture(scope="module")
def data():
    return ch.prepare(TRUTH, survivors(TRUTH, 300, 3)[1])


@pytest.mark.parametrize(
    "solver",
    [None, ch.EM(), ch.Squarem(), ch.Anderson(), ch.MinibatchEM(50)],
    ids=repr,
)
def test_solvers_end_where_the_conditional_likelihood_is_flat(solver, data):
    fit = ch.fit(TRUTH, data, solver=solver)
    leaves, unravel = ravel_pytree(fit.model)
    score = lambda x: float(ch.log_likelihood(unravel(x), data))  # noqa: E731
    slopes = [(score(leaves + h) - score(leaves - h)) / 2e-5 for h in 1e-5 * np.eye(len(leaves))]
    assert fit.converged and np.abs(slopes).max() < 0.02
    assert isinstance(solver, ch.MinibatchEM) or np.diff(fit.history).min() > -1e-9


@pytest.mark.parametrize("solver", [None, ch.EM()], ids=repr)
def test_a_state_that_collapses_keeps_its_place_under_the_penalty(solver):
    table = survivors(TRUTH, 300, 3)[0]
    table = table.assign(y=table.y.mask(table.state == 1, 2.0), early=table.time < 3)
    fit = ch.fit(TRUTH, ch.Panel.from_frame(table, id="id", given="early"), solver=solver)
    assert fit.converged and "pseudo-row" in fit.warnings[0]
    assert_allclose(fit.model.emission.margins["y"].loc, [0, 2], atol=0.15)


def test_m_step_is_em_step_and_rises(data):
    statistics, before = ch.e_step(TRUTH, data)
    following = ch.m_step(TRUTH, statistics, data)
    assert ch.log_likelihood(following, data) > before
    assert_allclose(*map(np.hstack, map(jax.tree.leaves, (following, ch.em_step(TRUTH, data)[0]))))


@pytest.mark.parametrize(
    "solver", [ch.IFM(), ch.GradientEM(), ch.ViterbiEM(), ch.Anderson(ch.IFM())], ids=repr
)
def test_solvers_that_rest_on_closed_forms_refuse(solver, data):
    with pytest.raises(ch.ModelError, match="cannot condition on `given`"):
        ch.fit(TRUTH, data, solver=solver)
