"""Random effects on real data, against lme4 and against exact integrals beside hmmTMB."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import copulahmm_jax as ch

pytestmark = pytest.mark.slow


def read(reference, folder, name):
    folder = reference / "next" / folder
    stored = json.loads((folder / f"{name}.json").read_text())
    return stored, pd.read_csv(folder / stored["data"])


def numbers(node):
    """Return a stored tree's numbers in order, with NaN for null."""
    if isinstance(node, dict | list):
        items = node.values() if isinstance(node, dict) else node
        return np.concatenate([numbers(item) for item in items])
    return np.array([node], float)


def assert_agrees(fit, stored, quantities):
    """Check the optimum, and the estimates and errors that `quantities` lists as `stored` does."""
    assert fit.converged and not fit.warnings
    assert fit.n_parameters == stored["n_parameters"]
    assert_allclose(fit.log_likelihood, stored["log_likelihood"], atol=1e-3, rtol=0)
    table = fit.estimate(lambda m: np.concatenate([*map(np.ravel, quantities(m))]), "delta")
    wanted, errors = numbers(stored["parameters"]), numbers(stored["std_errors"])
    is_inside = ~np.isnan(errors)
    assert (abs(table.estimate - wanted) < 0.05 * errors)[is_inside].all()
    assert_allclose(table.std_error[is_inside], errors[is_inside], rtol=0.01)
    assert_allclose(table.estimate[~is_inside], wanted[~is_inside], atol=1e-2)


def test_a_random_intercept_of_sd_four_as_in_glmer(reference):
    stored, table = read(reference, "random_toenail", "random_toenail")
    severe = ch.Bernoulli(ch.linear("terbinafine * month + (1 | id)"))
    fit = ch.fit(ch.HMM(ch.Joint({"severe": severe}), 1), ch.Panel.from_frame(table, id="id"))

    def quantities(model):
        probs = model.emission.margins["severe"].probs
        return logit(np.asarray(probs.baseline)), *probs.coefficients.values(), probs.random_scale

    assert_agrees(fit, stored, quantities)
    means = stored["effect_posterior_mean_first_subjects"]
    assert_allclose(ch.random_effects(fit)["mean"][: len(means)], means, atol=1e-3)
    assert "for a typical subject" in fit.summary() and "sd of intercept" in fit.summary()


def test_an_effect_on_each_move_as_in_glmer(reference):
    stored, table = read(reference, "random_toenail", "random_transitions")
    panel = ch.Panel.from_frame(table, id="id", state="severe")
    # The reference conditions on first rows. Here each has probability 1/2, which saves a pass.
    stored["log_likelihood"] += panel.n_subjects * np.log(0.5)
    fit = ch.fit(ch.HMM(None, 2, ch.fixed([0.5, 0.5]), ch.Transitions(formula="(1 | id)")), panel)

    def quantities(model):
        matrix, moves = model.transitions.matrix, ([0, 1], [1, 0])
        return logit(np.asarray(matrix.baseline)[moves]), np.asarray(matrix.random_scale)[moves]

    assert_agrees(fit, stored, quantities)


def test_a_correlated_slope_as_in_lmer(reference):
    stored, table = read(reference, "random_normal", "random_slope")
    table = table.assign(y=np.log(table.bili), years=table.day / 365.25)
    y = ch.Normal(ch.linear("years + (1 + years | id)"))
    fit = ch.fit(ch.HMM(ch.Joint({"y": y}), 1), ch.Panel.from_frame(table, id="id"))

    def quantities(model):
        loc, scale = model.emission.margins["y"].loc, model.emission.margins["y"].scale
        slope, correlation = loc.coefficients["years"], loc.random_correlation[0, 0, 1]
        return loc.baseline, slope, scale, loc.random_scale, correlation

    assert_agrees(fit, stored, quantities)


def test_an_effect_on_each_states_mean(reference):
    stored, table = read(reference, "random_normal", "random_two_states")
    model = ch.HMM(ch.Joint({"progesterone": ch.Normal(ch.linear("(1 | id)"))}), 2)
    fit = ch.fit(model, ch.Panel.from_frame(table, id="id"))

    def quantities(model):
        y, chain = model.emission.margins["progesterone"], model.transitions
        return model.initial.probs, chain.matrix, y.loc.baseline, y.scale, y.loc.random_scale

    assert_agrees(fit, stored, quantities)


@pytest.mark.parametrize("column", ["albumin", "bili"])
def test_several_modes_where_laplace_is_over_thirty_nats_off(reference, column):
    stored, _ = read(reference, "random_normal", "random_two_states")
    stored = stored["where_the_peer_stops_unconverged_on_pbcseq"][f"log {column}"]
    table, values = read(reference, "random_normal", "random_slope")[1], stored["parameters"]
    loc = ch.linear("(1 | id)", values["emission"]["loc"], random=values["random_sd"])
    emission = ch.Joint({"y": ch.Normal(loc, values["emission"]["scale"])})
    model = ch.HMM(emission, 2, values["initial"]["probs"], values["transitions"]["matrix"])
    panel = ch.Panel.from_frame(table.assign(y=np.log(table[column])), id="id")
    assert_allclose(ch.log_likelihood(model, panel), stored["exact_log_likelihood"], rtol=1e-6)
