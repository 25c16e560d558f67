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
}


def parse_shape(text: str) -> Shape:
    """A workload's name, or SEQUENCESxLENGTHxSTATESxCOLUMNS."""
    return WORKLOADS[text] if text in WORKLOADS else Shape(*map(int, text.split("x")))


class Gaussian(NamedTuple):
    model: ch.HMM
    x: np.ndarray
    lengths: np.ndarray


def gaussian(shape: Shape, seed: int = 0) -> Gaussian:
    """A full-covariance model with overlapping states, and a draw from it."""
    rng = np.random.default_rng(seed)
    k, d = shape.states, shape.columns
    roots = rng.normal(size=(k, d, d)) / np.sqrt(d)
    columns = [f"x{j}" for j in range(d)]
    emission = ch.MultivariateNormal(
        columns, loc=2 * rng.normal(size=(k, d)), covariance=roots @ roots.mT + np.eye(d) / 2
    )
    matrix = 0.7 * np.eye(k) + 0.3 * rng.dirichlet(np.full(k, 5), k)
    model = ch.HMM(emission, initial=np.full(k, 1 / k), transitions=matrix)
    lengths = shape.lengths(rng)
    return Gaussian(model, ch.simulate(model, lengths, seed=seed)[columns].to_numpy(), lengths)
