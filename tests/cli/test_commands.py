"""The manual's commands, on one small file, so that all tests share the compiled code."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import copulahmm_jax as ch
from copulahmm_jax.cli import fit as fit_command
from copulahmm_jax.cli import study
from copulahmm_jax.cli.fit import Unfinished
from copulahmm_jax.fitting import related


def as_written(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def fit(manual, commands, run, monkeypatch):
    """The manual's fit, in a new folder. Drawing the report again would take seconds."""
    shutil.copy(manual / "visits.csv", "visits.csv")
    monkeypatch.setattr(ch, "report", lambda _, path, *__, **___: path.write_text("a page"))
    return lambda more="": run(f"{commands['fit']} {more}")


def test_an_export_goes_to_a_report(manual):
    assert sorted(contents(manual / "results")) == sorted(fit_command.FILES)
    assert "BIC chooses 2 states" in (manual / "fit.log").read_text()
    page = (manual / "results/report.html").read_text(encoding="utf-8")
    assert "visits.csv" in page and "95% interval" in page and "<script" not in page

    estimates = pd.read_csv(manual / "results/parameters.csv")
    for name, truth in (
        (r"^emission.*gap.*rate", [1 / 200, 1 / 10]),
        (r"stay.*loc", np.log([3, 12])),
    ):
        rows = estimates[estimates["name"].str.contains(name)].sort_values("estimate")
        assert (abs(rows["estimate"] - truth) < 3 * rows["std_error"]).all()
    assert estimates["converged"].all()


def test_the_states_are_the_librarys_and_join_back_to_the_table(manual):
    visits, model = as_written(manual / "visits.csv"), ch.load(manual / "results/model.json").model
    states = as_written(manual / "results/states.csv")
    assert states[["patient", "admitted"]].equals(visits[["patient", "admitted"]])
    assert {"007", "7", "Zoë", "'=1+1", "<script>", "$x_$", "-5", 'a,"b"'} < {*states.patient}
    assert (manual / "results/states.csv").read_bytes().startswith("\ufeffpatient,".encode())

    panel = ch.Panel.from_frame(visits, id="patient", time="admitted")
    np.testing.assert_array_equal(states["state"].astype(int), ch.viterbi(model, panel))
    for kind, decode in (("smoothed", ch.smoothed), ("filtered", ch.filtered)):
        written = states[[f"{kind}_0", f"{kind}_1", f"{kind}_died"]].astype(float)
        np.testing.assert_allclose(written, decode(model, panel), rtol=1e-12)
    assert as_written(manual / "predictions.csv").equals(states)


def _continental(table, path):
    table = table.assign(admitted=pd.to_datetime(table["admitted"]).dt.strftime("%d.%m.%Y %H:%M"))
    text = table.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    header, first, *rest = text.splitlines()
    path.write_text(
        "\r\n".join(["Aufnahmen für 2021", "", header, first, ";" * 7, *rest]), "cp1252"
    )
    return table


def _american(table, path):
    dates = pd.to_datetime(table["admitted"]).dt.strftime("%b %d, %Y %I:%M %p")
    (table := table.assign(admitted=dates)).to_csv(path, index=False, encoding="utf-8-sig")
    return table


def _workbook(table, path):
    table.assign(admitted=pd.to_datetime(table["admitted"])).to_excel(path, index=False, startrow=2)
    return table.assign(admitted=table["admitted"].str.removesuffix(" 00:00:00"))


@pytest.mark.parametrize(
    ("save", "name"), [(_continental, "a.csv"), (_american, "a.csv"), (_workbook, "a.xlsx")]
)
def test_a_file_saved_otherwise_gives_the_same_fit(save, name, manual, commands, fit, run):
    table = pd.read_csv("visits.csv", dtype={"patient": str}, keep_default_na=False, na_values="")
    table = save(table, Path(name))
    assert run(commands["fit"].replace("visits.csv", name)).code == 0
    found, usual = (ch.load(folder / "results/model.json") for folder in (Path(), manual))
    assert found.log_likelihood == pytest.approx(usual.log_likelihood, abs=1e-7)
    states = as_written("results/states.csv")
    assert states["state"].equals(as_written(manual / "results/states.csv")["state"])
    assert (states[["patient", "admitted"]] == table[["patient", "admitted"]]).all(axis=None)


