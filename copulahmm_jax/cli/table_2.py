"""A fit of the heart-failure model beside the paper's Table 2."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.model.reorder import reorder_states

if TYPE_CHECKING:
    import pandas as pd

_IN_DAYS = "(days)"
# What tells the paper's states apart. The few ICU rows are too noisy to help.
_LANDMARKS = ("initial", "to died", "ICU share", "ward mean gap (days)", "ward mean stay (days)")


def _quantities(model: HMM) -> dict[str, Float[np.ndarray, " hidden"]]:
    """The entries of Table 2, by hidden state."""
    parts: Any = model
    gate, moves = parts.emission, np.asarray(parts.transitions.matrix)[: model.n_states]
    rows = {"initial": np.asarray(parts.initial.probs)}
    rows |= {f"to {name}": column for name, column in zip(model.state_names, moves.T, strict=True)}
    rows["ICU share"] = np.asarray(gate.probs)[:, 1]
    for place, level in (("ICU", 1), ("ward", 0)):
        branch = gate.branches[level]
        for column, margin in branch.margins.items():
            rows[f"{place} mean {column} {_IN_DAYS}"] = 1 / np.asarray(margin.rate)
        rows[f"{place} correlation"] = np.asarray(branch.copula.correlation)[:, 0, 1]
    return rows


def _landmarks(model: HMM) -> Float[np.ndarray, "hidden landmarks"]:
    rows = _quantities(model)
    # A probability's whole range then counts as much as a sevenfold mean.
    return np.stack([np.log(rows[n]) if _IN_DAYS in n else 2 * rows[n] for n in _LANDMARKS], 1)


def in_order_of(truth: HMM, fit: Fit) -> Fit:
    """The same fit with each state numbered as its match in `truth`, in the warnings too."""
    from scipy.optimize import linear_sum_assignment

    distances = abs(_landmarks(truth)[:, None] - _landmarks(fit.model)).sum(-1)
    order: list[int] = linear_sum_assignment(distances)[1].tolist()
    return dataclasses.replace(
        fit,
        model=reorder_states(fit.model, order),
        visits=[fit.visits[state] for state in order] + fit.visits[len(order) :],
        warnings=[
            re.sub(r"(?<=\b[Ss]tate )\d+", lambda old: str(order.index(int(old[0]))), warning)
            for warning in fit.warnings
        ],
    )


def comparison(truth: HMM, fitted: HMM) -> "pd.DataFrame":
    """One row for each quantity in each state."""
    import pandas as pd

    estimates = _quantities(fitted)
    rows = [
        (name, state, value, estimates[name][state])
        for name, values in _quantities(truth).items()
        for state, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["quantity", "state", "table_2", "fitted"])


def as_text(table: "pd.DataFrame") -> str:
    """A `comparison` with the states side by side, each as "fitted (Table 2)"."""
    width = table["quantity"].str.len().max()
    lines = [" " * width + "".join(f"{f'state {s}':>15}" for s in table["state"].unique())]
    for name, rows in table.groupby("quantity", sort=False):
        form = "z.1f" if _IN_DAYS in str(name) else "z.2f"
        pairs = zip(rows["fitted"], rows["table_2"], strict=True)
        cells = (f"{fitted:{form}} ({paper:{form}})" for fitted, paper in pairs)
        lines.append(f"{name:{width}}" + "".join(f" {cell:>14}" for cell in cells))
    return "\n".join(lines)
