"""Risks from a saved fit, under a constant hazard of death, whose results have closed forms."""

import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import copulahmm_jax as ch
from copulahmm_jax.cli import main

pytestmark = pytest.mark.slow
START, N = pd.Timestamp("2020-01-01"), 120
FIT = (
    "fit visits.csv --id id --time date --death death --end 2022-09-27 --continuous-time "
    "--states 1 --transition-covariates *->died=dose --carry-forward dose --restarts 1"
)


def dates(days):
    return START + pd.to_timedelta(days, unit="D")


@pytest.fixture(scope="module")
def cohort():
    """Each subject's dose, and the days of its first visit, its death and its exit."""
    rng, dose = np.random.default_rng(0), 10 + 10 * (np.arange(N) % 2)
    first = rng.integers(200, size=N)
    death = first + 2 + np.ceil(rng.exponential(9000 / dose))
    table = pd.DataFrame({"id": range(N), "dose": dose, "first": first, "death": death})
    return table.assign(exit=np.minimum(death, 1000), death=table["death"].where(death < 1000))


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    """The folder of the fit. Each subject's second visit has no dose."""
    visits = pd.concat([cohort, cohort.assign(first=cohort["first"] + 1, dose=np.nan)])
    visits = visits.assign(date=dates(visits["first"]), death=dates(visits["death"]))
    folder = tmp_path_factory.mktemp("risks")
    visits = visits[["id", "date", "dose", "death"]].sample(frac=1, random_state=0)
    visits.to_csv(folder / "visits.csv", index=False)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ch, "report", lambda _, path, *__, **___: path.write_text("a page"))
        assert main([*FIT.split(), "--quiet"]) == 0
    return folder


def rates_and_deaths(cohort):
    """Each subject's estimated rate, and the deaths at its dose."""
    deaths = cohort.groupby("dose")["death"].transform("count")
    return deaths / (cohort["exit"] - cohort["first"]).groupby(cohort["dose"]).transform(
        "sum"
    ), deaths


def test_risks_as_of_a_date_have_the_delta_methods_intervals(study, cohort, run):
    outcome = run(
        f"predict {study}/results/model.json {study}/visits.csv --as-of 2020-05-30 "
        f"--forecast-times 100 --fitted-to {study}/visits.csv --intervals delta"
    )
    assert (outcome.code, outcome.error) == (0, "") and "--carry-forward dose" in outcome.out
    visits = pd.read_csv(study / "visits.csv").query("date <= '2020-05-30'")
    assert (
        pd.read_csv("predictions.csv")[["id", "date"]].values == visits[["id", "date"]].values
    ).all()

    found, is_seen = pd.read_csv("predictions_forecast.csv"), cohort["first"] <= 150
    rate, deaths, is_dead = (
        x[is_seen] for x in (*rates_and_deaths(cohort), cohort["death"] <= 150)
    )
    assert found["id"].tolist() == cohort["id"][is_seen].tolist() and is_dead.any()
    risk = -np.expm1(-100 * rate)
    margin = norm.ppf(0.975) * 100 * rate / risk / np.sqrt(deaths)  # On the logit scale.
    for name, side in {"risk_died_lower": -1, "risk_died": 0, "risk_died_upper": 1}.items():
        expected = 1 / (1 + (1 - risk) / risk * np.exp(-side * margin))
        assert_allclose(found[name], expected.mask(is_dead, 1), rtol=1e-4)


def test_intervals_refuse_other_data(study, run):
    pd.read_csv(study / "visits.csv").query("id > 0").to_csv("some.csv", index=False)
    outcome = run(
        f"predict {study}/results/model.json some.csv --forecast-times 9 --fitted-to some.csv"
    )
    assert outcome.code == 1 and "Give --fitted-to the very table" in outcome.error


