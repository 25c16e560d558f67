"""Mixtures of HMMs on real data, against seqHMM and LMest."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import copulahmm_jax as ch

pytestmark = pytest.mark.slow
SIGNS = ["ascites", "hepato", "spiders"]


def read(reference, name):
    folder = reference / "next" / name
    stored = json.loads((folder / f"{name}.json").read_text())
    return stored, pd.read_csv(folder / stored["data"])


def assert_agrees(fit, stored, quantities):
    """Check the optimum, and the estimates and errors that `quantities` names as `stored` does."""
    assert fit.converged and fit.n_parameters == stored["n_parameters"]
    assert_allclose(fit.log_likelihood, stored["log_likelihood"], atol=1e-3, rtol=0)
    table = fit.estimate(
        lambda m: np.concatenate([*map(np.ravel, quantities(m).values())]), "delta"
    )
    values, errors = (
        np.concatenate(
            [np.ravel(np.array(stored[key][a][b], float)) for a, b in quantities(fit.model)]
        )
        for key in ("parameters", "std_errors")
    )
    is_inside = ~np.isnan(errors)
    assert (abs(table.estimate - values)[is_inside] < 0.05 * errors[is_inside]).all()
    assert_allclose(table.std_error[is_inside], errors[is_inside], rtol=0.01)


def chains(classes):
    return {
        ("initial", "probs"): [one.initial.probs for one in classes],
        ("transitions", "matrix"): [one.transitions.matrix for one in classes],
    }


def test_signs_of_liver_disease_as_in_seqhmm(reference):
    stored, table = read(reference, "mixture_pbcseq")
    panel = ch.Panel.from_frame(table, id="id")
    hmm = ch.HMM(ch.Joint({sign: ch.Bernoulli() for sign in SIGNS}), 2)
    fit = ch.fit(ch.LatentClasses(hmm, 2, ("initial", "transitions", "emission"), "age"), panel)

    def quantities(model):
        # The larger class comes first, and in the reference second.
        classes, probs = model.classes[::-1], model.membership.probs
        return chains(classes) | {
            ("classes", "intercept"): -np.diff(np.log(probs.baseline)),
            ("classes", "coefficient"): -probs.coefficients["age"][1],
            **{("emission", s): [one.emission.margins[s].probs for one in classes] for s in SIGNS},
        }

    assert_agrees(fit, stored, quantities)
    assert not fit.warnings and "Latent classes: 2" in fit.summary()
    posterior = np.asarray(ch.class_probabilities(fit.model, fit.data))[:, ::-1]
    assert_allclose(posterior[:5], stored["class_posterior_first_subjects"], atol=1e-3)
    assert np.bincount(posterior.argmax(1)).tolist() == stored["subjects_by_likeliest_class"]
    odds = stored["parameters"]["classes"]
    sizes = expit(odds["intercept"] + odds["coefficient"] * table.groupby("id").age.first())
    assert posterior[:, 1].sum() == pytest.approx(sizes.sum(), abs=0.01)


def test_self_rated_health_as_in_lmest_and_at_a_higher_maximum(reference):
    stored, table = read(reference, "mixture_srhs")
    panel = ch.Panel.from_frame(table, id="id")
    fit = ch.fit(ch.LatentClasses(ch.HMM(ch.Joint({"srhs": ch.Categorical()}), 3), 2), panel)
    probs, by_class = np.asarray(fit.model.emission.margins["srhs"].probs), []
    for one in fit.model.classes:
        forward, matrix = np.asarray(one.initial.probs)[None], np.asarray(one.transitions.matrix)
        for grades in table.srhs.to_numpy().reshape(-1, 8).T:
            forward = (forward * probs.T[grades]) @ matrix
        by_class.append(forward.sum(1))
    by_hand = np.log(np.asarray(fit.model.membership.probs) @ np.array(by_class)).sum()
    assert fit.log_likelihood == pytest.approx(by_hand, rel=1e-12)
    assert fit.converged and fit.log_likelihood > stored["log_likelihood"] + 6

    values = stored["parameters"]
    emission = ch.Joint({"srhs": ch.Categorical(values["emission"]["probs"])})
    pairs = zip(values["initial"]["probs"], values["transitions"]["matrix"], strict=True)
    classes = [ch.HMM(emission, 3, initial, matrix) for initial, matrix in pairs]
    local = ch.fit(ch.LatentClasses(classes, probs=values["classes"]["probs"]), panel)
    assert local.log_likelihood == pytest.approx(stored["log_likelihood"], rel=1e-9)

    def quantities(model):
        return chains(model.classes) | {
            ("classes", "probs"): model.membership.probs,
            ("emission", "probs"): model.emission.margins["srhs"].probs,
        }

    assert_agrees(local, stored, quantities)
