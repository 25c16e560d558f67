"""Forecasts, checks and simulation under latent classes, against SciPy."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.linalg import expm

import copulahmm_jax as ch
from copulahmm_jax.analysis import members, prognosis
from copulahmm_jax.analysis.relabelling import _reordering
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.model.class_order import Labels, take_classes
from tests.follow_up import cohorts

ALL = ("initial", "transitions", "emission")
LOCS, FIRST = np.array([[0, 2], [0.5, 2.5]]), np.array([0.7, 0.3])
RATES = np.array([[0, 0.2, 0.05], [0.1, 0, 0.2], [0, 0, 0]]) * np.exp([0, 1.2])[:, None, None]
GENERATORS = RATES - RATES.sum(2)[..., None] * np.eye(3)[None]
TABLE = pd.DataFrame(
    {
        "id": [0, 0, 0, 1, 1, 2],
        "time": [0, 0.7, 2, 0, 1.5, 0],
        "y": [0.1, 1.4, 2.2, 2.5, -0.4, 1.0],
        "age": [0.5, 0.5, 0.5, -1, -1, 2],
        "died": 0,
    }
)
PANEL = ch.Panel.from_frame(TABLE, id="id", time="time")


def one_class(loc, rates):
    return ch.HMM(ch.Joint({"y": ch.Normal(loc, 1)}), 2, FIRST, ch.ContinuousTime(rates), "died")


def prior(age):
    odds = np.array([0.6, 0.4 * np.exp(0.8 * age)])
    return odds / odds.sum()


MODEL = ch.LatentClasses(
    [*map(one_class, LOCS, RATES)], 2, ALL, probs=ch.linear("age", [0.6, 0.4], {"age": [0, 0.8]})
)


def moved(joint, time):
    """The probability of each class and state, from that of each class and hidden state."""
    return np.einsum("ci,cij->cj", joint, np.array([expm(q * time)[:2] for q in GENERATORS]))


def by_hand(rows):
    """The last row's joint probabilities of class and state, and each row's CDF before it."""
    joint, cdfs = prior(rows.age.iloc[0])[:, None] * FIRST[None], []
    for gap, y in zip(rows.time.diff().fillna(0), rows.y, strict=True):
        joint = moved(joint, gap)[:, :2]
        cdfs.append((joint * stats.norm.cdf(y, LOCS)).sum() / joint.sum())
        joint = joint * stats.norm.pdf(y, LOCS)
    return joint / joint.sum(), cdfs


def expected_forecast(since, time):
    rows = []
    for _, own in TABLE.groupby("id"):
        alive = moved(by_hand(own)[0], since - own.time.iloc[-1])[:, :2]
        joint = moved(alive / alive.sum(), time)
        shares = joint[:, :2] / joint[:, :2].sum()
        upper = optimize.brentq(
            lambda y, w: (w * stats.norm.cdf(y, LOCS)).sum() - 0.9, -9, 9, shares
        )
        rows.append([*joint.sum(0), (shares * LOCS).sum(), upper])
    return rows


@pytest.mark.slow
def test_forecasts_weigh_the_classes_by_the_past_and_by_survival_since():
    table = ch.forecast(MODEL, PANEL, times=1.5, since=4, quantiles=[0.9])
    assert_allclose(table.iloc[:, 2:], expected_forecast(4, 1.5), atol=1e-8)
    posterior = [by_hand(own)[0].sum(1) for _, own in TABLE.groupby("id")]
    assert_allclose(ch.class_probabilities(MODEL, PANEL), posterior, atol=1e-12)
    with pytest.raises(ch.DataError, match="bear only on the class"):
        ch.forecast(MODEL, PANEL, times=1, covariates={"age": 3})


@pytest.mark.slow
def test_members_may_be_repeated_subjects_of_one_model(monkeypatch):
    """Here the class is a covariate, and the first subject's class 1 is split in two."""
    plain = one_class(
        ch.linear("z", LOCS[0], {"z": 0.5}), ch.linear("z", RATES[0], {"z": 1.2 * (RATES[0] > 0)})
    )
    subjects, classes = np.array([0, 0, 0, 1, 1, 2, 2]), [0, 1, 1, 0, 1, 1, 0]
    copies = [TABLE[TABLE.id == s].assign(z=z) for s, z in zip(subjects, classes, strict=True)]
    table = pd.concat(copy.assign(id=number) for number, copy in enumerate(copies))
    weights = np.array([by_hand(copy)[0].sum(1)[copy.z.iloc[0]] for copy in copies])
    weights[1:3] *= 0.25, 0.75
    panel = ch.Panel.from_frame(table, id="id", time="time")
    repeated = [members.Members(plain, panel, subjects, np.log(weights))]
    monkeypatch.setattr(prognosis, "members_of", lambda *_: repeated)
    table = ch.forecast(MODEL, PANEL, times=1.5, since=4, quantiles=[0.9])
    assert_allclose(table.iloc[:, 2:], expected_forecast(4, 1.5), atol=1e-8)


