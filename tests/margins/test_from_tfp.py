import jax
import numpy as np
import pytest
from scipy import stats

import copulahmm_jax as ch


@pytest.mark.parametrize("family", ["Bernoulli", "ProbitBernoulli"])
def test_a_bernoulli_family_scores_only_0_and_1(family):
    model = ch.HMM(ch.Joint({"y": ch.FromTFP(family, probs=0.7)}), 1, [1], [[1]])
    found = ch.log_likelihood(model, ch.Panel.from_frame({"y": [0, 1]}))
    np.testing.assert_allclose(found, np.log(0.3 * 0.7))
    with pytest.raises(ch.DataError, match="Row 1, column 'y'"):
        ch.log_likelihood(model, ch.Panel.from_frame({"y": [0, 2]}))


@pytest.mark.parametrize("family", ["VonMises", "BetaQuotient", "NoncentralChi2", "Zipf"])
def test_a_family_that_jax_cannot_differentiate_is_refused_by_name(family):
    with pytest.raises(ch.ModelError, match=f"cannot use {family}"):
        ch.FromTFP(family)


def test_a_skellam_family_has_the_right_gradient_at_negative_counts():
    y, rates = np.array([-3.0, 0, 2]), np.array([2.0, 3])

    def log_probs(rates):
        return jax.vmap(ch.FromTFP("Skellam", rate1=rates[0], rate2=rates[1]).log_prob)(y)

    # The derivative of p(k) is p(k - 1) - p(k) in rate1, and p(k + 1) - p(k) in rate2.
    mass = stats.skellam(*rates).pmf
    expected = np.stack([mass(y - 1), mass(y + 1)]) / mass(y) - 1
    np.testing.assert_allclose(jax.jit(jax.jacfwd(log_probs))(rates).T, expected, rtol=1e-9)


def test_an_inverse_gamma_reaches_down_to_0():
    assert ch.FromTFP("InverseGamma").support == (0, np.inf)


@pytest.mark.parametrize(
    ("family", "parameters", "exact", "y"),
    [
        (
            "BetaBinomial",
            {"total_count": 150, "concentration1": 0.5, "concentration0": 0.8},
            stats.betabinom(150, 0.5, 0.8),
            [0, 40, 70, 149, 150],
        ),
        ("Skellam", {"rate1": 9, "rate2": 4}, stats.skellam(9, 4), [-20, 0, 5, 6, 30]),
        (
            "GammaGamma",
            {"concentration": 2, "mixing_concentration": 0.7, "mixing_rate": 50},
            stats.betaprime(2, 0.7, scale=50),
            [1e-3, 50, 1e6],
        ),
        (
            "NormalInverseGaussian",
            {"loc": 100, "scale": 2, "tailweight": 1.5, "skewness": 0.5},
            stats.norminvgauss(3, 1, 100, 2),
            [96, 100, 101, 108],
        ),
    ],
)
def test_a_family_without_a_cdf_gets_its_tails_from_its_density(family, parameters, exact, y):
    tails = jax.jit(jax.vmap(ch.FromTFP(family, **parameters).log_tails))(np.array(y, float))
    np.testing.assert_allclose(np.exp(tails), [exact.cdf(y), exact.sf(y)], rtol=1e-6)
