"""Every way from a registry to a fit is unbiased, or is refused with the line to write."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from tests.follow_up.cohorts import (
    END,
    GAP,
    NAMES,
    RISK,
    bladder,
    exits,
    gap,
    panel,
    registry,
    stays,
    truth,
    two_states,
)

PLAIN = ch.Joint({"gap": ch.Exponential()})
SCORE = ch.Joint({"score": ch.Normal()})
AFTER = ch.Endpoint("died", after_visit=True)
TIMED = ch.Endpoint("died", emission=gap())


def assert_unbiased(fit):
    table = fit.parameters().set_index("name")
    wanted = {"transitions.matrix[0, 1]": RISK} if fit.model.endpoints else {}
    wanted |= {name: 1 / GAP for name in table.index if name.startswith("emission.margins['gap']")}
    found = table.loc[list(wanted)]
    assert (abs(found.estimate - list(wanted.values())) < 3 * found.std_error).all(), found
    assert (found.std_error < 0.1 * found.estimate).all()


@pytest.mark.parametrize(
    ("death_gap", "in_hospital"),
    [(GAP, 0), (40, 0), pytest.param(40, 0.5, marks=pytest.mark.slow), (GAP, 1)],
)
def test_a_plain_model_is_completed_to_an_unbiased_one(death_gap, in_hospital):
    data = panel(stays(registry(1500, death_gap, in_hospital)))
    fit = ch.fit(ch.HMM(PLAIN, 1, endpoints="died"), data)
    assert (fit.model.endpoints[0].emission is None) == (in_hospital == 1)
    assert_unbiased(fit)
    assert_allclose(1 / fit.model.emission.margins["gap"].rate, GAP, rtol=0.1)
    assert fit.n == len(registry(1500, death_gap, in_hospital))
    assert_allclose(fit.visits, [fit.n, data.deaths.sum()])
    assert_allclose(fit.icl, fit.bic)


def test_a_selection_completes_its_candidates_too():
    model, data = ch.HMM(PLAIN, 1, endpoints="died"), panel(stays(registry()))
    assert_allclose(ch.select({1: model}, data).best.bic, ch.fit(model, data).bic)


@pytest.mark.parametrize("endpoint", ["died", AFTER])
@pytest.mark.parametrize("end", [None, "end"])
@pytest.mark.parametrize("maker", ["episodes", "follow_up"])
def test_a_flag_of_death_gives_the_likelihood_of_after_visit(maker, end, endpoint):
    admissions = registry(80, in_hospital=1)
    if maker == "episodes":
        table = ch.episodes(admissions, **NAMES, death="expired", end=end)
    else:
        table = ch.follow_up(admissions, id="id", time="start", death="expired", end=end)
    matrix, score = [[0.7, 0.2, 0.1], [0.2, 0.5, 0.3]], ch.Joint({"score": ch.Normal([-1, 1], 1)})
    model, flagged = (ch.HMM(score, 2, [0.5, 0.5], matrix, [each]) for each in (endpoint, AFTER))
    data = panel(table, time="start")
    visits = panel(admissions.rename(columns={"expired": "died"}), time="start")
    assert_allclose(
        ch.log_likelihood(model, data, per="subject"),
        ch.log_likelihood(flagged, visits, per="subject"),
    )
    assert_allclose(
        ch.viterbi(model, data)[table.died.to_numpy() == 0], ch.viterbi(flagged, visits)
    )
    found, expected = (ch.forecast(*each, steps=2) for each in [(model, data), (flagged, visits)])
    assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("flag", [0, np.nan])
def test_an_open_gap_sums_over_how_it_may_end(flag):
    model, gaps = two_states(), np.array([12.0, 25])
    rows = {"gap": [np.nan, *gaps], "died": [0, 0, flag], "censored": [0, 0, 1]}
    rates, matrix = 1 / np.array([30, 5, 40]), np.asarray(model.transitions.matrix)
    joint = np.zeros((2, 2, 3))
    for i, j, k in itertools.product(range(2), range(2), range(3)):
        emitted = rates[j] * np.exp(-rates[[j, k]] @ gaps)
        joint[i, j, k] = [0.6, 0.4][i] * matrix[i, j] * matrix[j, k] * emitted
    data, last_visit = ch.Panel.from_frame(rows), [*joint.sum((0, 2)) / joint.sum(), 0]
    assert_allclose(ch.log_likelihood(model, data), np.log(joint.sum()))
    assert_allclose(ch.smoothed(model, data)[1:], [last_visit] * 2)
    assert_allclose(ch.filtered(model, data)[2], last_visit)
    ahead = ch.forecast(model, data, steps=[0, 1])[["state_0", "state_1", "risk_died"]]
    assert_allclose(ahead, [last_visit, joint.sum((0, 1)) / joint.sum()])


def yearly_visits():
    """In years. Everyone's follow-up ends in mid-year, or with a visit for the first ten."""
    rng = np.random.default_rng(0)
    death, end = rng.exponential(6, 3000), np.where(np.arange(3000) < 10, 2, 2.9)
    visits = pd.DataFrame({"id": np.arange(3000).repeat(3), "start": np.tile([0.0, 1, 2], 3000)})
    visits = visits.assign(
        death=np.where(death < end, death, np.nan)[visits.id], end=end[visits.id]
    )
    return visits[~(visits.start > visits.death)].assign(score=lambda t: rng.normal(size=len(t)))