def test_values_far_outside_are_marked_unless_the_file_is_too_old(study, run):
    Path("new.csv").write_text(
        "id,date,dose\nb,2020-02-01,\na,2020-01-01,22\nb,2020-01-01,40\nb,2020-03-01,10\n"
    )
    command = f"predict {study}/results/model.json new.csv --forecast-times 1,2"
    error = run(command).error
    assert "On 2 rows, 'dose' lies far outside the fit's data, which span 10 to 20" in error

    def marks(name):
        return pd.read_csv(f"{name}.csv")["out_of_range"].fillna("").tolist()

    assert marks("predictions") == ["dose", "", "dose", ""]
    assert marks("predictions_forecast") == ["", "", "dose", "dose"]
    assert "--at dose=1 lies" in run(f"{command} --at dose=1").error
    assert marks("predictions_forecast") == ["dose"] * 4

    document = json.loads((study / "results/model.json").read_text())
    document["fit"]["ranges"]["dose"].reverse()
    Path("old.json").write_text(json.dumps(document))
    assert "fit.ranges must" in run("predict old.json new.csv").error
    del document["fit"]["ranges"]
    Path("old.json").write_text(json.dumps(document))
    assert "keeps no ranges" in run("predict old.json new.csv").out
    assert "out_of_range" not in pd.read_csv("predictions.csv")
    old = ch.load("old.json")
    assert old.with_data(old.read_panel(study / "visits.csv")).ranges == {"dose": (10, 20)}


def test_validate_scores_the_risks(study, cohort, run):
    command = f"validate {study}/results/model.json {study}/visits.csv --horizons 300"
    outcome = run(f"{command} --landmarks 2020-10-27")
    assert (outcome.code, outcome.error) == (0, "") and "optimistic" in outcome.out
    at_risk = cohort["exit"] > 300
    risk, died = (
        -np.expm1(-300 * rates_and_deaths(cohort)[0][at_risk]),
        cohort["exit"][at_risk] <= 600,
    )
    (scores,) = pd.read_csv("validation/scores.csv").itertuples()
    assert (scores.landmark[:10], scores.at_risk) == ("2020-10-27", at_risk.sum())
    assert_allclose(
        [scores.brier, scores.observed], [np.mean((died - risk) ** 2), died.mean()], 1e-5
    )
    assert Path("validation/validation.png").read_bytes().startswith(b"\x89PNG")
    assert "with --from-first-row" in run(f"{command} --landmarks 365").error


def test_validate_passes_on_its_options(study, arguments_of):
    fit, panel, landmarks, horizons, options = arguments_of(
        "copulahmm_jax.validate",
        f"validate {study}/results/model.json {study}/visits.csv --landmarks 0,30 "
        "--horizons 60,7 --from-first-row --folds 3 --seed 4",
    )
    assert isinstance(fit, ch.Fit) and (panel.n_rows, landmarks, horizons) == (
        3 * N,
        ["0", "30"],
        [7, 60],
    )
    assert options == {"from_first_row": True, "folds": 3, "seed": 4}


def test_classes_are_by_subject_and_lags_leave_some_without_a_forecast(study, run):
    def chain(mean):
        normal = ch.Normal(ch.linear("lag(y)", [mean], {"lag(y)": [0.5]}), 1)
        return ch.HMM(ch.Joint({"y": normal}), 1, [1], [[1]])

    model = ch.LatentClasses([chain(0), chain(2)], varying="emission", probs=[0.3, 0.7])
    fit = ch.load(study / "results/model.json")
    record = {"roles": {"id": "id"}, "reading": {}, "ranges": {"y": (0, 4)}, "visits": [1.0]}
    ch.save(dataclasses.replace(fit, model=model, **record), "model.json")
    Path("new.csv").write_text("id,y\nc,8\nb,2\na,1\nc,5\nb,3\n")
    outcome = run("predict model.json new.csv --forecast-steps 1")
    assert outcome.code == 0 and "no forecast for 1 subject" in outcome.error
    odds = 3 / 7 * norm.pdf([3 - 1, 5 - 4]) / norm.pdf([3 - 3, 5 - 6])
    b, c = odds / (1 + odds)
    assert_allclose(pd.read_csv("predictions.csv")["class_0"], [c, b, 0.3, c, b])
    ahead = pd.read_csv("predictions_forecast.csv").fillna("")
    assert ahead[["id", "out_of_range"]].to_numpy().tolist() == [["b", ""], ["c", "y"]]


def test_random_effects_are_by_subject(run):
    level = ch.linear("(1 | id)", baseline=[0.0], random=ch.shared(1.0))
    ch.save(ch.HMM(ch.Joint({"y": ch.Normal(level, 1)}), 1, [1], [[1]]), "model.json")
    Path("new.csv").write_text("id,time,y\nb,1,2\na,0,-1\nb,0,4\n")
    assert run("predict model.json new.csv").code == 0
    found = pd.read_csv("predictions.csv").filter(like="random_").to_numpy()
    a, b = [-1 / 2, 2**-0.5], [6 / 3, 3**-0.5]  # The conjugate normal's mean and deviation.
    assert_allclose(found, [b, a, b], rtol=1e-3)
