"""Each subject's state probabilities by time, under a chain whose steps last as long as a clock."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

from copulahmm_jax.analysis import measurements, renewal
from copulahmm_jax.analysis.first_passage import (
    Probabilities,
    batches,
    distinct_pairs,
    times_each,
)
from copulahmm_jax.analysis.landmark import Landmark, Pairs
from copulahmm_jax.analysis.marginals import round_down
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.at_covariates import distinct
from copulahmm_jax.model.open_gaps import margins_of

Masses = Float[np.ndarray, "states cells"]
# The masses of the first step's length, or a function of how long it has lasted.
FirstMasses = Masses | Callable[[np.ndarray], np.ndarray]
# The chain and the wait of each kind of subject, and each subject's kind.
Kinds = tuple[np.ndarray, ...]
# By a clock, the renewal equation is solved again for each group of so many batches of subjects.
_BATCHES_A_SOLUTION = 16
# A solution for a whole chain costs as much as so many for one subject.
_SHARING = 8
# More steps than this would each be shorter than a cell of the grid.
_MOST_TIMED_STEPS = 100


def by_clock(
    landmark: Landmark,
    times: np.ndarray,
    seed: int,
    ahead: Float[np.ndarray, "columns subjects horizons"],
) -> None:
    """Fill in the state probabilities at each time, for steps that last as long as the clock.

    A further column of `ahead` gets the expected number of visits.
    """
    model, clock = landmark.model, landmark.model.clock
    states, size = landmark.states, len(model.state_names)
    parts, compiled = renewal.clock_parts(model), landmark.compiled
    # Where all lengths are whole units, a time lies safely between two of their sums.
    units = {
        unit
        for part in parts
        for factor in (part.factors() if part is not None else ())
        for column, unit in factor.measures().items()
        if column in clock
    }
    unit = None if None in units else min(filter(None, units))
    if unit is not None:
        times = (np.floor(times / unit + 1e-9) + 0.5) * unit

    # Either the last row holds an open column, or a whole step is under way after that row.
    column, waited = landmark.open_step()
    if is_whole := landmark.waited is not None:
        waited = round_down(landmark.waited, unit)
    panel, is_alive = landmark.panel, landmark.now[:, : states.n_hidden].any(1)
    is_open = ~np.isnan(waited) & is_alive
    if (is_later := is_open & (panel.lengths > 1) & (not is_whole)).any():
        landmark.step_back(np.flatnonzero(is_later))
    ahead[:size, ~is_alive] = states.summed(landmark.now[~is_alive]).T[..., None]
    ahead[size:, ~is_alive] = 0
    is_to_come = [c != column and panel.is_blank(c)[panel.lasts[is_open]].any() for c in clock]
    # An entry that would have followed the last visit at once is known not to have happened.
    is_ruled_out = [False] * states.n_hidden + [
        any(m and m.has_zero_mass for c in clock for m in margins_of(endpoint.emission, c))
        for endpoint in model.endpoints
    ]

    times, is_moving = np.maximum(times, 1e-300), landmark.future.moves(model.transitions)
    # Subjects with one chain and one wait lie together, and share the work.
    alive = np.flatnonzero(is_alive)
    alive = alive[np.lexsort([key[alive] for key in (waited, landmark.chain)])]
    for members, at_pattern, cells in _drawn_lengths(landmark, alive, seed):
        lengths, resuming = cells.sum(0), members[is_open[members]]
        masses = np.array([renewal.on_grid(lengths, time)[states.states] for time in times])
        fresh = masses.copy()
        fresh[..., 0] -= ((lengths == 0).mean(1)[states.states] * is_ruled_out)[None]
        groups: list[tuple[np.ndarray, renewal.OpenStep | None]] = [
            (members[~is_open[members]], None)
        ]
        if resuming.size:
            longest = waited[resuming].max() + 2 * times.max() + np.finfo(float).eps
            drawn = cells[clock.index(column)], cells[np.array(is_to_come)].sum(0)
            step = renewal.OpenStep.of(at_pattern, column, longest, *drawn, compiled.program)
            step = step.as_whole(lengths) if is_whole else step
            groups.append((resuming, step._replace(states=states.states)))
        for chosen, step in groups:
            for rows in batches(chosen, len(is_ruled_out) ** 2 // _BATCHES_A_SOLUTION + 1):
                pairs = landmark.pairs(rows)
                # A step that is open on a subject's only row leads into that row's state.
                is_first = is_open[rows] & ~is_later[rows] & (not is_whole)
                pairs[is_first] = landmark.now[rows[is_first], None] * np.eye(pairs.shape[1])
                waits = waited[rows] if step else np.zeros(len(rows))
                if step and is_whole:
                    pairs, log_lasted = step.given_lasted(pairs, waits)
                    landmark.log_survival[rows] += log_lasted
                kinds = distinct_pairs(landmark.chain[rows], waits)
                n_chains = len(np.unique(kinds[0]))
                method = _by_subject if n_chains > max(len(rows) / _SHARING, 1) else _by_kind
                for place, time in enumerate(times):
                    first = functools.partial(step.left_after, time=time) if step else fresh[place]
                    if is_moving:
                        probs = _by_moment(landmark, rows, pairs, waits, masses[place], first, time)
                    else:
                        probs = method(landmark, pairs, kinds, masses[place], first)
                    total = np.einsum("ri->r", probs[:, :-1])[None]
                    probs = np.hstack([states.summed(probs[:, :-1]), probs[:, -1:]])
                    ahead[:, rows, place] = probs.T[: len(ahead)].clip(0) / total
                    if not place:  # What is short of 1 are the entries that were ruled out.
                        landmark.log_survival[rows] += np.log(total[0])


def by_timed_steps(
    landmark: Landmark,
    steps: np.ndarray,
    seed: int,
    ahead: Float[np.ndarray, "columns subjects horizons"],
) -> Float[np.ndarray, "subjects horizons"]:
    """Fill in what `by_clock` does after each number of steps, while covariates follow the clock.

    It follows the state jointly with the time, and returns the mean time among the living.
    """
    states, size, last = landmark.states, len(landmark.model.state_names), int(steps.max())
    if landmark.future.changes(landmark.model).size or last > _MOST_TIMED_STEPS:
        raise ModelError(
            f"{[*landmark.future.paces]} advance by the clock, so a forecast by steps takes no "
            f"path of a covariate, and at most {_MOST_TIMED_STEPS} steps. Give times."
        )
    hidden, elapsed = states.n_hidden, np.zeros(ahead.shape[1:])
    ahead[:size], ahead[size:] = states.summed(landmark.now).T[..., None], 0
    cells = np.arange(renewal.CELLS + 2)
    reached = np.minimum(cells[:, None] + cells, cells[-1])[..., None] == cells
    for members, _, drawn in _drawn_lengths(landmark, np.arange(len(landmark.now)), seed):
        lengths = drawn.sum(0)[states.states]
        span = 2 * last * lengths[:hidden].mean(1).max() + np.quantile(lengths[:hidden], 0.999)
        masses, times = renewal.on_grid(lengths, span), renewal.grid_times(span, len(cells))
        onward = np.tensordot(masses, reached, (1, 1))
        for rows in batches(members, states.size**2 * len(cells) // _BATCHES_A_SOLUTION):
            matrices = landmark.matrices_at(rows, times)
            joint, visits = landmark.pairs(rows).sum(1).T[..., None] * masses[:, None], 0
            for step in range(1, last + 1):
                living = joint[:hidden].sum(0)
                visits, places = visits + living.sum(1), np.flatnonzero(steps == step)
                at = np.ix_(rows, places)
                ahead[:size, *at] = states.summed(joint.sum(2).T).T[..., None]
                ahead[size:, *at] = visits[:, None]
                elapsed[at] = (living @ times / np.maximum(living.sum(1), 1e-300))[:, None]
                joint = np.einsum("irg,rgij->jrg", joint, matrices) @ onward
    return elapsed


def _drawn_lengths(
    landmark: Landmark, subjects: np.ndarray, seed: int
) -> Iterator[tuple[np.ndarray, renewal.Parts, Float[np.ndarray, "columns states draws"]]]:
    """Yield the subjects of each pattern of the clock's covariates, its parts, and their draws."""
    model, compiled = landmark.model, landmark.compiled
    terms = landmark.future.terms(renewal.clock_parts(model))
    terms, patterns = distinct(terms, len(landmark.now))
    subjects, n_draws = (
        subjects[np.argsort(patterns[subjects], stable=True)],
        measurements.n_draws_for(patterns),
    )
    for members in np.split(subjects, np.flatnonzero(np.diff(patterns[subjects], prepend=-1)))[1:]:
        parts = compiled.clock_parts([matrix[patterns[members[:1]]] for matrix in terms])
        yield (
            members,
            parts,
            renewal.draw_lengths(parts, model.clock, n_draws, seed, compiled.program),
        )


