import numpy as np
import pytest

import copulahmm_jax as ch
from copulahmm_jax.plot.durations import UNKNOWN, Unit
from tests.plot.cohort import END, X, texts

DAYS = Unit("days")


def model():
    slopes = {"age": [[0, 0.05, 0], [0, 0, -9.0]], "log(dose)": [[0, 1, 0], [0, 0, 1]]}
    rates = ch.linear("age + log(dose)", [[0, 1e-3, 0], [0, 0, 1e-2]], slopes)
    margin = ch.Normal(ch.linear("age", [0, 1], {"age": ch.shared(0.25)}), 1)
    return ch.HMM(ch.Joint({X: margin}), 2, [1, 0], ch.ContinuousTime(rates), END)


def test_a_forest_has_ratios_on_a_log_axis_and_differences_apart():
    figure = ch.plot.forest(model(), per={"age": 10, "log(dose)": np.log(2)})
    figure.draw_without_rendering()
    ratios, differences = figure.axes
    moves = ["state 0 → state 1", f"state 1 → {END}"]
    assert texts(ratios.get_yticklabels()) == ["age, per 10", *moves, "dose, per doubling", *moves]
    dots = [line.get_xdata()[0] for line in ratios.lines if line.get_marker() == "o"]
    np.testing.assert_allclose(dots, [np.exp(0.5), ratios.get_xlim()[0], 2, 2])
    assert ratios.get_xscale() == "log" and "<" in [line.get_marker() for line in ratios.lines]
    assert differences.get_xlabel() == f"Difference of {X}"
    assert differences.lines[-1].get_xdata()[0] == pytest.approx(2.5)


def test_the_diagram_converts_days_to_units_that_suit():
    (ax,) = ch.plot.transitions(model(), at={"age": 0, "dose": 1}, unit="days").axes
    assert ax.get_title() == "Rates per 100 person-months, and mean stays"
    assert texts(ax.texts)[:6] == ["30", "3.0", "0", "2.7 years", "1", "3.3 months"]


def test_a_unit_is_taken_only_from_a_name_that_states_one():
    for name, unit in {"Time (years)": "years", "visit_day": "days", "WEEK": "weeks"}.items():
        assert Unit.named([name]).name == unit
    assert Unit.named(["birthday", "futime", "day_of_year"]) == UNKNOWN
    assert [DAYS.counted(DAYS.rounded(n)) for n in (0.3, 20, 200, 400, 2500)] == [
        "6 hours", "14 days", "6 months", "1 year", "5 years"
    ]  # fmt: skip
    assert DAYS.for_rates([2.8e-6, 1e-20, 0]) == (365_250, "per 1,000 person-years")
    assert UNKNOWN.for_rates([2e-4]) == (10_000, "per 10,000 units of time")
