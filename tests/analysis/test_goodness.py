"""The test of fit. Its size and power over many data sets are in benchmarks/copula_choice.py."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.analysis.goodness import distances


def test_the_distances_are_their_integrals():
    rng = np.random.default_rng(0)
    u, weights, follows = rng.random((60, 2)), rng.uniform(0.5, 2, 60), np.arange(60) % 4 > 0
    u[:, 1] = np.where(np.arange(60) % 7, u[:, 0] ** 3, np.nan)
    earlier = np.where(follows[:, None], np.roll(u, 1, 0), np.nan)

    def integral(*columns):
        seen = ~np.isnan(columns).any(0)
        own, w = np.array(columns)[:, seen, None], weights[seen]
        # ∫ e_i(a) e_j(a) da, in closed form.
        kernels = 1 / 3 + (own**2 + own.mT**2) / 2 - np.maximum(own, own.mT)
        return w @ (6 * kernels).prod(0) @ w / (w @ w)

    expected = [*map(integral, u.T), integral(*u.T), *map(integral, u.T, earlier.T)]
    # The cosines that are left out add about 0.05 for each column.
    assert_allclose(distances(u, weights, follows), expected, rtol=0.02, atol=0.15)


def fitted(table, **roles):
    model = ch.HMM(ch.Joint({"y": ch.Poisson(3.0)}), 1, [1], [[1]])
    return ch.fit(model, ch.Panel.from_frame(table, id="id", **roles))


@pytest.fixture(scope="module")
def counts():
    y = np.random.default_rng(1).poisson(3, 200).astype(float)
    return pd.DataFrame({"id": np.arange(200) // 10, "y": np.where(np.arange(200) % 9, y, np.nan)})


def test_it_keeps_the_true_model_and_says_what_is_wrong_with_others(counts):
    test = ch.goodness_of_fit(fitted(counts), 19)
    assert isinstance(test, ch.GoodnessOfFit)
    assert test.pvalue == (1 + (test.replicates >= test.statistic).sum()) / 20 > 0.05
    assert list(test.table.part) == ["y", "y, previous y"] and not test.failures
    # A seed's first replicates do not depend on how many follow.
    assert_allclose(ch.goodness_of_fit(fitted(counts), 3).replicates, test.replicates[:3])

    assert ch.goodness_of_fit(fitted(counts.assign(y=3 * counts.y)), 19).pvalue == 0.05
    in_order = counts.assign(y=counts.y.mask(counts.y.notna(), np.sort(counts.y.fillna(3))))
    assert ch.goodness_of_fit(fitted(in_order), 19).table.pvalue[1] == 0.05


def test_whole_weights_stand_for_copies_of_subjects(counts):
    half = counts[:100]
    twice = pd.concat([half.assign(id=2 * half.id + copy) for copy in (0, 1)])
    weighted, spelled_out = fitted(half.assign(w=2), weight="w"), fitted(twice)
    assert_allclose(
        *(ch.goodness_of_fit(fit, 2).statistic for fit in (weighted, spelled_out)), 1e-3
    )


def test_it_needs_a_fit_and_replicates(counts):
    fit = fitted(counts)
    with pytest.raises(ch.ModelError, match="Expected a Fit"):
        ch.goodness_of_fit(fit.model)
    with pytest.raises(ch.ModelError, match="replicates"):
        ch.goodness_of_fit(fit, 0)
