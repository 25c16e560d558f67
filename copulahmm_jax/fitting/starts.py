"""Starting values from the data: k-means on the columns' normal scores."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from copulahmm_jax.emissions.factor import AbstractFactor
from copulahmm_jax.emissions.mixture import at_start
from copulahmm_jax.engine import hosts
from copulahmm_jax.engine.batch import Batch
from copulahmm_jax.engine.blocks import combine, distribute
from copulahmm_jax.engine.objective import Priors
from copulahmm_jax.engine.panel_encoding import Sample
from copulahmm_jax.engine.prepared import Data, Prepared, prepare
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.class_starts import start_classes, template_priors, with_even_classes
from copulahmm_jax.fitting.clustering import Values, k_means, match
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.covariates import with_designs, with_levels
from copulahmm_jax.model.follow_up import check_unbiased
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.points import for_search
from copulahmm_jax.numerics.compiling import compiled, is_traced, is_tracing
from copulahmm_jax.numerics.elementary import float_info
from copulahmm_jax.parameters.constraints import AnyArray, Rates
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import map_parameters, parameters_of, stored_in, with_parameters
from copulahmm_jax.parameters.regression import at_centre, map_regressions, with_intercepts

LLOYD_ROUNDS = 8
# Its logarithm weights a column.
LEAST_UNIFORM = 1e-6
# The rates' upper quartile times the mean gap: its range in a plausible start, and in its copies.
PLAUSIBLE_JUMPS, STARTING_JUMPS = (1e-3, 2.0), (0.5, 0.05)


def initialize(model: HMM, data: Data, key: PRNGKeyArray) -> HMM:
    """Return the model with the parameters that were left out filled in from the data.

    Each key clusters the rows under its own random weighting of the columns, so that different
    keys start in different places. Given values stay, and the clusters are matched to them.
    """
    if isinstance(data, Batch) and not is_tracing():
        data = data.to_panel(model)
    data = prepare(model, data)
    model = sized_for(model, data)
    if model.is_complete:
        return model
    if data.host is not None and not is_tracing():
        check_estimable(model, data)
    # One draw for everything, since each call of the generator is slow to compile.
    uniforms = jax.random.uniform(key, (n_uniforms(model, data),), float, LEAST_UNIFORM)
    return start_from(model, data, uniforms, guide=model)


def n_uniforms(model: HMM, data: Prepared) -> int:
    """Return how many random numbers a start takes: 2, and one a move, column and hidden state."""
    assert data.sample is not None
    return 2 + model.state_map.size**2 + len(data.sample.scores) + model.n_states


def start_from(model: HMM, data: Prepared, uniforms: Float[Values, " draws"], guide: HMM) -> HMM:
    """Return the completed model, with the clusters matched to the values given in `guide`."""
    assert data.sample is not None
    rest = template_priors(model, data.objective.priors), data.objective.is_open, uniforms
    is_under_trace = is_traced(model, guide, data.sample, rest)
    if not isinstance(model, LatentClasses):
        start = (_traced_start if is_under_trace else _start)(model, guide, data.sample, *rest)
    elif is_under_trace:
        raise ModelError("initialize() cannot start LatentClasses under a trace. Call it outside.")
    else:
        assert isinstance(guide, LatentClasses)
        rng = np.random.default_rng((np.asarray(uniforms, float) * 2**31).astype(int))
        start = start_classes(
            model, guide, data.sample, lambda a, b, c: _start(a, b, c, *rest), rng
        )
    return hosts.from_first(start) if data.executor.spans_hosts else start


def sized_for(model: HMM, data: Prepared) -> HMM:
    """Return the model with the sizes that only the data can tell, such as the number of visits."""
    model = (
        data.from_table.given_to(model)
        if data.host is None
        else with_levels(model, data.host.panel)
    )
    data.objective.groups[0].check_suits(model)
    model = for_search(model)
    if all(design.is_learned for design in data.designs):
        model = with_designs(model, data.designs)
    pairs = zip(model.factors(), data.objective.priors.emission, strict=True)
    return model.with_factors([factor.sized_for(prior.spread) for factor, prior in pairs])


def forgotten(model: HMM) -> HMM:
    """Return the model with its structure and fixed values, and no other values."""
    return map_parameters(lambda p: p.reset(), model)


def pooled_start(model: HMM, data: Prepared) -> HMM:
    """Return the model with the values of a start in which every state has all the rows."""
    return completed_by_all_rows(forgotten(model), data)


def completed_by_all_rows(model: HMM, data: Prepared) -> HMM:
    """Return the model with what was left out taken from `pooled_start`."""
    assert data.sample is not None
    allowed = np.asarray(data.sample.allowed)[: model.n_states]
    weights = np.broadcast_to(allowed.any(0), allowed.shape).astype(jnp.result_type(float))
    middle = np.full(model.state_map.size**2, 0.5, weights.dtype)
    is_open = np.ones(model.n_states, bool)
    rest = data.sample, template_priors(model, data.objective.priors), is_open, weights, middle
    model = with_even_classes(model) if isinstance(model, LatentClasses) else model
    return model.map_classes(lambda one: _completed(one, *rest))


def mean_gap(data: Prepared) -> float:
    """Return the mean time between rows, for data that were prepared for a timed chain."""
    return float(data.objective.priors.of_steps)


def on_time_scales(model: HMM, data: Prepared) -> list[HMM]:
    """Return the model and, if its given rates are far from the data's scale, rescaled copies.

    Rates in the wrong unit of time start on a plateau, where no solver finds a slope.
    """
    if isinstance(model, LatentClasses):
        by_class = [on_time_scales(one, data) for one in model.classes]
        count = min(map(len, by_class))  # One class may well be far slower than the others.
        return [model.with_classes([copies[n] for copies in by_class]) for n in range(count)]
    parameters = parameters_of(model)
    for place, rates in enumerate(parameters):
        if not isinstance(rates.layout.constraint, Rates) or rates.free is None:
            continue
        free = np.asarray(rates.free)
        log_gap = np.log(mean_gap(data))
        jumps = np.quantile(free, 0.75, method="higher") + log_gap if free.size else 0
        if np.log(PLAUSIBLE_JUMPS[0]) < jumps < np.log(PLAUSIBLE_JUMPS[1]):
            continue
        copies = [model]
        for wanted in np.log(STARTING_JUMPS):
            rescaled = np.minimum(free - jumps, -log_gap + 1) + wanted
            parameters[place] = Parameter(jax.device_put(rescaled.astype(free.dtype)), rates.layout)
            copies.append(with_parameters(model, parameters))
        return copies
    return [model]


def check_estimable(model: HMM, data: Prepared) -> None:
    """Raise if the data cannot determine the model. Across hosts, process 0's must do so."""
    spans_hosts = data.executor.spans_hosts
    with hosts.together() if spans_hosts else contextlib.nullcontext():
        check_unbiased(model, data.source.panel)
        for factor, rows in zip(model.factors(), data.source.factor_rows, strict=True):
            if not (spans_hosts and jax.process_index()):
                factor.check_estimable(data.source.panel, rows)


