"""One way to write a fit, out of those that its emission cannot tell apart."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from copulahmm_jax.engine.coordinates import Coordinates
from copulahmm_jax.fitting import degeneracy
from copulahmm_jax.fitting.multistart import MultiStart
from copulahmm_jax.fitting.priors import is_same
from copulahmm_jax.fitting.run import restart
from copulahmm_jax.margins import AbstractMargin, Ordinal, VonMises
from copulahmm_jax.margins.mixture import AbstractMixture, is_mixture, mixtures_of
from copulahmm_jax.margins.scales import margin_location
from copulahmm_jax.model.class_order import class_sizes, interchangeable_classes, take_classes
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import in_standard_order, interchangeable, take_states
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.numerics.von_mises import wrapped
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import (
    Tree,
    layouts_of,
    map_parameters,
    parameters_of,
    with_parameters,
)
from copulahmm_jax.parameters.regression import at_centre, with_intercepts


def _mapped(function: Callable[[Any], Any], kind: type, tree: Tree) -> Tree:
    """Return `tree` with `function` applied to each part of this kind."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )


def without_origins(model: HMM) -> HMM:
    """Return the model in which being the origin of an `Ordinal` singles out no state."""
    return model.replace(emission=_mapped(Ordinal.without_origin, Ordinal, model.emission))


def in_order(model: HMM, order: Int[np.ndarray, " states"]) -> HMM:
    """Return the model on these states, of which the first is again the origin of an `Ordinal`."""
    if order[0] == 0:
        return take_states(model, order)
    return _mapped(Ordinal.across_states, Ordinal, take_states(without_origins(model), order))


def unlabelled_states(search: MultiStart, written: HMM) -> list[list[int]]:
    """Return the sets of states that neither the written model nor the data tell apart."""
    labelled = search.data.source.totals.known_states
    written = written if search.settings.prior else without_origins(written)
    sets = [[k for k in alike if k not in labelled] for alike in interchangeable(written)]
    return sets + [[k] for k in range(written.n_states) if k in labelled]


def in_standard_form(search: MultiStart) -> MultiStart:
    """Return the search with its best run's classes and components sorted, and angles within ±π.

    A function for a prior may tell such forms apart, and marks of runaway values go by position.
    """
    run = search.best
    model, penalised, runaway = run.model, run.penalised, run.runaway
    if search.settings.prior is None and not runaway:
        model = _sorted(model, search.as_written)
        penalised = _moved_units(penalised, run.model, model)
        model = _mapped(_within_one_turn, VonMises, model)
    if isinstance(model, LatentClasses):
        model, penalised, runaway = _with_sorted_classes(search, model, penalised)
    pairs = zip(jax.tree.leaves(model), jax.tree.leaves(run.model), strict=True)
    if all(new is old or np.array_equal(new, old) for new, old in pairs):
        return search
    data = restart(run, model, penalised).data
    statistics = data.objective.e_step(model)
    run = replace(
        run,
        state=run.state._replace(model=model),
        data=data,
        penalised=penalised,
        runaway=runaway,
        statistics=statistics,
        diagnostics=degeneracy.diagnose(model, statistics, data.objective.priors, run.weight_scale),
    )
    return search.with_best(run)


def _with_sorted_classes(
    search: MultiStart, model: LatentClasses, penalised: Bool[np.ndarray, " units"]
) -> tuple[HMM, Bool[np.ndarray, " units"], frozenset[int]]:
    """Return the model with its largest class first, and where the run's marks then lie."""
    written, run, data = search.as_written, search.best, search.data
    assert isinstance(written, LatentClasses)
    sizes = data.executor.over_hosts(class_sizes(model, data.source.panel))
    order = np.arange(model.n_classes)
    for alike in interchangeable_classes(written):
        order[alike] = np.array(alike)[np.argsort(-sizes[alike], stable=True)]
    by_size = model if (np.diff(order) > 0).all() else take_classes(model, order)
    states = np.tile(np.arange(model.n_states), (model.n_classes, 1))
    if model.has_own_states and not run.runaway:
        pairs = zip(by_size.classes, written.classes, strict=True)
        states = np.array([in_standard_order(m, unlabelled_states(search, w)) for m, w in pairs])
        by_size = by_size.with_classes([*map(in_order, by_size.classes, states)])
    if search.settings.prior is not None:
        log_prior = data.objective.with_penalty([0] * len(model.factors())).log_prior
        if not is_same(float(log_prior(model)), float(log_prior(by_size))):
            return model, penalised, run.runaway
    if model.has_own_emissions:
        shape = model.n_classes, model.template.emission.n_factors, model.n_states
        hidden, others = np.split(penalised, [np.prod(shape)])
        hidden = np.take_along_axis(hidden.reshape(shape)[order], states[:, None], 2)
        penalised = np.append(hidden, others)
    if not run.runaway:
        return by_size, penalised, run.runaway
    space = Coordinates(model)
    marks = cast(LatentClasses, space.at(np.isin(range(len(space.centre)), [*run.runaway])))
    # The classes' log odds are now against another one, so a mark on any is on all.
    membership = jax.tree.map(lambda x: np.full_like(x, x.any()), marks.membership)
    marks = marks.with_classes([marks.classes[n] for n in order]).replace(membership=membership)
    return by_size, penalised, frozenset(np.flatnonzero(Coordinates(marks).centre).tolist())


