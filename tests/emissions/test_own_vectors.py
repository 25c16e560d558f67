"""A user's emission whose parameters are vectors and a matrix."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal
from numpy.testing import assert_allclose
from scipy import stats

import copulahmm_jax as ch


class Mixture(ch.AbstractEmission):
    columns = ("a", "b")
    weights: jax.Array = ch.parameter(ch.simplex)
    loc: jax.Array = ch.parameter(ch.real_vector)
    scale: jax.Array = ch.parameter(ch.positive_vector)
    correlation: jax.Array = ch.parameter(ch.correlation)

    def log_prob(self, y):
        covariance = self.scale[:, None] * self.correlation * self.scale
        parts = multivariate_normal.logpdf(y, jnp.stack([self.loc, -self.loc]), covariance)
        return jax.nn.logsumexp(parts, b=self.weights)


def test_each_state_scores_with_its_own_vectors():
    locs, correlations = np.array([[0.5, 1], [4, -2]]), [0.2, -0.7]
    emission = Mixture([0.9, 0.1], locs, [1, 3], correlations)
    model = ch.HMM(emission, initial=[0.3, 0.7], transitions=np.full((2, 2), 0.5))
    assert model.n_parameters == 3 + 2 * (1 + 2 + 2 + 1)

    y = np.array([1.0, -0.5])
    densities = [
        stats.multivariate_normal(loc, [[1, 3 * r], [3 * r, 9]]).pdf([y, -y]) @ [0.9, 0.1]
        for loc, r in zip(locs, correlations, strict=True)
    ]
    found = ch.log_likelihood(model, ch.Panel.from_arrays(y[None], columns=["a", "b"]))
    assert_allclose(found, np.log(np.dot([0.3, 0.7], densities)), rtol=1e-10)
