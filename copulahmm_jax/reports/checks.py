"""Whether the fit can be trusted, and whether the model suits the data."""

from collections.abc import Iterator, Mapping

import numpy as np

from copulahmm_jax.analysis.comparison import REACHED
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.plot.fitted import Fitted
from copulahmm_jax.reports.blocks import Block, Text, decimals, exact, share, state_cells, table


def checks(fit: Fit, fitted: Fitted, labels: Mapping[str, str]) -> Iterator[Block]:
    yield from _search(fit)
    yield _separation(fit, fitted)


def _search(fit: Fit) -> Iterator[Block]:
    starts = fit.restarts.to_dict("records")
    best = next(start["objective"] for start in starts if start["chosen"])
    ending = "converged" if fit.converged else "did not converge"
    words = f"{fit.solver} {ending}, after {fit.passes:,} passes over the data."
    if len(starts) == 1:
        words += " It had one start, so another might lead to a higher maximum."
    else:
        count = sum(abs(start["objective"] - best) < REACHED for start in starts)
        words += (
            f" Of {len(starts)} starts, {count} came within {REACHED:g} nats of the chosen one."
        )
        words += " More starts might find a higher maximum." * (count == 1)
    yield Text(words, is_warning=not fit.converged)
    rows = [
        [
            f"{number}{' (chosen)' * start['chosen']}",
            decimals(start["objective"], 3),
            exact(start["steps"]),
            start["status"] + ", penalised" * start["penalised"],
        ]
        for number, start in enumerate(starts)
    ]
    note = "A start that was dropped fell behind early, and was not run to its end."
    yield table("Every start", ["Start", "Objective", "Steps", "Ending"], rows, note, True)


def _separation(fit: Fit, fitted: Fitted) -> Block:
    hidden, path = fit.model.n_states, fitted.path
    counted = fitted.weights.sum(1)
    certainty = np.take_along_axis(fitted.probabilities, path[:, None], 1)[:, 0]
    counts, sums = (np.bincount(path, w, hidden)[:hidden] for w in (counted, counted * certainty))
    expected = fitted.weights.sum(0)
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
