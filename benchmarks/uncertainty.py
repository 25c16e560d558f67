"""The cost of standard errors and of the bootstrap, and the coverage of their intervals.

python benchmarks/uncertainty.py cost --problem cohort
python benchmarks/uncertainty.py coverage --replications 200
"""

import time
from collections.abc import Callable
from typing import Any, Literal

import cyclopts
import numpy as np
import pandas as pd
import problems

import copulahmm_jax as ch

app = cyclopts.App()


def timed(label: str, call: Callable[[], Any]) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{label:30} {wall:7.2f} s, {cpu:7.2f} s of CPU", flush=True)
    return result


@app.command
def cost(*, problem: Literal["paper", "cohort"] = "paper", replicates: int = 200) -> None:
    """Time a default fit, its table of parameters and a bootstrap. First calls compile."""
    model, data = getattr(problems, problem)(0)
    for call in ("first", "again"):
        fit = timed(f"fit, {call}", lambda: ch.fit(model, data))
        table = timed(f"parameters, {call}", fit.parameters)
    refits = timed(f"{replicates} bootstrap fits, first", lambda: ch.bootstrap(fit, replicates))
    ratio = (refits.parameters().std_error / table.std_error)[~table.boundary & table.identified]
    print(f"{len(table)} estimates, {table.boundary.sum()} on a boundary; {refits}")
    print(f"bootstrap over Hessian errors, by quartile: {np.quantile(ratio, [0.25, 0.5, 0.75])}")


@app.command
def coverage(*, replications: int = 20, first_seed: int = 2000) -> None:
    """The paper's design, 250 subjects of 20 visits, each fitted from the truth with its zeros."""
    truth, tables = ch.datasets.paper_model(), []
    for seed in range(first_seed, first_seed + replications):
        fit = ch.fit(truth, problems.panel(ch.simulate(truth, [20] * 250, seed=seed)))
        tables.append(fit.parameters())
    table = pd.concat(tables)
    table["truth"] = table.name.map({name: read(truth, name) for name in tables[0].name})
    table["covers"] = (table.lower <= table.truth) & (table.truth <= table.upper)
    summary = table.groupby("name", sort=False).agg(
        truth=("truth", "first"),
        spread=("estimate", "std"),
        std_error=("std_error", "mean"),
        coverage=("covers", "mean"),
    )
    print(summary.round(4).to_string())
    print(f"\nMean coverage of 95% intervals over {replications} fits: {table.covers.mean():.1%}")


def read(model: ch.HMM, name: str) -> float:
    """A row's name is the expression that reads it from the model."""
    return float(eval(f"model.{name}"))


if __name__ == "__main__":
    app()
