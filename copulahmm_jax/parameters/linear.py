"""Linear dependence on covariates."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Scalar

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.formula import parse
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.random_terms import RandomTerm
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import AnyArray, Constraint, Mask, Rates, Stochastic
from copulahmm_jax.parameters.layout import Layout, Rearrangement
from copulahmm_jax.parameters.moves import (
    Moves,
    checked_moves,
    joined_formula,
    move_name,
    moves_by_term,
    term_of,
    with_other_moves,
)
from copulahmm_jax.parameters.parameter import Expanded, Parameter, log_prior_of
from copulahmm_jax.parameters.random_effects import RandomEffects
from copulahmm_jax.parameters.regression import (
    AbstractRegression,
    Terms,
    Tree,
    map_regressions,
    structure,
)
from copulahmm_jax.parameters.specs import AbstractDependence, Spec, as_spec
from copulahmm_jax.parameters.splines import first_smoothing, with_smoothing
from copulahmm_jax.parameters.ties import as_one, check_binds

# The key of the one slope that stands for all, until the data say what the terms are. With
# formulas by move it only marks that wait, and each of the formula's terms has a slope beside it.
EVERY_TERM = ""
# The predictor of an outcome that is ruled out. In a product, -inf would make derivatives NaN.
_IMPOSSIBLE = -1e30
# The standard deviation at which a random effect on a log or a logit starts.
FIRST_SPREAD = 0.7


@dataclass(frozen=True)
class Slope(Constraint):
    """The range of a coefficient, which shifts the coordinates of `base`.

    Log odds are taken against a reference outcome. If the user fixes some coefficients or ties
    them by groups, the slope `is_pinned`: the reference is the baseline's, with a coefficient of 0.
    """

    base: Constraint
    is_pinned: bool = False

    @property
    def event_ndim(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.base.event_ndim

    @property
    def dimensionless(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.base.dimensionless

    @property
    def is_whole(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.base.is_whole

    def value(self, coordinates: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return coordinates

    def coordinates(self, value: AnyArray) -> AnyArray:
        return value

    def shaped(self, value: AnyArray) -> AnyArray:
        return self.base.shaped(value)

    def checked(self, value: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        if value.any() and not value.ndim and self.base.references(np.ones(2, bool), False).any():
            raise ValueError("must give log odds for each outcome, with 0 for the reference")
        return value

    def used(self, shape: tuple[int, ...]) -> Mask:
        return self.base.used(shape)

    def references(self, is_free: Mask, is_shared: bool) -> Mask:
        if self.is_pinned or not is_free.ndim:
            return np.zeros(is_free.shape, bool)
        return self.base.references(is_free, is_shared)


class Linear(AbstractRegression):
    """What `linear` reads back as: `formula`, `baseline` and `coefficients`, in the user's units.

    Inside, `slopes` apply to centred and scaled terms, and `intercept` is the value at the centre.
    With `random` effects, the terms may be followed by a subject's z. Without those, the result is
    that of a typical subject, whose effects are 0.
    """

    slopes: OrderedDict[str, Parameter]
    # Formulas by move, until a model names the states. Then they are zeros in `slopes`.
    moves: Moves = eqx.field(static=True, default=())
    random: RandomEffects | None = None

    @property
    def formula(self) -> str | dict[str, str] | None:
        return dict(self.moves) or self.design.formula

    @property
    def baseline(self) -> Float[Array, "*shape"] | None:
        """The parameter, in natural units, with all terms at 0."""
        return self.baseline_parameter().value

    def baseline_parameter(self) -> Parameter:
        if self.free is None or not any(self.design.centres):
            return self.intercept
        origin = self.without_effect().at(jnp.zeros(len(self.slopes)))
        return self.intercept.with_coordinates(origin.coordinates)

    @property
    def coefficients(self) -> dict[str, Float[Array, "*shape"]] | None:
        """For each term, the change in the parameter's unconstrained scale per unit."""
        if any(slope.free is None for slope in self.slopes.values()):
            return None
        pairs = zip(self.slopes.items(), self.design.scales or [1] * len(self.slopes), strict=True)
        return {term: slope.coordinates / scale for (term, slope), scale in pairs}

    @property
    def random_term(self) -> RandomTerm | None:
        return parse(str(self.design.formula)).random

    @property
    def random_scale(self) -> Float[Array, "*shape"] | None:
        """The standard deviation of each random effect; an intercept's comes before its slope's."""
        return self.random and self.random.scale.value

    @property
    def random_correlation(self) -> Float[Array, "*shape 2 2"] | None:
        """The correlation matrix of each random intercept and its slope."""
        within = self.random and self.random.correlation
        return within and within.value

    @property
    def n_effects(self) -> int:
        return 0 if self.random is None else self.random.size

    @property
    def random_columns(self) -> list[int | None]:
        """The place among the terms of each coefficient that differs by subject; None is 1."""
        term = self.random_term
        assert term is not None
        slopes = [i for i, name in enumerate(self.slopes) if term_of(name, [term.slope or "("])]
        if term.slope and len(slopes) != 1:
            raise ModelError(
                f"The slope of {term} has {len(slopes)} columns, and a random slope has one. Use a "
                "number, or a yes/no column."
            )
        return [None] * term.has_intercept + slopes

    def log_prior(self) -> Scalar | float:
        baseline, scales = self.intercept, self.design.scales or [1] * len(self.slopes)
        if self.layout.prior is not None and any(self.design.centres):
            origin = self.at(jnp.zeros(len(self.slopes)))
            baseline = Expanded(origin.coordinates, origin.value, self.layout)
        pairs = zip(self.slopes.values(), scales, strict=True)
        slopes = (Expanded.of(p.coordinates / by, p.layout) for p, by in pairs if p.layout.prior)
        return log_prior_of(baseline) + sum(
            map(log_prior_of, [*slopes, *self.random_parameters.values()])
        )

    @property
    def random_parameters(self) -> dict[str, Parameter]:
        """The parameters of the random effects, under the attributes that read them."""
        return self.random.named() if self.random else {}

    @property
    def _named_terms(self) -> tuple[str, ...] | None:
        return None if EVERY_TERM in self.slopes else tuple(self.slopes)

    def shift(self, terms: Terms) -> Float[Array, "*shape"]:
        return self.shifts(terms[:, None])[..., 0]

    def shifts(self, terms: Float[Array, "terms rows"]) -> Float[Array, "*shape rows"]:
        terms, z = terms[: len(self.slopes)], terms[len(self.slopes) :]
        slopes = (slope.coordinates for slope in self.slopes.values())
        pairs = [*zip(slopes, self.standardised(terms.T).T, strict=True)]
        if self.random is not None and len(z):
            by_term = jnp.unstack(self.random.loadings(), axis=-2)
            for loadings, column in zip(by_term, self.random_columns, strict=True):
                times = z if column is None else z * terms[None, column]
                pairs += zip(jnp.unstack(loadings, axis=-1), times, strict=True)
        rows = (1,) * len(self.layout.shape) + terms.shape[1:]
        shifts = [slope[..., None] * term.reshape(rows) for slope, term in pairs]
        return sum(shifts[1:], shifts[0]) if shifts else jnp.zeros(self.layout.shape + rows[-1:])

    def sized(self, event: tuple[int, ...], name: str) -> Self:
        intercept = self.intercept.sized(event, name)
        effects = *self.slopes.values(), *self.random_parameters.values()
        if intercept.layout.shape == event and any(p.layout.ties for p in effects):
            intercept = intercept.broadcast((1, *event), name)  # Ties run along the state axis.
        return self.around(intercept)

    def around(self, intercept: Parameter) -> Self:
        zeros = structure(intercept.layout)
        slopes = ((term, _conformed(slope, zeros, term)) for term, slope in self.slopes.items())
        random = self.random and self.random.conformed(zeros)
        return self.replace(intercept=intercept, slopes=OrderedDict(slopes), random=random)

    def restructured(
        self, fixed: np.ndarray, ties: tuple[int, ...], name: str, move: Rearrangement = lambda a: a
    ) -> Self:
        slopes = OrderedDict((term, p.rearranged(move, name)) for term, p in self.slopes.items())
        random = self.random and self.random.rearranged(move, name)
        return self.replace(slopes=slopes, random=random).around(
            self.intercept.restructured(fixed, ties, name, move)
        )

    def learn(self, panel: Panel, rows: np.ndarray) -> Design:
        if self.random_term and not self.design.is_learned:
            _check_is_by_subject(self.random_term, panel)
        if not (by_term := self._by_formula_term):
            return self.design.learn(panel, rows, self._named_terms)
        # Terms need to be told apart only where one move has both, unlike `age` and `s(age)`.
        has_term = np.array([slope.layout.is_free.ravel() for slope in by_term.values()])
        for is_own in np.unique(has_term[:, has_term.any(0)], axis=1).T:
            Design.of(" + ".join(np.array([*by_term])[is_own])).learn(panel, rows)
        return self.design._learn(lambda name: panel.cells(name, rows), len(rows), None)[0]

    @property
    def _by_formula_term(self) -> dict[str, Parameter]:
        """With formulas by move, each term's slope, until the data give the term its columns."""
        if EVERY_TERM not in self.slopes:
            return {}
        return {term: slope for term, slope in self.slopes.items() if term != EVERY_TERM}

    def for_moves(self, names: Sequence[str]) -> Self:
        """Return the regression in which each move has only its own formula's terms."""
        if not self.moves:
            return self
        by_term = moves_by_term(self.moves, names, structure(self.layout))
        random = self.random and self.random.only_on(by_term.pop(str(self.random_term)))
        if (every := self.slopes.get(EVERY_TERM)) is None:
            slopes = {c: _only_on(p, c, by_term, names) for c, p in self.slopes.items()}
        else:
            check_binds(_without(every, ~np.any([*by_term.values()], 0)).layout, "Each coefficient")
            slopes = {t: _without_idle_ties(_without(every, ~has)) for t, has in by_term.items()}
            slopes = {EVERY_TERM: _without_idle_ties(_without(every, np.True_))} | slopes
        return self.replace(slopes=OrderedDict(slopes), moves=(), random=random)

    def suits(self, design: Design) -> bool:
        return super().suits(design) and self._named_terms in (None, design.names)

    def with_design(self, design: Design) -> Self:
        if self.design.is_learned:
            return self
        if not design.names and self.random is None:
            raise ModelError(f"The formula {self.formula!r} has no terms. Leave it out.")
        by_term = self._by_formula_term
        names = design.names or ()
        keys = (n if n in self.slopes else term_of(n, by_term) or EVERY_TERM for n in names)
        slopes = OrderedDict(
            (name, scaled(self.slopes[key], scale))
            for name, key, scale in zip(names, keys, design.scales, strict=True)
        )
        for smooth in design.smooths:
            named = (self.slopes[name] for name in smooth.names[1:] if name in self.slopes)
            if any(slope.layout.prior for slope in named):
                raise ModelError(
                    f"The curves of {smooth.label} have their penalty for a prior, and take no "
                    "other. To set its weight, write s(x, smoothing=...)."
                )
            slopes = with_smoothing(slopes, smooth, first_smoothing(smooth))
        return self.replace(design=design, slopes=slopes).with_baseline(self.intercept)

    def with_baseline(self, baseline: Parameter) -> Self:
        linear, layout, design = self.around(baseline), baseline.layout, self.design
        if not design.is_learned:
            return linear
        uncentred = linear.replace(design=replace(design, centres=(0.0,) * len(self.slopes)))
        slopes = linear.slopes.values()
        are_tied_alike = all(_keeps_ties(p.layout, layout) for p in slopes)
        has_fixed = (structure(layout).is_free & ~layout.is_free).any()
        if has_fixed or (layout.is_tied and not are_tied_alike):
            # What is fixed or tied is so with the terms at 0, so the intercept must stay there.
            return uncentred
        if baseline.free is None or all(slope.free is None for slope in slopes):
            return linear
        at_centres = uncentred.without_effect().at(jnp.array(design.centres))
        return linear.replace(intercept=baseline.with_coordinates(at_centres.coordinates))

    def without_effect(self) -> Self:
        slopes = ((term, slope.started(jnp.zeros(()))) for term, slope in self.slopes.items())
        return self.replace(slopes=OrderedDict(slopes))

    def started(self, unit: Float[Array, "*#shape"] | float = 1.0) -> Self:
        linear, design = self.without_effect(), self.design
        if self.random is None:
            return linear
        sizes = [
            1 if i is None or not design.is_learned else design.scales[i] + abs(design.centres[i])
            for i in self.random_columns
        ]
        spread = FIRST_SPREAD * jnp.broadcast_to(unit, self.layout.shape)
        return linear.replace(
            random=self.random.started(jnp.stack([spread / s for s in sizes], -1))
        )

    def with_random(self, attribute: str, parameter: Parameter) -> Self:
        """Return a copy with this `random_scale` or `random_correlation`."""
        assert self.random is not None
        random = replace(self.random, **{attribute.removeprefix("random_"): parameter})
        return self.replace(random=random.tied_for(self.layout.constraint)).around(self.intercept)

    def terms_at(self, values: Mapping[str, object]) -> Float[np.ndarray, " terms"]:
        return self.design.at(values, self._named_terms)

    def reported(self) -> dict[str, tuple[Array | None, Layout]]:
        coefficients = (self.coefficients or {}).items()
        slopes = {
            f"coefficients[{t!r}]": (value, self.slopes[t].layout) for t, value in coefficients
        }
        random = {name: (p.value, p.layout) for name, p in self.random_parameters.items()}
        return {"baseline": (self.baseline, self.layout)} | slopes | random

    def __repr__(self) -> str:
        values = {"baseline": self.baseline, "coefficients": self.coefficients or None}
        if (term := self.random_term) is not None:
            within = self.random_correlation if term.is_correlated else None
            values |= {"random": self.random_scale, "random_correlation": within}
        shown = [f", {name}={_lists(value)}" for name, value in values.items() if value is not None]
        return f"linear({self.formula!r}{''.join(shown)})"


