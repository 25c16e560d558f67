"""Each column's own law in each state, and the mean and quantiles of a mixture of those."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar

from copulahmm_jax.analysis.passage import distinct_pairs
from copulahmm_jax.emissions import Gated, Joint, Missingness, MultivariateNormal, Product
from copulahmm_jax.emissions.base import AbstractEmission, Visits
from copulahmm_jax.emissions.column import AbstractColumn
from copulahmm_jax.emissions.coupled import Coupled
from copulahmm_jax.emissions.product import AbstractProduct
from copulahmm_jax.margins import AbstractMargin, Categorical, Censored, ZeroInflated
from copulahmm_jax.model.laws import Terms, emission_by_row
from copulahmm_jax.numerics.compiling import compiled

Values = Float[np.ndarray, "..."]
Places = Int[np.ndarray, "..."]
# Values go through a compiled function this many at a time, so that it has one shape.
CHUNK = 4096
MEAN_CHUNK = 32


class Numeric(NamedTuple):
    """A law for each of an emission's states. The functions take the states, and a value each."""

    means: Float[np.ndarray, " states"]
    cdf: Callable[[Places, Values], Values]
    quantile: Callable[[Places, Values], Values]
    spacing: float | None = None


class Piece(NamedTuple):
    """In each state, the probability that `column` comes from a law, or takes a level."""

    column: str
    shares: Float[np.ndarray, " states"]
    law: Numeric | None = None
    level: Hashable = None


def pieces(emission: Any, shares: np.ndarray, n_draws: int, seed: int) -> Iterator[Piece]:
    """Those of an emission whose leaves all have the state as their first axis."""
    walk = functools.partial(pieces, n_draws=n_draws, seed=seed)
    match emission:
        case AbstractProduct() | Coupled():
            for part in emission.members if isinstance(emission, Coupled) else emission.parts():
                yield from walk(part, shares)
        case Gated():
            by_level = np.asarray(emission.probs, float).T * shares
            for level, own in zip(emission.branches, by_level, strict=True):
                yield Piece(emission.column, own, level=level)
            for branch, own in zip(emission.branches.values(), by_level, strict=True):
                yield from walk(branch, own)
        case AbstractColumn():
            yield from _of_margin(emission.column, emission.margin, shares)
        case MultivariateNormal():
            scales = np.sqrt(np.diagonal(np.asarray(emission.covariance, float), 0, 1, 2))
            each = zip(emission.columns, np.asarray(emission.loc, float).T, scales.T, strict=True)
            yield from (Piece(column, shares, _normal(loc, scale)) for column, loc, scale in each)
        case Missingness():
            pass
        case _ if type(emission).sample is not AbstractEmission.sample:
            drawn = draws(emission, len(shares), emission.columns, n_draws, seed)
            for column, values in zip(emission.columns, drawn, strict=True):
                yield Piece(column, shares, _empirical(values))


def by_pattern(emission: AbstractEmission, n_states: int, terms: Terms) -> AbstractEmission:
    """Return the emission with its states at each row of `terms` in turn."""
    states = np.tile(np.arange(n_states), len(terms[0]) if terms else 1)
    by_state = [each.repeat(n_states, 0) for each in terms]
    return jax.device_get(emission_by_row(emission, states, by_state))


def log_survival(
    emission: AbstractEmission | None, column: str, n_states: int, points: Float[np.ndarray, " n"]
) -> Float[np.ndarray, "states n"]:
    """Return the log probability of a value above each point, which is -inf without a margin."""
    parts: list[tuple[Any, Any]] = []
    match emission:
        case Joint() if column in emission.margins:
            margin, states = emission.margins[column], np.arange(n_states).repeat(len(points))
            if margin.spacing is not None:
                points = np.floor(points / margin.spacing + 1e-9) * margin.spacing
            found = _in_chunks(_log_survival, CHUNK, margin, states, np.tile(points, n_states))
            return found.reshape(n_states, -1)
        case Gated():
            with np.errstate(divide="ignore"):
                log_probs = np.log(np.asarray(emission.probs, float)).T[..., None]
            parts = [*zip(log_probs, emission.branches.values(), strict=True)]
        case Product():
            parts = [(0, part) for part in emission.emissions]
    terms = [share + log_survival(part, column, n_states, points) for share, part in parts]
    return np.logaddexp.reduce([np.full((n_states, len(points)), -np.inf), *terms])


def draws(
    emission: AbstractEmission, n_states: int, columns: Any, n_draws: int, seed: int
) -> Float[np.ndarray, "columns states draws"]:
    """NaN where a row lacks the column. Each state starts from `seed`, whatever the others are."""
    found, zeros = np.empty((len(columns), n_states, n_draws)), np.zeros(n_draws, int)
    for state in range(n_states):
        alone = jax.tree.map(lambda leaf, state=state: leaf[state : state + 1], emission)
        rows = alone.draw(np.random.default_rng(seed), Visits(zeros, zeros, 0.0 * zeros))
        found[:, state] = [rows.get(column, zeros + np.nan) for column in columns]
    return found


