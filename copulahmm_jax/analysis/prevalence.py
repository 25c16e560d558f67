"""The share of a cohort in each state over time: as observed, and as a model expects."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from copulahmm_jax.analysis.changing import ChangingChains
from copulahmm_jax.analysis.elapsed import expected_shares, row_times, visit_lengths
from copulahmm_jax.analysis.first_passage import Chains, distinct_pairs, read_horizons
from copulahmm_jax.analysis.landmark import allowed_next, conditioned
from copulahmm_jax.analysis.members import Members, members_of
from copulahmm_jax.analysis.outcomes import endpoints_on, last_known_rows, origin_rows
from copulahmm_jax.analysis.posterior import Estimated
from copulahmm_jax.analysis.summaries import PROBABILITY, model_of, with_intervals
from copulahmm_jax.chains.unrolled import Unrolled
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.roles import visit_numbers
from copulahmm_jax.engine.decoding import in_chain_states, posteriors, unrolling
from copulahmm_jax.engine.prepared import (
    Data,
    Prepared,
    check_one_host,
    for_prediction,
    panel_of,
    prepare,
)
from copulahmm_jax.engine.rows import Filter, Smooth
from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.result import Method
from copulahmm_jax.model.advancing import for_looking_ahead, on_chain
from copulahmm_jax.model.at_covariates import distinct, initial_probabilities
from copulahmm_jax.model.covariates import course_on, terms_on, with_designs
from copulahmm_jax.model.exact_times import final_entries
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.lags import check_chain_has_no_lags
from copulahmm_jax.model.state_masks import allowed_states, flags_visits
from copulahmm_jax.model.tracing import check_not_traced

if TYPE_CHECKING:
    import pandas as pd

Times = Float[np.ndarray, " times"]
Shares = Float[np.ndarray, "times states"]
DEFAULT_INTERVALS = 20
MAX_GROUPS = 100
_LEAST_WEIGHT = 1e-30
_FILTER = Filter(as_shown=True)
_INTERVAL_COLUMNS = ["std_error", "lower", "upper", "method"]


def prevalence(
    model: HMM | Estimated,
    data: Data | None = None,
    *,
    times: ArrayLike | None = None,
    by: str | None = None,
    method: Method = "auto",
    level: float = 0.95,
) -> "pd.DataFrame":
    """The `observed` and `expected` share of the subjects in each `state` at each `time`.

    Time counts from each subject's first row (with `given` rows, from the last of those). It is in
    the panel's units under `ContinuousTime`, and where closing rows give follow-up an end in time.
    Otherwise it counts steps, and its column is `step`. A `Fit` supplies its own data, and adds
    intervals for `expected`.

    `expected` runs the chain under each subject's covariates, without the measurements. In
    `observed`, the endpoints have the Aalen-Johansen estimate from the recorded entries, and the
    rest is split by the smoothed states of those who are still `followed`. It is NaN once
    follow-up has ended for all.

    Under latent classes both are for the population: `expected` mixes the classes by their
    probabilities at each subject's covariates.

    `by` names a column with one value for each subject, such as the arm of a trial. The table then
    starts with that column, and has the shares within each of its levels.
    """
    import pandas as pd

    source, model = model, model_of(model)
    instead = "transition_probabilities() can be traced."
    check_not_traced("prevalence", model, data, times, instead=instead)
    if data is None:
        if not isinstance(source, Estimated):
            raise DataError(
                "prevalence() needs data. Pass a Panel, or a Fit in place of the model."
            )
        data = source.own_data()
    check_chain_has_no_lags(model, "prevalence()")
    model, data = for_prediction(for_looking_ahead(model, panel_of(data), stacklevel=2), data)
    check_one_host(data, "prevalence()")
    model = with_designs(model, data.designs)
    cohort = Cohort(model, data)
    if cohort.panel.has_cut_stays:
        raise DataError(
            "until() has cut off rows at `exact` times, so those who made no move would count as "
            "lost to follow-up. Pass the whole panel, and choose the `times`."
        )
    is_timed = cohort.has_time
    if times is None:
        longest = cohort.elapsed.max()
        times = np.linspace(0, longest, DEFAULT_INTERVALS + 1)
        if not is_timed:
            times = np.arange(0, longest + 1, max(longest // DEFAULT_INTERVALS, 1))
    times = np.unique(read_horizons(times, "times", not is_timed))

    names, axis = model.state_names, "time" if is_timed else "step"
    labels = pd.DataFrame({axis: times.repeat(len(names)), "state": names * len(times)})
    cohorts = [cohort]
    if by is not None:
        if by in (*labels, "observed", "expected", "followed", *_INTERVAL_COLUMNS):
            raise DataError(f"by={by!r} clashes with a column of the result. Rename that column.")
        levels, group = _groups(cohort.panel, by)
        cohorts = [cohort.part(group == code) for code in range(len(levels))]
        labels = pd.DataFrame({by: levels}).merge(labels, how="cross")
    expectations = [each.expectation(times) for each in cohorts]

    def expected(model: HMM) -> Shares:
        return np.concatenate([expectation(model) for expectation in expectations])

    observed, followed = zip(*(each.observed(times) for each in cohorts), strict=True)
    table = labels.assign(
        observed=np.ravel(observed),
        expected=expected(model).ravel(),
        followed=np.repeat(followed, len(names)),
    )
    if not isinstance(source, Estimated):
        return table
    intervals = with_intervals(source, labels, expected, PROBABILITY, method, level)
    return table.join(intervals[_INTERVAL_COLUMNS])


def _groups(panel: Panel, by: str) -> tuple["pd.Index", Int[np.ndarray, " subjects"]]:
    """Return the levels of a column in order, and the index of each subject's among them."""
    import pandas as pd

    if not isinstance(by, str):
        raise DataError(f'by must name one column, as in by="arm", but is {by!r:.80}.')
    cells = panel.to_frame([by])[by].iloc[panel.order].mask(panel.is_blank(by))
    try:
        codes, levels = pd.factorize(cells, sort=True)
    except TypeError:  # Numbers beside text have no order.
        codes, levels = pd.factorize(cells)
    group = codes[panel.last_filled(by)]
    if (rows := panel.starts[group < 0]).size:
        problem = "this subject is in no group. Fill in one of its rows, or leave the subject out."
        raise panel.error(rows, by, problem)
    if (rows := np.flatnonzero((codes >= 0) & (codes != group[panel.subject]))).size:
        problem = "a later row of the subject differs. Give `by` a column with one value a subject."
        raise panel.error(rows, by, problem)
    if len(levels) > MAX_GROUPS:
        raise DataError(
            f"by={by!r} makes {len(levels):,} groups, and at most {MAX_GROUPS} are allowed. Give a "
            "column with fewer levels, such as bands from pandas.cut."
        )
    return pd.Index(levels), group


