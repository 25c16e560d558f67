import itertools
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from copulahmm_jax.analysis.hoeffding import _limit_survival, hoeffding_test
from copulahmm_jax.errors import DataError


def by_definition(x, y):
    n, r, s = len(x), stats.rankdata(x), stats.rankdata(y)
    q = 0.75 + (np.heaviside(x[:, None] - x, 0.5) * np.heaviside(y[:, None] - y, 0.5)).sum(1)
    total = (
        (n - 2) * (n - 3) * ((q - 1) * (q - 2)).sum()
        + ((r - 1) * (r - 2) * (s - 1) * (s - 2)).sum()
        - 2 * (n - 2) * ((r - 2) * (s - 2) * (q - 1)).sum()
    )
    return 30 * total / (n * (n - 1) * (n - 2) * (n - 3) * (n - 4))


def test_matches_hmisc(reference):
    for name, case in json.loads((reference / "hoeffding.json").read_text())["cases"].items():
        result = hoeffding_test(case["x"], case["y"], method="limit")
        assert result.statistic == pytest.approx(case["hmisc_statistic"], abs=1e-12), name
        assert result.pvalue == pytest.approx(case["limit_law_pvalue"], abs=1e-5), name


@pytest.mark.parametrize("levels", [(2, 2), (3, 17), (40, 5), (100, 100), (10**9, 4), (10**9,) * 2])
def test_statistic_matches_its_definition(levels):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(count, size=257) for count in levels)
    result = hoeffding_test(x, y, method="limit")
    assert result.statistic == pytest.approx(by_definition(x, y), abs=1e-13)


def test_large_sample_does_not_overflow():
    x = np.random.default_rng(1).normal(size=100_000)
    result = hoeffding_test(x, np.exp(x))
    assert result.statistic == pytest.approx(1, abs=1e-12)
    assert (result.method, result.pvalue) == ("limit", 0)


@pytest.mark.parametrize(
    "x, y",
    [
        ([0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 2, 2, 1]),  # Drawn as tables.
        ([0, 1, 1, 2, 3, 4, 4], [0, 0, 2, 1, 2, 3, 1]),  # Drawn as shuffles.
    ],
)
def test_permutation_pvalue_matches_enumeration(x, y):
    x, y = np.array(x), np.array(y)
    every = [by_definition(x, np.array(order)) for order in set(itertools.permutations(y))]
    exact = np.mean(np.array(every) >= by_definition(x, y) - 1e-12)
    result = hoeffding_test(x, y, permutations=3000)
    assert result.method == "permutation"
    assert result.pvalue == pytest.approx(exact, abs=0.03)
    assert result.limit_pvalue == hoeffding_test(x, y, method="limit").pvalue


def test_seed_fixes_the_shuffles():
    x, y = np.random.default_rng(2).poisson(3, (2, 40))
    first, again, other = (hoeffding_test(x, y, permutations=499, seed=s) for s in (1, 1, 2))
    assert first == again != other


def test_limit_law_far_tail_follows_its_largest_term():
    others = np.outer(*[np.arange(1.0, 2000)] * 2).ravel()[1:]
    factor = np.exp(-0.5 * np.log1p(-(others**-2)).sum())
    assert _limit_survival(300) == pytest.approx(factor * stats.chi2.sf(600, 1), rel=5e-3, abs=0)
    assert _limit_survival(0.15) == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize(
    "container",
    [
        list,
        lambda values: np.array(values, float),
        lambda values: np.ma.masked_equal([-1 if v is None else v for v in values], -1),
        lambda values: pd.Series(values, dtype="Int64"),
        lambda values: pd.Series([pd.NA if v is None else v for v in values], dtype=object),
        lambda values: pd.to_timedelta(pd.Series(values), unit="D"),
        pl.Series,
    ],
)
def test_incomplete_pairs_are_left_out_and_counted(container):
    result = hoeffding_test(
        container([1, None, 2, 3, 4, 5, 6, 7]), container([2, 9, 1, 4, 3, None, 6, 5])
    )
    assert (result.n, result.n_incomplete) == (6, 2)
    assert result.statistic == hoeffding_test([1, 2, 3, 4, 6, 7], [2, 1, 4, 3, 6, 5]).statistic


@pytest.mark.parametrize(
    "x, message",
    [
        ([1, 2, 3, 4], "x has 4 values and y has 5"),
        ([1, 2, 3, 4, None], "Only 4 of the 5 pairs"),
        ([1, 2, "3", 4, 5], "'3' at position 2"),
        (pl.Series(list("abcde")), "'a' at position 0"),
        (pd.Series(list("abcde"), dtype="category"), "'a' at position 0"),
        ([1, 2, [3, 4], 4, 5], "at position 2"),
        ([7] * 5, "x is 7 in every complete pair"),
        (np.ones((5, 2)), "Pass one column"),
    ],
)
def test_bad_data_is_explained(x, message):
    with pytest.raises(DataError, match=message):
        hoeffding_test(x, [1, 2, 3, 4, 5])


@pytest.mark.parametrize("option", [{"method": "exact"}, {"permutations": 0}])
def test_bad_option_is_explained(option):
    with pytest.raises(ValueError, match="Use "):
        hoeffding_test(range(5), range(5), **option)
