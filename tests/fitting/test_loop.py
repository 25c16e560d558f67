"""The pure step, the two loops around it, and runs that fail."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import copulahmm_jax as ch
from copulahmm_jax.fitting import loop
from copulahmm_jax.fitting.run import Settings, Status, advance, begin
from copulahmm_jax.numerics import hardware


def normal(loc):
    return ch.HMM(ch.Joint({"x": ch.Normal(loc, [1, 1])}), 2, [0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]])


INCOMPLETE, START = ch.HMM(ch.Joint({"x": ch.Normal()}), 2), normal([-1, 4])


@pytest.fixture(scope="module")
def panel():
    return ch.Panel.from_frame(ch.simulate(normal([0, 3]), [10] * 30), id="id")


@pytest.fixture(scope="module")
def data(panel):
    return ch.prepare(INCOMPLETE, panel)


def test_the_step_ends_a_compiled_loop_where_it_ends_a_fit(data):
    solver, criteria = ch.EM(), loop.Criteria(1e-6, 0.0, np.ones(2, bool))

    def body(carry):
        state, outcome = loop.step(carry[0], solver, data, criteria)
        return state, outcome.needs_host

    first = loop.State(START, None, loop.Monitor.empty())
    last, _ = jax.lax.while_loop(lambda carry: ~carry[1], body, (first, jnp.array(False)))
    fit = ch.fit(START, data, solver=solver)
    assert fit.converged and last.monitor.solver_steps == fit.restarts.steps[0]
    assert_allclose(last.model.transitions.matrix, fit.model.transitions.matrix, rtol=1e-10)


def test_a_run_is_not_changed_by_going_on_from_it(data):
    (paused,) = advance([begin(START, data, Settings())], 3)
    ended, again = (advance([paused], 1000)[0] for _ in range(2))
    assert (paused.status, paused.steps, len(paused.history)) == (Status.RUNNING, 3, 3)
    assert ended.status is Status.CONVERGED and ended.history[:3] == paused.history
    assert (again.objective, again.passes) == (ended.objective, ended.passes)


def test_a_fit_compiles_each_program_once(panel, compilations):
    ch.fit(ch.HMM(ch.Joint({"x": ch.Normal()}), 3), panel, restarts=2, max_iter=3)
    names = ["jit(_completed)", "jit(_run)", "jit(_judge)", "jit(diagnose)"]
    assert max(map(compilations.count, names)) <= 1


def test_a_step_goes_to_log_space_where_a_state_underflows_and_is_then_proved():
    loc, x = np.array([0.0, 1.0]), np.r_[np.full(5, 400.0), np.full(5, -500.0)]
    model = ch.HMM(normal(loc).emission, 2, [0.5, 0.5], [[0.8, 0.2], [0, 1]])
    data = ch.prepare(model, ch.Panel.from_arrays(x[:, None], [10], ["x"]))
    by_state = stats.norm.logpdf(x[:, None], loc[None])
    paths = (np.arange(10)[None] >= np.arange(11)[:, None]).astype(int)
    with np.errstate(divide="ignore"):
        moves = np.log([[0.8, 0.2], [0, 1]])[paths[:, :-1], paths[:, 1:]].sum(1)
    joint = np.log(0.5) + moves + by_state[np.arange(10)[None], paths].sum(1)
    solver, seen = ch.QuasiNewton(), []
    data.objective.after_e_step(model, lambda sums: seen.append(float(sums.log_likelihood)))
    deferred = [np.nan] * hardware.tuning().has_cpu_forms
    assert_allclose(seen, [*deferred, special.logsumexp(joint)], rtol=1e-12)
    assert_allclose(ch.smoothed(model, data)[:, 1], special.softmax(joint) @ paths, atol=1e-10)
    blank = solver.blank(model, data.objective.e_step(model))
    assert_allclose(solver.step(model, blank, data)[2].objective, seen[-1], rtol=1e-12)


class Overshooting(ch.AbstractSolver):
    """EM, except that a model whose first mean is below 0 is thrown to `value`."""

    value: float
    steps_again: bool = False

    def step(self, model, state, data):
        following, log_likelihood = ch.em_step(model, data)
        if model.emission.margins["x"].loc[0] < -0.5:
            following = jax.tree.map(lambda leaf: jnp.full_like(leaf, self.value), following)
        if self.steps_again:
            following, _ = ch.em_step(following, data)
        return following, None, ch.StepInfo(log_likelihood)


@pytest.mark.parametrize("steps_again", [False, True])
@pytest.mark.parametrize(("value", "reason"), [(-1e4, "probability 0"), (np.nan, "not finite")])
def test_a_solver_that_overshoots_fails_that_run_alone(value, reason, steps_again, data):
    solver, starts = Overshooting(value, steps_again), [START, normal([0, 3])]
    restarts = ch.fit(START, data, solver=solver, restarts=starts).restarts
    assert restarts.status.tolist() == ["failed", "converged"] and reason in restarts.error[0]
    with pytest.raises(ch.ModelError, match=reason):
        ch.fit(START, data, solver=solver)

    runs = ch.compare_solvers(START, data, {"wild": solver, "EM": ch.EM()}, restarts=starts).runs
    assert runs.converged.tolist() == [False, True, True, True]
    assert reason in runs.error[0] and "row" not in runs.error[0]


@pytest.mark.parametrize("solver", [None, ch.EM()])
def test_a_start_that_rules_out_a_row_names_it(solver, data):
    start = jax.tree.map(lambda leaf: jnp.full_like(leaf, -1e4), START)
    with pytest.raises(ch.DataError, match="this row has probability 0"):
        ch.fit(start, data, solver=solver)


def test_a_seed_may_be_a_key(data):
    key, other = jax.random.split(jax.random.key(7))
    fits = [ch.fit(INCOMPLETE, data, restarts=2, seed=seed) for seed in (key, key, other)]
    assert fits[0].history.tolist() == fits[1].history.tolist() != fits[2].history.tolist()
    selected = ch.select({2: INCOMPLETE}, data, restarts=2, seed=key).best
    assert selected.history.tolist() == fits[0].history.tolist()
    assert ch.compare_solvers(INCOMPLETE, data, [None], restarts=1, seed=key).runs.converged.all()

    fit = ch.fit(START, data, solver=ch.EM())
    first, again, third = (ch.bootstrap(fit, 2, seed=seed).models[0] for seed in (key, key, other))
    assert first == again and first != third


def test_a_fit_cannot_be_traced(data):
    with pytest.raises(ch.ModelError, match=r"fit works on the host.*em_step"):
        jax.jit(lambda model: ch.fit(model, data).model)(START)
    with pytest.raises(ch.ModelError, match="fit works on the host"):
        jax.vmap(lambda key: ch.fit(START, data, seed=key).model)(
            jax.random.split(jax.random.key(0))
        )


def test_a_search_resumes_from_a_checkpoint_that_holds_no_errors(panel, monkeypatch):
    checkpoint = {}
    first = ch.select({2: INCOMPLETE}, panel, restarts=4, checkpoint=checkpoint).best
    checkpoint = json.loads(json.dumps(checkpoint))
    for run in checkpoint["starts of 2"]["runs"]:
        del run["error"]
    monkeypatch.setattr(loop, "step", None)
    resumed = ch.select({2: INCOMPLETE}, panel, restarts=4, checkpoint=checkpoint).best
    assert resumed.restart_columns == first.restart_columns and resumed.model == first.model


def test_several_starts_in_single_precision(panel):
    with jax.enable_x64(False):
        fit = ch.fit(ch.HMM(ch.Joint({"x": ch.Normal()}), 3), panel, restarts=4)
        again = ch.fit(fit.model, fit.data, solver=ch.EM())
    assert {leaf.dtype.name for leaf in jax.tree.leaves(fit.model)} == {"float32"}
    assert fit.converged and again.converged and not fit.warnings
    assert_allclose(again.log_likelihood, fit.log_likelihood, rtol=1e-5)