def _within_one_turn(margin: VonMises) -> VonMises:
    centre = at_centre(margin)
    loc = centre.stored("loc")
    if loc.layout.prior is not None:
        return margin
    loc = Parameter(jax.device_put(wrapped(np.asarray(loc.free))), loc.layout)
    return with_intercepts(margin, centre.replace(loc=loc))


def _sorted(tree: Tree, written: PyTree) -> Tree:
    """Return `tree` with each mixture sorted whose components are alike in `written`."""
    remaining = iter(mixtures_of(written))

    def one(mixture: AbstractMixture) -> AbstractMixture:
        original = next(remaining)
        mixture = mixture.replace(components=_sorted(mixture.components, original.components))
        if not has_alike_components(original):
            return mixture
        order = _standard_order(mixture)
        return mixture if (np.diff(order) > 0).all() else _permuted(mixture, order)

    return jax.tree.map(lambda n: one(n) if is_mixture(n) else n, tree, is_leaf=is_mixture)


def has_alike_components(mixture: AbstractMixture) -> bool:
    """Return whether no given value, tie, prior or network tells the components apart."""
    if any(layout.holds_weights for layout in layouts_of(mixture)):
        return False
    for p in parameters_of(mixture.stored("probs")):
        given = np.zeros(p.layout.shape) if p.free is None else np.asarray(p.value)
        is_even = not np.ptp(given, -1).any() and not np.ptp(p.layout.prior_features(), -2).any()
        if (
            not is_even
            or p.layout.tie_numbers is not None
            or np.ptp(p.layout.is_free * 1, -1).any()
        ):
            return False
    return bool(eqx.tree_equal(*mixture.components))


def has_one_order(mixture: AbstractMixture) -> bool:
    """Return whether the states share parameters, so that all must order their components alike."""
    return any(0 in x.ties or x.tie_numbers is not None for x in layouts_of(mixture))


@compiled
def _standard_order(mixture: AbstractMixture) -> Int[Array, "states components"]:
    """Return the order by typical value, and then by each parameter in turn."""

    def keys(part: Any) -> Float[Array, "keys states"]:
        typical = (
            margin_location(part) if isinstance(part, AbstractMargin) else part.typical_values()
        )
        values = (p.expand().value.reshape(len(typical), -1).T for p in parameters_of(part))
        return jnp.concatenate([typical[None], *values])

    by_component = jnp.stack([*map(keys, at_centre(mixture.components))], -1)
    if has_one_order(mixture):
        by_component = jnp.broadcast_to(by_component.mean(1, keepdims=True), by_component.shape)
    return jnp.lexsort(by_component[::-1])


@compiled
def _permuted(mixture: AbstractMixture, order: Int[Array, "states components"]) -> AbstractMixture:
    """Return the same mixture, in which component m of state k is the one at `order[k, m]`."""
    by_parameter = zip(*map(parameters_of, mixture.components), strict=True)
    stacks = [jnp.stack([p.coordinates for p in same]) for same in by_parameter]

    def component(part: PyTree, sources: Int[Array, " states"]) -> PyTree:
        pairs = zip(parameters_of(part), stacks, strict=True)
        states = np.arange(len(order))
        return with_parameters(part, [p.with_coordinates(a[sources, states]) for p, a in pairs])

    probs = map_parameters(
        lambda p: p.with_coordinates(jnp.take_along_axis(p.coordinates, order, 1)),
        mixture.stored("probs"),
    )
    components = tuple(map(component, mixture.components, order.T))
    return mixture.replace(probs=probs, components=components)


def _moved_units(
    is_chosen: Bool[np.ndarray, " units"], before: HMM, after: HMM
) -> Bool[np.ndarray, " units"]:
    """Return where the chosen units lie after sorting. Each is known by its state and values."""
    if not is_chosen.any() or not mixtures_of(before):
        return is_chosen

    def units(model: HMM) -> list[tuple]:
        found = []
        for factor in model.factors():
            plain = [p for p in parameters_of(factor) if not p.layout.references.any()]
            arrays = [np.asarray(p.value).reshape(factor.n_states, -1) for p in plain]
            values = np.sort(np.concatenate([np.zeros((factor.n_states, 0)), *arrays], 1))
            found += [(factor.columns, state, *row) for state, row in enumerate(values.tolist())]
        return found

    chosen = {unit for unit, is_in in zip(units(before), is_chosen, strict=True) if is_in}
    return np.array([unit in chosen for unit in units(after)])
