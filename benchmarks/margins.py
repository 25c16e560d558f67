"""Each margin beside a TensorFlow Probability baseline, and the study of open follow-up.

python benchmarks/margins.py speed
python benchmarks/margins.py speed Gamma Beta --cpu
python benchmarks/margins.py follow-up
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from dynamax.hidden_markov_model import hmm_filter
from tensorflow_probability.substrates.jax import distributions as tfd

import copulahmm_jax as ch

STATES, LENGTH = 4, 10
app = cyclopts.App()


class Family(NamedTuple):
    """Our margin, and the baseline's log density of a value and a flag, from the same arguments."""

    ours: Callable[..., ch.AbstractMargin]
    baseline: Callable[..., jax.Array]
    parameters: tuple[float, ...]


def plain(law: Callable[..., Any]) -> Callable[..., jax.Array]:
    return lambda y, flag, *parameters: law(*parameters).log_prob(y)


def three_levels(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.stack([a, b, 1 - a - b], -1)


def rounded_up(y: jax.Array, flag: jax.Array, *parameters: Any) -> jax.Array:
    law = tfd.Gamma(*parameters)
    return jnp.log(law.cdf(y) - jnp.where(y > 1, law.cdf(jnp.maximum(y - 1, 1)), 0))


def censored(y: jax.Array, flag: jax.Array, *parameters: Any) -> jax.Array:
    law = tfd.Weibull(*parameters)
    return jnp.where(flag > 0, law.log_survival_function(jnp.where(flag, y, 1)), law.log_prob(y))


def inflated(y: jax.Array, flag: jax.Array, rate: jax.Array, probs: jax.Array) -> jax.Array:
    return jnp.log((y == 0) * probs + (1 - probs) * tfd.Poisson(rate).prob(y))


FAMILIES = {
    "Normal": Family(ch.Normal, plain(tfd.Normal), (5, 2)),
    "LogNormal": Family(ch.LogNormal, plain(tfd.LogNormal), (2, 0.5)),
    "Exponential": Family(ch.Exponential, plain(tfd.Exponential), (0.1,)),
    "Gamma": Family(ch.Gamma, plain(tfd.Gamma), (2, 0.1)),
    "Weibull": Family(ch.Weibull, plain(tfd.Weibull), (1.5, 30)),
    "StudentT": Family(ch.StudentT, plain(tfd.StudentT), (5, 5, 2)),
    "Beta": Family(ch.Beta, plain(tfd.Beta), (2, 5)),
    "Bernoulli": Family(ch.Bernoulli, plain(lambda p: tfd.Bernoulli(probs=p)), (0.5,)),
    "Categorical": Family(
        lambda *p: ch.Categorical(three_levels(*p)),
        plain(lambda *p: tfd.Categorical(probs=three_levels(*p))),
        (0.2, 0.4),
    ),
    "Poisson": Family(ch.Poisson, plain(tfd.Poisson), (6,)),
    "NegativeBinomial": Family(
        ch.NegativeBinomial,
        plain(lambda mean, count: tfd.NegativeBinomial(count, jnp.log(mean / count))),
        (6, 2),
    ),
    "FromTFP(Gumbel)": Family(
        lambda loc, scale: ch.FromTFP(tfd.Gumbel, loc=loc, scale=scale), plain(tfd.Gumbel), (5, 2)
    ),
    "Rounded(Gamma)": Family(lambda *p: ch.Rounded(ch.Gamma(*p), how="up"), rounded_up, (2, 0.1)),
    "Censored(Weibull)": Family(
        lambda *p: ch.Censored(ch.Weibull(*p), "flag"), censored, (1.5, 30)
    ),
    "ZeroInflated(Poisson)": Family(
        lambda rate, probs: ch.ZeroInflated(ch.Poisson(rate), probs), inflated, (6, 0.3)
    ),
}


def gradients(family: Family, sequences: int) -> list[Callable[[], float]]:
    """Our log-likelihood with its gradient, and the baseline's."""
    parameters = [value * np.linspace(0.7, 1.2, STATES) for value in family.parameters]
    initial, matrix = np.full(STATES, 1 / STATES), 0.7 * np.eye(STATES) + 0.3 / STATES
    model = ch.HMM(ch.Joint({"y": family.ours(*parameters)}), STATES, initial, matrix)
    table = ch.simulate(model, [LENGTH] * sequences).assign(flag=lambda t: t.time == LENGTH - 1)
    data = ch.prepare(model, ch.Panel.from_frame(table, id="id"))
    cells = [jnp.asarray(table[c].to_numpy(float).reshape(-1, LENGTH, 1)) for c in ("y", "flag")]

    @jax.jit
    @jax.value_and_grad
    def baseline(leaves: list[Any], cells: list[jax.Array]) -> jax.Array:
        def one(y: jax.Array, flag: jax.Array) -> jax.Array:
            return hmm_filter(*leaves[:2], family.baseline(y, flag, *leaves[2:])).marginal_loglik

        return jax.vmap(one)(*cells).sum()

    ours = jax.jit(jax.value_and_grad(ch.log_likelihood))
    return [
        lambda: float(jax.block_until_ready(ours(model, data))[0]),
        lambda: float(jax.block_until_ready(baseline([initial, matrix, *parameters], cells))[0]),
    ]


@app.command
def speed(*names: str, sequences: int = 20_000, repeats: int = 5, cpu: bool = False) -> None:
    """Print the first and the best later time of the log-likelihood with its gradient.

    Args:
        names: By default, every margin.
        sequences: Of 10 rows each.
        repeats: Warm calls.
        cpu: Count CPU time, for a busy machine.
    """
    clock = time.process_time if cpu else time.perf_counter

    def timed(call: Callable[[], float]) -> tuple[float, float]:
        began = clock()
        return call(), clock() - began

    print("| Margin | Cold, s | Baseline cold, s | Warm, ns a row | Baseline warm | Times faster |")
    print("|---" * 6 + "|")
    for name in names or FAMILIES:
        calls = gradients(FAMILIES[name], sequences)
        (ours, cold), (theirs, their_cold) = map(timed, calls)
        if not math.isclose(ours, theirs, rel_tol=1e-8):
            raise SystemExit(f"{name}: the baseline gives {theirs}, and we {ours}.")
        rounds = [[timed(call)[1] for call in calls] for _ in range(repeats)]
        warm, their_warm = np.min(rounds, 0) * 1e9 / (sequences * LENGTH)
        cells = f"{cold:.1f} | {their_cold:.1f} | {warm:.0f} | {their_warm:.0f}"
        print(f"| `{name}` | {cells} | {their_warm / warm:.1f} |", flush=True)


def admissions(patients: int, days: float, mean: float, risk: float, seed: int) -> pd.DataFrame:
    """Stays of no length, where each gap ends in death with probability `risk`."""
    rng = np.random.default_rng(seed)
    ends = rng.exponential(mean, (patients, 40)).cumsum(1)
    is_fatal = (rng.random(ends.shape) < risk) & (ends < days)
    death = np.where(is_fatal, ends, np.inf).min(1)
    starts = np.pad(ends, ((0, 0), (1, 0)))
    patient, visit = np.nonzero(starts < np.minimum(death, days)[:, None])
    table = pd.DataFrame({"id": patient, "in": starts[patient, visit], "death": death[patient]})
    return table.assign(out=table["in"]).replace(np.inf, np.nan)


@app.command
def follow_up(patients: int = 12_000, days: float = 1630, mean: float = 300, seed: int = 0) -> None:
    """Print the estimates from a cohort's raw admissions, with its open gaps and without them."""
    for risk in (0, 0.15):
        raw = admissions(patients, days, mean, risk, seed)
        table = ch.episodes(raw, id="id", start="in", stop="out", death="death", end=days)
        gap = ch.Joint({"gap": ch.Censored(ch.Exponential(), right_flag="censored")})
        model = ch.HMM(gap, 1, endpoints=[ch.Endpoint("died", emission=gap)] if risk else [])
        for title, rows in {"open": table, "dropped": table[table.censored == 0]}.items():
            data = ch.Panel.from_frame(rows, id="id", time="day")
            fitted: Any = ch.fit(model, data, restarts=1).model
            found = 1 / float(fitted.emission.margins["gap"].margin.rate[0])
            death = 1 - float(fitted.transitions.matrix[0, 0])
            print(f"true risk {risk}, last gaps {title}: mean gap {found:.1f}, risk {death:.3f}")


if __name__ == "__main__":
    app()
