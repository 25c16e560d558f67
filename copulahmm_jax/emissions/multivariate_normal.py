"""The Gaussian family with modified Cholesky covariances."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from copulahmm_jax.copulas.rosenblatt import ConditionalCDFs, normal_conditional_cdfs
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.base import check_distinct
from copulahmm_jax.emissions.built_in import AbstractBuiltInEmission
from copulahmm_jax.emissions.checks import check_independent, check_sizes, check_varies
from copulahmm_jax.emissions.cholesky import factorise
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.emissions.observations import (
    EncodedColumn,
    aligned,
    encode_column,
    encode_patterns,
    start_sample,
    summarise_array_column,
    summarise_panel_column,
)
from copulahmm_jax.emissions.rows import (
    ArrayRows,
    Drawn,
    DrawnColumns,
    Index,
    Mask,
    OnRows,
    Positions,
    Visits,
)
from copulahmm_jax.margins.base import PerState
from copulahmm_jax.margins.continuous import Normal
from copulahmm_jax.margins.summary import (
    COLLAPSED_WIDTH,
    SMALLEST_WIDTH,
    ColumnSummary,
    weighted_mean_and_variance,
)
from copulahmm_jax.numerics import gaussian, linalg
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.elementary import float_info
from copulahmm_jax.numerics.linalg import sweep
from copulahmm_jax.numerics.sums import for_whole_batch, once, ratio
from copulahmm_jax.parameters.constraints import positive_vector, real_vector, unit_lower
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.term import Preconditioner, PseudoRows, no_data
from copulahmm_jax.parameters.vectors import newton_solver, stack, unstack

Vector = Float[Array, "states p"]
Matrix = Float[Array, "states p p"]
Patterns = Bool[Array, "patterns p"] | None
Result = TypeVar("Result")
MAX_CYCLES = 200
MAX_NORMAL_COLUMNS = 100


class NormalRows(NamedTuple):
    """The columns' values, and their patterns of missing cells if there are any."""

    values: Float[Array, "*blocks p rows"]
    gaps: gaussian.MissingPatterns | None


class TracedRows(NamedTuple):
    """Traced columns as they came, since encoding a block while it is in the cache costs less."""

    columns: list[Float[Array, "*blocks rows"]]
    is_read: Bool[Array, "*blocks rows"]

    @property
    def seen(self) -> list[Mask]:
        return [~jnp.isnan(column) & self.is_read for column in self.columns]

    @property
    def n_seen(self) -> Int[Array, "*blocks rows"]:
        return jnp.asarray(sum(seen.astype(np.int8) for seen in self.seen))

    @property
    def values(self) -> Float[Array, "p rows"]:
        return jnp.where(jnp.stack(self.seen), jnp.stack(self.columns), 0)

    @property
    def gaps(self) -> gaussian.MissingPatterns:
        return gaussian.MissingPatterns(None, jnp.stack(self.seen, 1))


Rows = NormalRows | TracedRows


class NormalTables(NamedTuple):
    """What the log density needs of the parameters. The whitener is D^(-1/2) T."""

    loc: Vector
    whitener: Matrix
    log_det: Float[Array, "states 1"]
    covariance: Matrix
    conditionals: gaussian.Conditionals | None


class Residuals(NamedTuple):
    """Each column's distance from each state's `loc`, with missing cells at their expectation."""

    columns: list[OnRows]
    loc: Vector
    conditionals: gaussian.Conditionals | None
    gaps: gaussian.MissingPatterns | None

    def moments(self, weights: OnRows) -> "Moments":
        weight, total, scatter = gaussian.expected_moments(
            weights, self.columns, self.conditionals, self.gaps
        )
        return Moments(weight, weight[:, None] * self.loc, total, scatter)


Saved = Residuals | tuple[NormalTables, TracedRows]


