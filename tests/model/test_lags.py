"""Models with lags, against enumeration of the hidden paths."""

import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import copulahmm_jax as ch
from copulahmm_jax.data.formula import parse

FIRST, MATRIX = np.array([0.7, 0.3]), np.array([[0.8, 0.2], [0.4, 0.6]])
LOC, SCALE = np.array([-0.5, 1.0]), np.array([0.7, 1.1])
ON_Y, ON_X, ON_MOVE = np.array([0.6, -0.3]), np.array([0.2, 0.5]), np.array([[0, 0.9], [-0.7, 0]])
LENGTHS = [5, 1, 6, 2, 3]


def build(on_move=ON_MOVE):
    slopes = {"lag(y)": ON_Y, "log(lag(x, 2))": ON_X}
    loc = ch.linear("lag(y) + log(lag(x, 2))", LOC, slopes)
    matrix = MATRIX if on_move is None else ch.linear("lag(y)", MATRIX, {"lag(y)": on_move})
    return ch.HMM(ch.Joint({"y": ch.Normal(loc, SCALE)}), 2, FIRST, ch.Transitions(matrix))


def moves(lagged):
    return special.softmax(np.log(MATRIX) + ON_MOVE * lagged, 1)


def enumerated(y, x):
    """Return every path over the rows after the first two, with its joint probability."""
    paths = np.array([*itertools.product([0, 1], repeat=len(y) - 2)])
    probs = FIRST[paths[:, 0]]
    for t, states in enumerate(paths.T, 2):
        loc = LOC + ON_Y * y[t - 1] + ON_X * np.log(x[t - 2])
        probs = probs * stats.norm.pdf(y[t], loc, SCALE)[states]
        if t > 2:
            probs *= moves(y[t - 2])[paths[:, t - 3], states]
    return paths, probs


@pytest.fixture(scope="module")
def table():
    rng, size = np.random.default_rng(0), sum(LENGTHS)
    columns = {"id": np.repeat(range(5), LENGTHS), "time": np.arange(size)}
    columns |= {"y": rng.normal(size=size), "x": rng.uniform(1, 3, size)}
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


def panel_of(table):
    return ch.Panel.from_frame(table, id="id", time="time")


@pytest.fixture(scope="module")
def expected(table):
    """The results by row, in the table's order."""
    rows = {}
    for _, own in table.sort_values("time").groupby("id"):
        y, x = own.y.to_numpy(), own.x.to_numpy()
        for t, label in enumerate(own.index):
            rows[label] = {"filtered": FIRST[1], "smoothed": FIRST[1], "viterbi": 0, "term": 0}
            if len(y) > 2:
                paths, probs = enumerated(y, x)
                states = paths[:, max(t - 2, 0)]
                rows[label]["smoothed"] = states @ probs / probs.sum()
                rows[label]["viterbi"] = states[probs.argmax()]
            if t >= 2:
                paths, probs = enumerated(y[: t + 1], x)
                before = enumerated(y[:t], x)[1].sum() if t > 2 else 1
                rows[label]["filtered"] = paths[:, -1] @ probs / probs.sum()
                rows[label]["term"] = np.log(probs.sum() / before)
    return pd.DataFrame(rows).T.loc[table.index]


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("lag(y) + lag(y,2):x", ("lag(y)", "lag(y, 2)", "x")),
        ("lag(log(y)) + log(lag(y, 1))", ("lag(y)",)),
        ("lag(lag(y) - x)", ("lag(y, 2)", "lag(x)")),
        ("C(lag(g)) + I(lag(`a b`) == 'c')", ("lag(g)", "lag(`a b`)")),
    ],
)
def test_a_lag_is_a_column_of_the_formula(formula, columns):
    assert parse(formula).columns == columns


@pytest.mark.parametrize("formula", ["lag(y, 0)", "lag(y, -1)", "lag(y, k=2)", "lag(y, 101)"])
def test_a_lag_looks_back(formula):
    with pytest.raises(ch.ModelError, match="lag"):
        ch.linear(formula)


def test_the_likelihood_is_the_sum_over_paths(table, expected):
    model, panel = build(), panel_of(table)
    assert_allclose(ch.log_likelihood(model, panel), expected.term.sum())
    assert_allclose(ch.log_likelihood(model, panel, per="row"), expected.term)
    by_subject = expected.term.groupby(table.id).sum()
    assert_allclose(ch.log_likelihood(model, panel, per="subject"), by_subject)
    held = pickle.loads(pickle.dumps(panel.hold_back(2)))
    assert_allclose(ch.log_likelihood(model, held.subset([0, 4])), by_subject[[0, 4]].sum())


