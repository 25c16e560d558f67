"""What the figures of a model show, against the numbers that they stand for."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy import stats

import copulahmm_jax as ch
from copulahmm_jax.plot import style
from copulahmm_jax.plot.fitted import Fitted
from tests.plot.cohort import (
    END,
    IDS,
    INITIAL,
    LEVEL,
    LEVELS,
    LOC,
    MATRIX,
    PROBS,
    RATE,
    X,
    Y,
    data,
    table,
    texts,
    truth,
)


@pytest.fixture(scope="module")
def fitted():
    return Fitted.of(truth(), data())


@pytest.fixture(scope="module")
def visits():
    """The table in order, with each row's state on the Viterbi path and its probabilities."""
    found = table().assign(path=np.asarray(ch.viterbi(truth(), data())))
    found[[0, 1, 2]] = np.asarray(ch.smoothed(truth(), data()))
    return found.sort_values(["id", "time"])


def drawn(figure):
    """Text that is taken for mathematics raises here."""
    figure.set_layout_engine("none")
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    return figure.axes


def heights(ax):
    return [patch.get_data().values - patch.get_data().baseline for patch in ax.patches]


def test_margins_show_the_counts_and_each_states_expected_counts(fitted, visits):
    normal, skewed, levels = drawn(ch.plot.margins(fitted, labels={X: "$_$"}))
    assert [ax.get_xlabel() for ax in (normal, skewed, levels)] == ["$_$", Y, LEVEL]
    assert (normal.get_xscale(), skewed.get_xscale()) == ("linear", "function")
    for ax, column, distribution in [
        (normal, X, stats.norm(LOC[:, None])),
        (skewed, Y, stats.expon(scale=1 / RATE[:, None])),
    ]:
        seen, (counts, edges, _) = visits.dropna(subset=column), ax.patches[0].get_data()
        np.testing.assert_allclose(counts, np.histogram(seen[column], edges)[0])
        expected = np.diff(distribution.cdf(edges)) * seen[[0, 1]].sum().to_numpy()[:, None]
        scale = ax.xaxis.get_transform().transform
        centres = (scale(edges[1:]) + scale(edges[:-1])) / 2
        curves = [
            np.interp(centres, scale(line.get_xdata()), line.get_ydata()) for line in ax.lines
        ]
        np.testing.assert_allclose(curves, [expected.sum(0), *expected], atol=0.04 * expected.max())
    assert texts(levels.get_xticklabels()) == LEVELS
    living = visits.dropna(subset=LEVEL)
    shares = living[[0, 1]].mean().to_numpy()[:, None] * PROBS
    np.testing.assert_allclose(
        [bar.get_height() for bar in levels.patches],
        [*living[LEVEL].value_counts(normalize=True)[LEVELS], *shares.ravel()],
        atol=0.005,
    )


def test_a_contour_holds_its_share_of_a_states_distribution(fitted, visits):
    (ax,) = drawn(ch.plot.scatter(fitted, X, Y))
    seen = visits.dropna(subset=[X, Y])
    dots, _, *contours = ax.collections
    np.testing.assert_array_equal(dots.get_offsets(), seen[[X, Y]])
    colours = [to_rgb(style.COLOURS[state]) for state in seen["path"]]
    np.testing.assert_allclose(dots.get_facecolors()[:, :3], colours)
    rng = np.random.default_rng(1)
    for contour, (state, mass) in zip(
        contours, [(0, 0.5), (0, 0.9), (1, 0.5), (1, 0.9)], strict=True
    ):
        points = np.c_[rng.normal(LOC[state], 1, 5000), rng.exponential(1 / RATE[state], 5000)]
        assert contour.get_paths()[0].contains_points(points).mean() == pytest.approx(
            mass, abs=0.025
        )