@pytest.mark.parametrize("source", ["bladder", "registry", "visits", "hospital", "renamed"])
def test_the_rate_of_death_is_deaths_over_person_time(source):
    admissions = {
        "bladder": bladder(("placebo", "pyridoxine", "thiotepa")).rename(columns={"size": "score"}),
        "visits": yearly_visits().query("id < 300"),
        "hospital": registry(200, in_hospital=1),
    }.get(source, registry(200, 40, 0.3))
    if source == "visits":
        table = ch.follow_up(admissions, id="id", time="start", death="death", end="end")
    else:
        table = stays(admissions)
    roles, endpoint = {}, AFTER if source == "hospital" else "died"
    if source == "renamed":
        table, roles = table.rename(columns={"died": "dead"}), {"censored": "censored"}
        endpoint = "dead"
    model = ch.HMM(SCORE, 1, transitions=ch.ContinuousTime(), endpoints=endpoint)
    rate = ch.fit(model, panel(table, time="start", **roles)).model.transitions.rates[0, 1]
    time, dies = exits(admissions)
    assert_allclose(rate, dies.sum() / time.sum(), rtol=1e-6)
    assert source != "bladder" or round(float(rate), 5) == 0.00756


def test_a_blank_covariate_on_an_added_row_is_the_last_one():
    def by_arm(rate):
        rate = ch.linear("arm + score", rate, {"arm[T.placebo]": 0.5, "score": 0.2})
        return ch.Joint({"gap": ch.Censored(ch.Exponential(rate), "censored")})

    table = stays(registry(80))
    filled = table.assign(**table.groupby("id")[["arm", "score"]].ffill())
    for name, roles in [("died", {}), ("dead", {"censored": "censored"})]:
        death = ch.Endpoint(name, emission=by_arm(0.01))
        model = ch.HMM(by_arm(0.003), 1, [1], [[0.8, 0.2]], [death])
        found, expected = (
            ch.log_likelihood(model, panel(each.rename(columns={"died": name}), **roles))
            for each in (table, filled)
        )
        assert table.arm.isna().sum() == 80 and found == expected
    table.loc[(table.died == 0) & (table.day > 0), "arm"] = None
    with pytest.raises(ch.DataError, match="this covariate is missing"):
        ch.prepare(model, panel(table.rename(columns={"died": name}), **roles))


def test_the_blanks_of_a_closing_row_are_not_informative():
    model = ch.HMM(ch.Missingness(["score"], probs=[0.25]), 1, [1], [[1]])
    rows = {"score": [1, np.nan, np.nan], "died": [0] * 3, "censored": [0, 0, 1]}
    assert_allclose(ch.log_likelihood(model, ch.Panel.from_frame(rows)), np.log(0.75 * 0.25))


def test_nobody_has_a_gap_before_the_first_visit():
    model = ch.HMM(ch.Missingness(["gap", "stay"], probs=[0.25]), 1, [1], [[1]])
    rows = {"gap": [np.nan, np.nan, 3], "stay": [1, 2, 3]}
    assert_allclose(ch.log_likelihood(model, ch.Panel.from_frame(rows)), np.log(0.75**4 * 0.25))


def test_a_last_visit_may_be_the_closing_row():
    rows = {
        "id": [0, 0, 1, 1],
        "score": [1, 2, 3, 4],
        "died": [0, 0, 0, 1],
        "censored": [0, 1, 0, 0],
    }
    model = ch.HMM(ch.Joint({"score": ch.Normal(0, 1)}), 1, [1], [[0.8, 0.2]], AFTER)
    with_role, without = (ch.Panel.from_frame(rows, id="id", censored=c) for c in (None, False))
    assert with_role.censored is not None
    assert ch.log_likelihood(model, with_role) == ch.log_likelihood(model, without)


