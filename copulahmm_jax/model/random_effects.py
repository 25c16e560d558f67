"""A model's random effects, and the plain model that has them as covariates."""

import itertools
from collections import OrderedDict
from dataclasses import replace

import numpy as np

from copulahmm_jax.data.formula import parse
from copulahmm_jax.data.panel import EFFECTS
from copulahmm_jax.data.random_terms import split_random
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.linear import Linear, Slope
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.regression import (
    AbstractRegression,
    map_regressions,
    regressions_of,
    structure,
)


def first_effects(model: HMM) -> list[int]:
    """Return, for each regression, the place of its first z among all those of a subject."""
    sizes = (regression.n_effects for regression in regressions_of(model))
    return [*itertools.accumulate(sizes, initial=0)][:-1]


@compiled
def given_effects(model: HMM) -> HMM:
    """Return the model without random effects that reads each z as a covariate in `EFFECTS`."""

    def given(regression: AbstractRegression, first: int) -> AbstractRegression:
        if not isinstance(regression, Linear) or regression.random is None:
            return regression
        return _with_columns(regression, EFFECTS[first : first + regression.n_effects])

    return map_regressions(given, model, first_effects(model))


def _with_columns(linear: Linear, columns: tuple[str, ...]) -> Linear:
    design, zeros = linear.design, structure(linear.layout)
    formula, term = split_random(str(design.formula))
    assert term is not None and linear.random is not None
    blank = Parameter(None, Layout.of(Slope(zeros.constraint), np.where(zeros.is_free, np.nan, 0)))
    loadings, added = linear.random.loadings(), OrderedDict()
    for number, column in enumerate(columns):
        formula += f" + `{column}`" + f" + `{column}`:{term.slope}" * bool(term.slope)
        added[column] = blank.at_origin()
        for row, place in enumerate(linear.random_columns):
            name = column if place is None else f"{column}:{[*linear.slopes][place]}"
            added[name] = blank.with_coordinates(loadings[..., row, number])
    design = replace(design, formula=formula, columns=parse(formula).columns)
    if design.names is not None:
        centres, scales = design.centres + (0.0,) * len(added), design.scales + (1.0,) * len(added)
        design = replace(design, names=(*design.names, *added), centres=centres, scales=scales)
    return linear.replace(design=design, slopes=linear.slopes | added, random=None)
