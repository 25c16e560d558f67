"""A Cramér-von Mises test of a fitted model, calibrated by refitting simulated replicates."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from copulahmm_jax.analysis.replicates import copies_of
from copulahmm_jax.analysis.resampling import check_refittable, refit_replicates
from copulahmm_jax.analysis.residuals import cell_ranges, log_ranks, names_of, residual_steps
from copulahmm_jax.engine.prepared import Prepared
from copulahmm_jax.fitting.progress import Report
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.tracing import check_not_traced

if TYPE_CHECKING:
    import pandas as pd

# The distances are sums over cosines whose weights fall as 1/k²; later ones hardly count.
N_COSINES = 12
_CHUNK = 8192


@dataclass(frozen=True, eq=False)
class GoodnessOfFit:
    """The outcome of `goodness_of_fit`."""

    statistic: float
    """The sum of the distances of the columns and of their pairs."""
    pvalue: float
    """(1 + the replicates whose statistic is at least as large) / (1 + all of them)."""
    table: "pd.DataFrame" = field(repr=False)
    """The `statistic` and `pvalue` of each `part`: a column, a pair, or a column and its past."""
    replicates: Float[np.ndarray, " replicates"] = field(repr=False)
    """The statistic of each replicate whose refit converged."""
    failures: dict[str, int]
    """How many of the others ended in each way."""


def goodness_of_fit(
    fit: Fit, replicates: int = 99, *, seed: int = 0, progress: bool | Report | None = None
) -> GoodnessOfFit:
    """Test whether the data could have come from the fitted model.

    The statistic is the Cramér-von Mises distance of each row's `residuals` from independence and
    from their distribution. Its p-value comes from a parametric bootstrap on the same design.

    Args:
        fit: A converged fit that holds its data.
        replicates: How many to simulate. The least p-value is 1 / (1 + `replicates`).
        seed: The same seed gives the same test.
        progress: As in `fit`.
    """
    import pandas as pd

    check_refittable(fit, replicates)
    check_not_traced("goodness_of_fit", fit.model)
    steps = residual_steps(fit.model)
    names = names_of(steps)

    def measure(model: HMM, data: Prepared, rng: np.random.Generator) -> np.ndarray:
        panel = data.source.panel
        copies = copies_of(panel)
        subjects = np.repeat(np.arange(panel.n_subjects), copies)
        lengths = panel.lengths[subjects]
        visit = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows = np.repeat(panel.starts[subjects], lengths) + visit
        u = np.exp(log_ranks(cell_ranges(model, data, steps, rng)[:, rows], rng)[0])
        return distances(u, (panel.weight / copies)[panel.subject[rows]], visit > 0)

    # First, so that a model without residuals is refused before any refit.
    observed = measure(fit.model, fit.own_data(), np.random.default_rng(seed))
    simulated, failures = refit_replicates(fit, replicates, "parametric", seed, progress, measure)
    parts = np.array([observed, *simulated])
    totals = parts[:, : -len(names)].sum(1)
    labels = [
        *names,
        *map(", ".join, itertools.combinations(names, 2)),
        *(f"{name}, previous {name}" for name in names),
    ]
    table = pd.DataFrame(
        {"part": labels, "statistic": observed, "pvalue": (parts >= observed).mean(0)}
    )
    pvalue = float((totals >= totals[0]).mean())
    return GoodnessOfFit(float(totals[0]), pvalue, table, totals[1:], failures)


def distances(
    u: Float[np.ndarray, "rows columns"],
    weights: Float[np.ndarray, " rows"],
    follows: Bool[np.ndarray, " rows"],
) -> Float[np.ndarray, " parts"]:
    r"""Return the distance of each column, each pair, and each column with the row before.

    With $e_i(a) = [u_i \le a] - a$, a column's is $6 \int (\sum_i e_i(a))^2 da / n$, and a pair's
    is $36 \iint (\sum_i e_i(a) e'_i(b))^2 da \, db / n$. For independent uniforms these are
    uncorrelated, with means of about 1. A missing cell takes no part, and `follows` marks the
    rows that have a row before them.
    """
    size, frequencies = u.shape[1], np.pi * np.arange(1, N_COSINES + 1)
    earlier = np.where(follows[:, None], np.roll(u, 1, 0), np.nan)
    singles, pairs, serial = np.zeros((3, 1))
    for start in range(0, len(u), _CHUNK):
        rows = slice(start, start + _CHUNK)
        now, before = (
            np.nan_to_num(np.cos(ranks[rows, :, None] * frequencies) * 12**0.5 / frequencies)
            for ranks in (u, earlier)
        )
        weighted = now * weights[rows, None, None]
        singles = singles + weighted.sum(0)
        pairs = pairs + np.tensordot(weighted, now, (0, 0))
        serial = serial + weighted.transpose(1, 2, 0) @ before.swapaxes(0, 1)

    squares, upper = ~np.isnan(u) * weights[:, None] ** 2, np.triu_indices(size, 1)
    sums = (singles**2).sum(1), (pairs**2).sum((1, 3))[upper], (serial**2).sum((1, 2))
    counts = (
        squares.sum(0),
        (squares.T @ ~np.isnan(u))[upper],
        (squares * ~np.isnan(earlier)).sum(0),
    )
    return np.concatenate(sums) / np.maximum(np.concatenate(counts), np.finfo(float).tiny)