def test_censored_cells_branches_and_covariates_reach_the_fitted_curves():
    rng, n = np.random.default_rng(0), 2000
    shift, gate = np.repeat([0.0, 4.0], n // 2), rng.random(n) < 0.1
    y = rng.normal(shift + 10 * gate)
    frame = {"y": y.clip(None, 4.5 + 10 * gate), "open": y > 4.5 + 10 * gate, "g": gate, "a": shift}

    def branch(loc):
        margin = ch.Normal(ch.linear("a", loc, {"a": 1.0}), 1)
        return ch.Joint({"y": ch.Censored(margin, right_flag="open")})

    gated = ch.Gated("g", {False: branch(0.0), True: branch(10.0)}, [[0.9, 0.1]])
    model = ch.HMM(gated, initial=[1], transitions=[[1]])
    fitted = Fitted.of(model, ch.Panel.from_frame(frame))
    (ax,) = ch.plot.margins(fitted, columns="y").axes
    (total, edges, _), (exact, *_) = (patch.get_data() for patch in ax.patches)
    assert exact.sum() == pytest.approx(n - frame["open"].sum())
    # The censored cells are put back about where they were.
    np.testing.assert_allclose(total.cumsum(), np.histogram(y, edges)[0].cumsum(), atol=15)

    def means(by):
        tops = [ax.child_axes[0] for ax in ch.plot.scatter(fitted, "y", "g", by=by).axes]
        return [np.average(t.lines[0].get_xdata(), weights=t.lines[0].get_ydata()) for t in tops]

    np.testing.assert_allclose(means("g"), [2, 10 + shift[gate].mean()], atol=0.1)
    np.testing.assert_allclose(means("a"), [1, 5], atol=0.1)


def test_the_diagram_gives_each_move():
    (ax,) = drawn(ch.plot.transitions(truth()))
    moves = ["0.20", "0.20", "0.10", "0.05"]
    assert texts(ax.texts) == [*moves, "0", "stays 0.75", "1", "stays 0.70", END]
    ax = ch.plot.transitions(truth(), threshold=0.15, labels={END: "died"}).axes[0]
    assert ax.get_xlabel() == "not drawn: 2 moves of 0.1 or less"
    assert ax.texts[-1].get_text() == "died"


def test_the_diagram_gives_rates_at_the_covariates_chosen():
    rates = ch.linear("a", [[0, 0.5], [0.04, 0]], {"a": [[0, np.log(2)], [0, 0]]})
    model = ch.HMM(ch.Joint({"y": ch.Normal(0, 1)}), 2, [1, 0], ch.ContinuousTime(rates))
    ax = ch.plot.transitions(model, at={"a": 2}).axes[0]
    assert texts(ax.texts) == ["2.0", "0.040", "0", "lasts 0.50", "1", "lasts 25"]


def test_a_timeline_shows_one_subject(fitted, visits):
    own = visits[visits["id"] == IDS[2]]
    first, *_, last = drawn(ch.plot.timeline(fitted, subject=IDS[2]))
    assert first.get_title() == f"id {IDS[2]}"
    np.testing.assert_array_equal(first.collections[0].get_offsets(), own[["time", X]].dropna())
    np.testing.assert_allclose(heights(last), own[[0, 1, 2]].T, atol=1e-12)


def test_paths_have_a_line_a_subject_in_the_states_colours(fitted, visits):
    (ax,) = drawn(ch.plot.paths(fitted))
    pixels, width = ax.images[0].get_array(), ax.images[0].get_extent()[1]
    palette = np.round(255 * np.array([*style.state_colours(truth()), (1, 1, 1)]))
    # Just after each visit's time.
    columns = ((np.arange(8) + 0.05) / width * pixels.shape[1]).astype(int)
    lines = (pixels[:, columns, None] == palette).all(-1).argmax(-1)
    paths = [[*path, *[3] * (8 - len(path))] for _, path in visits.groupby("id")["path"]]
    assert sorted(lines.tolist()) == sorted(paths)


def test_prevalence_and_survival_set_the_chain_against_the_cohort(fitted, visits):
    steps = np.arange(8)
    expected = np.array([[*INITIAL, 0] @ np.linalg.matrix_power(MATRIX, t) for t in steps])
    axes = drawn(ch.plot.prevalence(fitted))
    assert [ax.get_title() for ax in axes] == ["state 0", "state 1", END]
    np.testing.assert_allclose([ax.lines[0].get_ydata() for ax in axes], expected.T, atol=1e-12)

    last = visits.groupby("id").tail(1)
    sample = stats.CensoredData.right_censored(last["time"], last[END] == 0)
    (ax,) = drawn(ch.plot.survival(fitted))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 1 - expected[:, 2])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), stats.ecdf(sample).sf.evaluate(steps))
    assert texts(ax.get_xticklabels())[0] == "0\n(150)"


