import numpy as np
import pytest

import copulahmm_jax as ch


@pytest.mark.parametrize("where", [0, 1, [0], [1], [0, 1, 2], [0.5, 0, 1], "first", {0}])
def test_positions_are_not_taken_for_a_mask(where):
    with pytest.raises(ch.ModelError, match="not positions"):
        ch.fixed([0.0, 1.0, 2.0], where=where)


@pytest.mark.parametrize("where", [[False, True, False], [0, 1, 0], np.eye(3)[1]])
def test_a_mask_holds_the_entries_that_it_marks(where):
    assert ch.Poisson(ch.fixed([1, 2, 3], where)).is_live("rate").tolist() == [True, False, True]