@pytest.mark.slow
def test_residuals_and_prevalence_mix_the_classes():
    cdfs = np.concatenate([by_hand(own)[1] for _, own in TABLE.groupby("id")])
    assert_allclose(ch.residuals(MODEL, PANEL).y, stats.norm.ppf(cdfs), atol=1e-10)
    first = np.mean([prior(age) for age in (0.5, -1, 2)], 0)[:, None] * FIRST[None]
    table = ch.prevalence(MODEL, PANEL, times=[1.0])
    assert_allclose(table.expected, moved(first, 1).sum(0), atol=1e-10)


@pytest.mark.slow
def test_under_a_clock_classes_are_validated_as_states_that_are_never_left():
    rates, risks, death = [1 / 500, 1 / 100], [0.05, 0.25], cohorts.truth().endpoints
    classes = [
        ch.HMM(cohorts.gap(rate), 1, [1], [[1 - risk, risk]], death, "gap")
        for rate, risk in zip(rates, risks, strict=True)
    ]
    matrix = np.column_stack([np.diag(1 - np.array(risks)), risks])
    models = [
        ch.LatentClasses(classes, 2, ALL, probs=[0.6, 0.4]),
        ch.HMM(cohorts.gap(rates), 2, [0.6, 0.4], matrix, death, "gap"),
    ]
    panel = cohorts.panel(cohorts.stays(cohorts.registry(60)))
    found, expected = (ch.validate(m, panel, 300, 200, from_first_row=True).risks for m in models)
    assert_allclose(found.risk_died, expected.risk_died, atol=1e-12)


def test_summaries_are_by_class():
    assert_allclose(ch.transition_probabilities(MODEL, 2), [expm(2 * q) for q in GENERATORS])


@pytest.mark.slow
def test_simulated_subjects_follow_their_classes():
    n = 4000
    design = {"id": np.arange(n).repeat(2), "time": np.tile([0, 2.0], n), "age": 1.0}
    table = ch.simulate(MODEL, ch.Panel.from_frame(pd.DataFrame(design), id="id", time="time"))
    assert table.id.is_monotonic_increasing and (table.groupby("id")["class"].nunique() == 1).all()
    counts = table.groupby("id").last().groupby(["class", "state"]).size()
    expected = n * moved(prior(1)[:, None] * FIRST[None], 2).ravel()
    assert stats.chisquare(counts, expected).pvalue > 1e-3
    means = table[table.state < 2].groupby(["class", "state"]).y.mean()
    assert_allclose(means, LOCS.ravel(), atol=0.12)


def test_files_hold_the_classes(tmp_path):
    ch.save(MODEL, path := tmp_path / "model.json")
    for file in (path, Path(__file__).parents[1] / "fixtures" / "latent_classes.json"):
        loaded = ch.load(file)
        assert jax.tree.structure(loaded) == jax.tree.structure(MODEL)
        assert_allclose(Coordinates(loaded).centre, Coordinates(MODEL).centre)


def test_a_relabelling_of_draws_is_that_of_the_model():
    labels = Labels(np.array([1, 0]), np.array([[1, 0], [0, 1]]))
    first, second = (swapped := take_classes(MODEL, labels.classes)).classes
    expected = swapped.with_classes([ch.reorder_states(first, [1, 0]), second])
    reorder = _reordering(MODEL, lambda arrays: labels.moved(MODEL, arrays))
    assert_allclose(reorder(Coordinates(MODEL).centre[None])[0], Coordinates(expected).centre)


def test_replacing_a_common_part_in_one_class_changes_it_in_all():
    model = ch.LatentClasses(one_class(LOCS[0], RATES[0]), 2, "transitions")
    model = ch.replace(model, lambda m: m.classes[1].initial.probs, [0.2, 0.8])
    model = ch.replace(model, lambda m: m.classes[1].transitions.rates, RATES[1])
    assert_allclose([one.initial.probs for one in model.classes], [[0.2, 0.8]] * 2)
    assert_allclose([one.transitions.rates for one in model.classes], RATES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ch.LatentClasses(MODEL, 2), "nested"),
        (lambda: ch.LatentClasses(MODEL.classes[0], 0), "n_classes"),
        (lambda: ch.LatentClasses(MODEL.classes[0], 2, "endpoints"), "varying must"),
        (lambda: ch.LatentClasses(MODEL.classes[0], 2, formula="y"), "explain itself"),
        (lambda: ch.LatentClasses(MODEL.classes, 2), "its emission"),
        (lambda: ch.LatentClasses(MODEL.classes, 2, ALL, probs=[0.2] * 5), "5 entries"),
        (lambda: ch.class_probabilities(MODEL.classes[0], PANEL), "needs a model with classes"),
        (lambda: ch.log_emissions(MODEL, PANEL), "one emission"),
        (lambda: ch.e_step(MODEL, PANEL, temperature=2.0), "temperature"),
        (lambda: ch.plot.transitions(MODEL), "its own moves"),
    ],
)
def test_what_has_no_meaning_is_refused(call, message):
    with pytest.raises(ch.ModelError, match=message):
        call()
