"""The shapes that are timed, and simulated data for them."""

from typing import NamedTuple

import numpy as np

import copulahmm_jax as ch


class Shape(NamedTuple):
    """`length` is None for the heart-failure cohort's ragged follow-up."""

    sequences: int
    length: int | None
    states: int
    columns: int

    def lengths(self, rng: np.random.Generator) -> np.ndarray:
        if self.length is not None:
            return np.full(self.sequences, self.length)
        return np.minimum(rng.geometric(0.2, self.sequences), 28)


WORKLOADS = {
    "paper": Shape(250, 20, 3, 2),
    "cohort": Shape(2_248, None, 5, 2),
    "panel": Shape(10_000, 20, 4, 8),
    "many": Shape(1_000, 100, 32, 4),
    "long": Shape(1, 200_000, 4, 3),
    "registry": Shape(100_000, 10, 6, 4),
    "ragged": Shape(200_000, None, 6, 4),
}


def parse_shape(text: str) -> Shape:
    """A workload's name, or SEQUENCESxLENGTHxSTATESxCOLUMNS."""
    return WORKLOADS[text] if text in WORKLOADS else Shape(*map(int, text.split("x")))


class Problem(NamedTuple):
    model: ch.HMM
    x: np.ndarray
    lengths: np.ndarray

    def panel(self) -> ch.Panel:
        return ch.Panel.from_arrays(self.x, self.lengths, self.model.emission.columns)


def gaussian(shape: Shape, seed: int = 0) -> Problem:
    """A full-covariance model with overlapping states, and a draw from it."""
    rng = np.random.default_rng(seed)
    k, d = shape.states, shape.columns
    roots = rng.normal(size=(k, d, d)) / np.sqrt(d)
    columns = [f"x{j}" for j in range(d)]
    emission = ch.MultivariateNormal(
        columns, loc=2 * rng.normal(size=(k, d)), covariance=roots @ roots.mT + np.eye(d) / 2
    )
    return _drawn(emission, shape, rng)


def copula(shape: Shape, rounded: bool = False, seed: int = 0) -> Problem:
    """The heart-failure model's form, with two columns of whole days and a gate."""
    rng, k = np.random.default_rng(seed), shape.states

    def branch() -> ch.Joint:
        margins = {
            name: ch.Exponential(1 / rng.uniform(*means, k))
            for name, means in {"gap": (30, 300), "stay": (8, 30)}.items()
        }
        if rounded:
            margins = {name: ch.Rounded(margin, how="up") for name, margin in margins.items()}
        return ch.Joint(margins, ch.GaussianCopula(rng.uniform(-0.6, 0.6, k)))

    emission = ch.Gated("icu", {0: branch(), 1: branch()}, rng.dirichlet([18, 2], k))
    problem = _drawn(emission, shape, rng)
    return problem._replace(x=np.ceil(problem.x))


def _drawn(emission: ch.AbstractEmission, shape: Shape, rng: np.random.Generator) -> Problem:
    k = shape.states
    matrix = 0.7 * np.eye(k) + 0.3 * rng.dirichlet(np.full(k, 5), k)
    model = ch.HMM(emission, initial=np.full(k, 1 / k), transitions=matrix)
    lengths = shape.lengths(rng)
    table = ch.simulate(model, lengths, seed=rng.integers(1 << 30))
    return Problem(model, table[list(emission.columns)].to_numpy(float), lengths)
