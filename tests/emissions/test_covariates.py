"""Covariates on every kind of emission: each row is scored by the plain model at its values."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch

MIXTURE = {"initial": [0.4, 0.6], "transitions": [[0.4, 0.6], [0.4, 0.6]]}


def dose(baseline, slope):
    return ch.linear("dose", baseline, {"dose": slope})


def everywhere():
    pair = {"a": ch.Exponential(dose([1, 2], 0.3)), "b": ch.Normal(0, dose(1, [0.1, -0.1]))}
    branches = {
        0: ch.Joint(pair, ch.GaussianCopula(dose([0.5, -0.2], ch.shared(0.2)))),
        1: ch.MultivariateNormal(
            ["a", "b"], "EEA", loc=dose([1, 0], [0, 0.5]), covariance=np.eye(2)
        ),
    }
    gate = ch.Gated("icu", branches, dose([[0.7, 0.3], [0.2, 0.8]], [0, 0.4]))
    blanks = ch.Missingness(["a", "icu"], probs=dose([0.1, 0.3], [0.2, 0.1]))
    return ch.HMM(ch.Product(gate, blanks), **MIXTURE)


def plan(n, doses):
    doses = np.random.default_rng(0).choice(doses, n)
    return ch.Panel.from_frame({"id": np.arange(n) // 5, "dose": doses}, id="id")


def test_each_row_is_scored_by_the_plain_model_at_its_covariates():
    model = everywhere()
    table = ch.simulate(model, plan(200, [-1.0, 2.5]))
    assert table.a.isna().any() and table.icu.isna().any()
    data = ch.Panel.from_frame(table, id="id")
    low, high = (ch.log_likelihood(model.at(dose=x), data, per="row") for x in (-1.0, 2.5))
    expected = np.where(table.dose < 0, low, high)
    assert_allclose(ch.log_likelihood(model, data, per="row"), expected, rtol=1e-11)


def test_one_state_gives_least_squares_in_the_users_units():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"year": rng.uniform(1990, 2020, 300), "arm": rng.choice([*"abc"], 300)})
    table["y"] = 1e4 + 3 * table.year + 5 * (table.arm == "c") + rng.normal(size=300)
    model = ch.HMM(ch.Joint({"y": ch.Normal(ch.linear("year + arm"))}), 1)
    loc = ch.fit(model, ch.Panel.from_frame(table)).model.emission.margins["y"].loc
    columns = np.c_[np.ones(300), table.year, table.arm == "b", table.arm == "c"]
    assert list(loc.coefficients) == ["year", "arm[T.b]", "arm[T.c]"]
    got = np.ravel([loc.baseline, *loc.coefficients.values()])
    assert_allclose(got, np.linalg.lstsq(columns, table.y)[0], rtol=1e-5, atol=1e-4)


def test_a_network_finds_a_bend_that_a_line_cannot(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(40, 90, 1500)})
    table["y"] = abs(table.age - 65) / 10 + rng.normal(0, 0.2, 1500)
    module = eqx.nn.MLP(1, 1, 3, 1, jax.nn.tanh, key=jax.random.key(0))
    model = ch.HMM(ch.Joint({"y": ch.Normal(ch.network(module, ["age"]))}), 1)
    # The curvature is so high that the default 1e-6 nats can leave a slope of 0.1.
    fit = ch.fit(model, ch.Panel.from_frame(table), tol=1e-10)
    fitted = fit.model
    assert fit.converged
    # At the maximum, the likelihood's pull on each weight balances the decay.
    slope = jax.grad(ch.log_likelihood)(fitted, fit.data).emission.margins["y"].loc.weights.free
    assert_allclose(slope, 0.1 * fitted.emission.margins["y"].loc.weights.free, atol=0.02)
    means = [fitted.at(age=age).emission.margins["y"].loc[0] for age in (45, 58, 85)]
    assert_allclose(means, [2, 0.7, 2], atol=0.08)
    ch.save(fitted, tmp_path / "network.json")
    assert eqx.tree_equal(ch.load(tmp_path / "network.json", like=model), fitted)
    with pytest.raises(ch.ModelError, match="like"):
        ch.load(tmp_path / "network.json")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ch.fixed(ch.linear("x")), "baseline=fixed"),
        (lambda: ch.Transitions(ch.linear("x"), formula="x"), "not both"),
        (lambda: ch.Initial(ch.linear("x", [0.5, 0.5], {"x": 1})), "log odds"),
        (lambda: ch.MultivariateNormal("a", covariance=ch.linear("x")), "covariance"),
        (lambda: ch.linear("__import__('os')"), "formula"),
        (lambda: everywhere().at(age=3), "dose"),
    ],
)
def test_what_cannot_be_meant_is_refused(build, message):
    with pytest.raises(ch.ModelError, match=message):
        build()


def test_two_stages_fit_the_margins_as_if_there_were_no_copula():
    def model(copula):
        margins = {"a": ch.Exponential(dose(1, 0.3)), "b": ch.Normal(0, 1)}
        return ch.HMM(ch.Joint(margins, copula), initial=[1], transitions=[[1]])

    rng = np.random.default_rng(0)
    b, x = rng.normal(size=(2, 100))
    table = {"id": np.arange(100), "a": np.exp(b + rng.normal(size=100)), "b": b, "dose": x}
    panel, start = ch.Panel.from_frame(table, id="id"), model(ch.GaussianCopula(0.1))
    staged, _, info = ch.IFM().step(start, None, ch.prepare(start, panel))
    alone = ch.IFM().step(model(None), None, ch.prepare(model(None), panel))[0]
    assert info.passes == 2 and staged.emission.copula.correlation[0, 0, 1] > 0.2
    got, expected = (np.concatenate(jax.tree.leaves(m.emission.margins)) for m in (staged, alone))
    assert_allclose(got, expected)
    assert_allclose(staged.emission.margins["b"].scale, b.std())
