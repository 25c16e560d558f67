"""The marginal distribution of each column in each state, and the quantiles of their mixtures.

The emissions here have NumPy leaves with the state as their first axis, as `by_pattern` returns
them. Their "states" are all pairs of a pattern of covariates and a hidden state.
"""

import abc
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

from copulahmm_jax.analysis.first_passage import batches, distinct_pairs
from copulahmm_jax.analysis.programs import Program, RowFunction, RowType, Task
from copulahmm_jax.emissions import Gated, Joint, Missingness, MultivariateNormal, Product
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.margins import AbstractMargin, Categorical, Censored, ZeroInflated
from copulahmm_jax.model.at_covariates import Terms, distinct, emission_by_row

Values = Float[np.ndarray, " n"]
States = Int[np.ndarray, " n"]
ByState = Float[np.ndarray, " states"]
DRAWS_PER_ROW = 2048


class AbstractMarginal(abc.ABC):
    """The distribution of a numeric column in each state."""

    spacing: float | None = None

    @abc.abstractmethod
    def means(self) -> ByState: ...

    @abc.abstractmethod
    def cdf(self, states: States, y: Values) -> Values: ...

    @abc.abstractmethod
    def quantile(self, states: States, u: Values) -> Values: ...


class Level(NamedTuple):
    """One level of a gate or of a categorical column."""

    value: Hashable


class Component(NamedTuple):
    """In each state, the probability that `column` takes a level or comes from a distribution."""

    column: str
    probs: ByState
    source: Level | AbstractMargin | AbstractMarginal | AbstractEmission


def components(emission: AbstractEmission | None, probs: ByState) -> Iterator[Component]:
    """Yield the mixture components of each column of an emission that applies with `probs`."""
    match emission:
        case None | Missingness():
            pass
        case Product():
            for part in emission.emissions:
                yield from components(part, probs)
        case Joint():
            for column, margin in emission.margins.items():
                yield from _of_margin(column, margin, probs)
        case Gated():
            by_level = dict(
                zip(emission.branches, np.transpose(emission.probs) * probs, strict=True)
            )
            yield from (Component(emission.column, p, Level(v)) for v, p in by_level.items())
            for level, branch in emission.branches.items():
                yield from components(branch, by_level[level])
        case MultivariateNormal():
            # The attribute `covariance` would compile.
            unit_lower = np.tril(np.asarray(emission.t_factor), -1) + np.eye(len(emission.columns))
            squares = np.linalg.inv(unit_lower) ** 2
            scales = np.sqrt((squares * np.asarray(emission.d_factor)[:, None]).sum(2))
            locs = np.transpose(emission.loc)
            for column, loc, scale in zip(emission.columns, locs, scales.T, strict=True):
                yield Component(column, probs, _Normal(loc, scale))
        case _ if type(emission).sample is not AbstractEmission.sample:
            yield from (Component(column, probs, emission) for column in emission.columns)


def _of_margin(column: str, margin: AbstractMargin, probs: ByState) -> Iterator[Component]:
    match margin:
        case Censored():
            yield from _of_margin(column, margin.margin, probs)
        case ZeroInflated():
            yield Component(column, probs * margin.probs, _Zero(len(probs), margin.spacing))
            yield from _of_margin(column, margin.margin, probs * (1 - margin.probs))
        case Categorical():
            by_level = zip(margin.levels or (), np.transpose(margin.probs) * probs, strict=True)
            yield from (Component(column, p, Level(level)) for level, p in by_level)
        case _:
            yield Component(column, probs, margin)


def margin_tasks(parts: Sequence[Component], with_quantiles: bool = True) -> list[Task]:
    """Return what a `Program` must evaluate for the margins and custom emissions among these."""
    results = {_log_tails: np.zeros((1, 2))} | ({_quantile: np.zeros(1)} if with_quantiles else {})
    tasks = []
    for _, probs, source in parts:
        if isinstance(source, AbstractMargin):
            row = RowType.of((source, probs))
            tasks += [Task(function, row, RowType.of(shape)) for function, shape in results.items()]
        elif isinstance(source, AbstractEmission) and with_quantiles:
            tasks.append(draw_task(source, len(probs), source.columns))
    return tasks


