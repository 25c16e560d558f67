"""The report's verdicts on subjects who differ and values that persist."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import copulahmm_jax as ch
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.reports import persistence, remedies, residuals
from copulahmm_jax.reports.blocks import Verdict

CHAIN = {"initial": [0.6, 0.4], "transitions": [[0.9, 0.1], [0.1, 0.9]]}


def noise(rng, shape, level, memory):
    values = rng.normal(size=shape)
    for visit in range(1, shape[1]):
        values[:, visit] = memory * values[:, visit - 1] + np.sqrt(1 - memory**2) * values[:, visit]
    return np.sqrt(level) * rng.normal(size=(shape[0], 1)) + np.sqrt(1 - level) * values


def likeness(values):
    subject = np.arange(len(values)).repeat(values.shape[1])
    return persistence.likeness(values.ravel(), subject, residuals.SIGNIFICANCE)


def test_the_likelihood_is_that_of_a_level_and_an_autoregression():
    rows, scores = np.array([0, 1, 4, 5, 7]), np.random.default_rng(0).normal(size=5)
    carried = np.r_[0, 0.6 ** np.diff(rows)]
    found = persistence._log_likelihoods(scores, np.roll(scores, 1), 0 * rows, carried)
    expected = []
    for level in persistence._GRID:
        correlation = level + (1 - level) * 0.6 ** abs(rows[:, None] - rows)
        variance = scores @ np.linalg.solve(correlation, scores) / 5
        expected.append(multivariate_normal(cov=variance * correlation).logpdf(scores))
    np.testing.assert_allclose(found - found[0], np.subtract(expected, expected[0]), atol=1e-10)


@pytest.mark.parametrize(("level", "memory"), [(0, 0), (0.3, 0), (0, 0.7), (0.4, 0.4)])
def test_levels_and_memory_are_told_apart_despite_blanks(level, memory):
    rng, found = np.random.default_rng(1), []
    for _ in range(30):
        values = noise(rng, (200, 8), level, memory)
        found.append(likeness(np.where(rng.random(values.shape) < 0.15, np.nan, values))[:2])
    assert ((np.array(found) > 0) == (level > 0, memory > 0)).all(1).sum() >= 29
    np.testing.assert_allclose(np.median(found, 0), (level, memory), atol=0.04)


def test_cohorts_of_odd_shapes_get_what_can_be_said():
    rng = np.random.default_rng(0)
    assert likeness(noise(rng, (500, 1), 0, 0)) is None
    long = likeness(noise(rng, (1, 50_000), 0, 0.5))
    assert long.level is None and abs(long.memory - 0.5) < 0.03
    pairs = likeness(noise(rng, (30_000, 2), 0.5, 0))
    assert abs(pairs.level - 0.5) < 0.03 and pairs.memory == 0
    assert likeness(noise(rng, (5000, 8), 0.04, 0.06))[:2] == (0, 0)


def cautions(model, data, monkeypatch):
    monkeypatch.setattr(residuals, "image", lambda *_: None)
    blocks = residuals.residual_checks(Fitted.of(model, data), {}, None)
    return {b.finding.split()[0]: b for b in blocks if isinstance(b, Verdict) and not b.is_sound}


def cohort(level, memory):
    rng = np.random.default_rng(0)
    states = (rng.random((200, 8)) < np.r_[0.4, [0.1] * 7]).cumsum(1) % 2
    logs = 5 * states + noise(rng, states.shape, level, 0)
    for visit in range(1, 8):
        logs[:, visit] += memory * logs[:, visit - 1]
    return ch.Panel.from_arrays(np.exp(logs)[..., None], columns=["my marker"])


@pytest.mark.slow
def test_a_fit_is_told_what_to_write_and_the_line_mends_it(monkeypatch):
    def fitted(margin, data):
        return ch.fit(ch.HMM(ch.Joint({"my marker": margin}), **CHAIN), data, restarts=1).model

    def found(data):
        return cautions(fitted(ch.LogNormal([0, 5], 1), data), data, monkeypatch)

    assert not found(cohort(0, 0))
    differing = found(cohort(0.4, 0))
    assert [*differing] == ["Subjects"] and "for my marker" in differing["Subjects"].evidence
    assert [line for _, line in differing["Subjects"].remedies] == [
        'ch.LogNormal(loc=ch.linear("(1 | id)", random=ch.shared()))',
        "ch.LatentClasses(model, 2)",
    ]
    for _, line in differing["Subjects"].remedies:
        eval(line, {"ch": ch, "model": ch.HMM(ch.Joint({"y": ch.Normal()}), 2)})
    persisting = found(data := cohort(0, 0.5))
    assert "Subjects" not in persisting
    ((_, line),) = persisting["Values"].remedies
    assert line == 'ch.LogNormal(loc=ch.linear("log(lag(`my marker`))"))'
    assert not cautions(fitted(eval(line), data), data, monkeypatch)


def test_the_line_keeps_the_users_family_and_formula():
    cells = {"n": [0, 2, None], "a": [1.0, 2, 3], "b": [1.0, 3, 2], "age": [50, 60, 80]}
    data = ch.Panel.from_frame(cells | {"icu": [0, 1, 1]})
    count = ch.ZeroInflated(ch.Poisson(ch.linear("age", 1.0, {"age": ch.shared(0.0)})), 0.1)
    pair = ch.MultivariateNormal(["a", "b"], loc=[0, 0], covariance=np.eye(2))
    gate = ch.Gated("icu", {0: pair, 1: pair}, [0.5, 0.5])
    fitted = Fitted.of(ch.HMM(ch.Product(ch.Joint({"n": count}), gate), 1, [1], [[1]]), data)
    vars(fitted)["is_visit"] = np.ones(3, bool)
    for column, expected in [
        ("n", 'ch.Poisson(rate=ch.linear("age + log1p(lag(n))", coefficients=ch.shared()))'),
        ("b", 'ch.MultivariateNormal(["a", "b"], "VVA", loc=ch.linear("lag(b)"))'),
        ("icu", 'ch.Gated("icu", branches, probs=ch.linear("C(lag(icu))"))'),
    ]:
        ((words, line),) = remedies.for_memory(fitted, column)
        assert line == expected and ("blank" in words) == (column == "n")
        eval(line, {"ch": ch, "branches": gate.branches})
    ((_, line),) = remedies.for_levels(fitted, "icu")
    assert line == 'ch.LatentClasses(model, 2, varying="emission")'
