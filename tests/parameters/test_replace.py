"""`replace` gives the model that the constructors would have built with the new value."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from copulahmm_jax.parameters.regression import map_regressions
from copulahmm_jax.parameters.replacing import replace

MATRIX = [[0.7, 0.2, 0.1], [0.0, 0.6, 0.4]]
COVARIANCE = [[2.0, 0.5], [0.5, 1.0]]
DEFAULTS = {
    "initial": [0.6, 0.4],
    "matrix": MATRIX,
    "gate": [[0.3, 0.7], [0.5, 0.5]],
    "scale": ch.shared(1.0),
    "rate": ch.fixed([1.0, 2.0], [True, False]),
    "zeros": [0.0, 0.2],
    "correlation": [0.1, 0.3],
    "theta": [1.0, 2.0],
    "covariance": COVARIANCE,
    "missing": [0.1, 0.2],
    "slope": [0.0, 0.1],
}


def build(**changes):
    v = DEFAULTS | changes
    margins = {
        "a": ch.Normal([0.0, 1.0], v["scale"]),
        "b": ch.Censored(ch.Exponential(v["rate"]), "cut"),
    }
    counts = {"a": ch.Normal(0.0, 1.0), "b": ch.ZeroInflated(ch.Poisson(2.0), v["zeros"])}
    branches = {
        "x": ch.Joint(margins, ch.GaussianCopula(v["correlation"])),
        "y": ch.Joint(counts, ch.Rotated(ch.ClaytonCopula(v["theta"]))),
    }
    emission = ch.Product(
        ch.Gated("gate", branches, v["gate"]),
        ch.MultivariateNormal(["c", "d"], "EEA", loc=[0.0, 0.0], covariance=v["covariance"]),
        ch.Missingness(["c"], time="linear", probs=v["missing"], slope=v["slope"]),
    )
    return ch.HMM(emission, 2, v["initial"], v["matrix"], "died")


def branch(model, level):
    return model.emission.emissions[0].branches[level]


WHERE = {
    "initial": lambda m: m.initial.probs,
    "matrix": lambda m: m.transitions.matrix,
    "gate": lambda m: m.emission.emissions[0].probs,
    "scale": lambda m: branch(m, "x").margins["a"].scale,
    "rate": lambda m: branch(m, "x").margins["b"].rate,
    "zeros": lambda m: branch(m, "y").margins["b"].probs,
    "correlation": lambda m: branch(m, "x").copula.correlation,
    "theta": lambda m: branch(m, "y").copula.copula.theta,
    "covariance": lambda m: m.emission.emissions[1].covariance,
    "missing": lambda m: m.emission.emissions[-1].probs,
    "slope": lambda m: m.emission.emissions[2].slope,
}
NEW = {
    "initial": [0.1, 0.9],
    "matrix": [[0.5, 0.3, 0.2], [0.0, 0.9, 0.1]],
    "gate": [0.9, 0.1],
    "scale": 3.0,
    "rate": [1.0, 5.0],
    "zeros": [0.0, 0.6],
    "correlation": [-0.5, 0.7],
    "theta": 4.0,
    "covariance": [[1.0, -0.3], [-0.3, 3.0]],
    "missing": [0.4, 0.5],
    "slope": [0.3, -0.2],
}
SAME_STRUCTURE = {"scale": ch.shared, "rate": lambda value: ch.fixed(value, [True, False])}


@pytest.fixture(scope="module")
def model():
    return build()


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(one, other, 1e-12, 1e-12)


@pytest.mark.parametrize("name", NEW)
def test_a_concrete_or_traced_value_keeps_the_structure(model, name):
    wanted = build(**{name: SAME_STRUCTURE.get(name, np.array)(NEW[name])})
    assert_same(replace(model, WHERE[name], NEW[name]), wanted)
    assert_same(jax.jit(lambda x: replace(model, WHERE[name], x))(np.array(NEW[name])), wanted)
    assert_same(replace(model, WHERE[name], WHERE[name](model)), model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, ch.fixed(value)) for name, value in NEW.items()),
        ("matrix", ch.shared([0.5, 0.3, 0.2])),
        ("matrix", ch.fixed([[0.5, 0.5, 0.0], [0.1, 0.8, 0.1]], where=False)),
        ("initial", ch.shared()),
        ("rate", ch.shared(4.0)),
        ("missing", ch.shared(0.3)),
    ],
)
def test_fixed_and_shared_set_a_new_structure(model, name, value):
    assert_same(replace(model, WHERE[name], value), build(**{name: value}))


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (WHERE["matrix"], [[0.5, 0.3, 0.2], [0.1, 0.8, 0.1]], r"matrix\[1, 0\] is fixed at 0"),
        (WHERE["matrix"], ch.fixed(np.full((3, 3), 1 / 3)), "keep each endpoint in place"),
        (WHERE["rate"], [1.5, 5.0], r"\['b'\].rate\[0\] is fixed at 1"),
        (WHERE["scale"], [1.0, 2.0], "scale is tied"),
        (WHERE["scale"], -1.0, "must be positive"),
        (WHERE["theta"], [1.0, 2.0, 3.0], r"has shape \(3,\)"),
        (WHERE["theta"], np.ones((4, 2)), r"has shape \(4, 2\)"),
        (WHERE["theta"], ch.linear("age"), "build its part anew"),
        (WHERE["covariance"], [COVARIANCE, np.eye(2)], "is tied"),
        (lambda m: m.emission.emissions[1].d_factor, ch.shared(1.0), "from an argument"),
        (lambda m: branch(m, "x").copula.kendall_tau, 0.2, "kendall_tau is not a parameter"),
        (lambda m: m.transitions.allowed, np.ones((3, 3)), "allowed is not a parameter"),
        (lambda m: m.transitions.formula, "age", "formula is not a parameter"),
        (lambda m: m.n_states, 3, "n_states is not a parameter"),
        (lambda m: m.transitions, MATRIX, "transitions is not a parameter"),
        (lambda m: m.transitions.matrix[0], 0.5, "not a whole parameter"),
        (lambda m: m.transitions.rates, 0.5, "Transitions has no 'rates'"),
        (lambda m: branch(m, "z").copula, 0.5, r"'z' is not among \['x', 'y'\]"),
        (lambda m: 2 * m.initial.probs, 0.5, "must name one parameter"),
    ],
)
def test_what_cannot_be_set_is_refused_by_name(model, where, value, message):
    with pytest.raises(ch.ModelError, match=message):
        replace(model, where, value)


def test_a_concrete_value_is_checked_under_a_trace(model):
    with pytest.raises(ch.ModelError, match="is fixed at 1"):
        jax.jit(lambda m: replace(m, WHERE["rate"], [1.5, 5.0]))(model)


def test_the_derivative_is_one_at_free_entries_and_zero_at_fixed_ones(model):
    for name in ("rate", "zeros"):
        where = WHERE[name]
        jacobian = jax.jit(jax.jacrev(lambda x, w=where: w(replace(model, w, x))))
        np.testing.assert_allclose(jacobian(np.array(NEW[name])), [[0, 0], [0, 1]], atol=1e-12)


def test_a_zero_at_a_free_entry_stays_free(model):
    changed = replace(model, WHERE["initial"], [1.0, 0.0])
    assert changed.n_parameters == model.n_parameters
    np.testing.assert_allclose(changed.initial.probs, [1, 0], atol=1e-30)


def test_a_part_outside_a_model_takes_its_shape_from_the_value():
    assert_same(replace(ch.Normal(scale=2.0), lambda n: n.loc, [0, 1]), ch.Normal([0, 1], 2.0))
    assert_same(replace(ch.Poisson(ch.shared()), lambda p: p.rate, 2), ch.Poisson(ch.shared(2)))
    rates = [[0.0, 0.2], [0.1, 0.0]]
    chain = replace(ch.ContinuousTime(np.multiply(rates, 3)), lambda c: c.rates, rates)
    assert_same(chain, ch.ContinuousTime(rates))


def regressed(baseline=(1.0, 2.0), age=(0.1, 0.2), odds=((0.0, 0.02), (0.03, 0.0))):
    loc = ch.linear("age + bmi", baseline, {"age": age, "bmi": ch.fixed([0.3, 0.7])})
    matrix = ch.linear("age", [[0.8, 0.2], [0.3, 0.7]], {"age": odds})
    model = ch.HMM(ch.Joint({"y": ch.Normal(loc, 1.0)}), 2, [0.5, 0.5], matrix)
    table = pd.DataFrame({"id": 0, "age": [50.0, 61, 75], "bmi": [20.0, 33, 24]})
    panel = ch.Panel.from_frame(table, id="id")
    return map_regressions(lambda r: r.with_design(r.learn(panel, np.arange(3))), model)


def loc(model):
    return model.emission.margins["y"].loc


def test_a_baseline_and_coefficients_are_in_the_units_of_the_user():
    model, odds = regressed(), [[0.0, -0.01], [0.05, 0.0]]
    assert any(loc(model).design.centres)
    for where, name, value in [
        (lambda m: loc(m).baseline, "baseline", [5.0, -1.0]),
        (lambda m: loc(m).baseline, "baseline", ch.shared(4.0)),
        (lambda m: loc(m).coefficients["age"], "age", [0.5, -0.4]),
        (lambda m: loc(m).coefficients["age"], "age", ch.fixed(0.0)),
        (lambda m: m.transitions.matrix.coefficients["age"], "odds", odds),
    ]:
        assert_same(replace(model, where, value), regressed(**{name: value}))
    assert_same(replace(model, lambda m: loc(m).coefficients, loc(model).coefficients), model)

    def mean_at_sixty(slope):
        changed = replace(model, lambda m: loc(m).coefficients["age"], slope)
        return loc(changed.at(age=60, bmi=25)).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(mean_at_sixty))(jnp.zeros(2)), [60, 60])
    with pytest.raises(ch.ModelError, match=r"is fixed at 0\.3,"):
        replace(model, lambda m: loc(m).coefficients["bmi"], [0.0, 0.7])
    with pytest.raises(ch.ModelError, match=r"set \.baseline or \.coefficients"):
        replace(model, loc, [0.0, 1.0])


def test_tree_at_on_a_parameter_points_to_replace(model):
    with pytest.raises(ch.ModelError, match=r"use replace\("):
        eqx.tree_at(WHERE["initial"], model, jnp.array([0.5, 0.5]))
