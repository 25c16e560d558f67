"""Every solver, on the copula paper's simulation and on a model full of constraints."""

import contextlib

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch
from copulahmm_jax.engine.executor import Executor
from copulahmm_jax.fitting.solvers import direct
from tests.fitting import by_hand

MAXIMISERS = [ch.EM(), ch.GradientEM(), ch.Squarem(ch.EM()), ch.Anderson(ch.EM())]
MATRIX = 0.7 * np.eye(3) + 0.1


def paper_start(spread, with_copula=True):
    """The means of the three states lie `spread` apart, and all else is flat."""
    rates = spread ** -np.arange(3.0)
    margins = {"gap": ch.Exponential(2 * rates), "stay": ch.Exponential(rates)}
    ward, icu = (
        ch.Joint(margins, ch.GaussianCopula([rho, rho - 0.2, 0]) if with_copula else None)
        for rho in (0, 0.2)
    )
    emission = ch.Gated("icu", {0: ward, 1: icu}, [[0.7, 0.3], [0.4, 0.6], [0.5, 0.5]])
    return ch.HMM(emission, initial=[0.6, 0.3, 0.1], transitions=MATRIX)


STARTS = [paper_start(2), paper_start(3)]


@pytest.fixture(scope="module")
def table():
    return ch.simulate(ch.datasets.paper_model(), [20] * 250)


@pytest.fixture(scope="module")
def data(table):
    return ch.prepare(STARTS[0], ch.Panel.from_frame(table, id="id"))


@pytest.fixture(scope="module")
def comparison(data):
    return ch.compare_solvers(STARTS[0], data, [None, *MAXIMISERS], restarts=STARTS)


