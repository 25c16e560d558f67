import dataclasses

import equinox as eqx
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import copulahmm_jax as ch
from copulahmm_jax.cli import study


def test_the_whole_study_on_a_small_cohort(tmp_path, capsys):
    out = tmp_path / "new" / "results"
    study.run_study(out, seed=0, n_patients=1200, state_counts=(2, 5), restarts=4)
    text = " ".join(capsys.readouterr().out.split())
    assert "THE DATA ARE SIMULATED" in text
    assert "p-value is approximate" in text
    assert sorted(path.name for path in out.iterdir()) == sorted(study.FILES)
    assert all(str(out / name) in text for name in study.FILES)
    assert all(imread(path).std() > 0.05 for path in out.glob("*.png"))

    fit, cohort = ch.load(out / "model.json"), pd.read_csv(out / "cohort.csv")
    living = cohort.query("died == 0")
    assert (fit.n_subjects, fit.n) == (1200, len(living))
    right = (living["true_state"] == living["decoded_state"]).mean()
    assert right > 0.55
    assert f"true state of {right:.1%}" in text
    assert (cohort.query("died == 1")["decoded_state"] == 5).all()

    criteria = pd.read_csv(out / "selection.csv", index_col="n_states")
    assert criteria["n_parameters"].to_dict() == {2: 19, 5: 64}
    assert criteria.loc[5, "aic"] < criteria.loc[2, "aic"]
    assert criteria.loc[5, "bic_visits"] == pytest.approx(fit.bic)
    by_patients = 64 * np.log(1200) - 2 * fit.log_likelihood
    assert criteria.loc[5, "bic_patients"] == pytest.approx(by_patients)

    gaps = pd.read_csv(out / "comparison.csv").query("quantity == 'ward mean gap (days)'")
    np.testing.assert_allclose(gaps["table_2"], [280.2974, 96.5228, 291.9966, 25.9869, 35.0322])
    np.testing.assert_allclose(gaps["fitted"], gaps["table_2"], rtol=0.5)
    saved = fit.model.emission.branches[0].margins["gap"].rate
    np.testing.assert_allclose(gaps["fitted"], 1 / np.asarray(saved))


def test_the_cohort_resembles_the_papers_and_follows_the_seed():
    truth = ch.datasets.heart_failure_model()
    cohort, same, other = (study.simulate_cohort(truth, 2248, seed) for seed in (1, 1, 2))
    assert cohort.equals(same) and not cohort.equals(other)
    assert len(cohort) == pytest.approx(11_039, rel=0.06)
    assert cohort["died"].sum() / 2248 == pytest.approx(0.571, abs=0.04)
    assert cohort.groupby("id").size().max() <= 28


def test_matching_renumbers_the_model_its_visits_and_its_warnings():
    truth, order = ch.datasets.heart_failure_model(), [3, 0, 4, 2, 1]
    known = {
        "model": ch.reorder_states(truth, order),
        "visits": [*order, 5],
        "warnings": ["State 0 collapsed where icu = 1 (2 expected rows)."],
    }
    fit = ch.Fit(**dict.fromkeys(field.name for field in dataclasses.fields(ch.Fit)) | known)
    matched = study.in_order_of(truth, fit)
    assert eqx.tree_equal(matched.model, truth, atol=1e-12)
    assert matched.visits == [0, 1, 2, 3, 4, 5]
    assert matched.warnings == ["State 3 collapsed where icu = 1 (2 expected rows)."]