@pytest.mark.slow
def test_every_row_is_decoded(table, expected):
    model, panel = build(), panel_of(table)
    for function in (ch.filtered, ch.smoothed):
        assert_allclose(function(model, panel)[:, 1], expected[function.__name__])
    assert_array_equal(ch.viterbi(model, panel), expected.viterbi)
    is_few = (table.id < 3).to_numpy()
    assert_allclose(ch.smoothed(model, panel.subset([0, 1, 2]))[:, 1], expected.smoothed[is_few])
    residuals = ch.residuals(model, panel)
    assert_array_equal(residuals.y.isna(), expected.term == 0)
    assert residuals.index.equals(table.index)


@pytest.mark.slow
def test_a_batch_holds_the_leading_rows(table, expected):
    model = build()
    batch = ch.Batch.from_panel(model, panel_of(table))
    assert batch.shape == (5, 6) and sorted(batch.columns) == ["x", "y"]
    is_row = np.arange(6) < np.array(LENGTHS)[:, None]

    def total(y):
        terms = ch.log_likelihood(model, batch.with_columns({"y": y}), per="row")
        return terms.sum(), terms

    slopes, terms = jax.jit(jax.grad(total, has_aux=True))(batch.columns["y"])
    assert_allclose(terms[is_row], expected.term.sort_index())
    own = table[table.id == 0].sort_values("time")
    shifted = [own.y.to_numpy() + step * (np.arange(5) == 1) for step in (1e-6, -1e-6)]
    up, down = (np.log(enumerated(y, own.x.to_numpy())[1].sum()) for y in shifted)
    assert_allclose(slopes[0, 1], (up - down) / 2e-6, rtol=1e-6)
    assert np.isfinite(slopes).all()


@pytest.mark.slow
def test_a_row_without_values_needs_no_lag(table):
    model, ordered = build(None), table.sort_index()
    is_blank = ordered.index.isin([9, 10, 11])
    panel = panel_of(ordered.assign(y=ordered.y.mask(is_blank)))
    expected = ch.log_likelihood(model, panel_of(ordered[~is_blank]))
    assert_allclose(ch.log_likelihood(model, panel), expected)
    assert_allclose(ch.log_likelihood(model, ch.Batch.from_panel(model, panel)), expected)


@pytest.mark.slow
def test_a_path_is_read_on_the_scored_rows(table):
    number = table.groupby("id").time.rank().to_numpy()
    statistics, _ = ch.e_step(build(), panel_of(table), states=(number > 2).astype(int))
    assert_allclose(statistics.visits, [0, 8])


def test_what_the_data_do_not_determine_is_refused(table):
    model, gapped = build(), table.sort_index()
    gapped.loc[8, "y"] = np.nan
    with pytest.raises(ch.DataError, match=r"Subject 2, row 8, column 'y'.*lag\(last_y\)"):
        ch.log_likelihood(model, panel_of(gapped))
    with pytest.raises(ch.DataError, match="no subject has a later one"):
        ch.log_likelihood(model, panel_of(table[table.id == 3]))
    with pytest.raises(ch.DataError, match="Rename the column"):
        ch.log_likelihood(model, panel_of(table.assign(**{"lag(y)": 0})))
    mortal = ch.HMM(model.emission, endpoints=ch.Endpoint("died", after_visit=True))
    with pytest.raises(ch.DataError, match=r"Subject 3, .*panel.lengths > 2"):
        ch.prepare(mortal, panel_of(table.assign(died=table.time == 13)))
    with pytest.raises(ch.ModelError, match=r"panel.hold_back\(2\)"):
        ch.select({"lag": model, "none": ch.HMM(ch.Joint({"y": ch.Normal()}), 2)}, panel_of(table))


@pytest.mark.slow
def test_one_row_at_a_time(table, expected):
    model, belief, own = build(), None, table[table.id == 2].sort_values("time")
    for label, row in own.iterrows():
        belief, term = ch.filter_step(model, belief, {"y": row.y, "x": row.x})
        assert_allclose([belief.probs[1], term], expected.loc[label, ["filtered", "term"]])