@contextlib.contextmanager
def traces():
    """The functions that JAX traces or compiles meanwhile."""
    names = []

    def listen(event, duration, **about):
        if event.startswith("/jax/core/compile/"):
            names.append(about.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_all_reach_one_maximum_from_the_same_starts(comparison):
    runs, table = comparison.runs, comparison.table
    assert len(runs) == 10 and runs.converged.all() and runs.gap.max() < 1e-3
    assert (table.reached == 2).all()
    assert table.passes["default"] < table.passes["Anderson(EM())"] < table.passes["EM()"]
    assert table.passes["Squarem(EM())"] < table.passes["EM()"]
    for name in ["default", *map(repr, MAXIMISERS)]:
        assert min(np.diff(fit.history).min() for fit in comparison.fits[name]) > -1e-9


def test_the_plot_has_each_solvers_gap_by_pass(comparison):
    lines = ch.plot.convergence(comparison, start=1).axes[0].lines
    assert isinstance(comparison, ch.Comparison)
    assert [line.get_label() for line in lines] == list(comparison.table.index)
    fit = comparison.fits["EM()"][1]
    assert lines[1].get_xdata()[-1] == fit.passes
    assert lines[1].get_ydata()[0] == pytest.approx(fit.log_likelihood - fit.history[0], abs=1e-3)
    with pytest.raises(ValueError, match="start from 0 to 1"):
        comparison.plot(start=2)


def test_a_second_fit_of_the_same_shapes_compiles_nothing(comparison):
    table = ch.simulate(ch.datasets.paper_model(), [20] * 250, seed=1)
    table["icu"] = comparison.fits["default"][0].data.source.panel.numbers("icu")
    other = ch.Panel.from_frame(table, id="id")
    with traces() as names:
        for solver in [None, *MAXIMISERS]:
            ch.fit(paper_start(2.5), other, solver=solver, max_iter=8)
    assert names == []
    with traces() as names:
        jax.jit(lambda x: x + 1)(0)
    assert names


@pytest.mark.parametrize("solver", [None, ch.GradientEM(), ch.Anderson(ch.IFM())], ids=repr)
def test_passes_are_the_calls_of_the_engine(solver, data, monkeypatch):
    # Compiled steps hide their calls, so count those that the host makes.
    calls, shares = [], Executor.sum
    monkeypatch.setattr(Executor, "sum", lambda *a, **k: calls.append(1) or shares(*a, **k))
    ch.fit(STARTS[0], data, solver=solver, max_iter=1)
    if isinstance(solver, ch.GradientEM):
        evaluate = direct.evaluate
        monkeypatch.setattr(direct, "evaluate", lambda *a: calls.append(1) or evaluate(*a))
    calls.clear()
    assert ch.fit(STARTS[0], data, solver=solver, max_iter=12).passes == len(calls)


def follow_by_hand(solver, model, table, weigh, steps):
    icu, x = table["icu"].to_numpy(int).reshape(250, 20), table[["gap", "stay"]].to_numpy()
    values, data = by_hand.read(model), ch.prepare(model, ch.Panel.from_frame(table, id="id"))
    for _ in range(steps):
        values, objective = by_hand.step(values, icu, x.reshape(250, 20, 2), weigh)
        model, _, info = solver.step(model, None, data)
        assert isinstance(info, ch.StepInfo)
        assert info.objective == pytest.approx(objective, rel=1e-10)
        assert_allclose(*(ravel_pytree(v)[0] for v in (by_hand.read(model), values)), 1e-7, 1e-10)


def test_ifm_is_the_papers_algorithm_step_by_step(table):
    follow_by_hand(ch.IFM(), STARTS[0], table, by_hand.posterior, 15)


def test_viterbi_em_is_hard_em_step_by_step(table):
    follow_by_hand(ch.ViterbiEM(), paper_start(3, False), table, by_hand.best_paths, 8)


def test_gradient_em_without_refining_and_accelerated_ifm_end_where_ifm_does(data, comparison):
    solvers = [ch.GradientEM(refine_margins=False), ch.Squarem(ch.IFM()), ch.Anderson(ch.IFM())]
    staged, *others = (ch.fit(STARTS[0], data, solver=s) for s in [ch.IFM(), *solvers])
    assert 0.01 < comparison.table.log_likelihood.max() - staged.log_likelihood < 10
    for fit in others:
        assert fit.converged
        assert fit.log_likelihood == pytest.approx(staged.log_likelihood, abs=1e-3)
        assert_allclose(
            *(ravel_pytree(by_hand.read(f.model))[0] for f in (fit, staged)), 1e-3, 1e-4
        )


def test_viterbi_em_under_a_copula_climbs_its_own_objective(data, table):
    fit = ch.fit(STARTS[1], data, solver=ch.ViterbiEM())
    assert fit.converged and np.diff(fit.history).min() > -1e-9
    values, x = by_hand.read(fit.model), table[["gap", "stay"]].to_numpy().reshape(250, 20, 2)
    density = by_hand.log_density(values, table["icu"].to_numpy(int).reshape(250, 20), x)
    assert fit.history[-2] == pytest.approx(by_hand.best_paths(values, density)[0], abs=1e-4)
    assert fit.log_likelihood == pytest.approx(by_hand.posterior(values, density)[0])


class Plain:
    """A user's solver that derives from nothing and reports nothing."""

    def init(self, model, data, key):
        return 0

    def step(self, model, state, data):
        return ch.em_step(model, data)[0], state + 1, None


class Diverging(ch.AbstractSolver):
    def step(self, model, state, data):
        return jax.tree.map(lambda leaf: leaf * np.nan, model), state, {}


def test_a_users_solvers_are_compared_and_a_failure_is_reported(data, comparison):
    solvers = {"mine": Plain(), "faster": ch.Squarem(Plain()), "broken": Diverging()}
    own = ch.compare_solvers(STARTS[0], data, solvers)
    best = comparison.table.log_likelihood.max()
    assert_allclose(own.table.log_likelihood, [best, best, np.nan], atol=1e-3, rtol=0)
    assert own.table.converged.tolist() == [True, True, False]
    assert "not finite" in own.runs.error[2] and len(own.plot(x="seconds").axes[0].lines) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: ch.fit(STARTS[0], data, solver=ch.EM), "such as EM()"),
        (lambda data: ch.compare_solvers(STARTS[0], data, ["EM"]), "such as EM()"),
        (lambda data: ch.compare_solvers(STARTS[0], data, []), "at least one"),
        (lambda data: ch.Squarem("EM"), "such as EM()"),
        (lambda data: ch.Squarem(ch.QuasiNewton()), "Squarem cannot accelerate QuasiNewton"),
        (lambda data: ch.Anderson(ch.Direct()), "Anderson cannot accelerate Direct"),
        (lambda data: ch.Squarem(ch.Anderson()), "cannot accelerate Anderson"),
        (lambda data: ch.Direct(optax.adam), "optax.adam"),
        (lambda data: ch.GradientEM(steps=0), "steps must be"),
        (lambda data: ch.MinibatchEM(2.5), "batch_size must be"),
    ],
)
def test_bad_solvers_are_refused(make, message, data):
    with pytest.raises(ch.ModelError, match=message):
        make(data)


