"""Learning levels, knots and scales from the rows that each part reads."""

from collections import OrderedDict
from typing import Any

import jax
import numpy as np

from copulahmm_jax.data.closing import DAY
from copulahmm_jax.data.design import Design
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.times import time_unit
from copulahmm_jax.emissions.joint import Joint
from copulahmm_jax.emissions.missingness import LinearAbsence
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import (
    at_centre,
    map_regressions,
    regressions_of,
    with_intercepts,
)


def with_levels(model: HMM, panel: Panel) -> HMM:
    """`model` with the levels that its margins leave to the data, and their unit of time."""

    def learn(node: Any) -> Any:
        if not isinstance(node, Joint):
            return node
        margins = at_centre(node.margins).items()
        in_copula = node.copula is not None
        found = OrderedDict((name, m.with_levels(panel, name, in_copula)) for name, m in margins)
        return node.replace(margins=with_intercepts(node.margins, found))

    if model.time_unit is None and panel.time_column is not None and _counts_time(model):
        unit = "days" if panel.time_column == DAY else time_unit(panel.time_cells)
        model = model.replace(time_unit=unit)
    return jax.tree.map(learn, model, is_leaf=lambda node: isinstance(node, Joint))


def _counts_time(model: HMM) -> bool:
    """Return whether some parameter is per unit of the panel's time."""
    has_slope = any(isinstance(factor, LinearAbsence) for factor in at_centre(model).factors())
    return model.transitions.is_timed or has_slope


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


def terms_on(part: Any, panel: Panel, rows: np.ndarray) -> list[np.ndarray]:
    """The terms of each of a part's regressions on these sorted rows."""
    return [each.design.matrix(panel, rows)[rows] for each in regressions_of(part)]
