"""Whether the fit can be trusted, and whether the model suits the data."""

from collections.abc import Iterator, Mapping

import numpy as np

from copulahmm_jax import plot
from copulahmm_jax.analysis.goodness import GoodnessOfFit
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.reports.blocks import (
    Block,
    Text,
    decimals,
    exact,
    image,
    share,
    state_cells,
    table,
)
from copulahmm_jax.reports.residuals import residual_checks

# With fewer, the observed shares are those of single people.
_MIN_SUBJECTS = 5
# A band runs the chain for all subjects, twice a parameter. This much takes about a second.
_MAX_BAND_WORK, _COVARIATE_COST = 100_000, 20


def checks(
    fit: Fit, fitted: Fitted, labels: Mapping[str, str], test: GoodnessOfFit | None
) -> Iterator[Block]:
    """Yield the section on convergence, separation of the states, prevalence and residuals."""
    yield from _convergence(fit)
    yield _separation(fit, fitted)
    if fitted.panel.n_subjects >= _MIN_SUBJECTS:
        work = fitted.panel.n_subjects * fit.n_parameters
        work *= _COVARIATE_COST if regressions_of(fit.model.transitions) else 1
        level = 0.95 if work <= _MAX_BAND_WORK else None
        yield image(
            "Prevalence of each state",
            "The model's curve runs the chain alone, without the measurements. The observed "
            "shares of hidden states use each subject's state probabilities.",
            lambda: plot.prevalence(fitted, level=level, labels=labels),
        )
        if fit.model.endpoints:
            yield image(
                "Reaching an endpoint",
                "The thin line uses only the recorded endpoints and the follow-up.",
                lambda: plot.survival(fitted, level=level, labels=labels),
            )
    if fit.model.factors():
        yield from residual_checks(fitted, labels, test)


def _convergence(fit: Fit) -> Iterator[Block]:
    """Yield whether the fit converged, and how each start ended."""
    starts = fit.restarts.to_dict("records")
    ending = "converged" if fit.converged else "did not converge"
    words = f"{fit.solver} {ending}, after {fit.passes:,} passes over the data."
    if len(starts) == 1:
        words += " It had one start, so another might lead to a higher maximum."
    else:
        words += f" Of {len(starts)} starts, {fit.n_agreeing} reached the chosen maximum."
        words += " More starts might find a higher maximum." * (fit.n_agreeing == 1)
    yield Text(words, is_warning=not fit.converged)
    rows = [
        [
            f"{place}{' (chosen)' * start['chosen']}",
            decimals(start["objective"], 3),
            exact(start["steps"]),
            start["status"] + ", penalised" * start["penalised"],
        ]
        for place, start in enumerate(starts)
    ]
    note = "A start that was dropped fell behind early, and was not run to its end."
    yield table("Every start", ["Start", "Objective", "Steps", "Ending"], rows, note, True)


def _separation(fit: Fit, fitted: Fitted) -> Block:
    """Return a table of each state's visits, and how certain their assignment is."""
    hidden, path = fit.model.n_states, fitted.path
    weights = fitted.weights * fitted.is_visit[:, None]
    counted = weights.sum(1)
    certainty = np.take_along_axis(fitted.probabilities, path[:, None], 1)[:, 0]
    counts, sums = (np.bincount(path, w, hidden)[:hidden] for w in (counted, counted * certainty))
    expected = weights.sum(0)
    rows = [
        [label, share(e, expected.sum()), share(n, counts.sum()), f"{s / n:.2f}" if n else ""]
        for label, e, n, s in zip(state_cells(fit.model), expected, counts, sums, strict=False)
    ]
    return table(
        "How well the states are told apart",
        ["", "Expected visits", "Visits on the most probable paths", "Their mean probability"],
        rows,
        "A mean probability near 1 says that a visit's state is all but certain.",
    )
