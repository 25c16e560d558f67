"""A multivariate normal whose mean is linear in covariates or lags, fitted by least squares."""

from collections.abc import Callable
from typing import NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.emissions.multivariate_normal import (
    Moments,
    MultivariateNormal,
    NormalTables,
    Residuals,
    score_residuals,
)
from copulahmm_jax.emissions.regressed import Regressed, RegressedRows, regressed
from copulahmm_jax.emissions.rows import OnRows
from copulahmm_jax.margins.base import PerState
from copulahmm_jax.numerics import gaussian
from copulahmm_jax.numerics.linalg import sweep
from copulahmm_jax.numerics.sums import UNROLL_LIMIT, fold, once, ratio, weighted_sums
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.part import layouts_of, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.term import AbstractTerm, Preconditioner, PseudoRows, no_data
from copulahmm_jax.parameters.vectors import diagonal_matrices, newton_solver, stack, unstack

# The intercept and then each slope, for the features x: a 1 and the standardised terms.
Coefficients = Float[Array, "states q p"]


class RegressionMoments(NamedTuple):
    """Σ w, Σ w A, Σ w x x', Σ w x r' and Σ w r r', for r = y - A' x at the coefficients A."""

    weight: PerState
    anchors: Coefficients
    gram: Float[Array, "states q q"]
    cross: Coefficients
    scatter: Float[Array, "states p p"]

    def about(self, coefficients: Coefficients) -> tuple[Coefficients, Float[Array, "states p p"]]:
        """Return `cross` and `scatter` for the residuals under other coefficients."""
        shift = ratio(self.anchors, self.weight[:, None, None]) - coefficients
        cross = self.cross + _times(self.gram, shift)
        half = _times(shift.mT, self.cross + cross) / 2
        return cross, self.scatter + half + half.mT


