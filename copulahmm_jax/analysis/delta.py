"""Standard errors and intervals from the observed information."""

from statistics import NormalDist

import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis import profile
from copulahmm_jax.analysis.information import Directions, Information, Precision
from copulahmm_jax.analysis.quantities import Estimates, Quantities, Values
from copulahmm_jax.analysis.surface import Vector
from copulahmm_jax.errors import ModelError

# A quantity is on a boundary if leaving it moves the quantity by so many of its standard errors.
DOMINANT = 30
# It is not identified if a unit step that costs nothing moves it by this share of one.
NOTICEABLE = 1e-2
OUTWARD = 16.0
N_RANGE_DRAWS = 32


class NotSmooth(ModelError):
    """A quantity has no finite slope at the estimate."""


class Delta:
    """Turns one `Information` into estimates. It keeps the profile searches that it has made."""

    def __init__(self, information: Information):
        self.information = information
        self.centre = information.surface.centre
        self._edges: dict[float, list[float]] = {}
        self._limits: dict[tuple[float, int, bytes], Vector] = {}

    def estimates(self, quantities: Quantities, level: float) -> Estimates:
        z, information = NormalDist().inv_cdf((1 + level) / 2), self.information
        estimate = quantities.evaluate(self.centre[None])[0]
        is_finite = np.isfinite(estimate)
        with np.errstate(all="ignore"):
            slopes = self._slopes(quantities, self.centre, information.regular)
            error = np.where(is_finite, np.linalg.norm(slopes, axis=0), 0)
            if not np.isfinite(error).all():
                name = quantities.names[np.argmin(np.isfinite(error))]
                raise NotSmooth(f'{name} is not smooth at the estimate. Use method="bootstrap".')
            bounds = (
                self._guess_bounds(quantities) if quantities.bounds is None else quantities.bounds
            )
            interval = _wald(estimate, z * error, *bounds)

            resolution = 1e3 * np.finfo(information.surface.dtype).eps * np.abs(estimate)
            outer, inner = self._on_boundary(quantities, estimate, error + resolution / DOMINANT, z)
            is_boundary = ~np.isnan(inner)
            outer = np.clip(outer, *bounds)
            is_there = np.abs(estimate - outer) < 1e-6 * np.abs(inner - outer)
            estimate = np.where(is_there, outer, estimate)
            interval = np.where(is_boundary, np.sort([outer, inner], axis=0), interval)
            error = np.where(is_boundary, np.abs(inner - outer) / z, error)

            drift = np.abs(self._slopes(quantities, self.centre, information.unidentified))
            is_lost = (drift > NOTICEABLE * error + resolution).any(0) & ~is_boundary
        lower, upper = np.where(is_lost, bounds, interval)
        error = np.where(is_lost, np.inf, error)
        return Estimates(estimate, error, lower, upper, is_boundary, ~is_lost)

    def _slopes(
        self, quantities: Quantities, point: Vector, directions: Directions
    ) -> Float[np.ndarray, "directions quantities"]:
        """By differences, so that the user's function need not be one that JAX can trace."""
        if not len(directions):
            return np.zeros((0, len(quantities.names)))
        step = Precision.of(self.information.surface.dtype).step
        points = point + step * np.concatenate([directions, -directions])
        after, before = np.split(quantities.evaluate(points), 2)
        return (after - before) / (2 * step)

    def _on_boundary(
        self, quantities: Quantities, estimate: Values, error: Values, z: float
    ) -> tuple[Values, Values]:
        """Each quantity's value at its boundary, and its profile limit; NaN if it is on none."""
        inward, fall = self.information.inward, z**2 / 2
        outer, inner = np.full((2, len(estimate)), np.nan)
        if not len(inward):
            return outer, inner
        if fall not in self._edges:
            self._edges[fall] = self.information.surface.data.map(
                lambda direction: profile.edge(self.information, direction, fall), list(inward)
            )
        edges = self.centre + np.array(self._edges[fall])[:, None] * inward
        moves = np.nan_to_num(np.abs(quantities.evaluate(edges) - estimate), posinf=np.inf)
        near, far = (quantities.evaluate(self.centre - n * OUTWARD * inward) for n in (1, 2))
        runs_off = np.abs(far - near) > np.maximum(np.abs(near - estimate) / 2, error)
        runs_off |= np.isinf(far)
        strength = np.where(runs_off, np.inf, moves) * np.isfinite(estimate)
        rows = np.flatnonzero((strength > DOMINANT * error).any(0))
        leaders = np.nan_to_num(strength[:, rows]).argmax(0)

        for row, k in zip(rows, leaders, strict=True):
            vanishes = abs(far[k, row]) < 1e-6 * abs(near[k, row])
            ends = np.sign(far[k, row] - estimate[row]) * np.inf
            outer[row] = ends if runs_off[k, row] else 0 if vanishes else far[k, row]

        def refine(k: int) -> None:
            directions = np.concatenate([inward[k : k + 1], self.information.regular])
            slopes = self._slopes(quantities, edges[k], directions)
            for row in rows[leaders == k]:
                with np.errstate(all="ignore"):
                    normal = np.nan_to_num(slopes[1:, row] / slopes[0, row], posinf=0, neginf=0)
                # A probability and its complement, or a rate and its inverse, share one search.
                key = (fall, k, (normal.round(3) + 0.0).tobytes())
                if key not in self._limits:
                    self._limits[key] = profile.limit(
                        self.information,
                        lambda points, row=row: quantities.evaluate(points)[:, row],
                        edges[k],
                        inward[k],
                        fall,
                    )
                inner[row] = quantities.evaluate(self._limits[key][None])[0, row]

        self.information.surface.data.map(refine, np.unique(leaders).tolist())
        return outer, inner

    def _guess_bounds(self, quantities: Quantities) -> Float[np.ndarray, "2 quantities"]:
        """The narrowest usual range that holds a function's values on models far from the fit.

        To first order every range gives the same interval, so a wrong guess does little harm.
        """
        directions, dimensionless = self.information.surface.axes()
        errors = np.linalg.norm(self.information.regular, axis=0)
        spread = np.where(dimensionless, 3, 3 * np.abs(self.centre) + 30 * errors)
        draws = np.random.default_rng(0).normal(size=(N_RANGE_DRAWS, len(spread)))
        points = self.centre + np.concatenate([0 * draws[:1], draws, -draws]) * spread @ directions
        values = quantities.evaluate(points)
        least, most = np.nanmin(values, 0), np.nanmax(values, 0)
        is_small = (least >= -1 - 1e-6) & (most <= 1 + 1e-6)
        low = np.select([least >= -1e-12 * np.abs(values[0]), is_small], [0, -1], -np.inf)
        return np.array([low, np.select([most <= 0, is_small], [0, 1], np.inf)])


def _wald(estimate: Values, margin: Values, low: Values, high: Values) -> np.ndarray:
    """Estimate ± margin, taken on the logit or log scale of its range and brought back."""
    above, below, signs = estimate - low, high - estimate, np.array([[-1.0], [1.0]])
    odds = above / below * np.exp(signs * margin * (1 / above + 1 / below))
    interval = np.select(
        [np.isfinite(low) & np.isfinite(high), np.isfinite(low), np.isfinite(high)],
        [
            low + (high - low) / (1 + 1 / odds),
            low + above * np.exp(signs * margin / above),
            high - below * np.exp(-signs * margin / below),
        ],
        estimate + signs * margin,
    )
    return np.where((margin > 0) & (above > 0) & (below > 0), interval, estimate)