@pytest.mark.slow
def test_simulated_rows_follow_the_model():
    rng, shape = np.random.default_rng(1), (4096, 5)
    model, x = build(), rng.uniform(1, 3, shape)
    states, batch = jax.jit(ch.sample)(model, jax.random.key(0), ch.Batch({"x": x}))
    design = ch.Panel.from_arrays(np.stack([x, x + 1], -1), columns=["x", "y"])
    drawn = ch.simulate(model, design).set_index(["id", "time"]).unstack()
    assert_allclose(drawn.y.iloc[:, :2], x[:, :2] + 1)
    for s, y in [(states, batch.columns["y"]), (drawn.state, drawn.y)]:
        s, y = np.asarray(s), np.asarray(y)
        assert np.isfinite(y).all() and (s[:, 0] == s[:, 2]).all()
        later = s[:, 2:]
        loc = LOC[later] + ON_Y[later] * y[:, 1:-1] + ON_X[later] * np.log(x[:, :-2])
        assert stats.kstest(((y[:, 2:] - loc) / SCALE[later]).ravel(), "norm").pvalue > 0.01
        chance = np.array([moves(v)[k, 1] for v, k in zip(y[:, 2], s[:, 3], strict=True)])
        scores = np.array([np.ones(len(y)), y[:, 2] * (1 - 2 * s[:, 3])]) * (s[:, 4] - chance)
        assert (abs(stats.ttest_1samp(scores, 0, axis=1).statistic) < 3).all()


@pytest.mark.slow
def test_a_forecast_feeds_values_back(table):
    own = table[table.id == 0].sort_values("time")
    y, x = own.y.to_numpy(), own.x.to_numpy()
    found = ch.forecast(build(), panel_of(own), steps=3)
    # The three rows to come: their states are enumerated, and the first value lies on a grid.
    paths, probs = enumerated(y, x)
    first = np.bincount(paths[:, -1], probs / probs.sum()) @ moves(y[-2])
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    means, ones = np.zeros((2, 3))
    for a, b, c in itertools.product([0, 1], repeat=3):
        y1 = LOC[a] + ON_Y[a] * y[-1] + ON_X[a] * np.log(x[-2]) + SCALE[a] * nodes
        y2 = LOC[b] + ON_Y[b] * y1 + ON_X[b] * np.log(x[-1])
        y3 = LOC[c] + ON_Y[c] * y2 + ON_X[c] * np.log(x[-1])
        mass = first[a] * moves(y[-1])[a, b] * np.array([moves(v)[b, c] for v in y1])
        mass *= weights / weights.sum()
        means, ones = means + np.array([y1, y2, y3]) @ mass, ones + mass.sum() * np.array([a, b, c])
    assert_allclose(found.y_mean[0], means[0])
    assert_allclose(found.state_1[:2], ones[:2])
    assert_allclose(found.y_mean, means, atol=0.02)
    assert_allclose(found.state_1, ones, atol=0.01)


@pytest.mark.slow
def test_a_fit_keeps_its_first_values(tmp_path):
    loc = ch.linear("lag(y)", 0.0, {"lag(y)": 0.5})
    starts = np.repeat([[[7.0]], [[9.0]]], [20, 20], 0).repeat(8, 1)
    truth = ch.HMM(ch.Joint({"y": ch.Normal(loc, 1.0)}), 1, [1.0], [[1.0]])
    drawn = ch.simulate(truth, ch.Panel.from_arrays(starts, columns=["y"]))
    model = ch.HMM(ch.Joint({"y": ch.Normal(ch.linear("lag(y)"))}), 1)
    fit = ch.fit(model, panel_of(drawn), restarts=1)
    line = stats.linregress(drawn.y[drawn.time < 7], drawn.y[drawn.time > 0])
    assert_allclose(fit.model.emission.margins["y"].loc.coefficients["lag(y)"], line.slope, 1e-5)
    assert fit.n == 280 and "first row" in fit.summary()
    ch.save(fit, tmp_path / "fit.json")
    loaded = ch.load(tmp_path / "fit.json").model
    assert jax.tree.structure(loaded) == jax.tree.structure(fit.model)
    assert {*ch.simulate(loaded, [8] * 40).query("time == 0").y} == {7, 9}
    replicates = ch.bootstrap(fit, 30, kind="parametric").models
    slopes = [m.emission.margins["y"].loc.coefficients["lag(y)"] for m in replicates]
    assert 0.6 < np.std(slopes) / line.stderr < 1.4
