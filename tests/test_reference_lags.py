"""Switching autoregressions on real data, against statsmodels and dynamax."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch

pytestmark = pytest.mark.slow


def read(reference, name):
    folder = reference / "next" / "autoregressive"
    stored = json.loads((folder / f"{name}.json").read_text())
    return stored, pd.read_csv(folder / stored["data"])


def assert_agrees(fit, panel, stored, quantities):
    """Check the optimum, and the estimates and errors that `quantities` names as `stored` does."""
    assert fit.converged and not fit.warnings
    assert fit.n_parameters == stored["n_parameters"]
    assert fit.n == stored["n_rows"] - stored["n_subjects"]
    assert_allclose(fit.log_likelihood, stored["log_likelihood"], atol=1e-4, rtol=0)
    firsts = stored["log_likelihood_first_subjects"]
    by_subject = ch.log_likelihood(fit.model, panel, per="subject")
    assert_allclose(by_subject[: len(firsts)], firsts, atol=5e-3)
    stays = np.diag(stored["parameters"]["transitions"]["matrix"])
    order = np.argsort(np.diag(fit.model.transitions.matrix))[np.argsort(np.argsort(stays))]

    def flat(model):
        return np.concatenate([np.ravel(v) for v in quantities(model, order).values()])

    table = fit.estimate(flat, "delta")
    for column, key, tolerances in [
        ("estimate", "parameters", {"atol": 2e-3}),
        ("std_error", "std_errors", {"rtol": 0.01}),
    ]:
        names = quantities(fit.model, order)
        expected = np.concatenate([np.ravel(stored[key][part][name]) for part, name in names])
        assert_allclose(table[column], expected, **tolerances)
    return order


def test_the_federal_funds_rate_as_in_statsmodels(reference):
    stored, table = read(reference, "ar_fedfunds")
    panel = ch.Panel.from_frame(table, id="id", time="quarter")
    rate = ch.Normal(ch.linear("lag(fedfunds)"), ch.shared())
    fit = ch.fit(ch.HMM(ch.Joint({"fedfunds": rate}), 2, initial="stationary"), panel)

    def quantities(model, order):
        rate = model.emission.margins["fedfunds"]
        return {
            ("transitions", "matrix"): model.transitions.matrix[order][:, order],
            ("emission", "intercept"): rate.loc.baseline[order],
            ("emission", "lag"): rate.loc.coefficients["lag(fedfunds)"][order],
            ("emission", "scale"): rate.scale[0],
        }

    order = assert_agrees(fit, panel, stored, quantities)
    smoothed = np.asarray(ch.smoothed(fit.model, panel))[1:9, order]
    assert_allclose(smoothed, stored["peer"]["posterior_first_rows"], atol=1e-3)


def test_two_liver_markers_as_in_dynamax(reference):
    stored, table = read(reference, "ar_pbcseq")
    table[["bili", "ast"]] = np.log(table[["bili", "ast"]])
    panel = ch.Panel.from_frame(table, id="id", time="day")
    markers = ch.MultivariateNormal(["bili", "ast"], loc=ch.linear("lag(bili) + lag(ast)"))
    fit = ch.fit(ch.HMM(markers, 2), panel)

    def quantities(model, order):
        loc = model.emission.loc
        return {
            ("initial", "probs"): model.initial.probs[order],
            ("transitions", "matrix"): model.transitions.matrix[order][:, order],
            ("emission", "intercept"): loc.baseline[order],
            ("emission", "lag"): np.stack([*loc.coefficients.values()], -1)[order],
            ("emission", "covariance"): model.emission.covariance[order],
        }

    assert_agrees(fit, panel, stored, quantities)