class Moments(NamedTuple):
    """Σ w, Σ w a, Σ w r and Σ w r r', for r = y - a about each state's own mean a.

    Sums about the state's mean lose nothing, however far it is from the origin.
    """

    weight: PerState
    anchors: Vector
    total: Vector
    scatter: Matrix

    def about(self, loc: Vector) -> tuple[Vector, Matrix]:
        """Return the total and the scatter of the rows' distances from `loc`."""
        shift = ratio(self.anchors, self.weight[:, None]) - loc
        total = self.total + self.weight[:, None] * shift
        cross = shift[..., None] * (self.total + total)[:, None] / 2
        return total, self.scatter + cross + cross.mT

    def with_prior(self, loc: Vector, prior: PseudoRows) -> tuple[PerState, Matrix]:
        """Return the weight and the scatter about `loc`, pseudo-rows included."""
        imitated = prior.rows[:, None, None] * jnp.diag(prior.spread.variance)[None]
        return self.weight + prior.rows, self.about(loc)[1] + imitated


class MultivariateNormal(AbstractBuiltInEmission, AbstractFactor):
    r"""Normal `columns` with mean `loc` and `covariance` Σ, stored as $Σ^{-1} = T' D^{-1} T$.

    `t_factor` is unit lower triangular: its row r holds minus the coefficients of column r on the
    columns before it. `d_factor` holds the residual variances. `structure` says whether T is Equal
    or Variable across states, whether D is, and whether D is Anisotropic or Isotropic. With `bands`
    only that many sub-diagonals of T are free.
    """

    columns: tuple[str, ...] = eqx.field(static=True)
    structure: str = eqx.field(static=True)
    bands: int | None = eqx.field(static=True)
    loc: Learned[Vector] = parameter(real_vector)
    t_factor: Learned[Matrix] = parameter(unit_lower)
    d_factor: Learned[Vector] = parameter(positive_vector)

    def __init__(
        self,
        columns: Sequence[str],
        structure: str = "VVA",
        bands: int | None = None,
        loc: Any = None,
        covariance: Any = None,
    ):
        self.columns = (columns,) if isinstance(columns, str) else tuple(columns)
        check_distinct(self.columns, "MultivariateNormal", most=MAX_NORMAL_COLUMNS)
        self.t_factor, self.d_factor = factorise(covariance, len(self.columns), structure, bands)
        self.structure, self.bands = structure, None if bands is None else int(bands)
        name = self.label("loc")
        self.loc = Parameter.of(loc, real_vector, name).sized((len(self.columns),), name)

    @property
    def covariance(self) -> Matrix | None:
        if self.t_factor is None or self.d_factor is None:
            return None
        return _covariance(self.t_factor, self.d_factor)

    def estimates(self) -> Iterator[tuple[str, np.ndarray]]:
        loc, covariance = np.asarray(self.loc), np.asarray(self.covariance)
        scale = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        for j, column in enumerate(self.columns):
            yield f"{column} loc", loc[:, j]
            yield f"{column} scale", scale[:, j]
        for (i, first), (j, second) in itertools.combinations(enumerate(self.columns), 2):
            yield f"{first}, {second} correlation", covariance[:, i, j] / scale[:, i] / scale[:, j]

    def signature(self) -> Hashable:
        return MultivariateNormal, self.columns

    def summarise(self, panel: Panel, rows: Positions) -> ColumnSummary:
        summaries = [summarise_panel_column(Normal(), c, panel, rows, False) for c in self.columns]
        return jax.tree.map(lambda *by_column: np.stack(by_column), *summaries)

    def check_estimable(self, panel: Panel, rows: Positions) -> None:
        values, d_factor = self.features(panel), self.stored("d_factor").layout
        needs_spread = bool(d_factor.n_free) and 1 not in d_factor.ties
        for column in self.columns:
            check_varies(values[column], column, needs_spread)
            check_sizes(panel, column, values[column], values[column])
        if needs_spread and self.bands is None:
            check_independent(values, rows)

    def encode(self, panel: Panel, index: Index) -> tuple[NormalRows, Patterns]:
        values = aligned(len(index), len(self.columns), index.shape[1])
        masks = []
        for j, column in enumerate(self.features(panel).values()):
            cells = encode_column(column, index, False)[0]
            values[:, j] = cells.values
            masks.append(cells.seen)
        if all(mask is None for mask in masks):
            return NormalRows(cast(Array, values), None), None
        seen = [np.broadcast_to(True if mask is None else mask, index.shape) for mask in masks]
        gaps, patterns = encode_patterns(seen, not self.varies_by_row)
        return NormalRows(cast(Array, values), gaps), patterns

    def accepts(self, rows: ArrayRows) -> Mask:
        is_infinite = (jnp.isinf(rows.columns[column]) for column in self.columns)
        return ~functools.reduce(jnp.logical_or, is_infinite)

    def encode_arrays(self, rows: ArrayRows) -> tuple[Rows, None]:
        traced = TracedRows([rows.columns[column] for column in self.columns], rows.is_read)
        return NormalRows(traced.values, traced.gaps) if self.varies_by_row else traced, None

    def summarise_arrays(self, rows: ArrayRows, everywhere: ArrayRows) -> ColumnSummary:
        summaries = [
            summarise_array_column(Normal(), c, rows, everywhere, False) for c in self.columns
        ]
        return jax.tree.map(lambda *by_column: jnp.stack(by_column), *summaries)

    def sample_columns(self, key: PRNGKeyArray, number: Scalar, elapsed: Scalar) -> Drawn:
        noise = jax.random.normal(key, self.loc.shape) * jnp.sqrt(self.d_factor)
        values = self.loc + linalg.invert_unit_lower(self.t_factor) @ noise
        return dict(zip(self.columns, values, strict=True))

    def _whitener(self) -> Matrix:
        return self.t_factor * jnp.exp(-self.coordinates("d_factor") / 2)[..., None]

    def precompute(self, shared: Patterns) -> NormalTables:
        covariance = _covariance(self.t_factor, self.d_factor)
        conditionals = None if shared is None else gaussian.condition(covariance, shared)
        log_det = self.coordinates("d_factor").sum(1, keepdims=True)
        return NormalTables(self.loc, self._whitener(), log_det, covariance, conditionals)

    def forward(self, tables: NormalTables, cells: Rows) -> tuple[OnRows, Saved]:
        if isinstance(cells, NormalRows):
            return _score(tables, *cells)
        log_density = _on_arrays(lambda log_density, _: log_density, tables, cells)
        return jnp.where(cells.n_seen[None] > 0, log_density, 0), (tables, cells)

    def statistics(self, saved: Saved, weights: OnRows) -> Moments:
        if isinstance(saved, Residuals):
            return saved.moments(weights)
        weights = jnp.where(saved[1].n_seen[None] > 0, weights, 0)
        return _on_arrays(lambda _, residuals: residuals.moments(weights), *saved)

    def gradient_collector(self, shared: Patterns) -> Self:
        return self  # The moments cost a fraction of a reverse pass over the rows.

    def log_density(self, tables: NormalTables, cells: Rows) -> OnRows:
        return self.forward(tables, cells)[0]

    def conditional_cdfs(
        self, shared: Patterns, cells: Rows, order: Sequence[str]
    ) -> ConditionalCDFs:
        centred = cells.values[:, None] - self.loc.T[..., None]
        covariance, places = self.precompute(None).covariance, [*map(self.columns.index, order)]
        return normal_conditional_cdfs(centred, covariance, cells.gaps, shared, places)

    def _expected(self, weight: PerState | float, scatter: Matrix) -> PerState:
        whitener, log_det = self._whitener(), self.coordinates("d_factor").sum(1)
        return -(weight * log_det + ((whitener @ scatter) * whitener).sum((1, 2))) / 2

    def objective(self, statistics: Moments, prior: PseudoRows | None) -> Scalar:
        return self.expected(statistics.weight, statistics.about(self.loc)[1], prior)

    def expected(self, weight: PerState, scatter: Matrix, prior: PseudoRows | None) -> Scalar:
        """Return the objective, given the rows' scatter about their means."""
        expected = self._expected(weight, scatter)
        if prior is None:
            return expected.sum()
        return (expected + prior.rows * self.penalty(prior.spread)).sum()

    def maximise(self, statistics: Moments, prior: PseudoRows) -> Self:
        fitted = self._with_best_loc(statistics)
        rows, scatter = statistics.with_prior(fitted.loc, prior)

        def cycle(part: Self) -> tuple[Self, Array]:
            cycled = part._with_best_t(rows, scatter)._with_best_d(rows, scatter, prior.spread)
            change = abs(cycled.coordinates("d_factor") - part.coordinates("d_factor")).max()
            return cycled, change > float_info().eps ** 0.7

        t_ties, d_ties = (self.stored(name).layout.ties for name in ("t_factor", "d_factor"))
        if not t_ties or 0 in d_ties:
            return cycle(fitted)[0]

        # One T for states with their own D has no closed form; each half of a cycle rises.
        def unless_still(_: Array, state: tuple[Self, Array]) -> tuple[Self, Array]:
            return jax.lax.cond(state[1], lambda: cycle(state[0]), lambda: state)

        return jax.lax.fori_loop(0, MAX_CYCLES, unless_still, (fitted, jnp.array(True)))[0]

    def dependence(self) -> PyTree:
        return self.stored("t_factor"), self.stored("d_factor")

    def preconditioner(self, statistics: Moments, prior: PseudoRows) -> Preconditioner:
        """Return the division by the information's blocks: `loc`, T's rows and D's entries.

        At a free maximum there is nothing between them. Inverting the whole would cost p⁶.
        """
        t_factor, d_factor = self.stored("t_factor"), self.stored("d_factor")
        rows, scatter = statistics.with_prior(self.loc, prior)
        for_loc, is_free = self._loc_solver(statistics.weight), t_factor.layout.is_free
        swept, variance = self._regressions(scatter)
        inverses = jnp.where(is_free[..., None] & is_free[:, :, None], -swept, 0)
        for_d = d_factor.pool(rows[:, None] / 2 + self.ridge)
        return lambda slopes: [
            for_loc(slopes[0]),
            (inverses * t_factor.pool(slopes[1])[:, :, None]).sum(-1) * variance[..., None],
            ratio(d_factor.pool(slopes[2]), for_d),
        ]

    def _loc_solver(self, weight: PerState) -> Callable[[Vector], Vector]:
        """Return the map from a gradient in `loc` to its Newton step."""
        loc, whitener = self.stored("loc"), self._whitener()
        active = whitener[..., loc.layout.active]
        solve = newton_solver(loc, weight[:, None, None] * (active.mT @ active))
        return lambda slope: unstack(loc, solve(stack(loc, [slope])), [jnp.zeros_like(slope)])[0]

    def _with_best_loc(self, statistics: Moments) -> Self:
        loc, (total, _) = self.stored("loc"), statistics.about(self.loc)
        weight, is_free = statistics.weight[:, None], loc.layout.is_free
        if not loc.layout.is_tied and (is_free.all(1) == is_free.any(1)).all():
            shift = ratio(total, weight)
        else:  # Fixed or tied entries pull on the others through the precision.
            precision = self._whitener().mT @ self._whitener()
            shift = self._loc_solver(statistics.weight)((precision * total[:, None]).sum(-1))
        return self.replace(loc=loc.with_value(self.loc + shift, loc.pool(weight) > no_data()))

    def _regressions(self, scatter: Matrix) -> tuple[Float[Array, "states p p p"], Vector]:
        """Return for each column the scatter swept on its free predecessors, and its variance."""
        layout, scatter, variance = self.stored("t_factor").layout, scatter[:, None], self.d_factor
        if layout.ties:
            variance = jnp.broadcast_to(variance.min(0), variance.shape)
            precision = layout.is_free.any(2) * variance / self.d_factor
            scatter = (scatter * precision[..., None, None]).sum(0, keepdims=True)
        return sweep(scatter, layout.is_free)[0], variance

    def _with_best_t(self, rows: PerState, scatter: Matrix) -> Self:
        """Return the emission in which row r of T regresses column r on its free predecessors."""
        t_factor = self.stored("t_factor")
        slopes = jnp.diagonal(self._regressions(scatter)[0], axis1=1, axis2=2).mT
        has_data = t_factor.pool(rows[:, None, None]) > no_data()
        return self.replace(t_factor=t_factor.with_value(-slopes, has_data))

    def _with_best_d(self, rows: PerState, scatter: Matrix, summary: ColumnSummary) -> Self:
        d_factor = self.stored("d_factor")
        squares = ((self.t_factor @ scatter) * self.t_factor).sum(2)
        least = jnp.maximum(
            rows[:, None] * (SMALLEST_WIDTH * summary.resolution[None]) ** 2,
            gaussian.singularity_threshold() / 100 * jnp.diagonal(scatter, axis1=1, axis2=2),
        )
        pooled = d_factor.pool(rows[:, None])
        variance = ratio(jnp.maximum(d_factor.pool(squares), d_factor.pool(least)), pooled)
        has_data = pooled > no_data()
        return self.replace(
            d_factor=d_factor.with_value(jnp.where(has_data, variance, 1), has_data)
        )

    def start(self, cells: Rows, shared: Patterns, weights: OnRows, summary: ColumnSummary) -> Self:
        def one(y: Array, seen: Array | None, summary: ColumnSummary) -> tuple[PerState, PerState]:
            sample = start_sample(EncodedColumn(y, seen), None, weights, summary)
            return weighted_mean_and_variance(*sample, summary)

        seen = None if cells.gaps is None else cells.gaps.by_column(shared)
        mean, variance = jax.vmap(one, out_axes=1)(cells.values, seen, summary)
        located = self.started(loc=mean, t_factor=jnp.eye(len(self.columns)))
        return located.started(d_factor=variance + (mean - located.loc) ** 2)

    def penalty(self, summary: ColumnSummary) -> PerState:
        best = -(jnp.log(summary.variance) + 1).sum() / 2
        penalty = self._expected(1.0, jnp.diag(summary.variance)[None]) - best
        return jnp.where(self.is_free("d_factor").any(1), penalty, 0)

    def collapsed(self, summary: ColumnSummary) -> Bool[Array, " states"]:
        variance = jnp.diagonal(_covariance(self.t_factor, self.d_factor), axis1=1, axis2=2)
        on_one_value = variance < (COLLAPSED_WIDTH * summary.resolution[None]) ** 2
        on_a_plane = self.d_factor < gaussian.singularity_threshold() * variance
        return ((on_one_value | on_a_plane) & self.is_free("d_factor")).any(1)

    def draw(self, rng: np.random.Generator, visits: Visits) -> DrawnColumns:
        factor = np.linalg.inv(np.asarray(self._whitener(), np.float64))
        values = np.asarray(self.loc)[visits.states] + gaussian.draw(rng, factor, visits.states)
        return dict(zip(self.columns, values.T, strict=True))

    def typical_values(self) -> PerState:
        return self.loc[:, 0]


