"""Small inputs on which hidden Markov and copula libraries have gone wrong."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import copulahmm_jax as ch
from tests import oracle
from tests.model import examples
from tests.oracle import model_m, sequences

NAN = np.nan


def unknown(n_states):
    return ch.HMM(ch.Joint({"y": ch.Normal()}), n_states)


def leaves(tree):
    return np.concatenate(jax.tree.leaves(tree))


def one_state(emission):
    return ch.HMM(emission, 1, [1], [[1]])


@pytest.mark.parametrize("n_states", [2, 5])
def test_a_flat_stretch_leaves_finite_parameters_and_a_warning(n_states):
    y = np.concatenate([np.full(30, 5.0), np.random.default_rng(0).normal(size=30)])
    fit = ch.fit(unknown(n_states), sequences(y))
    assert np.isfinite(leaves(fit.model)).all() and np.isfinite(fit.log_likelihood)
    weights = np.asarray(ch.smoothed(fit.model, sequences(y)))
    on_ties, elsewhere = weights[:30].sum(0), weights[30:].sum(0)
    for state in np.flatnonzero((on_ties > 1) & (elsewhere < 1e-3) | (weights.sum(0) < 1e-3)):
        assert any(f"State {state} " in warning for warning in fit.warnings)
    assert any("collapsed" in warning for warning in fit.warnings)


def test_tiny_densities_and_outliers_have_no_floor():
    model = one_state(ch.Joint({"a": ch.Gamma(2, 1), "b": ch.Gamma(2, 1)}))
    data = ch.Panel.from_arrays(np.full((1, 2), 1e-300), columns=["a", "b"])
    assert_allclose(ch.log_likelihood(model, data), -1381.551056, atol=1e-6, rtol=0)
    got = ch.log_likelihood(model_m(), sequences([0, 1000, 0]))
    assert_allclose(got, -497010.518018, atol=1e-6, rtol=0)


@pytest.mark.parametrize("solver", [None, ch.EM()], ids=["default", "EM"])
def test_the_objective_never_falls_and_subject_order_changes_nothing(solver):
    y = ch.simulate(model_m(), [10] * 20).y.to_numpy().reshape(20, 10)
    forwards, backwards = (
        ch.fit(model_m((1, 1.5), (2, 2)), sequences(*rows), solver=solver, max_iter=50)
        for rows in (y, y[::-1])
    )
    assert len(forwards.history) > 5
    assert np.diff(forwards.history).min() >= -1e-9 * abs(forwards.log_likelihood)
    assert_allclose(forwards.history, backwards.history, rtol=1e-9)
    assert_allclose(leaves(forwards.model), leaves(backwards.model), atol=1e-6)


def test_a_transition_row_without_data_stays_and_is_flagged():
    model, data = model_m(ch.fixed([0, 100]), ch.fixed(1)), sequences([0, 0, 0, 100])
    expected = [[2 / 3, 1 / 3], [0.2, 0.8]]
    assert_allclose(ch.em_step(model, data)[0].transitions.matrix, expected)
    fit = ch.fit(model, data)
    assert_allclose(fit.model.transitions.matrix, expected, atol=1e-4)
    assert any("State 1" in warning and "transition" in warning for warning in fit.warnings)


def test_ragged_sequences_are_not_joined():
    data = sequences([1], [0, 3], [0, 1, 3])
    assert_allclose(ch.log_likelihood(model_m(), data), -10.373586, atol=1e-6)
    assert_array_equal(ch.viterbi(model_m(), data), [0, 0, 1, 0, 0, 1])
    fit = ch.fit(unknown(2), data)
    assert fit.n == 6 and np.isfinite(leaves(fit.model)).all()
    assert_allclose(fit.log_likelihood, ch.log_likelihood(fit.model, data))


def test_missing_values_are_integrated_out():
    pair = ch.Panel.from_arrays(np.array([[1, NAN]]), columns=["a", "b"])
    margins = {"a": ch.Normal(0, 1), "b": ch.Normal(0, 1)}
    normal = ch.MultivariateNormal(["a", "b"], loc=[0, 0], covariance=[[1, 0.5], [0.5, 1]])
    for model, data, expected in [
        (model_m(), sequences([0, NAN, 3]), -3.122369),
        (model_m(), sequences([NAN, NAN]), 0),
        (one_state(ch.Joint(margins, ch.GaussianCopula([0.5]))), pair, -1.418939),
        (one_state(normal), pair, -1.418939),
    ]:
        value, gradient = jax.value_and_grad(ch.log_likelihood)(model, ch.prepare(model, data))
        assert_allclose(value, expected, atol=1e-6)
        assert np.isfinite(leaves(gradient)).all()
    assert_allclose(ch.smoothed(model_m(), sequences([0, NAN, 3]))[1, 0], 0.468004, atol=1e-6)


def test_zeros_under_a_gamma_are_counted():
    with pytest.raises(ch.DataError, match=r"'y'.*\b1 zero.*Rounded"):
        ch.log_likelihood(one_state(ch.Joint({"y": ch.Gamma(2, 1)})), sequences([0, 2]))


def test_the_seed_alone_decides_the_fit_and_one_optimum_has_one_labelling():
    data, fits = oracle.panel(ch.simulate(model_m(), [500])), []
    for global_seed, seed in enumerate([0, 0, 1, 2]):
        np.random.seed(global_seed)
        fits.append(ch.fit(unknown(2), data, seed=seed))
    assert_array_equal(leaves(fits[0].model), leaves(fits[1].model))
    for fit in fits:
        assert_allclose(fit.log_likelihood, fits[0].log_likelihood, atol=1e-3)
        assert_allclose(fit.model.emission.margins["y"].loc, [0, 3], atol=0.3)


@pytest.mark.parametrize("name", ["nested", "several_endpoints"])
def test_reordering_states_moves_every_parameter(name):
    model, table = examples.model(name).build(), examples.table(name)
    order, data = np.roll(range(model.n_states), 1), oracle.panel(table)
    moved = ch.reorder_states(model, order)
    assert moved.n_parameters == model.n_parameters
    assert_allclose(moved.initial.probs, np.asarray(model.initial.probs)[order])
    assert_allclose(ch.log_likelihood(moved, data), ch.log_likelihood(model, data), rtol=1e-12)


def test_memory_follows_the_rows_and_not_the_longest_subject():
    lengths, rng = [10] * 32_000 + [100_000], np.random.default_rng(0)
    y, loc = rng.normal(4, 3, (420_000, 1)), np.arange(10.0)
    # With equal transition rows the visits are independent draws from a mixture.
    probs = (loc + 1) / 55
    model = ch.HMM(ch.Joint({"y": ch.Normal(loc, 1)}), 10, probs, np.tile(probs, (10, 1)))
    data = ch.prepare(model, ch.Panel.from_arrays(y, lengths, ["y"]))
    assert data.objective.n_cells < 1.5 * len(y)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(data)) < 34e6
    expected = np.log(stats.norm.pdf(y, loc) @ probs).sum()
    assert_allclose(ch.log_likelihood(model, data), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "emission",
    [
        functools.partial(ch.MultivariateNormal, ["a", "b", "c"]),
        lambda: ch.Joint({name: ch.Normal() for name in "abc"}, ch.GaussianCopula()),
    ],
    ids=["normal", "copula"],
)
@pytest.mark.parametrize(
    ("slope", "message"), [(2, r"\['a', 'c'\].*singular"), (0, "'c' is const")]
)
def test_a_singular_correlation_names_its_columns(emission, slope, message):
    x = np.random.default_rng(0).normal(size=(50, 3))
    x[:, 2] = slope * x[:, 0]
    with pytest.raises(ch.DataError, match=message):
        ch.fit(ch.HMM(emission(), 2), ch.Panel.from_arrays(x, columns=[*"abc"]))
