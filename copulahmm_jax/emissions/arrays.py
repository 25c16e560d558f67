"""Emissions on arrays that may be traced: encoding, summarising and drawing rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, PyTree, Scalar, ScalarLike

from copulahmm_jax.data.covariates import LevelCodes
from copulahmm_jax.data.design import level_codes
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.emissions.regressed import as_term
from copulahmm_jax.emissions.rows import (
    ArrayRows,
    Coding,
    Drawn,
    coded,
    decoded,
    has_text,
    with_missing_cells,
)
from copulahmm_jax.errors import DataError, ModelError
from copulahmm_jax.parameters.part import expand
from copulahmm_jax.parameters.regression import map_regressions, regressions_of


def encode_arrays(
    emission: AbstractEmission, rows: ArrayRows
) -> tuple[PyTree, list[PyTree], list[PyTree]]:
    """Return one block's routing, and each factor's encoded rows and shared tables.

    Their structure depends only on the emission and the number of rows. A row that a table would
    refuse gets a log density of -inf from `combine`, and one that is not read gets 0.
    """
    routing, by_factor = emission.route_arrays(_checked(emission, rows))
    pairs = zip(emission.factors(), by_factor, strict=True)
    encoded = [as_term(factor).encode_arrays(factor_rows) for factor, factor_rows in pairs]
    return routing, [cells for cells, _ in encoded], [shared for _, shared in encoded]


def summarise_arrays(emission: AbstractEmission, rows: ArrayRows) -> list[PyTree]:
    """Return each factor's summary of its columns, which has no derivative."""
    rows = _checked(emission, rows._replace(columns=jax.lax.stop_gradient(dict(rows.columns))))
    pairs = zip(emission.factors(), emission.route_arrays(rows)[1], strict=True)
    return [as_term(factor).summarise_arrays(factor_rows, rows) for factor, factor_rows in pairs]


def sample_row(
    emission: AbstractEmission,
    key: PRNGKeyArray,
    state: ScalarLike,
    covariates: Mapping[str, ScalarLike],
    number: ScalarLike,
    elapsed: ScalarLike,
    codes: LevelCodes | None = None,
) -> dict[str, Scalar]:
    """Return one random row of `state`, coded as in `ArrayRows`, whose fields the arguments are.

    A column is NaN if the branch that was drawn does not emit it, or `Missingness` removes it.
    """
    return with_missing_cells(draw_row(emission, key, state, covariates, number, elapsed, codes))


def draw_row(
    emission: AbstractEmission,
    key: PRNGKeyArray,
    state: ScalarLike,
    covariates: Mapping[str, ScalarLike],
    number: ScalarLike,
    elapsed: ScalarLike,
    codes: LevelCodes | None,
) -> Drawn:
    """Return the row of `sample_row` before any cell is removed, and which cells go missing."""
    regressions, yes = regressions_of(emission), jnp.ones(1, bool)
    number, elapsed = jnp.asarray(number), jnp.asarray(elapsed, float)
    columns = {name: jnp.asarray(value, float)[None] for name, value in covariates.items()}
    codes = codes or level_codes(regression.design for regression in regressions)
    row = ArrayRows(columns, yes, number[None], elapsed[None], ~yes, codes)
    here = map_regressions(lambda r: r.at(row.design_terms(r)[:, 0]), expand(emission))
    one = jax.tree.map(lambda leaf: leaf[state], here)
    return one.sample_columns(key, number, elapsed)


def to_columns(emission: AbstractEmission, panel: Panel) -> dict[str, Float[np.ndarray, " rows"]]:
    """Return the columns that the emission reads, covariates aside, coded as in `ArrayRows`."""
    return {name: coded(panel, name, coding) for name, coding in column_codings(emission).items()}


def from_columns(
    emission: AbstractEmission, columns: Mapping[str, ArrayLike]
) -> dict[str, np.ndarray]:
    """Return the columns with text levels in place of their codes, and None for a missing one."""
    codings = column_codings(emission)
    return {
        name: decoded(np.asarray(values), name, codings.get(name, "number"))
        for name, values in columns.items()
    }


def column_codings(emission: AbstractEmission) -> dict[str, Coding]:
    """Return how an array holds each column that the emission reads, covariates aside."""
    codings: dict[str, Coding] = {}
    for column, coding in (pair for factor in emission.factors() for pair in factor.codings()):
        earlier = codings.get(column, "presence")
        if earlier == "presence":
            codings[column] = coding
        elif coding not in (earlier, "presence") and (has_text(earlier) or has_text(coding)):
            raise ModelError(
                f"Column {column!r} is read both as {earlier!r} and as {coding!r}, so no array can "
                "code it. List the same levels, in the same order, wherever it appears."
            )
    return codings


def _checked(emission: AbstractEmission, rows: ArrayRows) -> ArrayRows:
    """Return the rows with their columns as floats, or raise if one is absent."""
    if absent := [column for column in column_codings(emission) if column not in rows.columns]:
        raise DataError(f"The model reads {absent}, but the arrays are {list(rows.columns)}.")
    return rows._replace(
        columns={name: jnp.asarray(values, float) for name, values in rows.columns.items()},
        codes=rows.codes or level_codes(r.design for r in regressions_of(emission)),
    )
