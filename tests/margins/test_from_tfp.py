import numpy as np
import pytest

import copulahmm_jax as ch


def test_a_bernoulli_family_scores_only_0_and_1():
    model = ch.HMM(ch.Joint({"y": ch.FromTFP("Bernoulli", probs=0.7)}), 1, [1], [[1]])
    found = ch.log_likelihood(model, ch.Panel.from_frame({"y": [0, 1]}))
    np.testing.assert_allclose(found, np.log(0.3 * 0.7))
    with pytest.raises(ch.DataError, match="Row 1, column 'y'"):
        ch.log_likelihood(model, ch.Panel.from_frame({"y": [0, 2]}))
