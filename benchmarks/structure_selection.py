"""Choosing among the eight covariance structures, and what state-dependent missingness adds.

python benchmarks/structure_selection.py bic
python benchmarks/structure_selection.py missingness
python benchmarks/structure_selection.py search table.csv bili albumin platelet --id id --time day
"""

import itertools
import time as clock
from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd

import copulahmm_jax as ch
from copulahmm_jax.emissions.cholesky import STRUCTURES

app = cyclopts.App(help=__doc__)
COLUMNS = ["a", "b", "c", "d"]
CHAIN = {"initial": [0.4, 0.3, 0.3], "transitions": 0.7 * np.eye(3) + 0.1}


def covariances(structure: str) -> np.ndarray:
    """Three states' covariances that have this structure and no simpler one."""
    slopes = np.array([0.6, -0.5, 0.1] if structure[0] == "V" else [0.6] * 3)
    by_state = np.array([0.5, 1, 2] if structure[1] == "V" else [1] * 3)
    by_column = np.array([0.5, 1, 1.5, 2] if structure[2] == "A" else [1] * 4)
    inverse = np.linalg.inv(np.eye(4) - slopes[:, None, None] * np.eye(4, k=-1))
    return (inverse * np.outer(by_state, by_column)[:, None]) @ inverse.mT


def panel(table: pd.DataFrame) -> ch.Panel:
    return ch.Panel.from_frame(table, id="id", time="time")


@app.command
def bic(*, replications: int = 10) -> None:
    """How often BIC picks the true structure, on 500 subjects of 6 visits in 3 states."""
    candidates = {s: ch.HMM(ch.MultivariateNormal(COLUMNS, s), 3) for s in STRUCTURES}
    loc = 3 * np.array([[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1]])
    for number, structure in enumerate(STRUCTURES):
        emission = ch.MultivariateNormal(COLUMNS, structure, None, loc, covariances(structure))
        truth = ch.HMM(emission, **CHAIN)
        seeds = range(1000 * number, 1000 * number + replications)
        tables = (ch.simulate(truth, [6] * 500, seed=seed) for seed in seeds)
        picks = [ch.select(candidates, panel(table)).best_name for table in tables]
        print(f"{structure}: right in {picks.count(structure)} of {replications}", flush=True)


@app.command
def missingness() -> None:
    """Decoding with 30% of cells missing by state, with and without modelling that."""
    values = ch.MultivariateNormal(
        COLUMNS, loc=np.outer([0, 1, 2], np.ones(4)), covariance=np.eye(4)
    )
    truth = ch.HMM(ch.Product(values, ch.Missingness(COLUMNS, probs=[0.1, 0.3, 0.5])), **CHAIN)
    table = ch.simulate(truth, [6] * 2000)
    print(f"{table[COLUMNS].isna().to_numpy().mean():.1%} of cells are missing")
    blank = ch.MultivariateNormal(COLUMNS)
    for name, emission in [
        ("ignored", blank),
        ("modelled", ch.Product(blank, ch.Missingness(COLUMNS))),
    ]:
        model = ch.fit(ch.HMM(emission, 3), panel(table)).model
        right = np.mean(ch.viterbi(model, panel(table)) == table.state.to_numpy())
        print(f"{name}: {right:.1%} of rows decoded right")
    print("probabilities of 0.1, 0.3 and 0.5 estimated as", model.emission.emissions[1].probs)


@app.command
def search(path: Path, *columns: str, id: str, time: str) -> None:
    """Time all structures by 2 to 5 states on the logs of a table's columns, and check nestings."""
    began, table = clock.perf_counter(), pd.read_csv(path)
    table[list(columns)] = np.log(table[list(columns)])
    names = itertools.product(STRUCTURES, range(2, 6))
    models = {(s, k): ch.HMM(ch.MultivariateNormal(columns, s), k) for s, k in names}
    selection = ch.select(models, ch.Panel.from_frame(table, id=id, time=time))
    print(selection, f"\n{clock.perf_counter() - began:.0f} s")
    # E is nested in V, and I in A.
    richness = {"E": 0, "V": 1, "I": 0, "A": 1}
    shortfalls = [
        simpler.log_likelihood - richer.log_likelihood
        for ((s, k), simpler), ((r, m), richer) in itertools.permutations(selection.fits.items(), 2)
        if k == m and all(richness[a] <= richness[b] for a, b in zip(s, r, strict=True))
    ]
    print(f"{sum(each > 0 for each in shortfalls)} of {len(shortfalls)} nestings violated")


if __name__ == "__main__":
    app()