@dataclass(frozen=True)
class _Draw:
    """The row function that draws `columns` from one state, `DRAWS_PER_ROW` times."""

    columns: tuple[str, ...]

    def __call__(self, _: object, row: tuple[AbstractEmission, Array]) -> Array:
        emission, (seed, part) = row[0], jnp.unstack(row[1].astype(np.uint32))
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), part), DRAWS_PER_ROW)

        def one(key: PRNGKeyArray) -> Float[Array, " columns"]:
            drawn = emission.sample_columns(key, jnp.zeros((), int), jnp.zeros(()))
            return jnp.array([drawn.get(column, jnp.nan) for column in self.columns], float)

        return jax.vmap(one, out_axes=1)(keys)


def draw_task(emission: AbstractEmission, n_states: int, columns: Sequence[str]) -> Task:
    """Return what a `Program` must evaluate for `draws`."""
    row, result = (emission, np.zeros((n_states, 2))), np.zeros((1, len(columns), DRAWS_PER_ROW))
    return Task(_Draw(tuple(columns)), RowType.of(row), RowType.of(result))


def marginals(
    emission: AbstractEmission, n_states: int, program: Program, n_draws: int, seed: int
) -> Iterator[tuple[str, ByState, Level | AbstractMarginal]]:
    """Yield each component with a distribution that can be evaluated, if need be from draws."""
    drawn: dict[int, Float[np.ndarray, "columns states draws"]] = {}
    for column, probs, source in components(emission, np.ones(n_states)):
        if isinstance(source, AbstractMargin):
            source = _Margin(source, n_states, program)
        elif isinstance(source, AbstractEmission):
            if id(source) not in drawn:
                drawn[id(source)] = draws(source, n_states, source.columns, n_draws, seed, program)
            source = _Empirical(drawn[id(source)][source.columns.index(column)])
        yield column, probs, source


def by_pattern(emission: AbstractEmission, n_states: int, terms: Terms) -> AbstractEmission:
    """Return the emission with its states at each row of `terms` in turn."""
    states = np.tile(np.arange(n_states), len(terms[0]) if terms else 1)
    by_state = [matrix.repeat(n_states, 0) for matrix in terms]
    return jax.device_get(emission_by_row(emission, states, by_state))


def log_survival(
    emission: AbstractEmission | None,
    column: str,
    n_states: int,
    points: Values,
    program: Program | None = None,
) -> Float[np.ndarray, "states n"]:
    """Return the log probability of a value above each point from 0: -inf without a margin."""
    parts = [part for part in components(emission, np.ones(n_states)) if part.column == column]
    program = program or Program((), margin_tasks(parts, with_quantiles=False))
    states = np.arange(n_states).repeat(len(points))
    total = np.full((n_states, len(points)), -np.inf)
    for _, probs, margin in parts:
        if isinstance(margin, AbstractMargin):
            y = np.tile(_round_down(points, margin.spacing), n_states)
            above = _Margin(margin, n_states, program).log_tails(states, y)[:, 1]
            with np.errstate(divide="ignore"):
                total = np.logaddexp(total, np.log(probs)[:, None] + above.reshape(n_states, -1))
    return total