def mixture_quantiles(
    laws: list[Numeric],
    weights: Float[np.ndarray, "laws rows states"],
    states: Int[np.ndarray, "rows states"],
    u: float,
) -> Float[np.ndarray, " rows"]:
    """Each row's least value at which its mixture of `states` has reached the probability `u`."""
    from scipy.optimize.elementwise import find_root

    used, places = np.unique(states, return_inverse=True)
    own = np.array([law.quantile(used, np.full(len(used), u))[places] for law in laws])
    low = np.where(weights > 0, own, np.inf).min((0, 2))
    high = np.where(weights > 0, own, -np.inf).max((0, 2))

    def excess(y: Values, rows: Places) -> Values:
        total = np.zeros(len(rows))
        for law, shares in zip(laws, weights, strict=True):
            (own, at), back = np.broadcast_arrays(states[rows], y[:, None]), ...
            if law.spacing is not None:
                # Discrete values repeat, and so do the states of subjects with equal covariates.
                own, at, back = distinct_pairs(own, np.floor(at / law.spacing + 1e-9) * law.spacing)
            cdf = law.cdf(own.ravel(), at.ravel()).reshape(own.shape)
            total += (shares[rows] * cdf[back]).sum(1)
        return total - u + 1e-14

    rows = np.flatnonzero(low < high)
    rows = rows[excess(low[rows], rows) < 0]
    found = low.copy()
    if not rows.size:
        return found
    spacings = [law.spacing for law in laws if law.spacing is not None]
    # Between its jumps, a discrete law needs no more digits.
    resolution = min(spacings) / 8 if len(spacings) == len(laws) else 0
    width = (high - low)[rows]
    root = find_root(
        lambda share, rows: excess(low[rows] + share * (high - low)[rows], rows),
        (0.0, 1.001),
        args=(rows,),
        tolerances={"xatol": max(resolution / width.max(), 1e-13), "fatol": 0},
    )
    found[rows] = low[rows] + root.x * width
    reach = 2 * resolution + 1e-8 * np.minimum(width, 1e4)
    for jump in [0 * width, *(np.round(found[rows] / each) * each for each in spacings)]:
        found[rows] = np.where(abs(found[rows] - jump) < reach, jump + 0.0, found[rows])
    return found


def _of_margin(column: str, margin: Any, shares: np.ndarray) -> Iterator[Piece]:
    while isinstance(margin, Censored):
        margin = margin.margin
    if isinstance(margin, Categorical):
        by_level = zip(margin.levels or (), np.asarray(margin.probs, float).T, strict=True)
        yield from (Piece(column, shares * probs, level=level) for level, probs in by_level)
        return
    states = np.arange(len(shares))
    means = _in_chunks(_mean, MEAN_CHUNK, margin, states, 0.0 * states)
    functions = (functools.partial(_in_chunks, each, CHUNK, margin) for each in (_cdf, _quantile))
    yield Piece(column, shares, Numeric(means, next(functions), next(functions), margin.spacing))


def _normal(loc: np.ndarray, scale: np.ndarray) -> Numeric:
    from scipy.special import ndtr, ndtri

    return Numeric(
        loc,
        lambda states, y: ndtr((y - loc[states]) / scale[states]),
        lambda states, u: loc[states] + scale[states] * ndtri(u),
    )


def _empirical(values: Float[np.ndarray, "states draws"]) -> Numeric:
    values, n = np.sort(values, 1), values.shape[1]
    # Complex numbers sort by their real part first, so one search serves all states.
    keys = (np.arange(len(values))[:, None] + 1j * values).ravel()
    return Numeric(
        values.mean(1),
        lambda states, y: keys.searchsorted(states + 1j * y, "right") / n - states,
        lambda states, u: values[states, np.ceil(u * n).astype(int) - 1],
        1.0 if (values % 1 == 0).all() else None,
    )


def _in_chunks(question: Callable, size: int, margin: Any, states: Places, x: Values) -> Values:
    answers = []
    for first in range(0, len(states), size):
        rows = np.minimum(np.arange(first, first + size), len(states) - 1)
        by_row = jax.tree.map(lambda leaf, own=states[rows]: leaf[own], margin)
        answers.append(_ask(question, by_row, x[rows]))
    return np.concatenate([np.zeros(0), *map(np.asarray, answers)])[: len(states)]


@functools.partial(compiled, static_argnums=0)
def _ask(question: Callable, margin: AbstractMargin, x: Any) -> Array:
    return jax.vmap(question)(margin, x)


def _cdf(margin: AbstractMargin, y: Scalar) -> Scalar:
    return jnp.exp(margin.log_tails_anywhere(y)[0])


def _log_survival(margin: AbstractMargin, y: Scalar) -> Scalar:
    return margin.log_tails_anywhere(y)[1]


def _quantile(margin: AbstractMargin, u: Scalar) -> Scalar:
    return margin.quantile(u)


def _mean(margin: Any, _: Scalar) -> Scalar:
    """By quadrature of the quantiles over normal scores, so that any margin has one."""
    from scipy.special import ndtr, ndtri

    if isinstance(margin, Censored):
        return _mean(margin.margin, _)
    if isinstance(margin, ZeroInflated):
        return (1 - margin.probs) * _mean(margin.margin, _)
    reach = -ndtri(4 * float(jnp.finfo(float).eps))
    scores = np.linspace(-reach, reach, 65 if margin.spacing is None else 1025)
    values = jax.vmap(lambda u: margin.quantile(u))(jnp.asarray(ndtr(scores)))
    if margin.spacing is None:
        weights = np.exp(-(scores**2) / 2)
        # A tail whose share of the integral still grows this far out has no mean.
        shares = abs(values - values[len(values) // 2]) * weights
        below, above = (jnp.where(tail[4] > tail[6], jnp.inf, 0) for tail in (shares, shares[::-1]))
        return values @ (weights / weights.sum()) + (above - below)
    # Exact where the nodes skip no value. Elsewhere a mass goes to the middle of those it covers.
    above = jax.vmap(lambda y: jnp.exp(margin.log_tails_anywhere(y)[1]))(values)
    middles = (values[:-1] + margin.spacing + values[1:]) / 2
    return values[0] + (above[:-1] - above[1:]) @ (middles - values[0])
