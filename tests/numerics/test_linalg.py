import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from copulahmm_jax.numerics import linalg


@pytest.mark.parametrize("size", [2, 6])
def test_a_factor_its_inverse_and_their_slopes_are_numpys(size):
    root, step = np.random.default_rng(0).normal(size=(2, 3, size, size))
    matrix, step = root @ root.mT + np.eye(size), step + step.mT

    def ours(matrix):
        return linalg.invert_lower(linalg.cholesky(matrix))

    def theirs(matrix):
        return np.linalg.inv(np.linalg.cholesky(matrix))

    found, slope = jax.jit(lambda: jax.jvp(ours, (matrix,), (step,)))()
    assert_allclose(found, theirs(matrix), atol=1e-14)
    differences = (theirs(matrix + 1e-6 * step) - theirs(matrix - 1e-6 * step)) / 2e-6
    assert_allclose(slope, differences, atol=1e-7)


def test_a_pass_over_the_data_calls_no_lapack():
    """Batched calls on all cores at once deadlock XLA's threads."""
    margins = dict.fromkeys("abc", ch.Bernoulli(0.5))
    normal = ch.MultivariateNormal([*"def"], loc=0, covariance=np.eye(3))
    emission = ch.Product(ch.Joint(margins, ch.GaussianCopula(np.eye(3))), normal)
    model = ch.HMM(emission, 1, [1], [[1]])
    data = ch.prepare(model, ch.Panel.from_arrays(np.eye(6), columns=[*"abcdef"]))
    text = jax.jit(lambda model: ch.log_likelihood(model, data)).lower(model).as_text()
    assert "lapack" not in text
