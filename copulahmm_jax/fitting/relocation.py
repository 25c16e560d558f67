"""Leaving a local maximum by moving a state: from where it is needed least, into half of another.

A start often gives two states to one group of rows, and one state to two groups. No small step
mends that.
"""

import contextlib
from dataclasses import replace

import numpy as np

from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.contest import FINALISTS, NEAR, Contest
from copulahmm_jax.fitting.progress import Report, silent
from copulahmm_jax.fitting.run import Run, advance_together, in_batches
from copulahmm_jax.fitting.solvers.base import is_monotone
from copulahmm_jax.fitting.transplant import transplant
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import interchangeable

MAX_MOVES = 4
# With few states, each is split in several random directions.
MIN_SPLITS = 8
# In so many steps the other states take over the rows of one that was dropped.
SETTLING_STEPS = 5
# A challenger has this many steps to converge in, or three times as many as the leader took.
MIN_STEPS = 300
# Objectives that differ by less than this many nats belong to one maximum.
SAME = 50 * NEAR


def relocate(contest: Contest, report: Report) -> None:
    """If the starts leave doubt, carry the leader on by such moves for as long as they gain."""
    if not (_can_move(contest) and _is_in_doubt(contest)):
        return
    rng = np.random.default_rng(contest.settings.seed)
    # Under a margin of bounded support, some row may be possible in the dropped state alone.
    with contextlib.suppress(DataError):
        for _ in range(MAX_MOVES):
            report(0.99, f"moving a state, best so far {contest.leader.objective:,.2f}")
            if not _move(contest, rng):
                return


def _can_move(contest: Contest) -> bool:
    model, leader = contest.model, contest.leader
    is_search = len(contest.runs) > FINALISTS and model.n_states > 2
    is_maximum = leader.status == "converged" and is_monotone(leader.solver)
    is_labelled = bool(contest.data.source.totals.known_states)
    return is_search and is_maximum and not is_labelled and len(interchangeable(model)) == 1


def _is_in_doubt(contest: Contest) -> bool:
    """Whether few starts agree, or another ends as close as a state fitted to noise would bring."""
    behind = np.array([contest.leader.objective - run.objective for run in contest.runs])
    agrees = abs(behind) < SAME
    by_chance = 2 * contest.model.n_parameters / contest.model.n_states
    return bool(agrees.sum() < FINALISTS or (behind[~agrees] < by_chance).any())


def _move(contest: Contest, rng: np.random.Generator) -> bool:
    """Whether the leader has gained. Either way, the passes count as its own."""
    leader, states = contest.leader, np.arange(contest.model.n_states)

    def taking(model: HMM, chosen: np.ndarray) -> HMM:
        return transplant(model, model, chosen, rng)

    smaller = [
        Run(taking(leader.model, np.delete(states, dropped)), contest.data, contest.settings)
        for dropped in states
    ]
    contest.data.map(lambda runs: advance_together(runs, SETTLING_STEPS), in_batches(smaller))
    best, kept = max(smaller, key=lambda run: run.objective).model, states[:-1]
    splits = np.resize(kept, max(len(kept), MIN_SPLITS))

    challenge = contest.from_leader()
    # A challenger with a runaway coefficient would otherwise use up all of `max_iter`.
    budget = min(contest.settings.max_iter, max(MIN_STEPS, 3 * leader.steps))
    challenge.settings = replace(contest.settings, max_iter=budget)
    starts = [taking(best, np.append(kept, split)) for split in splits]
    challenge.race(challenge.add(starts), silent, n_finalists=2)
    *flaws, loss = challenge.leader.rank()
    has_gained = challenge.leader.status == "converged" and (*flaws, loss + SAME) < leader.rank()
    if has_gained:
        contest.runs[contest.winner] = challenge.leader
    contest.leader.passes = sum(run.passes for run in smaller + challenge.runs)
    return has_gained
