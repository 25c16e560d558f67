"""Continuous time never guesses the gaps."""

import numpy as np
import pytest

import copulahmm_jax as ch

MODEL = ch.HMM(ch.Joint({"y": ch.Normal([0, 1], 1)}), 2, [1, 0], ch.ContinuousTime(0.5))
TABLE = {"id": [0, 0, 1], "years": [0, 2.5, 0], "y": [0.1, 0.9, 0.4]}


@pytest.mark.parametrize("function", [ch.prepare, ch.log_likelihood, ch.fit, ch.simulate])
def test_a_panel_without_times_is_refused(function):
    with pytest.raises(ch.DataError, match=r"ContinuousTime needs the time.*time="):
        function(MODEL, ch.Panel.from_frame(TABLE, id="id"))


def test_first_visits_alone_need_no_times():
    assert (
        len(ch.prepare(MODEL, ch.Panel.from_frame({"id": [0, 1], "y": [0, 1]}, id="id")).ids) == 2
    )


def test_lengths_plan_visits_one_unit_apart():
    assert list(ch.simulate(MODEL, [3]).time) == [0, 1, 2]


def test_a_refit_in_days_divides_the_rates_and_keeps_the_ratios_of_raw_age():
    rng, ids = np.random.default_rng(0), np.arange(300).repeat(6)
    rates = np.array([[0, 0.2, 0.1], [0, 0, 0.4], [0, 0, 0]])

    def model(law):
        return ch.HMM(ch.Joint({"y": ch.Normal([0, 3], 1)}), 2, [1, 0], law, ["died"])

    truth = ch.ContinuousTime(ch.linear("age", rates / 6, {"age": 0.03 * (rates > 0)}))
    plan = {"id": ids, "t": rng.uniform(0, 6, len(ids)), "age": rng.normal(60, 10, 300)[ids]}
    table = ch.simulate(model(truth), ch.Panel.from_frame(plan, id="id", time="t"))
    years, days = (
        ch.fit(
            model(ch.ContinuousTime(allowed=rates > 0, formula="age")),
            ch.Panel.from_frame(table.assign(time=table.time * unit), id="id", time="time"),
        ).model
        for unit in (1, 365.25)
    )
    for age in (40, 80):
        in_years, in_days = (each.at(age=age).transitions.rates for each in (years, days))
        np.testing.assert_allclose(in_years, 365.25 * in_days, rtol=1e-4)
