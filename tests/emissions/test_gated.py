"""An observed column that picks the branch."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import copulahmm_jax as ch


def gated(levels=(1, 0)):
    branches = [ch.Joint({"y": ch.Normal(loc, 1.0)}) for loc in (0.0, 2.0)]
    emission = ch.Gated("icu", dict(zip(levels, branches, strict=True)), [0.25, 0.75])
    return ch.HMM(emission, 1, [1], [[1]])


def panel(gates, y=(0.5, 1.0, 3.0, np.nan, np.nan, -1.0)):
    return ch.Panel.from_frame(pd.DataFrame({"icu": gates, "y": y}))


@pytest.mark.parametrize(
    ("levels", "gates"),
    [
        ((1, 0), [1, 0, np.nan, 1, np.nan, 0]),
        ((1, 0), [True, False, None, True, None, False]),
        ((1, 0), pd.array([1, 0, None, 1, None, 0], "Int64")),
        (("z", "a"), ["z", "a", None, "z", None, "a"]),
        (("z", "a"), pd.Categorical(["z", "a", None, "z", None, "a"])),
    ],
)
def test_probs_follow_the_written_order_and_a_blank_gate_sums(levels, gates):
    first, second = (p * stats.norm(loc).pdf([0.5, 1, 3, -1]) for p, loc in [(0.25, 0), (0.75, 2)])
    expected = [first[0], second[1], first[2] + second[2], 0.25, 1, second[3]]
    got = ch.log_likelihood(gated(levels), panel(gates), per="row")
    assert_allclose(np.exp(got), expected, rtol=1e-12)


def test_a_step_shares_a_blank_gate_between_the_branches():
    y = np.array([0.5, 1.0, 3.0, 1.2, 0.1, -1.0])
    first, second = 0.25 * stats.norm.pdf(y), 0.75 * stats.norm.pdf(y, 2)
    gates = np.array([1, 0, np.nan, 1, np.nan, 0])
    share = np.where(np.isnan(gates), first / (first + second), gates)
    emission = ch.em_step(gated(), panel(gates, y))[0].emission
    assert_allclose(emission.probs, [[share.mean(), 1 - share.mean()]], rtol=1e-12)
    for level, weights in [(1, share), (0, 1 - share)]:
        margin = emission.branches[level].margins["y"]
        assert_allclose(margin.loc, np.average(y, weights=weights), rtol=1e-12)
        assert_allclose(margin.scale**2, np.cov(y, aweights=weights, ddof=0), rtol=1e-12)


def test_a_branch_without_rows_keeps_its_parameters():
    emission = ch.em_step(gated(), panel([1] * 6))[0].emission
    unused = emission.branches[0].margins["y"]
    assert_allclose([unused.loc, unused.scale], [[2], [1]])
    assert 0 < emission.probs[0, 1] < 1e-6


def test_a_value_is_checked_against_its_own_branch_only():
    branches = {0: ch.Joint({"y": ch.Normal(0.0, 1.0)}), 1: ch.Joint({"y": ch.Exponential(2.0)})}
    model = ch.HMM(ch.Gated("icu", branches, [0.5, 0.5]), 1, [1], [[1]])
    got = ch.log_likelihood(model, panel([0, 1], [-1.0, 1.0]), per="row")
    assert_allclose(got, np.log(0.5) + np.array([stats.norm.logpdf(-1), np.log(2) - 2]))
    # Only one branch can have emitted a negative value, so the blank gate is that branch.
    got = ch.log_likelihood(model, panel([np.nan, 1], [-1.0, 1.0]), per="row")
    assert_allclose(got[0], np.log(0.5) + stats.norm.logpdf(-1))
