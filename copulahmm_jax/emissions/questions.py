"""What residuals ask of an emission: where each cell lies in its law, given those before it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs
from copulahmm_jax.emissions.base import AbstractEmission, OnRows
from copulahmm_jax.emissions.cells import ABOVE, AT_MOST, Cells, Levels, look_up, tabulate_column
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.margins.base import AbstractMargin

# A column's name or, for a factor that is conditioned on as a whole, that factor's number.
Step = str | int


def steps_of(emissions: Sequence[AbstractEmission], columns: Sequence[str]) -> tuple[Step, ...]:
    """The order of Rosenblatt's transform: the gates, and then those of `columns` with a CDF.

    A factor without one comes as early as it can: after the gates that lead to it.
    """
    factors = [factor for emission in emissions for factor in emission.factors()]
    contexts = [context for emission in emissions for context in emission.contexts()]
    steps: list[Step] = [n for n, f in enumerate(factors) if not f.has_cdf and not contexts[n]]
    for number, factor in enumerate(factors):
        steps += factor.columns if factor.is_gate else [] if factor.has_cdf else [number]
    with_cdf = {column for factor in factors if factor.has_cdf for column in factor.columns}
    return tuple(dict.fromkeys([*steps, *(column for column in columns if column in with_cdf)]))


def answers(
    factor: AbstractFactor, number: int, shared: Any, cells: Any, steps: Sequence[Step]
) -> Float[Array, "columns 4 states rows"]:
    """The factor's share, for each column among `steps`, of four log densities.

    The last is that of the earlier steps' cells. The first three are that jointly with the column's
    value being below, within and above its cell.
    """
    own: list[Any] = [
        step for step in steps if step == number or (factor.has_cdf and step in factor.columns)
    ]
    turns = None
    if own and factor.has_cdf:
        turns = factor.turns(shared, cells, own)
        through = turns.through
    else:
        through = factor.log_density(factor.precompute(shared), cells)[None]
    so_far, found = jnp.zeros_like(through[0]), []
    for step in steps:
        sides = [so_far] * 3
        if turns is not None and step in own:
            sides = [each[own.index(step)] for each in turns[:3]]
        if isinstance(step, str):
            found.append(jnp.stack([*sides, so_far]))
        so_far = through[own.index(step)] if step in own else so_far
    return jnp.stack(found)


def margin_turns(
    margin: AbstractMargin, levels: Levels, cells: Cells, through: OnRows
) -> ConditionalCDFs:
    """For one column alone, with the log density `through`. The margin is taken state by state."""

    def tails(one: AbstractMargin, y: Float[Array, " values"], _: bool) -> Any:
        at = jax.vmap(lambda y: one.log_tails_anywhere(y))
        if not (one.spacing or one.has_zero_mass):
            return at(y)[0], *at(y)
        lower = y - (one.spacing or jnp.where(y == 0, jnp.finfo(float).tiny, 0))
        log_cdf, log_survival = (jnp.split(tail, 2) for tail in at(jnp.concatenate([lower, y])))
        return *log_cdf, log_survival[1]

    below, at_most, above = look_up(tails, tabulate_column(tails, margin, levels), cells)
    kinds = np.zeros(()) if cells.kinds is None else cells.kinds
    below = jnp.where(kinds == AT_MOST, -jnp.inf, jnp.where(kinds == ABOVE, at_most, below))
    above = jnp.where(kinds == ABOVE, -jnp.inf, above)
    is_point = margin.has_points & (kinds == 0)
    return ConditionalCDFs.stack(
        [
            ConditionalCDFs.of(
                below, above, through, is_point, True if cells.seen is None else cells.seen[None]
            )
        ]
    )


def gate_turns(log_probs: Float[Array, "states branches"]) -> ConditionalCDFs:
    """With the branches for rows, as the gate's own density has them."""
    places = np.arange(log_probs.shape[1])
    below, above = (
        jax.nn.logsumexp(jnp.where(is_beyond, log_probs[:, None], -jnp.inf), 2)
        for is_beyond in (places < places[:, None], places > places[:, None])
    )
    return ConditionalCDFs.stack([ConditionalCDFs.of(below, above, log_probs, False, True)])
