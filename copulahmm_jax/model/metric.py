"""EM's objective and its curvature, in search coordinates. One E-step gives both."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from copulahmm_jax.model import search_space
from copulahmm_jax.model.expectation import Statistics
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.objective import Priors, expected, expected_by_term
from copulahmm_jax.model.search_space import Point
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.part import layouts_of, parameters_of

# The largest unit of a log, an angle or a Fisher z, however little the data say about it.
LARGEST_UNIT = 4.0
# In nats. Near a maximum no such difference remains, so one rule alone takes the last steps.
CLEARLY_MORE = 1.0


def gradient(model: HMM, point: Point, statistics: Statistics, priors: Priors) -> Point:
    """Of the penalised likelihood at `point`, which is `model`'s. Tied entries have one each."""
    slope = jax.grad(
        lambda point: expected(search_space.expanded_at_point(model, point), statistics, priors)
    )
    return jnp.where(search_space.mask(model, lambda _: True), slope(point), 0)


@compiled
def scoring_move(model: HMM, statistics: Statistics, priors: Priors) -> Point:
    """The gradient over the complete-data information: to first order, a step of EM.

    A term far from its closed form, as on the way into a spike, has the wrong information there.
    It moves to that closed form instead, if this is uphill and promises more.
    """
    point = search_space.to_point(model)
    slope = gradient(model, point, statistics, priors)
    maximised, precondition = at_maximum(model, statistics, priors)
    move = search_space.bounded(model, precondition(slope))
    closed, stepped = (
        jnp.stack(expected_by_term(terms, statistics, priors))
        for terms in (maximised, search_space.moved(model, move).terms())
    )
    owners = search_space.owners(model)
    jump = search_space.to_point(model.with_terms(maximised)) - point
    is_uphill = jax.ops.segment_sum(slope * jump, owners, len(maximised)) > 0
    return jnp.where((is_uphill & (closed > stepped + CLEARLY_MORE))[owners], jump, move)


@compiled
def revived(model: HMM, statistics: Statistics, priors: Priors) -> tuple[HMM, Any]:
    """A better model if some rate is stuck so near 0 that its log has no slope, and whether so."""
    slopes = gradient(model, search_space.to_point(model), statistics, priors)
    initial, moves, *factors = model.terms()
    own = search_space.split(model, slopes)[len(parameters_of(initial)) :]
    moves, was_stuck = moves.revived(statistics.transitions, own[: len(parameters_of(moves))])
    return model.with_terms([initial, moves, *factors]), was_stuck


def at_maximum(
    model: HMM, statistics: Statistics, priors: Priors
) -> tuple[list[Any], Callable[[Point], Point]]:
    """The terms after their exact M-steps, and the division by the complete-data information.

    A closed form's information is taken at its maximum, where it is positive definite.
    """
    each = list(zip(model.terms(), statistics.terms, priors.terms, strict=True))
    maximised = [t.maximise(own, prior) if t.is_exact else t for t, own, prior in each]
    dividers = [t.preconditioner(*own[1:]) for t, own in zip(maximised, each, strict=True)]

    def precondition(vector: Point) -> Point:
        arrays = iter(search_space.split(model, vector))
        divided = (
            divide([next(arrays) for _ in parameters_of(term)])
            for term, divide in zip(maximised, dividers, strict=True)
        )
        return search_space.join([array for arrays in divided for array in arrays])

    return maximised, precondition


@compiled
def units(model: HMM, statistics: Statistics, priors: Priors) -> Point:
    """For each coordinate, its standard error from one complete row; 0 if it is held or a copy.

    In these units the mean log-likelihood has a curvature of about 1, whatever the data's scale.
    """
    probes = _probes(model)
    precondition = at_maximum(model, statistics, priors)[1]
    variances = jax.lax.map(
        lambda probe: jnp.where(probes == probe, precondition(1.0 * (probes == probe)), 0),
        jnp.arange(max(probes.max() + 1, 1)),
    ).sum(0)
    unit = jnp.sqrt(variances * statistics.visits.sum())
    is_bounded = search_space.mask(model, lambda layout: layout.constraint.dimensionless)
    unit = jnp.where(jnp.isfinite(unit) & (unit > 0), unit, 1)
    return jnp.where(is_bounded, jnp.minimum(unit, LARGEST_UNIT), unit) * (probes >= 0)


def _probes(model: HMM) -> Int[np.ndarray, " entries"]:
    """Equal numbers for coordinates of different terms or states, which do not interact."""
    probes = []
    for term in model.terms():
        count = 0
        for layout in layouts_of(term):
            groups, width = layout.groups.ravel(), int(np.prod(layout.shape[1:]))
            is_first = np.isin(np.arange(groups.size), np.unique(groups, return_index=True)[1])
            probes.append(
                np.where(is_first & (groups >= 0), count + np.arange(groups.size) % width, -1)
            )
            count += width
    return np.concatenate(probes)
