"""How often the report says that subjects differ or that values persist, by what is true.

python benchmarks/persistence.py 100
"""

import sys

import numpy as np

import copulahmm_jax as ch
from copulahmm_jax.reports.persistence import likeness
from copulahmm_jax.reports.residuals import SIGNIFICANCE

# The standard deviation of the subjects' levels, and the coefficient of the value before.
TRUTHS = {"neither": (0, 0), "levels": (0.7, 0), "lag": (0, 0.5)}
MODEL = ch.HMM(
    ch.Joint({"y": ch.Normal([0, 3], 1)}), initial=[0.6, 0.4], transitions=[[0.9, 0.1], [0.1, 0.9]]
)


def cohort(rng: np.random.Generator, shape: tuple[int, int], spread: float, memory: float):
    states = (rng.random(shape) < np.r_[0.4, [0.1] * (shape[1] - 1)]).cumsum(1) % 2
    values = 3 * states + spread * rng.normal(size=(shape[0], 1)) + rng.normal(size=shape)
    for visit in range(1, shape[1]):
        values[:, visit] += memory * values[:, visit - 1]
    return ch.Panel.from_arrays(values[..., None], columns=["y"])


if __name__ == "__main__":
    count, rng = int(sys.argv[1]), np.random.default_rng(0)
    for shape in (50, 6), (200, 8), (1000, 8):
        for name, truth in TRUTHS.items():
            found = []
            for _ in range(count):
                data = cohort(rng, shape, *truth)
                residuals = ch.residuals(ch.fit(MODEL, data, restarts=1).model, data)["y"]
                found.append(likeness(residuals.to_numpy(), data.subject, SIGNIFICANCE)[:2])
            levels, memory = np.count_nonzero(found, axis=0)
            print(f"{shape} {name:8} of {count}: differ {levels}, persist {memory}", flush=True)
