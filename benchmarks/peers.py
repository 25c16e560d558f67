"""The same jobs in dynamax, in hmmlearn, and in what a researcher would write for a copula.

Each returns its jobs by name. A job returns a number on which all libraries must agree or,
where working that out takes time, a function that gives it.
"""

import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from workloads import Problem

Jobs = dict[str, Callable[[], float]]


def by_length(problem: Problem) -> list[jax.Array]:
    """dynamax has no ragged input, so it gets one batch for each distinct length."""
    _, x, lengths = problem
    starts = lengths.cumsum() - lengths
    return [jnp.asarray(x[starts[lengths == n, None] + np.arange(n)]) for n in np.unique(lengths)]


def checked(function: Callable, summary: Callable, params, batches) -> Callable[[], float]:
    # In one call, the LAPACK solves of several large batches wait on each other for ever.
    takes_turns = len(batches) > 1 and sum(batch.size for batch in batches) > 200_000
    compiled = function if takes_turns else jax.jit(function)
    return lambda: summary(jax.block_until_ready(compiled(params, batches)))


def dynamax(problem: Problem) -> Jobs:
    from dynamax.hidden_markov_model import GaussianHMM

    model, batches = problem.model, by_length(problem)
    hmm = GaussianHMM(model.n_states, problem.x.shape[1])
    params, properties = hmm.initialize(
        jax.random.key(0),
        initial_probs=model.initial.probs,
        transition_matrix=model.transitions.matrix,
        emission_means=model.emission.loc,
        emission_covariances=model.emission.covariance,
    )

    def each(method):
        on_batch = jax.jit(jax.vmap(method, (None, 0)))
        return lambda params, batches: [on_batch(params, batch) for batch in batches]

    e_step, marginal = (
        each(lambda params, y: hmm.e_step(params, y, None)),
        each(hmm.marginal_log_prob),
    )

    @jax.jit
    def m_step(params, parts):
        statistics, terms = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
        state = hmm.initialize_m_step_state(params, properties)
        return terms.sum(), hmm.m_step(params, properties, statistics, state)

    def iteration(params, batches):
        return m_step(params, e_step(params, batches))

    def log_likelihood(params, batches):
        return sum(terms.sum() for terms in marginal(params, batches))

    smoother = each(lambda params, y: hmm.smoother(params, y).smoothed_probs)
    jobs = {
        "iteration": (iteration, lambda result: float(result[0])),
        "gradient": (jax.value_and_grad(log_likelihood), lambda result: float(result[0])),
        "posteriors": (smoother, lambda result: lambda: sum(np.square(r).sum() for r in result)),
        "viterbi": (each(hmm.most_likely_states), lambda result: lambda: sum(map(np.sum, result))),
    }
    return {name: checked(*job, params, batches) for name, job in jobs.items()}


def dynamax_fit(problem: Problem, starts: int = 10, iterations: int = 300) -> Callable[[], float]:
    """dynamax at its fastest: all starts and iterations in one call, after k-means on the host."""
    from dynamax.hidden_markov_model import GaussianHMM

    (batch,), hmm = by_length(problem), GaussianHMM(problem.model.n_states, problem.x.shape[1])
    each = [hmm.initialize(jax.random.key(n), "kmeans", emissions=batch) for n in range(starts)]
    stacked, properties = jax.tree.map(lambda *a: jnp.stack(a), *(p for p, _ in each)), each[0][1]

    def iteration(params, batch):
        statistics, terms = jax.vmap(hmm.e_step, (None, 0, None))(params, batch, None)
        state = hmm.initialize_m_step_state(params, properties)
        return hmm.m_step(params, properties, statistics, state)[0], terms.sum()

    def climb(params, batch):
        return jax.lax.scan(lambda p, _: iteration(p, batch), params, length=iterations)[1][-1]

    climb_all = jax.jit(jax.vmap(climb, (0, None)))
    return lambda: float(np.nanmax(climb_all(stacked, batch)))


def hmmlearn(problem: Problem, implementation: str) -> Jobs:
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    model, x, lengths = problem
    start = {
        "startprob_": model.initial.probs,
        "transmat_": model.transitions.matrix,
        "means_": model.emission.loc,
        "covars_": model.emission.covariance,
    }

    def started() -> GaussianHMM:
        hmm = GaussianHMM(model.n_states, "full", init_params="", implementation=implementation)
        hmm.n_features = x.shape[1]
        for name, value in start.items():
            setattr(hmm, name, np.array(value))
        return hmm

    def iteration() -> float:
        # The body of its fit loop, without the checks that fit() makes once.
        hmm = started()
        statistics, log_likelihood = hmm._do_estep(x, lengths)
        hmm._do_mstep(statistics)
        return log_likelihood

    return {
        "iteration": iteration,
        "posteriors": lambda: np.square(started().predict_proba(x, lengths)).sum,
        "viterbi": lambda: started().predict(x, lengths).sum,
    }


def copula_baseline(problem: Problem) -> Jobs:
    """dynamax's filter around a gated exponential Gaussian copula in TensorFlow Probability."""
    from dynamax.hidden_markov_model import hmm_filter
    from tensorflow_probability.substrates import jax as tfp

    model, tfd = problem.model, tfp.distributions
    branches = model.emission.branches.values()
    params = {
        "initial": model.initial.probs,
        "matrix": model.transitions.matrix,
        "gate": model.emission.probs,
        "rates": jnp.array([[m.rate for m in b.margins.values()] for b in branches]).swapaxes(1, 2),
        "correlation": jnp.array([b.copula.correlation for b in branches]),
    }

    def log_density(params, row):
        branch, y = row[0].astype(int), row[1:]
        margins, normal = tfd.Exponential(params["rates"][branch]), tfd.Normal(*jnp.array([0.0, 1]))
        z = -normal.quantile(jnp.exp(margins.log_survival_function(y).clip(-700)))
        factor = jnp.linalg.cholesky(params["correlation"])[branch]
        copula = tfd.MultivariateNormalTriL(scale_tril=factor).log_prob(z) - normal.log_prob(z).sum(
            -1
        )
        return jnp.log(params["gate"][:, branch]) + margins.log_prob(y).sum(-1) + copula

    def log_likelihood(params, batches):
        def one(rows):
            log_densities = jax.vmap(log_density, (None, 0))(params, rows)
            return hmm_filter(params["initial"], params["matrix"], log_densities).marginal_loglik

        return sum(jax.vmap(one)(batch).sum() for batch in batches)

    gradient = jax.value_and_grad(log_likelihood)
    return {"gradient": checked(gradient, lambda r: float(r[0]), params, by_length(problem))}
