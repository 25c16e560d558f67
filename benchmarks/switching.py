"""One EM iteration of an autoregressive HMM against dynamax, and of a mixture against hmmlearn.

Both sides start from the same parameters, and must agree on the log-likelihood before and after
the iteration. Usage: python benchmarks/switching.py [--cpu] [SEQUENCESxLENGTHxSTATESxCOLUMNS ...]
"""

import argparse
import logging
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from timing import side_by_side
from workloads import Shape, parse_shape

import copulahmm_jax as ch

N_COMPONENTS = 3
# An iteration returns a function that gives the log-likelihoods before and after it.
Iteration = Callable[[], Callable[[], list[float]]]


def chain_of(k: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return np.full(k, 1 / k), 0.7 * np.eye(k) + 0.3 * rng.dirichlet(np.full(k, 5), k)


def covariances(shape: tuple[int, ...], d: int, rng: np.random.Generator) -> np.ndarray:
    roots = rng.normal(size=(*shape, d, d)) / np.sqrt(d)
    return roots @ roots.mT + np.eye(d) / 2


def ours(model: ch.HMM, shape: Shape, rng: np.random.Generator) -> tuple[Iteration, np.ndarray]:
    """Return our iteration on a draw from the model, and that as [sequences, steps, columns]."""
    columns, lengths = list(model.emission.columns), shape.lengths(rng)
    x = ch.simulate(model, lengths, seed=0)[columns].to_numpy(float)
    data = ch.prepare(model, ch.Panel.from_arrays(x, lengths, columns))

    def iteration():
        following, before = jax.block_until_ready(ch.em_step(model, data))
        return lambda: [float(before), float(ch.log_likelihood(following, data))]

    return iteration, x.reshape(len(lengths), -1, len(columns))


def autoregressive(shape: Shape) -> dict[str, Iteration]:
    from dynamax.hidden_markov_model import LinearAutoregressiveHMM

    rng, k, d = np.random.default_rng(0), shape.states, shape.columns
    (initial, matrix), covariance = chain_of(k, rng), covariances((k,), d, rng)
    biases = 2 * rng.normal(size=(k, d))
    weights = 0.5 * np.eye(d)[None] + 0.2 * rng.normal(size=(k, d, d)) / np.sqrt(d)
    slopes = {f"lag(x{j})": weights[..., j] for j in range(d)}
    loc = ch.linear(" + ".join(slopes), biases, slopes)
    emission = ch.MultivariateNormal([f"x{j}" for j in range(d)], loc=loc, covariance=covariance)
    own, x = ours(ch.HMM(emission, k, initial, matrix), shape, rng)

    hmm = LinearAutoregressiveHMM(k, d, 1, 1.0, 1.0)
    values = map(jnp.asarray, (initial, matrix, weights, biases, covariance))
    params, properties = hmm.initialize(jax.random.key(0), "prior", *values)
    # Its own inputs would score the first row against a lag of zeros.
    scored, lags = jnp.asarray(x[:, 1:]), jnp.asarray(x[:, :-1])

    @jax.jit
    def step(params, scored, lags):
        statistics, terms = jax.vmap(hmm.e_step, (None, 0, 0))(params, scored, lags)
        state = hmm.initialize_m_step_state(params, properties)
        return hmm.m_step(params, properties, statistics, state)[0], terms.sum()

    def iteration():
        following, before = jax.block_until_ready(step(params, scored, lags))
        return lambda: [float(before), float(step(following, scored, lags)[1])]

    return {"ours": own, "dynamax": iteration}


def mixture(shape: Shape) -> dict[str, Iteration]:
    from hmmlearn.hmm import GMMHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    rng, k, d = np.random.default_rng(0), shape.states, shape.columns
    (initial, matrix), covariance = chain_of(k, rng), covariances((k, N_COMPONENTS), d, rng)
    means = 2 * rng.normal(size=(k, N_COMPONENTS, d))
    shares, columns = rng.dirichlet(np.full(N_COMPONENTS, 10), k), [f"x{j}" for j in range(d)]
    components = [
        ch.MultivariateNormal(columns, loc=means[:, m], covariance=covariance[:, m])
        for m in range(N_COMPONENTS)
    ]
    emission = ch.Mixture(components, N_COMPONENTS, shares)
    own, x = ours(ch.HMM(emission, k, initial, matrix), shape, rng)
    rows, lengths = x.reshape(-1, d), np.full(len(x), x.shape[1])

    def peer(implementation: str) -> Iteration:
        hmm = GMMHMM(k, N_COMPONENTS, covariance_type="full", implementation=implementation)
        start = {"startprob_": initial, "transmat_": matrix, "weights_": shares}
        start |= {"means_": means, "covars_": covariance}
        vars(hmm).update(start)
        hmm._check()

        def iteration():
            # The body of its fit loop, without the checks that fit() makes once.
            vars(hmm).update(start)
            statistics, before = hmm._do_estep(rows, lengths)
            hmm._do_mstep(statistics)

            def both():
                # It takes each scatter about the old mean, and EM about the new one.
                shift = hmm.means_ - means
                hmm.covars_ = hmm.covars_ - shift[..., None] * shift[..., None, :]
                return [before, hmm.score(rows, lengths)]

            return both

        return iteration

    return {"ours": own} | {f"hmmlearn ({name})": peer(name) for name in ("log", "scaling")}


MODELS = {"autoregressive": autoregressive, "mixture": mixture}


def cpu_seconds(call: Iteration, seconds: float) -> float:
    """Return the mean CPU time of a call, over all threads."""
    began, count = time.process_time(), 0
    while not count or time.process_time() - began < seconds:
        call()
        count += 1
    return (time.process_time() - began) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["250x20x3x2", "5000x20x4x4"])
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=[*MODELS])
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    print("| Model | Shape | Ours | Peer | Its time | Ratio |\n|---|---|---|---|---|---|")
    for build in map(MODELS.__getitem__, options.models):
        for name in options.shapes:
            calls = build(parse_shape(name))
            answers = {who: call()() for who, call in calls.items()}
            for who, answer in answers.items():
                np.testing.assert_allclose(answer, answers["ours"], rtol=1e-8, err_msg=who)
            if options.cpu:
                times = {who: cpu_seconds(call, options.seconds) for who, call in calls.items()}
            else:
                times = {who: t.warm for who, t in side_by_side(calls, options.seconds).items()}
            own, peer = times.pop("ours"), min(times, key=times.__getitem__)
            print(
                f"| {build.__name__} | {name} | {1e3 * own:.2f} ms | {peer} | "
                f"{1e3 * times[peer]:.2f} ms | {times[peer] / own:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