def _score(
    tables: NormalTables, values: Iterable[Array], gaps: gaussian.MissingPatterns | None
) -> tuple[OnRows, Residuals]:
    """Return the rows' log densities, and their residuals."""
    residuals = [y[None] - tables.loc[:, j, None] for j, y in enumerate(values)]
    return score_residuals(tables, residuals, gaps)


def score_residuals(
    tables: NormalTables, residuals: gaussian.Vectors, gaps: gaussian.MissingPatterns | None
) -> tuple[OnRows, Residuals]:
    """Return what `_score` does, given each column's distance from its mean in each state."""
    conditionals = None
    if gaps is None:
        normaliser = tables.log_det + len(residuals) * math.log(math.tau)
    else:
        conditionals = gaps.conditionals(tables.covariance, tables.conditionals)
        residuals = gaussian.complete(residuals, conditionals, gaps)
        normaliser = gaps.by_row(
            conditionals.log_det + conditionals.n_seen[None] * math.log(math.tau)
        )
    distance = gaussian.squared_distance(residuals, tables.whitener)
    return -(normaliser + distance) / 2, Residuals([*residuals], tables.loc, conditionals, gaps)


def _on_arrays(
    read: Callable[[OnRows, Residuals], Result], tables: NormalTables, cells: TracedRows
) -> Result:
    """Return `read` of `_score` for traced arrays. The caller must mask rows without any cell.

    Missing cells are integrated out only if some row has a part of its cells.
    """

    def with_gaps() -> Result:
        by_pattern, patterns = cells.gaps.tabulated()
        table = None if patterns is None else gaussian.condition(tables.covariance, patterns)
        return read(*_score(tables._replace(conditionals=table), cells.values, by_pattern))

    def whole() -> Result:
        values = [once(jnp.where(n_seen > 0, column, 0)) for column in cells.columns]
        return read(*_score(tables, values, None))

    n_seen = cells.n_seen
    is_whole = ((n_seen == 0) | (n_seen == len(cells.columns))).all()
    return jax.lax.cond(for_whole_batch(is_whole), whole, with_gaps)


@compiled
def _covariance(t_factor: Matrix, d_factor: Vector) -> Matrix:
    inverse = linalg.invert_unit_lower(t_factor)
    return (inverse * d_factor[..., None, :]) @ inverse.mT
