"""Each subject's posterior over its random effects, as weighted nodes on the host."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from copulahmm_jax.engine.executor import PooledTask
from copulahmm_jax.engine.members import AbstractMembers, Member, spread
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.engine.random_effects import EffectMembers
from copulahmm_jax.engine.rows import ByRow, check_possible, map_rows
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.lattice import CAPACITY, DEPTH, WIDEST_GAP

# What comes after a subject's rows may turn on z more sharply than they do. So nodes for looking
# ahead are at most this far apart, by the number of effects.
SPACING_AHEAD = {1: 0.25, 2: 0.5, 3: 1.0}
# The most room for nodes that is brought to the host.
MAX_SLOTS = 2**26


class WeightedNodes(NamedTuple):
    """Values of z for some subjects, in the order of those subjects."""

    subjects: Int[np.ndarray, " nodes"]
    z: Float[np.ndarray, "nodes effects"]
    log_weight: Float[np.ndarray, " nodes"]


@dataclass(frozen=True)
class _Moments(PooledTask):
    """On each row, the posterior mean of v vᵀ, for v = (1, z)."""

    def pooled(self, members: AbstractMembers, argument: None) -> ByRow:
        members = cast(EffectMembers, members)

        def add(total: Array, member: Member) -> Array:
            z, _ = members.lattice.at(member.number, members.integrand)
            v = jnp.concatenate([jnp.ones_like(z[:1]), z])
            return total + v[:, None] * v[None] * jnp.exp(member.log_posterior)[None, None]  # pyright: ignore[reportArgumentType]

        size = 1 + members.model.n_effects
        moments = members.fold(add, jnp.zeros((size, size, members.group.n_places)))
        return jnp.moveaxis(spread(moments, members.block), 2, 0), members.log_terms()


@dataclass(frozen=True)
class _Lattice(PooledTask):
    """A block's lattice, the place of each cell's subject, and its log-likelihood."""

    def pooled(self, members: AbstractMembers, argument: None) -> tuple[Array, ...]:
        least = (WIDEST_GAP / SPACING_AHEAD[members.model.n_effects]) ** 2
        members = replace(cast(EffectMembers, members), least_curvature=least)
        lattice, places = members.lattice, cast(Array, members.block.sequence).ravel()
        return (
            lattice.nodes,
            lattice.values[:, 0],
            lattice.counts,
            places,
            members.log_terms().sum(),
        )


def posterior_moments(
    model: HMM, data: Prepared
) -> tuple[Float[np.ndarray, "subjects effects"], Float[np.ndarray, "subjects effects effects"]]:
    """Return the mean and the covariance of z for each of `data.ids`, given all its rows."""
    by_row, terms = map_rows(
        _Moments(), model, replace(data, rows=data.rows._replace(leading=None))
    )
    check_possible(model, data, terms)
    panel = data.source.panel
    moments = np.asarray(by_row, float)[panel.order[panel.starts]]
    mean = moments[:, 0, 1:]
    return mean, moments[:, 1:, 1:] - mean[:, None] * mean[..., None]


def posterior_nodes(model: HMM, data: Prepared) -> WeightedNodes:
    """Return the nodes that stand for each subject's posterior, given all its rows."""
    panel, most = data.source.panel, MAX_SLOTS // CAPACITY[model.n_effects]
    if panel.n_subjects > most:
        raise ModelError(
            f"With {model.n_effects} random effects, at most {most:,} subjects can be looked ahead "
            f"for at once, but these are {panel.n_subjects:,}. Split them with panel.subset()."
        )
    shares = jax.device_get(data.executor.stack(_Lattice(), model, data.likelihood.groups))
    blocks = [block for share in shares for block in zip(*share, strict=True)]
    check_possible(model, data, jnp.asarray(sum(block[-1] for block in blocks)))
    cells = np.asarray(data.rows.cells)[panel.order[panel.starts]]
    ends = np.cumsum([len(block[3]) for block in blocks])
    z, log_weights = [], []
    for cell, number in zip(cells, ends.searchsorted(cells, "right"), strict=True):
        nodes, values, counts, places, _ = blocks[number]
        place = places[cell - ends[number]]
        z.append(nodes[: counts[place], :, place])
        log_weights.append(_normalised(values[: counts[place], place]))
    subjects = np.arange(panel.n_subjects).repeat([*map(len, z)])
    return WeightedNodes(subjects, np.concatenate(z).astype(float), np.concatenate(log_weights))


def prior_nodes(model: HMM, subjects: Int[np.ndarray, " subjects"]) -> WeightedNodes:
    """Return nodes for these subjects that stand for the standard normal distribution."""
    spacing = SPACING_AHEAD[size := model.n_effects]
    line = spacing * np.arange(-(reach := int((2 * DEPTH) ** 0.5 / spacing)), reach + 1)
    z = np.stack(np.meshgrid(*[line] * size), -1).reshape(-1, size)
    z = z[(z**2).sum(1) < 2 * DEPTH]
    log_weight = np.tile(_normalised(-(z**2).sum(1) / 2), len(subjects))
    return WeightedNodes(subjects.repeat(len(z)), np.tile(z, (len(subjects), 1)), log_weight)


def _normalised(log_weights: Float[np.ndarray, " nodes"]) -> Float[np.ndarray, " nodes"]:
    log_weights = np.asarray(log_weights, float)
    return log_weights - np.logaddexp.reduce(log_weights)
