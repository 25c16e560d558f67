"""Each subject's state probabilities ahead of a landmark, pooled over the model's members."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from copulahmm_jax.analysis import clock
from copulahmm_jax.analysis.changing import ChangingChains
from copulahmm_jax.analysis.first_passage import MAX_HORIZONS, Chains, batches, times_each
from copulahmm_jax.analysis.future import Future, Paths
from copulahmm_jax.analysis.landmark import CompiledModel, Landmark, Pairs
from copulahmm_jax.analysis.members import members_of, summed_by_subject
from copulahmm_jax.data.times import TimeLike
from copulahmm_jax.engine.prepared import Data, panel_of
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import check_has_scored_visits, scored_rows

Ahead = Float[np.ndarray, "columns subjects horizons"]


class Share(NamedTuple):
    """What the members under one plain model add to a forecast."""

    compiled: CompiledModel
    future: Future
    subjects: Int[np.ndarray, " members"]
    probs: Float[np.ndarray, "columns members horizons"]
    """Their probabilities times their weights."""
    elapsed: Float[np.ndarray, "#members horizons"]
    """How long the covariates have advanced by each horizon."""


class Prognosis:
    """The `Landmark` of each of the `members_of` a model, which is just one for a plain HMM."""

    def __init__(
        self,
        model: HMM,
        data: Data,
        covariates: object,
        by_clock: bool = False,
        steps: float = np.inf,
    ):
        """`steps` bounds the horizons, which saves work under a semi-Markov chain."""
        check_has_scored_visits(model, panel_of(data))
        self.panel, self.is_pooled = scored_rows(model, panel_of(data)), model.has_members
        in_steps = not (by_clock or model.template.transitions.is_timed)
        paths = Paths.of(model, self.panel, covariates, in_steps)
        self.members = members_of(model, data)
        self.landmarks = [
            Landmark(each.model, each.data, paths.among(each.subjects), by_clock, steps)
            for each in self.members
        ]

    def alive_at(self, time: TimeLike) -> None:
        """Move on to a time on the panel's scale, by which no further endpoint was reached."""
        panel = self.panel
        waited = panel.read_time(time, "since") - panel.time[panel.lasts]
        if (waited < 0).any():
            problem = "this row comes after `since`. Pass data.until(since), or a later time."
            raise panel.error(panel.lasts[waited < 0], panel.time_column, problem)
        self.alive_after(waited)

    def alive_after(self, waited: Float[np.ndarray, " subjects"]) -> None:
        """Move on as in `Landmark.alive_after`. That favours the members who live longer."""
        for landmark, each in zip(self.landmarks, self.members, strict=True):
            landmark.alive_after(waited[each.subjects])
        self._weights()

    def _weights(self) -> list[Float[np.ndarray, " members"]]:
        """Return each member's share of its subject, or raise if a subject has none."""
        pairs = [*zip(self.members, self.landmarks, strict=True)]
        logs = [each.log_weight + landmark.log_survival for each, landmark in pairs]
        subjects, panel = [each.subjects for each in self.members], self.panel
        total = np.full(panel.n_subjects, -np.inf)
        np.logaddexp.at(total, np.concatenate(subjects), np.concatenate(logs))
        if (total == -np.inf).any():
            problem = "under the model nobody survives from here to the landmark. Check its units."
            raise panel.error(panel.lasts[total == -np.inf], panel.time_column, problem)
        return [np.exp(own - total[chosen]) for own, chosen in zip(logs, subjects, strict=True)]

    def fill(self, horizons: np.ndarray, seed: int, ahead: Ahead) -> list[Share]:
        """Fill in `ahead` as `fill_states` does, and return what each plain model added."""
        shares = []
        for landmark, each in zip(self.landmarks, self.members, strict=True):
            shape = len(ahead), len(each.subjects), len(horizons)
            own = np.empty(shape) if self.is_pooled else ahead
            elapsed = fill_states(landmark, horizons, seed, own)
            shares.append(Share(landmark.compiled, landmark.future, each.subjects, own, elapsed))
        if self.is_pooled:
            ahead[:] = 0
            # Under a clock, the weights are known only now.
            for share, weights in zip(shares, self._weights(), strict=True):
                share.probs[:] *= weights[None, :, None]
                summed_by_subject(share.probs, share.subjects, ahead)
            # Rounding in the weights would leave a certain outcome a little uncertain.
            states = ahead[: len(self.members[0].model.state_names)]
            states /= states.sum(0)
        return shares