def _check_is_by_subject(term: RandomTerm, panel: Panel) -> None:
    """Raise if the term groups the rows by a column that is not the subject."""
    name = term.subject.strip("`")
    if name not in ("id", panel.id_column) and panel.has_column(name):
        raise ModelError(
            f"{term} groups by {name!r}, but random effects are by subject. Write "
            f"{term._replace(subject='id')}, and {name} as a term for its fixed effects."
        )


def is_plain_linear(regression: AbstractRegression) -> bool:
    """Return whether a regression's predictors are linear in its coordinates."""
    return isinstance(regression, Linear) and regression.random is None


def term_names(regression: AbstractRegression) -> tuple[str, ...] | None:
    """Return the terms that a regression's coefficients name, if it has named any."""
    return regression._named_terms if isinstance(regression, Linear) else None


def features_and_predictors(
    regression: AbstractRegression, terms: Float[Array, "terms rows"]
) -> tuple[Float[Array, "features rows"], Float[Array, "*shape rows"]]:
    """Return what a regression's statistics read of the terms, and its predictors on each row.

    For a linear one, those are a row of ones above the standardised terms. Its predictors are one
    product, so that what reads them is a plain, fast loop.
    """
    is_possible = regression.layout.pattern != 0
    if not isinstance(regression, Linear) or not is_plain_linear(regression):
        return terms, jnp.where(is_possible[..., None], regression.predictors(terms), -jnp.inf)
    features = jnp.concatenate([jnp.ones((1, terms.shape[1])), regression.standardised(terms.T).T])
    intercept = jnp.where(is_possible, regression.base(), _IMPOSSIBLE)
    coefficients = jnp.stack([intercept, *(p.coordinates for p in regression.slopes.values())], -1)
    predictors = coefficients.reshape(-1, len(features)) @ features
    return features, predictors.reshape(*intercept.shape, -1)