def _start(
    model: HMM,
    guide: HMM,
    sample: Sample,
    priors: Priors,
    is_open: Bool[Values, " states"] | None,
    uniforms: Float[Values, " draws"],
) -> HMM:
    """Return the model with starting values from one random clustering of the sample."""
    xp, size = jnp if isinstance(uniforms, Tracer) else np, model.n_states
    uniforms, scores, nearby, visit, allowed = map(xp.asarray, (uniforms, *sample[:4]))
    n_moves, allowed = model.state_map.size**2, allowed[:size]
    for_moves, for_columns, for_centres = xp.split(uniforms[2:], [n_moves, n_moves + len(scores)])

    is_open = xp.ones(size, bool) if is_open is None else xp.asarray(is_open)[:size]
    points = scores + uniforms[0] * (nearby - scores)
    points *= (xp.log(for_columns) / xp.log(for_columns).min())[:, None] ** 2
    # Converged clusterings are much alike, so most starts stop early.
    rounds = 1 + (LLOYD_ROUNDS * uniforms[1] ** 2).astype(int)
    clusters = k_means(points, allowed.any(0), is_open, for_centres, rounds)
    # The order in time is only a guess, so some starts do without it.
    cost = _timing_cost(model, visit, clusters, is_open) * (for_moves[0] < 0.8)
    known = allowed & ~allowed.all(0, keepdims=True)
    shared_rows = xp.einsum("sr,cr->sc", known.astype(clusters.dtype), clusters)
    cost = cost - 100 * shared_rows / xp.maximum(known.sum(1, keepdims=True), 1)
    if any(p.free is not None for p in parameters_of(at_centre(guide.emission))):
        cost += xp.asarray(_likeness_cost(guide, sample, priors, clusters))
    clusters = clusters[match(xp.where(is_open[:, None] == is_open[None], cost, 1e30))]
    # A row goes with its cluster if that is among the states that it may be in.
    weights = xp.where((clusters * allowed).any(0, keepdims=True), clusters, allowed)
    return _completed(model, sample, priors, is_open, weights, for_moves)


