"""Long sequences, which are cut into pieces, against the recursion on each whole one."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import copulahmm_jax as ch
from tests.oracle import log

LENGTHS, WEIGHTS = [2304, 2304, 700], [1.0, 2.5, 0.5]
INITIAL = [0.3, 0.7, 0]
MATRIX = np.array([[0.99, 0.01, 0], [0, 0.6, 0.4], [0.002, 0.3, 0.698]])


def problem(gap, slope=0.0):
    """With a small `gap` between the means, pieces lean on each other. A large one underflows."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(3).repeat(LENGTHS), "w": np.repeat(WEIGHTS, LENGTHS)})
    table["y"] = rng.normal(gap * rng.integers(3, size=len(table)))
    table["x"] = rng.normal(size=len(table))
    table.loc[1000:1400, "y"] = np.nan
    effect = slope * (MATRIX > 0) * (1 - np.eye(3))
    matrix = ch.linear("x", MATRIX, {"x": effect}) if slope else MATRIX
    emission = ch.Joint({"y": ch.Normal(gap * np.arange(3), 1)})
    model = ch.HMM(emission, None, INITIAL, ch.Transitions(matrix))
    data = ch.prepare(model, ch.Panel.from_frame(table, id="id", weight="w"))
    assert all(group.is_cut for group in data.objective.groups)

    density = np.nan_to_num(stats.norm.logpdf(table.y.to_numpy()[:, None], gap * np.arange(3)))
    moves = special.log_softmax(log(MATRIX) + effect * table.x.to_numpy()[:, None, None], 2)
    rows = table.groupby("id").indices.values()
    return model, data, [(log(INITIAL), moves[own[:-1]], density[own]) for own in rows]


@pytest.mark.parametrize(("gap", "slope"), [(0.05, 0), (1.5, 0), (40, 0), (0.05, 0.5), (40, 0.5)])
def test_posteriors_and_best_paths(gap, slope):
    model, data, raw = problem(gap, slope)
    whole = jax.device_get([ch.inference.forward_backward(*own) for own in raw])
    statistics, total = ch.e_step(model, data)
    assert_allclose(total, np.dot(WEIGHTS, [own.log_likelihood for own in whole]), rtol=1e-12)
    smoothed = np.concatenate([own.smoothed for own in whole])
    assert_allclose(statistics.visits, np.repeat(WEIGHTS, LENGTHS) @ smoothed, rtol=1e-9)
    paths = [ch.inference.viterbi(*own) for own in raw]
    assert_allclose(log_joint(raw, ch.viterbi(model, data)), log_joint(raw, np.concatenate(paths)))
    if slope:
        return
    moves = sum(weight * own.pairwise.sum(0) for weight, own in zip(WEIGHTS, whole, strict=True))
    assert_allclose(statistics.transitions, moves, rtol=1e-8, atol=1e-9)
    assert_allclose(ch.smoothed(model, data), smoothed, atol=1e-9)
    filtered = np.concatenate([own.filtered for own in whole])
    assert_allclose(ch.filtered(model, data), filtered, atol=1e-9)
    assert_allclose(ch.log_likelihood(model, data), total, rtol=1e-12)
    terms = ch.engine.decoding.decode(ch.engine.rows.Viterbi(), model, data)[1]
    assert_allclose(np.sum(terms), log_joint(raw, np.concatenate(paths)), rtol=1e-12)


def log_joint(raw, states):
    total, paths = 0, np.split(np.asarray(states), np.cumsum(LENGTHS)[:-1])
    for weight, (initial, moves, density), path in zip(WEIGHTS, raw, paths, strict=True):
        rows = np.arange(len(path))
        steps = moves[rows[:-1], path[:-1], path[1:]].sum()
        total += weight * (initial[path[0]] + steps + density[rows, path].sum())
    return total


def test_drawn_paths_follow_the_posterior_across_the_cuts():
    model, data, raw = problem(0.05)
    draws = np.array([ch.sample_states(model, data, jax.random.key(n)) for n in range(200)])
    assert all(np.isfinite(log_joint(raw, path)) for path in draws)
    expected = np.asarray(ch.smoothed(model, data))
    seen = (draws[..., None] == np.arange(3)).mean(0)
    assert (abs(seen - expected) <= 5.5 * np.sqrt(expected * (1 - expected) / 200) + 0.01).all()


def test_groups_of_one_shape_draw_their_own_paths():
    model, data, _ = problem(0.05)
    cells = np.concatenate([data.rows.cells, np.asarray(data.rows.cells) + data.objective.n_cells])
    objective = replace(data.objective, groups=2 * data.objective.groups)
    twice = replace(data, objective=objective, rows=data.rows._replace(cells=cells))
    one, other = np.split(np.asarray(ch.sample_states(model, twice, jax.random.key(0))), 2)
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.5


def test_an_impossible_row_is_named():
    emission = ch.Joint({"y": ch.Bernoulli(ch.fixed([0.0, 1.0]))})
    model = ch.HMM(emission, None, [0.5, 0.5], [[0.9, 0.1], [0, 1]])
    y = np.repeat([0.0, 1, 0], [1000, 1000, 500])[:, None]
    with pytest.raises(ch.DataError, match=r"[Rr]ow 2,?000"):
        ch.log_likelihood(model, ch.Panel.from_arrays(y, columns=["y"]))
