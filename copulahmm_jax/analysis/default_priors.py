"""The weakly informative priors of parameters that have none, and the density that NUTS samples."""

import enum
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Scalar

from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.engine import metric
from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.engine.expectation import Statistics
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.fitting.starts import pooled_start
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.constraints import Correlation, Simplex, UnitInterval
from copulahmm_jax.parameters.jacobian import log_jacobian_terms
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.log_prior import PriorFunction
from copulahmm_jax.parameters.part import (
    layouts_of,
    map_parameters,
    named_parameters,
    parameters_of,
    stored_in,
    written_name,
)
from copulahmm_jax.parameters.regression import is_regression, map_regressions

# The standard deviation of a log or a log odds ratio, and the scale of anything else in its units.
WIDTH = 2.5
DEGREES_OF_FREEDOM = 3
ByCoordinate = Float[Array | np.ndarray, " free"]


class Kind(enum.Enum):
    """The prior of a parameter. All but the first are defaults."""

    STATED = "as given"
    UNIFORM = "uniform"
    NORMAL = "normal on the unconstrained scale"
    STUDENT = "Student's t"


@register_dataclass
@dataclass(frozen=True, eq=False)
class DefaultPriors:
    """For each parameter, its kind of prior, and the centre and the width of each coordinate's.

    A regression's are at the mean of its covariates, and per standard deviation of each term.
    """

    kinds: tuple[Kind, ...] = field(metadata={"static": True})
    centres: list[ByCoordinate]
    # It is infinite for a coordinate that the user's function reads.
    widths: list[ByCoordinate]

    @staticmethod
    def of(model: HMM, data: Prepared) -> "DefaultPriors":
        """Return the defaults for a fitted model, in the units of its data."""
        layouts, are_read = layouts_of(model), _read_by(data.objective.priors.function, model)
        kinds = tuple(map(_kind, layouts, are_read))
        centres: list[ByCoordinate] = [np.zeros(layout.n_free) for layout in layouts]
        units = [np.ones(layout.n_free) for layout in layouts]
        if {Kind.NORMAL, Kind.STUDENT} & {*kinds}:
            pooled = pooled_start(model, data)
            centres = [np.asarray(p.free, float) for p in parameters_of(pooled)]
            units = _units(pooled, data) if Kind.STUDENT in kinds else units
        widths: list[ByCoordinate] = [
            np.where(is_read, np.inf, WIDTH * (unit if kind is Kind.STUDENT else 1))
            for kind, unit, is_read in zip(kinds, units, are_read, strict=True)
        ]
        return DefaultPriors(kinds, centres, widths)

    def log_density(self, model: HMM) -> Scalar:
        """Return what turns the fit's objective into the log density of the model's leaves.

        That is the defaults, and the Jacobian of every prior that is in natural units.
        """
        total, kinds = jnp.zeros(()), iter(self.kinds)
        natural = []
        for node in stored_in(model):
            own = parameters_of(node)
            first, *_ = [next(kinds) for _ in own]
            if is_regression(node) and first is Kind.STATED:
                own[0] = node.baseline_parameter()
            natural += own
        for p, kind, centre, width in zip(
            natural, self.kinds, self.centres, self.widths, strict=True
        ):
            if not p.layout.n_free:
                continue
            if kind in (Kind.STATED, Kind.UNIFORM):
                total += log_jacobian_terms(p).sum()
                continue
            squares, df = ((p.free - centre) / width) ** 2, DEGREES_OF_FREEDOM
            default = (
                -squares / 2 if kind is Kind.NORMAL else -(df + 1) / 2 * jnp.log1p(squares / df)
            )
            total += jnp.where(jnp.isinf(width), log_jacobian_terms(p), default).sum()
        return total

    def described(self, model: HMM) -> dict[str, str]:
        """Return each free parameter's prior in words, under its name in tables."""
        texts, named = {}, named_parameters(model).items()
        for (name, p), kind, centre, width in zip(
            named, self.kinds, self.centres, self.widths, strict=True
        ):
            name = written_name(name)
            if not p.layout.n_free:
                continue
            if p.layout.prior is not None:
                texts[name] = p.layout.prior.text(p.layout)
            elif kind in (Kind.STATED, Kind.UNIFORM):
                texts[name] = "by the function" if kind is Kind.STATED else "default: uniform"
            else:
                texts[name] = f"default: {kind.value}, centre {_few(centre)}, scale {_few(width)}"
        return texts


