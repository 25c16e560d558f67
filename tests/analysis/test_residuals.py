"""Residuals against sums over paths in SciPy, and their law on simulated data."""

import copy
from dataclasses import replace

import equinox as eqx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import copulahmm_jax as ch
from tests import oracle
from tests.model import examples


def at_most(emission, column, end):
    """The emission in which `column` stands for all values up to that end of its cell."""
    if isinstance(emission, oracle.Product):
        return oracle.Product([at_most(part, column, end) for part in emission.parts])
    if isinstance(emission, oracle.Gated):
        branches = {level: at_most(own, column, end) for level, own in emission.branches.items()}
        cumulative = emission.probs.cumsum(1) - (1 - end) * emission.probs
        probs = cumulative if emission.column == column else emission.probs
        return oracle.Gated(emission.column, branches, probs)
    if isinstance(emission, oracle.MultivariateNormal):
        scale = np.sqrt(np.diagonal(emission.covariance, axis1=1, axis2=2))
        each = zip(emission.columns, emission.loc.T, scale.T, strict=True)
        margins = {name: oracle.Margin("Normal", loc=m, scale=s) for name, m, s in each}
        emission = oracle.Joint(margins, emission.covariance / scale[:, None] / scale[..., None])
    if emission is None or column not in emission.margins:
        return emission
    plain = emission.margins[column]
    bound = copy.copy(plain)
    bound.is_discrete = True
    bound.interval = lambda y, k: [
        -np.inf,
        plain.interval(y, k)[end] if plain.is_discrete else plain.score(y, k),
    ]
    return replace(emission, margins=emission.margins | {column: bound})


def ranges(truth, table, order):
    """The least and greatest u of each cell, [2, rows, columns]."""
    found, flags = np.full((2, len(table), len(order)), np.nan), [e.column for e in truth.endpoints]
    if "place" in table:
        # A value that only one branch scores gives a blank gate away.
        table = table.assign(icu=table.icu.mask(table.v.notna(), 1))
        table = table.assign(place=table.place.mask(table.icu.notna(), "ward"))
    for _, rows in table.sort_values("time").groupby("id"):
        records = rows.to_dict("records")
        evidence = [truth.log_evidence(row) for row in records]
        for t, (place, row) in enumerate(zip(rows.index, records, strict=True)):

            def log_joint(model, columns, t=t, row=row, evidence=evidence):
                own = model.log_evidence({c: row.get(c) for c in [*columns, *flags, "known"]})
                # All of the row's cells say whether it can be an entry.
                for whole, part in zip(evidence[t], own, strict=True):
                    part[2:][whole[2:] == -np.inf] = -np.inf
                    part[:2] += 0 if whole[:2].max() > -np.inf else -np.inf
                return special.logsumexp(model.paths([*evidence[:t], own], False)[1])

            for j, column in enumerate(order):
                for end in () if oracle.is_blank(row, column) else (0, 1):
                    ends = [
                        replace(e, emission=at_most(e.emission, column, end))
                        for e in truth.endpoints
                    ]
                    model = replace(truth, emission=at_most(truth.emission, column, end))
                    below = log_joint(replace(model, endpoints=ends), order[: j + 1])
                    found[end, place, j] = np.exp(below - log_joint(truth, order[:j]))
    return found


@pytest.mark.parametrize(
    ("name", "columns", "order"),
    [
        ("nested", ["u", "v", "a"], ["place", "icu", "u", "v", "a"]),
        ("continuous_copula", ["z", "y"], ["z", "y"]),
        ("one_interval", None, ["y", "x"]),
        ("several_endpoints", None, ["gap", "z", "cause"]),
    ],
)
def test_residuals_equal_sums_over_paths(name, columns, order):
    table, shares = examples.table(name), []
    for seed in range(2):
        truth = examples.model(name, seed)
        got = ch.residuals(truth.build(), oracle.panel(table), columns=columns)
        assert list(got) == order
        u, (lower, upper) = special.ndtr(got.to_numpy()), ranges(truth, table, order)
        lower[table[order].isna()] = np.nan
        assert_array_equal(np.isnan(u), np.isnan(lower))
        is_point, is_range = lower == upper, lower < upper
        assert_allclose(u[is_point], upper[is_point], atol=1e-10)
        shares.append((u - lower)[is_range] / (upper - lower)[is_range])
    # One seed puts a cell at the same share of its range under any model.
    assert_allclose(*shares, atol=1e-8)
    assert ((shares[0] > 0) & (shares[0] < 1)).all()


def test_far_tails_keep_their_digits_and_given_rows_have_none():
    margin = ch.Censored(ch.Normal(0, 1), right_flag="above")
    model = ch.HMM(ch.Joint({"y": margin}), 1, [1], [[1]])
    table = {"y": [0, 60, -45, 50, np.nan], "above": [0, 0, 0, 1, 0], "first": [1, 0, 0, 0, 0]}
    got = ch.residuals(model, ch.Panel.from_frame(table, given="first")).y
    assert_allclose(got[[0, 1, 2, 4]], [np.nan, 60, -45, np.nan], rtol=1e-12)
    assert 50 < got[3] < 50.2


def test_they_are_independent_normals_when_all_features_meet():
    rng, n = np.random.default_rng(0), 6000
    plan = pd.DataFrame({"id": np.arange(n) // 3, "age": rng.normal(size=n)})
    plan["time"] = rng.exponential(1, n).cumsum()
    loc = ch.linear("age", baseline=[0, 2], coefficients={"age": [1, -1]})
    margins = {
        "cost": ch.ZeroInflated(ch.Exponential([2, 0.5]), [0.4, 0.1]),
        "lab": ch.Normal(loc, 1),
    }
    emission = ch.Product(
        ch.Joint(margins, ch.ClaytonCopula([1, 4])), ch.Missingness("cost", probs=[0.05, 0.6])
    )
    rates = ch.ContinuousTime([[0, 0.4, 0.02], [0.4, 0, 0.8], [0, 0, 0]])
    model = ch.HMM(emission, 2, [0.5, 0.5], rates, [ch.Endpoint("died", after_visit=True)])
    table = ch.simulate(model, ch.Panel.from_frame(plan, id="id", time="time"))
    got = ch.residuals(model, ch.Panel.from_frame(table, id="id", time="time"))

    assert_array_equal(got.isna(), table[["cost", "lab"]].isna())
    for rows in (table.died == 1, table.died == 0, table.cost.isna(), table.age > 1):
        assert stats.kstest(got.lab[rows], "norm").pvalue > 0.005
    assert stats.kstest(got.cost.dropna(), "norm").pvalue > 0.005
    pairs = got.assign(before=got.lab.groupby(table.id).shift()).corr().to_numpy()
    assert abs(pairs - np.eye(3)).max() < 0.05


def test_what_has_no_residual_is_refused():
    class Own(ch.AbstractEmission):
        columns: tuple = eqx.field(static=True, default=("y",))
        loc: float = ch.parameter(ch.real)

    data = oracle.sequences([0, 1])
    with pytest.raises(ch.ModelError, match="need a CDF"):
        ch.residuals(ch.HMM(Own(loc=0.0), 1, [1], [[1]]), data)
    with pytest.raises(ch.ModelError, match=r"are \['y'\], not \['x'\]"):
        ch.residuals(oracle.model_m(), data, columns="x")
