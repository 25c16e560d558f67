"""What a wide model costs: a first fit of 10 steps, with 3 states and 2,000 rows.

python benchmarks/width.py gaussian 20

Run one size to a process, without a compile cache, since the figures are mostly compiling.
"""

import resource
import time
from typing import Literal

import cyclopts
import numpy as np

import copulahmm_jax as ch

STEPS = 10
COPULAS = {"independent": None, "gaussian": ch.GaussianCopula(), "clayton": ch.ClaytonCopula()}
app = cyclopts.App(help=__doc__)


@app.default
def main(
    kind: Literal["independent", "gaussian", "clayton", "normal"],
    n_columns: int,
    *,
    blank: float = 0.05,
    em: bool = False,
) -> None:
    """Normal columns, of whose cells the share `blank` is missing."""
    rng, columns = np.random.default_rng(0), [f"x{j}" for j in range(n_columns)]
    values = rng.normal(rng.integers(3, size=(2000, 1)), size=(2000, n_columns))
    values[rng.random(values.shape) < blank] = np.nan
    data = ch.Panel.from_arrays(values, [10] * 200, columns)
    if kind == "normal":
        emission = ch.MultivariateNormal(columns)
    else:
        emission = ch.Joint(dict.fromkeys(columns, ch.Normal()), COPULAS[kind])
    began = time.process_time()
    fit = ch.fit(
        ch.HMM(emission, 3), data, solver=ch.EM() if em else None, restarts=1, max_iter=STEPS
    )
    seconds, step = time.process_time() - began, np.median(np.diff(fit.trace["seconds"]))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{seconds:.0f} CPU s in all, {step:.3f} s a step, {gigabytes:.1f} GiB")


if __name__ == "__main__":
    app()
