"""Simulated tables follow the model, and the model accepts them."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import copulahmm_jax as ch
from tests import oracle
from tests.model import examples


def check_shares(values, probs):
    counts = np.bincount(np.asarray(values, int), minlength=len(probs))
    low, high = stats.binom.interval(1 - 1e-5, counts.sum(), probs)
    assert ((low <= counts) & (counts <= high)).all()


def test_the_layout_and_the_seed():
    model = oracle.model_m()
    table = ch.simulate(model, [1, 3, 2], seed=4)
    assert [*table] == ["id", "time", "state", "y"]
    assert_array_equal(table[["id", "time"]].T, [[0, 1, 1, 1, 2, 2], [0, 0, 1, 2, 0, 1]])
    pd.testing.assert_frame_equal(table, ch.simulate(model, [1, 3, 2], seed=4))
    assert (table.y != ch.simulate(model, [1, 3, 2], seed=5).y).all()


def test_a_panel_supplies_ids_and_times():
    design = pd.DataFrame({"id": [*"babba"], "time": [7.0, 3, 1, 2.5, 0]})
    table = ch.simulate(oracle.model_m(), oracle.panel(design))
    assert sorted(table[["id", "time"]].to_numpy().tolist()) == sorted(design.to_numpy().tolist())


def test_the_chain_the_margins_and_the_copula():
    truth = examples.model("two_intervals_and_points")
    table = ch.simulate(truth.build(), [4] * 5000)
    check_shares(table.state[table.time == 0], truth.initial)
    following, margins = table.groupby("id").state.shift(-1), truth.emission.margins
    for state, rows in table.groupby("state"):
        check_shares(following[rows.index].dropna(), truth.matrix[state])
        check_shares(rows.b, margins["b"].laws[state].pmf([0, 1]))
        edges = margins["r"].laws[state].cdf([0, 0, 1, 2, 3, np.inf])
        check_shares(rows.r.clip(upper=4), np.diff(edges))
        ranks = np.array([margins[name].laws[state].cdf(rows[name]) for name in "zx"])
        assert all(stats.kstest(u, "uniform").pvalue > 1e-4 for u in ranks)
        rho = truth.emission.correlation[state, 0, 2]
        assert_allclose(np.corrcoef(stats.norm.ppf(ranks))[0, 1], rho, atol=4 / len(rows) ** 0.5)


def test_branches_fill_their_own_columns():
    truth = examples.model("nested")
    table, outer = ch.simulate(truth.build(), [4] * 5000), truth.emission.parts[1]
    assert [*table] == ["id", "time", "state", "a", "place", "icu", "v", "u"]
    assert_array_equal(table.icu.notna(), table.place == "ward")
    assert_array_equal(table.v.notna(), table.icu == 1)
    pair = outer.branches["ward"].branches[1]
    for state, rows in table.groupby("state"):
        check_shares(rows.place == "clinic", outer.probs[state])
        values = rows.loc[rows.icu == 1, pair.columns].to_numpy()
        white = np.linalg.solve(
            np.linalg.cholesky(pair.covariance[state]), (values - pair.loc[state]).T
        )
        assert_allclose(white.mean(1), 0, atol=4 / len(values) ** 0.5)
        assert_allclose(np.cov(white), np.eye(2), atol=6 / len(values) ** 0.5)


def test_every_form_of_endpoint():
    truth = examples.model("several_endpoints")
    table = ch.simulate(truth.build(), [3] * 8000)
    flags, is_last = table[["left", "died", "moved", "cured"]], ~table.id.duplicated(keep="last")
    assert (flags.sum(axis=1) <= is_last).all()
    assert (flags.sum(axis=1)[is_last & (table.time < 2)] == 1).all()
    assert_array_equal(table.left, table.state == 2)
    assert_array_equal(table.moved, table.state == 4)
    assert_array_equal(table.z.notna(), table.state < 2)
    assert_array_equal(table.gap.notna(), table.state != 2)
    assert_array_equal(table.cause.notna(), table.state == 4)
    following = table.groupby("id").state.shift(-1).fillna(3 * table.died + 5 * table.cured)
    for state in (0, 1):
        check_shares(following[(table.state == state) & (table.time < 2)], truth.matrix[state])
        # The last planned visit can end in an after-visit endpoint too.
        p = truth.matrix[state, 3]
        check_shares(table.died[(table.state == state) & (table.time == 2)], [1 - p, p])
    assert ch.prepare(truth.build(), oracle.panel(table)).ids.size == 8000