def _by_moment(
    landmark: Landmark,
    subjects: np.ndarray,
    pairs: Pairs,
    waited: Float[np.ndarray, " subjects"],
    masses: Masses,
    first: FirstMasses,
    time: float,
) -> Probabilities:
    """Return what `_by_kind` does, for a chain whose matrix depends on when a step begins."""
    moments = renewal.grid_times(time)
    probs = np.empty((len(pairs), len(masses) + 1))
    for rows in batches(np.arange(len(pairs)), masses.size * len(masses) // _SHARING):
        lengths = first(waited[rows]) if callable(first) else first[None]
        matrices, hidden = landmark.matrices_at(subjects[rows], moments), landmark.states.n_hidden
        probs[rows] = renewal.solve_changing(
            pairs[rows].sum(1), lengths, matrices, masses[None], hidden
        )[:, -1]
        probs[rows, :-1] += np.einsum("rij,rj->ri", pairs[rows], lengths[..., -1])
    return probs


def _by_kind(
    landmark: Landmark, pairs: Pairs, kinds: Kinds, masses: Masses, first: FirstMasses
) -> Probabilities:
    """Return the subjects' state probabilities at the end of a grid, with one solution a chain.

    `pairs` is the joint distribution of their present and next states, `masses` are those of any
    step's length, and `first` has those of the step between the two. A last column is the expected
    number of visits.
    """
    (chains, waited, kind), size = kinds, len(masses)
    after, unfinished = np.empty((len(chains), size, size + 1)), np.empty((len(chains), size))

    @functools.lru_cache(1)
    def solution(own: tuple[int, ...]) -> np.ndarray:
        matrices = landmark.chains.matrices[[*own]]
        solved = renewal.solve(matrices, masses[None], landmark.states.n_hidden)
        solved[:, : landmark.states.n_hidden, :, -1] += 1  # The first step is a visit too.
        return solved

    for rows in batches(np.arange(len(chains)), 20 * size**2):
        own, chain = np.unique(chains[rows], return_inverse=True)
        lengths = first(waited[rows]) if callable(first) else first[None]
        after[rows] = renewal.after_first_step(lengths, solution(tuple(own)), chain)
        unfinished[rows] = lengths[..., -1]
    probs = times_each(np.einsum("rij->rj", pairs), after if len(after) == 1 else after[kind])
    probs[:, :-1] += np.einsum("rij,rj->ri", pairs, unfinished[kind])
    return probs


def _by_subject(
    landmark: Landmark, pairs: Pairs, kinds: Kinds, masses: Masses, first: FirstMasses
) -> Probabilities:
    """Return what `_by_kind` does, for subjects who hardly share their chains."""
    (chains, waited, kind), probs = kinds, np.empty((len(pairs), len(masses) + 1))
    for rows in batches(np.arange(len(pairs)), masses.size):
        lengths = first(waited[kind[rows]]) if callable(first) else first[None]
        matrices, following = landmark.chains.matrices[chains[kind[rows]]], pairs[rows].sum(1)
        ended = renewal.solve_from(following, lengths, matrices, masses, landmark.states.n_hidden)
        ended[:, :-1] += np.einsum("rij,rj->ri", pairs[rows], lengths[..., -1])
        probs[rows] = ended
    return probs
