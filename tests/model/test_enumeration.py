"""Every result by row or subject equals the sum over all paths."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import copulahmm_jax as ch
from tests import oracle
from tests.model import examples

EXACT = {"rtol": 0, "atol": 1e-10}
# All passes read the same densities, so those that are slow to compile go through the filter only.
COPULAS = ["continuous_copula", "one_interval", "two_intervals_and_points", "whole_days"]


@pytest.mark.parametrize("name", examples.MAKERS)
def test_results_equal_path_enumeration(name):
    table = examples.table(name)
    data = ch.prepare(examples.model(name).build(), oracle.panel(table))
    for seed in range(3):
        truth = examples.model(name, seed)
        model, expected = truth.build(), oracle.solve(truth, table)
        by_subject = [expected.by_subject[subject] for subject in data.ids]
        assert_allclose(ch.log_likelihood(model, data, per="subject"), by_subject, **EXACT)
        assert_allclose(ch.log_likelihood(model, data, per="row"), expected.by_row, **EXACT)
        assert_allclose(ch.filtered(model, data), expected.filtered, **EXACT)
        if name not in COPULAS:
            assert_allclose(ch.log_likelihood(model, data), sum(by_subject), **EXACT)
            assert_allclose(ch.smoothed(model, data), expected.smoothed, **EXACT)
            assert_array_equal(ch.viterbi(model, data), expected.viterbi)


@pytest.fixture(scope="module")
def blank_flags():
    """Rows that could be the entry, followed by a visit, a death, or nothing at all."""
    nan = np.nan
    rows = [
        *[(0, 1.0, 0.3, 0), (0, 2.0, nan, nan), (0, 0.5, -1.0, 0)],
        *[(1, 1.0, 0.3, 0), (1, nan, nan, nan), (1, 0.5, nan, 1)],
        *[(2, 1.0, 0.3, 0), (2, 2.0, nan, nan), (2, nan, nan, nan)],
        *[(3, 1.0, 0.3, 0), (3, 2.0, nan, nan), (3, 3.0, nan, nan)],
    ]
    table = pd.DataFrame(rows, columns=["id", "gap", "z", "died"]).assign(time=range(12))
    truth = examples.model("scored_entry")
    return truth.build(), oracle.panel(table), oracle.solve(truth, table)


def test_a_blank_flag_before_the_last_row_is_summed_out(blank_flags):
    model, data, expected = blank_flags
    by_subject = [*expected.by_subject.values()]
    assert_allclose(ch.log_likelihood(model, data, per="subject"), by_subject, **EXACT)
    assert_allclose(ch.smoothed(model, data), expected.smoothed, **EXACT)


def test_filtering_a_blank_flag_does_not_use_later_rows(blank_flags):
    model, data, expected = blank_flags
    assert_allclose(ch.filtered(model, data), expected.filtered, **EXACT)
    assert_allclose(ch.log_likelihood(model, data, per="row"), expected.by_row, **EXACT)


def test_sampled_paths_follow_the_joint_posterior():
    truth, table, n = examples.model("several_endpoints"), examples.table("several_endpoints"), 4000
    model = truth.build()
    data, keys = ch.prepare(model, oracle.panel(table)), jax.random.split(jax.random.key(0), n)
    draws = np.asarray(jax.vmap(lambda key: ch.sample_states(model, data, key))(keys))
    for _, rows in table.sort_values("time").groupby("id"):
        paths, log_joint = truth.paths([truth.log_evidence(r) for r in rows.to_dict("records")])
        codes = np.ravel_multi_index(draws[:, rows.index].T, [len(truth.matrix)] * len(rows))
        counts, posterior = np.bincount(codes, minlength=len(paths)), special.softmax(log_joint)
        low, high = stats.binom.interval(1 - 1e-6, n, posterior)
        assert ((low <= counts) & (counts <= high)).all()
    # Subjects are drawn independently of each other.
    first = draws[:, table.index[table.time == 0]]
    between = np.corrcoef(first[:, first.std(0) > 0.2].T)
    assert abs(between[np.triu_indices_from(between, 1)]).max() < 5 / np.sqrt(n)
