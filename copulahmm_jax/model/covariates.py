"""Learning levels, knots and scales from the rows that each part reads."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from copulahmm_jax.chains.course import LEFT_OUT, Course, Paces
from copulahmm_jax.data.closing import DAY
from copulahmm_jax.data.covariates import UNKNOWN_REFERENCE, LevelCodes, column_of
from copulahmm_jax.data.design import Design, level_codes
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.times import TimeUnit, time_unit
from copulahmm_jax.emissions.arrays import column_codings
from copulahmm_jax.emissions.joint import Joint
from copulahmm_jax.emissions.missingness import ProbitMissingness
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.levels import AbstractOverLevels
from copulahmm_jax.model.advancing import learn_paces, moments_read, with_paces, within_gaps
from copulahmm_jax.model.hmm import HMM, on_template
from copulahmm_jax.model.lags import with_first_values
from copulahmm_jax.parameters.linear import term_names
from copulahmm_jax.parameters.regression import (
    AbstractRegression,
    at_centre,
    has_random_effects,
    map_regressions,
    regressions_of,
    with_intercepts,
)


def with_levels(model: HMM, panel: Panel) -> HMM:
    """Return the model with the levels that its margins leave to the data, and its unit of time.

    A model that is yet to be fitted also learns which covariates advance.
    """

    def learn(node: object) -> object:
        if not isinstance(node, Joint):
            return node
        margins = at_centre(node.margins).items()
        in_copula = node.copula is not None
        learned = OrderedDict((name, m.with_levels(panel, name, in_copula)) for name, m in margins)
        return node.replace(margins=with_intercepts(node.margins, learned))

    if not model.is_complete and model.template.transitions.advancing is None:
        model = learn_paces(model, panel)
    if model.time_unit is None and panel.time_column is not None and _counts_time(model):
        unit = "days" if panel.time_column == DAY else time_unit(panel.time_cells)
        model = model.replace(time_unit=unit)
    return jax.tree.map(learn, model, is_leaf=lambda node: isinstance(node, Joint))


class FromTable(NamedTuple):
    """What `with_levels` takes from a table: `Categorical` levels, the unit of time and paces."""

    levels: tuple[tuple[Hashable, ...] | None, ...]
    time_unit: TimeUnit | None
    paces: Paces | str | None

    @staticmethod
    def of(model: HMM) -> "FromTable":
        nodes = filter(_is_categorical, jax.tree.leaves(model, is_leaf=_is_categorical))
        return FromTable(
            tuple(margin.levels for margin in nodes),
            model.time_unit,
            model.template.transitions.paces,
        )

    def given_to(self, model: HMM) -> HMM:
        """Return what `with_levels` would for that table, which need not be at hand."""
        remaining = iter(self.levels)

        def filled(node: object) -> object:
            if isinstance(node, AbstractOverLevels) and (levels := next(remaining, None)):
                return node.over_levels(levels) if node.levels is None else node
            return node

        centre = jax.tree.map(filled, at_centre(model), is_leaf=_is_categorical)
        if model.template.transitions.paces == LEFT_OUT and isinstance(self.paces, tuple):
            centre = with_paces(centre, dict(self.paces))
        return with_intercepts(model, centre).replace(time_unit=model.time_unit or self.time_unit)


def _is_categorical(node: object) -> bool:
    return isinstance(node, AbstractOverLevels)


@on_template
def _counts_time(model: HMM) -> bool:
    """Return whether some parameter is per unit of the panel's time."""
    has_slope = any(isinstance(factor, ProbitMissingness) for factor in at_centre(model).factors())
    return model.transitions.is_timed or has_slope


