"""Closing rows and deaths in a batch mean what they do in a panel."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch
from tests.follow_up.cohorts import NAMES, bladder, gap, panel, registry, stays, two_states

MATRIX = [[0.7, 0.2, 0.1], [0.2, 0.4, 0.4]]
SCORE = ch.Joint({"score": ch.Normal([-1, 1], 1)})


def in_hospital(**options):
    return ch.episodes(registry(30, in_hospital=1.0), **NAMES, death="expired", **options)


def by_size():
    effects = {"size": [[0, 0.1, 0.2], [0.1, 0, 0.2], [0, 0, 0]]}
    matrix = ch.linear("size", [*MATRIX, [0, 0, 1]], effects)
    return ch.HMM(gap([1 / 30, 1 / 5]), 2, [0.6, 0.4], matrix, two_states().endpoints)


def scored(transitions, endpoint, emission=SCORE):
    return ch.HMM(emission, 2, [0.6, 0.4], transitions, [endpoint])


CASES = {
    "open gaps": lambda: (by_size(), stays(bladder())),
    "deaths at once": lambda: (scored(MATRIX, "died"), in_hospital()),
    "after_visit": lambda: (scored(MATRIX, ch.Endpoint("died", True)), in_hospital()),
    "at once, with an end": lambda: (
        scored(MATRIX, "died", ch.Product(SCORE, gap([1 / 300, 1 / 50]))),
        in_hospital(end="end"),
    ),
    "continuous time": lambda: (
        scored(ch.ContinuousTime(np.array([[0, 2, 1], [2, 0, 3]]) / 1000), "died"),
        stays(registry(30)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_batch_agrees_with_its_panel_however_it_is_built(case):
    model, table = CASES[case]()
    data = panel(table.sort_values(["id", "day"]))
    batch = ch.Batch.from_panel(model, data)
    is_row = np.arange(batch.shape[1]) < np.asarray(batch.lengths)[:, None]

    def results(data):
        functions = ch.filtered, ch.smoothed, ch.viterbi
        return ch.log_likelihood(model, data, per="row"), *(f(model, data) for f in functions)

    def by_hand(batch):
        columns = batch.columns | {"censored": batch.censored * 1.0}
        return results(ch.Batch(columns, lengths=batch.lengths, time=batch.time))

    expected = results(data)
    for found in (results(batch), jax.jit(by_hand)(batch)):
        for got, wanted in zip(found, expected, strict=True):
            assert_allclose(np.asarray(got)[is_row], wanted, rtol=0, atol=1e-10)
    few = data.subset(data.ids[:4])
    assert_allclose(ch.filtered(model, few), expected[1][: few.n_rows], rtol=0, atol=1e-10)
    assert_array_equal(ch.viterbi(model, few), expected[3][: few.n_rows])


def test_an_open_gap_is_filtered_row_by_row_as_in_the_panel():
    model, table = by_size(), stays(bladder()).sort_values(["id", "day"])
    table, probs = table[table.id.isin(table.id.unique()[:12])], []
    assert table.censored.any() and table.died.any()
    for _, rows in table.groupby("id"):
        belief = None
        for row in rows.to_dict("records"):
            belief, _ = ch.filter_step(model, belief, row)
            probs.append(belief.probs)
    assert_allclose(probs, ch.filtered(model, panel(table)), rtol=0, atol=1e-10)