def _lists(value: Array | dict[str, Array]) -> object:
    """Return arrays as nested lists, rounded to four digits."""
    if isinstance(value, dict):
        return {term: _lists(item) for term, item in value.items()}
    return np.vectorize(lambda x: float(f"{x:.4g}"))(value).tolist()


def _keeps_ties(slope: Layout, baseline: Layout) -> bool:
    """Return whether entries that are tied in the baseline stay equal at any value of the term."""
    if not (slope.tie_bytes or baseline.tie_bytes):
        return slope.ties == baseline.ties
    return not baseline.references.any() and np.array_equal(slope.groups, baseline.groups)


def _without(slope: Parameter, has_no_effect: Mask | np.bool_) -> Parameter:
    """Return `slope` with these entries fixed at 0."""
    fixed = np.where(has_no_effect, 0, slope.layout.fixed)
    return slope.restructured(fixed, slope.layout.ties, "A coefficient")


def _without_idle_ties(slope: Parameter) -> Parameter:
    """Return a slope that has no value, without the ties that its zeros leave with one entry."""
    layout, is_bound = slope.layout, slope.layout.group_sizes > 1
    numbers = None if layout.tie_numbers is None else layout.tie_numbers * is_bound
    kept = Layout.of(layout.constraint, layout.fixed, layout.ties * bool(is_bound.any()), numbers)
    return Parameter(slope.free, kept.with_prior(layout.prior))