def learn_designs(
    model: HMM, panel: Panel, rows: list[np.ndarray], standardise: bool = True
) -> HMM:
    """Return the model with the levels, knots and scales of its covariates, unless it has them.

    `rows` are those that each of the template's terms reads. Without `standardise`, the terms are
    not centred or scaled, which only a fit needs.
    """

    def learned(regression: AbstractRegression, read: np.ndarray) -> Design:
        is_chain = any(regression is own for own in regressions_of(model.transitions))
        paces = within_gaps(model, panel.time_column) if is_chain else {}
        design = regression.learn(*moments_read(panel, np.unique(read), paces))
        if regression.design.is_learned:
            return design
        if standardise:
            return with_first_values(design, panel)
        return replace(
            design, centres=(0.0,) * len(design.scales), scales=(1.0,) * len(design.scales)
        )

    by_term = zip(model.terms(), model.by_term(rows[0], rows[1], rows[2:]), strict=True)
    return with_designs(model, [learned(r, read) for t, read in by_term for r in regressions_of(t)])


def with_designs(model: HMM, designs: Sequence[Design]) -> HMM:
    """Return the model in which each regression that has no learned design takes the next one."""

    def with_design(regression: AbstractRegression, design: Design) -> AbstractRegression:
        is_raw = not any(design.centres) and all(scale == 1 for scale in design.scales)
        if is_raw and not regression.design.is_learned and term_names(regression) == design.names:
            return regression.replace(design=design)  # No value changes, so nothing is compiled.
        return regression.with_design(design)

    return map_regressions(with_design, model, designs)


def terms_on(part: PyTree, panel: Panel, rows: np.ndarray) -> list[np.ndarray]:
    """Return the terms of each of a part's regressions on these sorted rows."""
    return [regression.design.matrix(panel, rows)[rows] for regression in regressions_of(part)]


def course_on(
    model: HMM, panel: Panel, rows: Int[np.ndarray, " read"], paces: Mapping[str, float]
) -> Course:
    """Return the course of the chain's covariates from each row. Only `rows` need have them.

    The others borrow the values of one that has.
    """
    (regression,), codes = regressions_of(model.transitions), covariate_codes(model)
    columns = regression.design.coded_columns(panel, rows, term_names(regression), codes)
    filler = rows[0] if len(rows) else 0
    columns = {name: np.where(np.isnan(x), x[filler], x) for name, x in columns.items()}
    return Course.of(regression, columns, paces, codes)


def at_baseline_words(part: PyTree) -> str:
    """Return the words that say where the baselines of a part's regressions apply."""
    has_spline = any(regression.design.smooths for regression in regressions_of(part))
    has_effects = has_random_effects(part)
    return (
        "at covariates"
        + " and random effects" * has_effects
        + " of 0"
        + ", with each spline at its mean" * has_spline
    )


def covariate_codes(model: HMM) -> LevelCodes:
    """Return the number that stands for each level of each categorical column in a `Batch`.

    A column that is both measured and a covariate has the codes of its measurement.
    """
    codes = dict(level_codes([r.design._as_written(term_names(r)) for r in regressions_of(model)]))
    written = dict(codes)
    for emission in model.emissions():
        for column, levels in column_codings(emission).items():
            if isinstance(levels, tuple) and all(isinstance(level, str) for level in levels):
                codes[column] = {str(level): float(code) for code, level in enumerate(levels)}
            elif levels in ("number", "flag") and column in codes:
                meanings = column_of(column, [*codes[column]]).parsed_with_words
                codes[column] = dict(zip(codes[column], meanings.tolist(), strict=True))
    for lag in (lag for lag in model.lags if lag.source in codes):
        codes[lag.name] = own = codes[lag.source]
        if UNKNOWN_REFERENCE in written.get(lag.name, ()) and UNKNOWN_REFERENCE not in own:
            if len(unnamed := [level for level in own if level not in written[lag.name]]) != 1:
                raise ModelError(
                    f"Give {lag.name} a coefficient for all but one of the levels {[*own]}."
                )
            codes[lag.name] = {**own, UNKNOWN_REFERENCE: own[unnamed[0]]}
    return codes
