"""One EM iteration in dynamax and in hmmlearn, from the same model on the same data.

Each function returns the iteration, which gives the log-likelihood of the starting model.
"""

import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from workloads import Gaussian

Iteration = Callable[[], float]


def dynamax_iteration(problem: Gaussian) -> Iteration:
    from dynamax.hidden_markov_model import GaussianHMM

    model, x, lengths = problem
    hmm = GaussianHMM(model.n_states, x.shape[1])
    params, properties = hmm.initialize(
        jax.random.key(0),
        initial_probs=model.initial.probs,
        transition_matrix=model.transitions.matrix,
        emission_means=model.emission.loc,
        emission_covariances=model.emission.covariance,
    )
    # dynamax has no ragged input, so it gets one batch for each distinct length.
    starts = lengths.cumsum() - lengths
    batches = [
        jnp.asarray(x[starts[lengths == length, None] + np.arange(length)])
        for length in np.unique(lengths)
    ]

    @jax.jit
    def step(params, batches):
        each = [jax.vmap(lambda y: hmm.e_step(params, y, None))(batch) for batch in batches]
        statistics, log_likelihoods = jax.tree.map(lambda *parts: jnp.concatenate(parts), *each)
        state = hmm.initialize_m_step_state(params, properties)
        return hmm.m_step(params, properties, statistics, state), log_likelihoods.sum()

    return lambda: float(jax.block_until_ready(step(params, batches))[1])


def hmmlearn_iteration(problem: Gaussian, implementation: str) -> Iteration:
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    model, x, lengths = problem
    hmm = GaussianHMM(model.n_states, "full", init_params="", implementation=implementation)
    hmm.n_features = x.shape[1]
    start = {
        "startprob_": model.initial.probs,
        "transmat_": model.transitions.matrix,
        "means_": model.emission.loc,
        "covars_": model.emission.covariance,
    }

    def step() -> float:
        for name, value in start.items():
            setattr(hmm, name, np.array(value))
        # The body of its fit loop, without the checks that fit() makes once.
        statistics, log_likelihood = hmm._do_estep(x, lengths)
        hmm._do_mstep(statistics)
        return log_likelihood

    return step
