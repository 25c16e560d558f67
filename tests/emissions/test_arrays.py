"""Emissions on traced arrays, against the same rows in a table."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch
from copulahmm_jax.emissions import arrays
from copulahmm_jax.emissions.regressed import as_term

N = 48


class Pair(ch.AbstractEmission):
    columns = ("p", "q")
    loc: jax.Array = ch.parameter(ch.real)

    def log_prob(self, y):
        return stats.norm.logpdf(y, self.loc).sum()

    def sample(self, key):
        return self.loc + jax.random.normal(key, (2,))


def dose(baseline, slope):
    return ch.linear("dose", baseline, {"dose": slope})


def margins():
    kinds = ch.Categorical([[0.2, 0.8], [0.6, 0.4]], ["low", "high"])
    stay = ch.Censored(ch.ZeroInflated(ch.Exponential([1, 2]), 0.3), "open")
    joint = ch.Joint({"stay": stay, "kind": kinds, "n": ch.Poisson(dose([1, 3], 0.2))})
    return ch.Product(
        joint, Pair([0, 1]), ch.Missingness(["n", "z"], time="linear", probs=0.2, slope=0.1)
    )


def gated():
    pair = {"a": ch.Exponential([1, 2]), "n": ch.Bernoulli([0.3, 0.6])}
    branches = {
        "ward": ch.Joint(pair, ch.GaussianCopula([0.5, -0.2])),
        "icu": ch.MultivariateNormal(["a", "b"], loc=[[1, 0], [0, 2]], covariance=np.eye(2) + 0.5),
    }
    gate = ch.Gated("unit", branches, dose([[0.7, 0.3], [0.2, 0.8]], [0, 0.4]))
    return ch.Product(gate, ch.Missingness(["b", "unit"], probs=[0.2, 0.3]))


def as_rows(columns, is_read=True):
    number = np.arange(N) % 4
    return arrays.ArrayRows(
        columns, jnp.broadcast_to(is_read, N), number, 1.0 * number, np.zeros(N, bool)
    )


def passed(emission, routing, cells, shared, weights):
    factors = [*map(as_term, emission.factors())]
    triples = zip(factors, shared, cells, strict=True)
    log_probs, saved = zip(
        *(f.forward(f.precompute_forward(s), c) for f, s, c in triples), strict=True
    )
    log_density, routes = emission.combine(routing, log_probs)
    shares = zip(factors, saved, emission.distribute(routing, routes, weights), strict=True)
    return log_density, [f.statistics(kept, share) for f, kept, share in shares]


@jax.jit
def density_and_gradients(emission, rows):
    def total(emission, columns):
        routing, cells, shared = arrays.encode_arrays(emission, rows._replace(columns=columns))
        triples = zip(map(as_term, emission.factors()), shared, cells, strict=True)
        found = emission.combine(
            routing, [f.log_density(f.precompute(s), c) for f, s, c in triples]
        )[0]
        return jnp.where(found > -jnp.inf, found, 0).sum(), found

    gradients, found = jax.grad(total, (0, 1), has_aux=True)(emission, rows.columns)
    return found, gradients


@pytest.fixture(scope="module", params=[margins, gated])
def case(request):
    model = ch.HMM(request.param(), initial=[0.5, 0.5], transitions=np.full((2, 2), 0.5))
    doses, number = np.linspace(-1, 1, N), np.arange(N) % 4

    def draw(key, x, t):
        return arrays.sample_row(model.emission, key, t % 2, {"dose": x}, t, t)

    drawn = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), N), doses, number)
    columns = {name: np.array(values) for name, values in drawn.items()} | {"dose": doses}
    if "open" in columns:
        columns["open"][::3] = 1
    table = pd.DataFrame(arrays.from_columns(model.emission, columns)).assign(id=np.arange(N) // 4)
    return model.emission, columns, ch.Panel.from_frame(table, id="id")


def test_columns_survive_a_trip_through_a_table(case):
    emission, columns, panel = case
    coded = arrays.to_columns(emission, panel)
    assert set(coded) == set(columns) - {"dose"}
    for name, values in coded.items():
        assert_array_equal(values, columns[name])


def test_densities_statistics_and_summaries_are_those_of_the_table(case):
    emission, columns, panel = case
    emission = jax.tree.map(
        lambda r: r.with_design(r.learn(panel, np.arange(N))) if hasattr(r, "design") else r,
        emission,
        is_leaf=lambda node: hasattr(node, "design"),
    )
    weights = np.random.default_rng(0).random((2, N))
    routing, indices = emission.route(panel, np.arange(N)[None])
    factors = list(zip(map(as_term, emission.factors()), indices, strict=True))
    cells, shared = zip(*(factor.encode(panel, index) for factor, index in factors), strict=True)
    block = jax.tree.map(lambda array: array[0], (routing, cells))
    expected = jax.jit(passed)(emission, *block, shared, weights)
    summaries = [factor.summarise(panel, index[index >= 0]) for factor, index in factors]

    @jax.jit
    def on_arrays(rows):
        encoded = arrays.encode_arrays(emission, rows)
        return passed(emission, *encoded, weights), arrays.summarise_arrays(emission, rows)

    leaves = jax.tree.leaves(on_arrays(as_rows(columns))), jax.tree.leaves((expected, summaries))
    for got, wanted in zip(*leaves, strict=True):
        assert_allclose(got, wanted, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -7.5])
def test_rows_that_are_not_read_may_hold_anything(case, junk):
    emission, columns, _ = case
    is_read = np.arange(N) % 5 > 0
    expected, (wanted, _) = density_and_gradients(emission, as_rows(columns, is_read))
    spoiled = {name: np.where(is_read, values, junk) for name, values in columns.items()}
    got, (in_model, in_data) = density_and_gradients(emission, as_rows(spoiled, is_read))
    assert_array_equal(got, expected)
    assert np.isfinite(got).all() and not got[:, ~is_read].any()
    for a, b in zip(jax.tree.leaves(in_model), jax.tree.leaves(wanted), strict=True):
        assert np.isfinite(a).all() and (a == b).all()
    assert in_data["dose"].any()
    assert all(np.isfinite(g).all() and not g[~is_read].any() for g in in_data.values())


def test_a_row_that_a_table_would_refuse_is_impossible(case):
    emission, columns, _ = case
    faults = [{"unit": 2}, {"unit": 0, "a": -1}, {"unit": 0, "n": 0.5}, {"unit": 1, "b": np.inf}]
    if "stay" in columns:
        faults = [{"stay": -1}, {"kind": 2}, {"n": 1.5}, {"p": np.nan}, {"open": 2}]
    faults.append({"dose": np.nan})
    columns = {name: values.copy() for name, values in columns.items()}
    for row, fault in enumerate(faults):
        for name, value in fault.items():
            columns[name][row] = value
    got, gradients = density_and_gradients(emission, as_rows(columns))
    assert np.isneginf(got[:, : len(faults)]).all() and np.isfinite(got[:, len(faults) :]).all()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
