"""Mixtures within a state, ordered grades and angles, against SciPy and other packages' maxima."""

import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import copulahmm_jax as ch
from copulahmm_jax.analysis import measurements
from copulahmm_jax.analysis.marginals import marginals
from copulahmm_jax.fitting import standard_form
from copulahmm_jax.fitting.multistart import for_starts
from copulahmm_jax.margins.collapse import margin_collapsed
from copulahmm_jax.margins.summary import summarise_column
from copulahmm_jax.model.open_gaps import right_flags, with_open_gaps
from copulahmm_jax.numerics.von_mises import concentration_for, von_mises_log_tails
from copulahmm_jax.parameters.part import expand

INITIAL, MATRIX = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]])
PROBS, LOC = np.array([[0.3, 0.7], [0.6, 0.4]]), np.array([[0.0, 3], [1, 5]])
CUTS, GRADE, TURN = np.array([-1.0, 1.5]), np.array([0.0, 2]), np.array([3.0, -1])
TABLE = pd.DataFrame(
    {
        "y": [0.3, 4.2, np.nan, 2.0, -1.0],
        "grade": [0, 2, 1, np.nan, 1],
        "angle": [-np.pi, 7.5, 0.2, np.nan, np.pi],
    }
)


def by_paths(densities):
    """The log-likelihood of one sequence, given its densities as [rows, states]."""
    rows, total = np.arange(len(densities)), 0
    for path in map(np.array, itertools.product(range(2), repeat=len(rows))):
        total += (
            INITIAL[path[0]] * MATRIX[path[:-1], path[1:]].prod() * densities[rows, path].prod()
        )
    return np.log(total)


def mixed(function):
    return (PROBS[None] * function(TABLE["y"].to_numpy()[:, None, None], LOC[None])).sum(2)


def grade_edges():
    cdf = special.expit(np.array([-np.inf, *CUTS, np.inf])[:, None] - GRADE[None])
    codes, is_seen = (
        TABLE["grade"].fillna(0).astype(int),
        TABLE["grade"].notna().to_numpy()[:, None],
    )
    return np.where(is_seen, cdf[codes], 0), np.where(is_seen, cdf[codes + 1], 1)


def margins():
    return {"y": ch.Mixture(ch.Normal(LOC, 1.0), 2, PROBS), "grade": ch.Ordinal(GRADE, CUTS)}


def angle_densities():
    return np.nan_to_num(stats.vonmises.pdf(TABLE[["angle"]].to_numpy(), 2, TURN[None]), nan=1)


@pytest.fixture(scope="module")
def model():
    return ch.HMM(ch.Joint(margins() | {"angle": ch.VonMises(TURN, 2.0)}), 2, INITIAL, MATRIX)


def test_a_batch_has_the_likelihood_of_all_paths(model):
    lower, upper = grade_edges()
    densities = np.nan_to_num(mixed(stats.norm.pdf), nan=1) * (upper - lower) * angle_densities()
    batch = ch.Batch({name: TABLE[name].to_numpy()[None] for name in TABLE})
    assert_allclose(ch.log_likelihood(model, batch), by_paths(densities), rtol=1e-12)


@pytest.mark.slow
def test_a_copula_joins_a_mixture_and_a_grade():
    joined, angle = ch.Joint(margins(), ch.GaussianCopula(0.6)), ch.VonMises(TURN, 2.0)
    model = ch.HMM(ch.Product(joined, ch.Joint({"angle": angle})), 2, INITIAL, MATRIX)
    score = stats.norm.ppf(mixed(stats.norm.cdf))
    lower, upper = (
        np.where(np.isnan(score), u, stats.norm.cdf(stats.norm.ppf(u), 0.6 * score, 0.8))
        for u in grade_edges()
    )
    expected = by_paths(
        np.nan_to_num(mixed(stats.norm.pdf), nan=1) * (upper - lower) * angle_densities()
    )
    assert_allclose(ch.log_likelihood(model, ch.Panel.from_frame(TABLE)), expected, rtol=1e-10)


@pytest.mark.slow
def test_a_residual_weighs_the_components_by_the_earlier_columns():
    parts = [ch.Joint({"a": ch.Normal(m, 1.0), "y": ch.Normal(-m, 1.0)}) for m in (0.0, 2.0)]
    model = ch.HMM(ch.Mixture(parts, 2, [0.3, 0.7]), 1, [1], [[1]])
    a, y, loc = np.array([1.2, np.nan]), np.array([-0.5, 0.4]), np.array([[0.0, 2]])
    weights = np.nan_to_num(stats.norm.pdf(a[:, None], loc), nan=1) * [[0.3, 0.7]]
    cdf = (weights * stats.norm.cdf(y[:, None], -loc)).sum(1) / weights.sum(1)
    found = ch.residuals(model, ch.Panel.from_frame({"a": a, "y": y}))
    assert_allclose(found["y"], stats.norm.ppf(cdf), rtol=1e-10)


