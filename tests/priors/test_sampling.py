"""Posterior draws against another package's, quadrature, and averages by hand."""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tensorflow_probability.substrates.jax import distributions as tfd

import copulahmm_jax as ch
from copulahmm_jax.analysis.default_priors import DefaultPriors, Kind
from copulahmm_jax.analysis.posterior import _problems
from copulahmm_jax.analysis.relabelling import relabelled
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.fitting.priors import under_function
from copulahmm_jax.parameters.log_prior import PriorFunction

pytestmark = pytest.mark.slow
ROWS = {
    "start": "initial.probs[1]",
    "up": "transitions.matrix[0, 1]",
    "down": "transitions.matrix[1, 0]",
    "p0": "emission.margins['severe'].probs[0]",
    "p1": "emission.margins['severe'].probs[1]",
}


def assert_moments(row, mean, sd):
    assert abs(row["estimate"] - mean) < 4 * row["std_error"] / row["ess"] ** 0.5 + sd / 100
    assert row["std_error"] == pytest.approx(sd, rel=0.1)


@pytest.fixture(scope="module")
def toenail(reference):
    folder = reference / "next" / "bayes_toenail"
    panel = ch.Panel.from_frame(pd.read_csv(folder / "toenail.csv"), id="id", time="visit")
    rows = ch.prior(tfd.Dirichlet([2.0, 2.0]))
    model = ch.HMM(ch.Joint({"severe": ch.Bernoulli(ch.prior(ch.Beta(2, 2)))}), 2, rows, rows)
    fit = ch.fit(model, panel)
    return json.loads((folder / "bayes_toenail.json").read_text()), fit, ch.sample_posterior(fit)


def test_the_toenail_mode_is_hmmlearns(toenail):
    case, fit, _ = toenail
    assert fit.n_parameters == case["n_parameters"]
    assert fit.log_likelihood == pytest.approx(case["log_likelihood"], abs=1e-3)
    assert fit.history[-1] == pytest.approx(case["log_likelihood_plus_log_prior"], abs=1e-3)
    (initial,), (matrix,), (probs,) = (part.values() for part in case["parameters"].values())
    wanted = np.array([initial[1], matrix[0][1], matrix[1][0], *probs])
    table = fit.parameters("delta").set_index("name").loc[[*ROWS.values()]]
    assert (abs(table["estimate"] - wanted) < 0.05 * table["std_error"]).all()


def test_the_toenail_draws_are_those_of_importance_sampling(toenail):
    case, fit, posterior = toenail
    table = posterior.parameters()
    assert [*table] == [*fit.parameters("delta"), "r_hat", "ess"]
    assert posterior.warnings == [] and len(posterior.models) == 4000
    for key, name in ROWS.items():
        row, wanted = table.set_index("name").loc[name], case["posterior"][key]
        assert_moments(row, wanted["mean"], wanted["sd"])
        np.testing.assert_allclose(
            [row["lower"], row["upper"]], wanted["quantiles"][::2], atol=0.3 * wanted["sd"]
        )
    data = posterior.to_arviz()
    assert data.posterior[ROWS["up"]].shape == data.sample_stats["diverging"].shape == (4, 1000)


def test_summaries_of_a_posterior_are_over_its_draws(toenail):
    posterior = replace(toenail[2], free=toenail[2].free[:, :50])
    stays = [1 / (1 - np.diagonal(model.transitions.matrix)) for model in posterior.models]
    np.testing.assert_allclose(ch.sojourn(posterior)["estimate"], np.mean(stays, 0))
    with pytest.raises(ch.ModelError, match="quantiles of its draws"):
        ch.sojourn(posterior, method="bootstrap")

    few = replace(posterior, free=posterior.free[:, :2])
    panel = ch.Panel.from_frame({"id": [1, 1, 2], "severe": [0, 1, 0]}, id="id")
    by_draw = [ch.forecast(model, panel, steps=2) for model in few.models]
    pd.testing.assert_frame_equal(
        ch.forecast(few, panel, steps=2).filter(regex="state|mean"),
        (sum(by_draw) / 8).filter(regex="state|mean"),
    )


def test_a_seed_gives_its_draws_and_a_second_call_compiles_nothing(toenail, compilations):
    shares = []
    with pytest.warns(UserWarning) as caught:
        first = ch.sample_posterior(toenail[1], 40, 2, 3, warmup=60, target_acceptance=0.05)
        second = ch.sample_posterior(
            toenail[1],
            40,
            2,
            3,
            warmup=60,
            target_acceptance=0.05,
            progress=lambda done, _: shares.append(done),
        )
    np.testing.assert_array_equal(first.free, second.free)
    assert compilations == [] and shares == sorted(shares) and shares[-1] == 1
    # Steps that are far too long diverge.
    assert first.n_divergent > 0 and "draws diverged" in str(caught[0].message)


def test_chains_in_different_places_are_reported(toenail):
    apart = replace(toenail[2], free=toenail[2].free + np.arange(4.0)[:, None, None] / 10)
    assert "The chains disagree" in " ".join(_problems(apart, 10))


