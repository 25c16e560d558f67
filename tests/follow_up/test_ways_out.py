"""A table that does not settle how follow-up ended is refused, and the line in the error works."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.model.follow_up import gap_note
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.reports.moves import moves
from copulahmm_jax.reports.study import Study
from tests.follow_up.cohorts import GAP, NAMES, RISK, bladder, exits, panel, registry, stays

SCORE = ch.Joint({"score": ch.Normal()})
PLAIN = ch.Joint({"gap": ch.Exponential()})
STEPS = ch.HMM(SCORE, 1, endpoints="died")
RATES = ch.HMM(SCORE, 1, transitions=ch.ContinuousTime(), endpoints="died")
HOSPITAL = registry(300, in_hospital=1)


def line(model, data, pattern):
    """The code that the refusal gives."""
    with pytest.raises(ch.DataError, match=pattern) as refusal:
        ch.fit(model, data)
    return re.search(pattern, str(refusal.value))[0]


def value(code, **names):
    return eval(code, vars(ch) | names)


def risks(model, data):
    return np.asarray(ch.fit(model, data).model.transitions.matrix)[0, 1:]


def mean_gap(model, data):
    return 1 / ch.fit(model, data).model.emission.margins["gap"].rate[0]


def assert_deaths_over_person_time(model, data, admissions):
    time, dies = exits(admissions)
    rate = ch.fit(model, data).model.transitions.rates[0, 1]
    assert_allclose(rate, dies.sum() / time.sum(), rtol=1e-6)


def followed(admissions, **options):
    return ch.follow_up(admissions, id="id", time="start", **options)


@pytest.mark.parametrize("time", ["start", None])
@pytest.mark.parametrize("source", ["bladder", "few", "alike"])
def test_open_steps_of_no_scored_length_are_refused_whatever_the_values(source, time):
    admissions = {
        "bladder": bladder().rename(columns={"size": "score"}),
        "few": registry(20, 1000, 0.1),
        "alike": registry(300),
    }[source]
    for table in (stays(admissions), followed(admissions, death="death", end="end")):
        assert line(STEPS, panel(table, time=time), "only counts steps")


def test_deaths_that_come_as_visits_do_can_be_declared():
    table = stays(registry())
    kept = value(line(STEPS, panel(table), r"table\[table.*\]"), table=table)
    assert_allclose(risks(STEPS, panel(kept)), RISK, atol=0.02)


def test_visits_on_a_schedule_give_the_risk_of_a_whole_step():
    rng, size = np.random.default_rng(0), 4000
    entry = rng.uniform(0, 2, size)
    visits = pd.DataFrame({"id": np.arange(size).repeat(4), "visit": np.tile(range(4), size)})
    visits = visits.assign(entry=entry[visits.id], start=entry[visits.id] + visits.visit, end=3.5)
    death = (entry + rng.exponential(-1 / np.log1p(-RISK), size))[visits.id]
    visits["death"] = np.where(death < 3.5, death, np.nan)
    visits = visits[visits.start < np.minimum(death, 3.5)]
    visits = visits.assign(score=rng.normal(size=len(visits)))
    data = panel(followed(visits, death="death", end="end"), time="start")

    law = value(line(STEPS, data, r"ContinuousTime\(\)"))
    rate = ch.fit(ch.HMM(SCORE, 1, transitions=law, endpoints="died"), data).model.transitions.rates
    assert_allclose(-np.expm1(-rate[0, 1]), RISK, atol=0.012)

    assert line(STEPS, data, "last planned visit, and blank later deaths")
    last = visits.entry + (visits.end - visits.entry) // 1
    visits = visits.assign(end=last, death=visits.death.where(visits.death <= last))
    data = panel(followed(visits, death="death", end="end"), time="start")
    assert_allclose(risks(STEPS, data), RISK, atol=0.012)


@pytest.mark.parametrize(
    ("name", "clock", "after_stay"),
    [("Gap", None, True), ("interval", None, False), ("weeks", "weeks", True)],
)
def test_the_time_between_visits_must_go_on_under_any_name(name, clock, after_stay):
    visits = ch.episodes(HOSPITAL, **NAMES)
    if not after_stay:
        visits["gap"] = visits.groupby("id").start.diff()
    renamed = visits.assign(gap=visits.gap / (7 if clock else 1)).rename(columns={"gap": name})
    table = followed(renamed, death="expired", end="end")
    model = ch.HMM(ch.Joint({name: ch.Exponential()}), 1, endpoints="died", clock=clock)
    assert line(model, panel(table, time="start"), f"column '{name}'.*Rename it to 'gap'")

    table = followed(visits, death="expired", end="end")
    found = mean_gap(ch.HMM(PLAIN, 1, endpoints="died"), panel(table, time="start"))
    assert_allclose(found, table.gap.sum() / visits.gap.count(), rtol=1e-5)


def test_a_gap_that_is_blank_on_a_later_closing_row_is_not_taken_for_none():
    table = stays(HOSPITAL)
    table.loc[table.censored == 1, "gap"] = None
    assert line(ch.HMM(PLAIN, 1, endpoints="died"), panel(table), "Fill in the time since")


@pytest.mark.parametrize("end", [None, "end"])
@pytest.mark.parametrize("time", [None, "number"])
def test_without_times_a_death_that_ends_a_visit_is_declared(time, end):
    table = followed(HOSPITAL, death="expired", end=end)
    data = panel(table.assign(number=table.groupby("id").cumcount()), time=time)
    endpoint = value(line(STEPS, data, r"Endpoint\(.*?\)"))
    found = risks(ch.HMM(SCORE, 1, endpoints=endpoint), data)
    assert_allclose(found, HOSPITAL.expired.mean(), rtol=1e-4)


@pytest.mark.parametrize("names", [["dead"], ["heart", "other"]])
def test_deaths_end_a_visit_under_any_name(names):
    table = ch.episodes(HOSPITAL, **NAMES, death="expired")
    died = table.pop("died")
    table = table.assign(**{c: died * (table.id % len(names) == k) for k, c in enumerate(names)})
    model = ch.HMM(SCORE, 1, endpoints=names)
    roles = value(f"dict({line(model, panel(table), r'censored=.censored.')})")
    data = panel(table, **roles)
    assert_allclose(risks(model, data), table[names].sum() / len(HOSPITAL), rtol=1e-4)

    # Survivors by themselves still have survived their last visit.
    fitted, alive = ch.fit(model, data).model, table.id[table.censored == 1]
    each = ch.log_likelihood(fitted, data, per="subject")[alive.to_numpy()]
    assert_allclose(ch.log_likelihood(fitted, data.subset(alive), per="subject"), each)


def test_each_endpoint_has_its_own_timing():
    table = stays(registry(1500, GAP, 0.3))
    is_later = (table.died == 1) & (table.gap > 0)
    table = table.assign(moved=is_later * 1, died=table.died.mask(is_later, 0))
    ends = ["died", "moved"]
    assert "leave out" not in line(ch.HMM(SCORE, 1, endpoints=ends), panel(table), "in 'moved'.*")
    found = risks(ch.HMM(PLAIN, 1, endpoints=ends), panel(table))
    assert_allclose(found[0], table.died.sum() / table.stay.count(), rtol=1e-4)
    assert_allclose(found[1], 0.7 * RISK, atol=0.018)


@pytest.mark.parametrize("marks", [False, True])
def test_rates_need_more_than_the_flags_of_a_table_of_stays(marks):
    table = ch.episodes(HOSPITAL, **NAMES).rename(columns={"expired": "died"})
    if marks:
        table["censored"] = ~table.id.duplicated(keep="last") & (table.died == 0)
    flag = ch.Endpoint("died", after_visit=True)
    model = ch.HMM(SCORE, 1, transitions=ch.ContinuousTime(), endpoints=flag)
    assert line(model, panel(table), "Give `death` and `end`")
    table = ch.episodes(HOSPITAL, **NAMES, death="expired", end="end")
    assert_deaths_over_person_time(model, panel(table), HOSPITAL)


def last_visits_marked():
    table = ch.episodes(registry(300), **NAMES)
    return table.assign(died=0, censored=~table.id.duplicated(keep="last") * 1)


@pytest.mark.parametrize("others", [[], ["stay"]])
def test_the_gap_before_a_last_visit_is_finished(others):
    table = last_visits_marked()
    emission = ch.Joint({name: ch.Exponential() for name in ["gap", *others]})
    model = ch.HMM(emission, 1, clock=["gap", *others])
    assert_allclose(mean_gap(model, panel(table)), table.gap.mean(), rtol=1e-5)


def test_the_model_may_say_that_a_last_visit_has_an_open_gap():
    table = last_visits_marked()
    model = ch.HMM(ch.Joint({"gap": ch.Censored(ch.Exponential(), "censored")}), 1)
    expected = table.gap.sum() / table.gap[table.censored == 0].count()
    assert_allclose(mean_gap(model, panel(table)), expected, rtol=1e-5)


def test_open_gaps_beside_last_visits_need_a_flag_of_their_own():
    table = last_visits_marked()
    table["open"] = (table.censored == 1) & (table.id % 2 == 0) & table.gap.notna()
    table.loc[table.open, "stay"] = None
    margin = value(line(ch.HMM(PLAIN, 1), panel(table), r"Censored\(.*'\)"))
    found = mean_gap(ch.HMM(ch.Joint({"gap": margin}), 1), panel(table))
    assert_allclose(found, table.gap.sum() / table.gap[~table.open].count(), rtol=1e-5)


def test_closing_rows_that_lost_their_column_get_it_back():
    table = stays(registry(300)).drop(columns="censored")
    assert line(STEPS, panel(table), "keep the column 'censored'")
    alive = table[~table.id.isin(table.id[table.died == 1])]
    assert line(ch.HMM(PLAIN, 1), panel(alive), "keep the column 'censored'")
    exec(line(RATES, panel(table), r"table\[.*isna\(\)"), {"table": table})
    assert_deaths_over_person_time(RATES, panel(table), registry(300))


@pytest.mark.parametrize("endpoints", [[], ["died"]])
def test_a_baseline_that_was_merged_onto_closing_rows_is_blanked(endpoints):
    table = stays(registry(300))
    expected = mean_gap(ch.HMM(PLAIN, 1, endpoints="died"), panel(table))
    table["age"] = 50.0 + table.id % 37
    emission = ch.Joint({"gap": ch.Exponential(), "age": ch.Normal()})
    code = line(ch.HMM(emission, 1, endpoints=endpoints), panel(table), r"table\.loc.*None")
    exec(code, {"table": table})
    found = mean_gap(ch.HMM(emission, 1, endpoints="died"), panel(table))
    assert_allclose(found, expected, rtol=1e-4)


def test_an_endpoint_gets_a_margin_for_a_gap_of_another_name():
    table = stays(registry(300))
    expected = risks(ch.HMM(PLAIN, 1, endpoints="died"), panel(table))
    data = panel(table.rename(columns={"gap": "wait"}))
    plain = ch.HMM(ch.Joint({"wait": ch.Exponential()}), 1, endpoints="died")
    emission = ch.Joint({"wait": value(line(plain, data, r"Censored\(.*'\)"))})
    renamed = panel(data.to_frame().rename(columns={"died": "dead"}), censored="censored")
    flag = ch.Endpoint("dead", after_visit=True)
    assert line(ch.HMM(emission, 1, endpoints=flag), renamed, "leave out after_visit=True")
    endpoint = value(line(ch.HMM(emission, 1, endpoints="died"), data, r"Endpoint\(.*\)"))
    assert_allclose(risks(ch.HMM(emission, 1, endpoints=endpoint), data), expected, rtol=1e-3)


@pytest.mark.parametrize("end", [None, "end"])
@pytest.mark.parametrize("maker", ["episodes", "follow_up"])
def test_until_keeps_the_outcome_of_each_visit_that_was_over(maker, end):
    visits = HOSPITAL.assign(start=HOSPITAL.start // 1, stop=HOSPITAL.stop // 1)
    visits = visits[~(visits.start <= visits.groupby("id").stop.shift())]
    if maker == "episodes":
        table = ch.episodes(visits, **NAMES, death="expired", end=end)
    else:
        table, visits = followed(visits, death="expired", end=end), visits.assign(stop=visits.start)
    limit = visits.stop[visits.expired == 1].quantile(0.6, "nearest")
    past = panel(table, time="start").until(limit)
    endpoint = value(line(STEPS, past, r"Endpoint\(.*?\)"))
    expected = visits.expired[(visits.stop <= limit) & (visits.start < limit)].mean()
    assert_allclose(risks(ch.HMM(SCORE, 1, endpoints=endpoint), past), expected, rtol=1e-4)
    if end is None:
        first = visits[(visits.stop <= limit) & (visits.start < limit) & ~visits.id.duplicated()]
        model = ch.HMM(ch.Joint({"score": ch.Normal(0, 1)}), 1, [1], [[0.8, 0.2]], endpoint)
        shares = ch.prevalence(model, past, times=[1]).query("state == 'died'")
        assert_allclose(shares.observed, first.expired.mean())
    elif maker == "episodes":
        assert line(ch.HMM(PLAIN, 1, endpoints=endpoint), past, "has cut off closing rows")


@pytest.mark.parametrize("options", [{}, {"death": "expired"}, {"death": "expired", "end": "end"}])
def test_a_report_says_when_gaps_are_only_the_recorded_ones(options):
    data = panel(ch.episodes(HOSPITAL, **NAMES, **options))
    ends = ["died"] * ("death" in options)
    fit = ch.fit(ch.HMM(PLAIN, 1, endpoints=ends), data)
    said = str(next(moves(Study(fit, Fitted.of(fit, None), {}, None), []), ""))
    assert ("only the readmissions that were recorded" in said) == ("end" not in options)
    assert not fit.warnings and gap_note(ch.HMM(SCORE, 1, endpoints=ends), data) is None