def test_a_forecast_averages_components_and_takes_the_circular_mean(model):
    living, emission = np.array([0.7, 0.3]), jax.tree.map(np.asarray, expand(model.emission))
    parts = measurements.by_column(marginals(emission, 2, None, 0, 0)).values()
    y, grade, angle = (
        measurements._Column(part, np.ones(1, int), np.zeros(0))
        .describe(living[:, None], np.zeros(1, int))
        .ravel()
        for part in parts
    )
    assert_allclose(y, living @ (PROBS * LOC).sum(1))
    assert_allclose(grade.cumsum()[:-1], living @ special.expit(CUTS[None] - GRADE[:, None]))
    assert_allclose(angle, np.angle(living @ np.exp(1j * TURN)))


def test_angles_have_exact_tails_and_concentrations_at_any_size():
    loc, concentration, y = np.array(
        [*itertools.product([-9, -np.pi, 0, 3], [1e-3, 1, 19, 45], [-3, 0, 2.9])]
    ).T
    found = np.exp(jax.jit(jax.vmap(von_mises_log_tails))(loc, concentration, y))
    cdf = stats.vonmises.cdf(y, concentration, loc) - stats.vonmises.cdf(-np.pi, concentration, loc)
    assert_allclose(found, [cdf, 1 - cdf], rtol=0, atol=1e-11)
    sizes = np.logspace(-4, 8, 49)
    found = jax.jit(concentration_for)(special.i1e(sizes) / special.i0e(sizes))
    assert_allclose(found, sizes, rtol=1e-6)


def test_grades_keep_their_probabilities_when_the_origin_moves():
    model = ch.HMM(ch.Joint({"grade": ch.Ordinal([5.0, 3], CUTS)}), 2, INITIAL, MATRIX)
    expected = special.expit(CUTS[None] - np.array([[5], [3]]))
    for order in (np.array([0, 1]), np.array([1, 0])):
        moved = standard_form.in_order(model, order)
        margin = moved.emission.margins["grade"]
        assert jax.tree.structure(moved) == jax.tree.structure(model) and margin.loc[0] == 0
        assert_allclose(np.cumsum(margin.probs, 1)[:, :-1], expected[order])
    assert model.n_parameters == 6
    assert_allclose(ch.log_jacobian(model.emission), np.log(2.5))


def test_components_are_sorted_in_each_state_and_keep_their_penalty():
    def build(loc=None, scale=None, probs=None):
        return ch.HMM(ch.Joint({"y": ch.Mixture(ch.Normal(loc, scale), 2, probs)}), 2)

    model = build([[0, 3], [5, 1]], [[1, 2], [3, 4]], PROBS)
    assert standard_form._sorted(model, model).emission.margins["y"].components[0].loc[1] == 5
    ordered = standard_form._sorted(model, build())
    mixture = ordered.emission.margins["y"]
    assert_allclose([c.scale for c in mixture.components], [[1, 4], [2, 3]])
    assert_allclose(mixture.probs, [[0.3, 0.7], [0.4, 0.6]])
    moved = standard_form._moved_units(np.arange(6) == 3, model, ordered)
    assert np.flatnonzero(moved).tolist() == [5]


def test_the_guard_sees_one_collapsed_component():
    mixture = ch.Mixture(ch.Normal(LOC, [[1, 1], [1, 1e-9]]), 2, PROBS)
    values = np.arange(10.0)
    assert margin_collapsed(mixture, summarise_column(values, values)).tolist() == [False, True]


def test_an_open_gap_is_censored_in_every_component():
    table = {"id": [1, 1, 1], "gap": [2.0, 3, 9], "died": 0, "censored": [0, 0, 1]}
    model = ch.HMM(ch.Mixture(ch.Joint({"gap": ch.Exponential()}), 2), 1)
    model = with_open_gaps(model, ch.Panel.from_frame(pd.DataFrame(table), id="id"))
    assert right_flags(model) == {"gap": "censored"}


def test_levels_left_to_the_data_are_found_before_a_search_begins():
    model = ch.HMM(ch.Joint({"grade": ch.Ordinal(), "y": ch.Categorical()}), 2)
    data = ch.prepare(model, ch.Panel.from_frame(TABLE))
    assert for_starts(model, data, None).source.totals.rows == len(TABLE)


def fit_on(margin, values):
    return ch.fit(ch.HMM(ch.Joint({"y": margin}), 1), ch.Panel.from_frame({"y": values}))


