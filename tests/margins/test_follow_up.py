"""Follow-up that ends on an open gap."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import optimize

import copulahmm_jax as ch


def test_open_gaps_give_the_estimates_of_competing_risks():
    rng, end, rows = np.random.default_rng(0), 600, []
    for patient in range(150):
        day, death = 0.0, np.nan
        while day < end and np.isnan(death):
            stop = min(day + rng.exponential(5), end)
            following = stop + rng.exponential(300)
            death = following if rng.random() < 0.2 and following < end else np.nan
            rows.append((patient, day, stop, death, rng.random() < 0.3))
            day = following
    admissions = pd.DataFrame(rows, columns=["id", "start", "stop", "death", "icu"])
    table = ch.episodes(admissions, id="id", start="start", stop="stop", death="death", end=end)
    is_open = table.censored == 1
    assert is_open.sum() > 50 and table[["icu", "died"]][is_open].isna().all(axis=None)

    gap = ch.Joint({"gap": ch.Censored(ch.Exponential(0.01), "censored")})
    emission = ch.Gated("icu", {0: gap, 1: gap}, [0.5, 0.5])
    model = ch.HMM(emission, 1, [1], [[0.5, 0.5]], [ch.Endpoint("died", emission=gap)])
    fit = ch.fit(model, ch.Panel.from_frame(table, id="id", time="day"))

    # A gap ends in a ward, in intensive care or in death, and an open one in any of the three.
    ends = np.where(table.died == 1, 2, table.icu.fillna(0)).astype(int)
    gaps = table.gap.to_numpy()
    is_closed = ~np.isnan(gaps) & ~is_open

    def cost(x):
        rates, (icu, death) = np.exp(x[:3]), 1 / (1 + np.exp(-x[3:]))
        shares = np.array([(1 - death) * (1 - icu), (1 - death) * icu, death])
        closed = (np.log(shares * rates)[ends] - rates[ends] * gaps)[is_closed].sum()
        first = np.log([1 - icu, icu])[ends[np.isnan(gaps)]].sum()
        return -closed - first - np.log(np.exp(-np.outer(gaps[is_open], rates)) @ shares).sum()

    best = optimize.minimize(cost, [-5.7, -5.7, -5.7, -1, -1.4])
    assert fit.converged
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-3)
    assert_allclose(fit.model.transitions.matrix[0, 1], 1 / (1 + np.exp(-best.x[4])), atol=2e-3)


def test_the_readmission_table_fits_with_its_last_gaps_censored(reference):
    table = pd.read_csv(reference / "readmission_visits.csv")
    model = ch.HMM(ch.Joint({"gap": ch.Censored(ch.Weibull(), "censored")}), 2)
    fit = ch.fit(model, ch.Panel.from_frame(table, id="id", time="day"), restarts=4)
    gap, is_open = table.gap.to_numpy()[:, None], table.censored.to_numpy()[:, None] == 1
    visit = table.groupby("id").cumcount().to_numpy()

    def cost(x):
        shape, hazard = np.exp(x[:2]), (gap / np.exp(x[2:4])) ** np.exp(x[:2])
        terms = np.exp(-hazard) * np.where(is_open, 1, shape * hazard / gap)
        laws = np.stack([1 / (1 + np.exp(x[4:])), 1 / (1 + np.exp(-x[4:]))], 1)
        forward = laws[0] * terms
        for rows in (np.flatnonzero(visit == k) for k in range(1, visit.max() + 1)):
            forward[rows] = forward[rows - 1] @ laws[1:] * terms[rows]
        return -np.log(forward[np.roll(visit, -1) == 0].sum(1)).sum()

    weibull = fit.model.emission.margins["gap"].margin
    laws = np.vstack([fit.model.initial.probs, fit.model.transitions.matrix])
    found = np.log([*weibull.concentration, *weibull.scale, *(laws[:, 1] / laws[:, 0])])
    assert fit.converged and not fit.warnings
    assert_allclose(fit.log_likelihood, -cost(found), rtol=1e-10)
    assert -optimize.minimize(cost, found).fun < fit.log_likelihood + 1e-3
