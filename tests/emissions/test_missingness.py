import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import copulahmm_jax as ch

COLUMNS = ["a", "b"]
CHAIN = {"initial": [0.5, 0.5], "transitions": [[0.8, 0.2], [0.3, 0.7]]}
LOC = np.array([[0, 0], [1.5, 1.5]])
VALUES = ch.MultivariateNormal(COLUMNS, loc=LOC, covariance=np.eye(2))
FORMS = [(by, time) for by in ("state", "column") for time in ("constant", "visit", "linear")]


def law(by, time):
    """A part, and its P(blank) as [states, columns, visits] at the times 0, 2, 4, 6."""
    rng, groups = np.random.default_rng(0), 2 if by == "column" else 1
    probs = np.array([0.1, 0.5])[:, None, None] + rng.uniform(-0.05, 0.05, (2, groups, 4))
    probs = probs if time == "visit" else probs[..., :1]
    slope = rng.uniform(-0.1, 0.1, (2, groups, 1)) * (time == "linear")
    table = special.ndtr(special.ndtri(probs) + slope * np.arange(0, 8, 2))
    given = {"slope": slope.squeeze()} if time == "linear" else {}
    part = ch.Missingness(COLUMNS, by, time, probs.squeeze(), **given)
    np.testing.assert_allclose(part.probs, probs.squeeze())
    return part, np.broadcast_to(table, (2, 2, 4))


def simulated(model, subjects):
    times = {"id": np.arange(subjects).repeat(4), "time": np.tile([10, 12, 14, 16], subjects)}
    table = ch.simulate(model, ch.Panel.from_frame(times, id="id", time="time"), seed=1)
    return table, ch.Panel.from_frame(table, id="id", time="time")


@pytest.mark.parametrize(("by", "time"), FORMS)
def test_likelihood_and_recovery(by, time):
    part, chances = law(by, time)
    truth = ch.HMM(ch.Product(VALUES, part), **CHAIN)
    table, data = simulated(truth, 2000)

    x = table[COLUMNS].to_numpy().reshape(-1, 4, 1, 2)
    by_visit = chances.transpose(2, 0, 1)
    b = np.where(np.isnan(x), by_visit, (1 - by_visit) * stats.norm.pdf(x, LOC)).prod(-1)
    alpha = CHAIN["initial"] * b[:, 0]
    for visit in (1, 2, 3):
        alpha = alpha @ CHAIN["transitions"] * b[:, visit]

    blank = ch.HMM(ch.Product(VALUES, ch.Missingness(COLUMNS, by, time)), **CHAIN)
    fit = ch.fit(blank, data, restarts=1)
    assert ch.e_step(truth, data)[1] == pytest.approx(np.log(alpha.sum(1)).sum(), rel=1e-11)
    assert fit.converged
    assert fit.n_parameters == truth.n_parameters
    found = fit.model.emission.emissions[1]
    np.testing.assert_allclose(found.probs, part.probs, atol=0.06)
    if time == "linear":
        np.testing.assert_allclose(found.slope, part.slope, atol=0.04)


def test_it_decodes_better_than_ignoring_the_blanks():
    part, _ = law("state", "constant")
    table, data = simulated(ch.HMM(ch.Product(VALUES, part), **CHAIN), 2000)
    accuracies = [
        (
            ch.viterbi(ch.fit(ch.HMM(emission, **CHAIN), data, restarts=1).model, data)
            == table.state.to_numpy()
        ).mean()
        for emission in (VALUES, ch.Product(VALUES, ch.Missingness(COLUMNS)))
    ]
    assert accuracies[1] > accuracies[0] + 0.02


def test_entry_rows_are_not_missing_cells():
    emission = ch.Product(ch.Joint({"a": ch.Normal(0, 1)}), ch.Missingness("a", probs=0.25))
    model = ch.HMM(emission, 1, transitions=[[0.9, 0.1]], endpoints=["left"])
    data = ch.Panel.from_frame(pd.DataFrame({"a": [0, None, None], "left": [0, 0, 1]}))
    expected = stats.norm.logpdf(0) + np.log(0.75 * 0.9 * 0.25 * 0.1)
    assert ch.log_likelihood(model, data) == pytest.approx(expected)


def test_a_visit_that_the_model_does_not_cover_is_named():
    model = ch.HMM(ch.Product(VALUES, law("state", "visit")[0]), **CHAIN)
    with pytest.raises(ch.DataError, match=r"row 4.*covers 4 visits"):
        ch.log_likelihood(model, ch.Panel.from_arrays(np.zeros((5, 2)), columns=COLUMNS))