def test_residuals_are_set_against_the_normal_law_and_their_own_past(fitted):
    residuals = ch.residuals(truth(), data()).join(table()[["id", "time"]]).sort_values("time")
    ax = drawn(ch.plot.qq(fitted))[0]
    scores = np.sort(residuals[X].dropna())
    expected, shown = np.array(ax.collections[1].get_offsets()).T
    ranks = np.round(stats.norm.cdf(expected) * len(scores) - 0.5).astype(int)
    assert (ranks[0], ranks[-1]) == (0, len(scores) - 1)
    np.testing.assert_allclose(shown, scores[ranks])

    ax = drawn(ch.plot.autocorrelation(fitted, lags=3))[1]
    earlier = [residuals.groupby("id")[Y].shift(lag) for lag in (1, 2, 3)]
    np.testing.assert_allclose(
        ax.collections[1].get_offsets()[:, 1], [residuals[Y].corr(each) for each in earlier]
    )
    assert ax.patches[0].get_y() == pytest.approx(
        -1.96 / (residuals[Y] * earlier[0]).count() ** 0.5
    )


def test_a_forecast_carries_the_timeline_on(visits):
    last = visits.groupby("id").tail(1).set_index("id")
    alive, dead = (last.index[last[END] == flag][0] for flag in (0, 1))
    figure = Figure()
    first, states = figure.subplots(2)
    ch.plot.forecast(truth(), data(), subject=alive, steps=2, columns=[X], ax=[first, states])
    now = last.loc[alive, [0, 1, 2]].to_numpy(float)
    ahead = np.array([now @ MATRIX, now @ MATRIX @ MATRIX])
    np.testing.assert_allclose(np.transpose(heights(states))[-2:], ahead)
    below = ahead[:, :2] * stats.norm.cdf(np.array(first.lines[0].get_ydata())[:, None] - LOC)
    np.testing.assert_allclose(below.sum(1) / ahead[:, :2].sum(1), 0.5)
    drawn(figure)
    with pytest.raises(ch.DataError, match="nothing to forecast"):
        ch.plot.forecast(truth(), data(), subject=dead)


def test_what_cannot_be_drawn_is_named(fitted):
    many = ch.HMM(ch.Joint({"y": ch.Normal(0, 1)}), 25, np.ones(25) / 25, np.ones((25, 25)) / 25)
    plain = ch.HMM(ch.Joint({"y": ch.Normal(0, 1)}), 1, [1], [[1]])
    short = ch.Panel.from_frame(pd.DataFrame({"y": [0.5, 1], "id": [0, 1]}), id="id")
    for draw, message in [
        (lambda: ch.plot.margins(truth()), "needs data"),
        (lambda: ch.plot.margins(fitted, columns=["time"]), "columns that the model's states emit"),
        (lambda: ch.plot.margins(fitted, log=[X]), "needs positive values"),
        (lambda: ch.plot.timeline(fitted), "which subject"),
        (lambda: ch.plot.timeline(fitted, subject="nobody"), "no subject 'nobody'"),
        (lambda: ch.plot.prevalence(fitted, until=-1), "positive time"),
        (lambda: ch.plot.autocorrelation(fitted, lags=0), "lags must"),
        (lambda: ch.plot.transitions(many), "can show 24 states"),
        (lambda: ch.plot.survival(plain, short), "needs an endpoint"),
        (lambda: ch.plot.prevalence(plain, short), "second row"),
    ]:
        with pytest.raises((ch.DataError, ch.ModelError), match=message):
            draw()
