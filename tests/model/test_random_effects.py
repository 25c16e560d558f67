"""Random effects against enumeration over paths on a fine grid of effects."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.special import softmax

import copulahmm_jax as ch
from copulahmm_jax.engine.decoding import decode
from copulahmm_jax.engine.rows import MarginalViterbi

LOC, SLOPE, SCALE, LEVEL, FRAILTY = np.array([0.0, 1.5]), 0.3, np.array([0.3, 0.6]), 1.1, 1.4
FIRST, MATRIX = np.array([0.7, 0.3]), np.array([[0.7, 0.2, 0.1], [0.2, 0.5, 0.3], [0, 0, 1]])
TABLE = pd.DataFrame(
    {
        "id": [*"aaaa", *"bbb", "c", *"dd"],
        "x": [0.0, 1, 2, 3, 1, 0, 1, 2, -1, 0],
        "y": [0.2, 2.1, np.nan, 2.4, -1.2, -1.6, np.nan, 3.0, np.nan, 0.4],
        "died": [0, 0, 0, 0, 0, 0, 1, 0, 0, 0],
    }
)
PANEL = ch.Panel.from_frame(TABLE, id="id")
LINE = np.arange(-7, 7.01, 0.07)
Z = np.stack(np.meshgrid(LINE, LINE)).reshape(2, -1)
PRIOR = softmax(-(Z**2).sum(0) / 2)


def model(level=LEVEL):
    """Return two states with one level for both, and a frailty on death from the second."""
    loc = ch.linear("x + (1 | id)", LOC, {"x": SLOPE}, ch.shared(level))
    moves = ch.linear({"1->died": "(1 | id)"}, MATRIX, random=FRAILTY)
    return ch.HMM(ch.Joint({"y": ch.Normal(loc, SCALE)}), 2, FIRST, moves, "died")


def matrices():
    odds = MATRIX[..., None] * np.ones(Z.shape[1])
    odds[1, 2] *= np.exp(FRAILTY * Z[1])
    return odds / odds.sum(1, keepdims=True)


def means(x, level=LEVEL):
    return LOC[:, None] + SLOPE * x + level * Z[0]


def joint(rows, level=LEVEL):
    """Return the paths, and the probability of each together with the rows and each node."""
    moves, paths = matrices(), [*itertools.product(range(3), repeat=len(rows))]
    emitted = [
        np.vstack(
            [
                np.nan_to_num(stats.norm.pdf(row.y, means(row.x, level), SCALE[:, None]), nan=1)
                * (1 - row.died),
                np.full(len(PRIOR), row.died),
            ]
        )
        for row in rows.itertuples()
    ]
    terms = []
    for path in paths:
        term = PRIOR * np.append(FIRST, 0)[path[0]]
        term = term * np.prod([e[s] for e, s in zip(emitted, path, strict=True)], 0)
        terms.append(term * np.prod([moves[a, b] for a, b in itertools.pairwise(path)], 0))
    return np.array(paths), np.array(terms)


def on_row(rows, row):
    """Return the probability of each state on a row and of each node, given the rows."""
    paths, terms = joint(rows)
    return np.array([terms[paths[:, row] == state].sum(0) for state in range(3)]) / terms.sum()


def subjects():
    return [rows for _, rows in TABLE.groupby("id")]


def by_subject(level=LEVEL):
    return np.log([joint(rows, level)[1].sum() for rows in subjects()])


@pytest.mark.slow
def test_the_gradient_is_that_of_the_integral():
    data, step = ch.prepare(model(), PANEL), 1e-4
    value, gradient = jax.value_and_grad(ch.log_likelihood)(model(), data)
    above, below = (by_subject(LEVEL * np.exp(sign * step)).sum() for sign in (1, -1))
    assert_allclose(value, by_subject().sum(), atol=1e-5)
    slope = gradient.emission.margins["y"].loc.random.scale.free
    assert_allclose(slope, (above - below) / (2 * step), atol=1e-4)


@pytest.mark.slow
def test_decoding_integrates_over_what_it_may_see():
    data = ch.prepare(model(), PANEL)
    places = [(rows, row) for rows in subjects() for row in range(len(rows))]
    smoothed = [on_row(rows, row).sum(1) for rows, row in places]
    filtered = [on_row(rows[: row + 1], row).sum(1) for rows, row in places]
    assert_allclose(ch.smoothed(model(), data), smoothed, atol=1e-5)
    assert_allclose(ch.filtered(model(), data), filtered, atol=1e-5)
    so_far = pd.Series([np.log(joint(rows[: row + 1])[1].sum()) for rows, row in places])
    terms = so_far.groupby(TABLE.id).diff().fillna(so_far)
    assert_allclose(ch.log_likelihood(model(), data, per="row"), terms, atol=1e-5)


@pytest.mark.slow
def test_the_icl_takes_the_best_path_over_all_effects():
    path, found = decode(MarginalViterbi(), model(), ch.prepare(model(), PANEL))
    best = [(paths, terms, terms.max(1).argmax()) for paths, terms in map(joint, subjects())]
    assert path.tolist() == [state for paths, _, i in best for state in paths[i]]
    assert_allclose(found.sum(), sum(np.log(terms[i].sum()) for _, terms, i in best), atol=1e-4)


@pytest.mark.slow
def test_minibatches_add_up_to_the_integral():
    batches = ch.batches(model(), PANEL, 3, jax.random.key(0))
    found = sum(ch.log_likelihood(model(), batch) for batch in batches)
    assert_allclose(found, by_subject().sum(), atol=1e-5)


@pytest.mark.slow
def test_residuals_use_earlier_rows_only():
    wanted = []
    for rows in subjects():
        for row in range(len(rows)):
            now = rows.iloc[row]
            blank = pd.concat([rows[:row], rows[row : row + 1].assign(y=np.nan, died=0)])
            below = stats.norm.cdf(now.y, means(now.x), SCALE[:, None])
            wanted.append(stats.norm.ppf((on_row(blank, row)[:2] * below).sum()))
    assert_allclose(ch.residuals(model(), PANEL)["y"], wanted, atol=1e-4)


@pytest.mark.slow
def test_effects_and_forecasts_use_each_subjects_posterior():
    table = ch.random_effects(model(), PANEL)
    assert [*table.parameter[:2]] == ["transitions.matrix[1, 2]", "emission.margins['y'].loc[:]"]
    ahead = ch.forecast(model(), PANEL, steps=[2], quantiles=[0.05]).set_index("id")
    effects = Z[::-1] * np.array([[FRAILTY], [LEVEL]])
    for rows in subjects():
        now, name = on_row(rows, -1), rows.id.iloc[0]
        mean = effects @ now.sum(0)
        spread = np.sqrt(effects**2 @ now.sum(0) - mean**2)
        assert_allclose(table[table.id == name][["mean", "sd"]].T, [mean, spread], atol=1e-4)
        later = np.einsum("in,ijn,jkn->kn", now, matrices(), matrices())
        assert_allclose(ahead.risk_died[name], later[2].sum(), atol=1e-5)
        if not rows.died.any():
            centres, alive = means(rows.x.iloc[-1]), later[:2] / later[:2].sum()
            assert_allclose(ahead.y_mean[name], (alive * centres).sum(), atol=1e-4)
            below = stats.norm.cdf(ahead.y_q5[name], centres, SCALE[:, None])
            assert_allclose((alive * below).sum(), 0.05, atol=1e-4)


@pytest.mark.slow
def test_a_batch_has_the_integral_and_its_derivative_in_the_data():
    batch = ch.Batch.from_panel(model(), PANEL)

    def value(y):
        return ch.log_likelihood(model(), batch.replace(columns=batch.columns | {"y": y}))

    total, slopes = jax.jit(jax.value_and_grad(value))(batch.columns["y"])
    above, below = (np.log(joint(TABLE[7:8].assign(y=3 + d))[1].sum()) for d in (1e-4, -1e-4))
    assert_allclose([total, slopes[2, 0]], [by_subject().sum(), (above - below) / 2e-4], atol=1e-4)


@pytest.mark.slow
def test_a_frailty_acts_on_rates_that_change_within_a_gap():
    rates = np.array([[0, 0.4], [0.2, 0]])
    written = ch.linear("age + (1 | id)", rates, {"age": 0.1}, ch.shared(0.8))
    chain = ch.ContinuousTime(written, advancing={"age": 1})
    table = pd.DataFrame({"id": 1, "t": [0, 1.5, 2], "age": [2, 3.5, 4], "state": [0, 1, 1]})
    panel = ch.Panel.from_frame(table, id="id", time="t", state="state")
    generator = rates - np.diag(rates.sum(1))

    def passage(start, end, state, z):
        def slope(age, p):
            return p @ generator * np.exp(0.1 * age + 0.8 * z)

        return solve_ivp(slope, (start, end), np.eye(2)[state], "LSODA", rtol=1e-9, atol=1e-12).y[
            1, -1
        ]

    line = np.arange(-6, 6.1, 0.4)
    terms = [passage(2, 3.5, 0, z) * passage(3.5, 4, 1, z) / 2 for z in line]
    found = ch.log_likelihood(ch.HMM(None, 2, [0.5, 0.5], chain), panel)
    assert_allclose(found, np.log(softmax(-(line**2) / 2) @ terms), atol=1e-5)


NARROW = ch.linear("(1 | id)", 0.0, random=ch.shared(1.0))


@pytest.mark.slow
@pytest.mark.parametrize("is_mixture", [True, False])
def test_a_narrow_mode_is_found_under_a_broad_one(is_mixture):
    y, z = np.linspace(0, 2, 12), np.arange(-7, 7, 0.005)
    if is_mixture:
        margin = ch.Mixture([ch.Normal(NARROW, 0.05), ch.Normal(0, 2)], 2, [0.5, 0.5])
        written = ch.HMM(ch.Joint({"y": margin}), 1, [1], [[1]])
        both = stats.norm.pdf(y[:, None], z, 0.05) + stats.norm.pdf(y[:, None], 0, 2)
    else:
        margin = ch.StudentT(loc=NARROW, scale=[0.03, 2], df=30)
        written = ch.HMM(ch.Joint({"y": margin}), 2, [0.5, 0.5], [[0.5, 0.5]] * 2)
        both = sum(stats.t.pdf(y[:, None], 30, z, scale) for scale in (0.03, 2))
    panel = ch.Panel.from_frame({"id": np.arange(len(y)), "y": y}, id="id")
    found = ch.log_likelihood(written, panel, per="subject")
    assert_allclose(found, np.log(both / 2 @ softmax(-(z**2) / 2)), atol=1e-5)


@pytest.mark.slow
def test_a_batch_takes_an_effect_on_the_probabilities_of_a_mixture():
    probs = ch.linear("(1 | id)", [0.5, 0.5], random=0.8)
    written = ch.HMM(ch.Joint({"y": ch.Mixture(ch.Normal([0, 2], 1), 2, probs)}), 1, [1], [[1]])
    y, second = np.array([[0.1, 1.9, 2.5], [-1, 0.3, 0]]), stats.logistic.cdf(0.8 * LINE)
    rows = (1 - second) * stats.norm.pdf(y[..., None]) + second * stats.norm.pdf(y[..., None], 2)
    wanted = np.log(rows.prod(1) @ softmax(-(LINE**2) / 2)).sum()
    assert_allclose(ch.log_likelihood(written, ch.Batch({"y": y})), wanted, atol=1e-5)


@pytest.mark.slow
def test_a_narrow_mode_is_found_in_one_branch_of_a_gate():
    level = ch.Normal(ch.linear("(1 | id)", 0, random=ch.shared(1.0)), [0.08, 3])
    branches = {0: ch.Joint({"y": ch.Normal(0, 1)}), 1: ch.Joint({"y": level})}
    gated = ch.HMM(ch.Gated("icu", branches, [0.5, 0.5]), 2, [0.5, 0.5], np.full((2, 2), 0.5))
    table = {"id": np.arange(40) // 2, "icu": np.arange(40) < 2, "y": np.full(40, 0.63)}
    found = ch.log_likelihood(gated, ch.Panel.from_frame(table, id="id"), per="subject")[0]
    scales = itertools.product([0.08, 3], repeat=2)
    paths = [stats.multivariate_normal([0, 0], 1 + np.diag(s) ** 2).pdf([0.63] * 2) for s in scales]
    assert_allclose(found, np.log(np.mean(paths) / 4), atol=1e-4)


def growth(scales=(2.0, 0.5), correlation=-0.6, noise=0.1):
    loc = ch.linear("t + (1 + t | id)", 1.0, {"t": 0.2}, scales, correlation)
    return ch.HMM(ch.Joint({"y": ch.Normal(loc, noise)}), 1)


def covariance_of_growth(times):
    terms = np.stack([np.ones_like(times), times])
    return terms.T @ np.array([[4, -0.6], [-0.6, 0.25]]) @ terms + 0.01 * np.eye(len(times))


@pytest.mark.slow
def test_a_random_slope_gives_the_multivariate_normal_even_far_out():
    times, rng = np.arange(4.0), np.random.default_rng(0)
    normal = stats.multivariate_normal(1 + 0.2 * times, covariance_of_growth(times))
    y = normal.rvs(6, rng) + np.array([0, 0, 0, 0, 14, -90])[:, None]
    table = pd.DataFrame({"id": np.arange(6).repeat(4), "t": np.tile(times, 6), "y": y.ravel()})
    found = ch.log_likelihood(growth(), ch.Panel.from_frame(table, id="id"), per="subject")
    assert_allclose(found, normal.logpdf(y), atol=1e-5)


@pytest.mark.slow
def test_simulated_subjects_have_the_effects_covariance():
    times = np.tile(np.arange(3.0), (20_000, 1))
    design = pd.DataFrame({"id": np.arange(len(times)).repeat(3), "t": times.ravel()})
    table = ch.simulate(growth(), ch.Panel.from_frame(design, id="id"), seed=0)
    batch = ch.sample(growth(), jax.random.key(0), ch.Batch({"t": times}))[1]
    assert {*table} == {"id", "time", "state", "t", "y"} and {*batch.columns} == {"t", "y"}
    for y in (table.y.to_numpy().reshape(-1, 3), batch.columns["y"]):
        assert_allclose(np.cov(y.T), covariance_of_growth(times[0]), rtol=0.04)


def test_the_likelihood_of_a_saved_model_is_the_integral():
    loaded = ch.load(Path(__file__).parents[1] / "fixtures" / "random_effects.json")
    assert_allclose(ch.log_likelihood(loaded, PANEL, per="subject"), by_subject(), atol=1e-5)


def test_effects_are_saved_set_and_reordered(tmp_path):
    for written in (model(), growth()):
        ch.save(written, tmp_path / "model.json")
        assert repr(ch.load(tmp_path / "model.json")) == repr(written)
    swapped = ch.reorder_states(model(), [1, 0]).transitions.matrix
    assert_allclose(swapped.random_scale, [[0, 0, FRAILTY], [0, 0, 0], [0, 0, 0]])
    changed = ch.replace(growth(), lambda m: m.emission.margins["y"].loc.random_scale, [[3, 1]])
    assert repr(changed) == repr(growth(scales=(3, 1)))


def test_the_scales_of_effects_on_missingness_have_the_shape_of_its_probabilities():
    probs = ch.linear("(1 | id)", [0.1, 0.2], random=[0.5, 0])
    assert ch.HMM(ch.Missingness(["y"], by="state", probs=probs), 2).n_effects == 1


def normal(*arguments, **options):
    return ch.Joint({"y": ch.Normal(ch.linear(*arguments, **options))})


@pytest.mark.parametrize(
    ("emission", "n_effects", "n_parameters"),
    [
        (normal("(1 | id)"), 2, 9),
        (normal("(1 | patient)", random=ch.shared()), 1, 8),
        (normal("(1 | id)", random=ch.fixed([0.5, 0])), 1, 7),
        (normal("x + (x | id)", coefficients={"x": 0}, random=ch.shared()), 2, 12),
        (normal("x + (1 + x || id)", coefficients={"x": 0}, random=ch.shared()), 2, 11),
        (normal("x + (0 + x | id)", coefficients={"x": 0}), 2, 11),
    ],
)
def test_effects_and_parameters_are_counted(emission, n_effects, n_parameters):
    counted = ch.HMM(emission, 2)
    assert (counted.n_effects, counted.n_parameters) == (n_effects, n_parameters)


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda: ch.HMM(normal("(1 | id)"), 4), r"at most 3 .* random=shared\(\)"),
        (lambda: ch.linear("(x | id)"), r"Write 'x \+ \(1 \+ x \| id\)'"),
        (lambda: ch.linear("(1 | id) + (0 + x | id)"), "several random terms"),
        (lambda: ch.linear("(1 | centre / id)"), "by subject, and by nothing else"),
        (lambda: ch.linear("x | id"), "brackets of its own"),
        (lambda: ch.linear("x", random=1.0), "has no random term"),
        (
            lambda: ch.prepare(ch.HMM(normal("(1 | x)"), 1, endpoints="died"), PANEL),
            "groups by 'x'",
        ),
        (lambda: ch.HMM(None, 2, ch.Initial(formula="(1 | id)")), "one first state"),
        (
            lambda: ch.HMM(ch.Joint({"y": ch.Rounded(ch.Mixture(ch.Normal(NARROW), 2))}), 1),
            "components of a Mixture",
        ),
        (lambda: ch.LatentClasses(model(), 2), "does not take random effects"),
        (lambda: ch.filter_step(model(), None, {"x": 0, "y": 0}), "Use filtered"),
        (lambda: ch.log_emissions(model(), PANEL), "one emission for all subjects"),
    ],
)
def test_what_cannot_be_done_is_refused(work, words):
    with pytest.raises(ch.ModelError, match=words):
        work()


@pytest.mark.slow
def test_effects_too_sharp_to_integrate_are_refused_by_subject():
    table = pd.DataFrame({"id": np.arange(6).repeat(4), "t": np.tile(np.arange(4.0), 6), "y": 1.0})
    with pytest.raises(ch.DataError, match=r"Subject 0.*cannot be integrated with 8,192 nodes"):
        ch.log_likelihood(growth(noise=1e-7), ch.Panel.from_frame(table, id="id"), per="subject")