def _only_on(
    slope: Parameter, column: str, by_term: Mapping[str, Mask], names: Sequence[str]
) -> Parameter:
    """Return the slope that the user wrote for a column, with 0 on the moves that lack its term."""
    if (term := term_of(column, by_term)) is None:
        raise ModelError(f"There is a coefficient for {column!r}, but the terms are {[*by_term]}.")
    if slope.free is not None and not isinstance(slope.free, Tracer):
        is_open = slope.layout.pattern != 0
        values = np.where(
            slope.layout.is_free, slope._scatter(np.asarray(slope.free)), slope.layout.fixed
        )
        # One number stands for every move that has the term.
        if (extra := np.argwhere((values != 0) & ~by_term[term])).size and np.ptp(values[is_open]):
            raise ModelError(
                f"The coefficient of {column!r} gives the move {move_name(extra[0], names)!r} a "
                "value, but that move's formula lacks the term. Set it to 0."
            )
    return _without(slope, ~by_term[term])


def written_slope(spec: Spec, base: Constraint, name: str, is_by_move: bool = False) -> Parameter:
    """Return the coefficient that the user wrote, for a parameter in the range `base`."""
    if (groups := spec.tie_numbers) is not None and isinstance(spec.value, int | float):
        spec = spec if base.is_whole else replace(spec, value=np.full(groups.shape, spec.value))
    is_pinned = is_by_move or spec.is_fixed is not False or groups is not None
    return Parameter.of(spec, Slope(base, is_pinned), name)


