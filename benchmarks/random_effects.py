"""Random effects: beside lme4, on large data, and in two simulation studies.

    python benchmarks/random_effects.py glmer      # needs Rscript with lme4 2, which has the data
    python benchmarks/random_effects.py memory     # reads Linux's count of resident memory
    python benchmarks/random_effects.py selection
    python benchmarks/random_effects.py coins

For R: micromamba create -n R -c conda-forge "r-lme4>=2"
"""

import io
import subprocess
import sys
import time

import numpy as np
import pandas as pd
from scale import megabytes

import copulahmm_jax as ch

# For each of lme4's data sets: a frame with `y`, `id` and covariates, and the fixed terms.
TRIALS = {
    "toenail": (
        'y = 1 * (outcome == "moderate or severe"), id = patientID, treatment, month = time',
        "treatment * month",
    ),
    "VerbAgg": (
        'y = 1 * (r2 == "Y"), id, anger = Anger / 10, Gender, situ',
        "anger + Gender + situ",
    ),
}
# glmer gets the fewest of these nodes that bring its log-likelihood within 0.001 of the limit.
R_PROGRAM = """
suppressMessages(library(lme4))
d <- with({name}, data.frame({columns}))
run <- function(nodes) {{
  spent <- system.time(fit <- glmer(y ~ {terms} + (1 | id), d, binomial, nAGQ = nodes))
  c(nodes = nodes, log_likelihood = logLik(fit), wall = spent[["elapsed"]])
}}
limit <- run(100)[2]
nodes <- Find(function(n) abs(run(n)[2] - limit) < 1e-3, c(3, 5, 7, 10, 15, 25, 35, 50, 100))
write.csv(d, stdout(), row.names = FALSE)
cat("\\n")
write.csv(t(sapply(rep(nodes, 5), run)), stdout(), row.names = FALSE)
"""


def beside_glmer() -> None:
    """Time warm default fits from the table. Both sides include their standard errors."""
    for name, (columns, terms) in TRIALS.items():
        program = R_PROGRAM.format(name=name, columns=columns, terms=terms)
        written = subprocess.check_output(["Rscript", "-e", program], text=True)
        table, theirs = (pd.read_csv(io.StringIO(text)) for text in written.split("\n\n"))
        model, times = (
            ch.HMM(ch.Joint({"y": ch.Bernoulli(ch.linear(f"{terms} + (1 | id)"))}), 1),
            [],
        )
        for _ in range(6):
            began = time.perf_counter()
            fit = ch.fit(model, ch.Panel.from_frame(table, id="id"))
            fit.parameters(method="delta")
            times.append(time.perf_counter() - began)
        ours, (nodes, log_likelihood, wall) = np.median(times[1:]), theirs.median()
        print(f"{name}: {fit.log_likelihood:.4f} in {ours:.3f} s, after a first {times[0]:.1f} s")
        print(
            f"  glmer, {nodes:.0f} nodes: {log_likelihood:.4f} in {wall:.3f} s, {wall / ours:.1f}x"
        )


def levels(n_states: int, formula: str = "(1 | id)", **values: object) -> ch.HMM:
    """Return a model of one normal column with a random level that all states share."""
    loc = ch.linear(formula, **({"random": ch.shared()} | values))
    return ch.HMM(ch.Joint({"y": ch.Normal(loc)}), n_states)


def simulated(n_states: int, n_subjects: int, n_visits: int, seed: int) -> pd.DataFrame:
    """Return rows whose states are 2 apart, with a level of sd 1 and noise of sd 0.5."""
    loc = ch.linear("(1 | id)", 2.0 * np.arange(n_states), random=ch.shared(1.0))
    matrix = 0.7 * np.eye(n_states) + 0.3 / n_states
    first = np.full(n_states, 1 / n_states)
    truth = ch.HMM(ch.Joint({"y": ch.Normal(loc, 0.5)}), n_states, first, matrix)
    return ch.simulate(truth, [n_visits] * n_subjects, seed=seed)


def memory() -> None:
    panel, began = ch.Panel.from_frame(simulated(3, 10_000, 10, 0), id="id"), time.perf_counter()
    fit = ch.fit(levels(3), panel)
    print(fit.summary())
    print(f"{time.perf_counter() - began:.0f} s, peak memory {megabytes('VmHWM'):.0f} MB")


def selection() -> None:
    plain = {f"{k} plain": ch.HMM(ch.Joint({"y": ch.Normal()}), k) for k in (2, 3, 4)}
    models = plain | {f"{k} with a level": levels(k) for k in (1, 2, 3)}
    for seed in range(10):
        table = ch.select(models, ch.Panel.from_frame(simulated(2, 100, 8, seed), id="id")).table
        print(seed, table["bic"].nsmallest(2).round(1).to_dict(), flush=True)


def coins() -> None:
    model, excluded = levels(2, "coin + (1 | id)", coefficients=ch.shared()), 0
    for seed in range(100):
        table = simulated(2, 100, 8, seed)
        table["coin"] = np.random.default_rng([1, seed]).integers(2, size=100)[table["id"]]
        effect = ch.effects(ch.fit(model, ch.Panel.from_frame(table, id="id"))).iloc[0]
        excluded += not effect.lower <= 0 <= effect.upper
        print(
            f"{excluded} of {seed + 1}: {effect.estimate:.3f} ± {effect.std_error:.3f}", flush=True
        )


if __name__ == "__main__":
    {"glmer": beside_glmer, "memory": memory, "selection": selection, "coins": coins}[sys.argv[1]]()
