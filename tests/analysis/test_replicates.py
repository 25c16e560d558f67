"""A simulated replicate has the design of its data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import copulahmm_jax as ch
from copulahmm_jax.analysis.replicates import simulator

GAP = ch.Censored(ch.Exponential([1, 0.2]), "open")
BRANCHES = {"no": ch.Joint({"gap": GAP}), "yes": ch.Joint({"gap": GAP, "vent": ch.Exponential(1)})}
EMISSION = ch.Gated("icu", BRANCHES, [[0.7, 0.3], [0.4, 0.6]])
MOVES = [[0.7, 0.2, 0.1], [0.2, 0.5, 0.3], [0, 0, 1]]


def replicate(model, table, **roles):
    data = ch.prepare(model, ch.Panel.from_frame(table, id="id", time="time", **roles))
    return simulator(model, data)(np.random.default_rng(1)).source.panel


@pytest.mark.parametrize("after_visit", [False, True])
def test_follow_up_censoring_blanks_and_roles_are_kept(after_visit):
    model = ch.HMM(EMISSION, 2, [0.5, 0.5], MOVES, [ch.Endpoint("died", after_visit)])
    rng = np.random.default_rng(0)
    table = ch.simulate(model, rng.integers(2, 12, 5000))
    table = table.assign(
        open=table.gap > 4,
        gap=table.gap.clip(upper=4).mask(rng.random(len(table)) < 0.2),
        state=table.state.where(table.time == 0),
        first=table.time == 0,
    )
    panel = replicate(model, table, state="state", given="first")
    drawn = panel.to_frame()

    # Plans that ended at each death would give a quarter fewer rows.
    assert_allclose(len(drawn), len(table), rtol=0.03)
    assert_allclose(drawn.died.sum(), table.died.sum(), rtol=0.04)
    assert_allclose(drawn.gap.isna().mean(), table.gap.isna().mean(), atol=0.02)
    assert drawn.gap.max() == 4 and (drawn.open[drawn.gap == 4] == 1).all()
    assert_array_equal(drawn.vent.notna(), drawn.icu == "yes")
    assert_array_equal(panel.given, panel.time == 0)
    assert_array_equal(panel.state >= 0, panel.time == 0)


def test_whole_weights_become_subjects():
    model = ch.HMM(BRANCHES["no"], 2, [0.5, 0.5], np.full((2, 2), 0.5))
    table = pd.DataFrame({"id": [0, 0, 1], "time": [0, 2.5, 7], "gap": [1, None, 2], "open": 0})
    panel = replicate(model, table.assign(w=[2, 2, 1]), weight="w")
    assert panel.time.tolist() == [0, 2.5, 0, 2.5, 7] and (panel.weight == 1).all()
    assert panel.is_blank("gap").tolist() == [False, True, False, True, False]
    assert replicate(model, table.assign(w=[2.5, 2.5, 1]), weight="w").weight.tolist() == [2.5, 1]
    with pytest.raises(ch.DataError, match="weights stand for 3,000,000,000 rows"):
        replicate(model, table.assign(w=1e9), weight="w")