def _conformed(slope: Parameter, zeros: Layout, term: str) -> Parameter:
    """Return `slope` at the shape of `zeros`, and fixed at 0 where no covariate has an effect."""
    name = f"The coefficient of {term!r}" if term else "Each coefficient"
    constraint = slope.layout.constraint
    is_pinned = isinstance(constraint, Slope) and constraint.is_pinned
    prior, is_open = slope.layout.prior, slope.free is None and not is_pinned
    if is_open and (prior is None or slope.layout.shape != zeros.shape):
        # It takes any shape, as when the data give a margin more levels.
        slope = Parameter(None, Layout.of(constraint, np.array(np.nan), slope.layout.ties))
        slope = slope.broadcast(zeros.shape, name).with_prior(prior, name)
    slope = slope.broadcast(zeros.shape, name)
    has_no_effect = ~np.isnan(zeros.fixed)
    if slope.layout.ties and zeros.references.any():
        rows = zeros.is_free[zeros.is_free.any(-1)] if zeros.is_free.ndim > 1 else None
        if rows is None or (rows != rows[0]).any():
            raise ModelError(
                f"{name} is shared, so every state must have the same outcomes. For one value in "
                f"all, write {as_one(zeros.slots >= 0)}."
            )
    if is_pinned:
        has_no_effect = has_no_effect | zeros.references
    is_done = (slope.layout.pattern[has_no_effect] == 0).all()
    return slope if is_done else _without(slope, has_no_effect)


def scaled(slope: Parameter, scale: float) -> Parameter:
    """Return `slope` with its free and fixed entries multiplied by `scale`."""
    layout = slope.layout.with_fixed(slope.layout.fixed * scale)
    return Parameter(None if slope.free is None else slope.free * scale, layout)