def test_a_missing_extra_and_bad_options_are_named(toenail, monkeypatch):
    for options in ({"draws": 0}, {"chains": 1.5}, {"target_acceptance": 1.0}, {"seed": -1}):
        with pytest.raises(ch.ModelError, match=next(iter(options))):
            ch.sample_posterior(toenail[1], **options)
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(ImportError, match=r"copulahmm_jax\[bayes\]"):
        ch.sample_posterior(toenail[1])


RNG = np.random.default_rng(1)
YEARS = np.arange(2001.0, 2007)
TABLE = {
    "id": np.arange(6),
    "year": YEARS,
    "y": 5e6 + 1e4 * (0.5 * (YEARS - 2000) + RNG.normal(size=6)),
}
PANEL = ch.Panel.from_frame(TABLE, id="id")


@pytest.fixture(scope="module")
def regression():
    return ch.fit(ch.HMM(ch.Joint({"y": ch.Normal(ch.linear("year"))}), 1), PANEL)


def test_the_default_priors_are_the_documented_ones_in_any_units(regression):
    posterior = ch.sample_posterior(regression, 2000, target_acceptance=0.95)
    y, z = stats.zscore(TABLE["y"]), stats.zscore(YEARS)
    level, slope, log_scale = np.ix_(*[np.linspace(-5, 6, 111)] * 2, np.linspace(-3.5, 2.5, 61))
    log_density = stats.t.logpdf(level, 3, 0, 2.5) + stats.t.logpdf(slope, 3, 0, 2.5)
    log_density = log_density + stats.norm.logpdf(log_scale, 0, 2.5)
    for value, x in zip(y, z, strict=True):
        log_density = log_density + stats.norm.logpdf(value, level + slope * x, np.exp(log_scale))
    weights, spread = np.exp(log_density) / np.exp(log_density).sum(), TABLE["y"].std()

    def quantities(model):
        margin = model.emission.margins["y"]
        return np.array([margin.loc.coefficients["year"][0], np.log(margin.scale[0])])

    table = replace(posterior, free=posterior.free[:, ::4]).estimate(quantities)
    for (_, row), values in zip(
        table.iterrows(), (slope * spread / YEARS.std(), log_scale + np.log(spread)), strict=True
    ):
        mean = (weights * values).sum()
        assert_moments(row, mean, (weights * (values - mean) ** 2).sum() ** 0.5)
    words = posterior.priors["emission.margins['y'].loc.baseline"].split()
    assert float(words[-1]) == pytest.approx(2.5 * spread, rel=0.1)

    # The forecast's quantile is that of the mixture over the draws, and so is wider than the fit's.
    few = replace(posterior, free=posterior.free[:, :3])
    high = ch.forecast(few, PANEL, covariates={"year": 2010})["y_q95"][0]
    margins = [model.at(year=2010).emission.margins["y"] for model in few.models]
    assert np.mean([stats.norm.cdf(high, m.loc, m.scale) for m in margins]) == pytest.approx(0.95)


def test_what_a_function_reads_gets_no_default(regression):
    function = PriorFunction.of(lambda m: -(m.emission.margins["y"].loc.baseline ** 2).sum() / 1e14)
    data = under_function(regression.data, function.traced(regression.model))
    assert DefaultPriors.of(regression.model, data).kinds[-3:] == (
        Kind.STATED,
        Kind.STUDENT,
        Kind.NORMAL,
    )


@pytest.mark.parametrize(("is_shared", "turned"), [(False, [1]), (True, [0, 1])])
def test_switched_components_are_undone(is_shared, turned):
    def model_with(states):
        values = np.array([[[0, 2], [5, 9]], [[1, 2], [1, 2]], [[0.3, 0.7], [0.8, 0.2]]])
        values[:, states] = values[:, states, ::-1]
        loc, scale, probs = values
        margin = ch.Mixture(ch.Normal(loc, ch.shared(scale) if is_shared else scale), 2, probs)
        return ch.HMM(ch.Joint({"y": margin}), 2, [0.4, 0.6], [[0.7, 0.3], [0.1, 0.9]])

    model = model_with([])
    models = model, model_with(turned), ch.reorder_states(model_with(turned), [1, 0])
    draws = np.array([Coordinates(each).centre for each in models])
    aligned = relabelled(draws, model, ch.prepare(model, PANEL), lambda free: free - draws[0])
    np.testing.assert_allclose(aligned, draws[[0, 0, 0]], atol=1e-12)


def test_switched_labels_are_undone_unless_a_prior_tells_the_states_apart():
    def model_with(loc):
        matrix = [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]]
        return ch.HMM(ch.Joint({"y": ch.Normal(loc, [1, 2, 3])}), 3, [0.2, 0.3, 0.5], matrix)

    orders = [[0, 1, 2], [1, 0, 2], [1, 2, 0], [2, 1, 0]]
    model = model_with([0.0, 5.0, 9.0])
    draws = np.array([Coordinates(ch.reorder_states(model, order)).centre for order in orders])
    data = ch.prepare(model, PANEL)
    aligned = relabelled(draws, model, data, lambda free: free - draws[0])
    np.testing.assert_allclose(aligned, draws[[0, 0, 0, 0]], atol=1e-12)
    labelled = model_with(ch.prior(ch.Normal([0, 5, 9], 10), [0.0, 5.0, 9.0]))
    np.testing.assert_array_equal(relabelled(draws, labelled, data, lambda x: x - draws[0]), draws)