def constrained(scale=1.0):
    loc = ch.fixed(scale * np.array([[0, 0], [2, 1]]), where=[[True, False], [False, False]])
    pair = ch.MultivariateNormal(["u", "v"], "EVA", None, loc, scale**2 * (np.eye(2) + 0.5))
    return ch.HMM(pair, initial=[1, 0], transitions=[[0.8, 0.2], [0.3, 0.7]])


def check_structure(model):
    assert model.emission.loc[0, 0] == 0 and model.initial.probs.tolist() == [1, 0]
    assert_array_equal(*model.emission.t_factor)
    assert ravel_pytree(model)[0].size == model.n_parameters == 10


@pytest.fixture(scope="module")
def gappy():
    """In units far from 1, which must not matter to a learning rate."""
    table = ch.simulate(constrained(1e4), [6] * 60)
    table.loc[::7, "v"] = np.nan
    return ch.prepare(constrained(1e4), ch.Panel.from_frame(table, id="id"))


@pytest.mark.parametrize(
    "solver",
    [
        ch.GradientEM(optax.adam(0.1), steps=5),
        ch.Squarem(),
        ch.Direct(),
        ch.MinibatchEM(7),
    ],
    ids=repr,
)
def test_the_penalty_and_the_constraints_hold(solver, gappy):
    plain, expected, fit = (
        ch.fit(constrained(1e4), gappy, solver=each, penalty=penalty)
        for each, penalty in [(ch.EM(), 0), (ch.EM(), 20), (solver, 20)]
    )
    assert fit.converged and plain.log_likelihood > expected.log_likelihood + 1
    assert fit.history[-1] == pytest.approx(expected.history[-1], abs=1e-4)
    check_structure(fit.model)
    with traces() as names:
        ch.fit(constrained(2e4), gappy, solver=solver, penalty=20, max_iter=8)
    assert names == []


@pytest.mark.parametrize("solver", [ch.Direct(), ch.GradientEM(), ch.MinibatchEM()], ids=repr)
def test_solvers_that_need_the_data_at_hand_refuse_to_stream(solver, gappy):
    streamed = ch.prepare(constrained(), gappy.source.panel, memory=100)
    with pytest.raises(ch.ModelError, match="streamed"):
        solver.step(
            constrained(), solver.init(constrained(), streamed, jax.random.key(0)), streamed
        )


def test_steps_run_in_a_compiled_loop(gappy):
    solver = ch.Anderson()

    def step(carry, _):
        model, state, info = solver.step(*carry, gappy)
        return (model, state), info.objective

    start = constrained(1e4)
    carry = first = start, solver.init(start, gappy, jax.random.key(0))
    _, traced = jax.jit(lambda carry: jax.lax.scan(step, carry, length=4))(first)
    for objective in traced:
        carry, eager = step(carry, None)
        assert eager == pytest.approx(float(objective), rel=1e-10)


def test_an_optimizer_that_hardly_moves_has_not_converged(gappy):
    fit = ch.fit(constrained(1e4), gappy, solver=ch.Direct(optax.sgd(1e-9)), max_iter=10)
    assert not fit.converged and fit.passes == 12


def test_a_thousand_steps_of_adamw_keep_zeros_ties_and_fixed_values(gappy):
    optimizer, start = optax.adamw(0.01, weight_decay=0.1), constrained(1e4)

    def step(carry, _):
        model, state = carry
        gradient = jax.grad(lambda model: -ch.log_likelihood(model, gappy))(model)
        updates, state = optimizer.update(gradient, state, model)
        return (optax.apply_updates(model, updates), state), None

    (model, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=1000)
    check_structure(model)
    assert (ravel_pytree(model)[0] != ravel_pytree(start)[0]).all()