@dataclass(frozen=True)
class LinearSpec(AbstractDependence):
    design: Design
    baseline: Spec
    coefficients: dict[str, Spec]
    moves: Moves
    random: Spec
    random_correlation: Spec

    def map(self, change: Callable[[Spec], Spec]) -> Self:
        coefficients = {term: change(spec) for term, spec in self.coefficients.items()}
        term = parse(str(self.design.formula)).random
        # The scales of an intercept with a slope have a further axis.
        random = change(self.random) if term and term.size == 1 else self.random
        return replace(
            self, baseline=change(self.baseline), coefficients=coefficients, random=random
        )

    def with_terms(self, terms: Sequence[str]) -> Self:
        """Return the regression with further terms on every entry, unless it has them."""
        terms = [term for term in terms if term not in parse(str(self.design.formula)).factors]
        if not terms:
            return self
        added, slopes = " + ".join(terms), self.coefficients or {EVERY_TERM: Spec()}
        if EVERY_TERM not in slopes:
            slopes = slopes | {term: slopes.get(term, Spec()) for term in terms}
        if not self.moves:
            return replace(
                self, design=Design.of(f"{self.design.formula} + {added}"), coefficients=slopes
            )
        formulas = with_other_moves(self.moves)
        moves = checked_moves({move: f"{formula} + {added}" for move, formula in formulas.items()})
        return replace(
            self, design=Design.of(joined_formula(moves)), coefficients=slopes, moves=moves
        )

    def stored(self, constraint: Constraint, name: str) -> Linear:
        if self.moves and not isinstance(constraint, Stochastic | Rates):
            raise ModelError(f"{name} has no moves, so it takes one formula, such as 'age + sex'.")
        slopes = OrderedDict(
            (term, written_slope(spec, constraint, f"{name}: {term}", bool(self.moves)))
            for term, spec in self.coefficients.items()
        )
        intercept = Parameter.of(self.baseline, constraint, name)
        term = parse(str(self.design.formula)).random
        random = term and RandomEffects.of(
            term, self.random, self.random_correlation, constraint, name
        )
        try:
            shapes = [p.layout.shape for p in (intercept, *slopes.values())]
            shape = np.broadcast_shapes(*shapes, random.shape if random else ())
        except ValueError:
            raise ModelError(f"{name} needs coefficients of its baseline's shape.") from None
        stored = Linear(intercept, self.design, slopes, self.moves, random)
        # Probabilities without a value or a length have no free entry, so would pass for complete.
        return stored.broadcast(shape, name) if shape else stored


def linear(
    formula: str | Mapping[str, str],
    baseline: object = None,
    coefficients: object = None,
    random: object = None,
    random_correlation: object = None,
) -> Any:
    """Make a parameter linear in the terms of `formula`, on its unconstrained scale.

    Args:
        formula: Such as `"age + sex"` or `"s(age) + treatment * sex"`. A chain's matrix also
            takes one for each move: `{"0->1": "age", "*->died": "age + sex"}`.
        baseline: The parameter in natural units with all terms at 0; it may be `fixed`,
            `shared` or `tied`, or have a `prior`.
        coefficients: For each term an array of the parameter's shape, per unit of the term: log
            odds against staying or the first level, log ratios, or shifts of a mean. Each may be
            `fixed`, `shared` or `tied`, or have a `prior`. `shared()`, `tied(groups)` or
            `prior(distribution)` alone stands for each term's.
        random: For a formula with `(1 | id)`, the standard deviation of each entry's random effect,
            with 0 for none. With `(1 + time | id)` it ends in an axis of two. It may be `fixed`
            or have a `prior`. `shared()` gives all states or moves one effect, and `tied` some.
        random_correlation: The correlation of a random intercept with its slope.
    """
    moves = checked_moves(formula) if isinstance(formula, Mapping) else ()
    design = Design.of(joined_formula(moves) if isinstance(formula, Mapping) else formula)
    spec, parsed = as_spec(coefficients), parse(str(design.formula))
    if not parsed.random and not (random is None and random_correlation is None):
        raise ModelError(f"The formula {design.formula!r} has no random term. Add (1 | id) to it.")
    rest = moves, as_spec(random), as_spec(random_correlation)
    if parsed.random and not parsed.terms and not spec.value:
        return LinearSpec(design, as_spec(baseline), {}, *rest)
    if spec.value is None:
        return LinearSpec(design, as_spec(baseline), {EVERY_TERM: spec}, *rest)
    if not isinstance(spec.value, Mapping) or not spec.value or EVERY_TERM in spec.value:
        raise ModelError(f'coefficients must map terms to values, as {{"age": 0.1}}: {spec.value}.')
    by_term = {}
    for term, written in spec.value.items():
        inner = as_spec(written)
        mask = inner.is_fixed if spec.is_fixed is False else spec.is_fixed
        tie = inner if inner.ties or inner.tie_numbers is not None else spec
        by_term[term] = Spec(
            inner.value, mask, tie.ties, tie.tie_numbers, inner.prior or spec.prior
        )
    return LinearSpec(design, as_spec(baseline), by_term, *rest)


def with_moves_named(tree: Tree, names: Sequence[str]) -> Tree:
    """Return `tree` with any formulas by move applied to the states that have these names."""
    return map_regressions(lambda r: r.for_moves(names) if isinstance(r, Linear) else r, tree)
