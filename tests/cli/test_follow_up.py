"""The shortest commands from a registry to a fit are unbiased."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from tests.follow_up.cohorts import GAP, RISK, exits, registry

EPISODES = "episodes export.csv --id id --start start --stop stop"
FIT = "fit visits.csv --id id --time day --states 1"


@pytest.fixture
def fit(run, monkeypatch):
    """Runs a fit without its report, and gives the table of estimates."""
    monkeypatch.setattr(ch, "report", lambda _, path, *__, **___: path.write_text("a page"))

    def estimates(command):
        outcome = run(command)
        assert (outcome.code, outcome.error) == (0, "")
        return pd.read_csv("results/parameters.csv", index_col="name")

    return estimates


def assert_near(table, pattern, truth):
    ((estimate, error),) = table.filter(regex=pattern, axis=0)[["estimate", "std_error"]].to_numpy()
    assert abs(estimate - truth) < 3 * error < 0.3 * truth


@pytest.mark.parametrize(
    ("in_hospital", "death", "more"),
    [
        (0, "death", ""),
        (1, "expired", ""),
        pytest.param(0.5, "death", "", marks=pytest.mark.slow),
        pytest.param(0, "death", "--margin-covariates gap=arm", marks=pytest.mark.slow),
    ],
)
def test_episodes_and_fit_need_no_further_option(in_hospital, death, more, run, fit):
    registry(1500, 40, in_hospital).to_csv("export.csv", index=False)
    assert run(f"{EPISODES} --death {death} --end end").code == 0
    table = fit(f"{FIT} --margin gap=exponential {more}")
    assert_near(table, r"^emission.*rate(\.baseline)?\[0\]", 1 / GAP)
    assert_near(table, r"matrix\[0, 1\]", RISK)
    states, visits = pd.read_csv("results/states.csv"), pd.read_csv("visits.csv")
    for column in ("state", "smoothed_died", "filtered_died"):
        assert_allclose(states[column], visits.died == 1)

    # New patients, who are alive and have neither flag.
    visits.query("died == 0 and id < 5")[["id", "day", "gap", "arm"]].to_csv("new.csv", index=False)
    outcome = run("predict results/model.json new.csv --forecast-steps 2")
    assert outcome.code == 0 and "no column 'died'" in outcome.out
    assert not pd.read_csv("predictions.csv").state.any()
    assert pd.read_csv("predictions_forecast.csv").risk_died.between(0.1, 0.35).all()


def test_death_rows_in_a_table_of_ones_own_become_an_endpoint(fit):
    rows = {"id": [0, 0, 0, 1, 1, 1], "day": [0, 1, 2] * 2, "died": [0, 0, 1, 0, 0, 0]}
    pd.DataFrame(rows | {"score": [1, 2, None, 4, 5, 6]}).to_csv("visits.csv", index=False)
    table = fit(f"{FIT} --margin score=normal")
    assert_allclose(table.estimate["transitions.matrix[0, 1]"], 1 / 4, rtol=1e-4)


@pytest.mark.slow
def test_fit_closes_the_follow_up_of_visits_itself(run, fit):
    visits = registry(200).sample(frac=1, random_state=0)
    for name in ("start", "death", "end"):
        visits[name] = pd.to_datetime(visits[name], unit="D", origin="20200101").dt.round("s")
    visits.to_csv("visits.csv", index=False)
    options = "--id id --time start --margin score=normal --states 1 --continuous-time"
    table = fit(f"fit visits.csv {options} --death death --end end")
    time, dies = exits(registry(200))
    assert_allclose(table.estimate["transitions.rates[0, 1]"], dies.sum() / time.sum(), rtol=1e-6)
    assert pd.read_csv("results/states.csv").id.tolist() == visits.id.tolist()

    predict = "predict results/model.json visits.csv --forecast-times 1"
    assert run(predict).code == 0
    assert_allclose(pd.read_csv("predictions_forecast.csv").risk_died, dies, atol=0.01)
    visits.drop(columns=["death", "end"]).to_csv("visits.csv", index=False)
    assert run(predict).code == 0
    assert (pd.read_csv("predictions_forecast.csv").risk_died < 0.01).all()

    visits.assign(score=visits.score.mask(np.arange(len(visits)) == 5, np.inf)).to_csv("visits.csv")
    assert "row 7 of the file" in run(f"fit visits.csv {options} --death death --end end").error


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        ("--death death", None, "which need --end"),
        ("--death expired", "--margin stay=gamma --continuous-time", "Give --death and --end"),
        ("--death death --end end", "--margin stay=gamma", "--margin gap=weibull"),
        ("--death death --end end", "--margin stay=gamma --after-visit died", "out --after-visit"),
        (
            "--death death --end end",
            "--margin gap=exponential --endpoint died --at-entry gap",
            "Leave out --at-entry gap.",
        ),
        (
            "--death death --end end",
            "--margin gap=normal --margin stay=normal --structure VVA",
            "--independent COLUMN",
        ),
        ("", "--margin stay=gamma --death death", "which need --end"),
        ("", "--margin score=normal --continuous-time --after-visit expired", "Give --death and"),
        ("--death death --end end", "--margin score=normal", "remove them from the file"),
    ],
)
def test_a_biased_route_is_refused_with_the_option_to_give(episodes, options, message, run):
    registry(1500, 40, 0.5).to_csv("export.csv", index=False)
    outcome = run(f"{EPISODES} {episodes}")
    if options is not None:
        outcome = run(f"{FIT} {options}")
    assert outcome.code == 1 and message in outcome.error


@pytest.mark.parametrize("end", ["", "--end end"])
def test_gaps_without_an_end_are_said_to_be_the_recorded_ones(end, run, monkeypatch):
    monkeypatch.setattr(ch, "report", lambda _, path, *__, **___: path.write_text("a page"))
    registry(80, in_hospital=1).to_csv("export.csv", index=False)
    for command in (f"{EPISODES} --death expired {end}", f"{FIT} --margin gap=exponential"):
        outcome = run(command)
        assert (outcome.code, outcome.error) == (0, "")
        assert ("only the readmissions that were" in " ".join(outcome.out.split())) == (not end)
    assert not ch.load("results/model.json").warnings


def test_fit_continues_the_gaps_between_stays(fit):
    admissions = registry(1500, 40)
    visits = ch.episodes(admissions, id="id", start="start", stop="stop")
    visits.to_csv("visits.csv", index=False)
    options = "--id id --time start --states 1 --death death --end end"
    table = fit(f"fit visits.csv {options} --margin gap=exponential")
    assert_near(table, r"^emission.*rate\[0\]", 1 / GAP)
    assert_near(table, r"matrix\[0, 1\]", RISK)


def test_episodes_carries_other_columns_as_they_were_written(run):
    others = ["10-10-20,15/03/45,250.10,007", "11-10-20,15/03/45,250.1,1.50"]
    lines = ["id,start,stop,dose,birth,code,bed", f"1,20201230,20201231,{others[0]}"]
    Path("export.csv").write_text("\n".join([*lines, f"1,20210101,20210103,{others[1]}"]))
    assert run(f"{EPISODES} --end 20210110").code == 0
    written = Path("visits.csv").read_text().splitlines()
    assert [line.split(",", 7)[-1] for line in written[1:3]] == others
    assert_allclose(pd.read_csv("visits.csv").gap, [np.nan, 1, 7])


@pytest.mark.slow
def test_raw_admissions_go_to_a_report_in_two_commands(reference, run):
    export = reference / "mimic4_demo_admissions.csv"
    columns = "--id subject_id --start admittime --stop dischtime --death hospital_expire_flag"
    assert run(f"episodes {export} {columns}").code == 0
    margins = "--margin gap=exponential --margin stay=lognormal"
    assert run(f"fit visits.csv --id subject_id --time admittime {margins} --states 1:2").code == 0
    page = Path("results/report.html").read_text(encoding="utf-8")
    assert "could not be" not in page and "only the readmissions that were recorded" in page

    model, visits = ch.load("results/model.json").model, pd.read_csv("visits.csv")
    states = pd.read_csv("results/states.csv").filter(regex=r"smoothed_\d")[visits.died == 0]
    risks = states.to_numpy() @ np.asarray(model.transitions.matrix)[: model.n_states, -1]
    assert_allclose(risks.mean(), 15 / 274, rtol=1e-3)
