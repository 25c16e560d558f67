"""Continuous time never guesses the gaps."""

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