def draws(
    emission: AbstractEmission,
    n_states: int,
    columns: Sequence[str],
    n_draws: int,
    seed: int,
    program: Program,
) -> Float[np.ndarray, "columns states draws"]:
    """Return draws of the columns, NaN where a row lacks one. Each state starts from `seed`."""
    n_parts = -(-n_draws // DRAWS_PER_ROW)
    states, parts = np.divmod(np.arange(n_states * n_parts), n_parts)
    # A program passes numbers as floats, which hold 24 bits exactly.
    seeds = np.stack([0 * parts + np.random.default_rng(seed).integers(2**24), parts], 1)
    values = program.map(
        _Draw(tuple(columns)), (jax.tree.map(lambda a: a[states], emission), seeds)
    )
    return np.moveaxis(values, 1, 0).reshape(len(columns), n_states, -1)[..., :n_draws]


def mixture_quantiles(
    parts: Sequence[AbstractMarginal],
    weights: Float[np.ndarray, "parts rows hidden"],
    states: Int[np.ndarray, "rows hidden"],
    levels: Float[np.ndarray, " levels"],
) -> Float[np.ndarray, "rows levels"]:
    """Return the least values at which each row's mixture has reached the probabilities `levels`.

    The components' own quantiles bracket the mixture's, which is then a root of its CDF.
    """
    from scipy.optimize.elementwise import find_root

    used, index = np.unique(states, return_inverse=True)
    grid = used.repeat(len(levels)), np.tile(levels, len(used))
    by_part = np.array([part.quantile(*grid).reshape(len(used), -1)[index] for part in parts])
    low = np.where(weights[..., None] > 0, by_part, np.inf).min((0, 2)).ravel()
    high = np.where(weights[..., None] > 0, by_part, -np.inf).max((0, 2)).ravel()

    def excess(y: Values, cells: Int[np.ndarray, " n"]) -> Values:
        rows, level = np.divmod(cells, len(levels))
        total = np.zeros(len(rows))
        for part, shares in zip(parts, weights, strict=True):
            (state, value), pair = np.broadcast_arrays(states[rows], y[:, None]), ...
            if part.spacing is not None:
                # Discrete values repeat, and so do the states of subjects with equal covariates.
                state, value, pair = distinct_pairs(state, _round_down(value, part.spacing))
            cdf = part.cdf(state.ravel(), value.ravel()).reshape(state.shape)
            total += (shares[rows] * cdf[pair]).sum(1)
        return total - levels[level] + 1e-14

    cells = np.flatnonzero(low < high)
    cells = cells[excess(low[cells], cells) < 0]
    if not cells.size:
        return low.reshape(len(states), -1)
    spacings = [part.spacing for part in parts if part.spacing is not None]
    # Between its jumps, a discrete distribution needs no more digits.
    resolution = min(spacings) / 8 if len(spacings) == len(parts) else 0
    width = (high - low)[cells]
    root = find_root(
        lambda share, cells: excess(low[cells] + share * (high[cells] - low[cells]), cells),
        (0.0, 1.001),
        args=(cells,),
        tolerances={"xatol": max(resolution / width.max(), 1e-13), "fatol": 0},
    )
    roots, reach = low[cells] + root.x * width, 2 * resolution + 1e-8 * np.minimum(width, 1e4)
    for jump in [0 * width, *(np.round(roots / spacing) * spacing for spacing in spacings)]:
        roots = np.where(abs(roots - jump) < reach, jump + 0.0, roots)
    low[cells] = roots
    return low.reshape(len(states), -1)


def _round_down(y: np.ndarray, spacing: float | None) -> np.ndarray:
    return y if spacing is None else np.floor(y / spacing + 1e-9) * spacing


class _Margin(AbstractMarginal):
    """A margin, evaluated by a program that has its `margin_tasks`."""

    def __init__(self, margin: AbstractMargin, n_states: int, program: Program):
        self.margin, self.n_states, self.program = margin, n_states, program
        self.spacing = margin.spacing

    def _map(self, function: RowFunction, states: States, x: Values) -> np.ndarray:
        return self.program.map(function, (jax.tree.map(lambda a: a[states], self.margin), x))

    def log_tails(self, states: States, y: Values) -> Float[np.ndarray, "n 2"]:
        return self._map(_log_tails, states, y)

    def cdf(self, states: States, y: Values) -> Values:
        return np.exp(self.log_tails(states, y)[:, 0])

    def quantile(self, states: States, u: Values) -> Values:
        return self._map(_quantile, states, u)

    def means(self) -> ByState:
        r"""Return $\int F^{-1}(\Phi(z)) \phi(z) dz$ by quadrature, which suits any margin."""
        from scipy.special import ndtr, ndtri

        reach = -ndtri(4 * float(np.finfo(jax.dtypes.canonicalize_dtype(float)).eps))
        scores = np.linspace(-reach, reach, 65 if self.spacing is None else 1025)
        # A margin that reads few covariates, or none, is the same in many states.
        leaves = [leaf.reshape(self.n_states, -1) for leaf in jax.tree.leaves(self.margin)]
        kind = distinct(leaves, self.n_states)[1].ravel()
        means, firsts = np.empty(self.n_states), np.unique(kind, return_index=True)[1]
        for batch in batches(firsts, len(scores)):
            states = batch.repeat(len(scores))
            values = self.quantile(states, np.tile(ndtr(scores), len(batch))).reshape(
                len(batch), -1
            )
            with np.errstate(invalid="ignore", over="ignore"):
                if self.spacing is None:
                    means[batch] = _continuous_means(values, scores)
                else:
                    means[batch] = self._discrete_means(states, values, self.spacing)
        return means[firsts[kind]]

    def _discrete_means(
        self, states: States, values: Float[np.ndarray, "states nodes"], spacing: float
    ) -> ByState:
        """Return exact means, but that the mass between two nodes sits in the middle of them."""
        state, value, pair = distinct_pairs(states, values.ravel())
        above = np.exp(self.log_tails(state, value)[pair, 1]).reshape(values.shape)
        middles = (values[:, :-1] + spacing + values[:, 1:]) / 2
        return values[:, 0] - (np.diff(above) * (middles - values[:, :1])).sum(1)


def _continuous_means(
    values: Float[np.ndarray, "states nodes"], scores: Float[np.ndarray, " nodes"]
) -> ByState:
    weights = np.exp(-(scores**2) / 2)
    # A tail whose share of the integral still grows this far out has no mean.
    shares = abs(values - values[:, len(scores) // 2, None]).T * weights[:, None]
    below, above = (np.where(tail[4] > tail[6], np.inf, 0) for tail in (shares, shares[::-1]))
    return values @ (weights / weights.sum()) + (above - below)


def _log_tails(_: object, row: tuple[AbstractMargin, Scalar]) -> tuple[Scalar, Scalar]:
    return row[0].log_tails_anywhere(row[1])


def _quantile(_: object, row: tuple[AbstractMargin, Scalar]) -> Scalar:
    return row[0].quantile(row[1])


class _Normal(AbstractMarginal):
    def __init__(self, loc: ByState, scale: ByState):
        self.loc, self.scale = loc, scale

    def means(self) -> ByState:
        return self.loc

    def cdf(self, states: States, y: Values) -> Values:
        from scipy.special import ndtr

        return ndtr((y - self.loc[states]) / self.scale[states])

    def quantile(self, states: States, u: Values) -> Values:
        from scipy.special import ndtri

        return self.loc[states] + self.scale[states] * ndtri(u)


class _Zero(AbstractMarginal):
    """The point mass of a zero-inflated margin."""

    def __init__(self, n_states: int, spacing: float | None):
        self.n_states, self.spacing = n_states, spacing

    def means(self) -> ByState:
        return np.zeros(self.n_states)

    def cdf(self, states: States, y: Values) -> Values:
        return 1.0 * (y >= 0)

    def quantile(self, states: States, u: Values) -> Values:
        return 0 * u


class _Empirical(AbstractMarginal):
    def __init__(self, values: Float[np.ndarray, "states draws"]):
        self.values = np.sort(values, 1)
        self.spacing = 1.0 if (values % 1 == 0).all() else None
        # Complex numbers sort by their real part first, so one search serves all states.
        self._keys = (np.arange(len(values))[:, None] + 1j * self.values).ravel()

    def means(self) -> ByState:
        return self.values.mean(1)

    def cdf(self, states: States, y: Values) -> Values:
        return self._keys.searchsorted(states + 1j * y, "right") / self.values.shape[1] - states

    def quantile(self, states: States, u: Values) -> Values:
        return self.values[states, np.ceil(u * self.values.shape[1]).astype(int) - 1]