def test_names_that_a_spreadsheet_would_run_stay_text(manual, run):
    table = as_written(manual / "visits.csv").rename(columns={"patient": "=1+1", "day": "State"})
    table.replace("'=1+1", "@SUM(A1)").to_csv("new.csv", index=False)
    assert run(f"predict {manual}/results/model.json new.csv --id==1+1 --time State").code == 0
    with Path("predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert rows[0][:3] == ["'=1+1", "State", "state_"]
    assert "'@SUM(A1)" in {row[0] for row in rows}
    assert {cell for row in rows for cell in row if cell[0] in "=+-@"} == {"-5"}


def test_predict_writes_the_librarys_forecast(manual, run):
    command = f"predict {manual}/results/model.json {manual}/visits.csv --forecast-steps 2,1"
    assert run(f"{command} --quiet") == (0, "", "")
    panel = ch.read_panel(manual / "visits.csv", id="patient", time="admitted")
    expected = ch.forecast(ch.load(manual / "results/model.json").model, panel, steps=2)
    written = pd.read_csv("predictions_forecast.csv", keep_default_na=False, na_values="")
    pd.testing.assert_frame_equal(written, expected, check_dtype=False)


@pytest.fixture
def interrupt(fit, monkeypatch):
    """Run the fit until it has kept this many stages."""

    def until(n_stages, more=""):
        keep, kept = Unfinished.__setitem__, []

        def keep_and_count(self, key, content):
            keep(self, key, content)
            kept.append(key)
            if len(kept) == n_stages:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr("copulahmm_jax.engine.threads.n_workers", lambda: 1)
            patch.setattr(Unfinished, "__setitem__", keep_and_count)
            code, _, error = fit(more)
        assert code == 130 and "repeat the command" in error and error.count("\n") == 1
        assert {path.name[:11] for path in Path("results").iterdir()} == {".unfinished"}

    return until


@pytest.fixture
def started(monkeypatch):
    """The sizes of the models that are fitted from their own starts."""
    run_starts, sizes = related.run_starts, []

    def note(search, *arguments):
        sizes.append(search.model.n_states)
        return run_starts(search, *arguments)

    monkeypatch.setattr(related, "run_starts", note)
    return sizes


@pytest.mark.parametrize(("n_stages", "left"), [(1, [1]), (3, [])])
def test_an_interrupted_search_resumes_and_ends_on_the_same_fit(
    n_stages, left, manual, fit, interrupt, started
):
    interrupt(n_stages)
    started.clear()
    code, out, _ = fit()
    assert code == 0 and "Resuming" in out and started == left
    found, usual = contents(Path("results")), contents(manual / "results")
    assert sorted(found) == sorted(fit_command.FILES)
    assert found["states.csv"] == usual["states.csv"]
    assert found["parameters.csv"] == usual["parameters.csv"]
    records = [json.loads(each["model.json"])["fit"] for each in (found, usual)]
    assert records[0]["restart_columns"] == records[1]["restart_columns"]


@pytest.mark.parametrize("change", ["option", "value", "damage"])
def test_kept_fits_serve_only_the_same_search(change, interrupt, started):
    interrupt(1)
    started.clear()
    if change == "value":
        Path("visits.csv").write_bytes(Path("visits.csv").read_bytes().replace(b"0.", b"0.0", 9))
    if change == "damage":
        (path,) = Path("results").glob(".unfinished-*/*")
        path.write_text(path.read_text().replace("0.", "1.", 1))
    interrupt(1, "--seed 1" * (change == "option"))
    assert started == [2]


def test_results_supersede_those_of_the_demo_and_of_another_search(manual, commands, fit, run):
    Path("results/.unfinished-other").mkdir(parents=True)
    Path("results/cohort.csv").write_text("the user's own")
    assert fit().code == 0
    assert sorted(os.listdir("results")) == sorted([*fit_command.FILES, "cohort.csv"])

    for name in study.FILES:
        shutil.copy("visits.csv", f"results/{name}")
    assert run(commands["fit"].replace("visits.csv", "results/cohort.csv")).code == 0
    assert sorted(os.listdir("results")) == sorted([*fit_command.FILES, "cohort.csv"])


def test_a_fit_that_did_not_converge_says_so_everywhere(fit, run):
    code, _, error = fit("--max-iter 2 --quiet")
    assert code == 3
    assert re.search("did not converge in 2 steps. Raise --max-iter", error.splitlines()[-1])
    estimates = pd.read_csv("results/parameters.csv")
    assert estimates["estimate"].notna().all() and estimates["std_error"].isna().all()
    assert not estimates["converged"].any()
    assert "did not converge" in run("predict results/model.json visits.csv").error


def test_a_failure_while_writing_leaves_the_earlier_results(manual, fit, monkeypatch):
    def fill_the_disk(_, path, *__, **___):
        path.write_text("half a page")
        raise OSError(28, "No space left on device")

    shutil.copytree(manual / "results", "results")
    monkeypatch.setattr(ch, "report", fill_the_disk)
    assert fit("--seed 1 --quiet") == (1, "", "copulahmm: No space left on device.\n")
    left = {name: each for name, each in contents(Path("results")).items() if "unfin" not in name}
    assert left == contents(manual / "results")


def test_no_output_goes_over_an_input(manual, commands, fit, run):
    shutil.copy(manual / "results/model.json", "model.json")
    Path("results").mkdir()
    Path("results/states.csv").hardlink_to("visits.csv")
    Path("link.csv").symlink_to("model.json")
    before = contents(Path())
    for command in (
        commands["fit"],
        "episodes visits.csv --id patient --start day --stop day",
        "predict model.json visits.csv --out results/../visits.csv",
        "predict model.json visits.csv --out link.csv",
        "predict model.json visits.csv --forecast-steps 1 --forecast-out predictions.csv",
    ):
        code, _, error = run(command)
        assert code == 1 and "would be written over" in error
    assert contents(Path()) == before


def test_each_fold_of_a_cross_validation_is_kept_apart(manual, started):
    panel = ch.read_panel(manual / "visits.csv", id="patient", time="admitted")
    emission = ch.Joint({"stay": ch.LogNormal()})
    models = {1: ch.HMM(emission, 1, transitions=ch.ContinuousTime(), endpoints="died")}
    options = {"criterion": "cv", "folds": 2, "checkpoint": {}}
    first, again = (ch.select(models, panel, **options).table for _ in range(2))
    assert len(started) == len(options["checkpoint"]) == 3
    pd.testing.assert_frame_equal(first, again)
