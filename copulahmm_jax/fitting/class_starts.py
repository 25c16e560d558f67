"""Starting values that tell latent classes apart.

Classes that start alike stay alike. So each gets its own random chain and, where emissions differ,
half of the starts give each class the rows of one cluster of subjects.
"""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool

from copulahmm_jax.engine.objective import Priors
from copulahmm_jax.engine.panel_encoding import Sample
from copulahmm_jax.fitting.clustering import k_means
from copulahmm_jax.model.classes import LatentClasses, are_equal
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import in_standard_order, interchangeable, take_states
from copulahmm_jax.parameters.constraints import Rates, Stochastic
from copulahmm_jax.parameters.linear import Slope
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import map_parameters, parameters_of, with_parameters
from copulahmm_jax.parameters.regression import at_centre, map_regressions, with_intercepts

# The noise in a class's logs and logits, by part, and that in how fast its whole chain moves.
NOISE = {"initial": 1.0, "transitions": 0.7, "emission": 0.5}
PACE_NOISE = 1.0
# A cluster of subjects with fewer rows than this for each state is too small to start a class.
LEAST_ROWS = 8
# Given a plain model, its guide and a sample of rows, the model with starting values.
Start = Callable[[HMM, HMM, Sample], HMM]


def template_priors(model: HMM, priors: Priors) -> Priors:
    """Return the priors with the pseudo-rows of the template's factors alone."""
    places = model.by_factor(range(len(model.template.factors())))
    return priors._replace(emission=[priors.emission[places.index(n)] for n in sorted({*places})])


def with_even_classes(model: LatentClasses) -> LatentClasses:
    """Return the model in which the classes are equally likely, unless it says otherwise."""
    started = with_intercepts(model.membership, at_centre(model.membership).start())
    return model.replace(membership=map_regressions(lambda r: r.without_effect(), started))


def start_classes(
    model: LatentClasses,
    guide: LatentClasses,
    sample: Sample,
    start: Start,
    rng: np.random.Generator,
) -> LatentClasses:
    """Return the completed model. Values that are given stay, unless all classes have the same."""
    classes, guides = model.classes, guide.classes
    varying = [vars(classes[0])[name] for name in model.varying]
    is_given = all(p.free is not None for p in parameters_of(varying))
    is_alike = is_given and all(are_equal(one, classes[0]) for one in classes[1:])
    common = start(classes[0], guides[0], sample)
    is_clustered = model.has_own_emissions and (model.n_states == 1 or rng.random() < 0.5)
    clusters = _clusters(model, sample, rng) if is_clustered else [None] * model.n_classes
    started = []
    for one, its_guide, rows in zip(classes, guides, clusters, strict=True):
        own = common if one is classes[0] or is_alike else start(one, its_guide, sample)
        if rows is not None:
            if is_alike:
                one = one.replace(emission=map_parameters(lambda p: p.reset(), one.emission))
            allowed = np.array(sample.allowed)
            allowed[: model.n_states] &= rows[None]
            own = start(one, its_guide, sample._replace(allowed=jax.device_put(allowed)))
            # Any common part needs the states of all classes to mean the same.
            own = take_states(own, in_standard_order(own, _unlabelled(one, its_guide, sample)))
        for name in model.varying:
            if rows is None or name != "emission":
                written = None if is_alike else vars(one)[name]
                own = own.replace(**{name: shaken(vars(own)[name], NOISE[name], rng, written)})
        started.append(own)
    if model.n_classes == 1:
        started = [common]
    return with_even_classes(model.with_classes(started))


def _unlabelled(model: HMM, guide: HMM, sample: Sample) -> list[list[int]]:
    """Return the sets of states that may be sorted."""
    allowed = np.asarray(sample.allowed)[: model.n_states]
    has_known = (allowed.any(0) != allowed.all(0)).any()
    return [[state] for state in range(model.n_states)] if has_known else interchangeable(guide)


def _clusters(
    model: LatentClasses, sample: Sample, rng: np.random.Generator
) -> list[Bool[np.ndarray, " rows"] | None]:
    """Return the rows of each cluster of subjects, by their mean scores, or None for too few."""
    if sample.subject is None:
        return [None] * model.n_classes
    scores, is_row = np.asarray(sample.scores), np.asarray(sample.allowed)[: model.n_states].any(0)
    subject = np.unique(np.asarray(sample.subject), return_inverse=True)[1]
    counts = np.bincount(subject, is_row).clip(1)
    means = np.array([(np.bincount(subject, x * is_row) / counts)[subject] for x in scores])
    weights = rng.exponential(size=(len(means), 1))
    points, is_open = means * (weights / weights.max()) ** 2, np.ones(model.n_classes, bool)
    uniforms, rounds = rng.random(model.n_classes), np.array(rng.integers(1, 9))
    members = np.asarray(k_means(points, is_row, is_open, uniforms, rounds))
    return [rows > 0 if rows.sum() >= LEAST_ROWS * model.n_states else None for rows in members]


def shaken(part: object, noise: float, rng: np.random.Generator, written: object = None) -> object:
    """Return the part with noise in its logs and logits, but not in those that are `written`."""

    def moved(parameter: Parameter, given: Parameter | None) -> Parameter:
        layout, constraint = parameter.layout, parameter.layout.constraint
        is_plain = constraint.dimensionless and not isinstance(constraint, Slope)
        if not is_plain or layout.holds_weights or (given is not None and given.free is not None):
            return parameter
        free = np.asarray(parameter.free)
        move = noise * rng.standard_normal(free.shape)
        move += PACE_NOISE * rng.standard_normal() * isinstance(constraint, Stochastic | Rates)
        return Parameter(jax.device_put((free + move).astype(free.dtype)), layout)

    parameters = parameters_of(part)
    given = [None] * len(parameters) if written is None else parameters_of(written)
    return with_parameters(part, [*map(moved, parameters, given)])