_traced_start = compiled(_start)


@compiled
def _completed(
    model: HMM,
    sample: Sample,
    priors: Priors,
    is_open: Bool[AnyArray, " states"],
    weights: Float[AnyArray, "states rows"],
    for_moves: Float[AnyArray, " moves"],
) -> HMM:
    """Return the model with what was left out fitted to the weighted rows of the sample."""
    parts = [model.stored_initial, model.transitions]
    initial, transitions = at_centre(parts)
    chain = [initial.start(), transitions.start(is_open, for_moves, priors.of_steps)]
    chain = map_regressions(lambda regression: regression.started(), with_intercepts(parts, chain))
    return model.with_terms(
        [*chain, *_start_factors(model, sample, priors, weights, for_moves[-1])]
    )


def _start_factors(
    model: HMM,
    sample: Sample,
    priors: Priors,
    weights: Float[Array, "states rows"],
    draw: Array | None = None,
) -> list[AbstractFactor]:
    """Return each factor with its missing values fitted to the weighted rows of the sample."""
    encoded = jax.tree.map(lambda array: array[0], sample.encoded)
    factors = model.factors()
    # Flat densities share a row evenly among the branches that may have emitted it.
    cells = zip(factors, encoded.cells, strict=True)
    _, saved = combine(model, encoded, [jnp.zeros((f.n_states, f.n_rows(c))) for f, c in cells])
    weights = jnp.concatenate([weights, sample.allowed[model.n_states :]])
    shares = distribute(model, encoded, at_start(saved, draw), weights)
    by_factor = zip(factors, encoded.cells, sample.shared, shares, priors.emission, strict=True)
    return [
        f.start(cells, shared, share, prior.spread) for f, cells, shared, share, prior in by_factor
    ]


def _timing_cost(
    model: HMM,
    visit: Float[Values, " rows"],
    clusters: Float[Values, "states rows"],
    is_open: Bool[Values, " states"],
) -> Float[Values, "states clusters"]:
    """Return a cost that matches early clusters to early states, if zeros order the states."""
    size, summed = model.n_states, model.state_map.summed
    allowed = summed(summed(np.asarray(model.transitions.allowed)).T).T > 0
    moves = allowed[:size, :size] + np.eye(size)
    moves /= moves.sum(1, keepdims=True)
    occupancies = [np.ones(size)]
    for initial in stored_in(model.stored_initial) if model.stored_initial.has_state_axes else ():
        occupancies = [1.0 * (initial.layout.pattern != 0)]
    for _ in range(4 * size):
        occupancies.append(occupancies[-1] @ moves)
    lateness = (
        np.arange(len(occupancies)) @ occupancies / (np.sum(occupancies, 0) + 1e-300)
    ).round(9)
    if not np.ptp(lateness):
        return np.zeros((size, size))
    visits = (clusters * visit[None]).sum(1) / clusters.sum(1).clip(1)
    state_ranks, cluster_ranks = (
        (is_open[None] & (key[:, None] > key[None])).sum(1) for key in (lateness, visits)
    )
    return ((state_ranks[:, None] - cluster_ranks[None]) / size) ** 2


@compiled
def _likeness_cost(
    model: HMM, sample: Sample, priors: Priors, clusters: Float[AnyArray, "states rows"]
) -> Float[Array, "states clusters"]:
    """Return how far each cluster is from each state's given values."""
    blank = map_parameters(_unconstrained, at_centre(model.emission))
    blank = model.replace(emission=with_intercepts(model.emission, blank))
    by_cluster = parameters_of(at_centre(_start_factors(blank, sample, priors, clusters)))
    cost = jnp.zeros((len(clusters), len(clusters)))
    for wanted, fitted in zip(parameters_of(at_centre(model.emission)), by_cluster, strict=False):
        if wanted.free is not None:
            wanted, fitted = (p.expand().value.reshape(len(cost), -1) for p in (wanted, fitted))
            scale = wanted.var(0) + fitted.var(0) + float_info().tiny
            cost += ((wanted[:, None] - fitted[None]) ** 2 / scale[None, None]).sum(-1)
    return cost


def _unconstrained(parameter: Parameter) -> Parameter:
    layout = parameter.layout
    return Parameter(None, Layout.of(layout.constraint, np.full(layout.shape, np.nan)))