def _refusals():
    early, mixed = stays(registry(1500, 40)), stays(registry(1500, 40, 0.5))
    flags = ch.episodes(registry(80, in_hospital=1), **NAMES, death="expired")
    yearly = ch.follow_up(yearly_visits(), id="id", time="start", death="death", end="end")
    old = early[early.censored == 0].drop(columns="censored")
    renamed, timed = early.rename(columns={"died": "dead"}), {"transitions": ch.ContinuousTime()}
    logs = early.assign(log_gap=np.log(early.gap + 1))
    alive = early[~early.id.isin(early.id[early.died == 1])]
    return {
        "no endpoint": (ch.HMM(gap(), 1), early, r"a death.*endpoints=\['died'\]"),
        "no endpoint or role": (ch.HMM(PLAIN, 1), old, r"endpoints=\['died'\]"),
        "no endpoint or gap": (ch.HMM(SCORE, 1), flags, r"endpoints=\['died'\]"),
        "after_visit": (ch.HMM(gap(), 1, endpoints=AFTER), early, "leave out after_visit"),
        "plain gap": (ch.HMM(PLAIN, 1), alive, r"Censored\(Exponential\(\), 'censored'\)"),
        "plain gap at death": (
            ch.HMM(gap(), 1, endpoints=ch.Endpoint("died", emission=PLAIN)),
            early,
            r"column 'gap'.*Censored\(",
        ),
        "no gap at death": (ch.HMM(gap(), 1, endpoints="died"), early, "Endpoint.'died', emission"),
        "derived gap": (
            ch.HMM(ch.MultivariateNormal(["log_gap", "score"]), 1, endpoints="died"),
            logs,
            "column 'log_gap'.*Joint of its own",
        ),
        "deaths in hospital": (ch.HMM(gap(), 1, endpoints=TIMED), mixed, "ZeroInflated"),
        "early deaths": (
            ch.HMM(SCORE, 1, endpoints="died"),
            early,
            "only counts steps.*margin for 'gap'",
        ),
        "yearly steps": (
            ch.HMM(SCORE, 1, endpoints="died"),
            yearly,
            "only counts steps.*ContinuousTime",
        ),
        "rates without an end": (
            ch.HMM(SCORE, 1, endpoints="died", **timed),
            flags,
            "Give `death` and `end`",
        ),
        "gaps beside rates": (
            ch.HMM(gap(), 1, endpoints=TIMED, **timed),
            stays(registry(20)),
            "Take the column out",
        ),
        "gaps beside rates, without the role": (
            ch.HMM(gap(), 1, endpoints=ch.Endpoint("dead", emission=gap()), **timed),
            renamed,
            "Take the column out",
        ),
        "role lost": (ch.HMM(SCORE, 1, endpoints="dead", **timed), renamed, "censored='censored'"),
        "misspelt endpoint": (ch.HMM(SCORE, 1, endpoints=["died", "dies"]), flags, "no column"),
    }


@pytest.mark.parametrize("case", _refusals())
def test_a_biased_route_is_refused_with_the_line_to_write(case):
    model, table, message = _refusals()[case]
    with pytest.raises(ch.DataError, match=message):
        ch.fit(model, ch.prepare(model, panel(table, time="start")))


def test_viterbi_training_does_not_take_an_open_step_for_survived():
    data = panel(stays(registry(300)))
    hard, soft = (ch.fit(truth(), data, solver=solver) for solver in (ch.ViterbiEM(), ch.EM()))
    assert_allclose(hard.model.transitions.matrix, soft.model.transitions.matrix, atol=1e-4)


def test_a_hard_e_step_follows_the_best_path_up_to_an_open_step():
    model, gaps = two_states(), np.array([12.0, 25])
    data = ch.Panel.from_frame({"gap": [np.nan, *gaps], "died": [0] * 3, "censored": [0, 0, 1]})
    rates, matrix = 1 / np.array([30, 5, 40]), np.asarray(model.transitions.matrix)[:2]
    ends = matrix * np.exp(-rates * gaps[1])
    paths = np.c_[[0.6, 0.4]] * matrix[:, :2] * rates[:2] * np.exp(-rates[:2] * gaps[0])
    i, j = np.unravel_index((paths * ends.sum(1)).argmax(), (2, 2))
    found = ch.prepare(model, data).objective.e_step(model, hard=True)
    assert_allclose(found.log_likelihood, np.log(paths[i, j] * ends[j].sum()))
    assert_allclose(found.visits, np.eye(3)[[i, j]].sum(0) + ends[j] / ends[j].sum())


def test_a_cohort_cut_by_until_can_be_forecast_but_not_fitted():
    past = panel(stays(registry(80)), time="start").until(END / 2)
    assert len(ch.forecast(truth(), past, quantiles=())) == 80
    with pytest.raises(ch.DataError, match="has cut off closing rows"):
        ch.fit(truth(), past)