def fill_states(
    landmark: Landmark, horizons: np.ndarray, seed: int, ahead: Ahead
) -> Float[np.ndarray, "#subjects horizons"]:
    """Fill in the probability of each state and endpoint at each horizon from the landmark.

    A further column of `ahead` gets the expected number of visits. The result is how long the
    covariates have advanced by each horizon.
    """
    if landmark.by_clock:
        clock.by_clock(landmark, horizons, seed, ahead)
    elif landmark.model.clock and landmark.future.paces:
        return clock.by_timed_steps(landmark, horizons, seed, ahead)
    else:
        _by_chain(landmark, horizons, ahead)
    return horizons[None]


def _by_chain(landmark: Landmark, horizons: np.ndarray, ahead: Ahead) -> None:
    """Fill in the state probabilities after each number of steps, or each continuous time."""
    transitions, states, last = landmark.model.transitions, landmark.states, horizons.max()
    size, hidden, now = len(landmark.model.state_names), states.n_hidden, landmark.now
    first, changes = int(not transitions.is_timed), landmark.future.changes(transitions)
    if first and landmark.future.advances(transitions):
        if last > MAX_HORIZONS:
            raise ModelError(f"While covariates advance, steps may be at most {MAX_HORIZONS:,}.")
        changes = np.arange(1, last)
    probs, with_visits = now.copy(), len(ahead) > size
    for subjects in batches(np.arange(len(now) * first), states.size**2):
        probs[subjects] = np.einsum("rij->rj", landmark.pairs(subjects))
    visits = probs[:, :hidden].sum(1)

    def record(places: np.ndarray, subjects: np.ndarray | slice, probs: np.ndarray) -> None:
        for place in places:
            ahead[:size, subjects, place] = states.summed(probs[subjects]).T
            ahead[size:, subjects, place] = visits[subjects] * (horizons[place] > 0)

    record(np.flatnonzero(horizons == first), slice(None), probs)
    record(np.flatnonzero(horizons == 0), slice(None), now)
    for begin, end in itertools.pairwise(
        np.union1d([first, max(first, last)], changes[changes < last])
    ):
        is_new = begin in changes
        chains, chain = landmark.chains_from(begin) if is_new else (landmark.chains, landmark.chain)
        stops = np.union1d(horizons[(begin < horizons) & (horizons < end)], [begin, end])
        for subjects in batches(np.argsort(chain, stable=True), states.size**2):
            own, place = np.unique(chain[subjects], return_inverse=True)

            @functools.lru_cache(8)
            def over(
                span: float,
                after: float,
                chains: Chains = chains,
                own: np.ndarray = own,
                place: np.ndarray = place,
            ) -> list[Pairs]:
                parts = chains.passage(own, np.full(len(own), span), after, with_visits)
                return [np.asarray(part if len(own) == 1 else part[place]) for part in parts]

            for reached, stop in itertools.pairwise(stops):
                after = (reached - begin) * isinstance(chains, ChangingChains)
                (matrices, occupation), before = over(stop - reached, after), probs[subjects]
                probs[subjects] = moved = times_each(before, matrices)
                if with_visits:
                    # An occupation counts the step at the start of its span, and not the last.
                    added = times_each(before, occupation) + moved - before
                    visits[subjects] += added[:, :hidden].sum(1)
                record(np.flatnonzero(horizons == stop), subjects, probs)