REFUSED = {
    "Use VonMises": lambda: ch.FromTFP("VonMises"),
    "angles have no order": lambda: ch.Rounded(ch.Mixture(ch.VonMises(), 2)),
    "no ranks": lambda: ch.Joint({"a": ch.VonMises(), "y": ch.Normal()}, ch.GaussianCopula()),
    "takes radians": lambda: fit_on(ch.VonMises(), [10, 350, 90]),
    "must be increasing": lambda: ch.Ordinal(cutpoints=[1, 1]),
    "take no formula": lambda: ch.Ordinal(cutpoints=ch.linear("age")),
    "fixed all together": lambda: ch.Ordinal(cutpoints=ch.fixed(CUTS, [True, False])),
    "has shape": lambda: ch.Ordinal(cutpoints=CUTS, levels=range(4)),
    "plain 0": lambda: ch.HMM(ch.Joint({"y": ch.Ordinal([1, 2], ch.fixed(CUTS))})),
    "no declared order": lambda: fit_on(ch.Ordinal(), ["mild", "severe", "absent"]),
    "from 2 to": lambda: ch.Mixture(ch.Normal(), 1),
    "takes a margin": lambda: ch.Mixture("normal", 2),
    "of one kind": lambda: ch.Mixture([ch.Normal(), ch.Gamma()], 2),
    "by state and component": lambda: ch.Mixture(ch.Normal([0, 1, 2]), 2),
    "ties components": lambda: ch.Mixture(ch.Normal(None, ch.tied([[1, 1], [2, 2]])), 2),
    "Write Rounded": lambda: ch.Mixture(ch.Rounded(ch.Normal()), 2),
    "cannot tell apart": lambda: ch.Mixture(ch.Ordinal(), 2),
    "same columns": lambda: ch.Mixture([ch.Joint({c: ch.Normal()}) for c in "ab"], 2),
    "no Missingness": lambda: ch.Mixture(ch.Missingness(["y"]), 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_done_is_refused_by_name(message):
    with pytest.raises((ch.ModelError, ch.DataError), match=message):
        REFUSED[message]()


def reference_case(reference, name):
    case = json.loads((reference / "next" / name / f"{name}.json").read_text())
    return case, pd.read_csv(reference / "next" / name / case["data"])


def assert_reaches(fit, case, emission_values, expected):
    """`expected` takes the same values, in the same order, from the case's emission."""

    def flat(matrix, emission):
        return np.concatenate([np.ravel(array) for array in (matrix, *emission)])

    assert fit.model.n_parameters == case["n_parameters"]
    assert_allclose(fit.log_likelihood, case["log_likelihood"], rtol=0, atol=1e-3)
    found = fit.estimate(lambda m: flat(m.transitions.matrix, emission_values(m)), method="delta")
    values, errors = (
        flat(case[key]["transitions"]["matrix"], expected(case[key]["emission"]))
        for key in ("parameters", "std_errors")
    )
    assert (abs(found["estimate"] - values) < 0.05 * errors).all()
    assert_allclose(found["std_error"], errors, rtol=0.01)


@pytest.mark.slow
def test_the_reference_maximum_of_ordered_grades_is_reached(reference):
    case, table = reference_case(reference, "ordinal_srhs")
    grade = ch.Ordinal(ch.linear("female + age", coefficients=ch.shared()))
    model = ch.HMM(ch.Joint({"srhs": grade}), 3, "stationary")

    def values(model):
        margin = jax.device_get(model.emission.margins["srhs"])
        slopes = [np.asarray(slope)[0] for slope in margin.loc.coefficients.values()]
        return np.asarray(margin.cutpoints)[0], np.asarray(margin.loc.baseline)[1:], slopes

    def expected(emission):
        return emission["cutpoints"], emission["loc"][1:], [*emission["coefficients"].values()]

    fit = ch.fit(model, ch.Panel.from_frame(table, id="id", time="wave"))
    assert_reaches(fit, case, values, expected)


@pytest.mark.slow
def test_the_reference_maximum_of_a_normal_mixture_is_reached(reference):
    case, table = reference_case(reference, "gmm_pbcseq")
    table[case["columns"]] = np.log(table[case["columns"]])
    model = ch.HMM(ch.Mixture(ch.MultivariateNormal(case["columns"]), 2), 2)

    def values(model):
        parts = model.emission.components
        names = "loc", "covariance"
        return model.emission.probs, *(np.stack([getattr(p, n) for p in parts], 1) for n in names)

    def expected(emission):
        order = np.array(case["parameters"]["emission"]["loc"])[..., 0].argsort(1)
        return [np.array(emission[n])[[[0], [1]], order] for n in ("weights", "loc", "covariance")]

    fit = ch.fit(model, ch.Panel.from_frame(table, id="id", time="day"))
    assert_reaches(fit, case, values, expected)
