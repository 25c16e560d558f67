"""Scores of predicted risks against censored outcomes, with their standard errors.

Subjects whose outcome is known are weighted by the inverse probability of not having been censored.
A standard error comes from the score's derivative in each subject's weight (the infinitesimal
jackknife), which includes that subject's effect on the censoring weights of the others.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from copulahmm_jax.analysis.delta import critical_value

BySubject = Float[np.ndarray, " subjects"]
Mask = Bool[np.ndarray, " subjects"]


class Score(NamedTuple):
    """An estimate between 0 and 1, and its variance."""

    estimate: float
    variance: float
    size: float
    """The number of subjects behind an estimate of exactly 0 or 1, which shows no variance."""

    def interval(self, level: float) -> tuple[float, float]:
        """Return Wilson's interval for a proportion that has this estimate and variance."""
        p, is_inside = self.estimate, 1e-12 < self.estimate < 1 - 1e-12
        if np.isnan(p):
            return p, p
        per_subject = self.variance / (p * (1 - p)) if is_inside else 1 / self.size
        pull = critical_value(level) ** 2 * per_subject
        margin = np.sqrt(pull * abs(p * (1 - p)) + pull**2 / 4)
        lower, upper = ((p + pull / 2 + side * margin) / (1 + pull) for side in (-1, 1))
        return float(np.clip(lower, 0, p)), float(np.clip(upper, p, 1))


UNDEFINED = Score(np.nan, np.nan, np.nan)


class Sample:
    """Subjects who are followed from one moment, and what is known of them at a horizon.

    Attributes:
        is_known: Whether the subject reached an endpoint by the horizon, or is known not to have.
        weight: Each subject's own weight.
        adjusted: That weight over the probability of being uncensored, or 0 if censored.
    """

    def __init__(
        self,
        times: BySubject,
        has_event: Mask,
        horizon: float,
        weight: BySubject,
        copies: Int[np.ndarray, " subjects"],
    ):
        # Where all follow-up ends at the horizon, those who are censored there are the survivors.
        is_beyond = times > horizon if times.max() > horizon else (times == horizon) & ~has_event
        self.is_known, self.weight, self._copies = has_event | is_beyond, weight, copies
        self.has_event = has_event & ~is_beyond
        times, is_censored = np.where(is_beyond, np.inf, times), ~self.is_known
        self.reaches_horizon = bool(self.is_known[times == times.max()].all())
        # An event comes before a censoring at the same time. `_place` counts the times of
        # censoring that a subject got past, so for a censored one it is the index of its own.
        moments = np.unique(times[is_censored])
        self._place, size = moments.searchsorted(times), len(moments) + 1
        censored = np.bincount(self._place, weight * is_censored, size)[:-1]
        self._past = self._sums_past(weight, size)
        self._hazards = censored / (censored + self._past)
        uncensored = np.cumprod(np.append(1, self._past / (censored + self._past)))[self._place]
        self.adjusted = np.divide(weight, uncensored, out=0 * weight, where=self.is_known)

    def _sums_past(self, values: BySubject, size: int) -> Float[np.ndarray, " moments"]:
        """Return, for each time of censoring, the sum over the subjects who got past it."""
        return np.bincount(self._place, values, size)[:0:-1].cumsum()[::-1]

    def _variance(self, slopes: BySubject) -> float:
        """Return the variance of a score with these derivatives in the `adjusted` weights."""
        direct = slopes * self.adjusted
        later = self._sums_past(direct, len(self._past) + 1) / self._past
        gained = np.append(later * (1 - self._hazards), 0)[self._place] * ~self.is_known
        lost = np.append(0, (later * self._hazards).cumsum())[self._place]
        return float(((direct + self.weight * (gained - lost)) ** 2 / self._copies).sum())

    def _size(self, among: Mask) -> float:
        """Return Kish's effective number of these subjects."""
        adjusted = self.adjusted * among
        return float(adjusted.sum() ** 2 / (adjusted**2 / self._copies).sum())

    def mean(self, values: BySubject) -> Score:
        """Return the mean that the values would have without censoring.

        For the indicator of an endpoint, this is the Aalen-Johansen estimate.
        """
        if not self.reaches_horizon:
            return UNDEFINED
        mean = float(np.average(values, weights=self.adjusted))
        variance = self._variance((values - mean) / self.adjusted.sum())
        return Score(mean, variance, self._size(self.is_known))

    def plain_mean(self, values: BySubject) -> Score:
        """Return the mean of values that the censored subjects have too."""
        shares = self.weight / self.weight.sum()
        mean = float(np.average(values, weights=shares))
        variance = float(((shares * (values - mean)) ** 2 / self._copies).sum())
        return Score(mean, variance, np.inf)

    def auc(self, risks: BySubject, is_case: Mask) -> Score:
        """Return the probability that a case has a higher risk than any other subject has.

        A tie counts half.
        """
        auc, slopes = self._auc_and_slopes(risks, is_case)
        if np.isnan(auc):
            return UNDEFINED
        return Score(auc, self._variance(slopes), min(self._size(is_case), self._size(~is_case)))

    def auc_gain(self, risks: BySubject, others: BySubject, is_case: Mask) -> tuple[float, float]:
        """Return the AUC of `risks` less that of `others`, and the variance of that difference."""
        first, second = (self._auc_and_slopes(each, is_case) for each in (risks, others))
        return first[0] - second[0], self._variance(first[1] - second[1])

    def _auc_and_slopes(self, risks: BySubject, is_case: Mask) -> tuple[float, BySubject]:
        cases, controls = self.adjusted * is_case, self.adjusted * ~is_case
        if not (self.reaches_horizon and cases.any() and controls.any()):
            return np.nan, 0 * risks
        ranks = tied_ranks(risks)

        def share_below(weights: BySubject) -> BySubject:
            by_rank = np.bincount(ranks, weights) / weights.sum()
            return (by_rank.cumsum() - by_rank / 2)[ranks]

        wins = np.where(is_case, share_below(controls), 1 - share_below(cases))
        auc = min(float(np.average(wins, weights=cases)), 1)
        return auc, (wins - auc) / np.where(is_case, cases.sum(), controls.sum())


def tied_ranks(risks: BySubject) -> Int[np.ndarray, " subjects"]:
    """Return each risk's rank among the distinct ones. Rounding errors do not break a tie."""
    distinct, index = np.unique(risks, return_inverse=True)
    return np.append(0, (np.diff(distinct) > 1e-12 * distinct[1:]).cumsum())[index]


def risk_groups(risks: BySubject, weight: BySubject, count: int) -> Int[np.ndarray, " subjects"]:
    """Return each subject's group, by rising risk, among up to `count` of about equal weight.

    Equal risks share a group.
    """
    ranks = tied_ranks(risks)
    shares = np.bincount(ranks, weight) / weight.sum()
    groups = ((shares.cumsum() - shares / 2) * count).astype(int)
    return np.unique(groups, return_inverse=True)[1][ranks]
