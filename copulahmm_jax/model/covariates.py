"""Learning levels, knots and scales from the rows that each part reads."""

import numpy as np

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import map_regressions, regressions_of


def learn_designs(model: HMM, panel: Panel, rows: list[np.ndarray]) -> HMM:
    """`rows` are those of each of the model's terms. What the model has learned before stays."""
    designs = [
        regression.learn(panel, np.unique(own))
        for term, own in zip(model.terms(), rows, strict=True)
        for regression in regressions_of(term)
    ]
    return with_designs(model, designs)


def with_designs(model: HMM, designs: list[Design] | tuple[Design, ...]) -> HMM:
    return map_regressions(
        lambda regression, design: regression.with_design(design), model, designs
    )
