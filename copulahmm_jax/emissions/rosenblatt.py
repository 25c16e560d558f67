"""An emission's Rosenblatt transform: the CDF of each column, given the columns before it."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.emissions.rows import OnRows

# A column's name or, for a factor that is conditioned on as a whole, that factor's number.
Step = str | int


def rosenblatt_steps(
    emissions: Sequence[AbstractEmission], columns: Sequence[str]
) -> tuple[Step, ...]:
    """Return the order of the transform: the gates, and then those of `columns` with a CDF.

    A factor without one comes as early as it can: after the gates that lead to it.
    """
    factors = [factor for emission in emissions for factor in emission.factors()]
    contexts = [context for emission in emissions for context in emission.contexts()]
    steps: list[Step] = [n for n, f in enumerate(factors) if not f.has_cdf and not contexts[n]]
    for number, factor in enumerate(factors):
        steps += factor.columns if factor.is_gate else [] if factor.has_cdf else [number]
    with_cdf = {column for factor in factors if factor.has_cdf for column in factor.columns}
    return tuple(dict.fromkeys([*steps, *(column for column in columns if column in with_cdf)]))


def factor_cdfs(
    factor: AbstractFactor, number: int, shared: PyTree, cells: PyTree, steps: Sequence[Step]
) -> Float[Array, "columns 4 states rows"]:
    """Return the part of factor `number` in four log densities, for each column among `steps`.

    The fourth is the density of the earlier steps' cells. The first three are that jointly with the
    column's value being below, within and above its cell. `combine` joins the factors' parts.
    """
    columns = [s for s in steps if isinstance(s, str) and s in factor.columns and factor.has_cdf]
    sides: dict[str, list[OnRows]] = {}
    through: dict[Step, OnRows] = {}
    if columns:
        cdfs = factor.conditional_cdfs(shared, cells, columns)
        for j, name in enumerate(columns):
            *sides[name], through[name] = (side[j] for side in cdfs)
    else:
        through[number] = factor.log_density(factor.precompute(shared), cells)
    earlier, results = jnp.zeros_like(next(iter(through.values()))), []
    for step in steps:
        if isinstance(step, str):
            results.append(jnp.stack([*sides.get(step, [earlier] * 3), earlier]))
        earlier = through.get(step, earlier)
    return jnp.stack(results)
