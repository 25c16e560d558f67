"""Many discrete columns in one copula, and the limit on their number."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import copulahmm_jax as ch
from tests.copulas import oracles
from tests.copulas.test_families import FAMILIES, build


@pytest.mark.parametrize(
    ("name", "size", "median", "worst"),
    [("gaussian", 8, 0.005, 0.03), ("t", 3, 0.01, 0.05), ("clayton", 4, 1e-10, 1e-8)],
)
def test_counts_drawn_from_the_model_get_their_boxes(name, size, median, worst):
    copula, law = build(name, size), stats.poisson(2)
    counts = law.ppf(copula.draw_ranks(np.random.default_rng(0), np.ones(8, int), size))
    cells = special.logit(law.cdf(np.stack([counts - 1, counts], 2)))
    cells[0, 1] = oracles.MISSING
    values = {key: each[1] for key, each in FAMILIES[name].values.items()}
    expected = [FAMILIES[name].oracle(row, **values) for row in cells]
    errors = abs(np.asarray(oracles.log_chances(copula, cells, size))[1] - expected)
    assert_allclose(np.median(errors), 0, atol=median)
    assert_allclose(errors, 0, atol=worst)


def test_a_ninth_discrete_column_is_refused():
    margins = {f"x{j}": ch.Bernoulli() for j in range(8)}
    ch.Joint(margins | {"y": ch.Normal()}, ch.GumbelCopula())
    with pytest.raises(ch.ModelError, match=r"at most 8 .* Product"):
        ch.Joint(margins | {"y": ch.ZeroInflated(ch.Gamma())}, ch.GumbelCopula())
