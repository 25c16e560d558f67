"""What a user sees of a model: its text, and the values of a stack of models."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch

EMISSION = ch.Joint({"y": ch.Normal([0, 1], 1)})


@pytest.mark.parametrize("endpoints", [(), ("died",)])
@pytest.mark.parametrize("law", [ch.Transitions, ch.ContinuousTime])
def test_allowed_is_shown_only_where_it_rules_a_move_out(law, endpoints):
    assert "allowed" not in repr(ch.HMM(EMISSION, transitions=law(), endpoints=endpoints))
    forward = law(allowed=np.triu(np.ones((2 + len(endpoints),) * 2)), formula="x")
    model = ch.HMM(EMISSION, transitions=forward, endpoints=endpoints)
    assert eval(repr(model), vars(ch).copy()) == model


def test_a_stack_of_models_reads_back_model_by_model():
    matrices = np.array([[[0.7, 0.3], [0, 1]], [[0.4, 0.6], [0, 1]], [[0.1, 0.9], [0, 1]]])
    models = [ch.HMM(EMISSION, initial=[1, 0], transitions=each) for each in matrices]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    assert_allclose(stack.transitions.matrix, matrices, rtol=1e-6)
    assert repr(stack) == "<HMM, in a stack of shape (3,)>"
    with pytest.raises(ch.ModelError, match=r"stack of 3 models.*jax\.vmap"):
        ch.log_likelihood(stack, ch.Panel.from_frame({"y": [0, 1]}))
