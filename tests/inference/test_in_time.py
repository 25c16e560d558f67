"""A long lane that is cut into pieces gives what it gives in one piece."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from copulahmm_jax.inference import blocks, in_time, log_space
from copulahmm_jax.inference.log_space import Lane

STEPS, STATES, LANES = 2101, 3, 2


@jax.jit
def cut_and_whole(block, weights, matrices):
    assert in_time.is_worth_cutting(block)
    block = block if matrices is None else block.with_matrices(matrices)
    cut = blocks.smooth(block, weights, matrices), blocks.best_path(block)
    whole = blocks.smooth_in_log_space(block, weights, matrices)
    doubt = blocks.smooth_in_pieces(block, weights, matrices)[1]
    return cut, (whole, log_space.over_lanes(log_space.best_path, block)), doubt


def random_case(rng, spread, by_row):
    first = rng.random((STEPS, LANES)) < rng.choice([0, 0.002, 0.05])
    first[0] = True
    weights = rng.uniform(0.5, 2, first.size + 1)[first.T.cumsum()].reshape(LANES, STEPS).T
    logits = -3 * rng.random((STATES, STATES, *first.shape * by_row))
    logits[rng.random((STATES, STATES)) < 0.4 * (1 - np.eye(STATES))] = -np.inf
    moves = special.log_softmax(logits, 1)
    emissions = -spread * rng.random((STEPS, STATES, LANES))
    initial = np.array([np.log(0.3), np.log(0.7), -np.inf])
    block = Lane(initial, moves[:, :, 0, 0] if by_row else moves, emissions, first)
    return block, weights, np.exp(moves) if by_row else None


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("spread", [0.01, 0.3, 10, 1000])
def test_smoothing_and_viterbi(spread, by_row):
    n_certified = 0
    for seed in range(12):
        case = random_case(np.random.default_rng(seed), spread, by_row)
        (cut, (path, terms)), (whole, (best, best_terms)), doubt = cut_and_whole(*case)
        n_certified += doubt < 1e-15
        assert_allclose(cut.log_likelihood, whole.log_likelihood, rtol=1e-12)
        assert_allclose(cut.smoothed, whole.smoothed, atol=1e-9, rtol=0)
        matrices = case[2] if by_row else 1
        assert_allclose(cut.slope * matrices, whole.slope * matrices, atol=1e-8, rtol=1e-9)
        assert_array_equal(path, best)
        weights = case[1]
        assert_allclose(np.sum(terms * weights), np.sum(best_terms * weights), rtol=1e-12)
    assert n_certified >= (10 if spread < 1 else 0)
