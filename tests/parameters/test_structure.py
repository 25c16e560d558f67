"""A model's leaves are its free coordinates, and nothing done to them breaks its structure."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch
from tests import oracle
from tests.model import examples


def n_leaves(model):
    leaves = jax.tree.leaves(model)
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    return sum(leaf.size for leaf in leaves)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("independent", 1 + 4 + 3 * 6),
        ("nested", 1 + 2 + 4 + 1 + 2 + 10 + 4 + 4),
        ("two_intervals_and_points", 1 + 2 + 2 * 6 + 2 * 6),
        ("whole_days", 1 + 4 + 4 + 2),
        ("several_endpoints", 1 + 9 + 6 + 2),
    ],
)
def test_the_leaves_number_the_parameters(name, count):
    model = examples.model(name).build()
    assert model.n_parameters == n_leaves(model) == count


def constrained():
    margins = {
        "z": ch.Normal(ch.fixed([0.1, 2, 4], [True, False, False]), ch.shared(1.5)),
        "a": ch.Normal(ch.fixed(0.7), ch.fixed(1)),
    }
    copula = ch.GaussianCopula(ch.fixed([0.3, 0.1, -0.2], [False, True, False]))
    others = ch.Joint({"b": ch.Bernoulli([0, 0.5, 0.6]), "g": ch.Gamma(ch.shared(2), [1, 2, 3])})
    matrix = [[0.5, 0.3, 0.2], [0, 0.6, 0.4], [0.1, 0.2, 0.7]]
    return ch.HMM(
        ch.Product(ch.Joint(margins, copula), others),
        initial=[0.5, 0.5, 0],
        transitions=ch.fixed(matrix, [[False, True, False], [False] * 3, [False] * 3]),
    )


def check_structure(model):
    joint, others = model.emission.emissions
    z, matrix = joint.margins["z"], np.asarray(model.transitions.matrix)
    assert z.loc[0] == 0.1 and z.loc[1] != 2
    assert z.scale[0] == z.scale[1] == z.scale[2] != 1.5
    assert_array_equal(joint.margins["a"].loc, [0.7] * 3)
    assert joint.copula.correlation[1, 0, 1] == 0.1 and joint.copula.correlation[0, 0, 1] != 0.3
    assert others.margins["b"].probs[0] == 0
    assert len(set(np.asarray(others.margins["g"].concentration))) == 1
    assert model.initial.probs[2] == 0
    assert matrix[1, 0] == 0 and matrix[0, 1] == 0.3 and matrix[0, 0] != 0.5
    assert_allclose(matrix.sum(1), 1, rtol=1e-14)
    assert model.n_parameters == n_leaves(model) == 1 + 4 + 3 + 2 + 2 + 4


def test_structure_survives_weight_decay_and_noise():
    model, optimiser = constrained(), optax.adamw(0.5, weight_decay=0.3)
    rng = np.random.default_rng(0)
    noise = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), model)

    @jax.jit
    def update(model, noise):
        return optax.apply_updates(model, optimiser.update(noise, optimiser.init(model), model)[0])

    check_structure(update(model, noise))


def test_em_keeps_the_structure_and_ends_where_the_gradient_vanishes():
    model = constrained()
    data = ch.prepare(model, oracle.panel(ch.simulate(model, [10] * 60)))
    history = []
    for _ in range(600):
        model, value = ch.em_step(model, data)
        history.append(float(value))
    check_structure(model)
    assert np.diff(history).min() > -1e-9
    slopes = jax.tree.leaves(jax.grad(ch.log_likelihood)(model, data))
    assert abs(np.concatenate(slopes)).max() < 1e-3


def test_arguments_read_back_in_natural_units():
    truth = examples.model("nested")
    model, outer = truth.build(), truth.emission.parts[1]
    assert_allclose(model.initial.probs, truth.initial)
    assert_allclose(model.transitions.matrix, truth.matrix)
    assert_allclose(model.emission.emissions[1].probs, outer.probs)
    got, given = (g.branches["ward"].branches[1] for g in (model.emission.emissions[1], outer))
    assert_allclose(got.loc, given.loc)
    assert_allclose(got.covariance, given.covariance)

    truth = examples.model("two_intervals_and_points").emission
    joint = examples.model("two_intervals_and_points").build().emission
    assert_allclose(joint.copula.correlation, truth.correlation)
    assert (joint.margins["r"].step, joint.margins["r"].how) == (1, "up")
    for name, margin in (joint.margins | {"r": joint.margins["r"].margin}).items():
        for parameter, value in truth.margins[name].parameters.items():
            assert_allclose(getattr(margin, parameter), value)


def test_short_forms_are_expanded():
    joint = ch.Joint({"b": ch.Normal(1, [1, 2]), "a": ch.Gamma(2, 3)}, ch.GaussianCopula([0.5, 0]))
    model = ch.HMM(joint, initial=[0.5, 0.5005], transitions=[[0.9, 0.1001], [0.5, 0.5]])
    assert model.n_states == 2
    assert_array_equal(model.emission.margins["b"].loc, [1, 1])
    assert_allclose(
        model.emission.copula.correlation, [[[1, 0.5], [0.5, 1]], np.eye(2)], atol=1e-15
    )
    assert_allclose(model.initial.probs, np.array([0.5, 0.5005]) / 1.0005)
    assert_allclose(model.transitions.matrix[0], np.array([0.9, 0.1001]) / 1.0001)


def test_columns_and_branches_keep_their_written_order():
    model = jax.tree.map(lambda leaf: leaf, examples.model("continuous_copula").build())
    assert [*model.emission.margins] == ["y", "x", "z"]
    gated = jax.tree.map(lambda leaf: leaf, examples.model("nested").build()).emission.emissions[1]
    assert [*gated.branches] == ["ward", "clinic"]
    assert [*gated.branches["ward"].branches] == [1, 0]


def test_initialize_fills_in_only_what_was_left_out_and_reuse_ties_nothing():
    block = ch.Joint({"y": ch.Normal(scale=[1, 2])})
    allowed = [[True, True], [False, True]]
    model = ch.HMM(ch.Gated("g", {0: block, 1: block}), 2, None, ch.Transitions(allowed=allowed))
    g = np.arange(40) % 2
    table = pd.DataFrame({"g": g, "y": 100 * g + np.random.default_rng(0).normal(size=40)})
    started = ch.initialize(model, ch.Panel.from_frame(table), jax.random.key(0))
    assert model.n_parameters == n_leaves(started) == 1 + 1 + 2 + 8
    assert started.transitions.matrix[1, 0] == 0
    for level, branch in started.emission.branches.items():
        assert_allclose(branch.margins["y"].scale, [1, 2])
        assert_allclose(branch.margins["y"].loc, 100 * level, atol=3)