class LinearNormal(Regressed):
    """A `MultivariateNormal` in which only `loc` has a formula, so that its M-step is exact."""

    information = AbstractTerm.information

    @property
    def is_exact(self) -> bool:
        return True

    @property
    def score_size(self) -> int:
        return 0

    @property
    def _normal(self) -> MultivariateNormal:
        return cast(MultivariateNormal, self.centre)

    @property
    def _loc(self) -> Linear:
        return cast(Linear, regressions_of(self.factor)[0])

    @property
    def _coefficients(self) -> Coefficients:
        return jnp.stack([p.coordinates for p in parameters_of(self._loc)], 1)

    @property
    def _is_unconstrained(self) -> bool:
        return all(x.is_free.all() and not x.is_tied for x in layouts_of(self._loc))

    def row_size(self, panel: Panel) -> int:
        return self.centre.row_size(panel) + len(self._loc.slopes)

    def precompute(self, shared: PyTree) -> tuple[NormalTables, Coefficients]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._normal.precompute(shared), self._coefficients

    def precompute_forward(self, shared: PyTree) -> PyTree:
        return self.precompute(shared)

    def forward(self, tables: PyTree, cells: RegressedRows) -> tuple[OnRows, PyTree]:
        (normal, coefficients), (values, gaps) = tables, cells.cells
        terms = once(self._loc.standardised(cast(Array, cells.terms[0]).T).T)
        if len(terms) > UNROLL_LIMIT:
            shifts = jnp.unstack(coefficients[:, 1:].mT @ terms[None], axis=1)
        else:
            shifts = [
                sum(slopes[:, i, None] * term[None] for i, term in enumerate(terms))
                for slopes in jnp.unstack(coefficients[:, 1:], axis=2)
            ]
        pairs = enumerate(zip(values, shifts, strict=True))
        residuals = [y[None] - normal.loc[:, j, None] - shift for j, (y, shift) in pairs]
        log_density, saved = score_residuals(normal, [*map(once, residuals)], gaps)
        return log_density, (saved, terms, coefficients)

    def log_density(self, tables: PyTree, cells: RegressedRows) -> OnRows:
        return self.forward(tables, cells)[0]

    def statistics(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, saved: tuple[Residuals, Array, Coefficients], weights: OnRows
    ) -> RegressionMoments:
        (residuals, _, conditionals, gaps), terms, coefficients = saved
        if conditionals is not None and gaps is not None:
            weights = weights * gaps.by_row(conditionals.n_seen > 0)[None]
        weight, total, scatter = gaussian.expected_moments(weights, residuals, conditionals, gaps)
        n, sums = len(terms), _sums_by_term(weights, terms, residuals)
        first = jnp.concatenate([weight[:, None], sums[..., 0], total], 1)
        gram, cross = jnp.split(jnp.concatenate([first[:, None], sums], 1), [1 + n], 2)
        return RegressionMoments(weight, weight[:, None, None] * coefficients, gram, cross, scatter)

    def gradient_collector(self, shared: PyTree) -> Self:
        return self

    def _for_covariance(self, statistics: RegressionMoments) -> Moments:
        """Return the residuals' moments, as those of rows about the intercept."""
        weight, loc = statistics.weight, self._normal.loc
        scatter = statistics.about(self._coefficients)[1]
        return Moments(weight, weight[:, None] * loc, jnp.zeros_like(loc), scatter)

    def objective(self, statistics: RegressionMoments, prior: PseudoRows | None) -> Scalar:
        scatter = statistics.about(self._coefficients)[1]
        return self._normal.expected(statistics.weight, scatter, prior)

    def _solver(self, statistics: RegressionMoments) -> Callable[[list[Array]], list[Array]]:
        """Return the map from a gradient in the intercept and each slope to its Newton step."""
        loc, gram = self._loc, statistics.gram
        if self._is_unconstrained:
            # The information is the Kronecker product of the Gram matrix and the precision.
            inverse, covariance = _inverse(gram), self._normal.precompute(None).covariance
            return lambda slopes: [
                *jnp.unstack(inverse @ jnp.stack(slopes, 1) @ covariance, axis=1)
            ]
        places = [(i, j) for i, layout in enumerate(layouts_of(loc)) for j in layout.active]
        feature, column = np.array(places, int).reshape(-1, 2).T
        precision = self._precision()[:, column[:, None], column]
        information = gram[:, feature[:, None], feature] * precision
        information += no_data() * diagonal_matrices(jnp.diagonal(precision, axis1=1, axis2=2))
        solve = newton_solver(loc, information)
        return lambda slopes: unstack(loc, solve(stack(loc, slopes)), [0 * s for s in slopes])

    def _precision(self) -> Float[Array, "states p p"]:
        whitener = self._normal.precompute(None).whitener
        return whitener.mT @ whitener

    def maximise(self, statistics: RegressionMoments, prior: PseudoRows) -> Self:
        cross = statistics.about(self._coefficients)[0]
        if self._is_unconstrained:
            steps = jnp.unstack(_times(_inverse(statistics.gram), cross), axis=1)
        else:  # Fixed or tied entries pull on the others through the precision.
            steps = self._solver(statistics)([*jnp.unstack(cross @ self._precision(), axis=1)])
        pairs = zip(parameters_of(self._loc), steps, strict=True)
        loc = with_parameters(self._loc, [p.with_coordinates(p.coordinates + s) for p, s in pairs])
        located = self.replace(factor=self.factor.replace(loc=loc))
        fitted = located._normal.maximise(located._for_covariance(statistics), prior)
        return self.replace(factor=fitted.replace(loc=loc))

    def preconditioner(self, statistics: RegressionMoments, prior: PseudoRows) -> Preconditioner:
        for_loc = self._solver(statistics)
        for_rest = self._normal.preconditioner(self._for_covariance(statistics), prior)
        return lambda slopes: [*for_loc(slopes[:-2]), *for_rest([slopes[0], *slopes[-2:]])[1:]]


def _sums_by_term(
    weights: OnRows, terms: Float[Array, "n rows"], residuals: list[OnRows]
) -> Float[Array, "states n 1+n+p"]:
    """Return Σ w t v' for each term t, where v holds a 1, the terms and the residuals."""
    vectors = [jnp.ones_like(weights), *(term[None] for term in terms), *residuals]
    if len(vectors) <= UNROLL_LIMIT:
        products = [term[None] * vector for term in terms for vector in vectors]
        return weighted_sums(weights, products).reshape(len(weights), len(terms), -1)
    weighted = jnp.concatenate([weights * vector for vector in vectors])
    return (weighted @ terms.T).reshape(len(vectors), len(weights), -1).transpose(1, 2, 0)


def _times(left: Float[Array, "states a b"], right: Float[Array, "states b c"]) -> Array:
    """Return `left @ right`, written out if it is small, so that it fuses with its neighbours."""
    if left.shape[2] > UNROLL_LIMIT:
        return left @ right
    return fold(jnp.add, left[..., None] * right[:, None], 2)


def _inverse(gram: Float[Array, "states q q"]) -> Float[Array, "states q q"]:
    """Return the inverse, which is 0 for a state without data and a term that others determine."""
    inverse = -sweep(gram, np.ones(gram.shape[1], bool))[0]
    return jnp.where(gram[:, :1, :1] > no_data(), inverse, 0)


@regressed.register
def _(factor: MultivariateNormal) -> AbstractFactor:
    loc = factor.stored("loc")
    is_linear = type(loc) is Linear and len(parameters_of(loc)) == 1 + len(loc.slopes)
    is_linear = is_linear and len(regressions_of(factor)) == 1
    return LinearNormal(factor) if is_linear else Regressed(factor)
