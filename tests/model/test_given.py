import numpy as np
import pytest
from numpy.testing import assert_allclose

import copulahmm_jax as ch
from tests import oracle


def test_given_rows_are_conditioned_on_and_not_scored():
    model = oracle.model_m()
    table = ch.simulate(model, [1, 5, 3, 4]).assign(given=[1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0])
    terms = np.asarray(ch.log_likelihood(model, ch.Panel.from_frame(table, id="id"), per="row"))
    data = ch.Panel.from_frame(table, id="id", given="given")
    assert_allclose(ch.log_likelihood(model, data, per="row"), terms * (1 - table.given))
    assert_allclose(ch.log_likelihood(model, data), terms @ (1 - table.given))


def test_keeping_only_long_histories_invents_no_state_once_their_first_rows_are_given():
    emission = ch.Joint({"y": ch.Normal(0, 1)})
    truth = ch.HMM(emission, initial=[1], transitions=[[0.7, 0.3]], endpoints=["died"])
    table = ch.simulate(truth, [30] * 3000)
    table = table[table.groupby("id").died.transform(lambda died: (died == 0).sum()) >= 4]
    data = ch.Panel.from_frame(table.assign(early=table.time < 4), id="id", given="early")
    models = {k: ch.HMM(ch.Joint({"y": ch.Normal()}), k, endpoints=["died"]) for k in (1, 2)}
    best = ch.select(models, data, restarts=3).best
    later = table[table.time >= 4]
    assert best.model.n_states == 1 and best.converged and best.n == (later.died == 0).sum()
    assert best.model.transitions.matrix[0, 1] == pytest.approx(later.died.mean(), rel=1e-4)
    assert later.died.mean() == pytest.approx(0.3, abs=0.02)
