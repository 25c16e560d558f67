"""`validate`, prevalence by group and a forecast's intervals, on cohorts drawn with NumPy."""

import dataclasses
import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import copulahmm_jax as ch
from copulahmm_jax.analysis import clock
from copulahmm_jax.analysis.scores import Sample
from copulahmm_jax.engine.coordinates import Coordinates
from tests.analysis.test_scores import by_definition

RATES = np.array([[0, 0.3, 0.02, 0.05], [0.1, 0, 0.4, 0.1], [0] * 4, [0] * 4])
ENDS, LOC, EFFECT = ["died", "$left_$"], np.array([0.0, 2.0]), 0.5
SCORES = ["auc", "brier", "observed"]
pytestmark = pytest.mark.slow


def generator(x):
    rates = RATES * np.exp(EFFECT * x)
    return rates - np.diag(rates.sum(1))


@functools.cache
def model():
    chain = ch.ContinuousTime(ch.linear("x", RATES, {"x": EFFECT * (RATES > 0)}))
    return ch.HMM(ch.Joint({"y": ch.Normal(LOC, 1)}), 2, [0.7, 0.3], chain, ENDS)


@functools.cache
def table():
    """Subjects enter before time 1.5 and are followed for up to 7. `x` changes at each visit."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(120):
        time, state = rng.uniform(0, 1.5), int(rng.random() < 0.3)
        end = time + rng.uniform(1, 7)
        while time < end and state < 2:
            x, y = rng.normal(), rng.normal(LOC[state]) if rng.random() < 0.9 else np.nan
            rows.append([subject, time, x, y, 0, 0, 0])
            visit, rates = min(time + rng.uniform(0.5, 1.5), end), RATES * np.exp(EFFECT * x)
            while state < 2 and (time := time + rng.exponential(1 / rates[state].sum())) < visit:
                state = rng.choice(4, p=rates[state] / rates[state].sum())
            time = min(time, visit)
        rows.append([subject, time, np.nan, np.nan, state == 2, state == 3, state < 2])
    frame = pd.DataFrame(rows, columns=["id", "time", "x", "y", *ENDS, "censored"], dtype=float)
    frame["id"] = frame.id.astype(int)
    arm = np.where(frame.id % 2, "$b_$", "a")
    return frame.assign(w=0.5 + frame.id % 3, arm=arm).sample(frac=1, random_state=0)


def panel(frame=None, **roles):
    return ch.Panel.from_frame(table() if frame is None else frame, id="id", time="time", **roles)


@functools.cache
def result():
    return ch.validate(model(), panel(weight="w"), [2, 1], [1, 3], groups=3)


@functools.cache
def fit():
    """One hidden state and no covariate, on one arm. Its rates are events over time at risk."""
    chain = ch.ContinuousTime(RATES[1:, 1:])
    simple = ch.HMM(ch.Joint({"y": ch.Normal(0, 1)}), 1, [1], chain, ENDS)
    return ch.fit(simple, panel(table().query("arm == 'a'")))


def events_and_rates(arm):
    own = table().query("arm == @arm")
    events = own[ENDS].sum().to_numpy()
    return events, events / own.groupby("id").time.agg(np.ptp).sum()


def constant_risks(rates, horizon):
    return rates / rates.sum() * -np.expm1(-horizon * rates.sum())


def by_hand(landmark, horizon):
    """Each subject at risk, with risks from a forward pass over its rows up to the landmark."""
    rows = []
    for subject, own in table().sort_values("time").groupby("id"):
        past, last = own[own.time <= landmark], own.iloc[-1]
        if past.empty or last.time <= landmark:
            continue
        alive = np.array([0.7, 0.3])
        for row, gap in zip(past.itertuples(), np.diff([*past.time, landmark]), strict=True):
            alive = alive * np.nan_to_num(stats.norm.pdf(row.y, LOC), nan=1)
            alive = alive @ linalg.expm(gap * generator(row.x))[:2, :2]
        risks = alive @ linalg.expm(horizon * generator(past.x.iloc[-1]))[:2, 2:] / alive.sum()
        outcome = int(last[ENDS[0]] + 2 * last[ENDS[1]]) - 1
        rows.append([subject, last.time - landmark, outcome, last.w, *risks])
    return pd.DataFrame(rows, columns=["id", "time", "outcome", "w", *ENDS])


def test_two_endpoints_equal_an_independent_calculation():
    assert len(result().table) == 8
    for (landmark, horizon), rows in result().table.groupby(["landmark", "horizon"]):
        own, chosen = by_hand(landmark, horizon), f"landmark == {landmark} & horizon == {horizon}"
        times, outcome, weight = own[["time", "outcome", "w"]].to_numpy().T
        listed = result().risks.query(chosen)
        assert [*listed.id] == [*own.id] and [*listed.outcome.cat.codes] == [*outcome]
        assert_allclose(listed.iloc[:, 3:6], own[[*ENDS, "time"]], rtol=1e-10)
        for e, row in enumerate(rows.itertuples()):
            risks = own[row.endpoint].to_numpy()
            expected = by_definition(times, outcome, risks, weight, horizon, e)
            assert_allclose([row.auc, row.brier, row.observed], expected, rtol=1e-10)
            assert_allclose(row.expected, np.average(risks, weights=weight))
            assert row.at_risk == weight.sum()
            assert row.events == weight[(outcome == e) & (times <= horizon)].sum()
            groups = result().calibration.query(chosen).query("endpoint == @row.endpoint")
            order = risks.argsort()
            lowest = order[weight[order].cumsum() <= groups.at_risk.iloc[0]]
            assert_allclose(groups.at_risk, weight.sum() / 3, atol=2.5)
            assert_allclose(groups.expected @ groups.at_risk, risks @ weight)
            with np.errstate(invalid="ignore"):
                in_group = (array[lowest] for array in (times, outcome, risks, weight))
                assert_allclose(groups.observed.iloc[0], by_definition(*in_group, horizon, e)[2])
    for name in [*SCORES, "expected"]:
        limits = result().table[[f"{name}_lower", name, f"{name}_upper"]]
        assert (np.diff(limits) > 0).all()


def test_the_scores_equal_scikit_survivals():
    metrics = pytest.importorskip("sksurv.metrics")
    frame = table().assign(censored=table().censored + table()[ENDS[1]])
    chain = ch.ContinuousTime(RATES[:3, :3])
    found = ch.validate(ch.HMM(model().emission, 2, [0.7, 0.3], chain, "died"), panel(frame), 2, 3)
    rows = found.risks
    outcomes = np.rec.fromarrays([rows.outcome.notna(), rows.time], names="event,time")
    auc = metrics.cumulative_dynamic_auc(outcomes, outcomes, rows.risk_died, 3)[0]
    brier = metrics.brier_score(outcomes, outcomes, 1 - rows.risk_died.to_numpy(), 3)[1]
    assert_allclose(found.table[["auc", "brier"]].T, [auc, brier], rtol=1e-12)


def test_later_rows_never_change_a_risk():
    frame = table()
    is_later, is_visit = frame.time > 2, frame.x.notna()
    changed = frame.assign(
        y=frame.y + 9 * is_later, x=frame.x.mask(is_later, 5), time=frame.time + is_later
    )
    changed.loc[is_later & ~is_visit, [*ENDS, "censored"]] = 1, 0, 0
    with pytest.warns(UserWarning, match=r"Nobody reaches '\$left_\$' within 3 of the landmark 2"):
        found = ch.validate(model(), panel(changed, weight="w"), 2, 3)
    expected = result().risks.query("landmark == 2 & horizon == 3")
    assert_allclose(found.risks.risk_died, expected.risk_died, rtol=1e-13)
    assert found.table.auc.isna().tolist() == [False, True]


ILLNESS = np.array([[-0.35, 0.3, 0.05], [0, -0.6, 0.6], [0, 0, 0]])


def illness():
    return ch.HMM(None, 2, [1, 0], ch.ContinuousTime(ILLNESS), "died")


def relapses(exact=True, **columns):
    rows = {"id": [0, 0, 0, 1, 1, 1, 2, 2], "time": [0, 3, 4, 0, 1, 2.5, 0, 9]}
    rows |= {"state": [0, 1, None, 0, 1, None, 0, 0], "died": [0, 0, 1, 0, 0, 1, 0, 0]}
    return ch.Panel.from_frame(rows | columns, id="id", time="time", state="state", exact=exact)


def test_an_exact_stay_lasts_until_the_landmark():
    risks = ch.validate(illness(), relapses(), 2, 1).risks.risk_died
    assert_allclose(risks, linalg.expm(ILLNESS)[[0, 1, 0], 2], rtol=1e-10)


def test_whether_a_later_row_is_exact_does_not_change_a_risk():
    events = relapses("is_relapse", is_relapse=[0, 1, 0, 0, 1, 0, 0, 0])
    alive = linalg.expm(2 * ILLNESS)[0, :2]
    expected = alive @ linalg.expm(ILLNESS)[:2, 2] / alive.sum()
    risks = ch.validate(illness(), events, 2, 1).risks.risk_died
    assert_allclose(risks[[0, 2]], expected, rtol=1e-10)


def test_follow_up_that_was_cut_is_refused():
    for fitted, cut in ((illness(), relapses().until(5)), (model(), panel().until(5))):
        with pytest.raises(ch.DataError, match=r"until\(\) has cut off"):
            ch.validate(fitted, cut, 2, 1)
    with pytest.raises(ch.DataError, match=r"until\(\) has cut off"):
        ch.prevalence(illness(), relapses().until(5))
    assert ch.validate(illness(), relapses().until(9), 2, 1).table.at_risk[0] == 3


def test_an_endpoint_that_an_exact_row_names_is_dated():
    named = relapses(state=[0, 1, 2, 0, 1, 2, 0, 0], died=[None] * 8)
    found, flagged = (ch.validate(illness(), data, 2, 1).table for data in (named, relapses()))
    pd.testing.assert_frame_equal(found, flagged)


def test_follow_up_ends_with_the_first_row_in_an_endpoint():
    events = relapses(False, state=[0, 1, 1, 0, 2, 2, 0, 0], died=[None] * 8)
    assert_allclose(ch.prevalence(illness(), events, times=[2]).observed[2], 1 / 3)
    assert ch.validate(illness(), events, 0, 1).risks.time.tolist() == [4, 1, 9]


def test_landmarks_as_dates_and_from_each_first_row():
    frame, day = table(), pd.Timedelta(days=1)
    dated = frame.assign(time=pd.Timestamp("2020-01-01") + frame.time * day)
    found = ch.validate(
        model(), panel(dated, weight="w"), ["2020-01-02", "2020-01-03"], [day, 3 * day]
    )
    assert_allclose(found.table[SCORES], result().table[SCORES], rtol=1e-8)
    assert found.table.landmark[0] == pd.Timestamp("2020-01-02")
    assert found.plot().axes[0].get_xticklabels()[0].get_text() == "2020-01-02"
    with pytest.raises(ch.DataError, match=r"landmark 1.0.*from 2020-01-01.*from_first_row=True"):
        ch.validate(model(), panel(dated), 1, 1)

    aligned = frame.assign(time=frame.time - frame.groupby("id").time.transform("min"))
    found = ch.validate(model(), panel(dated), [0 * day, day], 2, from_first_row=True)
    expected = ch.validate(model(), panel(aligned), [0, 1], 2)
    assert found.table.at_risk[0] == 120
    assert_allclose(found.table[SCORES], expected.table[SCORES], rtol=1e-8)


def test_a_subject_comes_under_risk_after_its_given_rows():
    frame = table().assign(given=(table().time < 2.5) & table().x.notna() & (table().id < 30))
    is_late = frame.id.isin(frame.id[frame.given & (frame.time > 2)])
    found, own = ch.validate(model(), panel(frame, given="given"), 2, 3), by_hand(2, 3)
    assert is_late.any()
    assert_allclose(found.risks.risk_died, own.died[own.id.isin(frame.id[~is_late])])


def test_each_fold_is_forecast_by_a_fit_to_the_others():
    arms = table().groupby("id").arm.first()
    found = ch.validate(fit(), panel(), 2, 3, folds=arms).risks
    for arm, other in (("a", "$b_$"), ("$b_$", "a")):
        held_out = found[found.id.map(arms) == arm].filter(like="risk_")
        expected = constant_risks(events_and_rates(other)[1], 3)
        assert_allclose(held_out, np.tile(expected, (len(held_out), 1)), rtol=1e-3)


def test_bad_input_is_named():
    steps = ch.HMM(model().emission, 2, [0.5, 0.5], [[0.8, 0.1, 0.1]] * 2, "died")
    immortal = ch.HMM(model().emission, 2, [0.5, 0.5], ch.ContinuousTime(RATES[:2, :2]))
    frame = table()
    undated = frame.assign(died=frame.died.mask(frame.died == 1), state=2 / frame.died)
    undated = panel(undated.replace(np.inf, np.nan), state="state")
    for message, changes in {
        "Nobody is at risk at the landmark 50": {"landmarks": [1, 50]},
        "Nobody is at risk at the landmark -1": {"landmarks": -1},
        "followed for the horizon 20 from the landmark 1.0. Give a horizon of": {"horizons": 20},
        "more than 0": {"horizons": [0, 1]},
        "horizons must be": {"horizons": -1},
        "`landmarks` is empty": {"landmarks": []},
        "not a time": {"landmarks": np.nan},
        "not dates": {"landmarks": "2020-01-01"},
        "Transitions alone counts steps": {"fit": steps},
        "needs an endpoint": {"fit": immortal},
        "'died'": {"data": panel(frame.drop(columns="died"))},
        "Expected a Panel": {"data": frame},
        "unknown time since the row before": {"data": undated},
        "groups must be": {"groups": 0},
        "level must": {"level": 95},
        "folds must be": {"folds": 1},
        "no option 'fold'": {"fold": 5},
    }.items():
        arguments = {"fit": model(), "data": panel(), "landmarks": 1, "horizons": 1} | changes
        with pytest.raises((ch.DataError, ch.ModelError), match=message):
            ch.validate(**arguments)


def test_the_plot_draws_the_tables():
    figure = result().plot(labels={"died": "Death"})
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes] == ["Death"] * 3 + [ENDS[1]] * 3
    chosen = "endpoint != 'died' & horizon == 3"
    rows, groups = result().table.query(chosen), result().calibration.query(chosen)
    auc, brier, calibration = (ax.containers[1].lines for ax in figure.axes[3:])
    assert_allclose(auc[0].get_xydata()[:, 1], rows.auc)
    assert_allclose(np.array(brier[2][0].get_segments())[..., 1], rows.filter(like="brier_"))
    assert_allclose(calibration[0].get_xydata(), groups[["expected", "observed"]])


def test_prevalence_by_arm_is_that_of_each_arm():
    frame = table().assign(arm=table().arm.where(table().x.notna()))
    found = ch.prevalence(fit(), panel(frame), times=[1, 3], by="arm", method="delta")
    assert [*found][:3] == ["arm", "time", "state"] and [*found.arm.unique()] == ["$b_$", "a"]
    own = panel(table().query("arm == 'a'"))
    expected = ch.prevalence(fit(), own, times=[1, 3], method="delta")
    pd.testing.assert_frame_equal(found.iloc[6:, 1:].reset_index(drop=True), expected)

    for plot in (ch.plot.prevalence, ch.plot.survival):
        figure = plot(fit(), panel(), by="arm", until=3, level=None, labels={"arm": "Arm"})
        assert [t.get_text() for t in figure.legends[0].get_texts()][2:] == [
            "Arm = $b_$",
            "Arm = a",
        ]
        ends = [line.get_ydata()[-1] for line in figure.axes[-1].lines]
        assert_allclose(ends, found[["expected", "observed"]].iloc[[5, 11]].to_numpy().ravel())
    figure.canvas.draw()
    frame = frame.assign(arm=frame.arm.where(frame.id != 7), state=0)
    faults = {"x": "later row", "arm": "(?s)7.*in no group", "id": "120 groups", "state": "clashes"}
    for by, message in faults.items():
        with pytest.raises(ch.DataError, match=message):
            ch.prevalence(model(), panel(frame), by=by)


def test_a_forecasts_intervals_are_those_of_the_risk():
    past = panel().until(2)
    found = ch.forecast(fit(), past, times=[1, 3], since=2, level=0.9, method="delta")
    plain = ch.forecast(fit(), past, times=[1, 3], since=2)
    pd.testing.assert_frame_equal(found[plain.columns], plain)
    assert (found.query("risk_died == 1").filter(like="risk_died_") == 1).all(axis=None)
    # The log rates are independent, each with a variance of 1 over its events.
    events, rates = events_and_rates("a")
    logits = [special.logit(constant_risks(rates * np.exp(s), 3)) for s in 1e-6 * np.eye(3, 2)]
    errors = np.sqrt((1 / events) @ ((np.array(logits[:2]) - logits[2]) / 1e-6) ** 2)
    expected = special.expit(logits[2] + np.outer(stats.norm.ppf([0.05, 0.95]), errors))
    limits = found.query("horizon == 3 & state_0 > 0").filter(regex="_lower|_upper")
    assert_allclose(limits.iloc[0], expected.T.ravel(), rtol=1e-3)
    with pytest.raises(ch.ModelError, match="level needs a Fit"):
        ch.forecast(model(), past, times=1, level=0.9)
    with pytest.raises(ch.ModelError, match="does not model when visits happen"):
        ch.forecast(model(), past, times=1, visits=True)


# A chain in steps: each row has a gap and a stay, and a death has a gap of its own.
MATRIX = np.array([[0.7, 0.25, 0.05], [0.2, 0.5, 0.3]])
GAPS, STAYS, SHAPE = np.array([100.0, 30.0, 40.0]), np.array([4.0, 15.0, 0.0]), 2.0


@functools.cache
def clocked():
    margins = {"gap": ch.Weibull(SHAPE, GAPS[:2]), "stay": ch.Exponential(1 / STAYS[:2])}
    death = ch.Endpoint("died", emission=ch.Joint({"gap": ch.Weibull(SHAPE, GAPS[2])}))
    return ch.HMM(ch.Joint(margins), 2, [0.5, 0.5], MATRIX, [death], clock=["gap", "stay"])


def walk(probs, waited, horizon, n=400_000):
    """The risk and the mean number of visits within `horizon`, once a step has lasted `waited`."""
    rng, visits, is_dead = np.random.default_rng(0), np.zeros(n), np.zeros(n, bool)
    states, times, going, is_kept = rng.choice(2, n, p=probs), np.zeros(n), np.arange(n), None
    while going.size:
        states = (rng.random((len(going), 1)) > MATRIX.cumsum(1)[states]).sum(1)
        times[going] += GAPS[states] * rng.weibull(SHAPE, len(going)) + rng.exponential(
            STAYS[states]
        )
        is_kept = times > waited if is_kept is None else is_kept
        is_in_time = times[going] <= waited + horizon
        is_dead[going], goes_on = is_in_time & (states == 2), is_in_time & (states < 2)
        visits[going] += goes_on
        going, states = going[goes_on], states[goes_on]
    return is_dead[is_kept].mean(), visits[is_kept].mean()


def after_first(stay):
    likelihood = stats.expon.pdf(stay, scale=STAYS[:2])
    return likelihood / likelihood.sum()


def test_a_clock_counts_from_the_landmark_given_that_no_step_has_ended():
    # At day 50, 0 is at home, 1 in a stay that began on day 45, 2 just home, and 3 in a first stay.
    admissions = pd.DataFrame(
        [[0, 0, 20, 90], [1, 0, 2, None], [1, 45, 70, None], [2, 0, 49, 400], [3, 0, 60, None]],
        columns=["id", "start", "stop", "death"],
    )
    stays = ch.episodes(admissions, id="id", start="start", stop="stop", death="death", end=500)
    expected = [walk(after_first(stay), 50 - stay, 80)[0] for stay in (20, 2, 49)]
    for time in ("day", None):
        found = ch.validate(clocked(), ch.Panel.from_frame(stays, id="id", time=time), 50, 80).risks
        assert [*found.time] == [40, 450, 350]
        assert_allclose(found.risk_died, expected, atol=0.005)
    stays.loc[3, "stay"] = np.nan
    with pytest.raises(ch.DataError, match=r"(?s)stay.*time of the row unknown"):
        ch.validate(clocked(), ch.Panel.from_frame(stays, id="id"), 50, 80)


@pytest.mark.parametrize("by_subject", [False, True])
def test_expected_visits_by_a_time_and_by_steps(by_subject, monkeypatch):
    if by_subject:
        monkeypatch.setattr(clock, "_by_kind", clock._by_subject)
    rows = {"id": [0, 1, 1], "gap": [np.nan, np.nan, 5], "stay": [6, 3, np.nan], "died": [0, 0, 1]}
    past, options = ch.Panel.from_frame(rows, id="id"), {"visits": True, "quantiles": ()}
    found = ch.forecast(clocked(), past, times=[0, 40, 365], **options).expected_visits
    expected = [walk(after_first(6), 0, horizon)[1] for horizon in (40, 365)]
    assert_allclose(found, [0, *expected, 0, 0, 0], rtol=0.015, atol=1e-12)
    found = ch.forecast(clocked(), past, steps=[7, 0, 1, 3], **options).expected_visits
    alive = [(after_first(6) @ np.linalg.matrix_power(MATRIX[:, :2], k)).sum() for k in range(1, 8)]
    assert_allclose(found, [sum(alive[:k]) for k in (7, 0, 1, 3, 0, 0, 0, 0)], atol=1e-12)


def test_draws_of_the_parameters_give_percentiles_and_a_mean_risk():
    space = Coordinates(clocked())
    free = space.centre + np.array([[-0.1], [0], [0.1]])
    models = [space.at(point) for point in free]
    rows = {"id": [0, 0, 1, 1], "gap": [np.nan, 60, np.nan, 300], "stay": [6, np.nan, 3, 4]}
    data = ch.Panel.from_frame(rows | {"died": [0, 1, 0, 0]}, id="id")
    each = [ch.forecast(draw, data, times=90, quantiles=()).risk_died[1] for draw in models]
    refitted = dataclasses.replace(fit(), model=clocked())
    vars(refitted)["default_bootstrap"] = ch.Bootstrap(refitted, "subject", models, {})
    posterior = ch.Posterior(fit=refitted, free=free[None], sample_stats={}, priors={}, warnings=[])
    for source in (refitted, posterior):
        found = ch.forecast(source, data, times=90, quantiles=(), level=0.5)
        assert_allclose(found.filter(like="died_").iloc[1], np.quantile(each, [0.25, 0.75]))
    each = [ch.validate(draw, data, 10, 90).risks.risk_died for draw in models]
    assert_allclose(ch.validate(posterior, data, 10, 90).risks.risk_died, np.mean(each, 0))
    with pytest.raises(ch.ModelError, match='Use method="bootstrap"'):
        ch.forecast(refitted, data, times=90, level=0.5, method="delta")
    with pytest.raises(ch.ModelError, match="cannot be cross-validated"):
        ch.validate(posterior, data, 10, 90, folds=2)


def test_other_risks_are_scored_on_the_same_subjects_with_a_paired_interval():
    data = ch.Panel.from_frame(table(), id="id", time="time")
    result = ch.validate(model(), data, [1.5, 2], [1, 2])
    noise = np.random.default_rng(0).random(len(result.risks))
    other = result.risks.assign(risk_died=(result.risks.risk_died + noise / 3) / 2)
    found = result.against(other)
    assert_allclose(found.own, result.table[["auc", "brier"]].to_numpy().ravel())
    assert_allclose(found.query("endpoint != 'died'")[["difference", "lower", "upper"]], 0)

    rows = (result.risks.landmark == 2) & (result.risks.horizon == 2)
    times, outcome = result.risks.time[rows].to_numpy(), result.risks.outcome[rows]

    def gaps(weight):
        sample = Sample(times, outcome.notna().to_numpy(), 2, weight, np.ones(len(times), int))
        is_case = sample.has_event & (outcome == "died").to_numpy()
        pair = (table.risk_died[rows].to_numpy() for table in (result.risks, other))
        return np.subtract(
            *([sample.auc(r, is_case)[0], sample.mean((is_case - r) ** 2)[0]] for r in pair)
        )

    # The infinitesimal jackknife, by differences in each subject's weight.
    slopes = [(gaps(1 + step) - gaps(1 - step)) / 2e-5 for step in 1e-5 * np.eye(len(times))]
    own = found.query("landmark == 2 and horizon == 2 and endpoint == 'died'")
    assert_allclose(own.difference, gaps(np.ones(len(times))))
    assert_allclose(own.upper - own.difference, 1.959964 * np.linalg.norm(slopes, axis=0), 1e-5)
    for wrong, message in (
        (other[::-1], "in their order"),
        (other.assign(risk_died=np.nan), "0 to 1"),
    ):
        with pytest.raises(ch.DataError, match=message):
            result.against(wrong)
