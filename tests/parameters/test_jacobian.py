import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import copulahmm_jax as ch


def test_log_jacobian_is_that_of_finite_differences():
    correlation = [
        [[1, 0.5, -0.2], [0.5, 1, 0.3], [-0.2, 0.3, 1]],
        np.eye(3),
        0.6 + 0.4 * np.eye(3),
    ]
    margins = {
        "a": ch.Normal([0, 1, 2], ch.shared(2.0)),
        "b": ch.Exponential(ch.linear("x", [1, 2, 3], {"x": [0.1, -0.2, 0.05]})),
        "c": ch.Bernoulli([0.1, 0, 0.7]),
    }
    copula = ch.GaussianCopula(ch.fixed(correlation, where=[False, True, False]))
    matrix = [[0.5, 0.3, 0.2], [0, 0.6, 0.4], [0.1, 0.2, 0.7]]
    matrix = ch.fixed(matrix, where=[[False, True, False], [False] * 3, [False] * 3])
    model = ch.HMM(ch.Joint(margins, copula), initial=[0.2, 0.3, 0.5], transitions=matrix)
    table = {"a": [0, 1, 2.0], "b": [1, 3, 2.0], "c": [0, 1, 0], "x": [3, 9, 20.0]}
    model = ch.initialize(model, ch.Panel.from_frame(table), jax.random.key(0))
    leaves, unravel = ravel_pytree(model)

    @jax.jit
    def natural(leaves):
        at = unravel(leaves)
        a, b, c = at.emission.margins.values()
        return jax.numpy.concatenate(
            [
                at.initial.probs[:2],
                at.transitions.matrix[[0, 1, 2, 2], [0, 2, 1, 2]],
                a.loc,
                a.scale[:1],
                b.rate.baseline,
                b.rate.coefficients["x"],
                c.probs[::2],
                at.emission.copula.correlation[::2, [0, 0, 1], [1, 2, 2]].ravel(),
            ]
        )

    steps = 1e-6 * np.eye(model.n_parameters)
    slopes = [(natural(leaves + h) - natural(leaves - h)) / 2e-6 for h in steps]
    assert ch.log_jacobian(model) == pytest.approx(np.linalg.slogdet(slopes)[1], abs=1e-6)


def test_log_jacobian_and_its_gradient_are_exact_where_a_probability_rounds_to_one():
    margin = ch.HMM(ch.Joint({"y": ch.Bernoulli(0.5)}), 1).emission
    far = jax.tree.map(lambda leaf: leaf + 800, margin)
    value, gradient = jax.value_and_grad(ch.log_jacobian)(far)
    assert value == -800 and ravel_pytree(gradient)[0].tolist() == [-1]
