"""Every solver with every kind of part, and every pure function under every transform.

python benchmarks/solver_parts.py solvers
python benchmarks/solver_parts.py transforms timed

Nearly all the time goes to compiling, which is why this is not in the test suite. Each model holds
several kinds of part. The exit status is 1 if a check fails.
"""

from typing import Literal

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
import optax
from em_variants import SOLVERS
from jax.flatten_util import ravel_pytree
from problems import Problem

import copulahmm_jax as ch

SUBJECTS, VISITS = 200, 6
app = cyclopts.App(help=__doc__)


def drawn(model: ch.HMM, **roles: str) -> Problem:
    """With uneven gaps, a covariate, weights, and a tenth of the cells blank."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(SUBJECTS), VISITS)
    design = {
        "id": ids,
        "time": rng.integers(1, 4, ids.size).cumsum(),
        "x": rng.normal(size=ids.size),
    }
    table = ch.simulate(model, ch.Panel.from_frame(design, id="id", time="time"))
    columns = list(model.emission.columns)
    table[columns] = table[columns].mask(rng.random(table[columns].shape) < 0.1)
    table = table.assign(w=1 + table["id"] % 2, first=table.groupby("id").cumcount() == 0)
    return Problem(model, ch.Panel.from_frame(table, id="id", time="time", weight="w", **roles))


def timed() -> Problem:
    """ContinuousTime, an endpoint, a shared Clayton copula, a Rounded margin and a fixed value."""
    margins = {
        "a": ch.Rounded(ch.Exponential([1, 0.1]), how="up"),
        "b": ch.Normal(ch.fixed([0, 2], where=[True, False]), 1),
    }
    rates = ch.ContinuousTime([[0, 0.15, 0.02], [0.1, 0, 0.08], [0, 0, 0]])
    emission = ch.Joint(margins, ch.ClaytonCopula(ch.shared(1.5)))
    return drawn(ch.HMM(emission, 2, [0.7, 0.3], rates, ["died"]))


def regressed() -> Problem:
    """linear() in the chain and in a margin, a CDGMM block, and an `after_visit` endpoint."""
    pair = ch.MultivariateNormal(["u", "v"], "EVA", None, [[0, 0], [2, 1]], np.eye(2) + 0.5)
    count = ch.Joint({"n": ch.Poisson(ch.linear("x", [1, 4], {"x": [0.3, -0.2]}))})
    matrix = ch.linear("x", [[0.7, 0.2, 0.1], [0.2, 0.6, 0.2], [0, 0, 1]], {"x": np.zeros((3, 3))})
    died = ch.Endpoint("died", after_visit=True)
    return drawn(ch.HMM(ch.Product(pair, count), 2, [0.6, 0.4], ch.Transitions(matrix), [died]))


def given() -> Problem:
    """A stationary chain and a Gaussian copula, given each subject's first row."""
    margins = {"a": ch.Exponential([1, 0.1]), "b": ch.Normal([0, 2], ch.shared(1))}
    emission = ch.Joint(margins, ch.GaussianCopula([0.5, -0.3]))
    return drawn(ch.HMM(emission, 2, "stationary", [[0.8, 0.2], [0.3, 0.7]]), given="first")


PROBLEMS = {problem.__name__: problem for problem in (timed, regressed, given)}
Name = Literal["timed", "regressed", "given"]


@app.command
def solvers(*names: Name) -> int:
    """All but IFM and ViterbiEM must reach one maximum, and all must converge or refuse `given`."""
    is_sound = True
    every = SOLVERS | {"Direct(sgd)": ch.Direct(optax.sgd(0.3, momentum=0.8))}
    for name in names or PROBLEMS:
        comparison = ch.compare_solvers(*PROBLEMS[name](), every, max_iter=1000)
        runs = comparison.runs.set_index("solver")
        print(
            f"\n## {name}\n\n{runs[['gap', 'passes', 'converged', 'error']].to_string()}",
            flush=True,
        )
        runs = runs[~runs["error"].str.contains("cannot condition")]
        gaps = runs["gap"].drop(["IFM", "ViterbiEM"], errors="ignore")
        is_sound &= runs["converged"].all() and (gaps < 1e-3).all()
    return int(not is_sound)


@app.command
def transforms(*names: Name) -> int:
    """`jit` and `vmap` against plain calls, and derivatives against differences."""
    is_sound = True
    for name in names or PROBLEMS:
        print(f"\n## {name}\n")
        for function, errors in _errors(*PROBLEMS[name]()):
            print(f"{function:20}", *(f"{k} {v:.0e} " for k, v in errors.items()), flush=True)
            is_sound &= all(error < 1e-5 for error in errors.values())
    return int(not is_sound)


def _errors(model: ch.HMM, panel: ch.Panel):
    data, key = ch.prepare(model, panel.subset(panel.ids[:40])), jax.random.key(0)
    x, unravel = ravel_pytree(ch.initialize(model, data, key))
    v = np.random.default_rng(0).normal(size=x.size)

    def error(found, expected) -> float:
        return float(np.abs(found - expected).max() / (1 + np.abs(expected).max()))

    functions = {
        "log_likelihood": lambda m: ch.log_likelihood(m, data),
        "log_jacobian": ch.log_jacobian,
        "per subject": lambda m: ch.log_likelihood(m, data, per="subject"),
        "smoothed": lambda m: ch.smoothed(m, data),
        "filtered": lambda m: ch.filtered(m, data),
        "e_step and m_step": lambda m: ch.m_step(m, ch.e_step(m, data)[0], data),
        "em_step": lambda m: ch.em_step(m, data),
        "viterbi": lambda m: ch.viterbi(m, data),
        "sample_states": lambda m: ch.sample_states(m, data, key),
    }
    for name, function in functions.items():

        def f(x, function=function):
            values = ravel_pytree(function(unravel(x)))[0]
            return values @ np.cos(np.arange(values.size))

        ends = jnp.stack([x + 1e-6 * v, x - 1e-6 * v])
        ahead, behind = map(f, ends)
        errors = {"jit of vmap": error(jax.jit(jax.vmap(f))(ends), np.array([ahead, behind]))}
        if name not in ("viterbi", "sample_states"):
            slope, gradient = (ahead - behind) / 2e-6, jax.jit(jax.grad(f))
            errors["grad"] = error(gradient(x) @ v, slope)
            errors["jvp"] = error(jax.jit(lambda x, f=f: jax.jvp(f, (x,), (v,))[1])(x), slope)
            if name.startswith("log_"):
                bend = (gradient(ends[0]) - gradient(ends[1])) / 2e-6
                errors["hessian"] = error(jax.jit(jax.hessian(f))(x) @ v, bend)
        yield name, errors


if __name__ == "__main__":
    app()