def _few(values: ByCoordinate) -> str:
    """Return the finite values to three digits, or their range if they differ."""
    finite = np.asarray(values)[np.isfinite(np.asarray(values))]
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in (finite.min(), finite.max())))


def _kind(layout: Layout, is_read: Bool[np.ndarray, " free"]) -> Kind:
    if layout.prior is not None or is_read.all():
        return Kind.STATED
    if isinstance(layout.constraint, Simplex | UnitInterval | Correlation):
        return Kind.UNIFORM
    return Kind.NORMAL if layout.constraint.dimensionless else Kind.STUDENT


def _read_by(function: PriorFunction | None, model: HMM) -> list[Bool[np.ndarray, " free"]]:
    """Return for each parameter the coordinates on which the user's function depends."""
    if function is None:
        return [np.zeros(layout.n_free, bool) for layout in layouts_of(model)]
    space, rng = Coordinates(model), np.random.default_rng(0)
    # Away from the fit, where the function may be level, and from the ends of ranges.
    is_log = np.concatenate(
        [np.full(x.n_free, x.constraint.dimensionless) for x in layouts_of(model)]
    )
    point = np.where(is_log, space.centre.clip(-10, 10), space.centre)
    point = point + 0.01 * (abs(point) + is_log + (point == 0)) * rng.normal(size=len(point))
    are_read = []
    for node in stored_in(_gradient_by_baselines(function, space.at(point))):
        first, *slopes = (abs(np.asarray(p.free)) for p in parameters_of(node))
        # A slope moves the stored intercept and back, which leaves rounding behind.
        noise = np.finfo(first.dtype).eps ** 0.6 * np.nan_to_num(first).max(initial=0)
        are_read += [first != 0, *(~(slope <= noise) for slope in slopes)]
    return are_read


@compiled
def _gradient_by_baselines(function: PriorFunction, model: HMM) -> HMM:
    """Return the function's gradient, with each regression's intercept taken for its baseline."""
    return jax.grad(lambda m: function(map_regressions(lambda r: r.with_baseline(r.intercept), m)))(
        model
    )


def _units(pooled: HMM, data: Prepared) -> list[Float[np.ndarray, " free"]]:
    """Return each coordinate's standard error from one row. A mean's is the column's spread."""
    statistics = data.objective.e_step(pooled)
    plain = map_parameters(lambda p: p.with_prior(None), pooled)
    priors = data.objective.priors._replace(function=None)
    vector = metric.units(plain, statistics, priors)
    arrays, shares = jax.device_get(_by_parameter(plain, vector, statistics))
    units = []
    for layout, unit, share in zip(layouts_of(plain), arrays, shares, strict=True):
        unit = np.where(unit > 0, unit, np.inf)
        if share is not None:
            # `metric.units` counts the rows of all states. The fullest state knows the most.
            rows = share.sum() if 0 in layout.ties else share.max()
            unit = np.broadcast_to(unit.min(0, keepdims=True) * np.sqrt(rows), layout.shape)
        unit = unit.ravel()[layout.sources]
        units.append(np.where(np.isfinite(unit) & (unit > 0), unit, 1.0))
    return units


@compiled
def _by_parameter(
    model: HMM, vector: Float[Array, " entries"], statistics: Statistics
) -> tuple[list[Array], list[Array | None]]:
    """Return a vector by parameter, and for an emission's each state's share of all the rows."""
    shares, total = [], statistics.visits.sum()
    for term, sums in zip(model.terms(), statistics.terms, strict=True):
        share = term.occupancy(sums) / total if isinstance(term, AbstractFactor) else None
        shares += [share] * len(parameters_of(term))
    return Coordinates(model).split(vector), shares
