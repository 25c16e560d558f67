"""Rates are per unit of the times that they were fitted to."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.analysis.replicates import simulator

DAYS = np.array([0, 200, 0, 500, 900])
TABLE = pd.DataFrame(
    {
        "id": [0, 0, 1, 1, 1],
        "y": [0.5, None, 1, 2, 4],
        "died": [0, 1, 0, 0, 0],
        "day": DAYS,
        "years": DAYS / 365.25,
        "span": pd.to_timedelta(DAYS, unit="D"),
        "date": pd.to_datetime(DAYS, unit="D", origin="2020-01-01"),
    }
)
NORMAL = ch.Joint({"y": ch.Normal()})
RATES = ch.HMM(NORMAL, 1, transitions=ch.ContinuousTime(), endpoints="died")


def panel(time):
    return ch.Panel.from_frame(TABLE, id="id", time=time)


def test_a_model_fitted_in_years_refuses_dates_also_from_a_file(tmp_path):
    ch.save(ch.fit(RATES, panel("years")).model, tmp_path / "model.json")
    model = ch.load(tmp_path / "model.json")
    assert np.isfinite(ch.log_likelihood(model, panel("years")))
    for time in ("date", "span"):
        for use in (ch.viterbi, ch.log_likelihood, ch.simulate, ch.fit):
            with pytest.raises(ch.DataError, match="fitted to times in plain numbers"):
                use(model, panel(time))


@pytest.mark.parametrize("days", ["date", "day"])
def test_a_model_fitted_in_days_takes_them_in_any_form(days):
    fit = ch.fit(RATES, panel(days))
    for time in ("date", "span", "day"):
        assert_allclose(ch.log_likelihood(fit.model, panel(time)), fit.log_likelihood)
    assert ch.simulate(fit.model, [2, 3]).time.dtype == float
    drawn = ch.Panel.from_frame(ch.simulate(fit.model, [2, 3]), id="id", time="time")
    for data in (drawn, simulator(fit.model, fit.data)(np.random.default_rng(0))):
        assert np.isfinite(ch.log_likelihood(fit.model, data))


def test_the_unit_matters_only_to_parameters_per_unit_of_time():
    def started(emission):
        return ch.initialize(
            ch.HMM(emission, 1, endpoints="died"), panel("years"), np.zeros(2, "u4")
        )

    ch.prepare(started(NORMAL), panel("date"))
    with pytest.raises(ch.DataError, match="plain numbers"):
        ch.prepare(started(ch.Missingness(["y"], time="linear")), panel("date"))
