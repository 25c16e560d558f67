"""Ties by group numbers, which need not run along an axis."""

import jax
import numpy as np
import pytest

import copulahmm_jax as ch
from copulahmm_jax.parameters.replacing import replace
from copulahmm_jax.parameters.specs import Spec


def tied(groups, value=None):
    return Spec(value, tie_numbers=np.array(groups))


def build(loc):
    return ch.HMM(ch.Joint({"y": ch.Normal(loc, 1.0)}), 4)


def loc(model):
    return model.emission.margins["y"].loc


def stored(model):
    return model.emission.margins["y"].stored("loc")


def test_a_group_is_one_coordinate_and_pools_its_entries():
    parameter = stored(build(tied([7, 0, 7, 0], [1.0, 2.0, 1.0, 3.0])))
    assert parameter.free.tolist() == [1, 2, 3]
    assert parameter.value.tolist() == [1, 2, 1, 3]
    assert parameter.pool(np.array([1.0, 2, 4, 8])).tolist() == [5, 2, 5, 8]


def test_a_start_is_averaged_over_each_group():
    started = stored(build(tied([1, 2, 2, 1]))).started(np.array([0.0, 1, 3, 8]))
    assert started.value.tolist() == [4, 2, 2, 4]


def test_groups_move_with_the_states_and_survive_a_file(tmp_path):
    model = ch.reorder_states(build(tied([1, 0, 1, 0], [1.0, 2.0, 1.0, 3.0])), [1, 0, 2, 3])
    assert loc(replace(model, loc, [4.0, 5.0, 5.0, 6.0])).tolist() == [4, 5, 5, 6]
    with pytest.raises(ch.ModelError, match="is tied"):
        replace(model, loc, [4.0, 5.0, 4.0, 6.0])
    ch.save(model, tmp_path / "model.json")
    loaded = ch.load(tmp_path / "model.json")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert loc(loaded).tolist() == [2, 1, 1, 3]


def test_the_reference_of_a_row_cannot_be_tied_to_other_entries():
    with pytest.raises(ch.ModelError, match="reference of a row"):
        ch.Initial(tied([1, 1, 0], [0.25, 0.25, 0.5]))