def _latest(
    owners: Int[np.ndarray, " rows"], times: Float[np.ndarray, " rows"], time: float
) -> Int[np.ndarray, " subjects"]:
    """Return each subject's last row at or before `time`, among sorted rows that start at 0."""
    counts = np.bincount(owners, times <= time).astype(int)
    return owners.searchsorted(np.arange(len(counts))) + counts - 1


class Cohort:
    """A panel on a common scale of time or steps, with each subject's origin at 0.

    `ends` holds each subject's entry, or its last row that is known to be alive. A `part` of a
    cohort gets the `scale` of the whole: whether it has time, and each row's time or step.
    """

    def __init__(
        self,
        model: HMM,
        data: Prepared,
        scale: tuple[bool, Float[np.ndarray, " rows"]] | None = None,
    ):
        self.whole, model = model, model.template
        self.model, self.data, self.states = model, data, model.state_map
        self.panel: Panel = data.source.panel
        panel = self.panel
        self.origins = origin_rows(panel)
        self.masks = allowed_states(model, panel)
        if scale is None:
            times = row_times(model, panel)
            scale = times is not None, visit_numbers(panel.subject) if times is None else times
        self.has_time, clock = scale
        self.elapsed = clock - clock[self.origins][panel.subject]
        self.ends = last_known_rows(model, panel, self.masks, self.has_time)
        self.shares = panel.weight / panel.weight.sum()

        if self.whole.has_members:  # Only those have chains.
            return

        # The rows from which the chain moves on, and the index of each one's chain.
        is_left = panel.goes_on & (self.elapsed >= 0)
        is_left[self.origins] = True
        self.left = np.flatnonzero(is_left)
        self.first_terms = terms_on(model.stored_initial, panel, panel.starts)
        self.step_terms, chain = distinct(
            terms_on(model.transitions, panel, self.left), len(self.left)
        )
        self.chain = np.zeros(panel.n_rows, int)
        # In a count of steps, nothing says how far a covariate that follows the clock has got.
        paces, self.course = {} if model.clock else on_chain(model, panel.time_column), None
        if paces and not self._has_timed_steps:
            course = course_on(model, panel, self.left, paces)
            self.course = jax.tree.map(lambda column: column[self.left], course)
            chain = ChangingChains.along(model, self.course)[1]
        self.chain[self.left] = chain

    def _chains(self, model: HMM) -> Chains:
        """Return the chains, under this model, that `chain` numbers."""
        if self.course is None:
            return Chains.of(model, self.step_terms)
        return ChangingChains.along(model, self.course)[0]

    def part(self, members: Bool[np.ndarray, " subjects"]) -> "Cohort":
        """Return the cohort of some of the subjects."""
        kept = members[self.panel.subject]
        data = prepare(self.whole, self.panel.keeping(kept))
        return Cohort(self.whole, data, (self.has_time, self.elapsed[kept]))

    def _of_members(self, members: Members) -> "Cohort":
        """Return the cohort of these members, each with its share of its subject's weight."""
        panel, shares = panel_of(members.data), np.exp(members.log_weight)
        # A weight of 0 would make padding of a subject's rows.
        weight = np.maximum(self.panel.weight[members.subjects] * shares, _LEAST_WEIGHT)
        model, data = for_prediction(members.model, replace(panel, weight=weight))
        scale = self.has_time, self.elapsed[self.panel.rows_of(members.subjects)]
        return Cohort(with_designs(model, data.designs), data, scale)

    def _pooled_expectation(self, times: Times) -> Callable[[HMM], Shares]:
        """Return `expectation` for a model with members, whose weights move with the model."""

        def expected(model: HMM) -> Shares:
            total = np.zeros((len(times), len(model.state_names)))
            for members in members_of(model, self.data, given_only=True):
                cohort = self._of_members(members)
                if self._has_timed_steps:  # The lengths seen in each state are those of all.
                    cohort.posterior = self.posterior[self.panel.rows_of(members.subjects)]
                total += cohort.panel.weight.sum() * cohort.expectation(times)(cohort.model)
            return total / self.panel.weight.sum()

        return expected

    @property
    def _has_timed_steps(self) -> bool:
        return self.has_time and not self.model.transitions.is_timed

    @cached_property
    def chain_posterior(self) -> Float[np.ndarray, "rows chain_states"]:
        return in_chain_states(Smooth(), self.model, self.data)[self.panel.order]

    @cached_property
    def posterior(self) -> Float[np.ndarray, "rows states"]:
        if self.whole.has_members:
            return np.asarray(posteriors(self.whole, self.data), float)[self.panel.order]
        return np.asarray(self.states.summed(self.chain_posterior))

    def expectation(self, times: Times) -> Callable[[HMM], Shares]:
        """Return the expected shares as a function of the model, which intervals call often."""
        if self.whole.has_members:
            return self._pooled_expectation(times)
        if self.model.transitions.counts_ages:
            return self._unrolled_expectation(times)
        if self._has_timed_steps:
            stays = visit_lengths(self.panel, self.elapsed)
            return expected_shares(
                self.model, self.data, self.origins, stays, self.posterior, times
            )
        panel, size, hidden = self.panel, self.states.size, self.states.n_hidden
        # Between one change of covariates and the next, a single matrix does.
        is_change = np.diff(self.chain[self.left], prepend=-1) != 0
        is_change |= self.course is not None
        changes = self.left[is_change | (self.elapsed[self.left] == 0)]
        owners, chain, begins = panel.subject[changes], self.chain[changes], self.elapsed[changes]
        given = np.flatnonzero([] if panel.given is None else panel.given[self.origins])
        origins, allowed = (
            self.origins[given],
            allowed_next(self.model, self.masks, self.origins[given]),
        )
        is_second = np.zeros(len(owners), bool)
        if not self.model.transitions.is_timed:
            # How a given visit ended is given too, so the step out of it has its own matrix.
            places = owners.searchsorted(given) + 1
            owners, begins = np.insert(owners, places, given), np.insert(begins, places, 1)
            chain, is_second = (
                np.insert(chain, places, chain[places - 1]),
                np.insert(is_second, places, True),
            )
        rank = visit_numbers(owners)
        by_rank = np.split(np.argsort(rank, stable=True), np.bincount(rank.astype(int)).cumsum())
        # Subjects who are on the same chain since the same time move on together.
        groups = []
        for time in times:
            places = _latest(owners, begins, time)
            kinds, since, members = distinct_pairs((2 * chain + is_second)[places], begins[places])
            groups.append((places, members, kinds // 2, time - since, kinds % 2))

        def expected(model: HMM) -> Shares:
            chains, second = self._chains(model), np.zeros((0, size))
            at_change = np.zeros((len(owners), size))
            at_change[by_rank[0], :hidden] = initial_probabilities(model, self.first_terms)
            if given.size:
                start = in_chain_states(_FILTER, model, self.data)[panel.order[origins]]
                if chains.is_timed:
                    start = np.where(allowed[:, :1], start, allowed)
                else:
                    first, evidence = conditioned(chains.matrices[self.chain[origins]], allowed)
                    start = start * evidence / (start * evidence).sum(1, keepdims=True)
                    second = np.einsum("ri,rij->rj", start, first)
                at_change[by_rank[0][given]] = start
            at_change[is_second] = second
            for later in (places[~is_second[places]] for places in by_rank[1:]):
                before, spans = later - 1, begins[later] - begins[later - 1]
                at_change[later] = chains.advance(
                    at_change[before], chain[before], spans, is_second[before]
                )
            shares = []
            for places, members, group_chain, spans, after in groups:
                masses = (at_change[places] * self.shares[:, None]).T
                pooled = np.stack([np.bincount(members, mass) for mass in masses], 1)
                shares.append(chains.advance(pooled, group_chain, spans, after).sum(0))
            return np.asarray(self.states.summed(np.array(shares)))

        return expected

    def _unrolled_expectation(self, times: Times) -> Callable[[HMM], Shares]:
        """Return `expectation` for a semi-Markov chain, whose models may differ in their ages."""
        unrolled = unrolling(self.model, self.data, None if self.has_time else times.max())
        own = cast(Unrolled, unrolled(self.model).transitions)

        @cache
        def expectation(ages: tuple[int, ...]) -> Callable[[HMM], Shares]:
            model = self.model.replace(transitions=own.replace(ages=ages))
            cohort = Cohort(model, prepare(model, self.panel), (self.has_time, self.elapsed))
            if "posterior" in vars(self):
                cohort.posterior = self.posterior
            return cohort.expectation(times)

        def expected(model: HMM) -> Shares:
            chain = cast(Unrolled, unrolled(model).transitions)
            ages = tuple(map(max, own.ages, chain.ages))
            return expectation(ages)(model.replace(transitions=chain.replace(ages=ages)))

        return expected

    def observed(self, times: Times) -> tuple[Shares, Times]:
        """Return the shares, and the number of living subjects whose rows reach each time."""
        model, panel, hidden = self.model, self.panel, self.model.n_states
        posterior, begins = self.posterior, self.elapsed
        if self._has_timed_steps and self.masks.unfinished is not None:
            # A subject is in the state of the last row that is over.
            posterior = posterior[np.arange(panel.n_rows) - self.masks.unfinished]
            begins = begins + visit_lengths(panel, begins) * (begins > 0)
        entered = final_entries(model, panel, posterior, self.ends)
        risks, survival = self._risks(times, entered)
        between = self._interpolation() if model.transitions.is_timed else None
        rows, living = np.flatnonzero(self.elapsed >= 0), []
        for time in times:
            is_followed = self.elapsed[self.ends] >= time
            latest = rows[_latest(panel.subject[rows], begins[rows], time)][is_followed]
            states, is_between = posterior[latest], self.elapsed[latest] < time
            if between is not None:
                states[is_between] = between(latest[is_between], time)
            states[:, :hidden] -= (entered * (self.elapsed[self.ends] == time)[:, None])[
                is_followed
            ]
            living.append(panel.weight[is_followed] @ states[:, :hidden])
        followed = np.sum(living, 1, keepdims=True)
        with np.errstate(invalid="ignore"):
            split = np.where(survival > 0, living / followed * survival, 0)
        shares = risks + np.pad(split, ((0, 0), (0, len(model.endpoints))))
        # The flag on a last visit still tells who is left one step later.
        reach = not self.has_time and flags_visits(model, panel).any()
        is_past = (times > self.elapsed[self.ends].max() + reach) & (survival[:, 0] > 0)
        return np.where(is_past[:, None], np.nan, shares), followed[:, 0].round(6)

    def _risks(
        self, times: Times, entered: Float[np.ndarray, "subjects hidden"]
    ) -> tuple[Shares, Float[np.ndarray, "times 1"]]:
        """Return the Aalen-Johansen incidence of each state that ends follow-up, and survival."""
        model, panel, exits = self.model, self.panel, self.elapsed[self.ends]
        events = endpoints_on(model, panel, self.masks, self.ends)
        on_visits, is_flag_known = flags_visits(model, panel), np.zeros(panel.n_subjects, bool)
        has_entry = events[:, ~on_visits].any(1)
        for e in np.flatnonzero(on_visits):
            is_flag_known |= ~np.isnan(panel.flags(model.endpoints[e].column)[self.ends])
        if not self.has_time:
            # How a visit ends is decided after its row, and before the next one.
            exits = exits + 0.5 * (is_flag_known & ~has_entry)
            if panel.outlived is not None and self.masks.exits is not None:
                # These were still alive at the step in which an entry would have had its row.
                exits = exits + (panel.outlived[self.ends] & ~is_flag_known)
        events = np.hstack([entered, events])
        moments, places = np.unique(exits, return_inverse=True)
        counts = np.zeros((len(moments), events.shape[1]))
        np.add.at(counts, places, panel.weight[:, None] * events)
        at_risk = np.bincount(places, panel.weight)[::-1].cumsum()[::-1]
        hazards = counts / at_risk[:, None]
        survival = np.cumprod(np.append(1, (1 - hazards.sum(1)).round(12)))[:, None]
        risks = np.pad(survival[:-1] * hazards, ((1, 0), (0, 0))).cumsum(0)
        passed = moments.searchsorted(times, "right")
        return risks[passed], survival[passed]

    def _interpolation(self) -> Callable[[np.ndarray, float], np.ndarray]:
        """Return a function for the smoothed states at a time between some rows and the next."""
        if self.whole.has_members:
            return self._pooled_interpolation()
        model, panel, posterior = self.model, self.panel, self.chain_posterior
        before = in_chain_states(_FILTER, model, self.data)[panel.order]
        is_entry = self.masks.steps.is_entry
        chains = self._chains(model)

        def between(rows: np.ndarray, time: float) -> np.ndarray:
            chain, passed, left = (
                self.chain[rows],
                time - self.elapsed[rows],
                self.elapsed[rows + 1] - time,
            )
            now = chains.advance(before[rows], chain, passed)
            onward = np.asarray(chains.passage(chain, left, passed).probabilities)
            entering = onward @ chains.at(chain, passed + left)
            onward = np.where(is_entry[rows, None, None], entering, onward)
            joint = now[:, :, None] * onward
            backward = joint / np.maximum(joint.sum(1, keepdims=True), np.finfo(float).tiny)
            states = np.einsum("rij,rj->ri", backward, posterior[rows + 1])
            if panel.exact is not None:
                states = np.where(panel.exact[rows + 1, None], posterior[rows], states)
            return np.asarray(self.states.summed(states))

        return between

    def _pooled_interpolation(self) -> Callable[[np.ndarray, float], np.ndarray]:
        """Return the mean of the members' `_interpolation`, under their posterior."""
        parts = [(each, self._of_members(each)) for each in members_of(self.whole, self.data)]
        functions, panel = [cohort._interpolation() for _, cohort in parts], self.panel

        def between(rows: np.ndarray, time: float) -> np.ndarray:
            visit = np.full(panel.n_subjects, -1)
            visit[panel.subject[rows]] = rows - panel.starts[panel.subject[rows]]
            total = np.zeros((panel.n_subjects, len(self.model.state_names)))
            for (each, cohort), function in zip(parts, functions, strict=True):
                chosen = np.flatnonzero(visit[each.subjects] >= 0)
                subjects = each.subjects[chosen]
                states = function(cohort.panel.starts[chosen] + visit[subjects], time)
                np.add.at(total, subjects, np.exp(each.log_weight[chosen, None]) * states)
            return total[panel.subject[rows]]

        return between
